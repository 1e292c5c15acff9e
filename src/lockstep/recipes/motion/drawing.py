"""An animated GIF of a skeleton in its scene, and a picture of an affordance map."""

import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage
from scipy.spatial import KDTree

from lockstep.recipes.motion.skeleton import CHAINS, MAP_JOINTS, turned

_WIDTH = 480
_HEIGHT = 320
_OVERSAMPLE = 2
_LEFT = "#1f77b4"
_RIGHT = "#e8710a"
_TRUNK = "#333333"
_SHADOW = "#a8a8a8"
_GRID = "#e0e0e0"
_COLOURS = (_RIGHT, _LEFT, _TRUNK, _RIGHT, _LEFT)  # of CHAINS
_CEILING = 2.2  # metres above which a scene is cut away
_NEAR_WALL = 1.2  # the same in front of the person


class _Camera:
    """A fixed parallel view from the side of the path, fitted to the whole motion. In a room it is higher and wider."""

    def __init__(self, joints: np.ndarray, in_room: bool) -> None:
        tilt, margin, least = (35, 1.5, 4) if in_room else (22, 0.9, 3)
        self.tilt = np.radians(tilt)
        travel = joints[-1, 0] - joints[0, 0]
        heading = np.arctan2(travel[2], travel[0]) if np.linalg.norm(travel) > 0.5 else np.pi / 2
        self.turn = np.radians(25) - heading
        seen = self.view(np.concatenate([joints, joints * [1, 0, 1]]))[..., :2].reshape(-1, 2)
        self.middle = (seen.min(0) + seen.max(0)) / 2 + [0, 0.15]
        self.size = np.array([_WIDTH, _HEIGHT]) * _OVERSAMPLE
        self.scale = (self.size / np.maximum(np.ptp(seen, axis=0) + margin, least)).min()
        self.limb_width = max(3, round(self.scale * 0.04))

    def view(self, xyz: np.ndarray) -> np.ndarray:
        """Return the points in the camera's axes: right, up and towards the viewer, in metres."""
        x, y, z = np.moveaxis(turned(xyz, self.turn), -1, 0)
        return np.stack([x, y * np.cos(self.tilt) - z * np.sin(self.tilt), z], -1)

    def project(self, xyz: np.ndarray) -> np.ndarray:
        return (self.view(xyz)[:, :2] - self.middle) * [self.scale, -self.scale] + self.size / 2

    def pixels(self, xyz: np.ndarray) -> list[tuple[float, float]]:
        return list(map(tuple, self.project(xyz)))

    def nearness(self, xyz: np.ndarray) -> np.ndarray:
        """Return how near the points are along the line of sight, in metres."""
        return self.view(xyz)[:, 2] * np.cos(self.tilt) + xyz[:, 1] * np.sin(self.tilt)


class _Room(NamedTuple):
    """For each pixel of a drawn scene: how near it is, and whether it shows anything higher than the floor."""

    nearness: np.ndarray
    furniture: Image.Image


def write_gif(path: Path, joints: np.ndarray, scene: np.ndarray | None, caption: str, fps: float) -> None:
    """Write a motion as an animated GIF.

    The left limbs are blue and the right orange. The floor's grid is one metre wide.

    `scene` has xyz, and perhaps colours from 0 to 1. What is behind furniture is drawn faintly.
    """
    camera = _Camera(joints, scene is not None)
    background = _grid(camera, joints)
    room = None if scene is None else _draw_scene(background, camera, scene, joints)
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 14 * _OVERSAMPLE)
    title = textwrap.fill(caption, 58, max_lines=2)
    ImageDraw.Draw(background).text((20, 14), title, _TRUNK, font, stroke_width=4, stroke_fill="white")
    frames = []
    for pose in joints:
        frame = background.copy()
        draw = ImageDraw.Draw(frame)
        _draw_shadow(draw, camera, pose)
        if room is None:
            _draw_body(draw, camera, pose)
        else:
            frame.paste(background, mask=room.furniture)
            _draw_body(draw, camera, pose, outline=2)
            _draw_body(draw, camera, pose)
            in_front = room.nearness > camera.nearness(pose).max() + 0.1
            frame.paste(background, mask=Image.fromarray(in_front * np.uint8(150)))
        frames.append(frame.reduce(_OVERSAMPLE))
    # With one palette for all frames, the file holds only what moves.
    palette = frames[len(frames) // 2].quantize(64 if scene is None else 255, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    # A GIF counts in hundredths of a second, so 30 frames a second needs uneven steps.
    durations = np.diff(np.round(np.arange(len(frames) + 1) * 100 / fps)).astype(int) * 10
    first.save(path, save_all=True, append_images=rest, duration=durations.tolist(), loop=0)


def _grid(camera: _Camera, joints: np.ndarray) -> Image.Image:
    image = Image.new("RGB", (_WIDTH * _OVERSAMPLE, _HEIGHT * _OVERSAMPLE), "white")
    draw = ImageDraw.Draw(image)
    reach = int(min(np.abs(joints[..., [0, 2]]).max(), 50)) + 2
    for at in range(-reach, reach + 1):
        for line in ([[at, 0, -reach], [at, 0, reach]], [[-reach, 0, at], [reach, 0, at]]):
            draw.line(camera.pixels(np.array(line)), _GRID, 2)
    return image


def _draw_scene(image: Image.Image, camera: _Camera, scene: np.ndarray, joints: np.ndarray) -> _Room | None:
    """Draw the points as discs that join into surfaces. Return None if the scene is out of view."""
    in_front = camera.view(scene[:, :3])[:, 2] > camera.view(joints[:, 0])[:, 2].min()
    scene = scene[(scene[:, 1] > -0.2) & (scene[:, 1] < np.where(in_front, _NEAR_WALL, _CEILING))]
    at = np.floor(camera.project(scene[:, :3])).astype(int)
    seen = np.flatnonzero(((at >= 0) & (at < camera.size)).all(1))
    if len(seen) < 5:
        return None
    seen = seen[np.argsort(camera.nearness(scene[seen, :3]))]
    xyz = scene[seen, :3]
    columns, rows = at[seen].T

    # The points are in order of nearness, so the highest index within a disc's reach is the one that shows.
    spacing = np.median(KDTree(xyz).query(xyz[:: len(xyz) // 1000 + 1], [5])[0])
    radius = int(np.clip(round(spacing * camera.scale), 2, 12))
    disc = np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius
    shown = np.full(camera.size[::-1], -1)
    np.maximum.at(shown, (rows, columns), np.arange(len(xyz)))
    shown = ndimage.maximum_filter(shown, footprint=disc)
    nearness = np.where(shown >= 0, camera.nearness(xyz)[shown], -np.inf)

    by_height = 0.8 - xyz[:, [1, 1, 1]].clip(0, 1) * [0.45, 0.55, 0.7]
    colours = scene[seen, 3:].clip(0, 1) if scene.shape[1] == 6 else by_height
    # Darkening what lies just behind a nearer surface outlines the furniture, even where it has the floor's colour.
    behind = ndimage.maximum_filter(nearness, 7) - np.where(shown >= 0, nearness, 0)
    light = 1 - 0.5 * ((behind - 4 * spacing) / 0.3).clip(0, 1)
    painted = (120 + 135 * colours[shown]) * light[..., None]  # pale, so that the body stands out
    image.paste(Image.fromarray(painted.astype(np.uint8)), mask=Image.fromarray(shown >= 0))
    return _Room(nearness, Image.fromarray((shown >= 0) & (xyz[shown, 1] > 0.15)))


def _draw_shadow(draw: ImageDraw.ImageDraw, camera: _Camera, pose: np.ndarray) -> None:
    for chain in CHAINS:
        draw.line(camera.pixels(pose[list(chain)] * [1, 0, 1]), _SHADOW, camera.limb_width, "curve")


def _draw_body(draw: ImageDraw.ImageDraw, camera: _Camera, pose: np.ndarray, outline: int = 0) -> None:
    """Draw one pose. With `outline`, it is white and that many pixels larger."""
    depth = camera.view(pose)[:, 2]
    width = camera.limb_width + 2 * outline
    for limb, colour in sorted(zip(CHAINS, _COLOURS, strict=True), key=lambda pair: depth[list(pair[0])].mean()):
        draw.line(camera.pixels(pose[list(limb)]), "white" if outline else colour, width, "curve")
    draw.circle(camera.pixels(pose[15:16])[0], camera.scale * 0.08 + outline, "white" if outline else _TRUNK)


def write_map(
    path: Path, xyz: np.ndarray, affordance: np.ndarray, joints: np.ndarray | None, caption: str, up: str
) -> None:
    """Write a picture of each joint's map from above, with that joint's path over it.

    Positions are in the scene's own axes.
    """
    ground = [0, 2] if up == "y" else [0, 1]
    figure = Figure((9, 6), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey=True)
    for column, (panel, (name, joint)) in enumerate(zip(panels.flat, MAP_JOINTS.items(), strict=True)):
        order = np.argsort(affordance[:, column])  # so that a ceiling does not hide the seat below it
        area = max(4, 26000 / len(xyz))
        dots = panel.scatter(*xyz[order][:, ground].T, area, affordance[order, column], vmin=0, vmax=1, linewidths=0)
        if joints is not None:
            panel.plot(*joints[:, joint, ground].T, "o-", color="red", linewidth=1, markersize=4, markevery=[0])
        panel.set(title=name, aspect="equal")
    panels[0, 0].yaxis.set_inverted(up == "y")  # else the view would be from below
    figure.colorbar(dots, ax=panels, shrink=0.6, label="closeness")
    figure.suptitle(textwrap.shorten(caption, 100), parse_math=False, usetex=False)
    figure.supxlabel(f"x across, {'xyz'[ground[1]]} along the side, in metres", size="medium")
    figure.savefig(path, dpi=100)

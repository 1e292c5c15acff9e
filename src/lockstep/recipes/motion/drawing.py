"""An animated GIF of a skeleton in its scene, and a picture of an affordance map."""

import textwrap
from pathlib import Path

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from lockstep.recipes.motion.skeleton import CHAINS, MAP_JOINTS, turned

_WIDTH, _HEIGHT, _OVERSAMPLE = 480, 320, 2
_LEFT, _RIGHT, _TRUNK, _SHADOW, _GRID = "#1f77b4", "#e8710a", "#333333", "#a8a8a8", "#e0e0e0"
_COLOURS = (_RIGHT, _LEFT, _TRUNK, _RIGHT, _LEFT)  # of CHAINS
_TILT = np.radians(22)
_CEILING = 2.2


class _Camera:
    """A fixed parallel view from the side of the path, fitted to the whole motion."""

    def __init__(self, joints: np.ndarray) -> None:
        travel = joints[-1, 0] - joints[0, 0]
        heading = np.arctan2(travel[2], travel[0]) if np.linalg.norm(travel) > 0.5 else np.pi / 2
        self.turn = np.radians(25) - heading
        seen = self.view(np.concatenate([joints, joints * [1, 0, 1]]))[..., :2].reshape(-1, 2)
        self.middle = (seen.min(0) + seen.max(0)) / 2 + [0, 0.15]
        self.size = np.array([_WIDTH, _HEIGHT]) * _OVERSAMPLE
        self.scale = (self.size / np.maximum(np.ptp(seen, axis=0) + 0.9, 3)).min()

    def view(self, xyz: np.ndarray) -> np.ndarray:
        """Right, up and towards the viewer, in metres."""
        x, y, z = np.moveaxis(turned(xyz, self.turn), -1, 0)
        return np.stack([x, y * np.cos(_TILT) - z * np.sin(_TILT), z], -1)

    def pixels(self, xyz: np.ndarray) -> list[tuple[float, float]]:
        return list(map(tuple, (self.view(xyz)[:, :2] - self.middle) * [self.scale, -self.scale] + self.size / 2))


def write_gif(path: Path, joints: np.ndarray, scene: np.ndarray | None, caption: str, fps: float) -> None:
    """The left limbs are blue and the right orange. The floor's grid is one metre wide."""
    camera = _Camera(joints)
    background = _background(camera, joints, scene, caption)
    frames = []
    for pose in joints:
        frame = background.copy()
        _draw_pose(ImageDraw.Draw(frame), camera, pose)
        frames.append(frame.reduce(_OVERSAMPLE))
    # With one palette for all frames, the file holds only what moves.
    palette = frames[len(frames) // 2].quantize(64, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    # A GIF counts in hundredths of a second, so 30 frames a second needs uneven steps.
    durations = np.diff(np.round(np.arange(len(frames) + 1) * 100 / fps)).astype(int) * 10
    first.save(path, save_all=True, append_images=rest, duration=durations.tolist(), loop=0)


def _background(camera: _Camera, joints: np.ndarray, scene: np.ndarray | None, caption: str) -> Image.Image:
    image = Image.new("RGB", (_WIDTH * _OVERSAMPLE, _HEIGHT * _OVERSAMPLE), "white")
    draw = ImageDraw.Draw(image)
    reach = int(min(np.abs(joints[..., [0, 2]]).max(), 50)) + 2
    for at in range(-reach, reach + 1):
        for line in ([[at, 0, -reach], [at, 0, reach]], [[-reach, 0, at], [reach, 0, at]]):
            draw.line(camera.pixels(np.array(line)), _GRID, 2)
    if scene is not None:
        scene = scene[scene[:, 1] < _CEILING]
        scene = scene[np.argsort(camera.view(scene[:, :3])[:, 2])]
        shades = scene[:, 3:] / 2 + 0.5 if scene.shape[1] == 6 else 0.75 - scene[:, [1, 1, 1]] * [0.6, 0.4, 0.3]
        for point, shade in zip(camera.pixels(scene[:, :3]), 70 + 185 * shades.clip(0, 1), strict=True):
            draw.circle(point, 2.5, tuple(map(int, shade)))
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 14 * _OVERSAMPLE)
    draw.text((20, 14), textwrap.fill(caption, 58, max_lines=2), _TRUNK, font, stroke_width=4, stroke_fill="white")
    return image


def _draw_pose(draw: ImageDraw.ImageDraw, camera: _Camera, pose: np.ndarray) -> None:
    width = max(3, round(camera.scale * 0.04))
    for chain in CHAINS:
        draw.line(camera.pixels(pose[list(chain)] * [1, 0, 1]), _SHADOW, width, "curve")
    depth = camera.view(pose)[:, 2]
    for limb, colour in sorted(zip(CHAINS, _COLOURS, strict=True), key=lambda pair: depth[list(pair[0])].mean()):
        draw.line(camera.pixels(pose[list(limb)]), colour, width, "curve")
    draw.circle(camera.pixels(pose[15:16])[0], camera.scale * 0.08, _TRUNK)


def write_map(
    path: Path, xyz: np.ndarray, affordance: np.ndarray, joints: np.ndarray | None, caption: str, up: str
) -> None:
    """Each joint's map from above, with that joint's path over it. Positions are in the scene's own axes."""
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

"""A user's scene, from a PLY or NPY file, cut and placed as the training scenes were."""

import codecs
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lockstep import InputError
from lockstep.recipes.motion.floors import LEVEL, find_floor
from lockstep.recipes.motion.layouts import UNREADABLE
from lockstep.recipes.motion.points import SCENE_POINTS
from lockstep.recipes.motion.skeleton import from_y_up, to_y_up

_SURFACE_POINTS = 400_000
_FEWEST_POINTS = 16
_SMALLEST = 0.5  # metres


@dataclass(frozen=True)
class Window:
    """Points (n, 3 + features) with Y up, centred, and the floor at 0. `origin` is where that is in the scene."""

    points: np.ndarray
    origin: np.ndarray
    up: str
    detail: np.ndarray | None = None  # more of the same points, to draw

    def to_scene(self, xyz: np.ndarray) -> np.ndarray:
        return from_y_up(xyz + self.origin, self.up).astype(np.float32)


def read_scene(path: Path, black: float = -1, white: float = 1) -> np.ndarray:
    """Read a scene as (n, 3 + features) in float64.

    Colours come back from `black` to `white`, and a mesh as points on its surface.
    """
    try:
        with path.open("rb") as file:
            start = file.read(6)
        is_ply = start.removeprefix(codecs.BOM_UTF8).startswith(b"ply")
        if not (is_ply or start.startswith((b"\x93NUMPY", b"PK"))):
            raise ValueError("it is neither PLY nor NPY")
        points = _read_ply(path) if is_ply else _read_numpy(path)
    except (*UNREADABLE, KeyError, IndexError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot read the scene {path}: {cause}. Give a PLY or NPY file of points or a mesh."
        ) from None
    if points.ndim != 2 or points.shape[1] < 3 or points.dtype.kind not in "fiu":
        raise InputError(
            f"The scene {path} is {points.dtype} {points.shape}. Give numbers of shape (points, 3) or wider."
        )
    # Depth cameras write NaN where they saw nothing.
    points = points[np.isfinite(points).all(1)].astype(np.float64)
    if len(points) < _FEWEST_POINTS:
        raise InputError(f"The scene {path} has only {len(points)} finite points. Give a denser cloud, or a mesh.")
    features = points[:, 3:]
    as_trained = not is_ply and black == 0 and features.max(initial=0) <= white
    if features.shape[1] == 3 and features.min() >= 0 and not as_trained:
        features[:] = black + _unit(features) * (white - black)
    return points


def _read_numpy(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else loaded["points"]


def _read_ply(path: Path) -> np.ndarray:
    import plyfile

    try:
        ply = plyfile.PlyData.read(_with_ascii_header(path))
    except plyfile.PlyParseError as error:
        raise ValueError(str(error)) from None
    vertex = ply["vertex"].data
    columns = [vertex[axis].astype(np.float64) for axis in "xyz"]
    if {"red", "green", "blue"} <= set(vertex.dtype.names):
        columns += list(_unit(np.stack([vertex[channel] for channel in ("red", "green", "blue")])))
    points = np.stack(columns, 1)
    if "face" not in ply or not ply["face"].count:
        return points
    faces = ply["face"].data
    return _surface(points, faces["vertex_indices" if "vertex_indices" in faces.dtype.names else "vertex_index"])


def _with_ascii_header(path: Path) -> Any:
    """Return the file with an ASCII header. plyfile takes no other, but a comment may name a texture in any script."""
    with path.open("rb") as file:
        header, end, _ = file.read(2**16).partition(b"end_header")
        if header.isascii() or not end:
            return str(path)
        file.seek(len(header))
        return io.BytesIO(header.decode("ascii", "ignore").encode() + file.read())


def _unit(colours: np.ndarray) -> np.ndarray:
    """Scale colours from 0 to 1, whether they were stored so, in bytes or in 16 bits."""
    highest = colours.max(initial=0)
    if colours.dtype.kind == "f" and highest <= 1 + 1e-6:  # a blend of white corners may round up
        return colours
    return colours / (255 if highest <= 255 else 65535)


def _surface(vertices: np.ndarray, faces: Any) -> np.ndarray:
    """Return points spread by area: a modelled room has a few vertices in its corners and none on its floor."""
    triangles = np.array([(face[0], face[at], face[at + 1]) for face in faces for at in range(1, len(face) - 1)])
    a, b, c = vertices[triangles.reshape(-1, 3).astype(int).T]
    areas = np.nan_to_num(np.linalg.norm(np.cross(b[:, :3] - a[:, :3], c[:, :3] - a[:, :3]), axis=1))
    if not areas.any():
        return vertices
    random = np.random.default_rng(0)
    chosen = random.choice(len(areas), _SURFACE_POINTS, p=areas / areas.sum())
    u, v = np.sort(random.random((2, _SURFACE_POINTS, 1)), axis=0)
    return a[chosen] * u + b[chosen] * (v - u) + c[chosen] * (1 - v)


def find_up(points: np.ndarray, path: Path) -> str:
    """Return the axis at whose low end the widest flat patch lies.

    It refuses to choose between a floor and a like wall.
    """
    areas = {}
    for up in "yz":
        xyz = to_y_up(points[:, :3], up)
        low = xyz[xyz[:, 1] < np.percentile(xyz[:, 1], 2) + 0.15]
        areas[up] = len(np.unique(np.floor(low[:, [0, 2]] / 0.25), axis=0))
    if max(areas.values()) < 1.5 * min(areas.values()):
        raise InputError(f"Cannot tell which axis of {path} is up. Add --up y or --up z.")
    return max(areas, key=lambda up: areas[up])


def cut(points: np.ndarray, path: Path, up: str | None, side: float, centre: tuple[float, float] | None) -> Window:
    """Return the square of `side` metres about `centre`, as 8192 points at most."""
    extent = np.ptp(np.percentile(points[:, :3], [1, 99], axis=0), axis=0)
    if extent.min() > 50 or (extent.max() > 150 and centre is None):
        raise InputError(
            f"The scene {path} measures {' x '.join(f'{length:.0f}' for length in extent)}. "
            "Scale it to metres. If it is in metres already, crop it or choose a spot with --centre."
        )
    if extent.max() < _SMALLEST and up is None:
        raise InputError(
            f"The scene {path} measures {' x '.join(f'{length:.2f}' for length in extent)} m, so nobody could stand in "
            "it. Scale it to metres, or add a floor. To use it as it is, add --up y or --up z."
        )
    is_guess = up is None
    up = up or find_up(points, path)
    xyz = to_y_up(points[:, :3], up)
    ground = xyz[:, [0, 2]]
    middle = (
        np.percentile(ground, [1, 99], axis=0).mean(0)
        if centre is None
        else np.multiply(centre, [1, 1 if up == "y" else -1])
    )
    inside = np.flatnonzero((np.abs(ground - middle) <= side / 2).all(1))
    if len(inside) < _FEWEST_POINTS:
        low, high = (np.delete(limit, "xyz".index(up)) for limit in (points[:, :3].min(0), points[:, :3].max(0)))
        raise InputError(
            f"Only {len(inside)} points of {path} lie within {side / 2:g} m of the centre. "
            f"Give --centre a spot between {low[0]:.1f} {low[1]:.1f} and {high[0]:.1f} {high[1]:.1f}."
        )
    detail = _at_most(inside, _SURFACE_POINTS)
    inside = _at_most(inside, SCENE_POINTS)
    origin = (xyz[inside].min(0) + xyz[inside].max(0)) / 2
    origin[1] = np.percentile(xyz[inside, 1], 2)  # as in the training scenes
    floor = find_floor(xyz[inside])
    if is_guess and not (floor and floor.tilt <= LEVEL):
        slope = f": its widest surface slopes by {floor.tilt:.0f} degrees" if floor else ""
        raise InputError(
            f"With {up.upper()} up, this part of {path} has no level floor for the person to stand on{slope}. "
            f"Level the scan, or choose another spot with --centre. To use it as it is, add --up {up}."
        )
    if floor and floor.tilt <= LEVEL and floor.height > origin[1] + 0.15:  # many stray points lie under the floor
        origin[1] = floor.height
    used, drawn = (
        np.concatenate([xyz[rows] - origin, points[rows, 3:]], 1).astype(np.float32) for rows in (inside, detail)
    )
    return Window(used, origin, up, drawn)


def _at_most(rows: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(rows, count, replace=False)) if len(rows) > count else rows

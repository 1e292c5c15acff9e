"""A split as arrays of fixed shape, built once and memory-mapped from the cache."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lockstep import InputError
from lockstep.recipes.motion import leaks, metrics, points, representations, skeleton
from lockstep.recipes.motion.caching import build_once, cache_path, digest, on_all_cores, stamps
from lockstep.recipes.motion.layouts import Clip, Entry, Layout, Unusable, open_layout
from lockstep.recipes.motion.sizes import Size
from lockstep.recipes.motion.textfiles import read_caption_lines

_NAMES_SHOWN = 10
_FILES_SHOWN = 30


@dataclass(frozen=True)
class Source:
    """A data folder, and everything that decides the arrays made from it."""

    layout: Layout
    size: Size
    representation: str
    sigma: float
    check_up: bool = True

    @classmethod
    def open(
        cls, data: Path | None, size: Size, representation: str, sigma: float, up: str | None, fps: float | None
    ) -> "Source":
        layout = open_layout(data, up, fps)
        if representation == "h3d" and not layout.has_vectors:
            raise InputError(f"The h3d representation needs {layout.root}/new_joint_vecs. Use --representation pos.")
        return cls(layout, size, representation, sigma, check_up=up is None)

    def has(self, split: str) -> bool:
        return bool(self.layout.names(split))

    def load(self, split: str) -> "Clips":
        layout = self.layout
        names = self.layout.names(split)
        if not names and not layout.has_motions:
            raise InputError(f"{layout.root} has only captions and scenes to test on. Give it to lockstep eval --data.")
        if not names:
            raise InputError(
                f"{layout.root / split}.txt is missing or empty. List the split's clips in it, one id a line."
            )
        files = stamps(file for name in names for file in layout.files(name))
        settings = (self.size, self.representation, self.sigma, self.check_up, layout.up, layout.fps, layout.has_scenes)
        folder = cache_path("clips", split, names, files, settings, layout.colours)
        return Clips(build_once(folder, lambda temporary: _write(self, split, names, temporary)), split)


class Clips:
    """`arrays` has motion (clips, frames, columns) and affordance (clips, points, 6). Where each clip has a scene it
    also has points, neighbours, order (each point's row in the scene's file), target and to_target; else `floor` has
    one row of the first two for all."""

    def __init__(self, folder: Path, split: str) -> None:
        self.folder = folder
        self.split = split
        self.key = folder.name.rstrip("+")
        index = json.loads((folder / "index.json").read_text(encoding="utf-8"))
        self.names: list[str] = index["names"]
        self.captions: list[list[str]] = index["captions"]
        self.labels: list[dict[str, str]] = index["labels"]
        self.most_points: int = max(index["stored_points"])
        self.lengths = np.array(index["lengths"])
        self.skipped: dict[str, list[str]] = index["skipped"]
        self.content_ids: list[str] = index["content_ids"]
        self.fingerprint: str = index["fingerprint"]
        self.moments = {name: np.array(values) for name, values in index["moments"].items()}
        self.arrays: dict[str, np.ndarray] = {
            name: np.memmap(folder / f"{name}.bin", dtype, "r", shape=(len(self), *shape))
            for name, (dtype, shape) in index["arrays"].items()
        }
        self.floor = {path.stem: np.load(path) for path in sorted(folder.glob("*.npy"))}

    def __len__(self) -> int:
        return len(self.names)

    @property
    def scene_features(self) -> int:
        return (self.arrays | self.floor)["points"].shape[-1] - 3

    def some_scenes(self) -> np.ndarray:
        """Return the points of at most 64 clips, evenly spaced."""
        return self.floor["points"][None] if self.floor else self.arrays["points"][:: len(self) // 64 + 1]

    def colours(self) -> list[float]:
        """Return black and white, on the scale of the scenes' features."""
        features = self.some_scenes()[..., 3:]
        if not features.size or features.min() < 0:
            return [-1.0, 1.0]
        return [0.0, next((white for white in (1.0, 255.0) if features.max() <= white), 65535.0)]

    def report(self) -> str:
        lines = [f"{self.split}: {len(self)} clips", *_skipped_lines(self.skipped)]
        if any(len(names) > _NAMES_SHOWN for names in self.skipped.values()):
            lines.append(f"  All are named in {self.folder / 'skipped.txt'}")
        return "\n".join(lines)


def _skipped_lines(skipped: dict[str, list[str]]) -> list[str]:
    lines = []
    for cause, names in skipped.items():
        shown = [*names[:_NAMES_SHOWN], "..."] if len(names) > _NAMES_SHOWN else names
        lines.append(f"  {len(names)} left out, {cause}: {', '.join(shown)}")
    return lines


def _rows(source: Source, clip: Clip, floor: np.ndarray) -> dict[str, np.ndarray]:
    """Return one clip's row of each array."""
    joints = clip.joints
    scene = clip.scene
    rows = {}
    if scene is None:
        # The map must lie under the motion as it is stored, and h3d's heading is not quite the way that the body faces.
        joints = (
            skeleton.facing_forward(joints) if clip.vectors is None else representations.decode(clip.vectors, "h3d")
        )
        distance = points.distances(floor, joints)
    else:
        order = points.spread(scene.points, source.size.points)
        rows["points"] = scene.points[order]
        rows["order"] = order.astype(np.int32)
        rows["neighbours"] = points.neighbours(rows["points"], source.size)
        rows["target"] = np.zeros(len(order), bool) if scene.target is None else scene.target[order]
        distance = points.distances(rows["points"], joints) if scene.distance is None else scene.distance[order]
        rows["to_target"] = metrics.to_target(distance, rows["target"])  # the map's 16 bits lose long distances
    motion = representations.encode(joints, source.representation) if clip.vectors is None else clip.vectors
    rows["motion"] = np.pad(motion, ((0, source.layout.longest - len(motion)), (0, 0)))
    rows["affordance"] = points.closeness(distance, source.sigma).astype(np.float16)
    return rows


def _prepared(
    source: Source, names: list[str], floor: np.ndarray, skipped: dict[str, list[str]]
) -> Iterator[tuple[Clip, dict[str, np.ndarray]]]:
    def prepare(name: str) -> tuple[Entry, list[dict[str, np.ndarray]]]:
        try:
            entry = source.layout.read(name, source.representation)
        except Unusable as error:
            entry = Entry(skipped=[(error.args[0], f"{name} ({error.args[1]})")])
        return entry, [_rows(source, clip, floor) for clip in entry.clips]

    columns = None
    for entry, all_rows in on_all_cores(prepare, names, "Preparing clips"):
        for cause, name in entry.skipped:
            skipped[cause].append(name)
        for clip, rows in zip(entry.clips, all_rows, strict=True):
            width = rows.get("points", floor).shape[1]
            columns = columns or width
            if width == columns:
                yield clip, rows
            else:
                skipped["wrong shape"].append(f"{clip.name} (its points have {width} columns, others {columns})")


def _check_caption_files(layout: Layout, names: list[str]) -> None:
    """Name the caption files that cannot be read together, and before the slow work."""
    faults = []
    for path in dict.fromkeys(file for name in names for file in layout.files(name)):
        if path.suffix == ".txt" and path.is_file():
            try:
                read_caption_lines(path)
            except InputError as error:
                faults.append(str(error))
    if len(faults) > _FILES_SHOWN:
        faults[_FILES_SHOWN:] = [f"{len(faults) - _FILES_SHOWN} more caption files cannot be read."]
    if faults:
        raise InputError("\n".join(faults))


def _write(source: Source, split: str, names: list[str], folder: Path) -> None:
    _check_caption_files(source.layout, names)
    folder.mkdir()
    floor = points.floor(source.layout.side, source.size.points)
    if not source.layout.has_scenes:
        np.save(folder / "points.npy", floor)
        np.save(folder / "neighbours.npy", points.neighbours(floor, source.size))
    index: dict[str, Any] = defaultdict(list, skipped=defaultdict(list))
    measured: dict[str, representations.Moments] = defaultdict(representations.Moments)
    content = hashlib.sha256()
    for clip, rows in _prepared(source, names, floor, index["skipped"]):
        for name, row in rows.items():
            with (folder / f"{name}.bin").open("ab") as file:
                file.write(row.tobytes())
        index["arrays"] = {name: (row.dtype.name, row.shape) for name, row in rows.items()}
        index["names"].append(clip.name)
        index["captions"].append(clip.captions)
        index["content_ids"].append(leaks.content_id(clip))
        index["labels"].append(clip.label)
        index["stored_points"].append(0 if clip.scene is None else len(clip.scene.points))
        index["lengths"].append(len(clip.joints))
        measured["motion"].add(rows["motion"][: len(clip.joints)])
        measured["affordance"].add(rows["affordance"])
        measured["bones"].add(metrics.bone_lengths(clip.joints))
        measured["upright"].add(clip.joints[:, 15] - clip.joints[:, skeleton.FEET].mean(1))
        # What was read, not what was computed from it: another machine may round the computed values differently.
        content.update((clip.joints if clip.vectors is None else clip.vectors).tobytes())
        if clip.scene is not None:
            content.update(clip.scene.points.tobytes())
            content.update(b"" if clip.scene.distance is None else clip.scene.distance.tobytes())
    if not measured:
        lines = [f"No clip in {source.layout.root / split}.txt can be used.", *_skipped_lines(index["skipped"])]
        raise InputError("\n".join([*lines, "Put those files right, or list other clips."]))
    index["moments"] = {name: moments.result().tolist() for name, moments in measured.items()}
    _check_bodies(source, split, measured["bones"].result()[0].sum(), measured["upright"].result()[0])
    index["fingerprint"] = digest(content.hexdigest(), index["captions"], index["lengths"])
    (folder / "index.json").write_text(json.dumps(index), encoding="utf-8")
    lines = [f"{cause}: {name}\n" for cause, left_out in index["skipped"].items() for name in left_out]
    (folder / "skipped.txt").write_text("".join(lines), encoding="utf-8")


def _check_bodies(source: Source, split: str, bones: float, upright: np.ndarray) -> None:
    layout = source.layout
    if bones > 40:  # a person's add up to about 4.5 m
        raise InputError(
            f"The bones of a body in {layout.root} add up to {bones:.0f}, so the joints are not in metres. "
            "Scale them to metres."
        )
    if source.check_up and split == "train" and abs(upright[2]) > max(0.5, 3 * abs(upright[1])):
        other = "z" if layout.up == "y" else "y"
        raise InputError(
            f"The bodies in {layout.root} lie along {other.upper()}, but this layout has {layout.up.upper()} up. "
            f"Add --up {other}, or --up {layout.up} if they really are lying down."
        )

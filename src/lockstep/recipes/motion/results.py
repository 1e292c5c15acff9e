"""`lockstep eval --out`: samples in the files that afford-motion's own test writes, for its evaluation to read."""

import math
import os
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lockstep import InputError
from lockstep.recipes.motion import points
from lockstep.recipes.motion.clips import Clips, Source
from lockstep.recipes.motion.layouts import HumanML3D, Layout
from lockstep.recipes.motion.pipeline import Pipeline
from lockstep.recipes.motion.sizes import FRAMES
from lockstep.recipes.motion.skeleton import from_y_up


class Samples(NamedTuple):
    """What was made for one clip. A run of the map stage has no `rows` and no `joints`."""

    clip: int
    frames: int
    maps: np.ndarray  # (samples, points, 6)
    rows: np.ndarray  # (samples, 196, columns), not normalised
    joints: list[np.ndarray]  # each (frames, 22, 3)


class Results:
    """Made before any sampling, so that what cannot be written is refused at once."""

    def __init__(self, out: Path, pipeline: Pipeline, sets: list[tuple[Source, Clips]]) -> None:
        self._out = out
        self._pipeline = pipeline
        self._several = len(sets) > 1
        self._is_h3d = pipeline.blueprint.representation == "h3d"
        if pipeline.plant_feet and self._is_h3d:
            raise InputError("--plant-feet moves the joints, but --out writes the model's 263 columns. Give only one.")
        for source, clips in sets:
            if not pipeline.has_motion and not 0 < clips.most_points <= source.size.points:
                raise InputError(
                    f"afford-motion reads a map at every point of a stored scene. The scenes of {source.layout.root} "
                    f"have {clips.most_points} points, and this model makes {source.size.points}. "
                    "Leave --out out, or evaluate a run of --stage motion."
                )
            if pipeline.has_motion:
                for label in clips.labels:
                    _shift(source.layout, label)
        folders = [self._folder(source.layout) for source, _ in sets]
        if len(set(folders)) < len(folders):
            raise InputError("Two of the run's data folders would write the same files. Choose one with --data.")
        try:
            out.mkdir(parents=True, exist_ok=True)
            used = [path for folder in folders for path in (folder, _repeats(folder)) if any(path.glob("*"))]
        except OSError as error:
            raise self._cannot_write(error) from None
        if used:
            raise InputError(
                f"{used[0]} holds files already, and the evaluator would score them with the new ones. "
                "Give --out another folder."
            )
        if not os.access(out, os.W_OK):
            raise self._cannot_write(PermissionError("permission denied"))

    def write(self, source: Source, clips: Clips, made: list[Samples]) -> list[str]:
        """Write one set's samples, and return lines for the user."""
        layout = source.layout
        folder = self._folder(source.layout)
        counts: dict[Path, set[str]] = {}
        try:
            for samples in made:
                # An id may name a subfolder, but the evaluator lists only one folder.
                stem = clips.labels[samples.clip]["stem"].replace("/", "_")
                for place, content in self._files(folder, layout, clips, samples):
                    place.mkdir(parents=True, exist_ok=True)
                    counts.setdefault(place, set()).add(stem)
                    if isinstance(content, np.ndarray):
                        np.save(place / f"{stem}.npy", content)
                    else:
                        with (place / f"{stem}.pkl").open("wb") as file:
                            _Pickler(file, protocol=4).dump(content)
        except OSError as error:
            raise self._cannot_write(error) from None
        notes = [f"Wrote {len(stems)} files to {place}" for place, stems in counts.items()]
        if self._pipeline.has_motion and isinstance(layout, HumanML3D):
            if not self._is_h3d:
                notes.append(
                    "They hold 66 columns of joints. HumanML3D's evaluator needs a run of --representation h3d."
                )
            bare = sum(not clips.labels[samples.clip]["tokens"] for samples in made)
            if bare:
                notes.append(f"{bare} captions have no tokens, so their words stand in, which lowers R-precision.")
        return notes

    def _folder(self, layout: Layout) -> Path:
        is_humanml3d = isinstance(layout, HumanML3D)
        if not self._pipeline.has_motion:
            return self._out / ("H3D" if is_humanml3d else _set_name(layout)) / "pred_contact"
        home = self._out / _set_name(layout) if self._several else self._out
        return home / ("humanml" if is_humanml3d else "joints")

    def _files(self, folder: Path, layout: Layout, clips: Clips, samples: Samples) -> Iterator[tuple[Path, Any]]:
        label = clips.labels[samples.clip]
        caption = clips.captions[samples.clip][0]
        if not self._pipeline.has_motion:
            # Each stored point's first place in the model's order.
            _, places = np.unique(clips.arrays["order"][samples.clip], return_index=True)
            yield folder, points.to_distance(samples.maps[:, places], self._pipeline.blueprint.sigma).astype(np.float32)
            return
        joints = from_y_up(np.stack(samples.joints), layout.up).reshape(len(samples.joints), samples.frames, -1)
        tokens = label["tokens"] or " ".join(f"{word}/OTHER" for word in re.findall(r"\w+", caption.lower()))
        if isinstance(layout, HumanML3D):
            name = label["stem"].rpartition("-")[0]
            entry = {"name": name, "text": caption, "tokens": tokens.split(), "m_len": samples.frames}
            motions = samples.rows if self._is_h3d else np.pad(joints, ((0, 0), (0, FRAMES - samples.frames), (0, 0)))
            yield folder, entry | {"motion": motions[0]}
            if self._is_h3d:
                # As published, multimodality is measured on what the model gave, before it is denormalised.
                mean, std = (self._pipeline.last.weights[f"scale.{part}"].numpy() for part in ("mean", "std"))
                motions = (motions - mean) / std
            repeats = entry | {"motion": motions}
        else:
            entry = {"text": caption, "tokens": tokens, "index": int(label["stem"]), "params": None}
            entry |= _scene(layout, label)
            yield folder, entry | {"joints": joints[0]}
            repeats = entry | {"joints": joints}
        if len(joints) > 1:
            yield _repeats(folder), repeats

    def _cannot_write(self, error: OSError) -> InputError:
        return InputError(f"Cannot write to {self._out}: {error.strerror or error}. Give --out another folder.")


def _repeats(folder: Path) -> Path:
    """Return where all samples of a caption go together, for multimodality and APD."""
    return folder.with_name(f"{folder.name}_mm")


def _set_name(layout: Layout) -> str:
    return Path(os.path.abspath(layout.root)).name


def _scene(layout: Layout, row: dict[str, str]) -> dict[str, Any]:
    """Return the scene's mesh, and the move that brings it to the motion."""
    name = _set_name(layout)
    scene = row.get("scene_id", "")
    mesh = f"{scene}/{scene}_vh_clean_2.ply" if name == "HUMANISE" else f"{scene}.ply"
    shift = _shift(layout, row)
    move = np.eye(4, dtype=np.float32)
    move[:3, 3] = shift if layout.has_motions else -shift  # the custom set stores the opposite move
    return {"set": name, "scene_trans": move, "scene_mesh": str(layout.root / "scenes" / mesh)}


def _shift(layout: Layout, row: dict[str, str]) -> np.ndarray:
    cells = [row.get(f"scene_trans_{axis}", "") for axis in "xyz"]
    try:
        return np.array([math.nan if cell.lower() in ("", "na") else float(cell) for cell in cells])
    except ValueError:
        raise InputError(
            f"In the anno.csv of {layout.root}, clip {row['stem']} has the scene_trans {' '.join(cells)}, which --out "
            "needs as three numbers. Write 0.5, not 0,5."
        ) from None


class _Pickler(pickle.Pickler):
    """The evaluator runs on NumPy 1, which cannot load an array as NumPy 2 pickles it."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))
        return NotImplemented

"""Refusing to score a clip that a run trains on: the same id, its mirror image, or a copy under another id."""

import hashlib
from collections.abc import Collection, Sequence

import numpy as np

from lockstep import InputError
from lockstep.recipes.motion.layouts import SIDE_WORDS, Clip, Layout

_NAMES_SHOWN = 50


def content_id(clip: Clip) -> str:
    """Return a short hash of a clip's motion, captions and scene, which its mirror image shares."""
    # Mirroring negates one axis and swaps pairs of joints, so it changes no frame's sorted magnitudes.
    content = hashlib.sha256(np.sort(np.abs(clip.joints), axis=1).tobytes())
    captions = {SIDE_WORDS.sub("", caption.lower()) for caption in clip.captions}
    content.update(repr(sorted(captions)).encode())
    if clip.scene is not None:
        content.update(clip.scene.points.tobytes())
    return content.hexdigest()[:12]


def check_lists(layout: Layout, split: str) -> None:
    """Refuse a split that lists an id of train.txt, or the mirror image of one."""
    trained = {layout.original(name) for name in layout.names("train")}
    shared = [name for name in layout.names(split) if layout.original(name) in trained]
    _refuse(layout, split, shared, "train.txt lists too, as they are or mirrored")


def check_content(
    layout: Layout, split: str, names: Sequence[str], content_ids: Sequence[str], trained: Collection[str]
) -> None:
    """Refuse a split that holds a clip with one of the `trained` content ids, whatever its name is."""
    shared = [name for name, content in zip(names, content_ids, strict=True) if content in trained]
    _refuse(layout, split, shared, "have the motion and the captions of a training clip, or of its mirror image")


def _refuse(layout: Layout, split: str, names: list[str], cause: str) -> None:
    if names:
        shown = [*names[:_NAMES_SHOWN], "..."] if len(names) > _NAMES_SHOWN else names
        raise InputError(
            f"{layout.root / split}.txt has clips that {cause}: {', '.join(shown)}. "
            f"A score on them would be too good. Take them out of {split}.txt."
        )

"""Which pictures a run has trained on, so that neither `eval` nor a run that starts from it scores them."""

import base64
import hashlib
import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

import lockstep

Info = dict[str, Any]

TRAINED_ON = "_trained_on"
# Of each picture's hash a run keeps 6 bytes. With a million training pictures, 1 in 280 million others matches one.
_KEPT_BYTES = 6


def record(train: "lockstep.datasets.Images", earlier: Info) -> Info:
    """Return the entry of `info` for a run that trains on these, and whose weights come from the `earlier` run."""
    hashes = np.union1d(_hashes(train), _recorded(earlier)).astype("<u8")
    kept = hashes.view(np.uint8).reshape(-1, 8)[:, :_KEPT_BYTES]
    return {TRAINED_ON: base64.b64encode(kept.tobytes()).decode()}


def were_trained_on(images: "lockstep.datasets.Images", info: Info) -> np.ndarray:
    return np.isin(_hashes(images), _recorded(info))


def _hashes(images: "lockstep.datasets.Images") -> np.ndarray:
    assert images.identities is not None
    return images.identities & np.uint64(2 ** (8 * _KEPT_BYTES) - 1)


def _recorded(info: Info) -> np.ndarray:
    kept = np.frombuffer(base64.b64decode(info.get(TRAINED_ON, "")), np.uint8).reshape(-1, _KEPT_BYTES)
    return np.pad(kept, ((0, 0), (0, 8 - _KEPT_BYTES))).view("<u8")[:, 0]


def names_digest(images: "lockstep.datasets.Images") -> str:
    """Return a hash of a split's file names. Unlike its fingerprint, that does not follow the pictures' size."""
    paths = [images.path(index) for index in range(0, len(images), 1 + len(images) // 1000)]
    names = [unicodedata.normalize("NFC", path.name) for path in paths if path]
    return hashlib.sha256(ascii([len(images), names]).encode()).hexdigest()[:32]


def check_unseen(data: "dict[str, lockstep.datasets.Images]", source: Path, earlier: Info) -> None:
    """Refuse to score weights from `source` on pictures that they were trained on."""
    for split in sorted(data.keys() - {"train"}):
        images = data[split]
        seen = were_trained_on(images, earlier)
        if seen.any():
            fix = "Give the --val-fraction of that run" if images.held_out else f"Take them out of the {split} split"
            raise lockstep.InputError(
                f"{source} was trained on {seen.sum():,} of this run's {len(images):,} {split} images, such as "
                f"{images.path(int(seen.argmax()))}, which would inflate the score. {fix}, "
                "or give the folder a val/ of new pictures."
            )
        # A run that was split by position has no record, so only the very same split is safe.
        is_related = set(earlier.get("classes", ())) & set(images.classes)
        is_unknown = TRAINED_ON not in earlier and earlier.get("val_names") != names_digest(images)
        if images.held_out and is_related and is_unknown:
            raise lockstep.InputError(
                f"{source} was split by position, so it may have trained on this run's val images. If the folder is "
                "as it was then, add --split-by position and that run's --val-fraction. If it never saw these "
                "pictures, copy its weights file out of the run folder, and give the copy."
            )


def run_of(checkpoint: str) -> Path:
    """Return the run folder that a `branch_from` names."""
    is_run = Path(checkpoint, "run.json").exists()
    return Path(checkpoint if is_run else re.sub(r"(@|/checkpoints/step-)\d+/?$", "", checkpoint))


def info_of(source: Path) -> Info:
    """Return the `info` of the run that `source` is, or whose weight file or checkpoint it is."""
    folder = source.parent if source.name in ("model.safetensors", "best.safetensors", "ema.safetensors") else source
    try:
        return lockstep.Run(folder.parent.parent if folder.parent.name == "checkpoints" else folder).info
    except lockstep.InputError:
        return {}

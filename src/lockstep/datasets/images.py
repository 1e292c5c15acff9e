"""One split of an image data set."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.errors import InputError


@dataclass(frozen=True, eq=False, repr=False)
class Images:
    """Labelled uint8 pictures of one size. `images[i]` is a picture (height, width, channels) and its label."""

    classes: tuple[str, ...]
    """The class names, in label order."""
    labels: np.ndarray
    fingerprint: str
    """Follows the pictures' content, order and labels, but not where or when they were stored."""
    _pixels: np.ndarray
    _rows: np.ndarray | None = None  # A split of a memory-mapped array names its rows, so that nothing is copied.
    _path: Callable[[int], Path] | None = None
    held_out: bool = False
    """Whether these are a share of the training images, and not a split that the data set came with."""
    identities: np.ndarray | None = None
    """For the pictures of a folder, a uint64 hash of each one's pixels. Copies have equal ones."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return np.array(self._pixels[self._row(index)]), int(self.labels[index])

    def __repr__(self) -> str:
        return f"<{len(self)} images of shape {self._pixels.shape[1:]} in {len(self.classes)} classes>"

    def path(self, index: int) -> Path | None:
        """Return the file that a picture came from, if it had one of its own."""
        return self._path(self._row(index)) if self._path else None

    def where(self, keep: np.ndarray) -> "Images":
        """Return the pictures for which a boolean array is true."""
        chosen = np.flatnonzero(keep)
        part = dataclasses.replace(
            self,
            labels=self.labels[chosen],
            fingerprint=digest(self.fingerprint, chosen),
            identities=None if self.identities is None else self.identities[chosen],
        )
        if isinstance(self._pixels, np.memmap):
            return dataclasses.replace(part, _rows=chosen if self._rows is None else self._rows[chosen])
        return dataclasses.replace(part, _pixels=self._pixels[chosen])

    def tensors(
        self,
        *extra: np.ndarray,
        transform: Callable[..., Any] | None = None,
        on_device: bool | None = None,
    ) -> Any:
        """Return a dataset for `Trainer`, made of `Tensors`, whose batches are `transform(pixels, labels, *extra)`.

        Each of `extra` has one row a picture, such as a weight.
        """
        from torch.utils.data import Subset

        from lockstep.data.tensors import Tensors

        columns = [self._spread(np.asarray(column)) for column in (self.labels, *extra)]
        whole = Tensors(self._pixels, *columns, transform=transform, on_device=on_device, fingerprint=self.fingerprint)
        whole.path = self._path  # type: ignore[attr-defined]  # for `lockstep replay`
        return whole if self._rows is None else Subset(whole, self._rows)  # type: ignore[arg-type]

    def _row(self, index: int) -> int:
        return range(len(self))[index] if self._rows is None else int(self._rows[index])

    def _spread(self, column: np.ndarray) -> np.ndarray:
        if self._rows is None:
            return column
        spread = np.zeros((len(self._pixels), *column.shape[1:]), column.dtype)
        spread[self._rows] = column
        return spread


def digest(*parts: np.ndarray | bytes | str) -> str:
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            part = part.encode("utf-8", "surrogatepass")
        data = np.ascontiguousarray(part).reshape(-1).view(np.uint8).data if isinstance(part, np.ndarray) else part
        total.update(len(data).to_bytes(8, "little"))
        total.update(data)
    return total.hexdigest()[:32]


def in_memory(pixels: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> Images:
    pixels = np.require(pixels, requirements=("C", "W"))
    labels = labels.astype(np.int64)
    return Images(tuple(classes), labels, digest(pixels, labels), pixels)


def hold_out_by_content(images: Images, fraction: float, seed: int) -> dict[str, Images]:
    """Hold out each picture whose hash falls in a share of all hashes, so that no other picture can move it."""
    _check_fraction(fraction)
    assert images.identities is not None
    # Multiplying by an odd number mixes the seed into the high bits, which decide.
    key = np.uint64(int(digest(str(seed))[:16], 16))
    draws = (images.identities ^ key) * np.uint64(0x9E3779B97F4A7C15)
    return _divide(images, draws < np.uint64(int(fraction * 2**64)))


def hold_out(images: Images, fraction: float, seed: int, copies: np.ndarray | None = None) -> dict[str, Images]:
    """Hold out a share of each class, drawn by position. Pictures with equal values in `copies` stay together."""
    _check_fraction(fraction)
    return _divide(images, _held_out(images.labels, fraction, seed, copies))


def _check_fraction(fraction: float) -> None:
    if not 0 <= fraction < 1:
        raise InputError(f"val_fraction is {fraction!r}. Give a number from 0 up to 1, such as 0.2.")


def _divide(images: Images, held: np.ndarray) -> dict[str, Images]:
    if not held.any():
        return {"train": images}
    return {"train": images.where(~held), "val": dataclasses.replace(images.where(held), held_out=True)}


def _held_out(labels: np.ndarray, fraction: float, seed: int, copies: np.ndarray | None) -> np.ndarray:
    held = np.zeros(len(labels), bool)
    if not fraction:
        return held
    original = np.arange(len(labels))
    if copies is not None:
        _, first, group = np.unique(copies, return_index=True, return_inverse=True)
        original = first[group]
    # NumPy promises that RandomState's stream never changes, so a later version makes the same split.
    order = np.random.RandomState(seed).permutation(np.flatnonzero(original == np.arange(len(labels))))
    small_labels = labels[order].astype(np.min_scalar_type(labels.max()))  # these sort by radix
    by_class = order[np.argsort(small_labels, kind="stable")]
    for members in np.split(by_class, np.cumsum(np.bincount(small_labels))[:-1]):
        held[members[: min(max(round(fraction * len(members)), 1), len(members) - 1)]] = True
    return held[original]

"""Files of token ids, cut into samples of one length."""

import hashlib
import io
import itertools
import os
import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from lockstep.data.checks import check_whole
from lockstep.datasets import paths
from lockstep.datasets.display import to_stderr
from lockstep.errors import InputError, check_call

# llm.c's header is 256 int32: one of these pairs of a magic number and a version, and then the count of tokens.
_HEADERS = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_HEADER_BYTES = 1024
_OTHER_FORMATS = (".gz", ".zst", ".xz", ".bz2", ".zip", ".npz", ".pt", ".txt", ".json", ".jsonl", ".parquet", ".idx")
_HASHED_BYTES = 2**26  # of all the files together
_BLOCKS = 16  # a larger file is hashed by so many evenly spaced blocks


class _Part(NamedTuple):
    file: paths.File
    dtype: np.dtype[Any]
    offset: int
    tokens: int


class Tokens(Dataset[Any]):
    """Memory-mapped token files. Sample i is the int64 tensor of tokens `i * length` to `(i + 1) * length` inclusive.

    So `sample[:-1]` are the inputs and `sample[1:]` their targets. No sample spans two files.

    Example:
        Tokens("fineweb/train_*.bin", 1024)

    Args:
        files: A path, a folder, a pattern with wildcards or braces, or a list of those. Each file is a `.npy`, has the
            header of llm.c and modded-nanogpt, or is raw.
        length: The model's context length.
        dtype: The type in raw files, such as `"uint16"` or `np.uint32`. The other files state their own.
        transform: Maps each sample.
    """

    def __init__(
        self, files: paths.Files, length: int, dtype: Any = None, *, transform: Callable[[Any], Any] | None = None
    ) -> None:
        self.length = check_whole(length, "The length of Tokens")
        self.transform = transform
        if transform is not None:
            check_call(transform, "The transform of Tokens", ("tokens",), "transform=lambda t: (t[:-1], t[1:])")
        found = paths.expand(files, (".bin", ".npy"), "Tokens")
        raw = None if dtype is None else _as_dtype(dtype)
        self.name = paths.name_of(found)
        self._parts = [_part(file, raw) for file in found]
        self._touched = self._times_of_change()
        self._starts = [0, *itertools.accumulate((part.tokens - 1) // self.length for part in self._parts)]
        if not self._starts[-1]:
            longest = max(self._parts, key=lambda part: part.tokens)
            raise InputError(
                f"A sample needs {self.length + 1} tokens, but the longest file, {longest.file.path}, has "
                f"{longest.tokens}. Give a smaller length, or longer files."
            )
        self._first_hash = self._hash()

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        return self._read([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not Tokens.__getitem__:  # a subclass's must not be passed over
            return [self[index] for index in indices]
        return self._read(indices)

    def _read(self, indices: Sequence[int]) -> list[Any]:
        """Read these samples as the rows of one array, with one gather from each file."""
        every = range(len(self))
        starts = self._starts
        length = self.length
        by_file: dict[int, dict[int, int]] = defaultdict(dict)
        for row, index in enumerate(indices):
            position = every[index]
            number = bisect_right(starts, position) - 1
            by_file[number][row] = position - starts[number]
        block = np.empty((len(indices), length + 1), np.int64)
        for number, rows in by_file.items():
            file, dtype, offset, _ = self._parts[number]
            shape = (starts[number + 1] - starts[number], length + 1)
            size = dtype.itemsize
            samples = np.ndarray(shape, dtype, file.mapped(), offset, strides=(length * size, size))
            block[list(rows) if len(by_file) > 1 else ...] = samples[list(rows.values())]
            if os.fstat(file.open().descriptor).st_ctime_ns != self._touched[number]:
                self._check_content(file)
        read = torch.from_numpy(block).unbind()
        return list(read if self.transform is None else map(self.transform, read))

    def _place_in_file(self, index: int) -> str:
        """Return where a sample is stored, for `lockstep replay`."""
        number = bisect_right(self._starts, index) - 1
        return f"{self._parts[number].file.path}: from token {(index - self._starts[number]) * self.length}"

    def _check_content(self, file: paths.File) -> None:
        """Refuse a file that has been rewritten since it was opened.

        A tool may rewrite a file and keep its time. Its inode's time shows that, but also a mere chmod or link.
        """
        self._touched = self._times_of_change()
        if self._hash() != self._first_hash:
            self._touched = [0] * len(self._parts)
            raise file.changed()

    def _times_of_change(self) -> list[int]:
        return [os.fstat(part.file.open().descriptor).st_ctime_ns for part in self._parts]

    @cached_property
    def fingerprint(self) -> str:
        return self._first_hash

    def _hash(self) -> str:
        shapes = [(part.dtype.str, part.tokens) for part in self._parts]
        digest = hashlib.sha256(repr([self.length, *shapes]).encode())
        block = max(1024, _HASHED_BYTES // (_BLOCKS * len(self._parts)))
        for file, dtype, offset, count in self._parts:
            size = count * dtype.itemsize
            spaced = [(size - block) * number // (_BLOCKS - 1) for number in range(_BLOCKS)]
            starts = range(0, size, block) if size <= _BLOCKS * block else spaced
            for start in starts:
                digest.update(file.read(offset + start, min(block, size - start)))
        return digest.hexdigest()


def _as_dtype(given: Any) -> np.dtype[Any]:
    try:
        dtype = np.dtype(str(given).removeprefix("torch.") if isinstance(given, torch.dtype) else given)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "iu":
        raise InputError(f'The dtype of Tokens is {given!r}. Give a type of whole numbers: "uint16" or "uint32".')
    return dtype


def _part(file: paths.File, raw: np.dtype[Any] | None) -> _Part:
    if file.path.lower().endswith(_OTHER_FORMATS):
        raise InputError(
            f"{file.path} is not a plain file of tokens. Unpack or tokenize it, and write the ids with np.save()."
        )
    start = file.read(0, 2**14)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        part = _npy(file, io.BytesIO(start))
    elif len(start) >= 12 and struct.unpack_from("<i", start)[0] in {magic for magic, _ in _HEADERS}:
        header = struct.unpack_from("<iiI", start)
        if header[:2] not in _HEADERS:
            raise InputError(
                f"{file.path} has llm.c's header in version {header[1]}, which is not known. Write it as a .npy file."
            )
        part = _Part(file, np.dtype(_HEADERS[header[:2]]), _HEADER_BYTES, header[2])
    else:
        part = _raw(file, start, raw)
    needed = part.offset + part.tokens * part.dtype.itemsize
    if file.size != needed:
        raise InputError(
            f"The header of {file.path} gives {part.tokens:,} tokens, which take {needed:,} bytes, but the file has "
            f"{file.size:,}. It has been cut or added to, so copy or write it again."
        )
    if not part.tokens:
        raise InputError(f"{file.path} is empty. Write it again, or leave it out.")
    return part


def _npy(file: paths.File, start: io.BytesIO) -> _Part:
    try:
        is_first = np.lib.format.read_magic(start) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(start)
    except Exception:  # NumPy parses it as Python, so it may fail in many ways
        raise InputError(f"The header of {file.path} is damaged. Copy or write it again.") from None
    if dtype.kind not in "iu":
        raise InputError(f"{file.path} holds {dtype}, but tokens are whole numbers. Save them as uint16 or uint32.")
    if sum(size > 1 for size in shape) > 1:
        raise InputError(
            f"{file.path} has the shape {shape}, but Tokens reads one row of them. Save it flat, or if each row is a "
            "sample, use lockstep.Tensors(np.load(path, mmap_mode='r'))."
        )
    return _Part(file, dtype, start.tell(), int(np.prod(shape)))


def _raw(file: paths.File, start: bytes, dtype: np.dtype[Any] | None) -> _Part:
    if not file.size:
        return _Part(file, np.dtype(np.uint16), 0, 0)
    # No vocabulary has 2^21 ids, and two uint16 ids nearly always make a larger number.
    pairs = np.frombuffer(start, "<u4", len(start) // 4)
    likely = "uint32" if not file.size % 4 and pairs.max() < 2**21 else "uint16"
    if dtype is None:
        raise InputError(
            f"{file.path} has no header, so the type of its tokens cannot be told. Say what it was written with: "
            f'dtype="uint16" or dtype="uint32". Its first values look like {likely}.'
        )
    if file.size % dtype.itemsize:
        raise InputError(
            f"{file.path} has {file.size:,} bytes, which is no whole number of {dtype} tokens. Check the dtype. If "
            "that is right, the file has been cut, so copy or write it again."
        )
    seems_narrower = dtype == np.uint32 and likely == "uint16"
    seems_wider = dtype == np.uint16 and pairs.any() and pairs.max() < 2**16
    if seems_narrower or seems_wider:
        to_stderr(f"Warning: {file.path} is read as {dtype}, but its first values look like {likely}. Check the dtype.")
    return _Part(file, dtype, 0, file.size // dtype.itemsize)

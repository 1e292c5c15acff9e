"""Telling whether tensors have changed, without keeping a copy of them."""

import hashlib
import math
import zlib
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from lockstep import compat
from lockstep.pytree import raw_bytes, same_bits

_SAMPLED_VALUES = 4096

_ALIGN = 64  # each tensor starts at a multiple of this, as in parallel/flat.py
_ROW = _ALIGN * 1021  # it fits a CPU's cache, and a prime keeps it out of step with the rows of any usual matrix
_WORDS = {1: torch.int8, 2: torch.int16}  # by a value's size. Wider ones are read as int32
_ROWS_IN_CACHE = 12  # a CPU also reads about so many side by side more quickly than one
_FEWEST_ROWS_IN_PLACE = 8
_MOST_ROWS_AT_ONCE = 256
_MOST_ROWS_JOINED = 32  # it bounds the memory for copies


class _Piece(NamedTuple):
    """A tensor's bits as integers, and where they begin if all the tensors are laid end to end."""

    start: int
    words: torch.Tensor


def checksum(tensors: Iterable[torch.Tensor], sampled: bool = False) -> int:
    """Return a CRC of the tensors' shapes and bits. torch's own hash is an XOR, in which two flips can cancel.

    With `sampled`, only evenly spaced values of each are read, so that a look at a large model costs next to nothing.
    Of a sharded tensor, only this rank's part counts.
    """
    value = 0
    for tensor in tensors:
        dense = compat.local(tensor.detach()).to_dense()
        if sampled:
            dense = dense.reshape(-1)[:: 1 + dense.numel() // _SAMPLED_VALUES]
        value = zlib.crc32(repr(tuple(tensor.shape)).encode(), value)
        value = zlib.crc32(raw_bytes(dense.cpu()).numpy().data, value)
    return value


class StepChecksums:
    """The checksums of one phase's summed gradient, and of the weights that its update leaves.

    They are made on the device, in one pass over the memory. The tensors' bits are read as integers, laid end to end,
    cut into rows, and the rows are added up. The checksum is a weighted sum of the one row that results. Integers add
    up alike in any order, so it does not matter how the tensors are sharded.

    Any one changed value changes it. Two changes can cancel only if they lie a whole number of rows apart.
    """

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        buffers: Sequence[torch.Tensor],
        device: torch.device,
        on_host: bool,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        """Give the `group` if the parameters and gradients are sharded over its ranks."""
        self._group = group
        # Every rank has all the buffers, so only one may add them in.
        self._weights = [*parameters, *buffers]
        has_buffers = group is None or group.rank() == 0
        self._counted_weights = bytes([True] * len(parameters) + [has_buffers] * len(buffers))
        self._has_usual_layouts = all(_in_order(compat.local(parameter)).is_contiguous() for parameter in parameters)
        self._rows = torch.zeros((2, _ROW), dtype=torch.int32, device=device)
        fold = _HostFold if on_host else _DeviceFold
        self._gradient_fold = fold(self._rows[0], is_sharded=group is not None)
        self._weights_fold = fold(self._rows[1], is_sharded=group is not None)
        self._host_rows = self._rows.numpy() if on_host else None
        self._device_factors = None if on_host else torch.from_numpy(_factors()).to(device)

    def read_gradient(self, grads: Sequence[torch.Tensor], used: bytes, vector: torch.Tensor | None) -> float | None:
        """Read the gradients that `used` flags. If they are views of one `vector`, that is quicker to read.

        On the host, that also returns the sum of the vector's values, which spares `Total.probe` a pass of its own.
        """
        fold = self._gradient_fold
        if vector is None or not self._has_usual_layouts or 0 in used:
            fold.add_up(grads, used)
        elif isinstance(fold, _HostFold):
            return fold.add_up_and_sum(vector)
        else:
            fold.add_up([vector], b"\x01")
        return None

    def forget_gradient(self, unless: torch.Tensor) -> None:
        """Count the gradient as nothing, unless this flag is true. A NaN's bits may depend on the number of ranks."""
        self._rows[0].mul_(unless)

    def finish(self) -> tuple[int, int] | torch.Tensor:
        """Read the weights, and return both checksums, on a GPU as a tensor. Every rank of a group must call this."""
        self._weights_fold.add_up(self._weights, self._counted_weights)
        if self._group is not None:
            dist.all_reduce(self._rows, group=self._group)
        if self._device_factors is not None:
            return (self._rows * self._device_factors).sum(1)
        assert self._host_rows is not None
        width = max(self._gradient_fold.width, self._weights_fold.width)  # a small model leaves the rest at zero
        of_gradient, of_weights = self._host_rows[:, :width].dot(_factors()[:width]).tolist()
        return of_gradient, of_weights

    @property
    def weights(self) -> list[torch.Tensor]:
        """The tensors that `has_same_weights` answers for. Sharded ones would need the other ranks."""
        return self._weights if self._group is None else []

    def has_same_weights(self) -> bool:
        """Return whether those tensors still have the checksum that `finish` has last found."""
        if self._group is not None:
            return True
        row = self._rows[1]
        as_finished = row.clone()
        self._weights_fold.add_up(self._weights, self._counted_weights)
        is_same = same_bits(row, as_finished)
        row.copy_(as_finished)
        return is_same

    def close(self) -> None:
        """Let go of the tensors that have been read, so that their memory can be freed."""
        self._gradient_fold.forget()
        self._weights_fold.forget()


class _Fold:
    """Adds tensors up into one row. How to cut them is worked out once, and kept while they stay where they are."""

    def __init__(self, row: torch.Tensor, is_sharded: bool) -> None:
        self._row = row
        self._is_sharded = is_sharded
        self._planned_for: object = None
        self.width = 0
        """How much of the row the tensors reach."""

    def add_up(self, tensors: Sequence[torch.Tensor], counted: bytes) -> None:
        """Overwrite the row. A tensor that is not `counted` keeps its place, but adds nothing."""
        self._follow(tensors, counted)
        self._run()

    def forget(self) -> None:
        self._plan([])
        self._planned_for = None

    def _follow(self, tensors: Sequence[torch.Tensor], counted: bytes) -> None:
        on_this_rank = map(compat.local, tensors) if self._is_sharded else tensors
        places = (counted, *map(torch.Tensor.data_ptr, on_this_rank))
        if places != self._planned_for:
            pieces, length, are_views = _lay_out(tensors, counted)
            self.width = max(self.width, min(length, _ROW))
            self._plan(pieces)
            self._planned_for = places if are_views else None

    def _plan(self, pieces: list[_Piece]) -> None:
        raise NotImplementedError

    def _run(self) -> None:
        raise NotImplementedError


class _HostFold(_Fold):
    """Adds a large tensor's rows in blocks, and all the rest with NumPy, whose calls cost a fraction of torch's."""

    def __init__(self, row: torch.Tensor, is_sharded: bool) -> None:
        super().__init__(row, is_sharded)
        self._sum_of_block = torch.empty_like(row)

    def _plan(self, pieces: list[_Piece]) -> None:
        row = self._row.numpy()
        self._used_part = row[: self.width]
        self._blocks: list[torch.Tensor] = []
        self._pairs = []  # each a part of the row, and the words to add to it
        for piece in pieces:
            rows, ends = _whole_rows(piece)
            if len(rows):
                self._blocks += rows.view(-1, _ROW).tensor_split(math.ceil(len(rows) / _ROW / _ROWS_IN_CACHE))
            for start, words in ends:
                column = start % _ROW
                for part in np.split(words.numpy(), range(_ROW - column, len(words), _ROW)):
                    self._pairs.append((row[column : column + len(part)], part))
                    column = 0

    def _run(self) -> None:
        self._add_pairs()
        for block in self._blocks:
            self._add_block(block)

    def add_up_and_sum(self, vector: torch.Tensor) -> float:
        """Add up one vector, and return the sum of its values. Each block is summed while it is still in the cache."""
        self._follow([vector], b"\x01")
        self._add_pairs()
        total = 0.0
        summed = 0
        for block in self._blocks:
            self._add_block(block)
            values = block.view(vector.dtype)
            total += values.sum().item()
            summed += values.numel()
        rest = vector[summed:] if summed else vector
        return total + rest.sum().item()

    def _add_pairs(self) -> None:
        """Start the row anew, with all that is in no block."""
        self._used_part.fill(0)
        for target, part in self._pairs:
            np.add(target, part, target)

    def _add_block(self, block: torch.Tensor) -> None:
        torch.sum(block, 0, dtype=torch.int32, out=self._sum_of_block)
        self._row.add_(self._sum_of_block)


class _DeviceFold(_Fold):
    """Adds in few kernels: the rows of a large tensor where they lie, and all the rest after joining it into blocks."""

    def __init__(self, row: torch.Tensor, is_sharded: bool) -> None:
        super().__init__(row, is_sharded)
        self._zeros = torch.zeros_like(row)

    def _plan(self, pieces: list[_Piece]) -> None:
        self._blocks: list[list[torch.Tensor]] = []  # the vectors of each make whole rows
        small: list[_Piece] = []
        for piece in pieces:
            rows, ends = _whole_rows(piece)
            if len(rows):
                self._blocks += [[part] for part in rows.split(_MOST_ROWS_AT_ONCE * _ROW)]
            small += ends

        block: list[torch.Tensor] = []
        length = 0
        for start, words in small:
            if length + len(words) > _MOST_ROWS_JOINED * _ROW:
                self._close(block, length)
                block = []
                length = 0
            gap = (start - length) % _ROW
            block += [self._zeros[:gap], words]
            length += gap + len(words)
        self._close(block, length)

    def _close(self, block: list[torch.Tensor], length: int) -> None:
        """Fill a block up to whole rows, and add it to the plan."""
        parts = [part for part in (*block, self._zeros[: -length % _ROW]) if len(part)]
        self._blocks.append(parts or [self._zeros])

    def _run(self) -> None:
        for number, parts in enumerate(self._blocks):
            rows = (parts[0] if len(parts) == 1 else torch.cat(parts)).view(-1, _ROW)
            if number == 0:
                torch.sum(rows, 0, dtype=torch.int32, out=self._row)
            else:
                self._row.add_(rows.sum(0, dtype=torch.int32))


def _whole_rows(piece: _Piece) -> tuple[torch.Tensor, list[_Piece]]:
    """Return the words of a large piece that make whole rows, and the pieces that remain. A small one remains whole."""
    start, words = piece
    first = -start % _ROW
    rows = (len(words) - first) // _ROW
    if rows < _FEWEST_ROWS_IN_PLACE:
        return words[:0], [piece]
    last = first + rows * _ROW
    return words[first:last], [_Piece(start, words[:first]), _Piece(0, words[last:])]


def _lay_out(tensors: Sequence[torch.Tensor], counted: bytes) -> tuple[list[_Piece], int, bool]:
    """Lay the tensors end to end, as a flat gradient has them.

    Return this rank's pieces, the length of all ranks' together, and whether the pieces are views and not copies.
    """
    pieces = []
    start = 0
    are_views = True
    for tensor, is_counted in zip(tensors, counted, strict=True):
        reals_per_value = 2 if tensor.is_complex() else 1
        words_per_real = max(1, tensor.dtype.to_real().itemsize // 4)
        ordered = _in_order(compat.local(tensor).detach())
        if is_counted and ordered.numel():
            values_before = compat.rows_of(tensor).start * tensor.shape[1:].numel() if compat.is_sharded(tensor) else 0
            words = raw_bytes(ordered).view(_WORDS.get(tensor.dtype.itemsize, torch.int32))
            pieces.append(_Piece(start + values_before * reals_per_value * words_per_real, words))
            are_views &= ordered.is_contiguous()
        start += -(-tensor.numel() * reals_per_value // _ALIGN) * _ALIGN * words_per_real
    return pieces, start, are_views


def _in_order(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view whose values are in the order in which they are read. Channels-last is read as it lies."""
    is_channels_last = tensor.dim() >= 4 and not tensor.is_contiguous() and tensor.movedim(1, -1).is_contiguous()
    return tensor.movedim(1, -1) if is_channels_last else tensor


@cache
def _factors() -> np.ndarray:
    """Return a fixed odd number for each place in a row. They are part of the run folder's format."""
    random_bytes = hashlib.shake_128(b"lockstep").digest(8 * _ROW)
    return np.frombuffer(random_bytes, "<i8") | 1

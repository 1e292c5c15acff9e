"""The update under `fsdp`: a norm and optimizer steps whose bits do not depend on where the rows are cut."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim import Optimizer

from lockstep import compat
from lockstep.cluster.notices import Notices
from lockstep.cluster.world import Link
from lockstep.optim import optimizer_trials as trials
from lockstep.optim.optimizer_state import inner_optimizers
from lockstep.optim.optimizers import keeps_own_state, parameters_of, takes_plain_rows
from lockstep.optim.sharding import Sharding

_BITS = 19  # the largest gradient is scaled to 2^19, so 2^24 squares fit in an int64
_CHUNKS = {"cpu": 2**17, "cuda": 2**24}  # one fits a CPU's cache, and the other needs few launches
_VECTOR = 64  # a CPU's kernels take up to so many elements at once, and round the ones left over differently


def can_shard_by_rows(optimizer: Optimizer) -> bool:
    """Return whether the optimizer can step, save and load a part of each parameter's rows."""
    needs_whole_tensors = isinstance(optimizer, torch.optim.Adafactor | torch.optim.Muon | torch.optim.LBFGS)
    return not (needs_whole_tensors or keeps_own_state(optimizer) or inner_optimizers(optimizer))


class ByRows(Sharding):
    """On one process too, where the rows are whole tensors."""

    def __init__(
        self, names: dict[nn.Parameter, str], link: Link, notices: Notices, optimizers: list[Optimizer]
    ) -> None:
        self._names, self._link, self._notices = names, link, notices
        sharded = optimizers if link.group is not None else []
        self._elementwise = list(filter(takes_plain_rows, sharded))
        self._unknown = [own for own in sharded if own not in self._elementwise]
        for optimizer in list(self._unknown):
            self._judge(optimizer, trials.first_obstacle(optimizer, names, _some_rows))
        on_threads = link.device.type == "cpu" and torch.get_num_threads() > 1
        for group in (group for own in sharded for group in own.param_groups if on_threads):
            if not group.get("fused") and any(p.dtype.itemsize < 4 and p.requires_grad for p in group["params"]):
                notices.leave_promise("on several threads, fsdp rounds 16-bit weights by their place. Use fused=True")

    def norm(self, grads: list[torch.Tensor]) -> torch.Tensor:
        """The squares are rounded to whole multiples of one small unit, and integers add up alike in any order."""
        dtype = reduce(torch.promote_types, (grad.dtype.to_real() for grad in grads), torch.float32)
        own, device = [_real(compat.local(grad)) for grad in grads], self._link.device
        unit = largest(own, dtype, self._link).clamp(min=1e-30) / 2**_BITS
        chunks = _chunks(own or [torch.zeros(1, device=device)], _CHUNKS[device.type])
        sums = torch.stack([chunk.to(dtype).div_(unit).square_().round_().long().sum() for chunk in chunks])
        halves = torch.stack([sums >> 31, sums & 2**31 - 1]).sum(1)
        high, low = _over_ranks(halves, dist.ReduceOp.SUM, self._link).double()
        return low.add(high, alpha=2**31).sqrt().to(dtype) * unit

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        """torch's own optimizers get plain tensors, and so run the kernels that they run under `exact`."""
        if optimizer not in self._elementwise:
            yield
            return
        state, members = optimizer.state, [group["params"] for group in optimizer.param_groups]
        windows = {p: _Window(p, state[p]) for p in parameters_of(optimizer) if p.grad is not None}
        optimizer.state = defaultdict(dict, {window.weight: window.state for window in windows.values()})
        for group in optimizer.param_groups:
            group["params"] = [windows[p].weight for p in group["params"] if p in windows]
        try:
            yield
        finally:
            optimizer.state = state
            for group, own in zip(optimizer.param_groups, members, strict=True):
                group["params"] = own
        for parameter, window in windows.items():
            window.close(state[parameter])

    def check(self) -> None:
        """An optimizer may change its ways later in a run."""
        for optimizer in list(self._unknown):
            with suppress(Exception):  # its state need not make sense when it is cut down
                self._judge(optimizer, trials.obstacle(optimizer, self._names, _some_rows, steps=2))

    def _judge(self, optimizer: Optimizer, reason: str | None) -> None:
        if reason:
            self._unknown.remove(optimizer)
            self._notices.leave_promise(f"{type(optimizer).__name__} may step fsdp's rows to other bits, as {reason}")


class _Window:
    """This rank's rows of a parameter, its gradient and its state, as plain tensors.

    On a CPU they are padded, so that each element falls on the place in a vector that it has in the whole tensor.
    """

    def __init__(self, parameter: nn.Parameter, state: dict[str, Any]) -> None:
        self._parameter, self._own, rows = parameter, compat.local(parameter).detach(), compat.rows_of(parameter)
        start, stop = (row * math.prod(parameter.shape[1:]) for row in (rows.start, rows.stop))
        padding = start % _VECTOR, min(-stop % _VECTOR, parameter.numel() - stop)
        self._padding = padding if self._own.is_cpu and start < stop and any(padding) else None
        self.weight = self._padded(self._own)
        self.weight.grad = self._padded(compat.local(parameter.grad))
        self.state = {key: self._padded(compat.local(v)) if compat.is_sharded(v) else v for key, v in state.items()}

    def close(self, state: dict[str, Any]) -> None:
        if self._padding:
            self._own.copy_(self._rows(self.weight))
        for key in list(self.state):
            value = self.state.pop(key)
            if not (torch.is_tensor(value) and value.shape == self.weight.shape):
                state[key] = value
            elif state.get(key) is None:
                state[key] = compat.sharded_like(self._parameter, self._rows(value), copy=bool(self._padding))
            elif value is not compat.local(state[key]):
                compat.local(state[key]).copy_(self._rows(value))

    def _padded(self, tensor: torch.Tensor) -> torch.Tensor:
        return F.pad(tensor.flatten(), self._padding) if self._padding else tensor

    def _rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.narrow(0, self._padding[0], self._own.numel()).view_as(self._own) if self._padding else tensor


def largest(tensors: Sequence[torch.Tensor], dtype: torch.dtype, link: Link) -> torch.Tensor:
    """The largest magnitude on any rank. It is infinite if any value is not finite."""
    values = [_real(tensor) for tensor in tensors if tensor.numel()] or [torch.zeros(1, device=link.device)]
    # On a CPU, aminmax is many times quicker than a norm.
    ends = [end for own in values for end in own.aminmax()] if values[0].is_cpu else compat.norm_each(values, math.inf)
    own = torch.linalg.vector_norm(torch.stack(ends), math.inf).to(dtype).nan_to_num(math.inf, math.inf)
    return _over_ranks(own, dist.ReduceOp.MAX, link)


def _over_ranks(tensor: torch.Tensor, op: Any, link: Link) -> torch.Tensor:
    if link.group is not None:
        dist.all_reduce(tensor, op, link.group)
    return tensor


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _chunks(tensors: Sequence[torch.Tensor], size: int) -> Iterator[torch.Tensor]:
    """Copies of all the values, at most `size` at a time."""
    held, count = list[torch.Tensor](), 0
    for piece in (piece for tensor in tensors for piece in tensor.flatten().split(size)):
        if count + len(piece) > size:
            yield torch.cat(held)
            held, count = [], 0
        held.append(piece)
        count += len(piece)
    if held:
        yield torch.cat(held)


def _some_rows(parameter: nn.Parameter, rows: int) -> slice:
    return slice(rows // 3, None)

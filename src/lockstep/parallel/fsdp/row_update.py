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
    """Lets each rank step its rows of every parameter. One process uses it too, with whole tensors, for the norm."""

    def __init__(
        self, names: dict[nn.Parameter, str], link: Link, notices: Notices, optimizers: list[Optimizer]
    ) -> None:
        self._names = names
        self._link = link
        self._notices = notices
        sharded = optimizers if link.group is not None else []
        self._elementwise = [optimizer for optimizer in sharded if takes_plain_rows(optimizer)]
        self._on_trial = [optimizer for optimizer in sharded if optimizer not in self._elementwise]
        for optimizer in list(self._on_trial):
            self._judge(optimizer, trials.first_obstacle(optimizer, names, _some_rows))
        uses_threads = link.device.type == "cpu" and torch.get_num_threads() > 1
        if uses_threads and any(_steps_16_bits_unfused(optimizer) for optimizer in sharded):
            notices.leave_promise("on several threads, fsdp rounds 16-bit weights by their place. Use fused=True")

    def norm(self, grads: list[torch.Tensor]) -> torch.Tensor:
        """Return the norm of the whole gradient, with the same bits wherever the rows are cut.

        The squares are rounded to whole multiples of one small unit, and integers add up alike in any order.
        """
        device = self._link.device
        dtype = reduce(torch.promote_types, (grad.dtype.to_real() for grad in grads), torch.float32)
        rows = [_real(compat.local(grad)) for grad in grads]
        unit = largest(rows, dtype, self._link).clamp(min=1e-30) / 2**_BITS
        chunks = _chunks(rows or [torch.zeros(1, device=device)], _CHUNKS[device.type])
        sums = (chunk.to(dtype).div_(unit).square_().round_().long().sum() for chunk in chunks)
        # The low and the high 32 bits are added apart, so that the total cannot overflow.
        halves = reduce(torch.add, (each.view(1).view(torch.uint32).long() for each in sums))
        low, high = _over_ranks(halves, dist.ReduceOp.SUM, self._link).double()
        return torch.sqrt(low.add(high, alpha=2**32), out=torch.empty_like(unit)) * unit

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        """Give torch's optimizers plain tensors, so that they run the kernels that they run under `exact`."""
        if optimizer not in self._elementwise:
            yield
            return
        state = optimizer.state
        parameters_by_group = [group["params"] for group in optimizer.param_groups]
        with_grad = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
        windows = {parameter: _Window(parameter, state[parameter]) for parameter in with_grad}
        optimizer.state = defaultdict(dict, {window.weight: window.state for window in windows.values()})
        for group in optimizer.param_groups:
            group["params"] = [windows[parameter].weight for parameter in group["params"] if parameter in windows]
        try:
            yield
        finally:
            optimizer.state = state
            for group, parameters in zip(optimizer.param_groups, parameters_by_group, strict=True):
                group["params"] = parameters
        for parameter, window in windows.items():
            window.write_back(state[parameter])

    def check(self) -> None:
        """Try each optimizer that is not known to be elementwise again, as it may act otherwise later in a run."""
        for optimizer in list(self._on_trial):
            with suppress(Exception):  # its state need not make sense when it is cut down
                self._judge(optimizer, trials.obstacle(optimizer, self._names, _some_rows, steps=2))

    def _judge(self, optimizer: Optimizer, obstacle: str | None) -> None:
        """If a trial has found an obstacle, tell the user, and try that optimizer no more."""
        if obstacle:
            self._on_trial.remove(optimizer)
            self._notices.leave_promise(f"{type(optimizer).__name__} may step fsdp's rows to other bits, as {obstacle}")


def _steps_16_bits_unfused(optimizer: Optimizer) -> bool:
    unfused = [group for group in optimizer.param_groups if not group.get("fused")]
    parameters = [parameter for group in unfused for parameter in group["params"]]
    return any(parameter.requires_grad and parameter.dtype.itemsize < 4 for parameter in parameters)


class _Window:
    """This rank's rows of a parameter, its gradient and its state, as plain tensors.

    On a CPU they are padded, so that each element falls on the place in a vector that it has in the whole tensor.
    """

    def __init__(self, parameter: nn.Parameter, state: dict[str, Any]) -> None:
        self._parameter = parameter
        self._local = compat.local(parameter).detach()
        rows = compat.rows_of(parameter)
        row_length = math.prod(parameter.shape[1:])
        start = rows.start * row_length
        stop = rows.stop * row_length
        padding = (start % _VECTOR, min(-stop % _VECTOR, parameter.numel() - stop))
        self._padding = padding if self._local.is_cpu and start < stop and any(padding) else None
        self.weight = self._padded(self._local)
        self.weight.grad = self._padded(compat.local(parameter.grad))
        self.state = {
            key: self._padded(compat.local(value)) if compat.is_sharded(value) else value
            for key, value in state.items()
        }

    def write_back(self, state: dict[str, Any]) -> None:
        """After the optimizer's step, copy the results into the sharded parameter and its `state`."""
        if self._padding:
            self._local.copy_(self._unpadded(self.weight))
        for key in list(self.state):
            value = self.state.pop(key)
            is_elementwise = torch.is_tensor(value) and value.shape == self.weight.shape
            if not is_elementwise:
                state[key] = value
            elif state.get(key) is None:
                state[key] = compat.sharded_like(self._parameter, self._unpadded(value), copy=bool(self._padding))
            elif value is not compat.local(state[key]):
                compat.local(state[key]).copy_(self._unpadded(value))

    def _padded(self, tensor: torch.Tensor) -> torch.Tensor:
        return F.pad(tensor.flatten(), self._padding) if self._padding else tensor

    def _unpadded(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._padding:
            return tensor
        return tensor.narrow(0, self._padding[0], self._local.numel()).view_as(self._local)


def largest(tensors: Sequence[torch.Tensor], dtype: torch.dtype, link: Link) -> torch.Tensor:
    """Return the largest magnitude in the tensors of all ranks. It is infinite if any value is not finite."""
    values = [_real(tensor) for tensor in tensors if tensor.numel()] or [torch.zeros(1, device=link.device)]
    if values[0].is_cpu:  # there, aminmax is many times quicker than a norm
        extremes = [extreme for tensor in values for extreme in tensor.aminmax()]
    else:
        extremes = compat.norm_each(values, math.inf)
    on_this_rank = torch.linalg.vector_norm(torch.stack(extremes), math.inf).to(dtype).nan_to_num(math.inf, math.inf)
    return _over_ranks(on_this_rank, dist.ReduceOp.MAX, link)


def _over_ranks(tensor: torch.Tensor, op: Any, link: Link) -> torch.Tensor:
    if link.group is not None:
        dist.all_reduce(tensor, op, link.group)
    return tensor


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _chunks(tensors: Sequence[torch.Tensor], size: int) -> Iterator[torch.Tensor]:
    """Yield copies of all the tensors' values, at most `size` at a time."""
    held: list[torch.Tensor] = []
    count = 0
    for tensor in tensors:
        for piece in tensor.flatten().split(size):
            if count + len(piece) > size:
                yield torch.cat(held)
                held = []
                count = 0
            held.append(piece)
            count += len(piece)
    if held:
        yield torch.cat(held)


def _some_rows(parameter: nn.Parameter, rows: int) -> slice:
    """Return the rows on which a trial steps an optimizer, in place of some rank's."""
    return slice(rows // 3, None)

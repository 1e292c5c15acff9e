"""Running a step's forward pass on chosen examples, and reading its values and buffers as totals and counts.

checks/split.py compares such runs. Two things that are meant to depend on the micro-batch would hide what it looks
for, so they are switched off here: BatchNorm keeps fixed statistics, and dropout drops nothing.
"""

import enum
import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch

from lockstep import compat
from lockstep.checks.pools import Pool
from lockstep.checks.trial import Trial
from lockstep.compute import denominators
from lockstep.compute.buffers import Buffers
from lockstep.compute.denominators import CountedMean
from lockstep.compute.metrics import EFFECTS, Weighted
from lockstep.compute.step_function import StepFunction
from lockstep.data import seeds

# torch's functions that drop values while their `training` argument is true
_DROPOUT_FUNCTIONS = {
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "alpha_dropout",
    "feature_alpha_dropout",
    "multi_head_attention_forward",
}


class Average(enum.Enum):
    """A way to average over micro-batches."""

    BY_COUNT = enum.auto()  # a scalar, by the count that torch divided it by
    BY_EXAMPLES = enum.auto()  # a scalar, or one number for each example
    WEIGHTED = enum.auto()  # by the count that the step gave
    OF_BUFFER = enum.auto()  # a buffer's change, by examples


class Reading(NamedTuple):
    """A value or a buffer, with one way to average it. A scalar that has a count can be read in two ways."""

    name: str
    average: Average


class Share(NamedTuple):
    """What one micro-batch adds to a reading. The mean is the sum of all totals over the sum of all counts."""

    total: torch.Tensor  # float64: a scalar, or a buffer's change
    count: float  # type: ignore[assignment]


class Run(NamedTuple):
    """What the step gave for some of a pool's examples."""

    pool: Pool
    rows: list[int]
    seed: int
    size: int  # its number of examples
    shares: dict[Reading, Share]
    has_scalars: bool  # whether the step has reduced a value over the examples itself
    draws: Any  # None if it drew no random numbers. Otherwise it is equal for runs that drew the same ones
    epsilon: float  # that of the coarsest floating-point type which it used


class _Needs(NamedTuple):
    """What a step may need in order to run at all. It goes without, if it can."""

    activations: bool  # it may compute a gradient itself, as a gradient penalty does. They take memory
    autocast: bool  # its tensors may have several types. Rounding then hides small faults


_NEEDS_TO_TRY = (_Needs(False, False), _Needs(True, False), _Needs(True, True))


class StepReader:
    """Runs one step function, in the model's current mode. Use it inside `Trial.run`."""

    def __init__(self, trial: Trial, step: StepFunction) -> None:
        self._trial = trial
        self._step = step
        self._slots = trial.attributes.buffer_slots()
        self._buffers = Buffers(trial.model, self._slots.values())
        self._batchnorm = _FixedBatchNorm(trial.model)
        self._needs_to_try: tuple[_Needs, ...] = _NEEDS_TO_TRY
        self._states_by_seed: dict[int, Any] = {}  # of the generators, before anything has drawn from them

    def run(self, pool: Pool, rows: list[int], seed: int) -> Run:
        """Run the step's forward pass on some of a pool's examples. Raise whatever the step raises."""
        for number, needs in enumerate(self._needs_to_try[:-1]):
            with suppress(RuntimeError):
                run = self._run(pool, rows, seed, needs)
                self._needs_to_try = self._needs_to_try[number:]
                return run
        run = self._run(pool, rows, seed, self._needs_to_try[-1])
        self._needs_to_try = self._needs_to_try[-1:]
        return run

    def _run(self, pool: Pool, rows: list[int], seed: int, needs: _Needs) -> Run:
        device = self._trial.device
        batch, size = pool.take(rows)
        seeds.reseed(seed, device)
        if seed not in self._states_by_seed:
            self._states_by_seed[seed] = seeds.state(device)

        with self._buffers.restored():
            buffers_before = self._copy_buffers()
            with self._observing(needs) as observer:
                output = self._trial.call(self._step.as_given, batch)
            buffers_after = self._copy_buffers()

        values = _values_of(output)
        shares = dict(_shares_of_values(values, size)) | dict(_shares_of_buffers(buffers_before, buffers_after, size))
        has_scalars = any(_is_reduced(value, size) for value in values.values())
        state = seeds.state(device)
        # The shapes tell whether the same random numbers have also gone to the same places.
        draws = None if state == self._states_by_seed[seed] else (state, observer.shapes)
        return Run(pool, rows, seed, size, shares, has_scalars, draws, observer.epsilon)

    def _copy_buffers(self) -> dict[str, torch.Tensor]:
        return {name: table[key].detach().clone() for name, (table, key) in self._slots.items()}

    @contextmanager
    def _observing(self, needs: _Needs) -> Iterator["_Observer"]:
        with ExitStack() as stack:
            stack.enter_context(self._batchnorm.in_use())
            if needs.autocast:
                stack.enter_context(self._step.running())
            if not needs.activations:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_forget_activation, _miss_activation))
            yield stack.enter_context(_Observer())


def _forget_activation(activation: torch.Tensor) -> None:
    """Keep nothing for a backward pass that never comes, so that a run needs less memory than a micro-batch."""


def _miss_activation(nothing: None) -> torch.Tensor:
    raise RuntimeError("the step needs its activations")


class _FixedBatchNorm:
    """BatchNorm makes examples interact by design. With this, each layer keeps the statistics that it first saw."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._torch_batch_norm = torch.batch_norm
        self._buffer_ids = {id(buffer) for buffer in model.buffers()}
        self._statistics: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}
        self._calls = itertools.count()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Enter this around one call of the step."""
        self._calls = itertools.count()
        with compat.replacing_batch_norm(self._batch_norm):
            yield

    def _batch_norm(self, x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *rest: Any) -> Any:
        has_known_layer = id(mean) in self._buffer_ids
        # Instance normalisation is often written as a BatchNorm of one row, whose channels are all the examples'.
        if not training or (len(x) == 1 and not has_known_layer):
            return self._torch_batch_norm(x, weight, bias, mean, var, training, *rest)
        layer = id(mean) if has_known_layer else (next(self._calls), x.shape[1])
        if layer not in self._statistics:
            dtype = x.dtype if weight is None else weight.dtype
            var, mean = torch.var_mean(x.detach().to(dtype), [0, *range(2, x.dim())], correction=0)
            self._statistics[layer] = mean, var + 0.01  # a few examples may have next to no variance
        mean, var = self._statistics[layer]
        return self._torch_batch_norm(x, weight, bias, mean, var, False, *rest)


class _Observer(denominators.Denominators):
    """Tags scalars with their counts, switches dropout off, and notes the shapes and the precision of a step."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[torch.Size] = []
        self.epsilon = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs:
            name = getattr(func, "__name__", "")
            if name in _DROPOUT_FUNCTIONS and "training" in kwargs:
                kwargs = kwargs | {"training": False}
            elif name == "scaled_dot_product_attention" and "dropout_p" in kwargs:
                kwargs = kwargs | {"dropout_p": 0.0}
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, torch.Tensor) and not result.is_nested:
            self.shapes.append(result.shape)
            if result.is_floating_point():
                self.epsilon = max(self.epsilon, torch.finfo(result.dtype).eps)
        return result


def _values_of(output: Any) -> dict[str, Any]:
    if not isinstance(output, Mapping):  # the rows for a batch_loss
        return {}
    return {name: value for name, value in output.items() if name != EFFECTS}


def _is_reduced(value: Any, size: int) -> bool:
    """Return whether a value is surely a scalar. For a single example, the shape (1,) may be that example's row."""
    return denominators.is_scalar(value) and (size > 1 or getattr(value, "ndim", 0) == 0)


def _total_of(value: Any) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64).detach().sum().cpu()


def _shares_of_values(values: dict[str, Any], size: int) -> Iterator[tuple[Reading, Share]]:
    """Yield each way to read each value, with the total and the count that `metrics.measure` would give it."""
    for name, value in values.items():
        if isinstance(value, Weighted):
            count = float(_total_of(value.count))
            yield Reading(name, Average.WEIGHTED), Share(_total_of(value.total if count else 0), count)
        elif math.prod(getattr(value, "shape", ())) == 1:
            yield Reading(name, Average.BY_EXAMPLES), Share(_total_of(value) * size, size)
            counted = CountedMean.of(value)
            if counted.factors is not None and _is_reduced(value, size):
                count = float(counted.weight(size, is_loss=name == "loss"))
                yield Reading(name, Average.BY_COUNT), Share(_total_of(value if count else 0) * count, count)
        elif value.numel() == size:
            yield Reading(name, Average.BY_EXAMPLES), Share(_total_of(value), size)


def _shares_of_buffers(
    before: dict[str, torch.Tensor], after: dict[str, torch.Tensor], size: int
) -> Iterator[tuple[Reading, Share]]:
    """Yield the change of each buffer that has changed."""
    for name, old in before.items():
        new = after[name]
        if not old.is_complex() and not old.equal(new):
            change = new.double().nan_to_num(0, 0, 0) - old.double().nan_to_num(0, 0, 0)
            yield Reading(name, Average.OF_BUFFER), Share(change.cpu() * size, size)


def shares_of(reading: Reading, runs: list[Run]) -> list[Share] | None:
    """Return each run's share of a reading. Return None if one is missing or not finite, as they then prove nothing."""
    present = [run.shares[reading] for run in runs if reading in run.shares]
    if not present or not all(bool(share.total.isfinite().all()) for share in present):
        return None
    if reading.average is Average.OF_BUFFER:  # a buffer that a run has left alone has changed by 0
        unchanged = torch.zeros_like(present[0].total)
        return [run.shares.get(reading, Share(unchanged, run.size)) for run in runs]
    return present if len(present) == len(runs) else None


def readings_of(runs: list[Run]) -> list[Reading]:
    """Return the readings that any of these runs has, in the order in which the step gave them."""
    return list(dict.fromkeys(reading for run in runs for reading in run.shares))

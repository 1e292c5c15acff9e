"""Does a step give the whole batch's result when the batch is cut into micro-batches?

Lockstep adds up a total and a count from each micro-batch, and divides once. That is right if two things hold.

1. Examples do not interact. Take four parts of a batch, a to d. Then total(a, b) + total(c, d) equals
   total(a, d) + total(c, b). The four runs have one shape and one seed, so random draws and rounding are the same too.
2. The value does not grow with the batch, as a sum does. So a micro-batch gives about the mean of its pieces.

Both are tested on the step's behaviour, for each value that it returns and each buffer that it changes. Where a test
cannot be made, as when the step fails on a piece, it gives no verdict: a false refusal is a fault too.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from lockstep import compat
from lockstep.checks.pools import Pool
from lockstep.checks.trial import Trial
from lockstep.compute import denominators
from lockstep.compute.buffers import Buffers
from lockstep.compute.denominators import CountedMean, Units
from lockstep.compute.metrics import EFFECTS, Weighted
from lockstep.data import seeds

INTERACTS = "an example's share of it depends on the other examples in its micro-batch"
GROWS = "it grows or shrinks with the number of examples"

_MOST_ROUNDS = 32
_LARGE_DIFFERENCE = 0.25  # as a share of the value. A sum over four pieces differs from their mean by 0.75


class Reading(NamedTuple):
    """One way in which a value could be averaged over micro-batches."""

    name: str
    way: str  # "count", "examples", "weighted", or "buffer" if the name is a buffer's


@dataclass(frozen=True)
class Part:
    """One run's share of a reading."""

    total: torch.Tensor  # float64: a scalar, or for a buffer its change
    count: float


class Run(NamedTuple):
    parts: dict[Reading, Part]
    scalars: set[str]  # the values that the step has reduced itself
    draws: Any  # None if it drew no random numbers. Otherwise it is equal for runs that drew the same ones
    epsilon: float  # that of the coarsest floating-point type which it used


class Verdict(NamedTuple):
    units: Units | None
    """How to weight the step's scalars. None if it returns none."""
    values: dict[str, str]
    """Why each of these values depends on how the batch is cut."""
    buffers: dict[str, str]
    """The same for buffers."""


UNKNOWN = Verdict({}, {}, {})


def check(trial: Trial, step: Callable[..., Any], pools: list[Pool]) -> Verdict:
    """Test a step function on the pools' examples, in the model's current mode."""
    experiment = _Experiment(trial, step)
    for pool in pools:
        with suppress(Exception):
            experiment.swap_halves(pool)
    with suppress(Exception):
        experiment.compare_with_pieces(max(pools, key=lambda pool: pool.size))
    if not experiment.seen:
        for pool in pools[:1]:  # to learn the step's counts at least
            with suppress(Exception):
                experiment.run(pool, range(pool.size), seed=0)
    return experiment.verdict()


def interacts(parts: list[Part], epsilon: float) -> bool:
    """Given the parts for (a, b), (c, d), (a, d) and (c, b), return whether more than rounding parts their sums."""
    totals = [part.total for part in parts]
    mismatch = _size(totals[0] + totals[1] - totals[2] - totals[3])
    magnitude = max(map(_size, totals))
    # A value that is a small difference of large terms has their rounding errors. Its variation shows their size.
    variation = _size(totals[0] - totals[1]) + _size(totals[2] - totals[3])
    count = max(abs(part.count) for part in parts)
    in_fp32 = 4e-6 * magnitude + 1e-4 * variation + 1e-6 * count
    in_its_type = epsilon * (4 * magnitude + 4 * variation + 0.1 * count)
    return mismatch > max(in_fp32, in_its_type)


def grows(wholes: list[torch.Tensor], pieces: list[torch.Tensor], is_random: bool) -> bool | None:
    """Return whether micro-batches give other means than their pieces do, or None if more rounds are needed."""
    sizes = [max(_size(whole), _size(piece)) for whole, piece in zip(wholes, pieces, strict=True)]
    differences = [whole - piece for whole, piece, size in zip(wholes, pieces, sizes, strict=True) if size > 1e-5]
    sizes = [size for size in sizes if size > 1e-5]
    if not differences:  # a count of rare events may be 0 a few times
        return False if len(wholes) >= 3 else None
    if not is_random:
        if any(
            _size(difference) <= _LARGE_DIFFERENCE * size for difference, size in zip(differences, sizes, strict=True)
        ):
            return False
        return True if len(differences) >= 3 else None
    # Pieces get other random numbers, so only a difference that stays over many seeds means anything.
    rounds = len(differences)
    mean = torch.stack(differences).mean(0)
    if _size(mean) <= _LARGE_DIFFERENCE * sum(sizes) / rounds:
        return False
    if rounds < 12:
        return None
    standard_error = _size(torch.stack(differences).std(0)) / math.sqrt(rounds)
    return True if _size(mean) > 7 * standard_error else None


def _size(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))


class _Experiment:
    def __init__(self, trial: Trial, step: Callable[..., Any]) -> None:
        self._trial = trial
        self._step = step
        self._slots = trial.attributes.buffer_slots()
        self._buffers = Buffers(trial.model, self._slots.values())
        self._statistics: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._saves_activations = False
        self._faults: dict[Reading, str] = {}
        self._unsteady: set[Reading] = set()  # they differ between two equal runs, as a timing does
        self.seen: list[tuple[Run, int]] = []  # each with its number of examples

    def swap_halves(self, pool: Pool) -> None:
        if not pool.can_swap():
            return
        half = pool.size // 2
        quarter = half // 2
        a, b, c, d = (range(*ends) for ends in itertools.pairwise((0, quarter, half, half + quarter, 2 * half)))
        is_first = not self.seen
        runs = [self.run(pool, [*left, *right], seed=0) for left, right in ((a, b), (c, d), (a, d), (c, b))]
        if is_first:
            again = self.run(pool, [*a, *b], seed=0).parts
            first = runs[0].parts
            self._unsteady = {key for key in first if key not in again or not first[key].total.equal(again[key].total)}
        if any(run.draws != runs[0].draws for run in runs):
            return
        for reading in _shared_readings(runs):
            parts = [run.parts[reading] for run in runs]
            counts = [Part(torch.tensor(part.count), 0) for part in parts if reading.way == "count"]
            epsilon = max(run.epsilon for run in runs)
            if interacts(parts, epsilon) or (counts and interacts(counts, epsilon)):
                self._faults.setdefault(reading, INTERACTS)

    def compare_with_pieces(self, pool: Pool) -> None:
        size = min(pool.size, 8)
        generator = np.random.RandomState(0)
        rounds: list[tuple[Run, list[Run]]] = []
        decided: set[Reading] = set()
        for seed in range(_MOST_ROUNDS if size > 1 else 0):
            rows = generator.permutation(pool.size)[:size]
            whole = self.run(pool, rows, seed)
            pieces = [
                self.run(pool, piece, seeds.derive(seed, number))
                for number, piece in enumerate(np.array_split(rows, min(size, 4)))
            ]
            rounds.append((whole, pieces))
            undecided = {reading for reading in whole.parts if reading.way != "weighted"} - decided - set(self._faults)
            for reading in undecided:
                answer = _grows_in(rounds, reading)
                if answer is not None:
                    decided.add(reading)
                if answer:
                    self._faults[reading] = GROWS
            if undecided <= decided:
                return

    def verdict(self) -> Verdict:
        if not self.seen:
            return UNKNOWN
        faults = {reading: fault for reading, fault in self._faults.items() if reading not in self._unsteady}
        readings = dict.fromkeys(reading for run, _ in self.seen for reading in run.parts)
        units: Units = {}
        values = {}
        for name, way in readings:
            if way not in ("examples", "weighted"):
                continue
            by_count = Reading(name, "count")
            if by_count in readings and by_count not in faults:
                units[name] = self._unit(by_count)
            elif Reading(name, way) in faults:
                values[name] = faults[Reading(name, way)]
            elif by_count in readings:  # its count is a constant, such as the number of weights in a penalty
                units[name] = None
        buffers = {reading.name: fault for reading, fault in faults.items() if reading.way == "buffer"}
        return Verdict(units if any(run.scalars for run, _ in self.seen) else None, values, buffers)

    def _unit(self, reading: Reading) -> float:
        counted = [(run.parts[reading].count, size) for run, size in self.seen if reading in run.parts]
        unit = sum(count for count, _ in counted) / sum(size for _, size in counted)
        return unit if unit and math.isfinite(unit) else 1.0

    def run(self, pool: Pool, rows: Any, seed: int) -> Run:
        """Run the step's forward pass on some of a pool's examples."""
        try:
            return self._run(pool, list(rows), seed)
        except RuntimeError:
            if self._saves_activations:
                raise
            self._saves_activations = True  # it may compute a gradient itself, as a gradient penalty does
            return self._run(pool, list(rows), seed)

    def _run(self, pool: Pool, rows: list[int], seed: int) -> Run:
        trial = self._trial
        batch, size = pool.take(rows)
        seeds.reseed(seed, trial.device)
        untouched = seeds.state(trial.device)
        with self._buffers.restored(), self._fixed_batchnorm(), self._activations(), _Observer() as observer:
            before = {name: table[key].clone() for name, (table, key) in self._slots.items()}
            output = trial.call(self._step, batch)
            after = {name: table[key].detach().clone() for name, (table, key) in self._slots.items()}
        parts = dict(_parts_of(output, size))
        for name in _changed(before, after):
            change = after[name].double().nan_to_num(0, 0, 0) - before[name].double().nan_to_num(0, 0, 0)
            parts[Reading(name, "buffer")] = Part(change.cpu() * size, size)
        state = seeds.state(trial.device)
        scalars = {name for name, value in _values_of(output) if _is_reduced(value, size)}
        run = Run(parts, scalars, None if state == untouched else (state, observer.shapes), observer.epsilon)
        self.seen.append((run, size))
        return run

    def _activations(self) -> Any:
        """Keep none for a backward pass that never comes, so that a trial needs less memory than a micro-batch."""

        def unpack(nothing: None) -> Any:
            raise RuntimeError("the step needs its activations")

        if self._saves_activations:
            return nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, unpack)

    @contextmanager
    def _fixed_batchnorm(self) -> Iterator[None]:
        """BatchNorm makes examples interact by design. So each of its calls keeps the statistics that it first saw."""
        batch_norm = torch.batch_norm
        calls = itertools.count()

        def with_fixed_statistics(
            x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *rest: Any
        ) -> Any:
            if training:
                key = hash((next(calls), x.shape[1]))
                if key not in self._statistics:
                    dtype = x.dtype if weight is None else weight.dtype
                    var, mean = torch.var_mean(x.detach().to(dtype), [0, *range(2, x.dim())], correction=0)
                    self._statistics[key] = mean, var + 0.01  # a few examples may have next to no variance
                mean, var = self._statistics[key]
            return batch_norm(x, weight, bias, mean, var, False, *rest)

        with compat.replacing_batch_norm(with_fixed_statistics):
            yield


class _Observer(denominators.Denominators):
    """Also notes the shapes and the precision that a step works in."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[torch.Size] = []
        self.epsilon = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, torch.Tensor) and not result.is_nested:
            self.shapes.append(result.shape)
            if result.is_floating_point():
                self.epsilon = max(self.epsilon, torch.finfo(result.dtype).eps)
        return result


def _values_of(output: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in output.items() if name != EFFECTS] if isinstance(output, Mapping) else []


def _is_reduced(value: Any, size: int) -> bool:
    return denominators.is_scalar(value) and (size > 1 or not getattr(value, "ndim", 0))


def _parts_of(output: Any, size: int) -> Iterator[tuple[Reading, Part]]:
    def total_of(value: Any) -> torch.Tensor:
        return torch.as_tensor(value, dtype=torch.float64).detach().sum().cpu()

    for name, value in _values_of(output):
        if isinstance(value, Weighted):
            count = float(total_of(value.count))
            yield Reading(name, "weighted"), Part(total_of(value.total if count else 0), count)
        elif math.prod(getattr(value, "shape", ())) == 1:
            yield Reading(name, "examples"), Part(total_of(value) * size, size)
            counted = CountedMean(value, denominators.count_of(value), unit=1.0)
            if counted.count is not None:
                count = float(counted.weight(size, is_loss=name == "loss"))
                yield Reading(name, "count"), Part(total_of(value if count else 0) * count, count)
        elif value.numel() == size:
            yield Reading(name, "examples"), Part(total_of(value), size)


def _changed(before: dict[str, torch.Tensor], after: dict[str, torch.Tensor]) -> list[str]:
    return [name for name in before if not before[name].is_complex() and not before[name].equal(after[name])]


def _shared_readings(runs: list[Run]) -> list[Reading]:
    """Return the readings that all these runs can be compared by. A buffer that a run left alone has changed by 0."""
    for reading, part in [item for run in runs for item in run.parts.items() if item[0].way == "buffer"]:
        for run in runs:
            run.parts.setdefault(reading, Part(torch.zeros_like(part.total), part.count))
    return [
        reading
        for reading in runs[0].parts
        if all(reading in run.parts and bool(run.parts[reading].total.isfinite().all()) for run in runs)
    ]


def _grows_in(rounds: list[tuple[Run, list[Run]]], reading: Reading) -> bool | None:
    """Judge a reading's mean. If it is weighted by a count, the pieces' counts must add up to the whole's too."""
    means: list[tuple[torch.Tensor, torch.Tensor]] = []
    counts: list[tuple[torch.Tensor, torch.Tensor]] = []
    for whole, pieces in rounds:
        if reading in _shared_readings([whole, *pieces]):
            total = whole.parts[reading].total
            count = whole.parts[reading].count
            pieces_total = torch.stack([piece.parts[reading].total for piece in pieces]).sum(0)
            pieces_count = sum(piece.parts[reading].count for piece in pieces)
            means.append((total / (count or 1), pieces_total / (pieces_count or 1)))
            counts.append((torch.tensor(float(count)), torch.tensor(float(pieces_count))))
    if not means:
        return False if len(rounds) >= 3 else None
    is_random = any(whole.draws is not None for whole, _ in rounds)
    answers = [
        grows([whole for whole, _ in series], [pieces for _, pieces in series], is_random)
        for series in ([means, counts] if reading.way == "count" else [means])
    ]
    return True if any(answers) else None if None in answers else False

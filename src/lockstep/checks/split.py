"""Does a step give the whole batch's result when the batch is cut into micro-batches?

Lockstep adds up a total and a count from each micro-batch, and divides once. That is right if two things hold.

1. Examples do not interact. Take four parts of a batch, a to d. Then total(a, b) + total(c, d) equals
   total(a, d) + total(c, b). The four runs have one shape and one seed, so random draws and rounding are the same too.
2. The value does not grow with the batch, as a sum does. So a micro-batch gives about the mean of its pieces.

Both are tested on the step's behaviour, for each value that it returns and each buffer that it changes. Where a test
cannot be made, as when the step fails on a piece, it gives no verdict: a false refusal is a fault too.

checks/pools.py provides the examples, and checks/readings.py runs the step on them.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from lockstep import pytree
from lockstep.checks.pools import NothingLeftError, Pool
from lockstep.checks.readings import Average, Reading, Run, Share, StepReader, readings_of, shares_of
from lockstep.checks.trial import Trial
from lockstep.compute import determinism
from lockstep.compute.denominators import Units
from lockstep.compute.step_function import StepFunction
from lockstep.data import seeds

INTERACTS = "an example's share of it depends on the other examples in its micro-batch"
GROWS = "it grows or shrinks with the number of examples"

# A round compares a micro-batch of up to 8 examples with its 4 pieces.
_WHOLE_SIZE = 8
_PIECES = 4
_FEWEST_ROUNDS = 3
_FEWEST_RANDOM_ROUNDS = 12
_MOST_ROUNDS = 32
# Differences, as shares of the value. A sum over four pieces differs from their mean by 0.75.
_LARGE_DIFFERENCE = 0.25
_SMALL_DIFFERENCE = 0.01  # far above the rounding that kernels for another batch size bring
_NEGLIGIBLE_VALUE = 1e-5
_NEGLIGIBLE_COUNT = 0.01  # it is only the epsilon in `mask.sum() + 1e-5`


class Verdict(NamedTuple):
    """What the check has found for one step function."""

    units: Units | None
    """How to weight the step's scalars. None if it returns none."""
    values: dict[str, str]
    """Why each of these values depends on how the batch is cut."""
    buffers: dict[str, str]
    """The same for buffers."""


UNKNOWN = Verdict({}, {}, {})


def check(trial: Trial, step: StepFunction, pools: list[Pool]) -> Verdict:
    """Test a step function on the pools' examples, in the model's current mode. Call this inside `Trial.run`."""
    if not pools:
        return UNKNOWN
    experiment = _Experiment(StepReader(trial, step))
    with determinism.kept():
        determinism.relax()  # as training would, for an operator that has no deterministic kernel
        for pool in pools:
            with suppress(Exception):
                experiment.swap_halves(pool)
        with suppress(Exception):
            experiment.compare_with_pieces(max(pools, key=lambda pool: pool.size))
        with suppress(Exception):
            experiment.count_one_example()
        if not experiment.runs:
            with suppress(Exception):
                experiment.run(pools[0], range(pools[0].size), seed=0)  # to learn the step's counts at least
        experiment.forget_what_does_not_repeat()
    return experiment.verdict()


def keeping_units(found: Units, earlier: Units) -> Units:
    """Return the units that were found, but with the earlier unit for a scalar that had a count then and has one now.

    Any unit gives the right result, and the earlier one keeps the bits.
    """
    return found | {name: unit for name, unit in earlier.items() if unit and found.get(name)}


class _Fault(NamedTuple):
    cause: str
    run: Run  # one of those that showed it


class _Experiment:
    """The tests on one step function, and what they have found so far."""

    def __init__(self, reader: StepReader) -> None:
        self._reader = reader
        self._faults: dict[Reading, _Fault] = {}
        self.runs: list[Run] = []

    def run(self, pool: Pool, rows: Iterable[int], seed: int) -> Run:
        run = self._reader.run(pool, list(rows), seed)
        self.runs.append(run)
        return run

    def swap_halves(self, pool: Pool) -> None:
        """Test whether examples interact."""
        runs = [self.run(pool, rows, seed=0) for rows in pool.swaps()]
        if not runs or any(run.draws != runs[0].draws for run in runs):
            return
        epsilon = max(run.epsilon for run in runs)
        for reading in readings_of(runs):
            shares = shares_of(reading, runs)
            if shares is None:
                continue
            has_fault = interacts(shares, epsilon)
            if reading.average is Average.BY_COUNT:  # the counts must add up too
                has_fault |= interacts([Share(torch.tensor(share.count), 0) for share in shares], epsilon)
            if has_fault:
                self._faults.setdefault(reading, _Fault(INTERACTS, runs[0]))

    def compare_with_pieces(self, pool: Pool) -> None:
        """Test whether values grow with the batch. Rounds are added until every reading is decided."""
        size = min(pool.size, _WHOLE_SIZE)
        if size < 2:
            return
        generator = np.random.RandomState(0)
        rounds: list[list[Run]] = []  # each has the whole's run, and then the pieces'
        decided = set(self._faults)
        for seed in range(_MOST_ROUNDS):
            rows = generator.permutation(pool.size)[:size]
            piece_runs = []
            for number, piece in enumerate(np.array_split(rows, min(size, _PIECES))):
                with suppress(NothingLeftError):  # training would not run that micro-batch either
                    piece_runs.append(self.run(pool, piece, seeds.derive(seed, number)))
            if len(piece_runs) < 2:
                continue
            whole = self.run(pool, rows, seed)
            rounds.append([whole, *piece_runs])

            # The mean of a Weighted is whatever its count says, even if that is the number of micro-batches.
            undecided = {reading for reading in whole.shares if reading.average is not Average.WEIGHTED} - decided
            for reading in undecided:
                # Where nothing else differs, even a small sum shows, as in `error.mean() + 0.01 * divergence.sum()`.
                is_exact = pool.has_fixed_examples and reading.average is not Average.OF_BUFFER
                answer = _reading_grows(reading, rounds, is_exact)
                if answer and is_exact and self._depends_on_position(reading, whole):
                    answer = _reading_grows(reading, rounds, is_exact=False)
                if answer is not None:
                    decided.add(reading)
                if answer:
                    self._faults[reading] = _Fault(GROWS, whole)
            if undecided <= decided:
                return

    def _depends_on_position(self, reading: Reading, run: Run) -> bool:
        """Return whether the examples give another total in reverse, as with noise from a seed that the step sets."""
        reverse = self._reader.run(run.pool, run.rows[::-1], run.seed)
        shares = shares_of(reading, [run, reverse])
        if shares is None:
            return True
        return _norm(shares[0].total - shares[1].total) > max(1e-5, run.epsilon) * _norm(shares[0].total)

    def count_one_example(self) -> None:
        """Test the counts that only follow the number of examples on a single one, as a short last batch may be.

        There, a tensor with a row for each example looks like a scalar, and the count may be one from inside that row.
        Weighting by examples gives the same for all other sizes, and is right for this one too.
        """
        per_example = {reading: self._constant_count(reading) for reading in readings_of(self.runs)}
        suspects = {reading: count for reading, count in per_example.items() if count is not None}
        if not suspects:
            return
        first = self.runs[0]
        single = self._reader.run(first.pool, first.rows[:1], seed=0)
        for reading, count in suspects.items():
            if reading in single.shares and not math.isclose(single.shares[reading].count, count * single.size):
                self._faults[reading] = _Fault(GROWS, single)

    def _constant_count(self, reading: Reading) -> float | None:
        """Return what an example counts for in a reading with no fault so far, if that was the same in every run."""
        if reading.average is not Average.BY_COUNT or reading in self._faults:
            return None
        counts = [run.shares[reading].count / run.size for run in self.runs if reading in run.shares]
        is_constant = math.isclose(min(counts), max(counts))
        return counts[0] if is_constant and counts[0] >= _NEGLIGIBLE_COUNT else None

    def forget_what_does_not_repeat(self) -> None:
        """Drop the faults of values that differ between two equal runs, as a timing does. Those prove nothing."""
        for reading, fault in list(self._faults.items()):
            with suppress(Exception):
                again = self._reader.run(fault.run.pool, fault.run.rows, fault.run.seed)
                if not pytree.same_bits(fault.run.shares.get(reading), again.shares.get(reading)):
                    del self._faults[reading]

    def verdict(self) -> Verdict:
        """Choose for each value the first way to average it that has no fault: by its count, or else by examples."""
        if not self.runs:
            return UNKNOWN
        readings = readings_of(self.runs)
        units: Units = {}
        values = {}
        buffers = {}
        for reading in readings:
            name = reading.name
            by_count = Reading(name, Average.BY_COUNT)
            if reading.average is Average.OF_BUFFER:
                if reading in self._faults:
                    buffers[name] = self._faults[reading].cause
            elif reading == by_count:
                continue  # the same scalar is also read by examples, and is decided there
            elif by_count in readings and by_count not in self._faults:
                units[name] = self._unit(by_count)
            elif reading in self._faults:
                values[name] = self._faults[reading].cause
            elif by_count in readings:  # its count is a constant, such as the number of weights in a penalty
                units[name] = None
        has_scalars = any(run.has_scalars for run in self.runs)
        return Verdict(units if has_scalars else None, values, buffers)

    def _unit(self, reading: Reading) -> float:
        """Return the count of a usual example, or 1 if no example that was tried has counted."""
        runs = [run for run in self.runs if reading in run.shares]
        counts = [run.shares[reading].count for run in runs]
        unit = sum(counts) / sum(run.size for run in runs)
        has_counted = max(map(abs, counts)) >= _NEGLIGIBLE_COUNT
        return unit if has_counted and unit != 0 and math.isfinite(unit) else 1.0


def interacts(shares: list[Share], epsilon: float) -> bool:
    """Given the shares of (a, b), (c, d), (a, d) and (c, b), return whether their sums differ by more than rounding."""
    ab, cd, ad, cb = (share.total for share in shares)
    mismatch = _norm(ab + cd - ad - cb)
    magnitude = max(map(_norm, (ab, cd, ad, cb)))
    # A value that is a small difference of large terms has their rounding errors. Its variation shows their size.
    variation = _norm(ab - cd) + _norm(ad - cb)
    count = max(abs(share.count) for share in shares)
    rounding_in_fp32 = 4e-6 * magnitude + 1e-4 * variation + 1e-6 * count
    rounding_in_its_type = epsilon * (4 * magnitude + 4 * variation + 0.1 * count)
    return mismatch > max(rounding_in_fp32, rounding_in_its_type)


def _reading_grows(reading: Reading, rounds: list[list[Run]], is_exact: bool) -> bool | None:
    """Return whether a reading's mean or count grows with the batch, or None if more rounds are needed.

    With `is_exact`, an example adds the same to a whole as to a piece, so a small difference counts too.
    """
    whole_means = []
    piece_means = []
    whole_counts = []
    piece_counts = []
    for runs in rounds:
        shares = shares_of(reading, runs)
        if shares is None:
            continue
        whole, *pieces = shares
        total = torch.stack([piece.total for piece in pieces]).sum(0)
        count = sum(piece.count for piece in pieces)
        whole_means.append(whole.total / (whole.count or 1))
        piece_means.append(total / (count or 1))
        whole_counts.append(torch.tensor(float(whole.count)))
        piece_counts.append(torch.tensor(float(count)))
    if not whole_means:
        return False if len(rounds) >= _FEWEST_ROUNDS else None

    all_runs = [run for runs in rounds for run in runs]
    is_random = any(run.draws is not None for run in all_runs)
    tolerance = _LARGE_DIFFERENCE
    if is_exact:
        tolerance = max(_SMALL_DIFFERENCE, 8 * max(run.epsilon for run in all_runs))
    answers = [grows(whole_means, piece_means, is_random, tolerance)]
    if reading.average is Average.BY_COUNT:
        answers.append(grows(whole_counts, piece_counts, is_random, tolerance, _NEGLIGIBLE_COUNT))
    if True in answers:
        return True
    return None if None in answers else False


def grows(
    wholes: list[torch.Tensor],
    pieces: list[torch.Tensor],
    is_random: bool,
    tolerance: float = _LARGE_DIFFERENCE,
    negligible: float = _NEGLIGIBLE_VALUE,
) -> bool | None:
    """Return whether micro-batches give other values than their pieces do, or None if more rounds are needed.

    Args:
        wholes: For each round, the value of its micro-batch.
        pieces: For each round, the value that the micro-batch's pieces give together.
        is_random: Whether the step draws random numbers. Only a large difference counts then.
        tolerance: The share by which the two may differ if it draws none.
        negligible: A round in which both values are smaller than this says nothing.
    """
    sizes = []
    differences = []
    for whole, piece in zip(wholes, pieces, strict=True):
        size = max(_norm(whole), _norm(piece))
        if size > negligible:
            sizes.append(size)
            differences.append(whole - piece)
    if not differences:  # a count of rare events may be 0 a few times
        return False if len(wholes) >= _FEWEST_ROUNDS else None
    if is_random:
        return _differ_beyond_noise(differences, sizes)
    for difference, size in zip(differences, sizes, strict=True):
        allowed = max(tolerance * size, 10 * negligible)  # a tiny value may be all rounding
        if _norm(difference) <= min(allowed, _LARGE_DIFFERENCE * size):
            return False
    return True if len(differences) >= _FEWEST_ROUNDS else None


def _differ_beyond_noise(differences: list[torch.Tensor], sizes: list[float]) -> bool | None:
    """Return whether a large difference stays over many seeds. Pieces get other random numbers than their whole."""
    rounds = len(differences)
    mean = _norm(torch.stack(differences).mean(0))
    if mean <= _LARGE_DIFFERENCE * sum(sizes) / rounds:
        return False
    if rounds < _FEWEST_RANDOM_ROUNDS:
        return None
    standard_error = _norm(torch.stack(differences).std(0)) / math.sqrt(rounds)
    return True if mean > 7 * standard_error else None


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))

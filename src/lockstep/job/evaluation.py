"""Passes over a dataset that change nothing: exact means, and outputs in dataset order."""

import itertools
import numbers
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from signal import Signals
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn
from torch.utils.data import IterableDataset

from lockstep import pytree
from lockstep.cluster.signals import Caught
from lockstep.compute import determinism, metrics, models
from lockstep.compute.buffers import Buffers
from lockstep.compute.graph_replay import Graphs, Replayer
from lockstep.compute.metrics import Metrics
from lockstep.compute.micro_batch import LaterPhaseRunner, Runner, Slot, forward
from lockstep.compute.rows import RowsRunner, check_alike, join_rows
from lockstep.compute.step_function import autocast
from lockstep.data import seeds
from lockstep.data.inputs import Feed, Input
from lockstep.data.order import Pass
from lockstep.data.stream.reader import REPEATABILITY_ADVICE
from lockstep.errors import InputError
from lockstep.job.arguments import prefix
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime
from lockstep.job.stopping import ReadError, SignalledError
from lockstep.text import listed

T = TypeVar("T")
_LINE_SECONDS = 60.0


class Evaluator:
    """Shares a dataset out between the ranks, with no padding. Every rank must call the same methods."""

    def __init__(
        self, runtime: Runtime, replica: Replica, buffers: Buffers | None = None, graphs: Graphs | None = None
    ) -> None:
        """A training loop passes its `buffers` and `graphs`. Without them, everything runs eagerly."""
        self._runtime = runtime
        self._replica = replica
        self._buffers = buffers or Buffers(replica.model)
        graphs = graphs or Graphs(None, runtime.device, runtime.notices)
        self._replayer = Replayer("validation step", graphs, training=False)
        self._batch_loss = None if replica.scores_by_micro_batch else replica.batch_loss
        self._runners: dict[str, Runner] = {}  # by phase
        for phase, step in replica.scoring_steps.items():
            replayer = Replayer(f"{phase} phase's validation step", graphs, training=False) if phase else self._replayer
            if self._batch_loss is not None:
                self._runners[phase] = RowsRunner(replica.model, step, self._buffers, replayer)
            else:
                kind = LaterPhaseRunner if self._runners else Runner
                self._runners[phase] = kind(replica.model, step, self._buffers, None, replayer)

    def evaluate(
        self,
        sets: dict[str, Any],
        step: int,
        caught: Caught | None = None,
        sample: bool = False,
        check_graphs: bool = False,
    ) -> dict[str, float]:
        """Return the means and the `count` of each named set.

        Args:
            step: The number of finished training steps, for a step function that takes `step_number`.
            caught: If it has a signal on any rank, all raise SignalledError.
            sample: Each rank runs only its first micro-batch.
            check_graphs: Compare the CUDA graphs with eager runs, even if that is not due.
        """
        for runner in self._runners.values():
            runner.set_step(step)
        if self._batch_loss is not None:
            self._batch_loss.set_step(step)
        scores: dict[str, float] = {}
        for set_name, dataset in sets.items():
            results: list[tuple[str, Metrics]] = []
            count = 0
            signal = None
            error = None
            with self._reading(dataset, whole_batches=self._batch_loss is not None) as (groups, slot, feed):
                for group in itertools.islice(groups, 1 if sample else None):
                    signal = caught.signal if caught else None
                    error = next((item.error for item in group if item.error is not None), None)
                    if signal or error:
                        break
                    results += self._score([item for item in group if item.size], slot)
                    count += sum(item.size for item in group)
                    self._runtime.watchdog.beat(step, self._runtime.clock.busy)
                for runner in self._runners.values():
                    runner.check_graphs(now=check_graphs)
            by_rank = self._gather((_on_host(results), count), error, signal, None if sample else feed)
            means = metrics.means(metrics.add_up(sums for parts, _ in by_rank for sums in parts))
            means["count"] = sum(count for _, count in by_rank)
            scores |= {prefix(set_name) + name: value for name, value in means.items()}
        return scores

    def predict(self, dataset: Any, step: int, function: Callable[[nn.Module, Any], Any], seed: Any = None) -> Any:
        """Return `function(model, batch)` for the whole dataset, joined in its order, on the CPU of every rank.

        Each `seed` gives other random draws. Without one, they are those of a validation.
        """
        device = self._runtime.device
        pass_seed = self._agree_on_seed(seed)

        def run(item: Input, slot: Slot, uploaded: Any) -> Any:
            precision = autocast(self._runtime.config.precision, device)
            with self._buffers.restored():
                output = forward(item, function, self._replica.model, device, precision, slot.wrapper, uploaded)
                return pytree.map_tensors(lambda tensor: tensor.to("cpu", copy=True), output)

        # A stretch is a run of consecutive micro-batches. It is kept under the number of its first.
        stretches: dict[int, list[_Output]] = {}
        error = None
        with self._reading(dataset, seed=pass_seed) as (groups, slot, feed):
            stretch_start = 0
            next_number = None
            for (item,) in groups:
                error = item.error
                if error is not None:
                    break
                if item.micro.number != next_number:
                    stretch_start = item.micro.number
                next_number = item.micro.number + 1
                if item.size:
                    output = self._replayer.run(partial(run, item, slot), item.feed.upload(item.raw), item.micro.seed)
                    stretches.setdefault(stretch_start, []).append(_Output(output, item.size))
                self._runtime.watchdog.beat(step, self._runtime.clock.busy)

        # Each is joined before it is sent, as each tensor costs far more to send than each byte does.
        joined = {start: _join_outputs(outputs) for start, outputs in stretches.items()}
        of_all_ranks: dict[int, _Output] = {}
        for of_rank in self._gather(joined, error, None, feed):
            of_all_ranks |= of_rank
        if not of_all_ranks:
            raise InputError("collate has left out every sample, so there is nothing to predict.")
        return _join_outputs([of_all_ranks[start] for start in sorted(of_all_ranks)]).value

    def _agree_on_seed(self, seed: Any) -> int | None:
        """Return the seed of a pass for the one given to `predict`, which must be the same on every rank."""
        is_whole = isinstance(seed, numbers.Integral) and not isinstance(seed, bool)
        if seed is not None and not is_whole:
            raise InputError(f"predict's seed is {seed!r}. Give a whole number, such as the step's.")
        given = self._runtime.world.all_gather(None if seed is None else int(seed))
        if len(set(given)) > 1:
            raise InputError(
                f"The ranks gave predict different seeds ({listed([str(each) for each in given], 4)}). Give all the "
                "same one: each micro-batch gets draws of its own from it."
            )
        return None if seed is None else seeds.derive(self._runtime.config.seed, "predict", int(seed))

    def _score(self, group: list[Input], slot: Slot) -> Iterator[tuple[str, Metrics]]:
        """Yield each phase's name and values for one micro-batch. With a `batch_loss`, the group is a whole batch."""
        if self._batch_loss is None:
            for phase, runner in self._runners.items():
                items = [item.copy() for item in group] if len(self._runners) > 1 else group
                for item in runner.prepare(items):
                    yield phase, runner.run(item, slot).metrics
        elif group:
            device = self._runtime.device
            rows = [self._runners[""].run(item, slot) for item in group]
            check_alike(rows)
            seeds.reseed(seeds.derive(group[0].micro.seed, "batch_loss"), device)
            with self._buffers.restored():
                output = self._batch_loss(self._replica.model, join_rows(rows))
            _, values = metrics.measure(output, sum(item.size for item in group), device, "batch_loss")
            yield "", values

    def _gather(self, result: T, error: Exception | None, signal: Signals | None, feed: Feed | None) -> list[T]:
        """Return each rank's result. Raise on all ranks if any has an error or a signal, or has read other samples."""
        checksum = None if feed is None else feed.checksum
        by_rank = self._runtime.world.all_gather((result, error is not None, signal, checksum))
        results, have_failed, signals, checksums = zip(*by_rank, strict=True)
        if any(have_failed):
            raise ReadError(error, "validation")
        if any(signals):
            raise SignalledError(next(filter(None, signals)))
        if len(set(checksums)) > 1:
            cause = "The stream to evaluate gives the ranks different samples."
            raise ReadError(InputError(f"{cause} {REPEATABILITY_ADVICE}"), "validation")
        return list(results)

    def _announcing(self, groups: Iterator[list[Input]]) -> Iterator[list[Input]]:
        """Print a line now and then. A stream may have no end, and its evaluation must not look like a hang."""
        last_line = time.monotonic()
        for group in groups:
            if time.monotonic() - last_line >= _LINE_SECONDS:
                last_line = time.monotonic()
                self._runtime.console.say(
                    f"Evaluation has read {group[0].micro.indices[0]:,} samples of its stream, and ends only where "
                    "that does. Cut an endless one short, as with take() or islice()."
                )
            yield group

    @contextmanager
    def _reading(
        self, dataset: Any, whole_batches: bool = False, seed: int | None = None
    ) -> Iterator[tuple[Iterator[list[Input]], Slot, Feed]]:
        """Put the model in eval mode, and give this rank's micro-batches: in groups of one, or of a whole batch."""
        config = self._runtime.config
        world = self._runtime.world
        size = config.micro_batch_size or config.batch_size
        group_size = config.batch_size // size if whole_batches else 1
        plan = Pass(size, config.seed if seed is None else seed, world.size, world.rank, group_size)
        feed = self._replica.feeds[dataset]
        slot = Slot()
        with (
            determinism.kept(),
            seeds.preserved(self._runtime.device),
            models.evaluating(self._replica.model),
            self._replica.engine.inference() as slot.wrapper,
            closing(feed.one_pass(dataset, plan)) as stream,
        ):
            groups = _in_groups(stream, group_size)
            if isinstance(dataset, IterableDataset):
                groups = self._announcing(groups)
            try:
                yield groups, slot, feed
            except RuntimeError as error:
                if "does not require grad" in str(error):
                    error.add_note(
                        "Evaluation runs without gradients. Use torch.enable_grad() in the step, or give a val_step."
                    )
                raise


class _Output(NamedTuple):
    """What the function of `predict` has returned for so many examples."""

    value: Any
    size: int


def _in_groups(items: Iterator[Input], size: int) -> Iterator[list[Input]]:
    group = list(itertools.islice(items, size))
    while group:
        yield group
        group = list(itertools.islice(items, size))


def _on_host(results: list[tuple[str, Metrics]]) -> list[metrics.Sums]:
    """Return each result's totals and counts, with its phase's prefix before their names."""
    all_sums = metrics.read([values for _, values in results])
    return [
        {prefix(phase) + name: pair for name, pair in sums.items()}
        for (phase, _), sums in zip(results, all_sums, strict=True)
    ]


def _join_outputs(outputs: Sequence[_Output]) -> _Output:
    sizes = [output.size for output in outputs]
    return _Output(_join([output.value for output in outputs], sizes), sum(sizes))


def _join(outputs: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Return micro-batches' outputs as one. Tensors are concatenated, or if their shapes differ, listed by example."""
    first = outputs[0]
    if hasattr(first, "items"):
        return {key: _join([output[key] for output in outputs], sizes) for key, _ in first.items()}
    if isinstance(first, tuple):
        items = [_join(column, sizes) for column in zip(*outputs, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else tuple(items)
    for output, size in zip(outputs, sizes, strict=True):
        if getattr(output, "shape", None) == () or not hasattr(output, "__len__") or len(output) != size:
            got = f"the shape {tuple(output.shape)}" if hasattr(output, "shape") else f"a {type(output).__name__}"
            raise InputError(
                f"The function given to predict returned {got} for {size} examples. Return a tensor or a list "
                "with one entry for each example, or a tuple or dict of those."
            )
    if isinstance(first, torch.Tensor | np.ndarray) and all(output.shape[1:] == first.shape[1:] for output in outputs):
        return torch.cat(list(outputs)) if isinstance(first, torch.Tensor) else np.concatenate(outputs)
    return [example for output in outputs for example in output]

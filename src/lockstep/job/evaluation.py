"""Passes over a dataset that change nothing: exact means, and outputs in dataset order."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from signal import Signals
from typing import Any, TypeVar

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

T = TypeVar("T")
_LINE_SECONDS = 60.0


class Evaluator:
    """Shares a dataset out between the ranks, with no padding. Every rank must call the same methods."""

    def __init__(
        self, runtime: Runtime, replica: Replica, buffers: Buffers | None = None, graphs: Graphs | None = None
    ) -> None:
        self._runtime, self._replica, self._buffers = runtime, replica, buffers or Buffers(replica.model)
        graphs = graphs or Graphs(None, runtime.device, runtime.notices)
        self._replayer = Replayer("validation step", graphs, training=False)
        self._batch_loss = None if replica.val_step else replica.batch_loss
        self._runners: dict[str, Runner] = {}
        for name, step in replica.scoring_steps.items():
            if self._batch_loss:
                self._runners[name] = RowsRunner(replica.model, step, self._buffers, self._replayer)
            else:
                kind = LaterPhaseRunner if self._runners else Runner
                replayer = (
                    Replayer(f"{name} phase's validation step", graphs, training=False) if name else self._replayer
                )
                self._runners[name] = kind(replica.model, step, self._buffers, None, replayer)

    def evaluate(
        self,
        sets: dict[str, Any],
        step: int,
        caught: Caught | None = None,
        sample: bool = False,
        check_graphs: bool = False,
    ) -> dict[str, float]:
        """The means and the `count` of each named set. With `sample`, each rank runs only its first micro-batch."""
        scores: dict[str, float] = {}
        for own in (*self._runners.values(), self._batch_loss):
            if own is not None:
                own.set_step(step)
        for name, dataset in sets.items():
            results: list[tuple[str, Metrics]] = []
            count, signal, error = 0, None, None
            with self._reading(dataset, grouped=bool(self._batch_loss), sample=sample) as (groups, slot, feed):
                for group in groups:
                    signal, error = (
                        caught.signal if caught else None,
                        next(filter(None, (item.error for item in group)), None),
                    )
                    if signal or error:
                        break
                    results += self._score([item for item in group if item.size], slot)
                    count += sum(item.size for item in group)
                    self._runtime.watchdog.beat(step, self._runtime.clock.busy)
                for runner in self._runners.values():
                    runner.check_graphs(now=check_graphs)
            read = zip(results, metrics.read([values for _, values in results]), strict=True)
            parts = [{prefix(phase) + key: pair for key, pair in sums.items()} for (phase, _), sums in read]
            gathered = self._gather((parts, count), error, signal, None if sample else feed)
            means = metrics.means(metrics.add_up(sums for theirs, _ in gathered for sums in theirs))
            means["count"] = sum(count for _, count in gathered)
            scores |= {prefix(name) + key: value for key, value in means.items()}
        return scores

    def predict(self, dataset: Any, step: int, function: Callable[[nn.Module, Any], Any]) -> Any:
        def run(item: Input, raw: Any) -> Any:
            device = self._runtime.device
            precision = autocast(self._runtime.config.precision, device)
            with self._buffers.restored():
                output = forward(item, function, self._replica.model, device, precision, slot.wrapper, raw)
                return pytree.map_tensors(lambda tensor: tensor.to("cpu", copy=True), output)

        stretches: dict[int, list[tuple[Any, int]]] = {}  # of micro-batches in a row, by the number of the first
        error = None
        with self._reading(dataset) as (groups, slot, feed):
            first = last = -2
            for (item,) in groups:
                if error := item.error:
                    break
                first, last = first if item.micro.number == last + 1 else item.micro.number, item.micro.number
                if item.size:
                    output = self._replayer.run(partial(run, item), item.feed.upload(item.raw), item.micro.seed)
                    stretches.setdefault(first, []).append((output, item.size))
                self._runtime.watchdog.beat(step, self._runtime.clock.busy)
        # Joined before they are sent, as each tensor costs far more to send than each byte does.
        own = {n: (join(*zip(*some, strict=True)), sum(size for _, size in some)) for n, some in stretches.items()}
        joined = {n: part for theirs in self._gather(own, error, None, feed) for n, part in theirs.items()}
        if not (parts := [joined[n] for n in sorted(joined)]):
            raise InputError("collate has left out every sample, so there is nothing to predict.")
        return join(*zip(*parts, strict=True))

    def _score(self, group: list[Input], slot: Slot) -> Iterator[tuple[str, Metrics]]:
        if self._batch_loss is None:
            for name, runner in self._runners.items():
                for item in runner.prepare([item.copy() for item in group] if len(self._runners) > 1 else group):
                    yield name, runner.run(item, slot).metrics
        elif group:
            check_alike(outputs := [self._runners[""].run(item, slot) for item in group])
            seeds.reseed(seeds.derive(group[0].micro.seed, "batch_loss"), self._runtime.device)
            with self._buffers.restored():
                output = self._batch_loss(self._replica.model, join_rows(outputs))
            yield "", metrics.measure(output, sum(item.size for item in group), self._runtime.device, "batch_loss")[1]

    def _gather(self, own: T, error: Exception | None, signal: Signals | None, feed: Feed | None) -> list[T]:
        everyone = self._runtime.world.all_gather((own, bool(error), signal, feed and feed.checksum))
        results, failures, signals, checksums = zip(*everyone, strict=True)
        if any(failures):
            raise ReadError(error, "validation")
        if signal := next(filter(None, signals), None):
            raise SignalledError(signal)
        if len(set(checksums)) > 1:
            cause = "The stream to evaluate gives the ranks different samples."
            raise ReadError(InputError(f"{cause} {REPEATABILITY_ADVICE}"), "validation")
        return list(results)

    def _announcing(self, groups: Iterator[list[Input]]) -> Iterator[list[Input]]:
        """A stream may have no end, and its evaluation must not look like a hang."""
        last = time.monotonic()
        for group in groups:
            if time.monotonic() - last >= _LINE_SECONDS:
                last = time.monotonic()
                self._runtime.console.say(
                    f"Evaluation has read {group[0].micro.indices[0]:,} samples of its stream, and ends only where "
                    "that does. Cut an endless one short, as with take() or islice()."
                )
            yield group

    @contextmanager
    def _reading(
        self, dataset: Any, grouped: bool = False, sample: bool = False
    ) -> Iterator[tuple[Iterator[list[Input]], Slot, Feed]]:
        """This rank's micro-batches, one at a time, or if they are `grouped`, a whole batch at a time."""
        config, world = self._runtime.config, self._runtime.world
        size, feed, slot = config.micro_batch_size or config.batch_size, self._replica.feeds[dataset], Slot()
        group = config.batch_size // size if grouped else 1
        with (
            determinism.kept(),
            seeds.preserved(self._runtime.device),
            models.evaluating(self._replica.model),
            self._replica.engine.inference() as slot.wrapper,
            closing(feed.one_pass(dataset, Pass(size, config.seed, world.size, world.rank, group))) as stream,
        ):
            groups = itertools.islice(iter(lambda: list(itertools.islice(stream, group)), []), 1 if sample else None)
            try:
                yield self._announcing(groups) if isinstance(dataset, IterableDataset) else groups, slot, feed
            except RuntimeError as error:
                if "does not require grad" in str(error):
                    error.add_note(
                        "Evaluation runs without gradients. Use torch.enable_grad() in the step, or give a val_step."
                    )
                raise


def join(outputs: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Micro-batches' outputs as one. Tensors are concatenated, or if their shapes differ, listed by example."""
    first = outputs[0]
    if hasattr(first, "items"):
        return {key: join([output[key] for output in outputs], sizes) for key, _ in first.items()}
    if isinstance(first, tuple):
        items = [join(column, sizes) for column in zip(*outputs, strict=True)]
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

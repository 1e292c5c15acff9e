"""Passes over a dataset that change nothing: exact means, and outputs in dataset order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from lockstep import pytree
from lockstep.cluster.signals import Caught
from lockstep.compute import determinism, metrics, models
from lockstep.compute.buffers import Buffers
from lockstep.compute.graph_replay import Graphs, Replayer
from lockstep.compute.micro_batch import Runner, Slot
from lockstep.compute.step_function import autocast
from lockstep.data import seeds
from lockstep.data.feeds import Input
from lockstep.data.order import evaluation_share
from lockstep.errors import InputError
from lockstep.loop.replica import Replica
from lockstep.loop.runtime import Runtime
from lockstep.loop.stopping import SignalledError


class Evaluator:
    """Shares a dataset out between the ranks, with no padding. Every rank must call the same methods."""

    def __init__(
        self, runtime: Runtime, replica: Replica, buffers: Buffers | None = None, graphs: Graphs | None = None
    ) -> None:
        self._runtime, self._replica, self._buffers = runtime, replica, buffers or Buffers(replica.model)
        graphs = graphs or Graphs(None, runtime.device, runtime.notices)
        self._replayer = Replayer("validation step", graphs, training=False)
        self._runner = Runner(replica.model, replica.step, self._buffers, None, self._replayer)

    def evaluate(
        self, dataset: Any, step: int, caught: Caught | None = None, sample: bool = False, check_graphs: bool = False
    ) -> dict[str, float]:
        """The means and the `count`. With `sample`, each rank runs only its first micro-batch."""
        results, signal = [], None
        self._replica.step.set_step(step)
        with self._reading(dataset, 1 if sample else None) as (inputs, slot):
            for item in inputs:
                if caught is not None and (signal := caught.signal):
                    break
                results.append(self._runner.run(item, slot).metrics)
                self._runtime.watchdog.beat(step, self._runtime.clock.busy)
            self._replayer.check(now=check_graphs)
        gathered = self._runtime.world.all_gather((metrics.read(results), signal))
        if signal := next((signal for _, signal in gathered if signal), None):
            raise SignalledError(signal)
        return metrics.means(metrics.add_up(sums for own, _ in gathered for sums in own)) | {"count": len(dataset)}

    def predict(self, dataset: Any, step: int, function: Callable[[nn.Module, Any], Any]) -> Any:
        def run(item: Input, raw: Any) -> Any:
            batch = item.feed.transform(raw)
            with self._buffers.restored(), autocast(self._runtime.config.precision, self._runtime.device):
                output = slot.wrapper(function, batch) if slot.wrapper else function(self._replica.model, batch)
                return pytree.map_tensors(lambda tensor: tensor.to("cpu", copy=True), output)

        own = []
        with self._reading(dataset) as (inputs, slot):
            for item in inputs:
                own.append((item.micro.size, self._replayer.run(partial(run, item), item.raw, item.micro.seed)))
                self._runtime.watchdog.beat(step, self._runtime.clock.busy)
        everyone = [part for parts in self._runtime.world.all_gather(own) for part in parts]
        return join([output for _, output in everyone], [size for size, _ in everyone])

    @contextmanager
    def _reading(self, dataset: Any, most: int | None = None) -> Iterator[tuple[Iterator[Input], Slot]]:
        config, world = self._runtime.config, self._runtime.world
        size, feed, slot = config.micro_batch_size or config.batch_size, self._replica.feeds[dataset], Slot()
        work = evaluation_share(len(dataset), size, config.seed, world.size, world.rank)[:most]
        with (
            determinism.kept(),
            seeds.preserved(self._runtime.device),
            models.evaluating(self._replica.model),
            self._replica.strategy.inference() as slot.wrapper,
            closing(feed.stream(work)) as stream,
        ):
            try:
                yield (Input(micro, raw, feed) for micro, raw in stream), slot
            except RuntimeError as error:
                if "does not require grad" in str(error):
                    error.add_note("Evaluation runs without gradients. For them, use torch.enable_grad() in the step.")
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

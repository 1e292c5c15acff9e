"""Passes over a dataset that change nothing: exact means, and outputs in dataset order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from lockstep import pytree
from lockstep.compute import metrics, models
from lockstep.compute.buffers import Buffers
from lockstep.compute.forward import keeping_determinism, tolerating_nondeterminism
from lockstep.compute.replay import Recorder, Replayer
from lockstep.data import seeds
from lockstep.data.feeds import Feed
from lockstep.data.plan import MicroBatch, evaluation_share
from lockstep.errors import InputError

if TYPE_CHECKING:
    from lockstep.parts import Parts


class Pass:
    """One dataset, shared out between the ranks with no padding. Every rank must call the same methods."""

    def __init__(self, parts: "Parts", feed: Feed, length: int) -> None:
        config, world = parts.config, parts.world
        self._feed, self._length, self._world, self._beat = feed, length, world, parts.beat
        self._model, self._strategy, self._forward = parts.model, parts.strategy, parts.forward
        size = config.micro_batch_size or config.batch_size
        self._work = evaluation_share(length, size, config.seed, world.size, world.rank)
        self._passes, self._say = 0, parts.console.say
        self.use_graphs(None, print)

    def reads(self, feed: Feed) -> bool:
        return feed is self._feed

    def use_graphs(self, recorder: Recorder | None, say: Callable[[str], None]) -> None:
        self._replayer = Replayer(
            "validation step", self._measure, lambda: self._buffers.tensors, self._forward.device, recorder, say
        )

    def evaluate(self, abandon: Callable[[], int] = int, sample: bool = False) -> dict[str, float] | int:
        """The means and the `count`; or, if `abandon` gave a signal's number on any rank, that number.

        With `sample`, each rank runs only its first micro-batch.
        """
        outcomes, cut = [], 0
        self._passes += 1
        with self._running(self._work[:1] if sample else self._work) as stream:
            for micro, raw in stream:
                if cut := abandon():
                    break
                outcome = self._leaving_no_trace(partial(self._replayer, (raw, micro.size), micro.seed, self._passes))
                outcomes.append(outcome.copy() if self._replayer.active else outcome)
        gathered = self._world.all_gather((metrics.read(outcomes), cut))
        if cut := max(cut for _, cut in gathered):
            return cut
        return metrics.means(metrics.add_up(sums for parts, _ in gathered for sums in parts)) | {"count": self._length}

    def predict(self, function: Callable[[nn.Module, Any], Any]) -> Any:
        def run(micro: MicroBatch, raw: Any) -> Any:
            seeds.reseed(micro.seed, self._forward.device)
            batch = self._feed.batch(raw)
            with self._forward.autocast():
                return pytree.map_tensors(lambda tensor: tensor.to("cpu", copy=True), self._call(function, batch))

        with self._running(self._work) as stream:
            parts = [(micro.size, self._leaving_no_trace(partial(run, micro, raw))) for micro, raw in stream]
        everyone = [part for own in self._world.all_gather(parts) for part in own]
        return join([output for _, output in everyone], [size for size, _ in everyone])

    def _measure(self, inputs: tuple[Any, int]) -> metrics.Outcome:
        raw, size = inputs
        try:
            _, outcome = self._call(partial(self._forward, size=size), self._feed.batch(raw))
        except RuntimeError as error:
            if "does not require grad" in str(error):
                error.add_note("Evaluation runs without gradients. A step that needs them can use torch.enable_grad().")
            raise
        self._buffers.rebind()
        return outcome._replace(losses=None)

    def _leaving_no_trace(self, work: Callable[[], Any]) -> Any:
        """Some modules update buffers in eval mode too, and each rank would keep the marks of its own samples."""
        result = tolerating_nondeterminism(work, self._buffers.reset, self._say_once)
        self._buffers.reset()
        self._beat()
        return result

    def _say_once(self, reason: str) -> None:
        if self._passes <= 1:
            self._say(f"Evaluation is outside the promise of equal bits: {reason}.")

    @contextmanager
    def _running(self, work: list[MicroBatch]) -> Iterator[Iterator[tuple[MicroBatch, Any]]]:
        self._buffers = Buffers(self._model)
        self._buffers.begin(1)
        with (
            keeping_determinism(),
            seeds.preserved(self._forward.device),
            models.evaluating(self._model),
            self._strategy.inference() as self._call,
            closing(self._feed.stream(work)) as stream,
        ):
            yield stream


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

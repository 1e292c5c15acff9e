"""Warning of a value or a buffer that is no mean over examples, as averaging it over micro-batches changes it."""

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from lockstep import compat, pytree
from lockstep.compute import models
from lockstep.compute.buffers import Buffers
from lockstep.compute.metrics import EFFECTS, Weighted, means, measure, read
from lockstep.compute.step_function import StepFunction
from lockstep.data import seeds
from lockstep.data.inputs import Input
from lockstep.loop.replica import Replica


def warnings_for(replica: Replica, item: Input, split: bool) -> Iterator[str]:
    """`split` says that a step has several micro-batches."""
    for step in replica.steps.values():
        parts = _Parts(replica.model, step, item)
        for name in parts.buffers_that_are_no_means()[:1] if split else ():
            yield (
                f"the step writes the buffer {name} in a way that a mean does not fit, as with a queue, a "
                "maximum or a sum. Each micro-batch starts from the same buffers, and their results are averaged. "
                "Write it in batch_loss=, which sees the whole batch."
            )
        for name in parts.values_that_are_no_means(split) if replica.batch_loss is None else ():
            if name == "loss":
                yield (
                    "the loss is not a mean over examples, so it depends on micro_batch_size. If it compares "
                    "examples, it sees only one micro-batch: use batch_loss=. If it is a sum, return the mean."
                )
            else:
                yield (
                    f"the step's {name!r} is not a mean over examples, so its average over micro-batches is not "
                    "its value on the whole set. Compute it in validate=, or for a ratio of sums return Weighted."
                )


@contextmanager
def noting_torchmetrics(warnings: list[str]) -> Iterator[None]:
    """One small micro-batch may give a curve's area that happens to equal the mean of its parts."""
    metric = getattr(sys.modules.get("torchmetrics"), "Metric", None)
    with ExitStack() as stack:
        if metric is not None:
            forward = metric.forward

            def noting(self: Any, *arguments: Any, **options: Any) -> Any:
                if not any(word in (kind := type(self).__name__) for word in ("Accuracy", "Mean", "Sum")):
                    warnings.append(
                        f"the step computes {kind} on one micro-batch at a time, and the average of those is not its "
                        "value on the whole set. Compute it in validate=."
                    )
                return forward(self, *arguments, **options)

            stack.enter_context(patch.object(metric, "forward", noting))
        yield


class _Parts:
    """Runs the step on parts of a micro-batch. A mean over examples does not depend on how they are divided."""

    def __init__(self, model: nn.Module, step: StepFunction, item: Input) -> None:
        self._model, self._step, self._seed, self._size = model, step, item.micro.seed, item.size
        seeds.reseed(self._seed, step.device)
        self._batch = item.feed.transform(item.feed.upload(item.copy().raw))

    def values_that_are_no_means(self, with_loss: bool) -> list[str]:
        count = min(self._size, 8)
        with self._trying(models.evaluating(self._model)):
            seeds.reseed(self._seed, self._step.device)
            untouched = seeds.state(self._step.device)
            output = self._run(0, count)
            scalars = [
                name
                for name, value in output.items()
                if name != EFFECTS and not isinstance(value, Weighted) and not getattr(value, "ndim", 0)
            ]
            names = [name for name in output if (with_loss if name == "loss" else name in scalars)]
            if count < 2 or not names or seeds.state(self._step.device) != untouched:  # parts would draw other numbers
                return []
            outputs = [output, *(self._run(at, at + 1) for at in range(count))]
            whole, *singles = read(
                [measure(own, n, self._step.device)[1] for own, n in zip(outputs, [count, *[1] * count], strict=True)]
            )
            found = []
            for name in names:
                values, value = [means(single)[name] for single in singles if single[name][1]], means(whole)[name]
                # A loss may be a mean over tokens, which weighs the examples unequally.
                low, high = (min(values), max(values)) if "loss" in name else [sum(values) / count] * 2
                margin = 1e-4 + 1e-2 * max(abs(low), abs(high))
                if math.isfinite(low + high + value) and not low - margin <= value <= high + margin:
                    found.append(name)
            return found
        return []

    def buffers_that_are_no_means(self) -> list[str]:
        """Those for which two halves, averaged as micro-batches are, give something else than the whole does."""
        own = {
            f"{prefix}.{name}".lstrip("."): (table, name)
            for prefix, module in self._model.named_modules()
            for table, name in compat.buffer_slots(module, recurse=False)
            if not hasattr(module, "track_running_stats")
        }
        buffers, half = Buffers(self._model), self._size // 2

        def after(start: int, stop: int) -> dict[str, torch.Tensor]:
            with buffers.restored():
                seeds.reseed(self._seed, self._step.device)
                self._run(start, stop)
                return {key: table[name].double().nan_to_num(0, 0, 0) for key, (table, name) in own.items()}

        with self._trying(models.without_batch_effects(self._model)):
            if own and half:
                start = {key: table[name].double().nan_to_num(0, 0, 0) for key, (table, name) in own.items()}
                first, second, whole = after(0, half), after(half, 2 * half), after(0, 2 * half)
                return [
                    key
                    for key in own
                    if (whole[key] - (first[key] + second[key]) / 2).norm()
                    > 0.4 * (first[key] - second[key]).norm()
                    + 0.05 * (whole[key] - start[key]).norm()
                    + 1e-6 * whole[key].norm()
                ]
        return []

    def _run(self, start: int, stop: int) -> Any:
        def rows(leaf: torch.Tensor) -> torch.Tensor:
            if leaf.shape[:1] != (self._size,):
                raise ValueError  # which dimension counts the examples is not known
            return leaf[start:stop].clone()

        return self._step.function(self._model, pytree.map_tensors(rows, self._batch))  # with no autocast to round it

    @contextmanager
    def _trying(self, mode: AbstractContextManager[Any]) -> Iterator[None]:
        """A step need not work on any part of a batch, and then nothing can be said."""
        with suppress(Exception), mode, Buffers(self._model).restored(), torch.no_grad():
            yield

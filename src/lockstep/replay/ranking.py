"""The loss and the gradient norm of each micro-batch and each sample of one step. The model is left as it was.

A sample is measured in its place where that can be: its micro-batch runs again with the same draws and BatchNorm
statistics, and only its own loss is back-propagated. That needs a loss for each row, rows that are the samples, and a
finite gradient, since 0 times NaN is NaN. Otherwise the sample runs alone, as it does with sync_batchnorm, where its
place is the whole batch.
"""

import bdb
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep import compat, pytree
from lockstep.compute import metrics
from lockstep.compute.metrics import Weighted
from lockstep.compute.micro_batch import Runner, Slot, batch_of, forward
from lockstep.compute.models import without_batch_effects
from lockstep.compute.snapshot import Snapshot
from lockstep.data.inputs import Feed, Input
from lockstep.data.order import Batch
from lockstep.parallel.sync_batchnorm.runner import SyncBatchNormRunner
from lockstep.training.build import Training
from lockstep.training.phases import ActivePhase


class MicroBatchScore(NamedTuple):
    number: int
    size: int
    loss: float | None  # its mean. A batch_loss may give none for a part of the batch
    norm: float  # of that mean's gradient


class SampleScore(NamedTuple):
    index: int  # type: ignore[assignment]
    micro_batch: int
    loss: float | None
    norm: float | None  # None if there was no time for it
    alone: bool = False


class _NormSlot(Slot):
    """Keeps nothing of the gradient but its norm."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.norm = model, 0.0

    def collecting(self) -> AbstractContextManager[Any]:
        self._model.zero_grad()
        return nullcontext()

    def add(self, buffer_change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        grads = [parameter.grad for parameter in self._model.parameters() if parameter.grad is not None]
        norms = [torch.linalg.vector_norm(grad.to_dense().abs(), dtype=torch.float64) for grad in grads]
        self.norm = torch.stack(norms).norm().item() if norms else 0.0
        self._model.zero_grad()
        return b""


class Ranking:
    """All ranks must build it and call `samples`. Each measures its own micro-batches, and gets everyone's scores."""

    def __init__(self, training: Training, phase: ActivePhase, batch: Batch, inputs: Iterable[Input], feed: Feed):
        self._training, self._feed, self._runner = training, feed, phase.runner
        self._synced = phase.runner if isinstance(phase.runner, SyncBatchNormRunner) else None
        if self._synced:
            self._runner = self._synced.inner
        self._prepare = partial(phase.runner.prepare, inputs, batch)
        self._model, self._world = training.state.model, training.runtime.world
        self._scale, self._has_batch_loss = phase.state.update.backward_scale.item(), bool(training.replica.batch_loss)
        self._micros = {micro.number: micro for micro in batch.micro_batches}
        self._items = {item.micro.number: item for item in self._prepare()}
        self._rows: dict[int, list[float] | None] = {}  # each row's loss, for this rank's micro-batches
        self._per_row = 1.0  # what a row counts for in a batch_loss
        scores, reported = self._measure_micro_batches()
        everyone = self._world.all_gather((scores, metrics.read(reported)))
        sums = metrics.add_up(part for _, parts in everyone for part in parts)
        self.loss = metrics.means(sums).get("loss", math.nan)
        self.micro_batches = _worst_first([score for own, _ in everyone for score in own])
        self._norms = {score.number: score.norm for score in self.micro_batches}

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(micro.norm + (micro.loss or 0)) for micro in self.micro_batches)

    def indices(self, number: int) -> list[int]:
        return self._micros[number].indices.tolist()

    def samples(self, least: int, seconds: float) -> list[SampleScore]:
        """Worst first. Each gradient takes a pass, so after the `least` likeliest, that goes on only for `seconds`."""
        known = [
            (row, SampleScore(index, number, self._loss_in_place(number, row), None))
            for number in self._rows
            for row, index in enumerate(self.indices(number))
        ]
        by_loss = sorted(known, key=lambda pair: -_size(pair[1].loss))
        likeliest = [pair for pair in by_loss[:least] if pair[1].loss is not None]
        others = sorted(by_loss[len(likeliest) :], key=lambda pair: -_size(self._norms[pair[1].micro_batch]))
        deadline, scores = time.monotonic() + seconds, list[SampleScore]()
        for row, score in likeliest + others:
            scores.append(self._measure(score, row) if len(scores) < least or time.monotonic() < deadline else score)
        measured = [score for score in scores if score.loss is not None or score.norm is not None]
        return _worst_first([score for own in self._world.all_gather(measured) for score in own])

    def debug(self, number: int, debugger: bdb.Bdb) -> None:
        calls, own = itertools.count(), [at for at, item in self._items.items() if item.size].index(number)

        def stopping(step: Callable[..., Any], model: nn.Module, batch: Any) -> Any:
            # With sync_batchnorm all the micro-batches run, after a batch_loss's pass without gradients.
            if self._synced and (not torch.is_grad_enabled() or next(calls) != own):
                return step(model, batch)
            debugger.runcall(step, model, batch)
            raise bdb.BdbQuit  # after `quit` there is no output to go on with

        with suppress(bdb.BdbQuit), self._calling(stopping):
            if self._synced:
                self._prepare()
            else:
                self._run(self._items[number])

    def _measure_micro_batches(self) -> tuple[list[MicroBatchScore], list[metrics.Metrics]]:
        norms, reported, sums = {}, [], {}

        def noting_rows(item: Input, step: Callable[..., Any], model: nn.Module, batch: Any) -> Any:
            output = step(model, batch)
            rows = None if self._has_batch_loss else _rows_of(output, item.size)
            self._rows[item.micro.number] = rows and torch.where(rows[1] != 0, rows[0] / rows[1], 0).tolist()
            return output

        for number, item in self._items.items():
            values, norm = self._run(item, partial(noting_rows, item), self._synced)
            if self._synced and item.size:  # the step has run already
                has_rows = values.losses is not None and values.losses.numel() == item.size
                self._rows[number] = values.losses.flatten().tolist() if has_rows else None  # type: ignore[union-attr]
            reported += [whole] if (whole := self._runner.reported(item, values)) else []
            if item.size:
                norms[number], sums[number] = norm, values.loss.tolist()
        if self._has_batch_loss:
            sums = self._shares_of_batch_loss(reported)
        scores = [
            MicroBatchScore(number, self._items[number].size, _mean(*sums[number]), _mean(norm, sums[number][1]) or 0)
            for number, norm in norms.items()
        ]
        return scores, reported

    def _shares_of_batch_loss(self, reported: list[metrics.Metrics]) -> dict[int, Any]:
        """Each micro-batch's total and count. Its rows' losses are noted, if `batch_loss` gives those."""
        own = [(values.losses if values.losses is None else values.losses.flatten().tolist()) for values in reported]
        losses, count = self._world.broadcast((own[0], reported[0].row[1].item()) if reported else None)
        gathered = self._world.all_gather({number: item.size for number, item in self._items.items()})
        sizes = dict(sorted(pair for theirs in gathered for pair in theirs.items()))
        self._per_row, start, shares = count / max(1, sum(sizes.values())), 0, {}
        for number, size in sizes.items():
            rows = losses[start : start + size] if losses and len(losses) == sum(sizes.values()) else None
            shares[number], start = (rows and sum(rows), size * self._per_row), start + size
            if number in self._rows:
                self._rows[number] = rows
        return shares

    def _rows_are_samples(self, number: int) -> bool:
        """A user's collate function may sort the samples, or leave some out."""
        return self._training.given.collate is None and self._items[number].size == self._micros[number].size

    def _loss_in_place(self, number: int, row: int) -> float | None:
        """None if there is none, or if one sample's NaN may have reached all the others, as through BatchNorm."""
        rows = self._rows[number]
        return rows[row] if rows and self._rows_are_samples(number) and any(map(math.isfinite, rows)) else None

    def _measure(self, score: SampleScore, row: int) -> SampleScore:
        item, is_finite = self._items[score.micro_batch], math.isfinite(self._norms[score.micro_batch])
        if is_finite and self._has_batch_loss:
            row_of_sample = row if self._rows_are_samples(score.micro_batch) else self._row_by_output(item, row)
            if row_of_sample is None:
                return score
            with without_batch_effects(self._model) if self._synced else nullcontext():
                rows, norm = self._rows[score.micro_batch], self._run(item, partial(_through_row, row_of_sample))[1]
            loss = rows[row_of_sample] if rows else None
            return score._replace(loss=loss, norm=_mean(norm, self._per_row), alone=bool(self._synced))
        if is_finite and score.loss is not None and not self._synced:
            values, norm = self._run(item, partial(_loss_of_row, row, item.size))
            return score._replace(norm=_mean(norm, values.row[1].item()))
        with suppress(Exception), without_batch_effects(self._model):  # a step need not work on a single sample
            loss, alone_norm = self._run_alone(self._alone(item, row))
            return score._replace(loss=loss if score.loss is None else score.loss, norm=alone_norm, alone=True)
        return score

    def _run_alone(self, single: Input) -> tuple[float | None, float | None]:
        if self._has_batch_loss:  # one row has no loss, but it may be the one that is not finite
            return None if bool(self._outputs(single).isfinite().all()) else math.nan, None
        values, norm = self._run(single)
        total, count = values.loss.tolist()
        return _mean(total, count), _mean(norm, count)

    def _row_by_output(self, item: Input, position: int) -> int | None:
        """The row that a collate function has put a sample in: the one whose output is nearest to its own."""
        with suppress(Exception), without_batch_effects(self._model):
            return int((self._outputs(item) - self._outputs(self._alone(item, position))).norm(dim=1).argmin())
        return None

    def _outputs(self, item: Input) -> torch.Tensor:
        step = self._runner.step
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            rows = pytree.tensors_in(forward(item.copy(), step.function, self._model, step.device, step.running()))
        return torch.cat([part.reshape(item.size, -1).double() for part in rows], 1)

    def _alone(self, item: Input, row: int) -> Input:
        """A row of the batch that the step got, which keeps its augmentation, or else the sample read again."""
        device, micro = self._runner.step.device, self._micros[item.micro.number]
        batch = batch_of(item.copy(), device)
        leaves = [leaf for _, leaf in pytree.leaves(batch)]
        if self._rows_are_samples(micro.number) and all(
            getattr(own, "shape", ())[:1] == (item.size,) for own in leaves
        ):
            return Input(item.micro, pytree.map_tensors(lambda rows: rows[row : row + 1], batch), 1, Feed(device))
        with closing(self._feed.stream([micro._replace(start=micro.start + row, stop=micro.start + row + 1)])) as read:
            single = next(read)
        if single.size != 1:
            raise ValueError("collate leaves this sample out, or the data cannot be read by index")
        return single

    def _calling(self, around: Callable[..., Any] | None) -> AbstractContextManager[Any]:
        """Puts `around(step, model, batch)` in the step's place."""
        step = self._runner.step
        return compat.replaced(step, "function", partial(around, step.function)) if around else nullcontext()

    def _run(
        self, item: Input, around: Callable[..., Any] | None = None, runner: Runner | None = None
    ) -> tuple[metrics.Metrics, float]:
        """As the loop would. Gives the norm of the gradient's sum."""
        slot = _NormSlot(self._model)
        is_whole = item.size == self._items[item.micro.number].size  # else it would be compiled again
        with self._calling(around), nullcontext() if is_whole else torch.compiler.set_stance("force_eager"):
            values, _ = (runner or self._runner).run(item.copy(), slot)
        self._training.runtime.watchdog.move()
        return values, slot.norm / self._scale if self._scale else math.nan  # fp16 may have halved it to 0


@contextmanager
def ranking_of(
    training: Training, phase: ActivePhase, batch: Batch, inputs: Iterable[Input], feed: Feed
) -> Iterator[Ranking]:
    """A spike is likely to overflow under fp16's loss scale, so that is lowered while the ranking is in use."""
    update, unscaled = phase.state.update, 1 / training.runtime.config.batch_size
    with Snapshot([update.backward_scale]):
        ranking = Ranking(training, phase, batch, inputs, feed)
        while update.fp16 and not ranking.is_finite and update.backward_scale.item() > unscaled:
            update.backward_scale.div_(16)
            ranking = Ranking(training, phase, batch, inputs, feed)
        yield ranking


def _rows_of(output: Any, size: int) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The total and the count of each row's loss, if a step's output has them."""
    loss = output.get("loss") if isinstance(output, Mapping) else None
    parts = loss if isinstance(loss, Weighted) else (loss, torch.ones(size))
    if not all(isinstance(part, torch.Tensor) and part.shape[:1] == (size,) for part in parts):
        return None
    total, count = (torch.as_tensor(part).reshape(size, -1).sum(1, dtype=torch.float64) for part in parts)
    return total, count.to(total.device)


def _loss_of_row(row: int, size: int, step: Callable[..., Any], model: nn.Module, batch: Any) -> Any:
    rows = _rows_of(step(model, batch), size)
    assert rows is not None
    return {"loss": Weighted(rows[0][row], rows[1][row])}


def _through_row(row: int, step: Callable[..., Any], model: nn.Module, batch: Any) -> Any:
    """The step's rows for a batch_loss, with a gradient through only one."""

    def only_one(rows: torch.Tensor) -> torch.Tensor:
        return torch.cat([rows[:row].detach(), rows[row : row + 1], rows[row + 1 :].detach()])

    return pytree.map_tensors(only_one, step(model, batch))


def _mean(total: float | None, count: float) -> float | None:
    return None if total is None else total / count if count else 0.0


def _size(value: float | None) -> float:
    """For sorting: what is not finite is the worst, and what is not known comes last."""
    return -math.inf if value is None else value if math.isfinite(value) else math.inf


def _worst_first(scores: list[Any]) -> list[Any]:
    """By loss, except that a gradient which is not finite comes before any finite loss."""

    def key(score: Any) -> tuple[Any, ...]:
        loss, norm = _size(score.loss), _size(score.norm)
        return loss == math.inf, norm == math.inf, loss, norm

    return sorted(scores, key=key, reverse=True)

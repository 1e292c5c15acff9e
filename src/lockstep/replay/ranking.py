"""The loss and the gradient norm of each micro-batch and each sample of one step. The model is left as it was.

A sample is measured in its place where that can be: its micro-batch runs again with the same draws and BatchNorm
statistics, and only its own loss is back-propagated. That needs a loss for each row, rows that are the samples, and a
finite gradient, since 0 times NaN is NaN. Otherwise the sample runs alone, as it does with sync_batchnorm, where its
place is the whole batch.

This uses the loop's own `Runner`, and no `Trial`, because a batch_loss and sync_batchnorm need the other ranks.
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
from lockstep.compute.metrics import Metrics, Weighted
from lockstep.compute.micro_batch import Runner, Slot, batch_of, forward
from lockstep.compute.models import without_batch_effects
from lockstep.compute.snapshot import Snapshot
from lockstep.data.inputs import Feed, Input
from lockstep.data.order import Batch
from lockstep.job.arguments import Arguments
from lockstep.job.runtime import Runtime
from lockstep.optim.update import Update
from lockstep.parallel.sync_batchnorm.runner import SyncBatchNormRunner
from lockstep.training.gradient_pass import GradientPass

AroundStep = Callable[[Callable[..., Any], nn.Module, Any], Any]
"""`around(step, model, batch)`, which is called in the step's place."""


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
    alone: bool = False  # whether it was measured outside its micro-batch


class _Candidate(NamedTuple):
    """A sample that is still to be measured."""

    row: int  # in its micro-batch
    score: SampleScore


class _NormSlot(Slot):
    """Keeps nothing of the gradient but its norm."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.norm = 0.0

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
    """Measures a step's micro-batches when it is built, and their samples in `samples`.

    All ranks must do both. Each measures its own micro-batches, and gets everyone's scores.
    """

    def __init__(
        self,
        runtime: Runtime,
        arguments: Arguments,
        model: nn.Module,
        gradient_pass: GradientPass,
        batch: Batch,
        inputs: Iterable[Input],
        feed: Feed,
    ) -> None:
        self._world = runtime.world
        self._watchdog = runtime.watchdog
        self._device = runtime.device
        self._model = model
        self._feed = feed
        self._has_batch_loss = arguments.batch_loss is not None
        self._has_collate = arguments.collate is not None
        self._backward_scale = gradient_pass.phase.update.backward_scale.item()
        runner = gradient_pass.runner
        self._sync_runner = runner if isinstance(runner, SyncBatchNormRunner) else None
        self._runner = runner if self._sync_runner is None else self._sync_runner.inner
        self._prepare = partial(runner.prepare, inputs, batch)
        self._micro_batches = {micro.number: micro for micro in batch.micro_batches}
        self._items = {item.micro.number: item for item in self._prepare()}  # this rank's
        self._row_losses: dict[int, list[float] | None] = {}  # for each of those
        self._count_per_row = 1.0  # in a batch_loss

        scores, reported = self._measure_micro_batches()
        by_rank = self._world.all_gather((scores, metrics.read(reported)))
        sums = metrics.add_up(part for _, parts in by_rank for part in parts)
        self.loss = metrics.means(sums).get("loss", math.nan)
        self.micro_batches = _worst_first([score for of_rank, _ in by_rank for score in of_rank])
        self._norms = {score.number: score.norm for score in self.micro_batches}

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(micro.norm + (micro.loss or 0)) for micro in self.micro_batches)

    def indices(self, number: int) -> list[int]:
        """Return the samples of a micro-batch."""
        return self._micro_batches[number].indices.tolist()

    def samples(self, at_least: int, seconds: float) -> list[SampleScore]:
        """Return the samples' scores, worst first.

        Each gradient takes a pass. So after `at_least` of the likeliest samples, measuring goes on only for `seconds`.
        """
        candidates = []
        for number in self._row_losses:
            for row, index in enumerate(self.indices(number)):
                candidates.append(_Candidate(row, SampleScore(index, number, self._loss_in_place(number, row), None)))
        candidates.sort(key=lambda candidate: -_badness(candidate.score.loss))
        likeliest = [candidate for candidate in candidates[:at_least] if candidate.score.loss is not None]
        others = candidates[len(likeliest) :]
        others.sort(key=lambda candidate: -_badness(self._norms[candidate.score.micro_batch]))

        deadline = time.monotonic() + seconds
        scores: list[SampleScore] = []
        for row, score in likeliest + others:
            has_time = len(scores) < at_least or time.monotonic() < deadline
            scores.append(self._measure_sample(score, row) if has_time else score)
        known = [score for score in scores if score.loss is not None or score.norm is not None]
        return _worst_first([score for of_rank in self._world.all_gather(known) for score in of_rank])

    def debug(self, number: int, debugger: bdb.Bdb) -> None:
        """Run the step on one micro-batch under a debugger."""
        calls = itertools.count()
        calls_before = [other for other, item in self._items.items() if item.size].index(number)

        def under_debugger(step: Callable[..., Any], model: nn.Module, batch: Any) -> Any:
            # With sync_batchnorm all the micro-batches run, after a batch_loss's pass without gradients.
            if self._sync_runner and (not torch.is_grad_enabled() or next(calls) != calls_before):
                return step(model, batch)
            debugger.runcall(step, model, batch)
            raise bdb.BdbQuit  # after `quit` there is no output to go on with

        with suppress(bdb.BdbQuit), self._wrapping_step(under_debugger):
            if self._sync_runner:
                self._prepare()
            else:
                self._run(self._items[number])

    # Micro-batches

    def _measure_micro_batches(self) -> tuple[list[MicroBatchScore], list[Metrics]]:
        """Return the scores of this rank's micro-batches, and the values that the loop would log for them."""
        norms = {}
        totals_and_counts = {}
        reported = []
        for number, item in self._items.items():
            values, norm = self._run(item, partial(self._noting_row_losses, item), self._sync_runner)
            to_log = self._runner.reported(item, values)
            if to_log is not None:
                reported.append(to_log)
            if not item.size:
                continue
            if self._sync_runner:  # it has called the step already, in `prepare`
                losses = _losses_in(values)
                self._row_losses[number] = losses if losses is not None and len(losses) == item.size else None
            norms[number] = norm
            totals_and_counts[number] = values.loss.tolist()
        if self._has_batch_loss:
            totals_and_counts = self._share_out_batch_loss(reported)

        scores = []
        for number, norm in norms.items():
            total, count = totals_and_counts[number]
            size = self._items[number].size
            scores.append(MicroBatchScore(number, size, _mean(total, count), _mean(norm, count) or 0))
        return scores, reported

    def _noting_row_losses(self, item: Input, step: Callable[..., Any], model: nn.Module, batch: Any) -> Any:
        output = step(model, batch)
        rows = None if self._has_batch_loss else _loss_by_row(output, item.size)
        losses = None
        if rows is not None:
            totals, counts = rows
            losses = torch.where(counts != 0, totals / counts, 0).tolist()
        self._row_losses[item.micro.number] = losses
        return output

    def _share_out_batch_loss(self, reported: list[Metrics]) -> dict[int, Any]:
        """Return each micro-batch's total and count. Note its rows' losses too, if `batch_loss` gives those."""
        on_leader = (_losses_in(reported[0]), reported[0].row[1].item()) if reported else None
        losses, count = self._world.broadcast(on_leader)
        sizes: dict[int, int] = {}
        for of_rank in self._world.all_gather({number: item.size for number, item in self._items.items()}):
            sizes |= of_rank
        all_rows = sum(sizes.values())
        has_loss_per_row = bool(losses) and len(losses) == all_rows
        self._count_per_row = count / max(1, all_rows)

        shares = {}
        start = 0
        for number, size in sorted(sizes.items()):
            row_losses = losses[start : start + size] if has_loss_per_row else None
            shares[number] = (sum(row_losses) if row_losses else None, size * self._count_per_row)
            if number in self._row_losses:
                self._row_losses[number] = row_losses
            start += size
        return shares

    # Samples

    def _rows_are_samples(self, number: int) -> bool:
        """Return False if a collate function may have sorted the samples, or some have been left out."""
        return not self._has_collate and self._items[number].size == self._micro_batches[number].size

    def _loss_in_place(self, number: int, row: int) -> float | None:
        """Return a sample's loss in its micro-batch.

        Return None if there is none, or if one sample's NaN may have reached all the others, as through BatchNorm.
        """
        losses = self._row_losses[number]
        if not losses or not self._rows_are_samples(number) or not any(map(math.isfinite, losses)):
            return None
        return losses[row]

    def _measure_sample(self, score: SampleScore, row: int) -> SampleScore:
        """Return the score with the sample's gradient norm, if that can be measured."""
        item = self._items[score.micro_batch]
        is_finite = math.isfinite(self._norms[score.micro_batch])
        if is_finite and self._has_batch_loss:
            return self._measure_in_batch_loss(score, item, row)
        if is_finite and score.loss is not None and not self._sync_runner:
            values, norm = self._run(item, partial(_loss_of_one_row, row, item.size))
            return score._replace(norm=_mean(norm, values.row[1].item()))
        with suppress(Exception), without_batch_effects(self._model):  # a step need not work on a single sample
            loss_alone, norm_alone = self._run_alone(self._single_sample(item, row))
            return score._replace(loss=loss_alone if score.loss is None else score.loss, norm=norm_alone, alone=True)
        return score

    def _measure_in_batch_loss(self, score: SampleScore, item: Input, position: int) -> SampleScore:
        row = position if self._rows_are_samples(score.micro_batch) else self._row_by_output(item, position)
        if row is None:
            return score
        with without_batch_effects(self._model) if self._sync_runner else nullcontext():
            _, norm = self._run(item, partial(_gradient_through_one_row, row))
        losses = self._row_losses[score.micro_batch]
        loss = losses[row] if losses else None
        return score._replace(loss=loss, norm=_mean(norm, self._count_per_row), alone=self._sync_runner is not None)

    def _run_alone(self, single: Input) -> tuple[float | None, float | None]:
        """Return the loss and the gradient norm of a micro-batch of one sample."""
        if self._has_batch_loss:  # one row has no loss, but it may be the one that is not finite
            is_finite = bool(self._outputs(single).isfinite().all())
            return (None if is_finite else math.nan), None
        values, norm = self._run(single)
        total, count = values.loss.tolist()
        return _mean(total, count), _mean(norm, count)

    def _row_by_output(self, item: Input, position: int) -> int | None:
        """Return the row that a collate function has put a sample in: the one whose output is nearest to its own."""
        with suppress(Exception), without_batch_effects(self._model):
            distances = (self._outputs(item) - self._outputs(self._single_sample(item, position))).norm(dim=1)
            return int(distances.argmin())
        return None

    def _outputs(self, item: Input) -> torch.Tensor:
        """Return all that the step gives a batch_loss, as a matrix with a row for each sample."""
        step = self._runner.step
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            output = forward(item.copy(), step.function, self._model, self._device, step.running())
        return torch.cat([part.reshape(item.size, -1).double() for part in pytree.tensors_in(output)], 1)

    def _single_sample(self, item: Input, row: int) -> Input:
        """Return a row of the batch that the step got, which keeps its augmentation, or else the sample read again."""
        micro = self._micro_batches[item.micro.number]
        batch = batch_of(item.copy(), self._device)
        can_be_sliced = all(getattr(leaf, "shape", ())[:1] == (item.size,) for _, leaf in pytree.leaves(batch))
        if can_be_sliced and self._rows_are_samples(micro.number):
            return Input(item.micro, pytree.map_tensors(lambda rows: rows[row : row + 1], batch), 1, Feed(self._device))
        start = micro.start + row
        with closing(self._feed.stream([micro._replace(start=start, stop=start + 1)])) as stream:
            single = next(stream)
        if single.size != 1:
            raise ValueError("collate leaves this sample out, or the data cannot be read by index")
        return single

    # Running

    def _wrapping_step(self, around: AroundStep | None) -> AbstractContextManager[Any]:
        """Return a context in which the runner calls `around` in the step's place."""
        if around is None:
            return nullcontext()
        step = self._runner.step
        return compat.replaced(step, "function", partial(around, step.function))

    def _run(
        self, item: Input, around: AroundStep | None = None, runner: Runner | None = None
    ) -> tuple[Metrics, float]:
        """Run a micro-batch as the loop would. Return its values, and the norm of its summed gradient."""
        slot = _NormSlot(self._model)
        is_whole = item.size == self._items[item.micro.number].size
        compiler = nullcontext() if is_whole else torch.compiler.set_stance("force_eager")  # or it would compile again
        with self._wrapping_step(around), compiler:
            values, _ = (runner or self._runner).run(item.copy(), slot)
        self._watchdog.move()
        if not self._backward_scale:  # fp16 may have halved it to 0
            return values, math.nan
        return values, slot.norm / self._backward_scale


@contextmanager
def lowering_loss_scale(measure: Callable[[], Ranking], update: Update, batch_size: int) -> Iterator[Ranking]:
    """Give a ranking. A spike is likely to overflow in fp16, so the loss scale is lowered for it until it is finite."""
    unscaled = 1 / batch_size
    with Snapshot([update.backward_scale]):
        ranking = measure()
        while update.fp16 and not ranking.is_finite and update.backward_scale.item() > unscaled:
            update.backward_scale.div_(16)
            ranking = measure()
        yield ranking


def _losses_in(values: Metrics) -> list[float] | None:
    return None if values.losses is None else values.losses.flatten().tolist()


def _loss_by_row(output: Any, size: int) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return the total and the count of each row's loss, if a step's output has them."""
    loss = output.get("loss") if isinstance(output, Mapping) else None
    parts = loss if isinstance(loss, Weighted) else (loss, torch.ones(size))
    if not all(isinstance(part, torch.Tensor) and part.shape[:1] == (size,) for part in parts):
        return None
    totals, counts = (torch.as_tensor(part).reshape(size, -1).sum(1, dtype=torch.float64) for part in parts)
    return totals, counts.to(totals.device)


def _loss_of_one_row(row: int, size: int, step: Callable[..., Any], model: nn.Module, batch: Any) -> Any:
    rows = _loss_by_row(step(model, batch), size)
    assert rows is not None
    totals, counts = rows
    return {"loss": Weighted(totals[row], counts[row])}


def _gradient_through_one_row(row: int, step: Callable[..., Any], model: nn.Module, batch: Any) -> Any:
    """Return the step's rows for a batch_loss, with all but one of them detached."""

    def detach_others(rows: torch.Tensor) -> torch.Tensor:
        return torch.cat([rows[:row].detach(), rows[row : row + 1], rows[row + 1 :].detach()])

    return pytree.map_tensors(detach_others, step(model, batch))


def _mean(total: float | None, count: float) -> float | None:
    if total is None:
        return None
    return total / count if count else 0.0


def _badness(value: float | None) -> float:
    """Return a key for sorting: what is not finite is the worst, and what is not known comes last."""
    if value is None:
        return -math.inf
    return value if math.isfinite(value) else math.inf


def _worst_first(scores: list[Any]) -> list[Any]:
    """Sort scores by their loss, except that a gradient which is not finite comes before any finite loss."""

    def key(score: Any) -> tuple[Any, ...]:
        loss = _badness(score.loss)
        norm = _badness(score.norm)
        return loss == math.inf, norm == math.inf, loss, norm

    return sorted(scores, key=key, reverse=True)

"""A training step from end to end: this rank's micro-batches, the sum over ranks, and the update."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from lockstep.clock import Clock
from lockstep.compute.heap import reusing_memory
from lockstep.compute.leash import Leash
from lockstep.compute.strays import frozen_marks, moved_frozen
from lockstep.compute.update import Update
from lockstep.data.feeds import Feed, Stream
from lockstep.data.plan import MicroBatch, Plan
from lockstep.data.seeds import derive
from lockstep.parallel.strategy import Job, Strategy


class Engine:
    def __init__(self, model: nn.Module, plan: Plan, strategy: Strategy, update: Update, clock: Clock) -> None:
        self._model, self._plan, self._strategy, self._update, self._clock = model, plan, strategy, update, clock
        self._looks = 3  # more than one, as a teacher starts equal to its student

    @contextmanager
    def running(self, job: Job, first: int, end: int | None, by_epoch: bool) -> Iterator[Callable[[int], torch.Tensor]]:
        """Gives `step(done)`, to be called for each step from `first` on. It returns the loss's total and count.

        With `by_epoch`, each epoch gets new loader workers, which see what was done to the dataset before it.
        """
        self._job, self._trainable = job, self._trainable_now()
        self._leash = Leash() if job.forward.device.type == "cuda" else None
        self._start(job)
        try:
            heap = reusing_memory() if job.forward.device.type == "cpu" else nullcontext()
            with heap, closing(self._read(first, end, by_epoch)) as stream:
                self._stream = self._timed(stream)
                yield self._step
        finally:
            self._start(None)
            # The graphs must go before the process group does, and the last batch before a loader's next fork.
            del self._job, self._leash
            self._stream = iter(())

    def notice_freezing(self) -> None:
        """The body of a `steps()` loop may freeze or unfreeze parameters."""
        if (trainable := self._trainable_now()) != self._trainable:
            self._trainable = trainable
            self._start(self._job)

    def read_from(self, feed: Feed) -> None:
        """For the epochs that are still to begin."""
        if feed is not self._job.feed:
            self._job = dataclasses.replace(self._job, feed=feed)
            self._start(self._job)

    def _step(self, done: int) -> torch.Tensor:
        plan, epoch = self._plan, done // self._plan.steps_per_epoch
        self._job.forward.set_step(done)
        frozen = frozen_marks(self._model) if self._looks else None
        loss = self._strategy.gradients(self._stream, plan.count(done), plan.examples(done), epoch)
        if frozen is not None:
            reason = moved_frozen(self._model, frozen)
            self._looks = 0 if reason else self._looks - 1
            if reason:
                self._job.leave_promise(reason)
        self._clock.lap("communication")
        self._update(loss[1], derive(plan.seed, "update", done))
        self._clock.lap("update")
        if self._leash is not None:
            self._leash.end_step()
            self._clock.waited += self._clock.lap("compute")
        return loss

    def _start(self, job: Job | None) -> None:
        self._strategy.start(job)
        self._update.use_graphs(job.recorder if job else None, self._job.say)

    def _trainable_now(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._update.names]

    def _read(self, first: int, end: int | None, by_epoch: bool) -> Stream:
        length = self._plan.steps_per_epoch
        for boundary in itertools.count(first - first % length + length, length) if by_epoch else ():
            if end is not None and boundary >= end:
                break
            yield from self._job.feed.stream(self._work(first, boundary))
            first = boundary
        yield from self._job.feed.stream(self._work(first, end))

    def _work(self, first: int, end: int | None) -> Iterator[MicroBatch]:
        plan = self._plan
        if not self._strategy.share(plan.count(0)):
            return  # a spare rank would otherwise search for its next micro-batch for ever
        for done in itertools.count(first) if end is None else range(first, end):
            for number in self._strategy.share(plan.count(done)):
                micro = plan.micro_batch(done, number or 0)
                yield micro._replace(filler=True) if number is None else micro

    def _timed(self, stream: Iterator[tuple[MicroBatch, Any]]) -> Iterator[tuple[MicroBatch, Any]]:
        self._clock.lap("other")
        for item in stream:
            self._clock.lap("data")
            yield item

"""What one training loop holds between the data and the update: loader workers, sums and CUDA graphs."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack

import torch

from lockstep.compute import cuda_graphs, determinism, models
from lockstep.compute.buffers import Buffers
from lockstep.compute.graph_replay import Graphs, Replayer
from lockstep.compute.heap import reusing_memory
from lockstep.compute.micro_batch import Runner
from lockstep.compute.update import Total
from lockstep.data.feeds import Feed, Input, Stream
from lockstep.data.order import Batch, MicroBatch
from lockstep.errors import InputError
from lockstep.loop.build import Training
from lockstep.loop.evaluation import Evaluator

_LARGE = 500_000_000  # trained parameters


class Pipeline:
    def __init__(self, training: Training, has_body: bool) -> None:
        runtime, replica, update = training.runtime, training.replica, training.state.update
        self._training, self._clock, self._has_body = training, runtime.clock, has_body
        self._model, self._strategy, self._names = replica.model, replica.strategy, update.names
        models.check_parameters(self._model, self._names)
        config, device = runtime.config, runtime.device
        wanted = config.strategy == "exact" and (not has_body if config.graphs is None else config.graphs)
        recorder = cuda_graphs.recorder_for(device, self._model) if wanted else None
        if recorder and config.graphs is None and sum(p.numel() for p in self._names if p.requires_grad) > _LARGE:
            runtime.notices.say("The model is large, so it runs without CUDA graphs, which would mostly cost memory.")
            recorder = None
        self._graphs = Graphs(recorder, device, runtime.notices)
        self._throttle = cuda_graphs.Throttle() if device.type == "cuda" else None
        self._buffers = Buffers(self._model)
        self._trainable = [parameter.requires_grad for parameter in self._names]
        self._model.zero_grad()
        self.reducer = self._strategy.reducer(list(itertools.compress(self._names, self._trainable)), self._buffers)
        replayer = Replayer("step", self._graphs)
        self.runner = Runner(self._model, replica.step, self._buffers, update.backward_scale, replayer)
        self._updates = Replayer("update", self._graphs, repeatable=False)
        self.evaluator = Evaluator(runtime, replica, self._buffers, self._graphs)
        self._feed = self._train_feed()
        self._stream: Stream | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> "Pipeline":
        if self._throttle is None:
            self._cleanup.enter_context(reusing_memory())
        self._clock.lap("setup")
        return self

    def __exit__(self, *error: object) -> None:
        with self._cleanup:
            self._close_stream()
            self._graphs.drop()  # before the process group goes
            self.reducer.close()
            self._model.zero_grad()

    def read(self, step: int) -> tuple[Batch, Iterator[Input]]:
        """A step's batch, and this rank's part of it as it arrives."""
        if self._stream is None:
            self._stream = self._feed.stream(self._work(step))
        batch = self._training.order.batch(step)
        self.runner.step.set_step(step)
        self._training.checks.before_step()
        self._clock.lap("other")
        return batch, self._take(self._stream, len(self._strategy.share(batch)))

    def update(self, total: Total, seed: int) -> torch.Tensor:
        self._clock.lap("communication")
        loss = self._training.state.update(total, seed, self._updates)
        self._clock.lap("update")
        self._graphs.may_record = True
        if self._throttle is not None:
            self._throttle.end_step()
        self.runner.replayer.check()
        self._clock.waited += self._clock.lap("compute")
        return loss

    def check_graphs(self) -> None:
        """Before a save: no checkpoint may hold steps from a graph that has gone out of date."""
        self.runner.replayer.check(now=True)

    def follow_changes(self, ends_epoch: bool) -> None:
        """The body of a `steps()` loop may freeze parameters, assign buffers, and change the dataset between epochs."""
        determinism.use_threads(self._training.runtime.config.threads)
        self._buffers.rebind()
        if (trainable := [parameter.requires_grad for parameter in self._names]) != self._trainable:
            self._graphs.drop()
            self.reducer.close()
            self._model.zero_grad()
            self._trainable = trainable
            self.reducer = self._strategy.reducer(list(itertools.compress(self._names, trainable)), self._buffers)
        if ends_epoch:
            models.check_parameters(self._model, self._names)
            self._close_stream()  # new loader workers will see the dataset as it is now
            if (feed := self._train_feed()) is not self._feed:
                self._feed = feed
                self._graphs.drop()

    def _train_feed(self) -> Feed:
        train, length = self._training.given.train, self._training.order.length
        if len(train) != length:
            raise InputError(
                f"The train dataset had {length} samples and now has {len(train)}. The order of a run "
                "follows from one length, so keep it: repeat samples, or give some a weight of 0 with Weighted."
            )
        return self._training.replica.feeds[train]

    def _work(self, first: int) -> Iterator[MicroBatch]:
        """This rank's micro-batches from a step on, for a feed to read ahead in."""
        end = self._training.end
        for step in itertools.count(first) if end is None else range(first, end):
            batch = self._training.order.batch(step)
            yield from self._strategy.share(batch)
            if batch.ends_epoch and self._has_body:
                return

    def _take(self, stream: Stream, count: int) -> Iterator[Input]:
        for micro, raw in itertools.islice(stream, count):
            self._clock.lap("communication" if micro.filler else "data")  # a filler is no sign of a slow rank
            self._training.runtime.world.waits.take()
            yield Input(micro, raw, self._feed)

    def _close_stream(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = None

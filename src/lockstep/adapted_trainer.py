"""The Trainer's side of the port in job/adapter.py: a Trainer that calls an `Adapter`, and gives it a `Handle`."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

import torch

from lockstep.checkpoint.run_record import RunRecord
from lockstep.cluster.world import World
from lockstep.compute import determinism, micro_batch, models
from lockstep.compute.buffers import Buffers
from lockstep.compute.metrics import Metrics
from lockstep.config import Config
from lockstep.data import seeds
from lockstep.data.feeds import Feeds
from lockstep.data.inputs import Input
from lockstep.data.order import Batch, MicroBatch, Order, Pass
from lockstep.job.adapter import Adapter, FinishedStep, for_other_ranks, from_other_ranks
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.job.stopping import ReadError, Votes
from lockstep.reporting.metric_buffer import MetricBuffer, StepReport, StepValues
from lockstep.reporting.reporter import Reporter
from lockstep.trainer import Trainer, Which


class AdaptedTrainer(Trainer):
    """A Trainer that runs another framework's code, through an `Adapter`. The other arguments are a Trainer's."""

    def __init__(self, adapter: Adapter, config: Config, **arguments: Any) -> None:
        self._adapter = adapter
        super().__init__(config, **arguments)
        training = self._needs_training()
        buffer = _BufferWithEffects(self._runtime.world, self.device, adapter.take_step)
        training.reporter.metrics = buffer
        handle = _Handle(
            self._runtime,
            self._replica,
            training.state,
            training.plan.order,
            training.reporter,
            buffer,
            training.record,
            training.votes,
        )
        adapter.attach(handle)

    def evaluate(self, dataset: Any = None, *, weights: Which | None = None) -> dict[str, float]:
        """Return the scores that the framework's validation gives on a dataset (unset, on the validation data)."""
        if not self._adapter.has_own_evaluation:
            return super().evaluate(dataset, weights=weights)
        with self._evaluating([], weights), Buffers(self.model).restored():
            return self._adapter.evaluate(dataset)


class _BufferWithEffects(MetricBuffer):
    """Also keeps each micro-batch's effects, and hands each step to the adapter when the values are collected."""

    def __init__(self, world: World, device: torch.device, take_step: Callable[[FinishedStep], None]) -> None:
        super().__init__(world)
        self._world = world
        self._device = device
        self._take_step = take_step
        self._effects: list[tuple[Any, ...]] = []  # this rank's, until they are sent
        self._all_effects: dict[tuple[int, int], tuple[int, Any]] = {}  # by the step and the micro-batch's number
        self._examples: dict[int, int] = {}  # of each step that is waiting

    @property
    def has_steps(self) -> bool:
        return bool(self._examples)

    def add(self, step: int, prefix: str, micro: MicroBatch, values: Metrics) -> None:
        super().add(step, prefix, micro, values._replace(effects=None))
        if values.effects:
            self._effects.append(((step, micro.number), micro.size, values.effects))

    def end_step(self, batch: Batch, report: StepReport) -> None:
        super().end_step(batch, report)
        self._examples[batch.step + 1] = batch.examples

    def pack(self) -> Any:
        return super().pack(), for_other_ranks(self._effects) if self._world.size > 1 else self._effects

    def unpack(self, packed_by_rank: list[Any]) -> None:
        super().unpack([values for values, _ in packed_by_rank])
        self._effects = []
        entries = [entry for _, of_rank in packed_by_rank for entry in of_rank]
        for key, size, effects in from_other_ranks(entries, self._device) if self._world.size > 1 else entries:
            self._all_effects[key] = (size, effects)

    def collect(self) -> dict[int, StepValues]:
        examples = self._examples
        all_effects = self._all_effects
        self._examples = {}
        self._all_effects = {}
        collected = super().collect()
        effects_by_step = defaultdict(list)
        for (step, _), (size, effects) in sorted(all_effects.items()):
            effects_by_step[step].append((size, effects))
        for step, values in collected.items():
            if values.fault is None:  # else the step is skipped, or ends the run
                self._take_step(FinishedStep(step, examples[step], values.sums, effects_by_step[step]))
        return collected


class _Handle:
    """Implements `Handle`, which says what each method does."""

    def __init__(
        self,
        runtime: Runtime,
        replica: Replica,
        state: TrainState,
        order: Order,
        reporter: Reporter,
        buffer: _BufferWithEffects,
        record: RunRecord,
        votes: Votes,
    ) -> None:
        self.config = runtime.config
        self.device = runtime.device
        self._runtime = runtime
        self._replica = replica
        self._state = state
        self._order = order
        self._reporter = reporter
        self._buffer = buffer
        self._record = record
        self._votes = votes
        self._wrapper: Callable[..., Any] | None = None  # that a sharded model must be called through
        self._read_error: Exception | None = None

    @property
    def step(self) -> int:
        return self._state.step

    @property
    def epoch(self) -> tuple[int, bool]:
        return self._order.epoch_after(self._state.step)

    @property
    def is_step_complete(self) -> bool:
        return not self._state.is_step_unfinished

    def was_skipped(self, step: int) -> bool:
        return step in self._state.skipped

    def log(self, step: int, values: Iterable[tuple[str, Any]], split: str = "train") -> None:
        values = list(values)
        row = {}
        for name, value in values:
            if not getattr(value, "ndim", 0):
                row[name] = value
            elif self._runtime.world.is_leader:
                self._reporter.add_picture(step, name, value)
        if row:
            self._reporter.add(step, split, row)
        has_ended = bool(self._record.summary) and not self._record.in_use
        if values and has_ended:
            self._reporter.write_after_run(step)

    def say(self, text: str) -> None:
        self._runtime.notices.say(text)

    def warn(self, text: str) -> None:
        self._runtime.notices.warn(text)

    def stop(self) -> None:
        self._votes.stop_asked = True

    def flush(self) -> None:
        if self._buffer.has_steps:
            self._reporter.flush()

    def check_graphs(self) -> None:
        self._replica.graphs.check_all()

    def make_room(self) -> None:
        self._replica.graphs.make_room()

    def running_user_code(self) -> AbstractContextManager[None]:
        return self._runtime.watchdog.counting_any_work()

    def leave_out_of_checkpoints(self, attributes: Iterable[tuple[str, str]]) -> None:
        self._state.attributes.scratch.update(attributes)

    def load_best_weights(self) -> None:
        self._replica.load_weights_of(self._record.store.path, "best")

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._read_error = None
        with (
            determinism.kept(),
            seeds.preserved(self.device),
            models.evaluating(self._replica.model),
            self._replica.engine.inference() as self._wrapper,
        ):
            yield

    def read(
        self, dataset: Any, collate: Any, batch_size: int, workers: int, shared_out: bool
    ) -> Generator[Input, None, None]:
        world = self._runtime.world
        watchdog = self._runtime.watchdog
        ranks, rank = (world.size, world.rank) if shared_out else (1, 0)
        feeds = Feeds([], self.device, workers, collate, self._replica.feeds.conventions, watchdog)
        with closing(feeds[dataset].one_pass(dataset, Pass(batch_size, self.config.seed, ranks, rank))) as items:
            for item in items:
                if item.error is not None:
                    self._read_error = item.error
                    return
                yield item
                watchdog.move()

    def forward(self, function: Callable[[Any, Any], Any], item: Input) -> Any:
        return micro_batch.forward(item, function, self._replica.model, self.device, wrapper=self._wrapper)

    def raise_read_error(self) -> None:
        if any(self._runtime.world.all_gather(self._read_error is not None)):
            raise ReadError(self._read_error, "validation")

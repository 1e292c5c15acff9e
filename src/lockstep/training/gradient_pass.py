"""Summing the gradient of one loss over a whole batch."""

from collections.abc import Callable, Iterable

from lockstep.compute.metrics import Total
from lockstep.compute.micro_batch import Runner
from lockstep.data.inputs import Input
from lockstep.data.order import Batch
from lockstep.job.arguments import prefix
from lockstep.job.runtime import Runtime
from lockstep.job.state import PhaseState
from lockstep.job.stopping import Votes
from lockstep.parallel.strategy import Reducer
from lockstep.reporting.metric_buffer import MetricBuffer


class GradientPass:
    """Runs one phase's step on this rank's micro-batches, and sums the gradients of all ranks.

    The `runner` computes a micro-batch's gradient. The `reducer` decides where that goes, and adds it to the others.
    """

    def __init__(
        self,
        runtime: Runtime,
        phase: PhaseState,
        runner: Runner,
        reducer: Reducer,
        metrics: MetricBuffer,
        votes: Votes,
        go_on_alone: Callable[[Exception, Batch], bool],
    ) -> None:
        """`go_on_alone` is asked after an error. If it returns True, it has prepared the pass to run on one rank."""
        self.phase = phase
        self.prefix = prefix(phase.name)
        self.runner = runner
        self.reducer = reducer
        self.all_inputs: Iterable[Input] | None = None
        """Those of all ranks, while this one finishes a step without the others."""
        self._go_on_alone = go_on_alone
        self._metrics = metrics
        self._votes = votes
        self._clock = runtime.clock
        self._world = runtime.world
        self._watchdog = runtime.watchdog

    def run(self, batch: Batch, inputs: Iterable[Input], log_values: bool = True) -> Total:
        """Return the batch's summed gradient and loss, and its count. Every rank must call this."""
        runner = self.runner
        reducer = self.reducer
        try:
            reducer.begin(batch)
            for item in runner.prepare(self.all_inputs or inputs, batch):  # with a batch_loss, this makes a first pass
                slot = reducer.slot(item.micro)  # the micro-batch's place in the sum
                values, used = runner.run(item, slot)  # seed, transform, forward, backward, add to the slot
                reducer.add(used)
                reported = runner.reported(item, values) if log_values else None
                if item.micro.filler:
                    continue
                if reported is not None:
                    self._metrics.add(batch.step + 1, self.prefix, item.micro, reported)
                self._note_progress(batch.step)
            reducer.exchange()  # the sum over all ranks
            # One small message between the hosts: which parameters had a gradient, and whether to save or stop.
            used_by_any_rank = self._votes.cast(reducer.used)
            total = runner.complete(reducer.finish(used_by_any_rank))
        except Exception as error:
            if not self._go_on_alone(error, batch):
                raise
            return self.run(batch, inputs, log_values)
        self._clock.lap("communication")
        return total

    def _note_progress(self, step: int) -> None:
        """Tell the watchdog that a micro-batch is done, and how much of the time so far was this rank's own work."""
        self._clock.lap("compute")
        if self._world.size > 1:
            self._clock.waited += self._world.waits.take()
        self._watchdog.beat(step, self._clock.busy)

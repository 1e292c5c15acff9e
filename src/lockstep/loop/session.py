"""The effects of one training loop: recording, voting, saving and finishing."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from lockstep.cluster import open_loops, signals, slurm
from lockstep.compute import models, optimizers
from lockstep.compute.metrics import Metrics
from lockstep.compute.step_function import resolve_precision
from lockstep.data.feeds import Input
from lockstep.data.order import Batch
from lockstep.errors import InputError, Interrupted, RunError
from lockstep.loop import launch_record, stopping
from lockstep.loop.build import Training
from lockstep.loop.pipeline import Pipeline
from lockstep.loop.profiling import Profile
from lockstep.loop.stopping import Ballot, Ending, SignalledError
from lockstep.loop.validation import Validator
from lockstep.run import codec, files
from lockstep.text import counted


class Session:
    """Nothing in the folder changes until the first step has worked, so bad input leaves it as it was."""

    def __init__(self, training: Training, has_body: bool) -> None:
        self._training, self._runtime, self._state = training, training.runtime, training.state
        self.config, self._world, self._clock = self._runtime.config, self._runtime.world, self._runtime.clock
        self._record, self._reporter, self._votes = training.record, training.reporter, training.votes
        self._profile = Profile(self._runtime, self._record.folder.path)
        self._has_body, self._first_step = has_body, self._state.step
        self._opened = self._left_by_break = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold the folder and catch signals. A failure goes into the summary."""
        if self._record.in_use:
            raise InputError(
                "This Trainer is already training, or has failed in the middle of a step. "
                "Build a new one, which resumes from the last checkpoint."
            )
        self._record.in_use = True
        self._runtime.agree_on_numerics()
        try:
            with self._votes.open(), self._runtime.working(), self._closing():
                self._begin()
                yield
        except BaseException as error:
            if self._left_by_break:
                open_loops.exit_with(error)
            raise

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around the caller's code between two steps. A `break` there arrives as GeneratorExit."""
        self._world.monitor.outside = True
        try:
            yield
        except GeneratorExit:
            if open_loops.caller_is_raising():
                raise
            self._left_by_break = self._votes.stop_asked = True
        finally:
            self._world.monitor.outside = False

    def record(self, item: Input, metrics: Metrics) -> None:
        if item.micro.filler:
            return
        self._reporter.metrics.add(self._state.step + 1, item.micro, metrics)
        self._clock.lap("compute")
        self._clock.waited += self._world.waits.take()
        self._runtime.watchdog.beat(self._state.step, self._clock.busy)

    def vote(self, used: bytes) -> bytes:
        """Which parameters any rank has used. The same message carries the ranks' ballots, for `decide`."""
        return self._votes.cast(self._training.checkpointer.failed, used)

    def end_step(self, batch: Batch) -> None:
        state = self._state
        self._runtime.watchdog.reached(state.step)
        self._reporter.end_step(batch, state.update.rate)
        self._training.checks.after_step()
        self._profile.after_step(state.step)

    def check_and_open(self, validator: Validator) -> None:
        """After a launch's first step, look for slips that would otherwise show late or never. Then take the folder."""
        state = self._state
        if not self._opened:
            if state.step == 1 and all(p.grad is None for p in optimizers.parameters_of(state.update.optimizer)):
                raise InputError(
                    "The step gave no gradient to any parameter of the optimizer. "
                    "Have it call its `model` argument, not another model of the script."
                )
            self._training.checks.compare_ranks()
            codec.encode(state.update.state_dict(), {})  # a state that cannot be saved
            validator.check_metric(self._reporter.metrics.names)
            self._open()
            self._training.checkpointer.prepare(state.model, state.update.state_dict())
        if state.loss.is_cpu and not math.isfinite(sum(state.loss.tolist())):
            self._reporter.flush()  # raises; a GPU is not waited for, so there the next report does

    def ending_at_start(self) -> Ending | None:
        """Why a resumed run has nothing left to do, if so."""
        if self._state.validation_pending or self._state.step == 0:
            return None
        return self._ending(self._votes.count(self._training.checkpointer.failed)._replace(job_ending=False))

    def decide(self, pipeline: Pipeline) -> Ending | None:
        """Report or save if that is due. Returns why the run ends here, if it does."""
        step, every, validation = self._state.step, self.config.checkpoint_every, self._state.validation
        # The step's own vote stands, unless much may have happened since.
        again = self._has_body or (validation is not None and validation[0] == step)
        vote = self._votes.count(self._training.checkpointer.failed, again)
        if vote.write_failed:
            self._training.checkpointer.wait()
        ending = self._ending(vote)
        if not ending and (vote.save or step in self._training.replay or (isinstance(every, int) and not step % every)):
            self._save(pipeline)
        elif vote.report or self._reporter.full:
            self._report()
        return ending

    def finish(self, ending: Ending, pipeline: Pipeline, validator: Validator) -> None:
        """Save, validate unless a signal is waiting, and write the run's files."""
        state, record, replay = self._state, self._record, self._training.replay
        if not self._opened:
            self._open()
        self._save(pipeline)
        best, validation = state.best, state.validation
        if ending.signal is None:
            self._reporter.end_window()
            try:
                best, validation = (best, validation) if replay else validator.run_closing()
            except SignalledError as signalled:
                ending = Ending.by_signal(signalled.signal)
        if self.config.ema:
            validator.save_weights("ema.safetensors")
        self._report()
        with self._runtime.watchdog.patient("saving"):
            weights_sha256 = self._training.checkpointer.publish()

        scores = {"val": files.finite(validation[1])} if validation else {}
        if record.summary.get("step") == state.step and "test" in record.summary["metrics"]:
            scores["test"] = record.summary["metrics"]["test"]
        record.summary = self._world.broadcast(
            {
                "status": ending.status,
                "reason": ending.reason,
                "step": state.step,
                "world_size": self._world.size,
                "seconds": round(self._clock.used, 3),
                "weights_sha256": weights_sha256,
                "metrics": scores,
                "best": best.step
                and files.finite({"step": best.step, "metric": self.config.best_metric, "value": best.value}),
            }
        )
        self._world.on_leader(lambda: self._conclude(ending))
        record.in_use = False
        if ending.signal:
            raise Interrupted(ending.signal)
        signals.pass_on(self._votes.caught.signal)
        if replay:
            raise SystemExit(0)  # the rest of the script might write outside the scratch folder

    def _begin(self) -> None:
        runtime, state, total = self._runtime, self._state, self._training.total_steps
        self._world.on_leader(self._record.claim)
        runtime.watchdog.reached(state.step)
        length = "" if total is None else f" of {total}"
        folder = self._record.folder.shown
        start = f"Resuming {folder} at step {state.step}{length}" if state.step else f"Training {folder}"
        count = sum(parameter.numel() for parameter in state.model.parameters() if parameter.requires_grad)
        runtime.console.say(
            f"{start}: {counted(count, 'parameter')}, {self._training.order.steps_per_epoch} steps an epoch, "
            f"{counted(self._world.size, 'process')} on {launch_record.describe_device(runtime.device)}, "
            f"{resolve_precision(self.config.precision, runtime.device)}"
        )
        self._training.identity.check_machine()
        runtime.announce()
        self._clock.lap("setup")
        self._reporter.begin()

    @contextmanager
    def _closing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not self._record.in_use:  # it has finished, and now leaves with its exit status
                raise
            explained = _explained(error, self.config.micro_batch_size or self.config.batch_size)
            self._fail(explained or error)
            if explained is None:
                raise
            raise explained from None
        finally:
            self._profile.close()
            with self._runtime.watchdog.patient("saving"):
                self._training.checkpointer.close()
                self._reporter.close()
            self._record.folder.unlock()

    def _open(self) -> None:
        self._runtime.announce()
        self._opened = True
        with self._runtime.watchdog.patient("saving"):
            self._world.on_leader(self._open_folder)
        self._record.fresh = False

    def _open_folder(self) -> None:
        run_id = self._record.begin(self._first_step, self._training.identity, self._state.model)
        self._training.checkpointer.open()
        described = self.config.to_dict() | self._record.settings
        self._reporter.open(self._record.folder.path, run_id, self._first_step, described)

    def _report(self) -> None:
        self._runtime.announce()
        self._record.update()
        self._reporter.flush()

    def _save(self, pipeline: Pipeline) -> None:
        pipeline.check_graphs()
        models.check_parameters(self._state.model, self._state.update.names)
        self._training.checks.compare_ranks()
        self._report()
        self._training.checkpointer.save(self._state, self._training.identity.header())
        self._votes.timers.saved()

    def _ending(self, vote: Ballot) -> Ending | None:
        out_of_patience = self.config.patience is not None and self._state.best.since >= self.config.patience
        return stopping.ending(vote, self._state.step, self._training.end, out_of_patience)

    def _conclude(self, ending: Ending) -> None:
        self._record.conclude(ending)
        if ending.signal:
            self._reporter.close()
            if not self._training.replay and slurm.requeue(None if ending.job_ending else ending.signal):
                self._runtime.console.say("Slurm will run this job again.")

    def _fail(self, error: BaseException) -> None:
        """Only the leader acts, and with no collective: the other ranks may be gone."""
        if not self._world.is_leader or (not self._opened and (isinstance(error, InputError) or self._record.fresh)):
            return
        self._runtime.announce(alone=True)
        with suppress(OSError, RunError):
            if not self._opened:
                self._open_folder()
            self._record.update()
        self._record.fail(error, self._state.step)


def _explained(error: BaseException, micro_batch_size: int) -> RunError | None:
    """A clearer error in place of one of torch's."""
    if isinstance(error, ValueError) and "Expected more than 1 value per channel" in str(error):
        fix = "Raise --micro-batch-size" if micro_batch_size == 1 else "It is an epoch's last, so use --drop-last"
        return RunError(f"BatchNorm cannot train on a micro-batch of one example. {fix}.\n{error}")
    if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "DefaultCPUAllocator" not in str(error):
        return None
    smaller = next((size for size in range(micro_batch_size // 2, 0, -1) if micro_batch_size % size == 0), None)
    lower = f"Lower --micro-batch-size from {micro_batch_size} to {smaller}; the batch stays the same. "
    return RunError(
        f"Out of memory. {lower if smaller else ''}--precision bf16 and --strategy fsdp also need less. A run that has "
        f"a checkpoint keeps its micro-batch size and precision, so add --fresh there.\n{str(error).strip()[:400]}"
    )

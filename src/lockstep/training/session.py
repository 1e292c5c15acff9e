"""The effects of one training loop: taking the run folder, logging, saving, stopping and finishing.

`Session` decides what is due. `Launch` and `Saves` do the writing. `Pause` is where the caller's own code runs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from lockstep import params
from lockstep.checkpoint.checkpointer import Checkpointer
from lockstep.checkpoint.rescue import Rescue
from lockstep.checkpoint.restore_point import NOTHING_TO_UNDO
from lockstep.checkpoint.run_record import RunRecord
from lockstep.checkpoint.takeover import Takeover
from lockstep.checks.repeatability import FaultyDeviceError
from lockstep.checks.start import Checks
from lockstep.cluster import failures, open_loops, signals, slurm
from lockstep.cluster.world import World
from lockstep.compute import models
from lockstep.compute.determinism import Hold
from lockstep.compute.step_function import resolve_precision
from lockstep.data import seeds
from lockstep.data.order import Batch, OtherOrderError
from lockstep.errors import InputError, Interrupted, RunError
from lockstep.job import launch_record, stopping
from lockstep.job.adapter import Adapter
from lockstep.job.arguments import prefix
from lockstep.job.plan import Plan
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.job.stopping import Ballot, Ending, ReadError, SignalledError, Votes
from lockstep.optim import optimizers
from lockstep.optim.best import Best, Goal
from lockstep.optim.update import SKIPPED, Stats
from lockstep.reporting.explanations import add_advice
from lockstep.reporting.metric_buffer import StepReport
from lockstep.reporting.profiling import Profile
from lockstep.reporting.reporter import Reporter
from lockstep.run import codec, files, layout
from lockstep.run.recipe_record import config_of
from lockstep.text import counted
from lockstep.training.validation import Scores, Validator


class Session:
    """Decides, after each step, whether to audit, write the logs, save or stop. Every rank calls every method."""

    def __init__(
        self,
        runtime: Runtime,
        plan: Plan,
        state: TrainState,
        launch: "Launch",
        saves: "Saves",
        reporter: Reporter,
        checks: Checks,
        votes: Votes,
        rescue: Rescue,
        adapter: Adapter | None,
        *,
        has_user_code: bool,
        may_stop_between_steps: bool,
    ) -> None:
        """With `has_user_code`, a loop's body or an adapter runs between the steps. That may also ask to stop."""
        self._runtime = runtime
        self._config = runtime.config
        self._plan = plan
        self._state = state
        self._launch = launch
        self._saves = saves
        self._reporter = reporter
        self._checks = checks
        self._votes = votes
        self._rescue = rescue
        self._adapter = adapter
        has_schedulers = any(schedule.scheduler is not None for schedule in state.schedules)
        self._needs_restore_points = has_user_code or has_schedulers or runtime.has_survivors
        self._may_stop_between_steps = may_stop_between_steps
        self._save_intervals = [
            every for every in (self._config.checkpoint_every, self._config.keep_every) if isinstance(every, int)
        ]
        self._last_report = StepReport({}, {}, [])
        self._has_checked_first_step = False
        self._has_saved_last_step = False

    def ending_at_start(self) -> Ending | None:
        """Return why a resumed run has nothing left to do, or None if it has."""
        state = self._state
        if self._saves.newest_step != state.step:
            self._launch.open()  # a new branch saves at once, and from then on does not need its parent
            self._save()
            self._saves.wait()
        if state.is_step_unfinished or state.step == 0:
            return None
        return self._ending(self._votes.tally()._replace(job_ending=False))

    # The next five keep a way back to a whole state, in case a rank fails or is lost. See `saving_after_failure`.

    def begin_step(self) -> None:
        self._rescue.point = NOTHING_TO_UNDO  # if a forward pass fails, the steps before it can be saved
        self._rescue.unused_seed = None

    def before_update(self, batch: Batch) -> None:
        phases = self._state.phases
        if self._needs_restore_points and len(phases) == 1 and not phases[0].update.may_draw:
            self._rescue.unused_seed = batch.seed
        if self._runtime.has_survivors and self._votes.is_report_due:
            self._rescue.before_waiting_update()
        self.before_state_changes()

    def before_state_changes(self) -> None:
        """Prepare for an update or a new step number. Neither can be taken back, and no save may still be reading."""
        self._rescue.point = None
        if self._saves.may_be_writing:
            self._saves.reclaim()

    def before_validation(self) -> None:
        self._rescue.before_validation()

    def before_schedules(self, ends_epoch: bool, was_validated: bool) -> None:
        if self._needs_restore_points:
            self._rescue.before_schedules(ends_epoch, was_validated)
        else:
            self._rescue.point = None

    def end_step(self, batch: Batch, report: StepReport) -> None:
        """Queue the step's values for the logs. They stay on the device until the next report."""
        state = self._state
        state.stats = next(iter(report.stats.values()), SKIPPED)
        self._last_report = report
        self._runtime.watchdog.reached(state.step)
        self._reporter.end_step(batch, report)
        if self._config.profile:
            self._launch.profile.after_step(state.step)

    def check_step(self, validator: Validator | None) -> None:
        """Raise if the step was not finite. After a launch's first step, also check the job and open the run folder."""
        if not self._has_checked_first_step:
            self._has_checked_first_step = True
            if self._state.step == 1:
                _check_gradients_arrive(self._state, self._last_report)
            self._checks.after_first_step()
            codec.encode([phase.state_dict() for phase in self._state.phases], {})  # raises if that cannot be saved
            if validator is not None:
                validator.check_best_metric(self._reporter.metrics.returned())
            self._launch.open()
            self._saves.prepare()
            self._rescue.after_opening()
            if self._state.is_step_unfinished and self._state.step == self._launch.first_step:
                self._restore_generators()
        # A GPU is not waited for, so there the next report notices.
        for stats in self._last_report.stats.values():
            if isinstance(stats, Stats) and stats.nonfinite:
                if self._config.on_nonfinite == "stop":
                    self._reporter.share()  # a rank may have found the samples that are at fault
                self._reporter.flush()

    def decide(self) -> Ending | None:
        """Audit, write the logs or save, if that is due. Return why the run ends here, or None if it goes on."""
        self._rescue.is_at_rest = True
        votes = self._votes
        audits = self._checks.audits
        votes.write_failed = self._saves.may_be_writing and self._saves.has_failed()
        votes.wants_audit = audits.are_on and audits.is_wanted
        # The vote that was cast during the step stands, unless much may have happened since.
        vote = votes.tally(again=self._may_stop_between_steps or self._state.is_validated)
        self._rescue.point = None
        if vote.write_failed:
            self._saves.wait()  # raises the writer's error on every rank
        if audits.are_on:
            try:
                audits.run_if_due(vote.audit)
            except FaultyDeviceError:
                self._saves.distrust_after(audits.passed)
                with suppress(RunError):  # a NaN from that device must not hide the cause
                    self._launch.report()  # `lockstep why` can only examine a step that the logs have
                raise
        ending = self._ending(vote)
        if ending is None and (vote.save or self._is_step_to_save(self._state.step)):
            self._save()  # it writes the logs too
        elif vote.report or self._reporter.full:
            self._launch.report()
        self._rescue.is_at_rest = False
        return ending

    def finish(self, ending: Ending, validator: Validator | None) -> None:
        """Save, validate unless a signal is waiting, and write the weight files and the summary."""
        state = self._state
        is_replay = bool(self._plan.replay_steps)
        self._rescue.point = None
        self._rescue.is_at_rest = True
        self._launch.open()
        self._launch.hurry()
        self._save()
        self._rescue.after_last_checkpoint(wait_for_it=self._saves.wait)
        self._has_saved_last_step = True

        best = state.best
        validation = state.validation
        if ending.signal is None:
            self._reporter.end_window()
            if validator is not None and not is_replay and validator.is_due_at_end():
                try:
                    # This one stays out of the state, so that a run which is extended equals an unbroken one.
                    best, validation = validator.run()
                except SignalledError as signalled:
                    ending = Ending.by_signal(signalled.signal)

        if self._config.ema:
            self._saves.save_weights("ema.safetensors")
        checkpoint_sha256 = self._saves.publish_checkpoint()
        weights_sha256 = checkpoint_sha256
        if self._adapter is not None and ending.signal is None and not is_replay:
            has_changed_weights = self._adapter.after_last_checkpoint(is_finished=ending.status == "finished")
            if has_changed_weights:
                weights_sha256 = self._saves.publish_model()

        scores = None if validation is None else validation[1]
        self._launch.conclude(ending, scores, best, weights_sha256, checkpoint_sha256, may_requeue=not is_replay)
        if ending.signal:
            raise Interrupted(ending.signal)
        signals.pass_on(self._votes.caught.signal)
        if is_replay:
            raise SystemExit(0)  # the rest of the script might write outside the scratch folder

    def exit_without_saving(self) -> NoReturn:
        """End the process in the middle of a step, with status 0. `lockstep replay` does, once it has seen enough."""
        self._launch.release()
        raise SystemExit(0)

    @contextmanager
    def saving_after_failure(self, abandon_step: Callable[[], None]) -> Iterator[None]:
        """Save the finished steps if the user's code or data fails, or a rank is lost. The error then goes on."""
        with self._rescue.active():
            try:
                yield
            except ReadError as failure:
                self._say_how_to_go_on(failure, is_saved=self._save_finished_steps(failure, abandon_step))
                failure.raise_cause()
            except BaseException as error:
                if self._rescue.is_worth_saving_after(error) and self._save_finished_steps(error, abandon_step):
                    self._runtime.console.say(f"Step {self._state.step} is saved, so no finished step is lost.")
                raise

    def _save_finished_steps(self, error: BaseException, abandon_step: Callable[[], None]) -> bool:
        """Return whether this rank has seen the current step onto the disk."""
        if not self._launch.may_write or self._votes.caught.insistent:
            return False
        step = self._state.step
        self._runtime.watchdog.move()
        try:
            if not self._rescue.go_back(error, abandon_step):
                return False
            # What a closing validation logs belongs after the last checkpoint.
            if not self._has_saved_last_step or self._saves.newest_step != step:
                # A fingerprint calls the step and reads the data. After a hang that may hang again, and lose the save.
                world = self._runtime.world
                has_hung = any(world.all_gather(world.monitor.hang is not None))
                self._launch.hurry()
                self._save(with_fingerprint=not has_hung)
            self._saves.wait()
            self._launch.upload_after_failure()
        except Exception as second_error:  # it must not take the place of the first
            self._runtime.console.say(f"Step {step} could not be saved: {second_error}")
            return False
        return True

    def _say_how_to_go_on(self, failure: ReadError, is_saved: bool) -> None:
        if failure.cause is None:
            return
        step = self._state.step
        advice = self._runtime.advice
        saved = f"Step {step} is saved. " if is_saved else ""
        if isinstance(failure.cause, OtherOrderError):
            failure.cause = InputError(f"{failure.cause}\nTo go on with the change: {advice.branch()}")
        elif failure.activity == "step":
            fix = f"Repair the data, or go on without that step: {advice.skipping(step + 1)}"
            failure.cause.add_note(f"That was for step {step + 1}. {saved}{fix}")
        elif failure.activity == "order":
            failure.cause.add_note(f"That was for step {step + 1}. {saved}".rstrip())
        else:
            failure.cause.add_note(f"That was for the validation after step {step}. {saved}Repair the data to resume.")

    def _restore_generators(self) -> None:
        """Set the random generators as the checkpoint's step left them, for the code that still has to follow it."""
        state = self._state
        seeds.reseed(self._plan.order.update_seed(state.step - 1), self._runtime.device)
        if state.random is not None:
            seeds.set_state(state.random, self._runtime.device)
        state.random = None

    def _is_step_to_save(self, step: int) -> bool:
        if self._adapter is not None and self._adapter.wants_checkpoint():
            return True
        return step in self._plan.replay_steps or any(step % every == 0 for every in self._save_intervals)

    def _save(self, with_fingerprint: bool = True) -> None:
        self._saves.save(with_fingerprint)
        self._votes.timers.saved()

    def _ending(self, vote: Ballot) -> Ending | None:
        patience = self._config.patience
        out_of_patience = patience is not None and self._state.best.since >= patience
        is_over = out_of_patience or (self._adapter is not None and self._adapter.has_finished_early())
        return stopping.ending(vote, self._state.step, self._plan.end, is_over)


def _check_gradients_arrive(state: TrainState, report: StepReport) -> None:
    """Refuse a step that has trained nothing, as when it calls another model than the optimizer's."""
    for phase in state.phases:
        stats = Stats.of(report.stats.get(prefix(phase.name), SKIPPED))
        if stats.nonfinite or stats.count == 0:
            continue
        held = [parameter for optimizer in phase.update.optimizers for parameter in optimizers.parameters_of(optimizer)]
        if any(parameter.requires_grad for parameter in held) and all(parameter.grad is None for parameter in held):
            raise InputError(
                "The step gave no gradient to any parameter of the optimizer. "
                "Have it call its `model` argument, not another model of the script."
            )


class Launch:
    """Holds the run folder for one loop, and records how that began and ended.

    `begin` only locks the folder. Its content changes from `open` on, which comes after the first step has worked, so
    bad input leaves an existing run as it was.
    """

    def __init__(
        self,
        runtime: Runtime,
        state: TrainState,
        record: RunRecord,
        checkpointer: Checkpointer,
        reporter: Reporter,
        goal: Goal,
    ) -> None:
        self._runtime = runtime
        self._world = runtime.world
        self._state = state
        self._record = record
        self._checkpointer = checkpointer
        self._reporter = reporter
        self._goal = goal
        self._is_open = False
        self.first_step = state.step
        self.profile = Profile(runtime, record.store)
        runtime.advice.holds_other_run = record.fresh

    @property
    def may_write(self) -> bool:
        """Whether the folder has been opened, and the loop has not ended yet."""
        return self._is_open and self._record.in_use

    def refuse_second_loop(self) -> None:
        """Mark the Trainer as training, and raise if it is marked already."""
        if self._record.in_use:
            raise InputError(
                "This Trainer is already training, or has failed in the middle of a step. "
                "Build a new one, which resumes from the last checkpoint."
            )
        self._record.in_use = True

    def release(self) -> None:
        """Mark the loop as over. An exception that follows is then no failure of the run."""
        self._record.in_use = False

    @contextmanager
    def closing(self, has_batch_sampler: bool) -> Iterator[None]:
        """Record a failure in the summary. In any case, let the writes finish and unlock the folder."""
        runtime = self._runtime
        try:
            yield
        except BaseException as error:
            if self._record.in_use:  # else it has finished, and now leaves with its exit status
                add_advice(error, runtime.config, runtime.advice, has_batch_sampler)
                self._record_failure(error)
            raise
        finally:
            runtime.watchdog.stop_interrupting()
            self.profile.close()
            with runtime.watchdog.patient("saving"):
                self._checkpointer.close()
                self._reporter.close()
                self._record.store.unlock()

    def begin(self, plan: Plan, check_job: Callable[[], None]) -> None:
        """Lock the folder, say what is about to be trained, and run the checks."""
        runtime = self._runtime
        self._world.on_leader(self._record.claim)
        runtime.watchdog.reached(self._state.step)
        runtime.console.say(self._first_line(plan))
        self._record.check_machine()
        runtime.announce()
        check_job()
        runtime.announce()
        runtime.clock.lap("setup")
        self._reporter.begin()

    def open(self) -> None:
        """Record the launch, and cut the folder back to its newest checkpoint. Only the first call does that."""
        runtime = self._runtime
        runtime.announce()
        if self._is_open:
            return
        self._is_open = True
        with runtime.watchdog.patient("saving"):
            self._world.on_leader(self._open_on_leader)
        self._record.fresh = False
        runtime.advice.holds_other_run = False
        runtime.watchdog.interrupt_hangs()

    def report(self) -> None:
        """Print the ranks' notices, and write the logs up to the current step. This waits for the device."""
        self._runtime.announce()
        self._record.update()
        self._reporter.flush()

    def hurry(self) -> None:
        """Say that the next checkpoint is this launch's last. For a run at a URL, it then goes before all else."""
        self._record.store.hurry()

    def upload_after_failure(self) -> None:
        """Send what has been saved to the run's URL. All ranks wait, or a launcher might end the leader meanwhile."""
        with self._runtime.watchdog.patient("saving"):
            self._world.on_leader(self._record.store.upload_or_warn)

    def conclude(
        self,
        ending: Ending,
        scores: Scores | None,
        best: Best,
        weights_sha256: str,
        checkpoint_sha256: str,
        may_requeue: bool,
    ) -> None:
        """Write the last logs and summary.json. After a signal, ask Slurm to run the job again."""
        self.report()
        summary = self._summary(ending, scores, best, weights_sha256)
        if checkpoint_sha256 != weights_sha256:
            summary["checkpoint_sha256"] = checkpoint_sha256
        self._record.summary = self._world.broadcast(summary)

        def conclude_on_leader() -> None:
            self._record.conclude(ending)
            if ending.signal:
                self._reporter.close()
                if may_requeue and slurm.requeue(None if ending.job_ending else ending.signal):
                    self._runtime.console.say("Slurm will run this job again.")

        with self._runtime.watchdog.patient("saving"):
            self._world.on_leader(conclude_on_leader)
        self.release()

    def _first_line(self, plan: Plan) -> str:
        runtime = self._runtime
        step = self._state.step
        folder = self._record.store.shown
        of_total = "" if plan.total_steps is None else f" of {plan.total_steps}"
        if step == 0:
            start = f"Training {folder}"
        elif self._checkpointer.step != step:  # a new branch
            start = f"Training {folder} from step {step}{of_total}"
        else:
            start = f"Resuming {folder} at step {step}{of_total}"
        trained = sum(parameter.numel() for parameter in self._state.model.parameters() if parameter.requires_grad)
        steps_per_epoch = plan.order.steps_per_epoch
        epoch = "a stream" if steps_per_epoch is None else f"{counted(steps_per_epoch, 'step')} an epoch"
        return (
            f"{start}: {counted(trained, 'parameter')}, {epoch}, "
            f"{counted(self._world.size, 'process')} on {launch_record.describe_device(runtime.device)}, "
            f"{resolve_precision(runtime.config.precision, runtime.device)}"
        )

    def _open_on_leader(self) -> None:
        run_id = self._record.begin(self.first_step, self._state.model)
        self._checkpointer.open()
        settings = params.spread(config_of(self._runtime.config) | self._record.settings)
        self._reporter.open(self._record.store, run_id, self.first_step, settings)

    def _summary(self, ending: Ending, scores: Scores | None, best: Best, weights_sha256: str) -> dict[str, Any]:
        state = self._state
        metrics = {} if scores is None else {"val": files.finite(scores)}
        earlier = self._record.summary
        if earlier.get("step") == state.step and "test" in earlier["metrics"]:
            metrics["test"] = earlier["metrics"]["test"]
        best_metric = self._goal.metric if scores is None else self._goal.find(scores)
        summary = {
            "status": ending.status,
            "reason": ending.reason,
            "step": state.step,
            "world_size": self._world.size,
            "seconds": round(self._runtime.clock.used, 3),
            "weights_sha256": weights_sha256,
            "metrics": metrics,
            "best": best.step,
        }
        if best.step:
            summary["best"] = files.finite({"step": best.step, "metric": best_metric, "value": best.value})
        if state.skipped:
            summary["skipped_steps"] = list(state.skipped)
        return summary

    def _record_failure(self, error: BaseException) -> None:
        """Write the error to the summary. Only the leader acts, and with no collective: the others may be gone."""
        # No lock shows whether a URL is in use, and a job that cannot train must not take the run from one that can.
        is_at_url = self._record.store.is_at_url
        leaves_folder_alone = not self._is_open and (isinstance(error, InputError) or self._record.fresh or is_at_url)
        if not self._world.is_leader or leaves_folder_alone:
            return
        self._runtime.announce(alone=True)
        if not self._record.store.is_owned:
            failures.attach(None)
            return
        with suppress(OSError, RunError):
            if not self._is_open:
                self._open_on_leader()
            self._record.update()
        self._record.fail(error, self._state.step)


class Saves:
    """Writes checkpoints and weight files, in the background. Every rank calls every method."""

    def __init__(
        self,
        runtime: Runtime,
        state: TrainState,
        launch: Launch,
        checkpointer: Checkpointer,
        takeover: Takeover,
        checks: Checks,
        before_save: Callable[[], None],
        has_body: bool,
    ) -> None:
        self._runtime = runtime
        self._state = state
        self._launch = launch
        self._checkpointer = checkpointer
        self._takeover = takeover
        self._checks = checks
        self._before_save = before_save
        self._has_body = has_body
        self.may_be_writing = False
        """False while this rank has nothing to write. A step then need not call `reclaim` or `has_failed`."""

    @property
    def newest_step(self) -> int:
        """The step of the run's newest checkpoint, or 0."""
        return self._checkpointer.step

    def prepare(self) -> None:
        """Set aside the memory that the first save will need."""
        self.may_be_writing = True
        self._checkpointer.prepare(self._state)

    def save(self, with_fingerprint: bool = True) -> None:
        """Check that the state can be trusted, write the logs up to it, and start to write a checkpoint of it."""
        state = self._state
        checks = self._checks
        self._before_save()
        models.check_parameters(state.model, state.names)
        checks.of_state.compare_ranks()
        self._launch.report()
        self.may_be_writing = True
        with state.modes.using(training=False):
            # Before the loop's body has run for this step, the script's values are not those that a resume would set.
            is_comparable = not (self._has_body and state.is_step_unfinished)
            fingerprint = checks.fingerprint() if with_fingerprint and is_comparable else None
            last_audited_step = checks.audits.passed if checks.audits.are_on else None
            self._checkpointer.save(state, fingerprint, last_audited_step)
        self._runtime.advice.saved = state.step

    def save_weights(self, name: str) -> None:
        """Start to write the weights that validation sees: the moving average, if there is one."""
        state = self._state
        self.may_be_writing = True
        with state.modes.using(training=False):
            entries = state.average.entries(models.entries(state.model))
            self._checkpointer.save_weights(name, entries)
            if name == layout.BEST:
                self._takeover.keep_best(entries)

    def reclaim(self) -> None:
        """Wait until no save is reading the optimizers' tensors any more."""
        self._checkpointer.reclaim()

    def has_failed(self) -> bool:
        """Return whether a write of this rank has failed. It does not wait for one that is under way."""
        is_busy = self._checkpointer.is_busy  # read first, as a write may fail between the two
        has_failed = self._checkpointer.failed
        self.may_be_writing = is_busy or has_failed
        return has_failed

    def wait(self) -> None:
        """Wait until all is on disk. If a write has failed, raise its error on every rank."""
        self._checkpointer.wait()

    def distrust_after(self, step: int) -> None:
        """Take the checkpoints after this step out of use."""
        # All ranks wait for this, as a launcher may kill the leader once one of them has exited.
        with self._runtime.watchdog.patient("saving"):
            self._runtime.world.on_leader(lambda: self._checkpointer.distrust_after(step))

    def publish_checkpoint(self) -> str:
        """Make the newest checkpoint's weights the run's model.safetensors, and return their hash."""
        with self._runtime.watchdog.patient("saving"):
            return self._checkpointer.publish()

    def publish_model(self) -> str:
        """Make the model's current weights the run's model.safetensors, and return their hash."""
        with self._runtime.watchdog.patient("saving"), self._state.modes.using(training=False):
            return self._checkpointer.publish_model(self._state.model)


class Pause:
    """Entered while the body of a `steps()` loop runs. A `break` there arrives as GeneratorExit, and stops the run."""

    def __init__(self, world: World, votes: Votes) -> None:
        self._monitor = world.monitor
        self._votes = votes
        self._was_left_by_break = False
        self.settings: Hold
        """torch's settings for this loop. The body may take steps of another trainer, which has others."""

    def __enter__(self) -> None:
        self._monitor.outside = True

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> bool:
        self._monitor.outside = False
        self.settings.take_turn()
        if kind is not GeneratorExit or open_loops.caller_is_raising():
            return False
        self._was_left_by_break = True
        self._votes.stop_asked = True
        return True

    @contextmanager
    def exiting_on_failure(self) -> Iterator[None]:
        """End the process for a failure that follows a `break`, when there is no caller left to raise it to."""
        try:
            yield
        except BaseException as error:
            if self._was_left_by_break:
                open_loops.exit_with(error)
            raise

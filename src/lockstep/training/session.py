"""The effects of one training loop: recording, voting, saving and finishing."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lockstep.checkpoint.rescue import Rescue, is_worth_saving_after
from lockstep.checkpoint.restore_point import NOTHING_TO_UNDO
from lockstep.checks.repeatability import FaultyDeviceError
from lockstep.cluster import failures, open_loops, signals, slurm
from lockstep.cluster.world import World
from lockstep.compute import models
from lockstep.compute.metrics import Metrics
from lockstep.compute.step_function import resolve_precision
from lockstep.data import seeds
from lockstep.data.inputs import Input
from lockstep.data.order import Batch, OtherOrderError
from lockstep.errors import InputError, Interrupted, RunError
from lockstep.job import launch_record, stopping
from lockstep.job.arguments import prefix
from lockstep.job.stopping import Ballot, Ending, ReadError, SignalledError, Votes
from lockstep.optim import optimizers
from lockstep.optim.update import SKIPPED, Stats
from lockstep.reporting.explanations import add_advice
from lockstep.reporting.metric_buffer import StepReport
from lockstep.reporting.profiling import Profile
from lockstep.run import codec, files
from lockstep.text import counted
from lockstep.training.build import Training
from lockstep.training.phases import ActivePhase, Pipeline
from lockstep.training.validation import Validator


class _Pause:
    """Entered around the caller's code between two steps. A `break` there arrives as GeneratorExit."""

    def __init__(self, world: World, votes: Votes) -> None:
        self._monitor, self._votes = world.monitor, votes
        self.left_by_break = False

    def __enter__(self) -> None:
        self._monitor.outside = True

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> bool:
        self._monitor.outside = False
        if kind is not GeneratorExit or open_loops.caller_is_raising():
            return False
        self.left_by_break = self._votes.stop_asked = True
        return True


class Session:
    """Nothing in the folder changes until the first step has worked, so bad input leaves it as it was."""

    def __init__(self, training: Training, has_body: bool) -> None:
        self._training, self._runtime, self._state = training, training.runtime, training.state
        self.config, self._world, self._clock = self._runtime.config, self._runtime.world, self._runtime.clock
        self._record, self._reporter, self._votes = training.record, training.reporter, training.votes
        self._runtime.advice.holds_other_run = self._record.fresh
        self._profile = Profile(self._runtime, self._record.store)
        self._has_body = has_body
        self._may_stop_between_steps = has_body or training.given.adapter.may_stop
        self._first_step = self._state.step
        self.rescue = Rescue(training.runtime, training.given, training.state, training.reporter, has_body)
        self._opened = False
        self._checked = False
        self._is_closing = False
        self.paused = _Pause(self._world, self._votes)
        self._report_of_step = StepReport({}, {}, [])
        self._intervals = [n for n in (self.config.checkpoint_every, self.config.keep_every) if isinstance(n, int)]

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
            if self.paused.left_by_break:
                open_loops.exit_with(error)
            raise

    def record(self, phase: ActivePhase, item: Input, metrics: Metrics | None) -> None:
        if item.micro.filler:
            return
        if metrics is not None:
            self._reporter.metrics.add(self._state.step + 1, phase.prefix, item.micro, metrics)
        self._clock.lap("compute")
        self._clock.waited += self._world.waits.take()
        self._runtime.watchdog.beat(self._state.step, self._clock.busy)

    def vote(self, used: bytes) -> bytes:
        """Which parameters any rank has used. The same message carries the ranks' ballots, for `decide`."""
        return self._votes.cast(used)

    def end_step(self, batch: Batch, report: StepReport) -> None:
        state = self._state
        self._training.checkpointer.reclaim()  # a skipped step has had no update
        state.stats = next(iter(report.stats.values()), SKIPPED)
        self._report_of_step = report
        self._runtime.watchdog.reached(state.step)
        self._reporter.end_step(batch, report)
        self._profile.after_step(state.step)

    def check_and_open(self, validator: Validator) -> None:
        """After a launch's first step, look for slips that would otherwise show late or never. Then take the folder."""
        state = self._state
        if not self._checked:
            self._checked = True
            self._check_first_step()
            validator.check_metric(self._reporter.metrics.returned())
            self._open()
            self._training.checkpointer.prepare(state)
            if state.validation_pending and state.step == self._first_step:
                seeds.reseed(self._training.order.update_seed(state.step - 1), self._runtime.device)
                if state.random is not None:
                    seeds.set_state(state.random, self._runtime.device)
                state.random = None
        # A GPU is not waited for, so there the next report notices.
        for stats in self._report_of_step.stats.values():
            if isinstance(stats, Stats) and stats.nonfinite:
                self._reporter.flush()

    def ending_at_start(self, pipeline: Pipeline) -> Ending | None:
        """Why a resumed run has nothing left to do, if so."""
        if self._training.checkpointer.step != self._state.step:
            self._open()  # a new branch saves at once, and from then on does not need its parent
            self._save(pipeline)
            self._training.checkpointer.wait()
        if self._state.validation_pending or self._state.step == 0:
            return None
        return self._ending(self._votes.count()._replace(job_ending=False))

    def decide(self, pipeline: Pipeline) -> Ending | None:
        """Audit, report or save if that is due. Returns why the run ends here, if it does."""
        step = self._state.step
        checks = self._training.checks
        self._votes.write_failed, self._votes.wants_audit = self._training.checkpointer.failed, checks.audits.is_wanted
        # The step's own vote stands, unless much may have happened since.
        vote = self._votes.count(again=self._may_stop_between_steps or self._state.is_validated)
        self.rescue.point = None
        if vote.write_failed:
            self._training.checkpointer.wait()
        try:
            checks.audits.run_if_due(vote.audit)
        except FaultyDeviceError:
            # All ranks wait for this, as a launcher may kill the leader once one of them has exited.
            with self._runtime.watchdog.patient("saving"):
                self._world.on_leader(lambda: self._training.checkpointer.distrust_after(checks.audits.passed))
            raise
        ending = self._ending(vote)
        if not ending and (vote.save or step in self._training.replay or any(not step % n for n in self._intervals)):
            self._save(pipeline)
        elif vote.report or self._reporter.full:
            self._report()
        return ending

    @contextmanager
    def saving_after_failure(self, pipeline: Pipeline) -> Iterator[None]:
        """If the user's code fails on any rank, save the finished steps. Then the error goes on as it is."""
        try:
            yield
        except ReadError as failure:
            self._say_how_to_go_on(failure, is_saved=self._save_what_is_done(pipeline))
            failure.raise_own()
        except BaseException as error:
            if is_worth_saving_after(error) and self._save_what_is_done(pipeline):
                self._runtime.console.say(f"Step {self._state.step} is saved, so no finished step is lost.")
            raise

    def _save_what_is_done(self, pipeline: Pipeline) -> bool:
        """Return whether the current step is on disk."""
        if not (self._opened and self._record.in_use) or self._votes.caught.insistent:
            return False
        step = self._state.step
        checkpointer = self._training.checkpointer
        self._runtime.watchdog.move()
        try:
            if not self.rescue.go_back(pipeline.abandon_step):
                self._runtime.console.say(
                    f"Step {step} is not saved, as the ranks cannot all go back to a state from before the failure."
                )
                return False
            if not self._is_closing:  # else it has been saved, and what a closing validation logs comes after that
                self._save(pipeline)
            checkpointer.wait()
        except Exception as error:  # it must not take the place of the user's
            self._runtime.console.say(f"Step {step} could not be saved: {error}")
            return False
        return True

    def _say_how_to_go_on(self, failure: ReadError, is_saved: bool) -> None:
        step = self._state.step
        advice = self._runtime.advice
        saved = f"Step {step} is saved. " if is_saved else ""
        if failure.own is None:
            return
        if isinstance(failure.own, OtherOrderError):
            failure.own = InputError(f"{failure.own}\nTo go on with the change: {advice.branch()}")
        elif failure.activity == "step":
            fix = f"Repair the data, or go on without that step: {advice.skipping(step + 1)}"
            failure.own.add_note(f"That was for step {step + 1}. {saved}{fix}")
        elif failure.activity == "order":
            failure.own.add_note(f"That was for step {step + 1}. {saved}".rstrip())
        else:
            failure.own.add_note(f"That was for the validation after step {step}. {saved}Repair the data to resume.")

    def finish(self, ending: Ending, pipeline: Pipeline, validator: Validator) -> None:
        """Save, validate unless a signal is waiting, and write the run's files."""
        state, record, replay = self._state, self._record, self._training.replay
        self.rescue.point = None
        self._open()
        self._save(pipeline)
        self.rescue.point = NOTHING_TO_UNDO
        self._is_closing = True
        best, validation = state.best, state.validation
        if ending.signal is None:
            self._reporter.end_window()
            try:
                # This one stays out of the state, so that a run which is extended equals an unbroken one.
                if self._training.given.is_validated and not replay and not state.is_validated:
                    best, validation = validator.run()
            except SignalledError as signalled:
                ending = Ending.by_signal(signalled.signal)
        if self.config.ema:
            validator.save_weights("ema.safetensors")
        with self._runtime.watchdog.patient("saving"):
            weights_sha256 = saved_sha256 = self._training.checkpointer.publish()
        hooks = self._training.given.adapter
        if ending.signal is None and not replay and hooks.after_last_checkpoint(ending.status == "finished"):
            with self._runtime.watchdog.patient("saving"), state.modes.using(training=False):
                weights_sha256 = self._training.checkpointer.publish_model(state.model)
        self._report()

        scores = {"val": files.finite(validation[1])} if validation else {}
        if record.summary.get("step") == state.step and "test" in record.summary["metrics"]:
            scores["test"] = record.summary["metrics"]["test"]
        metric = self._training.goal.find(validation[1]) if validation else self.config.best_metric
        record.summary = self._world.broadcast(
            {
                "status": ending.status,
                "reason": ending.reason,
                "step": state.step,
                "world_size": self._world.size,
                "seconds": round(self._clock.used, 3),
                "weights_sha256": weights_sha256,
                "metrics": scores,
                "best": best.step and files.finite({"step": best.step, "metric": metric, "value": best.value}),
            }
            | ({"skipped_steps": list(state.skipped)} if state.skipped else {})
            | ({"checkpoint_sha256": saved_sha256} if saved_sha256 != weights_sha256 else {})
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
        folder = self._record.store.shown
        start = f"Resuming {folder} at step {state.step}{length}" if state.step else f"Training {folder}"
        if state.step and self._training.checkpointer.step != state.step:  # a new branch
            start = f"Training {folder} from step {state.step}{length}"
        count = sum(parameter.numel() for parameter in state.model.parameters() if parameter.requires_grad)
        steps = self._training.order.steps_per_epoch
        epoch = "a stream" if steps is None else f"{counted(steps, 'step')} an epoch"
        runtime.console.say(
            f"{start}: {counted(count, 'parameter')}, {epoch}, "
            f"{counted(self._world.size, 'process')} on {launch_record.describe_device(runtime.device)}, "
            f"{resolve_precision(self.config.precision, runtime.device)}"
        )
        self._record.check_machine()
        runtime.announce()
        self._training.checks.before_training()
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
            add_advice(error, self.config, self._runtime.advice, self._training.given.batch_sampler is not None)
            self._fail(error)
            raise
        finally:
            self._runtime.watchdog.stop_interrupting()
            self._profile.close()
            with self._runtime.watchdog.patient("saving"):
                self._training.checkpointer.close()
                self._reporter.close()
            self._record.store.unlock()

    def _check_first_step(self) -> None:
        state = self._state
        for phase in state.phases if state.step == 1 else ():
            stats = Stats.of(self._report_of_step.stats.get(prefix(phase.name), SKIPPED))
            held = [parameter for own in phase.update.optimizers for parameter in optimizers.parameters_of(own)]
            if (
                not stats.nonfinite
                and stats.count != 0
                and any(p.requires_grad for p in held)
                and all(p.grad is None for p in held)
            ):
                raise InputError(
                    "The step gave no gradient to any parameter of the optimizer. "
                    "Have it call its `model` argument, not another model of the script."
                )
        self._training.checks.after_first_step()
        codec.encode([phase.state_dict() for phase in state.phases], {})  # a state that cannot be saved

    def _open(self) -> None:
        self._runtime.announce()
        if self._opened:
            return
        self._opened = True
        with self._runtime.watchdog.patient("saving"):
            self._world.on_leader(self._open_folder)
        self._record.fresh = self._runtime.advice.holds_other_run = False
        self._runtime.watchdog.interrupt_hangs()

    def _open_folder(self) -> None:
        run_id = self._record.begin(self._first_step, self._state.model)
        self._training.checkpointer.open()
        described = self.config.to_dict() | self._record.settings
        self._reporter.open(self._record.store, run_id, self._first_step, described)

    def _report(self) -> None:
        self._runtime.announce()
        self._record.update()
        self._reporter.flush()

    def _save(self, pipeline: Pipeline) -> None:
        pipeline.check_graphs()
        models.check_parameters(self._state.model, self._state.names)
        self._training.checks.of_state.compare_ranks()
        self._report()
        checks = self._training.checks
        with self._state.modes.using(training=False):
            # Before the loop's body has run for this step, the script's values are not those that a resume would set.
            is_comparable = not (self._has_body and self._state.validation_pending)
            fingerprint = checks.fingerprint() if is_comparable else None
            trusted = checks.audits.passed if checks.audits.are_on else None
            self._training.checkpointer.save(self._state, fingerprint, trusted)
        self._votes.timers.saved()
        self._runtime.advice.saved = self._state.step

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
        if not self._record.store.is_owned:
            return failures.attach(None)
        with suppress(OSError, RunError):
            if not self._opened:
                self._open_folder()
            self._record.update()
        self._record.fail(error, self._state.step)

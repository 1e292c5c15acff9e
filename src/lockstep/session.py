"""One launch's hold on a run folder, from finding its checkpoint to writing its summary."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from lockstep import stopping
from lockstep.cluster import failures, signals, slurm
from lockstep.data.feeds import unwrap
from lockstep.durations import describe
from lockstep.errors import InputError, Interrupted, RunError
from lockstep.parts import Parts, check_new_run, idle_notes, make_plan
from lockstep.profiling import Profile
from lockstep.progress import Progress
from lockstep.recipe import name_of, settings_of
from lockstep.run import checkpoints, codec, elsewhere, files, identity, launches, manifest, summary, trackers
from lockstep.run.folder import Folder
from lockstep.stopping import Ballot, Ending
from lockstep.training import Training


class Session:
    """Nothing in the folder changes until the first step has worked, so bad input leaves it as it was."""

    def __init__(self, parts: Parts, replay: list[int]) -> None:
        config, world = parts.config, parts.world
        self._parts, self._config, self._world, self._replay = parts, config, world, replay
        self._say = parts.console.say
        self.folder = Folder(Path(config.run_dir), world.restarted, self._say)
        # A requeued job must not start again. Only the leader knows: a node that has just joined counts no restart.
        self._fresh = world.on_leader(
            lambda: config.fresh and (not world.restarted or self.folder.is_stale(world.placement.restarted_by))
        )
        self.summary: dict[str, Any] = {}
        self.stop_asked = self.running = self._opened = self._broken = False

        plan = make_plan(config, len(parts.given.train))
        world.on_leader(lambda: trackers.check_installed(config.trackers))
        try:
            content = world.on_leader(lambda: self._claim(create=False))
            if not self._fresh:
                elsewhere.check(world, self.folder.shown)
            if content is None:
                check_new_run(config, world.size)
            run_dir = world.broadcast(self.folder.path)
            self.training = Training(parts, plan, run_dir, resuming=content is not None)
            if config.strategy == "fsdp" and world.size > 1:
                self.training.keeper.check_shared()
            if content is not None:
                self.training.restore(content, self.folder.shown)
        finally:
            self.folder.unlock()
        self._outside = self.training.outside_promise
        self._end = replay[-1] if replay else self.training.total_steps
        parts.notes += idle_notes(config, plan, world, parts.device)

    @contextmanager
    def run(self, graphs: bool, watched: bool) -> Iterator[None]:
        """Hold the folder and catch signals for the length of a loop. A failure goes into the summary."""
        if self.running or self._broken:
            state = "is already training" if self.running else "has failed in the middle of a step"
            raise InputError(f"This Trainer {state}. Build a new one, which resumes from the last checkpoint.")
        parts, training = self._parts, self.training
        self.running, self._opened, self._finished = True, False, False
        with signals.catching() as self._caught, parts.watchdog:
            try:
                self._begin()
                with training.running(graphs, watched, self._end, self._leave_promise), self._profile:
                    parts.clock.lap("setup")
                    yield
            except BaseException as error:
                if self._finished:
                    raise
                self._broken = True
                explained = _explained(error, self._config.micro_batch_size or self._config.batch_size)
                self._fail(explained)
                if explained is error:
                    raise
                raise explained from None
            finally:
                self.running = self.stop_asked = False
                with parts.watchdog.patient("saving"):
                    training.keeper.close()
                    training.logbook.close()
                self.folder.unlock()

    def ending_already(self) -> Ending | None:
        """Why a resumed run has nothing left to do, if so."""
        if self.training.unfinished or self._parts.step == 0:
            return None
        return self._ending(self._vote()._replace(job_ending=False))

    def step(self) -> Progress | None:
        """Train one step, and validate if that is due. None if a signal cut the validation short."""
        training = self.training
        if not training.unfinished:
            self._profile.before_step()
            training.take_step()
            if not self._opened:
                training.check_first_step()
        if not self._opened:
            self._open()
            training.keeper.prepare(self._parts.model, training.update.state_dict())
        result = training.finish_step(lambda: self._caught.number)
        return result if isinstance(result, Progress) else None

    def decide(self) -> Ending | None:
        """Vote, and report or save if that is due. Returns why the run ends here, if it does."""
        vote, step, every = self._vote(), self._parts.step, self._config.checkpoint_every
        if vote.write_failed:
            self.training.keeper.wait()
        ending = self._ending(vote)
        if ending is None and (vote.save or step in self._replay or (isinstance(every, int) and step % every == 0)):
            self.training.save()
            self._timers.saved()
        elif vote.report or self.training.logbook.full:
            self.training.logbook.flush()
        return ending

    def others_are_stepping(self) -> bool:
        """For a rank whose loop is paused. A `break` does not close a generator that something else still holds."""
        return self._is_split(stopping.merged(Ballot(elsewhere=True), self._world.control))

    def finish(self, ending: Ending) -> None:
        """Save, validate unless a signal is waiting, and write the run's files."""
        parts, training = self._parts, self.training
        if not self._opened:
            self._open()
        training.save()
        best, validation = training.best, training.validation
        tested = self.summary["metrics"].get("test") if self.summary.get("step") == parts.step else None
        if not ending.signal:
            training.logbook.end_window()
        if not (ending.signal or self._replay) and training.val and (validation is None or validation[0] != parts.step):
            result = training.validate(best, lambda: self._caught.number)
            if isinstance(result, int):
                ending = stopping.by_signal(result)
            else:
                best, validation = result[0], (parts.step, result[1])
        if self._config.ema:
            training.save_average("ema.safetensors")
        with parts.watchdog.patient("saving"):
            weights_sha256 = training.keeper.publish()

        self.summary = self._world.broadcast(
            {
                "status": ending.status,
                "reason": ending.reason,
                "step": parts.step,
                "world_size": self._world.size,
                "seconds": round(parts.clock.used, 3),
                "weights_sha256": weights_sha256,
                "metrics": ({"val": files.finite(validation[1])} if validation else {})
                | ({"test": tested} if tested else {}),
                "best": best.step
                and files.finite({"step": best.step, "metric": self._config.best_metric, "value": best.value}),
            }
        )
        self._world.on_leader(lambda: self._conclude(ending))
        self._finished = True
        if ending.signal:
            raise Interrupted(ending.signal)
        signals.pass_on(self._caught.number)
        if self._replay:
            raise SystemExit(0)  # the rest of the script might write outside the scratch folder

    def log_after_run(self, split: str, row: dict[str, Any]) -> None:
        if self.summary and not self.running:
            self.training.logbook.write_after_run(self._parts.step)
            if split == "test":
                self.summary["metrics"].setdefault("test", {}).update(row)
                if self._world.is_leader:
                    summary.write(self.folder.path, self.summary)

    def _claim(self, create: bool) -> dict[str, Any] | None:
        self.folder.check(self._fresh)
        self.folder.lock(create)
        if self._fresh or create:
            return None
        newest = checkpoints.newest(self.folder.shown, self._say)
        self._found = manifest.checkpoints(self.folder.path)
        return None if newest is None else manifest.read(newest)

    def _begin(self) -> None:
        def claim() -> None:
            self._claim(create=True)
            if not self._fresh and manifest.checkpoints(self.folder.path) != self._found:
                raise InputError(
                    f"Another job has saved in {self.folder.shown} since this Trainer was built. "
                    "Start again to resume from there, or give another --run-dir."
                )

        parts, total = self._parts, self.training.total_steps
        self._first_step = parts.step
        self._world.on_leader(claim)
        self._timers = stopping.Timers(self._config, slurm.job_end() if self._world.is_leader else None)
        self._profile = Profile(parts, self.folder.path)
        length = "" if total is None else f" of {total}"
        start = (
            f"Resuming {self.folder.shown} at step {parts.step}{length}"
            if parts.step
            else f"Training {self.folder.shown}"
        )
        processes = f"{self._world.size} process{'es' * (self._world.size > 1)}"
        count = sum(parameter.numel() for parameter in parts.model.parameters() if parameter.requires_grad)
        self._say(
            f"{start}: {count:,} parameter{'s' * (count > 1)}, {self.training.plan.steps_per_epoch} steps an epoch, "
            f"{processes} on {launches.describe_device(parts.device)}, {parts.forward.precision}"
        )
        for note in (*parts.notes, *(f"Outside the promise of equal bits: {reason}." for reason in self._outside)):
            self._say(note)
        parts.notes.clear()

    def _open(self) -> None:
        self._opened = True
        with self._parts.watchdog.patient("saving"):
            self._world.on_leader(self._open_folder)
        self._fresh = False

    def _open_folder(self) -> None:
        parts, given, config = self._parts, self._parts.given, self._config.to_dict()
        job = identity.digest(self.training.identity)
        if self.folder.is_run and (self._fresh or (self._first_step == 0 and self.folder.holds_work_of_other(job))):
            self.folder.move_aside()
        elif self.folder.is_run and self._first_step == 0:
            self._say(f"The run in {self.folder.shown} had saved no checkpoint yet, so it starts from step 0.")
        settings = codec.plain(settings_of(given.recipe)) if given.recipe else {}
        header = {"recipe": name_of(given.recipe) if given.recipe else None, "config": config, "settings": settings}
        sources = [given.step, given.model, parts.model, given.optimizer, given.train, given.collate, given.recipe]
        self._launch = launches.describe(self._world, parts.device, self._first_step) | {
            "config": config,
            "settings": settings,
            "code": launches.code_hashes([*sources, getattr(unwrap(given.train)[0], "transform", None)]),
            "data": self.training.identity["data"],
            "outside_promise": self._outside,
        }
        run_id = self.folder.begin(header | {"job": job, "info": codec.plain(given.info)}, self._launch)
        failures.attach(self.folder.path)
        self.training.keeper.open()
        self.training.logbook.open(self.folder.path, run_id, self._first_step, config | settings)

    def _leave_promise(self, reason: str) -> None:
        self._outside.append(reason)
        self._say(f"Outside the promise of equal bits: {reason}.")
        if self._opened and self._world.is_leader:
            self.folder.record_launch(self._launch)

    def _vote(self) -> Ballot:
        own = Ballot(self._caught.number, self.stop_asked)
        if self._world.is_leader:
            own = self._timers.ballot(self._parts.clock.used, own.signal, own.stop, self.training.keeper.failed)
        vote = stopping.merged(own._replace(stepping=True), self._world.control)
        return self._vote() if self._is_split(vote) else vote  # the others now close their loops, and vote to stop

    def _is_split(self, vote: Ballot) -> bool:
        if split := bool(vote.stepping and vote.elsewhere):
            self._say("A rank has left the loop, or has called evaluate or predict without the others, so all stop.")
        return split

    def _ending(self, vote: Ballot) -> Ending | None:
        if self.training.unfinished:
            return stopping.by_signal(vote.signal)
        return stopping.ending(vote, self._parts.step, self._end, self.training.out_of_patience)

    def _conclude(self, ending: Ending) -> None:
        summary.write(self.folder.path, self.summary)
        failures.attach(None)
        self._found = manifest.checkpoints(self.folder.path)
        self._parts.console.end_bar()
        where = f"at step {self._parts.step} after {describe(self.summary['seconds'])}"
        if ending.status == "finished":
            early = " early" * (ending.reason == "early stopping")
            self._say(
                f"Finished{early} {where}. Weights {self.summary['weights_sha256'][:16]} are in {self.folder.shown}."
            )
        else:
            advice = "Raise time_limit to go on." if ending.reason == "time_limit" else "The same command resumes."
            self._say(f"Stopped {where} ({ending.reason}), and saved in {self.folder.shown}. {advice}")
        if ending.signal:
            self.training.logbook.close()
            if not self._replay and slurm.requeue(None if ending.job_ending else ending.signal):
                self._say("Slurm will run this job again.")

    def _fail(self, error: BaseException) -> None:
        """Only the leader acts, and with no collective: the other ranks may be gone."""
        if not self._world.is_leader or (not self._opened and (isinstance(error, InputError) or self._fresh)):
            return
        with suppress(OSError, RunError):
            if not self._opened:
                self._open_folder()
        explained = isinstance(error, InputError | RunError)
        message = str(error) if explained else traceback.format_exception_only(error)[-1].strip()
        if isinstance(error, GeneratorExit):
            message = "an exception or sys.exit() left the steps() loop"
            self._say("An exception or sys.exit() has left the loop, so this step is not saved. A break would save it.")
        trace = "" if explained else "".join(traceback.format_exception(error))
        if not failures.Failure.of(error, 0).secondary:  # a lost connection only follows from another rank's fault
            self._parts.console.log(f"Failed: {message}\n{trace}".rstrip())
        elif summary.read(self.folder.path):
            return  # that fault is there already
        fault = {"rank": 0, "host": self._world.host, "message": message, "traceback": trace}
        summary.record_failure(self.folder.path, fault, step=self._parts.step, world_size=self._world.size)


def _explained(error: BaseException, micro_batch_size: int) -> BaseException:
    if isinstance(error, ValueError) and "Expected more than 1 value per channel" in str(error):
        fix = "Raise --micro-batch-size" if micro_batch_size == 1 else "It is an epoch's last, so use --drop-last"
        return RunError(f"BatchNorm cannot train on a micro-batch of one example. {fix}.\n{error}")
    if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "DefaultCPUAllocator" not in str(error):
        return error
    smaller = next((size for size in range(micro_batch_size // 2, 0, -1) if micro_batch_size % size == 0), None)
    lower = f"Lower --micro-batch-size from {micro_batch_size} to {smaller}; the batch stays the same. " * bool(smaller)
    return RunError(
        f"Out of memory. {lower}--no-graphs, --precision bf16 and --strategy fsdp also need less. A run that has a "
        f"checkpoint keeps its micro-batch size and precision, so add --fresh there.\n{str(error).strip()[:400]}"
    )

"""A run's own files: claiming the folder, and writing down how each launch began and ended. The leader does it."""

import traceback
from typing import Any

from torch import nn

from lockstep.checkpoint import pretrained
from lockstep.checkpoint.identity import Identity
from lockstep.checkpoint.starting_point import StartingPoint
from lockstep.cluster import failures
from lockstep.data.unwrapping import unwrap
from lockstep.durations import describe
from lockstep.errors import ExplainedError, InputError
from lockstep.job import launch_record
from lockstep.job.arguments import Arguments
from lockstep.job.runtime import Runtime
from lockstep.job.stopping import Ending
from lockstep.run import codec, manifest, secrets, summary
from lockstep.run.recipe_record import name_of, settings_of


class RunRecord:
    def __init__(self, runtime: Runtime, given: Arguments, start: StartingPoint, identity: Identity) -> None:
        self._runtime, self._world, self._given, self._say = runtime, runtime.world, given, runtime.console.say
        self._identity = identity
        self.store = start.store
        self.fresh = start.fresh
        self.settings = codec.plain(settings_of(given.recipe)) if given.recipe else {}
        self.summary: dict[str, Any] = {}
        self.in_use = False  # a loop is running, or has failed in the middle of a step
        self._launch: dict[str, Any] = {}
        self._checkpoints = start.saved_steps

    def check_machine(self) -> None:
        """Note what takes this launch outside the promise on these machines. Every rank must call this."""
        self._identity.check_machine()

    def claim(self) -> None:
        self.store.check(self.fresh)
        self.store.lock(create=True)
        if not self.fresh and self.store.saved_steps() != self._checkpoints:
            raise InputError(
                f"Another job has saved in {self.store.shown} since this Trainer was built. "
                "Start again to resume from there, or give another --run-dir."
            )

    def begin(self, step: int, model: nn.Module) -> str:
        """Record a launch that has started at this step. Returns the run's id."""
        now = self._identity
        given, config, job = self._given, self._runtime.config.to_dict(), now.digest()
        if self.store.is_run and (self.fresh or (not self._checkpoints and self.store.holds_work_of_other(job))):
            self.store.move_aside()
        elif self.store.is_run and step == 0:
            self._say(f"The run in {self.store.shown} had saved no checkpoint yet, so it starts from step 0.")
        sources: list[Any] = [part for phase in given.all_phases.values() for part in (phase.step, phase.optimizer)]
        sources += [given.model, model, given.batch_loss, given.train, given.collate, given.recipe]
        described = {"config": config, "settings": self.settings}
        self._launch = launch_record.describe(self._world, self._runtime.device, step) | described | {
            "code": launch_record.code_hashes([*sources, getattr(unwrap(given.train)[0], "transform", None)]),
            "git": launch_record.git_state(given.recipe),
            "data": now.facts["data"],
            "machine": now.machine,
            "format": manifest.FORMAT,
            "conventions": now.conventions._asdict(),
            "defaults": now.defaults,
            "outside_promise": list(self._runtime.notices.outside_promise),
        }  # fmt: skip
        recipe = name_of(given.recipe) if given.recipe else None
        header = {"recipe": recipe, **described, "job": job, "info": _without_secrets(codec.plain(given.info))}
        header |= {"branch": now.branch, "pretrained": list(pretrained.describe(model))}
        run_id = self.store.begin(header, self._launch)
        failures.attach(self.store.path)
        return run_id

    def update(self) -> None:
        """Add any new reasons why this launch is outside the promise."""
        reasons = self._runtime.notices.outside_promise
        if self._launch and self._launch["outside_promise"] != reasons:
            self._launch["outside_promise"] = list(reasons)
            self.store.record_launch(self._launch)

    def conclude(self, ending: Ending) -> None:
        summary.write(self.store.path, self.summary)
        failures.attach(None)
        self._checkpoints, self._launch = self.store.saved_steps(), {}
        self._runtime.console.end_bar()
        where = f"at step {self.summary['step']} after {describe(self.summary['seconds'])}"
        if ending.status == "finished":
            how = "Finished early" if ending.reason == "early stopping" else "Finished"
            self._say(f"{how} {where}. Weights {self.summary['weights_sha256'][:16]} are in {self.store.shown}.")
        else:
            advice = "Raise time_limit to go on." if ending.reason == "time_limit" else "The same command resumes."
            self._say(f"Stopped {where} ({ending.reason}), and saved in {self.store.shown}. {advice}")

    def add_test(self, row: dict[str, Any]) -> None:
        """Scores that the script has logged after the run's end."""
        self.summary["metrics"].setdefault("test", {}).update(row)
        if self._world.is_leader:
            summary.write(self.store.path, self.summary)

    def fail(self, error: BaseException, step: int) -> None:
        explained = isinstance(error, ExplainedError)
        message = str(error) if explained else "".join(traceback.format_exception_only(error)).strip()
        if isinstance(error, GeneratorExit):
            message = "an exception or sys.exit() left the steps() loop"
        elif isinstance(error, SystemExit):
            message = f"sys.exit() was called after step {step}"
            self._say(f"{message}, so the run ends unfinished. trainer.stop() would also write its weight files.")
        trace = "" if explained else "".join(traceback.format_exception(error))
        if not failures.Failure.of(error, 0).secondary:  # a lost connection only follows from another rank's fault
            self._runtime.console.log(f"Failed: {message}\n{trace}".rstrip())
        elif summary.read(self.store.path):
            return  # that fault is there already
        fault = {"rank": 0, "host": self._world.host, "message": message, "traceback": trace}
        summary.record_failure(self.store.path, fault, step=step, world_size=self._world.size)


def _without_secrets(value: Any) -> Any:
    """A script may keep all its parsed flags in `info`."""
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return secrets.hide(value) if isinstance(value, str) else value

"""Claiming the run folder for a loop, and writing down how each launch began and ended."""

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
from lockstep.run.recipe_record import config_of, name_of, settings_of


class RunRecord:
    """Decides what run.json, launches.jsonl and summary.json say. Only the leader writes them.

    Attributes:
        store: The run folder.
        fresh: Whether the folder may still hold a run that --fresh will move aside.
        settings: The recipe's fields.
        summary: The content of summary.json, once a loop has ended.
        in_use: Whether a loop is running, or has failed in the middle of a step.
    """

    def __init__(self, runtime: Runtime, arguments: Arguments, start: StartingPoint, identity: Identity) -> None:
        self._runtime = runtime
        self._arguments = arguments
        self._identity = identity
        self._say = runtime.console.say
        self._saved_steps = start.saved_steps  # the checkpoints that this Trainer knows of
        self._launch: dict[str, Any] = {}  # its row of launches.jsonl, while a loop runs
        self.store = start.store
        self.fresh = start.fresh
        self.settings = codec.plain(settings_of(arguments.recipe)) if arguments.recipe else {}
        self.summary: dict[str, Any] = {}
        self.in_use = False

    def check_machine(self) -> None:
        """Note what takes this launch outside the promise on these machines. Every rank must call this."""
        self._identity.check_machine()

    def claim(self) -> None:
        """Lock the folder for a loop. Refuse if its run is no longer the one that this Trainer has loaded."""
        self.store.check(self.fresh)
        self.store.lock(create=True)
        if not self.fresh and self.store.saved_steps() != self._saved_steps:
            raise InputError(
                f"Another job has saved in {self.store.shown} since this Trainer was built. "
                "Start again to resume from there, or give another --run-dir."
            )

    def begin(self, step: int, model: nn.Module) -> str:
        """Record a launch that has started at this step, and return the run's id."""
        job = self._identity.digest()
        if self.store.is_run:
            if self.fresh or (not self._saved_steps and self.store.holds_work_of_other(job)):
                self.store.move_aside()
            elif step == 0:
                self._say(f"The run in {self.store.shown} had saved no checkpoint yet, so it starts from step 0.")

        recipe = self._arguments.recipe
        self._launch = self._describe_launch(step, model)
        header = {
            "recipe": name_of(recipe) if recipe else None,
            "config": config_of(self._runtime.config),
            "settings": self.settings,
            "job": job,
            "info": _without_secrets(codec.plain(self._arguments.info)),
            "branch": self._identity.branch,
            "pretrained": list(pretrained.describe(model)),
        }
        run_id = self.store.begin(header, self._launch)
        tokenizer_files = self._arguments.adapter.tokenizer_files()
        if tokenizer_files:
            self.store.write_tokenizer(tokenizer_files)
        failures.attach(self.store.path)
        return run_id

    def update(self) -> None:
        """Add any new reasons why this launch is outside the promise."""
        reasons = self._runtime.notices.outside_promise
        if self._launch and self._launch["outside_promise"] != reasons:
            self._launch["outside_promise"] = list(reasons)
            self.store.record_launch(self._launch)

    def conclude(self, ending: Ending) -> None:
        """Write `summary`, and tell the user how the launch has ended."""
        self.store.write_summary(self.summary)
        self.store.upload(in_a_hurry=ending.signal is not None)
        failures.attach(None)
        self._saved_steps = self.store.saved_steps()
        self._launch = {}

        self._runtime.console.end_bar()
        where = f"at step {self.summary['step']} after {describe(self.summary['seconds'])}"
        if ending.status == "finished":
            how = "Finished early" if ending.reason == "early stopping" else "Finished"
            self._say(f"{how} {where}. Weights {self.summary['weights_sha256'][:16]} are in {self.store.shown}.")
        else:
            advice = "Raise time_limit to go on." if ending.reason == "time_limit" else "The same command resumes."
            self._say(f"Stopped {where} ({ending.reason}), and saved in {self.store.shown}. {advice}")

    def add_test(self, row: dict[str, Any]) -> None:
        """Add test scores, which the script has logged after the run's end, to the summary. Any rank may call this."""
        self.summary["metrics"].setdefault("test", {}).update(row)
        if self._runtime.world.is_leader:
            self.store.write_summary(self.summary)

    def fail(self, error: BaseException, step: int) -> None:
        """Put the leader's error into train.log and summary.json."""
        message = _describe_error(error, step)
        if isinstance(error, SystemExit):
            self._say(f"{message}, so the run ends unfinished. trainer.stop() would also write its weight files.")
        trace = "" if isinstance(error, ExplainedError) else "".join(traceback.format_exception(error))

        # A lost connection only follows from another rank's fault, which must not be overwritten.
        if not failures.Failure.of(error, 0).secondary:
            self._runtime.console.log(f"Failed: {message}\n{trace}".rstrip())
        elif summary.read(self.store.path):
            return
        world = self._runtime.world
        fault = {"rank": 0, "host": world.host, "message": message, "traceback": trace}
        self.store.record_failure(fault, step, world.size)

    def _describe_launch(self, step: int, model: nn.Module) -> dict[str, Any]:
        """Return this launch's row of launches.jsonl."""
        runtime = self._runtime
        return launch_record.describe(runtime.world, runtime.device, step) | {
            "config": config_of(runtime.config),
            "settings": self.settings,
            "code": launch_record.code_hashes(_users_code(self._arguments, model)),
            "git": launch_record.git_state(self._arguments.recipe),
            "data": self._identity.facts["data"],
            "machine": self._identity.machine,
            "format": manifest.FORMAT,
            "conventions": self._identity.conventions._asdict(),
            "defaults": self._identity.defaults,
            "outside_promise": list(runtime.notices.outside_promise),
        }


def _users_code(arguments: Arguments, model: nn.Module) -> list[Any]:
    """Return the functions and objects whose source files a launch records."""
    code: list[Any] = []
    for phase in arguments.all_phases.values():
        code += [phase.step, phase.optimizer]
    code += [arguments.model, model, arguments.batch_loss, arguments.train, arguments.collate, arguments.recipe]
    base_dataset, _ = unwrap(arguments.train)
    return [*code, getattr(base_dataset, "transform", None)]


def _describe_error(error: BaseException, step: int) -> str:
    if isinstance(error, GeneratorExit):
        return "an exception or sys.exit() left the steps() loop"
    if isinstance(error, SystemExit):
        return f"sys.exit() was called after step {step}"
    if isinstance(error, ExplainedError):
        return str(error)
    return "".join(traceback.format_exception_only(error)).strip()


def _without_secrets(value: Any) -> Any:
    """Return JSON data with its secrets hidden. A script may keep all its parsed flags in `info`."""
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return secrets.hide(value) if isinstance(value, str) else value

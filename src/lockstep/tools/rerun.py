"""Starting the command that replays part of a run in a scratch folder. cluster/replay_request.py is the other end."""

import json
import math
import os
import pkgutil
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from lockstep import locations
from lockstep.cluster import replay_request, signals
from lockstep.errors import InputError
from lockstep.job.strategies import DEFAULT_STRATEGY, STRATEGIES
from lockstep.parallel.strategy import Strategy
from lockstep.recipes import BUILT_IN
from lockstep.run import files, lineage, manifest
from lockstep.run.reader import Run, last_logged_step
from lockstep.run.recipe_record import as_config_file
from lockstep.tools.provenance import Launch

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 30.0


@dataclass
class Replay:
    """A replay that has started."""

    folder: Path
    process: "subprocess.Popen[bytes]"
    log: Path | None  # unset, it has the terminal
    on_progress: Callable[[int], None]

    @property
    def status(self) -> int | None:
        return self.process.poll()

    def first_launch(self) -> Launch | None:
        """Wait for the replay's row of launches.jsonl, which comes with its first step, and return it.

        Return None if the replay has ended before that.
        """
        while self.status is None and not (self.folder / "launches.jsonl").exists():
            time.sleep(_POLL_SECONDS)
        rows = files.complete_lines(self.folder / "launches.jsonl")
        return json.loads(rows[0]) if rows else None

    def wait(self) -> None:
        while self.status is None:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(1.0)
            self.show_progress()
        if self.status == 0 and self.first_launch() is None:
            raise InputError(
                "The command after -- ended without training a lockstep.Trainer. Give the one that trains."
            )

    def show_progress(self) -> None:
        step = last_logged_step(self.folder)
        if step is not None:
            self.on_progress(step)

    def output(self) -> str:
        """Return the end of what it printed."""
        if self.log is None:
            return ""
        lines = self.log.read_text(errors="replace").strip().splitlines()
        return "\n".join(lines[-20:]) or "(it printed nothing)"


@dataclass
class Replayer:
    """What runs is the caller's command, or else a built-in recipe. A run folder cannot name anything else."""

    run: Run
    command: list[str]
    nproc: int | None = None
    data: Path | None = None
    on_progress: Callable[[int], None] = lambda step: None

    @property
    def obstacle(self) -> str | None:
        if self.command or (isinstance(self.run.recipe, str) and self.run.recipe in BUILT_IN):
            return None
        example = "lockstep train file.py:Name" if self.run.recipe else "python train.py"
        return f"your own code trained them, so give its command: lockstep verify {self.run.location} -- {example}"

    @property
    def lost_input(self) -> str | None:
        """Return a sentence on an input of a built-in recipe that is gone, if there is one."""
        settings = {} if self.command else self.run.settings | {"init_from": self.run.config.init_from}
        for name in ("data", "weights", "init_from", "map_run"):
            path = self.data if name == "data" and self.data else settings.get(name)
            if isinstance(path, str | Path) and not os.path.exists(path) and not locations.is_url(path):
                if name == "data":
                    return f"the data is not at {path}; say where it is now with --data"
                return f"{path} is gone; put it back, or give the whole training command after --"
        return None

    @contextmanager
    def replay(
        self,
        checkpoint: Path | None,
        save_at: list[int],
        launch: Launch,
        wanted: replay_request.Inspection | None = None,
    ) -> Iterator[Replay]:
        """Replay from a checkpoint, or from the run's start. Leaving the block ends it and removes its files."""
        with tempfile.TemporaryDirectory(prefix="lockstep-replay-", ignore_cleanup_errors=True) as name:
            scratch = Path(name).absolute()
            folder = scratch / "run"
            log = None if wanted and wanted.pdb else scratch / "output.txt"
            self._fill(folder, checkpoint)
            command = self.command or self._recipe_command(scratch / "config.yaml", launch, inspects=bool(wanted))
            request: dict[str, Any] = {"run_dir": str(folder), "save_at": save_at} | self._as_it_ran(launch, checkpoint)
            if wanted:
                request["inspection"] = wanted._replace(file=str(scratch / wanted.file))
                earlier = [step for step in request["settings"]["skip_steps"] if step < wanted.step]
                request["settings"] |= {"skip_steps": earlier} | ({"hang_timeout": None} if wanted.pdb else {})
            process = _start(command, os.environ | {replay_request.VARIABLE: json.dumps(request)}, log)
            try:
                yield Replay(folder, process, log, self.on_progress)
            finally:
                _end(process)

    def _as_it_ran(self, launch: Launch, checkpoint: Path | None) -> dict[str, Any]:
        """Return the settings with which a replay repeats this launch.

        Steps may have been skipped in any launch. Those that were not listed must turn out not finite again.
        """
        configs = [row.get("config", {}) for row in self.run.launches()]
        skipped = {step for step, loss in self.run.losses().items() if math.isnan(loss)}
        listed = skipped & {step for config in configs for step in config.get("skip_steps", ())}
        parent = None if checkpoint else lineage.parent_of(self.run)
        settings = {
            "skip_steps": sorted(listed),
            "on_nonfinite": "skip" if skipped - listed else "stop",
            "branch_from": parent and f"{locations.absolute(parent.location)}@{lineage.start_of(self.run)}",
        }
        # A run may have changed its strategy. That matters only if one of them clips to other bits than the default.
        strategy = _strategy_of(launch.get("config", {}))
        norms = {strategy.gradient_norm, *(_strategy_of(config).gradient_norm for config in configs)}
        if norms != {DEFAULT_STRATEGY.gradient_norm}:
            settings["strategy"] = strategy.name if strategy.promises_equal_bits else DEFAULT_STRATEGY.name
        begun_under = ("conventions", "defaults")
        return {"settings": settings, "launch": {name: launch[name] for name in begun_under} if launch else None}

    def _fill(self, folder: Path, checkpoint: Path | None) -> None:
        if checkpoint is None:
            return
        try:
            shutil.copytree(checkpoint, folder / "checkpoints" / checkpoint.name, copy_function=shutil.copyfile)
            (folder / "checkpoints" / checkpoint.name).chmod(0o700)  # the run may be read-only
            for name in manifest.read(checkpoint)["frozen"]:
                shutil.copyfile(checkpoint.with_name(name), folder / "checkpoints" / name)
            shutil.copyfile(self.run.path / "run.json", folder / "run.json")
        except OSError as error:
            if checkpoint.exists():  # else a run in progress has pruned it, which the comparison reports
                raise InputError(
                    f"{checkpoint} cannot be copied to {folder}: {error}. Set TMPDIR to a folder with more room."
                ) from None

    def _recipe_command(self, file: Path, launch: Launch, inspects: bool) -> list[str]:
        assert self.run.recipe in BUILT_IN
        # Only the recipe's own fields: a config file could also name machines to meet.
        known = {field.name for field in fields(pkgutil.resolve_name(BUILT_IN[self.run.recipe]))}
        values = self.run.config.to_dict() | {name: value for name, value in self.run.settings.items() if name in known}
        gpu = "auto" if inspects else "cuda"
        values |= {"device": gpu if str(launch.get("device")).startswith("cuda") else "cpu", "backend": "auto"}
        values |= {"strategy": DEFAULT_STRATEGY.name, "grad_compression": "none"}  # `_as_it_ran` may choose fsdp
        ran = launch.get("config", {})
        keeps_sync = inspects or _strategy_of(ran).uses_sync_batchnorm_runner
        values["sync_batchnorm"] = keeps_sync and ran.get("sync_batchnorm", False)
        values |= {"run_dir": str(file.with_name("run"))} | ({"data": str(self.data)} if self.data else {})
        file.write_text(as_config_file(values), "utf-8")
        # -P keeps the current folder, which may be the run's, off the import path.
        command = [sys.executable, "-P", "-m", "lockstep", "train", str(self.run.recipe), "--config", str(file)]
        return command + (["--nproc", str(self.nproc)] if self.nproc else [])


def _strategy_of(config: dict[str, Any]) -> Strategy:
    """Return the strategy that a launch's recorded settings name."""
    return STRATEGIES.get(str(config.get("strategy")), DEFAULT_STRATEGY)


def _start(command: list[str], environment: dict[str, str], log: Path | None) -> "subprocess.Popen[bytes]":
    script = command[1] if len(command) > 1 and "python" in Path(command[0]).name else ""
    if script.endswith(".py") and not os.path.exists(script):
        raise InputError(f"{script} does not exist. Check the command after --.")
    follow = partial(signals.die_with_parent, os.getpid(), signal.SIGTERM)  # a launcher passes that on to its ranks
    try:
        if log is None:  # a debugger must be in the terminal's foreground group
            return subprocess.Popen(command, env=environment, preexec_fn=follow)
        with log.open("wb") as output:
            # In a group of its own, so that all of it can be ended even if it is a shell script.
            return subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
                preexec_fn=follow,
            )
    except OSError as error:
        fix = f"Write `-- python {command[0]}`." if command[0].endswith(".py") else "Check the command after --."
        raise InputError(f"{command[0]} cannot be run: {error.strerror}. {fix}") from None


def _end(process: "subprocess.Popen[bytes]") -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                (os.killpg if os.getpgid(process.pid) == process.pid else os.kill)(process.pid, number)
                process.wait(_GRACE_SECONDS)

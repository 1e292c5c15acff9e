"""The commands that messages give for going on from where a run stands. This module does not import torch."""

import itertools
import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from lockstep import locations
from lockstep.config import Config, flag
from lockstep.errors import InputError
from lockstep.locations import Location
from lockstep.run import manifest, secrets
from lockstep.run.layout import KEEP
from lockstep.run.reader import read_header
from lockstep.run.remote import download, working_copy

_SWITCH = "true|false|yes|no|on|off|0|1"
_VALUES = {"--fresh": _SWITCH, "--sync-batchnorm": _SWITCH, "--skip-steps": r"[\d,]+"}  # other flags take any one word
_OTHER_NODES = ("--nnodes", "--rdzv-endpoint")
_LAUNCH = ("--nproc", "--max-restarts", *_OTHER_NODES)  # config.yaml does not hold these


def command() -> list[str]:
    """Return this process's command as the user has typed it, without its secrets. A script's lacks the interpreter."""
    program = sys.argv[0] if sys.argv else ""
    arguments = secrets.hide_in_command(sys.argv[1:])
    if os.path.basename(program) == "lockstep" or program.endswith(os.path.join("lockstep", "__main__.py")):
        return ["lockstep", *arguments]
    module = getattr(sys.modules.get("__main__"), "__spec__", None)
    if module is not None and module.origin == program:
        return ["-m", module.name, *arguments]
    return [program, *arguments]


def runnable(words: Sequence[str]) -> list[str]:
    """Return a result of `command` in a form that a shell can run, even if this environment is not on its PATH."""
    found = shutil.which("python")
    python = "python" if found and Path(found).parent == Path(sys.executable).parent else sys.executable
    if words[0] != "lockstep":
        return [python, *words]
    return list(words) if shutil.which("lockstep") else [python, "-m", *words]


def without(words: Sequence[str], flags: Collection[str]) -> list[str]:
    """Return a command line without these flags and their values."""
    kept = []
    rest = list(words)
    while rest:
        word = rest.pop(0)
        name = _flag_in(word)
        if name not in flags:
            kept.append(word)
        elif name in _VALUES:
            while rest and re.fullmatch(_VALUES[name], rest[0], re.IGNORECASE):
                rest.pop(0)
        elif "=" not in word:
            del rest[:1]
    return kept


def replay(run_dir: str | Path, step: int, trained_by: Sequence[str]) -> str:
    """Return the command that replays a step. `trained_by` is what `command` gave in the run."""
    words = runnable(["lockstep", "replay", str(run_dir), "--step", str(step)])
    command = command_to_rerun(trained_by)
    return shlex.join([*words, "--", *command] if command else words)


def why(run_dir: str | Path, step: int | None, trained_by: Sequence[str]) -> str:
    """Return the command that looks for what does not repeat in a step."""
    words = runnable(["lockstep", "why", str(run_dir), *([] if step is None else ["--step", str(step)])])
    command = command_to_rerun(trained_by)
    return shlex.join([*words, "--command-a", shlex.join(command)] if command else words)


def command_to_rerun(trained_by: Sequence[str]) -> list[str]:
    """Return the training command for a replay. A built-in recipe needs none."""
    is_built_in_recipe = list(trained_by[:2]) == ["lockstep", "train"] and "".join(trained_by[2:3]).isidentifier()
    if is_built_in_recipe:
        return []
    has_no_script = not trained_by or trained_by[0] in ("", "-", "-c") or "ipykernel" in "".join(trained_by[:2])
    if has_no_script:
        return ["python", "YOUR_SCRIPT.py"]
    return runnable(secrets.hide_in_command(without(trained_by, _OTHER_NODES)))


class Advice:
    """Spells out how to go on: for `lockstep train` as a whole command line, and for a script as fields of Config."""

    def __init__(self, config: Config, typed: Sequence[str] | None = None, folder: Path | None = None) -> None:
        """`folder` has the run's records. Unset, it is the one that a job trains in."""
        self._config = config
        self._run_dir = config.run_dir
        self._folder = folder or working_copy.folder_for(config.run_dir)
        self._typed = secrets.hide_in_command(typed or command())
        self.holds_other_run = False
        """Whether `fresh` has yet to move an earlier run out of the folder."""
        self.saved: int | None = None
        """The step of this launch's last checkpoint, which may still be on its way to the disk."""

    def again(self, **changes: object) -> str:
        """Return how to run the same run again, with these settings."""
        if self._config.fresh and self._saved_steps():
            changes = {"fresh": False} | changes
        return self._spell(changes)

    def skipping(self, step: int) -> str:
        """Return how to resume without this step."""
        return self.again(skip_steps=self.skip_steps(step))

    def skip_steps(self, step: int) -> tuple[int, ...]:
        """Return the run's `skip_steps`, with this one added."""
        return tuple(sorted({*self._config.skip_steps, step}))

    def branch(self, before: int | None = None, **changes: object) -> str:
        """Return how to branch from the newest checkpoint (before this step): the run's, or else its parent's.

        If there is none, return how to start a new run.
        """
        for folder, steps in ((self._run_dir, self._saved_steps()), self._parent()):
            earlier = [step for step in steps if before is None or step < before]
            if earlier:
                return self.new_run(branch_from=f"{folder}@{earlier[-1]}", **changes)
        return self.new_run(**changes)

    def new_run(self, **changes: object) -> str:
        """Return how to start a new run with these settings, in the first free folder beside this one."""
        unset: dict[str, object] = {}
        if self._config.fresh:
            unset["fresh"] = False
        if self._config.branch_from:
            unset["branch_from"] = None
        first = self._run_dir
        if isinstance(first, Path) and first.name in ("", ".."):
            first = first.resolve()
        numbered = (locations.parse(f"{first}-{number}") for number in itertools.count(2))
        free = next(place for place in itertools.chain([first], numbered) if not _is_taken(place))
        return self._spell(unset | changes | {"run_dir": str(free)})

    def as_it_was(self) -> str | None:
        """Return the command with the last launch's settings, if `lockstep train` has run this recipe there."""
        with suppress(InputError):
            recipe = read_header(self._folder)["recipe"]
            if recipe and self._typed[0] == "lockstep" and (recipe in self._typed or recipe.isidentifier()):
                config_file = locations.join(self._run_dir, "config.yaml")
                places = ["--config", str(config_file), "--run-dir", str(self._run_dir)]
                launching = [word for name in _LAUNCH for word in _last_use(self._typed, name)]
                return shlex.join(runnable(["lockstep", "train", recipe, *places, *launching]))
        return None

    def replay(self, step: int) -> str:
        """Return the command that replays a step of this run."""
        return replay(self._run_dir, step, self._typed)

    def why(self, step: int | None = None) -> str:
        """Return the command that looks for what does not repeat in this run."""
        return why(self._run_dir, step, self._typed)

    def _saved_steps(self) -> list[int]:
        """Return the steps of the checkpoints that the folder will have once this launch has ended."""
        found = {} if self.holds_other_run else _checkpoints(self._folder)
        if self.saved is None:
            return list(found)
        newest = sorted({*found, self.saved})[-self._config.keep_checkpoints :]
        kept_for_good = [step for step, path in found.items() if (path / KEEP).exists()]
        return sorted({*newest, *kept_for_good})

    def _parent(self) -> tuple[str, list[int]]:
        """Return the folder that the run branches from, and the steps of its checkpoints up to the fork."""
        source = str(self._config.branch_from or "")
        if not self.holds_other_run:
            with suppress(InputError, TypeError, KeyError):  # there is no run yet, or it is no branch
                source = "{parent}@{step}".format(**read_header(self._folder)["branch"])
        if not source:
            return "", []
        with suppress(InputError):  # its store cannot be reached
            parent, fork = manifest.parse_place(source)
            folder = download.records_of(parent) if locations.may_follow(parent) else None
            if folder is not None:
                return str(parent), [step for step in _checkpoints(folder) if not fork or step <= fork]
        return "", []

    def _spell(self, changes: dict[str, object]) -> str:
        if self._typed[0] != "lockstep":
            fields = [f"{name}={value!r}" for name, value in changes.items()]
            return f"Config({', '.join(['...', *fields])})"
        words = self._typed
        for name, value in changes.items():
            shortened = without(words, [flag(name)])
            was_typed = shortened != words
            words = shortened
            # To unset a value, leaving its flag out is enough, unless the value came from a config file.
            is_unset = value is None or value is False
            if not (is_unset and was_typed):
                values = value if isinstance(value, tuple) else [value]
                words += [flag(name), *map(str, values)]
        return shlex.join(runnable(words))


def _flag_in(word: str) -> str:
    """Return the flag that a word such as `--run_dir=runs/a` sets, in its usual spelling."""
    return word.partition("=")[0].replace("_", "-")


def _last_use(words: Sequence[str], name: str) -> list[str]:
    """Return the last use of a flag, with its value."""
    for position in reversed(range(len(words))):
        if _flag_in(words[position]) == name:
            length = 1 if "=" in words[position] else 2
            return list(words[position : position + length])
    return []


def _is_taken(location: Location) -> bool:
    if isinstance(location, Path):
        return location.exists()
    with suppress(InputError):  # advice must not fail because the store has gone away
        return download.has_run(working_copy.folder_for(location)) or download.has_run(location)
    return False


def _checkpoints(run_dir: Path) -> dict[int, Path]:
    return {manifest.step_of(path): path for path in manifest.checkpoints(run_dir)}

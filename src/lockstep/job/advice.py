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

from lockstep.config import Config, flag
from lockstep.errors import InputError
from lockstep.run import manifest, secrets
from lockstep.run.layout import KEEP
from lockstep.run.reader import read_header

_SWITCH = "true|false|yes|no|on|off|0|1"
_VALUES = {"--fresh": _SWITCH, "--sync-batchnorm": _SWITCH, "--skip-steps": r"[\d,]+"}  # other flags take any one word
_OTHER_NODES = ("--nnodes", "--rdzv-endpoint")
_LAUNCH = ("--nproc", "--max-restarts", *_OTHER_NODES)  # config.yaml does not hold these


def command() -> list[str]:
    """This process's, as the user has typed it, but without its secrets. A script's lacks the interpreter."""
    program = sys.argv[0] if sys.argv else ""
    arguments = secrets.hide_in_command(sys.argv[1:])
    is_ours = os.path.basename(program) == "lockstep" or program.endswith(os.path.join("lockstep", "__main__.py"))
    if not is_ours and (module := getattr(sys.modules.get("__main__"), "__spec__", None)) and module.origin == program:
        return ["-m", module.name, *arguments]
    return ["lockstep" if is_ours else program, *arguments]


def runnable(words: Sequence[str]) -> list[str]:
    """A command that `command` gave, as a shell needs it even if this environment is not on its PATH."""
    found = shutil.which("python")
    python = "python" if found and Path(found).parent == Path(sys.executable).parent else sys.executable
    if words[0] != "lockstep":
        return [python, *words]
    return list(words) if shutil.which("lockstep") else [python, "-m", *words]


def without(words: Sequence[str], flags: Collection[str]) -> list[str]:
    """A command line without these flags and their values."""
    kept, rest = [], list(words)
    while rest:
        word = rest.pop(0)
        if (name := word.partition("=")[0].replace("_", "-")) not in flags:
            kept.append(word)
        elif name in _VALUES:
            while rest and re.fullmatch(_VALUES[name], rest[0], re.IGNORECASE):
                rest.pop(0)
        elif "=" not in word:
            del rest[:1]
    return kept


def replay(run_dir: str | Path, step: int, trained_by: Sequence[str]) -> str:
    """`trained_by` is what `command` gave in the run. A built-in recipe needs none."""
    words = runnable(["lockstep", "replay", str(run_dir), "--step", str(step)])
    if list(trained_by[:2]) == ["lockstep", "train"] and "".join(trained_by[2:3]).isidentifier():
        return shlex.join(words)
    if not trained_by or trained_by[0] in ("", "-", "-c") or "ipykernel" in "".join(trained_by[:2]):
        return shlex.join([*words, "--", "python", "YOUR_SCRIPT.py"])
    return shlex.join([*words, "--", *runnable(secrets.hide_in_command(without(trained_by, _OTHER_NODES)))])


class Advice:
    """For `lockstep train` it is a whole command line, and for a script the fields to put in its Config."""

    def __init__(self, config: Config, typed: Sequence[str] | None = None) -> None:
        self._config, self._run_dir, self._typed = (
            config,
            Path(config.run_dir),
            secrets.hide_in_command(typed or command()),
        )
        self.holds_other_run = False
        """`fresh` has yet to move an earlier run out of the folder."""
        self.saved: int | None = None
        """The step of this launch's last checkpoint, which may still be on its way to the disk."""

    def again(self, **changes: object) -> str:
        """The same run, with these settings."""
        return self._spell(({"fresh": False} if self._config.fresh and self._steps() else {}) | changes)

    def skipping(self, step: int) -> str:
        return self.again(skip_steps=self.skip_steps(step))

    def skip_steps(self, step: int) -> tuple[int, ...]:
        return tuple(sorted({*self._config.skip_steps, step}))

    def branch(self, before: int | None = None, **changes: object) -> str:
        """A new run from the newest checkpoint (before this step): the run's, else its parent's, else the start."""
        for folder, steps in ((self._run_dir, self._steps()), self._parent()):
            if earlier := [step for step in steps if before is None or step < before]:
                return self.new_run(branch_from=f"{folder}@{earlier[-1]}", **changes)
        return self.new_run(**changes)

    def new_run(self, **changes: object) -> str:
        """In the first free folder beside this one."""
        unset: dict[str, object] = {"fresh": False, "branch_from": None}
        unset = {name: value for name, value in unset.items() if getattr(self._config, name)}
        own = self._run_dir.resolve() if self._run_dir.name in ("", "..") else self._run_dir
        names = itertools.chain([own], (own.with_name(f"{own.name}-{number}") for number in itertools.count(2)))
        return self._spell(unset | changes | {"run_dir": str(next(path for path in names if not path.exists()))})

    def as_it_was(self) -> str | None:
        """The command with the last launch's settings, if `lockstep train` has trained the run with this recipe."""
        with suppress(InputError):
            recipe = read_header(self._run_dir)["recipe"]
            if recipe and self._typed[0] == "lockstep" and (recipe in self._typed or recipe.isidentifier()):
                places = ["--config", str(self._run_dir / "config.yaml"), "--run-dir", str(self._run_dir)]
                launching = [word for name in _LAUNCH for word in _given(self._typed, name)]
                return shlex.join(runnable(["lockstep", "train", recipe, *places, *launching]))
        return None

    def replay(self, step: int) -> str:
        return replay(self._run_dir, step, self._typed)

    def _steps(self) -> list[int]:
        """Those of the checkpoints that the folder will have once this launch has ended."""
        found = {} if self.holds_other_run else _checkpoints(self._run_dir)
        if self.saved is None:
            return list(found)
        newest = sorted({*found, self.saved})[-self._config.keep_checkpoints :]
        return sorted({*newest, *(step for step, path in found.items() if (path / KEEP).exists())})

    def _parent(self) -> tuple[str, list[int]]:
        """The folder that the run branches from, and the steps of its checkpoints up to the fork."""
        source = str(self._config.branch_from or "")
        with suppress(InputError, TypeError, KeyError):
            if not self.holds_other_run:
                source = "{parent}@{step}".format(**read_header(self._run_dir)["branch"])
        folder, fork = manifest.parse_place(source)
        return str(folder), [step for step in _checkpoints(folder) if source and step <= (fork or step)]

    def _spell(self, changes: dict[str, object]) -> str:
        if self._typed[0] != "lockstep":
            return f"Config({', '.join(['...', *(f'{name}={value!r}' for name, value in changes.items())])})"
        words = self._typed
        for name, value in changes.items():
            before, words = words, without(words, [flag(name)])
            # To unset a value, leaving its flag out is enough, unless the value came from a config file.
            if (value is not None and value is not False) or words == before:
                words += [flag(name), *map(str, value if isinstance(value, tuple) else [value])]
        return shlex.join(runnable(words))


def _given(words: Sequence[str], name: str) -> list[str]:
    """The last use of a flag, with its value."""
    uses = [at for at, word in enumerate(words) if word.partition("=")[0].replace("_", "-") == name]
    return [word for at in uses[-1:] for word in words[at : at + (1 if "=" in words[at] else 2)]]


def _checkpoints(run_dir: Path) -> dict[int, Path]:
    return {manifest.step_of(path): path for path in manifest.checkpoints(run_dir)}

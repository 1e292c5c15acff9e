"""The commands that error messages give for going on from where a run stands."""

import os
import shlex
import sys
from pathlib import Path

from lockstep.config import Config, flag
from lockstep.run import manifest

_REPLACED = ("--run-dir", "--branch-from", "--fresh", "--init-from")


def command() -> list[str]:
    """This process's, as the user has typed it."""
    program = sys.argv[0] if sys.argv else ""
    is_ours = os.path.basename(program) == "lockstep" or program.endswith(os.path.join("lockstep", "__main__.py"))
    return ["lockstep" if is_ours else program, *sys.argv[1:]]


def without(words: list[str], flags: tuple[str, ...]) -> list[str]:
    """A command line without these flags and their values."""
    kept, dropping = [], False
    for word in words:
        if word.startswith("--"):
            dropping = word.partition("=")[0].replace("_", "-") in flags
        if not dropping:
            kept.append(word)
    return kept


class Advice:
    """For `lockstep train` it is a whole command line, and for a script the fields to put in its Config."""

    def __init__(self, config: Config) -> None:
        self._config, self._run_dir = config, Path(config.run_dir)

    def again(self, **changes: object) -> str:
        """The same run, with these settings."""
        return self._spell(changes, ("--fresh",) if manifest.checkpoints(self._run_dir) else ())

    def skipping(self, step: int) -> str:
        return self.again(skip_steps=(*self._config.skip_steps, step))

    def branch(self, before: int | None = None, **changes: object) -> str:
        """A new run from the newest checkpoint (before this step), or without one, from the start."""
        kept = [manifest.step_of(path) for path in manifest.checkpoints(self._run_dir)]
        step = max((step for step in kept if before is None or step < before), default=None)
        names = (self._run_dir.with_name(f"{self._run_dir.absolute().name}-{n}") for n in range(2, sys.maxsize))
        origin = {} if step is None else {"branch_from": f"{self._run_dir}@{step}"}
        return self._spell(
            origin | {"run_dir": str(next(path for path in names if not path.exists()))} | changes, _REPLACED[:3]
        )

    def replay(self, step: int) -> str:
        own = command()
        rest = (
            []
            if own[0] == "lockstep" and ".py" not in "".join(own)
            else ["--", *(["python"] if own[0] != "lockstep" else []), *own]
        )
        return shlex.join(["lockstep", "replay", str(self._run_dir), "--step", str(step), *rest])

    def _spell(self, changes: dict[str, object], dropped: tuple[str, ...]) -> str:
        own = command()
        if own[0] != "lockstep":
            return f"Config({', '.join(['...', *(f'{name}={value!r}' for name, value in changes.items())])})"
        words = without(own, (*dropped, *map(flag, changes)))
        for name, value in changes.items():
            words += [flag(name), *map(str, value if isinstance(value, tuple) else [value])]
        return shlex.join(words)

"""Write a Slurm batch script. Pure, and free of torch."""

import math
import re
import shlex
from collections.abc import Sequence

from lockstep.durations import to_seconds
from lockstep.errors import InputError

Directive = tuple[str, str | None]
"""An sbatch option, and its value if it has one."""

_SLURM_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")


def script(directives: Sequence[Directive], command: Sequence[str], *, folder: str | None, setup: Sequence[str]) -> str:
    """Return a job that runs `command` once for each task. `setup` is shell code; everything else stays text."""
    lines = ["#!/bin/bash", *(f"#SBATCH {_directive(*directive)}" for directive in directives), ""]
    if folder is not None:
        lines.append(f"cd -- {shlex.quote(folder)} || exit")
    lines += [
        *setup,
        "export PYTHONUNBUFFERED=1",
        "# Since Slurm 22.05, srun does not inherit --cpus-per-task.",
        '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"',
        f"srun --kill-on-bad-exit=1 {shlex.join(command)}",
    ]
    return "\n".join(lines) + "\n"


def time_limit(text: str) -> tuple[str, float]:
    """Return a limit as sbatch takes it, and in seconds. Slurm's own forms keep their meaning: `90` is minutes."""
    text = text.strip()
    if text.lower() in ("0", "infinite", "unlimited"):
        return text, math.inf
    found = _SLURM_TIME.fullmatch(text)
    if found:
        days, *clock = found.groups()
        units = (3600, 60, 1) if days or clock[2] else (60, 1, 0)
        return text, int(days or 0) * 86400 + sum(
            int(part or 0) * unit for part, unit in zip(clock, units, strict=True)
        )
    minutes = math.ceil(to_seconds(text, "--time") / 60)
    days_part = f"{minutes // 1440}-" if minutes >= 1440 else ""
    return f"{days_part}{minutes % 1440 // 60:02}:{minutes % 60:02}:00", minutes * 60


def _directive(name: str, value: str | None) -> str:
    if not re.fullmatch(r"--?[A-Za-z][A-Za-z0-9-]*", name):
        raise InputError(f"{name!r} is not the name of an sbatch option. Write it like --qos=high.")
    if value is None:
        return name
    if re.search(r"[\x00-\x1f\x7f]", value):
        raise InputError(f"The value of {name} has a line break or another control character: {value!r}. Remove it.")
    # sbatch reads quotes as a shell does, but takes a backslash as an escape even between them.
    quoted = shlex.quote(value.replace("\\", "\\\\"))
    return f"{name}={quoted}" if name.startswith("--") else f"{name} {quoted}"

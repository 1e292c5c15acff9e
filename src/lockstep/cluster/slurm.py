"""Ask Slurm when the job ends, and put the job back in the queue. This module does not import torch."""

import functools
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping

_requeued = False


@functools.cache
def job_end() -> float | None:
    """Return when the job's time runs out, in Unix time, or None outside Slurm or with no limit."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    end = _describe().get("EndTime") or os.environ.get("SLURM_JOB_END_TIME", "")
    return float(end) if end.isdecimal() and int(end) else None


def should_requeue(job: Mapping[str, str], cause: signal.Signals | None) -> bool:
    """Decide from the fields of `scontrol show job`, and the signal that stopped the run (None: the job's end)."""
    if cause not in (None, signal.SIGUSR1, signal.SIGTERM):
        return False
    if job.get("BatchFlag", "0") == "0" or job.get("Requeue") == "0":
        return False
    # A cancelled job gets the same TERM as one that ran out of time, and scontrol would requeue either.
    # A job that Slurm has requeued itself is no longer running.
    return job.get("JobState") == "RUNNING" or job.get("Reason") == "TimeLimit"


def requeue(cause: signal.Signals | None) -> bool:
    """Requeue this job if that is right, at most once. Slurm then sends TERM, so write everything first."""
    global _requeued
    if _requeued or "SLURM_JOB_ID" not in os.environ or not should_requeue(_describe(), cause):
        return False
    _requeued = _ask("scontrol", "requeue", _job_name()) is not None
    return _requeued


def end_step() -> None:
    """Kill every task of this step. By default srun waits for its last task, even a frozen one."""
    job = os.environ.get("SLURM_JOB_ID")
    step = os.environ.get("SLURM_STEP_ID")
    if job and step:
        _ask("scancel", "--signal=KILL", f"{job}.{step}")


def _job_name() -> str:
    # The last task of an array has the array's own id, and that id alone means every task.
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ["SLURM_JOB_ID"]


def _describe() -> dict[str, str]:
    """Return the fields that `scontrol show job` prints for this job."""
    lines = (_ask("scontrol", "show", "job", _job_name()) or "").splitlines()
    fields: dict[str, str] = {}
    for line in lines[1:]:  # the first line ends with the job's name, which may look like anything
        for name, value in re.findall(r"(\w+)=(\S*)", line):
            fields.setdefault(name, value)
    return fields


def _ask(*command: str) -> str | None:
    """Run one of Slurm's commands, and return its output. If it fails, print a warning and return None."""
    env = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = str(error)
    else:
        if done.returncode == 0:
            return done.stdout
        problem = done.stderr.strip()
    print(f"warning: `{' '.join(command)}` failed: {problem}", file=sys.stderr, flush=True)
    return None

"""summary.json: how the last launch ended. This module does not import torch."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from lockstep.errors import RunError
from lockstep.run import files, layout, secrets

NAME = layout.SUMMARY


def write(run_dir: Path, summary: dict[str, Any]) -> None:
    files.write_json(run_dir / NAME, summary)


def read(run_dir: Path) -> dict[str, Any] | None:
    """Return the summary, or None if it is missing or damaged."""
    try:
        summary = json.loads((run_dir / NAME).read_bytes())
    except (OSError, ValueError):
        return None
    is_complete = isinstance(summary, dict) and isinstance(summary.get("status"), str)
    return summary if is_complete else None


def record_failure(run_dir: str | Path, error: dict[str, Any], **known: Any) -> None:
    """Mark the run as failed. The ranks may have died, so whatever is not `known` comes from the logs."""
    run_dir = Path(run_dir)
    error = {key: secrets.hide(value) if isinstance(value, str) else value for key, value in error.items()}
    message = str(error.get("message", "")).strip() or "an error"
    failure = {"status": "failed", "reason": message.splitlines()[0][:200], "weights_sha256": None, "error": error}
    # A full disk must not hide the failure that is being reported.
    with suppress(OSError, ValueError, RunError):
        so_far = read(run_dir) or _from_logs(run_dir)
        write(run_dir, so_far | known | failure)
        if error.get("rank"):  # the leader logs its own failures
            _log_once(run_dir, f"Failed on rank {error['rank']}: {error.get('traceback') or error.get('message')}\n")


def _log_once(run_dir: Path, text: str) -> None:
    """Append to train.log, unless it already ends with this text."""
    line = text.encode(errors="backslashreplace")
    with (run_dir / layout.CONSOLE_LOG).open("a+b") as log:
        log.seek(max(0, log.tell() - len(line)))
        if log.read() != line:
            log.write(line)


def _from_logs(run_dir: Path) -> dict[str, Any]:
    """Return as much of a summary as the logs tell."""
    losses = files.complete_lines(run_dir / layout.LOSSES)[1:]
    launches = files.complete_lines(run_dir / layout.LAUNCHES)
    validations = [line for line in files.complete_lines(run_dir / layout.METRICS) if '"split": "val"' in line]
    last_validation = json.loads(validations[-1]) if validations else {}
    scores = {name: value for name, value in last_validation.items() if name not in ("step", "split", "epoch")}
    return {
        "status": "failed",
        "step": int(losses[-1].split(",")[0]) if losses else 0,
        "world_size": json.loads(launches[-1])["world_size"] if launches else None,
        "metrics": {"val": scores} if scores else {},
    }

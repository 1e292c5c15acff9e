"""summary.json: how the last launch ended. This module does not import torch."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from lockstep.errors import RunError
from lockstep.run import files, secrets

NAME = "summary.json"


def write(run_dir: Path, summary: dict[str, Any]) -> None:
    files.write_json(run_dir / NAME, summary)


def read(run_dir: Path) -> dict[str, Any] | None:
    try:
        summary = json.loads((run_dir / NAME).read_bytes())
    except (OSError, ValueError):
        return None
    return summary if isinstance(summary, dict) and isinstance(summary.get("status"), str) else None


def record_failure(run_dir: str | Path, error: dict[str, Any], **known: Any) -> None:
    """Mark the run as failed. A launcher may call this after the ranks have died, so the rest comes from the logs."""
    run_dir = Path(run_dir)
    error = {key: secrets.hide(value) if isinstance(value, str) else value for key, value in error.items()}
    # A full disk must not hide the failure that is being reported.
    with suppress(OSError, ValueError, RunError):
        summary = (read(run_dir) or _from_logs(run_dir)) | known
        reason = (str(error.get("message", "")).strip() or "an error").splitlines()[0][:200]
        write(run_dir, summary | {"status": "failed", "reason": reason, "weights_sha256": None, "error": error})
        if error.get("rank"):  # the leader logs its own failures
            _log_once(run_dir, f"Failed on rank {error['rank']}: {error.get('traceback') or error.get('message')}\n")


def _log_once(run_dir: Path, text: str) -> None:
    line = text.encode(errors="backslashreplace")
    with (run_dir / "train.log").open("a+b") as log:
        log.seek(max(0, log.tell() - len(line)))
        if log.read() != line:
            log.write(line)


def _from_logs(run_dir: Path) -> dict[str, Any]:
    losses, launches = (
        files.complete_lines(run_dir / "losses.csv")[1:],
        files.complete_lines(run_dir / "launches.jsonl"),
    )
    rows = [json.loads(line) for line in files.complete_lines(run_dir / "metrics.jsonl") if '"split": "val"' in line]
    values = {
        name: value for name, value in (rows[-1] if rows else {}).items() if name not in ("step", "split", "epoch")
    }
    return {
        "status": "failed",
        "step": int(losses[-1].split(",")[0]) if losses else 0,
        "world_size": json.loads(launches[-1])["world_size"] if launches else None,
        "metrics": {"val": values} if values else {},
    }

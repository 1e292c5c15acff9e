"""How `lockstep verify` and `lockstep replay` make a script replay part of a run in a scratch folder, and no more."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.config import Config

VARIABLE = "LOCKSTEP_REPLAY"
_NEVER = "36500d"


class Replay(NamedTuple):
    """The steps of a run that this process is to repeat."""

    save_at: list[int]  # the steps after which to save; the last one ends the replay
    launch: dict[str, Any] | None  # the row of launches.jsonl that first ran these steps


class Inspection(NamedTuple):
    """What `lockstep replay` asks for."""

    step: int
    top: int  # the samples whose gradient is measured in any case
    seconds: float  # for measuring more
    pdb: bool
    file: str = "found.json"  # in a request, the whole path
    traces: int = 0  # instead of ranking samples, record the step's operators so many times
    one_process: bool = True  # else `launch` starts as many as it is told to

    @property
    def outcome_file(self) -> Path:
        """Where the script leaves what the step has given when it was trained: its checksums, or its whole trace."""
        return Path(self.file).with_name("outcome.json")


def inspection() -> Inspection | None:
    """Return what `lockstep replay` asks for, if that command has started this process."""
    wanted = json.loads(os.environ.get(VARIABLE) or "{}").get("inspection")
    return Inspection(*wanted) if wanted else None


def needs_one_process() -> bool:
    wanted = inspection()
    return wanted is not None and wanted.one_process


def for_replay(config: Config) -> tuple[Config, Replay | None]:
    """Return the config to train with, and what to replay, if this is a replay."""
    if not os.environ.get(VARIABLE):
        return config, None
    request = json.loads(os.environ[VARIABLE])
    save_at = sorted(request["save_at"])
    config = dataclasses.replace(
        config,
        run_dir=request["run_dir"],
        fresh=False,
        time_limit=_NEVER if config.time_limit else None,  # it may be the only limit, and a run must have one
        patience=None,
        trackers=(),
        profile=False,
        keep_every=None,
        audit_every=0,
        checkpoint_every=save_at[-1],
        keep_checkpoints=len(save_at) + 1,
    )
    if inspection():  # it runs single samples, which needs the bare, whole model
        config = dataclasses.replace(config, strategy="exact", grad_compression="none", shard_optimizer=False)
    config = dataclasses.replace(config, **request.get("settings", {}))
    return config, Replay(save_at, request.get("launch"))


def unless_replayed(result: Any) -> Any:
    """Return the ranks' result to the process that started them. After a replay, end its script instead."""
    request = os.environ.get(VARIABLE)
    wanted = inspection()
    if wanted and wanted.outcome_file.exists():
        raise SystemExit(0)
    if request and Path(json.loads(request)["run_dir"], "summary.json").exists():
        raise SystemExit(0)
    return result

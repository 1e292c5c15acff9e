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
    save_at: list[int]
    launch: dict[str, Any] | None  # the row of launches.jsonl that first ran these steps


class Inspection(NamedTuple):
    """What `lockstep replay` asks for."""

    step: int
    top: int  # the samples whose gradient is measured in any case
    seconds: float  # for measuring more
    pdb: bool
    file: str = "found.json"  # in a request, the whole path


def inspection() -> Inspection | None:
    wanted = json.loads(os.environ.get(VARIABLE) or "{}").get("inspection")
    return wanted and Inspection(*wanted)


def for_replay(config: Config) -> tuple[Config, Replay | None]:
    """The config to train with, and what to replay, if this is a replay."""
    if not os.environ.get(VARIABLE):
        return config, None
    request = json.loads(os.environ[VARIABLE])
    save_at = sorted(request["save_at"])
    config = dataclasses.replace(
        config,
        run_dir=request["run_dir"],
        fresh=False,
        time_limit=config.time_limit and _NEVER,  # it may be the only limit, and a run must have one
        patience=None,
        trackers=(),
        profile=False,
        keep_every=None,
        audit_every=0,
        checkpoint_every=save_at[-1],
        keep_checkpoints=len(save_at) + 1,
    )
    if inspection():  # it runs single samples, which needs the bare, whole model
        config = dataclasses.replace(config, strategy="exact", grad_compression="none")
    return dataclasses.replace(config, **request.get("settings", {})), Replay(save_at, request.get("launch"))


def unless_replayed(result: Any) -> Any:
    """For the process that started the ranks: once they have replayed, the rest of its script must not run either."""
    request = os.environ.get(VARIABLE)
    if request and Path(json.loads(request)["run_dir"], "summary.json").exists():
        raise SystemExit(0)
    return result

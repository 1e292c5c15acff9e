"""How `lockstep verify` makes a script replay part of a run in a scratch folder, and nothing more."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from lockstep.config import Config

VARIABLE = "LOCKSTEP_REPLAY"
_NEVER = "36500d"


def for_replay(config: Config) -> tuple[Config, list[int]]:
    """The config to train with, and the steps to save at. There are none unless this is a replay."""
    if not os.environ.get(VARIABLE):
        return config, []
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
        checkpoint_every=save_at[-1],
        keep_checkpoints=len(save_at) + 1,
    )
    return config, save_at


def unless_replayed(result: Any) -> Any:
    """For the process that started the ranks: once they have replayed, the rest of its script must not run either."""
    request = os.environ.get(VARIABLE)
    if request and Path(json.loads(request)["run_dir"], "summary.json").exists():
        raise SystemExit(0)
    return result

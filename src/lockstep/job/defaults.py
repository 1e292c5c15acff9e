"""Finding the defaults that a run began with, so that its own command still means the same job."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lockstep.cluster import replay_request, world
from lockstep.config import Config
from lockstep.run import manifest


def of_run(config: Config) -> dict[str, Any]:
    """Return the values that unset settings have in the run that `config` resumes, replays or branches from.

    They are fields of Config or of the recipe, and only those whose default has changed since. Every rank must call
    this, because only the leader may be able to see the folder.
    """
    config, replay = replay_request.for_replay(config)

    def find() -> dict[str, Any]:
        folders = [] if config.fresh else [Path(config.run_dir)]
        if config.branch_from is not None:
            folders.append(manifest.parse_place(config.branch_from)[0])
        for folder in folders:
            for checkpoint in reversed(manifest.checkpoints(folder)):
                with suppress(OSError, ValueError):  # the resume itself reports a checkpoint that it cannot read
                    return manifest.read(checkpoint)["defaults"]
        return replay.launch["defaults"] if replay and replay.launch else {}

    return world.current().on_leader(find)

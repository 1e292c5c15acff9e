"""The values of the settings that a script has left unset."""

from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import IterableDataset

from lockstep.cluster import replay_request, world
from lockstep.cluster.notices import Notices
from lockstep.compute import models
from lockstep.config import Config, is_set, with_defaults
from lockstep.run import manifest
from lockstep.run.remote import download


def fill_in(config: Config, train: Any) -> Config:
    """Return the config with the defaults that its run began with, and those that follow from the training data."""
    config = with_defaults(config, of_run(config))
    if not config.shuffle and not isinstance(train, IterableDataset):
        return with_defaults(config, {"drop_last": False})  # or the same last samples would never be read
    return config


def of_run(config: Config) -> dict[str, Any]:
    """Return the values that unset settings have in the run that `config` resumes, replays or branches from.

    They are fields of Config or of the recipe, and only those whose default has changed since. Every rank must call
    this, because only the leader may be able to see the folder.
    """
    config, replay = replay_request.for_replay(config)

    def find() -> dict[str, Any]:
        runs = [] if config.fresh else [config.run_dir]
        if config.branch_from is not None:
            runs.append(manifest.parse_place(config.branch_from)[0])
        for folder in map(download.records_of, runs):
            for checkpoint in reversed(manifest.checkpoints(folder) if folder else []):
                with suppress(OSError, ValueError):  # the resume itself reports a checkpoint that it cannot read
                    return manifest.read(checkpoint)["defaults"]
        return replay.launch["defaults"] if replay and replay.launch else {}

    return world.current().on_leader(find)


def warn_of_manual_seed(config: Config, notices: Notices) -> None:
    """Warn if the script has seeded torch itself. Two runs that differed only in that would be the same run."""
    seed = torch.initial_seed()
    is_the_scripts = seed < 2**32 and seed != models.last_seed  # torch's first seed is far larger, as are Lockstep's
    if is_the_scripts and seed != config.seed and not is_set(config, "seed"):
        notices.warn(
            f"the script has called torch.manual_seed({seed}), but Config's seed decides the weights, the order and "
            f"every draw, and that is {config.seed}. Write Config(seed={seed})."
        )

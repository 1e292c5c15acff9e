"""This process's part in a job: its rank and device, its clock, and its way to the user."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

from lockstep import compat
from lockstep.cluster import numerics, processes, world
from lockstep.cluster.health.watchdog import Watchdog
from lockstep.cluster.notices import Notices
from lockstep.compute import determinism
from lockstep.compute.operators import convolutions
from lockstep.config import Config
from lockstep.data.conventions import Conventions
from lockstep.durations import to_seconds
from lockstep.errors import InputError
from lockstep.job.advice import Advice
from lockstep.job.clock import Clock
from lockstep.job.console import Console
from lockstep.job.differences import PER_RANK, check_ranks
from lockstep.job.strategies import STRATEGIES
from lockstep.run.reader import Run
from lockstep.run.recipe_record import config_of


class Runtime:
    """What every part of a job needs: the settings, the other ranks, the device, and a way to tell the user."""

    def __init__(self, config: Config) -> None:
        processes.allow_open_files()
        self.config = config
        self.world = world.current()
        self.strategy = STRATEGIES[config.strategy]
        is_whole = self.strategy.promises_equal_bits and not self.strategy.shards_weights and not config.shard_optimizer
        self.has_survivors = is_whole and self.world.size > 1
        """Whether there are several ranks, each with the same whole state, so that one can save if another dies."""
        self.advice = Advice(config)
        self.clock = Clock()
        self.console = Console(self.world)
        self.notices = Notices(self.world)
        timeout = None if config.hang_timeout is None else to_seconds(config.hang_timeout)
        self.watchdog = Watchdog(self.world.monitor, timeout, self.console.say)
        shared = {name: value for name, value in config_of(config).items() if name not in PER_RANK}
        check_ranks(self.world.all_gather(shared), self.world.hosts, "settings")
        self.link = self.world.connect(config.device, config.backend)
        self.device = self.link.device
        if self.link.unusable_gpu and not self.world.on_leader(self._has_trained_on_cpu):
            raise InputError(self.link.unusable_gpu)
        for note in self.link.notes:
            self.notices.say(note)
        self.conventions = Conventions()
        """Those of a new run, until a run that has begun is opened."""
        self.is_channels_last = False
        """Whether Lockstep has made the model's convolutions channels-last."""
        self._numerics: dict[str, Any] = {}
        self.agree_on_numerics()

    def agree_on_numerics(self) -> None:
        """From now on, work with the leader's TF32 and its relatives. All ranks must call this."""
        with determinism.as_the_script_has_them():
            current = numerics.read()
            with numerics.using(numerics.for_tf32(self.config.tf32)):
                wanted = self.world.broadcast(numerics.read())
        self._numerics = {} if wanted == current else wanted

    @contextmanager
    def working(self) -> Iterator[determinism.Hold]:
        """Watch for hangs, and hold torch to the settings that give equal bits."""
        with self.watchdog, self.deterministic() as settings, self._replaced_operators():
            yield settings

    def deterministic(self) -> determinism.Hold:
        """Return a context that holds torch to the settings that give equal bits."""
        return determinism.Hold(self._settings)

    def announce(self, alone: bool = False) -> None:
        """Print what the ranks have to say. All must call this, unless it is `alone`."""
        for line in self.notices.collect(alone):
            self.console.say(line)

    @contextmanager
    def _settings(self) -> Iterator[None]:
        layers = compat.plain_sync_batchnorm() if self.config.sync_batchnorm else nullcontext()
        with numerics.using(self._numerics), determinism.enforced(self.config.threads, self.device), layers:
            yield

    @contextmanager
    def _replaced_operators(self) -> Iterator[None]:
        with ExitStack() as stack:
            if torch.are_deterministic_algorithms_enabled():
                from lockstep.compute.operators import libraries, table  # a job on one thread need not load these

                stack.enter_context(libraries.with_the_same_values())
                if self.device.type == "cuda" and self.conventions.replaces_kernels:
                    stack.enter_context(table.in_place())
            if self.is_channels_last and self.device.type == "cpu":
                stack.enter_context(convolutions.in_place())
            yield

    def _has_trained_on_cpu(self) -> bool:
        with suppress(InputError, IndexError):
            return not self.config.fresh and Run(self.config.run_dir).launches()[-1]["device"].startswith("cpu")
        return False

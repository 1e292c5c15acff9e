"""This process's part in a job: its rank and device, its clock, and its way to the user."""

from collections.abc import Iterator
from contextlib import contextmanager

from lockstep.cluster import world
from lockstep.cluster.health.watchdog import Watchdog
from lockstep.cluster.notices import Notices
from lockstep.compute import determinism
from lockstep.config import Config
from lockstep.durations import to_seconds
from lockstep.loop import identity
from lockstep.loop.clock import Clock
from lockstep.loop.console import Console


class Runtime:
    def __init__(self, config: Config) -> None:
        self.config, self.world = config, world.current()
        self.clock, self.console, self.notices = Clock(), Console(self.world.is_leader), Notices(self.world)
        timeout = None if config.hang_timeout is None else to_seconds(config.hang_timeout)
        self.watchdog = Watchdog(self.world.monitor, timeout, self.console.say)
        shared = {name: value for name, value in config.to_dict().items() if name not in identity.PER_RANK}
        identity.check_ranks(self.world.all_gather(shared), self.world.hosts, "settings")
        self.link = self.world.connect(config.device, config.backend)
        self.device = self.link.device
        for note in self.link.notes:
            self.notices.say(note)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Watch for hangs, and hold torch to the settings that give equal bits."""
        with self.watchdog, determinism.enforced(self.config.threads, self.device):
            yield

    def announce(self, alone: bool = False) -> None:
        """Print what the ranks have to say. All must call this, unless it is `alone`."""
        for line in self.notices.collect(alone):
            self.console.say(line)

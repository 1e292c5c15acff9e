"""Checking that all ranks take one path through the model, as FSDP pairs their collectives by order alone."""

import zlib
from itertools import zip_longest

from lockstep.cluster.world import World
from lockstep.errors import InputError

# A rank that skips a block leaves the others stuck in its gather. Seeing that in time costs a message for each block,
# so only a launch's first rounds do. Later ones compare once, before the backward pass.
_CLOSELY_WATCHED_ROUNDS = 32


class Paths:
    """Records this rank's path in the current round: the blocks it calls, and all else that leads to a collective."""

    def __init__(self, world: World) -> None:
        self.rounds = 0
        """How many rounds this launch has begun."""
        self._world = world
        self._path: list[str] = []

    def begin(self) -> None:
        """Begin a round."""
        self._path = []
        self.rounds += 1

    def note(self, event: str) -> None:
        """Add an event to the path. Its text names it in the error, if the ranks part there."""
        self._path.append(event)

    def enter(self, block: str) -> None:
        """Note that a block is about to be gathered."""
        self.note(block)
        if self.rounds <= _CLOSELY_WATCHED_ROUNDS:
            self.compare()

    def compare(self) -> None:
        """Raise if the ranks' paths differ so far. All ranks must call this."""
        code = zlib.crc32(repr(self._path).encode()).to_bytes(4)
        # With its complement, the highest bytes over all ranks equal a rank's only if all ranks have the same.
        with_complement = code + bytes(255 - byte for byte in code)
        with self._world.waits:
            if self._world.highest(with_complement) == with_complement:
                return
        name = _first_difference(self._world.all_gather(self._path))
        raise InputError(
            f"Under fsdp all ranks must call the same blocks in the same order, but they part at {name}. "
            "Use --strategy exact or ddp for a model whose path depends on its data or on chance."
        )


def _first_difference(paths: list[list[str]]) -> str:
    """Return an event at the first place where the paths differ."""
    differing = next(events for events in zip_longest(*paths) if len(set(events)) > 1)
    return next(event for event in differing if event is not None)

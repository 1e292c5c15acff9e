"""Checking that all ranks take one path through the model, as FSDP pairs their collectives by order alone."""

import zlib

from lockstep.cluster.world import World
from lockstep.errors import InputError

# A rank that skips a block leaves the others stuck in its gather. Seeing that in time costs a message for each block.
_CLOSELY_WATCHED = 32


class Paths:
    def __init__(self, world: World) -> None:
        self._world, self.rounds = world, 0
        self._path: list[str] = []

    def begin(self) -> None:
        self._path, self.rounds = [], self.rounds + 1

    def note(self, event: str) -> None:
        self._path.append(event)

    def enter(self, block: str) -> None:
        self.note(block)
        if self.rounds <= _CLOSELY_WATCHED:
            self.compare()

    def compare(self) -> None:
        code = zlib.crc32(repr(self._path).encode()).to_bytes(4)
        both = code + bytes(255 - byte for byte in code)
        with self._world.waits:
            if self._world.highest(both) == both:
                return
        paths = self._world.all_gather(self._path)
        at = next(at for at in range(max(map(len, paths))) if len({tuple(other[at : at + 1]) for other in paths}) > 1)
        name = next(other[at] for other in paths if other[at:])
        raise InputError(
            f"Under fsdp all ranks must call the same blocks in the same order, but they part at {name}. "
            "Use --strategy exact or ddp for a model whose path depends on its data or on chance."
        )

"""Code that waits for other ranks says so here. That tells the rank that is behind, or slow, from those it holds up."""

import time


class Waits:
    """`with waits:` marks a wait. `begin` and `end` serve as module hooks."""

    def __init__(self) -> None:
        self.depth = 0  # activation checkpointing runs a forward pass inside the backward one
        self._seconds = self._began = 0.0

    def begin(self, *hook_arguments: object) -> None:
        self.depth += 1
        if self.depth == 1:
            self._began = time.perf_counter()

    def end(self, *hook_arguments: object) -> None:
        self.depth -= 1
        if self.depth == 0:
            self._seconds += time.perf_counter() - self._began

    __enter__, __exit__ = begin, end

    def take(self) -> float:
        """The seconds of waiting since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

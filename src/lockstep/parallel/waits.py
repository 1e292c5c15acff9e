"""Timing the parts of a micro-batch in which `ddp` and `fsdp` may wait for other ranks."""

import time

import torch


class Waits:
    """Every rank takes as long as the slowest, so only what is left of its time tells who that is."""

    def __init__(self) -> None:
        self._seconds = self._began = 0.0
        self._depth = 0  # activation checkpointing runs a forward pass inside the backward one

    @torch.compiler.disable
    def begin(self, *hook_arguments: object) -> None:
        self._depth += 1
        if self._depth == 1:
            self._began = time.perf_counter()

    @torch.compiler.disable
    def end(self, *hook_arguments: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._seconds += time.perf_counter() - self._began

    def take(self) -> float:
        """The seconds since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

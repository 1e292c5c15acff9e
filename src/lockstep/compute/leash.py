"""Keeping the host only a few steps ahead of the GPU."""

from collections import deque

import torch

STEPS_AHEAD = 3


class Leash:
    """The driver would queue dozens of replayed steps, and a signal's save would have to wait for all of them."""

    def __init__(self) -> None:
        self._ends: deque[torch.cuda.Event] = deque()

    def end_step(self) -> None:
        """Wait for a step so far back that the GPU still has work."""
        self._ends.append(end := torch.cuda.Event())
        end.record()
        if len(self._ends) > STEPS_AHEAD:
            self._ends.popleft().synchronize()

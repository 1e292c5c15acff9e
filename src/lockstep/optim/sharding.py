"""What an update needs to know when each rank holds only a part of the optimizers' state."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer


class Sharding:
    """How the optimizers' state is spread over the ranks. With this plain one, every rank holds it all."""

    publishes = False
    """Whether the ranks lack some of the new weights until `publish` has been called."""

    def norm(self, grads: list[torch.Tensor]) -> torch.Tensor:
        """Return the norm of the whole gradient."""
        return nn.utils.get_total_norm(grads)

    def stepping(self, optimizer: Optimizer) -> AbstractContextManager[Any]:
        """Return a context inside which the optimizer sees only this rank's part."""
        return nullcontext()

    def publish(self, trained: Sequence[nn.Parameter]) -> None:
        """Send each new weight from the rank that has stepped it to the others."""
        pass

    def owned(self, optimizer: Optimizer) -> Collection[str] | None:
        """Return the names of the parameters whose state this rank holds, or None if that is all of them."""
        return None

    def check(self) -> None:
        """Before a save: raise if the steps so far may lack the bits of an unsharded run. Every rank must call this."""

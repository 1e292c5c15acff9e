"""The fixed sum as a reduce-scatter: each rank ends with its rows of what `exact` would have summed.

Micro-batch i runs on rank i % N. After each such round an all-to-all brings a rank its rows of N neighbouring leaves of
the tree in `tree.py`, which it folds as far as they go. A rank sends the bytes of a ring reduce-scatter.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist

from lockstep import compat
from lockstep.cluster.world import Link
from lockstep.parallel import tree

PartialSum = torch.Tensor | None  # None if no rank has had anything to add


class RowSum:
    """Sums one bucket of gradients over a step's rounds, and keeps this rank's rows of the result."""

    def __init__(self, like: Sequence[torch.Tensor], dtype: torch.dtype, link: Link) -> None:
        """The gradients have the shapes and types of `like`, and are summed in at least `dtype`."""
        assert link.group is not None
        self._group = link.group
        self._ranks = link.group.size()
        self._shapes = [tensor.shape for tensor in like]
        self._sent_as = reduce(torch.promote_types, (tensor.dtype for tensor in like))
        row_shapes = [(-(-shape[0] // self._ranks), *shape[1:]) for shape in self._shapes]
        sizes = [math.prod(shape) for shape in row_shapes]
        self.total = torch.zeros(sum(sizes), dtype=torch.promote_types(self._sent_as, dtype), device=link.device)
        self.rows = [part.view(shape) for part, shape in zip(self.total.split(sizes), row_shapes, strict=True)]
        """This rank's rows of each sum, as views of `total`. The last ranks' are padded to the same number."""
        self.begin(0)

    def begin(self, count: int) -> None:
        """Begin a step of `count` micro-batches."""
        self._count = count
        self._done = 0  # micro-batches that have been added
        self._sums: dict[range, PartialSum] = {}  # of the largest subtrees that are complete

    def send(self, grads: Sequence[torch.Tensor | None], first: int) -> Callable[[], None]:
        """Start to send this rank's gradients, in the round in which rank 0 has micro-batch `first`.

        Return a function that waits for the other ranks' gradients, and adds them.
        """
        # x + -0.0 is x for every x, so what a micro-batch has not used changes no bit.
        filled = [
            self.total.new_full(shape, -0.0, dtype=self._sent_as) if grad is None else grad.to(self._sent_as)
            for grad, shape in zip(grads, self._shapes, strict=True)
        ]
        outgoing = compat.rows_by_rank(filled, self._ranks)
        inbox = torch.empty_like(outgoing)
        work: Any = dist.all_to_all_single(inbox, outgoing, group=self._group, async_op=True)

        def receive() -> None:
            work.wait()
            without_fillers = inbox[: self._count - first]
            self._add(first, without_fillers.to(self.total.dtype).unbind())

        return receive

    def finish(self) -> None:
        """Complete the tree, which leaves its sum in `total`."""
        self._add(self._count, ())
        if self._sums.pop(range(self._count)) is None:
            self.total.zero_()

    def _add(self, first: int, leaves: Sequence[torch.Tensor]) -> None:
        """Add the gradients of the micro-batches from `first` on. Any before them that never came count as nothing."""
        if first < self._done:  # a second part of the same round, from reentrant activation checkpointing
            newest_sum = next(reversed(self._sums.values()))
            reduce(_plus, leaves, newest_sum)
            return
        known: dict[range, PartialSum] = {range(number, number + 1): None for number in range(self._done, first)}
        known |= {range(number, number + 1): leaf for number, leaf in enumerate(leaves, first)}
        known |= self._sums
        self._done = first + len(leaves)
        self._sums = {}
        for node in tree.subtrees(range(self._count), range(self._done)):
            folded = tree.fold(node, known, _plus)
            if folded is not None and folded is not self.total:
                if node.start == 0:
                    folded = self.total.copy_(folded)
                elif any(folded is leaf for leaf in leaves):
                    folded = folded.clone()  # or it would keep the whole inbox alive
            self._sums[node] = folded


def _plus(left: PartialSum, right: PartialSum) -> PartialSum:
    """Add `right` to `left`, in place."""
    if left is None:
        return right
    return left if right is None else left.add_(right)

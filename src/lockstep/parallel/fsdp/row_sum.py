"""The fixed sum as a reduce-scatter: each rank ends with its own rows of what `exact` would have summed.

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

Partial = torch.Tensor | None  # None if no rank has had anything to add


class RowSum:
    def __init__(self, like: Sequence[torch.Tensor], dtype: torch.dtype, link: Link) -> None:
        """Sums tensors with the shapes and types of `like`, in at least `dtype`."""
        assert link.group is not None
        self._group, self._ranks, self._shapes = link.group, link.group.size(), [own.shape for own in like]
        self._sent_as = reduce(torch.promote_types, (own.dtype for own in like))
        shapes = [(-(-shape[0] // self._ranks), *shape[1:]) for shape in self._shapes]
        sizes = [math.prod(shape) for shape in shapes]
        self.total = torch.zeros(sum(sizes), dtype=torch.promote_types(self._sent_as, dtype), device=link.device)
        self.rows = [part.view(shape) for part, shape in zip(self.total.split(sizes), shapes, strict=True)]
        """This rank's rows of each sum. The last ranks' are padded to the same number."""
        self._sums: dict[range, Partial] = {}  # of the largest subtrees that are complete
        self._count = self._done = 0

    def begin(self, count: int) -> None:
        self._sums, self._count, self._done = {}, count, 0

    def send(self, tensors: Sequence[torch.Tensor | None], first: int) -> Callable[[], None]:
        """Start the round in which rank 0 has micro-batch `first`. Returns what waits for it, and adds it."""
        # x + -0.0 is x for every x, so what a micro-batch has not used changes no bit.
        whole = [
            self.total.new_full(shape, -0.0, dtype=self._sent_as) if tensor is None else tensor.to(self._sent_as)
            for tensor, shape in zip(tensors, self._shapes, strict=True)
        ]
        outgoing = compat.rows_by_rank(whole, self._ranks)
        inbox = torch.empty_like(outgoing)
        work: Any = dist.all_to_all_single(inbox, outgoing, group=self._group, async_op=True)

        def receive() -> None:
            work.wait()
            self._add(first, inbox[: self._count - first].to(self.total.dtype).unbind())

        return receive

    def finish(self) -> None:
        self._add(self._count, ())
        if self._sums.pop(range(self._count)) is None:
            self.total.zero_()

    def _add(self, first: int, leaves: Sequence[torch.Tensor]) -> None:
        if first < self._done:  # a second part of the same round, from reentrant activation checkpointing
            reduce(_plus, leaves, next(reversed(self._sums.values())))
            return
        known: dict[range, Partial] = {range(n, n + 1): None for n in range(self._done, first)}
        known |= {range(n, n + 1): leaf for n, leaf in enumerate(leaves, first)} | self._sums
        self._done, self._sums = first + len(leaves), {}
        for node in tree.subtrees(range(self._count), range(self._done)):
            folded = tree.fold(node, known, _plus)
            if folded is not None and folded is not self.total:
                if node.start == 0:
                    folded = self.total.copy_(folded)
                elif any(folded is leaf for leaf in leaves):
                    folded = folded.clone()  # or it would keep the whole inbox alive
            self._sums[node] = folded


def _plus(left: Partial, right: Partial) -> Partial:
    return right if left is None else left if right is None else left.add_(right)

"""Finishing the fixed sum across ranks.

Each rank owns one shard of the flat vector. It is sent that shard of every subtree, finishes the tree on it, and sends
the result to all. With one subtree a rank, this moves the bytes of a ring all-reduce.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from lockstep import compat
from lockstep.parallel import tree
from lockstep.parallel.flat import Flat

Transfer = tuple[torch.Tensor, int]  # what to send or to fill, and the peer


class Exchange:
    def __init__(self, group: dist.ProcessGroup, backend: str) -> None:
        self._group, self._nccl = group, backend == "nccl"
        self._rank, self._ranks = group.rank(), group.size()
        self._peers = [(self._rank + offset) % self._ranks for offset in range(1, self._ranks)]
        self._inbox: list[torch.Tensor] = []

    def __call__(self, sums: Sequence[Flat], count: int) -> None:
        """`sums[i]` holds this rank's i-th subtree of a step with `count` micro-batches. `sums[0]` gets the total."""
        layout, total = tree.pieces(count, self._ranks), sums[0]
        mine, result = layout[self._rank], total.shards[self._rank]
        theirs = [(node, peer) for peer in self._peers for node in layout[peer]]
        self._inbox += [torch.empty_like(result) for _ in range(len(theirs) - len(self._inbox))]

        sends = [(flat.shards[peer], peer) for peer in self._peers for flat in sums[: len(mine)]]
        self._transfer(sends, [(box, peer) for box, (_, peer) in zip(self._inbox, theirs, strict=False)])
        known = {node: box for box, (node, _) in zip(self._inbox, theirs, strict=False)}
        known |= {node: flat.shards[self._rank] for node, flat in zip(mine, sums, strict=False)}
        # a + b is b + a to the bit, so each sum can land where the result is wanted.
        folded = tree.fold(range(count), known, lambda a, b: b.add_(a) if b is result else a.add_(b))
        if folded is not result:
            result.copy_(folded)

        if self._nccl:
            compat.all_gather_in_place(total.data, result, self._group)
        else:  # gloo's all-gather would copy everything twice more
            self._transfer([(result, peer) for peer in self._peers], [(total.shards[p], p) for p in self._peers])

    def _transfer(self, sends: list[Transfer], receives: list[Transfer]) -> None:
        """Messages between two ranks arrive in the order that they were sent."""
        if self._nccl:
            ops = [dist.P2POp(dist.isend, tensor, peer, self._group) for tensor, peer in sends]
            ops += [dist.P2POp(dist.irecv, tensor, peer, self._group) for tensor, peer in receives]
            for work in dist.batch_isend_irecv(ops):
                work.wait()
            return
        # gloo sends only from host memory, which matters when ranks share a GPU.
        outgoing = [(tensor.cpu(), peer) for tensor, peer in sends]
        landing = [tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu") for tensor, _ in receives]
        works = [self._group.recv([box], peer, 0) for box, (_, peer) in zip(landing, receives, strict=True)]
        works += [self._group.send([tensor], peer, 0) for tensor, peer in outgoing]
        for work in works:
            work.wait()
        for box, (tensor, _) in zip(landing, receives, strict=True):
            if box is not tensor:
                tensor.copy_(box)

"""Read the NCCL calls that the ranks made, and tell whether real NCCL would have finished them."""

from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class NcclCall:
    communicator: str
    size: int
    rank: int
    """In that communicator, as `peer` is."""
    batch: int
    """A rank's calls with the same number run at once."""
    name: str
    bytes: int
    """NCCL's count, in bytes. For all_gather, reduce_scatter and all_to_all that is one rank's part."""
    peer: int
    """The other end or the root, else -1."""


def read(path):
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return [NcclCall(*(word if i in (0, 4) else int(word) for i, word in enumerate(line.split()))) for line in lines]


def unpaired(calls):
    """The calls at which ranks would wait for ever, taking each communicator alone. Empty if all of them finish."""
    by_communicator = defaultdict(list)
    for call in calls:
        by_communicator[call.communicator].append(call)
    return [call for own in by_communicator.values() for call in _stuck(own)]


def _stuck(calls):
    size = calls[0].size or max(call.rank for call in calls) + 1
    queues = [deque() for _ in range(size)]  # each rank's batches, of which only the first is under way
    for call in calls:
        queue = queues[call.rank]
        if not queue or queue[-1][0].batch != call.batch:
            queue.append([])
        queue[-1].append(call)
    while True:
        waiting = [call for queue in queues if queue for call in queue[0]]
        finished = next(filter(None, (_partners(call, waiting, size) for call in waiting)), None)
        if not finished:
            return waiting
        for call in finished:
            queues[call.rank][0].remove(call)
            if not queues[call.rank][0]:
                queues[call.rank].popleft()


def _partners(call, waiting, size):
    """The calls that finish together with this one, if all of them are under way. Each is the first of its kind."""

    def first(rank, fits):
        return next((other for other in waiting if other.rank == rank and fits(other)), None)

    if call.name == "recv":
        return None  # it finishes with its send
    if call.name == "send":
        found = [
            first(call.rank, lambda other: (other.name, other.peer) == ("send", call.peer)),
            first(call.peer, lambda other: (other.name, other.peer) == ("recv", call.rank)),
        ]
        agree = all(found) and found[0].bytes == found[1].bytes
    else:
        found = [first(rank, lambda other: other.name not in ("send", "recv")) for rank in range(size)]
        agree = all(found) and len({(other.name, other.bytes, other.peer) for other in found}) == 1
    return found if agree else None

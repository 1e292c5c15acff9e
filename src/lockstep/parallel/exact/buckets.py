"""Cutting the flat vector into buckets, and telling which of them a backward pass has finished. Pure."""

from collections.abc import Iterable, Sequence

from lockstep.parallel.flat import padded

LEAST_BYTES = {"cpu": 8 << 20, "cuda": 32 << 20}
"""Below this, the work for each bucket would outweigh its transfer."""
MOST_BYTES = 128 << 20
"""This bounds the inbox, which holds about one bucket."""
_WANTED = 32  # nothing hides the transfer of the last one


def bucket_length(length: int, item_size: int, device: str, multiple: int, nodes: int = 1) -> int:
    """For a vector of this length."""
    least = LEAST_BYTES.get(device, MOST_BYTES)
    if device == "cpu" and nodes > 1:
        least //= 4  # a transfer takes longer on a network, and starting the first one early counts for more
    size = max(least, min(MOST_BYTES, length * item_size // _WANTED))
    count = max(1, length * item_size // size)
    return padded(-(-length // count), multiple)


class Buckets:
    """All ranks send their buckets in one order, as NCCL pairs calls up by their order alone."""

    def __init__(self, layout: Sequence[range], length: int, each: int) -> None:
        """`layout` has the vector's head, and then each parameter's part."""
        self.spans = [range(start, min(length, start + each)) for start in range(0, length, each)]
        self._head, *self._of_parameter = (range(part.start // each, -(-part.stop // each)) for part in layout)
        self._parts = [0] * len(self.spans)
        for buckets in (self._head, *self._of_parameter):
            for bucket in buckets:
                self._parts[bucket] += 1
        self._missing, self._given = self._parts.copy(), 0
        self._order = list(reversed(range(len(self.spans))))

    def sort(self, arrivals: Sequence[int]) -> None:
        """Send first what is finished first. The later a parameter gets its gradient, the higher its number here."""
        finished = [0] * len(self.spans)
        for buckets, arrival in zip(self._of_parameter, arrivals, strict=True):
            for bucket in buckets:
                finished[bucket] = max(finished[bucket], arrival)
        self._order.sort(key=lambda bucket: (bucket in self._head, finished[bucket]))

    def finish(self, parameters: Iterable[int]) -> list[int]:
        """Note that these have their gradients. Returns the buckets to send now."""
        for number in parameters:
            for bucket in self._of_parameter[number]:
                self._missing[bucket] -= 1
        first = self._given
        while self._given < len(self._order) and not self._missing[self._order[self._given]]:
            self._given += 1
        return self._order[first : self._given]

    def rest(self) -> list[int]:
        """The buckets that are left at a step's end. The next step starts afresh."""
        rest = self._order[self._given :]
        self._missing, self._given = self._parts.copy(), 0
        return rest

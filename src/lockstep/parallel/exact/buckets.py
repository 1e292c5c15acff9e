"""Cutting the flat vector into buckets, and telling which of them a backward pass has finished."""

from collections.abc import Iterable, Sequence

from lockstep.parallel.flat import padded

LEAST_BYTES = {"cpu": 8 << 20, "cuda": 32 << 20}
"""Below this, the work for each bucket would outweigh its transfer."""
MOST_BYTES = 128 << 20
"""This bounds the inbox, which holds about one bucket."""
_WANTED_BUCKETS = 32  # many, because no computation hides the transfer of the last one


def bucket_length(length: int, item_size: int, device: str, multiple: int, nodes: int = 1) -> int:
    """Return how many values of a vector of `length` go into one bucket. It is a multiple of `multiple`."""
    least = LEAST_BYTES.get(device, MOST_BYTES)
    if device == "cpu" and nodes > 1:
        least //= 4  # a transfer takes longer on a network, and starting the first one early counts for more
    size = max(least, min(MOST_BYTES, length * item_size // _WANTED_BUCKETS))
    count = max(1, length * item_size // size)
    return padded(-(-length // count), multiple)


class Buckets:
    """Tells when each bucket may be sent.

    All ranks send their buckets in one order, as NCCL pairs calls up by their order alone. So a bucket that is finished
    early waits for those before it.
    """

    def __init__(self, layout: Sequence[range], length: int, each: int) -> None:
        """`layout` has the vector's head and then each parameter's part. A bucket holds `each` values."""
        self.spans = [range(start, min(length, start + each)) for start in range(0, length, each)]
        buckets_of_parts = [range(part.start // each, -(-part.stop // each)) for part in layout]
        self._of_head = buckets_of_parts[0]
        self._of_parameter = buckets_of_parts[1:]
        self._parts_in = [0] * len(self.spans)
        for buckets in buckets_of_parts:
            for bucket in buckets:
                self._parts_in[bucket] += 1
        self._order = list(reversed(range(len(self.spans))))
        self._missing_parts = self._parts_in.copy()
        self._sent = 0

    def sort(self, arrivals: Sequence[int]) -> None:
        """Order the buckets by when they are finished. A parameter's arrival is higher the later its gradient comes."""
        finished = [0] * len(self.spans)
        for buckets, arrival in zip(self._of_parameter, arrivals, strict=True):
            for bucket in buckets:
                finished[bucket] = max(finished[bucket], arrival)
        self._order.sort(key=lambda bucket: (bucket in self._of_head, finished[bucket]))

    def finish(self, parameters: Iterable[int]) -> list[int]:
        """Note that these parameters have their gradients, and return the buckets to send now."""
        for number in parameters:
            for bucket in self._of_parameter[number]:
                self._missing_parts[bucket] -= 1
        first = self._sent
        while self._sent < len(self._order) and not self._missing_parts[self._order[self._sent]]:
            self._sent += 1
        return self._order[first : self._sent]

    def rest(self) -> list[int]:
        """Return the buckets that are still unsent at a step's end, and start afresh for the next step."""
        unsent = self._order[self._sent :]
        self._missing_parts = self._parts_in.copy()
        self._sent = 0
        return unsent

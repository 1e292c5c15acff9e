"""Deciding where the partial sums lie, so that a job which fits a GPU in a plain loop fits with the fixed sum too.

A plain loop holds one gradient. The fixed sum holds one more each time that a rank's micro-batches double.
Those that the GPU has no room for lie in the host's memory, where the same kernels reach them, only more slowly.
"""

import torch

from lockstep.cluster import processes
from lockstep.cluster.notices import Notices
from lockstep.compute import cuda_graphs

_FEW_BYTES = 64 * 2**20
_STATE_PER_GRADIENT = 2  # as with Adam


def belongs_on_host(size: int, unused: int, still_needed: int, spare_on_host: int) -> bool:
    """Return whether a sum of `size` bytes would take some of the GPU's `unused` bytes that are `still_needed`."""
    # torch pins up to twice the size.
    return size >= _FEW_BYTES and unused < size + 1.1 * still_needed and 2 * size <= spare_on_host


class Room:
    """Keeps track of what one GPU needs besides the partial sums."""

    def __init__(self, device: torch.device, ranks_on_node: int, notices: Notices) -> None:
        self._device = device
        self._ranks_on_node = ranks_on_node
        self._notices = notices
        self._activations: int | None = None

    def lacks(self, size: int, has_updated: bool) -> bool:
        """Return whether to put another partial sum on the host. Call this between two micro-batches."""
        device = self._device
        if device.type != "cuda":
            return False
        if self._activations is None:
            peak = min(torch.cuda.memory_reserved(device), torch.cuda.max_memory_allocated(device))
            self._activations = peak - torch.cuda.memory_allocated(device)
        # The first update may create the optimizer's state. After it, the sums are placed again.
        still_needed = self._activations + (0 if has_updated else _STATE_PER_GRADIENT * size)
        unused = torch.cuda.mem_get_info(device)[0] + cuda_graphs.cached_bytes(device)
        is_short = belongs_on_host(size, unused, still_needed, processes.available_memory() // self._ranks_on_node)
        if is_short and has_updated:
            self._notices.say(
                "The GPU has no room for all partial sums of the gradient, so some lie in the host's memory, which is "
                "slow. With more processes, or fewer micro-batches in a step, they would fit."
            )
        return is_short

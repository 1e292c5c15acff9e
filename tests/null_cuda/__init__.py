"""A CUDA runtime whose kernels do nothing, on which torch's CUDA host code runs without a GPU.

Every value on its GPUs reads as zero, so it proves nothing about bits or kernel time. CONTRIBUTING.md has its uses.
"""

from .build import UnavailableError
from .nccl_log import NcclCall, unpaired
from .runtime import Counters, Machine, counters, is_active, stop_before_values
from .server import Outcome, Server

__all__ = [
    "Counters",
    "Machine",
    "NcclCall",
    "Outcome",
    "Server",
    "UnavailableError",
    "counters",
    "is_active",
    "stop_before_values",
    "unpaired",
]

"""Make forks of this process cheap. A launch on three ranks forks a dozen times, and there are thousands.

A fork copies the page table, and an exit takes it apart. A huge page has one entry there, where small ones have 512.
"""

import ctypes
import time
from pathlib import Path

_MADV_COLLAPSE = 25  # Linux has it since 6.1. Before that the call fails, and the tests are only slower
_SECONDS_BETWEEN = 5
_due = 0.0


def renew():
    """Put this process's memory on huge pages, now and then: imports add small ones, and forks split huge ones."""
    global _due
    if time.monotonic() < _due:
        return
    madvise = ctypes.CDLL(None).madvise
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, access, _, _, _, *name = line.split()
        if access == "rw-p" and name in ([], ["[heap]"]):
            first, end = (int(address, 16) for address in addresses.split("-"))
            madvise(ctypes.c_void_p(first), ctypes.c_size_t(end - first), _MADV_COLLAPSE)
    _due = time.monotonic() + _SECONDS_BETWEEN

"""Keeping freed memory for the next step on a CPU, as torch's own allocator does on a GPU.

glibc hands each large block back to the kernel when it is freed. The next step then faults the same amount in again,
page by page, which is a large part of a convolutional network's time.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The options of mallopt, from malloc.h
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Make malloc keep freed memory inside, unless the user has tuned it through glibc's environment variables."""
    tuned = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # The old values cannot be read. These are where glibc's own tuning ends up after it has seen large blocks.
        libc.mallopt(_MMAP_MAX, 65536)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)

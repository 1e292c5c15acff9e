"""torch's process-wide switches that decide the bits. They are set only while Lockstep works."""

import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from lockstep import compat

# torch's debug modes for determinism
_OFF = 0
_WARN = 1
_STRICT = 2


@contextmanager
def enforced(threads: int, device: torch.device) -> Iterator[None]:
    """Use so many threads and only deterministic kernels inside, and put torch's switches back at the end."""
    options: Any = torch.utils.deterministic
    threads_before = torch.get_num_threads()
    benchmark_before = torch.backends.cudnn.benchmark
    fill_before = options.fill_uninitialized_memory
    with kept():
        use_threads(threads)
        if device.type == "cuda":
            _fix_workspace()
            torch.backends.cudnn.benchmark = False
        if device.type == "cuda" or threads > 1:
            # Not warn_only: with that, attention keeps its faster backward pass, which is not deterministic.
            torch.use_deterministic_algorithms(True)
            options.fill_uninitialized_memory = False
        try:
            yield
        finally:
            use_threads(threads_before)
            torch.backends.cudnn.benchmark = benchmark_before
            options.fill_uninitialized_memory = fill_before


class _OpenHolds(threading.local):
    def __init__(self) -> None:
        self.in_order: list[Hold] = []  # the last one is in force


_open = _OpenHolds()


class Hold:
    """Enters a context that sets switches, for a block that may take turns with others, as two trainers' loops do.

    Only one such context is entered at a time. So each finds the switches as the script has them, and puts those back.
    """

    def __init__(self, make_context: Callable[[], AbstractContextManager[None]]) -> None:
        self._make_context = make_context
        self._context = ExitStack()
        self._was_relaxed = False
        self._holds = _open.in_order

    def __enter__(self) -> "Hold":
        with _none_in_force(self._holds):
            self._holds.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        with _none_in_force(self._holds):
            self._holds.remove(self)

    def take_turn(self) -> None:
        """Put this block's switches in force again, if another's are."""
        if self._holds[-1] is not self:
            with _none_in_force(self._holds):
                self._holds.remove(self)
                self._holds.append(self)

    def _set_switches(self) -> None:
        self._context.enter_context(self._make_context())
        if self._was_relaxed:
            relax()

    def _put_switches_back(self) -> None:
        self._was_relaxed = torch.get_deterministic_debug_mode() == _WARN
        self._context.close()


@contextmanager
def _none_in_force(holds: list[Hold]) -> Iterator[None]:
    if holds:
        holds[-1]._put_switches_back()
    try:
        yield
    finally:
        if holds:
            holds[-1]._set_switches()


def as_the_script_has_them() -> AbstractContextManager[None]:
    """Return a context in which no `Hold` has its switches set."""
    return _none_in_force(_open.in_order)


def _fix_workspace() -> None:
    """Give cuBLAS the workspace that the environment names, since its size decides which kernels run.

    torch reads the variable only once, which may have been in a product before the Trainer was built.
    """
    setting = os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    blocks = re.findall(r":(\d+):(\d+)", setting)
    if blocks:
        compat.set_cublas_workspace(sum(int(kib) * 1024 * int(count) for kib, count in blocks))


@contextmanager
def kept() -> Iterator[None]:
    """Undo a `relax` inside, so that it does not reach the training that follows."""
    mode = torch.get_deterministic_debug_mode()
    try:
        yield
    finally:
        if torch.get_deterministic_debug_mode() != mode:
            torch.use_deterministic_algorithms(mode != _OFF, warn_only=mode == _WARN)


def use_threads(count: int) -> None:
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def is_strict() -> bool:
    """Return whether torch now refuses ops that have no deterministic kernel."""
    return torch.get_deterministic_debug_mode() == _STRICT


def relax() -> None:
    """Allow ops that have no deterministic kernel."""
    if is_strict():
        warnings.filterwarnings("ignore", ".*(does not have a deterministic impl|defaults to a non-deterministic)")
        torch.use_deterministic_algorithms(True, warn_only=True)


def refused_op(error: Exception) -> str | None:
    """Return the op that this error is about, if torch has refused it for having no deterministic kernel."""
    op, found, _ = str(error).partition(" does not have a deterministic implementation")
    return op.splitlines()[-1] if found and is_strict() else None

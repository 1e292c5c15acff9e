"""Finding out whether an optimizer needs a closure. Nearly all take one, and giving it would run each batch twice."""

import inspect
from collections.abc import Callable

import torch
from torch.optim import Optimizer

from lockstep.compute.snapshot import Snapshot
from lockstep.errors import InputError
from lockstep.optim.optimizer_state import inner_optimizers
from lockstep.optim.optimizers import is_torch_own, parameters_of


class ClosureNeed:
    """Knows whether a phase's optimizer needs a closure, and steps the optimizers while it may."""

    def __init__(self, optimizers: list[Optimizer], fp16: bool) -> None:
        self._optimizers = optimizers
        self._fp16 = fp16
        self.needed: bool | None = False
        """None until the first step has shown it. A checkpoint keeps the answer."""
        for optimizer in optimizers:
            parameters = list(inspect.signature(type(optimizer).step).parameters.values())[1:]  # without `self`
            if any(parameter.name == "closure" and parameter.default is parameter.empty for parameter in parameters):
                self._require(optimizer)
                return
            if parameters and not is_torch_own(optimizer):
                self.needed = None

    @property
    def is_possible(self) -> bool:
        return self.needed is not False

    def step(self, step_one: Callable[[Optimizer], None], closure: Callable[[], torch.Tensor]) -> None:
        """Step all the optimizers. One that declares `closure=None` but needs it shows that by failing without."""
        if self.needed:
            self._optimizers[0].step(closure)  # type: ignore[arg-type]
            return
        for optimizer in self._optimizers:
            if _steps_without_closure(optimizer, step_one):
                continue
            closure()
            # If the closure was not what it lacked, this raises the optimizer's error again.
            optimizer.step(closure)  # type: ignore[arg-type]
            self._require(optimizer)
            return
        self.needed = False

    def _require(self, optimizer: Optimizer) -> None:
        """Note that this optimizer needs a closure, or refuse it if the job cannot give it one."""
        kind = type(optimizer).__name__
        if len(self._optimizers) > 1:
            raise InputError(f"{kind} needs a closure, so it must be its loss's only optimizer. Give it a Phase.")
        if self._fp16:
            raise InputError(f"{kind} needs a closure, which fp16's loss scaling cannot serve. Use --precision bf16.")
        self.needed = True


def _steps_without_closure(optimizer: Optimizer, step_one: Callable[[Optimizer], None]) -> bool:
    """Step the optimizer. If it fails for want of a closure, undo the work that it has begun, and return False."""
    tables = [each.state for each in (optimizer, *inner_optimizers(optimizer))]
    slots = [value for table in tables for value in table.values() if isinstance(value, dict)]
    before = Snapshot(parameters_of(optimizer), [*tables, *slots], on_host=True)
    try:
        step_one(optimizer)
    except Exception as error:
        if "closure" not in str(error).lower() and not _called_none(error):
            raise
        before.restore()
        return False
    return True


def _called_none(error: Exception) -> bool:
    """Return whether this may come from `closure()`, `enable_grad()(closure)` or `assert closure`, with None."""
    return "NoneType" in str(error) or (isinstance(error, AssertionError) and not str(error))

"""What torch keeps private about its optimizers, its schedulers and its loss scaler."""

from typing import Any

import torch
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_STEP_WRAPPER_CODE = Optimizer.profile_hook_step(print).__code__
_MACHINERY = ("defaults", "state", "param_groups", "step", "_opt_called", "_zero_grad_profile_name")


def step(optimizer: Any) -> None:
    """Do `optimizer.step()`.

    torch wraps that method to run hooks and to tell the profiler, which takes as long as a small update. So the
    wrapper is left out if it is torch's, and nobody is listening.
    """
    wrapper = type(optimizer).step
    is_torch_wrapper = getattr(wrapper, "__code__", None) is _STEP_WRAPPER_CODE
    if is_torch_wrapper and not has_step_hooks(optimizer) and not torch.autograd._profiler_enabled():
        wrapper.__wrapped__(optimizer)
    else:
        optimizer.step()


def step_unless(optimizer: Any, flag: torch.Tensor) -> None:
    """Step a fused optimizer, which changes nothing if the flag is 1. This is how GradScaler tells it to skip."""
    optimizer.grad_scale = None
    optimizer.found_inf = flag
    optimizer.step()
    del optimizer.grad_scale, optimizer.found_inf


def has_step_hooks(optimizer: Any) -> bool:
    """Return whether anything but the optimizer's class runs in its `step`."""
    attributes = vars(optimizer)
    if "step" in attributes:
        # A scheduler also puts a `step` on the optimizer, but that one only notes that it was called.
        replacement = attributes["step"]
        if not hasattr(replacement, "_wrapped_by_lr_sched") or replacement.__wrapped__ is not type(optimizer).step:
            return True
    if attributes.get("_optimizer_step_pre_hooks") or attributes.get("_optimizer_step_post_hooks"):
        return True
    return bool(_global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def silence_optimizer(optimizer: Any) -> None:
    """Stop two warnings: that a scheduler follows a skipped or replayed step, and that a capturable step is eager."""
    optimizer._opt_called = True
    optimizer._warned_capturable_if_run_uncaptured = True


def is_optimizer_machinery(attribute: str) -> bool:
    """Return whether torch itself gives every optimizer an attribute of this name."""
    return attribute in _MACHINERY or attribute.startswith(("_optimizer_", "_warned_"))


def child_schedulers(scheduler: Any) -> list[Any]:
    """Return the parts of a SequentialLR or a ChainedScheduler. Other schedulers have none."""
    return list(getattr(scheduler, "_schedulers", ()))


def update_loss_scale(scale: torch.Tensor, good_steps: torch.Tensor, overflowed: torch.Tensor) -> None:
    """Apply GradScaler's default rule on the device: halve on an overflow, and double after 2000 steps without one."""
    torch._amp_update_scale_(scale, good_steps, overflowed, 2.0, 0.5, 2000)

"""Clearer errors, with a fix, in place of some of torch's and the system's."""

import errno

import torch

from lockstep.config import Config
from lockstep.errors import ExplainedError, InputError, RunError
from lockstep.loop.advice import Advice


def explain(error: BaseException, config: Config, advice: Advice, has_batch_sampler: bool) -> ExplainedError | None:
    if not isinstance(error, Exception) or isinstance(error, ExplainedError):
        return None
    text, micro = str(error), config.micro_batch_size or config.batch_size
    detail = text.strip().splitlines()[-1][:400] if text.strip() else type(error).__name__
    if isinstance(error, ValueError) and "Expected more than 1 value per channel" in text:
        fix = "Raise --micro-batch-size" if micro == 1 else "It is an epoch's last, so use --drop-last"
        return RunError(f"BatchNorm cannot train on a micro-batch of one example. {fix}.\n{detail}")
    if isinstance(error, RuntimeError) and "without overflow" in text and _in_optimizer(error):
        return InputError(
            f"The learning rate, or another setting of the optimizer, is far too large: {detail}. Lower it."
        )
    if config.workers and any(sign in text for sign in ("shared memory", "/torch_", "Bus error")):
        return RunError(
            "The loader workers have run out of shared memory. Enlarge /dev/shm (in Docker, --shm-size 8g), "
            f"or read without workers: {advice.again(workers=0)}\n{detail}"
        )
    if getattr(error, "errno", None) == errno.EMFILE or "Too many open files" in text:
        return RunError(f"This process may not open enough files. Raise `ulimit -n`, or lower --workers.\n{detail}")
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in text:
        return RunError(f"Out of memory. {_less_memory(config, advice, has_batch_sampler)}\n{detail}")
    return None


def _less_memory(config: Config, advice: Advice, has_batch_sampler: bool) -> str:
    micro = config.micro_batch_size or config.batch_size
    smaller = next((size for size in range(micro // 2, 0, -1) if micro % size == 0), None)
    others = "--precision bf16, --shard-optimizer and --strategy fsdp need less"
    if has_batch_sampler:
        return (
            f"The batch sampler decides how large a micro-batch is. {others} too.\n"
            f"To go on, have it give smaller ones, as with a lower max_tokens, in: {advice.branch()}"
        )
    if config.sync_batchnorm and config.strategy == "exact":
        return (
            "With sync_batchnorm a process holds all its micro-batches at once, so use more processes and resume.\n"
            f"To go on with BatchNorm over each micro-batch: {advice.branch(sync_batchnorm=False)}"
        )
    if smaller is None:
        return f"{others}. To go on, add one to: {advice.branch()}"
    return (
        f"Lower --micro-batch-size from {micro} to {smaller}; the batch stays the same: "
        f"{advice.branch(micro_batch_size=smaller)}\n{others} too."
    )


def _in_optimizer(error: Exception) -> bool:
    trace, modules = error.__traceback__, []
    while trace is not None:
        modules.append(trace.tb_frame.f_globals.get("__name__", ""))
        trace = trace.tb_next
    return any(module.startswith("torch.optim") for module in modules)

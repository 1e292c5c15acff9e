"""Advice for some of torch's and the system's errors. It is a guess, so it is only added to them as a note."""

import errno
import re
import traceback

import torch

from lockstep.config import Config
from lockstep.errors import ExplainedError
from lockstep.job.advice import Advice
from lockstep.job.strategies import STRATEGIES

_NO_SHARED_MEMORY = re.compile(r"unable to [^<]*</torch_|DataLoader worker .* Bus error")


def add_advice(error: BaseException, config: Config, advice: Advice, has_batch_sampler: bool) -> None:
    """Add a note to an error that is not Lockstep's, if its likely cause is known."""
    if isinstance(error, Exception) and not isinstance(error, ExplainedError):
        note = _advice_for(error, config, advice, has_batch_sampler)
        if note is not None:
            error.add_note(note)


def _advice_for(error: Exception, config: Config, advice: Advice, has_batch_sampler: bool) -> str | None:
    text = str(error)
    if isinstance(error, ValueError) and "Expected more than 1 value per channel" in text:
        micro_batch_size = config.micro_batch_size or config.batch_size
        fix = "Raise --micro-batch-size" if micro_batch_size == 1 else "If it is an epoch's last, use --drop-last"
        return f"BatchNorm cannot train on a micro-batch of one example. {fix}."
    if isinstance(error, RuntimeError) and "without overflow" in text and _in_optimizer(error):
        return "The learning rate, or another setting of the optimizer, is far too large. Lower it."
    if config.channels_last and isinstance(error, RuntimeError) and "view size is not compatible" in text:
        return "Convolutions' weights and outputs may be channels-last here. Use reshape() in place of view()."
    if config.workers and _NO_SHARED_MEMORY.search(text):
        return (
            "The loader workers have run out of shared memory. Enlarge /dev/shm (in Docker, --shm-size 8g), "
            f"or read without workers: {advice.again(workers=0)}"
        )
    if getattr(error, "errno", None) == errno.EMFILE or "Too many open files" in text:
        return "This process may not open enough files. Raise `ulimit -n`, or lower --workers."
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in text:
        return f"Out of memory. {_less_memory(config, advice, has_batch_sampler)}"
    return None


def _less_memory(config: Config, advice: Advice, has_batch_sampler: bool) -> str:
    size = config.micro_batch_size or config.batch_size
    smaller = next((divisor for divisor in range(size // 2, 0, -1) if size % divisor == 0), None)
    others = "--precision bf16, --shard-optimizer and --strategy fsdp need less"
    if has_batch_sampler:
        return (
            f"The batch sampler decides how large a micro-batch is. {others} too.\n"
            f"To go on, have it give smaller ones, as with a lower max_tokens, in: {advice.branch()}"
        )
    if config.sync_batchnorm and STRATEGIES[config.strategy].uses_sync_batchnorm_runner:
        return (
            "With sync_batchnorm a process holds all its micro-batches at once, so use more processes and resume.\n"
            f"To go on with BatchNorm over each micro-batch: {advice.branch(sync_batchnorm=False)}"
        )
    if smaller is None:
        return f"{others}. To go on, add one to: {advice.branch()}"
    return (
        f"Lower --micro-batch-size from {size} to {smaller}; the batch stays the same: "
        f"{advice.branch(micro_batch_size=smaller)}\n{others} too."
    )


def _in_optimizer(error: Exception) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(frame.f_globals.get("__name__", "").startswith("torch.optim") for frame in frames)

"""Checks on a job's settings and parts, which need no call of the step.

The `check_` functions refuse what cannot work. The `ask_` functions question a new run where a default might train the
wrong thing. Those are guesses, so they are silent once the setting has either value.
"""

import torch
from torch import nn

from lockstep.cluster.processes import allowed_cores
from lockstep.compute import models
from lockstep.config import Config, is_set
from lockstep.data.order import Order
from lockstep.errors import InputError
from lockstep.job.arguments import Arguments
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.job.strategies import STRATEGIES
from lockstep.optim import optimizers, schedule_checks
from lockstep.optim.best import Goal
from lockstep.run import codec
from lockstep.text import counted

_FEWEST_FOR_BATCHNORM = 8
_DROPOUT_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_DROPOUT_RATES = ("dropout", "attention_dropout", "drop_prob")  # as in attention, recurrent layers and timm


def check_micro_batch_size(config: Config, ranks: int) -> None:
    """Refuse a new run on several processes whose batch is a single micro-batch."""
    if ranks > 1 and config.micro_batch_size is None:
        batch = config.batch_size
        size = next(size for size in range(max(1, batch // ranks), 0, -1) if batch % size == 0)
        raise InputError(
            f"micro_batch_size is not set, so the batch of {batch} cannot be shared between {ranks} processes. Set "
            f"micro_batch_size={size} (--micro-batch-size {size}), and keep that value: it decides the result, and the "
            "number of processes does not."
        )


def check_has_an_end(config: Config) -> None:
    if config.epochs is None and config.steps is None and config.time_limit is None:
        raise InputError("The run has no end. Set epochs, steps or time_limit.")


def check_state(runtime: Runtime, given: Arguments, state: TrainState, goal: Goal) -> None:
    """Refuse a job whose optimizers, schedulers or `state=` objects cannot work with its settings."""
    config = runtime.config
    notices = runtime.notices
    if given.is_validated:
        goal.is_higher_better()  # it raises if that cannot be told
    elif config.patience or any(schedule.watches for schedule in state.schedules):
        needs = "Early stopping (patience)" if config.patience else "ReduceLROnPlateau"
        raise InputError(f"{needs} watches a validation value. {given.adapter.wording.way_to_validate}")
    features = [name for name in ("phases", "batch_loss") if getattr(given, name) is not None]
    runtime.strategy.check_job(config, features, state.optimizers, notices)
    for name, holder in given.state.items():
        codec.encode(holder.state_dict(), {}, f"state[{name!r}]")
    has_batchnorm = any(getattr(module, "track_running_stats", 0) for module in state.model.modules())
    if state.modes.optimizers and has_batchnorm:
        notices.warn(
            f"{type(state.modes.optimizers[0]).__name__} validates other weights than it trains, but BatchNorm keeps "
            "the statistics of the trained ones. Its manual advises refreshing them before the weights are used."
        )


def check_sync_batchnorm(runtime: Runtime, model: nn.Module) -> None:
    """Refuse SyncBatchNorm layers unless `sync_batchnorm` is on."""
    config = runtime.config
    for name, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm) and not config.sync_batchnorm:
            raise InputError(
                f"{name or 'The model'} is a SyncBatchNorm. To normalise over the whole batch, set "
                "sync_batchnorm=True (--sync-batchnorm). To normalise each micro-batch by itself, use plain BatchNorm."
            )
    if config.sync_batchnorm and config.compile and runtime.strategy.uses_sync_batchnorm_runner:
        runtime.notices.say("With sync_batchnorm, training steps are not compiled.")


def check_skip_steps(runtime: Runtime, state: TrainState, total_steps: int | None) -> None:
    """Refuse `skip_steps` that have been trained already, or that lie beyond the run's end."""
    listed = runtime.config.skip_steps
    done = [step for step in listed if step <= state.step and step not in state.skipped]
    if done:
        raise InputError(
            f"skip_steps has step {done[0]}, but that is already done: the run stands at step {state.step}. "
            f"Leave it out, or go back before it: {runtime.advice.branch(before=done[0])}"
        )
    if total_steps is not None and listed and listed[-1] > total_steps:
        raise InputError(f"skip_steps has step {listed[-1]}, but the run ends at step {total_steps}. Leave it out.")


def check_schedules(runtime: Runtime, state: TrainState, order: Order, steps: int | None, is_new: bool) -> None:
    """Refuse a scheduler that does not fit the run. Only a new run is asked about its interval and its first rate."""
    config = runtime.config
    for phase in state.phases:
        for schedule in phase.schedules:
            phase_steps = steps if steps is None or schedule.by_epoch else steps // phase.every
            schedule_checks.check_length(schedule, phase_steps, order.steps_per_epoch)
            if is_new and not is_set(config, "scheduler_interval"):
                schedule_checks.ask_for_interval(
                    schedule, config.epochs is not None, steps, order.steps_per_epoch, config.steps is not None
                )
            if is_new:
                schedule_checks.check_first_rate(schedule, steps, order.steps_per_epoch)


def say_what_is_idle(runtime: Runtime, count: int) -> None:
    """Tell the user of processes and cores that steps of `count` micro-batches leave unused."""
    config = runtime.config
    world = runtime.world
    if world.size > count:
        runtime.notices.warn(
            f"a step has {counted(count, 'micro-batch')}, so {world.size - count} of the {world.size} "
            "processes are idle. A new run with a smaller --micro-batch-size would use them."
        )
    cores = allowed_cores()
    busy = min(world.local_size, count) * (config.threads + config.workers)
    if runtime.device.type == "cpu" and busy < cores and world.is_leader:
        runtime.notices.say(
            f"Using {busy} of {cores} CPU cores. More processes, or more threads in a new run, would use the rest."
        )


def training_batchnorms(model: nn.Module) -> list[str]:
    """Return the names of the BatchNorm layers that take their statistics from the batch."""
    return [
        models.bare(name)
        for name, module in model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and (module.training or module.running_mean is None)
    ]


def _called(name: str) -> str:
    return f"The model's module {name!r}" if name else "The model"


def ask_about_batchnorm(config: Config, model: nn.Module) -> None:
    """Refuse BatchNorm on very small micro-batches, until `sync_batchnorm` is set."""
    micro = config.micro_batch_size or config.batch_size
    layers = training_batchnorms(model)
    if is_set(config, "sync_batchnorm") or not layers or micro >= min(_FEWEST_FOR_BATCHNORM, config.batch_size):
        return
    whole_batch = "set sync_batchnorm=True (--sync-batchnorm)"
    if not STRATEGIES[config.strategy].supports_sync_batchnorm:
        whole_batch = f"use strategy='exact', and {whole_batch}"
    raise InputError(
        f"{_called(layers[0])} is a BatchNorm, which would take its statistics from the {micro} examples of a "
        f"micro-batch, not from the {config.batch_size} of the batch. So few train a worse model.\n"
        f"To normalise over the whole batch, as a plain loop does, {whole_batch}.\n"
        f"Or raise micro_batch_size to {min(_FEWEST_FOR_BATCHNORM, config.batch_size)} or more. "
        "If each micro-batch's own statistics are what you mean, set sync_batchnorm=False (--no-sync-batchnorm)."
    )


def ask_about_eval_mode(state: TrainState) -> None:
    """Refuse a part of the model that would train with its dropout in eval mode."""
    trained = set(optimizers.trained_by(state.optimizers, state.model.parameters()))
    part = _part_without_dropout(state.model, "", trained)
    if part is not None:
        raise InputError(
            f"{_called(part)} is in eval mode, so it would train without its dropout. from_pretrained() gives a model "
            "in that mode.\n"
            "Call .train() on it in the model function. To train it without dropout, do that and set its "
            "dropout's p to 0. To keep it as it is, freeze it with requires_grad_(False)."
        )


def _part_without_dropout(module: nn.Module, name: str, trained: set[nn.Parameter]) -> str | None:
    """Return the name of the outermost part that trains, and whose dropout is in eval mode."""
    parameters = list(module.parameters())
    is_frozen = bool(parameters) and not any(parameter in trained for parameter in parameters)
    if is_frozen:
        return None
    if not module.training and _has_dropout(module):
        return name
    for child_name, child in module.named_children():
        path = models.bare(f"{name}.{child_name}.").strip(".")
        part = _part_without_dropout(child, path, trained)
        if part is not None:
            return part if module.training or not name else name
    return None


def _has_dropout(module: nn.Module) -> bool:
    if isinstance(module, _DROPOUT_LAYERS):
        return module.p > 0
    rates = [vars(module).get(name) for name in _DROPOUT_RATES]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def ends_with_a_lone_example(config: Config, order: Order) -> bool:
    """Return whether an epoch's short last batch gives BatchNorm a single example to normalise."""
    if config.drop_last or order.steps_per_epoch is None:
        return False
    short_batch = order.length % config.batch_size
    if config.sync_batchnorm and STRATEGIES[config.strategy].uses_sync_batchnorm_runner:
        return short_batch == 1
    return order.micro_batch_size > 1 and short_batch % order.micro_batch_size == 1


def coarse_weights(state: TrainState) -> str | None:
    """After the first step, return a warning if 16-bit weights would round their updates away."""
    for optimizer in filter(optimizers.is_torch_own, state.optimizers):  # another may keep the lost digits
        for group in optimizer.param_groups:
            rate = max(float(group.get(name) or 0) for name in ("lr", "initial_lr", "max_lr"))
            for parameter in group["params"]:
                if parameter.element_size() > 2 or parameter.grad is None or type(parameter) is not nn.Parameter:
                    continue
                # SGD's update is the rate times the gradient. The others' is about the rate.
                update = rate * (float(parameter.grad.abs().mean()) if type(optimizer) is torch.optim.SGD else 1)
                size = float(parameter.detach().abs().mean())
                if 0 < update < size * torch.finfo(parameter.dtype).eps / 4:
                    kind = "bf16" if parameter.dtype == torch.bfloat16 else "fp16"
                    return (
                        f"{state.names[parameter]} is {kind}, in which an update of about {update:.0e} to weights near "
                        f"{size:.2g} rounds to nothing, so it will hardly train. Keep the trained weights in fp32, "
                        f"and set precision='{kind}' for the speed."
                    )
    return None

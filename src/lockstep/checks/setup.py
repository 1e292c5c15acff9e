"""The questions that a new run is asked, where a default would otherwise train the wrong thing.

Each is a guess, so it only asks: once the setting has either value, it is silent.
"""

import torch
from torch import nn

from lockstep.compute import models
from lockstep.config import Config, is_set
from lockstep.data.order import Order
from lockstep.errors import InputError
from lockstep.job.state import TrainState
from lockstep.optim import optimizers

_FEWEST_FOR_BATCHNORM = 8
_DROPOUT_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_DROPOUT_RATES = ("dropout", "attention_dropout", "drop_prob")  # as in attention, recurrent layers and timm


def training_batchnorms(model: nn.Module) -> list[str]:
    return [
        models.bare(name)
        for name, module in model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and (module.training or module.running_mean is None)
    ]


def _called(name: str) -> str:
    return f"The model's module {name!r}" if name else "The model"


def ask_about_batchnorm(config: Config, model: nn.Module) -> None:
    micro = config.micro_batch_size or config.batch_size
    layers = training_batchnorms(model)
    if is_set(config, "sync_batchnorm") or not layers or micro >= min(_FEWEST_FOR_BATCHNORM, config.batch_size):
        return
    whole_batch = "set sync_batchnorm=True (--sync-batchnorm)"
    if config.strategy == "fsdp":
        whole_batch = f"use strategy='exact', and {whole_batch}"
    raise InputError(
        f"{_called(layers[0])} is a BatchNorm, which would take its statistics from the {micro} examples of a "
        f"micro-batch, not from the {config.batch_size} of the batch. So few train a worse model.\n"
        f"To normalise over the whole batch, as a plain loop does, {whole_batch}.\n"
        f"Or raise micro_batch_size to {min(_FEWEST_FOR_BATCHNORM, config.batch_size)} or more. "
        "If each micro-batch's own statistics are what you mean, set sync_batchnorm=False (--no-sync-batchnorm)."
    )


def ask_about_eval_mode(state: TrainState) -> None:
    held = [optimizer for phase in state.phases for optimizer in phase.update.optimizers]
    trained = set(optimizers.trained_by(held, state.model.parameters()))
    part = _part_without_dropout(state.model, "", trained, owner_trains=True)
    if part is not None:
        raise InputError(
            f"{_called(part)} is in eval mode, so it would train without its dropout. from_pretrained() gives a model "
            "in that mode.\n"
            "Call .train() on it in the model function. To train it without dropout, do that and set its "
            "dropout's p to 0. To keep it as it is, freeze it with requires_grad_(False)."
        )


def _part_without_dropout(module: nn.Module, name: str, trained: set[nn.Parameter], owner_trains: bool) -> str | None:
    """Return the name of the outermost part that trains, and whose dropout is in eval mode."""
    parameters = list(module.parameters())
    trains = any(parameter in trained for parameter in parameters) if parameters else owner_trains
    if not trains:
        return None
    if not module.training and _has_dropout(module):
        return name
    for child_name, child in module.named_children():
        path = models.bare(f"{name}.{child_name}.").strip(".")
        part = _part_without_dropout(child, path, trained, owner_trains=True)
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
    if config.sync_batchnorm and config.strategy == "exact":
        return short_batch == 1
    return order.micro_batch_size > 1 and short_batch % order.micro_batch_size == 1


def coarse_weights(state: TrainState) -> str | None:
    """After the first step, return a warning if 16-bit weights would round their updates away."""
    held = [optimizer for phase in state.phases for optimizer in phase.update.optimizers]
    for optimizer in filter(optimizers.is_torch_own, held):  # another may keep the lost digits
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

"""A classifier's step, optimizer and class weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lockstep


def step(model: nn.Module, batch: tuple[Tensor, ...]) -> "dict[str, Tensor | lockstep.Weighted]":
    """Return a classifier's loss and scores. If the batch has a third column, that weights each sample's loss."""
    x, labels, *weights = batch
    values = score(model(x), labels)
    if weights:
        return {**values, "loss": lockstep.Weighted(values["loss"] * weights[0], weights[0])}
    return {**values}


def score(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    values = {"loss": F.cross_entropy(logits.float(), labels, reduction="none"), "accuracy": logits.argmax(1) == labels}
    if logits.shape[1] > 5:
        values["top5_accuracy"] = (logits.topk(5).indices == labels[:, None]).any(1)
    return values


def optimizer(
    model: nn.Module,
    name: str,
    lr: float,
    momentum: float,
    weight_decay: float,
    head: Sequence[nn.Module] = (),
    head_lr_scale: float = 1.0,
) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [{"params": parameters}]
    if head_lr_scale != 1:
        in_head = {parameter for module in head for parameter in module.parameters()}
        groups = [
            {"params": [parameter for parameter in parameters if parameter not in in_head]},
            {"params": [parameter for parameter in parameters if parameter in in_head], "lr": lr * head_lr_scale},
        ]
        groups = [group for group in groups if group["params"]]
    if name == "sgd":
        return torch.optim.SGD(groups, lr, momentum=momentum, weight_decay=weight_decay, fused=True)
    kind = torch.optim.AdamW if name == "adamw" else torch.optim.Adam
    return kind(groups, lr, weight_decay=weight_decay, fused=True)


def balancing_weights(labels: np.ndarray) -> np.ndarray:
    """Return one weight a sample, such that every class has the same total, and the mean is 1."""
    counts = np.bincount(labels)
    return (len(labels) / (np.count_nonzero(counts) * counts[labels])).astype(np.float32)

"""A job's own model, step and optimizer, and the per-image dataset that a usual script would have for it."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

import lockstep
from benchmarks.recipes import config_for, recipe_for

# The recipes' own sizes take up to a minute a step on a few cores.
_CPU_BATCHES = {"nice": 1024, "cifar10": 32, "classify": 16, "finetune": 2}
_HAND_WRITTEN_WORKERS = {"cifar10": 10, "finetune": 0}
_CIFAR10_MEAN_AND_STD = (0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.261)
_IMAGENET_MEAN_AND_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass
class Workload:
    name: str
    config: lockstep.Config
    given: SimpleNamespace
    """What the recipe gives to `Trainer`."""
    per_sample: torch.utils.data.Dataset
    hand_written_workers: int
    dry_run: bool
    preparation: float
    """Seconds to read the data, and the first time to decode it."""

    @property
    def accumulate(self) -> int:
        return self.config.batch_size // self.config.micro_batch_size


class Pictures(torch.utils.data.Dataset):
    """Arrays through PIL, one image at a time, as torchvision's MNIST and CIFAR10 classes do it."""

    def __init__(self, data: lockstep.Tensors, transform: Callable[[Image.Image], Any], labelled: bool) -> None:
        self.pixels = data.tensors[0].squeeze(-1).numpy()
        self.labels = data.tensors[1].tolist()
        self.transform = transform
        self.labelled = labelled

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        x = self.transform(Image.fromarray(self.pixels[index]))
        return (x, self.labels[index]) if self.labelled else x


def load(name: str, device: str, threads: int, data: Path | None, scratch: Path, dry_run: bool) -> Workload:
    recipe = recipe_for(name, data, scratch, large=device == "cuda" and not dry_run)
    # The rivals keep no weight average and clip nothing, so Lockstep does neither.
    config = config_for(
        recipe, steps=1, run_dir=scratch / "unused", device=device, threads=threads, ema=None, clip_grad_norm=None
    )
    if device == "cpu":
        batch = _CPU_BATCHES.get(name, 4)
        config = dataclasses.replace(config, batch_size=batch, micro_batch_size=batch // 2)
    if device == "cpu" and name == "cifar10":
        recipe.lr = 0.005  # at the recipe's rate, the first steps on so small a batch raise the loss
    began = time.perf_counter()
    given = _trainer_arguments(recipe, config)
    preparation = time.perf_counter() - began
    workers = _HAND_WRITTEN_WORKERS.get(name, 4)
    return Workload(name, config, given, _per_sample(name, given, recipe), workers, dry_run, preparation)


def _trainer_arguments(recipe: lockstep.Recipe, config: lockstep.Config) -> SimpleNamespace:
    """Let the recipe read its data, and stop it as it makes its Trainer."""
    with mock.patch.object(lockstep.Trainer, "__init__", side_effect=StopIteration) as made:
        with contextlib.suppress(StopIteration):
            recipe.build(config)
        return SimpleNamespace(**made.call_args.kwargs)


def _dequantise(x: torch.Tensor) -> torch.Tensor:
    return (255 * x.flatten() + torch.rand(784)) / 256


def _per_sample(name: str, given: SimpleNamespace, recipe: lockstep.Recipe) -> torch.utils.data.Dataset:
    to_tensor = transforms.ToTensor()
    if name == "nice":
        return Pictures(given.train, transforms.Compose([to_tensor, _dequantise]), labelled=False)
    if name == "cifar10":
        augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
        normalise = transforms.Normalize(*_CIFAR10_MEAN_AND_STD)
        return Pictures(given.train, transforms.Compose([*augment, to_tensor, normalise]), labelled=True)
    if name in ("classify", "finetune"):
        normalise = transforms.Normalize(*_IMAGENET_MEAN_AND_STD)
        return ImageFolder(recipe.data, transforms.Compose([transforms.Resize((224, 224)), to_tensor, normalise]))
    if name == "masked-text":
        return torch.utils.data.TensorDataset(*given.train.tensors)
    return given.train  # the rivals get the cached captions and neighbours too

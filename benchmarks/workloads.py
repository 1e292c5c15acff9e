"""The jobs: each recipe's own model, step and optimizer, and the per-image dataset that a usual script would have."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from support import motion_data
from torchvision import transforms
from torchvision.datasets import ImageFolder

import lockstep
from lockstep.cli.train import resolve
from lockstep.loop.replica import Arguments
from lockstep.recipes.cifar10 import PREPROCESSING
from lockstep.recipes.vision.preprocessing import Preprocessing

JOBS = ("nice", "cifar10", "classify", "finetune", "motion-map", "motion-motion")
# The recipes' own sizes take up to a minute a step on a few cores.
_CPU_BATCHES = {"nice": 1024, "cifar10": 32, "classify": 16, "finetune": 2, "motion-map": 4, "motion-motion": 4}
_HAND_WRITTEN_WORKERS = {"cifar10": 10, "finetune": 0}


@dataclass
class Workload:
    name: str
    config: lockstep.Config
    given: Arguments
    per_sample: torch.utils.data.Dataset
    hand_written_workers: int
    preparation: float  # seconds to read or decode the data, once

    @property
    def accumulate(self) -> int:
        return self.config.batch_size // self.config.micro_batch_size


class Pictures(torch.utils.data.Dataset):
    """Arrays through PIL, one image at a time, as torchvision's MNIST and CIFAR10 classes do it."""

    def __init__(self, data: lockstep.Tensors, transform: Callable[[Image.Image], Any], labelled: bool) -> None:
        self.pixels, self.labels = data.tensors[0].squeeze(-1).numpy(), data.tensors[1].tolist()
        self.transform, self.labelled = transform, labelled

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        x = self.transform(Image.fromarray(self.pixels[index]))
        return (x, self.labels[index]) if self.labelled else x


def load(name: str, device: str, data: Path | None, scratch: Path) -> Workload:
    arguments = [
        *_recipe_arguments(name, device, data, scratch),
        "--run-dir",
        str(scratch / "unused"),
        "--device",
        "cpu",
    ]
    if device == "cpu":
        arguments += ["--batch-size", str(_CPU_BATCHES[name]), "--micro-batch-size", str(_CPU_BATCHES[name] // 2)]
    if device == "cpu" and name == "cifar10":
        arguments += ["--lr", "0.005"]  # at the recipe's rate, the first steps on so small a batch raise the loss
    job, began = resolve(arguments), time.perf_counter()
    given = job.recipe.build(job.config)._given
    preparation = time.perf_counter() - began
    # The rivals keep no weight average and clip nothing, so Lockstep does neither.
    config = dataclasses.replace(job.config, device=device, epochs=None, time_limit=None, ema=None, clip_grad_norm=None)
    return Workload(
        name, config, given, _per_sample(name, given, job.recipe), _HAND_WRITTEN_WORKERS.get(name, 4), preparation
    )


def _recipe_arguments(name: str, device: str, data: Path | None, scratch: Path) -> list[str]:
    if name in ("nice", "cifar10"):
        return [name, *(["--data", str(next(data.glob("mnist*" if name == "nice" else "cifar*")))] if data else [])]
    if name in ("classify", "finetune"):
        return [
            name,
            "--data",
            str(_photographs(scratch / "photos", 8000 if device == "cuda" else 200)),
            "--no-pretrained",
        ]
    folder = scratch / "motion"
    if not folder.exists():
        motion_data.write_contact_set(folder, clips=1024 if device == "cuda" else 16, frames=120)
        motion_data.write_encoder(scratch / "encoder", width=512)
    return [
        "motion",
        "--stage",
        name.removeprefix("motion-"),
        "--data",
        str(folder),
        "--text-encoder",
        str(scratch / "encoder"),
    ]


def _photographs(folder: Path, count: int) -> Path:
    """JPEGs of ImageNet's usual size, in 20 classes that differ in colour."""
    chance = np.random.default_rng(0)
    tints = chance.uniform(40, 215, (20, 3))
    for number in range(0 if folder.exists() else count):
        pixels = (tints[number % 20] + chance.normal(0, 40, (75, 100, 3))).clip(0, 255).astype(np.uint8)
        (folder / f"{number % 20:02}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((500, 375)).save(folder / f"{number % 20:02}" / f"{number}.jpg", quality=90)
    return folder


def _dequantise(x: torch.Tensor) -> torch.Tensor:
    return (255 * x.flatten() + torch.rand(784)) / 256


def _per_sample(name: str, given: Arguments, recipe: lockstep.Recipe) -> torch.utils.data.Dataset:
    to_tensor = transforms.ToTensor()
    if name == "nice":
        return Pictures(given.train, transforms.Compose([to_tensor, _dequantise]), labelled=False)
    if name == "cifar10":
        augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
        normalise = transforms.Normalize(PREPROCESSING.mean, PREPROCESSING.std)
        return Pictures(given.train, transforms.Compose([*augment, to_tensor, normalise]), labelled=True)
    if name in ("classify", "finetune"):
        normalise = transforms.Normalize(Preprocessing.mean, Preprocessing.std)
        return ImageFolder(recipe.data, transforms.Compose([transforms.Resize((224, 224)), to_tensor, normalise]))
    return given.train  # the rivals get the cached captions and neighbours too

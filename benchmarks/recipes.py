"""The jobs as recipes at their full size, on real MNIST and CIFAR-10 where given, and else on generated data."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from support import motion_data, pictures

import lockstep
from lockstep.recipes.cifar10 import Cifar10
from lockstep.recipes.classify import Classify
from lockstep.recipes.finetune import Finetune
from lockstep.recipes.motion.recipe import Motion
from lockstep.recipes.nice import Nice

JOBS = ("nice", "cifar10", "classify", "finetune", "motion-map", "motion-motion", "masked-text")
_DISTINCT_CLIPS = 8


@dataclass
class MaskedText(lockstep.Recipe):
    """DistilBERT, with random weights, classifies lines of up to 128 tokens that are padded and masked."""

    defaults = {"batch_size": 32, "micro_batch_size": 32, "precision": "auto"}

    def build(self, config: lockstep.Config) -> lockstep.Trainer:
        from transformers import DistilBertConfig, DistilBertForSequenceClassification

        def step(model: Any, batch: Any) -> dict[str, torch.Tensor]:
            tokens, mask, labels = batch
            return {"loss": model(input_ids=tokens, attention_mask=mask, labels=labels).loss}

        chance = np.random.default_rng(0)
        labels = chance.integers(2, size=(16384, 1))
        mask = np.arange(128) < chance.integers(16, 129, (16384, 1))
        tokens = (chance.integers(1000, 2000, mask.shape) + 1000 * labels) * mask  # each class has its own words
        return lockstep.Trainer(
            config,
            recipe=self,
            model=lambda: DistilBertForSequenceClassification(DistilBertConfig()),
            optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True),
            step=step,
            train=lockstep.Tensors(tokens, mask.astype(np.int64), labels[:, 0]),
        )


def real_data(name: str, data: Path | None) -> Path | None:
    """Return the folder in `data` for nice or cifar10.

    Of several, the shortest name wins: cifar10 over cifar10_subset.
    """
    found = data.glob("mnist*" if name == "nice" else "cifar*") if data else ()
    return min(found, key=lambda path: len(path.name), default=None)


def recipe_for(name: str, data: Path | None, scratch: Path, large: bool) -> lockstep.Recipe:
    """Return the recipe of this name, with its data.

    Nothing is downloaded. `large` generates enough for a GPU's steady state, and otherwise for a few steps.
    """
    if name == "nice":
        # The original job, whose batch the speed targets are set for, and which earlier commits can run too.
        return Nice(data=real_data(name, data) or _once(scratch / "mnist", _random_mnist), optimizer="adam")
    if name == "cifar10":
        each = 10_000 if large else 800
        return Cifar10(data=real_data(name, data) or _once(scratch / "cifar10", pictures.cifar_binary, each))
    if name in ("classify", "finetune"):
        photographs = _once(scratch / "photographs", _photographs, 8000 if large else 200)
        if name == "classify":
            return Classify(data=photographs)
        return Finetune(data=photographs, pretrained=False, optimizer="sgd")  # the original job
    if name == "masked-text":
        return MaskedText()
    return Motion(
        stage=name.removeprefix("motion-"),
        data=_once(scratch / "clips", _clips, 1024 if large else 128),
        text_encoder=str(_once(scratch / "encoder", motion_data.write_encoder, "bert", 512)),
    )


def config_for(recipe: lockstep.Recipe, **settings: Any) -> lockstep.Config:
    """Return the recipe's own settings, but for its length."""
    endless = {"epochs": None, "steps": None, "time_limit": None}
    return lockstep.Config(**{**recipe.config_defaults(), **endless, **settings})


def _once(folder: Path, write: Any, *arguments: Any) -> Path:
    if not folder.exists():
        write(folder, *arguments)
    return folder


def _random_mnist(folder: Path) -> None:
    folder.mkdir(parents=True)
    for split, count in (("train", 60_000), ("t10k", 1000)):
        pixels = np.random.default_rng(0).integers(256, size=(count, 28, 28), dtype=np.uint8)
        (folder / f"{split}-images-idx3-ubyte").write_bytes(pictures.idx(pixels))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(pictures.idx(np.arange(count) % 10))


def _photographs(folder: Path, count: int) -> None:
    """Write JPEGs of ImageNet's usual size, in 20 classes that differ in colour."""
    chance = np.random.default_rng(0)
    tints = chance.uniform(40, 215, (20, 3))
    for number in range(count):
        pixels = (tints[number % 20] + chance.normal(0, 40, (75, 100, 3))).clip(0, 255).astype(np.uint8)
        (folder / f"{number % 20:02}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((500, 375)).save(folder / f"{number % 20:02}" / f"{number}.jpg", quality=90)


def _clips(root: Path, count: int) -> None:
    """Write a few clips over and over, as each takes half a second to generate. Two more are for validation."""
    folder = motion_data.write_contact_set(root, clips=_DISTINCT_CLIPS, frames=120) / "contact_motion"
    header, *rows = (folder / "anno.csv").read_text().splitlines(keepends=True)
    for number in range(len(rows), count + 2):
        for kind, suffix in (("motions", "npy"), ("contacts", "npz")):
            shutil.copy(
                folder / kind / f"{number % _DISTINCT_CLIPS:05}.{suffix}", folder / kind / f"{number:05}.{suffix}"
            )
        rows.append(rows[number % _DISTINCT_CLIPS])
    (folder / "anno.csv").write_text(header + "".join(rows))
    held_out = (_DISTINCT_CLIPS, _DISTINCT_CLIPS + 1)
    (root / "train.txt").write_text("".join(f"{number:06}\n" for number in range(count + 2) if number not in held_out))

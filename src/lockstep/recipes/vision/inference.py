"""Run a trained classifier over a data set or over files, on every rank."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import lockstep
from lockstep.recipes.vision import training
from lockstep.recipes.vision.preprocessing import Preprocessing
from lockstep.recipes.vision.reports import Confusion, Prediction
from lockstep.recipes.vision.transforms import Prepare


def trainer(config: lockstep.Config, model: Callable[[], nn.Module]) -> lockstep.Trainer:
    return lockstep.Trainer(config, model=model, step=training.step)


def measure(
    trainer: lockstep.Trainer, dataset: Any, classes: int, weights: Any = None
) -> tuple[dict[str, Any], Confusion]:
    """Return the step's means and the confusion matrix, from one pass."""

    def per_picture(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        x, labels = batch
        logits = model(x)
        return {**training.score(logits, labels), "label": labels, "predicted": logits.argmax(1)}

    values = trainer.predict(dataset, per_picture, weights=weights)
    confusion = Confusion(values.pop("label").numpy(), values.pop("predicted").numpy(), classes)
    scores = {name: value.double().mean().item() for name, value in values.items()}
    return scores | {"balanced_accuracy": confusion.balanced_accuracy(), "count": len(dataset)}, confusion


class Pictures(torch.utils.data.Dataset):
    """Files that are read once, so they skip the cache. A broken one gives a black picture and False."""

    def __init__(self, paths: Sequence[Path], preprocessing: Preprocessing) -> None:
        self.paths = paths
        self.preprocessing = preprocessing

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, bool]:
        try:
            return lockstep.datasets.read_image(self.paths[index], **self.preprocessing.resize), True
        except lockstep.InputError:
            return np.zeros((self.preprocessing.size, self.preprocessing.size, 3), np.uint8), False

    def problem(self, index: int) -> str:
        try:
            lockstep.datasets.read_image(self.paths[index], **self.preprocessing.resize)
        except lockstep.InputError as error:
            return str(error)
        return f"{self.paths[index]}: it could not be read the first time"


def workers_for(files: int) -> int:
    """Return the number of loader processes to decode with. A few files are not worth starting any."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores - 1, files // 256, 8)


def classify_files(
    trainer: lockstep.Trainer, paths: Sequence[Path], preprocessing: Preprocessing, classes: Sequence[str], top: int
) -> tuple[list[Prediction], list[str]]:
    """Return the likeliest classes of each readable file, and a line about each of the others."""
    pictures = Pictures(paths, preprocessing)
    prepare = Prepare(preprocessing)

    def likeliest(model: nn.Module, batch: Sequence[Tensor]) -> tuple[Tensor, ...]:
        x, readable = prepare(*batch)
        return *model(x).float().softmax(1).topk(min(top, len(classes))), readable

    chances, labels, readable = (part.tolist() for part in trainer.predict(pictures, likeliest))
    rows = [
        Prediction(path, [classes[label] for label in labels[index]], chances[index])
        for index, path in enumerate(paths)
        if readable[index]
    ]
    return rows, [pictures.problem(index) for index, good in enumerate(readable) if not good]

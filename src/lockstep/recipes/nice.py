"""NICE (Dinh, Krueger and Bengio, 2014): a normalising flow on MNIST. The model is in vision/flow.py."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import lockstep
from lockstep.recipes.vision.checks import require, require_memory, writing

# What is left unset follows from the optimizer, since neither set of values works with the other's.
_TUNED = {"init": "identity", "lr": 3e-3, "weight_decay": 1.0}
_ORIGINAL = {"init": "uniform", "lr": 1e-3, "weight_decay": 1e-5, "lr_decay": 0.995}
_TUNED_CONFIG = {"epochs": 12, "batch_size": 512, "micro_batch_size": 256}
_ORIGINAL_CONFIG = {"epochs": 1500, "batch_size": 2048, "micro_batch_size": 1024}
_WARM_UP = 0.05  # of the run


@dataclass
class Nice(lockstep.Recipe):
    """A normalising flow on MNIST, scored by log-likelihood."""

    data: Path | None = None
    """A folder with MNIST's four files. Without one, they are downloaded once."""
    lr: float | None = None  # type: ignore[assignment]
    """The learning rate. Unset, 3e-3 with adamw and otherwise 1e-3."""
    optimizer: Literal["adamw", "adam", "rmsprop"] = "adamw"
    """adam and rmsprop bring the original job's defaults: 1500 epochs at batch 2048. rmsprop diverges on less."""
    init: Literal["identity", "uniform"] | None = None
    """identity fits the first weights to the data, and learns much faster. Unset, it is for adamw only."""
    weight_decay: float | None = None
    """Unset, 1 with adamw, which decays only the couplings. Otherwise an L2 penalty of 1e-5 on every parameter."""
    lr_decay: float | None = None
    """What the rate is multiplied by after each epoch. Unset, 0.995, but with adamw it falls in a line to 0."""
    min_lr: float = 0.0
    """Where the rate stops falling."""
    width: int = 1000
    """Units in each hidden layer of a coupling."""
    depth: int = 5
    """Hidden layers in each coupling."""
    sample_every: int = 10
    """Epochs between grids of samples. The first and the last epoch have one too; 0 draws none."""

    defaults = {"precision": "auto", "graphs": True, "drop_last": True, "sync_batchnorm": False}
    may_change = ("sample_every",)

    def __post_init__(self) -> None:
        for name, value in (_TUNED if self.optimizer == "adamw" else _ORIGINAL).items():
            if getattr(self, name) is None:
                setattr(self, name, value)

    def config_defaults(self) -> Mapping[str, Any]:
        sizes = _TUNED_CONFIG if self.optimizer == "adamw" else _ORIGINAL_CONFIG
        interval = "step" if self.lr_decay is None else "epoch"
        return {**self.defaults, **sizes, "scheduler_interval": interval}

    def build(self, config: lockstep.Config) -> "lockstep.Trainer":
        from torch.optim.lr_scheduler import LambdaLR

        from lockstep.recipes.vision import flow

        require(self, "above 0", "lr", "width", "depth")
        require(self, "above 0 and at most 2", "lr_decay")
        require(self, "0 or more", "weight_decay", "min_lr", "sample_every")
        weights = 4 * self.width * (flow.PIXELS + (self.depth - 1) * self.width)
        require_memory(2 * weights, f"--width {self.width} and --depth {self.depth}")  # with their gradients
        images = lockstep.datasets.mnist(self.data)
        data = {name: split.tensors(transform=flow.dequantise) for name, split in images.items()}
        self._test = data["test"]
        settings: Any = self  # __post_init__ has filled in what was unset
        rate_factor = _rate_factor(self.lr_decay, min(self.min_lr / settings.lr, 1.0), config, len(data["train"]))

        def model() -> flow.Flow:
            made = flow.Flow(self.width, self.depth, init=settings.init)
            if self.init == "identity":
                made.start_from(flow.pixel_spread(images["train"]))
            return made

        return lockstep.Trainer(
            config,
            recipe=self,
            model=model,
            optimizer=lambda model: flow.optimizer(model, self.optimizer, settings.lr, settings.weight_decay),
            scheduler=lambda optimizer: LambdaLR(optimizer, rate_factor),
            step=flow.step,
            train=data["train"],
            val=data.get("val"),
            info={"input": "(n, 784) float32: (pixel + uniform noise) / 256", "output": "log-likelihood in nats"},
        )

    def train(self, trainer: "lockstep.Trainer") -> None:
        from lockstep.recipes.vision import flow, grids

        for progress in trainer.steps():
            epochs = progress.epoch - (not progress.epoch_end)
            due = progress.epoch_end and self.sample_every and (epochs == 1 or epochs % self.sample_every == 0)
            if due or (self.sample_every and progress.step == trainer.total_steps):
                # The same draws each time, so that the grids show the model change.
                samples = trainer.predict(lockstep.Tensors(flow.prior(64, seed=0)), flow.generate)
                trainer.log_image("samples", grids.square(samples))
        scores = trainer.evaluate(self._test, weights="best")
        trainer.log(scores, split="test")
        trainer.print(_describe("test, with the best weights", scores))

    def evaluate(
        self,
        run: lockstep.Run,
        data: Path | None = None,
        split: Literal["train", "val", "test"] = "val",
        weights: Literal["best", "ema", "last"] | None = None,
    ) -> dict[str, Any]:
        """Print the log-likelihood of one split of MNIST.

        Args:
            data: A folder with MNIST's files. Unset, the one that the run trained on.
            split: Which images to score.
            weights: Which of the run's weights. Unset, the best.
        """
        from lockstep.recipes.vision import flow

        images = lockstep.datasets.mnist(data or self.data)[split]
        trainer = lockstep.Trainer(run.config, model=lambda: self._trained(run, weights), step=flow.step)
        scores = trainer.evaluate(images.tensors(transform=flow.dequantise))
        trainer.print(_describe(split, scores))
        return scores

    def sample(
        self,
        run: lockstep.Run,
        out: Path,
        count: int = 64,
        seed: int = 0,
        temperature: float = 1.0,
        inpaint: bool = True,
        iterations: int = 300,
        data: Path | None = None,
        weights: Literal["best", "ema", "last"] | None = None,
    ) -> None:
        """Draw samples, and fill in test images behind each of eight masks.

        Args:
            out: The folder for samples.png and inpaint-MASK.png.
            count: How many samples.
            seed: Decides the samples and the random masks.
            temperature: Scales the prior's draws. Below 1, samples are cleaner and more alike.
            inpaint: Also inpaint. This reads MNIST's test images.
            iterations: Steps of gradient ascent for each inpainting.
            data: A folder with MNIST's files. Unset, the one that the run trained on.
            weights: Which of the run's weights. Unset, the best.
        """
        from lockstep.recipes.vision import flow, grids, inpainting

        require(locals(), "above 0", "count", "temperature", "iterations")
        require_memory(3 * count * flow.PIXELS, f"--count {count}")
        if not 0 <= seed < 2**32:
            raise lockstep.InputError(f"--seed is {seed}. Give 0 to {2**32 - 1}.")
        test = lockstep.datasets.mnist(data or self.data)["test"] if inpaint else None
        trainer = lockstep.Trainer(run.config, model=lambda: self._trained(run, weights), step=flow.step)
        with writing(out):
            out.mkdir(parents=True, exist_ok=True)
        draws = lockstep.Tensors(temperature * flow.prior(count, seed))
        pictures = {"samples": grids.square(trainer.predict(draws, flow.generate))}
        if test is not None:
            filled = inpainting.every_mask(trainer.model, test, iterations, seed)
            pictures |= {f"inpaint-{mask}": grids.labelled_rows(rows) for mask, rows in filled.items()}
        for name, picture in pictures.items():
            with writing(out / f"{name}.png") as path:
                picture.save(path)
            trainer.print(f"Wrote {path}")

    def export(self, run: lockstep.Run) -> tuple[Any, tuple[Any, ...]]:
        import torch

        return self._trained(run, None).eval(), (torch.rand(2, 784, generator=torch.Generator().manual_seed(0)),)

    def _trained(self, run: lockstep.Run, weights: Any) -> Any:
        from lockstep.recipes.vision import flow

        model = flow.Flow(self.width, self.depth, init=str(self.init))
        model.load_state_dict(run.weights(weights))
        return model


def _rate_factor(decay: float | None, floor: float, config: lockstep.Config, images: int) -> Callable[[int], float]:
    """Return what the rate is multiplied by, as a function of how often the scheduler has advanced."""
    from lockstep.recipes.vision import schedules

    if decay is not None:
        return lambda count: max(decay**count, floor)
    total = schedules.length(config, images)
    if not total:
        raise lockstep.InputError("The rate falls over the run's length. Give --epochs or --steps, or --lr-decay.")
    warm_up = math.ceil(_WARM_UP * total)
    return lambda count: min(1.0, (count + 1) / warm_up) * max(1 - count / total, floor)


def _describe(title: str, scores: dict[str, Any]) -> str:
    return (
        f"{title}: log-likelihood {scores['log_likelihood']:.2f} nats, "
        f"{scores['bits_per_dim']:.3f} bits/dim, on {scores['count']:,.0f} images"
    )

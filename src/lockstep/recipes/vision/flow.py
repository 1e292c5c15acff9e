"""NICE: four additive couplings and a diagonal scale, under a logistic prior."""

import itertools
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lockstep

PIXELS = 784
# How a new flow starts with init="identity". These were chosen on MNIST's validation images.
_RANDOM_SHARE = 0.3  # of torch's own first weights
_OUTPUT_UNIT = 4.0  # in standard deviations of the pixel
_FIRST_SCALE = 0.4  # likewise
_SCALE_RATE = 10  # AdamW's rate for the log-scale, as a multiple of the couplings' rate


class Flow(nn.Module):
    """`flow(x)` is log p(x) in nats, and `flow(z, inverse=True)` is the x that maps to z.

    Under autocast only the couplings' networks run in 16 bits. With 8 bits of mantissa, the sums would lose the noise
    that dequantises a pixel.

    Both values of `init` give the paper's model: they differ in where the weights start and in how they are stored.
    With "identity", call `start_from` before training.
    """

    def __init__(self, width: int = 1000, depth: int = 5, features: int = PIXELS, init: str = "uniform") -> None:
        super().__init__()
        network = _identity_network if init == "identity" else _uniform_network
        self.couplings = nn.ModuleList(network(features // 2, width, depth) for _ in range(4))
        self.log_scale = nn.Parameter(torch.zeros(features))

    @torch.no_grad()
    def start_from(self, spread: Tensor) -> None:
        """Fit the first weights to the standard deviation of each pixel."""
        self.log_scale.copy_(-(_FIRST_SCALE * spread).log())
        networks: Any = self.couplings
        for number, network in enumerate(networks):
            inputs = spread[number % 2 :: 2]
            outputs = spread[1 - number % 2 :: 2]
            # Each first unit copies one pixel. A narrow network has room only for those that vary most.
            units = torch.arange(network[0].out_features)
            pixels = inputs.argsort(descending=True, stable=True)[units % len(inputs)]
            network[0].weight[units, pixels] += 1
            network[-1].unit.copy_(_OUTPUT_UNIT * outputs)

    def forward(self, x: Tensor, inverse: bool = False) -> Tensor:
        # Sampling goes through forward too, because that is when fsdp gathers the weights.
        if inverse:
            return self.decode(x)
        z = self.encode(x)
        return self.log_determinant() - (F.softplus(z) + F.softplus(-z)).sum(1)

    def encode(self, x: Tensor) -> Tensor:
        halves = [x[:, 0::2], x[:, 1::2]]
        for number, network in enumerate(self.couplings):
            halves[1 - number % 2] = halves[1 - number % 2] + network(halves[number % 2]).to(x.dtype)
        return torch.stack(halves, 2).flatten(1) * self.log_scale.exp()

    def decode(self, z: Tensor) -> Tensor:
        h = z * (-self.log_scale).exp()
        halves = [h[:, 0::2], h[:, 1::2]]
        for number, network in reversed(list(enumerate(self.couplings))):
            halves[1 - number % 2] = halves[1 - number % 2] - network(halves[number % 2]).to(z.dtype)
        return torch.stack(halves, 2).flatten(1)

    def log_determinant(self) -> Tensor:
        """Return the log-determinant of the Jacobian of `encode`.

        An additive coupling keeps volume, so only the scale counts.
        """
        return self.log_scale.sum()


def _uniform_network(features: int, width: int, depth: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([features, *[width] * depth, features]):
        linear = nn.Linear(inputs, outputs)
        nn.init.uniform_(linear.weight, -0.01, 0.01)
        nn.init.zeros_(linear.bias)
        layers += [linear, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


class _NearIdentity(nn.Linear):
    """A linear layer that stores its difference from the identity, so that weight decay pulls it toward that."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + x


class _InUnits(nn.Linear):
    """A linear layer with a fixed unit for each output.

    Adam moves all weights about equally far. A pixel at the border varies 400 times less than one in the middle, and
    would be swamped by the steps that the middle needs.
    """

    unit: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.register_buffer("unit", torch.ones(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.unit


def _identity_network(features: int, width: int, depth: int) -> nn.Sequential:
    """Build a network whose hidden layers pass the pixels on from the first step, and whose output starts at 0."""
    layers: list[nn.Module] = []
    for linear in [nn.Linear(features, width), *(_NearIdentity(width, width) for _ in range(depth - 1))]:
        with torch.no_grad():
            linear.weight *= _RANDOM_SHARE
        nn.init.zeros_(linear.bias)
        layers += [linear, nn.ReLU(inplace=True)]
    last = _InUnits(width, features)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(*layers, last)


def pixel_spread(images: "lockstep.datasets.Images") -> Tensor:
    """Return the standard deviation of each pixel, as `dequantise` gives them."""
    pixels = np.stack([images[index][0].ravel() for index in range(len(images))])
    # Sums of whole numbers are exact, so they do not depend on the machine.
    mean = pixels.sum(0, np.int64) / len(pixels)
    mean_square = np.square(pixels, dtype=np.uint16).sum(0, np.int64) / len(pixels)
    variance_of_noise = 1 / 12
    return torch.from_numpy(np.sqrt(mean_square - mean**2 + variance_of_noise) / 256).float()


def dequantise(pixels: Tensor, labels: Tensor) -> Tensor:
    """Turn uint8 (n, 28, 28, 1) into (n, 784) in [0, 1), with noise.

    Without fresh noise, in evaluation too, the density has no bound.
    """
    x = pixels.flatten(1).float()
    return (x + torch.rand_like(x)) / 256


def step(model: nn.Module, x: Tensor) -> dict[str, Tensor]:
    log_p = model(x)
    bits = (PIXELS * math.log(256) - log_p) / (PIXELS * math.log(2))
    return {"loss": -log_p, "log_likelihood": log_p, "bits_per_dim": bits}


def optimizer(model: Any, name: str, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    if name == "adamw":
        # Adam moves a weight by about one rate a step, and the log-scales have much further to go than the rest.
        scale = {"params": [model.log_scale], "lr": _SCALE_RATE * lr, "weight_decay": 0.0}
        groups = [{"params": model.couplings.parameters()}, scale]
        return torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), weight_decay=weight_decay, fused=True)
    if name == "rmsprop":
        return torch.optim.RMSprop(model.parameters(), lr, momentum=1e-8, weight_decay=weight_decay, foreach=True)
    return torch.optim.Adam(model.parameters(), lr, eps=1e-4, weight_decay=weight_decay, fused=True)


def prior(count: int, seed: int) -> Tensor:
    """Return logistic draws, from a generator of their own."""
    return torch.rand(count, PIXELS, generator=torch.Generator().manual_seed(seed)).logit(eps=1e-7)


def generate(model: nn.Module, batch: tuple[Tensor]) -> Tensor:
    return to_pixels(model(batch[0], inverse=True))


def to_pixels(x: Tensor) -> Tensor:
    return (256 * x).nan_to_num().floor().clamp(0, 255).to(torch.uint8).view(-1, 28, 28)

"""NICE: four additive couplings and a diagonal scale, under a logistic prior."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PIXELS = 784


class Flow(nn.Module):
    """`flow(x)` is log p(x) in nats, and `flow(z, inverse=True)` is the x that maps to z.

    Under autocast only the couplings' networks run in 16 bits. With 8 bits of mantissa, the sums would lose the noise
    that dequantises a pixel.
    """

    def __init__(self, width: int = 1000, depth: int = 5, features: int = PIXELS) -> None:
        super().__init__()
        self.couplings = nn.ModuleList(_network(features // 2, width, depth) for _ in range(4))
        self.log_scale = nn.Parameter(torch.zeros(features))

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
        """Of the Jacobian of `encode`. An additive coupling keeps volume, so only the scale counts."""
        return self.log_scale.sum()


def _network(features: int, width: int, depth: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([features, *[width] * depth, features]):
        linear = nn.Linear(inputs, outputs)
        nn.init.uniform_(linear.weight, -0.01, 0.01)
        nn.init.zeros_(linear.bias)
        layers += [linear, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


def dequantise(pixels: Tensor, labels: Tensor) -> Tensor:
    """uint8 (n, 28, 28, 1) to (n, 784) in [0, 1). Without fresh noise, in evaluation too, the density has no bound."""
    x = pixels.flatten(1).float()
    return (x + torch.rand_like(x)) / 256


def step(model: nn.Module, x: Tensor) -> dict[str, Tensor]:
    log_p = model(x)
    bits = (PIXELS * math.log(256) - log_p) / (PIXELS * math.log(2))
    return {"loss": -log_p, "log_likelihood": log_p, "bits_per_dim": bits}


def optimizer(model: nn.Module, name: str, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    if name == "rmsprop":
        return torch.optim.RMSprop(model.parameters(), lr, momentum=1e-8, weight_decay=weight_decay, foreach=True)
    return torch.optim.Adam(model.parameters(), lr, eps=1e-4, weight_decay=weight_decay, fused=True)


def prior(count: int, seed: int) -> Tensor:
    """Logistic draws, from a generator of their own."""
    return torch.rand(count, PIXELS, generator=torch.Generator().manual_seed(seed)).logit(eps=1e-7)


def generate(model: nn.Module, batch: tuple[Tensor]) -> Tensor:
    return to_pixels(model(batch[0], inverse=True))


def to_pixels(x: Tensor) -> Tensor:
    return (256 * x).nan_to_num().floor().clamp(0, 255).to(torch.uint8).view(-1, 28, 28)

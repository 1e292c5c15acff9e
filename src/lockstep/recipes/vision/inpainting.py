"""Fill in hidden pixels by climbing a flow's log-likelihood."""

import torch
from torch import Tensor, nn

import lockstep
from lockstep.recipes.vision.flow import to_pixels

_PICTURES = 10
_HIDDEN_SHADE = 128
_NOISE = 0.1


def masks(generator: torch.Generator) -> dict[str, Tensor]:
    """The paper's eight masks over 784 pixels. Each is named for what it hides, and is True there."""
    index = torch.arange(784)
    row, column = index // 28, index % 28
    return {
        "top": row < 14,
        "bottom": row >= 14,
        "left": column < 14,
        "right": column >= 14,
        "odd": index % 2 == 1,
        "even": index % 2 == 0,
        "random-75": torch.randperm(784, generator=generator) < 0.75 * 784,
        "random-90": torch.randperm(784, generator=generator) < 0.9 * 784,
    }


def inpaint(model: nn.Module, x: Tensor, hidden: Tensor, iterations: int, generator: torch.Generator) -> Tensor:
    x = torch.where(hidden, torch.rand(x.shape, generator=generator).to(x.device), x)
    for i in range(iterations):
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
        noise = torch.randn(x.shape, generator=generator).to(x.device)
        # A trained flow's gradients reach the hundreds. Unclipped, each step would throw a pixel from 0 to 1 and back.
        moved = x + 10 / (100 + i) * (gradient.clamp(-1, 1) + _NOISE * noise)
        x = torch.where(hidden, moved.clamp(0, 1), x).detach()
    return x


def every_mask(
    model: nn.Module, images: "lockstep.datasets.Images", iterations: int, seed: int
) -> dict[str, dict[str, Tensor]]:
    """For each mask, three rows of pictures: the originals, what the model saw, and what it made of that."""
    generator = torch.Generator().manual_seed(seed)
    device = next(model.parameters()).device
    chosen = torch.randperm(len(images), generator=generator)[:_PICTURES].tolist()
    originals = torch.stack([torch.from_numpy(images[index][0][..., 0]) for index in chosen])
    named = masks(generator)
    hidden = torch.stack(list(named.values())).repeat_interleave(len(chosen), 0)  # all masks in one batch
    x = (originals.flatten(1).repeat(len(named), 1) + 0.5) / 256
    filled = to_pixels(inpaint(model.eval(), x.to(device), hidden.to(device), iterations, generator)).cpu()
    return {
        name: {
            "original": originals,
            "masked": originals.masked_fill(mask.view(28, 28), _HIDDEN_SHADE),
            "inpainted": result,
        }
        for (name, mask), result in zip(named.items(), filled.split(len(chosen)), strict=True)
    }

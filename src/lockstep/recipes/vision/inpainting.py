"""Fill in hidden pixels by climbing a flow's log-likelihood."""

import torch
from torch import Tensor, nn

import lockstep
from lockstep.recipes.vision.flow import to_pixels

_PICTURES = 10
_HIDDEN_SHADE = 128
_FIRST_RATE = 0.2


def masks(generator: torch.Generator) -> dict[str, Tensor]:
    """Return the paper's eight masks over 784 pixels. Each is named for what it hides, and is True there."""
    index = torch.arange(784)
    row = index // 28
    column = index % 28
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
    """Start the hidden pixels at random, and move them to where the image is likeliest."""
    filled = torch.where(hidden, torch.rand(x.shape, generator=generator).to(x.device), x)
    # A trained flow's gradients range from units to hundreds, so no one size of plain step suits every pixel.
    optimizer = torch.optim.Adam([filled], betas=(0.9, 0.9), maximize=True)
    for done in range(iterations):
        optimizer.param_groups[0]["lr"] = _FIRST_RATE * (1 - done / iterations)
        with torch.enable_grad():
            pixels = filled.detach().requires_grad_()
            (filled.grad,) = torch.autograd.grad(model(pixels).sum(), pixels)
        optimizer.step()
        filled.copy_(torch.where(hidden, filled.clamp(0, 1), x))
    return filled


def every_mask(
    model: nn.Module, images: "lockstep.datasets.Images", iterations: int, seed: int
) -> dict[str, dict[str, Tensor]]:
    """Return three rows of pictures for each mask: the originals, what the model saw, and what it made of that."""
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

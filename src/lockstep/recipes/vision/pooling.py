"""Adaptive average pooling whose backward is deterministic on a GPU, which torch's own is not."""

import torch
from torch import Tensor, nn


class WindowMeans(nn.Module):
    """`nn.AdaptiveAvgPool2d`, as slices and means. For VGG at 224 pixels it does nothing."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        for dim, count in zip((2, 3), self.size, strict=True):
            length = x.shape[dim]
            if length != count:
                windows = [(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
                x = torch.stack([x.narrow(dim, start, end - start).mean(dim) for start, end in windows], dim)
        return x


def make_pooling_deterministic(model: nn.Module) -> nn.Module:
    for name, module in list(model.named_modules()):
        if type(module) is nn.AdaptiveAvgPool2d:
            given = module.output_size
            height, width = given if isinstance(given, tuple | list) else (given, given)
            if height and width and (height, width) != (1, 1):  # torch takes a plain mean for 1 x 1
                model.set_submodule(name, WindowMeans((height, width)))
    return model

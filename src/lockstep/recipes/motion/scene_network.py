"""The frozen U-Net of point transformer blocks that gives each point of a coloured scene its features."""

from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from lockstep.recipes.motion.point_transformer import Block, Down, NormReLU, gather, neighbourhoods
from lockstep.recipes.motion.sizes import STRIDE, Size, neighbour_tables

FEATURES = 32
_WIDTHS = (FEATURES, 64, 128, 256, 512)
_BLOCKS = (1, 2, 3, 5, 2)
_NEIGHBOURS = 16


def _nearest(xyz: Tensor, count: int, among: int, k: int) -> tuple[Tensor, Tensor]:
    """Compute what `neighbourhoods` gives, for the few tables that the cache lacks."""
    # One example at a time bounds the memory. In float32, cdist's product loses the order of near points.
    tables = [
        torch.cdist(cloud[:count], cloud[:among]).topk(k, largest=False).indices + example * among
        for example, cloud in enumerate(xyz.double())
    ]
    table = torch.stack(tables)
    return gather(xyz[:, :among], table) - xyz[:, :count, None], table


class Up(nn.Module):
    """Adds to each point the features of its three nearest coarser points, weighted by inverse distance."""

    def __init__(self, width: int, coarse_width: int) -> None:
        super().__init__()
        # This branch takes the level's own points. Its name is a key in saved weights, so it cannot change.
        self.own = nn.Sequential(nn.Linear(width, width), NormReLU(width))
        self.coarse = nn.Sequential(nn.Linear(coarse_width, width), NormReLU(width))

    def forward(self, xyz: Tensor, x: Tensor, coarse: Tensor) -> Tensor:
        offsets, table = _nearest(xyz, x.shape[1], coarse.shape[1], 3)
        weights = 1 / (offsets.norm(dim=-1, keepdim=True) + 1e-8)
        return self.own(x) + (gather(self.coarse(coarse), table) * weights / weights.sum(2, keepdim=True)).sum(2)


class Top(nn.Module):
    """The coarsest level has nothing above it, so each point reads the mean of all."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.own = nn.Sequential(nn.Linear(2 * width, width), NormReLU(width))
        self.coarse = nn.Sequential(nn.Linear(width, width), nn.ReLU())

    def forward(self, xyz: Tensor, x: Tensor, coarse: Tensor) -> Tensor:
        return self.own(torch.cat([x, self.coarse(coarse.mean(1, keepdim=True)).expand_as(x)], -1))


class SceneNetwork(nn.Module):
    """`black` and `white` give the scale of the points' colours."""

    def __init__(self, size: Size, black: float, white: float) -> None:
        super().__init__()
        self.tables = neighbour_tables(size)
        self.black = black
        self.white = white
        self.first = nn.Sequential(nn.Linear(6, FEATURES, bias=False), NormReLU(FEATURES))
        self.down = nn.ModuleList(Down(*widths) for widths in pairwise(_WIDTHS))
        self.encoders = nn.ModuleList(
            nn.ModuleList(Block(width) for _ in range(count)) for width, count in zip(_WIDTHS, _BLOCKS, strict=True)
        )
        self.up = nn.ModuleList([*(Up(*widths) for widths in pairwise(_WIDTHS)), Top(_WIDTHS[-1])])
        self.decoders = nn.ModuleList(Block(width) for width in _WIDTHS)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # its BatchNorm statistics are frozen too

    def forward(self, points: Tensor, neighbours: Tensor) -> Tensor:
        """Return features (batch, points, 32) from xyz and colours (batch, points, 6)."""
        xyz = points[..., :3]
        above = self.tables[-1][0]
        near = list(neighbourhoods(xyz, neighbours, self.tables))
        near += [_nearest(xyz, above // STRIDE, among, _NEIGHBOURS) for among in (above, above // STRIDE)]
        within = near[0::2]
        between = near[1::2]

        x = self.first(torch.cat([xyz, (points[..., 3:] - self.black) / (self.white - self.black)], -1))
        skips = []
        for level, blocks in enumerate(self.encoders):
            if level:
                x = self.down[level - 1](x, *between[level - 1])
            for block in blocks.children():
                x = block(x, *within[level])
            skips.append(x)
        for level in reversed(range(len(skips))):
            x = self.decoders[level](self.up[level](xyz, skips[level], x), *within[level])
        return x

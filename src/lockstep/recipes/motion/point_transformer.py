"""The map encoder: a point transformer in plain PyTorch, over points ordered and linked by `points.py`."""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.recipes.motion.sizes import Size, neighbour_tables
from lockstep.recipes.motion.skeleton import MAP_JOINTS

_GROUPS = 8


def gather(values: Tensor, table: Tensor) -> Tensor:
    """Return the rows of `values` (batch, points, width) that `table` (batch, askers, k) names.

    The table's entries count through the whole batch.
    """
    # An embedding's backward is deterministic on a GPU and never waits for the host. A gather's needs atomic adds.
    return F.embedding(table, values.flatten(0, 1))


def neighbourhoods(
    xyz: Tensor, neighbours: Tensor, shapes: list[tuple[int, int, int]]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the offsets to each point's neighbours, and their rows for `gather`, for each of `neighbour_tables`."""
    example = torch.arange(len(xyz), device=xyz.device).view(-1, 1, 1)
    tables = neighbours.split([count * k for count, _, k in shapes], 1)
    for flat, (count, among, k) in zip(tables, shapes, strict=True):
        table = flat.unflatten(1, (count, k)).long() + example * among
        yield gather(xyz[:, :among], table) - xyz[:, :count, None], table


class NormReLU(nn.BatchNorm1d):
    """BatchNorm over the last dimension, then ReLU."""

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(super().forward(x.flatten(0, -2))).view(x.shape)


class Down(nn.Module):
    """Keeps the first points, each with the maximum over its neighbours."""

    def __init__(self, source_width: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3 + source_width, width, bias=False), NormReLU(width))

    def forward(self, x: Tensor, offsets: Tensor, table: Tensor) -> Tensor:
        return self.layers(torch.cat([offsets.to(x.dtype), gather(x, table)], -1)).amax(2)


class Block(nn.Module):
    """A residual block around vector attention over each point's neighbours."""

    def __init__(self, width: int) -> None:
        super().__init__()
        shared = width // _GROUPS
        self.before = nn.Sequential(nn.Linear(width, width, bias=False), NormReLU(width))
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.position = nn.Sequential(nn.Linear(3, 3), NormReLU(3), nn.Linear(3, width))
        self.weigh = nn.Sequential(
            NormReLU(width), nn.Linear(width, shared), NormReLU(shared), nn.Linear(shared, shared)
        )
        self.after = nn.Sequential(NormReLU(width), nn.Linear(width, width, bias=False))
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x: Tensor, offsets: Tensor, table: Tensor) -> Tensor:
        inner = self.before(x)
        key, value = gather(self.key_value(inner), table).chunk(2, -1)  # (batch, points, k, width)
        position = self.position(offsets)
        weights = self.weigh(key - self.query(inner).unsqueeze(2) + position).softmax(2).to(value.dtype)
        read = ((value + position).unflatten(-1, (_GROUPS, -1)) * weights.unsqueeze(3)).sum(2).flatten(2)
        return F.relu(x + self.norm(self.after(read).flatten(0, 1)).view(x.shape))


class PointTransformer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        widths = size.level_widths
        self.tables = neighbour_tables(size)
        self.first = nn.Sequential(nn.Linear(3 + len(MAP_JOINTS), widths[0], bias=False), NormReLU(widths[0]))
        self.layers = nn.ModuleList([Block(widths[0])])
        for source_width, width in pairwise(widths):
            self.layers.extend([Down(source_width, width), Block(width)])

    def forward(self, xyz: Tensor, affordance: Tensor, neighbours: Tensor) -> Tensor:
        """Return one token for every 64 points, (batch, points / 64, width)."""
        x = self.first(torch.cat([xyz, affordance], -1))
        for layer, (offsets, table) in zip(self.layers, neighbourhoods(xyz, neighbours, self.tables), strict=True):
            x = layer(x, offsets, table)
        return x

"""The dimensions of both models. This module does not import torch."""

from dataclasses import dataclass

FRAMES = 196
"""The longest motion that a model sees or makes."""
STRIDE = 4
"""Each level of the map encoder keeps one point in this many."""


@dataclass(frozen=True)
class Size:
    """`points` is per scene. The map encoder has one level for each of `level_widths`."""

    points: int
    heads: int
    dropout: float
    # The map model.
    point_width: int
    latent_width: int
    map_time_width: int
    octaves: int  # sines of each coordinate, which let a narrow model draw a sharp map
    # The motion model.
    level_widths: tuple[int, ...]
    level_neighbours: tuple[int, ...]
    width: int
    layers: int
    frames_per_token: int
    pre_norm: bool
    signal_scale: float  # see Diffusion


SIZES = {
    "full": Size(
        points=8192,
        heads=8,
        dropout=0.1,
        point_width=256,
        latent_width=512,
        map_time_width=128,
        octaves=0,
        level_widths=(32, 64, 128, 256),
        level_neighbours=(8, 16, 16, 16),
        width=512,
        layers=5,
        frames_per_token=1,
        pre_norm=False,
        signal_scale=1.0,
    ),
    "tiny": Size(
        points=256,
        heads=4,
        dropout=0.0,
        point_width=64,
        latent_width=64,
        map_time_width=32,
        octaves=3,
        level_widths=(8, 16, 32, 64),
        level_neighbours=(4, 4, 4, 4),
        width=128,
        layers=4,
        frames_per_token=4,
        pre_norm=True,
        signal_scale=0.3,
    ),
}


def neighbour_tables(size: Size) -> list[tuple[int, int, int]]:
    """Return the shape of every table of neighbours, in the order that the encoder uses them.

    A shape is (points that ask, points that answer, neighbours each).
    """
    tables = []
    for level, neighbours in enumerate(size.level_neighbours):
        count = size.points // STRIDE**level
        if level:
            tables.append((count, count * STRIDE, neighbours))
        tables.append((count, count, neighbours))
    return tables

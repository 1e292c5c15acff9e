"""The network of the first stage: two latent tokens read the scene's points, and the points read them back."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.recipes.motion.embeddings import TimeEmbedding
from lockstep.recipes.motion.sizes import Size
from lockstep.recipes.motion.skeleton import MAP_JOINTS


class AttentionLayer(nn.Module):
    """Pre-norm attention, then a feed-forward that does not widen. With no `source_width` it attends to itself."""

    def __init__(self, size: Size, width: int, source_width: int | None = None) -> None:
        super().__init__()
        self.heads = size.heads
        self.dropout = size.dropout
        self.norm = nn.LayerNorm(width)
        self.source_norm = nn.LayerNorm(source_width) if source_width else None
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(source_width or width, 2 * width)
        self.out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)
        )

    def forward(self, x: Tensor, source: Tensor | None = None) -> Tensor:
        normed = self.norm(x)
        key, value = self.key_value(self.source_norm(source) if self.source_norm else normed).chunk(2, -1)
        query, key, value = (
            t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in (self.query(normed), key, value)
        )
        read = F.scaled_dot_product_attention(query, key, value, dropout_p=self.dropout if self.training else 0.0)
        x = x + self.out(read.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Perceiver(nn.Module):
    frequencies: Tensor

    def __init__(self, size: Size, timesteps: int, text_width: int, scene_features: int) -> None:
        super().__init__()
        point = size.point_width
        latent = size.latent_width
        self.register_buffer("frequencies", 2.0 ** (torch.arange(size.octaves) - 1), persistent=False)
        self.point_in = nn.Linear(len(MAP_JOINTS) + 3 + scene_features + 6 * size.octaves, point)
        self.text_in = nn.Linear(text_width, latent)
        self.time_in = nn.Sequential(
            TimeEmbedding(timesteps, size.map_time_width), nn.Linear(size.map_time_width, latent)
        )
        self.encode = AttentionLayer(size, latent, point)
        self.process = nn.Sequential(AttentionLayer(size, latent), AttentionLayer(size, latent))
        self.point_query = nn.Linear(point, point)
        self.decode = AttentionLayer(size, point, latent)
        self.out = nn.Linear(point, len(MAP_JOINTS))

    def forward(self, noisy: Tensor, time: Tensor, text: Tensor, points: Tensor) -> Tensor:
        """Return the clean map (batch, points, 6) from a noisy one. `points` is xyz, then any scene features."""
        angles = (points[..., :3, None] * self.frequencies).flatten(2)
        features = self.point_in(torch.cat([noisy, points, angles.sin(), angles.cos()], -1))
        latents = torch.stack([self.text_in(text), self.time_in(time)], 1)  # (batch, 2, latent)
        latents = self.process(self.encode(latents, features))
        return self.out(self.decode(self.point_query(features), latents))

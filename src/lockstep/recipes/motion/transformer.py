"""The network of the second stage: a transformer over [time, text, map tokens, frames]."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.recipes.motion.embeddings import TimeEmbedding, sinusoids
from lockstep.recipes.motion.point_transformer import PointTransformer
from lockstep.recipes.motion.sizes import FRAMES, Size


class Conditions(NamedTuple):
    """The text and map tokens (batch, tokens, width), and which are hidden. They hold for every denoising step."""

    tokens: Tensor
    hidden: Tensor


class MotionTransformer(nn.Module):
    positions: Tensor

    def __init__(
        self,
        size: Size,
        timesteps: int,
        text_width: int,
        motion_width: int,
        drop_by: str,
        time_width: int | None = None,
    ) -> None:
        super().__init__()
        width = size.width
        self.frames_per_token = size.frames_per_token
        self.drop_by = drop_by
        self.map_encoder = PointTransformer(size)
        self.time_in = TimeEmbedding(timesteps, width, time_width)
        self.text_in = nn.Linear(text_width, width)
        self.map_in = nn.Linear(size.level_widths[-1], width)
        self.motion_in = nn.Linear(motion_width * size.frames_per_token, width)
        map_tokens = self.map_encoder.tables[-1][0]
        self.register_buffer("positions", sinusoids(2 + map_tokens + FRAMES, width), persistent=False)
        self.dropout = nn.Dropout(size.dropout)
        # Not nn.TransformerEncoder: it starts every layer from equal weights, and reads the padding mask on the host.
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, size.heads, 2 * width, size.dropout, "gelu", batch_first=True, norm_first=size.pre_norm
            )
            for _ in range(size.layers)
        )
        # Without it a pre-norm stack passes its input on unbounded, and a long chain of denoising steps blows up.
        self.norm = nn.LayerNorm(width) if size.pre_norm else nn.Identity()
        self.out = nn.Linear(width, motion_width * size.frames_per_token)

    def conditions(self, text: Tensor, map_tokens: Tensor, no_text: Tensor, no_map: Tensor) -> Conditions:
        """Return what the denoiser is conditioned on. `no_text` and `no_map` (batch,) say which examples go without."""
        hidden = torch.cat([no_text[:, None], no_map[:, None].expand(-1, map_tokens.shape[1])], 1)
        text = text.masked_fill(no_text[:, None], 0)
        map_tokens = map_tokens.masked_fill(no_map[:, None, None], 0)
        tokens = torch.cat([self.text_in(text).unsqueeze(1), self.map_in(map_tokens)], 1)
        return Conditions(tokens, hidden if self.drop_by == "mask" else torch.zeros_like(hidden))

    def forward(self, noisy: Tensor, time: Tensor, padding: Tensor, conditions: Conditions) -> Tensor:
        """Return the clean motion (batch, frames, columns) from a noisy one.

        `padding` is True where there is no frame.
        """
        batch, frames, columns = noisy.shape
        group = self.frames_per_token
        # Zeroed as well as masked, as a token may hold both real and padded frames.
        grouped = F.pad(noisy.masked_fill(padding[..., None], 0), (0, 0, 0, -frames % group))
        motion = self.motion_in(grouped.reshape(batch, -1, group * columns))
        x = torch.cat([self.time_in(time).unsqueeze(1), conditions.tokens, motion], 1)
        hidden = torch.cat([padding.new_zeros(batch, 1), conditions.hidden, padding[:, ::group]], 1)
        x = self.dropout(x + self.positions[: x.shape[1]])
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=hidden)
        return self.out(self.norm(x[:, -motion.shape[1] :])).reshape(batch, -1, columns)[:, :frames]

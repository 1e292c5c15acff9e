"""The two stages as modules. Called on a batch, each gives its loss for every example; `generate` samples."""

import torch
from torch import Tensor, nn

from lockstep.recipes.motion.diffusion import Diffusion, Sampler
from lockstep.recipes.motion.embeddings import Normaliser
from lockstep.recipes.motion.perceiver import Perceiver
from lockstep.recipes.motion.scene_network import FEATURES, SceneNetwork
from lockstep.recipes.motion.sizes import Size
from lockstep.recipes.motion.skeleton import MAP_JOINTS
from lockstep.recipes.motion.transformer import MotionTransformer


def step(model: nn.Module, batch: tuple[Tensor, ...]) -> dict[str, Tensor]:
    """Run the training step of either stage."""
    return {"loss": model(*batch)}


class MapModel(nn.Module):
    """Scene points and text -> affordance map. Only a `scene_network` needs the points' neighbours."""

    def __init__(
        self,
        size: Size,
        *,
        timesteps: int,
        text_width: int,
        scene_features: int = 0,
        scene_network: SceneNetwork | None = None,
    ) -> None:
        super().__init__()
        self.text_scale = Normaliser(text_width)
        self.scale = Normaliser(len(MAP_JOINTS))
        self.diffusion = Diffusion(timesteps)
        self.network = Perceiver(size, timesteps, text_width, FEATURES if scene_network else scene_features)
        self.scene_network = scene_network

    def forward(self, text: Tensor, points: Tensor, affordance: Tensor, neighbours: Tensor | None = None) -> Tensor:
        points = self._with_features(points, neighbours)
        clean = self.scale(affordance)
        noisy, time = self.diffusion(clean)
        return (self.network(noisy, time, self.text_scale(text), points).float() - clean).square().mean((1, 2))

    @torch.no_grad()
    def generate(
        self,
        text: Tensor,
        points: Tensor,
        sampler: Sampler,
        generator: torch.Generator | None = None,
        neighbours: Tensor | None = None,
    ) -> Tensor:
        """Return maps (batch, points, 6) from 0 to 1."""
        text = self.text_scale(text)
        points = self._with_features(points, neighbours)
        shape = (*points.shape[:2], len(MAP_JOINTS))
        maps = self.diffusion.sample(lambda x, time: self.network(x, time, text, points), shape, sampler, generator)
        return self.scale.undo(maps).clamp(0, 1)

    def _with_features(self, points: Tensor, neighbours: Tensor | None) -> Tensor:
        if self.scene_network is None:
            return points
        return torch.cat([points[..., :3], self.scene_network(points, neighbours).float()], -1)


class MotionModel(nn.Module):
    """Scene points, map and text -> motion."""

    def __init__(
        self,
        size: Size,
        *,
        timesteps: int,
        text_width: int,
        motion_width: int,
        drop_text: float = 0.1,
        drop_map: float = 0.1,
        drop_by: str = "erase",
        time_width: int | None = None,
    ) -> None:
        super().__init__()
        self.drop_text = drop_text
        self.drop_map = drop_map
        self.text_scale = Normaliser(text_width)
        self.scale = Normaliser(motion_width)
        self.diffusion = Diffusion(timesteps, size.signal_scale)
        self.network = MotionTransformer(size, timesteps, text_width, motion_width, drop_by, time_width)

    def forward(
        self, text: Tensor, points: Tensor, affordance: Tensor, neighbours: Tensor, motion: Tensor, padding: Tensor
    ) -> Tensor:
        draws = torch.rand(2, len(text), device=text.device) if self.training else text.new_ones(2, len(text))
        map_tokens = self.network.map_encoder(points[..., :3], affordance, neighbours)
        conditions = self.network.conditions(
            self.text_scale(text), map_tokens, draws[0] < self.drop_text, draws[1] < self.drop_map
        )
        clean = self.scale(motion).masked_fill(padding[..., None], 0)
        noisy, time = self.diffusion(clean)
        errors = (self.network(noisy, time, padding, conditions).float() - clean).square().mean(2)
        return errors.masked_fill(padding, 0).sum(1) / (~padding).sum(1)

    @torch.no_grad()
    def generate(
        self,
        text: Tensor,
        points: Tensor,
        affordance: Tensor,
        neighbours: Tensor,
        padding: Tensor,
        sampler: Sampler,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return motions (batch, frames, columns), not normalised."""
        text = self.text_scale(text)
        keep = padding.new_zeros(len(text))
        map_tokens = self.network.map_encoder(points[..., :3], affordance, neighbours)
        with_text = self.network.conditions(text, map_tokens, keep, keep)
        without_text = self.network.conditions(text, map_tokens, ~keep, keep)

        def denoise(x: Tensor, time: Tensor) -> Tensor:
            clean = self.network(x, time, padding, with_text)
            if sampler.guidance == 1:
                return clean
            return torch.lerp(self.network(x, time, padding, without_text), clean, sampler.guidance)

        return self.scale.undo(
            self.diffusion.sample(denoise, (*padding.shape, len(self.scale.mean)), sampler, generator)
        )

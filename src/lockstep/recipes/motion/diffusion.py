"""Adding noise and taking it away, with the schedulers of `diffusers`. The networks predict the clean sample."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.schedulers.scheduling_ddim import DDIMScheduler
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler
from torch import Tensor, nn

_COSINE: dict[str, Any] = {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "sample", "clip_sample": False}


@dataclass(frozen=True)
class Sampler:
    """DDPM through every timestep, or DDIM through at most `ddim_steps` of them."""

    ddim_steps: int | None = None
    guidance: float = 1.0


class Diffusion(nn.Module):
    """A `signal_scale` under 1 shrinks the sample against the noise. Frames repeat each other, so a motion's outline is
    settled in the noisiest timesteps; this gives a short run more of those."""

    signal: Tensor
    noise: Tensor

    def __init__(self, timesteps: int, signal_scale: float = 1.0) -> None:
        super().__init__()
        self.timesteps = timesteps
        self.signal_scale = signal_scale
        # The scheduler's own add_noise copies its table to the device in every call, which a CUDA graph cannot hold.
        kept = self.scheduler().alphas_cumprod
        self.register_buffer("signal", kept.sqrt() * signal_scale, persistent=False)
        self.register_buffer("noise", (1 - kept).sqrt(), persistent=False)

    def scheduler(self, ddim_steps: int | None = None) -> Any:
        if ddim_steps is None:
            return DDPMScheduler(self.timesteps, variance_type="fixed_small", **_COSINE)
        # DDIMScheduler steps down by timesteps // steps whatever the spacing, so only a divisor lands on its own
        # list. "trailing" starts that list at pure noise.
        steps = max(count for count in range(1, min(ddim_steps, self.timesteps) + 1) if self.timesteps % count == 0)
        scheduler: Any = DDIMScheduler(self.timesteps, timestep_spacing="trailing", **_COSINE)
        scheduler.set_timesteps(steps)
        return scheduler

    def forward(self, clean: Tensor) -> tuple[Tensor, Tensor]:
        """Return a batch (batch, rows, columns) with noise added, and the random timestep of each example."""
        time = torch.randint(self.timesteps, (len(clean),), device=clean.device)
        return self.signal[time, None, None] * clean + self.noise[time, None, None] * torch.randn_like(clean), time

    @torch.no_grad()
    def sample(
        self,
        denoise: Callable[[Tensor, Tensor], Tensor],
        shape: tuple[int, ...],
        sampler: Sampler,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        scheduler = self.scheduler(sampler.ddim_steps)
        device = self.signal.device
        x = torch.randn(shape, generator=generator, device=device)
        for time in scheduler.timesteps.tolist():
            clean = denoise(x, torch.full(shape[:1], time, device=device)).float()
            x = scheduler.step(clean * self.signal_scale, time, x, generator=generator).prev_sample
        return x / self.signal_scale

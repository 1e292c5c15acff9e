"""The weights that are validated and published, where those are not the ones that training works on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep import compat
from lockstep.optim.optimizers import parameters_of
from lockstep.run.codec import PerParameter


def warmed_up(decay: float, updates: int) -> float:
    """Return the decay for the update with this number, from 1.

    At a constant 0.999, the random first weights would still be 82% of the average after 200 steps. So the average
    starts over the last two updates, and then spans about the last tenth of the run until it reaches `decay`.
    """
    return min(decay, max(0.5, (1 + updates) / (10 + updates)))


class MovingAverage:
    """Of the parameters that optimizers hold. One that several phases train moves with the first of them."""

    def __init__(self, decay: float | None, names: dict[nn.Parameter, str], warms_up: bool) -> None:
        self._decay = decay
        self._names = names
        self._warms_up = warms_up
        self._decay_now = decay or 0.0
        self._decay_on_device: torch.Tensor | None = None
        self.began = 0
        """The step at which the average began. It is later than 0 in a branch whose parent had none."""
        self.tensors: dict[nn.Parameter, torch.Tensor] = {}
        self._last: list[torch.Tensor] | None = None  # while the model holds the average

    def take_in(self, parameters: Sequence[nn.Parameter]) -> list[nn.Parameter]:
        """Start averaging those that are new, and return them."""
        new = [parameter for parameter in parameters if self._decay and parameter not in self.tensors]
        for p in new:  # in 16 bits, a thousandth of a difference would round to nothing
            self.tensors[p] = p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True)
        return new

    def set_step(self, step: int, every: int, device: torch.device | None) -> None:
        """Choose the decay for the next update. Given a device, keep it there, since a graph would freeze a float."""
        if not self._decay or not self._warms_up:
            return
        decay = warmed_up(self._decay, updates=(step + 1) // every - self.began // every)
        if device is not None:
            if self._decay_on_device is None:
                self._decay_on_device = torch.full((), decay, dtype=torch.float32, device=device)
            elif decay != self._decay_now:
                self._decay_on_device.fill_(decay)
        self._decay_now = decay

    def move(self, parameters: Sequence[nn.Parameter], unless: torch.Tensor | None = None) -> None:
        if self._decay:
            targets = [compat.local(self.tensors[p]) for p in parameters]
            sources = [compat.local(p.detach()).to(self.tensors[p].dtype) for p in parameters]
            if unless is not None:
                sources = [torch.where(unless, target, source) for target, source in zip(targets, sources, strict=True)]
            if self._decay_on_device is None:
                compat.lerp_each(targets, sources, 1 - self._decay_now)
            else:
                compat.decay_each(targets, sources, self._decay_on_device)

    def entries(self, entries: dict[str, Any]) -> dict[str, Any]:
        """The model's entries, with the average in place of each trained parameter."""
        return {k: self.tensors.get(v, v).to(v.dtype) if isinstance(v, nn.Parameter) else v for k, v in entries.items()}

    @contextmanager
    def in_model(self, averaged: bool = True) -> Iterator[None]:
        """Put the average, or the last weights, into the model. By copying, as graphs hold the addresses."""
        if averaged == (self._last is not None):
            yield
            return
        live = [compat.local(parameter.detach()) for parameter in self.tensors]
        kept, last = [tensor.clone() for tensor in live], self._last
        compat.copy_each(live, last or [compat.local(average) for average in self.tensors.values()])
        self._last = kept if averaged else None
        try:
            yield
        finally:
            compat.copy_each(live, kept)
            self._last = last

    def state_dict(self) -> dict[str, Any]:
        return {self._names[p]: PerParameter(self._names[p], value) for p, value in self.tensors.items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for parameter, average in self.tensors.items():
            average.copy_(saved.get(self._names[parameter], parameter.detach()))


def has_modes(optimizer: Optimizer) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


class OptimizerModes:
    """For optimizers with train() and eval(), such as schedule-free ones, which then put other weights in the model.

    They are in train mode only while a loop steps. The way back rounds, so the training weights are kept aside:
    otherwise the bits would depend on how often a run had been validated or saved.
    """

    def __init__(self, optimizers: Sequence[Optimizer], names: dict[nn.Parameter, str]) -> None:
        self.optimizers: list[Any] = list(filter(has_modes, optimizers))
        self._names, self._training = names, False
        self._aside: dict[str, torch.Tensor] = {}

    def train(self, mode: bool) -> None:
        if mode == self._training:
            return
        self._training = mode
        live = {self._names[p]: p.detach() for optimizer in self.optimizers for p in parameters_of(optimizer)}
        if not mode:
            self._aside = {name: weight.clone() for name, weight in live.items()}
        for optimizer in self.optimizers:
            optimizer.train() if mode else optimizer.eval()
        if mode:
            for name, kept in self._aside.items():
                if torch.allclose(live[name], kept, rtol=0.02, atol=1e-4):  # else the script has set other weights
                    live[name].copy_(kept)
            self._aside = {}

    @contextmanager
    def using(self, training: bool) -> Iterator[None]:
        before = self._training
        self.train(training)
        try:
            yield
        finally:
            self.train(before)

    def state_dict(self) -> dict[str, Any]:
        return {name: PerParameter(name, weight) for name, weight in self._aside.items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._aside = saved

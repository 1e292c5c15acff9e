"""The weights that are validated and published, where those are not the ones that training works on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep import compat
from lockstep.compute.snapshot import Snapshot
from lockstep.optim.optimizers import parameters_of
from lockstep.run.codec import PerParameter


def warmed_up(decay: float, updates: int) -> float:
    """Return the decay for the update with this number, from 1.

    At a constant 0.999, the random first weights would still be 82% of the average after 200 steps. So the average
    starts over the last two updates, and then spans about the last tenth of the run until it reaches `decay`.
    """
    return min(decay, max(0.5, (1 + updates) / (10 + updates)))


def _like(average: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return a weight in the type and the layout of its average."""
    if weight.dtype == average.dtype and weight.stride() == average.stride():
        return weight
    return torch.empty_like(average).copy_(weight)


class MovingAverage:
    """The moving average of the parameters that optimizers hold.

    A parameter that several phases train moves with the first of them.
    """

    def __init__(self, decay: float | None, names: dict[nn.Parameter, str], warms_up: bool) -> None:
        self._decay = decay
        self._names = names
        self._warms_up = warms_up
        self._decay_now = decay or 0.0
        self._weight_on_device: torch.Tensor | None = None  # 1 - the decay
        self.began = 0
        """The step at which the average began. It is later than 0 in a branch whose parent had none."""
        self.tensors: dict[nn.Parameter, torch.Tensor] = {}
        self._last_weights: Snapshot | None = None  # while the model holds the average

    def take_in(self, parameters: Sequence[nn.Parameter]) -> list[nn.Parameter]:
        """Start averaging those that are new, and return them."""
        new = [parameter for parameter in parameters if self._decay and parameter not in self.tensors]
        for parameter in new:
            # In 16 bits, a thousandth of a difference would round to nothing.
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            self.tensors[parameter] = parameter.detach().to(dtype, copy=True)
        return new

    def set_step(self, step: int, every: int, device: torch.device | None) -> None:
        """Choose the decay for the next update. Given a device, keep it there, since a graph would freeze a float."""
        if not self._decay or not self._warms_up:
            return
        decay = warmed_up(self._decay, updates=(step + 1) // every - self.began // every)
        if device is not None:
            if self._weight_on_device is None:
                self._weight_on_device = torch.full((), 1 - decay, dtype=torch.float32, device=device)
            elif decay != self._decay_now:
                self._weight_on_device.fill_(1 - decay)
        self._decay_now = decay

    def move(self, parameters: Sequence[nn.Parameter], unless: torch.Tensor | None = None) -> None:
        """Move the average towards these parameters, unless that flag on the device is true."""
        if not self._decay:
            return
        targets = [compat.local(self.tensors[parameter]) for parameter in parameters]
        weights = [compat.local(parameter.detach()) for parameter in parameters]
        sources = list(map(_like, targets, weights))
        if unless is not None:
            sources = [torch.where(unless, target, source) for target, source in zip(targets, sources, strict=True)]
        if self._weight_on_device is None:
            compat.lerp_each(targets, sources, 1 - self._decay_now)
        else:
            compat.lerp_each_on_device(targets, sources, self._weight_on_device)

    def entries(self, entries: dict[str, Any]) -> dict[str, Any]:
        """Return the model's entries, with the average in place of each trained parameter."""
        return {
            key: self.tensors.get(value, value).to(value.dtype) if isinstance(value, nn.Parameter) else value
            for key, value in entries.items()
        }

    @contextmanager
    def in_model(self, averaged: bool = True) -> Iterator[None]:
        """Put the average, or the last weights, into the model. They are copied, as graphs hold the addresses."""
        last_weights = self._last_weights
        holds_average = last_weights is not None
        if averaged == holds_average:
            yield
            return
        with Snapshot(self.tensors.keys()) as before:
            if last_weights is None:
                live = [compat.local(parameter.detach()) for parameter in self.tensors]
                compat.copy_each(live, [compat.local(average) for average in self.tensors.values()])
            else:
                last_weights.restore()
            self._last_weights = before if averaged else None
            try:
                yield
            finally:
                self._last_weights = last_weights

    def state_dict(self) -> dict[str, Any]:
        by_name = {self._names[parameter]: average for parameter, average in self.tensors.items()}
        return {name: PerParameter(name, average) for name, average in by_name.items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for parameter, average in self.tensors.items():
            average.copy_(saved.get(self._names[parameter], parameter.detach()))


def has_modes(optimizer: Optimizer) -> bool:
    """Return whether the optimizer has train() and eval()."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


class OptimizerModes:
    """Switches optimizers with train() and eval(), such as schedule-free ones, which change the model's weights.

    They are in train mode only while a loop steps. The way back rounds, so the training weights are kept aside:
    otherwise the bits would depend on how often a run had been validated or saved.
    """

    def __init__(self, optimizers: Sequence[Optimizer], names: dict[nn.Parameter, str]) -> None:
        self.optimizers: list[Any] = list(filter(has_modes, optimizers))
        self._names = names
        self._training = False
        self._training_weights: dict[str, torch.Tensor] = {}  # by name, while the optimizers are in eval mode

    def train(self, mode: bool) -> None:
        """Switch the optimizers to train mode, or with False to eval mode."""
        if mode == self._training:
            return
        self._training = mode
        parameters = [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]
        live = {self._names[parameter]: parameter.detach() for parameter in parameters}
        if mode:
            for optimizer in self.optimizers:
                optimizer.train()
            for name, kept in self._training_weights.items():
                if torch.allclose(live[name], kept, rtol=0.02, atol=1e-4):  # else the script has set other weights
                    live[name].copy_(kept)
            self._training_weights = {}
        else:
            self._training_weights = {name: weight.clone() for name, weight in live.items()}
            for optimizer in self.optimizers:
                optimizer.eval()

    @contextmanager
    def using(self, training: bool) -> Iterator[None]:
        """Switch the optimizers to this mode, and back at the end."""
        before = self._training
        self.train(training)
        try:
            yield
        finally:
            self.train(before)

    def state_dict(self) -> dict[str, Any]:
        return {name: PerParameter(name, weight) for name, weight in self._training_weights.items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._training_weights = saved

"""One update: divide the summed gradient by the count, clip, step, and move the weight average."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep import compat
from lockstep.compute import models, optimizers
from lockstep.compute.buffers import Buffers
from lockstep.compute.graph_replay import Replayer
from lockstep.config import Config
from lockstep.pytree import tensors_in
from lockstep.run.codec import PerParameter


class Total(NamedTuple):
    """A step's sums over all its micro-batches and ranks."""

    parameters: Sequence[nn.Parameter]
    grads: Sequence[Any]
    used: bytes  # for each parameter, whether any micro-batch gave it a gradient
    loss: torch.Tensor  # its total, and its count of examples or tokens
    buffers: Buffers
    buffer_change: torch.Tensor
    averaging: bool  # whether there were several micro-batches


def is_host(device: torch.device) -> bool:
    """Where reading a value costs nothing, the optimizer is left exactly as the user made it."""
    return device.type == "cpu"


class Update:
    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, config: Config, device: torch.device, fp16: bool
    ) -> None:
        self.optimizer, self._config, self._device, self._fp16 = optimizer, config, device, fp16
        self.names = models.names(model)
        self._on_host = is_host(device)
        self._capturable = optimizers.tune(optimizer, self._on_host)
        self._rates: dict[int, tuple[float, torch.Tensor]] = {}
        self._loss_scale = torch.full((), 2.0**16 if fp16 else 1.0, dtype=torch.float32, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int32, device=device)
        # Sums are back-propagated times this, so that gradients have the size that a mean would give them.
        self.backward_scale = self._loss_scale.double() / config.batch_size
        self.average: dict[nn.Parameter, torch.Tensor] = {}
        self._averaged_groups = 0
        self.rate = 0.0  # that of the last step
        self._average_new_groups()

    def __call__(self, total: Total, seed: int, replayer: Replayer) -> torch.Tensor:
        """Returns the loss's total and count."""
        self._average_new_groups()
        self.rate = float(self.optimizer.param_groups[0].get("lr") or 0)
        if replayer.active and not (self._capturable and (self._skips_on_device() or not self._fp16)):
            replayer.give_up(f"{type(self.optimizer).__name__} needs the host{' under fp16' if self._fp16 else ''}")
        key = self._graph_key(total) if replayer.active else None
        # A graph would keep a float for ever, so the optimizer sees a device tensor and the scheduler a float.
        rates = [(group, group["lr"]) for group in self.optimizer.param_groups if self._capturable]
        for number, (group, rate) in enumerate(rates):
            group["lr"] = self._mirror(number, float(rate))
        try:
            return replayer.run(partial(self._apply, total), (), seed, key, partial(self._changed, total))
        finally:
            for group, rate in rates:
                group["lr"] = rate

    def _apply(self, total: Total, no_inputs: tuple[()]) -> torch.Tensor:
        total.buffers.commit(total.buffer_change, total.averaging)
        grads = self._set_gradients(total)
        self._normalise([compat.local(grad) for grad in grads], total.loss[1])
        clip = self._config.clip_grad_norm
        if clip or self._fp16:
            norm = compat.whole(nn.utils.get_total_norm(grads)).to(self._device)
        if clip:
            compat.scale_each([compat.local(grad) for grad in grads], (clip / (norm + 1e-6)).clamp(max=1.0))
        optimizers.prepare_fused_sgd(self.optimizer)
        if self._fp16:
            self._step_unless((~norm.isfinite()).float())
        else:
            self.optimizer.step()
        if self._config.ema:
            targets = [compat.local(average) for average in self.average.values()]
            sources = [compat.local(p.detach()).to(average.dtype) for p, average in self.average.items()]
            compat.lerp_each(targets, sources, 1 - self._config.ema)
        return total.loss.clone()

    def _set_gradients(self, total: Total) -> list[torch.Tensor]:
        copy = not optimizers.is_torch_own(self.optimizer)  # it may keep a gradient, whose memory is used again
        grads = []
        for parameter, grad, used in zip(total.parameters, total.grads, total.used, strict=True):
            if used:
                grads.append(grad.to(parameter.dtype, copy=True) if copy or grad.dtype != parameter.dtype else grad)
            parameter.grad = grads[-1] if used else None
        return grads

    def _average_new_groups(self) -> None:
        groups = self.optimizer.param_groups
        for group in groups[self._averaged_groups :] if self._config.ema else ():
            # In 16 bits, a thousandth of a difference would round to nothing.
            for p in group["params"]:
                self.average[p] = p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True)
        self._averaged_groups = len(groups)

    def _normalise(self, grads: list[torch.Tensor], count: torch.Tensor) -> None:
        if self._on_host and not self._fp16:
            total = count.item()
            if total != self._config.batch_size:
                compat.scale_each(grads, self._config.batch_size / total if total else 0.0)
        else:
            factor = torch.where(count != 0, 1 / (count * self.backward_scale), 0.0)
            compat.scale_each(grads, factor.to(count.dtype))

    def _step_unless(self, overflowed: torch.Tensor) -> None:
        optimizer: Any = self.optimizer
        if self._skips_on_device():
            optimizer.grad_scale, optimizer.found_inf = None, overflowed
            optimizer.step()
            del optimizer.grad_scale, optimizer.found_inf
        elif not overflowed.item():
            optimizer.step()
        compat.update_loss_scale(self._loss_scale, self._good_steps, overflowed)
        self.backward_scale.copy_(self._loss_scale.double() / self._config.batch_size)

    def _skips_on_device(self) -> bool:
        return self._capturable and all(group.get("fused") for group in self.optimizer.param_groups)

    def _mirror(self, number: int, rate: float) -> torch.Tensor:
        if number not in self._rates:
            self._rates[number] = rate, torch.full((), rate, dtype=torch.float32, device=self._device)
        elif self._rates[number][0] != rate:
            self._rates[number] = rate, self._rates[number][1].fill_(rate)
        return self._rates[number][1]

    def _graph_key(self, total: Total) -> Hashable:
        """All that a graph of the update would freeze. So, unlike the step's, it never has to be checked again."""
        settings = [{**group, "lr": None} for group in optimizers.hyperparameters(self.optimizer)]
        return repr(settings), total.used, total.averaging

    def _changed(self, total: Total) -> list[torch.Tensor]:
        held = [(p, self.optimizer.state.get(p, {})) for p in total.parameters]
        scales = [self._loss_scale, self._good_steps, self.backward_scale]
        return tensors_in([held, total.grads, total.buffers.tensors(), list(self.average.values()), scales])

    def averaged(self, entries: dict[str, Any]) -> dict[str, Any]:
        """The model's entries, with the moving average in place of each trained parameter."""
        return {k: self.average.get(v, v).to(v.dtype) if isinstance(v, nn.Parameter) else v for k, v in entries.items()}

    @contextmanager
    def using_average(self) -> Iterator[None]:
        """Put the average into the model for a while. By copying, as graphs hold the parameters' addresses."""
        live = [compat.local(parameter.detach()) for parameter in self.average]
        kept = [tensor.clone() for tensor in live]
        compat.copy_each(live, [compat.local(average) for average in self.average.values()])
        try:
            yield
        finally:
            compat.copy_each(live, kept)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": optimizers.state_by_name(self.optimizer, self.names),
            "average": {self.names[p]: PerParameter(self.names[p], value) for p, value in self.average.items()},
            "loss_scale": [self._loss_scale.item(), self._good_steps.item()] if self._fp16 else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optimizers.load_state_by_name(self.optimizer, self.names, state["optimizer"])
        self._average_new_groups()
        for parameter, average in self.average.items():
            average.copy_(state["average"].get(self.names[parameter], parameter.detach()))
        if self._fp16:
            self._loss_scale.fill_(state["loss_scale"][0])
            self._good_steps.fill_(state["loss_scale"][1])
            self.backward_scale.copy_(self._loss_scale.double() / self._config.batch_size)

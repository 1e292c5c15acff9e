"""One update: divide the summed gradient by the count, clip, step, and move the weight average."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lockstep import compat
from lockstep.compute import models, optimizers
from lockstep.compute.replay import Recorder, Replayer
from lockstep.config import Config
from lockstep.pytree import tensors_in
from lockstep.run.codec import PerParameter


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
        tuned = not self._on_host and optimizers.tune(optimizer)
        sharded = any(map(compat.is_sharded, self.names))
        if sharded and isinstance(optimizer, torch.optim.SGD):  # its fused kernel takes no sharded tensors
            for group in (*optimizer.param_groups, optimizer.defaults):
                group.update(fused=False, foreach=None)
        self._capturable = tuned and not sharded
        self._rates: dict[int, tuple[float, torch.Tensor]] = {}
        self._loss_scale = torch.full((), 2.0**16 if fp16 else 1.0, dtype=torch.float32, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int32, device=device)
        # Sums are back-propagated times this, so that gradients have the size that a mean would give them.
        self.backward_scale = self._loss_scale.double() / config.batch_size
        self.average: dict[nn.Parameter, torch.Tensor] = {}
        self._averaged_groups = 0
        self._average_new_groups()
        self.use_graphs(None, print)

    def use_graphs(self, recorder: Recorder | None, say: Callable[[str], None]) -> None:
        if recorder is not None and not (self._capturable and (self._skips_on_device() or not self._fp16)):
            kind = type(self.optimizer).__name__
            say(f"The update runs eagerly, not as a CUDA graph: {kind} needs the host{' under fp16' * self._fp16}.")
            recorder = None
        self._replayer = Replayer("update", self._apply, self._changed, self._device, recorder, say)

    def __call__(self, count: torch.Tensor, seed: int) -> None:
        """Update from the gradients in `.grad`, which sum over `count` examples or tokens."""
        optimizers.prepare_fused_sgd(self.optimizer)
        self._average_new_groups()
        if not optimizers.is_torch_own(self.optimizer):
            for parameter in self.names:  # it may keep a gradient, whose memory the next step uses again
                parameter.grad = None if parameter.grad is None else parameter.grad.clone()
        if not self._capturable:
            self._replayer(count, seed)
            return
        # A graph would keep a float for ever, so the optimizer sees a device tensor and the scheduler a float.
        groups = self.optimizer.param_groups
        rates = [group["lr"] for group in groups]
        variant = self._variant() if self._replayer.active else None
        for number, group in enumerate(groups):
            group["lr"] = self._mirror(number, float(group["lr"]))
        try:
            self._replayer(count, seed, variant=variant)
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

    def _apply(self, count: torch.Tensor) -> None:
        used = [parameter for parameter in self.names if parameter.grad is not None]
        grads = [parameter.grad for parameter in used if parameter.grad is not None]
        self._normalise([compat.local(grad) for grad in grads], count)
        clip = self._config.clip_grad_norm
        if clip or self._fp16:
            norm = compat.whole(nn.utils.get_total_norm(grads)).to(self._device)
        if clip:
            compat.scale_each([compat.local(grad) for grad in grads], (clip / (norm + 1e-6)).clamp(max=1.0))
        if self._fp16:
            self._step_unless((~norm.isfinite()).float())
        else:
            self.optimizer.step()
        if self._config.ema:
            targets = [compat.local(average) for average in self.average.values()]
            sources = [compat.local(p.detach()).to(average.dtype) for p, average in self.average.items()]
            compat.lerp_each(targets, sources, 1 - self._config.ema)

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

    def _variant(self) -> Hashable:
        """All that a graph of the update would freeze. So, unlike the step's, it needs no new check each epoch."""
        settings = [{**group, "lr": None} for group in optimizers.hyperparameters(self.optimizer)]
        return repr(settings), tuple(None if p.grad is None else p.grad.data_ptr() for p in self.names)

    def _changed(self) -> list[torch.Tensor]:
        used = [parameter for parameter in self.names if parameter.grad is not None]
        held = [(p, p.grad, self.optimizer.state.get(p, {})) for p in used]
        return tensors_in([held, list(self.average.values()), self._loss_scale, self._good_steps, self.backward_scale])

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

"""One update: divide the summed gradient by the count, clip, step the optimizers, and move the weight average."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep import compat
from lockstep.compute import metrics
from lockstep.compute.graph_replay import Replayer
from lockstep.compute.metrics import Total
from lockstep.compute.step_function import resolve_precision
from lockstep.config import Config
from lockstep.optim import optimizers as optim
from lockstep.optim.closures import ClosureNeed
from lockstep.optim.scoring_weights import MovingAverage
from lockstep.optim.sharding import Sharding
from lockstep.pytree import tensors_in


class Stats(NamedTuple):
    """What an update reports. On a GPU these travel as one tensor, which is read later."""

    total: float
    count: float  # type: ignore[assignment]
    probe: float  # see Total.probe. An overflow in fp16 does not count
    gradient_norm: float = math.nan  # where it is computed

    @classmethod
    def of(cls, values: "Stats | torch.Tensor") -> "Stats":
        return values if isinstance(values, Stats) else cls(*values.tolist())

    @property
    def nonfinite(self) -> bool:
        return not math.isfinite(self.total + self.count + self.probe)


SKIPPED = Stats(math.nan, 1.0, math.nan)


class Update:
    def __init__(
        self, optimizers: list[Optimizer], average: MovingAverage, config: Config, device: torch.device,
        shard: Callable[[list[Optimizer]], Sharding],
    ) -> None:  # fmt: skip
        self.optimizers, self._average, self._config, self._device = optimizers, average, config, device
        self._on_host, self.fp16 = metrics.is_host(device), resolve_precision(config.precision, device) == "fp16"
        self._capturable = all([optim.tune(optimizer, self._on_host) for optimizer in optimizers])  # noqa: C419
        self._copies_gradients = not all(map(optim.is_torch_own, optimizers))  # it may keep one, and we use it again
        self._skips = config.on_nonfinite == "skip"
        self.sharding = shard(optimizers)  # after tuning, as it tries the kernels that will run
        self.closure = ClosureNeed(optimizers, self.fp16)
        self._last_pass: Any = None  # of a closure, in this update: a number that is finite if its results are
        self._device_rates: dict[int, tuple[list[float], torch.Tensor]] = {}  # by the number of groups
        self._loss_scale = torch.full((), 2.0**16 if self.fp16 else 1.0, dtype=torch.float32, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int32, device=device)
        # Sums are back-propagated times this, so that gradients have the size that a mean would give them.
        self.backward_scale = self._loss_scale.double() / config.batch_size
        self._averaged: list[nn.Parameter] = []
        self._groups: list[dict[str, Any]] = []
        self.follow_groups()

    def note_rates(self, rates: dict[str, float], prefix: str) -> None:
        """Add each parameter group's learning rate, under its name in the logs."""
        for number, group in enumerate(self.follow_groups()):
            rates[f"{prefix}lr/{number}" if number else f"{prefix}lr"] = float(group.get("lr") or 0)

    def follow_groups(self) -> list[dict[str, Any]]:
        """All the optimizers' parameter groups. A script may add one during the run."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        if len(groups) != len(self._groups):
            self._averaged += self._average.take_in([parameter for group in groups for parameter in group["params"]])
        self._groups = groups
        return groups

    def set_step(self, step: int, every: int) -> None:
        """Prepare for the update that follows so many steps, in a phase that runs every so many."""
        self._average.set_step(step, every, None if self._on_host else self._device)

    def __call__(
        self, total: Total, probe: float | None, seed: int, replayer: Replayer, again: Callable[[], Total]
    ) -> Stats | torch.Tensor:
        """`probe` is `total.probe()`, if that is known. `again` runs the whole batch once more, for a closure."""
        stats = self._run(total, probe, seed, replayer, again)
        if self.sharding.publishes and stats is not SKIPPED:
            # No graph may hold a collective, as each rank records and checks its graphs in its own time.
            self.sharding.publish(total.parameters)
            skips = isinstance(stats, torch.Tensor) and self._skips and self._skips_on_device()
            self._average.move(self._averaged, unless=~stats[:3].sum().isfinite() if skips else None)  # type: ignore[union-attr]
        return stats

    def _run(
        self, total: Total, probe: float | None, seed: int, replayer: Replayer, again: Callable[[], Total]
    ) -> Stats | torch.Tensor:
        if replayer.active and (
            self.closure.is_possible
            or not (self._capturable and (self._skips_on_device() or not (self.fp16 or self._skips)))
        ):
            replayer.give_up(f"{' or '.join(type(own).__name__ for own in self.optimizers)} needs the host")
        apply = partial(self._apply, total, probe, again)
        if not self._capturable:
            return replayer.run(apply, (), seed)
        key = self._graph_key(total) if replayer.active else None
        # A graph would keep a float for ever, so the optimizer sees a device tensor and the scheduler a float.
        rates = [group["lr"] for group in self._groups]
        for group, rate in zip(self._groups, self._on_device(list(map(float, rates))).unbind(), strict=True):
            group["lr"] = rate
        try:
            return replayer.run(apply, (), seed, key, partial(self._changed, total))
        finally:
            for group, rate in zip(self._groups, rates, strict=True):
                group["lr"] = rate

    def _apply(self, total: Total, probe: Any, again: Callable[[], Total], no_inputs: object) -> Stats | torch.Tensor:
        loss, count = total.loss.tolist() if self._on_host else total.loss
        if self.fp16:
            probe = loss
        elif probe is None and (self._skips or not self._config.clip_grad_norm):  # else the clipping's norm will do
            probe = total.probe()
        skip = None  # a flag on the device, where that decides
        if self._skips and self._skips_on_device():
            skip = ~(loss + count + probe).isfinite()
        elif self._skips and not math.isfinite(loss + count + probe):
            return SKIPPED
        total.buffers.commit(total.buffer_change, total.averaging, unless=skip)
        norm = self._set_gradients(total, count)
        if self.fp16:
            self._step_unless_overflowed(~norm.isfinite(), skip, again)
        else:
            self._step(skip, again)
        if not self.sharding.publishes:
            self._average.move(self._averaged, unless=skip)
        if norm is not None and not self._on_host:
            norm = norm.to(loss)
        values = [loss, count, norm if probe is None else probe, *([] if norm is None else [norm])]
        if self._last_pass is not None:  # only the last, as a line search may step back from one that is not finite
            values[2], self._last_pass = values[2] + 0 * self._last_pass, None
        return Stats(*map(float, values)) if self._on_host else torch.stack([value.to(loss) for value in values])

    def _evaluate(self, again: Callable[[], Total]) -> torch.Tensor:
        """An optimizer's closure: the gradient and the loss at the weights as they are now."""
        with torch.enable_grad():
            total = again()
        self._last_pass = total.loss[0] + total.probe()
        self._set_gradients(total, total.loss[1].item() if self._on_host else total.loss[1])
        return torch.where(total.loss[1] != 0, total.loss[0] / total.loss[1], 0.0)

    def _set_gradients(self, total: Total, count: Any) -> Any:
        """Put the clipped gradient of the mean into `.grad`. Returns its norm before clipping, if that is needed."""
        grads = []
        for parameter, grad, used in zip(total.parameters, total.grads, total.used, strict=True):
            if used:
                copy = self._copies_gradients or grad.dtype != parameter.dtype
                grads.append(grad.to(parameter.dtype, copy=True) if copy else grad)
            parameter.grad = grads[-1] if used else None
        if self.fp16 or not self._on_host:
            count = total.loss[1]
            self._scale(grads, (count * self.backward_scale).reciprocal().nan_to_num(0, 0, 0).to(count.dtype))
        elif count != self._config.batch_size:
            self._scale(grads, self._config.batch_size / count if count else 0.0)
        clip = self._config.clip_grad_norm
        if not (clip or self.fp16):
            return None
        norm = self.sharding.norm(grads).to(self._device)
        if clip:
            self._scale(grads, (clip / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def _scale(self, grads: list[torch.Tensor], factor: float | torch.Tensor) -> None:
        compat.scale_each([compat.local(grad) for grad in grads], factor)

    def _step(self, unless: torch.Tensor | None, again: Callable[[], Total]) -> None:
        if unless is not None and not self._skips_on_device():
            if unless.item():
                return
            unless = None
        if self.closure.is_possible:
            self.closure.step(self._step_one, partial(self._evaluate, again))
            return
        for optimizer in self.optimizers:
            self._step_one(optimizer, unless)

    def _step_one(self, optimizer: Optimizer, unless: torch.Tensor | None = None) -> None:
        with self.sharding.stepping(optimizer):
            optim.prepare_fused_sgd(optimizer)
            if unless is None:
                compat.step(optimizer)
            else:
                compat.step_unless(optimizer, unless.float())

    def _step_unless_overflowed(self, overflowed: torch.Tensor, skip: Any, again: Callable[[], Total]) -> None:
        self._step(overflowed if skip is None else overflowed | skip, again)
        scale, good_steps = self._loss_scale.clone(), self._good_steps.clone()
        compat.update_loss_scale(self._loss_scale, self._good_steps, overflowed.float())
        if skip is not None:
            self._loss_scale.copy_(torch.where(skip, scale, self._loss_scale))
            self._good_steps.copy_(torch.where(skip, good_steps, self._good_steps))
        self.backward_scale.copy_(self._loss_scale.double() / self._config.batch_size)

    def _skips_on_device(self) -> bool:
        return self._capturable and all(group.get("fused") for group in self._groups)

    def _on_device(self, rates: list[float]) -> torch.Tensor:
        """Return the groups' rates at a fixed address, at the cost of one call to the GPU however many there are."""
        held, vector = self._device_rates.get(len(rates), (None, None))
        if vector is None:
            vector = torch.empty(len(rates), dtype=torch.float32, device=self._device)
        if rates != held and len(set(rates)) == 1:
            vector.fill_(rates[0])
        elif rates != held:
            # torch keeps pinned memory until the copy is done, so the host need not wait.
            on_host = torch.tensor(rates, dtype=torch.float32, device="cpu", pin_memory=vector.is_cuda)
            vector.copy_(on_host, non_blocking=True)
        self._device_rates[len(rates)] = rates, vector
        return vector

    def _graph_key(self, total: Total) -> Hashable:
        """All that a graph of the update would freeze. So, unlike the step's, it never has to be checked again."""
        settings = [{**group, "lr": None} for own in self.optimizers for group in optim.hyperparameters(own)]
        return repr(settings), total.used, total.averaging

    def _changed(self, total: Total) -> list[torch.Tensor]:
        held = [(p, [own.state.get(p, {}) for own in self.optimizers]) for p in total.parameters]
        averages = [self._average.tensors[parameter] for parameter in self._averaged]
        scales = [self._loss_scale, self._good_steps, self.backward_scale]
        return tensors_in([held, total.grads, total.buffers.tensors(), averages, scales])

    def loss_scale(self) -> list[float] | None:
        return [self._loss_scale.item(), self._good_steps.item()] if self.fp16 else None

    def load_loss_scale(self, saved: list[float] | None) -> None:
        if self.fp16 and saved:
            self._loss_scale.fill_(saved[0])
            self._good_steps.fill_(saved[1])
            self.backward_scale.copy_(self._loss_scale.double() / self._config.batch_size)

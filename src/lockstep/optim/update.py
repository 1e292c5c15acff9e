"""One update: divide the summed gradient by the count, clip, step the optimizers, and move the weight average."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from lockstep import compat
from lockstep.compute import metrics
from lockstep.compute.checksum import StepChecksums
from lockstep.compute.graph_replay import Replayer, addresses_of
from lockstep.compute.metrics import Total
from lockstep.compute.step_function import resolve_precision
from lockstep.config import Config
from lockstep.optim import optimizers as optim
from lockstep.optim.closures import ClosureNeed
from lockstep.optim.scoring_weights import MovingAverage
from lockstep.optim.sharding import Sharding
from lockstep.pytree import tensors_in

NO_CHECKSUMS = (0, 0)
_CHECKSUM_BYTES = 16


class Stats(NamedTuple):
    """What an update reports. On a GPU these travel as one tensor, which is read later."""

    total: float  # of the loss
    count: float  # type: ignore[assignment]
    probe: float  # see Total.probe. An overflow in fp16 does not count
    gradient_norm: float = math.nan  # where it is computed
    checksums: tuple[int, int] = NO_CHECKSUMS  # of the summed gradient, and of the weights after the update

    @classmethod
    def of(cls, values: "Stats | torch.Tensor") -> "Stats":
        """Return an update's result as `Stats`. For a tensor, this waits for the GPU."""
        return values if isinstance(values, Stats) else cls.read([values])[0]

    @classmethod
    def read(cls, rows: Sequence[torch.Tensor]) -> list["Stats"]:
        """Bring results over from the device, in one copy. Each has its numbers, and then the bits of its checksums."""
        if not rows:
            return []
        as_bytes = [row.view(torch.uint8) for row in rows]
        content = (as_bytes[0] if len(rows) == 1 else torch.cat(as_bytes)).cpu().numpy()
        ends = list(itertools.accumulate(map(len, as_bytes)))
        results = []
        for row, part in zip(rows, np.split(content, ends[:-1]), strict=True):
            numbers = part[:-_CHECKSUM_BYTES].view(f"f{row.itemsize}").tolist()
            of_gradient, of_weights = part[-_CHECKSUM_BYTES:].view(np.int64).tolist()
            results.append(cls(*numbers)._replace(checksums=(of_gradient, of_weights)))
        return results

    @property
    def nonfinite(self) -> bool:
        return not math.isfinite(self.total + self.count + self.probe)


SKIPPED = Stats(math.nan, 1.0, math.nan)


class Update:
    """Turns a phase's summed gradient into a step of its optimizers.

    On a CPU it reads values and decides in Python. On a GPU the same decisions are flags on the device, so that the
    host never waits and a CUDA graph can replay the update.
    """

    def __init__(
        self,
        optimizers: list[Optimizer],
        average: MovingAverage,
        config: Config,
        device: torch.device,
        shard: Callable[[list[Optimizer]], Sharding],
    ) -> None:
        self.optimizers = optimizers
        self.fp16 = resolve_precision(config.precision, device) == "fp16"
        self._average = average
        self._config = config
        self._device = device
        self._on_host = metrics.is_host(device)
        self._skips = config.on_nonfinite == "skip"
        are_capturable = [optim.tune(optimizer, self._on_host) for optimizer in optimizers]
        self._capturable = all(are_capturable)
        self._has_other_optimizers = not all(map(optim.is_torch_own, optimizers))
        self.sharding = shard(optimizers)  # after tuning, as it tries the kernels that will run
        self.closure = ClosureNeed(optimizers, self.fp16)
        self._closure_probe: Any = None  # a number that is finite if the results of the closure's last pass are
        self._device_rates: dict[int, tuple[list[float], torch.Tensor]] = {}  # by the number of groups
        self._loss_scale = torch.full((), 2.0**16 if self.fp16 else 1.0, dtype=torch.float32, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int32, device=device)  # since the loss scale last changed
        self.backward_scale = self._loss_scale.double() / config.batch_size
        """Sums are back-propagated times this, so that gradients have the size that a mean would give them."""
        self._no_checksums = NO_CHECKSUMS if self._on_host else torch.zeros(2, dtype=torch.int64, device=device)
        self.checksums: StepChecksums | None = None
        """Those of the last update, if its strategy takes any."""
        self._averaged: list[nn.Parameter] = []
        self._groups: list[dict[str, Any]] = []
        self.follow_groups()

    def note_rates(self, rates: dict[str, float], prefix: str) -> None:
        """Add each parameter group's learning rate to `rates`, under its name in the logs."""
        for number, group in enumerate(self.follow_groups()):
            rates[f"{prefix}lr/{number}" if number else f"{prefix}lr"] = float(group.get("lr") or 0)

    def follow_groups(self) -> list[dict[str, Any]]:
        """Return all the optimizers' parameter groups, and take in any that the script has added during the run."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        if len(groups) != len(self._groups):
            self._averaged += self._average.take_in([parameter for group in groups for parameter in group["params"]])
        self._groups = groups
        return groups

    @property
    def may_draw(self) -> bool:
        """Whether an update runs code that may draw random numbers, which torch's own optimizers never do."""
        has_hooks = any(map(compat.has_step_hooks, self.optimizers))
        return has_hooks or self._has_other_optimizers or self.closure.is_possible

    def set_step(self, step: int, every: int) -> None:
        """Prepare for the update that follows so many steps, in a phase that runs every so many."""
        self._average.set_step(step, every, None if self._on_host else self._device)

    def __call__(
        self, total: Total, probe: float | None, seed: int, replayer: Replayer, again: Callable[[], Total]
    ) -> Stats | torch.Tensor:
        """Make the update, and return its `Stats`.

        Args:
            probe: `total.read_and_probe()`, if the caller has done that already.
            again: It runs the whole batch once more, for an optimizer that needs a closure.
        """
        if replayer.active and self._needs_the_host():
            names = " or ".join(type(optimizer).__name__ for optimizer in self.optimizers)
            replayer.give_up(f"{names} needs the host")
        self.checksums = total.checksums
        apply = partial(self._apply, total, probe, again)
        if self._capturable:
            stats = self._run_with_rates_on_device(apply, total, seed, replayer)
        else:
            stats = replayer.run(apply, (), seed)
        if self.sharding.publishes and stats is not SKIPPED:
            self._publish(total, stats)
            stats = _with_checksums(stats, self._checksums(total))
        return stats

    def _apply(self, total: Total, probe: Any, again: Callable[[], Total], no_inputs: object) -> Stats | torch.Tensor:
        """Do all of the update's work on the device. This is what a CUDA graph records.

        `again` computes the gradient anew, for a closure. A graph is given inputs last, and this one has none.
        """
        loss, count = total.loss.tolist() if self._on_host else total.loss
        if probe is None:
            total.read_gradient()
        if self.fp16:
            probe = loss  # a gradient that overflows only lowers the loss scale
        elif probe is None and (self._skips or not self._config.clip_grad_norm):
            # Clipping needs no probe, because its norm already shows a gradient that is not finite.
            probe = total.probe()

        skip = None  # a flag on the device, where that decides
        if self._skips:
            if self._skips_on_device():
                skip = ~(loss + count + probe).isfinite()
            elif not math.isfinite(loss + count + probe):
                return SKIPPED

        total.buffers.commit(total.buffer_change, total.averaging, unless=skip)
        norm = self._set_gradients(total, count)
        if self.fp16:
            if total.checksums is not None:
                total.checksums.forget_gradient(unless=norm.isfinite())
            self._step_unless_overflowed(~norm.isfinite(), skip, again)
        else:
            self._step(skip, again)
        checksums: Any = self._no_checksums
        if not self.sharding.publishes:  # else some of the new weights are still on other ranks
            checksums = self._checksums(total)
            self._average.move(self._averaged, unless=skip)

        if norm is not None and not self._on_host:
            norm = norm.to(loss)
        if probe is None:
            probe = norm
        if self._closure_probe is not None:
            # Only the last pass counts, as a line search may step back from one that is not finite.
            probe = probe + 0 * self._closure_probe
            self._closure_probe = None
        if self._on_host:
            return Stats(loss, count, float(probe), math.nan if norm is None else float(norm), checksums)
        values = (loss, count, probe) if norm is None else (loss, count, probe, norm)
        return torch.cat([*(value.to(loss).view(1) for value in values), checksums.view(loss.dtype)])

    def _checksums(self, total: Total) -> tuple[int, int] | torch.Tensor:
        """Return the checksums of the gradient that has been read, and of the weights as they are now."""
        return self._no_checksums if total.checksums is None else total.checksums.finish()

    def _set_gradients(self, total: Total, count: Any) -> Any:
        """Put the clipped gradient of the mean into `.grad`. Return its norm before clipping, if that is needed."""
        grads = []
        for parameter, grad, used in zip(total.parameters, total.grads, total.used, strict=True):
            if not used:
                parameter.grad = None
                continue
            # Another library's optimizer may keep a gradient, whose memory the next step uses again.
            if self._has_other_optimizers or grad.dtype != parameter.dtype:
                grad = grad.to(parameter.dtype, copy=True)
            parameter.grad = grad
            grads.append(grad)

        # The backward pass has divided by batch_size, which is not the count if tokens or masks are counted.
        if self.fp16 or not self._on_host:
            count = total.loss[1]
            factor = (count * self.backward_scale).reciprocal().nan_to_num(0, 0, 0)
            _scale(grads, factor.to(count.dtype))
        elif count != self._config.batch_size:
            _scale(grads, self._config.batch_size / count if count else 0.0)

        clip = self._config.clip_grad_norm
        if not (clip or self.fp16):
            return None
        norm = self.sharding.norm(grads).to(self._device)
        if clip:
            _scale(grads, (clip / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def _step(self, unless: torch.Tensor | None, again: Callable[[], Total]) -> None:
        """Step the optimizers, unless that flag on the device is true."""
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

    def _evaluate(self, again: Callable[[], Total]) -> torch.Tensor:
        """Be an optimizer's closure: set the gradient at the weights as they are now, and return the loss."""
        with torch.enable_grad():
            total = again()
        loss, count = total.loss
        self._closure_probe = loss + total.probe()
        self._set_gradients(total, count.item() if self._on_host else count)
        return torch.where(count != 0, loss / count, 0.0)

    def _publish(self, total: Total, stats: Stats | torch.Tensor) -> None:
        """Send the new weights from the ranks that have stepped them, and only then move the average.

        No graph may hold this collective, as each rank records and checks its graphs in its own time.
        """
        self.sharding.publish(total.parameters)
        skip = None
        if isinstance(stats, torch.Tensor) and self._skips and self._skips_on_device():
            skip = ~stats[:3].sum().isfinite()  # as `Stats.nonfinite`
        self._average.move(self._averaged, unless=skip)

    # The loss scale of fp16.

    def _step_unless_overflowed(self, overflowed: torch.Tensor, skip: Any, again: Callable[[], Total]) -> None:
        """Step and adjust the loss scale as GradScaler does. A step that is to be skipped leaves the scale alone."""
        self._step(overflowed if skip is None else overflowed | skip, again)
        scale_before = self._loss_scale.clone()
        good_steps_before = self._good_steps.clone()
        compat.update_loss_scale(self._loss_scale, self._good_steps, overflowed.float())
        if skip is not None:
            self._loss_scale.copy_(torch.where(skip, scale_before, self._loss_scale))
            self._good_steps.copy_(torch.where(skip, good_steps_before, self._good_steps))
        self._follow_loss_scale()

    def _follow_loss_scale(self) -> None:
        self.backward_scale.copy_(self._loss_scale.double() / self._config.batch_size)

    def loss_scale(self) -> list[float] | None:
        """Return what a checkpoint keeps of the loss scale, or None if the precision has none."""
        return [self._loss_scale.item(), self._good_steps.item()] if self.fp16 else None

    def load_loss_scale(self, saved: list[float] | None) -> None:
        if self.fp16 and saved:
            scale, good_steps = saved
            self._loss_scale.fill_(scale)
            self._good_steps.fill_(good_steps)
            self._follow_loss_scale()

    # What a CUDA graph of the update needs.

    def _needs_the_host(self) -> bool:
        """Return whether Python has to decide something in the middle of the update."""
        if self.closure.is_possible or not self._capturable:
            return True
        return (self.fp16 or self._skips) and not self._skips_on_device()

    def _skips_on_device(self) -> bool:
        """Return whether a flag on the device can tell the optimizers to change nothing. Only fused ones take that."""
        return self._capturable and all(group.get("fused") for group in self._groups)

    def _run_with_rates_on_device(
        self, apply: Callable[[object], Any], total: Total, seed: int, replayer: Replayer
    ) -> Stats | torch.Tensor:
        """Run the update while the optimizers see their rates as tensors, since a graph would keep a float for ever.

        The scheduler goes on seeing floats.
        """
        key = self._graph_key(total) if replayer.active else None
        rates = [group["lr"] for group in self._groups]
        device_rates = self._on_device(list(map(float, rates)))
        for group, rate in zip(self._groups, device_rates.unbind(), strict=True):
            group["lr"] = rate
        try:
            return replayer.run(apply, (), seed, key, partial(self._changed_tensors, total))
        finally:
            for group, rate in zip(self._groups, rates, strict=True):
                group["lr"] = rate

    def _on_device(self, rates: list[float]) -> torch.Tensor:
        """Return the groups' rates at a fixed address, at the cost of one call to the GPU however many there are."""
        last_rates, vector = self._device_rates.get(len(rates), (None, None))
        if vector is None:
            vector = torch.empty(len(rates), dtype=torch.float32, device=self._device)
        if rates != last_rates:
            if len(set(rates)) == 1:
                vector.fill_(rates[0])
            else:
                # torch keeps pinned memory until the copy is done, so the host need not wait.
                on_host = torch.tensor(rates, dtype=torch.float32, device="cpu", pin_memory=vector.is_cuda)
                vector.copy_(on_host, non_blocking=True)
            self._device_rates[len(rates)] = (rates, vector)
        return vector

    def _graph_key(self, total: Total) -> Hashable:
        """Return all that a graph of the update would freeze. So, unlike the step's, it is never checked again."""
        groups = [group for optimizer in self.optimizers for group in optim.hyperparameters(optimizer)]
        # A script may replace the state's tensors, as by resetting the momentum or by `load_state_dict`.
        states = [state for optimizer in self.optimizers for state in optimizer.state.values() if type(state) is dict]
        addresses = addresses_of([slot for state in states for slot in state.values() if type(slot) is torch.Tensor])
        return repr([{**group, "lr": None} for group in groups]), total.used, total.averaging, addresses

    def _changed_tensors(self, total: Total) -> list[torch.Tensor]:
        """Return all the tensors that the update changes in place."""
        trained = [
            (parameter, [optimizer.state.get(parameter, {}) for optimizer in self.optimizers])
            for parameter in total.parameters
        ]
        averages = [self._average.tensors[parameter] for parameter in self._averaged]
        scales = [self._loss_scale, self._good_steps, self.backward_scale]
        return tensors_in([trained, total.grads, total.buffers.tensors(), averages, scales])


def _with_checksums(stats: Stats | torch.Tensor, checksums: Any) -> Stats | torch.Tensor:
    if isinstance(stats, Stats):
        return stats._replace(checksums=checksums)
    bits = checksums.view(stats.dtype)
    stats[-len(bits) :] = bits
    return stats


def _scale(grads: list[torch.Tensor], factor: float | torch.Tensor) -> None:
    compat.scale_each([compat.local(grad) for grad in grads], factor)

"""From what a step returns to sums and counts, and from those to exact means."""

import math
import numbers
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep.compute.buffers import Buffers
from lockstep.compute.checksum import StepChecksums
from lockstep.compute.denominators import CountedMean
from lockstep.errors import InputError

RESERVED = ("step", "split", "epoch", "count")
EFFECTS = "$effects"
"""Under this key an adapter's step returns what else it has done. That is no value, and is handed on as it is."""

Sums = dict[str, tuple[float, float]]  # name -> total, count


class Weighted(NamedTuple):
    """A step's value whose mean is not over examples: the sum of all totals over the sum of all counts.

    Example:
        Weighted(token_losses * mask, mask)      # tokens or frames; tensors are summed for you
        Weighted(losses * weights, weights)      # sample weights
    """

    total: torch.Tensor | float
    count: torch.Tensor | float  # type: ignore[assignment]


class Metrics(NamedTuple):
    """One micro-batch's values, still on the device."""

    names: tuple[str, ...]  # "loss" is first
    row: torch.Tensor  # float64: a total and a count for each name
    losses: torch.Tensor | None  # one for each example, if the step gave them
    effects: Any = None

    @property
    def loss(self) -> torch.Tensor:
        """The loss's total and its count."""
        return self.row if len(self.names) == 1 else self.row[:2]

    @classmethod
    def empty(cls, device: torch.device) -> "Metrics":
        """Return the metrics of a micro-batch with no examples."""
        return cls(("loss",), torch.zeros(2, dtype=torch.float64, device=device), None)


@cache
def is_host(device: torch.device) -> bool:
    """Return whether the device is the CPU, where reading a value makes nothing wait."""
    return device.type == "cpu"


class Total(NamedTuple):
    """A step's sums over all its micro-batches and ranks."""

    parameters: Sequence[nn.Parameter]
    grads: Sequence[Any]  # each backward pass has already scaled its share by loss_scale / batch_size
    used: bytes  # for each parameter, whether any micro-batch gave it a gradient
    loss: torch.Tensor  # its total, and its count of examples or tokens
    buffers: Buffers
    buffer_change: torch.Tensor
    averaging: bool  # whether there were several micro-batches
    vector: torch.Tensor | None = None  # all the gradients, if they are views of one
    largest: Callable[[], torch.Tensor] | None = None  # their largest magnitude, if each rank has only a part
    checksums: StepChecksums | None = None  # a sum whose bits depend on the launch has none

    def read_gradient(self) -> float | None:
        """Take the gradient's checksum. Return a probe, if that has shown the gradient to be finite."""
        quick = None if self.checksums is None else self.checksums.read_gradient(self.grads, self.used, self.vector)
        return quick if quick is not None and math.isfinite(quick) else None

    def read_and_probe(self) -> float:
        """On the host, take the gradient's checksum and return its `probe`, in one pass where that can be done."""
        quick = self.read_gradient()
        return self.probe() if quick is None else quick

    def probe(self) -> Any:
        """Return a number that is finite if the gradients are: a float on the host, and a tensor on a GPU."""
        on_host = is_host(self.loss.device)
        if self.largest is not None:
            probe = self.largest()
        elif self.vector is None:
            probe = nn.utils.get_total_norm([grad for grad in self.grads if grad is not None])
        else:
            if on_host:
                quick = self.vector.sum().item()  # far quicker than the norm, but it may overflow
                if math.isfinite(quick):
                    return quick
            probe = torch.linalg.vector_norm(self.vector, math.inf)
        return probe.item() if on_host else probe.to(self.loss.device)


def measure(output: Any, size: int, device: torch.device, source: str = "The step") -> tuple[torch.Tensor, Metrics]:
    """Return the sum to back-propagate and the numbers to report, for a step's output on `size` examples."""
    if not isinstance(output, (dict, Mapping)) or not output or ("loss" not in output and source != "val_step"):
        got = f"the keys {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise InputError(f'{source} returned {got}. It must return a dict with a "loss", as in {{"loss": losses}}.')
    names = _names(*output)
    parts: list[Any] = []  # a total and a count for each name
    for name in names:
        parts += _total_and_count(name, output[name], size, device)
    loss = output.get("loss")
    losses = loss.data if isinstance(loss, torch.Tensor) and loss.dim() else None
    if is_host(device):  # there, reading the numbers is several times as fast as stacking them
        numbers_read = array("d", [size if part is None else part.item() for part in parts])
        row = torch.frombuffer(numbers_read, dtype=torch.float64)
    else:
        examples = _sum("count", size, device)
        row = torch.stack([examples if part is None else part.detach() for part in parts])
        if losses is not None:
            losses = losses.double()  # as the row is, so that one kernel copies both out of a graph
    return parts[0], Metrics(names, row, losses, output.get(EFFECTS))


@lru_cache(maxsize=16)
def _names(*keys: Any) -> tuple[str, ...]:
    """Check the names of a step's values, and return them with the loss first."""
    for key in keys:
        if not isinstance(key, str) or key in RESERVED:
            raise InputError(
                f"The step returned a value named {key!r}. Use a text name other than {', '.join(RESERVED)}."
            )
    if "loss" not in keys:
        return keys
    return ("loss", *(key for key in keys if key not in ("loss", EFFECTS)))


def _total_and_count(name: str, value: Any, size: int, device: torch.device) -> tuple[torch.Tensor, Any]:
    """Return what a value adds to its mean. The count is None if it is the number of examples."""
    if isinstance(value, CountedMean):
        mean = _sum(name, value.value, device)
        weight = value.weight(size, is_loss=name == "loss")
        if isinstance(weight, torch.Tensor):
            weight = weight.to(device)
            return torch.where(weight != 0, mean * weight, 0.0), weight
        # A mean over nothing is NaN, and must add nothing.
        total = mean * weight if weight else mean.nan_to_num(0, 0, 0) * 0
        return total, _sum(name, weight, device)
    if isinstance(value, Weighted):
        total = _sum(name, value.total, device)
        count = _sum(name, value.count, device)
        return torch.where(count != 0, total, 0.0), count
    total = _sum(name, value, device)
    shape: tuple[int, ...] = getattr(value, "shape", ())
    if shape in ((), (1,)):
        return total * size, None
    if shape[0] != size or value.numel() != size:
        raise InputError(
            f'The step\'s "{name}" has the shape {tuple(value.shape)} for {size} examples. Return one number an '
            "example (such as value.flatten(1).mean(1)), a scalar mean, or lockstep.Weighted(total, count) for tokens."
        )
    return total, None


def _sum(name: str, value: Any, device: torch.device) -> torch.Tensor:
    """Return the sum of a tensor, or a number, as a float64 scalar on the device."""
    if isinstance(value, torch.Tensor):
        total = value.sum(dtype=torch.float64)
        return total if total.device == device else total.to(device)
    if isinstance(value, numbers.Real):
        return torch.full((), float(value), dtype=torch.float64, device=device)
    raise InputError(
        f'The step\'s "{name}" is a {type(value).__name__}. Return a tensor, a number or a lockstep.Weighted.'
    )


def read(metrics: Sequence[Metrics]) -> list[Sums]:
    """Bring metrics to the host, in one copy. This waits for the device."""
    if not metrics:
        return []
    values = iter(torch.cat([part.row for part in metrics]).tolist())
    return [{name: (next(values), next(values)) for name in part.names} for part in metrics]


def add_up(parts: Iterable[Sums]) -> Sums:
    """Return the sum of the parts. It is exactly rounded, so that their order cannot matter."""
    columns: dict[str, list[tuple[float, float]]] = {}
    for part in parts:
        for name, pair in part.items():
            columns.setdefault(name, []).append(pair)
    return {name: _add_pairs(pairs) for name, pairs in columns.items()}


def _add_pairs(pairs: list[tuple[float, float]]) -> tuple[float, float]:
    if len(pairs) == 1:
        return pairs[0]
    totals, counts = zip(*pairs, strict=True)
    return _fsum(totals), _fsum(counts)


def _fsum(values: Iterable[float]) -> float:
    try:
        return math.fsum(values)
    except (ValueError, OverflowError):  # inf - inf, or too large
        return math.nan


def means(sums: Sums) -> dict[str, float]:
    """Return each total over its count. A value that counted nothing, as when all tokens are masked, is 0."""
    return {name: total / count if count else 0.0 for name, (total, count) in sums.items()}

"""From what a step returns to sums and counts, and from those to exact means."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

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

    @classmethod
    def empty(cls, device: torch.device) -> "Metrics":
        """Those of a micro-batch with no examples."""
        return cls(("loss",), torch.zeros(2, dtype=torch.float64, device=device), None)


def measure(output: Any, size: int, device: torch.device, source: str = "The step") -> tuple[torch.Tensor, Metrics]:
    """The sum to back-propagate, and the numbers to report, for a micro-batch of `size` examples."""
    if not isinstance(output, Mapping) or not output or ("loss" not in output and source != "val_step"):
        got = f"the keys {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise InputError(f'{source} returned {got}. It must return a dict with a "loss", as in {{"loss": losses}}.')
    names = ("loss", *(name for name in output if name not in ("loss", EFFECTS))) if "loss" in output else tuple(output)
    examples = _host_count(size) if device.type == "cpu" else _sum("count", size, device)
    pairs = [_total_and_count(name, output[name], size, examples) for name in names]
    loss = output.get("loss")
    each = loss.detach() if isinstance(loss, torch.Tensor) and loss.dim() else None
    if each is not None and each.is_cuda:
        each = each.double()  # as the row is, so that one kernel copies both out of a graph
    return pairs[0][0], Metrics(
        names,
        torch.stack([part for total, count in pairs for part in (total.detach(), count)]),
        each,
        output.get(EFFECTS),
    )


@lru_cache(maxsize=16)
def _host_count(size: int) -> torch.Tensor:
    """Making a tensor takes 2% of a tiny model's step. A GPU's is not kept, as it may lie in a graph's memory."""
    with torch.inference_mode(False):
        return torch.tensor(size, dtype=torch.float64, device="cpu")


def _total_and_count(name: Any, value: Any, size: int, count: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    device = count.device
    if not isinstance(name, str) or name in RESERVED:
        raise InputError(f"The step returned a value named {name!r}. Use a text name other than {', '.join(RESERVED)}.")
    if isinstance(value, Weighted):
        total, count = _sum(name, value.total, device), _sum(name, value.count, device).detach()
        return torch.where(count != 0, total, 0.0), count
    total = _sum(name, value, device)
    if not isinstance(value, torch.Tensor) or value.dim() == 0 or value.shape == (1,):
        return total * size, count
    if value.shape[0] != size or value.numel() != size:
        raise InputError(
            f'The step\'s "{name}" has the shape {tuple(value.shape)} for {size} examples. Return one number an '
            "example (such as value.flatten(1).mean(1)), a scalar mean, or lockstep.Weighted(total, count) for tokens."
        )
    return total, count


def _sum(name: str, value: Any, device: torch.device) -> torch.Tensor:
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
    numbers = iter(torch.cat([own.row for own in metrics]).tolist())
    return [{name: (next(numbers), next(numbers)) for name in own.names} for own in metrics]


def add_up(parts: Iterable[Sums]) -> Sums:
    """Exactly rounded, so that the order of the parts cannot matter."""
    columns: dict[str, list[tuple[float, float]]] = {}
    for part in parts:
        for name, pair in part.items():
            columns.setdefault(name, []).append(pair)
    return {name: (_fsum([p[0] for p in pairs]), _fsum([p[1] for p in pairs])) for name, pairs in columns.items()}


def _fsum(values: list[float]) -> float:
    try:
        return math.fsum(values)
    except (ValueError, OverflowError):  # inf - inf, or too large
        return math.nan


def means(sums: Sums) -> dict[str, float]:
    """A value that counted nothing, such as a loss with every token masked, is 0."""
    return {name: total / count if count else 0.0 for name, (total, count) in sums.items()}

"""Finding out whether an optimizer gives the same bits when it sees only a part of the parameters.

A copy of it steps small stand-ins for them twice, whole and in part. A norm over all gradients, a shared estimate of
the step size, random draws and a kernel that rounds by position all show that way, whatever the optimizer is called.
"""

import copy
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep import compat, pytree
from lockstep.data import seeds
from lockstep.optim.optimizer_state import OptimizerState, inner_optimizers
from lockstep.optim.optimizers import parameters_of

Part = Callable[[nn.Parameter, int], slice | None]
"""Given a parameter and its stand-in's number of rows: those that this rank steps, or None."""

DRAWS, COUPLES = "it draws random numbers", "its update of one weight depends on others"
_LONGEST = 37  # of a stand-in's sides. Odd, so that a vectorised kernel has some elements left over
# Of the gradients, step by step. Some lie on each side of any threshold for clipping.
_SCALES = (1.0, 1e3, 1e-3, 1e-1, 1e1, 1e-5, 1.0, 1e2, 1e-2, 1.0, 1e-1, 1e1)


class _Outcome(NamedTuple):
    weights: dict[nn.Parameter, torch.Tensor]  # after each step
    shared: Any
    draws: bool


def obstacle(optimizer: Optimizer, names: dict[nn.Parameter, str], part: Part, steps: int = len(_SCALES)) -> str | None:
    """Why the optimizer's next steps would have other bits on that part alone. Raises whatever the optimizer does."""
    whole = _trial(optimizer, names, lambda parameter, rows: slice(None), steps)
    if whole.draws:
        return DRAWS
    own = _trial(optimizer, names, part, steps)
    for parameter, weights in own.weights.items():
        expected = whole.weights[parameter]
        expected = expected[:, part(parameter, expected.shape[1])] if parameter.dim() else expected
        if not pytree.same_bits(weights, expected):
            return COUPLES
    return None if own.shared == whole.shared else "it keeps state that depends on all its parameters"


def first_obstacle(optimizer: Optimizer, names: dict[nn.Parameter, str], part: Part) -> str | None:
    """The same before any step, when it is enough that the trial cannot tell."""
    if compat.has_step_hooks(optimizer):
        return "it has a step hook, which may need all the gradients"
    try:
        return obstacle(optimizer, names, part)
    except Exception as error:
        return "it needs a closure" if "closure" in str(error).lower() else f"a trial of it has failed with {error!r}"


def _trial(optimizer: Optimizer, names: dict[nn.Parameter, str], part: Part, steps: int) -> _Outcome:
    generator, device = torch.Generator().manual_seed(0), parameters_of(optimizer)[0].device
    rows = {p: part(p, min(len(p), _LONGEST) if p.dim() else 1) for p in names}

    def cut(tensor: torch.Tensor, parameter: nn.Parameter) -> torch.Tensor:
        return tensor[rows[parameter] or slice(None)].clone() if parameter.dim() else tensor

    def draw(parameter: nn.Parameter, scale: float) -> torch.Tensor:
        values = torch.randn([min(side, _LONGEST) for side in parameter.shape], generator=generator, device="cpu")
        return cut(values * scale, parameter).to(parameter.device, parameter.dtype)

    stand_ins = {p: nn.Parameter(draw(p, 0.1), p.requires_grad) for p in names}
    copies: dict[int, Any] = {id(p): stand_in for p, stand_in in stand_ins.items()}
    for parameter in names:
        for tensor in pytree.tensors_in(optimizer.state.get(parameter)):
            copies[id(tensor)] = cut(_small(tensor), parameter) if tensor.shape == parameter.shape else _small(tensor)
    clone, history = _copy(optimizer, copies), {p: list[torch.Tensor]() for p in names if rows[p] is not None}
    for parameter in names.keys() - history.keys():
        clone.state.pop(stand_ins[parameter], None)
    for group in clone.param_groups:
        if isinstance(group.get("lr"), float | int):  # in a warm-up, a difference might round to nothing
            group["lr"] = max(group["lr"], 0.01)
    with seeds.preserved(device), warnings.catch_warnings(action="ignore"):
        untouched, trained = (
            seeds.state(device),
            [p for p in parameters_of(optimizer) if p in names and p.requires_grad],
        )
        for scale in _SCALES[:steps]:
            for parameter in trained:
                grad = draw(parameter, scale)  # for all of them, so that each gets the same in both trials
                stand_ins[parameter].grad = grad if parameter in history else None
            clone.step()
            for parameter in history.keys() & set(trained):
                history[parameter].append(stand_ins[parameter].detach().clone())
        draws = seeds.state(device) != untouched
    shared = OptimizerState(clone, {stand_ins[parameter]: name for parameter, name in names.items()}).shared()
    return _Outcome({p: torch.stack(own) for p, own in history.items() if own}, shared, draws)


def _small(tensor: torch.Tensor) -> torch.Tensor:
    sides = [min(side, _LONGEST) for side in tensor.shape]
    if compat.is_sharded(tensor):
        return torch.ones(sides, dtype=tensor.dtype, device=tensor.device)
    return tensor.detach()[tuple(map(slice, sides))].clone(memory_format=torch.contiguous_format)


def _copy(optimizer: Optimizer, copies: dict[int, Any]) -> Optimizer:
    """An optimizer's own copy drops all attributes but three. A scheduler's `step` would call the original."""
    originals = [optimizer, *inner_optimizers(optimizer)]
    copies |= {id(own): object.__new__(type(own)) for own in originals}
    attributes = [{name: value for name, value in vars(own).items() if name != "step"} for own in originals]
    copies |= {id(tensor): _small(tensor) for tensor in pytree.tensors_in(attributes) if id(tensor) not in copies}
    for own, values in zip(originals, copy.deepcopy(attributes, copies), strict=True):
        vars(copies[id(own)]).update(values)
    return copies[id(optimizer)]

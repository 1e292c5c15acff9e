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

DRAWS = "it draws random numbers"
COUPLES = "its update of one weight depends on others"
_LONGEST = 37  # of a stand-in's sides. Odd, so that a vectorised kernel has some elements left over
# Of the gradients, step by step. Some lie on each side of any threshold for clipping.
_SCALES = (1.0, 1e3, 1e-3, 1e-1, 1e1, 1e-5, 1.0, 1e2, 1e-2, 1.0, 1e-1, 1e1)


class _Outcome(NamedTuple):
    """What a copy of the optimizer did to the stand-ins."""

    weights: dict[nn.Parameter, torch.Tensor]  # for each parameter, its stand-in after each step
    shared: Any  # the state that belongs to no single parameter
    draws: bool  # whether it drew random numbers


def obstacle(optimizer: Optimizer, names: dict[nn.Parameter, str], part: Part, steps: int = len(_SCALES)) -> str | None:
    """Return why the optimizer's next steps would have other bits on that part alone, or None if they would not.

    Raise whatever the optimizer raises.
    """
    whole = _trial(optimizer, names, lambda parameter, rows: slice(None), steps)
    if whole.draws:
        return DRAWS
    in_part = _trial(optimizer, names, part, steps)
    for parameter, weights in in_part.weights.items():
        expected = whole.weights[parameter]  # (steps, rows, ...)
        if parameter.dim():
            expected = expected[:, part(parameter, expected.shape[1])]
        if not pytree.same_bits(weights, expected):
            return COUPLES
    return None if in_part.shared == whole.shared else "it keeps state that depends on all its parameters"


def first_obstacle(optimizer: Optimizer, names: dict[nn.Parameter, str], part: Part) -> str | None:
    """Return the `obstacle` before any step. A trial that cannot tell is then an obstacle too."""
    if compat.has_step_hooks(optimizer):
        return "it has a step hook, which may need all the gradients"
    try:
        return obstacle(optimizer, names, part)
    except Exception as error:
        return "it needs a closure" if "closure" in str(error).lower() else f"a trial of it has failed with {error!r}"


def _trial(optimizer: Optimizer, names: dict[nn.Parameter, str], part: Part, steps: int) -> _Outcome:
    """Have a copy of the optimizer step small stand-ins for that part of the parameters."""
    generator = torch.Generator().manual_seed(0)
    device = parameters_of(optimizer)[0].device
    rows = {parameter: part(parameter, min(len(parameter), _LONGEST) if parameter.dim() else 1) for parameter in names}

    def cut(tensor: torch.Tensor, parameter: nn.Parameter) -> torch.Tensor:
        return tensor[rows[parameter] or slice(None)].clone() if parameter.dim() else tensor

    def draw(parameter: nn.Parameter, scale: float) -> torch.Tensor:
        values = torch.randn([min(side, _LONGEST) for side in parameter.shape], generator=generator, device="cpu")
        return cut(values * scale, parameter).to(parameter.device, parameter.dtype)

    stand_ins = {parameter: nn.Parameter(draw(parameter, 0.1), parameter.requires_grad) for parameter in names}
    replacements: dict[int, Any] = {id(parameter): stand_in for parameter, stand_in in stand_ins.items()}
    for parameter in names:
        for tensor in pytree.tensors_in(optimizer.state.get(parameter)):
            small = _small(tensor)
            replacements[id(tensor)] = cut(small, parameter) if tensor.shape == parameter.shape else small
    clone = _copy(optimizer, replacements)
    for parameter in names:
        if rows[parameter] is None:
            clone.state.pop(stand_ins[parameter], None)
    for group in clone.param_groups:
        if isinstance(group.get("lr"), float | int):  # in a warm-up, a difference might round to nothing
            group["lr"] = max(group["lr"], 0.01)

    trained = [parameter for parameter in parameters_of(optimizer) if parameter in names and parameter.requires_grad]
    history: dict[nn.Parameter, list[torch.Tensor]] = {
        parameter: [] for parameter in trained if rows[parameter] is not None
    }
    with seeds.preserved(device), warnings.catch_warnings(action="ignore"):
        untouched = seeds.state(device)
        for scale in _SCALES[:steps]:
            for parameter in trained:
                grad = draw(parameter, scale)  # for all of them, so that each gets the same in both trials
                stand_ins[parameter].grad = grad if parameter in history else None
            clone.step()
            for parameter, values in history.items():
                values.append(stand_ins[parameter].detach().clone())
        draws = seeds.state(device) != untouched
    shared = OptimizerState(clone, {stand_ins[parameter]: name for parameter, name in names.items()}).shared()
    return _Outcome({parameter: torch.stack(values) for parameter, values in history.items()}, shared, draws)


def _small(tensor: torch.Tensor) -> torch.Tensor:
    """Return a corner of the tensor, with no side longer than a stand-in's."""
    sides = [min(side, _LONGEST) for side in tensor.shape]
    if compat.is_sharded(tensor):
        return torch.ones(sides, dtype=tensor.dtype, device=tensor.device)
    return tensor.detach()[tuple(map(slice, sides))].clone(memory_format=torch.contiguous_format)


def _copy(optimizer: Optimizer, replacements: dict[int, Any]) -> Optimizer:
    """Return a deep copy of the optimizer, with these replacements by id, and small ones for all other tensors.

    `copy.deepcopy` of an optimizer would drop all attributes but three.
    """
    originals = [optimizer, *inner_optimizers(optimizer)]
    attributes = []
    for original in originals:
        replacements[id(original)] = object.__new__(type(original))
        # The `step` that a scheduler has put there would call the original.
        attributes.append({name: value for name, value in vars(original).items() if name != "step"})
    for tensor in pytree.tensors_in(attributes):
        if id(tensor) not in replacements:
            replacements[id(tensor)] = _small(tensor)
    for original, values in zip(originals, copy.deepcopy(attributes, replacements), strict=True):
        vars(replacements[id(original)]).update(values)
    return replacements[id(optimizer)]

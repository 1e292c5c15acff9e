"""Saving all of an optimizer's state, by parameter name, and restoring it in place."""

import numbers
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep import compat, pytree
from lockstep.optim.optimizers import hyperparameters, is_torch_own, keeps_own_state, parameters_of
from lockstep.run import codec
from lockstep.run.codec import PerParameter

# The keys below are part of the checkpoint's format.
_WHOLE_STATE_DICT = "own"
_BY_PARAMETER = "by parameter"


class OptimizerState:
    """Saves and loads one optimizer.

    That includes what its `state_dict` leaves out: the optimizers inside a wrapper, and the counters and tensors that
    it keeps in attributes.
    """

    def __init__(
        self, optimizer: Optimizer, names: dict[nn.Parameter, str], owned: Collection[str] | None = None
    ) -> None:
        """If the optimizer is sharded, `owned` names the parameters whose state this rank holds."""
        self.owned = owned
        self._optimizer = optimizer
        self._names = names
        self._inner = [OptimizerState(inner, names) for inner in inner_optimizers(optimizer)]
        self._scalars_as_built = self._scalars()

    def shared(self) -> Any:
        """Return all the state that belongs to no single parameter, as values that can be compared."""
        tensors: dict[str, torch.Tensor] = {}
        scalars = codec.storable(self._scalars())
        tree = codec.encode(self.state_dict() | {"state": scalars}, tensors)
        return tree, [pytree.raw_bytes(compat.local(tensor).cpu()).numpy().tobytes() for tensor in tensors.values()]

    def state_dict(self) -> dict[str, Any]:
        """Return the state, by parameter name where the optimizer allows that."""
        copies = self._copies_of_weights()
        saved: dict[str, Any]
        if keeps_own_state(self._optimizer) or copies:
            saved = {_WHOLE_STATE_DICT: codec.storable(self._optimizer.state_dict())}
        else:
            saved = self._state_by_name()
        saved_ids = {id(tensor) for tensor in pytree.tensors_in(saved)}
        inner_states = []
        for inner in self._inner:
            state = inner.state_dict()
            tensors = pytree.tensors_in(state)
            wrapper_has_saved_it = bool(tensors) and saved_ids.issuperset(map(id, tensors))
            inner_states.append({} if wrapper_has_saved_it else state)
        more = {"inner": inner_states, "copies": copies, "attributes": self._changed_attributes(saved_ids)}
        return saved | {key: value for key, value in more.items() if value}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Load what `state_dict` gave, into the optimizer's existing groups and tables."""
        optimizer = self._optimizer
        with _in_place([optimizer, *inner_optimizers(optimizer)]):
            if _WHOLE_STATE_DICT in saved:
                optimizer.load_state_dict(codec.merged(optimizer.state_dict(), saved[_WHOLE_STATE_DICT]))
            else:
                self._load_by_name(saved)
        for inner, state in zip(self._inner, saved.get("inner", ()), strict=False):
            if state:
                inner.load_state_dict(state)
        if "copies" in saved:
            compat.copy_each(self._copies_of_weights(), saved["copies"])
        self._load_attributes(saved.get("attributes", {}))
        compat.silence_optimizer(optimizer)

    def _copies_of_weights(self) -> list[torch.Tensor]:
        """Return what the optimizer steps in place of the model's parameters, such as copies of them in 32 bits."""
        return [parameter.detach() for parameter in parameters_of(self._optimizer) if parameter not in self._names]

    def _state_by_name(self) -> dict[str, Any]:
        optimizer = self._optimizer
        names = self._names
        with_state = filter(self._has_state, parameters_of(optimizer))
        return {
            "groups": codec.storable(hyperparameters(optimizer)),
            "members": [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups],
            "state": {names[parameter]: self._slots(parameter) for parameter in with_state},
            "other": {key: value for key, value in optimizer.state.items() if isinstance(key, str)},
        }

    def _has_state(self, parameter: nn.Parameter) -> bool:
        is_held_here = self.owned is None or self._names[parameter] in self.owned
        return is_held_here and bool(self._optimizer.state.get(parameter))

    def _slots(self, parameter: nn.Parameter) -> dict[str, Any]:
        """Return a parameter's state. Tensors of its shape are marked, so that they can be sharded as it is."""
        return {
            slot: PerParameter(self._names[parameter], value) if _is_like(value, parameter) else value
            for slot, value in self._optimizer.state[parameter].items()
        }

    def _load_by_name(self, saved: dict[str, Any]) -> None:
        optimizer = self._optimizer
        by_name = {name: parameter for parameter, name in self._names.items()}
        for members in saved["members"][len(optimizer.param_groups) :]:  # groups that were added during the run
            optimizer.add_param_group({"params": [by_name[name] for name in members]})
        current = optimizer.state_dict()
        for group, values in zip(current["param_groups"], saved["groups"], strict=True):
            group.update(codec.merged(group, values))
        parameters = parameters_of(optimizer)
        by_number = {
            number: saved["state"][self._names[parameter]]
            for number, parameter in enumerate(parameters)
            if self._names[parameter] in saved["state"]
        }
        optimizer.load_state_dict(current | {"state": by_number | saved["other"]})
        # load_state_dict casts all but "step" to the parameter's type and device, and keeps the file's layout.
        for parameter in parameters:
            for slot, value in saved["state"].get(self._names[parameter], {}).items():
                if slot != "step" and isinstance(value, torch.Tensor):
                    optimizer.state[parameter][slot] = _placed(value, parameter, optimizer)

    def _attributes(self) -> dict[str, Any]:
        """Return the attributes in which another library's optimizer may keep state."""
        if is_torch_own(self._optimizer):
            return {}
        return {name: value for name, value in vars(self._optimizer).items() if not compat.is_optimizer_machinery(name)}

    def _scalars(self) -> dict[str, Any]:
        return {name: value for name, value in self._attributes().items() if _is_scalar(value)}

    def _changed_attributes(self, saved_ids: set[int]) -> dict[str, Any]:
        """Return the scalars that have changed since it was built, and the tensors that are saved nowhere else."""
        changed = {}
        for name, value in self._attributes().items():
            if isinstance(value, dict) and value and all(key in self._names for key in value):
                value = {_BY_PARAMETER: {self._names[parameter]: item for parameter, item in value.items()}}
            tensors = pytree.tensors_in(value)
            is_saved_elsewhere = any(tensor in self._names or id(tensor) in saved_ids for tensor in tensors)
            is_new_scalar = _is_scalar(value) and value != self._scalars_as_built.get(name)
            if is_new_scalar or (tensors and not is_saved_elsewhere and codec.can_encode(value)):
                changed[name] = value
        return changed

    def _load_attributes(self, saved: dict[str, Any]) -> None:
        optimizer = self._optimizer
        by_name = {name: parameter for parameter, name in self._names.items()}
        for name, value in saved.items():
            if isinstance(value, dict) and _BY_PARAMETER in value:
                getattr(optimizer, name).update({by_name[key]: item for key, item in value[_BY_PARAMETER].items()})
            else:
                setattr(optimizer, name, _into(getattr(optimizer, name, None), value))


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizers that a wrapper such as SAM or Lookahead holds."""
    attributes = {name: value for name, value in vars(optimizer).items() if name not in ("state", "param_groups")}
    found = (leaf for _, leaf in pytree.leaves(attributes) if isinstance(leaf, Optimizer) and leaf is not optimizer)
    return list(dict.fromkeys(found))


@contextmanager
def _in_place(optimizers: list[Optimizer]) -> Iterator[None]:
    """Move what is loaded inside into the optimizers' earlier groups and tables of state.

    torch loads into new ones, but a scheduler or a wrapper may hold the old ones.
    """
    before = [(each, each.param_groups, list(each.param_groups), each.state) for each in optimizers]
    yield
    for optimizer, group_list, old_groups, state in before:
        new_groups = list(optimizer.param_groups)
        for old, new in zip(old_groups, new_groups, strict=False):
            old.update({key: _into(old.get(key), value) for key, value in new.items()})
        group_list[:] = [*old_groups, *new_groups[len(old_groups) :]]
        if optimizer.state is not state:
            state.clear()
            state.update(optimizer.state)
        # A wrapper may have these as properties, which lead to its inner optimizer's.
        attributes = vars(optimizer)
        if "param_groups" in attributes:
            attributes["param_groups"] = group_list
        if "state" in attributes:
            attributes["state"] = state


def _into(old: Any, new: Any) -> Any:
    """Return `new`, with its values copied into the tensors of `old` where they fit. Other objects may hold those."""
    old_leaves = dict(pytree.leaves(old))
    paths = iter(path for path, _ in pytree.leaves(new))

    def place(leaf: Any) -> Any:
        target = old_leaves.get(next(paths))
        if isinstance(target, torch.Tensor) and isinstance(leaf, torch.Tensor) and target.shape == leaf.shape:
            target.detach().copy_(leaf)
            return target
        return leaf

    return pytree.map_leaves(place, new)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, numbers.Real | str)


def _is_like(value: Any, parameter: nn.Parameter) -> bool:
    """Return whether this is a tensor with a value for each of the parameter's."""
    return isinstance(value, torch.Tensor) and value.dim() > 0 and value.shape == parameter.shape


def _placed(value: torch.Tensor, parameter: nn.Parameter, optimizer: Optimizer) -> torch.Tensor:
    """Return a loaded tensor of state on the device, and in the layout, that the optimizer would give it."""
    if _is_like(value, parameter):
        if type(value) is torch.Tensor and (value.device, value.stride()) == (parameter.device, parameter.stride()):
            return value  # a copy would double the memory for the state while a checkpoint is loaded
        return torch.empty_like(parameter, dtype=value.dtype, requires_grad=False).copy_(value)
    # NAdam keeps a scalar on the host unless it is capturable.
    on_host = isinstance(optimizer, torch.optim.NAdam) and value.dim() == 0
    return value.clone() if on_host and not optimizer.param_groups[0]["capturable"] else value.to(parameter.device)

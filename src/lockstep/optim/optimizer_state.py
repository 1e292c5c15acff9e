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


class OptimizerState:
    """Also what `state_dict` leaves out: the optimizers inside a wrapper, and counters and tensors in attributes."""

    def __init__(
        self, optimizer: Optimizer, names: dict[nn.Parameter, str], owned: Collection[str] | None = None
    ) -> None:
        """If the optimizer is sharded, `owned` names the parameters whose state this rank holds."""
        self._optimizer, self._names, self.owned = optimizer, names, owned
        self._inner = [OptimizerState(inner, names) for inner in inner_optimizers(optimizer)]
        self._as_built = {name: value for name, value in self._attributes() if _is_scalar(value)}

    def shared(self) -> Any:
        """All the state that belongs to no single parameter, as values that can be compared."""
        scalars = {name: value for name, value in self._attributes() if _is_scalar(value)}
        tree = codec.encode(
            self.state_dict() | {"state": codec.storable(scalars)}, tensors := dict[str, torch.Tensor]()
        )
        return tree, [pytree.raw_bytes(compat.local(tensor).cpu()).numpy().tobytes() for tensor in tensors.values()]

    def state_dict(self) -> dict[str, Any]:
        optimizer, names = self._optimizer, self._names
        # A wrapper may step copies of the weights, as in 32 bits.
        copies = [parameter for parameter in parameters_of(optimizer) if parameter not in names]
        saved: dict[str, Any]
        if keeps_own_state(optimizer) or copies:
            saved = {"own": codec.storable(optimizer.state_dict())}
        else:
            saved = {
                "groups": codec.storable(hyperparameters(optimizer)),
                "members": [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups],
                "state": {names[p]: self._slots(p) for p in parameters_of(optimizer) if self._has_state(p)},
                "other": {key: value for key, value in optimizer.state.items() if isinstance(key, str)},
            }
        held = {id(tensor) for tensor in pytree.tensors_in(saved)}
        inner = [part.state_dict() for part in self._inner]
        for number, state in enumerate(inner):
            if (tensors := pytree.tensors_in(state)) and held.issuperset(map(id, tensors)):
                inner[number] = {}  # the wrapper has saved it
        more = {"inner": inner, "copies": [copy.detach() for copy in copies], "attributes": self._changed(held)}
        return saved | {key: value for key, value in more.items() if value}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        optimizer = self._optimizer
        with _in_place([optimizer, *inner_optimizers(optimizer)]):
            if "own" in saved:
                optimizer.load_state_dict(codec.merged(optimizer.state_dict(), saved["own"]))
            else:
                self._load_by_name(saved)
        for part, state in zip(self._inner, saved.get("inner", ()), strict=False):
            if state:
                part.load_state_dict(state)
        copies = [parameter.detach() for parameter in parameters_of(optimizer) if parameter not in self._names]
        compat.copy_each(copies if "copies" in saved else [], saved.get("copies", []))
        by_name = {name: parameter for parameter, name in self._names.items()}
        for name, value in saved.get("attributes", {}).items():
            if isinstance(value, dict) and "by parameter" in value:
                getattr(optimizer, name).update({by_name[key]: item for key, item in value["by parameter"].items()})
            else:
                setattr(optimizer, name, _into(getattr(optimizer, name, None), value))
        compat.silence_optimizer(optimizer)

    def _has_state(self, parameter: nn.Parameter) -> bool:
        return bool(self._optimizer.state.get(parameter)) and (
            self.owned is None or self._names[parameter] in self.owned
        )

    def _slots(self, parameter: nn.Parameter) -> dict[str, Any]:
        return {
            slot: PerParameter(self._names[parameter], value) if _is_like(value, parameter) else value
            for slot, value in self._optimizer.state[parameter].items()
        }

    def _attributes(self) -> list[tuple[str, Any]]:
        if is_torch_own(self._optimizer):
            return []
        return [item for item in vars(self._optimizer).items() if not compat.is_optimizer_machinery(item[0])]

    def _changed(self, held: set[int]) -> dict[str, Any]:
        changed = {}
        for name, value in self._attributes():
            if isinstance(value, dict) and value and all(key in self._names for key in value):
                value = {"by parameter": {self._names[key]: item for key, item in value.items()}}
            tensors = pytree.tensors_in(value)
            is_state = tensors and not any(tensor in self._names or id(tensor) in held for tensor in tensors)
            if (_is_scalar(value) and value != self._as_built.get(name)) or (is_state and codec.can_encode(value)):
                changed[name] = value
        return changed

    def _load_by_name(self, saved: dict[str, Any]) -> None:
        optimizer, names = self._optimizer, self._names
        by_name = {name: parameter for parameter, name in names.items()}
        for members in saved["members"][len(optimizer.param_groups) :]:  # groups that were added during the run
            optimizer.add_param_group({"params": [by_name[name] for name in members]})
        current, parameters, state = optimizer.state_dict(), parameters_of(optimizer), saved["state"]
        for group, values in zip(current["param_groups"], saved["groups"], strict=True):
            group.update(codec.merged(group, values))
        numbered = {number: state[names[p]] for number, p in enumerate(parameters) if names[p] in state}
        optimizer.load_state_dict(current | {"state": numbered | saved["other"]})
        for parameter in parameters:
            # load_state_dict casts all but "step" to the parameter's type and device, and keeps the file's layout.
            for slot, value in state.get(names[parameter], {}).items():
                if slot != "step" and isinstance(value, torch.Tensor):
                    optimizer.state[parameter][slot] = _placed(value, parameter, optimizer)


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Those that a wrapper such as SAM or Lookahead holds."""
    own = {name: value for name, value in vars(optimizer).items() if name not in ("state", "param_groups")}
    found = (leaf for _, leaf in pytree.leaves(own) if isinstance(leaf, Optimizer) and leaf is not optimizer)
    return list(dict.fromkeys(found))


@contextmanager
def _in_place(optimizers: list[Optimizer]) -> Iterator[None]:
    """torch loads into new groups and a new table of state, but a scheduler or a wrapper may hold the old ones."""
    before = [(own, own.param_groups, list(own.param_groups), own.state) for own in optimizers]
    yield
    for optimizer, groups, members, state in before:
        loaded = list(optimizer.param_groups)
        for old, new in zip(members, loaded, strict=False):
            old.update({key: _into(old.get(key), value) for key, value in new.items()})
        groups[:] = [*members, *loaded[len(members) :]]
        if optimizer.state is not state:
            state.clear()
            state.update(optimizer.state)
        vars(optimizer).update({k: v for k, v in (("param_groups", groups), ("state", state)) if k in vars(optimizer)})


def _into(old: Any, new: Any) -> Any:
    """`new`, in the tensors of `old` where they fit. Other objects may hold those."""
    held = dict(pytree.leaves(old))
    paths = iter(path for path, _ in pytree.leaves(new))

    def place(leaf: Any) -> Any:
        target = held.get(next(paths))
        if isinstance(target, torch.Tensor) and isinstance(leaf, torch.Tensor) and target.shape == leaf.shape:
            target.detach().copy_(leaf)
            return target
        return leaf

    return pytree.map_leaves(place, new)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, numbers.Real | str)


def _is_like(value: Any, parameter: nn.Parameter) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0 and value.shape == parameter.shape


def _placed(value: torch.Tensor, parameter: nn.Parameter, optimizer: Optimizer) -> torch.Tensor:
    if _is_like(value, parameter):
        return torch.empty_like(parameter, dtype=value.dtype, requires_grad=False).copy_(value)
    # NAdam keeps a scalar on the host unless it is capturable.
    on_host = isinstance(optimizer, torch.optim.NAdam) and value.dim() == 0
    return value.clone() if on_host and not optimizer.param_groups[0]["capturable"] else value.to(parameter.device)

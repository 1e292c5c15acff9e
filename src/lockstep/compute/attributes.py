"""Plain attributes of a model's modules, such as `dropout.p`, which a script may change but no state dict holds."""

from typing import Any

import torch
from torch import nn

from lockstep.compute.models import bare

_MISSING = object()
Name = tuple[str, str]  # a module's, and the attribute's


class Attributes:
    def __init__(self, model: nn.Module) -> None:
        self._modules = {bare(f"{name}.")[:-1]: module for name, module in model.named_modules()}
        self._as_built = self.read()
        self.of_the_step: set[Name] = set()
        """Those that a forward pass writes. They are its scratch space, or else have been warned of."""

    def read(self) -> dict[Name, Any]:
        """With the buffers that are not persistent, as those may go with an attribute that gives their size."""
        found: dict[Name, Any] = {}
        for prefix, module in self._modules.items():
            unsaved = {name: module._buffers[name] for name in module._non_persistent_buffers_set & {*module._buffers}}
            found |= {(prefix, name): value for name, value in (vars(module) | unsaved).items() if name != "training"}
        return found

    def put_back(self, earlier: dict[Name, Any]) -> None:
        for (prefix, name), value in self.read().items():
            module = self._modules[prefix]
            table = module._buffers if name in module._buffers else vars(module)
            if (prefix, name) not in earlier:
                del table[name]
            elif value is not earlier[prefix, name]:
                table[name] = earlier[prefix, name]

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """The numbers and strings that have changed, in modules where nothing else has."""
        saved: dict[str, dict[str, Any]] = {}
        for (prefix, name), value in self._changed().items():
            saved.setdefault(prefix, {})[name] = value
        return {prefix: values for prefix, values in saved.items() if all(map(_is_plain, values.values()))}

    def load_state_dict(self, saved: dict[str, dict[str, Any]]) -> None:
        for prefix, values in saved.items():
            if prefix in self._modules:
                vars(self._modules[prefix]).update(values)

    def unsaved(self) -> list[str]:
        """The plain tensors that have been replaced by others of their shape."""
        return [
            ".".join(filter(None, name))
            for name, value in self._changed().items()
            if torch.is_tensor(value) and name[1] in vars(self._modules[name[0]])
            if torch.is_tensor(before := self._as_built.get(name)) and before.shape == value.shape
            if before.device == value.device and not torch.equal(before, value)
        ]

    def _changed(self) -> dict[Name, Any]:
        return {
            name: value
            for name, value in self.read().items()
            if value is not (before := self._as_built.get(name, _MISSING)) and name not in self.of_the_step
            if not (_is_plain(value) and _is_plain(before) and value == before)
        }


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, str) or isinstance(value, float)

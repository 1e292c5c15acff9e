"""The parts of a model that FSDP gathers one at a time, wrapped so that it leaves the gradients' bits alone.

FSDP would put an autograd node on a module's inputs, to learn when its backward pass is over. That regroups the sum of
an input's gradients, if it has users both inside and outside. So FSDP sees neither inputs nor outputs here, but two
empty tensors, made before and after the call. Autograd runs the newest node first, so they enclose the call's nodes.
"""

from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from lockstep import compat
from lockstep.cluster.health.waits import Waits


class Call(NamedTuple):
    inputs: Any
    output: Any
    opening: torch.Tensor  # when its gradient is due, the call's backward pass is over
    closing: torch.Tensor  # a backward pass that reaches it gathers the weights again


class Listener:
    """Is told what the units do. This plain one does nothing."""

    in_backward = False
    """Then a call is activation checkpointing's second, and FSDP sees it as it is."""

    def entering(self, unit: "Unit") -> None:
        """Before the weights are gathered."""

    def entered(self, unit: "Unit") -> None:
        pass

    def called(self, unit: "Unit", call: Call) -> None:
        pass

    def recomputed(self, unit: "Unit", output: Any) -> Any:
        return output

    def has_gradient(self, parameter: nn.Parameter, gathered: torch.Tensor) -> None:
        pass


class Unit:
    def __init__(
        self, name: str, module: Any, mesh: DeviceMesh, device: torch.device, waits: Waits, is_root: bool = False
    ) -> None:
        """Moves the module to the device, and shards those of its parameters that no other unit has."""
        self.name, self.module, self.is_root, self._waits = name, module, is_root, waits
        self.listener = Listener()
        self._keys = [key for key, parameter in module.named_parameters() if not compat.is_sharded(parameter)]
        self._token = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
        self._inputs: Any = None  # this and the next two, of the call that is under way
        self._opening: Any = None
        self._output: Any = None
        self._watched: set[int] = set()
        self.gathered: list[torch.Tensor] = []  # FSDP keeps these, and only frees their memory
        hook = torch.compiler.disable
        module.register_forward_pre_hook(hook(self._show_inputs), prepend=True, with_kwargs=True)
        module.register_forward_hook(hook(self._hide_output))
        fully_shard(module, mesh=mesh, reshard_after_forward=not is_root)
        module.register_forward_pre_hook(hook(self._hide_inputs), prepend=True, with_kwargs=True)
        module.register_forward_hook(hook(self._show_output))
        self.parameters = self._current()

    def _current(self) -> list[Any]:
        return [self.module.get_parameter(key) for key in self._keys]

    def _hide_inputs(self, module: nn.Module, arguments: Any, options: Any) -> Any:
        self.listener.entering(self)
        self._waits.begin()
        self._inputs = None if self.listener.in_backward else (arguments, options)
        return self._inputs and ((self._token,), {})

    def _show_inputs(self, module: nn.Module, arguments: Any, options: Any) -> Any:
        self._waits.end()
        self._opening = self._inputs and arguments[0]
        self.gathered = self.gathered or self._current()
        for number, (parameter, gathered) in enumerate(zip(self.parameters, self.gathered, strict=True)):
            if gathered.requires_grad and number not in self._watched:
                self._watched.add(number)
                compat.copy_hooks(parameter, gathered)
                gathered.register_post_accumulate_grad_hook(partial(self._has_gradient, parameter))
        self.listener.entered(self)
        return self._inputs

    def _hide_output(self, module: nn.Module, arguments: Any, output: Any) -> Any:
        inputs, opening, self._inputs, self._opening = self._inputs, self._opening, None, None
        if opening is None:
            return self.listener.recomputed(self, output)
        if output is None:  # a hook could not give that back
            return None
        self._output, closing = output, opening.clone()
        self.listener.called(self, Call(inputs, output, opening, closing))
        return closing

    def _show_output(self, module: nn.Module, arguments: Any, closing: Any) -> Any:
        output, self._output = self._output, None
        return output

    def _has_gradient(self, parameter: nn.Parameter, gathered: torch.Tensor) -> None:
        self.listener.has_gradient(parameter, gathered)


def blocks(model: nn.Module) -> list[nn.Module]:
    """The modules that are gathered one at a time: members of a Sequential or ModuleList, unless they share weights."""
    uses = _uses(model)
    return _blocks_in(model, uses, half=sum(parameter.numel() for parameter in uses) / 2)


def _blocks_in(parent: nn.Module, uses: Counter[nn.Parameter], half: float) -> list[nn.Module]:
    # As a closure this would be a reference cycle, and keep every whole weight on the device until it is collected.
    found = []
    for child in parent.children():
        own = _uses(child)
        is_member = isinstance(parent, nn.Sequential | nn.ModuleList) and type(child).forward is not nn.Module.forward
        is_block = is_member and own and all(uses[parameter] == times for parameter, times in own.items())
        if is_block and sum(parameter.numel() for parameter in own) <= half:
            found.append(child)
        else:
            found += _blocks_in(child, uses, half) or ([child] if is_block else [])
    return found


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def listen(units: Collection[Unit], listener: Listener) -> None:
    for unit in units:
        unit.listener = listener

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
from lockstep.cluster.health.watchdog import Waits


class Call(NamedTuple):
    """One call of a unit, with the two empty tensors that enclose it in autograd's graph."""

    inputs: Any
    output: Any
    opening: torch.Tensor  # when its gradient is due, the call's backward pass is over
    closing: torch.Tensor  # a backward pass that reaches it gathers the weights again


class Listener:
    """Is told what the units do. This base class does nothing about it."""

    in_backward = False
    """Whether the backward pass is running. A call is then activation checkpointing's, and FSDP sees it as it is."""

    def entering(self, unit: "Unit") -> None:
        """Called before the unit's weights are gathered."""

    def entered(self, unit: "Unit") -> None:
        """Called after the unit's weights are gathered, before its forward method."""

    def called(self, unit: "Unit", call: Call) -> None:
        """Called after the unit's forward method, unless that has returned None."""

    def recomputed(self, unit: "Unit", output: Any) -> Any:
        """Called instead of `called` during the backward pass. Return the output to go on with."""
        return output

    def has_gradient(self, parameter: nn.Parameter, gathered: torch.Tensor) -> None:
        """Called when the whole, `gathered` weight of a sharded parameter has got a gradient."""


class Unit:
    """A module that FSDP gathers as a whole.

    In each call its hooks run in this order: `_hide_inputs`, FSDP's gather, `_show_inputs`, the module's forward
    method, `_hide_output`, FSDP's release, `_show_output`.
    """

    def __init__(
        self, name: str, module: Any, mesh: DeviceMesh, device: torch.device, waits: Waits, is_root: bool = False
    ) -> None:
        """Shard those of the module's parameters that no other unit has."""
        self.name = name
        self.module = module
        self.is_root = is_root
        self.listener = Listener()
        self.gathered: list[torch.Tensor] = []
        """The whole weights, known after the first call. FSDP keeps these tensors, and only frees their memory."""
        self._waits = waits
        self._keys = [key for key, parameter in module.named_parameters() if not compat.is_sharded(parameter)]
        self._token = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
        self._hooked: set[int] = set()  # the numbers of the whole weights that report their gradients

        # The call that is under way.
        self._inputs: Any = None
        self._opening: Any = None
        self._output: Any = None

        uncompiled = torch.compiler.disable
        module.register_forward_pre_hook(uncompiled(self._show_inputs), prepend=True, with_kwargs=True)
        module.register_forward_hook(uncompiled(self._hide_output))
        fully_shard(module, mesh=mesh, reshard_after_forward=not is_root)
        module.register_forward_pre_hook(uncompiled(self._hide_inputs), prepend=True, with_kwargs=True)
        module.register_forward_hook(uncompiled(self._show_output))
        self.parameters = self._current_parameters()

    def _current_parameters(self) -> list[Any]:
        """Return what the module holds now: whole weights during a call, and otherwise shards."""
        return [self.module.get_parameter(key) for key in self._keys]

    def _hide_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self.listener.entering(self)
        self._waits.begin()
        if self.listener.in_backward:
            self._inputs = None
            return None
        self._inputs = (args, kwargs)
        return (self._token,), {}

    def _show_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._waits.end()
        self._opening = None if self._inputs is None else args[0]
        if not self.gathered:
            self.gathered = self._current_parameters()
        for number, (parameter, gathered) in enumerate(zip(self.parameters, self.gathered, strict=True)):
            if gathered.requires_grad and number not in self._hooked:
                self._hooked.add(number)
                compat.copy_hooks(parameter, gathered)
                gathered.register_post_accumulate_grad_hook(partial(self._has_gradient, parameter))
        self.listener.entered(self)
        return self._inputs

    def _hide_output(self, module: nn.Module, args: Any, output: Any) -> Any:
        inputs = self._inputs
        opening = self._opening
        self._inputs = None
        self._opening = None
        if opening is None:
            return self.listener.recomputed(self, output)
        if output is None:  # a hook cannot give None back, as that means "leave the output as it is"
            return None
        self._output = output
        closing = opening.clone()
        self.listener.called(self, Call(inputs, output, opening, closing))
        return closing

    def _show_output(self, module: nn.Module, args: Any, closing: Any) -> Any:
        output = self._output
        self._output = None
        return output

    def _has_gradient(self, parameter: nn.Parameter, gathered: torch.Tensor) -> None:
        self.listener.has_gradient(parameter, gathered)


def blocks(model: nn.Module) -> list[nn.Module]:
    """Return the modules to gather one at a time: members of a Sequential or ModuleList that share no weights.

    A member with more than half of the model is cut further, if it has blocks inside.
    """
    uses = _count_uses(model)
    return _blocks_in(model, uses, half=sum(parameter.numel() for parameter in uses) / 2)


def _blocks_in(parent: nn.Module, uses_in_model: Counter[nn.Parameter], half: float) -> list[nn.Module]:
    # As a closure this would be a reference cycle, and keep every whole weight on the device until it is collected.
    found = []
    for child in parent.children():
        uses = _count_uses(child)
        is_member = isinstance(parent, nn.Sequential | nn.ModuleList)
        is_callable = type(child).forward is not nn.Module.forward
        shares_weights = any(uses_in_model[parameter] != times for parameter, times in uses.items())
        is_block = is_member and is_callable and bool(uses) and not shares_weights
        if is_block and sum(parameter.numel() for parameter in uses) <= half:
            found.append(child)
            continue
        inner_blocks = _blocks_in(child, uses_in_model, half)
        found += [child] if is_block and not inner_blocks else inner_blocks
    return found


def _count_uses(module: nn.Module) -> Counter[nn.Parameter]:
    """Return under how many names the module holds each parameter."""
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def listen(units: Collection[Unit], listener: Listener) -> None:
    """Make these units report to `listener` from now on."""
    for unit in units:
        unit.listener = listener

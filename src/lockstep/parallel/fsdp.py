"""The `fsdp` strategy: FSDP2, where each rank holds only its rows of the weights, gradients and optimizer state."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from lockstep import compat
from lockstep.cluster.world import Link, World
from lockstep.compute.buffers import Buffers
from lockstep.compute.step_function import Caller
from lockstep.errors import InputError
from lockstep.parallel.paths import Paths
from lockstep.parallel.reducer import Reducer
from lockstep.parallel.rounds import InRounds, RoundsReducer


class Fsdp(InRounds):
    def __init__(self, model: nn.Module, world: World, link: Link) -> None:
        super().__init__(model, world, link)
        for name, parameter in model.named_parameters():
            if parameter.dim() == 0:
                raise InputError(f"fsdp cannot shard the scalar parameter {name}. Give it the shape (1,).")
            parameter.data = parameter.data.contiguous()
        assert link.group is not None
        mesh = DeviceMesh.from_group(link.group, link.device.type)
        self._blocks: list[Any] = list(blocks(model))
        for block in self._blocks:
            block.register_forward_hook(_no_views)
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
        self._root: Any = Caller(model)
        fully_shard(self._root, mesh=mesh, reshard_after_forward=False)
        units: list[Any] = [*self._blocks, self._root]
        self._paths = Paths(model, self._blocks, self._root, world)
        for unit in units:
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            # Around FSDP's own hook, which gathers.
            unit.register_forward_pre_hook(torch.compiler.disable(world.waits.begin), prepend=True)
            unit.register_forward_pre_hook(torch.compiler.disable(world.waits.end))

    def reducer(self, parameters: list[nn.Parameter], buffers: Buffers) -> Reducer:
        return _FsdpReducer(parameters, buffers, self.world, self.link, self._root, self._paths)

    @contextmanager
    def inference(self) -> Iterator[Callable[..., Any]]:
        # With the weights gathered once, ranks may run any code, for any number of batches, and never wait.
        with torch.no_grad():
            self._root(lambda model: None)  # FSDP sets itself up in the root's first forward pass
        for block in self._blocks:
            block.set_reshard_after_forward(False, recurse=False)
            block.unshard()
        try:
            yield self._root
        finally:
            for block in self._blocks:
                block.set_reshard_after_forward(True, recurse=False)
                block.reshard()
            self._root.reshard()


class _FsdpReducer(RoundsReducer):
    def __init__(
        self, parameters: list[nn.Parameter], buffers: Buffers, world: World, link: Link, root: Any, paths: Paths
    ) -> None:
        super().__init__(parameters, buffers, world, link, root)
        self._paths = paths

    def around(self, last: bool, filler: bool) -> AbstractContextManager[Any]:
        self._paths.begin()
        return nullcontext()

    def before_backward(self, loss: torch.Tensor) -> None:
        self._paths.end(loss)


def blocks(model: nn.Module) -> list[nn.Module]:
    """The modules that are gathered one at a time: members of a Sequential or ModuleList, unless they share weights."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    half = sum(parameter.numel() for parameter in uses) / 2

    def inside(parent: nn.Module) -> list[nn.Module]:
        found = []
        for child in parent.children():
            own = Counter(parameter for _, parameter in child.named_parameters(remove_duplicate=False))
            is_member = (
                isinstance(parent, nn.Sequential | nn.ModuleList) and type(child).forward is not nn.Module.forward
            )
            is_block = is_member and own and all(uses[parameter] == times for parameter, times in own.items())
            if is_block and sum(parameter.numel() for parameter in own) <= half:
                found.append(child)
            else:
                found += inside(child) or ([child] if is_block else [])
        return found

    return inside(model)


def _no_views(module: nn.Module, inputs: Any, output: Any) -> Any:
    # FSDP hooks the backward pass onto a block's output, and an in-place ReLU on a view would drop that hook.
    return output.clone() if isinstance(output, torch.Tensor) and compat.is_view(output) else output

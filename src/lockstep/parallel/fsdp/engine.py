"""The engine of `fsdp`, on several processes."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lockstep import compat
from lockstep.cluster import processes
from lockstep.cluster.notices import Notices
from lockstep.cluster.world import Link, World
from lockstep.compute.buffers import Buffers
from lockstep.compute.step_function import Caller
from lockstep.data.order import Batch, MicroBatch
from lockstep.errors import InputError
from lockstep.parallel.fsdp.paths import Paths
from lockstep.parallel.fsdp.reducer import FsdpReducer, refuse_gradients
from lockstep.parallel.fsdp.units import Call, Listener, Unit, blocks, listen
from lockstep.parallel.strategy import Engine, Reducer, with_fillers

_GATHERED_SHARE = 0.25  # of a rank's free memory, which the whole weights may take outside a step


class FsdpEngine(Engine):
    """Cuts the model into units that FSDP2 gathers one at a time: its blocks, and a root with all the rest."""

    needs_fillers = True

    def __init__(self, model: nn.Module, world: World, link: Link, notices: Notices, autocasts: bool) -> None:
        """The model may be on the host. It reaches the device one block at a time."""
        self._world = world
        self._link = link
        self._notices = notices
        self._autocasts = autocasts
        self._paths = Paths(world)

        # Sharding replaces the parameters. They must keep their hooks, and the attributes that optimizers' groups are
        # often chosen by.
        hook_holders = {}
        attributes = {}
        for name, parameter in model.named_parameters():
            if parameter.dim() == 0:
                raise InputError(f"fsdp cannot shard the scalar parameter {name}. Give it the shape (1,).")
            hook_holders[name] = compat.copy_hooks(parameter, torch.empty(0, requires_grad=True))
            attributes[name] = vars(parameter)

        assert link.group is not None
        device = link.device
        mesh = DeviceMesh.from_group(link.group, device.type)
        names = {module: name for name, module in model.named_modules()}
        distinct_blocks = dict.fromkeys(blocks(model))
        self._blocks = [Unit(names[block], block.to(device), mesh, device, world.waits) for block in distinct_blocks]
        self._root = Unit("the model", Caller(model.to(device)), mesh, device, world.waits, is_root=True)
        self._units = [*self._blocks, self._root]
        self._keep_gathered(self._blocks[-1:])  # the backward pass needs that one at once

        for name, parameter in model.named_parameters():
            compat.copy_hooks(hook_holders[name], parameter)
            vars(parameter).update(attributes[name])

    def share(self, batch: Batch) -> list[MicroBatch]:
        """Give micro-batch i to rank i % N, so that each round covers neighbouring leaves of the sum's tree."""
        world = self._world
        return with_fillers(batch.micro_batches[world.rank :: world.size], batch, world.size)

    def reducer(self, parameters: list[nn.Parameter], buffers: Buffers) -> Reducer:
        recasts = self._autocasts and self._is_too_large()
        return FsdpReducer(
            parameters, buffers, self._units, self._paths, self._world, self._link, self._notices, recasts
        )

    @contextmanager
    def inference(self) -> Iterator[Callable[..., object]]:
        with self.alone() as is_gathered:
            if is_gathered:
                yield self._root.module
                return
            on_demand = _OnDemand(self._blocks, self._world)
            listen(self._units, on_demand)
            try:
                yield self._root.module
            except RuntimeError as error:
                if "DTensor" in str(error):
                    error.add_note(
                        "This model is too large to be gathered whole, so a block has its weights only while it is "
                        "called. Call the blocks themselves, not their parts or other methods."
                    )
                raise
            on_demand.serve_the_others()

    @contextmanager
    def alone(self) -> Iterator[bool]:
        """Gather the whole model, if it fits on every rank. All ranks must enter this together."""
        is_too_large = any(self._world.highest(bytes([self._is_too_large()])))
        gathered = [] if is_too_large else self._blocks
        try:
            with torch.no_grad():
                self._root.module(lambda model: None)  # FSDP sets itself up in the root's first forward pass
            self._keep_gathered(gathered)
            for block in gathered:
                block.module.unshard()
            yield not is_too_large
        finally:
            listen(self._units, Listener())
            self._keep_gathered(self._blocks[-1:])
            for unit in self._units:
                for weight in unit.gathered:
                    weight.grad = None
            compat.reset_fsdp(self._root.module)

    def _keep_gathered(self, kept: list[Unit]) -> None:
        """Choose the blocks whose whole weights are not freed when their call ends."""
        for block in self._blocks:
            block.module.set_reshard_after_forward(block not in kept, recurse=False)

    def _is_too_large(self) -> bool:
        """Return whether the whole weights would take too much of this rank's free memory."""
        size = sum(parameter.nbytes for block in self._blocks for parameter in block.parameters)
        return size > _GATHERED_SHARE * self._free_bytes()

    def _free_bytes(self) -> float:
        device = self._link.device
        if device.type == "cpu":
            return (processes.available_memory() or math.inf) / self._world.local_size  # 0 if the system does not tell
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached


class _OnDemand(Listener):
    """Gathers blocks for inference, when the model is too large to be gathered whole.

    Before each block the ranks say which they need, and all join every gather. So each may still run any code for any
    number of batches, as generating text does.
    """

    def __init__(self, blocks: list[Unit], world: World) -> None:
        self._blocks = blocks
        self._world = world

    def entering(self, unit: Unit) -> None:
        if not unit.is_root:
            unit.module.reshard()  # a call that has failed leaves it gathered
            self._gather(unit)

    def called(self, unit: Unit, call: Call) -> None:
        refuse_gradients(unit, call, self)

    def serve_the_others(self) -> None:
        """Keep joining the other ranks' gathers until they are done too."""
        while self._gather(None):
            pass

    def _gather(self, needed: Unit | None) -> bool:
        """Gather each block that some rank needs, and keep the `needed` one. Return whether there was any."""
        with self._world.waits, torch.inference_mode(False), torch.no_grad():
            wanted = self._world.highest(bytes(block is needed for block in self._blocks))
            for block in itertools.compress(self._blocks, wanted):
                block.module.unshard()
                if block is not needed:
                    block.module.reshard()
        return any(wanted)

"""The engine of `fsdp`, on several processes."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lockstep import compat
from lockstep.cluster.notices import Notices
from lockstep.cluster.world import Link, World
from lockstep.compute.buffers import Buffers
from lockstep.compute.step_function import Caller
from lockstep.data.order import Batch, MicroBatch
from lockstep.errors import InputError
from lockstep.parallel.fsdp.paths import Paths
from lockstep.parallel.fsdp.reducer import FsdpReducer, refuse_gradients
from lockstep.parallel.fsdp.units import Call, Listener, Unit, blocks, listen
from lockstep.parallel.strategy import Engine, Reducer

_GATHERED_SHARE = 0.25  # of a rank's free memory, which the whole weights may take outside a step


class FsdpEngine(Engine):
    needs_fillers = True

    def __init__(self, model: nn.Module, world: World, link: Link, notices: Notices, autocasts: bool) -> None:
        """The model may be on the host. It reaches the device one block at a time."""
        self.world, self.link = world, link
        self._notices, self._autocasts, self._paths, extras = notices, autocasts, Paths(world), {}
        for name, parameter in model.named_parameters():
            if parameter.dim() == 0:
                raise InputError(f"fsdp cannot shard the scalar parameter {name}. Give it the shape (1,).")
            extras[name] = compat.copy_hooks(parameter, torch.empty(0, requires_grad=True)), vars(parameter)
        assert link.group is not None
        shared = DeviceMesh.from_group(link.group, link.device.type), link.device, world.waits
        names = {module: name for name, module in model.named_modules()}
        self._blocks = [Unit(names[block], block.to(link.device), *shared) for block in dict.fromkeys(blocks(model))]
        self._root = Unit("the model", Caller(model.to(link.device)), *shared, is_root=True)
        self._units = [*self._blocks, self._root]
        self._keep_gathered(self._blocks[-1:])  # the backward pass needs that one at once
        for name, parameter in model.named_parameters():  # optimizers' groups are often chosen by such attributes
            hooks, attributes = extras[name]
            vars(compat.copy_hooks(hooks, parameter)).update(attributes)

    def share(self, batch: Batch) -> list[MicroBatch]:
        """Dealt like cards. A rank that gets none in the last round runs a filler, whose gradient is dropped."""
        own, rounds = (
            batch.micro_batches[self.world.rank :: self.world.size],
            -(-len(batch.micro_batches) // self.world.size),
        )
        return own + [batch.micro_batches[0]._replace(filler=True)] * (rounds - len(own))

    def reducer(self, parameters: list[nn.Parameter], buffers: Buffers) -> Reducer:
        shared, recasts = (self._paths, self.world, self.link, self._notices), self._autocasts and self._is_too_large()
        return FsdpReducer(parameters, buffers, self._units, *shared, recasts)

    @contextmanager
    def inference(self) -> Iterator[Callable[..., object]]:
        with self.alone() as is_gathered:
            if is_gathered:
                yield self._root.module
                return
            listen(self._units, server := _OnDemand(self._blocks, self.world))
            try:
                yield self._root.module
            except RuntimeError as error:
                if "DTensor" in str(error):
                    error.add_note(
                        "This model is too large to be gathered whole, so a block has its weights only while it is "
                        "called. Call the blocks themselves, not their parts or other methods."
                    )
                raise
            while server.gather(None):
                pass

    @contextmanager
    def alone(self) -> Iterator[bool]:
        too_large = any(self.world.highest(bytes([self._is_too_large()])))
        gathered = [] if too_large else self._blocks
        try:
            with torch.no_grad():
                self._root.module(lambda model: None)  # FSDP sets itself up in the root's first forward pass
            self._keep_gathered(gathered)
            for block in gathered:
                block.module.unshard()
            yield not too_large
        finally:
            listen(self._units, Listener())
            self._keep_gathered(self._blocks[-1:])
            for unit in self._units:
                for weight in unit.gathered:
                    weight.grad = None
            compat.reset_fsdp(self._root.module)

    def _keep_gathered(self, kept: list[Unit]) -> None:
        """Which blocks are not freed when their call ends."""
        for block in self._blocks:
            block.module.set_reshard_after_forward(block not in kept, recurse=False)

    def _is_too_large(self) -> bool:
        size = sum(parameter.nbytes for block in self._blocks for parameter in block.parameters)
        return size > _GATHERED_SHARE * self._free_bytes()

    def _free_bytes(self) -> float:
        device = self.link.device
        if device.type == "cpu":
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / self.world.local_size
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached


class _OnDemand(Listener):
    """Before each block the ranks say which they need, and all join every gather.

    So they may still run any code for any number of batches, as generating text does.
    """

    def __init__(self, blocks: list[Unit], world: World) -> None:
        self._blocks, self._world = blocks, world

    def entering(self, unit: Unit) -> None:
        if not unit.is_root:
            unit.module.reshard()  # a call that has failed leaves it gathered
            self.gather(unit)

    def called(self, unit: Unit, call: Call) -> None:
        refuse_gradients(unit, call, self)

    def gather(self, own: Unit | None) -> bool:
        """False once no rank needs any."""
        with self._world.waits, torch.inference_mode(False), torch.no_grad():
            wanted = self._world.highest(bytes(block is own for block in self._blocks))
            for block in (block for block, flag in zip(self._blocks, wanted, strict=True) if flag):
                block.module.unshard()
                if block is not own:
                    block.module.reshard()
        return any(wanted)

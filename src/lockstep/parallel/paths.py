"""Checking that all ranks take one path through the model, as FSDP pairs their collectives by order alone."""

import zlib
from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from lockstep.cluster.world import World
from lockstep.errors import InputError

# A rank that skips a block leaves the others stuck in its gather. Seeing that in time costs a message for each block.
_CLOSELY_WATCHED = 32


class Paths:
    """Compares each micro-batch's blocks and used parameters between the ranks. Make it after sharding."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], root: nn.Module, world: World) -> None:
        self._world, self._rounds = world, 0
        self._called: list[str] | None = None  # during a training forward pass
        self._names: dict[torch.Tensor, str] = {}  # of the gathered parameters
        self._unnamed = {*blocks, root}
        root.register_forward_pre_hook(partial(self._name, root, model, ""))
        for name, module in model.named_modules():
            if module in self._unnamed:
                module.register_forward_pre_hook(partial(self._enter, name), prepend=True)
                module.register_forward_pre_hook(partial(self._name, module, module, name))

    def begin(self) -> None:
        self._called, self._rounds = [], self._rounds + 1

    def end(self, loss: torch.Tensor) -> None:
        called, self._called = self._called or [], None
        self._compare([*called, *sorted(self._names[leaf] for leaf in _leaves(loss) if leaf in self._names)])

    @torch.compiler.disable
    def _enter(self, name: str, *hook_arguments: object) -> None:
        if self._called is not None:
            self._called.append(name)
            if self._rounds <= _CLOSELY_WATCHED:
                self._compare(self._called)

    @torch.compiler.disable
    def _name(self, unit: nn.Module, module: nn.Module, prefix: str, *hook_arguments: object) -> None:
        if unit in self._unnamed:
            self._unnamed.remove(unit)
            self._names |= {parameter: name for name, parameter in module.named_parameters(prefix)}

    def _compare(self, path: list[str]) -> None:
        code = zlib.crc32(repr(path).encode()).to_bytes(4)
        both = code + bytes(255 - byte for byte in code)
        if self._world.highest(both) == both:
            return
        paths = self._world.all_gather(path)
        at = next(at for at in range(max(map(len, paths))) if len({tuple(other[at : at + 1]) for other in paths}) > 1)
        name = next(other[at] for other in paths if other[at:])
        raise InputError(
            f"Under fsdp all ranks must use the same parameters in the same order, but they part at {name}. "
            "Use --strategy exact or ddp for a model whose path depends on its data or on chance."
        )


def _leaves(loss: torch.Tensor) -> list[torch.Tensor]:
    """The tensors to which a backward pass would give a gradient."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]

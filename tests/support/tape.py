"""A CPU stand-in for a CUDA graph, with the property that matters: a replay runs the recorded kernels on the recorded
memory, and none of the Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        result = function(*args, **kwargs or {})
        if function.namespace == "aten" and not function.is_view:
            self.calls.append(
                (function, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result)))
            )
        return result

    def replay(self):
        with torch.no_grad():
            for function, args, kwargs, recorded in self.calls:
                for old, new in zip(tree_leaves(recorded), tree_leaves(function(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


class TapeRecorder:
    can_lend = False

    def __init__(self):
        self.recorded = self.replays = 0

    def copies_to_host(self, size):
        return False

    def rehearse(self, function, in_pool):
        with Tape():
            return function()

    def has_room(self, more):
        return True

    def release(self):
        return self.recorded > 0

    def record(self, function):
        with Tape() as tape:
            outputs = function()
        self.recorded += 1

        def replay():
            self.replays += 1
            tape.replay()

        return outputs, replay

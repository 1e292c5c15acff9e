"""`sync_batchnorm` under `exact`: a rank's micro-batches run as coroutines, and all meet at each BatchNorm layer.

One backward pass then serves them all. Each micro-batch's gradient lands on its own aliases of the parameters, and goes
into the fixed sum as any other does.
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep import compat, pytree
from lockstep.cluster.world import Link, World
from lockstep.compute import determinism
from lockstep.compute.buffers import Buffers
from lockstep.compute.graph_replay import Graphs, Replayer
from lockstep.compute.metrics import Metrics, Total
from lockstep.compute.micro_batch import Runner, Slot, backward, forward
from lockstep.data.inputs import Input
from lockstep.data.order import Batch
from lockstep.errors import InputError
from lockstep.parallel.sync_batchnorm import coroutines
from lockstep.parallel.sync_batchnorm.batch_statistics import Call, Gather, normalise
from lockstep.parallel.sync_batchnorm.coroutines import Coroutine


class _Stop(NamedTuple):
    """Where a micro-batch waits."""

    layer: str
    channels: int = 0  # none at the step's end
    sends_gradient: bool = False

    def encode(self) -> bytes:
        """With its complement, so that the largest of each byte over several equals it only if all are equal."""
        code = struct.pack("II?", zlib.crc32(self.layer.encode()), self.channels, self.sends_gradient)
        return code + bytes(255 - byte for byte in code)


_END = _Stop("the end of the step")


class _Deferred(Slot):
    """Keeps what a micro-batch hands in, until all have ended."""

    def __init__(self, coroutine: Coroutine) -> None:
        self.coroutine = coroutine
        self.root: tuple[torch.Tensor, torch.Tensor] | None = None
        self.loss: torch.Tensor | None = None
        self.result: Any = None

    def backward(self, loss: torch.Tensor, scale: torch.Tensor, only: list[nn.Parameter] | None) -> None:
        if loss.requires_grad:
            self.root = loss, scale
        else:
            backward(loss, scale, only)  # which says what is wrong

    def add(self, buffer_change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        self.loss = loss
        return b""


class SyncBatchNormRunner(Runner):
    """Does all the work of another runner in `prepare`. `run` only hands the results in."""

    def __init__(
        self, inner: Runner, model: nn.Module, trained: list[nn.Parameter], buffers: Buffers, graphs: Graphs,
        world: World, link: Link,
    ) -> None:  # fmt: skip
        super().__init__(model, inner.step, buffers, None, Replayer("step", graphs))
        self._replayer.give_up("with sync_batchnorm its micro-batches wait for each other")
        self._inner, self._trained, self._world, self._link = inner, set(trained), world, link
        self._modules = list(model.modules())
        if any(isinstance(module, torch.jit.ScriptModule) for module in self._modules):
            raise InputError("sync_batchnorm cannot reach into TorchScript. Return the model without torch.jit.")
        self._names = {tensor: name for name, tensor in (*model.named_buffers(), *model.named_parameters())}
        self._done: dict[int, _Deferred] = {}
        self._tried = 0  # how many micro-batches have been tried side by side

    @property
    def inner(self) -> Runner:
        return self._inner

    def prepare(self, inputs: Iterable[Input], batch: Batch | None = None) -> Iterable[Input]:
        assert batch is not None
        inputs = list(self._inner.prepare(inputs, batch))
        items = [item for item in inputs if item.size]
        gather = Gather(len(batch.micro_batches), [item.micro.number for item in items], self._world, self._link)
        with torch.compiler.set_stance("force_eager"):  # a compiled frame cannot wait
            if min(2, len(items)) > self._tried:
                self._tried = min(2, len(items))
                self._try_out(items[:2])
            done = self._run_together(items, gather)
        self._done = {item.micro.number: own for item, own in zip(items, done, strict=True)}
        return inputs

    def run(self, item: Input, slot: Slot) -> Any:
        if (done := self._done.pop(item.micro.number, None)) is None:
            return self._nothing(slot)
        with self._buffers.restored(), slot.collecting():
            done.coroutine.leave_state()
            if done.loss is None:
                return done.result
            for parameter in self._trained:
                alias = done.coroutine.aliases[parameter]
                parameter.grad, alias.grad = alias.grad, None
            return done.result._replace(used=slot.add(self._buffers.change(slot.role, item.size), done.loss))

    def reported(self, item: Input, metrics: Metrics) -> Metrics | None:
        return self._inner.reported(item, metrics)

    def complete(self, total: Total) -> Total:
        return self._inner.complete(total)

    def set_step(self, step: int) -> None:
        self._inner.set_step(step)

    def check_graphs(self, now: bool = False) -> None:
        self._inner.check_graphs(now)

    def _run_together(self, items: Sequence[Input], gather: Gather | None) -> list[_Deferred]:
        """Without `gather`, each micro-batch is normalised by itself, though they still take turns."""
        with ExitStack() as stack:
            stack.enter_context(compat.replacing_batch_norm(_batch_norm))
            tasks = [stack.enter_context(closing(self._start(item, len(items) > 1))) for item in items]
            tokens: list[torch.Tensor] = []
            answers: list[Any] = [()] * len(tasks)
            while True:
                asked = [task.resume(*answer) for task, answer in zip(tasks, answers, strict=True)]
                if gather is None:
                    if any(task.is_done for task in tasks):
                        break
                    answers = [(_by_itself(call),) for call in asked]
                    continue
                stop = self._agree([_END if t.is_done else self._stop(t, c) for t, c in zip(tasks, asked, strict=True)])
                if not stop.channels:
                    break
                token, outputs = normalise(asked, stop.channels, stop.sends_gradient, gather)
                tokens += [token] if stop.sends_gradient else []
                answers = [(output,) for output in outputs]
            done = [_Deferred(task) for task in tasks]
            for item, output, own in zip(items, asked, done, strict=True):
                own.result = self._inner.take_output(item, output, own)
            self._backward([own.root for own in done if own.root], tokens, gather)
        return done

    def _start(self, item: Input, has_company: bool) -> Coroutine:
        def as_coroutine(model: nn.Module, batch: Any) -> Coroutine:
            step = partial(self.step.function, model, batch)
            return Coroutine(step, self._modules, self._trained, self.step.device, has_company)

        return forward(item, as_coroutine, self._model, self.step.device, self.step.running())

    def _stop(self, task: Coroutine, call: Call) -> _Stop:
        layer = task.original(call.weight if call.running_mean is None else call.running_mean)
        name = self._names.get(layer, "").rpartition(".")[0] or f"a layer of {call.input.shape[1]} channels"
        return _Stop(name, call.input.shape[1], call.input.requires_grad)

    def _agree(self, stops: list[_Stop]) -> _Stop:
        """Where all ranks' micro-batches wait. A rank that has none learns it here."""
        codes = [stop.encode() for stop in stops] or [bytes(len(_END.encode()))]
        with self._world.waits:
            highest = self._world.highest(bytes(map(max, zip(*codes, strict=True))))
        half = len(highest) // 2
        if not any(highest):
            return _END
        if highest[half:] == bytes(255 - byte for byte in highest[:half]):
            return _Stop("", *struct.unpack("II?", highest[:half])[1:])
        first, second = [*dict.fromkeys(stop for theirs in self._world.all_gather(stops) for stop in theirs)][:2]
        other = "the same layer, but only one needs a gradient" if first[:2] == second[:2] else second.layer
        raise InputError(
            "With sync_batchnorm, all of a step's micro-batches must meet the same BatchNorm layers in the same order, "
            f"but one has come to {first.layer} and another to {other}. Run every layer for every micro-batch and mask "
            "its output, or leave sync_batchnorm out."
        )

    def _backward(self, roots: list[Any], tokens: list[torch.Tensor], gather: Gather | None) -> None:
        """If the loss of any rank's micro-batch leads back to a layer, every rank's backward pass must visit it."""
        while tokens and self._world.size > 1:
            nodes = _nodes_before([root for root, _ in roots])
            own = bytes(token.grad_fn in nodes for token in tokens)
            with self._world.waits:
                flags = self._world.highest(own + bytes(1 - flag for flag in own))
            reached, missed = flags[: len(own)], flags[len(own) :]
            if not any(map(min, reached, missed)):
                break
            roots += [(token, token.detach()) for token, flag in zip(tokens, reached, strict=True) if flag]
        if gather is not None:
            gather.backward_may_run = True
        before = {parameter: parameter.grad for parameter in self._model.parameters()}
        for parameter in before:
            parameter.grad = None
        torch.autograd.backward([root for root, _ in roots], [scale for _, scale in roots])
        bypassed = [self._names[parameter] for parameter in before if parameter.grad is not None]
        for parameter, grad in before.items():
            parameter.grad = grad
        if bypassed:
            raise InputError(
                f"The step reaches {bypassed[0]} by a reference of its own, or in reentrant checkpointing. With "
                "sync_batchnorm, take parameters from their modules in each call, and use use_reentrant=False."
            )

    def _try_out(self, items: Sequence[Input]) -> None:
        """A micro-batch must give the same bits alone and in company.

        This also meets any op that has no deterministic kernel, while no other rank waits for this one.
        """

        def first_of(items: Sequence[Input], no_inputs: object = None) -> list[torch.Tensor]:
            own = self._run_together([item.copy() for item in items], None)[0]
            grads = [alias.grad for alias in own.coroutine.aliases.values()]
            return pytree.tensors_in([own.result if own.loss is None else own.loss[:1], grads])

        if len(items) == 1 and not determinism.is_strict():
            return
        alone: Callable[[], Any] = partial(self._replayer.run, partial(first_of, items[:1]), (), 0)
        expected, together = alone(), None
        if len(items) > 1:
            with suppress(Exception):  # if they part ways, the step itself says where
                together = first_of(items)
        if together is not None and not pytree.same_bits(expected, together) and pytree.same_bits(expected, alone()):
            raise InputError(
                "With sync_batchnorm a process runs its micro-batches by turns, and this step's disturb each other: "
                "it keeps a value in a list, a dict or a global, as a forward hook may. Keep such a value in an "
                "attribute of a module (module.features = output), or return it from forward."
            )


def _batch_norm(*arguments: Any) -> torch.Tensor:
    """In the place of `torch.batch_norm`."""
    x, weight, bias, running_mean, running_var, training, momentum, eps, _ = arguments
    if not training:
        return torch.ops.aten.batch_norm(*arguments)
    if not coroutines.is_inside() or compat.has_pinned_thread_state():
        raise InputError(
            "With sync_batchnorm, a BatchNorm layer cannot train inside activation checkpointing, inference_mode or "
            "another thread. Use no_grad for inference_mode, checkpoint only the parts between such layers, or use "
            "--strategy ddp."
        )
    if not torch.is_grad_enabled():
        x, weight, bias = (None if tensor is None else tensor.detach() for tensor in (x, weight, bias))
    return coroutines.wait(Call(x, weight, bias, running_mean, running_var, momentum, eps))


def _by_itself(call: Call) -> torch.Tensor:
    return (
        torch.ops.aten.batch_norm(*call[:3], None, None, True, 0.0, call.eps, False)
        if call.input.numel()
        else call.input
    )


def _nodes_before(outputs: list[torch.Tensor]) -> set[Any]:
    seen, waiting = set(), [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen

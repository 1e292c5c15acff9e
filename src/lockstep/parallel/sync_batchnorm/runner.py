"""`sync_batchnorm` under `exact`: a rank's micro-batches run as coroutines, and all meet at each BatchNorm layer.

One backward pass then serves them all. Each micro-batch's gradient lands on its own aliases of the parameters, and goes
into the fixed sum as any other does.
"""

import struct
import zlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, compress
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
from lockstep.parallel.exact.streaming import nodes_before
from lockstep.parallel.sync_batchnorm import coroutines
from lockstep.parallel.sync_batchnorm.batch_statistics import Call, Gather, normalise
from lockstep.parallel.sync_batchnorm.coroutines import Coroutine

_STOP_FORMAT = "II?"


class _Stop(NamedTuple):
    """Where a micro-batch waits: at a BatchNorm layer, or at the end of the step."""

    layer: str
    channels: int = 0  # 0 at the step's end
    sends_gradient: bool = False

    def encode(self) -> bytes:
        """Return a code and its complement. The highest bytes of several still have that form only if all are equal."""
        code = struct.pack(_STOP_FORMAT, zlib.crc32(self.layer.encode()), self.channels, self.sends_gradient)
        return code + _complement(code)


def _complement(code: bytes) -> bytes:
    return bytes(255 - byte for byte in code)


_END = _Stop("the end of the step")


class _Deferred(Slot):
    """A slot that only keeps what a micro-batch hands in, until all of them have ended their forward passes."""

    def __init__(self, coroutine: Coroutine) -> None:
        self.coroutine = coroutine
        self.root: tuple[torch.Tensor, torch.Tensor] | None = None  # of the backward pass: the loss and its scale
        self.loss: torch.Tensor | None = None
        self.result: Any = None

    def backward(self, loss: torch.Tensor, scale: torch.Tensor, only: list[nn.Parameter] | None) -> None:
        if loss.requires_grad:
            self.root = (loss, scale)
        else:
            backward(loss, scale, only)  # which says what is wrong

    def add(self, buffer_change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        self.loss = loss
        return b""


class SyncBatchNormRunner(Runner):
    """Does all the work of another runner in `prepare`. `run` only hands the results in."""

    def __init__(
        self,
        inner: Runner,
        model: nn.Module,
        trained: list[nn.Parameter],
        buffers: Buffers,
        graphs: Graphs,
        world: World,
        link: Link,
    ) -> None:
        super().__init__(model, inner.step, buffers, None, Replayer("step", graphs))
        self._replayer.give_up("with sync_batchnorm its micro-batches wait for each other")
        self._inner = inner
        self._trained = set(trained)
        self._world = world
        self._link = link
        self._modules = list(model.modules())
        if any(isinstance(module, torch.jit.ScriptModule) for module in self._modules):
            raise InputError("sync_batchnorm cannot reach into TorchScript. Return the model without torch.jit.")
        self._names = {tensor: name for name, tensor in (*model.named_buffers(), *model.named_parameters())}
        self._finished: dict[int, _Deferred] = {}  # by the micro-batch's number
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
            sample = items[:2]
            if len(sample) > self._tried:
                self._tried = len(sample)
                self._try_out(sample)
            finished = self._run_together(items, gather)
        self._finished = {item.micro.number: deferred for item, deferred in zip(items, finished, strict=True)}
        return inputs

    def run(self, item: Input, slot: Slot) -> Any:
        deferred = self._finished.pop(item.micro.number, None)
        if deferred is None:
            return self._nothing(slot)
        with self._buffers.restored(), slot.collecting():
            deferred.coroutine.leave_state()
            if deferred.loss is None:
                return deferred.result
            for parameter in self._trained:
                alias = deferred.coroutine.aliases[parameter]
                parameter.grad = alias.grad
                alias.grad = None
            used = slot.add(self._buffers.change(slot.role, item.size), deferred.loss)
            return deferred.result._replace(used=used)

    def reported(self, item: Input, metrics: Metrics) -> Metrics | None:
        return self._inner.reported(item, metrics)

    def complete(self, total: Total) -> Total:
        return self._inner.complete(total)

    def set_step(self, step: int) -> None:
        self._inner.set_step(step)

    def check_graphs(self, now: bool = False) -> None:
        self._inner.check_graphs(now)

    def _run_together(self, items: Sequence[Input], gather: Gather | None) -> list[_Deferred]:
        """Run these micro-batches forward by turns, and then backward in one pass.

        Without `gather` this is a trial, in which each is normalised by itself and no other rank is involved.
        """
        with ExitStack() as stack:
            stack.enter_context(compat.replacing_batch_norm(_batch_norm))
            tasks = [stack.enter_context(closing(self._start(item, len(items) > 1))) for item in items]
            if gather is None:
                tokens: list[torch.Tensor] = []
                outputs = _forward_apart(tasks)
            else:
                outputs, tokens = self._forward_together(tasks, gather)
            finished = [_Deferred(task) for task in tasks]
            for item, output, deferred in zip(items, outputs, finished, strict=True):
                deferred.result = self._inner.take_output(item, output, deferred)
            self._backward([deferred.root for deferred in finished if deferred.root], tokens, gather)
        return finished

    def _forward_together(self, tasks: list[Coroutine], gather: Gather) -> tuple[list[Any], list[torch.Tensor]]:
        """Run the tasks from layer to layer. Return their outputs, and a token for each layer that sends a gradient."""
        tokens: list[torch.Tensor] = []
        # A task gives a `Call` when it comes to a layer, and the step's output when it ends.
        results = [task.resume() for task in tasks]
        while True:
            stop = self._agree([self._stop(task, result) for task, result in zip(tasks, results, strict=True)])
            if not stop.channels:
                return results, tokens
            token, normalised = normalise(results, stop.channels, stop.sends_gradient, gather)
            if stop.sends_gradient:
                tokens.append(token)
            results = [task.resume(output) for task, output in zip(tasks, normalised, strict=True)]

    def _start(self, item: Input, has_company: bool) -> Coroutine:
        """Seed and transform a micro-batch, and return its step as a coroutine that has not run yet."""

        def as_coroutine(model: nn.Module, batch: Any) -> Coroutine:
            step = partial(self.step.function, model, batch)
            return Coroutine(step, self._modules, self._trained, self.step.device, has_company)

        return forward(item, as_coroutine, self._model, self.step.device, self.step.running())

    def _stop(self, task: Coroutine, call: Call) -> _Stop:
        """Return where a task waits, given what it has last returned."""
        if task.is_done:
            return _END
        channels = call.input.shape[1]
        tensor_of_layer = task.original(call.weight if call.running_mean is None else call.running_mean)
        name = self._names.get(tensor_of_layer, "").rpartition(".")[0]
        return _Stop(name or f"a layer of {channels} channels", channels, call.input.requires_grad)

    def _agree(self, stops: list[_Stop]) -> _Stop:
        """Return where all ranks' micro-batches wait, or raise if they differ. A rank with none learns it here."""
        length = struct.calcsize(_STOP_FORMAT)
        codes = [stop.encode() for stop in stops] or [bytes(2 * length)]
        highest_on_this_rank = bytes(map(max, zip(*codes, strict=True)))
        with self._world.waits:
            highest = self._world.highest(highest_on_this_rank)
        if not any(highest):  # no rank has a micro-batch with samples
            return _END
        if highest[length:] == _complement(highest[:length]):
            _, channels, sends_gradient = struct.unpack(_STOP_FORMAT, highest[:length])
            return _Stop("", channels, sends_gradient)
        distinct_stops = dict.fromkeys(chain.from_iterable(self._world.all_gather(stops)))
        first, second, *_ = distinct_stops
        is_same_layer = first.layer == second.layer and first.channels == second.channels
        other = "the same layer, but only one needs a gradient" if is_same_layer else second.layer
        raise InputError(
            "With sync_batchnorm, all of a step's micro-batches must meet the same BatchNorm layers in the same order, "
            f"but one has come to {first.layer} and another to {other}. Run every layer for every micro-batch and mask "
            "its output, or leave sync_batchnorm out."
        )

    def _backward(self, roots: list[Any], tokens: list[torch.Tensor], gather: Gather | None) -> None:
        """Run one backward pass for all of this rank's micro-batches. Each root is a loss and its scale."""
        if tokens and self._world.size > 1:
            roots = self._with_layers_of_other_ranks(roots, tokens)
        if gather is not None:
            gather.backward_may_run = True
        # The gradients belong on the aliases. One that lands on a real parameter has bypassed them.
        earlier_grads = {parameter: parameter.grad for parameter in self._model.parameters()}
        for parameter in earlier_grads:
            parameter.grad = None
        torch.autograd.backward([loss for loss, _ in roots], [scale for _, scale in roots])
        bypassed = [self._names[parameter] for parameter in earlier_grads if parameter.grad is not None]
        for parameter, grad in earlier_grads.items():
            parameter.grad = grad
        if bypassed:
            raise InputError(
                f"The step reaches {bypassed[0]} by a reference of its own, or in reentrant checkpointing. With "
                "sync_batchnorm, take parameters from their modules in each call, and use use_reentrant=False."
            )

    def _with_layers_of_other_ranks(self, roots: list[Any], tokens: list[torch.Tensor]) -> list[Any]:
        """Add roots until all ranks' backward passes visit the same layers, as each layer's has a collective."""
        while True:
            nodes = nodes_before(root for root, _ in roots)
            reached_here = bytes(token.grad_fn in nodes for token in tokens)
            missed_here = bytes(1 - flag for flag in reached_here)
            with self._world.waits:
                flags = self._world.highest(reached_here + missed_here)
            reached_by_some = flags[: len(tokens)]
            missed_by_some = flags[len(tokens) :]
            if not any(reached and missed for reached, missed in zip(reached_by_some, missed_by_some, strict=True)):
                return roots
            roots = roots + [(token, token.detach()) for token in compress(tokens, reached_by_some)]

    def _try_out(self, items: Sequence[Input]) -> None:
        """Check that a micro-batch gives the same bits alone and next to another.

        This also meets any op that has no deterministic kernel, while no other rank waits for this one.
        """

        def results_of_first(company: Sequence[Input]) -> list[torch.Tensor]:
            deferred = self._run_together([item.copy() for item in company], None)[0]
            value = deferred.result if deferred.loss is None else deferred.loss[:1]
            grads = [alias.grad for alias in deferred.coroutine.aliases.values()]
            return pytree.tensors_in([value, grads])

        def results_alone() -> Any:
            return self._replayer.run(lambda no_inputs: results_of_first(items[:1]), (), 0)

        if len(items) == 1:
            if determinism.is_strict():
                results_alone()
            return
        expected = results_alone()
        try:
            in_company = results_of_first(items)
        except Exception:
            return  # if they meet different layers, the real step says where
        # A step that does not even repeat alone is for other checks to report.
        if not pytree.same_bits(expected, in_company) and pytree.same_bits(expected, results_alone()):
            raise InputError(
                "With sync_batchnorm a process runs its micro-batches by turns, and this step's disturb each other: "
                "it keeps a value in a list, a dict or a global, as a forward hook may. Keep such a value in an "
                "attribute of a module (module.features = output), or return it from forward."
            )


def _batch_norm(*arguments: Any) -> torch.Tensor:
    """Stand in for `torch.batch_norm`: pause the micro-batch until all have come to this layer."""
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


def _forward_apart(tasks: list[Coroutine]) -> list[Any]:
    """Run the tasks by turns until one ends, normalising each by its own statistics. Return their outputs."""
    results = [task.resume() for task in tasks]
    while not any(task.is_done for task in tasks):
        normalised = [_normalise_alone(call) for call in results]
        results = [task.resume(output) for task, output in zip(tasks, normalised, strict=True)]
    return results


def _normalise_alone(call: Call) -> torch.Tensor:
    if not call.input.numel():
        return call.input
    return torch.ops.aten.batch_norm(call.input, call.weight, call.bias, None, None, True, 0.0, call.eps, False)

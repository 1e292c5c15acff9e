"""Making the trace of a step, inside the user's script.

The micro-batches first run with each operator recorded, and their gradients are thrown away. Then the step is trained
as usual. So its checksums can be compared with the run's, even where recording changes the kernels, as under `compile`.
"""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from lockstep import pytree
from lockstep.compute.metrics import Total
from lockstep.compute.micro_batch import Slot
from lockstep.data.inputs import Feed, Input
from lockstep.data.order import Batch, share
from lockstep.data.unwrapping import unwrap
from lockstep.job.arguments import Arguments
from lockstep.job.runtime import Runtime
from lockstep.job.state import PhaseState, TrainState
from lockstep.job.stopping import ReadError
from lockstep.optim import optimizers
from lockstep.replay import digests, operators, places, trace
from lockstep.replay.operators import Recorder
from lockstep.replay.sample_files import file_of
from lockstep.replay.trace import Digest, Graph
from lockstep.training.batch_source import BatchSource
from lockstep.training.gradient_pass import GradientPass


class Tracer:
    """Collects the phases of one step's trace. Every rank must call each method."""

    def __init__(self, runtime: Runtime, arguments: Arguments, state: TrainState, batch: Batch) -> None:
        self._runtime = runtime
        self._world = runtime.world
        self._arguments = arguments
        self._model = state.model
        self._batch = batch
        self._phases: list[trace.Phase] = []
        self._weights_before: dict[str, Digest] = {}  # this and the graphs are of the phase that is under way
        self._graphs: list[Graph] = []

    def read_again(self, source: BatchSource) -> list[Input]:
        """Return inputs for a second pass. Where it can, each rank takes another's, so that a faulty one shows."""
        is_stream = isinstance(self._arguments.train, IterableDataset)
        must_keep_share = is_stream or self._arguments.batch_loss is not None or self._runtime.config.sync_batchnorm
        rank = self._world.rank if must_keep_share else (self._world.rank - 1) % self._world.size
        micro_batches = self._batch.micro_batches
        numbers = share(len(micro_batches), self._world.size, rank)
        with closing(source.feed.stream(micro_batches[numbers.start : numbers.stop])) as stream:
            inputs = list(stream)
        raise_read_errors(inputs)
        return inputs

    def record_passes(self, gradient_pass: GradientPass, inputs_of_passes: list[Iterable[Input]]) -> None:
        """Record a phase's forward and backward passes, once for each of these inputs. The model is left as it was."""
        self._weights_before = _digests(self._weights())
        self._graphs = [self._record(gradient_pass, inputs) for inputs in inputs_of_passes]

    @contextmanager
    def recording_update(self, phase: PhaseState, total: Total) -> Iterator[None]:
        """Record what goes into the update of the phase whose passes were recorded last, and what comes out."""
        names = {tensor: name for name, tensor in self._weights().items()}
        grads = zip(total.parameters, total.grads, total.used, strict=True)
        gradient = _digests({names[parameter]: grad for parameter, grad, is_used in grads if is_used})
        settings = self._settings(phase) | {"the loss's count": repr(total.loss[1].item())}
        state_before = _digests(_optimizer_state(phase, names))
        yield
        update = trace.Update(gradient, settings, state_before, self._weights_before, _digests(self._weights()))
        self._phases.append(trace.Phase(phase.name, self._graphs, update))

    def finish(self, launch: dict[str, Any], loss: float, checksums: dict[str, list[str]]) -> trace.Trace:
        train = self._arguments.train
        micro_batches = []
        for micro in self._batch.micro_batches:
            samples = micro.indices.tolist()
            micro_batches.append(trace.MicroBatch(samples, [file_of(train, index) for index in samples], micro.seed))
        is_compiled = self._runtime.config.compile
        step = self._batch.step + 1
        reader = _reader(train)
        return trace.Trace(step, launch, reader, is_compiled, micro_batches, self._phases, loss, checksums, None)

    def _weights(self) -> dict[str, torch.Tensor]:
        return dict([*self._model.named_parameters(), *self._model.named_buffers()])

    def _record(self, gradient_pass: GradientPass, inputs: Iterable[Input]) -> Graph:
        """Run this rank's micro-batches as the loop would, and return the graph of all ranks."""
        recorder = Recorder(self._model, self._world.rank)
        weights = self._weights()
        for name, digest in self._weights_before.items():
            recorder.add_given(name, weights[name], digest)
        scale = gradient_pass.phase.update.backward_scale
        recorder.add_given("the loss's scale", scale, digests.of_tensor(scale))
        items = [item.copy()._replace(feed=_RecordedFeed(item, recorder)) for item in inputs]
        runner = gradient_pass.runner
        with torch.compiler.set_stance("force_eager"), recorder.recording():
            for item in runner.prepare(items, self._batch):
                recorder.micro_batch = item.micro.number
                runner.run(item, _ResultSlot(self._model, recorder))
                self._runtime.watchdog.move()
        return operators.join(self._world.all_gather(recorder.graph))

    def _settings(self, phase: PhaseState) -> dict[str, str]:
        """Return all that decides an update and is no tensor, by name."""
        settings = {"clip_grad_norm": repr(self._runtime.config.clip_grad_norm)}
        held = phase.update.optimizers
        settings["the optimizer"] = " and ".join(type(optimizer).__name__ for optimizer in held)
        groups = [group for optimizer in held for group in optimizer.param_groups]
        for number, group in enumerate(groups):
            of_group = f" of parameter group {number}" if len(groups) > 1 else ""
            settings[f"the number of parameters{of_group}"] = str(len(group["params"]))
            for name, value in group.items():
                if name not in ("params", "param_names", "initial_lr") and not callable(value):
                    plain = pytree.map_leaves(lambda leaf: leaf.tolist() if torch.is_tensor(leaf) else leaf, value)
                    settings[f"{name}{of_group}"] = digests.shortened(repr(plain))
        return settings


class _RecordedFeed(Feed):
    """Stands in for one input's feed, to tell the recorder which micro-batch starts, and what its data is."""

    def __init__(self, item: Input, recorder: Recorder) -> None:
        self._item = item
        self._recorder = recorder
        self.upload = lambda raw: recorder.unrecorded(lambda: item.feed.upload(raw))  # type: ignore[assignment]

    def transform(self, raw: Any) -> Any:
        recorder = self._recorder
        recorder.micro_batch = self._item.micro.number
        samples, transform = recorder.unrecorded(lambda: self._item.feed.before_transform(raw))
        recorder.unrecorded(lambda: recorder.add_data(samples, self._item.size))
        recorder.stage = "transform"
        batch = transform(samples)
        recorder.stage = "forward"
        return batch


class _ResultSlot(Slot):
    """Tells the recorder what a micro-batch has given, and keeps nothing."""

    def __init__(self, model: nn.Module, recorder: Recorder) -> None:
        self._model = model
        self._recorder = recorder

    def collecting(self) -> AbstractContextManager[Any]:
        self._model.zero_grad()
        return nullcontext()

    def backward(self, loss: torch.Tensor, scale: torch.Tensor, only: list[nn.Parameter] | None) -> None:
        self._recorder.add_results([loss])  # the one that `add` gets shares its memory with the step's other values
        super().backward(loss, scale, only)

    def add(self, buffer_change: torch.Tensor | None, loss: torch.Tensor) -> bytes:
        grads = [parameter.grad for parameter in self._model.parameters()]
        self._recorder.add_results([*grads, *self._model.buffers()])
        self._model.zero_grad()
        return b""


def raise_read_errors(inputs: Iterable[Input]) -> None:
    for item in inputs:
        if item.error is not None:
            ReadError(item.error, "step").raise_cause()


def _digests(tensors: dict[str, torch.Tensor]) -> dict[str, Digest]:
    return {name: digests.of_tensor(tensor) for name, tensor in tensors.items() if not tensor.is_meta}


def _optimizer_state(phase: PhaseState, names: dict[Any, str]) -> dict[str, torch.Tensor]:
    found = {}
    for optimizer in phase.update.optimizers:
        for parameter in optimizers.parameters_of(optimizer):
            for path, leaf in pytree.leaves(optimizer.state.get(parameter, {})):
                if isinstance(leaf, torch.Tensor):
                    found[f"{'.'.join(map(str, path))} of {names.get(parameter)}"] = leaf
    return found


def _reader(train: Any) -> str:
    """Return the first line of the method that reads a sample, unless that is torch's or Lockstep's own."""
    is_stream = isinstance(train, IterableDataset)
    dataset = train if is_stream else unwrap(train)[0]
    with suppress(AttributeError):
        code = inspect.unwrap(getattr(type(dataset), "__iter__" if is_stream else "__getitem__")).__code__
        if not places.is_machinery(code.co_filename):
            return places.line_of(code.co_filename, code.co_firstlineno)
    return ""

"""Running the user's step for a check, in a way that leaves no trace.

Checks call the step more often than training would. On a CPU they run in a forked process, so the step cannot tell.
A GPU cannot be used from a fork, so there the model and the random generators are put back afterwards.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn
from torch.utils.data import IterableDataset

from lockstep import compat, pytree
from lockstep.cluster import forking
from lockstep.compute import determinism
from lockstep.compute.buffers import Buffers
from lockstep.compute.checksum import checksum
from lockstep.compute.heap import reusing_memory
from lockstep.compute.metrics import measure
from lockstep.compute.micro_batch import batch_of, forward
from lockstep.compute.rows import check_rows, join_rows
from lockstep.compute.snapshot import ModelSnapshot
from lockstep.compute.step_function import StepFunction
from lockstep.data import seeds
from lockstep.data.inputs import Input
from lockstep.data.loader import LoaderFeed
from lockstep.data.order import MicroBatch, Pass
from lockstep.data.samples import one_thread
from lockstep.data.seeds import KeptGenerators
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime

T = TypeVar("T")


class Outcome(NamedTuple):
    """What a forward and a backward pass over one micro-batch gave."""

    checksum: int  # of the loss and the gradients
    buffers: int  # a checksum of what it left in them
    is_finite: bool  # whether all the gradients are


class CollectiveCalled(BaseException):
    """The step has tried to talk to the other ranks. This is no Exception, because a step might catch those."""


class Trial:
    """The one way for a check to run the user's step: give `run` a function that uses the other methods."""

    def __init__(self, runtime: Runtime, replica: Replica) -> None:
        self.model = replica.model
        self.attributes = replica.attributes
        self.device = runtime.device
        self.is_forked = False
        """Whether this is the copy in a forked process."""
        self._runtime = runtime
        self._replica = replica
        self._can_fork = runtime.device.type == "cpu"
        self._beat: Callable[[], None] = runtime.watchdog.move  # it tells the watchdog that this is no hang
        self._wrapper: Callable[..., Any] | None = None  # FSDP's, inside `forward_only`
        self._stream_heads: dict[tuple[int, int, int], list[Input]] = {}

    # Where the work runs.

    def run(self, work: Callable[[], T], may_fork: bool = True, on_all_threads: bool = False) -> T | None:
        """Return the result of `work`, and undo all else that it does. Return None if it raises.

        The user's error is not reported from here: the real step will raise it, with its traceback.
        The work gets one thread, unless it is long enough to be worth starting the training's threads anew.
        """
        watchdog = self._runtime.watchdog
        threads = torch.get_num_threads() if on_all_threads else 1

        def in_fork(beat: Callable[[], None]) -> T:
            self.is_forked = True
            self._beat = beat
            determinism.use_threads(threads)
            with torch.compiler.set_stance("force_eager"), reusing_memory():
                return work()

        tries_fork = may_fork and self._can_fork and self._wrapper is None
        if tries_fork:
            if threads > 1:
                forking.end_openmp_threads()
            with suppress(forking.ChildError):
                return forking.run_in_child(in_fork, watchdog.move, watchdog.timeout, may_block=True)
            if self._runtime.world.monitor.has_lost_ranks:
                return None  # what has ended that rank, and now the fork, must not end the one that saves
        with (
            suppress(Exception, SystemExit),
            torch.compiler.set_stance("force_eager"),
            nullcontext() if on_all_threads else one_thread(),
            self._replica.graphs.lending_to_trial(),
            self.undoing(),
        ):
            result = work()
            if tries_fork:  # the step or the dataset needs threads, which a fork leaves behind
                self._can_fork = False
            return result
        return None

    def run_on_leader(self, work: Callable[[], T], needs_gradients: bool = False) -> T | None:
        """Do `run` on the leader alone, and give every rank its result. Every rank must call this."""
        world = self._runtime.world
        result = None
        with self._replica.engine.alone() as is_possible:
            if is_possible and world.is_leader:
                result = self.run(work)
        if not is_possible and not needs_gradients:
            with self.forward_only():
                if world.is_leader:
                    result = self.run(work)
        return world.broadcast(result)

    @contextmanager
    def undoing(self) -> Iterator[ModelSnapshot]:
        """Put the model, and every random generator that a step can reach, back at the end."""
        snapshot = ModelSnapshot(self.model, self.attributes)
        with seeds.preserved(self.device), self.kept_generators().preserved(), snapshot.watching():
            yield snapshot

    def kept_generators(self) -> KeptGenerators:
        """Return the random generators that the steps or the model hold, apart from the global ones."""
        functions = [step.function for step in self._replica.steps.values()]
        return KeptGenerators(*functions, *self.attributes.read().values())

    @contextmanager
    def forward_only(self) -> Iterator[None]:
        """Let `call` run a sharded model that no rank can hold whole, without gradients. All ranks must enter this."""
        with self._replica.engine.inference() as self._wrapper, torch.no_grad():
            try:
                yield
            finally:
                self._wrapper = None

    # What it runs on.

    def read(self, dataset: Any, micro_batches: Sequence[MicroBatch]) -> list[Input]:
        """Read these micro-batches of a map-style dataset. Leave out those that cannot be read."""
        feed = self._replica.feeds[dataset]

        def read_all(beat: Callable[[], None]) -> list[tuple[Any, int]]:
            reader = feed.without_workers() if isinstance(feed, LoaderFeed) else feed
            contents = []
            for item in reader.stream(micro_batches):
                beat()
                contents.append((item.raw, item.size))
            return contents

        if isinstance(feed, LoaderFeed) and not self.is_forked:
            # In this process the dataset might open files, which its workers would then share.
            contents = self._replica.feeds.inspector.run_in_child(read_all)
        else:
            contents = read_all(self._beat)
        items = [Input(micro, raw, size, feed) for micro, (raw, size) in zip(micro_batches, contents, strict=True)]
        return [item for item in items if item.size]

    def examples(self, dataset: Any, size: int, count: int) -> list[Input]:
        """Read `count` micro-batches of `size` examples. They are the same in every launch."""
        if isinstance(dataset, IterableDataset):
            return self._stream_head(dataset, size, count)
        return self.read(dataset, random_micro_batches(len(dataset), size, count))

    def _stream_head(self, dataset: Any, size: int, count: int) -> list[Input]:
        """Return a stream's first micro-batches. They are kept, because starting a stream can be slow."""
        key = (id(dataset), size, count)
        if key not in self._stream_heads:
            with closing(self._replica.feeds[dataset].one_pass(dataset, Pass(size, seed=0))) as stream:
                self._stream_heads[key] = [item for item in itertools.islice(stream, count) if item.size]
        return self._stream_heads[key]

    def batch_of(self, item: Input) -> Any:
        """Return what the step would be given for this micro-batch."""
        return batch_of(item.copy(), self.device)

    # What it runs.

    def call(self, function: Callable[..., Any], batch: Any) -> Any:
        """Call a step function on the model. The caller seeds, and chooses the modes."""
        self._beat()
        with _refusing_collectives(allowed=self._wrapper is not None):
            return self._wrapper(function, batch) if self._wrapper else function(self.model, batch)

    def forward_and_backward(self, step: StepFunction, item: Input, scale: float | torch.Tensor = 1.0) -> Outcome:
        """Run a micro-batch as training does. No gradient is held for longer than it takes to hash it."""
        slots = self.attributes.buffer_slots().values()
        with Buffers(self.model, slots).restored(), torch.enable_grad():
            output = forward(item.copy(), step.function, self.model, self.device, step.running(), self.call)
            loss, results = self._loss_of(output, item.size)
            buffers = checksum(table[name] for table, name in slots)
            checksums = [checksum(results)]
            are_finite = [True]

            def take_gradient(number: int, parameter: Any) -> None:
                checksums.append(hash((number, checksum([parameter.grad]))))
                are_finite.append(_is_finite(parameter.grad))
                parameter.grad = None

            with _taking_gradients(self.model, take_gradient), _refusing_collectives():
                if loss.requires_grad:
                    (loss * scale).backward()
        return Outcome(hash(tuple(sorted(checksums))), buffers, all(are_finite))

    def rehearse(self, step: StepFunction, batch: Any, take: Callable[[int, Any], None] | None = None) -> None:
        """Run a step forward, and backward from all that it returns. `take` gets each parameter with its gradient.

        On a GPU every rank must call this, so the step may talk to the others.
        """
        self._beat()
        with _taking_gradients(self.model, take or _drop_gradient), _refusing_collectives(self.device.type == "cuda"):
            outputs = [tensor for tensor in pytree.tensors_in(step(self.model, batch)) if tensor.requires_grad]
            if outputs:
                torch.autograd.backward(outputs, [_uneven_like(output) for output in outputs])

    def batch_loss_checksum(self, items: list[Input]) -> int:
        """Run `batch_loss` on these micro-batches' rows. Return a checksum of its loss and of the rows' gradients."""
        (step,) = self._replica.steps.values()
        with Buffers(self.model).restored(), torch.enable_grad():
            with torch.no_grad():
                rows = join_rows([step(self.model, self.batch_of(item)) for item in items])
            leaves = [leaf.requires_grad_() for leaf in pytree.tensors_in(rows) if leaf.is_floating_point()]
            output = self._replica.batch_loss(self.model, pytree.map_tensors(torch.clone, rows))
            loss, _ = measure(output, sum(item.size for item in items), self.device, "batch_loss")
            gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
        return checksum([loss, *(gradient for gradient in gradients if gradient is not None)])

    def _loss_of(self, output: Any, size: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return what to back-propagate, and the results that must repeat. Other values may be timings."""
        if self._replica.batch_loss is not None:
            check_rows(output, size)
            rows = pytree.tensors_in(output)
            return torch.stack([part.float().square().sum() for part in rows]).sum().double(), rows
        loss, metrics = measure(output, size, self.device)
        return loss, [metrics.loss]


def random_micro_batches(length: int, size: int, count: int, key: int = 0) -> list[MicroBatch]:
    """Choose `count` micro-batches of a map-style dataset. They are the same in every launch, for the same `key`."""
    # From all over the dataset, because one that is sorted by class has only one class at its start.
    generator = np.random.RandomState(seeds.derive("examples", size, key) % 2**32)
    order = generator.randint(length, size=size * count, dtype=np.int64)
    return [
        MicroBatch(number, order, number * size, (number + 1) * size, seeds.derive("trial", number), 0)
        for number in range(count)
    ]


def _uneven_like(output: torch.Tensor) -> torch.Tensor:
    """Return a gradient to start from. With ones, that of a normalized output would be nothing but rounding."""
    return torch.arange(output.numel(), device=output.device).cos().view(output.shape).to(output.dtype)


def _is_finite(tensor: torch.Tensor) -> bool:
    """Return whether all values are finite. It looks at them in pieces, as `isfinite` makes a copy."""
    return all(piece.isfinite().all() for piece in compat.local(tensor).to_dense().reshape(-1).split(2**21))


def _drop_gradient(number: int, parameter: Any) -> None:
    parameter.grad = None


@contextmanager
def _taking_gradients(model: nn.Module, take: Callable[[int, Any], None]) -> Iterator[None]:
    """Call `take` with each parameter once it has its gradient. The gradients from before are put back at the end."""
    with ExitStack() as stack:
        for number, parameter in enumerate(model.parameters()):
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
            if parameter.requires_grad:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(partial(take, number)))
        yield


@contextmanager
def _refusing_collectives(allowed: bool = False) -> Iterator[None]:
    """Raise `CollectiveCalled` in place of a collective, which would wait for ever for the other ranks."""

    def refuse(name: str, *arguments: object, **options: object) -> None:
        raise CollectiveCalled(name)

    with ExitStack() as stack:
        if not allowed and torch.distributed.is_initialized():
            stack.enter_context(compat.replacing_collectives(refuse))
        yield

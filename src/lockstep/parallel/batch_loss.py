"""A loss over the whole batch, in the memory of one micro-batch.

The step runs on each micro-batch without gradients. Every rank gathers all the rows, and differentiates `batch_loss`
with respect to them. Then each micro-batch runs again under the same seed, and back-propagates its own rows.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lockstep import pytree
from lockstep.cluster.world import Link, World
from lockstep.compute.buffers import Buffers
from lockstep.compute.graph_replay import Graphs, Replayer
from lockstep.compute.metrics import Metrics, Total, measure
from lockstep.compute.micro_batch import Result, Runner, Slot
from lockstep.compute.rows import RowsRunner, check_alike, join_rows
from lockstep.compute.step_function import StepFunction
from lockstep.data.inputs import Input
from lockstep.data.order import Batch
from lockstep.data.seeds import derive


class BatchLossRunner(Runner):
    """Runs the first pass and `batch_loss` in `prepare`, and each micro-batch's second pass in `run`."""

    def __init__(
        self,
        model: nn.Module,
        step: StepFunction,
        batch_loss: StepFunction,
        buffers: Buffers,
        scale: torch.Tensor,
        graphs: Graphs,
        world: World,
        link: Link,
        wrap: Callable[[Runner], Runner],
    ) -> None:
        """`wrap` puts around the first pass what the loop puts around this runner, such as `sync_batchnorm`."""
        super().__init__(model, step, buffers, torch.ones_like(scale), Replayer("step", graphs))
        self._batch_loss = batch_loss
        self._loss_scale = scale
        self._world = world
        self._link = link
        self._first_pass = wrap(RowsRunner(model, step, buffers, Replayer("step's first pass", graphs)))
        self._loss_replayer = Replayer("batch_loss", graphs)
        self._row_grads: dict[int, Any] = {}  # the loss's gradient for each micro-batch's rows, by its number
        self._direct_grads: dict[nn.Parameter, torch.Tensor] = {}  # of parameters that `batch_loss` itself uses
        self._metrics = Metrics.empty(link.device)
        buffers.allow_override()

    def set_step(self, step: int) -> None:
        super().set_step(step)
        self._batch_loss.set_step(step)

    def check_graphs(self, now: bool = False) -> None:
        super().check_graphs(now)
        self._loss_replayer.check(now)
        with torch.no_grad():
            self._first_pass.check_graphs(now)

    def prepare(self, inputs: Iterable[Input], batch: Batch | None = None) -> Iterator[Input]:
        assert batch is not None
        inputs = list(inputs)
        local_rows = self._run_first_pass(inputs, batch)
        all_rows, sizes = self._gather(local_rows)
        self._compute_loss(all_rows, sizes, batch)
        for item in inputs:
            if item.micro.number == 0:
                # The first micro-batch reports the loss, which is that of all the samples.
                yield item._replace(micro=item.micro._replace(stop=batch.micro_batches[-1].stop))
            else:
                yield item

    def complete(self, total: Total) -> Total:
        """Add the gradients of the parameters that `batch_loss` itself uses.

        Every rank has computed the same ones, so they are added after the sum over the ranks.
        """
        grads = list(total.grads)
        used = bytearray(total.used)
        for number, parameter in enumerate(total.parameters):
            direct_grad = self._direct_grads.get(parameter)
            if direct_grad is not None:
                summed = grads[number]
                grads[number] = direct_grad if summed is None else summed.add_(direct_grad)
                used[number] = 1
        total.loss.copy_(self._metrics.loss)
        return total._replace(grads=grads, used=bytes(used))

    def reported(self, item: Input, metrics: Metrics) -> Metrics | None:
        return self._metrics if item.micro.number == 0 else None

    def _run_first_pass(self, inputs: list[Input], batch: Batch) -> dict[int, Any]:
        """Run this rank's micro-batches without gradients, and return their rows by their numbers."""
        rows = {}
        with torch.no_grad():
            copies = (item.copy() for item in inputs if item.size and not item.micro.filler)
            for item in self._first_pass.prepare(copies, batch):
                rows[item.micro.number] = self._first_pass.run(item, Slot())
                self._world.monitor.note_progress()
        return rows

    def _gather(self, local_rows: dict[int, Any]) -> tuple[Any, dict[int, int]]:
        """Return all ranks' rows in the batch's order, and how many each micro-batch has."""
        local_shapes = {
            number: pytree.map_tensors(lambda tensor: tensor.to("meta"), rows) for number, rows in local_rows.items()
        }
        with self._world.waits:
            shapes_by_rank = self._world.all_gather(local_shapes)
        all_shapes: dict[int, Any] = {}
        for shapes in shapes_by_rank:
            all_shapes |= shapes
        sizes = {number: len(pytree.tensors_in(rows)[0]) for number, rows in all_shapes.items()}
        if not sizes:
            return None, sizes
        check_alike(list(all_shapes.values()))
        joined = join_rows(list(local_rows.values())) if local_rows else ()
        if self._link.group is None:
            return joined, sizes

        counts = [sum(sizes[number] for number in shapes) for shapes in shapes_by_rank]
        local_tensors = iter(pytree.tensors_in(joined))

        def gather(like: torch.Tensor) -> torch.Tensor:
            padded = torch.zeros((max(counts), *like.shape[1:]), dtype=like.dtype, device=self._link.device)
            if local_rows:
                padded[: counts[self._world.rank]] = next(local_tensors)
            parts = [torch.empty_like(padded) for _ in counts]
            dist.all_gather([pytree.raw_bytes(part) for part in parts], pytree.raw_bytes(padded), self._link.group)
            return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

        template = next(iter(all_shapes.values()))
        with self._world.waits:
            return pytree.map_tensors(gather, template), sizes

    def _compute_loss(self, rows: Any, sizes: dict[int, int], batch: Batch) -> None:
        """Run `batch_loss` on the whole batch's rows, and keep its values and gradients for the second pass."""
        self._metrics = Metrics.empty(self._link.device)
        self._direct_grads = {}
        self._row_grads = {number: [] for number in sizes}
        if not sizes:
            return
        seed = derive(batch.micro_batches[0].seed, "batch_loss")
        self._metrics, row_grads, direct_grads = self._loss_replayer.run(self._differentiate, rows, seed)
        for parameter, grad in zip(self._model.parameters(), direct_grads, strict=True):
            if grad is not None:
                self._direct_grads[parameter] = grad
        for grad in row_grads:
            pieces = [None] * len(sizes) if grad is None else grad.split(list(sizes.values()))
            for number, piece in zip(sizes, pieces, strict=True):
                self._row_grads[number].append(piece)

    def _differentiate(self, rows: Any) -> tuple[Metrics, list[Any], list[Any]]:
        """Return the values of `batch_loss`, and its gradients for each tensor of `rows` and for each parameter."""
        rows = pytree.map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()), rows)
        leaves = pytree.tensors_in(rows)
        with self._buffers.restored():
            # It gets copies, which it may change in place, as by `outputs /= temperature`.
            output = self._batch_loss(self._model, pytree.map_tensors(torch.clone, rows))
            loss, metrics = measure(output, len(leaves[0]), self.step.device, "batch_loss")
            grad_of = {}
            if loss.requires_grad:
                # They must not go into .grad, where DDP's hooks would take them for a micro-batch's.
                wanted = [tensor for tensor in (*leaves, *self._model.parameters()) if tensor.requires_grad]
                grads = torch.autograd.grad(loss, wanted, self._loss_scale, allow_unused=True)
                grad_of = dict(zip(wanted, grads, strict=True))
            self._buffers.override()
        row_grads = [grad_of.get(leaf) for leaf in leaves]
        direct_grads = [grad_of.get(parameter) for parameter in self._model.parameters()]
        return metrics, row_grads, direct_grads

    def _extra(self, item: Input) -> Any:
        return self._row_grads.get(item.micro.number, [])

    def _use(self, output: Any, size: int, slot: Slot, grads: Any) -> Result:
        # This sum has the same gradient with respect to the rows as the whole batch's loss.
        terms = []
        for rows, grad in zip(pytree.tensors_in(output), grads, strict=False):
            if grad is not None and rows.requires_grad:
                terms.append((rows * grad).sum(dtype=torch.float64))
        if terms:
            slot.backward(torch.stack(terms).sum(), self._scale, None)
        nothing = Metrics.empty(self.step.device)
        used = slot.add(self._buffers.change(slot.role, size), nothing.row)
        return Result(nothing, used)

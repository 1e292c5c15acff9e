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
    def __init__(
        self, model: nn.Module, step: StepFunction, batch_loss: StepFunction, buffers: Buffers, scale: torch.Tensor,
        graphs: Graphs, world: World, link: Link, wrap: Callable[[Runner], Runner],
    ) -> None:  # fmt: skip
        """`wrap` is to the first pass what the loop puts around this runner."""
        super().__init__(model, step, buffers, torch.ones_like(scale), Replayer("step", graphs))
        self._batch_loss, self._loss_scale, self._world, self._link = batch_loss, scale, world, link
        self._first_pass = wrap(RowsRunner(model, step, buffers, Replayer("step's first pass", graphs)))
        self._loss_replayer = Replayer("batch_loss", graphs)
        self._row_grads: dict[int, Any] = {}  # for each of this rank's micro-batches
        self._own_grads: dict[nn.Parameter, torch.Tensor] = {}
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
        inputs, own = list(inputs), {}
        with torch.no_grad():
            copies = (item.copy() for item in inputs if item.size and not item.micro.filler)
            for item in self._first_pass.prepare(copies, batch):
                own[item.micro.number] = self._first_pass.run(item, Slot())
                self._world.monitor.moves += 1
        rows, sizes = self._gather(own)
        self._metrics, self._own_grads, grads = Metrics.empty(self._link.device), {}, []
        if sizes:
            seed = derive(batch.micro_batches[0].seed, "batch_loss")
            self._metrics, grads, own_grads = self._loss_replayer.run(self._differentiate, rows, seed)
            self._own_grads = {
                p: grad for p, grad in zip(self._model.parameters(), own_grads, strict=True) if grad is not None
            }
        pieces = [[None] * len(sizes) if grad is None else grad.split(list(sizes.values())) for grad in grads]
        self._row_grads = {number: [piece[at] for piece in pieces] for at, number in enumerate(sizes)}
        for item in inputs:
            # The first micro-batch reports the loss, which is that of all the samples.
            whole = item.micro._replace(stop=batch.micro_batches[-1].stop)
            yield item if item.micro.number else item._replace(micro=whole)

    def complete(self, total: Total) -> Total:
        """Add the gradients of the parameters that `batch_loss` itself uses. Every rank has the same, so once each."""
        grads, used = list(total.grads), bytearray(total.used)
        for position, parameter in enumerate(total.parameters):
            if (own := self._own_grads.get(parameter)) is not None:
                grads[position], used[position] = own if grads[position] is None else grads[position].add_(own), 1
        total.loss.copy_(self._metrics.loss)
        return total._replace(grads=grads, used=bytes(used))

    def reported(self, item: Input, metrics: Metrics) -> Metrics | None:
        return None if item.micro.number else self._metrics

    def _differentiate(self, rows: Any) -> tuple[Metrics, list[Any], list[Any]]:
        rows = pytree.map_tensors(lambda row: row.detach().requires_grad_(row.is_floating_point()), rows)
        leaves = pytree.tensors_in(rows)
        with self._buffers.restored():
            # On copies, which it may change in place, as by `outputs /= temperature`.
            output = self._batch_loss(self._model, pytree.map_tensors(torch.clone, rows))
            loss, metrics = measure(output, len(leaves[0]), self.step.device, "batch_loss")
            # Not into .grad, where DDP's hooks would take them for a micro-batch's.
            wanted = [tensor for tensor in (*leaves, *self._model.parameters()) if tensor.requires_grad]
            found = {}
            if loss.requires_grad:
                found = dict(
                    zip(wanted, torch.autograd.grad(loss, wanted, self._loss_scale, allow_unused=True), strict=True)
                )
            self._buffers.override()
        return metrics, [found.get(leaf) for leaf in leaves], [found.get(own) for own in self._model.parameters()]

    def _extra(self, item: Input) -> Any:
        return self._row_grads.get(item.micro.number, [])

    def _use(self, output: Any, size: int, slot: Slot, grads: Any) -> Result:
        # A sum whose gradient with respect to the rows is just that of the whole batch's loss.
        pairs = zip(pytree.tensors_in(output), grads, strict=False)
        terms = [
            (rows * grad).sum(dtype=torch.float64) for rows, grad in pairs if grad is not None and rows.requires_grad
        ]
        if terms:
            slot.backward(torch.stack(terms).sum(), self._scale, None)
        nothing = Metrics.empty(self.step.device)
        return Result(nothing, slot.add(self._buffers.change(slot.role, size), nothing.row))

    def _gather(self, own: dict[int, Any]) -> tuple[Any, dict[int, int]]:
        """All ranks' rows in the batch's order, and how many each micro-batch has."""
        shapes = {number: pytree.map_tensors(lambda rows: rows.to("meta"), output) for number, output in own.items()}
        with self._world.waits:
            everyone = self._world.all_gather(shapes)
        described = {number: output for theirs in everyone for number, output in theirs.items()}
        sizes = {number: len(pytree.tensors_in(output)[0]) for number, output in described.items()}
        if not sizes:
            return None, sizes
        check_alike(list(described.values()))
        if self._link.group is None:
            return join_rows(list(own.values())), sizes
        counts = [sum(sizes[number] for number in theirs) for theirs in everyone]
        mine = iter(pytree.tensors_in(join_rows(list(own.values()))) if own else ())

        def gather(like: torch.Tensor) -> torch.Tensor:
            padded = torch.zeros((max(counts), *like.shape[1:]), dtype=like.dtype, device=self._link.device)
            if own:
                padded[: counts[self._world.rank]] = next(mine)
            parts = [torch.empty_like(padded) for _ in counts]
            dist.all_gather([pytree.raw_bytes(part) for part in parts], pytree.raw_bytes(padded), self._link.group)
            return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

        with self._world.waits:
            return pytree.map_tensors(gather, next(iter(described.values()))), sizes

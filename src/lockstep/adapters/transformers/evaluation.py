"""Sharing the trainer's own evaluation out among the ranks.

Each rank runs `prediction_step` on some of the batches. Every rank then gets all the results, and goes through the
trainer's `evaluation_loop` with those. So `compute_metrics` gets what it would get on one device.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import IterableDataset

from lockstep import compat, pytree
from lockstep.adapters.loaders import WholeBatch
from lockstep.cluster.world import World
from lockstep.job.adapter import Handle, gather_in_order

_evaluation_loop = transformers.Trainer.evaluation_loop


class _Result(NamedTuple):
    """What one batch has given, on the CPU."""

    outputs: tuple[Any, Any, Any]  # the loss, the logits and the labels
    inputs: Any  # empty, unless `compute_metrics` wants them
    logged: dict[str, list[float]]  # by a trainer of TRL


@contextmanager
def shared_out(trainer: Any, handle: Handle, world: World) -> Iterator[None]:
    """Have the ranks share the trainer's evaluations, apart from those that a callback starts.

    A callback may start one on the leader alone, so each rank does all of that.
    """
    call_event = trainer.callback_handler.call_event

    def loop(self: Any, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if self is not trainer or not _can_be_shared(trainer, dataloader):
            return _evaluation_loop(self, dataloader, *arguments, **options)
        return _shared_loop(trainer, handle, world, dataloader, *arguments, **options)

    def call_callbacks(*arguments: Any, **options: Any) -> Any:
        with compat.replaced(transformers.Trainer, "evaluation_loop", _evaluation_loop):
            return call_event(*arguments, **options)

    with (
        compat.replaced(transformers.Trainer, "evaluation_loop", loop),
        compat.replaced(trainer.callback_handler, "call_event", call_callbacks),
    ):
        yield


def _can_be_shared(trainer: Any, loader: Any) -> bool:
    """Return whether the loader's batches are lists of indices, and all their results may be held at once."""
    if not issubclass(type(loader), DataLoaderShard) or isinstance(loader.dataset, IterableDataset):
        return False
    return loader.batch_sampler is not None and not trainer.args.batch_eval_metrics


def _shared_loop(
    trainer: Any,
    handle: Handle,
    world: World,
    dataloader: Any,
    description: str,
    prediction_loss_only: bool | None = None,
    ignore_keys: list[str] | None = None,
    metric_key_prefix: str = "eval",
) -> Any:
    wants_only_loss = trainer.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
    predict = partial(_predict, trainer, wants_only_loss, ignore_keys)
    batches = _Batches(dataloader.dataset, list(dataloader.batch_sampler))
    with handle.evaluating():
        items = handle.read(batches, WholeBatch(dataloader.collate_fn), 1, dataloader.num_workers, shared_out=True)
        numbered = [(item.micro.number, handle.forward(predict, item)) for item in items]
    handle.raise_read_error()
    results = [result for _, result in gather_in_order(numbered, world, handle.device)]

    for result in results:
        for name, values in result.logged.items():
            earlier = [] if name == "num_tokens" else trainer._metrics["eval"][name]  # that one is no mean
            trainer._metrics["eval"][name] = earlier + values
    outputs = (result.outputs for result in results)
    with (
        compat.replaced(trainer, "prediction_step", lambda *arguments, **options: next(outputs)),
        compat.replaced(trainer, "preprocess_logits_for_metrics", None),
    ):
        replay: Any = _Replay(dataloader, [result.inputs for result in results])
        output = _evaluation_loop(trainer, replay, description, prediction_loss_only, ignore_keys, metric_key_prefix)
    trainer.callback_handler.eval_dataloader = dataloader
    return output


def _predict(trainer: Any, wants_only_loss: bool, ignore_keys: list[str] | None, model: Any, inputs: Any) -> _Result:
    logged: dict[str, list[float]] = defaultdict(list)
    with ExitStack() as stack:
        if logs_as_trl(trainer):
            stack.enter_context(compat.replaced(trainer, "_metrics", trainer._metrics | {"eval": logged}))
        loss, logits, labels = trainer.prediction_step(model, inputs, wants_only_loss, ignore_keys=ignore_keys)
    if logits is not None and trainer.preprocess_logits_for_metrics is not None:
        logits = trainer.preprocess_logits_for_metrics(logits, labels)
    kept_inputs = inputs if "inputs" in trainer.args.include_for_metrics else {}
    return pytree.map_tensors(_on_cpu, _Result((loss, logits, labels), kept_inputs, dict(logged)))


def logs_as_trl(trainer: Any) -> bool:
    """Return whether the trainer keeps each batch's values in lists, until it next logs."""
    metrics = getattr(trainer, "_metrics", None)
    return isinstance(metrics, dict) and metrics.keys() >= {"train", "eval"}


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)  # a view would keep, and send, all that it is a view of


class _Batches:
    """A dataset whose items are another's batches of samples."""

    def __init__(self, dataset: Any, indices: list[list[int]]) -> None:
        self._dataset = dataset
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, number: int) -> list[Any]:
        indices = self._indices[number]
        read_all: Callable[[list[int]], Any] | None = getattr(self._dataset, "__getitems__", None)
        return read_all(indices) if read_all else [self._dataset[index] for index in indices]


class _Replay:
    """Stands in for Accelerate's loader, without reading again. Accelerate must know when the last batch has come."""

    def __init__(self, loader: Any, inputs: list[Any]) -> None:
        self.dataset = loader.dataset
        self._loader = loader
        self._inputs = inputs

    def __len__(self) -> int:
        return len(self._inputs)

    def __iter__(self) -> Iterator[Any]:
        self._loader.begin()
        try:
            for number, inputs in enumerate(self._inputs, 1):
                self._loader.end_of_dataloader = number == len(self._inputs)
                yield inputs
        finally:
            self._loader.end()

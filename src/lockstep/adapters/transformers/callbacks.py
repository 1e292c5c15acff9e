"""Calling the trainer's callbacks on every rank, and keeping in checkpoints what they remember."""

import dataclasses
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import DefaultFlowCallback, TrainerControl

from lockstep.adapters.transformers.refusals import events_of
from lockstep.cluster.world import World
from lockstep.compute.attributes import refill
from lockstep.compute.checksum import checksum
from lockstep.data import seeds
from lockstep.errors import InputError
from lockstep.run import codec

_REPLACED_BY_LOCKSTEP = (
    "ProgressCallback",
    "PrinterCallback",
    "NotebookProgressCallback",
    "TensorBoardCallback",
    "WandbCallback",
    "MLflowCallback",
    "JITCheckpointCallback",
)
_TRACKERS = {"TensorBoardCallback": "tensorboard", "WandbCallback": "wandb", "MLflowCallback": "mlflow"}
_FLAGS = [field.name for field in dataclasses.fields(TrainerControl)]
_SCALARS = (bool, int, float, str, type(None))
# These of the trainer's attributes belong to one launch, or to one micro-batch.
_PASSING = ("is_in_train", "model_preparation_time", "current_gradient_accumulation_steps")


def remove_replaced(trainer: Any) -> None:
    """Take out the callbacks whose work Lockstep does: the progress bar, three trackers and the save on a signal."""
    for callback in list(trainer.callback_handler.callbacks):
        kind = type(callback)
        if kind.__name__ in _REPLACED_BY_LOCKSTEP and kind.__module__.startswith("transformers."):
            trainer.remove_callback(callback)
            if kind.__name__ in _TRACKERS and _TRACKERS[kind.__name__] not in trainer.args.report_to:
                trainer.args.report_to.append(_TRACKERS[kind.__name__])


class Callbacks:
    """The trainer's callbacks. Every rank must call each method."""

    def __init__(self, trainer: Any, world: World, seed: int) -> None:
        self._trainer = trainer
        self._world = world
        self._seed = seed
        all_callbacks = trainer.callback_handler.callbacks
        self._scripts = [callback for callback in all_callbacks if type(callback) is not DefaultFlowCallback]
        self._events = {event for callback in self._scripts for event in events_of(callback)}
        self._as_built = [{name: _mark(value) for name, value in values.items()} for values in self._attributes()]
        self.are_alike = True
        """Whether they seemed to remember the same on all ranks, when they last acted."""
        self.make_room: Callable[[], None] = lambda: None
        """`Handle.make_room`, once there is a handle."""

    def act_on(self, *events: str) -> bool:
        """Return whether a callback of the script's acts on any of these events."""
        return not self._events.isdisjoint(events)

    def describe(self) -> str:
        """Return a text that differs if the script gives other callbacks, or other arguments for them."""
        names = [type(callback).__name__ for callback in self._scripts]
        return repr(list(zip(names, self._as_built[1:], strict=True)))

    def call(self, event: str) -> None:
        """Give all callbacks an event."""
        trainer = self._trainer
        self.prepare_for(event)
        trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)
        self.agree_after(event)

    def prepare_for(self, event: str) -> None:
        """Let the callbacks use the GPU's memory, and draw the same numbers on every rank and after a resume."""
        if event in self._events:
            self.make_room()
            trainer = self._trainer
            seeds.reseed(seeds.derive(self._seed, event, trainer.state.global_step), trainer.args.device)

    def agree_after(self, event: str) -> None:
        """Set each flag of the trainer's `control` that a callback has set on any rank."""
        if event not in self._events:
            return
        control = self._trainer.control
        flags = bytes(bool(getattr(control, name)) for name in _FLAGS)
        # The highest of a byte and of its complement show whether all ranks have the same one.
        outline = self._outline().to_bytes(4)
        outline += bytes(255 - byte for byte in outline)
        try:
            merged = self._world.highest(flags + outline)
        except RuntimeError as error:
            if not self._world.monitor.can_put_off(error):
                raise
        else:
            flags = merged[: len(flags)]
            self.are_alike = merged[len(flags) :] == outline
        vars(control).update(zip(_FLAGS, map(bool, flags), strict=True))
        if control.should_epoch_stop and not control.should_training_stop:
            raise InputError(
                f"A callback has set should_epoch_stop in {event}, but a run's place in its data follows from its step "
                "alone. For shorter epochs, give the trainer a shorter dataset or sampler."
            )

    def state_dict(self) -> list[dict[str, Any]]:
        """Return the attributes that have changed, of the trainer and of each callback."""
        return [
            {name: value for name, value in values.items() if (name, _mark(value)) not in as_built.items()}
            for values, as_built in zip(self._attributes(), self._as_built, strict=True)
        ]

    def load_state_dict(self, saved: list[dict[str, Any]], names: list[str]) -> None:
        """Set those attributes. `names` are the classes that they were saved from, as the callbacks may differ now."""
        saved_by_class = list(zip(names, saved, strict=True))
        for owner, name, as_built in zip([self._trainer, *self._scripts], self.names(), self._as_built, strict=True):
            position = next((number for number, (kind, _) in enumerate(saved_by_class) if kind == name), None)
            if position is None:
                continue
            # After a failure the state goes back, so a value may have to become the first one again.
            scalars = {attribute: mark for attribute, mark in as_built.items() if isinstance(mark, _SCALARS)}
            for attribute, value in (scalars | saved_by_class.pop(position)[1]).items():
                current = getattr(owner, attribute, None)
                if isinstance(current, nn.Module) and isinstance(value, dict):
                    current.load_state_dict(value)
                elif attribute not in scalars or isinstance(current, _SCALARS) or value is not scalars[attribute]:
                    setattr(owner, attribute, refill(current, value))

    def names(self) -> list[str]:
        """Return a name for each entry of `state_dict`."""
        return ["the trainer", *(type(callback).__name__ for callback in self._scripts)]

    def _outline(self) -> int:
        """Return a checksum of the callbacks' numbers and texts, and of the lengths of their lists. It is quick."""
        values = [value for callback in self._scripts for value in vars(callback).values()]
        scalars = [value for value in values if type(value) in _SCALARS]
        lengths = [len(value) for value in values if isinstance(value, list | dict | set)]
        return zlib.crc32(repr((scalars, lengths)).encode())

    def _attributes(self) -> Iterator[dict[str, Any]]:
        """Yield the trainer's numbers and texts, and then each callback's plain data and other models."""
        of_trainer = vars(self._trainer).items()
        yield {name: value for name, value in of_trainer if type(value) in _SCALARS and name not in _PASSING}
        trained = set(self._trainer.model.parameters())
        for callback in self._scripts:
            values = {}
            for name, value in vars(callback).items():
                if isinstance(value, nn.Module) and trained.isdisjoint(value.parameters()):
                    values[name] = dict(value.state_dict())
                elif codec.can_encode(value):
                    values[name] = value
            yield values


def _mark(value: Any) -> Any:
    """Return something small that changes when the value does. A number or a text stands for itself."""
    if type(value) in _SCALARS:
        return value
    tensors: dict[str, torch.Tensor] = {}
    tree = codec.encode(value, tensors)
    return zlib.crc32(repr(tree).encode()), checksum(tensors.values())

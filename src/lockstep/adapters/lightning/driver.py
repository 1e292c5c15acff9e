"""Calling a LightningModule's methods, and keeping what they leave on it the same on every rank and after a resume."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import Dataset

from lockstep import compat, pytree
from lockstep.adapters.lightning import changes, effects, inspection, metric_objects, stand_in
from lockstep.adapters.lightning.effects import Effects
from lockstep.adapters.lightning.inspection import call_with_as_many, overrides
from lockstep.cluster.world import World
from lockstep.config import Config
from lockstep.data import seeds
from lockstep.data.conventions import Conventions
from lockstep.errors import InputError
from lockstep.job.adapter import Handle, gather_in_order
from lockstep.run import codec

HOOKS = (
    *("on_train_epoch_start", "on_train_batch_start", "on_train_batch_end", "on_train_epoch_end", "on_train_end"),
    *("on_validation_start", "on_validation_epoch_start", "on_validation_epoch_end", "on_validation_end"),
    *("on_fit_end", "lr_scheduler_step", "on_save_checkpoint"),
)
_STEPS = ("training_step", "validation_step", "forward", "on_validation_batch_start", "on_validation_batch_end")
_READING = ("__getitem__", "__getitems__", "__iter__", "__len__", "__call__")
# Each launch runs the first two again, and no checkpoint follows the others.
_OUTSIDE_CHECKPOINTS = ("on_fit_start", "on_train_start", "on_train_end", "on_fit_end")
# What these make, each validation makes anew.
_STARTING_VALIDATION = ("on_validation_start", "on_validation_epoch_start", "validation_step")


class Driver:
    """Calls the module's hooks, gives it its `self.trainer`, and saves what the hooks change."""

    def __init__(self, module: Any, datamodule: Any, config: Config, world: World) -> None:
        self.module = module
        self.datamodule = datamodule
        self.config = config
        self.world = world
        self.metrics = metric_objects.MetricObjects(module)
        self.step = 0  # the module's global_step
        self.epoch = 0  # its current_epoch
        self.validating = False
        self.latest: dict[str, float] = {}  # the last value of each name that has been logged
        self.has_run_hooks = False
        self.training_data: dict[str, Any] = {}  # the dataset, and its sampler and collate function
        self._val_sets: list[Any] = []

        # These two come while the Trainer is built. Until then, what needs them waits in the lists.
        self.conventions: Conventions | None = None
        self.handle: Handle | None = None
        self._objections: list[str] = []
        self._warnings: list[str] = []
        self._first_writes: list[tuple[str, Any]] = []

        self.read_by_hooks = inspection.attributes_used(module, HOOKS, writing=False)
        self._read_by_any = self.read_by_hooks | inspection.attributes_used(module, _STEPS, writing=False)
        self.has_changed_data = False
        self._changes = changes.KeptChanges(self._roots)
        self._made_by_each_validation: set[changes.Path] = set()

        self.trainer: Any = stand_in.StandIn(config, world, datamodule, self.refuse)
        self.trainer.changing.update(global_step=lambda: self.step, current_epoch=lambda: self.epoch)
        for name in ("callback_metrics", "logged_metrics", "progress_bar_metrics"):
            self.trainer.changing[name] = self._latest_as_tensors
        self.trainer.provide(lightning_module=module, model=module)
        self.set_validating(False)
        if datamodule is not None:
            datamodule.trainer = self.trainer

    def use_data(
        self, config: Config, train: Any, val: Any, training_data: dict[str, Any], val_sets: list[Any]
    ) -> None:
        """Take the loaders, their parts, and the config that the training loader has completed."""
        self.config = config
        self.training_data = training_data
        self._val_sets = val_sets
        self.trainer.provide(train_dataloader=train, val_dataloaders=val, _is_split=self.is_split)

    def refuse(self, text: str) -> None:
        """Raise an InputError. A run that began without these checks goes on, with a warning."""
        if self.conventions is None:
            self._objections.append(text)
        elif self.conventions.right_by_default:
            raise InputError(text)
        else:
            self.warn(text)

    def warn(self, text: str) -> None:
        if self.handle is None:
            self._warnings.append(text)
        else:
            self.handle.warn(text)

    def write(self, step: int, values: Iterable[tuple[str, Any]]) -> None:
        """Log numbers and pictures at this step."""
        if self.handle is None:
            self._first_writes.extend(values)
        else:
            self.handle.log(step, values)

    def use_conventions(self, conventions: Conventions) -> None:
        self.conventions = conventions
        for text in self._objections:
            self.refuse(text)

    def use_handle(self, handle: Handle) -> None:
        self.handle = handle
        for text in self._warnings:
            handle.warn(text)
        if handle.step == 0:  # else an earlier launch has logged them
            handle.log(0, self._first_writes)

    @property
    def is_split(self) -> bool:
        """Whether a step has several micro-batches."""
        return self.config.micro_batch_size not in (None, self.config.batch_size)

    @property
    def follows_lightning(self) -> bool:
        return self.conventions is not None and self.conventions.follows_lightning

    def install_stand_ins(self) -> None:
        """Give each LightningModule its `trainer` and `log`. Call this after anything that may have built layers."""
        self.metrics.find()
        for layer in self.module.modules():
            if inspection.is_a(layer, "LightningModule"):
                vars(layer).update(_trainer=self.trainer, log=stand_in.log_for(self.metrics))

    def set_validating(self, validating: bool) -> None:
        self.validating = validating
        state = SimpleNamespace(stage="validate" if validating else "train", fn="fit")
        self.trainer.provide(training=not validating, validating=validating, evaluating=validating, state=state)

    def hook(self, name: str, *arguments: Any) -> Effects:
        """Call a hook on every rank, seeded. Return what it has logged on the leader, as it may log only there."""
        if not overrides(self.module, name):
            return Effects()
        device = self.module.device
        self.has_run_hooks = True
        with (
            self.keeping_changes(name),
            seeds.preserved(device),
            compat.torchmetrics_without_syncing(),  # a hook may make its own metric, and has all the data on every rank
            effects.calling(name) as call,
        ):
            seeds.reseed(seeds.derive(self.config.seed, name, 0 if self.validating else self.step), device)
            returned = call_with_as_many(getattr(self.module, name), *arguments)
        if name == "on_train_batch_start" and returned == -1:
            raise InputError("on_train_batch_start returned -1, but epochs cannot end early. Use a shorter sampler.")
        self.metrics.find()
        entries = [(0, call.effects)] if self.world.is_leader else []
        try:
            _, on_leader = gather_in_order(entries, self.world, device)[0]
        except RuntimeError as error:
            if not self.world.monitor.can_put_off(error):
                raise
            on_leader = call.effects  # the loop goes on to a place where it can save
        self.write(self.step, on_leader.writes)
        return on_leader

    def outside_autocast(self) -> AbstractContextManager[Any]:
        """Return a context for the hooks that move a batch, which Lightning calls before it enters autocast."""
        kind = self.module.device.type
        is_needed = self.follows_lightning and torch.is_autocast_enabled(kind)
        return torch.autocast(kind, enabled=False) if is_needed else nullcontext()

    def transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Pass a batch, which is on the device already, through Lightning's three hooks for moving it there."""
        owner = self._owner_of("on_before_batch_transfer")
        if owner is not None:
            batch = owner.on_before_batch_transfer(pytree.map_tensors(torch.Tensor.cpu, batch), dataloader_idx)
            batch = pytree.map_tensors(lambda tensor: tensor.to(self.module.device), batch)
        owner = self._owner_of("transfer_batch_to_device")
        if owner is not None:
            batch = owner.transfer_batch_to_device(batch, self.module.device, dataloader_idx)
        owner = self._owner_of("on_after_batch_transfer")
        if owner is not None:
            batch = owner.on_after_batch_transfer(batch, dataloader_idx)
        return batch

    def _owner_of(self, hook: str) -> Any:
        """Return the data module if it has this hook, or else the module if it has, as in Lightning."""
        return next((owner for owner in (self.datamodule, self.module) if overrides(owner, hook)), None)

    def apply(self, done: Effects, step: int) -> None:
        """Do to the module what one call of a step was recorded to do."""
        for path, update in done.updates.items():
            self.metrics.apply(path, update)
        for name, items in done.appended.items():
            getattr(self.module, name).extend(items)
            self._changes.keep(changes.Change(("self", name), in_place=True))
        self.write(step, done.writes)

    def saved_attributes(self) -> set[tuple[str, str]]:
        """Return the model's attributes that `state_dict` holds, by layer and name."""
        of_module = {("", path[1]) for path in self._changes.kept if path[0] == "self"}
        return self.metrics.attribute_names() | of_module

    @contextmanager
    def keeping_changes(self, name: str) -> Iterator[None]:
        """Have checkpoints hold what the method of this name changes in the attributes and in the data."""
        if name in _OUTSIDE_CHECKPOINTS:
            yield
            return
        module = self.module
        parts = [*list(module.modules())[1:], *module.parameters(), *module.buffers(), *self.trainer.optimizers]
        saved_by_the_run = set(map(id, parts))

        def is_skipped(value: Any) -> bool:
            # A validation reads samples, which may fill a dataset's caches.
            return id(value) in saved_by_the_run or (name == "validation_step" and isinstance(value, Dataset))

        # A hook that runs at each step is looked at closely only now and then. What it changed once stays kept.
        thorough = not name.startswith("on_train_batch") or self.step % 100 < 2
        before = self._changes.look(is_skipped, thorough)
        yield
        for change in changes.differences(before, self._changes.look(is_skipped, thorough)):
            self._keep(change, name)

    def _roots(self) -> dict[str, Any]:
        """Return all that a hook may change. The training data comes first, so that it is found under its name."""
        return self.training_data | {"val": self._val_sets, "datamodule": self.datamodule, "self": self.module}

    def _keep(self, change: changes.Change, method: str) -> None:
        """Have checkpoints hold a change. If they cannot, and a resume would need it, refuse it."""
        path = change.path
        self.has_changed_data |= path[0] in self.training_data
        if self._changes.can_keep(change):
            self._changes.keep(change)
        elif method in _STARTING_VALIDATION:
            self._made_by_each_validation.add(path)
        elif self._is_needed_later(path):
            self.refuse(
                f"{method} changes {changes.describe(path)} to a {type(self._changes.at(path)).__name__} that a "
                "checkpoint cannot hold, so a resume would lose it. Build such objects once, in __init__ or setup, and "
                "have the hook change their numbers, tensors, lists and dicts, or a flag that chooses between them."
            )

    def _is_needed_later(self, path: changes.Path) -> bool:
        """Return whether code that runs after a resume may read the object at this path."""
        if any(path[:end] in self._made_by_each_validation for end in range(1, len(path) + 1)):
            return False
        if path[0] == "self":
            return path[1] in self._read_by_any
        # A hook that reads a sample may make the dataset open a file, which it will do again by itself.
        owner = self._changes.at(path[:-1])
        return path[-1] not in inspection.attributes_used(owner, _READING, reading=False)

    def state_dict(self) -> dict[str, Any]:
        entries = []
        for entry in self._changes.state_dict():
            if codec.can_encode(entry):
                entries.append(entry)
            else:  # a list in which validation_step has left its own kind of object
                self.warn(f"a resume loses {changes.describe(entry[0])}. Keep tensors, numbers, lists or dicts in it.")
        return {
            "changes": entries,
            "metrics": self.metrics.state_dict(),
            "latest": self.latest,
            "datamodule": self.datamodule.state_dict() if self.datamodule is not None else {},
            "added": self._added_to_checkpoint(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._changes.load_state_dict(saved["changes"])
        self.metrics.load_state_dict(saved["metrics"])
        self.latest = saved["latest"]
        if saved["datamodule"] and self.datamodule is not None:
            self.datamodule.load_state_dict(saved["datamodule"])
        if overrides(self.module, "on_load_checkpoint"):
            self.module.on_load_checkpoint(self._checkpoint() | saved["added"])

    def _checkpoint(self) -> dict[str, Any]:
        """Return the dict that Lightning gives to on_save_checkpoint and on_load_checkpoint."""
        known = {"epoch": self.epoch, "global_step": self.step, "hyper_parameters": dict(self.module.hparams)}
        return known | {"state_dict": self.module.state_dict()}

    def _added_to_checkpoint(self) -> dict[str, Any]:
        """Return the entries that on_save_checkpoint adds."""
        if not overrides(self.module, "on_save_checkpoint"):
            return {}
        checkpoint = self._checkpoint()
        standard_keys = set(checkpoint)
        weight_names = list(checkpoint["state_dict"])
        self.module.on_save_checkpoint(checkpoint)
        if list(checkpoint.get("state_dict", ())) != weight_names:
            raise InputError(
                "on_save_checkpoint changes the state_dict, but a checkpoint holds all the weights. Remove that: "
                "frozen weights are stored only once."
            )
        return {key: value for key, value in checkpoint.items() if key not in standard_keys}

    def _latest_as_tensors(self) -> dict[str, torch.Tensor]:
        call = effects.current.get()
        if call is not None and call.name == "training_step":
            raise InputError("training_step reads the logged metrics. Read them in a hook, and keep what it needs.")
        return {name: torch.tensor(value) for name, value in self.latest.items()}

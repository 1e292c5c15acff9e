"""Calling a LightningModule's methods, and keeping what they leave on it the same on every rank and after a resume."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch

from lockstep import pytree
from lockstep.adapters.lightning import effects, inspection, metric_objects, stand_in
from lockstep.adapters.lightning.effects import Effects
from lockstep.adapters.lightning.inspection import overrides, with_its_arguments
from lockstep.cluster.world import World
from lockstep.config import Config
from lockstep.data import seeds
from lockstep.errors import InputError
from lockstep.run import codec

HOOKS = (
    *("on_train_epoch_start", "on_train_batch_start", "on_train_batch_end", "on_train_epoch_end", "on_train_end"),
    *("on_validation_start", "on_validation_epoch_start", "on_validation_epoch_end", "on_validation_end"),
    *("on_fit_end", "lr_scheduler_step", "on_save_checkpoint"),
)


class Driver:
    def __init__(self, module: Any, datamodule: Any, config: Config, world: World) -> None:
        self.module, self.datamodule, self.config, self.world = module, datamodule, config, world
        self.metrics = metric_objects.MetricObjects(module)
        self.step = self.epoch = 0  # as the module counts: the finished ones
        self.validating = False
        self.latest: dict[str, float] = {}  # the last value of each name that has been logged
        self.has_run_hooks = False
        self.write: Callable[[int, Iterable[tuple[str, Any]]], None] = lambda step, values: None
        self.warn: Callable[[str], None] = print
        self.read_by_hooks = inspection.attributes_used(module, HOOKS, reading=True)
        self.kept = inspection.attributes_used(module, HOOKS)
        """The attributes that a checkpoint holds, if they have changed. A step's scratch values are not among them."""
        self._as_built: dict[str, Any] = {}
        self.trainer: Any = stand_in.StandIn(config, world, datamodule)
        self.trainer.changing |= {
            "global_step": lambda: self.step,
            "current_epoch": lambda: self.epoch,
            **dict.fromkeys(("callback_metrics", "logged_metrics", "progress_bar_metrics"), self._latest_as_tensors),
        }
        vars(self.trainer).update(lightning_module=module, model=module)
        self.set_validating(False)
        if datamodule is not None:
            datamodule.trainer = self.trainer

    def attach(self) -> None:
        """After anything that may have built layers."""
        self.metrics.find()
        for own in self.module.modules():
            if inspection.is_a(own, "LightningModule"):
                vars(own).update(_trainer=self.trainer, log=stand_in.log_for(self.metrics))

    def set_validating(self, validating: bool) -> None:
        self.validating, stage = validating, "validate" if validating else "train"
        vars(self.trainer).update(training=not validating, validating=validating, evaluating=validating)
        self.trainer.state = SimpleNamespace(stage=stage, fn="fit")

    def hook(self, name: str, *arguments: Any) -> Effects:
        """Call it on every rank, seeded. Returns what the leader's has logged, as a module may log only there."""
        if not overrides(self.module, name):
            return Effects()
        device, self.has_run_hooks = self.module.device, True
        with seeds.preserved(device), metric_objects.without_syncing(), effects.calling(name) as call:
            seeds.reseed(seeds.derive(self.config.seed, name, 0 if self.validating else self.step), device)
            answer = with_its_arguments(getattr(self.module, name), *arguments)
        if name == "on_train_batch_start" and answer == -1:
            raise InputError("on_train_batch_start returned -1, but epochs cannot end early. Use a shorter sampler.")
        self.metrics.find()
        ((_, done),) = effects.gather([(0, call.effects)] if self.world.is_leader else [], self.world, device)
        self.write(self.step, done.writes)
        return done

    def transfer(self, batch: Any, loader: int) -> Any:
        """The batch is on the device already. A data module's hooks come before the module's, as in Lightning."""
        for name in ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"):
            if owner := next((own for own in (self.datamodule, self.module) if overrides(own, name)), None):
                device = self.module.device
                if name == "on_before_batch_transfer":
                    batch = owner.on_before_batch_transfer(pytree.map_tensors(torch.Tensor.cpu, batch), loader)
                    batch = pytree.map_tensors(lambda tensor: tensor.to(device), batch)  # noqa: B023
                else:
                    batch = getattr(owner, name)(batch, *([device] if name.startswith("transfer") else []), loader)
        return batch

    def apply(self, done: Effects, step: int) -> None:
        effects.apply(done, self.module, self.metrics)
        self.kept |= done.appended.keys()
        self.write(step, done.writes)

    def mark_as_built(self) -> None:
        self._as_built = inspection.marks(vars(self.module), vars(self.module))

    def state_dict(self) -> dict[str, Any]:
        table, holders = vars(self.module), {name: own.state_dict() for name, own in self._holders().items()}
        others = inspection.marks(table, self.kept - holders.keys() - {"training"})
        attributes = {name: table[name] for name in inspection.changed(self._as_built, others)}
        for values in (attributes, holders):
            for name in [name for name, value in values.items() if not codec.can_encode(value)]:
                del values[name]
                self.warn(f"a resume loses the changes to self.{name}. Keep tensors, numbers, lists or dicts in it.")
        return {
            "attributes": attributes,
            "holders": holders,
            "metrics": self.metrics.state_dict(),
            "latest": self.latest,
            "datamodule": self.datamodule.state_dict() if self.datamodule is not None else {},
            "added": self._added_to_checkpoint(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        table = vars(self.module)
        for name, value in saved["attributes"].items():
            if isinstance(value, list) and isinstance(table.get(name), list):
                table[name][:] = value  # the script may hold it too
            else:
                table[name] = value
            self._as_built.pop(name, None)
        self.kept |= saved["attributes"].keys()
        for name, own in self._holders().items():
            if name in saved["holders"]:
                own.load_state_dict(saved["holders"][name])
        self.metrics.load_state_dict(saved["metrics"])
        self.latest = saved["latest"]
        if saved["datamodule"] and self.datamodule is not None:
            self.datamodule.load_state_dict(saved["datamodule"])
        if overrides(self.module, "on_load_checkpoint"):
            self.module.on_load_checkpoint(self._checkpoint() | saved["added"])

    def _holders(self) -> dict[str, Any]:
        """What the hooks use that can save itself, such as a scheduler that one of them steps."""
        table = vars(self.module)
        return {
            name: own
            for name in sorted(self.kept & table.keys())
            if hasattr(type(own := table[name]), "load_state_dict")
            and not any(own is saved for saved in (*self.trainer.optimizers, self.datamodule))
        }

    def _checkpoint(self) -> dict[str, Any]:
        known = {"epoch": self.epoch, "global_step": self.step, "hyper_parameters": dict(self.module.hparams)}
        return known | {"state_dict": self.module.state_dict()}

    def _added_to_checkpoint(self) -> dict[str, Any]:
        if not overrides(self.module, "on_save_checkpoint"):
            return {}
        checkpoint = self._checkpoint()
        standard, weights = dict(checkpoint), list(checkpoint["state_dict"])
        self.module.on_save_checkpoint(checkpoint)
        if list(checkpoint.get("state_dict", ())) != weights:
            raise InputError(
                "on_save_checkpoint changes the state_dict, but a checkpoint holds all the weights. Remove that: "
                "frozen weights are stored only once."
            )
        return {key: value for key, value in checkpoint.items() if key not in standard}

    def _latest_as_tensors(self) -> dict[str, torch.Tensor]:
        if (call := effects.current.get()) and call.name == "training_step":
            raise InputError("training_step reads the logged metrics. Read them in a hook, and keep what it needs.")
        return {name: torch.tensor(value) for name, value in self.latest.items()}

"""What a module finds as `self.trainer`, `self.logger` and `self.log`.

The module sees one device that runs the whole batch, so that nothing it computes depends on the launch.
"""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torchmetrics import Metric

from lockstep.adapters.lightning import logs
from lockstep.adapters.lightning.effects import Call, current
from lockstep.adapters.lightning.metric_objects import MetricObjects
from lockstep.cluster.world import World
from lockstep.config import Config
from lockstep.errors import InputError
from lockstep.run.remote import working_copy

_PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
_CANNOT_LOG = ("setup", "configure_model", "configure_optimizers", "on_fit_start", "on_train_end", "on_fit_end")
_INSTEAD = {
    "reload_dataloaders_every_n_epochs": (
        "Return one loader, and change its dataset's or its sampler's values in on_train_epoch_start. Their lengths "
        "must stay the same."
    ),
    "accumulate_grad_batches": "Remove that, and set batch_size in Config to the whole step's.",
    "gradient_clip_val": "Remove that, and set clip_grad_norm in Config.",
    "log_every_n_steps": "Remove that, and set log_every in Config.",
    **dict.fromkeys(
        ("val_check_interval", "val_check_batch", "check_val_every_n_epoch"),
        "Remove that, and set eval_every in Config.",
    ),
    **dict.fromkeys(
        ("limit_train_batches", "limit_val_batches"), "Remove that, and give the loader a shorter sampler or a Subset."
    ),
}


class UnsupportedError(InputError, AttributeError):
    """Raised for a part of Lightning that Lockstep lacks. As an AttributeError, it gives `hasattr` its answer."""


class Refusing:
    """Has the given attributes, and refuses any other use by name."""

    def __init__(self, name: str, fix: str, /, **attributes: Any) -> None:
        vars(self).update(attributes, _name=name, _fix=fix)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_fix" not in vars(self):
            raise AttributeError(name)
        raise UnsupportedError(f"The module uses {self._name}.{name}, which Lockstep does not have. {self._fix}")


class Missing(Refusing):
    """Stands in for a hook's argument that no rank has the whole of, such as the batch."""

    def __bool__(self) -> bool:
        return True

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise InputError(f"The module uses {self._name}, which Lockstep does not have. {self._fix}")

    __getitem__ = __iter__ = __len__ = __float__ = _refuse


class StandIn(Refusing):
    """What the module finds as `self.trainer`."""

    def __init__(self, config: Config, world: World, datamodule: Any, refuse: Callable[[str], None]) -> None:
        fix = "Give the module that value as an argument, or do that work in a loop over trainer.steps()."
        super().__init__("self.trainer", fix)
        folder = str(working_copy.folder_for(config.run_dir))
        logger = _logger(folder)
        self.provide(changing={}, _refuse=refuse)  # `changing` has the attributes that differ from step to step
        self.provide(world_size=1, num_devices=1, num_nodes=1, accumulate_grad_batches=1)
        self.provide(global_rank=world.rank, local_rank=world.local_rank, is_global_zero=world.is_leader)
        self.provide(datamodule=datamodule, default_root_dir=folder, log_dir=folder, logger=logger, loggers=[logger])
        self.provide(gradient_clip_val=config.clip_grad_norm, log_every_n_steps=config.log_every)
        self.provide(sanity_checking=False, testing=False, predicting=False, fast_dev_run=False, should_stop=False)
        self.provide(reload_dataloaders_every_n_epochs=0, num_sanity_val_steps=0, progress_bar_callback=None)
        self.provide(strategy=_Strategy(self), _is_split=False)
        if config.epochs or config.steps:
            self.provide(max_epochs=config.epochs or -1, max_steps=config.steps or -1)
        if config.precision in _PRECISIONS:
            self.provide(precision=_PRECISIONS[config.precision])

    def provide(self, **attributes: Any) -> None:
        """Set attributes for the module to read."""
        vars(self).update(attributes)

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse a new value for anything but `should_stop`. Lightning would obey it, and Lockstep would not."""
        is_unchanged = name in vars(self) and vars(self)[name] == value
        if name != "should_stop" and not is_unchanged:
            fix = _INSTEAD.get(name, "Remove that. Keep a value of your own on the module, and set the rest in Config.")
            self._refuse(f"The module sets self.trainer.{name}, which Lockstep does not follow. {fix}")
        vars(self)[name] = value

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("changing", ()):
            call = current.get()
            if call is not None:
                call.reads.append(name)
            return self.changing[name]()
        if name in ("estimated_stepping_batches", "num_training_batches", "max_epochs", "max_steps"):
            raise UnsupportedError(
                f"The module uses self.trainer.{name}, which is not known. It is from configure_optimizers on, if "
                "Config has steps, or has epochs and the dataset has a length."
            )
        return super().__getattr__(name)


class _Strategy(Refusing):
    """What the module finds as `self.trainer.strategy`: that of a single device."""

    def __init__(self, trainer: StandIn) -> None:
        super().__init__("self.trainer.strategy", "Leave it out: hooks see the whole batch's results on every rank.")
        vars(self)["_trainer"] = trainer

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._trainer, f"strategy.{name}", value)

    @property
    def _lightning_optimizers(self) -> list[Any]:
        return self._trainer.wrapped_optimizers

    def all_gather(self, tensor: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        if self._trainer._is_split and _current_call("all_gather").name == "training_step":
            raise InputError(
                "training_step calls self.all_gather, but it sees one micro-batch at a time. For a loss that compares "
                "the examples of the whole batch, give a lockstep.Trainer batch_loss=."
            )
        return tensor

    reduce = all_gather

    def barrier(self, name: str | None = None) -> None:
        pass


def _current_call(what: str) -> Call:
    """Return the call of a step or a hook in which the module uses `self.<what>`."""
    call = current.get()
    if call is None or (call.name in _CANNOT_LOG and what == "log"):
        raise InputError(f"self.{what} was called outside the steps and the epoch hooks. Call it in one of those.")
    return call


def _logger(folder: str) -> Refusing:
    """Return a stand-in for TensorBoard's logger. It keeps numbers and pictures, each at the run's own step."""

    def add_scalar(tag: str, scalar_value: Any, *step: Any, **options: Any) -> None:
        _current_call("logger").effects.writes.append((logs.name_for(tag), logs.scalar(tag, scalar_value)))

    def log_metrics(metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            add_scalar(name, value)

    def add_image(tag: str, img_tensor: Any, *step: Any, dataformats: str = "CHW", **options: Any) -> None:
        image = torch.as_tensor(img_tensor)
        _current_call("logger").effects.writes.append((tag, image.movedim(-1, 0) if dataformats == "HWC" else image))

    def log_hyperparams(params: Any, metrics: Mapping[str, Any] | None = None) -> None:
        log_metrics(metrics or {})  # the run has recorded the module's hparams already

    fix = "Use self.log, self.logger.log_metrics, or self.logger.experiment's add_scalar and add_image."
    experiment = Refusing("self.logger.experiment", fix, add_scalar=add_scalar, add_image=add_image)
    methods = {"log_metrics": log_metrics, "log_hyperparams": log_hyperparams}
    return Refusing("self.logger", fix, experiment=experiment, log_dir=folder, save_dir=folder, **methods)


def log_for(metrics: MetricObjects) -> Callable[..., None]:
    """Return `self.log`, with Lightning's parameters. Values are always over all ranks, and always written."""

    def log(
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        call = _current_call("log")
        runs_each_step = call.name == "training_step" or call.name.startswith("on_train_batch")
        logged = logs.Logged(
            name=logs.name_for(name),
            value=metrics.path_of(value, name) if isinstance(value, Metric) else logs.scalar(name, value),
            on_step=runs_each_step if on_step is None else on_step,
            on_epoch=not runs_each_step if on_epoch is None else on_epoch,
            reduction=logs.reduction_for(name, reduce_fx),
            batch_size=batch_size,
            by_loader=add_dataloader_idx,
        )
        call.effects.logs.append(logged)

    return log

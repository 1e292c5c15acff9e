"""Building a Trainer around a LightningModule."""

from collections.abc import Callable
from typing import Any

import torch

from lockstep.adapted_trainer import AdaptedTrainer
from lockstep.adapters.lightning import effects, inspection, loaders
from lockstep.adapters.lightning.adapter import LightningAdapter
from lockstep.adapters.lightning.driver import Driver
from lockstep.adapters.lightning.inspection import overrides
from lockstep.cluster import world
from lockstep.compute import determinism
from lockstep.config import Config, with_defaults
from lockstep.data import seeds
from lockstep.errors import InputError, check_call
from lockstep.job import defaults
from lockstep.trainer import Trainer


def build_trainer(make_module: Callable[[], Any], config: Config, train: Any, val: Any, datamodule: Any) -> Trainer:
    """Set the module and its data up as Lightning would, and return a Trainer that runs them."""
    _check_arguments(make_module, config, train, val, datamodule)
    with determinism.enforced(config.threads, seeds.CPU):
        driver = _set_up(make_module, config, datamodule)
        train, val = _find_data(driver, train, val)
        training_data = loaders.for_training(train)
        config = _completed(config, train)
        val_sets = loaders.for_validation(val, config)
        for objection in (*loaders.objections(train, config), *loaders.objections_to_validation(val)):
            driver.refuse(objection)
    module = driver.module
    driver.use_data(config, train, val, training_data, [val_set.dataset for val_set in val_sets])
    adapter = LightningAdapter(driver, val_sets)
    return AdaptedTrainer(
        adapter,
        config,
        model=lambda: module,
        step=adapter.step,
        optimizer=adapter.optimizer,
        validate=(lambda trainer: adapter.validate()) if val_sets else None,
        state={"module": adapter},
        info={"hyper_parameters": dict(module.hparams)},
        **training_data,
    )


def _check_arguments(make_module: Any, config: Any, train: Any, val: Any, datamodule: Any) -> None:
    example = "from_lightning(lambda: MyModule(lr=0.1), config, train=dataset)"
    if isinstance(make_module, torch.nn.Module):
        raise InputError(f"Give a function that builds the module, so that Lockstep can seed it first: {example}.")
    check_call(make_module, "make_module", (), example)
    if not isinstance(config, Config):
        raise InputError(f"config is a {type(config).__name__}. Give a lockstep.Config, as in Config(**values).")
    if datamodule is not None and (train is not None or val is not None):
        raise InputError(f"Both datamodule and {'val' if train is None else 'train'} are given. Leave one out.")
    if datamodule is not None and not inspection.is_a(datamodule, "LightningDataModule"):
        raise InputError(f"datamodule is a {type(datamodule).__name__}. Give a LightningDataModule, as in MyData().")


def _set_up(make_module: Callable[[], Any], config: Config, datamodule: Any) -> Driver:
    """Build the module, and call its `prepare_data`, `setup` and `configure_model`.

    Every rank draws the same numbers here, so a random_split in `setup` needs no generator.
    """
    ranks = world.current()
    seed = config.seed if config.seed < 2**32 else seeds.derive(config.seed, "model")
    torch.manual_seed(seed)  # the GPUs' too
    seeds.reseed(seed)
    module = make_module()
    inspection.check(module)
    driver = Driver(module, datamodule, config, ranks)
    driver.install_stand_ins()
    owners = [module] if datamodule is None else [datamodule, module]
    for owner in owners:
        if overrides(owner, "prepare_data"):
            is_per_node = getattr(owner, "prepare_data_per_node", True)
            is_this_ranks_job = ranks.local_rank == 0 if is_per_node else ranks.is_leader
            if is_this_ranks_job:
                with seeds.preserved():
                    owner.prepare_data()
            ranks.barrier()
    with effects.calling("setup"):
        for owner in owners:
            owner.setup(stage="fit")
        module.configure_model()
    inspection.check(module)
    driver.install_stand_ins()
    if config.compile:
        _compile_networks(module)
    return driver


def _find_data(driver: Driver, train: Any, val: Any) -> tuple[Any, Any]:
    """Return the given data, or else the loaders of the data module or of the module."""
    module = driver.module
    source = module if driver.datamodule is None else driver.datamodule
    can_validate = overrides(module, "validation_step")
    if val is not None and not can_validate:
        raise InputError(f"val is given, but {type(module).__name__} has no validation_step. Give it one.")
    if train is None and not overrides(source, "train_dataloader"):
        raise InputError("There is no data. Give train=, or a datamodule= or a module with train_dataloader.")

    def load(method: str) -> Any:
        returned = getattr(source, method)()
        for objection in loaders.objections_to_returned(method, returned):
            driver.refuse(objection)
        return returned

    if train is None:
        train = load("train_dataloader")
    if val is None and overrides(source, "val_dataloader"):
        if can_validate:
            val = load("val_dataloader")
        else:
            driver.warn("there is a val_dataloader, but the module has no validation_step to run on it.")
    return train, val


def _completed(config: Config, train: Any) -> Config:
    """Give the unset fields the values that Lightning would train with, or those that the run has begun with."""
    values = {"scheduler_interval": "epoch"} | loaders.defaults(train, config) | defaults.of_run(config)
    loaders.check_sizes(train, config, values)
    return with_defaults(config, values)


def _compile_networks(module: torch.nn.Module) -> None:
    """Compile the module's networks.

    `training_step` itself is not compiled. Each new `global_step` or length of a list would compile it again, until
    torch gave up.
    """
    for child in module.children():
        is_container = type(child).forward is torch.nn.Module.forward or inspection.is_a(child, "LightningModule")
        if is_container:
            _compile_networks(child)
        elif next(child.parameters(), None) is not None:
            child.compile(dynamic=False)

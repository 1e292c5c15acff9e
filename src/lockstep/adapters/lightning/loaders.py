"""Taking DataLoaders apart: Lockstep does the batching, the shuffling and the sharing out."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, Subset

from lockstep.config import Config
from lockstep.data.mix import Mix
from lockstep.errors import InputError


class ValidationSet(NamedTuple):
    dataset: Any
    collate: Any
    batch_size: int
    workers: int
    prefix: str = ""  # what a dict of sets puts before its values' names
    suffix: str = ""  # what a list of them puts after, as in Lightning


def for_training(train: Any) -> dict[str, Any]:
    """The Trainer's arguments, from a dataset or a DataLoader."""
    if len(loaders := _several(train)) > 1:
        raise InputError(
            f"There are {len(loaders)} training loaders, but a step reads one dataset. Join their datasets with "
            "torch.utils.data.StackDataset, or with lockstep.datasets.Mix."
        )
    if loaders:
        raise InputError("The training loader is in a list or a dict. Return the DataLoader itself.")
    if not isinstance(train, DataLoader):
        return {"train": train}
    arguments = {"train": train.dataset, "collate": _collate(train)}
    if train.batch_size is None:
        return arguments | {"batch_sampler": train.batch_sampler}
    return arguments if _shuffles(train) is not None else arguments | {"sampler": train.sampler}


def overruled(loader: Any, config: Config, counts_batches: bool) -> Iterator[str]:
    """Warnings of the training loader's settings that Config's take the place of."""
    if not isinstance(loader, DataLoader):
        return
    has_own_order = loader.batch_size is None or isinstance(loader.dataset, IterableDataset | Mix)
    settings = {} if has_own_order else {"shuffle": _shuffles(loader)}
    if loader.batch_size is not None:
        if loader.batch_size != config.micro_batch_size:
            settings["batch_size"] = loader.batch_size  # type: ignore[assignment]
        if isinstance(loader.dataset, IterableDataset) or len(loader.sampler) % config.batch_size:  # type: ignore[arg-type]
            settings["drop_last"] = loader.drop_last
    for name, value in settings.items():
        if value is not None and value != getattr(config, name):
            yield (
                f"the training DataLoader has {name}={value}, but Config's {name}={getattr(config, name)} is used. "
                f"To train as the loader would, set {name}={value} in Config."
            )
    if counts_batches and loader.batch_size != config.batch_size:
        yield (
            "the module reads its train_dataloader, whose length is not the steps of an epoch here. For a schedule's "
            "length, use self.trainer.estimated_stepping_batches."
        )
    if loader.worker_init_fn is not None:
        yield "the DataLoader's worker_init_fn is not called. Lockstep seeds each sample; do the rest in __getitem__."


def for_validation(val: Any, config: Config) -> list[ValidationSet]:
    """From a dataset or a DataLoader, or from a dict of those, or a list of loaders."""
    if isinstance(val, Mapping):
        return [_one(own, config)._replace(prefix=f"{name}/") for name, own in val.items()]
    if len(loaders := _several(val)) > 1:
        return [_one(own, config)._replace(suffix=f"/dataloader_idx_{number}") for number, own in enumerate(loaders)]
    return [] if val is None else [_one(loaders[0] if loaders else val, config)]


def _one(val: Any, config: Config) -> ValidationSet:
    if not isinstance(val, DataLoader):
        return ValidationSet(val, None, config.micro_batch_size or config.batch_size, config.workers)
    collate, dataset = _collate(val), val.dataset
    if val.batch_size is None:
        raise InputError("A validation loader has a batch_sampler. Give it a batch_size: each sample is read once.")
    if isinstance(dataset, IterableDataset):
        if val.drop_last:
            raise InputError("A validation loader has drop_last=True on an iterable dataset. Turn that off.")
    elif _shuffles(val) is None or (val.drop_last and len(dataset) % val.batch_size):  # type: ignore[arg-type]
        order = list(val.sampler if _shuffles(val) is None else range(len(dataset)))  # type: ignore[arg-type]
        dataset = Subset(dataset, order[: len(val) * val.batch_size])
    return ValidationSet(dataset, collate, val.batch_size, config.workers or val.num_workers)


def _several(given: Any) -> list[Any]:
    """The loaders or datasets in a list or a dict. A list of anything else is itself a dataset."""
    if type(given).__name__ == "CombinedLoader":
        raise InputError("A CombinedLoader is not supported. Give one training loader, and a list for validation.")
    items = list(given.values()) if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else []
    return list(items) if items and isinstance(items[0], DataLoader | data.Dataset) else []


def _collate(loader: DataLoader[Any]) -> Any:
    if loader.batch_sampler is None:
        raise InputError("A DataLoader has batch_size=None. Have its dataset give single samples, and set batch_size.")
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise InputError(
            f"{type(loader).__name__} has its own __iter__, but Lockstep reads the dataset itself. Use a DataLoader, "
            "and do that work in collate_fn or in on_after_batch_transfer."
        )
    return None if loader.collate_fn is data.default_collate else loader.collate_fn


def _shuffles(loader: DataLoader[Any]) -> bool | None:
    """None if its sampler does more than to read each sample once."""
    sampler: Any = loader.sampler
    if isinstance(loader.dataset, IterableDataset):
        return False
    if type(sampler) is data.DistributedSampler:
        return sampler.shuffle
    is_whole = type(sampler) in (data.RandomSampler, data.SequentialSampler) and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]
    return type(sampler) is data.RandomSampler if is_whole and not getattr(sampler, "replacement", False) else None

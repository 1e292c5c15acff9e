"""Reading a module's DataLoaders as Lightning would, also where they come in lists and dicts."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, Subset

from lockstep import pytree
from lockstep.adapters.loaders import WholeBatch, collate_of, has_batch_sampler, objections_to_any, shuffles, take_apart
from lockstep.config import Config, is_set
from lockstep.data import seeds
from lockstep.data.checks import check_dataset
from lockstep.data.sampling.mix import Mix
from lockstep.errors import InputError


class ValidationSet(NamedTuple):
    """A validation loader, taken apart."""

    dataset: Any
    collate: Any
    batch_size: int
    workers: int
    prefix: str = ""  # what a dict of sets puts before its values' names
    suffix: str = ""  # what a list of them puts after, as in Lightning

    @property
    def name(self) -> str:
        """What a checkpoint and the messages call it."""
        return f"val {self.prefix}{self.suffix}".replace("/", "").strip()

    def name_in_row(self, value: str) -> str:
        """Return the name of one of its values in the validation's row."""
        return f"{self.prefix}{value}{self.suffix}"


def for_training(train: Any) -> dict[str, Any]:
    """Return the Trainer's arguments for a dataset or a DataLoader."""
    loaders = _loaders_in(train)
    if len(loaders) > 1:
        raise InputError(
            f"There are {len(loaders)} training loaders, but a step reads one dataset. Join their datasets with "
            "torch.utils.data.StackDataset, or with lockstep.datasets.Mix."
        )
    if loaders:
        raise InputError("The training loader is in a list or a dict. Return the DataLoader itself.")
    if not isinstance(train, DataLoader):
        return {"train": train}
    return take_apart(train)


def defaults(loader: Any, config: Config) -> dict[str, Any]:
    """Return the values for unset Config fields with which a step reads one of the training loader's batches."""
    if not isinstance(loader, DataLoader):
        return {}
    values: dict[str, Any] = {"workers": loader.num_workers, "drop_last": loader.drop_last}
    if has_batch_sampler(loader):
        return values | {"batch_size": config.micro_batch_size or config.batch_size}  # each list is a micro-batch
    if shuffles(loader) is not None and not isinstance(loader.dataset, IterableDataset | Mix):
        values["shuffle"] = shuffles(loader)
    return values | {"batch_size": loader.batch_size or 1}


def check_sizes(loader: Any, config: Config, values: Mapping[str, Any]) -> None:
    """Refuse sizes that do not fit the loader's batches. `values` are those that unset fields are about to get."""
    if not isinstance(loader, DataLoader):
        return
    batch_size = config.batch_size if is_set(config, "batch_size") else values["batch_size"]
    micro_batch_size = config.micro_batch_size or batch_size
    if loader.batch_sampler is None and micro_batch_size != 1:
        raise InputError(
            "The training DataLoader has batch_size=None, so its batches come whole, and each counts as one sample. "
            "Leave batch_size and micro_batch_size out of Config. For N of them in a step, which N processes can "
            "share, set batch_size=N and micro_batch_size=1."
        )
    if batch_size % micro_batch_size:
        raise InputError(
            f"micro_batch_size {micro_batch_size} does not divide the training DataLoader's batch_size, {batch_size}. "
            "Give a micro_batch_size that does, or set batch_size in Config too."
        )


def objections(loader: Any, config: Config) -> Iterator[str]:
    """Yield each reason why the training loader would not be read as it is in Lightning."""
    if not isinstance(loader, DataLoader):
        return
    lists_in_a_step = config.batch_size // (config.micro_batch_size or config.batch_size)
    list_size = getattr(loader.batch_sampler, "batch_size", None) if has_batch_sampler(loader) else None
    if isinstance(list_size, int) and lists_in_a_step > 1 and list_size != config.micro_batch_size:
        yield (
            f"The batch_sampler gives batches of {list_size}, and each is one micro-batch. So a step would have "
            f"{list_size * lists_in_a_step} samples, and not batch_size={config.batch_size}. Give the batch_sampler "
            f"batch_size={config.micro_batch_size}, or set micro_batch_size={list_size} in Config."
        )
    yield from objections_to_any(loader)


def objections_to_validation(val: Any) -> Iterator[str]:
    for loader in _loaders_in(val) or [val]:
        if isinstance(loader, DataLoader):
            yield from objections_to_any(loader)


def objections_to_returned(method: str, returned: Any) -> Iterator[str]:
    """Lightning reads batches from whatever the method returns, but Lockstep reads samples from a dataset."""
    for loader in _loaders_in(returned) or [returned]:
        if loader is not None and not isinstance(loader, DataLoader):
            yield (
                f"{method} returned a {type(loader).__name__}, and no DataLoader. If it gives whole batches, return "
                "DataLoader(it, batch_size=None). If it gives single samples, return DataLoader(it, batch_size=N)."
            )


def fixed_parts(loader: Any) -> list[Any]:
    """Return what Lockstep has taken out of a loader, and would not see a change to."""
    if not isinstance(loader, DataLoader):
        return []
    batching = vars(loader.batch_sampler).values() if loader.batch_size is not None else ()
    return [loader.collate_fn, *batching]


def most_samples(loader: Any) -> int | None:
    """Return after how many samples Lightning ends an epoch of a stream that has a length."""
    if isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset):
        try:
            return len(loader) * (loader.batch_size or 1)
        except (TypeError, NotImplementedError):
            pass
    return None


def rows_in(batch: Any, collate: Any) -> int | None:
    """Return the size that Lightning weights a batch's logged values by, unless its tensors disagree on that.

    A batch that has come whole has no count of samples to go by instead, so there the first tensor decides.
    """
    lengths = [len(tensor) for tensor in pytree.tensors_in(batch) if tensor.dim()]
    is_clear = len(set(lengths)) == 1 or isinstance(collate, WholeBatch)
    return lengths[0] if lengths and is_clear else None


def for_validation(val: Any, config: Config) -> list[ValidationSet]:
    """Return the sets for a dataset or a DataLoader, for a dict of those, or for a list of loaders."""
    with seeds.preserved():
        seeds.reseed(seeds.derive(config.seed, "val sampler"))
        val_sets = _validation_sets(val, config)
    for val_set in val_sets:
        check_dataset(val_set.dataset, "val")
    return val_sets


def _validation_sets(val: Any, config: Config) -> list[ValidationSet]:
    if val is None:
        return []
    if isinstance(val, Mapping):
        return [_validation_set(loader, config)._replace(prefix=f"{name}/") for name, loader in val.items()]
    loaders = _loaders_in(val)
    if len(loaders) > 1:
        return [
            _validation_set(loader, config)._replace(suffix=f"/dataloader_idx_{n}") for n, loader in enumerate(loaders)
        ]
    return [_validation_set(loaders[0] if loaders else val, config)]


def _validation_set(val: Any, config: Config) -> ValidationSet:
    if not isinstance(val, DataLoader):
        return ValidationSet(val, None, config.micro_batch_size or config.batch_size, config.workers)
    if has_batch_sampler(val):
        raise InputError("A validation loader has a batch_sampler. Give it a batch_size: each sample is read once.")
    dataset: Any = val.dataset
    batch_size = val.batch_size or 1
    if isinstance(dataset, IterableDataset):
        if val.drop_last:
            raise InputError("A validation loader has drop_last=True on an iterable dataset. Turn that off.")
    elif shuffles(val) is None or (val.drop_last and len(dataset) % batch_size):
        order = list(val.sampler if shuffles(val) is None else range(len(dataset)))
        dataset = Subset(dataset, order[: len(val) * batch_size])
    return ValidationSet(dataset, collate_of(val), batch_size, config.workers or val.num_workers)


def _loaders_in(container: Any) -> list[Any]:
    """Return the loaders or datasets in a list or a dict. A list of anything else is itself a dataset."""
    if type(container).__name__ == "CombinedLoader":
        raise InputError("A CombinedLoader is not supported. Give one training loader, and a list for validation.")
    if not isinstance(container, Mapping | list | tuple):
        return []
    items = list(container.values()) if isinstance(container, Mapping) else container
    return list(items) if items and isinstance(items[0], DataLoader | data.Dataset) else []

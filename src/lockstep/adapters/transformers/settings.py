"""Between `TrainingArguments` and `Config`.

The fields that the caller gives are first written into the arguments. So the trainer's own code, such as its schedule
and its callbacks, goes by them too.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_utils import IntervalStrategy, SaveStrategy, has_length

from lockstep import compat
from lockstep.adapters import loaders
from lockstep.config import TRACKERS, Config
from lockstep.errors import InputError

FIXED = {"per_micro_batch": True, "scheduler_interval": "step", "sync_batchnorm": False}
"""The fields that say how a trainer trains. They cannot be given another value."""

_NEVER_REACHED = 1e30
"""The limit for a trainer that does not clip. It logs the gradient's norm too, which Lockstep takes only to clip."""


class TrainingData(NamedTuple):
    """The trainer's loader, taken apart."""

    loader: DataLoader[Any]
    arguments: dict[str, Any]  # for a Trainer
    fields: dict[str, Any]  # for its Config
    micro_batches: int | None  # in an epoch. None for a stream of unknown length


def check_given(given: Mapping[str, Any]) -> None:
    """Refuse unknown fields, bad values, and those that contradict how a trainer trains."""
    sizes = {"batch_size": given["micro_batch_size"]} if given.get("micro_batch_size") else {}
    Config(**sizes | dict(given))  # the trainer's batch is not known yet
    for name, value in FIXED.items():
        if given.get(name, value) != value:
            raise InputError(f"{name} is {given[name]!r}, but a trainer always trains as with {value!r}. Leave it out.")


def write_into_arguments(trainer: Any, given: Mapping[str, Any], devices: int) -> None:
    """Change the `TrainingArguments` to what the caller's fields say."""
    args = trainer.args
    given = {name: value for name, value in given.items() if value is not None}
    same_meaning = {"seed": "seed", "steps": "max_steps", "workers": "dataloader_num_workers"}
    for field in same_meaning.keys() & given.keys():
        setattr(args, same_meaning[field], given[field])
    if "run_dir" in given:
        args.output_dir = str(given["run_dir"])
    if "epochs" in given:
        args.num_train_epochs = given["epochs"]
        args.max_steps = -1
    if "shuffle" in given:
        args.train_sampling_strategy = "random" if given["shuffle"] else "sequential"
    if "drop_last" in given:
        args.dataloader_drop_last = False  # Lockstep's own leaves out the whole short step
    if "eval_every" in given:
        args.eval_strategy = IntervalStrategy.STEPS
        args.eval_steps = given["eval_every"]
    if "log_every" in given:
        args.logging_strategy = IntervalStrategy.STEPS
        args.logging_steps = given["log_every"]
    if "checkpoint_every" in given:
        args.save_strategy = SaveStrategy.NO
    if "micro_batch_size" in given:
        batch_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * devices
        batch_size = given.get("batch_size", batch_size)
        Config(batch_size=batch_size, micro_batch_size=given["micro_batch_size"])  # it refuses sizes that do not fit
        args.per_device_train_batch_size = given["micro_batch_size"]
        trainer._train_batch_size = given["micro_batch_size"]
        given["batch_size"] = batch_size
    if "batch_size" in given:
        args.gradient_accumulation_steps = _accumulation(given["batch_size"], args.per_device_train_batch_size, devices)


def _accumulation(batch_size: int, micro_batch_size: int, devices: int) -> int:
    if batch_size % (micro_batch_size * devices):
        raise InputError(
            f"batch_size {batch_size} is not a multiple of the per-device batch, {micro_batch_size}, times "
            f"devices={devices}. Give a batch_size that is, or another micro_batch_size."
        )
    return batch_size // (micro_batch_size * devices)


def training_data(trainer: Any, devices: int) -> TrainingData:
    """Take the trainer's loader apart. Its samples keep the order that they have in the trainer's own `train()`."""
    loader = _plain_loader(trainer)
    for objection in loaders.objections_to_any(loader):
        raise InputError(objection)
    arguments = loaders.take_apart(loader)
    arguments["collate"] = arguments["collate"] or loader.collate_fn
    accumulation = trainer.args.gradient_accumulation_steps
    if loaders.has_batch_sampler(loader):
        micro_batch_size = trainer.args.per_device_train_batch_size  # only the number of lists in a step matters
    else:
        micro_batch_size = loader.batch_size or 1
    batch_size = micro_batch_size * accumulation * devices
    fields = {"batch_size": batch_size, "micro_batch_size": micro_batch_size, "workers": loader.num_workers}
    fields["drop_last"] = loader.drop_last
    micro_batches = len(loader) if has_length(loader) else None

    if isinstance(loader.dataset, IterableDataset):
        if loader.drop_last and accumulation > 1:
            raise InputError(
                "from_transformers cannot honour dataloader_drop_last=True for an iterable dataset with gradient "
                "accumulation. Leave it out. To leave out the whole short step, give from_transformers drop_last=True."
            )
    elif loader.batch_size is not None:
        sampler = vars(loader.batch_sampler)["sampler"]  # Accelerate may have put a seeded one there
        if isinstance(sampler, SeedableRandomSampler):
            arguments["sampler"] = sampler
        elif "sampler" not in arguments:
            fields["shuffle"] = bool(loaders.shuffles(loader))
        if loader.drop_last:
            # The trainer drops only what does not fill every device once. It keeps a short accumulation.
            micro_batches = len(loader) // devices * devices
            if micro_batches % (accumulation * devices):
                arguments["sampler"] = _First(sampler, micro_batches * micro_batch_size)
                fields["drop_last"] = False
                fields.pop("shuffle", None)
    return TrainingData(loader, arguments, fields, micro_batches)


def _plain_loader(trainer: Any) -> DataLoader[Any]:
    """Return what `get_train_dataloader` gives, without Accelerate's wrapper."""
    prepare = trainer.accelerator.prepare_data_loader

    def seed_sampler(loader: Any, *arguments: Any, **options: Any) -> Any:
        prepare(loader, *arguments, **options)  # this also changes the loader that it is given
        return loader

    with compat.replaced(trainer.accelerator, "prepare_data_loader", seed_sampler):
        loader = trainer.get_train_dataloader()
    if not issubclass(type(loader), DataLoader):
        raise InputError(
            f"get_train_dataloader returned a {type(loader).__name__}, but Lockstep reads the dataset itself. Return a "
            "DataLoader that the method has built. For a dataset of whole batches, give that batch_size=None."
        )
    return loader


class _First:
    """The first so many indices of a sampler."""

    def __init__(self, sampler: Any, count: int) -> None:
        self.sampler = sampler
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self.sampler, self._count)


def config_for(trainer: Any, data: TrainingData, given: Mapping[str, Any]) -> Config:
    """Return the Config with which Lockstep trains as the trainer would, apart from the `given` fields."""
    args = trainer.args
    accelerator = trainer.accelerator
    fields: dict[str, Any] = FIXED | data.fields
    fields |= {
        "run_dir": args.output_dir,
        "seed": args.seed,
        "clip_grad_norm": args.max_grad_norm if 0 < (args.max_grad_norm or 0) < math.inf else _NEVER_REACHED,
        "precision": accelerator.mixed_precision if accelerator.native_amp else "fp32",
        "tf32": args.tf32,
        "compile": args.torch_compile,
        "trackers": tuple(name for name in args.report_to if name in TRACKERS),
    }
    if args.use_cpu:
        fields["device"] = "cpu"
    if args.metric_for_best_model is not None:
        fields["best_metric"] = args.metric_for_best_model.removeprefix("eval_")
    if args.greater_is_better is not None and "best_metric" not in given:
        fields["best_mode"] = "max" if args.greater_is_better else "min"

    steps_per_epoch = None
    if data.micro_batches is not None:
        rounded = math.floor if given.get("drop_last", fields["drop_last"]) else math.ceil
        steps_per_epoch = max(1, rounded(data.micro_batches * fields["micro_batch_size"] / fields["batch_size"]))
    steps = args.max_steps
    if steps <= 0:
        assert steps_per_epoch is not None, "the trainer has refused a stream without max_steps"
        steps = math.ceil(args.num_train_epochs * steps_per_epoch)
    is_stream = isinstance(data.loader.dataset, IterableDataset)
    if args.max_steps <= 0 and args.num_train_epochs % 1 == 0 and not is_stream:
        fields["epochs"] = args.num_train_epochs
    else:
        fields["steps"] = steps
    fields |= _intervals(args, steps, steps_per_epoch)

    in_arguments = ("steps", "epochs", "batch_size", "micro_batch_size")
    return Config(**fields | {name: value for name, value in given.items() if name not in in_arguments})


def _intervals(args: Any, steps: int, steps_per_epoch: int | None) -> dict[str, Any]:
    """Return the fields for how often to log, validate and save."""

    def every(strategy: str, interval: float) -> int | None:
        if strategy == "steps":
            return math.ceil(interval * steps if interval < 1 else interval)  # under 1 it is a share of the run
        return steps_per_epoch if strategy == "epoch" else None

    fields = {
        "log_every": every(args.logging_strategy, args.logging_steps),
        "checkpoint_every": every(args.save_strategy, args.save_steps),
        "keep_checkpoints": args.save_total_limit,
    }
    if args.eval_strategy == "steps":
        fields["eval_every"] = every(args.eval_strategy, args.eval_steps)
    if not args.save_total_limit:
        fields["keep_every"] = fields["checkpoint_every"]
    return {name: value for name, value in fields.items() if value}

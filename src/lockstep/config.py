"""The settings of a run. This module does not import torch."""

import copy
import dataclasses
import itertools
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import InitVar, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from lockstep import locations
from lockstep.durations import to_seconds
from lockstep.errors import InputError, suggest
from lockstep.params import plain

TRACKERS = ("tensorboard", "wandb", "mlflow")
STRATEGIES_SUPPORTING = {"grad_compression": ("ddp",), "sync_batchnorm": ("exact", "ddp")}
"""The settings that only some strategies support. All else about a strategy is in its `Strategy` class."""
_ELSEWHERE = {
    **dict.fromkeys(("lr", "learning_rate", "weight_decay"), "Give it to the optimizer."),
    **dict.fromkeys(("hparams", "hyperparameters"), "Give them as params={...}."),
    **dict.fromkeys(("nproc", "devices", "world_size"), "Use lockstep.launch(main, nproc=...)."),
    **dict.fromkeys(
        ("accumulate_grad_batches", "gradient_accumulation_steps"),
        "Set batch_size to the whole step's, and micro_batch_size to one forward pass's.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """How to train. Every field is also a flag of `lockstep train`.

    Example:
        Config(run_dir="runs/a", epochs=30, batch_size=128, micro_batch_size=32)
    """

    _given: InitVar[frozenset[str]] = frozenset()  # the fields that are set. It must come first: see __new__

    run_dir: str | Path = "runs/default"
    """The folder for checkpoints, metrics and weights, or a URL such as s3://bucket/a. A run that is there resumes."""
    fresh: bool = False
    """Move the run in run_dir aside and start again."""
    seed: int = 0
    """Decides the first weights, the data order and every random draw."""
    epochs: int | None = None
    """The run's length in passes over the data. Give this or steps."""
    steps: int | None = None
    """The run's length in optimizer steps. Give this or epochs."""
    time_limit: float | str | None = None
    """Save and stop after this much training, counted across restarts: 30m, 1h30m or seconds."""
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    """Your script's own hyperparameters, as plain values. They are recorded and shown, and must match on a resume."""

    batch_size: int = 32
    """Examples in one optimizer step, over all processes."""
    micro_batch_size: int | None = None
    """Examples in one forward pass. It must divide batch_size. Unset, it is the whole batch."""
    per_micro_batch: bool = False
    """Average each micro-batch's own loss and buffers, as DDP does, even if the whole batch would give others."""
    drop_last: bool = True
    """Leave out the short batch at the end of each epoch. Unset, it is kept if a map-style dataset is not shuffled."""
    shuffle: bool = True
    """Read the training data in a new order each epoch."""
    workers: int = 0
    """Loader processes for each rank. Datasets of tensors need none."""

    scheduler_interval: Literal["epoch", "step"] = "epoch"
    """When the scheduler advances. Unset, a new run asks if its length is in steps, or the schedule seems to be."""
    clip_grad_norm: float | None = None
    """Scale the whole batch's gradient down to at most this norm."""
    ema: float | None = None
    """The decay of a moving average of the weights, such as 0.999. It starts lower. Validation uses the average."""
    init_from: str | Path | None = None
    """Start a new run from these weights: a safetensors file, a torch state dict or a run folder."""

    branch_from: str | Path | None = None
    """Start a new run from another's checkpoint, with these settings: RUN for its newest, or RUN@STEP."""
    skip_steps: tuple[int, ...] = ()
    """Steps that change nothing, but count. Ones that are not yet done may be added on a resume."""
    on_nonfinite: Literal["stop", "skip"] = "stop"
    """What a loss or a gradient that is NaN or infinite does: end the run, or skip that step."""

    eval_every: int | None = None
    """Steps between validations. Unset, each epoch ends with one."""
    best_metric: str = "loss"
    """The validation value that picks best.safetensors, and that early stopping and ReduceLROnPlateau watch."""
    best_mode: Literal["auto", "min", "max"] = "auto"
    """Whether lower or higher is better. auto tells from the name, and asks when it cannot."""
    patience: int | None = None
    """Stop after this many validations in a row with no new best."""

    checkpoint_every: int | str = "10m"
    """Steps between checkpoints, or a duration such as 10m."""
    keep_checkpoints: int = 3
    """How many of the newest checkpoints stay on disk."""
    keep_every: int | None = None
    """Also write a checkpoint at each multiple of this many steps, and never remove those."""
    log_every: int = 50
    """Steps that one training row of metrics.jsonl averages."""
    trackers: tuple[str, ...] = ("tensorboard",)
    """Where else metrics go: any of tensorboard, wandb and mlflow, or none."""
    hang_timeout: float | str | None = "10m"
    """When no rank makes progress for this long, name the one that is behind and exit."""
    audit_every: int | None = None
    """Steps between checks that the ranks give equal bits for one micro-batch. Unset, it costs under 1%; 0 is off."""
    profile: bool = False
    """Trace a few steps with the torch profiler, and print where a step's time goes."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes the GPUs if there are any."""
    precision: Literal["fp32", "bf16", "fp16", "auto"] = "fp32"
    """The autocast type. fp16 scales the loss. auto is bf16 on a GPU that has it, else fp32."""
    tf32: bool | None = None
    """Whether fp32 matmuls and convolutions on a GPU may use TF32. Unset, it is what the script has set in torch."""
    compile: bool = False
    """Run the step through torch.compile."""
    graphs: bool | None = None
    """Replay steps as CUDA graphs on a GPU. Unset, fit() does unless the job is large, and steps() does not."""
    channels_last: bool = True
    """Keep convolution weights in the faster channels-last layout, if a trial step works with it."""
    threads: int = 1
    """CPU threads for each process. On a CPU the number changes the bits, so a run keeps it."""

    strategy: Literal["exact", "ddp", "fsdp"] = "exact"
    """How gradients are summed. exact and fsdp give equal bits on any number of processes."""
    shard_optimizer: bool = False
    """Spread the optimizer's state over the processes. The bits stay the same, so it may change on a resume."""
    backend: Literal["auto", "gloo", "nccl"] = "auto"
    """What carries gradients. auto is NCCL when each process has its own GPU, else gloo."""
    sync_batchnorm: bool = False
    """BatchNorm normalises over the step's whole batch. Unset, a new run asks if its micro-batches are under 8."""
    find_unused_parameters: bool = True
    """With ddp: allow parameters that a step leaves out. If there are none, turning it off saves a little time."""
    grad_compression: Literal["none", "fp16", "bf16"] = "none"
    """With ddp: send gradients in 16 bits."""

    def __new__(cls, *positional: Any, **values: Any) -> "Config":
        names = [field.name for field in dataclasses.fields(cls)]
        for name in values.keys() - {*names, "_given"}:
            hint = _ELSEWHERE.get(name) or suggest(name, names)
            raise InputError(f"Config has no field named {name!r}. {hint}")
        config = super().__new__(cls)
        # dataclasses.replace() passes its caller's changes first, and then copies of the other fields in their order.
        # So the names before `_given` are new, and a field that was unset stays so in the copy.
        given = frozenset(itertools.takewhile(lambda name: name != "_given", values))
        object.__setattr__(config, "_given", given | values.get("_given", frozenset()))
        return config

    def __post_init__(self, _given: frozenset[str]) -> None:
        for name, value in _normalised(self).items():
            object.__setattr__(self, name, value)
        _check_choices(self)
        _check_together(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain values, as config.yaml holds them. `fresh` is an action, so it is left out."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "fresh"}
        values |= {name: str(value) for name, value in values.items() if isinstance(value, Path)}
        values |= {name: list(value) for name, value in values.items() if isinstance(value, tuple)}
        values["params"] = copy.deepcopy(self.params)
        return values | {"micro_batch_size": self.micro_batch_size or self.batch_size}


def is_set(config: Config, name: str) -> bool:
    """Return whether a field was given a value, even if that is its default."""
    return name in vars(config)["_given"]


def with_defaults(config: Config, defaults: Mapping[str, Any]) -> Config:
    """Return the config with these values in the fields that are not set. Names that are not its fields are ignored."""
    names = [field.name for field in dataclasses.fields(config)]
    changes = {name: defaults[name] for name in names if name in defaults and not is_set(config, name)}
    return dataclasses.replace(config, **changes) if changes else config


def flag(name: str) -> str:
    """Return the command-line spelling of a field."""
    return "--" + name.replace("_", "-")


_LEAST = {"seed": 0, "workers": 0, "batch_size": 1, "keep_checkpoints": 1, "log_every": 1, "threads": 1}
_MOST = {"threads": 4096, "workers": 4096}
_OPTIONAL_COUNTS = ("epochs", "steps", "micro_batch_size", "eval_every", "patience", "keep_every")


def _whole(name: str, value: Any, least: int) -> int:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or value != int(value) or value < least:
        raise InputError(f"{name} is {value!r}. Give a whole number of {least} or more.")
    most = _MOST.get(name, math.inf if name == "seed" else 2**62)
    if value > most:
        raise InputError(f"{name} is {value}. Give at most {most}.")
    return int(value)


def _between(name: str, value: Any, high: float, example: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < high:
        limits = "above 0" if high == math.inf else f"between 0 and {high:g}"
        raise InputError(f"{name} is {value!r}. Give a number {limits}, such as {example}.")
    return float(value)


def _path(name: str, value: Any) -> locations.Location:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise InputError(f"{name} is {value!r}. Give a path.")
    return locations.parse(value, name)


def _normalised(config: Config) -> dict[str, Any]:
    given = vars(config)
    values: dict[str, Any] = {name: _whole(name, given[name], least) for name, least in _LEAST.items()}
    values |= {name: _whole(name, given[name], 1) for name in _OPTIONAL_COUNTS if given[name] is not None}
    values["run_dir"] = _path("run_dir", config.run_dir)
    values["params"] = plain(config.params)
    values["device"] = str(config.device)  # it may be a torch.device
    if config.init_from is not None:
        values["init_from"] = _path("init_from", config.init_from)
    if config.branch_from is not None:
        values["branch_from"] = str(_path("branch_from", config.branch_from))
    if config.audit_every is not None:
        values["audit_every"] = _whole("audit_every", config.audit_every, 0)
    steps = config.skip_steps if isinstance(config.skip_steps, Iterable) else [config.skip_steps]
    values["skip_steps"] = tuple(sorted({_whole("A step in skip_steps", step, 1) for step in steps}))
    if config.clip_grad_norm is not None:
        values["clip_grad_norm"] = _between("clip_grad_norm", config.clip_grad_norm, math.inf, 1.0)
    if config.ema is not None:
        values["ema"] = _between("ema", config.ema, 1, 0.999)

    every = config.checkpoint_every
    if isinstance(every, timedelta):
        values["checkpoint_every"] = f"{to_seconds(every.total_seconds(), 'checkpoint_every'):f}s"
    elif isinstance(every, str) and not every.strip().isdecimal():
        to_seconds(every, "checkpoint_every")
    else:
        values["checkpoint_every"] = _whole("checkpoint_every", int(every) if isinstance(every, str) else every, 1)
    for name in ("time_limit", "hang_timeout"):
        length = given[name]
        if length is not None:
            seconds = to_seconds(length.total_seconds() if isinstance(length, timedelta) else length, name)
            values[name] = length if type(length) in (str, int) else seconds
    if not isinstance(config.best_metric, str):
        raise InputError(f"best_metric is {config.best_metric!r}. Give the name of one of the step's values.")

    trackers = [config.trackers] if isinstance(config.trackers, str) else config.trackers or ()
    names = [name.strip() for entry in trackers for name in str(entry).split(",")]
    values["trackers"] = tuple(dict.fromkeys(name for name in names if name not in ("", "none")))
    return values


def _check_choices(config: Config) -> None:
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if get_origin(field.type) is Literal and value not in get_args(field.type):
            raise InputError(f"{field.name} cannot be {value!r}. {suggest(str(value), get_args(field.type))}")
        is_switch = field.type is bool or (field.type == bool | None and value is not None)
        if is_switch and not isinstance(value, bool):
            raise InputError(f"{field.name} is {value!r}. Give true or false.")
    for name in config.trackers:
        if name not in TRACKERS:
            raise InputError(f"There is no tracker named {name!r}. {suggest(name, (*TRACKERS, 'none'))}")


def _check_together(config: Config) -> None:
    if config.epochs is not None and config.steps is not None:
        raise InputError(f"Both epochs ({config.epochs}) and steps ({config.steps}) are set. Give only one of them.")
    batch = config.batch_size
    micro = config.micro_batch_size
    if micro is not None and micro > batch:
        raise InputError(
            f"micro_batch_size {micro} is larger than batch_size {batch}. "
            f"Use --micro-batch-size {batch} or --batch-size {micro}."
        )
    if micro is not None and batch % micro:
        divisor = next(size for size in range(micro, 0, -1) if batch % size == 0)
        raise InputError(
            f"batch_size {batch} is not a multiple of micro_batch_size {micro}. "
            f"Use --micro-batch-size {divisor} or --batch-size {batch - batch % micro}."
        )
    if config.grad_compression != "none" and config.strategy not in STRATEGIES_SUPPORTING["grad_compression"]:
        raise InputError("grad_compression works only with ddp. Add --strategy ddp, or leave --grad-compression out.")
    if config.sync_batchnorm and config.strategy not in STRATEGIES_SUPPORTING["sync_batchnorm"]:
        raise InputError(
            f"sync_batchnorm does not work with {config.strategy}. Use --strategy exact, or leave --sync-batchnorm out."
        )

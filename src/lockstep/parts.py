"""Building what a Trainer is made of from the user's functions and datasets, and checking it on the way."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep.clock import Clock
from lockstep.cluster.health.watchdog import Watchdog
from lockstep.cluster.processes import allowed_cores
from lockstep.cluster.world import World
from lockstep.compute import models
from lockstep.compute.forward import Forward, backward, make_deterministic
from lockstep.compute.inference import Pass
from lockstep.config import Config
from lockstep.data.feeds import Contents, Feed, check_dataset, make_feed
from lockstep.data.plan import Plan
from lockstep.durations import to_seconds
from lockstep.errors import InputError, check_call
from lockstep.parallel import sharing, strategy
from lockstep.run import identity, weights
from lockstep.run.console import Console
from lockstep.run.reader import WEIGHT_FILES


@dataclass(frozen=True)
class Given:
    """A Trainer's arguments."""

    model: Callable[[], nn.Module]
    step: Callable[..., Any]
    optimizer: Any
    scheduler: Any
    train: Any
    val: Any
    collate: Any
    state: dict[str, Any]
    info: dict[str, Any]
    recipe: Any


class Parts:
    """All that both training and evaluation need. `place` finishes it."""

    def __init__(self, config: Config, given: Given, world: World) -> None:
        self.config, self.given, self.world = config, given, world
        self.clock, self.console = Clock(), Console(world.is_leader)
        timeout = None if config.hang_timeout is None else to_seconds(config.hang_timeout)
        self.watchdog = Watchdog(world, timeout, self.console.say)
        shared = {name: value for name, value in config.to_dict().items() if name not in identity.PER_RANK}
        identity.check_ranks(world.all_gather(shared), world.hosts, "settings")
        for name, dataset in (("train", given.train), ("val", given.val)):
            if dataset is not None:
                check_dataset(dataset, name)

        if given.collate is not None:
            check_call(given.collate, "collate", ("samples",), "collate=lambda samples: pad_sequence(samples)")

        self.link = world.connect(config.device, config.backend)
        self.device = self.link.device
        self.notes = list(self.link.notes)
        make_deterministic(config.threads, self.device)
        self.forward = Forward(given.step, config, self.device)
        self.model = models.build(given.model, config.seed, self.device)
        self.step = 0
        self._feeds: dict[int, tuple[Contents, Feed]] = {}

    def start_weights(self, source: str | Path | None) -> None:
        """Give every rank the source's weights, or else the leader's, in case the model function ignored the seed."""

        def leaders() -> dict[str, torch.Tensor]:
            own = {k: v for k, v in models.entries(self.model).items() if isinstance(v, torch.Tensor)}
            return own if source is None else models.fitted(self.model, weights.read_any(Path(source)), source)

        if self.world.size > 1 or source is not None:
            models.load(self.model, sharing.from_leader(self.world, leaders))

    def note_unused_weights(self) -> None:
        """For a trainer that only evaluates. Its user may expect it to have loaded the run's weights."""
        run_dir, own = Path(self.config.run_dir), models.entries(self.model)
        if not self.world.is_leader or self.config.strategy == "fsdp" or self.config.init_from:
            return
        stored = [weights.read(path) for name in WEIGHT_FILES.values() if (path := run_dir / name).is_file()]
        fitting = [saved for saved in stored if saved.keys() == own.keys()]
        if fitting and not any(all(torch.equal(own[key].cpu(), saved[key]) for key in own) for saved in fitting):
            self.console.say(
                f"Warning: the model has the weights that its function gave it. For those of the run in {run_dir}, "
                "pass weights='last' or weights='best'."
            )

    def take_threads(self) -> None:
        """The count belongs to the process, so another trainer or library may have changed it."""
        if torch.get_num_threads() != self.config.threads:
            torch.set_num_threads(self.config.threads)

    def place(self) -> None:
        """Move the model to the device, and hand it to the strategy."""
        self.model.to(self.device)
        self.strategy = strategy.choose(self.model, self.config, self.world, self.link)

    def tune_layout(self, plan: Plan) -> None:
        wanted = self.config.channels_last and self.device.type == "cuda" and self.config.strategy != "fsdp"
        if wanted and not models.try_channels_last(self.model, lambda: self._probe(plan)):
            self.notes.append("The step fails on channels-last tensors. With reshape() for view() it would be faster.")

    def feed(self, dataset: Any) -> Feed:
        """The training and validation sets go to the device once, and again if the script has changed them."""
        contents = Contents(dataset)
        if id(dataset) in self._feeds and contents.equals(self._feeds[id(dataset)][0]):
            return self._feeds[id(dataset)][1]
        feed = make_feed(dataset, self.device, self.config.workers, self.given.collate)
        if dataset is self.given.train or dataset is self.given.val:
            self._feeds[id(dataset)] = contents, feed
        return feed

    def pass_over(self, dataset: Any) -> Pass:
        return Pass(self, self.feed(dataset), len(dataset))

    def beat(self) -> None:
        self.watchdog.beat(self.step, self.clock.busy)

    def _probe(self, plan: Plan) -> None:
        feed = self.feed(self.given.train)
        for micro, raw in feed.stream([plan.micro_batch(0, 0)]):
            loss, _ = self.forward(self.model, feed.batch(raw), micro.size)
            backward(loss, torch.ones_like(loss))


def make_plan(config: Config, length: int) -> Plan:
    if config.epochs is None and config.steps is None and config.time_limit is None:
        raise InputError("The run has no end. Set epochs, steps or time_limit.")
    micro = config.micro_batch_size or config.batch_size
    plan = Plan(length, config.batch_size, micro, config.seed, config.drop_last, config.shuffle)
    if plan.steps_per_epoch == 0:
        raise InputError(
            f"batch_size {config.batch_size} is larger than the {length} training samples, so no batch is ever full. "
            f"Use a --batch-size of at most {length}, or --no-drop-last."
        )
    return plan


def check_new_run(config: Config, ranks: int) -> None:
    if ranks > 1 and config.micro_batch_size is None:
        batch = config.batch_size
        size = next(size for size in range(max(1, batch // ranks), 0, -1) if batch % size == 0)
        raise InputError(
            f"micro_batch_size is not set, so the batch of {batch} cannot be shared between {ranks} processes. Set "
            f"micro_batch_size={size} (--micro-batch-size {size}), and keep that value: it decides the result, and the "
            "number of processes does not."
        )


def idle_notes(config: Config, plan: Plan, world: World, device: torch.device) -> list[str]:
    notes, count = [], plan.count(0)
    if world.size > count:
        notes.append(
            f"Warning: a step has {count} micro-batch{'es' * (count > 1)}, so {world.size - count} of the {world.size} "
            "processes are idle. A new run with a smaller --micro-batch-size would use them."
        )
    cores = allowed_cores()
    busy = min(world.local_size, count) * (config.threads + config.workers)
    if device.type == "cpu" and busy < cores:
        notes.append(
            f"Using {busy} of {cores} CPU cores. More processes, or more threads in a new run, would use the rest."
        )
    return notes

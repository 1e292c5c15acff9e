"""Building a run's parts from a Trainer's arguments, and checking them on the way. Nothing here writes a file."""

from dataclasses import dataclass

import torch

from lockstep.cluster.processes import allowed_cores
from lockstep.compute import cuda_graphs, models, optimizers
from lockstep.compute.best import higher_is_better
from lockstep.compute.metrics import measure
from lockstep.compute.micro_batch import backward
from lockstep.compute.schedule import Schedule
from lockstep.compute.step_function import resolve_precision
from lockstep.compute.update import Update
from lockstep.config import Config
from lockstep.data.order import Order
from lockstep.errors import InputError
from lockstep.loop import resume
from lockstep.loop.checkpointer import Checkpointer
from lockstep.loop.determinism_checks import DeterminismChecks
from lockstep.loop.replica import Arguments, Replica
from lockstep.loop.reporter import Reporter
from lockstep.loop.run_record import RunRecord
from lockstep.loop.runtime import Runtime
from lockstep.loop.state import TrainState
from lockstep.loop.stopping import Votes
from lockstep.run import codec, trackers
from lockstep.text import counted


@dataclass(frozen=True)
class Training:
    """All that lasts from one loop of a Trainer to the next."""

    runtime: Runtime
    given: Arguments
    replica: Replica
    order: Order
    total_steps: int | None
    state: TrainState
    identity: resume.Identity
    record: RunRecord
    checkpointer: Checkpointer
    reporter: Reporter
    checks: DeterminismChecks
    votes: Votes
    replay: list[int]  # if `lockstep verify` has started this process, the steps to save at

    @property
    def end(self) -> int | None:
        return self.replay[-1] if self.replay else self.total_steps


def build(runtime: Runtime, given: Arguments, replay: list[int]) -> Training:
    config, world = runtime.config, runtime.world
    order = _order(config, len(given.train))
    total_steps = config.epochs * order.steps_per_epoch if config.epochs else config.steps
    world.on_leader(lambda: trackers.check_installed(config.trackers))
    record = RunRecord(runtime, given)
    with record.newest_checkpoint() as checkpoint:
        if checkpoint is None:
            _check_new_run(config, world.size)
        replica = Replica(runtime, given, checkpoint is not None, config.init_from)
        optimizer = optimizers.build(given.optimizer, replica.model)
        schedule = Schedule(given.scheduler, optimizer, config)
        identity = resume.Identity(runtime, given, replica, optimizer, schedule, order, total_steps)
        _check(runtime, given, optimizer, schedule)
        if warning := schedule.check_length(total_steps, order.steps_per_epoch):
            runtime.notices.warn(warning)
        if runtime.device.type == "cuda":
            cuda_graphs.make_workspaces(runtime.device)
        if optimizers.is_torch_own(optimizer):  # others may reshape a weight with view(), which needs its layout
            _try_channels_last(runtime, replica, given, order)
        fp16 = resolve_precision(config.precision, runtime.device) == "fp16"
        update = Update(replica.model, optimizer, config, runtime.device, fp16)
        state = TrainState(replica.model, update, schedule, given.state, runtime.clock)
        checkpointer = Checkpointer(runtime, world.broadcast(record.folder.path))
        checks = DeterminismChecks(runtime, replica.model)
        if checkpoint is not None:
            resume.restore(runtime, state, checkpoint, checkpointer, identity, record.folder.shown)
    if parts := models.left_in_eval_mode(replica.model):
        runtime.notices.warn(f"{parts[0]} is in eval mode, so it trains with no dropout. Call .train() on it.")
    _say_what_is_idle(runtime, order)
    reporter, votes = Reporter(runtime, state, total_steps), Votes(runtime)
    return Training(
        runtime, given, replica, order, total_steps, state, identity, record, checkpointer, reporter, checks, votes,
        replay,
    )  # fmt: skip


def _order(config: Config, length: int) -> Order:
    if config.epochs is None and config.steps is None and config.time_limit is None:
        raise InputError("The run has no end. Set epochs, steps or time_limit.")
    micro = config.micro_batch_size or config.batch_size
    order = Order(length, config.batch_size, micro, config.seed, config.drop_last, config.shuffle)
    if order.steps_per_epoch == 0:
        raise InputError(
            f"batch_size {config.batch_size} is larger than the {length} training samples, so no batch is ever full. "
            f"Use a --batch-size of at most {length}, or --no-drop-last."
        )
    return order


def _check_new_run(config: Config, ranks: int) -> None:
    if ranks > 1 and config.micro_batch_size is None:
        batch = config.batch_size
        size = next(size for size in range(max(1, batch // ranks), 0, -1) if batch % size == 0)
        raise InputError(
            f"micro_batch_size is not set, so the batch of {batch} cannot be shared between {ranks} processes. Set "
            f"micro_batch_size={size} (--micro-batch-size {size}), and keep that value: it decides the result, and the "
            "number of processes does not."
        )


def _check(runtime: Runtime, given: Arguments, optimizer: torch.optim.Optimizer, schedule: Schedule) -> None:
    config = runtime.config
    if given.val is not None:
        higher_is_better(config)
    elif config.patience or schedule.watches:
        needs = "Early stopping (patience)" if config.patience else "ReduceLROnPlateau"
        raise InputError(f"{needs} watches a validation value. Give the Trainer a val dataset.")
    unshardable = isinstance(optimizer, torch.optim.Adafactor | torch.optim.Muon)
    if config.strategy == "fsdp" and (unshardable or optimizers.keeps_own_state(optimizer)):
        raise InputError(f"fsdp cannot shard the state of {type(optimizer).__name__}. Use AdamW, or another strategy.")
    for name, holder in given.state.items():
        if not (hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")):
            raise InputError(f"state[{name!r}] is a {type(holder).__name__}. Give it state_dict and load_state_dict.")
        codec.encode(holder.state_dict(), {}, f"state[{name!r}]")
    if config.strategy != "exact":
        runtime.notices.leave_promise(f"the {config.strategy} strategy sums in its own order")


def _try_channels_last(runtime: Runtime, replica: Replica, given: Arguments, order: Order) -> None:
    def probe() -> None:
        feed = replica.feeds[given.train]
        for micro, raw in feed.stream(order.batch(0).micro_batches[:1]):
            loss, _ = measure(replica.step(replica.model, feed.transform(raw)), micro.size, runtime.device)
            backward(loss, torch.ones_like(loss))

    wanted = runtime.config.channels_last and runtime.device.type == "cuda" and runtime.config.strategy != "fsdp"
    if wanted and not models.try_channels_last(replica.model, probe):
        runtime.notices.say("The step fails on channels-last tensors. With reshape() for view() it would be faster.")


def _say_what_is_idle(runtime: Runtime, order: Order) -> None:
    config, world, count = runtime.config, runtime.world, len(order.batch(0).micro_batches)
    if world.size > count:
        runtime.notices.warn(
            f"a step has {counted(count, 'micro-batch')}, so {world.size - count} of the {world.size} "
            "processes are idle. A new run with a smaller --micro-batch-size would use them."
        )
    cores, busy = allowed_cores(), min(world.local_size, count) * (config.threads + config.workers)
    if runtime.device.type == "cpu" and busy < cores and world.is_leader:
        runtime.notices.say(
            f"Using {busy} of {cores} CPU cores. More processes, or more threads in a new run, would use the rest."
        )

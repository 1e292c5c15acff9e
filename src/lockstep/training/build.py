"""Building a run's parts from a Trainer's arguments, and checking them on the way. Nothing here writes a file."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lockstep import pytree
from lockstep.checkpoint import branching, resume
from lockstep.checkpoint.checkpointer import Checkpointer
from lockstep.checkpoint.run_record import RunRecord
from lockstep.checks.start import Checks
from lockstep.checks.step_fingerprint import StepFingerprint
from lockstep.cluster.processes import allowed_cores
from lockstep.cluster.replay_request import Replay
from lockstep.compute import cuda_graphs, models
from lockstep.config import Config, is_set
from lockstep.data.conventions import Conventions
from lockstep.data.order import Order, Pass, Place
from lockstep.errors import InputError
from lockstep.job import ordering
from lockstep.job import strategies as sharding
from lockstep.job.arguments import Arguments, prefix
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime
from lockstep.job.state import PhaseState, TrainState
from lockstep.job.stopping import Votes
from lockstep.optim import optimizers, schedule_checks
from lockstep.optim.best import Goal, direction
from lockstep.optim.optimizer_state import OptimizerState, inner_optimizers
from lockstep.optim.schedule import Schedule
from lockstep.optim.scoring_weights import MovingAverage, OptimizerModes
from lockstep.optim.update import Update
from lockstep.reporting.reporter import Reporter
from lockstep.run import codec, trackers
from lockstep.text import counted


@dataclass(frozen=True)
class Training:
    """All that lasts from one loop of a Trainer to the next."""

    runtime: Runtime
    given: Arguments
    owner: Callable[[], Any]  # gives the Trainer, for the user's `validate`
    replica: Replica
    order: Order
    total_steps: int | None
    goal: Goal
    state: TrainState
    identity: resume.Identity
    record: RunRecord
    checkpointer: Checkpointer
    reporter: Reporter
    checks: Checks
    votes: Votes
    replay: list[int]  # if `lockstep verify` has started this process, the steps to save at

    @property
    def end(self) -> int | None:
        """The last step, if that is known yet."""
        if self.replay:
            return self.replay[-1]
        epochs = self.runtime.config.epochs
        return self.order.steps_until(epochs) if epochs and self.total_steps is None else self.total_steps


def build(runtime: Runtime, given: Arguments, owner: Callable[[], Any], replay: Replay | None) -> Training:
    config, world, device = runtime.config, runtime.world, runtime.device
    world.on_leader(lambda: trackers.check_installed(config.trackers))
    record = RunRecord(runtime, given)
    with record.newest_checkpoint() as checkpoint:
        world.on_leader(lambda: branching.check_folder(config, checkpoint))
        is_new_branch = checkpoint is None and config.branch_from is not None
        parent = world.on_leader(lambda: branching.find_parent(config)) if is_new_branch else None
        source = parent.manifest if parent else checkpoint
        if source is None:
            _check_new_run(config, world.size)
        if config.epochs is None and config.steps is None and config.time_limit is None:
            raise InputError("The run has no end. Set epochs, steps or time_limit.")
        begun = checkpoint or (replay.launch if replay else None) or source  # a record of how the run began
        conventions = Conventions(**begun["conventions"]) if begun else Conventions()
        if parent is not None and begun is source:  # a branch is a new run, but it must be able to repeat its parent
            conventions = conventions._replace(refuses_late=True)
        is_new = checkpoint is None
        given.hooks.use_conventions(conventions)
        replica = Replica(runtime, given, conventions, config.init_from, resuming=source is not None)
        _check_batchnorm(runtime, replica.model)
        order, goal = ordering.choose(runtime, given, replica), _goal(config, given, source)
        order.origin = (
            branching.origin(config, order, parent.manifest) if parent else Place(*source["origin"] if source else ())
        )
        total_steps = order.steps_until(config.epochs) if config.epochs else config.steps
        given.hooks.plan(order, total_steps)
        built = {name: optimizers.build(phase.optimizer, replica.model) for name, phase in given.all_phases.items()}
        if device.type == "cuda":
            cuda_graphs.make_workspaces(device)
            # Other optimizers may reshape a weight with view(), which needs its first layout.
            if all(optimizers.is_torch_own(own) for some in built.values() for own in optimizers.as_list(some)):
                _tune_for_gpu(runtime, replica, given, order)
        state = _state(runtime, given, replica, built, goal, conventions)
        identity = resume.Identity(runtime, given, replica, state, order, total_steps)
        identity.defaults = begun["defaults"] if begun else {}
        identity.higher_is_better = goal.higher
        _check(runtime, given, state, goal)
        _check_schedules(runtime, state, order, total_steps, is_new and conventions.refuses_late)
        checkpointer = Checkpointer(runtime, record.folder, state.owned)
        if parent is not None:
            branching.start(runtime, state, parent, checkpointer, identity, order)
        elif checkpoint is not None:
            resume.restore(runtime, state, checkpoint, checkpointer, identity, order, goal)
    _check_skip_steps(runtime, state, None if replay else total_steps)
    ordering.check(runtime, given, order, state, total_steps)
    _say_what_is_idle(runtime, order.most_micro_batches)
    checks = Checks(runtime, given, replica, state, order, conventions, is_new, is_replay=replay is not None)
    if source is not None and source["step_fingerprint"] is not None and replay is None:
        checks.saved_fingerprint = StepFingerprint(*source["step_fingerprint"])
    if parent is not None and identity.branch is not None:
        checks.branch_changes = identity.branch["changes"]
    return Training(
        runtime=runtime,
        given=given,
        owner=owner,
        replica=replica,
        order=order,
        total_steps=total_steps,
        goal=goal,
        state=state,
        identity=identity,
        record=record,
        checkpointer=checkpointer,
        reporter=Reporter(runtime, state, total_steps),
        checks=checks,
        votes=Votes(runtime),
        replay=replay.save_at if replay else [],
    )


def _goal(config: Config, given: Arguments, checkpoint: dict[str, Any] | None) -> Goal:
    higher = direction(config.best_metric) if config.best_mode == "auto" else config.best_mode == "max"
    if higher is None and checkpoint and checkpoint["identity"]["settings"]["best_metric"] == config.best_metric:
        higher = checkpoint["higher_is_better"]
    first_set, first_phase = (prefix(next(iter(named), "")) for named in (given.val_sets, given.all_phases))
    return Goal(config.best_metric, higher, first_set, first_phase)


def _state(
    runtime: Runtime, given: Arguments, replica: Replica, built: dict[str, Any], goal: Goal, conventions: Conventions
) -> TrainState:
    config = runtime.config
    names = models.names(replica.model)
    average = MovingAverage(config.ema, names, conventions.warms_up_average)
    shard = sharding.chosen(runtime, names, built)
    phases = []
    for name, phase in given.all_phases.items():
        own = optimizers.as_list(built[name])
        schedules = [
            Schedule(
                phase.scheduler,
                optimizer,
                config.scheduler_interval == "epoch",
                goal,
                conventions.asks_scheduler_argument,
            )
            for optimizer in own
        ]
        schedules = [schedule for default in schedules for schedule in given.hooks.schedules(default)]
        update = Update(own, average, config, runtime.device, shard)
        states = [OptimizerState(one, names, update.sharding.owned(one)) for one in own]
        phases.append(PhaseState(name, phase.every, built[name], update, states, schedules))
    modes = OptimizerModes([optimizer for phase in phases for optimizer in phase.update.optimizers], names)
    functions = {f"training {name}": step for name, step in replica.steps.items()}
    functions |= {f"validation {name}": step for name, step in replica.scoring_steps.items()}
    return TrainState(
        replica.model, names, replica.attributes, phases, average, modes, given.state, runtime.clock, functions
    )


def _check_new_run(config: Config, ranks: int) -> None:
    if ranks > 1 and config.micro_batch_size is None:
        batch = config.batch_size
        size = next(size for size in range(max(1, batch // ranks), 0, -1) if batch % size == 0)
        raise InputError(
            f"micro_batch_size is not set, so the batch of {batch} cannot be shared between {ranks} processes. Set "
            f"micro_batch_size={size} (--micro-batch-size {size}), and keep that value: it decides the result, and the "
            "number of processes does not."
        )


def _check(runtime: Runtime, given: Arguments, state: TrainState, goal: Goal) -> None:
    config, notices = runtime.config, runtime.notices
    if given.is_validated:
        goal.is_higher_better()
    elif config.patience or any(schedule.watches for schedule in state.schedules):
        needs = "Early stopping (patience)" if config.patience else "ReduceLROnPlateau"
        raise InputError(f"{needs} watches a validation value. Give the Trainer a val dataset, or validate=.")
    if config.strategy == "fsdp":
        _check_fsdp(given, state)
    if config.strategy == "fsdp" and config.compile:
        notices.leave_promise("on several processes, fsdp makes compile fuse other kernels than on one")
    if config.strategy == "ddp":
        notices.leave_promise("the ddp strategy sums in its own order")
    for name, holder in given.state.items():
        codec.encode(holder.state_dict(), {}, f"state[{name!r}]")
    if state.modes.optimizers and any(getattr(own, "track_running_stats", 0) for own in state.model.modules()):
        notices.warn(
            f"{type(state.modes.optimizers[0]).__name__} validates other weights than it trains, but BatchNorm keeps "
            "the statistics of the trained ones. Its manual advises refreshing them before the weights are used."
        )


def _check_batchnorm(runtime: Runtime, model: nn.Module) -> None:
    config = runtime.config
    for name, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm) and not config.sync_batchnorm:
            raise InputError(
                f"{name or 'The model'} is a SyncBatchNorm. To normalise over the whole batch, set "
                "sync_batchnorm=True (--sync-batchnorm). To normalise each micro-batch by itself, use plain BatchNorm."
            )
    if config.sync_batchnorm and config.compile and config.strategy == "exact":
        runtime.notices.say("With sync_batchnorm, training steps are not compiled.")


def _check_skip_steps(runtime: Runtime, state: TrainState, total_steps: int | None) -> None:
    listed = runtime.config.skip_steps
    if done := [step for step in listed if step <= state.step and step not in state.skipped]:
        raise InputError(
            f"skip_steps has step {done[0]}, but that is already done: the run stands at step {state.step}. "
            f"Leave it out, or go back before it: {runtime.advice.branch(before=done[0])}"
        )
    if total_steps is not None and listed and listed[-1] > total_steps:
        raise InputError(f"skip_steps has step {listed[-1]}, but the run ends at step {total_steps}. Leave it out.")


def _check_fsdp(given: Arguments, state: TrainState) -> None:
    for name in ("phases", "batch_loss"):
        if getattr(given, name) is not None:
            raise InputError(
                f"{name} does not work with fsdp. Use --strategy exact, with --shard-optimizer for memory."
            )
    for optimizer in state.phases[0].update.optimizers:
        unshardable = isinstance(optimizer, torch.optim.Adafactor | torch.optim.Muon | torch.optim.LBFGS)
        if unshardable or optimizers.keeps_own_state(optimizer) or inner_optimizers(optimizer):
            raise InputError(
                f"fsdp cannot shard the state of {type(optimizer).__name__}. Use AdamW, or --strategy exact, with "
                "--shard-optimizer for memory."
            )


def _check_schedules(runtime: Runtime, state: TrainState, order: Order, steps: int | None, is_new: bool) -> None:
    config = runtime.config
    for phase in state.phases:
        for schedule in phase.schedules:
            phase_steps = steps and steps // (1 if schedule.by_epoch else phase.every)
            schedule_checks.check_length(schedule, phase_steps, order.steps_per_epoch)
            if is_new and not is_set(config, "scheduler_interval"):
                schedule_checks.ask_for_interval(
                    schedule, config.epochs is not None, steps, order.steps_per_epoch, config.steps is not None
                )
            if is_new:
                schedule_checks.check_first_rate(schedule, steps, order.steps_per_epoch)


def _tune_for_gpu(runtime: Runtime, replica: Replica, given: Arguments, order: Order) -> None:
    """Give the convolutions the layout that is fastest, if the step can take it."""

    def probe() -> None:
        feed, first = replica.feeds[given.train], Pass(order.micro_batch_size, order.seed)
        inputs = (
            feed.one_pass(given.train, first)
            if given.is_stream
            else feed.stream(order.batch(order.origin.step).micro_batches[:1])
        )
        with closing(inputs):
            item = next(inputs)
        for step in replica.steps.values() if item.size else ():
            output = step(replica.model, item.feed.transform(item.feed.upload(item.copy().raw)))
            if needing := [tensor.sum() for tensor in pytree.tensors_in(output) if tensor.requires_grad]:
                torch.autograd.backward(needing)

    wanted = runtime.config.channels_last and runtime.config.strategy != "fsdp"
    if wanted and not models.try_channels_last(replica.model, probe):
        runtime.notices.say("The step fails on channels-last tensors. With reshape() for view() it would be faster.")


def _say_what_is_idle(runtime: Runtime, count: int) -> None:
    config, world = runtime.config, runtime.world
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

"""Building a run's parts from a Trainer's arguments, and loading its checkpoint into them. Nothing here writes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from lockstep.checkpoint import branching, resume, starting_point
from lockstep.checkpoint.checkpointer import Checkpointer
from lockstep.checkpoint.identity import Identity
from lockstep.checkpoint.run_record import RunRecord
from lockstep.checkpoint.starting_point import StartingPoint
from lockstep.checks import channels_last, setup
from lockstep.checks.start import Checks
from lockstep.checks.step_fingerprint import StepFingerprint
from lockstep.cluster.replay_request import Replay
from lockstep.compute import cuda_graphs, models
from lockstep.config import Config
from lockstep.data.order import Order, Place
from lockstep.job.arguments import Arguments, prefix
from lockstep.job.plan import Plan, choose_order, explain_order
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime
from lockstep.job.state import PhaseState, TrainState
from lockstep.job.stopping import Votes
from lockstep.optim import optimizers
from lockstep.optim.best import Goal, direction
from lockstep.optim.optimizer_state import OptimizerState
from lockstep.optim.schedule import Schedule
from lockstep.optim.scoring_weights import MovingAverage, OptimizerModes
from lockstep.optim.update import Update
from lockstep.reporting.reporter import Reporter
from lockstep.run import trackers
from lockstep.run.manifest import Manifest
from lockstep.training.validation import Validation


@dataclass(frozen=True)
class Training:
    """All that lasts from one loop of a Trainer to the next. Only the Trainer and `loop.train` hold it."""

    runtime: Runtime
    arguments: Arguments
    replica: Replica
    plan: Plan
    validation: Validation
    state: TrainState
    record: RunRecord
    checkpointer: Checkpointer
    reporter: Reporter
    checks: Checks
    votes: Votes


def build(
    runtime: Runtime, arguments: Arguments, more_scores: Callable[[], Any] | None, replay: Replay | None
) -> Training:
    """Build the model, the optimizers and the rest, as the newest checkpoint has them. Every rank must call this.

    `more_scores` calls the user's `validate`.
    """
    config = runtime.config
    runtime.world.on_leader(lambda: trackers.check_installed(config.trackers))
    with starting_point.find(runtime, replay) as start:
        is_new = start.checkpoint is None
        if start.source is None:
            setup.check_micro_batch_size(config, runtime.world.size)
        setup.check_has_an_end(config)

        # The model and the data.
        runtime.conventions = start.conventions
        arguments.adapter.use_conventions(start.conventions)
        replica = Replica(runtime, arguments, start.conventions, config.init_from, resuming=start.source is not None)
        setup.check_sync_batchnorm(runtime, replica.model)
        order = choose_order(runtime, arguments, replica)
        order.origin = _origin(config, order, start)
        total_steps = order.steps_until(config.epochs) if config.epochs else config.steps
        arguments.adapter.use_order(order, total_steps)

        # The optimizers and the schedules.
        goal = _goal(config, arguments, start.source)
        built = {name: optimizers.build(phase.optimizer, replica.model) for name, phase in arguments.all_phases.items()}
        if runtime.device.type == "cuda":
            cuda_graphs.make_workspaces(runtime.device)
        begins = start.source is None and start.conventions.channels_last_on == "any"
        if not channels_last.choose(runtime, arguments, replica, order.micro_batch_size, _listed(built), begins):
            start = start._replace(conventions=start.conventions._replace(channels_last_on="none"))
        state = _new_state(runtime, arguments, replica, built, goal)
        identity = Identity(runtime, arguments, start, replica, state, order, total_steps, goal)
        setup.check_state(runtime, arguments, state, goal)
        setup.check_schedules(runtime, state, order, total_steps, is_new and start.conventions.right_by_default)

        # The checkpoint.
        checkpointer = Checkpointer(runtime, start.store, identity, state.owned)
        if start.parent is not None:
            branching.start(runtime, state, start.parent, checkpointer, identity, order)
        elif start.checkpoint is not None:
            resume.restore(runtime, state, start.checkpoint, checkpointer, identity, order, goal)
            resume.note_new_strategy(runtime, state, start.checkpoint, bool(replica.faster_as_channels_last()))

    plan = Plan(
        order=order,
        dataset_length=identity.facts["data"]["train"]["length"],
        total_steps=total_steps,
        epochs=config.epochs,
        skip_steps=frozenset(config.skip_steps),
        replay_steps=replay.save_at if replay else [],
    )
    setup.check_skip_steps(runtime, state, None if replay else total_steps)
    explain_order(runtime, plan, state.step, arguments.is_validated)
    setup.say_what_is_idle(runtime, order.most_micro_batches)

    saved_fingerprint = None
    if start.source is not None and start.source["step_fingerprint"] is not None and replay is None:
        saved_fingerprint = StepFingerprint(*start.source["step_fingerprint"])
    is_new_branch = start.parent is not None
    branch_changes = identity.branch["changes"] if is_new_branch and identity.branch is not None else []
    is_replay = replay is not None
    checks = Checks(
        runtime,
        arguments,
        replica,
        state,
        order,
        start.conventions,
        is_new,
        is_replay,
        saved_fingerprint,
        branch_changes,
    )
    reporter = Reporter(runtime, state, total_steps)
    return Training(
        runtime=runtime,
        arguments=arguments,
        replica=replica,
        plan=plan,
        validation=Validation(arguments.val_sets, arguments.val_step is not None, more_scores, goal),
        state=state,
        record=RunRecord(runtime, arguments, start, identity),
        checkpointer=checkpointer,
        reporter=reporter,
        checks=checks,
        votes=Votes(runtime, reporter),
    )


def _origin(config: Config, order: Order, start: StartingPoint) -> Place:
    """Return the place in the data that the order counts its steps from. Only a branch may move it from the start."""
    if start.parent is not None:
        return branching.origin(config, order, start.parent.manifest)
    if start.checkpoint is not None:
        return Place(*start.checkpoint["origin"])
    return Place()


def _goal(config: Config, arguments: Arguments, checkpoint: Manifest | None) -> Goal:
    """Return which validation value picks the best weights, and which way is better."""
    higher = direction(config.best_metric) if config.best_mode == "auto" else config.best_mode == "max"
    if higher is None and checkpoint and checkpoint["identity"]["settings"]["best_metric"] == config.best_metric:
        higher = checkpoint["higher_is_better"]
    first_set = next(iter(arguments.val_sets), "")
    first_phase = next(iter(arguments.all_phases))
    return Goal(config.best_metric, higher, prefix(first_set), prefix(first_phase))


def _listed(built: dict[str, Any]) -> list[Optimizer]:
    """Return the optimizers of all phases."""
    return [optimizer for of_phase in built.values() for optimizer in optimizers.as_list(of_phase)]


def _new_state(
    runtime: Runtime, arguments: Arguments, replica: Replica, built: dict[str, Any], goal: Goal
) -> TrainState:
    """Build the schedules for each phase's `built` optimizers, and return the state of a run before its first step."""
    config = runtime.config
    conventions = replica.feeds.conventions
    all_optimizers = _listed(built)
    names = models.names(replica.model)
    average = MovingAverage(config.ema, names, conventions.warms_up_average)
    shard = runtime.strategy.optimizer_sharding(
        names, all_optimizers, config, runtime.world, runtime.link, runtime.notices
    )
    by_epoch = config.scheduler_interval == "epoch"
    phases = []
    for name, phase in arguments.all_phases.items():
        of_phase = optimizers.as_list(built[name])
        schedules = []
        for optimizer in of_phase:
            default = Schedule(phase.scheduler, optimizer, by_epoch, goal, conventions.asks_scheduler_argument)
            schedules += arguments.adapter.schedules(default)
        update = Update(of_phase, average, config, runtime.device, shard)
        states = [OptimizerState(optimizer, names, update.sharding.owned(optimizer)) for optimizer in of_phase]
        phases.append(PhaseState(name, phase.every, built[name], update, states, schedules))

    functions = {f"training {name}": step for name, step in replica.steps.items()}
    functions |= {f"validation {name}": step for name, step in replica.scoring_steps.items()}
    return TrainState(
        model=replica.model,
        names=names,
        attributes=replica.attributes,
        phases=phases,
        average=average,
        modes=OptimizerModes(all_optimizers, names),
        user=arguments.state,
        clock=runtime.clock,
        functions=functions,
    )

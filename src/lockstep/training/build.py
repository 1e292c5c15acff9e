"""Building a run's parts from a Trainer's arguments, and checking them on the way. Nothing here writes a file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lockstep.checkpoint import branching, resume, starting_point
from lockstep.checkpoint.checkpointer import Checkpointer
from lockstep.checkpoint.identity import Identity
from lockstep.checkpoint.run_record import RunRecord
from lockstep.checks import channels_last, setup
from lockstep.checks.start import Checks
from lockstep.checks.step_fingerprint import StepFingerprint
from lockstep.cluster.replay_request import Replay
from lockstep.compute import cuda_graphs, models
from lockstep.config import Config
from lockstep.data.conventions import Conventions
from lockstep.data.order import Order, Place
from lockstep.job import ordering
from lockstep.job.arguments import Arguments, prefix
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
    identity: Identity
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
    with starting_point.find(runtime, replay) as start:
        parent = start.parent
        source = start.source
        conventions = start.conventions
        if source is None:
            setup.check_micro_batch_size(config, world.size)
        setup.check_has_an_end(config)
        is_new = start.checkpoint is None
        given.adapter.use_conventions(conventions)
        replica = Replica(runtime, given, conventions, config.init_from, resuming=source is not None)
        setup.check_sync_batchnorm(runtime, replica.model)
        order, goal = ordering.choose(runtime, given, replica), _goal(config, given, source)
        order.origin = (
            branching.origin(config, order, parent.manifest) if parent else Place(*source["origin"] if source else ())
        )
        total_steps = order.steps_until(config.epochs) if config.epochs else config.steps
        given.adapter.plan(order, total_steps)
        built = {name: optimizers.build(phase.optimizer, replica.model) for name, phase in given.all_phases.items()}
        if device.type == "cuda":
            cuda_graphs.make_workspaces(device)
            all_optimizers = [optimizer for of_phase in built.values() for optimizer in optimizers.as_list(of_phase)]
            channels_last.use_if_possible(runtime, replica, given.train, order, all_optimizers)
        state = _state(runtime, given, replica, built, goal, conventions)
        identity = Identity(runtime, given, start, replica, state, order, total_steps, goal)
        setup.check_state(runtime, given, state, goal)
        setup.check_schedules(runtime, state, order, total_steps, is_new and conventions.right_by_default)
        checkpointer = Checkpointer(runtime, start.store, identity, state.owned)
        if parent is not None:
            branching.start(runtime, state, parent, checkpointer, identity, order)
        elif start.checkpoint is not None:
            resume.restore(runtime, state, start.checkpoint, checkpointer, identity, order, goal)
    setup.check_skip_steps(runtime, state, None if replay else total_steps)
    ordering.check(runtime, given, order, state, total_steps)
    setup.say_what_is_idle(runtime, order.most_micro_batches)
    saved_fingerprint = None
    if source is not None and source["step_fingerprint"] is not None and replay is None:
        saved_fingerprint = StepFingerprint(*source["step_fingerprint"])
    branch_changes = identity.branch["changes"] if parent is not None and identity.branch is not None else []
    checks = Checks(
        runtime,
        given,
        replica,
        state,
        order,
        conventions,
        is_new,
        replay is not None,
        saved_fingerprint,
        branch_changes,
    )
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
        record=RunRecord(runtime, given, start, identity),
        checkpointer=checkpointer,
        reporter=Reporter(runtime, state, total_steps),
        checks=checks,
        votes=Votes(runtime),
        replay=replay.save_at if replay else [],
    )


def _goal(config: Config, given: Arguments, checkpoint: Manifest | None) -> Goal:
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
    all_optimizers = [optimizer for result in built.values() for optimizer in optimizers.as_list(result)]
    shard = runtime.strategy.optimizer_sharding(
        names, all_optimizers, config, runtime.world, runtime.link, runtime.notices
    )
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
        schedules = [schedule for default in schedules for schedule in given.adapter.schedules(default)]
        update = Update(own, average, config, runtime.device, shard)
        states = [OptimizerState(one, names, update.sharding.owned(one)) for one in own]
        phases.append(PhaseState(name, phase.every, built[name], update, states, schedules))
    modes = OptimizerModes([optimizer for phase in phases for optimizer in phase.update.optimizers], names)
    functions = {f"training {name}": step for name, step in replica.steps.items()}
    functions |= {f"validation {name}": step for name, step in replica.scoring_steps.items()}
    return TrainState(
        replica.model, names, replica.attributes, phases, average, modes, given.state, runtime.clock, functions
    )

"""Going on from the run's own checkpoint, if this launch is the same job."""

from lockstep.checkpoint import comparison
from lockstep.checkpoint.checkpointer import Checkpointer
from lockstep.checkpoint.identity import Identity
from lockstep.data.order import Order
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.job.strategies import STRATEGIES
from lockstep.optim.best import Best, Goal
from lockstep.run.manifest import Manifest


def restore(
    runtime: Runtime,
    state: TrainState,
    saved: Manifest,
    checkpointer: Checkpointer,
    identity: Identity,
    order: Order,
    goal: Goal,
) -> None:
    """Refuse a job that has changed. Otherwise load the checkpoint, and warn of changes that a resume allows."""
    run_dir = runtime.config.run_dir
    comparison.check_resume(saved["identity"], identity.as_compared_with(saved), saved["step"], run_dir, runtime.advice)

    order.load_state_dict(saved["order"], is_branch=False)
    state.load_state_dict(checkpointer.restore(saved, state.model), saved["step"])
    identity.go_on_from(saved)

    if state.best.step is not None and goal.higher != saved["higher_is_better"]:
        state.best = Best()
        runtime.notices.warn(
            f"the run has so far kept the worst {goal.metric} as the best. The search starts again here."
        )
    if saved["config"]["eval_every"] != runtime.config.eval_every:
        _note_new_eval_every(runtime, state)


def note_new_strategy(runtime: Runtime, state: TrainState, saved: Manifest, wants_channels_last: bool) -> None:
    """Leave the promise if the previous strategy would have given other bits."""
    config = runtime.config
    reason = runtime.strategy.why_bits_differ_from(
        STRATEGIES[saved["config"]["strategy"]],
        uses_norm=bool(config.clip_grad_norm or state.phases[0].update.fp16),
        wants_channels_last=wants_channels_last,
    )
    if reason is not None:
        runtime.notices.leave_promise(reason)


def _note_new_eval_every(runtime: Runtime, state: TrainState) -> None:
    if any(schedule.watches and not schedule.by_epoch for schedule in state.schedules):
        runtime.notices.leave_promise("eval_every changed, and the schedule follows it")
    elif runtime.config.patience:
        runtime.notices.warn("eval_every has changed, and patience counts validations.")

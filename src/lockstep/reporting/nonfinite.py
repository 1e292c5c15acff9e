"""Deciding whether a step whose loss or gradient was not finite ends the run, and saying how to go on."""

from lockstep import compat
from lockstep.compute.metrics import Sums
from lockstep.errors import RunError
from lockstep.job.arguments import prefix
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.reporting.metric_buffer import Fault, StepValues

_MOST_SKIPS_IN_A_ROW = 20
_MOST_OVERFLOWS_IN_A_ROW = 64  # each halves the loss scale, so after these no finite gradient overflows


class NonfinitePolicy:
    """Is shown every step in order, on every rank, and gives all ranks the same answer."""

    def __init__(self, runtime: Runtime, state: TrainState, total_steps: int | None) -> None:
        self._runtime = runtime
        self._state = state
        self._total_steps = total_steps
        self._overflows: dict[str, list[int]] = {}  # for each fp16 phase, the steps since its last update

    def error_for(self, step: int, values: StepValues) -> RunError | None:
        """Return the error that ends the run at this step, or None if it goes on."""
        if values.fault is None:
            return self._error_for_overflows(step, values.sums)
        if self._runtime.config.on_nonfinite == "skip":
            return self._error_for_endless_skips(values.fault)
        return self._error_for_fault(values.fault)

    def _error_for_fault(self, fault: Fault) -> RunError | None:
        text = fault.text
        if fault.in_gradient:
            # An optimizer may clean its gradients up, and a parameter that it does not hold may have any.
            spoilt = self._nonfinite_parameters()
            if not spoilt:
                self._runtime.notices.warn("a gradient was not finite, but the optimizer has kept the weights finite.")
                return None
            text += f" So {spoilt[0]} is NaN after step {fault.step}, or infinite."
        advice = self._runtime.advice
        return RunError(
            f"{text} No checkpoint holds this step.\n"
            f"To look at it: {advice.replay(fault.step)}\n"
            f"To go on without it: {advice.skipping(fault.step)}\n"
            "To go on with a lower rate, clip_grad_norm or repaired data, change that in: "
            f"{advice.branch(before=fault.step)}"
        )

    def _nonfinite_parameters(self) -> list[str]:
        names = self._state.names
        return [name for parameter, name in names.items() if not compat.whole(parameter.detach().isfinite().all())]

    def _error_for_endless_skips(self, fault: Fault) -> RunError | None:
        streak = self._nonfinite_steps_up_to(fault.step)
        is_whole_run = len(streak) == fault.step == self._total_steps
        if len(streak) >= _MOST_SKIPS_IN_A_ROW or is_whole_run:
            return RunError(
                f"All {len(streak)} steps from step {streak[0]} on were not finite, so the run does nothing but skip. "
                f"{fault.text}\nTo go back before that with other settings, such as a lower rate: "
                f"{self._runtime.advice.branch(before=streak[0])}"
            )
        if len(streak) == 1:
            self._runtime.console.say(f"Skipped step {fault.step}. {fault.text}")
        return None

    def _nonfinite_steps_up_to(self, last: int) -> list[int]:
        """Return the steps since the last update, without those that `skip_steps` has left out."""
        first = last
        for skipped in reversed(self._state.skipped):
            if skipped != first - 1:
                break
            first = skipped
        return [step for step in range(first, last + 1) if step not in self._runtime.config.skip_steps]

    def _error_for_overflows(self, step: int, sums: Sums) -> RunError | None:
        """Count fp16's overflows, as a gradient that is NaN looks like one. A step that has one reports no norm."""
        for phase in self._state.phases:
            if not phase.update.fp16:
                continue
            if f"{prefix(phase.name)}grad_norm" in sums:
                self._overflows.pop(phase.name, None)
            elif f"{prefix(phase.name)}loss" in sums:
                self._overflows.setdefault(phase.name, []).append(step)

        for steps in self._overflows.values():
            if len(steps) >= _MOST_OVERFLOWS_IN_A_ROW:
                advice = self._runtime.advice
                return RunError(
                    f"The fp16 gradient has not been finite in {len(steps)} steps from step {steps[0]} on, however "
                    "small the loss scale, so the run does nothing but skip. "
                    "Look for sqrt, log, pow or a division at 0.\n"
                    f"To look at it: {advice.replay(steps[0])}\n"
                    f"To go back before that with other settings, such as bf16: {advice.branch(before=steps[0])}"
                )
        return None

"""`--profile`: a torch profiler trace of a few steps, and a table of where a step's time goes."""

from pathlib import Path

import torch

from lockstep.job.runtime import Runtime
from lockstep.run.store import RunStore

_WARM_UP_STEPS = 3
_TIMED_STEPS = 10
_TRACED_STEPS = 3
_PARTS = ("data", "compute", "communication", "update", "validation", "checkpoint", "other")


class Profile:
    """Times some steps and then traces a few more, as the profiler slows small operations down.

    Without --profile, and on the other ranks than the leader, it does nothing.
    """

    def __init__(self, runtime: Runtime, store: RunStore) -> None:
        self._runtime = runtime
        self._clock = runtime.clock
        self._store = store
        self._is_on = runtime.config.profile and runtime.world.is_leader
        self._steps_of_launch = 0
        self._step = 0
        self._readings: list[dict[str, float]] = []  # of the clock, before the timed steps and after each
        self._tracer: torch.profiler.profile | None = None
        self._trace_file: Path | None = None

    def after_step(self, step: int) -> None:
        """Read the clock, or start or end the trace, if that is due."""
        if not self._is_on:
            return
        self._steps_of_launch += 1
        self._step = step
        since_warm_up = self._steps_of_launch - _WARM_UP_STEPS
        if 0 <= since_warm_up <= _TIMED_STEPS:
            self._clock.lap("other")
            self._readings.append(dict(self._clock.seconds))
            waits_for_gpu = self._runtime.device.type == "cuda" and since_warm_up < _TIMED_STEPS
            self._clock.settle = torch.cuda.synchronize if waits_for_gpu else None
        if since_warm_up == _TIMED_STEPS:
            self._tracer = torch.profiler.profile()
            self._tracer.start()
        elif since_warm_up == _TIMED_STEPS + _TRACED_STEPS:
            self._end_trace()

    def close(self) -> None:
        """Print the table."""
        if self._is_on:
            self._end_trace()
            self._clock.settle = None
            self._runtime.console.say(self._table())

    def _end_trace(self) -> None:
        tracer = self._tracer
        self._tracer = None
        if tracer is not None:
            tracer.stop()
            self._trace_file = self._store.write_profile(tracer.export_chrome_trace)

    def _table(self) -> str:
        if self._steps_of_launch <= _WARM_UP_STEPS + _TIMED_STEPS:
            return f"No profile: it needs a launch of at least {_WARM_UP_STEPS + _TIMED_STEPS + 1} steps."
        per_step = {part: (self._readings[-1][part] - self._readings[0][part]) / _TIMED_STEPS for part in _PARTS}
        # Saves and validations are rare, so they are spread over all of the run's steps.
        per_step |= {part: self._clock.seconds[part] / self._step for part in ("validation", "checkpoint")}
        total = sum(per_step.values())

        lines = [f"Where a step goes on rank 0 (mean of {_TIMED_STEPS} steps; validation and checkpoint over the run):"]
        lines += [f"  {part:<14}{seconds * 1e3:10.3f} ms {seconds / total:6.1%}" for part, seconds in per_step.items()]
        lines.append(f"  {'total':<14}{total * 1e3:10.3f} ms")
        if self._trace_file is not None:
            lines.append(f"A trace is in {self._trace_file}. Open it with Perfetto or chrome://tracing.")
        return "\n".join(lines)

"""`--profile`: a torch profiler trace of a few steps, and a table of where a step's time goes."""

from pathlib import Path

import torch

from lockstep.job.runtime import Runtime
from lockstep.run import files

WARM_UP, TIMED, TRACED = 3, 10, 3
_ROWS = ("data", "compute", "communication", "update", "validation", "checkpoint", "other")


class Profile:
    """The table's steps are timed first, without the profiler, which slows small operations down."""

    def __init__(self, runtime: Runtime, run_dir: Path) -> None:
        self._runtime, self._clock, self._path = runtime, runtime.clock, run_dir / "profile.json"
        self._on = runtime.config.profile and runtime.world.is_leader
        self._seen = self._step = 0
        self._marks: list[dict[str, float]] = []
        self._tracer: torch.profiler.profile | None = None

    def after_step(self, step: int) -> None:
        if not self._on:
            return
        self._seen, self._step = self._seen + 1, step
        position = self._seen - WARM_UP
        if 0 <= position <= TIMED:
            self._clock.lap("other")
            self._marks.append(dict(self._clock.seconds))
            waits = self._runtime.device.type == "cuda" and position < TIMED
            self._clock.settle = torch.cuda.synchronize if waits else None
        if position == TIMED:
            self._tracer = torch.profiler.profile()
            self._tracer.start()
        elif position == TIMED + TRACED:
            self._end_trace()

    def close(self) -> None:
        if self._on:
            self._end_trace()
            self._clock.settle = None
            self._runtime.console.say(self._report())

    def _end_trace(self) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer is not None:
            tracer.stop()
            with files.writing(self._path):
                tracer.export_chrome_trace(str(self._path))

    def _report(self) -> str:
        if self._seen <= WARM_UP + TIMED:
            return f"No profile: it needs a launch of at least {WARM_UP + TIMED + 1} steps."
        each = {phase: (self._marks[-1][phase] - self._marks[0][phase]) / TIMED for phase in _ROWS}
        # Saves and validations are rare, so they are spread over all of the run's steps.
        each |= {phase: self._clock.seconds[phase] / self._step for phase in ("validation", "checkpoint")}
        total = sum(each.values())
        rows = [f"  {phase:<14}{seconds * 1e3:10.3f} ms {seconds / total:6.1%}" for phase, seconds in each.items()]
        return "\n".join(
            [
                f"Where a step goes on rank 0 (mean of {TIMED} steps; validation and checkpoint over the run):",
                *rows,
                f"  {'total':<14}{total * 1e3:10.3f} ms",
                f"A trace is in {self._path}. Open it with Perfetto or chrome://tracing.",
            ]
        )

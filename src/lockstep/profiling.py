"""`--profile`: a torch profiler trace of a few steps, and a table of where a step's time goes."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lockstep.run import files

if TYPE_CHECKING:
    from lockstep.parts import Parts

WARM_UP, TIMED, TRACED = 3, 10, 3
_ROWS = ("data", "compute", "communication", "update", "validation", "checkpoint", "other")


class Profile:
    """The table's steps are timed first, without the profiler, which slows small operations down."""

    def __init__(self, parts: "Parts", run_dir: Path) -> None:
        self._parts, self._path = parts, run_dir / "profile.json"
        self._on = parts.config.profile and parts.world.is_leader
        self._seen = 0
        self._marks: list[dict[str, float]] = []
        self._tracer: Any = None
        self._traced = False

    def __enter__(self) -> None:
        pass

    def before_step(self) -> None:
        if not self._on:
            return
        clock, position = self._parts.clock, self._seen - WARM_UP
        self._seen += 1
        if 0 <= position <= TIMED:
            clock.lap("other")
            self._marks.append(dict(clock.seconds))
            waits = self._parts.device.type == "cuda" and position < TIMED
            clock.settle = torch.cuda.synchronize if waits else None
        if position == TIMED:
            self._tracer = torch.profiler.profile()
            self._tracer.start()
        elif position == TIMED + TRACED:
            self._end_trace()

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if not self._on:
            return
        self._end_trace()
        self._parts.clock.settle = None
        if kind is None:
            self._parts.console.say(self._report())

    def _end_trace(self) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer is not None:
            tracer.stop()
            with files.writing(self._path):
                tracer.export_chrome_trace(str(self._path))
            self._traced = True

    def _report(self) -> str:
        if not self._traced:
            return f"No profile: it needs a launch of at least {WARM_UP + TIMED + 1} steps."
        each = {phase: (self._marks[-1][phase] - self._marks[0][phase]) / TIMED for phase in _ROWS}
        # Saves and validations are rare, so they are spread over all of the run's steps.
        each |= {phase: self._parts.clock.seconds[phase] / self._parts.step for phase in ("validation", "checkpoint")}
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

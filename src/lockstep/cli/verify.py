"""`lockstep verify RUN [-- COMMAND]`."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from lockstep.cli import rerunning
from lockstep.errors import InputError
from lockstep.run.reader import Run
from lockstep.tools.provenance import printable


@dataclass
class _Command:
    command: list[str]

    def verify(self, run: Path, /, full: bool = False, nproc: int | None = None, data: Path | None = None) -> int:
        """Check a run's checksums, then replay the steps between its checkpoints and compare the bits.

        For your own script or recipe, add the command that trains it: `lockstep verify RUN -- python train.py`.
        The exit status is 0 if all matches, 1 on a mismatch, and 3 if some steps cannot be verified.

        Args:
            run: A run folder. It is left as it is.
            full: Replay from the run's first step, not from the oldest checkpoint.
            nproc: Processes for the replay of a built-in recipe. Any number gives the same bits.
            data: Where a built-in recipe's data is now, if it has moved.
        """
        opened = Run(run)
        if nproc is not None and nproc < 1:
            raise InputError(f"--nproc is {nproc}. Give 1 or more.")
        rerunning.refuse_with_command(self.command, nproc=nproc, data=data)
        from lockstep.tools.findings import Verdict
        from lockstep.tools.rerun import Replayer
        from lockstep.tools.verify import verify

        counts: Counter[Verdict] = Counter()
        line = rerunning.ProgressLine()
        replayer = Replayer(opened, self.command, nproc, data, lambda step: line.show(f"replaying step {step}"))
        for finding in verify(opened, replayer, full):
            counts[finding.verdict] += 1
            line.clear()
            print(printable(f"{finding.verdict.value:<15} {finding.subject}: {finding.detail.rstrip('.')}"), flush=True)
            for printed in finding.output.splitlines():
                print(printable(f"{'':<15} | {printed}"))
        if counts[Verdict.FAILED]:
            print(f"{opened.location} failed verification.")
            return 1
        if counts[Verdict.NOT_VERIFIABLE]:
            print(f"{opened.location} is not verifiable in full. Nothing that could be checked is wrong.")
            return rerunning.NOT_VERIFIABLE
        print(f"{opened.location} is verified{', apart from what was skipped' if counts[Verdict.SKIPPED] else ''}.")
        return 0


def main(argv: list[str]) -> int:
    return rerunning.run(lambda command: _Command(command).verify, argv, "lockstep verify")

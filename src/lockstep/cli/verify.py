"""`lockstep verify RUN [-- COMMAND]`."""

import signal
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from lockstep.cli.parsing.arguments import parse
from lockstep.errors import InputError
from lockstep.run.reader import Run
from lockstep.tools.provenance import printable

NOT_VERIFIABLE = 3
_CLEAR_LINE = "\r\x1b[K"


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
        if self.command and (nproc or data):
            flag = "--nproc" if nproc else "--data"
            raise InputError(f"{flag} is for built-in recipes. The command after -- runs as it is, so set it there.")
        from lockstep.tools.rerun import Replayer
        from lockstep.tools.verify import verify
        from lockstep.tools.verify.findings import Verdict

        counts: Counter[Verdict] = Counter()
        for finding in verify(opened, Replayer(opened, self.command, nproc, data, _show_progress), full):
            counts[finding.verdict] += 1
            _show_progress(None)
            print(printable(f"{finding.verdict.value:<15} {finding.subject}: {finding.detail.rstrip('.')}"), flush=True)
            for line in finding.output.splitlines():
                print(printable(f"{'':<15} | {line}"))
        if counts[Verdict.FAILED]:
            print(f"{run} failed verification.")
            return 1
        if counts[Verdict.NOT_VERIFIABLE]:
            print(f"{run} is not verifiable in full. Nothing that could be checked is wrong.")
            return NOT_VERIFIABLE
        print(f"{run} is verified{', apart from what was skipped' if counts[Verdict.SKIPPED] else ''}.")
        return 0


def main(argv: list[str]) -> int:
    end = argv.index("--") if "--" in argv else len(argv)
    # As an exception, a signal also ends the replay and removes its files.
    previous = {
        number: signal.signal(number, lambda number, _: sys.exit(128 + number))
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) == signal.SIG_DFL
    }
    try:
        return parse(_Command(argv[end + 1 :]).verify, argv[:end], "lockstep verify")
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _show_progress(step: int | None) -> None:
    if sys.stderr.isatty():
        print(_CLEAR_LINE + (f"replaying step {step}" if step else ""), end="", file=sys.stderr, flush=True)

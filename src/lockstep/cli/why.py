"""`lockstep why A [B]`."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from lockstep.cli import rerunning
from lockstep.errors import InputError
from lockstep.job import advice
from lockstep.replay import trace
from lockstep.run.reader import Run
from lockstep.tools import replay
from lockstep.tools.provenance import printable
from lockstep.tools.rerun import Replayer
from lockstep.tools.why import search


@dataclass
class _Command:
    command: list[str]  # after --, for a run that is given none of its own

    def why(
        self,
        a: Path,
        b: Path | None = None,
        /,
        command_a: str | None = None,
        command_b: str | None = None,
        step: int | None = None,
        data: Path | None = None,
    ) -> int:
        """Rebuild the step at which two runs part, and name the first sample, operator or update that differs.

        With one run, it runs a step twice, and names the first thing that does not repeat.
        The exit status is 1 if it has found a difference, and 0 if there is none.

        Args:
            a: A run's folder or URL, or a file from `lockstep replay --trace`. It is left as it is.
            b: Another one.
            command_a: The command that trained A, in quotes. A built-in recipe needs none.
            command_b: The one that trained B. A command after -- serves for both.
            step: The step to look into. Unset, it is the first that differs, or for one run, one after a checkpoint.
            data: Where a built-in recipe's data is now, if it has moved.
        """
        if b is None and command_b is not None:
            raise InputError("--command-b is for a second run. Give that run too, or use --command-a.")
        first = self._subject(a, command_a, "--command-a", data)
        if b is None:
            answer = search.within(first, step)
        else:
            second = self._subject(b, command_b, "--command-b", data)
            answer = search.between(first, second, step, lambda line: print(printable(line), flush=True))
        print(_describe(answer))
        return int(answer.differs)

    def _subject(self, path: Path, typed: str | None, flag: str, data: Path | None) -> search.Subject:
        source = trace.read(path) if path.is_file() else Run(path)
        if typed is not None and isinstance(source, trace.Trace):
            raise InputError(f"{path} is a trace, so nothing is run for it. Leave out {flag}.")
        command = self.command if typed is None else _words(typed, flag)
        rerunning.refuse_with_command(command, data=data)

        def check(plan: replay.Plan) -> None:
            if Replayer(plan.run, command).obstacle:
                recorded = shlex.join(advice.command_to_rerun(rerunning.recorded_command(plan.run)))
                raise rerunning.needs_command(plan.run, f"{flag} {shlex.quote(recorded)}")

        def make_trace(plan: replay.Plan, repeats: int) -> trace.Trace:
            check(plan)
            print(printable(f"Replaying step {plan.step} of {plan.run.location} from {plan.origin}."), flush=True)
            with rerunning.following(plan, "tracing") as show_progress:
                return replay.trace(plan, Replayer(plan.run, command, None, data, show_progress), repeats)

        name = str(source.location if isinstance(source, Run) else path)
        return search.Subject(name, source, check, make_trace)


def main(argv: list[str]) -> int:
    return rerunning.run(lambda command: _Command(command).why, argv, "lockstep why")


def _words(command: str, flag: str) -> list[str]:
    """Split a command as a shell would. No shell runs it, but it may begin with NAME=value."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"{flag} cannot be split into words: {error}.") from None
    return ["env", *words] if re.match(r"\w+=", words[0]) else words


def _describe(answer: search.Answer) -> str:
    lines = []
    sentences = answer.sentences
    if answer.explanation is not None:
        headline, rows, causes = answer.explanation
        rows = {label: text for label, text in rows.items() if text and text != "none"}
        width = max(map(len, rows))
        lines += ["", headline, ""]
        for label, text in rows.items():
            for number, line in enumerate(text.split("\n", 1)):
                lines.append(f"  {'' if number else label:<{width}}  {printable(line)}")
        lines.append("")
        sentences = [*causes, *sentences]
    return "\n".join([*lines, *map(printable, sentences)])

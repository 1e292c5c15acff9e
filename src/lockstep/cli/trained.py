"""What `eval`, `predict` and `sample` share: each opens a run, rebuilds its recipe and calls one method of it."""

import dataclasses
import functools
import itertools
import os
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import lockstep
from lockstep import locations
from lockstep.cli.parsing import recipes
from lockstep.cli.parsing.arguments import call, is_flag, read, require, value_of, wants_help
from lockstep.cli.parsing.help import page, usage
from lockstep.cli.parsing.options import Option, description_of, documented, options_of
from lockstep.config import Config
from lockstep.errors import InputError
from lockstep.run.reader import Run

_RUN = Option("run", Path, positional=True, help="The run's folder.")


@dataclass(frozen=True)
class Setup:
    recipe: str | None = None
    """Your own recipe, as file.py:Name. Lockstep never runs code that only a run folder names."""
    nproc: int = 1
    """Processes on this machine."""
    device: Literal["auto", "cpu", "cuda"] | None = None
    """Unset: the CPU if the run was told to use it, else auto."""
    threads: int | None = None
    """CPU threads for each process. Unset, as in training."""
    micro_batch_size: int | None = None
    """Examples in one forward pass. Unset, as in training."""

    def __post_init__(self) -> None:
        for name in ("nproc", "threads", "micro_batch_size"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise InputError(f"{name} is {getattr(self, name)}. Give 1 or more.")

    def applied_to(self, config: Config) -> Config:
        micro = self.micro_batch_size or config.micro_batch_size or config.batch_size
        return dataclasses.replace(
            config,
            device=self.device or ("cpu" if config.device == "cpu" else "auto"),
            threads=self.threads or config.threads,
            micro_batch_size=micro,
            batch_size=max(config.batch_size // micro, 1) * micro,
            backend="auto",
            init_from=None,
        )


@dataclass(frozen=True)
class Command:
    name: str
    method: str
    about: str
    parallel: bool = True
    fallback: Callable[..., Any] | None = None
    """Stands in, with the recipe as its first argument, for a method that the recipe lacks."""

    def main(self, argv: list[str]) -> int:
        prog = f"lockstep {self.name}"
        path = _run_word(argv)
        if path is None and not wants_help(argv):
            raise InputError(f"Name a run's folder first, as in `{prog} runs/digits`.")
        if path is None:
            more = f"`{prog} RUN --help` adds the arguments of that run's recipe."
            sections = {"arguments": [_RUN], "options": documented(self._common([]), Setup)}
            print(page(f"{prog} RUN [arguments] [options]", f"{self.about}\n\n{more}", sections))
            return 0

        run = Run(path)
        method = self._method_of(run, value_of("--recipe", argv))
        method_options = options_of(method, skip=1)
        options = [_RUN, *method_options, *self._common(method_options)]
        if wants_help(argv):
            print(self._page(usage(prog, options), method, method_options))
            return 0
        values = read(options, argv, prog)
        require(options, values, usage(prog, options))
        if locations.parse(values["run"]) != run.location:
            raise InputError(f"Both {values['run']} and {path} could be RUN. Put the run right after `{prog}`.")
        setup = Setup(**{option.name: values[option.name] for option in self._common([]) if option.name in values})
        run.config = setup.applied_to(run.config)
        work = functools.partial(self._call, run, setup.recipe, values)
        if self.parallel:
            lockstep.launch(work, setup.nproc)
        else:
            work()
        return 0

    def _call(self, run: Run, named: str | None, values: dict[str, Any]) -> None:
        # A rank that was not forked has yet to import the user's file, so each finds the method for itself.
        method = self._method_of(run, named)
        call(method, options_of(method, skip=1), values, run)

    def _common(self, method_options: list[Option]) -> list[Option]:
        left_out = {option.name for option in method_options} | (set() if self.parallel else {"nproc"})
        return [option for option in options_of(Setup) if option.name not in left_out]

    def _page(self, usage_line: str, method: Callable[..., Any], method_options: list[Option]) -> str:
        described = documented(method_options, method)
        sections = {
            "arguments": [_RUN, *(option for option in described if option.positional)],
            "the recipe": [option for option in described if not option.positional],
            "options": documented(self._common(method_options), Setup),
        }
        return page(usage_line, description_of(method) or self.about, sections)

    def _method_of(self, run: Run, named: str | None) -> Callable[..., Any]:
        recipe = recipes.of_run(run, named)
        method = getattr(recipe, self.method, None)
        if callable(method):
            return method
        if self.fallback is not None:
            return types.MethodType(self.fallback, recipe)
        others = [f"`lockstep {name}`" for name in ("predict", "sample") if hasattr(recipe, name)]
        raise InputError(
            f"{run.location} comes from the recipe {recipes.short_name(run.recipe or '')}, which has no "
            f"`{self.method}` method. Its runs work with {', '.join(['`lockstep eval`', *others])} and "
            "`lockstep export`."
        )


def _run_word(argv: list[str]) -> str | None:
    """Return the word that names the run, if there is one.

    RUN must be found before its recipe's flags are known, so a word after a flag counts only if it is a run.
    """
    pairs = [(before, word) for before, word in itertools.pairwise(["", *argv]) if not is_flag(word)]
    free = [word for before, word in pairs if not is_flag(before) or "=" in before or wants_help([before])]
    runs = [word for _, word in pairs if os.path.exists(os.path.join(word, "run.json"))]
    if free and (free[0] == argv[0] or free[0] in runs):
        return free[0]
    return next(iter(runs + free), None)

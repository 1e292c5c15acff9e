"""Reads a command line into values, with argparse doing the matching."""

import argparse
import itertools
import shlex
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from lockstep.cli.parsing import params
from lockstep.cli.parsing.help import page, usage
from lockstep.cli.parsing.hints import hint
from lockstep.cli.parsing.options import REQUIRED, Option, description_of, documented, options_of
from lockstep.cli.parsing.values import (
    SWITCH_WORDS,
    alternatives,
    convert,
    has_fixed_length,
    is_mapping,
    is_sequence,
    is_switch,
)
from lockstep.errors import InputError

Result = TypeVar("Result")


def parse(target: Callable[..., Result], argv: list[str], prog: str) -> Result:
    """Call a function, or build a dataclass, with the arguments in `argv`."""
    options = options_of(target)
    if wants_help(argv):
        described = documented(options, target)
        sections = {
            "arguments": [option for option in described if option.positional],
            "options": [option for option in described if not option.positional],
        }
        print(page(usage(prog, options), description_of(target), sections))
        raise SystemExit(0)
    values = read(options, argv, prog)
    require(options, values, usage(prog, options))
    return call(target, options, values)


def wants_help(argv: list[str]) -> bool:
    return not {"--help", "-h"}.isdisjoint(_before_dashes(argv))


def read(options: list[Option], argv: list[str], prog: str) -> dict[str, Any]:
    """Return the values that `argv` gives, by name.

    Defaults are left out, so that the caller can tell what was typed.
    """
    parser = _Parser(prog, add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    flags = {option.label: option for option in options if not option.positional}
    for label, option in flags.items():
        parser.add_argument(label, dest=option.name, action="append", nargs="*" if is_sequence(option.kind) else None)
    end = len(_before_dashes(argv))
    namespace, words = parser.parse_known_args(_regular(argv[:end], flags, len(flags) < len(options), prog))
    positionals = _positionals(options, words + argv[end + 1 :], prog)
    given = vars(namespace) | {name: [value] for name, value in positionals.items()}
    return {option.name: _combined(option, given[option.name]) for option in options if option.name in given}


def require(options: list[Option], values: Collection[str], usage_line: str) -> None:
    missing = [option.label for option in options if option.default is REQUIRED and option.name not in values]
    if missing:
        raise InputError(f"{' and '.join(missing)} must be given. Usage: {usage_line}")


def call(target: Callable[..., Result], options: list[Option], values: dict[str, Any], *first: Any) -> Result:
    positional = [values.get(option.name, option.default) for option in options if option.positional]
    named = {option.name: values[option.name] for option in options if not option.positional and option.name in values}
    return target(*first, *positional, **named)


def split_flag(word: str) -> tuple[str, str | None]:
    """Split a flag from its value: `--batch_size=8` gives `("--batch-size", "8")`."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-"), value if equals else None


def value_of(flag: str, argv: list[str]) -> str | None:
    """Return the value that `read` will give one flag, for when the others are not yet known.

    `read` warns of a repeat.
    """
    found = None
    for word, following in itertools.pairwise([*_before_dashes(argv), "--help"]):
        name, value = split_flag(word)
        if name == flag:
            found = value or (None if is_flag(following) else following)
    return found


def is_flag(word: str) -> bool:
    """Return whether a word is a flag. `-1e-3`, `-` and `-- a sentence` are values."""
    name = word.partition("=")[0]
    return name.startswith("-") and name.lstrip("-")[:1].isalpha() and " " not in name


def warn(message: str) -> None:
    """Print a warning on one rank only, as under srun or torchrun every rank reads the same command line."""
    from lockstep.cluster import environment

    if environment.here().rank == 0:
        print(f"Warning: {message}", file=sys.stderr)


def _before_dashes(argv: list[str]) -> list[str]:
    return argv[: argv.index("--")] if "--" in argv else argv


def _combined(option: Option, givens: list[Any]) -> Any:
    """Return the value of a flag from all its occurrences: a list or a dict takes all, and anything else the last."""
    if is_mapping(option.kind):
        return params.from_words(givens, option.label)
    if is_sequence(option.kind):
        try:
            return convert([word for words in givens for word in words], option.kind, option.label)
        except InputError:
            if not has_fixed_length(option.kind):
                raise
    value = convert(givens[-1], option.kind, option.label)
    if not all(_means(given, option, value) for given in givens):
        *ignored, last = (shlex.join(given if isinstance(given, list) else [given]) for given in givens)
        warn(f"{option.label} is given more than once. Using {last}, and ignoring {', '.join(ignored)}.")
    return value


def _means(given: Any, option: Option, value: Any) -> bool:
    try:
        return convert(given, option.kind, option.label) == value
    except InputError:
        return False


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _regular(argv: list[str], flags: dict[str, Option], expects_word: bool, prog: str) -> list[str]:
    """Return every flag spelled with dashes, and every single value joined to its flag, as in `--drop-last=false`."""
    words = []
    rest = list(argv)
    while rest:
        word = rest.pop(0)
        if not is_flag(word):
            words.append(word)
            expects_word = False
            continue
        name, value = split_flag(word)
        negated = f"--{name.removeprefix('--no-')}"
        if name not in flags and value is None and negated in flags and is_switch(flags[negated].kind):
            name = negated
            value = "false"
        if name not in flags:
            raise InputError(_unknown(word, flags, prog))
        kind = flags[name].kind
        if value is None and is_switch(kind):
            value = rest.pop(0) if rest and rest[0].lower() in (*SWITCH_WORDS, "none") else "true"
        elif value is None and not _takes_several(kind, expects_word):
            if not rest or is_flag(rest[0]):
                raise InputError(f"{name} needs a value. See `{prog} --help`.")
            value = rest.pop(0)
        words.append(name if value is None else f"{name}={value}")
        while is_mapping(kind) and rest and not is_flag(rest[0]) and params.is_entry(rest[0]):
            words.append(f"{name}={rest.pop(0)}")
    return words


def _takes_several(kind: Any, expects_word: bool) -> bool:
    """Return whether a flag takes several words at once.

    A flag that may be one path or several takes one each time, as long as the next word may be the recipe.
    """
    return is_sequence(kind) and not (expects_word and Path in alternatives(kind))


def _unknown(word: str, flags: dict[str, Option], prog: str) -> str:
    name, _ = split_flag(word)
    negations = [f"--no-{label[2:]}" for label, option in flags.items() if is_switch(option.kind)]
    if name in negations:
        return f"{name} takes no value. Write it alone."
    known = [*flags, *(negations if name.startswith("--no") else ()), "--help"]
    advice = hint(name, known) or f"See `{prog} --help`."
    return f"`{prog}` has no option {word.partition('=')[0]}. {advice}"


def _positionals(options: list[Option], words: list[str], prog: str) -> dict[str, Any]:
    slots = [option for option in options if option.positional]
    given: dict[str, Any] = {}
    for number, option in enumerate(slots, start=1):
        if words and is_sequence(option.kind):
            count = max(len(words) - (len(slots) - number), 1)
            given[option.name] = words[:count]
            words = words[count:]
        elif words:
            given[option.name] = words[0]
            words = words[1:]
    if words:
        name, value = split_flag(f"--{words[0]}")
        is_setting = any(option.label == name for option in options)
        advice = f"Did you mean {name} {value or ''}".rstrip() + "?" if is_setting else f"See `{prog} --help`."
        raise InputError(f"`{prog}` did not expect {words[0]!r}. {advice}")
    return given

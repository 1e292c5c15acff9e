"""Reads a command line into values, with argparse doing the matching."""

import argparse
import difflib
import itertools
from collections.abc import Callable, Collection
from typing import Any, NoReturn, TypeVar

from lockstep.cli.parsing.help import page, usage
from lockstep.cli.parsing.options import REQUIRED, Option, description_of, documented, options_of
from lockstep.cli.parsing.values import SWITCH_WORDS, convert, is_sequence, is_switch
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
    flags = argv[: argv.index("--")] if "--" in argv else argv
    return "--help" in flags or "-h" in flags


def read(options: list[Option], argv: list[str], prog: str) -> dict[str, Any]:
    """The values that `argv` gives, by name. Defaults are left out, so that the caller can tell what was typed."""
    parser = _Parser(prog, add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    flags = {option.label: option for option in options if not option.positional}
    for label, option in flags.items():
        if is_sequence(option.kind):
            parser.add_argument(label, dest=option.name, nargs="*", action="extend")
        else:
            parser.add_argument(label, dest=option.name)
    end = argv.index("--") if "--" in argv else len(argv)
    namespace, words = parser.parse_known_args(_regular(argv[:end], flags, prog))
    given = vars(namespace) | _positionals(options, words + argv[end + 1 :], prog)
    return {o.name: convert(given[o.name], o.kind, o.label) for o in options if o.name in given}


def require(options: list[Option], values: Collection[str], usage_line: str) -> None:
    missing = [option.label for option in options if option.default is REQUIRED and option.name not in values]
    if missing:
        raise InputError(f"{' and '.join(missing)} must be given. Usage: {usage_line}")


def call(target: Callable[..., Result], options: list[Option], values: dict[str, Any], *first: Any) -> Result:
    positional = [values.get(option.name, option.default) for option in options if option.positional]
    named = {option.name: values[option.name] for option in options if not option.positional and option.name in values}
    return target(*first, *positional, **named)


def split_flag(word: str) -> tuple[str, str | None]:
    """`--batch_size=8` as `("--batch-size", "8")`."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-"), value if equals else None


def value_of(flag: str, argv: list[str]) -> str | None:
    """The last value of one flag, for when the others are not yet known."""
    found = None
    for word, following in itertools.pairwise([*argv, "--help"]):
        name, value = split_flag(word)
        if name == flag:
            found = value or (None if is_flag(following) else following)
    return found


def is_flag(word: str) -> bool:
    """False for `-1e-3`, `-` and `-- a sentence`, which are values."""
    name = word.partition("=")[0]
    return name.startswith("-") and name.lstrip("-")[:1].isalpha() and " " not in name


def nearest(name: str, names: Collection[str]) -> str | None:
    """The name that `name` was most likely meant to be."""
    bare = {known.lstrip("-"): known for known in names}
    word = name.lstrip("-").lower()
    word = next((known for known in _SYNONYMS.get(word.replace("_", "-"), ()) if known in bare), word)
    close = difflib.get_close_matches(word, bare, n=1, cutoff=0.75)
    close = close or [known for known in bare if len(word) > 2 and known.startswith(word)]
    close = close or difflib.get_close_matches(word, bare, n=1)
    return bare[close[0]] if close else None


# What other trainers call the same thing, where the spelling alone would point elsewhere.
_SYNONYMS = {
    "learning-rate": ("lr",),
    "gpus": ("nproc",),
    "devices": ("nproc",),
    "nproc-per-node": ("nproc",),
    "output": ("out", "run-dir", "run_dir"),
    "output-dir": ("out", "run-dir", "run_dir"),
    "out": ("run-dir", "run_dir"),
    "o": ("out",),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _regular(argv: list[str], flags: dict[str, Option], prog: str) -> list[str]:
    """Every flag spelled with dashes, and every single value joined to its flag, as in `--drop-last=false`."""
    words, rest = [], list(argv)
    while rest:
        word = rest.pop(0)
        if not is_flag(word):
            words.append(word)
            continue
        name, value = split_flag(word)
        negated = f"--{name.removeprefix('--no-')}"
        if name not in flags and value is None and negated in flags and is_switch(flags[negated].kind):
            name, value = negated, "false"
        if name not in flags:
            raise InputError(_unknown(word, flags, prog))
        kind = flags[name].kind
        if value is None and is_switch(kind):
            value = rest.pop(0) if rest and rest[0].lower() in (*SWITCH_WORDS, "none") else "true"
        elif value is None and not is_sequence(kind):
            if not rest or is_flag(rest[0]):
                raise InputError(f"{name} needs a value. See `{prog} --help`.")
            value = rest.pop(0)
        words.append(name if value is None else f"{name}={value}")
    return words


def _unknown(word: str, flags: dict[str, Option], prog: str) -> str:
    name, _ = split_flag(word)
    negations = [f"--no-{label[2:]}" for label, option in flags.items() if is_switch(option.kind)]
    if name in negations:
        return f"{name} takes no value. Write it alone."
    guess = nearest(name, [*flags, *(negations if name.startswith("--no") else ()), "--help"])
    advice = f"Did you mean {guess}?" if guess else f"See `{prog} --help`."
    return f"`{prog}` has no option {word.partition('=')[0]}. {advice}"


def _positionals(options: list[Option], words: list[str], prog: str) -> dict[str, Any]:
    slots = [option for option in options if option.positional]
    given: dict[str, Any] = {}
    for number, option in enumerate(slots, start=1):
        if words and is_sequence(option.kind):
            count = max(len(words) - (len(slots) - number), 1)
            given[option.name], words = words[:count], words[count:]
        elif words:
            given[option.name], words = words[0], words[1:]
    if words:
        name, value = split_flag(f"--{words[0]}")
        is_setting = any(option.label == name for option in options)
        advice = f"Did you mean {name} {value or ''}".rstrip() + "?" if is_setting else f"See `{prog} --help`."
        raise InputError(f"`{prog}` did not expect {words[0]!r}. {advice}")
    return given

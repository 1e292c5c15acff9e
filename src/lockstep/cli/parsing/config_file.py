"""Reads the file of `--config`: YAML or JSON that is flat, apart from its `params`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lockstep import locations
from lockstep.cli.parsing import params
from lockstep.cli.parsing.hints import hint
from lockstep.cli.parsing.options import Option
from lockstep.cli.parsing.values import convert, is_mapping
from lockstep.errors import InputError
from lockstep.run.remote import download
from lockstep.user_text import read_text

MAX_BYTES = 256 * 1024
_NULL = ("", "~", "null", "Null", "NULL")
# The blanks before and after a key, and before a comment. PyYAML takes only plain spaces there, even in JSON.
_LAYOUT = re.compile(r"""^[ \t]*(?:[\w"'-]+:[ \t\xa0])?[ \t]*|(?<![ \t])[ \t]+(?=#|$)""", re.MULTILINE)
_FLAT = "A config file is flat: write each setting at the start of a line, with one value or one list of values."


@dataclass(frozen=True)
class Entry:
    key: str
    """As it was typed."""
    value: Any
    """Text, None or a list of them. The setting's type gives it a meaning later. Params have theirs already."""
    place: str


def read_entries(path: Path) -> dict[str, Entry]:
    """Return the file's settings, by field name."""
    if path.is_dir():
        raise InputError(f"--config {path} is a folder. Give a file, such as {path / 'config.yaml'}.")
    text = read_text(download.as_file(locations.parse(path, "--config")), MAX_BYTES)
    return _entries(path, _LAYOUT.sub(lambda match: re.sub(r"\s", " ", match[0]), text))


def settings_from(entries: dict[str, Entry], options: list[Option]) -> dict[str, Any]:
    kinds = {option.name: option.kind for option in options}
    for name, entry in entries.items():
        if name not in kinds:
            advice = hint(name, kinds) or "The settings are the flags that --help lists."
            raise InputError(f"{entry.place}: there is no setting named {entry.key[:80]!r}. {advice}")
    return {name: _converted(entry, kinds[name]) for name, entry in entries.items()}


def _converted(entry: Entry, kind: Any) -> Any:
    return entry.value if is_mapping(kind) else convert(entry.value, kind, f"{entry.place}: {entry.key}")


def _documents(path: Path, text: str) -> list[yaml.Node]:
    """Parse a YAML file into nodes.

    They are not made Python values, because YAML would read 010 as 8 and 1e-3 as text.
    """
    try:
        return [node for node in yaml.compose_all(text, yaml.BaseLoader) if node.value]
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        raise InputError(
            f"{path}, line {(mark.line if mark else 0) + 1}: this is not YAML ({error.problem}). Write each setting "
            "on a line of its own, as `name: value`, and put text with special characters in single quotes."
        ) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. {_FLAT}") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise InputError(f"{path} holds characters that YAML does not allow. Save it as plain text.") from None


def _entries(path: Path, text: str) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for document in _documents(path, text):
        pairs = document.value if isinstance(document, yaml.MappingNode) else [(document, None)]
        for key, node in pairs:
            place = f"{path}, line {key.start_mark.line + 1}"
            if node is None or not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{place}: write each setting as `name: value`, with a space after the colon.")
            name = key.value.strip().lstrip("-").replace("-", "_")
            read = params.from_node if name == "params" else _value
            entry = Entry(key.value, read(node, f"{place}: {key.value}"), place)
            first = entries.setdefault(name, entry)
            if first.value != entry.value:
                line = first.place.rpartition(", ")[2]
                raise InputError(f"{place}: {key.value} was already set on {line}. Remove one of them.")
    return entries


def _value(node: yaml.Node, name: str, in_list: bool = False) -> Any:
    if not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|null|seq|map)", node.tag):
        raise InputError(f"{name} has the tag {node.tag}. Give a plain value.")
    if isinstance(node, yaml.SequenceNode) and not in_list:
        return [_value(item, name, in_list=True) for item in node.value]
    if not isinstance(node, yaml.ScalarNode):
        raise InputError(f"{name} is nested too deeply. {_FLAT}")
    return None if node.style is None and node.value in _NULL else node.value

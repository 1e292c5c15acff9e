"""Reads the file of `--config`: flat YAML (or JSON), as people and their editors write it."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lockstep.cli.parsing.arguments import nearest
from lockstep.cli.parsing.options import Option
from lockstep.cli.parsing.values import convert
from lockstep.errors import InputError

MAX_BYTES = 256 * 1024
_NULL = ("", "~", "null", "Null", "NULL")


@dataclass(frozen=True)
class Entry:
    key: str
    """As it was typed."""
    value: Any
    """Text, None or a list of them. The setting's type gives it a meaning later."""
    place: str


def read_entries(path: Path) -> dict[str, Entry]:
    """The file's settings, by field name."""
    text = _decoded(path)
    try:
        return _parsed(path, text)
    except InputError:
        if _untabbed(text) == text:
            raise
    return _parsed(path, _untabbed(text))


def _parsed(path: Path, text: str) -> dict[str, Entry]:
    try:
        return _Reader(path, yaml.parse(text, yaml.BaseLoader)).entries()
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        line = (mark.line if mark else 0) + 1
        raise InputError(
            f"{path}, line {line}: this is not YAML ({error.problem}). Write each setting on a line of its own, "
            "as `name: value`, and put text with special characters in single quotes."
        ) from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError):
        raise InputError(f"{path} holds characters that YAML does not allow. Save it as plain text.") from None


def settings_from(entries: dict[str, Entry], options: list[Option]) -> dict[str, Any]:
    kinds = {option.name: option.kind for option in options}
    for name, entry in entries.items():
        if name not in kinds:
            guess = nearest(name, kinds)
            advice = f"Did you mean {guess}?" if guess else "The settings are the flags that --help lists."
            raise InputError(f"{entry.place}: there is no setting named {entry.key[:80]!r}. {advice}")
    return {name: convert(entry.value, kinds[name], f"{entry.place}: {entry.key}") for name, entry in entries.items()}


def _decoded(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except IsADirectoryError:
        raise InputError(f"--config {path} is a folder. Give a file, such as {path / 'config.yaml'}.") from None
    except OSError as error:
        raise InputError(f"The config file {path} cannot be read: {error.strerror}. Check the path.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 1024} KiB for a config file. Check the path.")
    try:
        return content.decode(_encoding(content)).lstrip("\ufeff")
    except UnicodeDecodeError:
        pass
    # An old Windows editor's accents do no harm in a comment. In a value, they would need a guess at the code page.
    lines = [re.sub(rb"(^|\s)#[^'\"]*$|^\s*#.*", b"", line) for line in content.splitlines()]
    for number, line in enumerate(lines, start=1):
        if "\ufffd" in line.decode(errors="replace"):
            raise InputError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
    return b"\n".join(lines).decode("utf-8-sig")


def _encoding(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return {0: "utf-16-be", 1: "utf-16-le"}.get(content.find(0), "utf-8")


def _untabbed(text: str) -> str:
    """Tabs and no-break spaces as plain spaces, outside quotes. PyYAML refuses them where people put them."""
    quoted_or_blank = r"""((?<![^\s\[{,:])(?:"(?:[^"\\\n]|\\.)*"|'[^'\n]*'))|[\t\xa0]"""
    return re.sub(quoted_or_blank, lambda match: match[1] or " ", text)


class _Reader:
    """Walks the parser's events. No object is built from a tag and nothing nests, so no file can blow up."""

    def __init__(self, path: Path, events: Iterator[yaml.Event]) -> None:
        self.path = path
        self.events = events
        self.anchors: dict[str, Any] = {}

    def entries(self) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for event in self.events:
            if isinstance(event, yaml.MappingStartEvent):
                self._read_mapping(entries)
            elif isinstance(event, yaml.NodeEvent) and getattr(event, "value", None) != "":
                raise InputError(
                    f"{self._place(event)}: write each setting as `name: value`, with a space after the colon."
                )
        return entries

    def _read_mapping(self, entries: dict[str, Entry]) -> None:
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            place = self._place(event)
            if not isinstance(event, yaml.ScalarEvent):
                raise InputError(f"{place}: a setting's name must be a word, as in `batch_size: 64`.")
            name = event.value.strip().lstrip("-").replace("-", "_")
            if name in entries:
                first = entries[name].place.rpartition(", ")[2]
                raise InputError(f"{place}: {event.value} was already set on {first}. Remove one of them.")
            entries[name] = Entry(event.value, self._value(next(self.events), event.value), place)

    def _value(self, event: Any, key: str, in_list: bool = False) -> Any:
        value: Any
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise InputError(f"{self._place(event)}: *{event.anchor} names no anchor. If it is text, quote it.")
            value = self.anchors[event.anchor]
        elif event.tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|null|seq|map)", event.tag):
            raise InputError(f"{self._place(event)}: {key} has the tag {event.tag}. Give a plain value.")
        elif isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event, key)
        elif isinstance(event, yaml.SequenceStartEvent) and not in_list:
            value = []
            while not isinstance(item := next(self.events), yaml.SequenceEndEvent):
                value.append(self._value(item, key, in_list=True))
        else:
            raise self._too_deep(event, key)
        if in_list and isinstance(value, list):
            raise self._too_deep(event, key)
        if event.anchor:
            self.anchors[event.anchor] = value
        return value

    def _scalar(self, event: yaml.ScalarEvent, key: str) -> str | None:
        if event.style is not None:
            return event.value
        return None if event.value in _NULL else event.value

    def _too_deep(self, event: yaml.Event, key: str) -> InputError:
        return InputError(
            f"{self._place(event)}: {key} is nested too deeply. A config file is flat: "
            "write each setting at the start of a line, with one value or one list of values."
        )

    def _place(self, event: Any) -> str:
        return f"{self.path}, line {event.start_mark.line + 1}"

"""Lays out a command's help page."""

import json
import shutil
import textwrap
from collections.abc import Mapping

from lockstep.cli.parsing.options import REQUIRED, Option
from lockstep.cli.parsing.values import as_text, is_mapping, is_sequence, is_switch, placeholder

_COLUMN = 32
_WIDEST = 120


def usage(prog: str, options: list[Option]) -> str:
    words = [prog]
    for option in sorted(options, key=lambda option: not option.positional):
        if option.default is REQUIRED:
            words.append(_spelling(option))
        elif option.positional:
            words.append(f"[{_spelling(option)}]")
    return " ".join([*words, "[options]"])


def page(usage_line: str, description: str, sections: Mapping[str, list[Option]], closing: str = "") -> str:
    width = min(max(shutil.get_terminal_size((_WIDEST, 0)).columns, 2 * _COLUMN), _WIDEST)
    parts = [f"usage: {usage_line}", _reflowed(description, width)]
    for title, options in sections.items():
        if options:
            parts.append("\n".join([f"{title}:", *(_entry(option, width) for option in options)]))
    return "\n\n".join(part for part in [*parts, _reflowed(closing, width)] if part)


def _reflowed(text: str, width: int) -> str:
    # A paragraph with indented lines is a list or an example, and keeps its layout.
    paragraphs = text.split("\n\n")
    return "\n\n".join(part if "\n " in f"\n{part}" else _fill(part, width) for part in paragraphs)


def _entry(option: Option, width: int) -> str:
    head = f"  {_spelling(option)}"
    text = _fill(f"{option.help} {_default(option)}".strip(), width, " " * _COLUMN)
    if len(head) + 2 > _COLUMN and text:
        return f"{head}\n{text}"
    return head + text[len(head) :]


def _fill(text: str, width: int, indent: str = "") -> str:
    return textwrap.fill(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


def _spelling(option: Option) -> str:
    if option.positional:
        return option.label + (" ..." if is_sequence(option.kind) else "")
    if is_switch(option.kind):
        return option.label if option.default is False else f"--[no-]{option.label[2:]}"
    return f"{option.label} {placeholder(option.kind)}"


def _default(option: Option) -> str:
    if option.default is REQUIRED:
        return "" if option.positional else "[required]"
    if is_switch(option.kind):
        return "[on]" if option.default else ""
    if is_mapping(option.kind):
        return f"[{json.dumps(option.default, default=str)}]" if option.default else ""
    text = as_text(option.default)
    return f"[{' '.join(text) if isinstance(text, list) else text}]" if text else ""

"""Writes the table of Config's fields in reference.md from the code. Run it with `make docs`."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

from lockstep import Config
from lockstep.cli.parsing.options import documented, options_of

PAGE = Path(__file__).with_name("reference.md")


def table() -> str:
    names = "|".join(field.name for field in dataclasses.fields(Config) if "_" in field.name)
    rows = ["| Field | Default | Meaning |", "|---|---|---|"]
    for option in documented(options_of(Config), Config):
        meaning = re.sub(rf"\b({names})\b", r"`\1`", option.help)
        if get_origin(option.kind) is Literal:
            meaning += f" One of {', '.join(f'`{choice}`' for choice in get_args(option.kind))}."
        default = json.dumps(option.default) if isinstance(option.default, str) else repr(option.default)
        rows.append(f"| `{option.name}` | `{default}` | {meaning} |")
    return "\n".join(rows) + "\n"


def updated(page: str) -> str:
    return re.sub(r"\| Field \| Default \| Meaning \|\n(\|.*\n)+", lambda _: table(), page, count=1)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))

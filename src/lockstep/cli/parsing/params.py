"""Reads `Config.params` from `--params NAME=VALUE ...`, or from its block in a config file."""

import re
from typing import Any

import yaml

from lockstep import params
from lockstep.errors import InputError

_FORM = "Write NAME=VALUE, as in --params width=64 act=gelu."
_MOST_VALUES = 100_000  # YAML's aliases let a small file stand for far more


def is_entry(word: str) -> bool:
    """Return whether a word after `--params` belongs to it."""
    return "=" in word or word.startswith("{")


def from_words(words: list[str], label: str) -> dict[str, Any]:
    """Return the params that these words give. Each is `NAME=VALUE`, or a whole dict in JSON or YAML."""
    values: dict[str, Any] = {}
    for word in words:
        if word.startswith("{"):
            values |= from_node(_composed(word, label), label)
            continue
        name, equals, text = word.partition("=")
        if not name or not equals:
            raise InputError(f"{label} cannot take {word[:80]!r}. {_FORM}")
        if text.startswith(("[", "{", "'", '"')):
            values[name] = _value(_composed(text, f"{label} {name}"), f"{label} {name}", [])
        elif re.search(r",\s*[\w.]+=", text):
            raise InputError(f"{label} {name} seems to hold several params. {_FORM} If it is one text, quote it.")
        else:
            values[name] = params.from_text(text)
    return values


def from_node(node: yaml.Node, label: str) -> dict[str, Any]:
    """Return the params in a piece of parsed YAML."""
    values = _value(node, label, [])
    if not isinstance(values, dict | None):
        raise InputError(f"{label} has no names. Write each as `name: value`, on an indented line of its own.")
    return values or {}


def _composed(text: str, label: str) -> yaml.Node:
    try:
        node = yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError):
        raise InputError(f"{label} cannot be {text[:80]!r}. Close each bracket and quote, as in [1,2].") from None
    assert node is not None, "the text begins with a bracket or a quote"
    return node


def _value(node: yaml.Node, label: str, visited: list[yaml.Node], depth: int = 0) -> Any:
    visited.append(node)
    if len(visited) > _MOST_VALUES or depth > params.DEEPEST:
        raise InputError(f"{label} is too large, or nested too deeply. Give plain values.")
    if node.tag not in ("tag:yaml.org,2002:str", "tag:yaml.org,2002:seq", "tag:yaml.org,2002:map"):
        raise InputError(f"{label} has the tag {node.tag}. Give a plain value.")
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else params.from_text(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, label, visited, depth + 1) for item in node.value]
    values = {}
    for key, item in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.value in values:
            raise InputError(f"{label} has a name twice, or one that is no text. Give each value a name of its own.")
        values[key.value] = _value(item, label, visited, depth + 1)
    return values

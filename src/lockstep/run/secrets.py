"""Keeping passwords and access tokens out of a run folder, as people share those. This module does not import torch."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

HIDDEN = "<hidden>"

_PASSWORDS = {"password", "passwd", "passphrase", "secret", "credential", "credentials", "apikey"}
# A token may be a tokenizer's, and a key a dict's. After one of these words, neither is.
_QUALIFIERS = {
    *("api", "auth", "access", "bearer", "refresh", "secret", "private", "license", "account"),
    *("hf", "hub", "huggingface", "wandb", "mlflow", "comet", "neptune", "openai", "github", "aws", "s3", "slack"),
}
_LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w.+/=:~-]{20,}")
# These need no name: the tokens of well-known services, and a URL's password or signature.
_SECRET_PATTERNS = re.compile(
    r"\b(?:hf_[A-Za-z]{30,}|sk-[\w-]{32,}|gh[opsu]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|xox[abp]-[\w-]{20,})"
    r"|(?P<before>://[^\s/:@]*:)[^\s/@]+(?=@)"
    r"|(?P<query>[?&][\w-]*(?i:token|signature|sig|api_?key|password|secret)=)[^\s&'\"]+"
)
_IN_ENVIRONMENT = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SHORTEST = 6  # a shorter secret would also be found inside ordinary words and numbers

_from_settings: set[str] = set()


def is_secret(name: str, value: str) -> bool:
    """Return whether a flag or a field holds a secret, going by the last words of its name and by its value."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*", name)]
    last = words[-1] if words else ""
    qualifier = words[-2] if len(words) > 1 else ""
    if last in _PASSWORDS or words == ["token"]:
        return True
    return last in ("token", "key", "auth") and (qualifier in _QUALIFIERS or bool(_LOOKS_RANDOM.fullmatch(value)))


def hide_in_command(words: Sequence[str]) -> list[str]:
    """Return a command line with `HIDDEN` in place of each secret."""
    result = list(words)
    for position, value in _secrets_in(words).items():
        result[position] = words[position].removesuffix(value) + HIDDEN
    return [hide(word) for word in result]


def leave_out(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that are not secret. From now on, `hide` knows the values of the others."""
    kept: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, str | None) and is_secret(str(name), value or ""):
            _from_settings.add(value or "")
        else:
            kept[name] = _without_secrets(value)
    return kept


def _without_secrets(value: Any) -> Any:
    if isinstance(value, Mapping):
        return leave_out(value)
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return hide(value) if isinstance(value, str) else value


def hide(text: str) -> str:
    """Return the text without this process's secrets, which may turn up in a traceback or in a printed line."""
    known = {*_secrets_in(sys.argv).values(), *_from_settings}
    known.update(os.environ.get(name, "") for name in _IN_ENVIRONMENT)
    for value in sorted(known, key=len, reverse=True):  # one secret may contain another
        if len(value) >= _SHORTEST:
            text = text.replace(value, HIDDEN)
    return _SECRET_PATTERNS.sub(lambda found: (found["before"] or found["query"] or "") + HIDDEN, text)


def _secrets_in(words: Sequence[str]) -> dict[int, str]:
    """Return each secret in `--name value`, `--name=value` or `name=value`, by the position of its word."""
    found = {}
    for position, word in enumerate(words):
        name, equals, value = word.partition("=")
        if equals and value and is_secret(name, value):
            found[position] = value
        previous = words[position - 1] if position else ""
        is_value_of_flag = previous.startswith("-") and "=" not in previous and not word.startswith("--")
        if is_value_of_flag and is_secret(previous, word):
            found[position] = word
    return found

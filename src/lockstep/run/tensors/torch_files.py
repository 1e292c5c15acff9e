"""Finding the state dict in a file that `torch.save` has written, without running pickled code."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from lockstep.errors import InputError
from lockstep.text import listed

_USUAL_PLACES = ((), ("state_dict",), ("model_state_dict",), ("model",))


def read(path: Path) -> dict[str, Any]:
    """Return the model's weights, which may lie beside an optimizer's state and other values."""
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # a script's flags, saved beside its weights
            content = torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception:
        raise InputError(
            f"{path} is damaged, or holds more than tensors, and Lockstep never runs pickled code. "
            "Save only the weights: torch.save(model.state_dict(), path)."
        ) from None

    by_place = dict(_state_dicts(content, ()))
    for place in _USUAL_PLACES:
        if place in by_place:
            return by_place[place]
    if len(by_place) == 1:
        return next(iter(by_place.values()))
    if by_place:
        places = listed(["".join(f"[{key!r}]" for key in place) for place in by_place], 6)
        raise InputError(
            f"{path} holds several state dicts: {places}. Save the one that you mean in a file of its own."
        )
    raise InputError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), path).")


def _state_dicts(content: Any, place: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Yield each state dict inside `content`, with the keys that lead to it."""
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if not isinstance(content, Mapping) or "param_groups" in content:  # an optimizer's state has tensors too
        return
    if content and all(torch.is_tensor(value) or str(key).endswith("_extra_state") for key, value in content.items()):
        if all(isinstance(key, str) for key in content):
            yield place, dict(content)
        return
    for key, value in content.items():
        yield from _state_dicts(value, (*place, key))

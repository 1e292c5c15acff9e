"""The module and the source line that an operator was called from, as Python's stack shows them."""

import linecache
import os
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Literal

import torch
from torch import nn

from lockstep.replay.trace import Place

_LOCKSTEP = Path(__file__).parents[1]
_TORCH = Path(torch.__file__).parent
# The stack is read up to these. Beyond them is the code that has started the training, or the backward pass.
_OUTERMOST = (_LOCKSTEP / "replay" / "tracing.py", _TORCH / "autograd" / "graph.py")
_MOST_LETTERS = 120


class Stack:
    def __init__(self, model: nn.Module) -> None:
        self._modules = {
            id(module): f"{path or 'the model itself'} ({type(module).__name__})"
            for path, module in model.named_modules()
        }

    def place(self) -> Place:
        """Return the innermost module of the model that is running, and the innermost line of the user's code."""
        module = ""
        source = ""
        library = ""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and not (module and source):
            code = frame.f_code
            author = _author(code.co_filename)
            if author == "outermost":
                break
            if not module and code.co_varnames[:1] == ("self",):
                module = self._modules.get(id(frame.f_locals.get("self")), "")
            if author == "user" and not source:
                source = line_of(code.co_filename, frame.f_lineno)
            elif author == "library" and not source and not library:
                library = line_of(code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return Place(module=module, source=source or library, library=library if source else "")


@cache
def line_of(file: str, number: int) -> str:
    """Return a text such as `train.py:12: x = self.norm(x)`."""
    path = Path(file)
    shown = path.relative_to(os.getcwd()) if path.is_relative_to(os.getcwd()) else path
    code = linecache.getline(file, number).strip()[:_MOST_LETTERS]
    return f"{shown}:{number}: {code}" if code else f"{shown}:{number}"


def is_machinery(file: str) -> bool:
    """Return whether a file belongs to Python, torch or Lockstep's core, where a user has nothing to look for."""
    return _author(file) in ("machinery", "outermost")


@cache
def _author(file: str) -> Literal["user", "library", "machinery", "outermost"]:
    path = Path(file)
    if path in _OUTERMOST:
        return "outermost"
    if path.is_relative_to(_LOCKSTEP):
        return "user" if path.is_relative_to(_LOCKSTEP / "recipes") else "machinery"
    if path.is_relative_to(_TORCH) or file.startswith("<frozen"):
        return "machinery"
    if {"site-packages", "dist-packages"} & set(path.parts):
        return "library"
    return "machinery" if path.is_relative_to(sysconfig.get_path("stdlib")) else "user"

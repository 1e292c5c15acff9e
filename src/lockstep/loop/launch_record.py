"""Describing a launch: its command, machine, versions and code."""

import inspect
import os
import platform
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lockstep.cluster.world import World
from lockstep.data.tensors import Tensors
from lockstep.run import files
from lockstep.version import __version__

_LIBRARIES = ("torch", "numpy", "torchvision", "timm", "PIL", "transformers", "diffusers")
_DECIDE_THE_BITS = ("torch", "cuda", "cudnn", "numpy")


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.backends.cpu.get_cpu_capability()})"


def versions(device: torch.device) -> dict[str, str]:
    found = {"lockstep": __version__, "python": platform.python_version()}
    found |= {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
    if device.type == "cuda":
        found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return found


def machine(device: torch.device) -> dict[str, str]:
    """What must be equal, besides the settings, for two launches to give the same bits."""
    known = versions(device)
    return {"device": describe_device(device)} | {name: known[name] for name in _DECIDE_THE_BITS if name in known}


def code_hashes(objects: Iterable[Any]) -> dict[str, str]:
    """The SHA-256 of each file that defines one of the objects, apart from torch's."""
    hashes: dict[str, str] = {}
    for thing in objects:
        thing = getattr(thing, "func", thing)  # a functools.partial
        with suppress(TypeError, OSError):
            path = Path(inspect.getfile(thing if inspect.isroutine(thing) or inspect.isclass(thing) else type(thing)))
            if not path.is_relative_to(Path(torch.__file__).parent) and type(thing) is not Tensors:
                digest = files.sha256(path)
                clashes = hashes.get(path.name, digest) != digest
                hashes[f"{path.parent.name}/{path.name}" if clashes else path.name] = digest
    return hashes


def describe(world: World, device: torch.device, step: int) -> dict[str, Any]:
    program = sys.argv[0] if sys.argv else ""
    is_ours = os.path.basename(program) == "lockstep" or program.endswith(os.path.join("lockstep", "__main__.py"))
    return {
        "time": round(time.time(), 3),
        "step": step,
        "command": ["lockstep" if is_ours else program, *sys.argv[1:]],
        "launcher": world.launcher,
        "keepers": list(world.placement.keepers),
        "world_size": world.size,
        "hosts": list(dict.fromkeys(world.hosts)),
        "device": describe_device(device),
        "versions": versions(device),
    }

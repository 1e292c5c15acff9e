"""Describing a launch: its command, machine, versions and code."""

import hashlib
import inspect
import os
import platform
import subprocess
import sys
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lockstep import compat
from lockstep.cluster import numerics, processes
from lockstep.cluster.world import World
from lockstep.data.tensors import Tensors
from lockstep.job import advice
from lockstep.job.differences import show
from lockstep.run import files
from lockstep.run.recipe_record import name_of
from lockstep.version import __version__

_LIBRARIES = ("torch", "numpy", "torchvision", "timm", "PIL", "transformers", "diffusers")
_DECIDE_THE_BITS = ("torch", "cuda", "cudnn", "numpy")
_CPU_VARIABLES = (
    *("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"),
    *("MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS"),
)
_GPU_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUBLAS_WORKSPACE_CONFIG")
_ROUNDING = "the checksum of the CPU's kernels"
_MULTIPROCESSORS = "multiprocessors"


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.backends.cpu.get_cpu_capability()})"


def versions(device: torch.device) -> dict[str, str]:
    """Return the versions of Python, Lockstep, CUDA, and the well-known libraries that the script has imported."""
    found = {"lockstep": __version__, "python": platform.python_version()}
    found |= {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
    if device.type == "cuda":
        found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return found


def machine(device: torch.device) -> dict[str, Any]:
    """Return what must be equal, besides the settings, for two ranks or two launches to give the same bits."""
    known_versions = versions(device)
    switches = numerics.read()
    found: dict[str, Any] = {"device": describe_device(device)}
    found |= {name: known_versions[name] for name in _DECIDE_THE_BITS if name in known_versions}
    if device.type == "cuda":
        found |= {name: os.environ.get(name) for name in _GPU_VARIABLES}
        found["cuBLAS's workspace"] = compat.cublas_workspace_bytes()
        found[_MULTIPROCESSORS] = torch.cuda.get_device_properties(device).multi_processor_count
        found["tf32"] = switches.pop("cuda.matmul.fp32_precision") == "tf32"
        found |= _starting_with("cu", switches)
    else:
        found |= {name: os.environ.get(name) for name in _CPU_VARIABLES}
        found |= _starting_with("mkldnn", switches)
        found[_ROUNDING] = _probe_cpu()
    return found


def machine_changes(old: dict[str, Any], new: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Return the name and both values of each fact that two machines have recorded, and that differs."""
    names = [name for name in old if name in new and old[name] != new[name]]
    # These two follow from the others, if there are any.
    causes = [name for name in names if name not in (_ROUNDING, _MULTIPROCESSORS)]
    return [(name, show(old[name]), show(new[name])) for name in causes or names]


def _starting_with(prefix: str, switches: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in switches.items() if name.startswith(prefix)}


def _probe_cpu() -> str:
    """Return a checksum of a product and a convolution. MKL chooses its kernels by the CPU's maker too."""
    images = torch.arange(2 * 8 * 48 * 48, dtype=torch.float32, device="cpu").view(2, 8, 48, 48) % 23 / 7
    product = images.view(192, 192) @ images.view(192, 192)
    convolved = torch.conv2d(images, images.flatten()[:576].view(8, 8, 3, 3))
    return f"{zlib.crc32(product.numpy().tobytes() + convolved.numpy().tobytes()):08x}"


def code_hashes(objects: Iterable[Any]) -> dict[str, str]:
    """Return the SHA-256 of each file that defines one of the objects, apart from torch's."""
    hashes: dict[str, str] = {}
    for thing in objects:
        thing = getattr(thing, "func", thing)  # a functools.partial
        definition = thing if inspect.isroutine(thing) or inspect.isclass(thing) else type(thing)
        with suppress(TypeError, OSError):  # it is built in, or its file is gone
            path = Path(inspect.getfile(definition))
            if not path.is_relative_to(Path(torch.__file__).parent) and type(thing) is not Tensors:
                digest = files.sha256(path)
                clashes = hashes.get(path.name, digest) != digest
                hashes[f"{path.parent.name}/{path.name}" if clashes else path.name] = digest
    return hashes


def git_state(recipe: Any) -> dict[str, Any] | None:
    """Return the commit of the user's code, and a hash of any changes to its tracked files. None outside git."""
    folder = _folder_of_the_code(recipe)
    if folder is None:
        return None

    def git(*words: str) -> bytes:
        # A file system monitor would be a process that outlives the job.
        command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *words]
        return subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=10
        ).stdout

    try:
        commit = git("rev-parse", "HEAD").decode().strip()
        changes = git("diff-index", "--patch", "HEAD")
    except (OSError, subprocess.SubprocessError):
        return None
    return {
        "commit": commit,
        "dirty": bool(changes),
        "changes": hashlib.sha256(changes).hexdigest() if changes else None,
    }


def _folder_of_the_code(recipe: Any) -> Path | None:
    """Return the folder of the user's recipe, script or notebook. A built-in recipe is part of a release."""
    file = name_of(recipe).rpartition(":")[0] if recipe else ""
    if not file and advice.command()[0] != "lockstep":
        file = getattr(sys.modules["__main__"], "__file__", "")
    if file:
        return Path(file).resolve().parent
    return Path.cwd() if processes.is_interactive() else None


def describe(world: World, device: torch.device, step: int) -> dict[str, Any]:
    """Return the facts about this launch that a row of launches.jsonl begins with."""
    return {
        "time": round(time.time(), 3),
        "step": step,
        "command": advice.command(),
        "launcher": world.launcher,
        "keepers": list(world.placement.keepers),
        "world_size": world.size,
        "hosts": list(dict.fromkeys(world.hosts)),
        "device": describe_device(device),
        "versions": versions(device),
        "tf32": numerics.read()["cuda.matmul.fp32_precision"] == "tf32",
    }

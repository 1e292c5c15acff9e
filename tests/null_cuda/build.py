"""Compile the library with g++, once for each version of its sources."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

SOURCES = sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".cpp", ".h"))


class UnavailableError(Exception):
    """This machine cannot build or use the null runtime."""


def library():
    """The path of libcuda.so.1. Its folder has it under NVML's name too."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in SOURCES)).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lockstep-null-cuda")
    headers, built = _header_folders(), cache / digest / "libcuda.so.1"
    if not built.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _compile(headers, Path(scratch, built.name))
            built.parent.mkdir(exist_ok=True)
            (Path(scratch) / "libnvidia-ml.so.1").symlink_to(built.name)
            # The library comes last and whole, as another process may be waiting for the same one.
            for name in ("libnvidia-ml.so.1", built.name):
                os.replace(Path(scratch, name), built.with_name(name))
    return built


def _header_folders():
    """CUDA's headers come with torch's wheel, but for the crt folder, which Triton has."""
    packages = Path(importlib.util.find_spec("torch").origin).parents[1]
    folders = [packages / "nvidia/cu13/include", packages / "triton/backends/nvidia/include"]
    if not (packages / "torch/lib/libtorch_cuda.so").exists() or not all(folder.is_dir() for folder in folders):
        raise UnavailableError("the null CUDA runtime needs torch's CUDA 13 wheel for Linux")
    return folders


def _compile(headers, target):
    if not shutil.which("g++"):
        raise UnavailableError("the null CUDA runtime needs g++")
    options = ["-std=c++20", "-O1", "-Wall", "-fPIC", "-shared", f"-Wl,-soname,{target.name}"]
    includes = [f"-isystem{folder}" for folder in headers]
    files = [path for path in SOURCES if path.suffix == ".cpp"]
    subprocess.run(["g++", *options, *includes, *files, "-o", target], check=True)

"""Time Lockstep beside a hand-written loop, Lightning and Accelerate, and measure what it costs by itself."""

import argparse
import math
import os
import re
import shutil
import sys
import tempfile
import traceback
from importlib.metadata import version
from pathlib import Path
from typing import Any

import null_cuda
import torch

from benchmarks import (
    batchnorm,
    checks,
    convolutions,
    exchange,
    host,
    jobs,
    operators,
    output,
    overheads,
    reading,
    sft,
    sharding,
    step_kinds,
    streams,
    why,
)
from benchmarks.measuring import DRY_RUN, Figure, cores, gpu_computes, isolated
from benchmarks.recipes import JOBS

OTHERS = overheads.PARTS | exchange.PARTS | step_kinds.PARTS | batchnorm.PARTS | checks.PARTS | reading.PARTS
OTHERS |= sharding.PARTS | why.PARTS | convolutions.PARTS
ON_A_GPU = {"streams": streams.measure, "operators": operators.measure_kernels, "models": operators.measure_models}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parts = [*JOBS, "host", "sft", "storage", *ON_A_GPU, *OTHERS]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; unset, all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--dry-run", action="store_true", help="go through the GPU's code on the null CUDA runtime")
    parser.add_argument("--repeats", type=int, help="rounds; unset, 3, or 1 in a dry run")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no round of a job that would end later")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="also run compiled; unset, on a GPU")
    parser.add_argument("--against", default=host.FIRST_RELEASE, metavar="COMMIT", help="for the part named host")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("LOCKSTEP_TEST_DATA"),
        help="holds mnist/ and cifar10*/; without them, random pixels stand in",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("runs/bench"), help="the folder for results.json and results.png"
    )
    options = parser.parse_args()
    unknown = set(options.parts) - set(parts)
    if unknown:
        parser.error(f"there is no part named {unknown.pop()}; choose from {', '.join(parts)}")
    if options.dry_run and not null_cuda.is_active():
        os.execve(sys.executable, sys.orig_argv, null_cuda.Machine().environment())
    on_gpu = options.device == "cuda"
    options.parts = options.parts or parts
    options.dry_run = on_gpu and not gpu_computes()
    options.repeats = options.repeats or (1 if options.dry_run else 3)
    options.compile = on_gpu and not options.dry_run if options.compile is None else options.compile
    return options


def describe_machine(device: str) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = f"{cores()} cores of {model[1] if model else 'a CPU'}"
    name = f"{isolated(torch.cuda.get_device_name)} and {cpu}" if device == "cuda" else cpu
    return {"device": name} | {package: version(package) for package in ("torch", "lightning", "accelerate")}


def run_part(part: str, options: argparse.Namespace, scratch: Path, raw: dict[str, Any]) -> list[Figure]:
    """Print the part's lines, and return its figures. A job's own numbers go into `raw`."""
    figures = []
    notes = []
    if part in exchange.ON_TWO_HOSTS and (os.geteuid() or not shutil.which("tc")):
        notes = [f"{part}: skipped, as it needs root and iproute2"]
    elif part in OTHERS:
        figures = OTHERS[part](options.repeats)
    elif part == "host":
        try:
            figures = host.measure(options, scratch)
        except null_cuda.UnavailableError as error:
            notes = [f"host: skipped, as {error}"]
    elif part in ON_A_GPU:
        skipped = [], [f"{part}: skipped, as it needs a GPU"]
        figures, notes = ON_A_GPU[part](options, scratch) if options.device == "cuda" else skipped
    elif part == "storage":
        from benchmarks import storage  # it needs the tests' packages, which a check of a GPU does without

        figures, notes = storage.measure(options.repeats)
    elif part == "sft":
        figures, notes = sft.measure(options)
    elif options.dry_run:
        ran = jobs.measure(part, options, scratch)[1]["sides"]
        notes = [f"{part}: dry run, nothing measured. These sides reached their ends: {'; '.join(ran)}"]
    else:
        figures, raw[part] = jobs.measure(part, options, scratch)
        notes = [*output.side_lines(raw[part]), f"    modelled scaling efficiency, not measured: {raw[part]['model']}"]
    print(*map(output.line, figures), *notes, sep="\n", flush=True)
    return figures


def main() -> int:
    options = parse()
    torch.set_num_threads(1)  # this process forks the others, and OpenMP's threads do not survive a fork
    machine = describe_machine(options.device)
    figures = []
    raw = {}
    failed = []
    if options.dry_run:
        print(DRY_RUN)
    print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LOCKSTEP_CACHE"] = os.path.join(scratch, "cache")
        for part in options.parts:
            try:
                figures += run_part(part, options, Path(scratch), raw)
            except Exception:
                traceback.print_exc()
                failed.append(part)
                print(f"{part}: FAILED", flush=True)
            output.write(options.out, machine | {"dry_run": options.dry_run}, figures, raw)
    print(f"{'The dry run has ended. ' if options.dry_run else ''}The results are in {options.out}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

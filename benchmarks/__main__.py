"""Time Lockstep beside a hand-written loop, Lightning and Accelerate, and measure what it costs by itself."""

import argparse
import os
import re
import shutil
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import jobs, output, overheads, scaling, workloads
from benchmarks.measuring import isolated

# Each side is forked, which a process that has started CUDA cannot be.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

OTHERS = overheads.PARTS | scaling.PARTS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parts = [*workloads.JOBS, *OTHERS]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; unset, all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="also run compiled; unset, on a GPU")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("LOCKSTEP_TEST_DATA"),
        help="holds mnist/ and cifar10*/; unset, they download",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("runs/bench"), help="the folder for results.json and results.png"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part named {unknown.pop()}; choose from {', '.join(parts)}")
    options.parts = options.parts or parts
    options.compile = options.device == "cuda" if options.compile is None else options.compile
    return options


def describe_machine(device: str) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = (
        isolated(torch.cuda.get_device_name)
        if device == "cuda"
        else f"{overheads.cores()} cores of {model[1] if model else 'a CPU'}"
    )
    return {"device": name} | {package: version(package) for package in ("torch", "lightning", "accelerate")}


def main() -> None:
    options = parse()
    torch.set_num_threads(1)  # this process forks the others, and OpenMP's threads do not survive a fork
    machine, figures, raw = describe_machine(options.device), [], {}
    print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts:
            if part == "slow-link" and (os.geteuid() or not shutil.which("tc")):
                print("slow-link: skipped, as it needs root and iproute2")
                continue
            if part in OTHERS:
                found, notes = OTHERS[part](options.repeats), []
            else:
                work = workloads.load(part, options.device, options.data, Path(scratch))
                found, raw[part] = jobs.measure(work, overheads.cores(), options.compile, options.repeats)
                raw[part]["model"] = isolated(partial(scaling.modelled, work))
                notes = [
                    *output.side_lines(raw[part]),
                    f"    modelled scaling efficiency, not measured: {raw[part]['model']}",
                ]
            figures += found
            print(*map(output.line, found), *notes, sep="\n", flush=True)
            output.write(options.out, machine, figures, raw)
    print(f"Wrote results.json and results.png in {options.out}")


if __name__ == "__main__":
    main()

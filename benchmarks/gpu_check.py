"""Check Lockstep on a GPU, in parts of under ten minutes, and write one report. It needs no network.

Without a GPU it is a dry run on the null CUDA runtime, which shows only that each part reaches its end.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import null_cuda
import torch

import lockstep
from benchmarks import REPOSITORY
from benchmarks.measuring import DRY_RUN, gpu_computes, isolated
from benchmarks.recipes import JOBS, real_data, recipe_for

_SECONDS_TO_SAVE = 45
_PUBLISHED = {  # the test set's metric, its published value, and the official number of images in all
    "nice": ("log_likelihood", 1980.50, 70_000),
    "cifar10": ("accuracy", 0.945, 60_000),
}


@dataclass(frozen=True)
class Result:
    status: str
    """passed, missed (a target), unfinished (it can go on), skipped, failed or timed out. A dry run's pass is "ran"."""
    text: str
    minutes: float = 0.0


@dataclass(frozen=True)
class Check:
    out: Path
    data: Path | None
    minutes: float
    dry_run: bool
    machine: str
    """The GPU, torch and the commit. Results count together only if these are the same."""

    def python(self, part: str, *words: object) -> Result:
        """Run Python within the time limit. The result has what it printed, and the part's log has its errors too."""
        environment = null_cuda.Machine().environment() if self.dry_run else dict(os.environ)
        environment |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "LOCKSTEP_TEST_DATA": str(self.data or "")}
        environment.setdefault("TORCHINDUCTOR_CACHE_DIR", str(self.out / "compiled"))  # by default it is in TMPDIR
        with (
            tempfile.TemporaryDirectory() as environment["TMPDIR"],  # a part that is stopped cannot clear up
            tempfile.TemporaryFile() as output,
            (self.out / f"{part}.log").open("ab") as log,
        ):
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": log}
            command = [sys.executable, *map(str, words)]
            process = subprocess.Popen(command, cwd=REPOSITORY, env=environment, start_new_session=True, **streams)
            try:
                status = "failed" if process.wait(60 * self.minutes) else "passed"
            except subprocess.TimeoutExpired:
                status = "timed out"
            finally:
                _end(process)
            output.seek(0)
            printed = output.read()
            log.write(printed)
        return Result(status, printed.decode(errors="replace"))

    @property
    def data_flags(self) -> list[object]:
        return ["--data", self.data] if self.data else []


def _end(process: subprocess.Popen) -> None:
    """End a part's processes.

    TERM lets a training run save. Whatever is left after that would hold the GPU during the next part.
    """
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(_SECONDS_TO_SAVE)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def tests(check: Check) -> Result:
    # Only these files, as others import libraries that a GPU machine need not have.
    files = [path for path in sorted(REPOSITORY.glob("tests/*/test_*.py")) if "mark.gpu" in path.read_text()]
    return check.python("tests", "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider", *files)


def equal_bits(comparison: str, check: Check) -> Result:
    return check.python(comparison, "-m", "benchmarks.equal_bits", comparison, *check.data_flags)


def benchmark(job: str, check: Check) -> Result:
    out = check.out / f"bench-{job}"
    flags = ["--device", "cuda", "--out", out, "--minutes", 0.9 * check.minutes, *check.data_flags]
    result = check.python(out.name, "-m", "benchmarks", job, *flags)
    if result.status == "passed":
        figures = json.loads((out / "results.json").read_text())["figures"]
        if any(figure["verdict"] == "MISSED" for figure in figures):
            return Result("missed", result.text)
    return result


def published(name: str, check: Check) -> Result:
    """Run one turn of a long run, which goes on where the last turn saved."""
    metric, goal, images = _PUBLISHED[name]
    flags = ["--epochs", 3] if check.dry_run else []
    if check.dry_run:
        data = recipe_for(name, check.data, check.out, large=False).data
    else:
        data = real_data(name, check.data)
        if data is None or _count_images(name, data) != images:
            return Result("skipped", f"It needs the whole official set of {images:,} images, in a folder under --data.")
    folder = check.out / f"published-{name}-{zlib.crc32(check.machine.encode()):08x}"
    command = ["train", name, "--data", data, "--run-dir", folder, "--device", "cuda", "--nproc", 1, *flags]
    result = check.python(f"published-{name}", "-m", "lockstep", *command)
    last_lines = "\n".join(result.text.splitlines()[-3:])
    if result.status != "passed":
        saved = (folder / "run.json").exists() and lockstep.Run(folder).checkpoints()
        return Result("unfinished" if result.status == "timed out" and saved else result.status, last_lines)
    if check.dry_run:
        return Result("passed", "Three epochs and the test reached their ends. A dry run has no score.")
    summary = lockstep.Run(folder).summary
    score = summary["metrics"]["test"][metric]
    minutes = summary["seconds"] / 60
    said = f"Test {metric} {score:.6g} after {minutes:.1f} minutes of training, against the published {goal}."
    return Result("passed" if score >= goal else "missed", said)


def _count_images(name: str, data: Path) -> int:
    read = lockstep.datasets.mnist if name == "nice" else lockstep.datasets.cifar10
    return sum(len(split) for split in read(data).values())


PARTS: dict[str, Callable[[Check], Result]] = {
    "tests": tests,
    **{comparison: partial(equal_bits, comparison) for comparison in ("graphs", "ranks")},
    **{f"bench-{job}": partial(benchmark, job) for job in (*JOBS, "sft", "streams", "operators", "models")},
    **{f"published-{name}": partial(published, name) for name in _PUBLISHED},
}


def run(parts: dict[str, Callable[[Check], Result]], check: Check, turns: int) -> dict[str, Result]:
    """Run the parts. After each, the report has it beside what earlier commands found on the same machine."""
    check.out.mkdir(parents=True, exist_ok=True)
    kept = check.out / "report.json"
    results = {}
    earlier = json.loads(kept.read_text()) if kept.exists() else None
    if earlier and earlier["machine"] == check.machine:
        results = {name: Result(**row) for name, row in earlier["parts"].items()}
    for name, part in parts.items():
        for _ in range(turns):
            result = _run_part(part, check)
            results[name] = result
            print(f"{name}: {result.status} ({result.minutes:.1f} min)", flush=True)
            rows = {name: asdict(result) for name, result in results.items()}
            kept.write_text(json.dumps({"machine": check.machine, "dry_run": check.dry_run, "parts": rows}, indent=1))
            (check.out / "report.md").write_text(report(results, check.machine, check.dry_run))
            if result.status != "unfinished":
                break
    return {name: results[name] for name in parts}


def _run_part(part: Callable[[Check], Result], check: Check) -> Result:
    began = time.monotonic()
    try:
        result = part(check)
    except Exception as error:
        result = Result("failed", f"{type(error).__name__}: {error}")
    status = "ran" if check.dry_run and result.status == "passed" else result.status
    return Result(status, result.text, (time.monotonic() - began) / 60)


def report(results: dict[str, Result], machine: str, dry_run: bool) -> str:
    lines = [f"# GPU check{': dry run' if dry_run else ''}", "", *([DRY_RUN, ""] if dry_run else []), machine, ""]
    lines += ["| Part | Result | Minutes in its last turn |", "|---|---|---|"]
    for name in PARTS | results:
        result = results.get(name, Result("not run", ""))
        lines.append(f"| {name} | {result.status} | {result.minutes:.1f} |")
    for name, result in results.items():
        shown = [line for line in result.text.splitlines() if line != DRY_RUN][-40:]
        lines += ["", f"## {name}", "", *(f"    {line}" for line in shown)]
        if result.status in ("failed", "timed out"):
            lines += ["", f"The whole output is in {name}.log."]
    return "\n".join(lines) + "\n"


def describe_machine(dry_run: bool) -> str:
    gpus = (
        "The null CUDA runtime" if dry_run else f"{torch.cuda.device_count()} x {isolated(torch.cuda.get_device_name)}"
    )
    commit = ""
    with contextlib.suppress(OSError):
        git = ["git", "-C", REPOSITORY, "describe", "--always", "--dirty"]
        commit = subprocess.run(git, capture_output=True, text=True).stdout.strip()
    return f"{gpus}, torch {torch.__version__}, Lockstep {commit or lockstep.__version__}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; unset, all")
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("LOCKSTEP_TEST_DATA") or None, help="holds mnist/ and cifar10/"
    )
    parser.add_argument("--minutes", type=float, default=9, help="a part is stopped after this long")
    parser.add_argument("--turns", type=int, default=20, help="how often a published result's run may take that long")
    parser.add_argument("--dry-run", action="store_true", help="use the null CUDA runtime, even beside a GPU")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="a dry run uses its folder dry-run")
    options = parser.parse_args()
    unknown = set(options.parts) - set(PARTS)
    if unknown:
        parser.error(f"there is no part named {unknown.pop()}; choose from {', '.join(PARTS)}")
    if options.turns < 1 or not options.minutes > 0:
        parser.error("--turns and --minutes must be above 0")
    if options.data and not options.data.is_dir():
        parser.error(f"--data is {options.data}, which is not a folder")
    try:
        dry_run = options.dry_run or not torch.cuda.device_count() or not gpu_computes()
        if dry_run:
            null_cuda.Machine().environment()
            print(DRY_RUN, flush=True)
    except (null_cuda.UnavailableError, RuntimeError) as error:
        parser.error(f"there is no GPU to use: {error}")
    out = options.out.resolve() / "dry-run" if dry_run else options.out.resolve()
    check = Check(out, options.data and options.data.resolve(), options.minutes, dry_run, describe_machine(dry_run))
    results = run({name: PARTS[name] for name in options.parts or PARTS}, check, options.turns)
    print(f"The {'report of this dry run' if dry_run else 'report'} is {out / 'report.md'}.")
    return 1 if any(result.status in ("failed", "timed out") for result in results.values()) else 0


if __name__ == "__main__":
    sys.exit(main())

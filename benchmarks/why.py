"""What the checksums of each step cost, and how long `lockstep why` takes. On one CPU core."""

import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.checks import timing
from benchmarks.measuring import Figure, alternate
from benchmarks.recipes import config_for, recipe_for
from lockstep.compute.checksum import StepChecksums
from lockstep.compute.metrics import Total
from lockstep.training import loop

_TIMED_STEPS = {"nice": 6, "cifar10": 1}  # with checksums, and as many without

# The script writes down how long each step takes, traced or not. All the rest of its time is the start.
_RESNET = """
import sys, time, torch, torchvision, lockstep
from lockstep.replay.inspection import Inspector
from lockstep.training import loop

def timed(function):
    def call(*arguments):
        began = time.perf_counter()
        try:
            function(*arguments)
        finally:
            with open("seconds.txt", "a") as file:
                print(time.perf_counter() - began, file=file)
    return call

loop.train_step = timed(loop.train_step)
Inspector.run_step = timed(Inspector.run_step)

def model():
    network = torchvision.models.resnet18(num_classes=10)
    network.layer3[1].bn1.eps = float(sys.argv[2])
    return network

torch.manual_seed(0)
lockstep.Trainer(
    lockstep.Config(run_dir=sys.argv[1], steps=1, batch_size=16, device="cpu", trackers=()),
    model=model,
    optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
    step=lambda model, batch: {"loss": torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")},
    train=lockstep.Tensors(torch.randn(16, 3, 224, 224), torch.arange(16) % 10),
).fit()
"""


def _checksum_and_step(name: str, scratch: Path) -> tuple[float, float]:
    """Return the seconds that the checksums add to a step, and the whole step's, with the recipe's own settings.

    The gradient's checksum shares a pass with the test for NaNs. So every other step makes only that test.
    """
    original_job = recipe_for(name, None, scratch, large=False)
    recipe = type(original_job)(data=original_job.data)
    config = config_for(recipe, steps=1000, run_dir=tempfile.mkdtemp(dir=scratch), device="cpu", trackers=())
    steps = []
    reading = []  # the seconds in those passes, for each step
    train_step = loop.train_step

    def timed_step(*arguments: object) -> None:
        if len(steps) == 1 + 2 * _TIMED_STEPS[name]:
            raise TimeoutError  # the closing validation would take longer than the steps
        without_checksums = patch.object(Total, "checksums", None) if len(steps) % 2 else nullcontext()
        began = time.perf_counter()
        with timing(((Total, "read_and_probe"), (StepChecksums, "finish"))) as calls, without_checksums:
            train_step(*arguments)
        steps.append(time.perf_counter() - began)
        reading.append(sum(calls))

    with patch.object(loop, "train_step", timed_step), suppress(TimeoutError):
        recipe.build(config).fit()
    return statistics.fmean(reading[2::2]) - statistics.fmean(reading[1::2]), statistics.fmean(steps[2::2])


def checksums(repeats: int) -> list[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        sides = {name: partial(_checksum_and_step, name, Path(scratch)) for name in ("nice", "cifar10")}
        results = alternate(sides, repeats)
    figures = []
    for name, rounds in results.items():
        checksum, step = map(statistics.median, zip(*rounds, strict=True))
        shares = [100 * checksum / step for checksum, step in rounds]
        detail = f"{checksum * 1e3:.3g} ms of {step * 1e3:,.0f} ms"
        figures.append(Figure(f"{name}: the checksums, of a step", shares, at_most=1.0, unit="%", detail=detail))
    return figures


def why(repeats: int) -> list[Figure]:
    """Two runs of a ResNet-18 part in their first step, so that no untraced step makes up for the traced one."""
    with tempfile.TemporaryDirectory() as folder:
        run = partial(subprocess.run, cwd=folder, capture_output=True, text=True)
        seconds_file = Path(folder, "seconds.txt")

        def seconds_in_steps() -> float:
            seconds = sum(map(float, seconds_file.read_text().split()))
            seconds_file.unlink()
            return seconds

        Path(folder, "train.py").write_text(_RESNET)
        commands = [[sys.executable, "train.py", name, eps] for name, eps in (("a", "1e-5"), ("b", "1e-6"))]
        for command in commands:
            run(command, check=True)
        trained = seconds_in_steps()
        asking = [sys.executable, "-m", "lockstep", "why", "a", "b"]
        asking += ["--command-a", shlex.join(commands[0]), "--command-b", shlex.join(commands[1])]
        traced = []
        for _ in range(repeats):
            began = time.perf_counter()
            answer = run(asking)
            whole = time.perf_counter() - began
            assert "layer3.1.bn1" in answer.stdout, answer.stdout + answer.stderr
            traced.append(seconds_in_steps())
    detail = f"two steps {trained:.1f} s, traced {traced[-1]:.1f} s, the command with its three starts {whole:.1f} s"
    shares = [seconds / trained for seconds in traced]
    return [Figure("ResNet-18: why, in the steps that it replays", shares, at_most=5.0, unit=" times", detail=detail)]


PARTS = {"checksums": checksums, "why": why}

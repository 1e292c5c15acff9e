"""What Lockstep itself costs on a CPU: a tiny step, a checkpoint, start-up and memory."""

import itertools
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lockstep
from benchmarks.measuring import Figure, Stopwatch, alternate, interleave, speed
from lockstep.recipes.vision import flow

_FLOW_BYTES = 19_158_352 * 4


def from_all_ranks(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def scratch_trainer(job: dict[str, Any], **settings: Any) -> Iterator[lockstep.Trainer]:
    with tempfile.TemporaryDirectory() as folder:
        yield lockstep.Trainer(lockstep.Config(run_dir=from_all_ranks(folder)[0], device="cpu", **settings), **job)
        from_all_ranks(None)  # the leader's folder must outlast every rank's use of it


def step_seconds(job: dict[str, Any], watch: Stopwatch, **settings: Any) -> float:
    with scratch_trainer(job, steps=watch.total, **settings) as trainer:
        for _ in trainer.steps():
            watch.tick(float)
    return watch.result()["step"]


def _ratio(name: str, results: dict[str, list[float]], most_time: float | None, scale: float = 1e3) -> Figure:
    detail = ", ".join(f"{side} {statistics.median(values) * scale:.3g} ms" for side, values in results.items())
    return speed(name, *results.values(), most_time=most_time, detail=detail)


def tiny_job() -> dict[str, Any]:
    return {
        "model": lambda: nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)),
        "optimizer": lambda model: torch.optim.SGD(model.parameters(), lr=0.01),
        "step": lambda model, batch: {"loss": F.cross_entropy(model(batch[0]), batch[1], reduction="none")},
        "train": TensorDataset(torch.randn(8192, 32), torch.randint(10, (8192,))),
    }


def training(job: dict[str, Any], **settings: Any) -> Iterator[Any]:
    with scratch_trainer(job, steps=10**6, **settings) as trainer, closing(trainer.steps()) as steps:
        yield from steps


def tiny(repeats: int) -> list[Figure]:
    job = tiny_job()

    def bare() -> Iterator[None]:
        model = job["model"]()
        optimizer = job["optimizer"](model)
        loader = DataLoader(job["train"], 32, shuffle=True)
        for x, y in itertools.chain.from_iterable(itertools.repeat(loader)):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            yield

    sides = {"lockstep": partial(training, job, batch_size=32), "bare loop": bare}
    return [_ratio("tiny model: speed against a bare loop", interleave(sides, 3 * repeats, 250, 100), 1.1)]


def flow_job(width: int = 1000) -> dict[str, Any]:
    return {
        "model": partial(flow.Flow, width),
        "optimizer": lambda model: flow.optimizer(model, "adam", 1e-4, 0.0),
        "step": lambda model, batch: {"loss": -model(batch[0])},
        "train": TensorDataset(torch.rand(4096, 784)),
    }


def checkpoint(repeats: int) -> list[Figure]:
    def model() -> nn.Module:
        return nn.ParameterList(torch.ones(131_220_564 // 36) for _ in range(36))

    def ours() -> list[float]:
        job = tiny_job() | {"model": model, "step": lambda model, batch: {"loss": model[0][0] * batch[1]}}
        with scratch_trainer(job, steps=5, checkpoint_every=2, log_every=1) as trainer:
            for progress in trainer.steps():
                time.sleep(1)  # real saves come minutes after the start, and after each other
                while len(lockstep.Run(trainer.config.run_dir).checkpoints()) < (progress.step - 1) // 2:
                    time.sleep(0.05)
            spent = [row["seconds"]["checkpoint"] for row in lockstep.Run(trainer.config.run_dir).timing()]
        return [spent[2], spent[4] - spent[2]]

    def plain() -> float:
        state = model().state_dict()
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            torch.save(state, f"{folder}/model.pt")
            return time.perf_counter() - began

    results = alternate({"lockstep": ours, "torch.save": plain}, repeats)
    return [
        _ratio(f"131 M parameters: speed of {which} against torch.save", results | {"lockstep": list(pauses)}, 0.25)
        for which, pauses in zip(
            ("the first save", "a later save"), zip(*results["lockstep"], strict=True), strict=True
        )
    ]


def startup(repeats: int) -> list[Figure]:
    def seconds(*arguments: str) -> float:
        began = time.time()
        output = subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout
        return (float(output) if arguments[0] == "-c" else time.time()) - began

    def first_step() -> float:
        with tempfile.TemporaryDirectory() as folder:
            began = time.time()
            seconds("-m", "lockstep", "train", "digits", "--steps", "1", "--device", "cpu", "--run-dir", folder)
            return lockstep.Run(folder).launches()[0]["time"] - began  # a launch is recorded after its first step

    sides = {
        "train": first_step,
        "torch": partial(seconds, "-c", "import torch, time; print(time.time())"),
        "help": partial(seconds, "-m", "lockstep", "--help"),
    }
    results = alternate(sides, 3 * repeats)
    extra = [ours - theirs for ours, theirs in zip(results["train"], results["torch"], strict=True)]
    detail = f"import torch {statistics.median(results['torch']):.2f} s"
    return [
        Figure("command to first step, less import torch", extra, at_most=2.0, unit=" s", detail=detail),
        Figure("lockstep --help", results["help"], at_most=1.0, unit=" s"),
    ]


def weight_copies(plain: bool = False) -> float:
    """Return the peak memory of a whole run with Adam and 8 micro-batches, saves included.

    Call it in a fresh process.
    """

    def train(job: dict[str, Any]) -> None:
        if not plain:
            with scratch_trainer(job, steps=3, batch_size=16, micro_batch_size=2, checkpoint_every=2) as trainer:
                trainer.fit()
            return
        model = job["model"]()
        optimizer = job["optimizer"](model)
        for rows in job["train"].tensors[0][:48].split(16):
            optimizer.zero_grad()
            for micro in rows.split(2):
                job["step"](model, [micro])["loss"].sum().backward()
            optimizer.step()

    small = flow_job(8)
    large = flow_job()
    train(small)  # loads the libraries
    before = psutil.Process().memory_info().rss
    train(large)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / _FLOW_BYTES


def memory(repeats: int) -> list[Figure]:
    def peak(job: dict[str, Any], **settings: Any) -> float:
        with scratch_trainer(job, trackers=(), **settings) as trainer:
            for _ in trainer.steps():
                # Read here, as the closing save is not part of a step.
                reached = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return reached

    def growth(small: Callable[[], float], large: Callable[[], float], unit: float) -> tuple[list[float], str]:
        results = alternate({"small": small, "large": large}, repeats)
        detail = "peak " + " to ".join(f"{statistics.median(values):.0f} MiB" for values in results.values())
        return [(after - before) / unit for before, after in zip(*results.values(), strict=True)], detail

    wide = partial(peak, flow_job(), steps=2, micro_batch_size=2)
    copies, sizes = growth(partial(wide, batch_size=8), partial(wide, batch_size=80), _FLOW_BYTES / 2**20)
    drift, lengths = growth(*(partial(peak, tiny_job(), steps=steps) for steps in (3000, 30_000)), 1)
    ours, plain = alternate({"ours": weight_copies, "plain": partial(weight_copies, True)}, repeats).values()
    beside = f"a plain loop {statistics.median(plain):.1f}"
    return [
        Figure("peak memory with 8 micro-batches", ours, at_most=7.4, unit=" copies of the weights", detail=beside),
        Figure("memory added from 4 to 40 micro-batches", copies, at_most=4.0, unit=" gradients", detail=sizes),
        Figure("memory added from 3,000 to 30,000 steps", drift, at_most=2.0, unit=" MiB", detail=lengths),
    ]


PARTS = {"tiny": tiny, "checkpoint": checkpoint, "startup": startup, "memory": memory}

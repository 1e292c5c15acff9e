"""A trial of a rank's micro-batches side by side on CUDA streams: is it faster, and does it keep the bits?

It is a bare graph of the whole step, so it shows the most that Lockstep could gain from that.
"""

import argparse
import copy
import hashlib
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks import workloads
from benchmarks.measuring import Figure, Stopwatch, alternate, ratios
from benchmarks.workloads import Workload
from lockstep.compute import determinism

_JOBS = ("nice", "cifar10")


def measure(options: argparse.Namespace, scratch: Path) -> tuple[list[Figure], list[str]]:
    """Return the figures, and lines in place of those that a dry run cannot give."""
    figures = []
    notes = []
    for name in _JOBS:
        load = partial(workloads.load, name, "cuda", 1, options.data, scratch, options.dry_run)
        sides = {"in turn": partial(_train, load, False), "side by side": partial(_train, load, True)}
        results = alternate(sides, options.repeats)
        if options.dry_run:
            notes.append(f"streams, {name}: dry run, nothing measured. Both ways were captured and reached their ends.")
        else:
            figures.append(figure(name, *results.values()))
    return figures, notes


def figure(name: str, in_turn: list[dict[str, Any]], side_by_side: list[dict[str, Any]]) -> Figure:
    expected = {run["weights"] for run in in_turn}
    if len(expected) > 1:
        bits = "no verdict on the bits, as the runs in turn differ among themselves"
    else:
        bits = "equal bits" if {run["weights"] for run in side_by_side} == expected else "OTHER BITS"
    steps = [[run["step"] for run in runs] for runs in (in_turn, side_by_side)]
    memory = side_by_side[0]["memory"] / in_turn[0]["memory"]
    detail = f"{bits}, {memory:.2f}x the memory, {1e3 * statistics.median(steps[0]):.3g} ms in turn"
    return Figure(f"{name}: speed of micro-batches side by side against in turn", ratios(*steps), detail=detail)


def _train(load: Callable[[], Workload], side_by_side: bool) -> dict[str, Any]:
    work = load()
    watch = Stopwatch(3, 2) if work.dry_run else Stopwatch(20, 500, "cuda")
    with determinism.enforced(1, torch.device("cuda")):
        torch.manual_seed(work.config.seed)
        model = work.given.model().to("cuda", memory_format=torch.channels_last)
        step = _step_function(work, model, side_by_side)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                step()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        for _ in range(watch.total):
            graph.replay()
            watch.tick(float)
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).cpu()
    if not weights.isfinite().all():
        raise RuntimeError(f"{work.name} has diverged, so equal bits would show nothing.")
    found = {"weights": hashlib.sha256(weights.numpy().tobytes()).hexdigest(), "memory": torch.cuda.memory_reserved()}
    return watch.result() | found


def _step_function(work: Workload, model: nn.Module, side_by_side: bool) -> Callable[[], None]:
    data = work.given.train
    optimizer = work.given.optimizer(model)
    for group in optimizer.param_groups:
        if "capturable" in group:
            group["capturable"] = True
    tensors = [tensor.cuda() for tensor in data.tensors]
    shared = torch.cuda.Stream()
    # Each micro-batch has its own buffers and its own `.grad`, or those that run at once would write the same memory.
    lanes = [
        (
            copy.deepcopy(
                model, {id(weight): nn.Parameter(weight.data, weight.requires_grad) for weight in model.parameters()}
            ),
            torch.cuda.Stream() if side_by_side else shared,
        )
        for _ in range(work.accumulate)
    ]

    def step() -> None:
        main = torch.cuda.current_stream()
        for replica, stream in lanes:
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                replica.zero_grad()
                rows = torch.randint(len(data), (work.config.micro_batch_size,), device="cuda")
                batch = data.transform(*(tensor[rows] for tensor in tensors))
                with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                    loss = work.given.step(replica, batch)["loss"].mean()
                (loss / work.accumulate).backward()
        for _, stream in lanes:
            main.wait_stream(stream)
        total, *others = ([parameter.grad for parameter in replica.parameters()] for replica, _ in lanes)
        for grads in others:
            torch._foreach_add_(total, grads)
        for parameter, grad in zip(model.parameters(), total, strict=True):
            parameter.grad = grad
        optimizer.step()

    return step

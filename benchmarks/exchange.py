"""The exchange of gradients on CPU ranks: its time beside DDP's, the bytes that it sends, and what it hides."""

import os
import socket
import statistics
import struct
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

import lockstep
from benchmarks.measuring import Figure, Stopwatch, alternate, isolated, speed
from benchmarks.overheads import flow_job, from_all_ranks, scratch_trainer, step_seconds

_BYTES_ACKED = 120  # the field's place in Linux's struct tcp_info
_LINK_MBIT = 500
_WIDTH = 1000  # 19 M parameters


def _sides(micro: int, warm_up: int, steps: int) -> dict[str, Callable[[], float]]:
    """Return what two ranks run for each side, with one micro-batch each. Each function gives a step's seconds."""
    job = flow_job(_WIDTH)

    def stock() -> float:
        model = nn.parallel.DistributedDataParallel(job["model"](), gradient_as_bucket_view=True)
        return _plain_loop(job, model, micro, Stopwatch(warm_up, steps))[0]

    def ours(**settings: Any) -> float:
        return step_seconds(job, Stopwatch(warm_up, steps), batch_size=2 * micro, micro_batch_size=micro, **settings)

    ddp = partial(ours, strategy="ddp", find_unused_parameters=False)
    return {"exact": ours, "stock DDP": stock, "the ddp strategy": ddp}


def _plain_loop(job: dict[str, Any], model: nn.Module, micro: int, watch: Stopwatch) -> tuple[float, float]:
    """Return the seconds of a step, and of its backward pass."""
    optimizer = job["optimizer"](model)
    rows = job["train"].tensors[0]
    backward = []
    for _ in range(watch.total):
        optimizer.zero_grad()
        loss = -model(rows[torch.randint(len(rows), (micro,))]).mean()
        began = time.perf_counter()
        loss.backward()
        backward.append(time.perf_counter() - began)
        optimizer.step()
        watch.tick(float)
    return watch.result()["step"], statistics.mean(backward[watch.warm_up :])


def _against_ddp(title: str, seconds: dict[str, list[float]]) -> list[Figure]:
    return [
        speed(
            f"{title}: speed against {rival}",
            seconds["exact"],
            seconds[rival],
            most_time=1.0,
            detail=", ".join(f"{side} {statistics.median(seconds[side]):.3f} s" for side in ("exact", rival)),
        )
        for rival in ("stock DDP", "the ddp strategy")
    ]


def two_ranks(repeats: int) -> list[Figure]:
    """Compare the step times on two ranks. The micro-batch is small, so that communication is much of the step."""
    sides = {name: partial(lockstep.launch, side, 2) for name, side in _sides(64, 4, 20).items()}
    return _against_ddp("2 ranks, 19 M parameters", alternate(sides, repeats))


def _bytes_sent() -> int:
    """Return the bytes that this process has sent, as the kernel counts them on its TCP sockets."""
    total = 0
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError, struct.error):
            if os.readlink(f"/proc/self/fd/{number}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(number))) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                    total += struct.unpack_from("Q", info, _BYTES_ACKED)[0]
    return total


def traffic(repeats: int) -> list[Figure]:
    def busiest(count: int) -> float:
        job = flow_job(250)
        marks = []
        with scratch_trainer(job, steps=6, batch_size=count, micro_batch_size=1, trackers=()) as trainer:
            for _ in trainer.steps():
                torch.distributed.barrier()
                marks.append(_bytes_sent())
            size = sum(parameter.nbytes for parameter in trainer.model.parameters())
            ranks = trainer.world_size
        return max(from_all_ranks((marks[5] - marks[1]) / 4)) / (2 * size * (ranks - 1) / ranks)

    return [
        Figure(
            f"{ranks} ranks, {count} micro-batches: busiest rank's bytes, of a ring's",
            [100 * isolated(partial(lockstep.launch, partial(busiest, count), ranks))],
            at_most=110,
            unit="%",
        )
        for ranks, count in ((2, 8), (3, 3), (3, 8), (4, 8), (8, 8))
    ]


def _on_two_hosts(function: Callable[[], Any], each: int = 1, megabits: int | None = None) -> Any:
    """Run a function on the ranks of two hosts, which needs root and iproute2.

    The hosts are network namespaces, and a token bucket slows the cable between them.
    """
    from support.two_hosts import two_hosts

    results = get_context("fork").SimpleQueue()

    def rank(number: int) -> None:
        place = {"RANK": str(number), "WORLD_SIZE": str(2 * each), "LOCAL_RANK": str(number % each)}
        os.environ.update(place, MASTER_ADDR=hosts[0].address, MASTER_PORT="29500")
        results.put(lockstep.launch(function))

    with tempfile.TemporaryDirectory() as folder, two_hosts(Path(folder)) as hosts:
        if megabits:
            for host in hosts:
                host.run(*f"tc qdisc add dev cable root tbf rate {megabits}mbit burst 256kb latency 100ms".split())
        ranks = [
            get_context("fork").Process(target=hosts[number // each].function(partial(rank, number), folder))
            for number in range(2 * each)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    if any(process.exitcode for process in ranks):
        raise RuntimeError("A rank failed.")
    return results.get()


def node_traffic(repeats: int) -> list[Figure]:
    def busiest(count: int) -> float:
        job = flow_job(250)
        marks = []
        with scratch_trainer(job, steps=6, batch_size=count, micro_batch_size=1, trackers=()) as trainer:
            for _ in trainer.steps():
                torch.distributed.barrier()
                marks.append(psutil.net_io_counters(pernic=True)["cable"].bytes_sent)
                torch.distributed.barrier()
            size = sum(parameter.nbytes for parameter in trainer.model.parameters())
            ranks = trainer.world_size
        return max(from_all_ranks((marks[5] - marks[1]) / 4)) / (2 * size * (ranks - 1) / ranks)

    return [
        Figure(
            f"2 nodes of {each}, {count} micro-batches: bytes that leave a node, of a ring's",
            [100 * isolated(partial(_on_two_hosts, partial(busiest, count), each))],
            at_most=110,
            unit="%",
        )
        for each, count in ((1, 8), (2, 8), (3, 12), (4, 8))
    ]


def slow_link(repeats: int) -> list[Figure]:
    """Compare the step times over a slow link.

    With a small micro-batch the wire is most of a step. With a large one, the backward pass can hide much of it.
    """
    job = flow_job(_WIDTH)
    large = 512
    title = f"{_LINK_MBIT} Mbit/s link, 19 M parameters"
    wire = sum(parameter.nbytes for parameter in job["model"]().parameters()) * 8 / (_LINK_MBIT * 1e6)

    def on_the_link(sides: dict[str, Callable[[], Any]]) -> dict[str, list[Any]]:
        return alternate({name: partial(_on_two_hosts, side, 1, _LINK_MBIT) for name, side in sides.items()}, repeats)

    def alone() -> tuple[float, float]:
        """Time the slower of two ranks that send nothing, but share the machine as the others do."""
        return max(from_all_ranks(_plain_loop(job, job["model"](), large, Stopwatch(2, 4))))

    figures = _against_ddp(title, on_the_link(_sides(64, 3, 6)))
    seconds = on_the_link(_sides(large, 2, 4) | {"alone": alone})
    # The wire counts without its headers, and all that Lockstep adds to a plain loop counts as not hidden.
    hidden = [
        (computing + wire - step) / min(backward, wire)
        for step, (computing, backward) in zip(seconds["exact"], seconds["alone"], strict=True)
    ]
    computing, backward = map(statistics.median, zip(*seconds["alone"], strict=True))
    detail = f"the wire {wire:.2f} s, a step that sends nothing {computing:.2f} s, its backward pass {backward:.2f} s"
    name = f"{title}, {large} samples a rank"
    share = Figure(
        f"{name}: hidden, of what the backward pass could hide", hidden, at_least=0.5, unit="", detail=detail
    )
    return [*figures, *_against_ddp(name, seconds), share]


ON_TWO_HOSTS = {"node-traffic": node_traffic, "slow-link": slow_link}
PARTS = {"two-ranks": two_ranks, "traffic": traffic} | ON_TWO_HOSTS

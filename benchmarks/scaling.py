"""Scaling: the bytes that ranks really send, a slow link between two hosts, and a model of many GPUs."""

import os
import socket
import statistics
import struct
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import default_collate
from torch.utils.flop_counter import FlopCounterMode

import lockstep
from benchmarks.measuring import Figure, alternate, isolated, ratios
from benchmarks.overheads import against_stock_ddp, flow_job, from_all_ranks, scratch_trainer
from benchmarks.workloads import Workload

_BYTES_ACKED = 120  # the field's place in Linux's struct tcp_info
_LINK_MBIT = 500
_USUAL_MICRO_BATCH = {"nice": 1024, "cifar10": 64, "classify": 16}


def _bytes_sent() -> int:
    """By this process, as the kernel counts them on its TCP sockets."""
    total = 0
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError, struct.error):
            if os.readlink(f"/proc/self/fd/{number}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(number))) as own:
                    total += struct.unpack_from(
                        "Q", own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256), _BYTES_ACKED
                    )[0]
    return total


def traffic(repeats: int) -> list[Figure]:
    def busiest(count: int) -> float:
        job, marks = flow_job(250), []
        with scratch_trainer(job, steps=6, batch_size=count, micro_batch_size=1, trackers=()) as trainer:
            for _ in trainer.steps():
                torch.distributed.barrier()
                marks.append(_bytes_sent())
            size, ranks = sum(parameter.nbytes for parameter in trainer.model.parameters()), trainer.world_size
        return max(from_all_ranks((marks[5] - marks[1]) / 4)) / (2 * size * (ranks - 1) / ranks)

    return [
        Figure(
            f"{ranks} ranks, {count} micro-batches: busiest rank's bytes against a ring",
            [isolated(partial(lockstep.launch, partial(busiest, count), ranks))],
            at_most=1.1,
        )
        for ranks, count in ((2, 8), (3, 3), (3, 8), (4, 8), (8, 8))
    ]


def slow_link(repeats: int) -> list[Figure]:
    """Needs root and iproute2. The two hosts are network namespaces, and a token bucket slows the cable."""
    from support.two_hosts import two_hosts

    def across(side: Callable[[], float]) -> float:
        results = get_context("fork").SimpleQueue()

        def rank(number: int) -> None:
            os.environ.update(
                RANK=str(number), WORLD_SIZE="2", LOCAL_RANK="0", MASTER_ADDR=hosts[0].address, MASTER_PORT="29500"
            )
            results.put(lockstep.launch(side))

        with tempfile.TemporaryDirectory() as folder, two_hosts(Path(folder)) as hosts:
            for host in hosts:
                host.run(*f"tc qdisc add dev cable root tbf rate {_LINK_MBIT}mbit burst 256kb latency 100ms".split())
            ranks = [
                get_context("fork").Process(target=host.function(partial(rank, n), folder))
                for n, host in enumerate(hosts)
            ]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
        if any(process.exitcode for process in ranks):
            raise RuntimeError("A rank failed.")
        return results.get()

    results = alternate({name: partial(across, side) for name, side in against_stock_ddp(3, 6).items()}, repeats)
    wire = sum(parameter.nbytes for parameter in flow_job()["model"]().parameters()) * 8 / (_LINK_MBIT * 1e6)
    detail = ", ".join(f"{name} {statistics.median(values):.3f} s" for name, values in results.items())
    name = f"{_LINK_MBIT} Mbit/s link, 19 M parameters: step time against stock DDP"
    return [Figure(name, ratios(*results.values()), at_most=1.0, detail=f"{detail}, the wire alone {wire:.3f} s")]


def efficiency(flops: float, size: float, gpus: int, teraflops: float, gigabits: float) -> float:
    """A model, not a measurement: one micro-batch a GPU, then a ring's bytes on each GPU's link, with no overlap."""
    compute = flops / (teraflops * 1e12)
    return compute / (compute + 2 * size * (gpus - 1) / gpus * 8 / (gigabits * 1e9))


def modelled(work: Workload) -> dict[str, Any]:
    """Counts the job's operations and gradient bytes, and gives the model's efficiencies for them."""
    model = work.given.model()
    # The counter knows only the plain attention kernel on a CPU.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work.given.step(model, default_collate([work.per_sample[0], work.per_sample[1]]))
    # Backward is taken as twice forward: the counter's own figure is far too high for grouped convolutions.
    flops = 3 * counter.get_total_flops() / 2 * _USUAL_MICRO_BATCH.get(work.name, 32)
    size = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    cases = {"100 TFLOP/s, 400 Gbit/s": (100, 400, (8, 16, 32, 64))}
    if work.name == "finetune":  # beside the published 0.81, 0.65 and 0.46 on one T4 a node
        cases["4 TFLOP/s, 10 Gbit/s"] = (4, 10, (2, 4, 8))
    return {"GFLOP a micro-batch": round(flops / 1e9), "gradient MB": round(size / 1e6)} | {
        name: {gpus: round(efficiency(flops, size, gpus, teraflops, gigabits), 2) for gpus in counts}
        for name, (teraflops, gigabits, counts) in cases.items()
    }


PARTS = {"traffic": traffic, "slow-link": slow_link}

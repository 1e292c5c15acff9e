"""A run in object storage, behind a link that is too slow for its checkpoints, against the same run on a disk.

The S3 server is a SeaweedFS on loopback. It and the link use this machine's cores too.
"""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from support import seaweed
from torch import nn

import lockstep
from benchmarks.measuring import Figure, alternate

_WIDTH = 1024  # so a checkpoint has 25 MB
_LINK_BYTES_A_SECOND = 8e6
_SECONDS = 12.0
_WARM_UP_STEPS = 10
_STEPS_A_SAMPLE = 5


class _SlowLink(seaweed.Link):
    """A link whose limit the forked job can lift, so that its last upload does not take long."""

    def __init__(self, port: int) -> None:
        self._rate = multiprocessing.RawValue("d")
        super().__init__(port)

    @property
    def rate(self) -> float:
        return self._rate.value

    @rate.setter
    def rate(self, value: float | None) -> None:
        self._rate.value = value or 0


def measure(repeats: int, seconds: float = _SECONDS) -> tuple[list[Figure], list[str]]:
    """Return the figures, or a line that says why there are none."""
    if not seaweed.program():
        return [], ["storage: skipped, as it needs SeaweedFS"]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with (
        tempfile.TemporaryDirectory() as scratch,
        seaweed.server(Path(scratch, "server")) as server,
        contextlib.closing(_SlowLink(server.port)) as link,
    ):
        sides = {"disk": partial(_train, link, seconds, False), "store": partial(_train, link, seconds, True)}
        results = alternate(sides, repeats)
    on_disk = results["disk"]
    in_store = results["store"]
    speeds = [local["step"] / remote["step"] for local, remote in zip(on_disk, in_store, strict=True)]
    step = statistics.median(run["step"] for run in on_disk)
    detail = f"{1e3 * step:.3g} ms a step, 25 MB/s of checkpoints, a link of {_LINK_BYTES_A_SECOND / 1e6:g} MB/s"
    figures = [Figure("storage: speed of steps against a run on a disk", speeds, at_least=1 / 1.05, detail=detail)]
    for name in ("memory", "disk"):
        growth = [run[name][1] / run[name][0] for run in in_store]
        peaks = [statistics.median(max(run[name]) for run in runs) / 1e6 for runs in (in_store, on_disk)]
        detail = f"{peaks[0]:.0f} MB, and {peaks[1]:.0f} MB for the run on a disk"
        figures.append(Figure(f"storage: peak {name} in the second half against the first", growth, detail=detail))
    return figures, []


def _train(link: _SlowLink, seconds: float, is_in_store: bool) -> dict[str, Any]:
    """Return the mean seconds a step, and the peaks of memory and disk in each half of the run."""
    with tempfile.TemporaryDirectory() as disk:
        os.environ.update(seaweed.environment(link.port), LOCKSTEP_CACHE=disk)
        run_dir = f"s3://{seaweed.BUCKET}/{uuid.uuid4().hex}" if is_in_store else Path(disk, "run")
        trainer = _trainer(run_dir)
        link.rate = _LINK_BYTES_A_SECOND
        times = []
        samples = []
        began = time.perf_counter()
        for progress in trainer.steps():
            if progress.step > _WARM_UP_STEPS:
                times.append(time.perf_counter() - began)
                if len(times) % _STEPS_A_SAMPLE == 1:
                    samples.append({"memory": psutil.Process().memory_info().rss, "disk": _bytes_on(Path(disk))})
            if sum(times) > seconds and len(samples) > 1:
                link.rate = None
                trainer.stop()
            began = time.perf_counter()
    halves = samples[: len(samples) // 2], samples[len(samples) // 2 :]
    peaks = {name: [max(sample[name] for sample in half) for half in halves] for name in ("memory", "disk")}
    return {"step": statistics.mean(times), **peaks}


def _trainer(run_dir: str | Path) -> lockstep.Trainer:
    def model() -> nn.Module:
        return nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH))

    def step(model: nn.Module, batch: tuple[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"loss": (model(batch[0]) - batch[0]).square().mean(1)}

    return lockstep.Trainer(
        lockstep.Config(run_dir=run_dir, steps=10**6, batch_size=256, checkpoint_every="1s", device="cpu", trackers=()),
        model=model,
        step=step,
        optimizer=lambda model: torch.optim.Adam(model.parameters(), 1e-4, fused=True),
        train=lockstep.Tensors(torch.randn(1024, _WIDTH, generator=torch.Generator().manual_seed(0))),
    )


def _bytes_on(disk: Path) -> int:
    """Return the size of the folder's files, with those that have been removed but are still open for an upload."""
    sizes = {}
    for folder, _, names in [*os.walk(disk), ("/proc/self/fd", [], os.listdir("/proc/self/fd"))]:
        for name in names:
            path = os.path.join(folder, name)
            with contextlib.suppress(OSError):  # it has just been pruned
                if os.path.realpath(path).startswith(str(disk)):
                    status = os.stat(path)
                    sizes[status.st_ino] = status.st_size
    return sum(sizes.values())

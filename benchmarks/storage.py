"""A run in object storage, behind a link that is too slow for its checkpoints, against the same run on a disk.

The S3 server is a SeaweedFS on loopback. It and the link use this machine's cores too.
The two jobs take short turns, as the speed of shared cores drifts. A job's uploads stop with it.
"""

import contextlib
import io
import math
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import psutil
import torch
from support import seaweed
from torch import nn

import lockstep
from benchmarks.measuring import Figure

_WIDTH = 1024  # so a checkpoint has 25 MB
_LINK_BYTES_A_SECOND = 8e6
_SECONDS = 12.0  # of training, for each job
_TURN_SECONDS = 0.3
_WARM_UP_STEPS = 10


def measure(repeats: int, seconds: float = _SECONDS) -> tuple[list[Figure], list[str]]:
    """Return the figures, or a line that says why there are none."""
    if not seaweed.program():
        return [], ["storage: skipped, as it needs SeaweedFS"]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with (
        tempfile.TemporaryDirectory() as scratch,
        seaweed.server(Path(scratch, "server")) as server,
        contextlib.closing(seaweed.Link(server.port)) as link,
    ):
        link.rate = _LINK_BYTES_A_SECOND
        on_disk, in_store = zip(*(_round(link.port, seconds) for _ in range(repeats)), strict=True)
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


def _round(port: int, seconds: float) -> list[dict[str, Any]]:
    """Return the results of a job on a disk, and of one in the store."""
    with contextlib.closing(_Job(port, False)) as on_disk, contextlib.closing(_Job(port, True)) as in_store:
        for _ in range(math.ceil(seconds / _TURN_SECONDS)):
            on_disk.take_turn()
            in_store.take_turn()
        return [on_disk.result(), in_store.result()]


class _Job:
    """A forked training that runs only during its turns."""

    def __init__(self, port: int, is_in_store: bool) -> None:
        self._disk = Path(tempfile.mkdtemp())
        self._step = multiprocessing.RawValue("q")
        self._child = multiprocessing.get_context("fork").Process(target=self._train, args=(port, is_in_store))
        self._child.start()
        self._process = psutil.Process(self._child.pid)
        while self._step.value < _WARM_UP_STEPS and self._child.is_alive():
            time.sleep(0.01)
        self._process.suspend()
        self._first_step = self._step.value
        self._seconds = 0.0
        self._samples: list[dict[str, int]] = []

    def take_turn(self) -> None:
        assert self._child.is_alive(), "the job has failed"
        began = time.perf_counter()
        self._process.resume()
        time.sleep(_TURN_SECONDS)
        self._process.suspend()
        self._seconds += time.perf_counter() - began
        self._samples.append(
            {"memory": self._process.memory_info().rss, "disk": _bytes_on(self._disk, self._child.pid)}
        )

    def result(self) -> dict[str, Any]:
        """Return the mean seconds a step, and the peaks of memory and disk in each half of the run."""
        middle = len(self._samples) // 2
        halves = self._samples[:middle], self._samples[middle:]
        peaks = {name: [max(sample[name] for sample in half) for half in halves] for name in ("memory", "disk")}
        return {"step": self._seconds / (self._step.value - self._first_step), **peaks}

    def close(self) -> None:
        self._child.kill()
        self._child.join()
        shutil.rmtree(self._disk)

    def _train(self, port: int, is_in_store: bool) -> None:
        os.environ.update(seaweed.environment(port), LOCKSTEP_CACHE=str(self._disk))
        run_dir = f"s3://{seaweed.BUCKET}/{uuid.uuid4().hex}" if is_in_store else self._disk / "run"
        with contextlib.redirect_stdout(io.StringIO()):
            for progress in _trainer(run_dir).steps():
                self._step.value = progress.step


def _trainer(run_dir: str | Path) -> lockstep.Trainer:
    def model() -> nn.Module:
        return nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH))

    def step(model: nn.Module, batch: tuple[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"loss": (model(batch[0]) - batch[0]).square().mean(1)}

    # A job runs half of the time, so this is a checkpoint for each second of training.
    return lockstep.Trainer(
        lockstep.Config(run_dir=run_dir, steps=10**6, batch_size=256, checkpoint_every="2s", device="cpu", trackers=()),
        model=model,
        step=step,
        optimizer=lambda model: torch.optim.Adam(model.parameters(), 1e-4, fused=True),
        train=lockstep.Tensors(torch.randn(1024, _WIDTH, generator=torch.Generator().manual_seed(0))),
    )


def _bytes_on(disk: Path, pid: int) -> int:
    """Return the size of the folder's files, with those that have been removed but are still open for an upload."""
    sizes = {}
    for folder, _, names in [*os.walk(disk), (f"/proc/{pid}/fd", [], os.listdir(f"/proc/{pid}/fd"))]:
        for name in names:
            path = os.path.join(folder, name)
            with contextlib.suppress(OSError):  # it has just been pruned
                if os.path.realpath(path).startswith(str(disk)):
                    status = os.stat(path)
                    sizes[status.st_ino] = status.st_size
    return sum(sizes.values())

"""A process of its own for Weights & Biases or MLflow, fed through a pipe with one JSON value a line.

In the training process these libraries would hold the interpreter lock for seconds, install signal and exit
handlers, and draw from the global `random` in the middle of a seeded micro-batch, which would change the run's bits.
"""

import dataclasses
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

from lockstep.run.locks import FileLock
from lockstep.run.trackers.entries import Entry, Sink, Start, batches

_ORPHAN_SECONDS = 120.0


class Feeder:
    """The training process's end of the pipe."""

    def __init__(self, name: str) -> None:
        self._name = name
        # -P keeps the current folder off the path: a `wandb` folder there would hide the library.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(_import_path())},
        )

    def begin(self, start: Start) -> "Feeder":
        """Send the run as the launch has found it, and return this as the tracker's sink."""
        self._send([dataclasses.asdict(start)])
        return self

    def write(self, entries: list[Entry]) -> None:
        self._send(entries)

    def close(self) -> None:
        # Forked loader workers hold the pipe open too, so closing it would not tell the feeder.
        self._send([None])
        self._finish()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _send(self, values: list[Any]) -> None:
        assert self._process.stdin
        data = memoryview("".join(json.dumps(value) + "\n" for value in values).encode())
        try:
            while data:
                written = self._process.stdin.write(data)
                data = data[written:]
        except BrokenPipeError:
            self._finish()
            raise

    def _finish(self) -> None:
        """Wait for the process, and raise its error if it has failed."""
        assert self._process.stdout
        with self._process:
            cause = self._process.stdout.read().decode(errors="replace").strip()
        if self._process.returncode:
            raise RuntimeError(cause or f"its process ended with status {self._process.returncode}")


def _import_path() -> list[str]:
    """Return this process's import path with the standard library first, as a script may have its own `random.py`."""
    standard = os.path.dirname(os.__file__)
    return [standard, *filter(None, sys.path)]


def _read_entries(pipe: IO[bytes], entries: "queue.SimpleQueue[Entry | None]") -> None:
    for line in pipe:
        fields = json.loads(line) if line.endswith(b"\n") else None  # a kill may have cut the last line short
        if fields is None:
            break
        entries.put(Entry(*fields))
    entries.put(None)
    time.sleep(_ORPHAN_SECONDS)  # a killed trainer is not there to end a feeder that hangs on the network
    os._exit(1)


def _open_tracker(name: str, start: Start) -> Sink:
    if name == "wandb":
        from lockstep.run.trackers.to_wandb import WeightsAndBiases

        return WeightsAndBiases(start)
    from lockstep.run.trackers.to_mlflow import MLflow

    return MLflow(start)


def _feed(name: str, pipe: IO[bytes]) -> None:
    start = Start(**json.loads(pipe.readline()))
    entries: queue.SimpleQueue[Entry | None] = queue.SimpleQueue()
    threading.Thread(target=_read_entries, args=(pipe, entries), daemon=True).start()
    folder = Path(start.run_dir, name)
    folder.mkdir(exist_ok=True)
    # The feeder of a launch that was killed may still be sending its last rows.
    with FileLock(folder / "feeder.lock"):
        with open(folder / "feeder.log", "ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        sink = _open_tracker(name, start)
        for batch in batches(entries):
            sink.write(batch)
        sink.close()


def _main(name: str) -> int:
    """Run the feeder's process, and return its exit status."""
    # A scheduler signals every process of a job. The trainer decides when this one is done.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # The libraries get no hold of the pipes: they would prompt on one and print on the other.
    pipe = os.fdopen(os.dup(0), "rb")
    reply = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        _feed(name, pipe)
    except Exception as error:
        one_line = " ".join(f"{type(error).__name__}: {error}".split())
        os.write(reply, one_line[:400].encode())
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1]))

"""Run functions on the null runtime, each in a fresh process that need not import torch again.

The runtime must be preloaded when a process starts. So one server starts with it, imports the heavy libraries without
starting CUDA, and forks for each call.
"""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

from . import nccl_log
from .runtime import Counters, Machine, counters


@dataclass(frozen=True)
class Outcome:
    status: int
    output: str
    """All that the process and its children printed, on either stream."""
    value: object
    """What the function returned."""
    counters: Counters | None
    """At the function's end, in its own process. A rank that it launched must return its own."""
    nccl: list[nccl_log.NcclCall]


class Server:
    def __init__(self, imports=("torch._dynamo", "lockstep.trainer"), first_on_path=None):
        """`first_on_path` is a folder, such as another commit's `src`, that comes before this process's import path."""
        path = [str(first_on_path), *sys.path] if first_on_path else sys.path
        environment = Machine().environment() | {"PYTHONPATH": os.pathsep.join(path)}
        command = [sys.executable, "-c", f"from {__name__} import serve; serve({imports!r})"]
        self._process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def close(self):
        self._process.communicate()

    def call(self, function, *, check=True, timeout=500, env=None, **machine):
        """Run `function()` on a `Machine(**machine)`, in this process's current folder and environment plus `env`.

        With `check`, an exception or an exit status other than 0 fails, and shows the output.
        """
        with tempfile.TemporaryDirectory(prefix="null-cuda-") as name:
            folder = Path(name)
            environment = Machine(**machine, nccl_log=folder / "nccl").environment() | (env or {})
            (folder / "job").write_bytes(pickle.dumps((cloudpickle.dumps(function), environment, os.getcwd())))
            self._process.stdin.write(f"{timeout} {folder}\n".encode())
            self._process.stdin.flush()
            while (answer := self._process.stdout.readline().decode().split(maxsplit=1))[1].strip() != name:
                pass  # it is for a call that has been interrupted
            status = int(answer[0])
            result = folder / "result"
            value, counted = pickle.loads(result.read_bytes()) if result.exists() else (None, None)
            output = (folder / "output").read_text(errors="replace")
            outcome = Outcome(status, output, value, counted, nccl_log.read(folder / "nccl"))
        assert not (check and status), f"exit status {status}:\n{output}"
        return outcome

    def lockstep(self, *words, **options):
        """The `lockstep` command."""

        def command():
            from lockstep.cli.main import main

            if status := main([str(word) for word in words]):
                sys.exit(status)

        return self.call(command, **options)

    def run(self, command, **options):
        """Any command. A new interpreter takes seconds to import torch, so prefer `call`."""
        words = [str(word) for word in command]
        return self.call(lambda: os.execvp(words[0], words), **options)


def serve(imports):
    """For each line of the input, run the job in that folder, and answer with its exit status."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever an import prints must not pass for an answer
    for name in imports:
        importlib.import_module(name)
    assert not counters().started, "an import has started CUDA, so no fork could use it"
    for line in sys.stdin:
        timeout, folder = line.rstrip("\n").split(" ", 1)
        job = multiprocessing.get_context("fork").Process(target=_run_job, args=(Path(folder),))
        job.start()
        try:
            job.join(float(timeout))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)  # with whatever it left behind
        job.join()
        print(job.exitcode, folder, file=answers)
    os._exit(0)  # unloading the libraries would take seconds


def _run_job(folder):
    import atexit
    import faulthandler

    os.setsid()
    with open(folder / "output", "wb") as output, open(os.devnull) as nothing:
        for source, descriptor in ((nothing, 0), (output, 1), (output, 2)):
            os.dup2(source.fileno(), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()
    pickled, environment, current_folder = pickle.loads((folder / "job").read_bytes())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(current_folder)
    atexit._clear()  # those are the server's
    value = None
    try:
        value = pickle.loads(pickled)()
    finally:
        (folder / "result").write_bytes(cloudpickle.dumps((value, counters())))
        atexit._run_exitfuncs()  # as an interpreter of its own would

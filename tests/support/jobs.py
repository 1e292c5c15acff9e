"""Start jobs as a user would, watch them, and leave nothing behind."""

import atexit
import contextlib
import json
import multiprocessing
import os
import runpy
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from lockstep.cli.main import main

LOCKSTEP = [sys.executable, "-m", "lockstep"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PATIENCE = 300

_RUN = ["--epochs", "4", "--width", "8", "--checkpoint-every", "10", "--trackers", "none", "--device", "cpu"]
DIGITS = ["train", "digits", *_RUN, "--run-dir", "run"]
HELD_DIGITS = ["train", f"{Path(__file__).with_name('held_digits.py')}:Held", *_RUN, "--run-dir", "run"]
SLOW_DIGITS = [*HELD_DIGITS, "--pause", "2.5", "--hang-timeout", "4"]


def unavailable(reason):
    """Skip, except where the cluster tests are the point."""
    if os.environ.get("LOCKSTEP_REQUIRE_CLUSTER") == "1":
        pytest.fail(f"LOCKSTEP_REQUIRE_CLUSTER is set, but {reason}", pytrace=False)
    pytest.skip(reason)


def require(*programs, root=False):
    missing = [program for program in programs if not shutil.which(program)]
    if missing:
        unavailable(f"{', '.join(missing)} not installed")
    if root and os.geteuid() != 0:
        unavailable("this needs root")
    if root and subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], capture_output=True).returncode:
        unavailable("this machine does not allow new namespaces")


def wait_for(condition, what, seconds=PATIENCE, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if callable(what) else what}"
        time.sleep(pause)
    return value


def free_ports(count=1):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def alive(processes):
    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return [process for process in processes if runs(process)]


def kill(processes):
    for process in alive(processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def summary_of(run_dir):
    return json.loads(Path(run_dir, "summary.json").read_text())


def bits_of(run_dir):
    return summary_of(run_dir)["weights_sha256"], Path(run_dir, "losses.csv").read_text()


def held_pid(folder, rank, size):
    """The process of a rank of HELD_DIGITS, once that has slowed down."""
    path = folder / f"rank-{rank}-of-{size}"
    return int(path.read_text()) if path.exists() else None


def await_idle_reports():
    """Call it before cutting off a rank of SLOW_DIGITS. One that was at work when it last reported gets more time."""
    time.sleep(1.5)  # a rank reports twice a second, and its first report from the pause still tells of the steps


def command_line(*words):
    """The `lockstep` command as a function, for a job that need not import torch again."""
    return lambda: main([str(word) for word in words])


def python_line(*words):
    """`python WORDS` as a function, for a job that need not import torch again. The words name a script or a module."""
    words = [str(word) for word in words if word != "-P"]

    def run():
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = words
            sys.path.insert(0, os.path.dirname(os.path.abspath(words[0])))
            runpy.run_path(words[0], run_name="__main__")

    return run


def rows_of(path):
    """The whole lines of a JSONL file that is still being written."""
    text = Path(path).read_text() if Path(path).exists() else ""
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]


def fork(function, *arguments, **options):
    """Start a function in a forked process, and return that. Earlier tests may have left OpenMP threads in this one."""
    from lockstep.cluster import forking
    from lockstep.cluster.launch import start_method

    start_method.prepare()
    forking.end_openmp_threads()
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments, kwargs=options)
    with forking.garbage_frozen():
        process.start()
    return process


class Job:
    """A command, or a function in a forked process, in a session of its own and with its output in a file."""

    def __init__(self, what, log, env=None, cwd=None):
        self.log, env = Path(log), {name: str(value) for name, value in (env or {}).items()}
        self._seen = set()
        with self.log.open("wb") as output:
            if callable(what):
                self._child = fork(_call, what, output, env, cwd)
            else:
                streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                command = [str(word) for word in what]
                self._child = subprocess.Popen(
                    command, env=os.environ | env, cwd=cwd, start_new_session=True, **streams
                )
        self.pid = self._child.pid
        self._process = psutil.Process(self.pid)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def status(self):
        return self._child.poll() if isinstance(self._child, subprocess.Popen) else self._child.exitcode

    def family(self):
        """Every process of this job that has been seen so far."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen |= {self._process, *_descendants(self._process)}
        return list(self._seen)

    def wait_until(self, condition, what):
        def met():
            ended = self.status is not None
            value = condition()
            assert value or not ended, f"the job ended before {what}:\n{self.output}"
            return value

        return wait_for(met, lambda: f"{what}:\n{self.output}")

    def wait(self):
        """The exit status, once no process of the job is left."""

        def ended():
            self.family()
            return self.status is not None

        wait_for(ended, lambda: f"the job's end:\n{self.output}")
        wait_for(lambda: not alive(self._seen), lambda: f"the end of {alive(self._seen)}", seconds=30)
        return self.status

    def stop(self):
        kill(self.family())
        wait_for(lambda: self.status is not None, "a killed job's end")


class ForkedReplay(Job):
    """A Python command in a fork, with as much of `subprocess.Popen` as a replay uses."""

    def __init__(self, command, environment, log):
        parent = os.getpid()

        def main():
            from lockstep.cluster import forking

            forking.set_up_child(parent, forking.OnStopSignal.EXIT)
            python_line(*command[1:])()

        super().__init__(main, log, environment)

    def poll(self):
        return self.status

    def wait(self, timeout=None):
        self._child.join(timeout)


def _descendants(process):
    """Ask Linux for each thread's children. psutil reads every process of the machine, which is slow for a poll."""
    if not os.path.exists("/proc/thread-self/children"):
        return process.children(recursive=True)
    found = []
    for thread in process.threads() if process.is_running() else ():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for pid in Path(f"/proc/{process.pid}/task/{thread.id}/children").read_text().split():
                with contextlib.suppress(psutil.NoSuchProcess):
                    found.append(psutil.Process(int(pid)))
                    found += _descendants(found[-1])
    return found


def _call(function, output, env, cwd):
    os.setsid()
    os.environ.update(env)
    os.chdir(cwd or ".")
    tempfile.tempdir = os.path.dirname(output.name)  # a killed launcher cannot remove its own temporary folder
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    sys.stdout, sys.stderr = (open(descriptor, "w", buffering=1, closefd=False) for descriptor in (1, 2))  # noqa: SIM115
    from lockstep.cluster import world

    world._current = None  # a new process has joined nothing
    atexit._clear()
    try:
        status = function()
    finally:
        atexit._run_exitfuncs()  # as a real interpreter would
    sys.exit(status if isinstance(status, int) else 0)

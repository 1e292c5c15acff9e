"""A real Slurm cluster of two nodes, on loopback, for as long as a test needs it."""

import contextlib
import os
import re
import secrets
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import psutil
from support import jobs
from support.jobs import free_ports, kill, require

NODES = ("node1", "node2")
_MARK = "LOCKSTEP_TEST_CLUSTER"
# Each look starts a program or reads every process. Twenty of them a second would take much of a core.
wait_for = partial(jobs.wait_for, pause=0.3)


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), _MARK: str(folder)}
        self._daemons = []

    def start(self):
        folder = self.folder
        self._configure()
        files = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        self._daemon("munged", "munged", "--foreground", *(f"--{flag}={folder / name}" for flag, name in files.items()))
        wait_for((folder / "munge.socket").exists, self._logs, 60)
        self._daemon("controller", "slurmctld", "-D")
        for node in NODES:
            # A job sees its node's name as the host name, and can resolve both.
            become = f'hostname {node} && mount --bind "$0" /etc/hosts && exec slurmd -D -N {node}'
            self._daemon(node, "unshare", "--uts", "--mount", "sh", "-c", become, folder / "hosts")
        wait_for(self._is_idle, self._logs, 120)

    def run(self, *words, check=True):
        done = subprocess.run(
            list(map(str, words)), env=os.environ | self.env, capture_output=True, text=True, timeout=60
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def sbatch(self, folder, options, body):
        """Submit a script, and return the job's id. Its output goes to slurm-ID.out in the folder."""
        script = folder / f"{secrets.token_hex(4)}.sh"
        script.write_text(f"#!/bin/bash\n{body}\n")
        return self.run("sbatch", "--parsable", f"--chdir={folder}", *options.split(), script)

    def show(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def wait(self, job, *states):
        """Wait for one of the states, or for the job's end. Returns the job's fields."""
        ends = (*states, "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
        return wait_for(lambda: (now := self.show(job))["JobState"] in ends and now, lambda: str(self.show(job)))

    def job_processes(self):
        """With no cgroups Slurm loses sight of orphans, so go by the variable that this cluster's jobs inherit."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                env = process.environ()
                if env.get(_MARK) == str(self.folder) and "SLURM_JOB_ID" in env:
                    found.append(process)
        return found

    def clear(self):
        self.run("scancel", "--me", check=False)
        kill(self.job_processes())
        wait_for(lambda: not self.run("squeue", "--noheader"), "an empty queue", 60)

    def stop(self):
        for daemon in reversed(self._daemons):
            daemon.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                daemon.wait(10)
            daemon.kill()
            daemon.wait()

    def _daemon(self, name, *words):
        with (self.folder / f"{name}.log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._daemons.append(subprocess.Popen(list(map(str, words)), env=os.environ | self.env, **streams))

    def _is_idle(self):
        assert all(daemon.poll() is None for daemon in self._daemons), self._logs()
        return self.run("sinfo", "--noheader", "--format=%D %t", check=False) == "2 idle"

    def _logs(self):
        return "Slurm to start:\n" + "\n".join(path.read_text()[-1500:] for path in self.folder.glob("*.log"))

    def _configure(self):
        folder = self.folder
        controller, *ports = free_ports(3)
        settings = {
            "ClusterName": "lockstep",
            "SlurmUser": "root",
            "SlurmctldHost": "localhost(127.0.0.1)",
            "SlurmctldPort": controller,
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "AuthInfo": f"socket={folder}/munge.socket",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "%n",
            "SlurmctldPidFile": folder / "controller.pid",
            "SlurmdPidFile": folder / "%n.pid",
            "ProctrackType": "proctrack/linuxproc",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SlurmdParameters": "config_overrides",  # the nodes claim more CPUs than the machine has
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
            "MailProg": "/bin/true",
            "GresTypes": "gpu",
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        lines += [
            f"NodeName={n} NodeAddr=127.0.0.1 Port={p} CPUs=4 Gres=gpu:2" for n, p in zip(NODES, ports, strict=True)
        ]
        lines += ["PartitionName=main Nodes=ALL Default=YES", "PartitionName=lenient Nodes=ALL OverTimeLimit=30", ""]
        (folder / "slurm.conf").write_text("\n".join(lines))
        # Slurm hands out anything that is a device file, which is enough to see how it sets CUDA_VISIBLE_DEVICES.
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        for number, device in enumerate(("/dev/null", "/dev/zero")):
            (folder / f"gpu{number}").symlink_to(device)
        (folder / "hosts").write_text("".join(f"127.0.0.1 {name}\n" for name in ("localhost", *NODES)))
        (folder / "munge.key").touch(mode=0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        for name in ("state", *NODES):
            (folder / name).mkdir()


@contextlib.contextmanager
def slurm_cluster():
    require("munged", "slurmctld", "slurmd", "sbatch", "unshare", "hostname", root=True)
    # Not pytest's folder: a socket's path must be short, and munged wants every folder above it open to all.
    cluster = Slurm(Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp")))
    cluster.folder.chmod(0o755)
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()
        shutil.rmtree(cluster.folder, ignore_errors=True)

"""Where this process stands in a job, read from its environment. This module does not import torch."""

import ipaddress
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from lockstep.cluster import processes
from lockstep.errors import InputError

LOOPBACK = "127.0.0.1"
OWNER = "LOCKSTEP_RANK_PID"
"""Set by a rank, so that a program which it starts does not take itself for that rank."""
AGENT = "LOCKSTEP_AGENT"
"""Set by Lockstep's elastic agent, to the same random word for each set of ranks that it starts."""

# Below Linux's ephemeral range, and clear of torchrun's defaults (29400, 29500).
_FIRST_PORT, _PORTS = 15000, 14000
# Slurm numbers its batch, extern and interactive steps down from 2**32.
_LAST_REAL_STEP = 2**32 - 17


@dataclass(frozen=True)
class Placement:
    """One process's place in a job."""

    launcher: str = "none"
    """none, spawn, torchrun, slurm or mpi."""
    rank: int = 0
    size: int = 1
    local_rank: int | None = 0
    """None where the launcher does not say. The ranks then work it out from their host names."""
    local_size: int | None = 1
    address: str = LOOPBACK
    ports: tuple[int, ...] = ()
    """Where the ranks meet. The leader takes the first of these that is free."""
    job: str = ""
    """Tells this job's meeting point from another job's."""
    launcher_serves: bool = False
    """The launcher runs the store at the address. Otherwise the leader does."""
    keepers: tuple[str, ...] = ()
    """Names for the Slurm job and the elastic agent that would start this process again."""
    restarted_by: tuple[str, ...] = ()
    """Those of them that have."""
    batch_tasks: int = 1
    batch_nodes: int = 1
    """What the allocation holds, when this is a batch script's own process and srun was not used."""

    @property
    def restarted(self) -> bool:
        """Whether this is an elastic restart or a Slurm requeue."""
        return bool(self.restarted_by)

    @property
    def serves_store(self) -> bool:
        """Whether this rank runs the store, so that the others lose it when this one exits."""
        return self.rank == 0 and not self.launcher_serves

    @property
    def launched(self) -> bool:
        """Whether the number of ranks is settled. The only task of an srun or mpirun may still start its own."""
        return self.size > 1 or self.launcher in ("spawn", "torchrun")


def here() -> Placement:
    """Return the placement of this very process."""
    env = os.environ
    if env.get(OWNER, str(os.getpid())) != str(os.getpid()):
        return Placement()
    if "SLURM_STEP_ID" in env and _is_batch_script(env):
        # sbatch hands down the variables of the step in which it was typed.
        return detect({name: value for name, value in env.items() if not name.startswith("SLURM_STEP")})
    if "SLURM_PTY_PORT" in env and _is_task_despite_pty(env):
        return detect({name: value for name, value in env.items() if name != "SLURM_PTY_PORT"})
    return detect(env)


def detect(env: Mapping[str, str]) -> Placement:
    """Read a placement from environment variables. The innermost launcher wins: torchrun, then MPI, then Slurm."""
    env = {name: value for name, value in env.items() if value.strip()}
    placement = _torchrun(env) or _mpi(env) or _srun(env) or _batch_script(env)
    if not 0 <= placement.rank < placement.size:
        raise InputError(
            f"The environment makes this process rank {placement.rank} of {placement.size} ({placement.launcher}). "
            "Ranks count from 0 and stay below the size. Correct the variables, or unset them to run alone."
        )
    restarts = _restarts(env)
    restarted_by = tuple(name for name, count in restarts.items() if count)
    return replace(placement, keepers=tuple(restarts), restarted_by=restarted_by)


def default_nproc(placement: Placement) -> int | None:
    """Return the number of ranks that a launcher or a batch allocation asks for, or None if neither does."""
    if placement.launched:
        return placement.size
    if placement.batch_nodes > 1:
        raise InputError(unused_allocation(placement))
    return placement.batch_tasks if placement.batch_tasks > 1 else None


def unused_allocation(placement: Placement) -> str:
    """Return what to tell someone whose batch script runs on fewer nodes or tasks than it holds."""
    holds = f"{placement.batch_nodes} nodes" if placement.batch_nodes > 1 else f"{placement.batch_tasks} tasks"
    return (
        f"This Slurm job has {holds}, but the batch script ran the command once, on its first node. "
        "To use them all, add srun before the command."
    )


def first_host(node_list: str) -> str:
    """Return the first name in a Slurm node list: `gpu-a[007-009],b` gives `gpu-a007`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0].strip()


def _restarts(env: Mapping[str, str]) -> dict[str, int]:
    """Return a name for each thing that could restart this process, and how often it has."""
    counts = {}
    if "SLURM_JOB_ID" in env:
        counts[f"slurm {env['SLURM_JOB_ID']}"] = _number(env, "SLURM_RESTART_COUNT") or 0
    count = _number(env, "TORCHELASTIC_RESTART_COUNT")
    if count is not None:
        agent = env.get(AGENT) or env.get("TORCHELASTIC_RUN_ID", "none")
        if agent == "none":  # torchrun's default, so go by the log folder that it makes once
            agent = os.path.basename(env.get("TORCHELASTIC_ERROR_FILE", "").partition("/attempt_")[0])
        counts[f"elastic {agent}"] = count
    return counts


def _torchrun(env: Mapping[str, str]) -> Placement | None:
    # Job templates often export WORLD_SIZE alone, for the benefit of other programs.
    rank = _number(env, "RANK")
    size = _number(env, "WORLD_SIZE")
    if rank is None or size is None:
        return None
    local_rank = _number(env, "LOCAL_RANK")
    local_size = _number(env, "LOCAL_WORLD_SIZE")
    serves = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    launcher = "spawn" if env.get("LOCKSTEP_LAUNCHER") == "spawn" else "torchrun"
    placement = Placement(launcher, rank, size, local_rank, local_size, launcher_serves=serves)
    if size == 1:
        return replace(placement, local_rank=0, local_size=1)
    slurm_step = _srun(env)
    if slurm_step is not None and slurm_step.size > 1:
        return _with_address(placement, env, slurm_step.address, _slurm_serial(env))
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in env]
    if missing:
        raise InputError(
            f"RANK={rank} and WORLD_SIZE={size} are set, but not {' or '.join(missing)}. "
            "Give every rank the address of rank 0 and a free port, or unset RANK to run alone."
        )
    return _with_address(placement, env, LOOPBACK, 0)


def _mpi(env: Mapping[str, str]) -> Placement | None:
    if "OMPI_COMM_WORLD_RANK" in env:
        names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    elif "MPI_LOCALRANKID" in env:  # MPICH and Intel MPI. PMI_RANK alone may come from srun.
        names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
    else:
        return None
    rank, size, local_rank, local_size = (_number(env, name) for name in names)
    if rank is None or size is None:
        return None
    job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid") or env.get("SLURM_JOB_ID", "")
    address = LOOPBACK if size in (1, local_size) else _mpi_address(env)
    placement = Placement("mpi", rank, size, local_rank, local_size, job=f"mpi {job}")
    return _with_address(placement, env, address, zlib.crc32(job.encode()))


def _mpi_address(env: Mapping[str, str]) -> str:
    """Return the address of rank 0, for an MPI job on several hosts."""
    if "MASTER_ADDR" in env:
        return env["MASTER_ADDR"]
    if "SLURM_JOB_NODELIST" in env:
        return first_host(env["SLURM_JOB_NODELIST"])
    # Open MPI 4 tells where mpirun itself runs, which is where it puts rank 0 unless told otherwise.
    for address in re.findall(r"\d+\.\d+\.\d+\.\d+", env.get("OMPI_MCA_orte_hnp_uri", "")):
        if not ipaddress.ip_address(address).is_loopback:
            return address
    # Open MPI 5 no longer does, but it names the job after that host and mpirun's process id.
    job_name = re.fullmatch(r"prterun-(.+)-\d+@\d+", env.get("PMIX_NAMESPACE", ""))
    if job_name:
        return job_name[1]
    option = "-x MASTER_ADDR=HOST" if "OMPI_COMM_WORLD_RANK" in env else "-genv MASTER_ADDR HOST"
    raise InputError(f"mpirun started ranks on several hosts, and does not say where rank 0 is. Add {option}.")


def _srun(env: Mapping[str, str]) -> Placement | None:
    # A batch script has PROCID and NTASKS too. Only a step's number shows that srun started the process.
    step = _number(env, "SLURM_STEP_ID", "SLURM_STEPID")
    rank = _number(env, "SLURM_PROCID")
    size = _number(env, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    if step is None or not 0 <= step <= _LAST_REAL_STEP or rank is None or size is None:
        return None
    if rank == 0 and "SLURM_PTY_PORT" in env:
        return None  # someone's shell: the other tasks do not run what is typed here
    local_size = len(env["SLURM_GTIDS"].split(",")) if "SLURM_GTIDS" in env else None
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")
    address = first_host(nodes) if nodes and size not in (1, local_size) else LOOPBACK
    job = f"slurm {env.get('SLURM_JOB_ID')}.{step}"
    placement = Placement("slurm", rank, size, _number(env, "SLURM_LOCALID"), local_size, job=job)
    return _with_address(placement, env, address, _slurm_serial(env))


def _batch_script(env: Mapping[str, str]) -> Placement:
    # salloc's shell has no PROCID, and srun's shell has a step.
    if "SLURM_PROCID" not in env or "SLURM_STEP_ID" in env or "SLURM_STEPID" in env:
        return Placement()
    nodes = _number(env, "SLURM_JOB_NUM_NODES", "SLURM_NNODES") or 1
    return Placement(batch_tasks=_number(env, "SLURM_NTASKS") or 1, batch_nodes=nodes)


def _slurm_serial(env: Mapping[str, str]) -> int:
    """Return a number that all tasks of a step share, and that other steps are unlikely to have."""
    # Each array task has its own job id. 101 shares no factor with the number of ports.
    return (_number(env, "SLURM_JOB_ID") or 0) * 101 + (_number(env, "SLURM_STEP_ID", "SLURM_STEPID") or 0)


def _with_address(placement: Placement, env: Mapping[str, str], address: str, serial: int) -> Placement:
    """Fill in where the ranks meet: MASTER_ADDR and MASTER_PORT, or else `address` and ports made from `serial`."""
    port = _number(env, "MASTER_PORT")
    if port is not None and not 0 < port < 65536:
        raise InputError(f"MASTER_PORT is {port}. Give a port from 1 to 65535.")
    derived = tuple(_FIRST_PORT + (serial + spare * 3499) % _PORTS for spare in range(4))
    return replace(placement, address=env.get("MASTER_ADDR", address).strip(), ports=(port,) if port else derived)


def _number(env: Mapping[str, str], *names: str) -> int | None:
    """Return the value of the first of these variables that is set."""
    for name in names:
        if name in env:
            try:
                return int(env[name])
            except ValueError:
                raise InputError(f"{name} is {env[name]!r}. Set it to a whole number, or unset it.") from None
    return None


def _is_batch_script(env: Mapping[str, str]) -> bool:
    """Return whether Slurm started this task as a job's batch script, by the title of the task's parent."""
    try:
        parent = processes.stat_fields(env["SLURM_TASK_PID"])[1]
        title = Path(f"/proc/{parent}/cmdline").read_bytes()
    except (KeyError, OSError):
        return False
    return title.startswith(b"slurmstepd") and b".batch" in title


def _is_task_despite_pty(env: Mapping[str, str]) -> bool:
    # An srun typed into an `srun --pty` shell hands SLURM_PTY_PORT down to its tasks, but not the terminal.
    if "SLURM_TASK_PID" not in env:
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return True
    return env["SLURM_TASK_PID"] == str(os.getpid())

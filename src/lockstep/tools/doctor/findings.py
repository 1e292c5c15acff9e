"""What `lockstep doctor` makes of its measurements. Pure, and free of torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lockstep.text import counted

_GIB = 2**30


@dataclass(frozen=True)
class Facts:
    rank: int
    host: str
    device: str
    kind: str
    """The GPU's name, or the CPU's vector instructions."""
    gpus: int
    unusable_gpu: bool
    cores: list[int]
    versions: dict[str, str]
    clock: float
    shared_memory: int | None
    sees_folder: bool
    folder_problem: str
    free_disk: int


@dataclass(frozen=True)
class Timing:
    backend: str
    small_seconds: float
    large_seconds: float
    large_bytes: int
    right: bool


@dataclass(frozen=True)
class Finding:
    level: str
    """A fault stops a run, or breaks its promise. A warning costs speed or a feature."""
    problem: str
    fix: str


def examine(ranks: Sequence[Facts], timing: Timing | None, is_at_url: bool = False) -> list[Finding]:
    """Return everything that is wrong, faults first. A run that `is_at_url` needs no shared folder."""
    found = [*_sameness(ranks), *_folder(ranks[:1] if is_at_url else ranks), *_hosts(ranks), *_link(ranks, timing)]
    return sorted(found, key=lambda finding: finding.level != "fault")


def _differences(ranks: Sequence[Facts], value: Callable[[Facts], str]) -> str:
    first_with = {value(facts): facts for facts in reversed(ranks)}
    cases = sorted(first_with.values(), key=lambda facts: facts.rank)
    return ", ".join(f"{value(facts)} on rank {facts.rank} ({facts.host})" for facts in cases) if cases[1:] else ""


def _sameness(ranks: Sequence[Facts]) -> Iterator[Finding]:
    for name in ranks[0].versions:
        cases = _differences(ranks, lambda facts: facts.versions[name])  # noqa: B023
        if cases:
            yield Finding("fault", f"The ranks' {name} versions differ: {cases}.", "Use one environment on all nodes.")
    cases = _differences(ranks, lambda facts: facts.kind)
    if cases:
        problem = f"The ranks' devices differ, so the bits would depend on who runs what: {cases}."
        yield Finding("fault", problem, "Ask for one kind of node, as with sbatch --constraint.")


def _folder(ranks: Sequence[Facts]) -> Iterator[Finding]:
    leader = ranks[0]
    if leader.folder_problem:
        yield Finding("fault", f"Rank 0 cannot write in {leader.folder_problem}.", "Choose another --run-dir.")
        return
    blind = sorted({facts.host for facts in ranks if not facts.sees_folder})
    if blind:
        yield Finding(
            "warning",
            f"The run folder is not shared with {', '.join(blind)}.",
            f"exact and ddp work, as long as rank 0 is always on {leader.host}. fsdp needs a shared --run-dir.",
        )
    if leader.free_disk < _GIB:
        problem = f"The run folder's disk has only {leader.free_disk / 2**20:.0f} MiB free."
        yield Finding("warning", problem, "Free some, choose another --run-dir, or lower --keep-checkpoints.")


def _hosts(ranks: Sequence[Facts]) -> Iterator[Finding]:
    for host in dict.fromkeys(facts.host for facts in ranks):
        local = [facts for facts in ranks if facts.host == host]
        first = local[0]
        cores = len({core for facts in local for core in facts.cores})
        if first.unusable_gpu and first.device == "cpu":
            fix = "Install a CUDA build of torch that suits the driver, and check CUDA_VISIBLE_DEVICES."
            yield Finding("warning", f"{host} has an NVIDIA GPU that torch cannot use.", fix)
        if len(ranks) > 1 and len(local) < first.gpus:
            problem = f"{host} has {first.gpus} GPUs, but its ranks use {len(local)}."
            yield Finding("warning", problem, f"Start {first.gpus} processes on each node.")
        if cores < len(local):
            fix = "Start fewer processes, or ask for more CPUs (srun --cpus-per-task, mpirun --bind-to none)."
            yield Finding("warning", f"{len(local)} ranks on {host} share {counted(cores, 'core')}.", fix)
        if first.shared_memory is not None and first.shared_memory < _GIB // 4:
            problem = (
                f"/dev/shm on {host} has {first.shared_memory / 2**20:.0f} MiB free; loader workers and NCCL use it."
            )
            yield Finding("warning", problem, "Give the container more, as with docker run --shm-size 8g.")
        skew = first.clock - ranks[0].clock
        if abs(skew) > 30:
            problem = f"The clock of {host} is {abs(skew):.0f} s off that of {ranks[0].host}."
            yield Finding("warning", problem, "Turn on NTP. torch elastic takes a node with a late clock for dead.")


def _link(ranks: Sequence[Facts], timing: Timing | None) -> Iterator[Finding]:
    if timing is None:
        return
    if not timing.right:
        fix = "Suspect the hardware. With NCCL, try NCCL_P2P_DISABLE=1, and tell the cluster's administrators."
        yield Finding("fault", "An all-reduce gave a wrong sum.", fix)
    if len({facts.host for facts in ranks}) > 1 and timing.large_bytes / timing.large_seconds < 50e6:
        fix = f"If there is a faster network, name its interface in {timing.backend.upper()}_SOCKET_IFNAME."
        yield Finding("warning", "The link between the nodes is slow.", fix)

"""`lockstep doctor`."""

import functools
import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from lockstep import locations
from lockstep.cli.parsing.arguments import parse
from lockstep.cluster import environment
from lockstep.cluster.environment import Placement
from lockstep.cluster.launch.entry import launch
from lockstep.durations import to_seconds
from lockstep.locations import Location
from lockstep.run.remote import working_copy
from lockstep.text import counted
from lockstep.tools.doctor.findings import Facts, Finding, Timing, examine


def main(argv: list[str]) -> int:
    return parse(doctor, argv, "lockstep doctor")


def doctor(
    run_dir: Path = Path("runs"),
    nproc: int | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    backend: Literal["auto", "gloo", "nccl"] = "auto",
    timeout: str = "2m",
    dry_run: bool = False,
    local_rank: int | None = None,
) -> int:
    """Check this machine, or the job that torchrun, srun or mpirun starts. The status is 1 if there is a fault.

    Args:
        run_dir: The run folder that the ranks should see, or a URL that each should reach. It need not exist yet.
        nproc: Processes to start on this machine. Unset: one for each GPU, else one.
        device: auto takes the GPUs if there are any.
        backend: What carries the timed all-reduce.
        timeout: How long to wait for a rank that does not come or answer.
        dry_run: Print what the environment says about this process, and connect to nothing.
        local_rank: Accepted for torch.distributed.launch, and ignored.
    """
    seconds = to_seconds(timeout, "--timeout")
    location = locations.parse(run_dir, "--run-dir")
    placement = environment.here()
    if dry_run:
        sys.stdout.write(describe(placement))  # one write, so that the ranks' blocks do not mix
        return 0
    os.environ.setdefault("LOCKSTEP_JOIN_TIMEOUT", timeout)
    if nproc is None and not placement.launched and not environment.default_nproc(placement) and device != "cpu":
        import torch

        nproc = torch.cuda.device_count() or 1
    return launch(functools.partial(_check, location, device, backend, seconds), nproc) or 0


def describe(placement: Placement) -> str:
    """Return what was read from the environment."""
    unknown = "unknown until the ranks meet"
    rows = {
        "host": socket.gethostname(),
        "launcher": placement.launcher,
        "rank": placement.rank,
        "size": placement.size,
        "local rank": unknown if placement.local_rank is None else placement.local_rank,
        "local size": placement.local_size or unknown,
        "address": f"{placement.address}:{placement.ports[0]}" if placement.ports else "none needed",
        "restarted": "yes" if placement.restarted else "no",
    }
    if placement.batch_nodes > 1:
        rows["fault"] = environment.unused_allocation(placement)
    elif placement.batch_tasks > 1:
        rows["note"] = f"This batch script has no srun, so Lockstep starts its {placement.batch_tasks} ranks itself."
    elif placement.launcher == "none" and "WORLD_SIZE" in os.environ:
        rows["note"] = "WORLD_SIZE is set without RANK, so it is ignored."
    return "".join(f"{name}: {value}\n" for name, value in rows.items())


def _check(location: Location, device: str, backend: str, seconds: float) -> int:
    from lockstep.cluster import world
    from lockstep.cluster.health.watchdog import Watchdog
    from lockstep.tools.doctor import measurements

    ranks = world.current()
    run_dir = working_copy.folder_for(location)
    with Watchdog(ranks.monitor, seconds, print):
        link = ranks.connect(device, backend)
        facts = measurements.gather_facts(ranks, link.device, run_dir)
        if ranks.is_leader:
            # Before the all-reduce, so that it is on the screen if that hangs.
            print(
                f"launcher: {ranks.launcher}, {counted(ranks.size, 'rank')}\n\n{_table(facts)}\n",
                flush=True,
            )
        timing = measurements.time_all_reduce(ranks, link) if ranks.size > 1 else None
    findings = examine(facts, timing, is_at_url=isinstance(location, str))
    findings += [Finding("warning", note, "") for note in link.notes]
    if isinstance(location, str):
        store_faults = measurements.try_store(ranks, location)
        findings = store_faults + findings
        if ranks.is_leader and not store_faults:
            print(f"store {location}: every host can write, read and remove objects, and keep a second job out")
    if ranks.is_leader:
        print("\n".join(_verdict(facts, timing, findings, run_dir)), flush=True)
    ranks.barrier()
    return int(any(finding.level == "fault" for finding in findings))


def _table(ranks: Sequence[Facts]) -> str:
    rows = [["rank", "host", "device", "cores", *ranks[0].versions, "run folder"]]
    for facts in ranks:
        device = f"{facts.device} ({facts.kind})"
        sees = "seen" if facts.sees_folder else "not seen"
        folder = "no access" if facts.folder_problem else sees
        rows.append([str(facts.rank), facts.host, device, str(len(facts.cores)), *facts.versions.values(), folder])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _verdict(ranks: Sequence[Facts], timing: Timing | None, findings: list[Finding], run_dir: Path) -> list[str]:
    lines = ["all-reduce: not timed with one process. Try --nproc 2, or start this under your launcher."]
    if timing is not None:
        lines = [
            f"all-reduce over {timing.backend}: {timing.small_seconds * 1e3:.2f} ms for one number, "
            f"{timing.large_seconds * 1e3:.1f} ms for {timing.large_bytes >> 20} MiB "
            f"({timing.large_bytes / timing.large_seconds / 1e9:.2f} GB/s)"
        ]
    if not ranks[0].folder_problem:
        seen = sum(facts.sees_folder for facts in ranks)
        who = "all ranks see it" if seen == len(ranks) else f"{seen} of {len(ranks)} ranks see it"
        lines.append(f"run folder {run_dir.absolute()}: {who}, {ranks[0].free_disk / 2**30:.1f} GiB free")
    lines.append("")
    for found in findings:
        lines.append(f"{found.level}: {found.problem}" + (f"\n  fix: {found.fix}" if found.fix else ""))
    return lines if findings else [*lines, "No faults found."]

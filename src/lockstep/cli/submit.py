"""`lockstep submit`."""

import difflib
import itertools
import math
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from lockstep.cli import train
from lockstep.cli.main import COMMANDS
from lockstep.cli.parsing.arguments import is_flag, parse, split_flag, wants_help
from lockstep.cli.parsing.options import options_of
from lockstep.cli.parsing.values import is_switch
from lockstep.cli.processes import idle_gpus
from lockstep.durations import to_seconds
from lockstep.errors import InputError, suggest
from lockstep.run.remote import download
from lockstep.tools import gpu_share, sbatch
from lockstep.tools.sbatch import Directive

_EXAMPLE = "lockstep submit --nodes 2 --gpus 4 --time 4h -- train digits"
# Beside a rank's own thread, NCCL's proxy spins on a core, and autograd and the checkpoint writer each have a thread.
_EXTRA_CPUS_FOR_A_GPU = 3
_MEMORY_OPTIONS = {"--mem", "--mem-per-cpu", "--mem-per-gpu"}
_SBATCH_SPELLINGS = {
    "-N": "--nodes",
    "-t": "--time",
    "-p": "--partition",
    "-A": "--account",
    "-J": "--name",
    "--job-name": "--name",
    "-c": "--cpus-per-task",
    "--gpus-per-node": "--gpus",
    "--ntasks-per-node": "--nproc",
}


@dataclass(frozen=True)
class Request:
    """Send a command to Slurm, as a job that saves and requeues itself before its time runs out.

    The command comes last, after `--`: `train RECIPE ...`, `doctor`, your own `script.py ...`, or any program.
    Options that are not listed here go to sbatch, such as --mem=64G or --qos=high.
    """

    nodes: int = 1
    """Nodes to ask for."""
    gpus: int = 0
    """GPUs on each node."""
    nproc: int | None = None
    """Processes on each node. Unset: one for each GPU, else one."""
    cpus_per_task: int | None = None
    """CPUs for each process. Unset: a train command's threads and loader workers, and up to 3 more for a GPU."""
    time: str | None = None
    """The limit of one turn in the queue: 4h, 1h30m, or any form that Slurm takes."""
    partition: str | None = None
    """The Slurm partition."""
    account: str | None = None
    """The account to charge."""
    name: str | None = None
    """The job's name. Unset, it is the run folder's or the script's."""
    warning: str | None = None
    """How long before the limit the job is told to save. Unset: 2m, or a quarter of a shorter limit."""
    setup: str | None = None
    """Shell code to run first, such as 'module load cuda'."""
    dry_run: bool = False
    """Print the batch script, and submit nothing."""

    def __post_init__(self) -> None:
        for name, least in (("nodes", 1), ("gpus", 0), ("nproc", 1), ("cpus_per_task", 1)):
            value = getattr(self, name)
            if value is not None and value < least:
                raise InputError(f"--{name.replace('_', '-')} is {value}. Give {least} or more.")


def main(argv: list[str]) -> int:
    flags, command = split_command(argv)
    request_words, passed = split_flags(flags)
    request = parse(Request, request_words, "lockstep submit")
    if not command:
        raise InputError(f"There is no command to submit. Put it last, as in: {_EXAMPLE}")
    command = command[1:] if command[0] == "lockstep" and command[1:] else command
    chose_cpus = request.cpus_per_task is not None or _value(passed, "--cpus-per-gpu") is not None
    if command[0] == "train":
        request = _for_training(request, passed, command[1:])
    program = _program(command)
    request = replace(request, name=request.name or _default_name(command))
    folder = None if any(name in ("--chdir", "-D") for name, _ in passed) else os.getcwd()
    options = directives(request, passed, under_torchrun=_is_torchrun(command))
    script = partial(sbatch.script, command=program, folder=folder, setup=[request.setup] if request.setup else [])
    ample = _with_cpus_and_memory(options, request.partition, chose_cpus)
    if request.dry_run:
        print(script(ample), end="")
        return 0
    if not shutil.which("sbatch"):
        raise InputError(
            "There is no sbatch here. Run this on the cluster's login node, or see the script with --dry-run."
        )
    # Some sites forbid asking for memory, or allow fewer CPUs for a GPU.
    if ample == options or _sbatch(script(ample), "--test-only").returncode == 0:
        return _submit(script(ample), passed)
    status = _submit(script(options), passed)
    print(
        "warning: Slurm would not take the CPUs and memory that suit these GPUs, so the job has the site's defaults. "
        "If it is slow or runs out of memory, give --cpus-per-task and --mem.",
        file=sys.stderr,
    )
    return status


def split_command(argv: list[str]) -> tuple[list[str], list[str]]:
    """Return this command's own words, and the command to submit.

    `--` may be left out where that one is plain to see.
    """
    end = argv.index("--") if "--" in argv else len(argv)
    start = next((at for at in range(end) if _starts_command(argv, at)), None)
    if start is None or end < len(argv):
        return argv[:end], argv[end + 1 :]
    flags = argv[:start]
    command = argv[start:]
    if command[0] not in ("train", "lockstep"):
        return flags, command
    # `lockstep submit train digits --nodes 2` can mean only one thing.
    rest = command
    command = []
    while rest:
        word = rest.pop(0)
        name, value = split_flag(word)
        if name not in ("--nodes", "--gpus", "--time", "--partition", "--account", "--dry-run", "--help"):
            command.append(word)
        else:
            flags += [word, rest.pop(0)] if rest and value is None and name not in ("--dry-run", "--help") else [word]
    return flags, command


def split_flags(words: list[str]) -> tuple[list[str], list[Directive]]:
    """Return the words that are for `Request`, and the options that are for sbatch."""
    known = {option.label: option for option in options_of(Request)}
    request_words: list[str] = ["--help"] if wants_help(words) else []
    passed: list[Directive] = []
    rest = [] if request_words else list(words)
    while rest:
        word = rest.pop(0)
        if not is_flag(word) and not re.match(r"-[A-Za-z]", word):
            raise InputError(
                f"{word!r} is neither an option nor a command. Put the command after --, as in: {_EXAMPLE}"
            )
        name, value = split_flag(word) if word.startswith("--") else (word[:2], word[2:] or None)
        name = _SBATCH_SPELLINGS.get(name, name)
        if value is None and rest and not is_flag(rest[0]) and not (name in known and is_switch(known[name].kind)):
            value = rest.pop(0)
        if name in known:
            request_words.append(name if value is None else f"{name}={value}")
            continue
        near = difflib.get_close_matches(name, known, n=1, cutoff=0.88)
        if near and name != "--gpus-per-task":
            raise InputError(f"There is no option {name}. Did you mean {near[0]}?")
        passed.append((name, value))
    return request_words, passed


def directives(request: Request, passed: list[Directive], under_torchrun: bool = False) -> list[Directive]:
    """Return the job's sbatch options. One that the user passed replaces Lockstep's own.

    torchrun starts a node's ranks itself, and USR1 would kill it. Its ranks watch the job's end instead.
    """
    limit, seconds = sbatch.time_limit(request.time) if request.time else (None, float("inf"))
    warning = to_seconds(request.warning, "--warning") if request.warning else min(120, seconds / 4)
    if not warning < min(seconds, 65536):
        raise InputError(f"--warning {request.warning} leaves no time to train. Keep it below --time, and below 18h.")
    if under_torchrun and request.warning:
        raise InputError("The warning signal would kill torchrun. Leave out --warning, or submit the script itself.")
    if any(name == "--signal" and re.match("R?BR?:", value or "") for name, value in passed):
        raise InputError("With B:, the signal goes to the batch script, and not to the ranks. Leave out the B:.")
    given = {name for name, _ in passed}
    own_layout = given & {"-n", "--ntasks", "--ntasks-per-gpu"} and request.nproc is None
    tasks = request.nproc or request.gpus or _gres_gpus(passed) or 1
    cpus = request.cpus_per_task
    if under_torchrun and tasks > 1:
        cpus = cpus or tasks
        tasks = 1
    values = {
        "--job-name": request.name,
        "--nodes": request.nodes,
        "--ntasks-per-node": None if own_layout else tasks,
        # Not --gpus-per-task: NCCL is fastest when a process can see its neighbours' GPUs.
        "--gpus-per-node": request.gpus or None,
        # Under device cgroups, --gpus-per-task hides those from it, and NCCL fails with "invalid device ordinal".
        "--gpu-bind": "none" if "--gpus-per-task" in given and "--tres-bind" not in given else None,
        "--cpus-per-task": None if "--cpus-per-gpu" in given and request.cpus_per_task is None else cpus,
        "--time": limit,
        "--partition": request.partition,
        "--account": request.account,
        "--signal": None if under_torchrun else f"USR1@{max(1, round(warning))}",
        "--open-mode": "append",
    }
    ours: list[Directive] = [(name, str(value)) for name, value in values.items() if value and name not in given]
    return [*ours, *([] if given & {"--no-requeue", "--requeue"} else [("--requeue", None)]), *passed]


def _is_torchrun(command: list[str]) -> bool:
    modules = (("-m", "torch.distributed.run"), ("-m", "torch.distributed.launch"))
    return Path(command[0]).name == "torchrun" or any(pair in modules for pair in itertools.pairwise(command))


def _value(options: list[Directive], *names: str) -> str | None:
    return next((value for name, value in reversed(options) if name in names), None)


def _count(options: list[Directive], *names: str) -> int:
    """Return the number at the end of an option's value, as in `2` or `a100:2`, or 0 without the option."""
    found = re.search(r"\d+$", _value(options, *names) or "")
    return int(found[0]) if found else 0


def _gres_gpus(passed: list[Directive]) -> int:
    return gpu_share.gpus_in(_value(passed, "--gres") or "")


def _tasks_and_gpus(options: list[Directive]) -> tuple[int, int]:
    """Return the tasks and the GPUs on one node, in whichever way sbatch's options give them."""
    nodes = _count(options, "--nodes")
    tasks = _count(options, "--ntasks-per-node") or math.ceil(_count(options, "--ntasks", "-n") / nodes)
    gpus = _count(options, "--gpus-per-node") or _gres_gpus(options) or math.ceil(_count(options, "-G") / nodes)
    tasks = tasks or gpus * _count(options, "--ntasks-per-gpu") or 1
    return tasks, gpus or tasks * _count(options, "--gpus-per-task")


def _with_cpus_and_memory(options: list[Directive], partition: str | None, chose_cpus: bool) -> list[Directive]:
    """Add the GPUs' share of a node's CPUs and memory to the options.

    Slurm's default for a GPU job is often one CPU a task, and a few GB.
    """
    tasks, gpus = _tasks_and_gpus(options)
    if not gpus:
        return options
    share = gpu_share.share_of_gpu(_describe_nodes(), gpus, partition)
    added = {}
    needed = _count(options, "--cpus-per-task") or 1
    cpus = max(needed, gpus // tasks) + _EXTRA_CPUS_FOR_A_GPU * math.ceil(gpus / tasks)
    if share.cpus is not None:
        cpus = min(cpus, share.cpus * gpus // tasks)
    if not chose_cpus and cpus > needed:
        added["--cpus-per-task"] = str(cpus)
    if share.memory_mb and _MEMORY_OPTIONS.isdisjoint(name for name, _ in options):
        added["--mem"] = f"{share.memory_mb * gpus // 1024}G"
    return [*(option for option in options if option[0] not in added), *added.items()]


def _describe_nodes() -> str:
    command = ["sinfo", "--noheader", "--exact", f"--format={gpu_share.SINFO_FORMAT}"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _starts_command(argv: list[str], at: int) -> bool:
    word = argv[at]
    before = argv[at - 1] if at else ""
    takes_value = {option.label for option in options_of(Request) if not is_switch(option.kind)}
    if _SBATCH_SPELLINGS.get(before, before) in takes_value or is_flag(word):
        return False
    return word in COMMANDS or word == "lockstep" or word.endswith(".py") or Path(word).name.startswith("python")


def _for_training(request: Request, passed: list[Directive], argv: list[str]) -> Request:
    """Find now the mistakes that would otherwise show after hours in the queue."""
    job = train.resolve(argv)
    config = job.config
    if job.launch.spans_nodes:
        raise InputError("Slurm starts the nodes. Leave out --nnodes and --rdzv-endpoint, and give submit --nodes.")
    if any(name in ("-a", "--array") and not (value or "").endswith("%1") for name, value in passed):
        raise InputError(
            f"All tasks of the array would train in {config.run_dir}. Submit a script that makes a run folder from "
            "SLURM_ARRAY_TASK_ID, or end --array with %1 to run them one after another."
        )
    nproc = request.nproc or job.launch.nproc
    tasks = [int(value) for name, value in passed if name in ("-n", "--ntasks") and value and value.isdecimal()]
    ranks = tasks[-1] if tasks else request.nodes * (nproc or request.gpus or _gres_gpus(passed) or 1)
    if ranks > 1 and config.micro_batch_size is None and (config.fresh or not download.has_run(config.run_dir)):
        size = next(size for size in range(max(1, config.batch_size // ranks), 0, -1) if config.batch_size % size == 0)
        raise InputError(
            f"{ranks} processes need micro-batches to share. Add --micro-batch-size {size} to the command."
        )
    local_tasks, gpus = _tasks_and_gpus(directives(replace(request, nproc=nproc), passed))
    # The only task of a job starts its own processes.
    idle = idle_gpus(config, gpus, local_tasks if ranks > 1 else job.launch.nproc, request.nodes)
    if idle:
        print(f"warning: {idle}", file=sys.stderr)
    own_cpus = 1 if _value(passed, "--cpus-per-gpu") else config.threads + config.workers
    cpus = request.cpus_per_task or own_cpus
    name = request.name or Path(config.run_dir).name
    return replace(request, nproc=nproc, name=name, cpus_per_task=cpus if cpus > 1 else request.cpus_per_task)


def _program(command: list[str]) -> list[str]:
    first = command[0]
    if first in COMMANDS:
        return [sys.executable, "-m", "lockstep", *command]
    if first.endswith(".py"):
        if not os.path.isfile(first):
            raise InputError(f"There is no file {first} in {os.getcwd()}. Submit from the folder that has it.")
        return [sys.executable, *command]
    if first.startswith("-") or ("/" not in first and not first.startswith("python") and not shutil.which(first)):
        raise InputError(f"{first!r} is not a Lockstep command, a Python file or a program. {suggest(first, COMMANDS)}")
    return command


def _default_name(command: list[str]) -> str:
    return Path(next((word for word in command if word.endswith(".py")), command[0])).stem


def _make_output_folders(passed: list[Directive]) -> None:
    """Make the folders for the job's output files.

    Slurm 22.05 fails a job with no word if its output has nowhere to go.
    """
    start = next((value for name, value in passed if name in ("-D", "--chdir") and value), ".")
    for name, value in passed:
        if name in ("-o", "--output", "-e", "--error") and value and "%" not in os.path.dirname(value):
            folder = Path(start, value).parent
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"Cannot make {folder}: {error.strerror}. Give {name} another folder.") from None


def _sbatch(text: str, *flags: str) -> subprocess.CompletedProcess[bytes]:
    # Submitted from within a job, the script would inherit that one's memory, and srun refuses two kinds of request.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_MEM_PER_")}
    waits_for_the_job = not flags and re.search(r"^#SBATCH (--wait|-W)$", text, re.MULTILINE)
    seconds = None if waits_for_the_job else 300  # with a full queue, sbatch tries again for ever
    try:
        return subprocess.run(
            ["sbatch", *flags], input=os.fsencode(text), capture_output=True, env=environment, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"sbatch has not answered in {seconds} s. Look in squeue before you submit again.") from None


def _submit(text: str, passed: list[Directive]) -> int:
    _make_output_folders(passed)
    done = _sbatch(text)
    said, complaint = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
    job = re.search(r"^(?:Submitted batch job )?(\d+)", said, re.MULTILINE)
    if done.returncode and not job:
        raise InputError(f"Slurm refused the job. See the script with --dry-run.\n{complaint.strip()}")
    sys.stderr.write(complaint)
    sys.stdout.write(said)
    if job and not {name for name, _ in passed} & {"--parsable", "--output", "-o", "--array", "-a", "--chdir", "-D"}:
        print(f"Its output goes to slurm-{job[1]}.out. `scancel {job[1]}` ends it for good.")
    return done.returncode

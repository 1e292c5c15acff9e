"""Finding what a launch starts from: nothing, its own newest checkpoint, or that of another run, which is only read."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from lockstep import locations
from lockstep.checkpoint import other_nodes
from lockstep.cluster.replay_request import Replay
from lockstep.config import Config
from lockstep.data.conventions import Conventions
from lockstep.errors import InputError
from lockstep.job.advice import Advice
from lockstep.job.runtime import Runtime
from lockstep.locations import Location
from lockstep.run import layout, lineage, manifest
from lockstep.run.manifest import Manifest
from lockstep.run.reader import Run
from lockstep.run.remote import download
from lockstep.run.remote.bucket import StoreError
from lockstep.run.remote_store import open_store
from lockstep.run.store import RunStore
from lockstep.run.tensors import checkpoints
from lockstep.text import listed


class Validation(NamedTuple):
    """A validation of an ancestor, for a branch's new schedule to catch up on."""

    row: dict[str, Any]
    eval_every: int | None  # of the launch that made it


class Parent(NamedTuple):
    """The run that a new branch starts from."""

    location: Location
    folder: Path  # that has its checkpoint, on the leader's machine
    id: str
    manifest: Manifest  # of the checkpoint at the fork
    validations: list[Validation]  # its ancestors' and its own, in order
    known_from: int  # the steps up to this one are those of an ancestor that is not at hand
    config: Config  # of its last launch


class StartingPoint(NamedTuple):
    """What a launch has found. It has a `checkpoint`, a `parent` or neither."""

    store: RunStore
    fresh: bool
    """Whether a run that is in the folder must be moved aside."""
    saved_steps: list[int]
    """The steps of the checkpoints that the leader has seen in the folder."""
    checkpoint: Manifest | None
    """The newest whole checkpoint of the run itself."""
    parent: Parent | None
    conventions: Conventions
    """The rules that the run has begun under."""
    defaults: dict[str, Any]
    """The defaults that have changed since it began, as they were then."""

    @property
    def source(self) -> Manifest | None:
        """The checkpoint to load, whether it is the run's or its parent's."""
        return self.parent.manifest if self.parent else self.checkpoint


@contextmanager
def find(runtime: Runtime, replay: Replay | None) -> Iterator[StartingPoint]:
    """Give every rank the starting point. Load it inside the block, where no other job can prune the checkpoint."""
    config = runtime.config
    world = runtime.world
    store = open_store(config.run_dir, world.restarted, runtime.console.say)
    try:
        world.on_leader(store.connect)
        # A requeued job must not start again. Only the leader knows: a node that has just joined counts no restart.
        fresh = world.on_leader(
            lambda: config.fresh and (not world.restarted or store.is_stale(world.placement.restarted_by))
        )
        checkpoint, saved_steps = world.on_leader(lambda: _lock_and_read(runtime, store, fresh))
        if not fresh:
            other_nodes.check(world, store.shown, runtime.advice)
        parent = world.on_leader(lambda: _parent_to_start_from(config, checkpoint))
        conventions, defaults = _rules_of_run(checkpoint, parent, replay)
        yield StartingPoint(store, fresh, saved_steps, checkpoint, parent, conventions, defaults)
    finally:
        store.unlock()


@contextmanager
def reading_parent(checkpoint: Path) -> Iterator[None]:
    """Explain a failed read if the parent, which may still be training, has just pruned that checkpoint."""
    try:
        yield
    except (InputError, OSError):
        if checkpoint.exists():
            raise
        raise InputError(
            f"The parent has removed {checkpoint} while the branch was starting, as it has saved newer ones. "
            "Try again, or give the parent keep_every, and branch from one of the checkpoints that it then keeps."
        ) from None


def _lock_and_read(runtime: Runtime, store: RunStore, fresh: bool) -> tuple[Manifest | None, list[int]]:
    store.check(fresh)
    store.lock(create=False)
    try:
        newest = None if fresh else store.newest_checkpoint()
    except InputError as error:
        raise InputError(f"{error}\nTo start again: {runtime.advice.again(fresh=True)}") from None
    return newest, store.saved_steps()


def _rules_of_run(
    checkpoint: Manifest | None, parent: Parent | None, replay: Replay | None
) -> tuple[Conventions, dict[str, Any]]:
    """Return the conventions and the earlier defaults, from the best record of how the run began."""
    record: Mapping[str, Any] | None = checkpoint
    if record is None and replay is not None:
        record = replay.launch
    if record:
        return Conventions(**record["conventions"]), record["defaults"]
    if parent is not None:
        # A branch must be able to repeat its parent. But it is a new run, so it gets a new run's checks.
        inherited = Conventions(**parent.manifest["conventions"])
        return inherited._replace(right_by_default=True), parent.manifest["defaults"]
    return Conventions(), {}


def _parent_to_start_from(config: Config, checkpoint: Manifest | None) -> Parent | None:
    """Return the parent if the run is a branch that has not saved yet."""
    if config.branch_from is None:
        return None
    folder, step = manifest.parse_place(config.branch_from)
    _refuse_parents_folder(config, folder)
    if checkpoint is None:
        return _read_parent(folder, step)
    _refuse_other_fork(config, checkpoint, folder, step)
    return None


def _refuse_parents_folder(config: Config, parent_dir: Location) -> None:
    run_dir = Path(locations.resolved(config.run_dir))
    parents = Path(locations.resolved(parent_dir))
    problem = f"A branch is a new run, and cannot be in its parent's folder, {parent_dir}. Give another --run-dir"
    if run_dir == parents:
        raise InputError(f"{problem}: {Advice(config).new_run(branch_from=config.branch_from)}")
    if run_dir.is_relative_to(parents / layout.CHECKPOINTS):
        raise InputError(f"{problem}.")


def _refuse_other_fork(config: Config, checkpoint: Manifest, parent_dir: Location, step: int | None) -> None:
    """Refuse to resume a run that did not begin where `branch_from` says."""
    branch = checkpoint["branch"]
    if branch is None:
        began = "is no branch"
    else:
        is_other_parent = _id_of(parent_dir) not in (None, branch["parent_id"])
        if not is_other_parent and step in (None, branch["step"]):
            return
        began = f"branched from {branch['parent']}@{branch['step']}"
    advice = Advice(config)
    raise InputError(
        f"branch_from is {config.branch_from}, but the run in {config.run_dir} {began}.\n"
        f"To resume that: {advice.again(branch_from=None)}\n"
        f"To branch into another --run-dir: {advice.new_run(branch_from=config.branch_from)}"
    )


def _id_of(location: Location) -> str | None:
    """Return the id of the run that is there, if any. A branch that has saved needs neither it nor its store."""
    with suppress(StoreError):
        if download.has_run(location):
            return Run(location).id
    return None


def _read_parent(folder: Location, step: int | None) -> Parent:
    run = Run(folder)
    steps = run.saved_steps()
    if not steps or (step is not None and step not in steps):
        missing = "no checkpoint" if step is None else f"no checkpoint of step {step}"
        others = f"It has those of the steps {listed(steps, 40)}." if steps else "It has none yet."
        raise InputError(f"{folder} has {missing} to branch from. {others} With keep_every, a run keeps more of them.")

    checkpoint = run.checkpoint(steps[-1] if step is None else step)
    with reading_parent(checkpoint):
        fault = checkpoints.damage(checkpoint)
        if fault:
            raise InputError(f"{checkpoint} is damaged: {fault}. Branch from another of the steps {listed(steps, 40)}.")
        content = manifest.read(checkpoint)
    ancestry = lineage.ancestry(run)
    known_from = lineage.start_of(ancestry[-1])
    validations = _validations(ancestry)
    return Parent(locations.absolute(folder), run.path.absolute(), run.id, content, validations, known_from, run.config)


def _validations(ancestry: list[Run]) -> list[Validation]:
    """Return the validations of the first run, and those of its ancestors that lead up to it, in step order."""
    by_step: dict[int, Validation] = {}
    last_step = math.inf
    for run in ancestry:
        launches = run.launches()
        for row in run.metrics():
            is_validation = row["split"] == "val" and "epoch" in row  # a row from trainer.log has no epoch
            if is_validation and row["step"] <= last_step:
                earlier = [launch for launch in launches if launch["step"] < row["step"]]
                eval_every = earlier[-1]["config"]["eval_every"] if earlier else run.config.eval_every
                by_step[row["step"]] = Validation(row, eval_every)
        last_step = min(last_step, lineage.start_of(run))
    return [by_step[step] for step in sorted(by_step)]

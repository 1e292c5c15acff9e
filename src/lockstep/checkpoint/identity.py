"""Describing this launch's job: what each checkpoint records of it, and what a resume compares with that record.

`Facts` and `JobEntries` in run/manifest.py say what each entry means.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from lockstep.checkpoint import comparison
from lockstep.checkpoint.starting_point import Parent, StartingPoint
from lockstep.config import Config
from lockstep.data.fingerprint.holdings import Holdings
from lockstep.data.order import Order
from lockstep.data.stream.reader import REPEATABILITY_ADVICE
from lockstep.errors import InputError
from lockstep.job import launch_record
from lockstep.job.arguments import Arguments
from lockstep.job.differences import PER_RANK, check_ranks
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.job.strategies import STRATEGIES
from lockstep.optim import optimizers
from lockstep.optim.best import Goal
from lockstep.optim.schedule import allowing_repairs
from lockstep.run import codec
from lockstep.run.manifest import Branch, Facts, JobEntries, Manifest
from lockstep.run.recipe_record import config_of, name_of, settings_of
from lockstep.text import listed
from lockstep.version import __version__

FIXED = (
    "seed",
    "batch_size",
    "micro_batch_size",
    "drop_last",
    "shuffle",
    "scheduler_interval",
    "clip_grad_norm",
    "ema",
    "init_from",
    "best_metric",
    "best_mode",
    "precision",
    "compile",
    "channels_last",
    "threads",
    "per_micro_batch",
)
"""The fields of Config that a resume cannot change. Except under ddp, `sync_batchnorm` is one too."""


class Identity:
    """The job of this launch. Every rank builds it before a checkpoint is loaded, and all must get the same.

    Attributes:
        facts: What a resume must have in common with its run.
        machine: What decides the bits on the leader. Until `check_machine`, it is that of the last launch.
        branch: Where the run has branched from another, if it has.
    """

    def __init__(
        self,
        runtime: Runtime,
        arguments: Arguments,
        start: StartingPoint,
        replica: Replica,
        state: TrainState,
        order: Order,
        total_steps: int | None,
        goal: Goal,
    ) -> None:
        self._runtime = runtime
        self._state = state
        self._order = order
        self._goal = goal
        self._cwd = runtime.world.broadcast(str(Path.cwd()))
        self._holdings = Holdings(replica.feeds.inspector.holdings)
        self.conventions = start.conventions
        self.defaults = start.defaults
        self.machine = start.source["machine"] if start.source else {}
        self.branch = start.checkpoint["branch"] if start.checkpoint else None

        settings = _fixed_settings(runtime.config) | _recipe_settings(arguments.recipe) | arguments.adapter.settings()
        data = self._describe_data(arguments, replica)
        self._check_ranks_agree(settings, data, replica.description["weights"])
        self.facts: Facts = {
            "recipe": name_of(arguments.recipe).rpartition(":")[2] if arguments.recipe else None,
            "settings": settings,
            "data": data,
            "weights": replica.description["weights"],
            "layers": replica.description["layers"],
            "optimizer": self._describe_optimizers(),
            "state": sorted(arguments.state),
            "scheduler": self._describe_schedules(total_steps),
            "length": total_steps,
            "torch": launch_record.versions(runtime.device)["torch"],
        }
        recorded_params = config_of(runtime.config)["params"]
        if recorded_params:
            self.facts["params"] = recorded_params
        if arguments.phases:
            self.facts["step"] = listed([f"{phase.name} every {phase.every}" for phase in state.phases], 99)
        elif arguments.batch_loss:
            self.facts["step"] = "a batch_loss"

    def manifest_entries(self, step_fingerprint: Any) -> JobEntries:
        """Return what a checkpoint of the current step records of the job."""
        return {
            "identity": self.facts,
            "holdings": self._holdings.record(self._data_period()),
            "step_fingerprint": step_fingerprint,
            "machine": self.machine,
            "cwd": self._cwd,
            "lockstep": __version__,
            "config": config_of(self._runtime.config),
            "conventions": self.conventions._asdict(),
            "defaults": self.defaults,
            "higher_is_better": self._goal.higher,
            "branch": self.branch,
            "origin": list(self._order.origin),
            "order": self._order.state_dict(self._state.step),
        }

    def digest(self) -> str:
        """Return a hash of `facts`, by which a run without a checkpoint knows its own job."""
        return hashlib.sha256(json.dumps(self.facts, sort_keys=True).encode()).hexdigest()

    def as_compared_with(self, saved: Manifest) -> Facts:
        """Return `facts` in the form that is compared with a checkpoint's.

        A moved folder and a new length do not show as other settings or schedules. Changed holdings show as other data.
        """
        old = saved["identity"]
        facts = self.facts.copy()
        old_cwd = saved["cwd"] or self._cwd
        facts["settings"] = comparison.with_old_paths(old["settings"], facts["settings"], old_cwd, self._cwd)
        facts["data"] = dict(facts["data"])
        for split, names in self._holdings.changed(saved["holdings"]).items():
            facts["data"][split] = facts["data"][split] | {"fingerprint": None, "changed": names}
        facts["scheduler"] = allowing_repairs(old["scheduler"], self._describe_schedules(old["length"]))
        return facts

    def go_on_from(self, saved: Manifest) -> None:
        """Keep the data's hashes from the run's start. Call this once that checkpoint's state is loaded."""
        self._holdings.go_on_from(saved["holdings"], self._data_period())

    def branch_from(self, parent: Parent, changes: list[str]) -> None:
        """Record that the run is a new branch."""
        step = parent.manifest["step"]
        self.branch = Branch(parent=str(parent.location), parent_id=parent.id, step=step, changes=changes)

    def check_machine(self) -> None:
        """Say what would keep a rank from giving the bits of the others, or of the last launch. All ranks call this."""
        world = self._runtime.world
        notices = self._runtime.notices
        leaders, *others = world.all_gather(launch_record.machine(self._runtime.device))
        for name, old, new in launch_record.machine_changes(self.machine, leaders):
            notices.leave_promise(f"{name} was {old} and is now {new}")
        self.machine = leaders

        for rank, machine in enumerate(others, 1):
            if machine != leaders:
                host = world.hosts[rank]
                for name, here, there in launch_record.machine_changes(leaders, machine):
                    notices.leave_promise(f"{name} is {here} on rank 0, but {there} on rank {rank} ({host})")
                break

    def _data_period(self) -> int:
        """Return a number that stays the same while the data must. With `state=`, it may change at any step."""
        step = self._state.step
        return step if self._state.user else self._order.place(step).epoch

    def _describe_data(self, arguments: Arguments, replica: Replica) -> dict[str, Any]:
        datasets = {"train": arguments.train}
        datasets |= {f"val {name}".strip(): dataset for name, dataset in arguments.val_sets.items()}
        datasets |= arguments.adapter.datasets()

        data: dict[str, Any] = {"val": None}
        for split, found in replica.feeds.inspector.inspect(datasets, self._runtime.config.batch_size).items():
            data[split] = found.description
            self._holdings.add(split, datasets[split], found.holdings)
            if not found.repeatable:
                self._runtime.notices.leave_promise(
                    f"a sample of the {split} dataset differs when it is read twice under one seed, so the dataset or "
                    "collate keeps state, or has a generator that Lockstep cannot reach, such as a new default_rng() "
                    "for each sample. Draw from the global generators, or from one that is an attribute"
                )
        order = self._order.describe()
        if order:
            data["order"] = order
        return data

    def _check_ranks_agree(self, settings: dict[str, Any], data: dict[str, Any], weights: dict[str, str]) -> None:
        world = self._runtime.world
        common_settings = {name: value for name, value in settings.items() if name not in PER_RANK}
        by_rank = world.all_gather({"data": data, "settings": common_settings, "weights": weights})

        def differs(split: str) -> bool:
            return any(described["data"].get(split) != by_rank[0]["data"].get(split) for described in by_rank)

        if "order" in data and differs("order"):
            raise InputError(self._order.explain_difference())
        for split, description in data.items():
            is_stream = description is not None and description["length"] is None
            if is_stream and differs(split):
                raise InputError(f"The {split} stream gives the ranks different samples. {REPEATABILITY_ADVICE}")
        check_ranks(by_rank, world.hosts, "data, settings or weights")
        check_ranks(self._holdings.shared(world.all_gather), world.hosts, "data")

    def _describe_optimizers(self) -> dict[str, Any]:
        described = {}
        for phase in self._state.phases:
            for number, optimizer in enumerate(phase.update.optimizers):
                described[phase.key("optimizer", number)] = _describe_optimizer(optimizer)
        return _unwrap_single(described, "optimizer")

    def _describe_schedules(self, total_steps: int | None) -> Any:
        """Return the schedules before any step, over a run of this length."""
        described = {}
        for phase in self._state.phases:
            for number, schedule in enumerate(phase.schedules):
                every = 1 if schedule.by_epoch else phase.every
                steps = None if total_steps is None else total_steps // every
                described[phase.key("scheduler", number)] = schedule.describe(steps, self._order.steps_per_epoch)
        return _unwrap_single(described, "scheduler")


def _fixed_settings(config: Config) -> dict[str, Any]:
    names = (*FIXED, "sync_batchnorm") if STRATEGIES[config.strategy].promises_equal_bits else FIXED
    values = config.to_dict()
    return {name: values[name] for name in names}


def _recipe_settings(recipe: Any) -> dict[str, Any]:
    """Return the recipe's fields that a resume cannot change. `data` may move, as the data's hashes stand for it."""
    if not recipe:
        return {}
    may_change = ("data", *recipe.may_change)
    return {name: codec.plain(value) for name, value in settings_of(recipe).items() if name not in may_change}


def _describe_optimizer(optimizer: Any) -> dict[str, Any]:
    pairs = zip(optimizers.hyperparameters(optimizer), optimizer.param_groups, strict=True)
    groups = [codec.plain(values) | {"parameters": len(group["params"])} for values, group in pairs]
    return {"class": type(optimizer).__name__, "group": groups}


def _unwrap_single(described: dict[str, Any], plain_key: str) -> Any:
    """Return a plain run's one description as it is, and several by their names."""
    return described[plain_key] if list(described) == [plain_key] else described

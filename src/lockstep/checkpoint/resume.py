"""Going on from a checkpoint: describing this launch, comparing it with the run, and loading the state."""

from pathlib import Path
from typing import Any

from lockstep.checkpoint import identity
from lockstep.checkpoint.checkpointer import Checkpointer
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
from lockstep.optim import optimizers
from lockstep.optim.best import Best, Goal
from lockstep.optim.schedule import allowing_repairs
from lockstep.run import codec
from lockstep.run.recipe_record import name_of, settings_of
from lockstep.text import listed
from lockstep.version import __version__


class Identity:
    """What a resume must have in common with its run, and what it should. Every checkpoint holds it."""

    def __init__(
        self, runtime: Runtime, given: Arguments, replica: Replica, state: TrainState, order: Order, steps: int | None
    ) -> None:
        world, recipe = runtime.world, given.recipe
        self._runtime, self._state, self._order, self.conventions = runtime, state, order, replica.feeds.conventions
        self.cwd = world.broadcast(str(Path.cwd()))
        self.machine: dict[str, Any] = {}  # of the last launch
        self.branch: dict[str, Any] | None = None  # its parent, the step of the fork, and what has changed
        self.holdings = Holdings(replica.feeds.inspector.holdings)
        self.defaults: dict[str, Any] = {}  # those that have changed since the run began, as they were then
        self.higher_is_better: bool | None = None
        own = settings_of(recipe) if recipe else {}
        settings = identity.fixed_settings(runtime.config) | {
            name: codec.plain(value) for name, value in own.items() if name not in ("data", *recipe.may_change)
        }
        settings |= given.adapter.settings()
        datasets = {"train": given.train} | {f"val {name}".strip(): own for name, own in given.val_sets.items()}
        datasets |= given.adapter.datasets()
        data = {"val": None} | {split: self._look_at(replica, split, dataset) for split, dataset in datasets.items()}
        if described := order.describe():
            data["order"] = described
        shared = {name: value for name, value in settings.items() if name not in PER_RANK}
        everyone = world.all_gather({"data": data, "settings": shared, "weights": replica.description["weights"]})
        if described and any(own["data"].get("order") != everyone[0]["data"].get("order") for own in everyone):
            raise InputError(order.explain_difference())
        for split in (split for split, own in data.items() if own and own["length"] is None):
            if any(own["data"].get(split) != everyone[0]["data"].get(split) for own in everyone):
                raise InputError(f"The {split} stream gives the ranks different samples. {REPEATABILITY_ADVICE}")
        check_ranks(everyone, world.hosts, "data, settings or weights")
        check_ranks(self.holdings.shared(world.all_gather), world.hosts, "data")
        self.facts: dict[str, Any] = replica.description | {
            "recipe": name_of(recipe).rpartition(":")[2] if recipe else None,
            "settings": settings,
            "data": data,
            "state": sorted(given.state),
            "length": steps,
            "torch": launch_record.versions(runtime.device)["torch"],
            "optimizer": self._each("optimizer", [_describe(own) for p in state.phases for own in p.update.optimizers]),
            "scheduler": self.schedules(steps),
        }
        if given.phases or given.batch_loss:
            self.facts["step"] = (
                listed([f"{p.name} every {p.every}" for p in state.phases], 99) if given.phases else "a batch_loss"
            )

    def schedules(self, steps: int | None) -> Any:
        """The schedules before any step, over a run of this length."""
        return self._each(
            "scheduler",
            [
                schedule.describe(
                    steps and steps // (1 if schedule.by_epoch else phase.every), self._order.steps_per_epoch
                )
                for phase in self._state.phases
                for schedule in phase.schedules
            ],
        )

    def check_machine(self) -> None:
        """At a loop's start, say what would keep a rank from giving the bits of the others, or of the last launch."""
        world, notices = self._runtime.world, self._runtime.notices
        now, *others = world.all_gather(launch_record.machine(self._runtime.device))
        for name, was, is_now in launch_record.machine_changes(self.machine, now):
            notices.leave_promise(f"{name} was {was} and is now {is_now}")
        unequal = [(rank, launch_record.machine_changes(now, own)) for rank, own in enumerate(others, 1) if own != now]
        for rank, changes in unequal[:1]:
            for name, here, there in changes:
                notices.leave_promise(f"{name} is {here} on rank 0, but {there} on rank {rank} ({world.hosts[rank]})")
        self.machine = now

    def header(self) -> dict[str, Any]:
        """Its entries in a checkpoint's manifest."""
        return {
            "lockstep": __version__,
            "config": self._runtime.config.to_dict(),
            "identity": self.facts,
            "conventions": self.conventions._asdict(),
            "defaults": self.defaults,
            "higher_is_better": self.higher_is_better,
            "lacks_some_state": False,
            "origin": list(self._order.origin),
            "order": self._order.state_dict(self._state.step),
            "branch": self.branch,
            "cwd": self.cwd,
            "machine": self.machine,
            "holdings": self.holdings.record(self.data_period()),
        }

    def data_period(self) -> int:
        """Return a number that stays while the data must. What is in `state=` may change at any step."""
        return self._state.step if self._state.user else self._order.place(self._state.step).epoch

    def as_compared_with(self, manifest: dict[str, Any]) -> dict[str, Any]:
        """`facts`, without the differences from that checkpoint's that follow from a move or from the run's length."""
        before = manifest["identity"]
        facts = identity.with_old_paths(before, self.facts, manifest["cwd"] or self.cwd, self.cwd)
        data = dict(facts["data"])
        for split, names in self.holdings.changed(manifest["holdings"]).items():
            data[split] = data[split] | {"fingerprint": None, "changed": names}
        schedules = allowing_repairs(before["scheduler"], self.schedules(before["length"]))
        return facts | {"data": data, "scheduler": schedules}

    def _look_at(self, replica: Replica, split: str, dataset: Any) -> dict[str, Any]:
        look = replica.feeds.inspector.inspect(dataset, split, self._runtime.config.batch_size)
        self.holdings.add(split, dataset, look.holdings)
        if not look.repeatable:
            self._runtime.notices.leave_promise(
                f"a sample of the {split} dataset differs when it is read twice under one seed, so the dataset or "
                "collate keeps state, or has a generator that Lockstep cannot reach, such as a new default_rng() for "
                "each sample. Draw from the global generators, or from one that is an attribute"
            )
        return look.description

    def _each(self, what: str, described: list[Any]) -> Any:
        """One description as it is, and several by their names."""
        parts = [(phase, phase.schedules if what == "scheduler" else phase.optimizers) for phase in self._state.phases]
        keys = [phase.key(what, number) for phase, own in parts for number in range(len(own))]
        return described[0] if keys == [what] else dict(zip(keys, described, strict=True))


def _describe(optimizer: Any) -> dict[str, Any]:
    groups = zip(optimizers.hyperparameters(optimizer), optimizer.param_groups, strict=True)
    described = [codec.plain(values) | {"parameters": len(group["params"])} for values, group in groups]
    return {"class": type(optimizer).__name__, "group": described}


def restore(
    runtime: Runtime, state: TrainState, manifest: dict[str, Any], checkpointer: Checkpointer, now: Identity,
    order: Order, goal: Goal,
) -> None:  # fmt: skip
    config, notices, step = runtime.config, runtime.notices, manifest["step"]
    identity.check_resume(
        manifest["identity"], now.as_compared_with(manifest), step, Path(config.run_dir), runtime.advice
    )
    order.load_state_dict(manifest["order"], is_branch=False)
    state.load_state_dict(checkpointer.restore(manifest, state.model), step)
    now.machine, now.branch = manifest["machine"], manifest["branch"]
    now.holdings.go_on_from(manifest["holdings"], now.data_period())
    if state.best.step is not None and goal.higher != manifest["higher_is_better"]:
        state.best = Best()
        notices.warn(f"the run has so far kept the worst {goal.metric} as the best. The search starts again here.")
    if {was := manifest["config"]["strategy"], config.strategy} == {"exact", "fsdp"}:
        if config.clip_grad_norm or state.phases[0].update.fp16:
            notices.leave_promise(f"the strategy was {was}, and {config.strategy} rounds the gradient's norm otherwise")
        elif config.channels_last and runtime.device.type == "cuda" and any(p.dim() == 4 for p in state.names):
            notices.leave_promise(f"the strategy was {was}, and only exact makes convolutions channels-last")
    if manifest["config"]["eval_every"] != config.eval_every:
        if any(schedule.watches and not schedule.by_epoch for schedule in state.schedules):
            notices.leave_promise("eval_every changed, and the schedule follows it")
        elif config.patience:
            notices.warn("eval_every has changed, and patience counts validations.")

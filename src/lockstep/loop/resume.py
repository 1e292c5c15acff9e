"""Going on from a checkpoint: describing this launch, comparing it with the run, and loading the state."""

from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from lockstep.compute import optimizers
from lockstep.compute.schedule import Schedule
from lockstep.data import fingerprint
from lockstep.data.order import Order
from lockstep.loop import identity, launch_record
from lockstep.loop.checkpointer import Checkpointer
from lockstep.loop.replica import Arguments, Replica
from lockstep.loop.runtime import Runtime
from lockstep.loop.state import TrainState
from lockstep.run import codec
from lockstep.run.recipe_record import name_of, settings_of
from lockstep.version import __version__


class Identity:
    """What a resume must have in common with its run. Every checkpoint holds it."""

    def __init__(
        self, runtime: Runtime, given: Arguments, replica: Replica, optimizer: Optimizer, schedule: Schedule,
        order: Order, total_steps: int | None,
    ) -> None:  # fmt: skip
        world, recipe = runtime.world, given.recipe
        self._runtime, self.steps_per_epoch, self.cwd = runtime, order.steps_per_epoch, world.broadcast(str(Path.cwd()))
        self.machine: dict[str, Any] = {}  # of the last launch
        own = settings_of(recipe) if recipe else {}
        settings = identity.fixed_settings(runtime.config) | {
            name: codec.plain(value) for name, value in own.items() if name not in ("data", *recipe.may_change)
        }
        data = {"train": fingerprint.describe(given.train), "val": fingerprint.describe(given.val)}
        shared = {name: value for name, value in settings.items() if name not in identity.PER_RANK}
        everyone = world.all_gather({"data": data, "settings": shared, "weights": replica.description["weights"]})
        identity.check_ranks(everyone, world.hosts, "data, settings or weights")
        groups = [
            codec.plain(values) | {"parameters": len(group["params"])}
            for values, group in zip(optimizers.hyperparameters(optimizer), optimizer.param_groups, strict=True)
        ]
        self.facts: dict[str, Any] = replica.description | {
            "recipe": name_of(recipe).rpartition(":")[2] if recipe else None,
            "settings": settings,
            "data": data,
            "state": sorted(given.state),
            "length": total_steps,
            "torch": launch_record.versions(runtime.device)["torch"],
            "optimizer": {"class": type(optimizer).__name__, "group": groups},
            "scheduler": schedule.describe(total_steps, order.steps_per_epoch),
        }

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
        config, machine = self._runtime.config.to_dict(), self.machine
        return {"lockstep": __version__, "config": config, "identity": self.facts, "cwd": self.cwd, "machine": machine}


def restore(
    runtime: Runtime, state: TrainState, manifest: dict[str, Any], checkpointer: Checkpointer, now: Identity, run: Path
) -> None:
    before, config = manifest["identity"], runtime.config
    schedule = state.schedule.describe(before["length"], now.steps_per_epoch)  # over the same steps
    facts = identity.with_old_paths(before, now.facts, manifest.get("cwd", now.cwd), now.cwd)
    identity.check_resume(before, facts | {"scheduler": schedule}, manifest["step"], run)
    state.load_state_dict(checkpointer.restore(manifest, state.model), manifest["step"])
    now.machine = manifest["machine"]
    if manifest["config"]["eval_every"] != config.eval_every:
        if state.schedule.watches and not state.schedule.by_epoch:
            runtime.notices.leave_promise("eval_every changed, and the schedule follows it")
        elif config.patience:
            runtime.notices.warn("eval_every has changed, and patience counts validations.")

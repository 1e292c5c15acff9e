"""The state of a run in training, and the things that the loop does to it: step, validate, save and restore."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import Any

import torch

from lockstep.compute import cuda_graphs, models, optimizers
from lockstep.compute.engine import Engine
from lockstep.compute.metrics import Outcome
from lockstep.compute.schedule import Schedule
from lockstep.compute.strays import Strays
from lockstep.compute.update import Update
from lockstep.data import fingerprint
from lockstep.data.feeds import Feed
from lockstep.data.plan import MicroBatch, Plan
from lockstep.errors import InputError
from lockstep.parallel.strategy import Job
from lockstep.parts import Parts
from lockstep.progress import Progress
from lockstep.recipe import name_of, settings_of
from lockstep.run import codec, identity, launches
from lockstep.run.best import Best, check_metric, higher_is_better
from lockstep.run.checkpoints import BEST
from lockstep.run.console import describe_values
from lockstep.run.keeper import Keeper
from lockstep.run.logbook import Logbook


class Training:
    def __init__(self, parts: Parts, plan: Plan, run_dir: Path, resuming: bool) -> None:
        config, given = parts.config, parts.given
        self._parts, self._config, self.plan = parts, config, plan
        self.total_steps = config.epochs * plan.steps_per_epoch if config.epochs else config.steps
        self._higher = given.val is not None and higher_is_better(config)
        self.identity, self._cwd = self._describe_inputs(), parts.world.broadcast(str(Path.cwd()))
        if not resuming:
            parts.start_weights(config.init_from)
        parts.place()

        self.optimizer = optimizers.build(given.optimizer, parts.model)
        self.schedule = Schedule(given.scheduler, self.optimizer, config)
        self.identity |= self._describe_optimisation()
        self._check()
        # Other optimizers may reshape a weight with view(), which fails on another layout.
        if optimizers.is_torch_own(self.optimizer):
            parts.tune_layout(plan)
        self.update = Update(parts.model, self.optimizer, config, parts.device, parts.forward.precision == "fp16")
        self.engine = Engine(parts.model, plan, parts.strategy, self.update, parts.clock)
        self.keeper = Keeper(run_dir, config, parts.world, parts.device)
        self.logbook = Logbook(config, parts.world, parts.device, parts.clock, parts.console)
        self.val = None if given.val is None else parts.pass_over(given.val)

        self.outside_promise = [f"the {config.strategy} strategy sums in its own order"] * (config.strategy != "exact")
        self._strays = Strays(parts.model, parts.world)
        self.best = Best()  # of the scheduled validations: the closing one feeds nothing that an extension would see
        self.validation: tuple[int, dict[str, float]] | None = None
        self.unfinished = False  # a signal cut this step's validation short
        self._loss = torch.zeros(2)
        self._names: tuple[str, ...] = ()

    @property
    def epoch(self) -> int:
        return -(-self._parts.step // self.plan.steps_per_epoch)

    @property
    def out_of_patience(self) -> bool:
        return self._config.patience is not None and self.best.since >= self._config.patience

    @contextmanager
    def running(
        self, graphs: bool, watched: bool, end: int | None, leave_promise: Callable[[str], None]
    ) -> Iterator[None]:
        """`watched` says that the user's code runs between the steps."""
        parts = self._parts
        recorder = (
            cuda_graphs.recorder_for(parts.device, parts.model) if graphs and self._config.strategy == "exact" else None
        )
        models.check_parameters(parts.model, self.update.names)
        feed, say = self._train_feed(), parts.console.say
        job = Job(parts.forward, feed, self.update.backward_scale, recorder, self._report, say, leave_promise)
        self._leave_promise, self._recorder = leave_promise, recorder
        parts.clock.lap("setup")
        self.logbook.begin(parts.step, self.total_steps)
        if self.val is not None:
            self.val.use_graphs(recorder, say)
        try:
            with self.engine.running(job, parts.step, end, by_epoch=watched) as self._run_step:
                yield
        finally:
            if self.val is not None:
                self.val.use_graphs(None, say)
            self._recorder = None
            if recorder is not None:
                del recorder, job
                gc.collect()  # the graphs sit in reference cycles, and must go before any others are recorded

    def notice_changes(self, epoch_end: bool) -> None:
        """After the body of a `steps()` loop."""
        self.engine.notice_freezing()
        if epoch_end:
            models.check_parameters(self._parts.model, self.update.names)
            self.engine.read_from(self._train_feed())

    def take_step(self) -> None:
        parts = self._parts
        rate, examples = float(self.optimizer.param_groups[0].get("lr") or 0), self.plan.examples(parts.step)
        parts.watchdog.reached(parts.step)  # after a resume
        parts.take_threads()
        self._loss = self._run_step(parts.step).clone()
        parts.step += 1
        parts.watchdog.reached(parts.step)
        self.unfinished = True
        self.logbook.end_step(parts.step, self.epoch, rate, examples)

    def check_first_step(self) -> None:
        """Slips that would otherwise train nothing, or wait for the first save or validation."""
        if self._parts.step == 1 and all(p.grad is None for p in optimizers.parameters_of(self.optimizer)):
            raise InputError(
                "The step gave no gradient to any parameter of the optimizer. "
                "Have it call its `model` argument, not another model of the script."
            )
        self._look_for_strays()
        codec.encode(self.update.state_dict(), {})  # a state that cannot be saved
        if self.val is not None and self._config.best_metric not in self._parts.world.broadcast(self._names):
            check_metric(self._config, list(self.val.evaluate(sample=True)))  # type: ignore[arg-type]

    def finish_step(self, signalled: Callable[[], int]) -> Progress | int:
        """Validate if that is due, and advance the schedule. A signal that cuts it short is returned instead."""
        step, every = self._parts.step, self._config.eval_every
        if self._loss.is_cpu and not math.isfinite(sum(self._loss.tolist())):
            self.logbook.flush()  # raises; a GPU is not waited for, so there the next report does
        epoch_end = step % self.plan.steps_per_epoch == 0
        feeds_schedule = epoch_end and self.schedule.watches is not None and self.schedule.by_epoch
        values = None
        if self.val is not None and (feeds_schedule or (step % every == 0 if every else epoch_end)):
            result = self.validate(self.best, signalled)
            if isinstance(result, int):
                return result
            self.best, values = result
            self.validation = step, values
        self.schedule.advance(epoch_end, values)
        self.unfinished = False
        return Progress(step, self.epoch, epoch_end, values, self._loss)

    def validate(self, best: Best, signalled: Callable[[], int]) -> tuple[Best, dict[str, float]] | int:
        """Score the weights, log that, and write them if they beat `best`."""
        assert self.val is not None
        parts, metric = self._parts, self._config.best_metric
        self.logbook.flush()
        if not self.val.reads(parts.feed(parts.given.val)):
            self.val = parts.pass_over(parts.given.val)
            self.val.use_graphs(self._recorder, parts.console.say)
        parts.clock.lap("other")
        parts.forward.set_step(parts.step)
        with self.update.using_average():
            values = self.val.evaluate(signalled)
        parts.clock.lap("validation")
        if isinstance(values, int):
            return values
        check_metric(self._config, list(values))
        best = best.after(values[metric], parts.step, self._higher)
        self.logbook.add(parts.step, "val", {"epoch": self.epoch} | values)
        self.logbook.flush()
        shown = describe_values({name: value for name, value in values.items() if name != "count"})
        parts.console.say(f"epoch {self.epoch}  step {parts.step}  val {shown}{'  (best)' * (best.step == parts.step)}")
        if best.step == parts.step:
            self.save_average(BEST)
        return best, values

    def save_average(self, name: str) -> None:
        """Write the weights that validation sees: the moving average, if there is one."""
        with self._parts.watchdog.patient("saving"):
            self.keeper.save_weights(name, self.update.averaged(models.entries(self._parts.model)))
        self._parts.clock.lap("checkpoint")

    def save(self) -> None:
        parts = self._parts
        self.logbook.flush()
        parts.clock.lap("other")
        models.check_parameters(parts.model, self.update.names)
        self._look_for_strays()
        header = {
            "config": self._config.to_dict(),
            "identity": self.identity,
            "cwd": self._cwd,
            "machine": launches.machine(parts.device),
        }
        with parts.watchdog.patient("saving"):
            self.keeper.save(parts.step, parts.model, self._state(), header)
        parts.clock.lap("checkpoint")

    def restore(self, content: dict[str, Any], run_dir: Path) -> None:
        parts = self._parts
        before = content["identity"]
        schedule = self.schedule.describe(before["length"], self.plan.steps_per_epoch)  # over the same steps
        now = identity.with_old_paths(before, self.identity, content.get("cwd", self._cwd), self._cwd)
        identity.check_resume(before, now | {"scheduler": schedule}, content["step"], run_dir)
        state = self.keeper.restore(content, parts.model)
        if "modes" in state:
            models.set_modes(parts.model, state["modes"])
        self.schedule.load_state_dict(state["scheduler"])
        self.update.load_state_dict(state)
        self.logbook.load_state_dict(state["logbook"])
        for name, holder in parts.given.state.items():
            holder.load_state_dict(state["user"][name])
        parts.step, self.unfinished = content["step"], state["unfinished"]
        self.best, self.validation = Best(*state["best"]), state["validation"]
        self._loss = torch.tensor(state["loss"], dtype=torch.float64)
        parts.clock.resume(state["seconds"])
        for name, before, now in identity.differences(content["machine"], launches.machine(parts.device)):
            parts.notes.append(f"Outside the promise of equal bits: {name} was {before} and is now {now}.")
        if content["config"]["eval_every"] != self._config.eval_every:
            if self.schedule.watches and not self.schedule.by_epoch:
                self.outside_promise.append("eval_every changed, and the schedule follows it")
            elif self._config.patience:
                parts.notes.append("Warning: eval_every has changed, and patience counts validations.")

    def _train_feed(self) -> Feed:
        train = self._parts.given.train
        if len(train) != self.plan.length:
            raise InputError(
                f"The train dataset had {self.plan.length} samples and now has {len(train)}. The order of a run "
                "follows from one length, so keep it: repeat samples, or give some a weight of 0 with Weighted."
            )
        return self._parts.feed(train)

    def _look_for_strays(self) -> None:
        if self._config.strategy == "exact" and (reason := self._strays.parted()):
            self._leave_promise(reason)
        for warning in self._strays.unsaved():
            self._parts.console.say(warning)

    def _state(self) -> dict[str, Any]:
        return self.update.state_dict() | {
            "scheduler": self.schedule.state_dict(),
            "logbook": self.logbook.state_dict(),
            "modes": models.modes(self._parts.model),
            "user": {name: holder.state_dict() for name, holder in self._parts.given.state.items()},
            "unfinished": self.unfinished,
            "best": astuple(self.best),
            "validation": self.validation,
            "loss": self._loss.tolist(),
            "seconds": dict(self._parts.clock.seconds),
        }

    def _report(self, micro: MicroBatch, outcome: Outcome, waited: float) -> None:
        self._names = outcome.names
        self.logbook.journal.add(self._parts.step + 1, micro, outcome)
        self._parts.clock.lap("compute")
        self._parts.clock.waited += waited
        self._parts.beat()

    def _describe_inputs(self) -> dict[str, Any]:
        parts, recipe = self._parts, self._parts.given.recipe
        own = settings_of(recipe) if recipe else {}
        described: dict[str, Any] = models.describe(parts.model)
        described |= {
            "recipe": name_of(recipe).rpartition(":")[2] if recipe else None,
            "settings": identity.fixed_settings(self._config)
            | {name: codec.plain(value) for name, value in own.items() if name not in ("data", *recipe.may_change)},
            "data": {"train": fingerprint.describe(parts.given.train), "val": fingerprint.describe(parts.given.val)},
            "state": sorted(parts.given.state),
            "length": self.total_steps,
            "torch": str(torch.__version__),
        }
        shared = {topic: described[topic] for topic in ("data", "settings", "weights")}
        shared["settings"] = {
            name: value for name, value in shared["settings"].items() if name not in identity.PER_RANK
        }
        identity.check_ranks(parts.world.all_gather(shared), parts.world.hosts, "data, settings or weights")
        return described

    def _describe_optimisation(self) -> dict[str, Any]:
        groups = [
            codec.plain(values) | {"parameters": len(group["params"])}
            for values, group in zip(
                optimizers.hyperparameters(self.optimizer), self.optimizer.param_groups, strict=True
            )
        ]
        return {
            "optimizer": {"class": type(self.optimizer).__name__, "group": groups},
            "scheduler": self.schedule.describe(self.total_steps, self.plan.steps_per_epoch),
        }

    def _check(self) -> None:
        parts = self._parts
        if parts.given.val is None and (self._config.patience or self.schedule.watches):
            needs = "Early stopping (patience)" if self._config.patience else "ReduceLROnPlateau"
            raise InputError(f"{needs} watches a validation value. Give the Trainer a val dataset.")
        unshardable = isinstance(self.optimizer, torch.optim.Adafactor | torch.optim.Muon)
        if self._config.strategy == "fsdp" and (unshardable or optimizers.keeps_own_state(self.optimizer)):
            kind = type(self.optimizer).__name__
            raise InputError(f"fsdp cannot shard the state of {kind}. Use AdamW, or another strategy.")
        for name, holder in parts.given.state.items():
            if not (hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")):
                raise InputError(
                    f"state[{name!r}] is a {type(holder).__name__}. Give it state_dict and load_state_dict."
                )
            codec.encode(holder.state_dict(), {}, f"state[{name!r}]")
        if warning := self.schedule.check_length(self.total_steps, self.plan.steps_per_epoch):
            parts.notes.append(f"Warning: {warning}")
        if asleep := models.dormant(parts.model):
            parts.notes.append(
                f"Warning: {asleep[0]} is in eval mode, so it trains with no dropout. Call .train() on it."
            )

"""The same micro-batch must give the same bits: twice, and on every rank.

At a launch's start that exposes hidden generators, state on a module and unequal hardware. Later it is an audit, and
exposes a faulty device.
"""

import itertools
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from lockstep import compat, pytree
from lockstep.cluster import forking
from lockstep.compute import optimizers
from lockstep.compute.attributes import Name
from lockstep.compute.graph_replay import Graphs, Replayer
from lockstep.compute.micro_batch import Slot
from lockstep.data import seeds
from lockstep.data.generators import KeptGenerators
from lockstep.data.inputs import Feed, Input, Stream
from lockstep.data.order import MicroBatch
from lockstep.errors import InputError, RunError
from lockstep.loop import launch_record, mean_checks, step_checks
from lockstep.loop.arguments import Arguments
from lockstep.loop.audit import Cause, Judgement, judge
from lockstep.loop.replica import Replica
from lockstep.loop.runtime import Runtime
from lockstep.loop.state import PhaseState, TrainState
from lockstep.loop.state_checks import StateChecks
from lockstep.run import summary
from lockstep.text import listed

T = TypeVar("T")
AUDIT_SHARE = 0.005  # of the time, unless audit_every is set
_LEAST_STEPS = 200  # between two such audits
_FAILED = "The audit of step"  # how that message starts


class FaultyDeviceError(RunError):
    pass


@dataclass
class _Findings:
    checksums: list[Any] = field(default_factory=list)  # of each repeat
    collective: str | None = None
    written: set[Name] = field(default_factory=set)  # attributes of modules
    carried: list[Name] = field(default_factory=list)  # those of them that depend on the earlier calls
    warnings: list[str] = field(default_factory=list)


class DeterminismChecks:
    def __init__(self, runtime: Runtime, given: Arguments, replica: Replica, state: TrainState, count: int) -> None:
        """A step has `count` micro-batches."""
        self._runtime, self._world, self._notices = runtime, runtime.world, runtime.notices
        self._given, self._replica, self._state, self._count = given, replica, state, count
        self.of_state = StateChecks(runtime, state)
        self._every = runtime.config.audit_every
        self._started = False
        self._can_run = replica.strategy.may_run_alone
        self.audits = self._can_run and self._every != 0 and (self._world.size > 1 or self._every is not None)
        self.passed = state.step
        """The last step that an audit has vouched for, or that this launch started from."""
        self._due, self._next_time = 0, 0.0
        self._kept: Input | None = None
        self._feed = Feed(runtime.device)

    @property
    def wants_audit(self) -> bool:
        """For the leader's ballot: whether enough time has passed to afford one."""
        paced = self.audits and self._every is None and self._due <= self.passed
        return paced and self._state.step >= self.passed + _LEAST_STEPS and time.monotonic() >= self._next_time

    def before_step(self, inputs: Iterator[Input], feed: Feed) -> Iterator[Input]:
        """Returns the same inputs."""
        step, self._feed = self._state.step + 1, feed
        audited = self.audits and (step % self._every == 0 if self._every else step == self._due)
        if audited or (self._can_run and not self._started):
            first = next(inputs, None)
            inputs = itertools.chain([first] if first else [], inputs)
            item = first.copy() if first and first.size else None
            if not self._started:
                self._started = True
                self._check_start(self._leaders(item))
            self._due, self._kept = step if audited else 0, item
        self.of_state.before_step()
        return inputs

    def audit_if_due(self, wanted: bool) -> None:
        """After a step. `wanted` is the leader's `wants_audit`. Every rank must call this."""
        step = self._state.step
        if self._due != step or not self.audits:
            self._due = step + 1 if wanted else 0
            return
        began, item, self._kept, self._due = time.monotonic(), self._leaders(self._kept), None, 0
        if item is None:
            return
        for own in self._replica.steps.values():
            own.set_step(step - 1)
        results = self._checksums(item, 1)
        if len(results) == 1 or any(own != results[0] for own in results):
            more = self._checksums(item, 2)
            self._settle([first + others for first, others in zip(results, more, strict=True)], step)
        self.passed, self._next_time = step, time.monotonic() + (time.monotonic() - began) / AUDIT_SHARE

    def find_nonfinite(self, phase: PhaseState, inputs: Stream) -> list[MicroBatch]:
        """This rank's micro-batches whose gradient is not finite. Ask before the update has spoilt the weights."""
        if not self._can_run or self._replica.batch_loss or phase is not self._state.phases[0]:
            return []
        with closing(inputs), self._replica.strategy.alone() as possible, self._leaving_no_trace():
            own = (item for item in (inputs if possible else ()) if item.size and not item.micro.filler)
            return [item.micro for item in own if not self._trial(phase, item).finite]

    def _check_start(self, item: Input | None) -> None:
        began = time.monotonic()
        with self._replica.strategy.alone() as possible:
            found = (possible and item and self._aside(partial(self._examine, item))) or _Findings()
        if not possible:
            self._notices.say("The model is too large for one rank to repeat a micro-batch, so there are no audits.")
        everyone = self._world.all_gather(found)
        self._next_time = time.monotonic() + (time.monotonic() - began) / AUDIT_SHARE
        self._state.attributes.of_the_step |= {name for own in everyone for name in own.written}
        if name := next((own.collective for own in everyone if own.collective), None):
            self._collective(name)
        for warning in found.warnings:
            self._notices.warn(warning)
        carried = [".".join(filter(None, name)) for own in everyone for name in own.carried]
        results = [own.checksums for own in everyone]
        verdict = judge(results) if all(results) else Judgement(Cause.NONE, [])
        if self._is_fault(verdict):
            self._settle(results, self._state.step + 1)
        elif verdict.cause is not Cause.NONE:
            self._give_up(verdict, carried)
        elif plain := [name for name in carried if name not in compat.unsaved_buffer_slots(self._state.model)]:
            self._notices.warn(
                f"the step carries {plain[0]} on from call to call, so each rank has its own, and a resume loses it. "
                "If the result depends on it, keep it in a buffer, or compute it from step_number."
            )
        self.audits &= not carried and all(results)

    def _is_fault(self, verdict: Judgement) -> bool:
        """At the start, a rank with other bits may just be a step that looks at its rank, which is allowed.

        Not so once an audit has stopped the run: an automatic restart would train on with the faulty device.
        """

        def audit_has_failed() -> bool:
            ended = None if self._runtime.advice.holds_other_run else summary.read(Path(self._runtime.config.run_dir))
            return _FAILED in str((ended or {}).get("reason"))

        if not self.audits or verdict.cause not in (Cause.FAULTY_DEVICE, Cause.ONE_OF_TWO):
            return False
        is_asked_for = bool(self._every) and verdict.cause is Cause.FAULTY_DEVICE
        return is_asked_for or self._world.on_leader(audit_has_failed)

    def _examine(self, item: Input, beat: Callable[[], None]) -> _Findings:
        found, state = _Findings(), self._state

        def repeat() -> None:
            found.checksums.append(self._checksum(item, beat))

        try:
            with step_checks.refusing_collectives(), mean_checks.noting_torchmetrics(found.warnings):
                first, second = (step_checks.written(state.attributes, repeat) for _ in range(2))
                found.written = {*first, *second}
                found.carried = [
                    name for name, mark in second.items() if isinstance(mark, int | float) and mark != first.get(name)
                ]
                if found.checksums[0] != found.checksums[1] == self._checksum(item, beat):
                    found.carried = list(second)  # the same input has written the same state twice
                found.warnings += mean_checks.warnings_for(self._replica, item, split=self._count > 1)
        except step_checks.CollectiveCalled as called:
            return _Findings(collective=str(called))
        return found

    def _collective(self, name: str) -> None:
        self.audits = False
        may_hang = name not in ("allreduce", "barrier") or self._count % self._world.size
        if may_hang and not self._replica.strategy.needs_fillers:
            raise InputError(
                f"The step talks to the other ranks ({name}), so its result would depend on their number, and uneven "
                "shares would hang. For a loss that compares examples, as in CLIP, return their rows from the step and "
                "give the Trainer a batch_loss=. Lockstep sums losses and metrics itself; others go in validate=."
            )
        self._notices.leave_promise(f"the step talks to the other ranks ({name}). For a loss, use batch_loss= instead")

    def _settle(self, results: list[list[Any]], step: int) -> None:
        """Stop for a faulty device, unless there is a more innocent cause."""
        if any(None in own for own in results) or (verdict := judge(results)).cause is Cause.NONE:
            return
        self.of_state.compare_ranks()
        device = self._runtime.device
        lenient = torch.is_deterministic_algorithms_warn_only_enabled()
        ranks = self._world.all_gather((launch_record.machine(device), lenient, _name_of(device)))
        innocent = not self.of_state.ranks_agree or any(own[1] or own[0] != ranks[0][0] for own in ranks)
        if innocent or verdict.cause not in (Cause.FAULTY_DEVICE, Cause.ONE_OF_TWO):
            self._give_up(verdict, [])
            return
        named = [f"rank {rank} on {self._world.hosts[rank]} ({ranks[rank][2]})" for rank in verdict.ranks]
        if verdict.cause is Cause.ONE_OF_TWO:
            what = f"{' and '.join(named)} give different bits for the same micro-batch, and each repeats its own. One "
            what += "of the two devices is faulty; a third rank would tell which."
        else:
            what = (
                f"{listed(named, 4)} gives other bits for the same micro-batch than the other ranks, which agree with "
            )
            what += "each other and with themselves. The step is repeatable, so that device is faulty."
        raise FaultyDeviceError(
            f"{_FAILED} {step} has failed: {what} The last step that passed is {self.passed}, and no later "
            "checkpoint is trusted. Run the same command without that device to resume."
        )

    def _give_up(self, verdict: Judgement, carried: list[str]) -> None:
        self.audits = False
        if torch.is_deterministic_algorithms_warn_only_enabled():
            return  # an op with no deterministic kernel has been named
        if verdict.cause is not Cause.NOT_REPEATABLE:
            ranks = "the ranks give" if len(verdict.ranks) == self._world.size else f"rank {verdict.ranks[0]} gives"
            reason = f"{ranks} other bits for the same micro-batch, so the step depends on its rank or its machine"
        elif carried:
            reason = (
                f"the step is not repeatable, as it carries {carried[0]} on from one micro-batch to the next. "
                "Make each sample whole in itself, with any state in the batch, and take counts from step_number"
            )
        else:
            reason = (
                "the step is not repeatable: the same micro-batch gave other bits the second time. Draw only from the "
                "global generators of torch, NumPy and random, and keep no state from call to call"
            )
        self._notices.leave_promise(reason)

    def _leaders(self, item: Input | None) -> Input | None:
        """The leader's input, on every rank. None if it has none that can be sent."""
        if self._world.size == 1:
            return item
        content = None
        if item is not None and self._world.is_leader:
            with suppress(Exception):  # a batch may hold anything
                raw = pytree.map_tensors(torch.Tensor.cpu, item.raw)
                content = pickle.dumps((item.micro._replace(order=item.micro.order[:0]), raw, item.size))
        content = self._world.broadcast(content)
        if content is None:
            return None
        micro, raw, size = pickle.loads(content)
        return Input(micro, raw, size, self._feed)

    def _checksums(self, item: Input, repeats: int) -> list[list[Any]]:
        """Of each rank. An audit that the user has not asked for must not show in the step's own counts and logs."""
        work, here = partial(self._checksum, item), self._every is not None
        with self._replica.strategy.alone() as possible:
            own = [self._aside(work, here) if possible else None for _ in range(repeats)]
        return self._world.all_gather(own)

    def _checksum(self, item: Input, beat: Callable[[], None]) -> Any:
        beat()
        return tuple(self._trial(phase, item).checksum for phase in self._state.phases)

    def _trial(self, phase: PhaseState, item: Input) -> step_checks.Trial:
        replica, runtime = self._replica, self._runtime
        runner = step_checks.TrialRunner(
            replica.model,
            replica.steps[phase.name],
            phase.update.backward_scale,
            Replayer("step", Graphs(None, runtime.device, runtime.notices)),
            optimizers.trained_by(None, replica.model.parameters()),
            gives_rows=replica.batch_loss is not None,
        )
        return runner.run(item.copy(), Slot())

    def _aside(self, work: Callable[[Callable[[], None]], T], here: bool = False) -> T | None:
        """None if it fails. The step itself will then show why."""
        watchdog = self._runtime.watchdog

        def eagerly(beat: Callable[[], None]) -> T | None:
            with torch.compiler.set_stance("force_eager"), suppress(InputError):  # no second try would help
                return work(beat)
            return None

        with suppress(Exception):
            if self._runtime.device.type == "cpu" and not here:
                with suppress(forking.AsideError):  # the step may need threads, which a fork leaves behind
                    return forking.aside(eagerly, watchdog.move, watchdog.timeout, may_block=True)
            with self._leaving_no_trace():
                return eagerly(watchdog.move)
        return None

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        attributes, steps = self._state.attributes, [phase.step for phase in self._given.all_phases.values()]
        before = attributes.read()
        try:
            with seeds.preserved(self._runtime.device), KeptGenerators(*steps, *before.values()).preserved():
                yield
        finally:
            attributes.put_back(before)


def _name_of(device: torch.device) -> str:
    """Such as `cuda:3, NVIDIA H100`."""
    return f"{device}, {launch_record.describe_device(device).removeprefix(f'{device.type} (').removesuffix(')')}"

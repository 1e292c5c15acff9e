"""The same micro-batch must give the same bits: twice, and on every rank.

At a launch's start that exposes hidden generators and unequal hardware. Later it is an audit, and exposes a faulty
device.
"""

import itertools
import pickle
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from lockstep import pytree
from lockstep.checks.audit import Cause, Judgement, judge
from lockstep.checks.state import StateChecks
from lockstep.checks.trial import CollectiveCalled, Outcome, Trial
from lockstep.data.inputs import Feed, Input, Stream
from lockstep.data.order import MicroBatch
from lockstep.errors import RunError
from lockstep.job import launch_record
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime
from lockstep.job.state import PhaseState, TrainState
from lockstep.run import summary
from lockstep.run.remote import working_copy
from lockstep.text import listed

AUDIT_SHARE = 0.005  # of the time, unless audit_every is set
_LEAST_STEPS = 200  # between two such audits
_FAILED = "The audit of step"  # how that message starts


class FaultyDeviceError(RunError):
    """An audit has found that a device computes wrongly."""


class _Machine(NamedTuple):
    """What a rank runs on."""

    description: dict[str, Any]
    is_relaxed: bool  # whether it has met an operator with no deterministic kernel
    device: str


class Audits:
    """Now and then, has every rank repeat one of the leader's micro-batches, and compares the results."""

    def __init__(
        self, runtime: Runtime, replica: Replica, state: TrainState, trial: Trial, state_checks: StateChecks
    ) -> None:
        self._runtime = runtime
        self._world = runtime.world
        self._replica = replica
        self._state = state
        self._trial = trial
        self._state_checks = state_checks
        self._every = runtime.config.audit_every
        is_wanted = self._every != 0 and (self._world.size > 1 or self._every is not None)
        self.are_on = is_wanted and replica.engine.can_be_audited
        self.passed = state.step
        """The last step that an audit has vouched for, or that this launch started from."""
        self._audit_step = 0  # the step whose micro-batch is to be audited
        self._audit_input: Input | None = None
        self._next_time = 0.0
        self._feed = Feed(runtime.device)

    @property
    def is_wanted(self) -> bool:
        """Whether enough steps and time have passed to afford an audit. The leader's answer goes into the vote."""
        is_paced = self.are_on and self._every is None and self._audit_step <= self.passed
        return is_paced and self._state.step >= self.passed + _LEAST_STEPS and time.monotonic() >= self._next_time

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Put the next audit off for so long that the work inside is only a small share of the time."""
        began = time.monotonic()
        yield
        self._next_time = time.monotonic() + (time.monotonic() - began) / AUDIT_SHARE

    def before_step(self, inputs: Iterator[Input], feed: Feed) -> Iterator[Input]:
        """Keep the step's first input if it is to be audited. Return the same inputs."""
        if not self.are_on:
            return inputs
        step = self._state.step + 1
        is_due = step % self._every == 0 if self._every else step == self._audit_step
        if not is_due:
            return inputs
        first = next(inputs, None)
        self._audit_step = step
        self._audit_input = first.copy() if first is not None and first.size else None
        self._feed = feed
        return inputs if first is None else itertools.chain([first], inputs)

    def run_if_due(self, wanted: bool) -> None:
        """Audit the step that has just ended, if it was chosen. Every rank must call this.

        `wanted` is the leader's `is_wanted`, which chooses the next step.
        """
        step = self._state.step
        if self._audit_step != step or not self.are_on:
            self._audit_step = step + 1 if wanted else 0
            return
        with self.timing():
            item = self._leaders_input(self._audit_input)
            self._audit_input = None
            self._audit_step = 0
            if item is None:
                return
            self._replica.graphs.make_room()
            for function in self._replica.steps.values():
                function.set_step(step - 1)
            results = self._checksums_by_rank(item, repeats=1)
            if len(results) == 1 or any(checksums != results[0] for checksums in results):
                more = self._checksums_by_rank(item, repeats=2)
                self._stop_if_faulty([first + others for first, others in zip(results, more, strict=True)], step)
            self.passed = step

    def checksum(self, item: Input) -> Any:
        """Run a micro-batch through every phase, and return what came out. Call this inside `Trial.run`."""
        return tuple(self._outcome(phase, item) for phase in self._state.phases)

    def find_nonfinite(self, phase: PhaseState, inputs: Stream) -> list[MicroBatch]:
        """Return this rank's micro-batches whose gradient is not finite. Ask before the update spoils the weights."""
        engine = self._replica.engine
        if not engine.can_be_audited or self._replica.batch_loss or phase is not self._state.phases[0]:
            return []
        with closing(inputs), engine.alone() as is_possible, self._trial.undoing(), suppress(CollectiveCalled):
            if is_possible:
                items = (item for item in inputs if item.size and not item.micro.filler)
                return [item.micro for item in items if not self._outcome(phase, item).is_finite]
        return []

    def judge_start(self, checksums_by_rank: list[list[Any]]) -> None:
        """Compare the ranks' checksums from the trials at the start of a launch."""
        if not all(checksums_by_rank) or not self._replica.engine.can_be_audited:
            self.are_on = False
            return
        judgement = judge(checksums_by_rank)
        if self._is_fault_at_start(judgement):
            self._stop_if_faulty(checksums_by_rank, self._state.step + 1)
        elif judgement.cause is not Cause.NONE:
            self._give_up(judgement)

    def _is_fault_at_start(self, judgement: Judgement) -> bool:
        """Return whether to blame a device. A rank with other bits may just be a step that looks at its rank.

        That is allowed, but not once an audit has stopped the run: an automatic restart would train on with the faulty
        device.
        """
        if not self.are_on or not judgement.blames_a_device:
            return False
        is_asked_for = bool(self._every) and judgement.cause is Cause.FAULTY_DEVICE
        return is_asked_for or self._world.on_leader(self._last_launch_failed_an_audit)

    def _last_launch_failed_an_audit(self) -> bool:
        if self._runtime.advice.holds_other_run:
            return False
        last_summary = summary.read(working_copy.folder_for(self._runtime.config.run_dir)) or {}
        return _FAILED in str(last_summary.get("reason"))

    def _stop_if_faulty(self, checksums_by_rank: list[list[Any]], step: int) -> None:
        """Stop for a faulty device, unless there is a more innocent cause."""
        if any(None in checksums for checksums in checksums_by_rank):  # a trial has failed
            return
        judgement = judge(checksums_by_rank)
        if judgement.cause is Cause.NONE:
            return
        self._state_checks.compare_ranks()
        device = self._runtime.device
        is_relaxed = torch.is_deterministic_algorithms_warn_only_enabled()
        machines = self._world.all_gather(_Machine(launch_record.machine(device), is_relaxed, _name_of(device)))
        may_differ = any(machine.is_relaxed or machine.description != machines[0].description for machine in machines)
        if may_differ or not self._state_checks.ranks_agree or not judgement.blames_a_device:
            self._give_up(judgement)
            return
        named = [f"rank {rank} on {self._world.hosts[rank]} ({machines[rank].device})" for rank in judgement.ranks]
        if judgement.cause is Cause.ONE_OF_TWO:
            what = (
                f"{' and '.join(named)} give different bits for the same micro-batch, and each repeats its own. One "
                "of the two devices is faulty; a third rank would tell which."
            )
        else:
            what = (
                f"{listed(named, 4)} gives other bits for the same micro-batch than the other ranks, which agree with "
                "each other and with themselves. The step is repeatable, so that device is faulty."
            )
        raise FaultyDeviceError(
            f"{_FAILED} {step} has failed: {what} The last step that passed is {self.passed}, and no later "
            "checkpoint is trusted. Run the same command without that device to resume.\n"
            f"To find the operator that it gets wrong: {self._runtime.advice.why(step)}"
        )

    def _give_up(self, judgement: Judgement) -> None:
        """End the audits, and say why the run is outside the promise."""
        self.are_on = False
        if torch.is_deterministic_algorithms_warn_only_enabled():
            return  # an op with no deterministic kernel has been named
        if judgement.cause is Cause.NOT_REPEATABLE:
            reason = (
                "the step is not repeatable: the same micro-batch gave other bits the second time. Draw only from the "
                "global generators of torch, NumPy and random, and keep no state from call to call"
            )
        else:
            names_all = len(judgement.ranks) == self._world.size
            ranks = "the ranks give" if names_all else f"rank {judgement.ranks[0]} gives"
            reason = f"{ranks} other bits for the same micro-batch, so the step depends on its rank or its machine"
        self._runtime.notices.leave_promise(reason)
        self._runtime.notices.say(f"To find the first operator that differs: {self._runtime.advice.why()}")

    def _leaders_input(self, item: Input | None) -> Input | None:
        """Return the leader's input on every rank, or None if it has none that can be sent."""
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

    def _checksums_by_rank(self, item: Input, repeats: int) -> list[list[Any]]:
        """Have every rank run the micro-batch so many times. A trial that cannot be made gives None."""
        work = partial(self.checksum, item)
        # An audit that the user has not asked for must not show in the step's counts and logs.
        may_fork = self._every is None
        with self._replica.engine.alone() as is_possible:
            checksums = [self._trial.run(work, may_fork) if is_possible else None for _ in range(repeats)]
        return self._world.all_gather(checksums)

    def _outcome(self, phase: PhaseState, item: Input) -> Outcome:
        return self._trial.forward_and_backward(self._replica.steps[phase.name], item, phase.update.backward_scale)


def _name_of(device: torch.device) -> str:
    """Return a text such as `cuda:3, NVIDIA H100`."""
    model = launch_record.describe_device(device).removeprefix(f"{device.type} (").removesuffix(")")
    return f"{device}, {model}"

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
from pathlib import Path
from typing import Any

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
from lockstep.text import listed

AUDIT_SHARE = 0.005  # of the time, unless audit_every is set
_LEAST_STEPS = 200  # between two such audits
_FAILED = "The audit of step"  # how that message starts


class FaultyDeviceError(RunError):
    pass


class Audits:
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
        self._due = 0  # the step whose micro-batch is to be audited
        self._next_time = 0.0
        self._kept: Input | None = None
        self._feed = Feed(runtime.device)

    @property
    def is_wanted(self) -> bool:
        """For the leader's ballot: whether enough time has passed to afford one."""
        paced = self.are_on and self._every is None and self._due <= self.passed
        return paced and self._state.step >= self.passed + _LEAST_STEPS and time.monotonic() >= self._next_time

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Put the next audit off for so long that the work inside is only a small share of the time."""
        began = time.monotonic()
        yield
        self._next_time = time.monotonic() + (time.monotonic() - began) / AUDIT_SHARE

    def before_step(self, inputs: Iterator[Input], feed: Feed) -> Iterator[Input]:
        """Keep the step's first input if it is to be audited. Return the same inputs."""
        step = self._state.step + 1
        if not self.are_on or not (step % self._every == 0 if self._every else step == self._due):
            return inputs
        first = next(inputs, None)
        self._due = step
        self._feed = feed
        self._kept = first.copy() if first and first.size else None
        return itertools.chain([first] if first else [], inputs)

    def run_if_due(self, wanted: bool) -> None:
        """After a step. `wanted` is the leader's `is_wanted`. Every rank must call this."""
        step = self._state.step
        if self._due != step or not self.are_on:
            self._due = step + 1 if wanted else 0
            return
        with self.timing():
            item = self._leaders(self._kept)
            self._kept = None
            self._due = 0
            if item is None:
                return
            for function in self._replica.steps.values():
                function.set_step(step - 1)
            results = self._checksums(item, 1)
            if len(results) == 1 or any(checksums != results[0] for checksums in results):
                more = self._checksums(item, 2)
                self._settle([first + others for first, others in zip(results, more, strict=True)], step)
            self.passed = step

    def checksum(self, item: Input) -> Any:
        """Run a micro-batch through every phase. Call this inside `Trial.aside`."""
        return tuple(self._outcome(phase, item) for phase in self._state.phases)

    def find_nonfinite(self, phase: PhaseState, inputs: Stream) -> list[MicroBatch]:
        """Return this rank's micro-batches whose gradient is not finite. Ask before the update spoils the weights."""
        if not self._replica.engine.can_be_audited or self._replica.batch_loss or phase is not self._state.phases[0]:
            return []
        alone = self._replica.engine.alone()
        with closing(inputs), alone as is_possible, self._trial.undoing(), suppress(CollectiveCalled):
            items = (item for item in (inputs if is_possible else ()) if item.size and not item.micro.filler)
            return [item.micro for item in items if not self._outcome(phase, item).is_finite]
        return []

    def judge_start(self, results: list[list[Any]]) -> None:
        """`results[rank]` are that rank's checksums from the trials at the start."""
        if not all(results) or not self._replica.engine.can_be_audited:
            self.are_on = False
            return
        verdict = judge(results)
        if self._is_fault(verdict):
            self._settle(results, self._state.step + 1)
        elif verdict.cause is not Cause.NONE:
            self._give_up(verdict)

    def _is_fault(self, verdict: Judgement) -> bool:
        """At the start, a rank with other bits may just be a step that looks at its rank, which is allowed.

        Not so once an audit has stopped the run: an automatic restart would train on with the faulty device.
        """

        def audit_has_failed() -> bool:
            ended = None if self._runtime.advice.holds_other_run else summary.read(Path(self._runtime.config.run_dir))
            return _FAILED in str((ended or {}).get("reason"))

        if not self.are_on or verdict.cause not in (Cause.FAULTY_DEVICE, Cause.ONE_OF_TWO):
            return False
        is_asked_for = bool(self._every) and verdict.cause is Cause.FAULTY_DEVICE
        return is_asked_for or self._world.on_leader(audit_has_failed)

    def _settle(self, results: list[list[Any]], step: int) -> None:
        """Stop for a faulty device, unless there is a more innocent cause."""
        if any(None in own for own in results) or (verdict := judge(results)).cause is Cause.NONE:
            return
        self._state_checks.compare_ranks()
        device = self._runtime.device
        lenient = torch.is_deterministic_algorithms_warn_only_enabled()
        ranks = self._world.all_gather((launch_record.machine(device), lenient, _name_of(device)))
        innocent = not self._state_checks.ranks_agree or any(own[1] or own[0] != ranks[0][0] for own in ranks)
        if innocent or verdict.cause not in (Cause.FAULTY_DEVICE, Cause.ONE_OF_TWO):
            self._give_up(verdict)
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

    def _give_up(self, verdict: Judgement) -> None:
        self.are_on = False
        if torch.is_deterministic_algorithms_warn_only_enabled():
            return  # an op with no deterministic kernel has been named
        if verdict.cause is not Cause.NOT_REPEATABLE:
            ranks = "the ranks give" if len(verdict.ranks) == self._world.size else f"rank {verdict.ranks[0]} gives"
            reason = f"{ranks} other bits for the same micro-batch, so the step depends on its rank or its machine"
        else:
            reason = (
                "the step is not repeatable: the same micro-batch gave other bits the second time. Draw only from the "
                "global generators of torch, NumPy and random, and keep no state from call to call"
            )
        self._runtime.notices.leave_promise(reason)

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
        work = partial(self.checksum, item)
        with self._replica.engine.alone() as is_possible:
            checksums = [self._trial.aside(work, self._every is None) if is_possible else None for _ in range(repeats)]
        return self._world.all_gather(checksums)

    def _outcome(self, phase: PhaseState, item: Input) -> Outcome:
        return self._trial.forward_and_backward(self._replica.steps[phase.name], item, phase.update.backward_scale)


def _name_of(device: torch.device) -> str:
    """Such as `cuda:3, NVIDIA H100`."""
    return f"{device}, {launch_record.describe_device(device).removeprefix(f'{device.type} (').removesuffix(')')}"

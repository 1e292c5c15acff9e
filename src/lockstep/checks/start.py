"""The checks at the start of a launch, before anything is written.

Every rank tries the step for habits that micro-batches cannot share. The leader also tests, for a new run, that the
step gives the whole batch's result, and for a resume, that it still computes what the checkpoint's did.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset

from lockstep.checks import habits, pools, scoring, setup, split, step_fingerprint
from lockstep.checks.habits import Habits
from lockstep.checks.repeatability import Audits
from lockstep.checks.state import StateChecks
from lockstep.checks.step_fingerprint import StepFingerprint
from lockstep.checks.trial import CollectiveCalled, Trial
from lockstep.compute.attributes import dotted
from lockstep.data import hashing
from lockstep.data.conventions import Conventions
from lockstep.data.inputs import Input
from lockstep.data.order import Order
from lockstep.errors import InputError
from lockstep.job.adapter import Wording
from lockstep.job.arguments import Arguments
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState

_OWN_LOSS = (
    "If each micro-batch's own result, averaged as under DDP, is what you mean, set per_micro_batch=True "
    "(--per-micro-batch)."
)


@dataclass
class _Findings:
    """What one rank's trials gave. Only the leader has more than the first three."""

    habits: Habits = field(default_factory=Habits)
    inputs: str = ""  # a hash of the micro-batch that the habits' checksums are for
    collective: str | None = None
    fingerprint: StepFingerprint | None = None
    training: dict[str, split.Verdict] = field(default_factory=dict)  # by phase
    scoring: list[tuple[str, split.Verdict]] | None = None
    takes_a_lone_example: bool = True


class Checks:
    def __init__(
        self, runtime: Runtime, given: Arguments, replica: Replica, state: TrainState, order: Order,
        conventions: Conventions, is_new: bool, is_replay: bool,
        saved_fingerprint: StepFingerprint | None, branch_changes: list[str],
    ) -> None:  # fmt: skip
        self._runtime = runtime
        self._config = runtime.config
        self._given = given
        self._replica = replica
        self._state = state
        self._order = order
        self._conventions = conventions
        self._is_new = is_new and conventions.right_by_default
        self._refuses_habits = conventions.right_by_default and not is_replay and runtime.strategy.promises_equal_bits
        self._trial = Trial(runtime, replica)
        self._has_started = False
        self._repeats = True
        self._last_fingerprint: tuple[Any, StepFingerprint | None] = None, None
        self.saved_fingerprint = saved_fingerprint
        """That of the checkpoint which this launch resumes."""
        self.branch_changes = branch_changes
        """What a new branch records as changed since its parent."""
        self.is_stateful = False
        """Whether the step depends on its earlier calls. No graph of it can then be recorded or checked."""
        self.of_state = StateChecks(runtime, state, conventions.right_by_default and not is_replay)
        self.audits = Audits(runtime, replica, state, self._trial, self.of_state)

    def before_training(self) -> None:
        """Every rank must call this."""
        if self._has_started:
            return
        if self._is_new:
            setup.ask_about_batchnorm(self._config, self._replica.model)
            setup.ask_about_eval_mode(self._state)
        with self.audits.timing(), self._at_this_step():
            findings_by_rank = self._runtime.world.all_gather(self._run_trials())
        leaders = findings_by_rank[0]
        self._compare_with_checkpoint(leaders)
        self._judge_collectives(findings_by_rank)
        self._judge_habits(findings_by_rank)
        if self._is_new:
            self._judge_new_run(leaders)
        self._has_started = True

    def after_first_step(self) -> None:
        self.of_state.compare_ranks()
        warning = setup.coarse_weights(self._state)
        if warning is not None:
            self._runtime.notices.warn(warning)

    def before_first_validation(self) -> None:
        """An untrained model may predict one class for all, and a score such as F1 is then 0 however the set is cut."""
        if self._conventions.right_by_default and self._given.val_sets:
            scoring.check(self._runtime, self._replica, self._given.val_sets.values(), key=self._state.step)

    def fingerprint(self) -> StepFingerprint | None:
        """Return what the step computes with the weights as they are now. Every rank must call this."""
        moment = self._state.step, self._state.validation_pending
        if self._repeats and self._last_fingerprint[0] != moment:
            with self._at_this_step():
                self._last_fingerprint = moment, self._trial.on_leader(self._take_fingerprint, needs_gradients=True)
        return self._last_fingerprint[1]

    # The trials.

    def _run_trials(self) -> _Findings:
        is_leader = self._runtime.world.is_leader
        with self._replica.engine.alone() as is_possible:
            if is_possible:
                return self._trial.aside(self._examine) or _Findings()
        self._runtime.notices.say(
            "The model is too large for one rank to repeat a micro-batch, so there are no audits."
        )
        findings = _Findings()
        if self._is_new:
            with self._trial.forward_only():
                if is_leader:
                    self._trial.aside(partial(self._examine_new_run, findings))
        return findings

    def _examine(self) -> _Findings:
        findings = _Findings()
        is_leader = self._runtime.world.is_leader
        try:
            if is_leader and self.saved_fingerprint is not None:
                findings.fingerprint = self._take_fingerprint()
            items = self._fixed_micro_batches()
            if items:
                findings.inputs = hashing.sha256([items[0].raw])
                adopt = self._conventions.right_by_default
                run = self.audits.checksum
                findings.habits = habits.examine(self._trial, run, items[0], items[-1], adopt)
        except CollectiveCalled as called:
            findings.collective = str(called)
        if is_leader and self._is_new:
            self._examine_new_run(findings)
        return findings

    def _examine_new_run(self, findings: _Findings) -> None:
        trial = self._trial
        train = self._given.train
        if self._is_cut and not self._config.per_micro_batch:
            examples = pools.pools_of(trial, train, self._config.micro_batch_size or self._config.batch_size)
            for phase, step in self._replica.steps.items():
                with suppress(CollectiveCalled):
                    findings.training[phase] = split.check(trial, step.as_given, examples)
        if self._given.val_sets:
            findings.scoring = scoring.examine(self._runtime, self._replica, trial, list(self._given.val_sets.values()))
        has_lone_example = self._given.batch_sampler is None and setup.ends_with_a_lone_example(
            self._config, self._order
        )
        if has_lone_example and setup.training_batchnorms(self._replica.model):
            try:
                for item in trial.examples(train, size=1, count=1):
                    self.audits.checksum(item)
            except (Exception, CollectiveCalled) as error:
                findings.takes_a_lone_example = "Expected more than 1 value per channel" not in str(error)

    def _take_fingerprint(self) -> StepFingerprint | None:
        with suppress(CollectiveCalled):
            items = self._fixed_micro_batches()
            hashes = [hashing.sha256(item.raw for item in read) for read in (items, self._fixed_micro_batches())]
            if hashes[0] != hashes[1]:
                return None  # the dataset does not repeat, and has been said to leave the promise
            enough = items[:1] if items and items[0].size >= 16 else items
            return step_fingerprint.take(self._runtime, self._replica, self._trial, enough)
        return None

    def _fixed_micro_batches(self) -> list[Input]:
        """Return two that are the same in every launch."""
        # Only a batch sampler knows how many samples fit together.
        size = self._order.micro_batch_size if self._given.batch_sampler is None else 2
        return self._trial.examples(self._given.train, size, count=2)

    @contextmanager
    def _at_this_step(self) -> Iterator[None]:
        if isinstance(self._given.train, IterableDataset):
            self._fixed_micro_batches()  # here, so that they are read once in a launch and not once in each fork
        for step in self._replica.all_steps:
            step.set_step(self._state.step)
        with self._given.adapter.around_trial():
            yield

    @property
    def _is_cut(self) -> bool:
        return self._order.most_micro_batches > 1

    # What follows from them.

    def _compare_with_checkpoint(self, leaders: _Findings) -> None:
        change = step_fingerprint.difference(self.saved_fingerprint, leaders.fingerprint)
        if change is None:
            if leaders.fingerprint is not None:
                self._last_fingerprint = (self._state.step, self._state.validation_pending), leaders.fingerprint
            return
        if self._is_new:  # it is a branch
            self.branch_changes.append(change)
            self._runtime.notices.say(f"Changed since the parent's checkpoint: {change}.")
            return
        advice = self._runtime.advice
        raise InputError(
            f"The run in {self._config.run_dir} cannot resume: {change}. So the code, or a value that it reads, has "
            f"changed since the run's {self._state.step} steps were trained. Put that back to resume. If the loop's "
            "body changes that value, put it in the Trainer's state=, or set it from trainer.step before the loop.\n"
            f"To go on from step {self._state.step} with the change: {advice.branch()}\n"
            f"To train from the start, and move this run aside: {advice.again(fresh=True)}"
        )

    def _judge_collectives(self, findings_by_rank: list[_Findings]) -> None:
        name = next((findings.collective for findings in findings_by_rank if findings.collective), None)
        if name is None:
            return
        self.audits.are_on = False
        has_uneven_shares = self._order.most_micro_batches % self._runtime.world.size != 0
        may_hang = name not in ("allreduce", "barrier") or has_uneven_shares
        if may_hang and not self._replica.engine.needs_fillers:
            raise InputError(
                f"The step talks to the other ranks ({name}), so its result would depend on their number, and uneven "
                "shares would hang. For a loss that compares examples, as in CLIP, return their rows from the step and "
                "give the Trainer a batch_loss=. Lockstep sums losses and metrics itself; others go in "
                f"{self._replica.wording.place_for_scores}."
            )
        self._runtime.notices.leave_promise(
            f"the step talks to the other ranks ({name}). For a loss, use batch_loss= instead"
        )

    def _judge_habits(self, findings_by_rank: list[_Findings]) -> None:
        attributes = self._state.attributes
        found = findings_by_rank[0].habits
        is_shared_out = self._is_cut or self._runtime.world.size > 1
        habits.keep_as_buffers(attributes, found.running_buffers)
        attributes.scratch |= {name for findings in findings_by_rank for name in findings.habits.written}
        attributes.scratch -= set(found.running_buffers if is_shared_out else found.running_buffers + found.carried)
        self.of_state.rewritten = set(found.written_parameters) - set(found.changed_parameters)
        self._repeats = found.repeats and not found.changed_parameters

        habit = self._habit(found)
        if habit is None:
            has_same_inputs = len({findings.inputs for findings in findings_by_rank}) == 1
            checksums = [findings.habits.checksums for findings in findings_by_rank]
            self.audits.judge_start(checksums if has_same_inputs else [found.checksums] * len(checksums))
            return
        what, fix = habit
        self.is_stateful = True
        self.audits.are_on = False
        if self._refuses_habits and is_shared_out:
            alone = "Or train on one process" + (", with micro_batch_size unset." if self._is_cut else ".")
            raise InputError(
                f"The step {what}. Each process runs only some of a batch's micro-batches, so that would give another "
                f"result than a plain loop does.\n{fix}\n{alone} Under strategy='ddp' it runs as it would under DDP."
            )
        if self._runtime.strategy.promises_equal_bits:
            self._runtime.notices.leave_promise(f"the step {what}, so it has no equal on more processes")

    def _habit(self, found: Habits) -> tuple[str, str] | None:
        """Return what the step does that micro-batches cannot share, and the way to avoid it."""
        if found.changed_parameters:
            return (
                f"changes the parameter {found.changed_parameters[0]}",
                "Do that between steps, in the body of a steps() loop: update a teacher there, or rescale an "
                "embedding in place of max_norm. Initialise from data in the model function.",
            )
        if found.carried:
            return (
                f"carries {dotted(found.carried[0])} on from one call to the next",
                "Put a recurrent state in the batch, a running mean in a buffer, and a queue in batch_loss=. "
                "Take a count of calls from a third parameter, step_number.",
            )
        if not found.repeats and not found.has_own_generator and self._has_hidden_state(found):
            return (
                "depends on its earlier calls, through something outside the model such as a global or a closure",
                "Take a count of calls from a third parameter, step_number, and keep a running mean in a buffer.",
            )
        return None

    def _has_hidden_state(self, found: Habits) -> bool:
        """Tell state from chance. A second fork starts from the same state, and so gives the same first result."""
        if self._runtime.device.type != "cpu" or torch.is_deterministic_algorithms_warn_only_enabled():
            return False

        def first_result() -> Any:
            with self._trial.undoing():
                return self._trial.is_forked and self.audits.checksum(self._fixed_micro_batches()[0])

        results = [self._trial.on_leader(first_result, needs_gradients=True) for _ in range(2)]
        return bool(results[0]) and results[0] == results[1]

    def _judge_new_run(self, leaders: _Findings) -> None:
        is_scored = bool(self._given.val_sets) and self._replica.val_step is None
        for phase, step in self._replica.steps.items():
            verdict = leaders.training.get(phase, split.UNKNOWN)
            for name, fault in verdict.values.items() if self._replica.batch_loss is None else ():
                raise InputError(_refusal_of_value(step.name, name, fault, is_scored, self._replica.wording))
            for name, fault in verdict.buffers.items() if self._refuses_habits else ():
                raise InputError(_refusal_of_buffer(name, fault))
            is_weighted = self._is_cut and not self._config.per_micro_batch and self._replica.batch_loss is None
            units = verdict.units if is_weighted else None
            if units and step.units:  # a branch keeps its parent's, and so its bits
                units = units | {name: unit for name, unit in step.units.items() if unit and units.get(name)}
            step.settle(units)
        if self._given.val_sets:
            for step in self._replica.scoring_steps.values():
                step.is_settled = False
            scoring.settle(self._runtime, self._replica, leaders.scoring)
        if not leaders.takes_a_lone_example:
            raise InputError(
                f"The {self._order.length} training samples leave a single example at the end of each epoch, and "
                "BatchNorm cannot train on one. Set drop_last=True (--drop-last) to leave the short batch out, or "
                "choose another batch_size."
            )


def _refusal_of_value(step: str, name: str, fault: str, is_scored: bool, wording: Wording) -> str:
    """With `is_scored`, validation calls this step too. per_micro_batch then answers only for its loss."""
    lines = [
        f"{'The step' if step == 'step' else step}'s {wording.name_of(name)!r} depends on how the batch is cut into "
        f"micro-batches: {fault}. So it would not be what a plain loop gives on the whole batch.",
        wording.way_to_weight(name),
    ]
    if name == "loss":
        lines.append(
            "For a loss that compares examples, or has terms with different counts, return the model's outputs from "
            "the step, and compute the loss in batch_loss=."
        )
    else:
        lines.append(f"For a score such as an AUROC, leave it out here, and compute it in {wording.place_for_scores}.")
    if name == "loss" or not is_scored:
        lines.append(_OWN_LOSS)
    return "\n".join(lines)


def _refusal_of_buffer(name: str, fault: str) -> str:
    return (
        f"The step writes the buffer {name} in a way that a mean does not fit, as with a queue, a maximum or a sum: "
        f"{fault}. Each micro-batch starts from the same buffers, and their results are averaged.\n"
        "To have it see the whole batch, return the values from the step, and write the buffer in batch_loss=. "
        f"Or leave micro_batch_size unset.\n{_OWN_LOSS}"
    )

"""The checks that call the user's step, and when each is made.

At the start of a launch, before anything is written, every rank tries the step for habits that micro-batches cannot
share. The leader also tests, for a new run, that the step gives the whole batch's result, and for a resume, that it
still computes what the checkpoint's did. The trials only collect findings. All ranks then judge the same findings, so
they refuse together.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch.utils.data import IterableDataset

from lockstep.checks import habits, losses, scoring, setup, step_fingerprint
from lockstep.checks.habits import Habits
from lockstep.checks.repeatability import Audits
from lockstep.checks.state import StateChecks
from lockstep.checks.step_fingerprint import StepFingerprint
from lockstep.checks.trial import CollectiveCalled, Trial
from lockstep.data import hashing
from lockstep.data.conventions import Conventions
from lockstep.data.inputs import Input
from lockstep.data.order import Order
from lockstep.errors import InputError
from lockstep.job.arguments import Arguments
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState


@dataclass
class _NewRunFindings:
    """What the leader's trials for a new run gave."""

    training: losses.Verdicts = field(default_factory=dict)
    validation: scoring.Verdicts = field(default_factory=list)
    takes_a_lone_example: bool = True


@dataclass
class _Findings:
    """What one rank's trials gave."""

    habits: Habits = field(default_factory=Habits)
    inputs: str = ""  # a hash of the micro-batch that the habits' checksums are for
    collective: str | None = None  # the name of one that the step calls
    # Only the leader has these.
    fingerprint: StepFingerprint | None = None
    new_run: _NewRunFindings | None = None


class Checks:
    """All the checks on a job's behaviour. Every rank must call each method."""

    def __init__(
        self,
        runtime: Runtime,
        given: Arguments,
        replica: Replica,
        state: TrainState,
        order: Order,
        conventions: Conventions,
        is_new: bool,
        is_replay: bool,
        saved_fingerprint: StepFingerprint | None,
        branch_changes: list[str],
    ) -> None:
        """Make no check yet.

        Args:
            is_new: Whether the run has no checkpoint of its own yet. A branch is new too.
            is_replay: Whether steps that were trained already are being repeated. Nothing is refused then.
            saved_fingerprint: That of the checkpoint which this launch starts from.
            branch_changes: What a new branch records as changed since its parent. A changed step is added to it.
        """
        self._runtime = runtime
        self._config = runtime.config
        self._arguments = given
        self._replica = replica
        self._state = state
        self._order = order
        self._saved_fingerprint = saved_fingerprint
        self._branch_changes = branch_changes
        self._trial = Trial(runtime, replica)

        # A run that began without these checks is never refused by them.
        self._right_by_default = conventions.right_by_default
        may_refuse = conventions.right_by_default and not is_replay
        self._is_new = is_new and conventions.right_by_default
        self._refuses_state = may_refuse and runtime.strategy.promises_equal_bits

        self._has_started = False
        self._step_repeats = True
        self._fingerprint: StepFingerprint | None = None
        self._fingerprint_moment: tuple[int, bool] | None = None

        self.is_stateful = False
        """Whether the step depends on its earlier calls. No graph of it can then be recorded or checked."""
        self.of_state = StateChecks(runtime, state, may_refuse, given.adapter.has_equal_state)
        self.audits = Audits(runtime, replica, state, self._trial, self.of_state)

    def before_training(self) -> None:
        """Make the checks of a launch's start, unless an earlier loop of this Trainer has."""
        if self._has_started:
            return
        if self._is_new:
            setup.ask_about_batchnorm(self._config, self._replica.model)
            setup.ask_about_eval_mode(self._state)
        with self.audits.timing(), self._at_this_step():
            findings_by_rank = self._runtime.world.all_gather(self._run_trials())
        leaders_findings = findings_by_rank[0]
        self._judge_fingerprint(leaders_findings.fingerprint)
        self._judge_collectives(findings_by_rank)
        self._judge_habits(findings_by_rank)
        if self._is_new:
            self._judge_new_run(leaders_findings.new_run or _NewRunFindings())
        self._has_started = True

    def after_first_step(self) -> None:
        """Compare the ranks' state, and warn of weights that are too coarse to train."""
        self.of_state.compare_ranks()
        warning = setup.coarse_weights(self._state)
        if warning is not None:
            self._runtime.notices.warn(warning)

    def before_first_validation(self) -> None:
        """Check the scores again. An untrained model may predict one class, and its F1 is then 0 for any cut."""
        val_sets = self._arguments.val_sets
        if self._right_by_default and val_sets:
            scoring.check(self._runtime, self._replica, val_sets.values(), key=self._state.step)

    def fingerprint(self) -> StepFingerprint | None:
        """Return what the step computes with the weights as they are now, for a checkpoint to keep."""
        if self._step_repeats and self._fingerprint_moment != self._moment():
            with self._at_this_step():
                self._fingerprint = self._trial.run_on_leader(self._take_fingerprint, needs_gradients=True)
            self._fingerprint_moment = self._moment()
        return self._fingerprint

    def _moment(self) -> tuple[int, bool]:
        """Return something that changes whenever the weights or the script's values may have."""
        return self._state.step, self._state.is_step_unfinished

    @property
    def _is_cut(self) -> bool:
        """Whether a step has several micro-batches."""
        return self._order.most_micro_batches > 1

    @property
    def _needs_whole_batch(self) -> bool:
        """Whether the micro-batches must add up to what the step would give on the whole batch."""
        return self._is_cut and not self._config.per_micro_batch

    # The trials.

    @contextmanager
    def _at_this_step(self) -> Iterator[None]:
        """Prepare the step functions and the adapter for trials."""
        if isinstance(self._arguments.train, IterableDataset):
            self._fixed_micro_batches()  # here, so that they are read once in a launch and not once in each fork
        for step in self._replica.all_steps:
            step.set_step(self._state.step)
        with self._arguments.adapter.around_trial():
            yield

    def _run_trials(self) -> _Findings:
        examines_new_run = self._is_new and self._runtime.world.is_leader
        with self._replica.engine.alone() as is_possible:
            if is_possible:
                findings = self._trial.run(self._examine, on_all_threads=True)
                if findings is not None:
                    return findings
                # A backward pass may fail where training would not, as for want of a deterministic kernel.
                return _Findings(new_run=self._trial.run(self._examine_new_run) if examines_new_run else None)
        self._runtime.notices.say(
            "The model is too large for one rank to repeat a micro-batch, so there are no audits."
        )
        if not self._is_new:
            return _Findings()
        with self._trial.forward_only():
            return _Findings(new_run=self._trial.run(self._examine_new_run) if examines_new_run else None)

    def _examine(self) -> _Findings:
        """Make all of this rank's trials, which on a CPU then share one fork."""
        findings = _Findings()
        is_leader = self._runtime.world.is_leader
        try:
            if is_leader and self._saved_fingerprint is not None:
                findings.fingerprint = self._take_fingerprint()
            items = self._fixed_micro_batches()
            if items:
                findings.inputs = hashing.sha256([items[0].raw])
                findings.habits = habits.examine(
                    self._trial, self.audits.checksum, items[0], items[-1], adopts_buffers=self._right_by_default
                )
        except CollectiveCalled as called:
            findings.collective = str(called)
        if is_leader and self._is_new:
            findings.new_run = self._examine_new_run()
        return findings

    def _examine_new_run(self) -> _NewRunFindings:
        findings = _NewRunFindings()
        if self._needs_whole_batch:
            findings.training = losses.examine(self._config, self._replica, self._trial, self._arguments.train)
        val_sets = list(self._arguments.val_sets.values())
        if val_sets:
            findings.validation = scoring.examine(self._config, self._replica, self._trial, val_sets)
        findings.takes_a_lone_example = self._takes_a_lone_example()
        return findings

    def _takes_a_lone_example(self) -> bool:
        """Return False if an epoch ends with a single example, and BatchNorm fails on that."""
        if self._arguments.batch_sampler is not None or not setup.ends_with_a_lone_example(self._config, self._order):
            return True
        if not setup.training_batchnorms(self._replica.model):
            return True
        try:
            for item in self._trial.examples(self._arguments.train, size=1, count=1):
                self.audits.checksum(item)
        except (Exception, CollectiveCalled) as error:
            return "Expected more than 1 value per channel" not in str(error)
        return True

    def _take_fingerprint(self) -> StepFingerprint | None:
        return step_fingerprint.take(self._runtime, self._replica, self._trial, self._fixed_micro_batches)

    def _fixed_micro_batches(self) -> list[Input]:
        """Read two micro-batches that are the same in every launch."""
        size = self._order.micro_batch_size
        if self._arguments.batch_sampler is not None:
            size = 2  # only the sampler knows how many samples fit together
        elif type(self._order) is Order:
            size = min(size, self._order.length)  # a check must not need more memory than a step
        return self._trial.examples(self._arguments.train, size, count=2)

    # What follows from them.

    def _judge_fingerprint(self, fingerprint: StepFingerprint | None) -> None:
        """Refuse a resume whose step has changed. A branch may change it, and records that."""
        change = step_fingerprint.difference(self._saved_fingerprint, fingerprint)
        if change is None:
            if fingerprint is not None:
                self._fingerprint = fingerprint
                self._fingerprint_moment = self._moment()
        elif self._is_new:
            self._branch_changes.append(change)
            self._runtime.notices.say(f"Changed since the parent's checkpoint: {change}.")
        else:
            step_fingerprint.refuse_resume(self._runtime, self._state.step, change)

    def _judge_collectives(self, findings_by_rank: list[_Findings]) -> None:
        """Refuse a step that talks to the other ranks, if that could hang. Otherwise it only leaves the promise."""
        names = [findings.collective for findings in findings_by_rank if findings.collective]
        if not names:
            return
        name = names[0]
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
        """Refuse a step whose state micro-batches cannot share. Otherwise compare the ranks' results."""
        found = findings_by_rank[0].habits
        is_shared_out = self._is_cut or self._runtime.world.size > 1
        self._choose_saved_attributes(findings_by_rank, is_shared_out)
        self.of_state.rewritten = set(found.written_parameters) - set(found.changed_parameters)
        self._step_repeats = found.repeats and not found.changed_parameters

        problem = habits.find_problem(found, self._trial, lambda: self.audits.checksum(self._fixed_micro_batches()[0]))
        if problem is None:
            # Ranks that have read different samples cannot be compared.
            has_same_inputs = len({findings.inputs for findings in findings_by_rank}) == 1
            checksums = [findings.habits.checksums for findings in findings_by_rank]
            self.audits.judge_start(checksums if has_same_inputs else [found.checksums] * len(checksums))
            return
        self.is_stateful = True
        self.audits.are_on = False
        if self._refuses_state and is_shared_out:
            alone = "Or train on one process" + (", with micro_batch_size unset." if self._is_cut else ".")
            ways_of_a_script = f"{problem.fix}\n{alone} Under strategy='ddp' it runs as it would under DDP."
            ways = self._replica.wording.way_to_carry_state or ways_of_a_script
            raise InputError(
                f"The step {problem.what}. Each process runs only some of a batch's micro-batches, so that would give "
                f"another result than a plain loop does.\n{ways}"
            )
        if self._runtime.strategy.promises_equal_bits:
            self._runtime.notices.leave_promise(f"the step {problem.what}, so it has no equal on more processes")

    def _choose_saved_attributes(self, findings_by_rank: list[_Findings], is_shared_out: bool) -> None:
        """Keep what the step writes out of checkpoints, unless it is state that a resume needs and can restore."""
        attributes = self._state.attributes
        found = findings_by_rank[0].habits
        habits.keep_as_buffers(attributes, found.running_buffers)
        for findings in findings_by_rank:
            attributes.scratch |= findings.habits.written
        attributes.scratch -= set(found.running_buffers)
        if not is_shared_out:
            attributes.scratch -= set(found.carried)

    def _judge_new_run(self, findings: _NewRunFindings) -> None:
        """Refuse what would not be the whole batch's result, and settle how scalars are weighted."""
        replica = self._replica
        has_validation = bool(self._arguments.val_sets)
        losses.refuse_faults(replica, findings.training, has_validation, refuses_buffers=self._refuses_state)
        losses.settle(replica, findings.training, by_counts=self._needs_whole_batch)
        if has_validation:
            scoring.refuse_faults(self._config, replica, findings.validation)
            for step in replica.scoring_steps.values():
                step.is_settled = False  # a branch has its parent's units, which may be for another step
            scoring.settle(self._config, replica, findings.validation)
        if not findings.takes_a_lone_example:
            raise InputError(
                f"The {self._order.length} training samples leave a single example at the end of each epoch, and "
                "BatchNorm cannot train on one. Set drop_last=True (--drop-last) to leave the short batch out, or "
                "choose another batch_size."
            )

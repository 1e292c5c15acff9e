"""Finding what a step leaves behind from one call to the next.

Any rank may run any micro-batch, and a resume builds the model anew. So a step that changes a parameter, or that
depends on its earlier calls, gives neither the whole batch's result nor equal bits.
"""

import numbers
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep import compat
from lockstep.checks.trial import Trial
from lockstep.compute import models
from lockstep.compute.attributes import Attributes, Name, dotted
from lockstep.compute.checksum import checksum
from lockstep.data.inputs import Input

Checksum = Callable[[Input], Any]
"""A function that runs a micro-batch, and returns a checksum of all its results."""

# Most intervals divide this, so a counter near it sets off whatever happens "every n calls" or "after n calls".
_MANY_CALLS = 720_720


@dataclass
class Habits:
    """What a step does besides computing its result."""

    checksums: list[Any] = field(default_factory=list)
    """Those of one micro-batch: run once, run again, and run after another micro-batch."""
    written: set[Name] = field(default_factory=set)
    """The attributes that the step writes."""
    carried: list[Name] = field(default_factory=list)
    """Those of them that a later call may depend on."""
    running_buffers: list[Name] = field(default_factory=list)
    """Buffers that are not persistent, but hold state. They can be averaged and saved as any other buffer is."""
    written_parameters: list[str] = field(default_factory=list)
    changed_parameters: list[str] = field(default_factory=list)
    """Those of them that each call leaves otherwise. A mask or a clamp gives the same each time, and is harmless."""
    keeps_a_generator: bool = False
    """Whether the step repeats once the random generators that it keeps are put back."""

    @property
    def repeats(self) -> bool:
        return len(set(self.checksums)) <= 1


class Problem(NamedTuple):
    """A habit that micro-batches cannot share."""

    what: str  # it follows "The step"
    fix: str


def examine(trial: Trial, run: Checksum, first: Input, second: Input, adopts_buffers: bool) -> Habits:
    """Find a step's habits, on two micro-batches. Call this inside `Trial.run`.

    With `adopts_buffers`, running buffers are made real ones, and are tried as such.
    """
    habits = _observe(trial, run, first, second)
    running_buffers = habits.running_buffers if adopts_buffers else []
    if running_buffers:
        keep_as_buffers(trial.attributes, running_buffers)
        habits = _observe(trial, run, first, second)
    habits.running_buffers = running_buffers
    if not habits.repeats:
        habits.keeps_a_generator = _repeats_with_its_generators(trial, run, first)
        if habits.written and not habits.keeps_a_generator and _repeats_from_the_same_model(trial, run, first):
            habits.carried = sorted(habits.written)
    return habits


def keep_as_buffers(attributes: Attributes, names: list[Name]) -> None:
    """Have these buffers averaged and saved, although they are not persistent."""
    for module, buffer in names:
        compat.treat_as_persistent(attributes.modules[module], buffer)


def find_problem(habits: Habits, trial: Trial, run_first: Callable[[], Any]) -> Problem | None:
    """Return the habit that micro-batches cannot share, if there is one. Every rank must call this.

    `run_first` gives the checksum of the first of the two micro-batches.
    """
    if habits.changed_parameters:
        return Problem(
            f"changes the parameter {habits.changed_parameters[0]}",
            "Do that between steps, in the body of a steps() loop: update a teacher there, or rescale an "
            "embedding in place of max_norm. Initialise from data in the model function.",
        )
    if habits.carried:
        return Problem(
            f"carries {dotted(habits.carried[0])} on from one call to the next",
            "Put a recurrent state in the batch, a running mean in a buffer, and a queue in batch_loss=. "
            "Take a count of calls from a third parameter, step_number.",
        )
    if not habits.repeats and not habits.keeps_a_generator and _repeats_in_new_forks(trial, run_first):
        return Problem(
            "depends on its earlier calls, through something outside the model such as a global or a closure",
            "Take a count of calls from a third parameter, step_number, and keep a running mean in a buffer.",
        )
    return None


def _observe(trial: Trial, run: Checksum, first: Input, second: Input) -> Habits:
    """Run the first micro-batch twice, and again after the second. Note what that does to the model."""
    habits = Habits()
    attributes = trial.attributes
    before = attributes.read()
    with trial.undoing() as snapshot:
        marks = [attributes.marks()]
        for runs_second in (False, False, True):
            if runs_second:
                run(second)
            habits.checksums.append(run(first))
            marks.append(attributes.marks())
        after = attributes.read()

        for name, value in after.items():
            if name not in before or value is not before[name] or _varies(name, marks):
                habits.written.add(name)
        accumulating = [name for name in sorted(habits.written) if _varies(name, marks[1:])]
        for name in accumulating if habits.repeats else sorted(habits.written):
            module, attribute = name
            is_buffer = attribute in compat.unsaved_buffers(attributes.modules[module])
            if is_buffer and _is_alike(before.get(name), after[name]):
                habits.running_buffers.append(name)
        if habits.repeats:
            expected = habits.checksums[0]
            habits.carried = [name for name in accumulating if _matters_later(trial, name, run, first, expected)]

        written = snapshot.written_parameters()
        checksum_as_left = checksum(written)

    if written:
        # An initialisation from the first batch sets a flag, and so seems harmless afterwards.
        sets_a_flag = any(isinstance(after[name], numbers.Number) for name in habits.written)
        is_initialised = sets_a_flag and checksum_as_left != checksum(written)
        changed = written if is_initialised else _changed_by_each_call(trial, written, run, first, second)
        names = models.names(trial.model)
        habits.written_parameters = [names[parameter] for parameter in written]
        habits.changed_parameters = [names[parameter] for parameter in changed]
    return habits


def _varies(name: Name, marks: list[dict[Name, Any]]) -> bool:
    """Return whether an attribute had different values when these marks were taken."""
    return len({marks_then.get(name) for marks_then in marks}) > 1


def _is_alike(before: Any, after: Any) -> bool:
    """Return whether both are dense tensors of one shape, as a running mean is and a growing cache is not."""
    if not (isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor)):
        return False
    return before.shape == after.shape and before.layout == after.layout == torch.strided


def _matters_later(trial: Trial, name: Name, run: Checksum, item: Input, expected: Any) -> bool:
    """Return whether the result would change after many more calls. If not, the attribute is only a statistic."""
    value = trial.attributes.read()[name]
    is_float_tensor = isinstance(value, torch.Tensor) and value.is_floating_point()
    if not is_float_tensor and not isinstance(value, numbers.Number):
        return False
    for calls in (_MANY_CALLS - 1, _MANY_CALLS):
        with trial.undoing(), suppress(Exception):
            trial.attributes.write(name, value * 0 + calls)
            if run(item) != expected:
                return True
    return False


def _changed_by_each_call(
    trial: Trial, written: list[nn.Parameter], run: Checksum, first: Input, second: Input
) -> list[nn.Parameter]:
    """Return those of the written parameters that a second or a third call leaves otherwise than the first."""
    checksums: dict[nn.Parameter, set[int]] = {parameter: set() for parameter in written}
    with trial.undoing():
        # Large random values, since a teacher starts equal to its student, and a norm may start below its limit.
        for parameter in written:
            parameter.data.add_(torch.randn_like(parameter), alpha=1000)
        for item in (first, first, second):
            run(item)
            for parameter in written:
                checksums[parameter].add(checksum([parameter]))
    return [parameter for parameter in written if len(checksums[parameter]) > 1]


# A step that does not repeat may keep a generator, hold state in the model, hold it elsewhere, or draw by chance.
# Each of these three functions puts one of those back, to see whether the step then repeats.


def _repeats_with_its_generators(trial: Trial, run: Checksum, item: Input) -> bool:
    generators = trial.kept_generators()
    if not generators:
        return False
    checksums = set()
    with trial.undoing():
        for _ in range(3):
            with generators.preserved():
                checksums.add(run(item))
    return len(checksums) == 1


def _repeats_from_the_same_model(trial: Trial, run: Checksum, item: Input) -> bool:
    checksums = set()
    for _ in range(3):
        with trial.undoing():
            checksums.add(run(item))
    return len(checksums) == 1


def _repeats_in_new_forks(trial: Trial, run_first: Callable[[], Any]) -> bool:
    if trial.device.type != "cpu" or torch.is_deterministic_algorithms_warn_only_enabled():
        return False

    def checksum_in_fork() -> Any:
        with trial.undoing():
            return run_first() if trial.is_forked else None

    first, second = (trial.run_on_leader(checksum_in_fork, needs_gradients=True) for _ in range(2))
    return first is not None and first == second

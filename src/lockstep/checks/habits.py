"""Finding what a step leaves behind from one call to the next.

Any rank may run any micro-batch, and a resume builds the model anew. So a step that changes a parameter, or that
depends on its earlier calls, gives neither the whole batch's result nor equal bits.
"""

import numbers
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from lockstep import compat
from lockstep.checks.trial import Trial
from lockstep.compute import models
from lockstep.compute.attributes import Attributes, Name
from lockstep.compute.checksum import checksum
from lockstep.data.inputs import Input

# Most intervals divide this, so a counter near it sets off whatever happens "every n calls" or "after n calls".
_MANY_CALLS = 720_720


@dataclass
class Habits:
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
    has_own_generator: bool = False
    """Whether the step repeats once the random generators that it keeps are put back."""

    @property
    def repeats(self) -> bool:
        return len(set(self.checksums)) <= 1


def examine(trial: Trial, run: Callable[[Input], Any], first: Input, second: Input, adopt: bool) -> Habits:
    """`run` gives a micro-batch's checksum. With `adopt`, running buffers are made real ones, and tried as such."""
    habits = _observe(trial, run, first, second)
    if adopt and habits.running_buffers:
        running_buffers = habits.running_buffers
        keep_as_buffers(trial.attributes, running_buffers)
        habits = _observe(trial, run, first, second)
        habits.running_buffers = running_buffers
    elif not adopt:
        habits.running_buffers = []
    if not habits.repeats:
        habits.has_own_generator = _repeats_with_its_generators(trial, run, first)
        habits.carried = [] if habits.has_own_generator else sorted(habits.written)
    return habits


def keep_as_buffers(attributes: Attributes, names: list[Name]) -> None:
    for module, buffer in names:
        compat.treat_as_persistent(attributes.modules[module], buffer)


def _observe(trial: Trial, run: Callable[[Input], Any], first: Input, second: Input) -> Habits:
    habits = Habits()
    attributes = trial.attributes
    before = attributes.read()
    with trial.undoing() as snapshot:
        marks = [attributes.marks()]
        for items in ([first], [first], [second, first]):
            habits.checksums.append([run(item) for item in items][-1])
            marks.append(attributes.marks())
        after = attributes.read()
        replaced = {name for name, value in after.items() if name not in before or value is not before[name]}
        habits.written = replaced | {name for name in after if any(m.get(name) != marks[0].get(name) for m in marks)}
        accumulating = [name for name in sorted(habits.written) if len({m.get(name) for m in marks[1:]}) > 1]
        habits.running_buffers = [
            name
            for name in (accumulating if habits.repeats else sorted(habits.written))
            if name[1] in compat.unsaved_buffers(attributes.modules[name[0]])
            and _is_alike(before.get(name), after[name])
        ]
        if habits.repeats:
            expected = habits.checksums[0]
            habits.carried = [name for name in accumulating if _matters_later(trial, name, run, first, expected)]
        written = snapshot.written_parameters()
        as_left = checksum(written)
    names = models.names(trial.model)
    habits.written_parameters = [names[parameter] for parameter in written]
    if written:
        # An initialisation from the first batch sets a flag, and so seems harmless afterwards.
        sets_a_flag = any(isinstance(after[name], numbers.Number) for name in habits.written)
        is_initialised = sets_a_flag and as_left != checksum(written)
        changed = written if is_initialised else _changed_by_each_call(trial, written, run, first, second)
        habits.changed_parameters = [names[parameter] for parameter in changed]
    return habits


def _is_alike(before: Any, after: Any) -> bool:
    if not (isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor)):
        return False
    return before.shape == after.shape and before.layout == after.layout == torch.strided


def _matters_later(trial: Trial, name: Name, run: Callable[[Input], Any], item: Input, expected: Any) -> bool:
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
    trial: Trial, written: list[nn.Parameter], run: Callable[[Input], Any], first: Input, second: Input
) -> list[nn.Parameter]:
    """Try large random values, since a teacher starts equal to its student, and a norm may start below its limit."""
    with trial.undoing():
        for parameter in written:
            parameter.data.add_(torch.randn_like(parameter), alpha=1000)
        states = []
        for item in (first, first, second):
            run(item)
            states.append([checksum([parameter]) for parameter in written])
    return [parameter for parameter, *seen in zip(written, *states, strict=True) if len(set(seen)) > 1]


def _repeats_with_its_generators(trial: Trial, run: Callable[[Input], Any], item: Input) -> bool:
    generators = trial.kept_generators()
    checksums = []
    with trial.undoing():
        for _ in range(3 if generators else 0):
            with generators.preserved():
                checksums.append(run(item))
    return len(set(checksums)) == 1

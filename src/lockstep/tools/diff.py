"""The first step at which two runs part, and what differs between the launches that took it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.errors import InputError
from lockstep.run import lineage, manifest
from lockstep.run.reader import WEIGHT_FILES, Run, shown_info
from lockstep.run.tensors import integrity
from lockstep.text import counted
from lockstep.tools import compare
from lockstep.tools.compare import Parting
from lockstep.tools.provenance import covering, differing, facts


@dataclass(frozen=True)
class Diff:
    steps: tuple[int, int]  # how far each run has come
    start: int  # the steps before the first that both have a loss for: a branch's parent may be gone
    parting: Parting | None
    parts_in_training: bool  # and not only in a validation or the moving average
    same_weights: bool  # both have weights at their last step, and they are equal
    differences: dict[str, dict[str, list[Any]]]  # by topic and name

    @property
    def matches(self) -> bool:
        return self.parting is None and self.steps[0] == self.steps[1]

    def verdict(self, names: list[str]) -> str:
        """Return the result as a sentence or two, given the runs' names."""
        if self.parting:
            return f"The runs part at step {self.parting.step}: {self.parting.what}."
        common = min(self.steps)
        if not self.matches:
            (_, shorter), (last, longer) = sorted(zip(self.steps, names, strict=True))
            return f"The runs agree up to step {common}, where {shorter} ends. {longer} goes on to step {last}."
        weights = ", and the weights" if self.same_weights else ". They do not both have weights at the last one"
        steps = f"the {counted(common - self.start, 'step')} that both have" if self.start else f"all {common} steps"
        return f"The runs agree bit for bit: the losses of {steps}{weights}."


def diff(first: Run, second: Run) -> Diff:
    losses = (lineage.losses(first), lineage.losses(second))
    runs = (first, second)
    steps = max([lineage.start_of(first), *losses[0]]), max([lineage.start_of(second), *losses[1]])
    start = max(min(map(lineage.start_of, lineage.ancestry(run))) for run in runs)
    for run, step in zip(runs, steps, strict=True):
        if not step:
            raise InputError(
                f"{run.location} has no losses to compare: it has not finished a step. Try again once it has."
            )
    saved = _saved_weights(first), _saved_weights(second)
    if min(steps) <= start and not saved[0].keys() & saved[1].keys():
        raise InputError(
            f"{first.location} and {second.location} have no step in common: one ends at step {min(steps)}, and the "
            f"other is a branch whose steps before step {start + 1} are its parent's. Put that parent beside it."
        )
    common = range(start + 1, min(steps) + 1)
    parting = compare.earliest(
        compare.in_losses(*losses, common),
        _in_checkpoints(first, second),
        compare.in_checksums(lineage.checksums(first), lineage.checksums(second), common),
    )
    parts_in_training = parting is not None
    # Other validation data, or another average, must not hide the step at which training itself parts.
    parting = parting or compare.earliest(
        compare.in_scores(first.metrics(), second.metrics()), _in_averages(first, second)
    )
    same_weights = parting is None and steps[0] == steps[1] and all(steps[0] in each for each in saved)
    tables = [_facts_at(run, parting.step if parting else step) for run, step in zip(runs, steps, strict=True)]
    topics = {topic: differing([table[topic] for table in tables]) for topic in tables[0]}
    differences = {topic: rows for topic, rows in topics.items() if rows}
    return Diff(steps, start, parting, parts_in_training, same_weights, differences)


def _saved_weights(run: Run) -> dict[int, Path]:
    """Return the weight files that the run has, by step. At its end, that is the one that people take away."""
    paths = {step: run.fetch(manifest.folder_for(Path(), step) / WEIGHT_FILES["last"]) for step in run.saved_steps()}
    end = _end(run)
    if end and run.fetch(WEIGHT_FILES["last"]).is_file():
        paths[end] = integrity.last_weights_file(run.path)
    return {step: path for step, path in paths.items() if path.is_file()}


def _end(run: Run) -> int | None:
    summary = run.summary or {}
    return summary.get("step") if summary.get("weights_sha256") else None


def _in_checkpoints(first: Run, second: Run) -> Iterator[Parting]:
    """Yield the differences between the weights that both runs have saved.

    A step's loss comes before its update, so the losses alone would miss a change in the last one.
    """
    ours = _saved_weights(first)
    theirs = _saved_weights(second)
    for step in sorted(ours.keys() & theirs.keys()):
        try:
            found = list(compare.in_weights(ours[step], theirs[step], step))
        except FileNotFoundError:
            continue  # pruned, by a run in progress
        yield from found
        if found:
            return


def _in_averages(first: Run, second: Run) -> Iterator[Parting]:
    """Yield a difference between the two runs' averaged weights.

    The moving average feeds no loss. The best weights are left out, as they follow eval_every.
    """
    paths = [run.fetch(WEIGHT_FILES["ema"]) for run in (first, second)]
    end = _end(first)
    if end and end == _end(second) and all(path.is_file() for path in paths):
        yield from compare.in_weights(paths[0], paths[1], end, "the averaged weights")


def _facts_at(run: Run, step: int) -> dict[str, dict[str, Any]]:
    run = lineage.owner(run, step) or run
    launch = (covering(run.launches(), step - 1, step) or [{"config": run.config.to_dict()}])[-1]
    topics = facts(launch)
    topics["settings"] = {"recipe": run.recipe} | topics["settings"]
    return topics | {"info": shown_info(run)}

"""What a resume must have in common with the run that it continues. Pure."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from lockstep.config import Config
from lockstep.errors import InputError
from lockstep.job.advice import Advice
from lockstep.job.differences import differences, show
from lockstep.text import listed

FIXED = (
    *("seed", "batch_size", "micro_batch_size", "drop_last", "shuffle", "scheduler_interval", "clip_grad_norm"),
    *("ema", "init_from", "best_metric", "best_mode", "precision", "compile", "channels_last", "threads"),
    "per_micro_batch",
)
_COPIES_OF_THE_RATE = ("initial_lr", "base_lrs", "last_lr")  # a scheduler's


def fixed_settings(config: Config) -> dict[str, Any]:
    values = config.to_dict()
    return {name: values[name] for name in (*FIXED, *(["sync_batchnorm"] if config.strategy != "ddp" else []))}


def digest(identity: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()


def changes(old: dict[str, Any], new: dict[str, Any], first_topic: bool = True) -> list[str]:
    """One phrase for each thing that differs. With `first_topic`, only from the most telling topic that has any."""
    same_torch = old["torch"] == new["torch"]
    has_new_rate = any(name.endswith(" lr") for name, *_ in differences(old["optimizer"], new["optimizer"], "its"))

    def compare(topic: str, label: str = "") -> list[str]:
        # A later release may know more settings, and another torch more options. Nobody chose those.
        shared = topic == "settings" or (not same_torch and topic != "weights")
        found = list(differences(old[topic], new[topic], label, shared))
        if has_new_rate:
            found = [change for change in found if not change[0].endswith(_COPIES_OF_THE_RATE)]
        return [
            f"{name} have changed" if name.endswith(" factors") else f"{name} was {show(was)} and is now {show(now)}"
            for name, was, now in found
        ]

    def data(split: str) -> list[str]:
        before, now = old["data"].get(split), new["data"].get(split)
        if not any(differences(before, now, shared=True)):  # an earlier release took fewer hashes
            return []
        if split == "order":
            return _order_changes(before, now)
        sizes = [described["length"] if described else 0 for described in (before, now)]
        if sizes.count(None) == 1:
            return [f"the {split} data {'was a stream, and is none now' if sizes[0] is None else 'is a stream now'}"]
        if sizes[0] != sizes[1]:
            return [f"the {split} data had {sizes[0]} samples and now has {sizes[1]}"]
        where = f" in its {listed(now['changed'], 3)}" if "changed" in now else ""
        return [f"the {split} data has other content{where}"]

    layers = ["the model has other layers or layer settings"] if same_torch and old["layers"] != new["layers"] else []
    sets = [change for split in old["data"] | new["data"] for change in data(split)]
    steps = [facts.get("step", "one loss") for facts in (old, new)]
    step = [f"the step had {steps[0]} and now has {steps[1]}"] if steps[0] != steps[1] else []
    topics = [
        *(compare("recipe", "the recipe"), compare("settings"), sets, step, compare("weights", "the model's"), layers),
        *(compare("optimizer", "the optimizer's"), compare("state", "state"), compare("scheduler", "the scheduler's")),
    ]
    return next(filter(None, topics), []) if first_topic else [change for topic in topics for change in topic]


def _order_changes(old: dict[str, Any] | None, new: dict[str, Any] | None) -> list[str]:
    kinds = [described["kind"] if described else "the dataset" for described in (old, new)]
    if kinds[0] != kinds[1]:
        return [f"the order came from {kinds[0]} and now comes from {kinds[1]}"]
    own = kinds[0].replace("a ", "the ", 1)
    return [
        f"{own} gives other indices" if name == "fingerprint" else f"{own} had the {name} {was} and now has {now}"
        for name, was, now in differences(old, new)
    ]


def with_old_paths(old: dict[str, Any], new: dict[str, Any], old_home: str, new_home: str) -> dict[str, Any]:
    """`new`, with the old spelling of each path that is the same, or that has moved along with the current folder."""

    def same(was: Any, now: Any) -> bool:
        if not (isinstance(was, str) and isinstance(now, str)):
            return False
        was, now = (os.path.normpath(os.path.join(*parts)) for parts in ((old_home, was), (new_home, now)))
        return was == now or os.path.relpath(was, old_home) == os.path.relpath(now, new_home)

    kept = {name: was for name, was in old["settings"].items() if same(was, new["settings"].get(name))}
    return new | {"settings": new["settings"] | kept}


def check_resume(old: dict[str, Any], new: dict[str, Any], step: int, run_dir: Path, advice: Advice) -> None:
    found, is_cut_back = changes(old, new), new["length"] is not None and new["length"] < step
    if not found and not is_cut_back:
        return
    branch = advice.branch(before=new["length"] + 1 if is_cut_back else None)
    if not found:
        raise InputError(
            f"The run in {run_dir} has done {step} steps, and cannot be cut back to {new['length']}. Put epochs or "
            f"steps back.\nTo end earlier in a new run: {branch}"
        )
    if old["length"] != new["length"] and not changes(old | {"scheduler": new["scheduler"]}, new):
        raise InputError(
            f"The run in {run_dir} cannot change its length, because its learning-rate schedule depends on it "
            f"({found[0]}).\nTo go on under the new schedule: {branch}\n"
            f"To start a new run from its weights, with --init-from: {advice.new_run(init_from=str(run_dir))}"
        )
    lines = [
        f"The run in {run_dir} cannot resume: {listed(found, 4, '; ')}. Put that back to resume, or start a new run "
        "with another --run-dir, or with --fresh, which moves this one aside."
    ]
    if any(differences(old["settings"], new["settings"], shared=True)) and (unchanged := advice.as_it_was()):
        lines.append(f"To resume as it was: {unchanged}")
    if not obstacles(old, new):
        start = "an earlier step" if is_cut_back else f"step {step}"
        lines.append(f"To go on from {start} with the change: {branch}")
    else:
        lines.append(instead_of_a_branch(old, new, run_dir, advice))
    raise InputError("\n".join(lines))


def instead_of_a_branch(old: dict[str, Any], new: dict[str, Any], source: Path, advice: Advice) -> str:
    """What is left if there are `obstacles`. `source` is the run or the checkpoint that has the old weights."""
    if _shapes(old) == _shapes(new):
        return f"To start a new run from its weights, with --init-from: {advice.new_run(init_from=str(source))}"
    return f"To train the new model from the start: {advice.new_run()}"


def _shapes(facts: dict[str, Any]) -> dict[str, str]:
    return {name: shape.removesuffix(" frozen") for name, shape in facts["weights"].items()}


def optimizers_of(facts: dict[str, Any]) -> dict[str, Any]:
    return {"optimizer": facts["optimizer"]} if "class" in facts["optimizer"] else facts["optimizer"]


def obstacles(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """What even a branch cannot change: the model, and the optimizers that their state belongs to."""

    def essentials(facts: dict[str, Any]) -> dict[str, Any]:
        kinds = {
            name: f"{own['class']} with groups of {[group['parameters'] for group in own['group']]} parameters"
            for name, own in optimizers_of(facts).items()
        }
        return {"model's": _shapes(facts)} | kinds

    found = differences(essentials(old), essentials(new))
    layers = ["the model has other layers"] if old["torch"] == new["torch"] and old["layers"] != new["layers"] else []
    return [f"the {name} was {show(was)} and is now {show(now)}" for name, was, now in found] or layers

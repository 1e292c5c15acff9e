"""The checks that need no replay: each checkpoint against its manifest, and the weight files against both."""

import math
from collections.abc import Generator
from pathlib import Path
from typing import Any

from lockstep.errors import InputError
from lockstep.run import lineage, manifest
from lockstep.run.layout import BEST, MODEL
from lockstep.run.reader import WEIGHT_FILES, Run
from lockstep.run.tensors import checkpoints, frozen, integrity, weights
from lockstep.tools import compare
from lockstep.tools.findings import Finding, Verdict
from lockstep.tools.verify.spans import Mark

EMA = WEIGHT_FILES["ema"]


def check(run: Run, summary: dict[str, Any] | None) -> Generator[Finding, None, list[Mark]]:
    """Check a run's files, and yield the findings. Return the whole states that a replay can be compared with."""
    marks = []
    for folder in run.checkpoints():
        fault = manifest.damage(folder) or _misfit(folder)
        if not folder.exists():
            continue  # pruned, by a run in progress
        yield _finding(f"checkpoints/{folder.name}", fault, "every file matches its checksum")
        if fault is None:
            marks.append(Mark(manifest.step_of(folder), folder, manifest.read(folder)))

    if summary is None and (run.path / "summary.json").exists() and run.summary is None:
        yield Finding(Verdict.FAILED, "summary.json", "it cannot be read")
    elif summary and summary.get("weights_sha256") and not isinstance(summary.get("step"), int):
        yield Finding(Verdict.FAILED, "summary.json", "it names no step")
    elif summary is None or not summary.get("weights_sha256"):
        for name in [name for name in (MODEL, EMA, BEST) if (run.path / name).exists()]:
            yield Finding(Verdict.SKIPPED, name, "it has no checksum until a launch ends cleanly")
    else:
        last = marks[-1] if marks and marks[-1].step == summary["step"] else None
        fault = _last_fault(run, summary, last, marks)
        yield _finding(MODEL, fault, "it has the hash in summary.json")
        if fault is None and last is None and all(mark.step < summary["step"] for mark in marks):
            marks.append(Mark(summary["step"], run.path, None))  # its checkpoint was deleted to save space
        for name in [name for name, kept in ((EMA, run.config.ema), (BEST, summary.get("best"))) if kept]:
            yield _derived(run, summary, last, name)
        fault = _unlogged_score(run, summary) or _unlogged_skip(run, summary)
        if fault and run.summary == summary:
            yield Finding(Verdict.FAILED, "summary.json", fault)
    return marks


def _finding(subject: str, fault: str | None, otherwise: str) -> Finding:
    return Finding(Verdict.FAILED, subject, fault) if fault else Finding(Verdict.PASSED, subject, otherwise)


def _misfit(folder: Path) -> str | None:
    """Return what is wrong with files that match the manifest's list, but not the rest of it."""
    try:
        content = manifest.read(folder)
    except OSError:
        return f"{manifest.NAME} is missing"
    if content["step"] != manifest.step_of(folder):
        return f"it holds step {content['step']}"
    return frozen.damage(folder, content) or _hash_fault(folder / MODEL, content["weights_sha256"], manifest.NAME)


def _hash_fault(path: Path, expected: str, source: str) -> str | None:
    try:
        found = weights.sha256(weights.read(path))
    except InputError:
        return _unreadable(path)
    return None if found == expected else f"the weights' hash is {found[:16]}, but {source} has {expected[:16]}"


def _unreadable(path: Path) -> str:
    return f"{path.name} is not a whole safetensors file" if path.exists() else f"{path.name} is missing"


def _last_fault(run: Run, summary: dict[str, Any], last: Mark | None, marks: list[Mark]) -> str | None:
    last_weights = integrity.last_weights_file(run.path)
    fault = _hash_fault(last_weights, summary["weights_sha256"], "summary.json")
    if fault:
        return fault
    if last and last.content:
        if summary.get("checkpoint_sha256") == last.content["weights_sha256"]:
            return None  # a LightningModule's last hooks have changed the weights since
        return _hash_fault(last_weights, last.content["weights_sha256"], "the last checkpoint")
    if marks and marks[-1].step > summary["step"] and run.summary == summary:  # else a new launch has begun
        return f"summary.json ends at step {summary['step']}, before the last checkpoint"
    return None


def _unlogged_score(run: Run, summary: dict[str, Any]) -> str | None:
    """Return a fault if the summary has a score that the log lacks.

    A replay checks the rows of metrics.jsonl, so the summary's scores must be among them.
    """
    best = summary.get("best")
    rows = run.metrics()
    start = lineage.start_of(run)
    claims = {
        "validation": (summary.get("metrics") or {}).get("val"),
        "best": best and {"step": best.get("step"), best.get("metric"): best.get("value")},
    }
    for name, claim in claims.items():
        if not claim:
            continue
        is_inherited = claim.get("step", summary["step"]) in range(1, start + 1)
        if not is_inherited and not any(row["split"] == "val" and claim.items() <= row.items() for row in rows):
            return f"its {name} score is not in metrics.jsonl"
    return None


def _unlogged_skip(run: Run, summary: dict[str, Any]) -> str | None:
    listed = set(summary.get("skipped_steps") or ())
    wrong = [step for step, loss in run.losses().items() if math.isnan(loss) != (step in listed)]
    if wrong:
        return f"its skipped_steps and losses.csv disagree on step {wrong[0]}"
    return None


def _derived(run: Run, summary: dict[str, Any], last: Mark | None, name: str) -> Finding:
    """Check a file of averaged or best weights.

    The averaged and best weights have no checksum of their own, but follow from the last checkpoint.
    """
    if not (last and last.folder and last.content):
        return Finding(Verdict.NOT_VERIFIABLE, name, f"there is no whole checkpoint of step {summary['step']}")
    try:
        found = weights.read(run.path / name)
    except InputError:
        return Finding(Verdict.FAILED, name, _unreadable(run.path / name))
    # Only a closing validation follows the checkpoint. After any other, a loop's body may have changed the weights.
    _, best_when_saved, _ = last.content["state"]["best"]["items"]
    if name == BEST and (summary["best"]["step"] != last.step or best_when_saved == last.step):
        if BEST not in last.content["files"]:
            return Finding(Verdict.FAILED, name, "the last checkpoint has no best weights")
        names = compare.unequal(found, weights.read(last.folder / BEST))
    else:
        names = compare.unequal(found, checkpoints.Stored(last.folder, last.content).averaged())
    fault = f"it differs from the last checkpoint in {compare.listed(names)}" if names else None
    return _finding(name, fault, "it matches the last checkpoint")

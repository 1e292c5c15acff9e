"""What the parts of the page other than the charts say. page.html calls these."""

import base64
import io
import itertools
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from lockstep.durations import describe
from lockstep.job import advice
from lockstep.run import layout, lineage
from lockstep.run.reader import shown_info
from lockstep.text import counted
from lockstep.tools.provenance import Launch, differing, facts, stretches
from lockstep.tools.report.charts import number
from lockstep.tools.report.curves import is_measurement
from lockstep.tools.report.snapshot import COLOURS, Snapshot
from lockstep.tools.report.spikes import MOST_SHOWN, largest

_PICTURES_SHOWN = 4  # of each name
_PICTURE_PIXELS = 1400  # the longer side


def headline(run: Snapshot) -> list[tuple[str, str]]:
    """Return the figures at the top of a run's card."""
    figures = [("steps", f"{run.step:,}")]
    if run.skipped:
        figures.append(("skipped", f"{len(run.skipped):,}"))
    seconds = (run.summary or {}).get("seconds") or sum(run.seconds.values())
    if seconds:
        figures.append(("training time", describe(seconds)))
    figures.append(("launch" if len(run.launches) == 1 else "launches", str(len(run.launches))))
    for split in ("val", "test"):
        last = {name: value for row in run.metrics if row["split"] == split for name, value in row.items()}
        figures += [(f"{split} {name}", _figure(value)) for name, value in last.items() if is_measurement(name)]
    best = (run.summary or {}).get("best")
    if best:
        figures.append((f"best {best['metric']}, at step {best['step']:,}", _figure(best["value"])))
    return figures


def _figure(value: Any) -> str:
    """Format a score for a run's card. Log-likelihoods in the thousands are compared by their decimals."""
    return f"{value:,.2f}" if isinstance(value, float) and 100 <= abs(value) < 1e5 else number(value)


def origin(run: Snapshot, runs: Sequence[Snapshot]) -> tuple[str, str | None]:
    """Return the name of a branch's parent, and the command that draws both.

    There is no command if this page draws both, or the parent is gone.
    """
    assert run.fork
    shown = run.parent_among(runs)
    if shown:
        return shown.name, None
    parent = lineage.parent_of(run.run)
    if parent:
        return str(parent.location), shlex.join(["lockstep", "report", str(parent.location), str(run.run.location)])
    return run.fork.parent, None


def incidents(run: Snapshot) -> tuple[list[dict[str, Any]], list[str]]:
    """Return a row for each spike and each stretch of skipped steps, and words for those that have no room.

    The rows are in step order.
    """
    rows = []
    for spike in largest(run.spikes):
        text = f"The loss jumps from about {number(spike.level)} to {number(spike.loss)}"
        if spike.peak_step != spike.step:
            text += f", and peaks at {number(spike.peak)} at step {spike.peak_step:,}"
        rows.append((spike.step, spike.step, "spike", f"{text}."))
    skips = _skipped_stretches(run)
    for first, last, is_listed in skips[:MOST_SHOWN]:
        rows.append((first, last, "skipped", "In skip_steps." if is_listed else "A loss or a gradient was not finite."))
    last_command = run.launches[-1].get("command") if run.launches else None
    trained_by = [str(word) for word in last_command or ()]
    left_out = {
        "smaller spike": len(run.spikes) - MOST_SHOWN,
        "later skipped step": sum(last - first + 1 for first, last, _ in skips[MOST_SHOWN:]),
    }
    return [
        {"first": first, "last": last, "kind": kind, "text": text}
        | {"command": advice.replay(run.run.location, first, trained_by)}
        for first, last, kind, text in sorted(rows)
    ], [counted(count, noun) for noun, count in left_out.items() if count > 0]


def _skipped_stretches(run: Snapshot) -> list[tuple[int, int, bool]]:
    """Return the first and last step of each stretch of skipped steps, and whether the user has listed them."""
    listed = {step for launch in run.launches for step in launch.get("config", {}).get("skip_steps", ())}
    groups = itertools.groupby(enumerate(run.skipped), lambda pair: (pair[1] - pair[0], pair[1] in listed))
    found = [([step for _, step in group], is_listed) for (_, is_listed), group in groups]
    return [(steps[0], steps[-1], is_listed) for steps, is_listed in found]


def time_line(run: Snapshot) -> list[dict[str, Any]]:
    """Return each launch, with the steps that it contributed and what changed with it."""
    sizes = sorted({launch["world_size"] for launch in run.launches})
    rows = []
    previous = None
    first_event = "branched" if run.fork else "started"
    for start, end, launch in stretches(run.launches, run.step):
        rows.append(
            {
                "launch": launch,
                "start": start,
                "end": end,
                "colour": sizes.index(launch["world_size"]) % COLOURS,
                "event": _event(previous, launch) if previous else first_event,
                "changes": _changes(previous, launch) if previous else {},
            }
        )
        previous = launch
    return rows


def _event(previous: Launch, launch: Launch) -> str:
    if previous["world_size"] != launch["world_size"]:
        return f"resized {previous['world_size']} → {launch['world_size']}"
    return "resumed"


def _changes(previous: Launch, launch: Launch) -> dict[str, list[Any]]:
    before = facts(previous)
    after = facts(launch)
    changes = {
        name: values
        for topic in ("settings", "versions")
        for name, values in differing([before[topic], after[topic]]).items()
    }
    code = differing([before["code"], after["code"]])
    return changes | {name: [value and value[:8] for value in values] for name, values in code.items()}


def time_spent(run: Snapshot) -> list[dict[str, Any]]:
    total = sum(run.seconds.values())
    return [
        {"name": name, "seconds": seconds, "percent": 100 * seconds / total, "colour": index % COLOURS}
        for index, (name, seconds) in enumerate(run.seconds.items())
        if seconds > 0
    ]


def pictures(run: Snapshot) -> dict[str, list[dict[str, Any]]]:
    """Return the first and the last picture of each name, and a few between them."""
    found: dict[str, list[tuple[int, Path]]] = {}
    for step, path in layout.pictures(run.run.path):
        found.setdefault(path.parent.name, []).append((step, path))
    result = {}
    for name, paths in sorted(found.items()):
        places = sorted({round(index * (len(paths) - 1) / (_PICTURES_SHOWN - 1)) for index in range(_PICTURES_SHOWN)})
        attempts = [_embed(*paths[place]) for place in places]
        embedded = [picture for picture in attempts if picture]
        if embedded:
            result[name] = embedded
    return result


def _embed(step: int, path: Path) -> dict[str, Any] | None:
    encoded = io.BytesIO()
    try:
        with Image.open(path, formats=["PNG"]) as image:
            image.thumbnail((_PICTURE_PIXELS, _PICTURE_PIXELS))
            image.save(encoded, "PNG")
    except (OSError, SyntaxError, Image.DecompressionBombError):
        return None  # half written, or removed by a resume, while the run goes on
    return {"step": step, "width": image.width, "data": base64.b64encode(encoded.getvalue()).decode()}


def settings(run: Snapshot) -> dict[str, dict[str, Any]]:
    """Return what the last launch ran with, by topic."""
    topics = facts(run.launches[-1] if run.launches else {"config": run.run.config.to_dict()})
    topics["settings"] = {"recipe": run.run.recipe} | topics["settings"]
    return topics | {"info": shown_info(run.run)}


def differences(runs: Sequence[Snapshot]) -> dict[str, dict[str, list[Any]]]:
    tables = [settings(run) for run in runs]
    topics = {topic: differing([table[topic] for table in tables]) for topic in tables[0]}
    return {topic: rows for topic, rows in topics.items() if rows}

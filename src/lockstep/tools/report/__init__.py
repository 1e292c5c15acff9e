"""One HTML page about one or more runs. It needs no network and no other file."""

import base64
import hashlib
import time
from collections.abc import Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from lockstep.durations import describe
from lockstep.run.reader import Run
from lockstep.tools.provenance import shown
from lockstep.tools.report import curves, sections
from lockstep.tools.report.charts import number
from lockstep.tools.report.snapshot import take_snapshots
from lockstep.version import __version__


def render(runs: Sequence[Run]) -> str:
    """Return the page.

    Whatever comes from a run folder is escaped, and the page's policy allows no script but its own.
    """
    snapshots = take_snapshots(runs)
    template, style, script = (
        files(__name__).joinpath(name).read_text(encoding="utf-8") for name in ("page.html", "page.css", "page.js")
    )
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": number, "duration": describe, "shown": shown, "date": _date}
    return environment.from_string(template).render(
        runs=snapshots,
        sections=sections,
        learning=curves.learning(snapshots),
        by_time=curves.by_time(snapshots),
        speed=curves.speed(snapshots),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=__version__,
        now=time.time(),
    )


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))

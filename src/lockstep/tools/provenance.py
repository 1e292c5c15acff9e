"""Which launch computed which steps of a run, and what it computed them with."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from lockstep import params

Launch = dict[str, Any]  # a row of launches.jsonl
# The promise does not name these two, so a replay under others still counts.
ANY_VERSION = ("python", "lockstep")


class Stretch(NamedTuple):
    """Steps `start + 1` to `end` of the run as it stands came from this launch. It may be empty."""

    start: int
    end: int
    launch: Launch


def stretches(launches: Sequence[Launch], last_step: int) -> list[Stretch]:
    """Return the steps that each launch has contributed.

    A later launch that went back to an older checkpoint takes those steps over.
    """
    result = []
    end = last_step
    for launch in reversed(launches):
        result.append(Stretch(launch["step"], max(launch["step"], end), launch))
        end = min(end, launch["step"])
    return result[::-1]


def covering(launches: Sequence[Launch], start: int, end: int) -> list[Launch]:
    """Return the launches that computed any of steps `start + 1` to `end`."""
    return [part.launch for part in stretches(launches, end) if max(part.start, start) < part.end]


def facts(launch: Launch) -> dict[str, dict[str, Any]]:
    """Return what a launch ran with, by topic and name."""
    config = {name: value for name, value in launch.get("config", {}).items() if name != "run_dir"}
    return {
        "settings": params.spread(config | launch.get("settings", {})),
        "data": {
            f"{split} {name}": value
            for split, described in (launch.get("data") or {}).items()
            for name, value in (described or {}).items()
        },
        "code": dict(launch.get("code") or {}),
        "git": _git_facts(launch.get("git")),
        "versions": dict(launch.get("versions") or {}),
        "machine": {
            name: value
            for name, value in (launch.get("machine") or {}).items()
            if name != "device" and name not in (launch.get("versions") or {})
        },
        "launch": {
            "device": launch.get("device"),
            "processes": launch.get("world_size"),
            "launcher": launch.get("launcher"),
            "outside the promise": "; ".join(launch.get("outside_promise") or []) or "no",
        },
    }


def _git_facts(git: dict[str, Any] | None) -> dict[str, Any]:
    if not git:
        return {}
    changes = f"yes ({str(git.get('changes'))[:8]})" if git.get("dirty") else "no"
    return {"commit": str(git.get("commit"))[:12], "uncommitted changes": changes}


def obstacle(launches: list[Launch], here: Launch | None) -> str | None:
    """Return why a replay need not give the bits of these launches.

    `here` is the replay's launch, once there is one.
    """
    if not launches:
        return "launches.jsonl does not say how they were run"
    reasons = [reason for launch in launches for reason in launch.get("outside_promise") or []]
    if reasons:
        return f"they ran outside the promise: {reasons[0]}"
    if here and here["outside_promise"]:
        return f"the replay runs outside the promise: {here['outside_promise'][0]}"
    for launch in launches:
        then = _machine(launch)
        now = _machine(here or launches[0])
        for name in [name for name in then if name in now and then[name] != now[name]]:
            if here:
                return f"they ran with {name} {then[name]}, and the replay has {now[name]}"
            return f"they ran partly with {name} {now[name]} and partly with {then[name]}"
    return None


def _machine(launch: Launch) -> dict[str, Any]:
    versions = {name: value for name, value in facts(launch)["versions"].items() if name not in ANY_VERSION}
    return {"device": launch.get("device")} | versions | facts(launch)["machine"]


def differing(tables: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return each name whose value is not the same in all tables, with those values."""
    rows = {name: [table.get(name) for table in tables] for table in tables for name in table}
    return {name: values for name, values in rows.items() if any(_differ(values[0], value) for value in values)}


def shown(value: Any) -> str:
    """Return a setting as people would type it."""
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def printable(line: str) -> str:
    """Return a line without control characters.

    Text from a run folder must not steer a terminal, or start a line that looks like a verdict.
    """
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def _differ(first: Any, second: Any) -> bool:
    return first != second and shown(first) != shown(second)  # NaN is not equal to itself

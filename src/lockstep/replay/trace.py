"""What a trace of one step holds, and its file. `lockstep why` compares two. This module does not import torch."""

import json
import math
import types
import typing
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lockstep.errors import InputError
from lockstep.run import files

FORMAT = 1
SKETCH_LENGTH = 16
_MARK = "lockstep_trace"


class Digest(NamedTuple):
    """What a trace keeps of a tensor. See digests.py."""

    dtype: str
    shape: list[int]
    bits: str  # a checksum
    norm: float  # this and the sketch take what is not finite as 0
    sketch: list[float]  # the values if there are few, and else a pair of numbers for each column
    nonfinite: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def identity(self) -> tuple[Any, ...]:
        """What is equal for tensors with equal bits. Two machines may round the norm and the sketch differently."""
        return self.dtype, self.bits, *self.shape


class Place(NamedTuple):
    """Where in a step something was computed. What does not apply is empty."""

    micro_batch: int | None = None
    stage: str = ""  # transform, forward or backward
    module: str = ""  # its path and its class
    source: str = ""  # the user's file, line and code
    library: str = ""  # the same in a library that this line has called, other than torch
    forward_source: str = ""  # for the user's own backward code, the line of the forward pass that it belongs to


class Value(NamedTuple):
    """A tensor that the step has read or computed."""

    # A part of the batch, a parameter or buffer, a tensor that no operator has made, or an operator's output.
    kind: Literal["data", "weight", "outside", "output"]
    name: str  # for an output, the operator's
    digest: Digest
    rank: int
    place: Place
    inputs: list[int]  # the positions of the values that it was computed from
    arguments: dict[str, str]  # the operator's. A tensor is given by its shape and the place of its part in memory
    is_random: bool
    rows: list[str]  # of data: a text for each sample


class Graph(NamedTuple):
    """The values of one phase's forward and backward passes, in the order in which they came, rank after rank."""

    values: list[Value]
    results: list[int]  # the positions of those that leave the passes: gradients, losses and buffers
    read_by_python: list[int]  # of those that have become Python numbers, as through item()


class Update(NamedTuple):
    """What went into one phase's update, and what came out. Tensors are listed by their names."""

    gradient: dict[str, Digest]  # summed over the batch
    settings: dict[str, str]
    state_before: dict[str, Digest]  # the optimizers'
    weights_before: dict[str, Digest]
    weights_after: dict[str, Digest]


class Phase(NamedTuple):
    name: str
    graphs: list[Graph]  # one for each time that the passes were run
    update: Update


class MicroBatch(NamedTuple):
    samples: list[int]
    files: list[str | None]
    seed: int


class Record(NamedTuple):
    """The run that was replayed, and how well the replay has repeated it."""

    run: str
    loss: float | None
    checksums: list[str] | None
    processes: int
    mismatch: str  # where the replay has parted from the run, if it has
    obstacle: str  # why it need not have the run's bits, if there is a reason
    is_in_promise: bool  # whether both have kept the promise of equal bits. An obstacle is then their machines


class Trace(NamedTuple):
    step: int
    launch: dict[str, Any]  # the replay's, as a row of launches.jsonl
    reader: str  # the code that reads a sample, if that is the user's
    is_compiled: bool
    micro_batches: list[MicroBatch]
    phases: list[Phase]
    loss: float
    checksums: dict[str, list[str]]  # of each step that was replayed, by its number
    record: Record | None  # the command adds it to what the script has found


def write(path: Path, trace: Trace) -> None:
    files.write_text(path, json.dumps({_MARK: FORMAT, "trace": trace}, separators=(",", ":")))


def is_trace(path: Path) -> bool:
    """Return whether a file begins as a trace does."""
    start = f'{{"{_MARK}":'.encode()
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(start)) == start
    return False


def read(path: Path) -> Trace:
    """Return the trace in a file, which may come from anywhere."""
    fix = "Write one with `lockstep replay RUN --step N --trace FILE`."
    try:
        with path.open("rb") as file:  # it may be some other file, of any size
            content = json.load(file) if is_trace(path) else None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict) or _MARK not in content:
        raise InputError(f"{path} is neither a run folder nor a whole trace. {fix}")
    if content[_MARK] != FORMAT:
        raise InputError(f"{path} is a trace of another version of Lockstep. {fix}")
    try:
        trace: Trace = _checked(Trace, content.get("trace"))
        _check_positions(trace)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"The trace {path} is damaged. {fix}") from None
    return trace


def _checked(kind: Any, value: Any) -> Any:
    """Return what JSON has given as this type, or raise TypeError."""
    if kind is Any or type(value) is kind:
        return value
    origin, parts = _taken_apart(kind)
    if origin is tuple and isinstance(value, list):
        return kind(*(_checked(part, item) for part, item in zip(parts, value, strict=True)))
    if origin is list and isinstance(value, list):
        return [_checked(parts[0], item) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _checked(parts[1], item) for key, item in value.items()}
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _checked(parts[0], value)
    if origin is Literal and value in parts:
        return value
    raise TypeError


@cache
def _taken_apart(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    if hasattr(kind, "_fields"):
        return tuple, tuple(typing.get_type_hints(kind).values())
    return typing.get_origin(kind), typing.get_args(kind)


def _check_positions(trace: Trace) -> None:
    """Raise ValueError unless each number that points at a value or a micro-batch has one to point at."""
    if not trace.phases or not all(phase.graphs for phase in trace.phases):
        raise ValueError
    for graph in (graph for phase in trace.phases for graph in phase.graphs):
        if not all(0 <= position < len(graph.values) for position in graph.results + graph.read_by_python):
            raise ValueError
        for position, value in enumerate(graph.values):
            has_micro_batch = value.place.micro_batch in (None, *range(len(trace.micro_batches)))
            if not has_micro_batch or not all(0 <= earlier < position for earlier in value.inputs):
                raise ValueError

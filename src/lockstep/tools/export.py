"""Writes a trained model to a file or a folder, which appears only once it has been read back and checked."""

import contextlib
import copy
import importlib.util
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

import lockstep
from lockstep.data import hashing
from lockstep.errors import InputError, RunError
from lockstep.run import codec, files
from lockstep.run.reader import WEIGHT_FILES, Run, shown_info
from lockstep.text import listed
from lockstep.tools import export_attributes, export_hf
from lockstep.tools.rebuild import SavedStep
from lockstep.tools.weight_file import write_checked

Inputs = tuple[Tensor, ...]
Forward = Callable[..., Any]

# Tracing treats the sizes 0 and 1 as constants, so it gets 2. The check uses others.
_TRACED_BATCH = 2
_CHECKED_BATCHES = (1, 5)
# As a share of the largest output. ONNX Runtime fuses and reorders float32 sums.
_TOLERANCE = {"safetensors": 0.0, "pt2": 1e-5, "onnx": 1e-3}


def export(run: Run, recipe: Any, path: Path, format: str, which: Any = None, at: SavedStep | None = None) -> list[str]:
    """Write `path` and its description, and return the lines to print. pt2 and ONNX need a recipe.

    With `at`, the weights are those of that step.
    """
    if format == "hf":
        return _export_hf(run, path, which, at)
    if format == "onnx":
        _require_onnx()
    which, state = _weights(run, which, at)
    live = None if recipe is None else _live_model(recipe, run, state)
    changed = export_attributes.of_run(at.run, at.step) if at else export_attributes.of_run(run)
    facts: dict[str, Any] = {"format": format, "weights": which} | ({"step": at.step} if at else {})
    with _staging(path) as staged:
        if format == "safetensors":
            stored = write_checked(staged, state)
            checks = [f"its {sum(map(torch.is_tensor, state.values()))} tensors equal the run's"]
            extra = [key for key, value in state.items() if not torch.is_tensor(value)]
            if extra:
                facts["extra_state"] = codec.plain({key: state[key] for key in extra})
                checks.append(f"{listed(extra, 3)}, which is no tensor, is in its metadata and in the description")
            facts |= {"attributes": codec.plain(changed)} if changed else {}
            if live:
                checks.append(_compare(*live, _live_model(recipe, run, stored)[0], format))
        else:
            assert live, "a graph needs a recipe"
            _check_is_the_trained_model(*live, _live_model(recipe, run, state)[0], changed)
            checks = [_compare(*live, _write_graph(*live, staged, format), format)]
            facts |= {"inputs": _signature(live[1]), "outputs": _signature(_outputs(*live), "output")}
        _describe(run, Path(f"{staged}.json"), facts | {"sha256": files.sha256(staged)})
    size = path.stat().st_size / 1e6
    lines = [f"Wrote {path} ({which} weights, {size:.3g} MB) and {path}.json.", f"Checked: {'; '.join(checks)}."]
    return lines + (export_attributes.lines(changed) if format == "safetensors" else [])


def _export_hf(run: Run, folder: Path, which: Any, at: SavedStep | None) -> list[str]:
    parts = export_hf.parts_of(run)
    which, state = _weights(run, which, at)
    changed = export_attributes.of_run(at.run, at.step) if at else export_attributes.of_run(run)
    # Those of the user's module around the parts. The parts' own are checked.
    prefixes = tuple(part["prefix"] for part in parts)
    outer = {layer: values for layer, values in changed.items() if not f"{layer}.".startswith(prefixes)}
    with _staging(folder) as staged:
        lines = export_hf.write(parts, state, changed, staged) + export_hf.add_tokenizer(run, staged)
        lines += export_attributes.lines(outer)
        written = {str(file.relative_to(staged)): file for file in sorted(staged.rglob("*")) if file.is_file()}
        size = sum(file.stat().st_size for file in written.values()) / 1e6
        checksums = {name: files.sha256(file) for name, file in written.items()}
        export_hf.check_no_leftovers(folder, written)
        facts = {"format": "hf", "weights": which, "sha256": checksums} | ({"step": at.step} if at else {})
        _describe(run, staged / "lockstep.json", facts | ({"attributes": codec.plain(outer)} if outer else {}))
    return [f"Wrote the folder {folder} ({which} weights, {size:.3g} MB).", *lines]


def _weights(run: Run, which: Any, at: SavedStep | None) -> tuple[str, dict[str, Any]]:
    """Return the name and the tensors of the weights to export.

    If `which` is unset, they are the best, or else the average, or else the last. In a run that has not ended, the
    average is only in the checkpoints.
    """
    if at is not None:
        which = which or ("ema" if at.run.config.ema else "last")
        return which, at.run.weights(which, step=at.step)
    if which is None and run.fetch(WEIGHT_FILES["best"]).is_file():
        which = "best"
    elif which is None:
        which = "ema" if run.config.ema else "last"
    return which, run.weights(which)


def _describe(run: Run, path: Path, facts: dict[str, Any]) -> None:
    description = {
        **facts,
        "info": shown_info(run),
        "recipe": run.recipe and run.recipe.rpartition(":")[2],  # without the path, which is of no use elsewhere
        "run": run.id,
        "versions": {"lockstep": lockstep.__version__, "torch": torch.__version__},
    }
    path.write_text(json.dumps(description, indent=2) + "\n")


def _require_onnx() -> None:
    missing = [name for name in ("onnx", "onnxscript", "onnxruntime") if importlib.util.find_spec(name) is None]
    if missing:
        raise InputError(
            f"ONNX export needs {', '.join(missing)}. Run `pip install '.[onnx]'` in a clone of Lockstep, "
            f"or `pip install {' '.join(missing)}`."
        )


@contextlib.contextmanager
def _staging(path: Path) -> Iterator[Path]:
    """Give a path of the same name in a scratch folder. What is written there moves into place if nothing fails."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Give --out another place.") from None
    with scratch as folder:
        try:
            yield Path(folder, path.name)
            for file in [file for file in Path(folder).rglob("*") if file.is_file()]:
                target = path.parent / file.relative_to(folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                os.replace(file, target)
        except (OSError, safetensors.SafetensorError) as error:
            raise RunError(f"Exporting to {path} failed: {error}") from None


def _live_model(recipe: Any, run: Run, state: dict[str, Any]) -> tuple[nn.Module, Inputs]:
    """Return the recipe's model on the CPU.

    Its `run.weights()` gives `state`, so that recipes need not know of --weights.
    """
    view: Any = copy.copy(run)
    view.weights = lambda which=None: run.weights(which) if which else dict(state)
    match recipe.export(view):
        case (nn.Module() as model, Tensor() as single):
            return model.cpu().eval(), (single.cpu(),)
        case (nn.Module() as model, [*inputs]) if inputs and all(isinstance(x, Tensor) and x.dim() for x in inputs):
            return model.cpu().eval(), tuple(tensor.cpu() for tensor in inputs)
    raise InputError(
        f"{type(recipe).__name__}.export must return the model and a tuple of tensors, each with the batch first, "
        "as in `return model, (torch.zeros(2, 3, 224, 224),)`."
    )


def _check_is_the_trained_model(
    model: nn.Module, example: Inputs, twin: nn.Module, changed: export_attributes.Changed
) -> None:
    """Refuse a recipe's model whose outputs depend on more than the run's weights. `twin` is the same, built again."""

    def outputs(forward: Forward) -> str:
        with torch.random.fork_rng(devices=()):
            return hashing.sha256(_outputs(forward, _batch_of(example, _TRACED_BATCH)))

    expected = outputs(model)
    if outputs(twin) != expected:
        raise InputError(
            "The recipe's export gives a model with other outputs each time, so it is not the trained one. Have it "
            "load all of run.weights(), and make any tensor that the model draws when it is built a persistent buffer."
        )
    for name, value in export_attributes.set_each(twin, changed):
        if outputs(twin) != expected:
            shown = "" if torch.is_tensor(value) else f" to {value!r:.60}"
            raise InputError(
                f"The run has changed {name}{shown}, but that is no weight, so the recipe's model lacks it and gives "
                "other outputs. Set it in the recipe's export, or make it a persistent buffer."
            )


def _write_graph(model: nn.Module, example: Inputs, path: Path, format: str) -> Forward:
    inputs = _batch_of(example, _TRACED_BATCH)
    try:
        with _quiet():
            return (_write_onnx if format == "onnx" else _write_pt2)(model, inputs, path)
    except OSError:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().splitlines()
        raise RunError(
            f"torch could not export this model as {format}: {' '.join(cause[:2])}\n"
            "The model must work for any batch size, with no branch on a tensor's value. "
            "--format safetensors always works."
        ) from error


def _write_pt2(model: nn.Module, inputs: Inputs, path: Path) -> Forward:
    shapes = torch.export.ShapesCollection()
    for tensor in inputs:
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, inputs, dynamic_shapes=shapes)
    torch.export.save(program, path)
    return torch.export.load(path).module()


def _write_onnx(model: nn.Module, inputs: Inputs, path: Path) -> Forward:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # checking a file should tell nobody about it
    import onnxruntime

    names = [entry["name"] for entry in _signature(inputs)]
    program = torch.onnx.export(
        model,
        inputs,
        input_names=names,
        output_names=[entry["name"] for entry in _signature(_outputs(model, inputs), "output")],
        dynamic_shapes=tuple({0: "batch"} for _ in inputs),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path)  # One file, unless the weights pass the format's 2 GB; they then go beside it.
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda *batch: [
        torch.from_numpy(output)
        for output in session.run(None, {n: x.numpy() for n, x in zip(names, batch, strict=True)})
    ]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporters. The exporters warn about their own insides, which a user can do nothing about."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)


def _batch_of(example: Inputs, size: int) -> Inputs:
    """Return the example's rows, repeated up to `size`.

    A blank example would prove little, so it is filled with noise.
    """
    generator = torch.Generator().manual_seed(size)
    batch = []
    for tensor in example:
        rows = tensor.detach()[torch.arange(size) % len(tensor)].contiguous()
        if not rows.any() and rows.is_floating_point():
            rows.uniform_(generator=generator)
        elif not rows.any() and rows.dtype == torch.uint8:
            rows.random_(generator=generator)
        batch.append(rows)
    return tuple(batch)


def _compare(model: nn.Module, example: Inputs, exported: Forward, format: str) -> str:
    """Return a sentence on how close the outputs of the model and its export are.

    Too large a difference is an error.
    """
    largest = 0.0
    for size in _CHECKED_BATCHES:
        batch = _batch_of(example, size)
        expected = _outputs(model, batch)
        if not expected:
            raise InputError(
                f"{type(model).__name__} returns no tensor, so the export cannot be checked. "
                "Have the recipe's `export` give a model that returns a tensor, or a tuple or dict of them."
            )
        try:
            actual = _outputs(exported, batch)
        except Exception as error:
            raise RunError(f"The {format} model fails on a batch of {size}, so nothing was written: {error}") from error
        if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
            raise RunError(f"The {format} model's outputs have other shapes on a batch of {size}. Nothing was written.")
        for ours, theirs in zip(expected, actual, strict=True):
            ours = ours.double()
            theirs = theirs.double()
            difference = torch.where(ours == theirs, 0, ours - theirs).abs().max().item()
            allowed = _TOLERANCE[format] * ours.nan_to_num(0, 0, 0).abs().max().item()
            if not difference <= allowed:
                raise RunError(
                    f"The {format} model differs from the live one by {difference:.3g} on a batch of {size}, where "
                    f"{allowed:.3g} is allowed, so nothing was written. Does it draw random numbers in eval mode?"
                )
            largest = max(largest, difference)
    relation = f"are within {largest:.1e} of" if largest else "equal"
    return f"on batches of {' and '.join(map(str, _CHECKED_BATCHES))}, its outputs {relation} the live model's"


def _outputs(forward: Forward, inputs: Inputs) -> list[Tensor]:
    with torch.no_grad():
        return _leaves(forward(*(tensor.clone() for tensor in inputs)))


def _leaves(value: Any) -> list[Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value] if isinstance(value, Tensor) else []


def _signature(tensors: Sequence[Tensor], word: str = "input") -> list[dict[str, Any]]:
    return [
        {
            "name": word if len(tensors) == 1 else f"{word}_{number}",
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": ["batch", *tensor.shape[1:]] if tensor.dim() else [],
        }
        for number, tensor in enumerate(tensors)
    ]

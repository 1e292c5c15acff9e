"""`lockstep export RUN`."""

import os
from pathlib import Path
from typing import Literal

from lockstep.cli.parsing import recipes
from lockstep.cli.parsing.arguments import parse
from lockstep.errors import InputError
from lockstep.recipe import Recipe
from lockstep.recipes import BUILT_IN
from lockstep.run.reader import WEIGHT_FILES, Run

_FORMATS = ("safetensors", "pt2", "onnx")


def main(argv: list[str]) -> int:
    return parse(_export, argv, "lockstep export")


def _export(
    run: Path,
    /,
    format: Literal["safetensors", "pt2", "onnx", "hf"] | None = None,
    out: str | None = None,
    weights: Literal["best", "ema", "last"] | None = None,
    recipe: str | None = None,
) -> int:
    """Write a run's model to a file that loads without Lockstep, and check that file against the live model.

    The class names and the preprocessing go beside it, in a file of the same name with .json added.

    Args:
        run: The run's folder.
        format: safetensors holds the weights; pt2 and onnx hold the whole model, for any batch size.
            hf is a folder for from_pretrained, with a transformers model or a PEFT adapter.
            Unset, the ending of --out decides, else safetensors.
        out: The file to write, or a folder for it. Unset, it is in this folder, and named after the run.
        weights: Which of the run's weights. Unset, the first of these that exists.
        recipe: Your own recipe, as file.py:Name. pt2 and onnx need it to build the model.
    """
    opened = Run(run)
    path, chosen = destination(opened.path, out, format)
    source = None if chosen == "hf" else _recipe_for(opened, chosen, recipe)

    from lockstep.tools.export import export

    for line in export(opened, source, path, chosen, weights):
        print(line)
    return 0


def destination(run_dir: Path, out: str | None, format: str | None) -> tuple[Path, str]:
    """Return the file to write, and its format."""
    if format == "hf":
        return _folder(Path(os.path.expanduser(out or f"{run_dir.resolve().name}-hf"))), format
    path = Path(os.path.expanduser(out or "."))
    ending = path.suffix.lower().lstrip(".")
    if path.is_dir() or not ending or (out or "").endswith(os.sep):
        format = format or "safetensors"
        path = path / f"{run_dir.resolve().name}.{format}"
    elif format is None and ending not in _FORMATS:
        raise InputError(f"The ending of {path} names no format. Add --format with one of: {', '.join(_FORMATS)}.")
    elif format is not None and ending != format and (ending in _FORMATS or format == "pt2"):
        raise InputError(
            f"--format is {format}, but {path} ends in .{ending}. Use --out {path.with_suffix('.' + format)}."
        )
    if _is_part_of_a_run(path.resolve()):
        raise InputError(f"{path} would replace one of a run's own files. Give --out another name or folder.")
    return path, format or ending


def _folder(path: Path) -> Path:
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file, but --format hf writes a folder. Give --out another name.")
    if _is_part_of_a_run(path.resolve() / WEIGHT_FILES["last"]):
        raise InputError(f"{path} holds a run's own files. Give --out another folder.")
    return path.resolve() if path.name in ("", "..") else path


def _is_part_of_a_run(path: Path) -> bool:
    if any(folder.name == "checkpoints" and (folder.parent / "run.json").exists() for folder in path.parents):
        return True
    is_weights = path.name in WEIGHT_FILES.values()
    is_record = path.exists() and path.suffix.lstrip(".") not in _FORMATS
    return (path.parent / "run.json").exists() and (is_weights or is_record)


def _recipe_for(run: Run, format: str, named: str | None) -> Recipe | None:
    if format == "safetensors" and named is None and run.recipe not in BUILT_IN:
        return None
    if run.recipe is None and named is None:
        raise InputError(
            f"{run.location} was trained by a script, so Lockstep cannot build its model. Use --format safetensors "
            "or hf, or load `lockstep.Run(path).weights()` into the model in your script and export that."
        )
    recipe = recipes.of_run(run, named)
    if callable(getattr(recipe, "export", None)):
        return recipe
    if format == "safetensors":
        return None
    raise InputError(
        f"The recipe {recipes.short_name(run.recipe or type(recipe).__name__)} has no `export` method, which {format} "
        "needs. Use --format safetensors, or add `export(self, run)`, returning the model and example inputs."
    )

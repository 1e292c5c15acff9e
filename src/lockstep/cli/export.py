"""`lockstep export RUN`."""

import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from lockstep.cli import rerunning
from lockstep.cli.parsing import recipes
from lockstep.errors import InputError
from lockstep.job import advice
from lockstep.recipe import Recipe
from lockstep.recipes import BUILT_IN
from lockstep.run.reader import WEIGHT_FILES, Run

if TYPE_CHECKING:
    from lockstep.tools.rebuild import SavedStep

_FORMATS = ("safetensors", "pt2", "onnx")


def main(argv: list[str]) -> int:
    return rerunning.run(lambda command: _Command(command).export, argv, "lockstep export")


@dataclass
class _Command:
    command: list[str]

    def export(
        self,
        run: Path,
        /,
        format: Literal["safetensors", "pt2", "onnx", "hf"] | None = None,
        out: str | None = None,
        weights: Literal["best", "ema", "last"] | None = None,
        recipe: str | None = None,
        step: int | None = None,
        data: Path | None = None,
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
            step: Take the weights of this step. Without a checkpoint, it is rebuilt from the one before, and
                checked against the run's record. For your own code, add its command: `-- python train.py`.
            data: With --step, where a built-in recipe's data is now, if it has moved.
        """
        if step is None and (self.command or data):
            raise InputError("--data and a command after -- serve to rebuild a step. Add --step, or leave them out.")
        if step is not None and weights == "best":
            raise InputError("--step and --weights best each choose a step. Give one of them.")
        rerunning.refuse_with_command(self.command, data=data)
        opened = Run(run)
        path, chosen = destination(opened.path, out, format, step)
        source = None if chosen == "hf" else _recipe_for(opened, chosen, recipe)

        from lockstep.tools.export import export

        with nullcontext() if step is None else self._saved_step(opened, step, data) as at:
            lines = export(opened, source, path, chosen, weights, at)
        print("\n".join([at.origin, *lines] if at else lines))
        return 0

    @contextmanager
    def _saved_step(self, run: Run, step: int, data: Path | None) -> Iterator["SavedStep"]:
        from lockstep.tools import rebuild
        from lockstep.tools.replay import Plan
        from lockstep.tools.rerun import Replayer

        with ExitStack() as stack:

            def replayer_for(plan: Plan) -> Replayer:
                show_progress = stack.enter_context(rerunning.following(plan, "saving"))
                replayer = Replayer(plan.run, self.command, None, data, show_progress)
                if replayer.obstacle:
                    recorded = advice.command_to_rerun(rerunning.recorded_command(plan.run))
                    raise rerunning.needs_command(plan.run, shlex.join(["--", *recorded]))
                return replayer

            yield stack.enter_context(rebuild.saved_step(run, step, replayer_for))


def destination(run_dir: Path, out: str | None, format: str | None, step: int | None = None) -> tuple[Path, str]:
    """Return the file to write, and its format."""
    name = run_dir.resolve().name + ("" if step is None else f"-step-{step}")
    if format == "hf":
        return _folder(Path(os.path.expanduser(out or f"{name}-hf"))), format
    path = Path(os.path.expanduser(out or "."))
    ending = path.suffix.lower().lstrip(".")
    if path.is_dir() or not ending or (out or "").endswith(os.sep):
        format = format or "safetensors"
        path = path / f"{name}.{format}"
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

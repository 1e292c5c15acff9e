"""The help page of `lockstep train`, with a recipe's own flags and defaults when one is named."""

import dataclasses
from typing import Any

from lockstep.cli.parsing.help import page
from lockstep.cli.parsing.options import REQUIRED, Option, description_of, documented, options_of
from lockstep.config import Config
from lockstep.recipe import Recipe
from lockstep.recipes import BUILT_IN

_ABOUT = "Train a recipe. The same command again resumes the run, on any number of processes."
_MORE = "`lockstep train RECIPE --help` adds the recipe's own flags and defaults."
_SUMMARIES = {
    "digits": "A small classifier on 8x8 digits. Needs no download",
    "nice": "The NICE normalising flow on MNIST",
    "cifar10": "MobileNetV2 on CIFAR-10",
    "finetune": "A pretrained network on your folder of images",
    "classify": "A network from scratch on your folder of images",
    "motion": "Human motion from text and a scene, by diffusion",
}
# A section runs from its first field to the next section's, so a new field of Config needs no entry here.
_SECTIONS = {
    "run_dir": "the run",
    "batch_size": "batches",
    "scheduler_interval": "the update",
    "eval_every": "validation",
    "checkpoint_every": "checkpoints and logs",
    "device": "hardware",
    "strategy": "strategy",
}
_CLOSING = (
    "Defaults are in [brackets]. --batch_size works as --batch-size does, and `none` unsets a value: --epochs none."
)


def train_page(launching: type, name: str | None, kind: type[Recipe] | None) -> str:
    recipe_options = documented(options_of(kind or Recipe), kind or Recipe)
    defaults: dict[str, Any] = {"run_dir": "runs/RECIPE"}
    if kind is None:
        listing = {**{name: _SUMMARIES.get(name, "") for name in BUILT_IN}, "file.py:Name": "Your own lockstep.Recipe"}
        lines = "\n".join(f"  {name:<14}{summary}" for name, summary in listing.items())
        about = f"{_ABOUT}\n\nrecipes:\n{lines}\n\n{_MORE}"
        recipe_options = [dataclasses.replace(option, default=None) for option in recipe_options]
    else:
        about = description_of(kind) or _ABOUT
        defaults = {
            "run_dir": f"runs/{name if name in BUILT_IN else kind.__name__}",
            **_defaults_of(kind, recipe_options),
        }

    sections: dict[str, list[Option]] = {
        "the recipe": recipe_options,
        "launch": documented(options_of(launching), launching),
    }
    for option in documented(options_of(Config), Config):
        if option.name in _SECTIONS:
            section: list[Option] = []
            sections[_SECTIONS[option.name]] = section
        section.append(dataclasses.replace(option, default=defaults.get(option.name, option.default)))
    return page(f"lockstep train {name or 'RECIPE'} [options]", about, sections, _CLOSING)


def _defaults_of(kind: type[Recipe], recipe_options: list[Option]) -> dict[str, Any]:
    # A recipe may refuse to be built without some flag, and its help must still show.
    recipe = object.__new__(kind)
    vars(recipe).update(
        {option.name: None if option.default is REQUIRED else option.default for option in recipe_options}
    )
    try:
        return dict(recipe.config_defaults())
    except (AttributeError, LookupError, TypeError, ValueError):
        return dict(kind.defaults)

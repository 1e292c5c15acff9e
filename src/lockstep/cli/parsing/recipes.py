"""Finds a recipe's class from its name: a built-in one, or a user's `file.py:Name`."""

import dataclasses
import importlib.util
import inspect
import os
import shlex
import sys
import traceback
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lockstep.cli.parsing.options import REQUIRED, options_of
from lockstep.cli.parsing.values import restore
from lockstep.config import Config
from lockstep.errors import InputError, suggest
from lockstep.recipe import Recipe
from lockstep.recipes import BUILT_IN

if TYPE_CHECKING:
    from lockstep.run.reader import Run

_COMMAND_FLAGS = ("recipe", "config", "help", "nproc", "nnodes", "max_restarts", "rdzv_endpoint", "local_rank")


def looks_like_recipe(word: str) -> bool:
    return word in BUILT_IN or word.endswith(".py") or ".py:" in word


def short_name(name: str) -> str:
    """Return a recipe's name without its file: `digits` for `digits`, and `Name` for `file.py:Name`."""
    return name.rpartition(":")[2]


def find(name: str) -> type[Recipe]:
    if name in BUILT_IN:
        module, _, attribute = BUILT_IN[name].partition(":")
        return _prepared(getattr(import_module(module), attribute))
    if not looks_like_recipe(name):
        raise InputError(f"There is no recipe named {name!r}. {suggest(name, BUILT_IN)} Name your own as file.py:Name.")
    file, _, attribute = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    return _prepared(_class_in(_imported(Path(os.path.expanduser(file))), file, attribute))


def of_run(run: "Run", named: str | None) -> Recipe:
    """Return the recipe that trained a run, with the settings that it had. `named` is the user's --recipe."""
    if named is None and run.recipe is None:
        raise InputError(
            f"{run.location} was trained by a script, not a recipe, so Lockstep cannot build its model. "
            "In Python, load `lockstep.Run(path).weights()` into the model, and call `trainer.evaluate` or `predict`."
        )
    if named is None and run.recipe not in BUILT_IN:
        raise InputError(
            f"{run.location} comes from your own recipe, and Lockstep never runs code that only a run folder names. "
            f"If you trust it, add: --recipe {shlex.quote(str(run.recipe))}"
        )
    name = named or str(run.recipe)
    kind = find(name)
    if run.recipe is not None and not is_same(run.recipe, name, kind):
        raise InputError(f"{run.location} comes from the recipe {run.recipe}, not {name}. Name that one with --recipe.")
    # A field that the recipe has since lost is ignored, and one that it has gained takes its default.
    options = options_of(kind)
    settings = {
        option.name: restore(run.settings[option.name], option.kind, f"{run.path / 'run.json'}: {option.name}")
        for option in options
        if option.name in run.settings
    }
    for option in options:
        if option.default is REQUIRED and option.name not in settings:
            raise InputError(
                f"{run.location} has no value for {option.name}. Give that field of {kind.__name__} a default."
            )
    return kind(**settings)


def is_same(recorded: str, name: str, kind: type[Recipe]) -> bool:
    """Return whether a file that records a recipe means this one. A user's file may move, so only its class counts."""
    return recorded == name if recorded in BUILT_IN else name not in BUILT_IN and short_name(recorded) == kind.__name__


def _imported(path: Path) -> ModuleType:
    if not path.is_file():
        neighbours = sorted(str(file) for file in path.parent.glob("*.py"))
        advice = suggest(str(path), neighbours) if 0 < len(neighbours) < 20 else "Check the path."
        raise InputError(f"The recipe file {path} does not exist. {advice}")
    path = path.resolve()
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))  # As `python file.py` does, so that the file can import its siblings.
    name = path.stem.replace(".", "_")
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        if isinstance(error, InputError):
            raise
        raise InputError(f"The recipe file {path} failed as it was imported.\n{_user_trace(error, path)}") from error
    return module


def _user_trace(error: Exception, path: Path) -> str:
    """Return the traceback from the user's file on. The frames before it are Lockstep's and importlib's."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename != str(path):
        trace = trace.tb_next
    return "".join([*traceback.format_tb(trace), *traceback.format_exception_only(error)]).rstrip()


def _class_in(module: ModuleType, file: str, attribute: str) -> type[Recipe]:
    recipes = {name: value for name, value in vars(module).items() if _is_recipe(value)}
    defined = [name for name, value in recipes.items() if value.__module__ == module.__name__]
    if attribute in recipes:
        return recipes[attribute]
    if not attribute and len(defined) == 1:
        return recipes[defined[0]]
    if hasattr(module, attribute):
        raise InputError(f"{attribute} in {file} is not a recipe. Write it as `class {attribute}(lockstep.Recipe):`.")
    if not defined:
        raise InputError(
            f"{file} has no subclass of lockstep.Recipe. If it is a training script, run it with `python {file}`."
        )
    if not attribute:
        raise InputError(f"{file} has several recipes. Name one: {', '.join(f'{file}:{name}' for name in defined)}.")
    raise InputError(f"{file} has no recipe named {attribute!r}. {suggest(attribute, defined)}")


def _is_recipe(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Recipe) and value is not Recipe


def _prepared(kind: type[Recipe]) -> type[Recipe]:
    for base in filter(_is_recipe, reversed(kind.__mro__)):
        _make_dataclass(base)
    taken = {*(field.name for field in dataclasses.fields(Config)), *_COMMAND_FLAGS}
    for field in dataclasses.fields(kind):
        if field.name in taken:
            raise InputError(
                f"The field {field.name} of {kind.__name__} has the name of one of Lockstep's own flags. Rename it. "
                'To give a Config field a default, write it as in `defaults = {"epochs": 10}`.'
            )
    if kind.build is Recipe.build:
        raise InputError(f"{kind.__name__} has no method `build(self, config)`. Add one that returns a Trainer.")
    return kind


def _make_dataclass(kind: type[Recipe]) -> None:
    """Make a recipe a dataclass, or refuse one whose values @dataclass has ignored.

    Without @dataclass, or with `lr = 0.1` and no annotation, the class's values would be ignored in silence.
    """
    annotations = inspect.get_annotations(kind)
    inherited = {field.name: field for field in dataclasses.fields(kind)}
    unannotated = {
        name: field.type for name, field in inherited.items() if name in vars(kind) and name not in annotations
    }
    # `defaults: dict = {...}` is meant as the base class's ClassVar, not as a flag.
    annotations = {name: value for name, value in annotations.items() if name not in ("defaults", "may_change")}
    if "__dataclass_fields__" not in vars(kind):
        kind.__annotations__ = annotations | unannotated
        dataclasses.dataclass(kind, kw_only=True)
        return
    ignored = [name for name in unannotated if vars(kind)[name] is not inherited[name].default]
    if ignored:
        name = ignored[0]
        raise InputError(
            f"{kind.__name__} sets {name} without a type, so @dataclass ignores it. "
            f"Write `{name}: {type(vars(kind)[name]).__name__} = {vars(kind)[name]!r}`."
        )

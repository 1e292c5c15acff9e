"""`lockstep train RECIPE`."""

import functools
import gc
import hashlib
import itertools
import os
import shlex
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from lockstep.cli.parsing import config_file, recipes
from lockstep.cli.parsing.arguments import is_flag, read, require, split_flag, value_of, wants_help
from lockstep.cli.parsing.hints import nearest
from lockstep.cli.parsing.options import REQUIRED, Option, options_of
from lockstep.cli.parsing.settings import layered, warn_of_bare_seconds
from lockstep.cli.parsing.values import is_switch
from lockstep.cli.processes import default_nproc, gpu_count, idle_gpus, usable_cores
from lockstep.config import Config
from lockstep.errors import InputError
from lockstep.recipe import Recipe
from lockstep.recipes import BUILT_IN


@dataclass(frozen=True)
class Launch:
    config: Path | None = None
    """A YAML file of settings, such as a run's config.yaml. Flags win over it."""
    nproc: int | None = None
    """Processes on this machine. Unset: the GPUs, else the cores, up to the number of micro-batches."""
    max_restarts: int = 0
    """Start the processes again after a crash, up to this many times."""
    nnodes: str = "1"
    """Machines that run this command: a number, or a range such as 1:2 to let them come and go."""
    rdzv_endpoint: str | None = None
    """HOST:PORT at which those machines meet."""
    local_rank: int | None = None
    """Accepted for torch.distributed.launch, and ignored."""

    def __post_init__(self) -> None:
        if self.nproc is not None and self.nproc < 1:
            raise InputError(f"--nproc is {self.nproc}. Give 1 or more.")
        if self.max_restarts < 0:
            raise InputError(f"--max-restarts is {self.max_restarts}. Give 0 or more.")

    @property
    def spans_nodes(self) -> bool:
        return self.nnodes != "1" or self.rdzv_endpoint is not None


@dataclass(frozen=True)
class Request:
    """What the user gave. It holds only names and plain values, so that it can be sent to the ranks."""

    name: str
    fields: dict[str, Any]
    """The recipe's fields."""
    layers: tuple[dict[str, Any], ...]
    """Config's fields: those of the config file, and then those of the flags."""

    def settle(self, defaults: dict[str, Any]) -> tuple[Recipe, Config]:
        """Build the recipe and its config. `defaults` take the place of the recipe's own."""
        kind = recipes.find(self.name)
        recipe = kind(**_only(options_of(kind), defaults) | self.fields)
        run_dir = Path("runs", self.name if self.name in BUILT_IN else kind.__name__)
        values = {"run_dir": run_dir, **recipe.config_defaults()}
        if self.name in BUILT_IN:  # a user's recipe has not changed its defaults with a release of Lockstep
            values |= _only(options_of(Config), defaults)
        return recipe, layered(values, *self.layers)


@dataclass(frozen=True)
class Job:
    request: Request
    recipe: Recipe
    config: Config
    launch: Launch


def main(argv: list[str]) -> int:
    if wants_help(argv):
        from lockstep.cli.parsing.train_help import train_page

        name = _recipe_word(argv)
        print(train_page(Launch, name, recipes.find(name) if name else None))
        return 0
    _start(resolve(argv))
    return 0


def resolve(argv: list[str]) -> Job:
    """Return what a `train` command line asks for. It writes nothing."""
    name = _recipe_word(argv) or _recipe_from_file(argv)
    kind = recipes.find(name)
    prog = f"lockstep train {name}"
    recipe_options = options_of(kind)
    common = options_of(Config)
    launching = options_of(Launch)
    flags = read([Option("recipe", str, name, positional=True), *recipe_options, *common, *launching], argv, prog)

    entries = config_file.read_entries(flags["config"]) if flags.get("config") else {}
    entry = entries.pop("recipe", None)
    if entry and entry.value and not recipes.is_same(str(entry.value), name, kind):
        raise InputError(f"{entry.place}: this file is for {entry.value}, not {name}. Train that, or remove the line.")
    launching_in_file = [option for option in launching if option.name != "config"]
    in_file = config_file.settings_from(entries, [*recipe_options, *common, *launching_in_file])

    given = in_file | flags
    required = [f"{option.label} ..." for option in recipe_options if option.default is REQUIRED]
    require(recipe_options, given, " ".join([prog, *required]))
    request = Request(name, _only(recipe_options, given), (_only(common, in_file), _only(common, flags)))
    try:
        recipe, config = request.settle({})
    except InputError:
        # The command may be that of a run whose defaults were others, such as a larger batch for its micro-batch.
        recipe, config = request.settle(_defaults_in(given.get("run_dir", Path("runs", name))))
    warn_of_bare_seconds(given.get("time_limit"))
    if config.epochs is None and config.steps is None and config.time_limit is None:
        raise InputError("Nothing would end this run. Give --epochs, --steps or --time-limit.")
    return Job(request, recipe, config, Launch(**_only(launching, given)))


def _defaults_in(run_dir: str | Path) -> dict[str, Any]:
    """Return the defaults that the run in this folder began with, where they have changed since."""
    from lockstep.run.reader import Run

    try:
        return Run(run_dir).launches()[-1]["defaults"]
    except (InputError, IndexError):
        return {}


def _only(options: list[Option], values: dict[str, Any]) -> dict[str, Any]:
    return {option.name: values[option.name] for option in options if option.name in values}


def _recipe_word(argv: list[str]) -> str | None:
    """Return the word that names the recipe, if there is one.

    RECIPE may stand anywhere, and must be found before its own flags are known.
    """
    if argv and not is_flag(argv[0]):
        return argv[0]
    common = [*options_of(Config), *options_of(Launch), *options_of(Recipe)]
    with_value = {(option.label, None) for option in common if not is_switch(option.kind)}
    pairs = [(before, word) for before, word in itertools.pairwise(argv) if not is_flag(word)]
    named = [word for before, word in pairs if split_flag(before) not in with_value and recipes.looks_like_recipe(word)]
    mistyped = [word for before, word in pairs if not is_flag(before) and nearest(word, BUILT_IN)]
    return next(iter(named + mistyped), None)


def _recipe_from_file(argv: list[str]) -> str:
    """Return the built-in recipe that the file of `lockstep train --config FILE` names.

    A file may not name code to import.
    """
    path = value_of("--config", argv)
    entry = config_file.read_entries(Path(os.path.expanduser(path))).get("recipe") if path else None
    if entry is None or not isinstance(entry.value, str):
        raise InputError(f"Name a recipe after `lockstep train`: {', '.join(BUILT_IN)}, or your own as file.py:Name.")
    if entry.value not in BUILT_IN and recipes.looks_like_recipe(entry.value):
        command = shlex.join(["lockstep", "train", entry.value, "--config", str(path)])
        raise InputError(f"{entry.place}: a config file cannot make Lockstep run code. If you trust it, run: {command}")
    return entry.value


def _start(job: Job) -> None:
    from lockstep.cluster import environment
    from lockstep.cluster.launch.entry import launch

    placement = environment.here()
    wanted = job.launch
    if not placement.launched:
        _import_torch_quickly()
    # A batch script's count of tasks is for one node. With --nnodes, the user has arranged the others.
    nproc = wanted.nproc or (None if wanted.spans_nodes else environment.default_nproc(placement))
    work = functools.partial(_train, job.request, job.config, nproc_is_given=nproc is not None)
    nproc = nproc or default_nproc(job.config, gpu_count(job.config), usable_cores())
    if placement.launched or not wanted.spans_nodes:
        launch(work, wanted.nproc if placement.launched else nproc, max_restarts=wanted.max_restarts)
        return
    from lockstep.cluster.launch.elastic import launch_elastic

    launch_elastic(
        work,
        nproc,
        max_restarts=wanted.max_restarts,
        nnodes=wanted.nnodes,
        rdzv_endpoint=wanted.rdzv_endpoint,
        run_id=hashlib.sha256(os.fsencode(Path(job.config.run_dir).name)).hexdigest()[:16],
    )


def _train(request: Request, config: Config, nproc_is_given: bool) -> None:
    from lockstep.cluster import world
    from lockstep.job import defaults
    from lockstep.trainer import Trainer

    ranks = world.current()
    if ranks.is_leader:
        nproc = ranks.local_size if nproc_is_given else None
        idle = idle_gpus(config, gpu_count(config), nproc, nodes=len(set(ranks.hosts)))
        if idle:
            print(f"warning: {idle}", file=sys.stderr, flush=True)
    recipe, config = request.settle(defaults.of_run(config))
    trainer = recipe.build(config)
    name = type(recipe).__name__
    if not isinstance(trainer, Trainer):
        raise InputError(f"{name}.build gave {type(trainer).__name__}. End it with `return lockstep.Trainer(...)`.")
    if trainer.recipe is None:
        raise InputError(
            f"{name}.build made its Trainer without the recipe, so the run would not record its settings. "
            "Write `lockstep.Trainer(config, recipe=self, ...)`."
        )
    recipe.train(trainer)


def _import_torch_quickly() -> None:
    """Import torch with the garbage collector off.

    The garbage collector would walk torch's objects again and again while they are made. None is garbage.
    """
    if "torch" not in sys.modules and gc.isenabled():
        gc.disable()
        try:
            import_module("torch._dynamo")  # every optimizer imports it
            import_module("lockstep.trainer")  # once, for all the ranks that are forked
            from lockstep.cluster import forking

            forking.freeze_for_good()
        finally:
            gc.enable()

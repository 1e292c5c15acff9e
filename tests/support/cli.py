"""Runs the `lockstep` command, and writes recipe files for it."""

import contextlib
import io
import itertools
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from lockstep.cli.main import main
from lockstep.cli.parsing import recipes
from lockstep.cli.parsing.options import options_of
from lockstep.recipes import BUILT_IN

REPOSITORY = Path(__file__).parents[2]
_numbers = itertools.count()

# It imports no torch and cannot train: it is for tests of what a command line means.
SETTINGS_ONLY = '''
    """A recipe with one field of each kind."""

    lr: float = 0.1
    width: int = 64
    """Units in a layer."""
    name: str = "plain"
    optimizer: Literal["sgd", "adam"] = "sgd"
    betas: tuple[float, float] = (0.9, 0.99)
    layers: tuple[int, ...] = (1, 2)
    augment: bool = True
    weights: Path | None = None

    defaults = {"epochs": 10, "batch_size": 64, "micro_batch_size": 16}

    def build(self, config):
        raise AssertionError("not to be trained")
'''

TRAINABLE = """
    sizes: tuple[int, int] = (4, 4)
    name: str | None = None
    lr: float = 0.3

    defaults = {"epochs": 2, "batch_size": 8, "micro_batch_size": 2, "trackers": ()}

    def model(self):
        from torch import nn

        return nn.Sequential(nn.Linear(2, self.sizes[0]), nn.Tanh(), nn.Linear(self.sizes[0], 2))

    def step(self, model, batch):
        import torch.nn.functional as F

        return {"loss": F.cross_entropy(model(batch[0]), batch[1], reduction="none")}

    def build(self, config):
        import torch

        x = torch.linspace(-1, 1, 64).reshape(32, 2)
        y = (x[:, 0] > 0).long()
        return lockstep.Trainer(
            config, recipe=self, model=self.model, step=self.step, info={"classes": ["chat", "猫"]},
            optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=self.lr),
            train=lockstep.Tensors(x, y), val=lockstep.Tensors(x[:7], y[:7]),
        )
"""


@dataclass
class Result:
    status: int
    out: str
    err: str


def write_recipe(folder, body=SETTINGS_ONLY, *, before="", decorator="@dataclass"):
    """Returns `file.py:Mine`. Each file has a name of its own, as Python remembers modules by name."""
    path = Path(folder, f"recipe_{next(_numbers)}.py")
    imports = "from dataclasses import dataclass\nfrom pathlib import Path\nfrom typing import Literal\nimport lockstep"
    members = textwrap.indent(textwrap.dedent(body), "    ")
    path.write_text(f"{textwrap.dedent(before)}\n{imports}\n{decorator}\nclass Mine(lockstep.Recipe):{members}")
    return f"{path}:Mine"


def lockstep_here(capfd, *argv):
    """The command in this process, which saves the seconds that importing torch takes."""
    capfd.readouterr()
    try:
        status = main([str(word) for word in argv])
    except SystemExit as stop:
        status = stop.code
    return Result(status, *capfd.readouterr())


def lockstep_apart(*argv):
    """In a new interpreter, for pt2 and ONNX export. After those, this process could no longer fork ranks."""
    return python("-m", "lockstep", *argv, cwd=Path.cwd())


def flags_of(command, *words):
    """Every flag that a command takes: with the recipe among the words, or else with any built-in recipe."""
    page = io.StringIO()
    recipe = [word for word in words if word in BUILT_IN][:1] if command == "train" else []
    with contextlib.redirect_stdout(page), contextlib.suppress(SystemExit):
        main([command, *recipe, "--help"])
    flags = {"--help"}
    for negatable, name in re.findall(r"^  --(\[no-\])?([\w-]+)", page.getvalue(), re.MULTILINE):
        flags |= {f"--{name}", f"--no-{name}"} if negatable else {f"--{name}"}
    method = {"eval": "evaluate", "predict": "predict", "sample": "sample"}.get(command)
    for kind in map(recipes.find, BUILT_IN if method else ()):
        options = options_of(getattr(kind, method), skip=2) if hasattr(kind, method) else []
        flags |= {option.label for option in options if not option.positional}
        flags |= {f"--no-{option.label[2:]}" for option in options if option.default is True}
    return flags


def python(*argv, cwd, **options):
    done = subprocess.run(
        [sys.executable, *map(str, argv)], cwd=cwd, capture_output=True, text=True, timeout=600, **options
    )
    return Result(done.returncode, done.stdout, done.stderr)


def succeeded(result):
    assert result.status == 0, result.out + result.err
    return result


def assert_refused(result, *words):
    """Status 2, and one short message that has the words."""
    assert result.status == 2, result.out + result.err
    assert "Traceback" not in result.err
    *_, found, message = f"\n{result.err.strip()}".rpartition("\nerror: ")
    assert found and message.count("\n") < 4  # commands to run may follow, each on its own line
    message = f"error: {message}"
    for word in words:
        assert word in message


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}

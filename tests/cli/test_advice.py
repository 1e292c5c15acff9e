"""The commands that messages give work when they are pasted, and so do the Config fields that a script is given."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import plain, toys
from support.cli import lockstep_here, succeeded, write_recipe
from torch import nn
from torch.optim import lr_scheduler as schedulers

import lockstep
from lockstep import InputError, Run
from lockstep.errors import RunError

TROUBLED = """
    lr: float = 0.1
    width: int = 4
    adam: bool = False
    nan_at: int = 0
    full_at: int = 0

    may_change = ("nan_at", "full_at")
    defaults = {"steps": 8, "batch_size": 8, "micro_batch_size": 4, "checkpoint_every": 2, "trackers": ()}
    defaults["scheduler_interval"] = "epoch"

    def step(self, model, batch, step_number):
        if step_number + 1 >= self.full_at > 0 and len(batch[0]) > 2:
            torch.empty(2**60, dtype=torch.uint8)
        loss = (model(batch[0])[:, 0] - batch[1]) ** 2
        return {"loss": loss / (step_number + 1 != self.nan_at)}

    def build(self, config):
        x = torch.linspace(-1, 1, 64).reshape(32, 2)
        return lockstep.Trainer(
            config, recipe=self, step=self.step, train=lockstep.Tensors(x, x[:, 0]),
            model=lambda: torch.nn.Sequential(torch.nn.Linear(2, self.width), torch.nn.Linear(self.width, 1)),
            optimizer=lambda model: (torch.optim.Adam if self.adam else torch.optim.SGD)(model.parameters(), self.lr),
            scheduler=lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config.steps),
        )
"""
RUN = "my runs/it's $(a)"


@pytest.fixture(autouse=True)
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def paste(capfd, monkeypatch):
    """Runs a line in this process, with the words that a shell makes of it."""

    def run(line):
        words = subprocess.check_output(["sh", "-c", f"printf '%s\\0' {line}"], text=True).split("\0")[:-1]
        assert words[0] == "lockstep"
        monkeypatch.setattr("sys.argv", words)
        return lockstep_here(capfd, *words[1:])

    return run


@pytest.fixture
def train(paste):
    recipe = write_recipe(".", TROUBLED, before="import torch")
    return lambda flags="": paste(f"lockstep train {recipe} --nproc 1 --run-dir {shlex.quote(RUN)} {flags}")


def advised(message):
    """The commands, or a script's fields, by the words that lead up to each."""
    return dict(re.findall(r"(?m)^(.*?): (lockstep .*|Config\(\.\.\., .*\))$", str(message)))


def fields(text):
    return eval(text.replace("Config(..., ", "dict("))


def launched_at(run_dir):
    assert Run(run_dir).summary["status"] == "finished"
    return Run(run_dir).launches()[-1]["step"]


@pytest.mark.parametrize(
    ("change", "start"),
    [
        ("--lr 0.01 --clip-grad-norm 1 --ema 0.9 --precision fp16 --seed 1 --batch_size=4", 8),
        ("--steps 12", 8),
        ("--steps 5", 4),
        ("--skip-steps 7", 6),
        ("--adam", 0),
        ("--width 8", 0),
    ],
)
def test_every_command_of_a_refused_resume_works(train, paste, change, start):
    succeeded(train())
    before, refused = toys.contents(Path(RUN)), train(change)
    assert refused.status == 2 and toys.contents(Path(RUN)) == before
    starts = []
    for lead, line in advised(refused.err).items():
        succeeded(paste(line))
        if "as it was" not in lead:
            starts.append(launched_at(f"{RUN}-2"))
            shutil.rmtree(f"{RUN}-2")
    assert starts[0] == start and Run(RUN).summary["step"] == 8


def test_a_run_whose_checkpoints_are_gone_can_be_started_again(train, paste):
    succeeded(train())
    shutil.rmtree(Path(RUN, "checkpoints"))
    succeeded(paste(advised(train().err)["To start again"]))
    assert Run(RUN).losses() == Run(f"{RUN}.old-1").losses()


@pytest.mark.parametrize("change", ["", "--run-dir other", "--run-dir b --adam", "--run-dir b --width 8"])
def test_every_command_of_a_refused_branch_works(train, paste, change):
    succeeded(train())
    succeeded(train("--run-dir other"))
    refused = train(f"--branch-from {shlex.quote(RUN)}@6 {change}")
    assert refused.status == 2 and advised(refused.err)
    for line in advised(refused.err).values():
        succeeded(paste(line))


def test_after_a_nan_a_recipe_s_three_commands_work(train, paste):
    failed = train("--nan-at 6 --fresh --nproc 2")
    look, skip, branch = advised(failed.err).values()
    assert failed.status == 1
    looked = subprocess.run(look, shell=True, capture_output=True, text=True, check=True).stdout
    assert "The run failed in this step. Its loss is inf, and the losses before it are bit for bit" in looked
    succeeded(paste(f"{branch} --lr 0.01 --nan-at 0"))
    succeeded(paste(skip))
    assert (launched_at(f"{RUN}-2"), launched_at(RUN), Run(RUN).summary["skipped_steps"]) == (4, 4, [6])


@pytest.mark.parametrize(("step", "start"), [(1, 0), (6, 5)])
def test_out_of_memory_gives_a_command_that_goes_on_with_smaller_micro_batches(train, paste, step, start):
    (line,) = advised(train(f"--full-at {step}").err).values()
    succeeded(paste(line))
    assert launched_at(folder := shlex.split(line)[shlex.split(line).index("--run-dir") + 1]) == start
    assert (Run(folder).config.micro_batch_size, Run(folder).config.batch_size) == (2, 8)


def test_a_built_in_recipe_s_step_is_replayed_with_no_command_and_the_advised_branch_skips_it(paste):
    succeeded(paste("lockstep train digits --width 2 --steps 4 --keep-every 2 --nproc 1 --trackers none"))
    out = succeeded(paste("lockstep replay runs/digits --step 3")).out
    assert "bit for bit the run's" in out
    succeeded(paste(advised(out)["To train on without this step"]))
    assert launched_at("runs/digits-2") == 2 and Run("runs/digits-2").summary["skipped_steps"] == [3]


SCRIPT = """
import lockstep, torch

x = torch.linspace(-1, 1, 32)[:, None]
x[21] = torch.nan
lockstep.Trainer(
    lockstep.Config(run_dir="a b", epochs=1, batch_size=4, shuffle=False, checkpoint_every=2, trackers=(), **{}),
    model=lambda: torch.nn.Linear(1, 1), step=lambda model, batch: {"loss": model(batch[0])[:, 0] ** 2},
    optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1), train=lockstep.Tensors(x),
).fit()
"""


def test_after_a_nan_a_script_s_command_and_fields_work(monkeypatch):
    Path("my train.py").write_text(SCRIPT)
    monkeypatch.setattr("sys.argv", ["my train.py"])
    with pytest.raises(RunError) as failed:
        exec(SCRIPT, {})
    look, skip, branch = advised(failed.value).values()
    looked = subprocess.run(look, shell=True, capture_output=True, text=True, check=True).stdout
    assert re.search(r"(?m)^sample .*\n +21 +0 +nan", looked)
    repaired = SCRIPT.replace("torch.nan", "0").replace('run_dir="a b", ', "")
    exec(repaired.replace("**{}", branch.removeprefix("Config(..., ")[:-1]), {})
    exec(SCRIPT.replace("**{}", skip.removeprefix("Config(..., ")[:-1]), {})
    assert (launched_at("a b-2"), launched_at("a b"), Run("a b").summary["skipped_steps"]) == (4, 4, [6])


def hungry(model, batch, step_number):
    if step_number >= 5 and len(batch[0]) > 2:
        torch.empty(2**60, dtype=torch.uint8)
    return plain.step(model, batch)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, changed=None):
        self.changed = changed

    def __iter__(self):
        return ((x, y + (at == self.changed)) for at, (x, y) in enumerate(zip(plain.X, plain.Y, strict=True)))


def lists(size):
    return {"batch_sampler": torch.arange(48).view(-1, size).tolist(), "shuffle": True}


@pytest.mark.parametrize(
    ("options", "words", "change"),
    [
        ({"fresh": True}, "from 4 to 2", {}),
        ({"train": Stream(), "shuffle": True}, "from 4 to 2", {}),
        (lists(4), "batch sampler decides", lists(2)),
    ],
)
def test_out_of_memory_gives_a_script_fields_that_go_on(options, words, change):
    job = plain.job(step=hungry, checkpoint_every=2, **options)
    with pytest.raises(RuntimeError, match=f"Out of memory.*{words}") as failed:
        toys.trainer("a", **job).fit()
    (advice,) = advised(failed.value.__notes__[-1]).values()
    toys.trainer(**job | change | fields(advice)).fit()
    assert launched_at("a-2") == 5


def test_out_of_memory_with_sync_batchnorm_goes_on_without_it(train, paste):
    (line,) = advised(train("--full-at 6 --sync-batchnorm --seed 1").err).values()
    succeeded(paste(f"{line} --full-at 0"))
    assert launched_at(f"{RUN}-2") == 5 and not Run(f"{RUN}-2").config.sync_batchnorm


@pytest.mark.parametrize(
    ("before", "after"),
    [({"train": Stream()}, {"train": Stream(35)}), ({"sampler": [*range(48)]}, {"sampler": [*range(46), 47, 46]})],
)
def test_a_resume_that_finds_another_order_gives_fields_that_work(before, after):
    toys.fit_until(3, "a", **plain.job(shuffle=True, **before))
    job = plain.job(shuffle=True, **after)
    with pytest.raises(InputError, match="cannot resume") as refused:
        toys.trainer("a", **job).fit()
    (advice,) = advised(refused.value).values()
    toys.trainer(**job | fields(advice)).fit()
    assert launched_at("a-2") == 3


@pytest.mark.parametrize(
    ("change", "start"),
    [
        ({"train": lockstep.Tensors(plain.X[:30], plain.Y[:30]), "val": plain.DATA}, 6),
        ({"scheduler": lambda optimizer: schedulers.OneCycleLR(optimizer, 0.1, 8), "scheduler_interval": "step"}, 6),
        ({"scheduler": schedulers.ReduceLROnPlateau, "val": plain.DATA}, 6),
        ({"scheduler": None, "ema": None, "shuffle": True, "sync_batchnorm": True}, 6),
        ({"state": {"teacher": nn.Linear(1, 1)}}, 6),
        ({"batch_loss": lambda model, outputs: outputs}, 6),
        ({"phases": {"only": lockstep.Phase(plain.step, plain.sgd)}}, 0),
        ({"model": lambda: nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 1))}, 0),
        ({"model": lambda: nn.Linear(5, 1)}, 0),
    ],
)
def test_a_script_s_refused_resume_gives_fields_that_work(change, start):
    job = {"ema": 0.5, "scheduler": lambda optimizer: schedulers.StepLR(optimizer, 1)}
    toys.fit_until(6, "a", **plain.job(**job))
    changed = plain.job(**change) if "phases" in change else plain.job(**job | change)
    with pytest.raises(InputError, match="cannot resume") as refused:
        toys.trainer("a", **changed)
    (advice,) = advised(refused.value).values()
    toys.trainer(**changed | fields(advice)).fit()
    assert launched_at("a-2") == start

"""What a `lockstep train` command line means. Nothing here trains."""

import dataclasses
import os
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cli import assert_refused, lockstep_here, python, succeeded, write_recipe

import lockstep
from lockstep import Config, InputError
from lockstep.cli.parsing.settings import layered
from lockstep.cli.processes import default_nproc, usable_cores
from lockstep.cli.train import resolve
from lockstep.recipes import BUILT_IN

BUILD = "\ndef build(self, config): ...\n"


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return write_recipe(tmp_path_factory.mktemp("recipe"))


@pytest.fixture
def job(recipe):
    return lambda line="": resolve([recipe, *line.split()])


def test_with_no_flags_the_recipes_defaults_hold(job):
    assert job().config == Config(run_dir="runs/Mine", epochs=10, batch_size=64, micro_batch_size=16)
    assert resolve(["digits"]).config.run_dir == Path("runs/digits")


@pytest.mark.parametrize("separator", ["-", "_"])
def test_every_config_field_is_a_flag_in_both_spellings(job, separator):
    wanted = {
        "run_dir": "a_b",
        "fresh": True,
        "seed": 7,
        "steps": 5,
        "time_limit": "1h",
        "batch_size": 6,
        "micro_batch_size": 3,
        "drop_last": False,
        "shuffle": False,
        "workers": 2,
        "scheduler_interval": "step",
        "clip_grad_norm": 0.5,
        "ema": 0.9,
        "init_from": "w_1.pt",
        "eval_every": 4,
        "best_metric": "top_5",
        "best_mode": "max",
        "patience": 2,
        "checkpoint_every": 9,
        "keep_checkpoints": 1,
        "log_every": 3,
        "trackers": "wandb",
        "hang_timeout": 30,
        "profile": True,
        "device": "cpu",
        "precision": "bf16",
        "compile": True,
        "graphs": False,
        "channels_last": False,
        "threads": 2,
        "strategy": "ddp",
        "backend": "gloo",
        "epochs": None,
        "sync_batchnorm": True,
        "find_unused_parameters": False,
        "grad_compression": "fp16",
        "tf32": True,
        "branch_from": None,
        "skip_steps": 4,
        "on_nonfinite": "skip",
        "keep_every": 6,
        "audit_every": 0,
        "shard_optimizer": True,
        "per_micro_batch": True,
        "params": {},
    }
    assert wanted.keys() == {field.name for field in dataclasses.fields(Config)}
    line = " ".join(f"--{name.replace('_', separator)} {value}" for name, value in wanted.items())
    assert job(line).config == Config(**wanted)


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--no-drop-last", "drop_last", False),
        ("--no_drop_last", "drop_last", False),
        ("--drop-last false", "drop_last", False),
        ("--drop_last=False", "drop_last", False),
        ("--drop-last 0", "drop_last", False),
        ("--no-drop-last --drop-last", "drop_last", True),
        ("--compile", "compile", True),
        ("--compile --seed 1", "compile", True),
        ("--graphs", "graphs", True),
        ("--no-graphs", "graphs", False),
        ("", "graphs", None),
        ("--steps 1e3", "steps", 1000),
        ("--steps 10_000", "steps", 10000),
        ("--seed 9007199254740993", "seed", 2**53 + 1),
        ("--seed 1 --seed 2", "seed", 2),
        ("--checkpoint-every 5", "checkpoint_every", 5),
        ("--checkpoint-every 5s", "checkpoint_every", "5s"),
        ("--hang-timeout none", "hang_timeout", None),
        ("--trackers none", "trackers", ()),
        ("--trackers", "trackers", ()),
        ("--trackers wandb mlflow", "trackers", ("wandb", "mlflow")),
        ("--trackers wandb,mlflow", "trackers", ("wandb", "mlflow")),
        ("--trackers=wandb --trackers mlflow", "trackers", ("wandb", "mlflow")),
        ("--grad-compression none", "grad_compression", "none"),
        ("--precision BF16", "precision", "bf16"),
        ("--run-dir 2024", "run_dir", Path("2024")),
        ("--run-dir=lr=1_0", "run_dir", Path("lr=1_0")),
        ("--local-rank=1 --local_rank 1", "seed", 0),
    ],
)
def test_flags_read_naturally(job, line, name, value):
    assert getattr(job(line).config, name) == value


def test_a_recipes_fields_are_flags_of_their_types(job, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    made = job("--lr -1e-3 --name 007 --betas 0.5 0.6 --layers 3,4,5 --no-augment --data=~/x --optimizer adam").recipe
    assert (made.lr, made.name, made.betas, made.layers) == (-0.001, "007", (0.5, 0.6), (3, 4, 5))
    assert (made.augment, made.data, made.optimizer) == (False, Path("/home/ada/x"), "adam")


@pytest.mark.parametrize(
    ("line", "name", "value", "warning"),
    [
        ("--data a --data b", "data", Path("b"), "--data is given more than once. Using b, and ignoring a."),
        ("--lr 1 --lr=2 --lr 3", "lr", 3, "--lr is given more than once. Using 3, and ignoring 1, 2."),
        ("--lr fast --lr 3", "lr", 3, "ignoring fast"),
        ("--augment --no-augment", "augment", False, "Using false, and ignoring true"),
        ("--betas 1 2 --betas 3 4", "betas", (3, 4), "Using 3 4, and ignoring 1 2"),
        ("--lr 1e-3 --lr 0.001", "lr", 0.001, None),
        ("--data a --data ./a/", "data", Path("a"), None),
        ("--betas 1 2 --betas 1,2", "betas", (1, 2), None),
        ("--layers 1 2 --layers 3", "layers", (1, 2, 3), None),
    ],
)
def test_a_repeated_flag_never_drops_a_value_silently(job, capsys, line, name, value, warning):
    assert getattr(job(line).recipe, name) == value
    lines = capsys.readouterr().err.splitlines()
    assert [text.startswith("Warning: ") and warning in text for text in lines] == ([True] if warning else [])


def test_of_two_config_files_the_last_names_the_recipe_and_only_rank_0_warns(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.yaml").write_text("recipe: nice\nseed: 1")
    Path("b.yaml").write_text("recipe: digits")
    for name, value in {"WORLD_SIZE": 2, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}.items():
        monkeypatch.setenv(name, str(value))
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        made = resolve(["--config", "a.yaml", "--config=b.yaml"])
        assert (made.request.name, made.config.seed) == ("digits", 0)
    assert capsys.readouterr().err == "Warning: --config is given more than once. Using b.yaml, and ignoring a.yaml.\n"


def test_a_short_time_limit_with_no_unit_is_questioned(job, capsys, tmp_path):
    (tmp_path / "c.yaml").write_text("time_limit: 0.5")
    for line in ("--time-limit 0.5", f"--config {tmp_path}/c.yaml"):
        assert job(line).config.time_limit == 0.5
        assert capsys.readouterr().err.startswith("Warning: --time-limit 0.5 means 0.5 seconds.")
    for limit in ("0.5s", "0.5h", "1800", "none"):
        job(f"--time-limit {limit}")
    assert not capsys.readouterr().err


def test_the_recipe_may_follow_flags(recipe):
    for before in (["--fresh"], ["--data", "digits"], ["--width", "3"], ["--nproc=2"]):
        assert type(resolve([*before, recipe]).recipe).__name__ == "Mine"


def test_flags_win_over_the_file_and_the_file_over_the_recipe(job, tmp_path):
    (tmp_path / "c.yaml").write_text("seed: 1\nlr: 0.5\nwidth: 8\nbatch_size: 32\nnproc: 2")
    made = job(f"--seed 2 --config {tmp_path}/c.yaml --width 9")
    assert (made.config.seed, made.config.batch_size, made.config.epochs) == (2, 32, 10)
    assert (made.recipe.lr, made.recipe.width, made.launch.nproc) == (0.5, 9, 2)


def test_steps_and_epochs_replace_each_other(job, tmp_path):
    (tmp_path / "c.yaml").write_text("steps: 7\nepochs: null")
    lengths = {
        "--steps 5": (None, 5),
        f"--config {tmp_path}/c.yaml": (None, 7),
        f"--config {tmp_path}/c.yaml --epochs 3": (3, None),
        "--time-limit 5m": (10, None),
        "--time-limit 5m --epochs none": (None, None),
    }
    assert {line: (job(line).config.epochs, job(line).config.steps) for line in lengths} == lengths


@pytest.mark.parametrize(("batch", "micro"), [(8, 8), (5, 5), (128, 16), (100, 10), (24, 12)])
def test_a_default_micro_batch_fits_itself_to_a_given_batch_on_any_launch(job, batch, micro):
    assert {job(f"--batch-size {batch} --nproc {nproc}").config.micro_batch_size for nproc in (1, 3)} == {micro}


@given(default=st.integers(1, 128), batch=st.integers(1, 1024))
def test_a_fitted_micro_batch_is_never_larger_or_far_smaller_than_the_default(default, batch):
    sizes = [size for size in range(1, default + 1) if batch % size == 0 and (2 * size >= default or size == batch)]
    if sizes:
        assert layered({"micro_batch_size": default}, {"batch_size": batch}).micro_batch_size == max(sizes)
    else:
        with pytest.raises(InputError, match="not a multiple"):
            layered({"micro_batch_size": default}, {"batch_size": batch})


@pytest.mark.parametrize(
    ("settings", "gpus", "cores", "nproc"),
    [
        ({}, 0, 3, 3),
        ({}, 0, 64, 8),
        ({}, 2, 64, 2),
        ({}, 16, 64, 8),
        ({"device": "cpu"}, 2, 6, 6),
        ({"threads": 4}, 0, 9, 2),
        ({"threads": 4}, 0, 2, 1),
        ({"micro_batch_size": None}, 4, 8, 1),
    ],
)
def test_nproc_defaults_to_the_gpus_or_cores_up_to_the_micro_batches(settings, gpus, cores, nproc):
    assert default_nproc(Config(**{"batch_size": 64, "micro_batch_size": 8, **settings}), gpus, cores) == nproc


def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    for quota, cores in {"max 100000": 64, "200000 100000": 2, "50000 100000": 1}.items():
        (tmp_path / "cpu.max").write_text(quota)
        assert usable_cores(tmp_path / "cpu.max") == cores


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian digits", "Did you mean train?"),
        ("digits", "Did you mean `lockstep train digits`?"),
        ("--nproc 2 train digits", "A command must come before --nproc"),
        ("train", "Name a recipe"),
        ("train digts", "Did you mean digits?"),
        ("train --nproc 2 digts", "Did you mean digits?"),
        ("train absent.py:Mine", "absent.py does not exist"),
        ("train digits --batch-sise 8", "Did you mean --batch-size?"),
        ("train digits --batch 8", "Did you mean --batch-size?"),
        ("train digits --epoch=8", "Did you mean --epochs?"),
        ("train digits -lr 1", "Did you mean --lr?"),
        ("train digits --learning_rate 1", "Did you mean --lr?"),
        ("train finetune --train_time 0.5", "Did you mean --time-limit? Give it a unit, as in 0.5h"),
        ("train finetune --save_every 1", "Did you mean --checkpoint-every?"),
        ("train finetune --num_classes 20", "the classes come from the data"),
        ("train classify --net resnet18", "Did you mean --model?"),
        ("train classify --data_dir flowers", "Did you mean --data?"),
        ("train classify --resume", "Did you mean --run-dir? A run that is already in that folder resumes."),
        ("train cifar10 --world-size 2", "Did you mean --nproc?"),
        ("train cifar10 --sync-bn", "Did you mean --sync-batchnorm?"),
        ("train digits --scheduler cosine", "See `lockstep train digits --help`"),
        ("train digits --no-graph", "Did you mean --no-graphs?"),
        ("train digits --no-graphs=true", "takes no value"),
        ("train digits batch_size=8", "Did you mean --batch-size 8?"),
        ("train digits nice", "did not expect 'nice'"),
        ("train digits --steps", "--steps needs a value"),
        ("train digits --steps --fresh", "--steps needs a value"),
        ("train digits --steps ten", "--steps cannot be 'ten'. Give a whole number."),
        ("train digits --strategy exatc", "Did you mean exact?"),
        ("train digits --nproc 0", "Give 1 or more"),
        ("train digits --batch-size 0", "batch_size is 0"),
        ("train digits --batch-size -4", "batch_size is -4"),
        ("train digits --batch-size 100 --micro-batch-size 32", "Use --micro-batch-size 25 or --batch-size 96"),
        ("train digits --steps 5 --epochs 2", "Give only one of them"),
        ("train digits --epochs none", "Give --epochs, --steps or --time-limit"),
        ("train digits --lr=", "--lr has no value"),
    ],
)
def test_a_slip_gets_one_line_with_the_fix_and_touches_nothing(line, message, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = lockstep_here(capfd, *line.split())
    assert_refused(result, message)
    assert result.err.count("\n") == 1
    assert list(tmp_path.iterdir()) == []


def test_a_recipe_file_imports_its_siblings_and_may_shadow_no_module(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "my_sibling.py").write_text("WIDTH = 12")
    name = write_recipe(tmp_path, "\nwidth: int = WIDTH" + BUILD, before="from my_sibling import WIDTH")
    Path(name.rpartition(":")[0]).rename(tmp_path / "random.py")
    assert resolve([f"{tmp_path}/random.py:Mine", "--steps", "1"]).recipe.width == 12
    assert hasattr(__import__("random"), "shuffle")


def test_a_file_with_one_recipe_needs_no_class_name(recipe):
    assert resolve([recipe.rpartition(":")[0]]).config.run_dir == Path("runs/Mine")


def test_a_class_that_forgot_dataclass_still_gets_its_flags_and_values(tmp_path):
    body = "\nwidth: int = 3\nlr = 0.5\ndepth: int\ndefaults: dict = {'steps': 4}" + BUILD
    name = write_recipe(tmp_path, body, decorator="")
    made = resolve([name, "--width", "5", "--depth", "2"])
    assert (made.recipe.width, made.recipe.lr, made.recipe.depth, made.config.steps) == (5, 0.5, 2, 4)
    with pytest.raises(InputError, match="--depth must be given"):
        resolve([name])


def test_a_recipe_s_field_may_not_take_any_name_of_config(tmp_path):
    name = write_recipe(tmp_path, "\nkeep_every: str = ''" + BUILD)
    with pytest.raises(InputError, match=r"keep_every .* has the name of one of Lockstep's own flags. Rename it"):
        resolve([name, "--steps", "1"])


def test_postponed_annotations_and_enums_work(tmp_path):
    before = "from __future__ import annotations\nimport enum\nSize = enum.Enum('Size', 'SMALL LARGE')"
    name = write_recipe(tmp_path, "\nsize: Size = Size.SMALL\nlimit: int | None = 3" + BUILD, before=before)
    made = resolve([name, "--size", "large", "--limit", "none", "--steps", "1"]).recipe
    assert (made.size.name, made.limit) == ("LARGE", None)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("\nepochs: int = 3" + BUILD, "The field epochs of Mine has the name of one of Lockstep's own flags"),
        ("\nlr = 0.5" + BUILD, "Write `lr: float = 0.5`"),
        ("\ntable: dict[str, int] | None = None" + BUILD, "table of Mine has the type"),
        ("\ndefaults = {'epoch': 3}" + BUILD, "Did you mean epochs?"),
        ("\nwidth: int = 3", "has no method `build"),
    ],
)
def test_a_faulty_recipe_is_told_what_to_change(tmp_path, body, message):
    with pytest.raises(InputError) as refusal:
        resolve([write_recipe(tmp_path, body)])
    assert message in str(refusal.value)


@pytest.mark.parametrize(("line", "error"), [("import absent_module", "ModuleNotFoundError"), ("x = (", "SyntaxError")])
def test_a_fault_in_a_recipe_file_shows_only_the_users_own_lines(tmp_path, capfd, line, error):
    result = lockstep_here(capfd, "train", write_recipe(tmp_path, before=line))
    assert result.status == 2
    assert error in result.err
    assert result.err.count('File "') == result.err.count(f'File "{tmp_path}') == 1


def test_a_wrong_class_name_is_told_the_right_one(recipe):
    with pytest.raises(InputError, match="Did you mean Mine"):
        resolve([recipe.replace(":Mine", ":Mien")])
    with pytest.raises(InputError, match="is not a recipe"):
        resolve([recipe.replace(":Mine", ":Path")])


def test_a_config_file_can_name_a_built_in_recipe_but_cannot_run_code(tmp_path):
    (tmp_path / "c.yaml").write_text("recipe: digits\nsteps: 3")
    assert type(resolve(["--config", f"{tmp_path}/c.yaml"]).recipe).__name__ == "Digits"

    name = write_recipe(tmp_path, before=f"open({str(tmp_path / 'imported')!r}, 'w').close()")
    (tmp_path / "c.yaml").write_text(f"recipe: {name}")
    with pytest.raises(InputError, match="cannot make Lockstep run code"):
        resolve(["--config", f"{tmp_path}/c.yaml"])
    assert not (tmp_path / "imported").exists()


def test_help_shows_the_recipes_own_flags_and_defaults(recipe, capfd):
    page = " ".join(succeeded(lockstep_here(capfd, "train", recipe, "--help")).out.split())
    assert "A recipe with one field of each kind." in page
    assert "--width N Units in a layer. [64]" in page
    assert "--lr X The learning rate. [0.1]" in page
    assert "--batch-size N Examples in one optimizer step, over all processes. [64]" in page
    assert "--[no-]augment" in page


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_built_in_recipe_has_a_help_page(name, capfd):
    assert f"[runs/{name}" in succeeded(lockstep_here(capfd, "train", name, "--help")).out


@pytest.mark.parametrize("line", ["--help", "--version", "train --help", "eval --help", "export --help", "train digts"])
def test_help_and_slips_do_not_wait_for_torch(line, tmp_path):
    result = python("-X", "importtime", "-m", "lockstep", *line.split(), cwd=tmp_path)
    imported = {row.rpartition("|")[2].strip() for row in result.err.splitlines()}
    assert "lockstep.cli.main" in imported
    assert "torch" not in imported
    if line == "--version":
        assert result.out == f"lockstep {lockstep.__version__}\n"


@pytest.mark.parametrize(
    ("line", "folders"),
    [("--data a motion", "a"), ("--data a --data b motion", "ab"), ("motion --data a b", "ab")],
)
def test_a_flag_for_one_path_or_several_does_not_swallow_the_recipe(line, folders):
    assert [path.name for path in resolve(line.split()).recipe.folders] == list(folders)

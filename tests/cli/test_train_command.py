"""`lockstep train`, `eval`, `predict` and `sample` on real runs."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from safetensors.torch import load_file
from support.cli import TRAINABLE, assert_refused, contents, lockstep_here, python, succeeded, write_recipe

import lockstep

METHODS = '''
    def predict(self, run, files: list[Path], /, out: Path | None = None, top_k: int = 1):
        """Names things.

        Args:
            top_k: How many guesses.
        """
        trainer = lockstep.Trainer(run.config, model=self.model, step=self.step)
        config = run.config
        trainer.print([str(file) for file in files], top_k, self.sizes, trainer.world_size, config.micro_batch_size)

    def sample(self, run, out: Path, count: int = 2):
        out.write_text(f"{count} {self.name!r}")
'''


def summary(run_dir):
    return json.loads(Path(run_dir, "summary.json").read_text())


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    from lockstep.cli.main import main

    folder = tmp_path_factory.mktemp("trained")
    recipe = write_recipe(folder, TRAINABLE + METHODS)
    line = f"train {recipe} --run-dir {folder}/run --sizes 5 6 --name 10 --ema 0.5 --nproc 1"
    assert main(line.split()) == 0
    return recipe, folder / "run"


def test_a_runs_config_yaml_repeats_the_run_on_another_process_count(capfd):
    succeeded(lockstep_here(capfd, "train", "digits", "--steps", 6, "--lr", "3e-3", "--seed", 4, "--nproc", 1))
    stored = yaml.safe_load(Path("runs/digits/config.yaml").read_text())
    assert (stored["recipe"], stored["steps"], stored["epochs"], stored["lr"]) == ("digits", 6, None, 0.003)

    again = ("--config", "runs/digits/config.yaml", "--run-dir", "again", "--nproc", 3)
    succeeded(lockstep_here(capfd, "train", "digits", *again))
    assert summary("again")["world_size"] == 3
    assert summary("again")["weights_sha256"] == summary("runs/digits")["weights_sha256"]


def test_an_own_recipes_config_yaml_is_valid_too(trained, capfd):
    recipe, run = trained
    succeeded(lockstep_here(capfd, "train", recipe, "--config", run / "config.yaml", "--run-dir", "again"))
    assert summary("again")["weights_sha256"] == summary(run)["weights_sha256"]


def test_the_same_command_resumes_other_settings_are_refused_and_fresh_starts_again(tmp_path, capfd):
    command = ("train", write_recipe(tmp_path, TRAINABLE), "--nproc", 1)
    succeeded(lockstep_here(capfd, *command, "--steps", 3))
    succeeded(lockstep_here(capfd, *command, "--steps", 5))
    assert [launch["step"] for launch in lockstep.Run("runs/Mine").launches()] == [0, 3]

    before = contents("runs")
    refusal = lockstep_here(capfd, *command, "--steps", 6, "--lr", 0.5)
    assert refusal.status == 2
    assert "lr" in refusal.err
    assert "--fresh" in refusal.err
    assert contents("runs") == before

    succeeded(lockstep_here(capfd, *command, "--steps", 2, "--lr", 0.5, "--fresh"))
    assert sorted(summary(run)["step"] for run in Path("runs").glob("Mine*") if run.is_dir()) == [2, 5]


def test_a_time_limit_may_be_the_only_limit(tmp_path, capfd):
    recipe = write_recipe(tmp_path, TRAINABLE)
    succeeded(lockstep_here(capfd, "train", recipe, "--epochs", "none", "--time-limit", "0.5s", "--nproc", 1))
    assert summary("runs/Mine")["status"] == "stopped"


@pytest.mark.parametrize(
    ("old", "new", "fix"),
    [("recipe=self, ", "", "recipe=self"), ("return lockstep.Trainer", "lockstep.Trainer", "return")],
)
def test_a_faulty_build_method_is_told_the_fix_and_leaves_no_run(tmp_path, capfd, old, new, fix):
    result = lockstep_here(capfd, "train", write_recipe(tmp_path, TRAINABLE.replace(old, new)), "--nproc", 2)
    assert_refused(result, fix)
    assert not Path("runs/Mine/run.json").exists()


def test_under_torch_distributed_launch_the_command_joins_and_starts_nothing(tmp_path, trained):
    recipe, run = trained
    launcher = ("-m", "torch.distributed.launch", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m")
    flags = ("--config", run / "config.yaml", "--run-dir", "joined")
    succeeded(python(*launcher, "lockstep", "train", recipe, *flags, cwd=tmp_path))
    assert (summary("joined")["world_size"], summary("joined")["weights_sha256"]) == (2, summary(run)["weights_sha256"])


def test_an_own_recipe_reaches_ranks_that_are_not_forked(tmp_path, trained, capfd, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_START_METHOD", "spawn")
    before = "import enum\nSize = enum.Enum('Size', 'SMALL LARGE')"
    recipe = write_recipe(tmp_path, "\n    size: Size = Size.SMALL" + TRAINABLE, before=before, decorator="")
    succeeded(lockstep_here(capfd, "train", recipe, "--sizes", 5, 6, "--size", "large", "--nproc", 2))
    assert summary("runs/Mine")["weights_sha256"] == summary(trained[1])["weights_sha256"]
    assert lockstep.Run("runs/Mine").settings["size"] == "LARGE"
    assert "count 7" in succeeded(lockstep_here(capfd, "eval", "runs/Mine", "--recipe", recipe, "--nproc", 2)).out


@pytest.mark.parametrize(("flags", "file"), [((), "best"), (("--weights", "last", "--nproc", 3), "model")])
def test_eval_of_a_recipe_with_no_evaluate_scores_its_validation_set(trained, capfd, flags, file):
    recipe, run = trained
    before = contents(run)
    result = succeeded(lockstep_here(capfd, "eval", run, "--recipe", recipe, *flags))

    model = torch.nn.Sequential(torch.nn.Linear(2, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    model.load_state_dict(load_file(run / f"{file}.safetensors"))
    x = torch.linspace(-1, 1, 64).reshape(32, 2)[:7]
    words = result.out.splitlines()[-1].split()
    scores = dict(zip(words[::2], map(float, words[1::2]), strict=True))
    assert scores == pytest.approx({"loss": F.cross_entropy(model(x), (x[:, 0] > 0).long()).item(), "count": 7}, 1e-5)
    assert contents(run) == before
    assert list(Path().iterdir()) == []


def test_a_methods_parameters_become_arguments_and_the_recipe_has_its_stored_settings(trained, capfd):
    recipe, run = trained
    line = f"predict --top_k 3 {run} a.png --nproc 2 b.png --recipe {recipe} --micro-batch-size 3 -- -c.png"
    result = succeeded(lockstep_here(capfd, *line.split()))
    assert result.out.splitlines()[-1] == "['a.png', 'b.png', '-c.png'] 3 (5, 6) 2 3"

    succeeded(lockstep_here(capfd, "sample", run, "--recipe", recipe, "--out", "s.txt"))
    assert Path("s.txt").read_text() == "2 '10'"
    assert_refused(lockstep_here(capfd, "sample", run, "--recipe", recipe), "--out must be given")

    page = " ".join(succeeded(lockstep_here(capfd, "predict", run, "--recipe", recipe, "--help")).out.split())
    assert "usage: lockstep predict RUN FILES ... [options] Names things." in page
    assert "--top-k N How many guesses. [1]" in page


@pytest.mark.parametrize("command", ["eval", "predict", "sample", "export --format pt2"])
def test_code_that_only_a_run_folder_names_is_never_imported(trained, tmp_path, capfd, command):
    run = shutil.copytree(trained[1], tmp_path / "run")
    other = write_recipe(tmp_path, TRAINABLE, before="open('imported', 'w').close()")
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"recipe": other}))
    assert_refused(lockstep_here(capfd, *command.split(), run), f"--recipe {other}")
    assert not Path("imported").exists()


@pytest.mark.parametrize("command", ["eval", "predict", "sample", "export"])
def test_a_folder_that_is_not_a_run_or_is_newer_is_named(trained, tmp_path, capfd, command):
    assert_refused(lockstep_here(capfd, command), "RUN" if command == "export" else "Name a run")
    assert_refused(lockstep_here(capfd, command, "absent"), "absent")
    assert_refused(lockstep_here(capfd, command, tmp_path), "not a Lockstep run")
    run = shutil.copytree(trained[1], tmp_path / "run")
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | {"format": 99}))
    assert_refused(lockstep_here(capfd, command, run), "format version 99", "Upgrade")


def test_another_recipe_or_a_missing_method_is_named(trained, tmp_path, capfd):
    assert_refused(lockstep_here(capfd, "eval", trained[1], "--recipe", "digits"), "not digits")
    bare = write_recipe(tmp_path, TRAINABLE)
    assert_refused(lockstep_here(capfd, "sample", trained[1], "--recipe", bare), "has no `sample` method")


def test_a_path_that_the_system_refuses_is_bad_input(trained, capfd):
    name, run = "x" * 300, trained[1]
    for line in (f"train {name}.py", f"report {run} --out {name}.html", f"export {run} --out {name}.onnx"):
        assert_refused(lockstep_here(capfd, *line.split()), name, "too long")


def test_text_from_a_run_folder_cannot_steer_the_terminal(trained, capfd):
    header = shutil.copytree(trained[1], Path("copy")) / "run.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"recipe": "\x1b[2J\rx.py:A"}))
    assert_refused(lockstep_here(capfd, "eval", "copy"), r"\x1b[2J\rx.py:A")


def test_eval_refuses_a_recipe_whose_model_has_changed(trained, capfd):
    changed = write_recipe(Path(), TRAINABLE.replace("nn.Tanh(), ", ""))
    assert_refused(lockstep_here(capfd, "eval", trained[1], "--recipe", changed), "do not fit", "2.weight")


def test_verify_fails_a_summary_with_no_step(trained, capfd):
    path = shutil.copytree(trained[1], Path("copy")) / "summary.json"
    path.write_text(json.dumps(summary("copy") | {"step": None}))
    result = lockstep_here(capfd, "verify", "copy")
    assert result.status == 1 and "summary.json: it names no step" in result.out


def test_report_takes_a_new_folder_as_export_does(trained, capfd):
    succeeded(lockstep_here(capfd, "report", trained[1], "--out", "pages/"))
    assert Path("pages/report.html").is_file()

import csv
import hashlib
import importlib.util
import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import plain, toys
from support.cli import (
    REPOSITORY,
    TRAINABLE,
    assert_refused,
    contents,
    lockstep_apart,
    lockstep_here,
    python,
    succeeded,
    write_recipe,
)
from torch import nn

import lockstep
from lockstep.cli.main import main
from lockstep.tools.export import export

EXPORT = """
    def export(self, run):
        import torch

        model = self.model()
        model.load_state_dict(run.weights())
        {line}
        return model, torch.zeros(1, 2)
"""

# Run with `import lockstep` made impossible.
LOAD_ELSEWHERE = """
import json, sys
sys.modules["lockstep"] = None
import onnxruntime, torch
from safetensors.torch import load_file

model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
model.load_state_dict(load_file("m.safetensors"))
session = onnxruntime.InferenceSession("m.onnx")
forwards = [model, torch.export.load("m.pt2").module(), lambda x: session.run(["output"], {"input": x.numpy()})[0]]
x = torch.linspace(-2, 2, 34).reshape(17, 2)
print(json.dumps([[forward(x[:size]).tolist() for size in (1, 17)] for forward in forwards]))
"""


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    recipe = write_recipe(folder, TRAINABLE + EXPORT.format(line=""))
    assert main(f"train {recipe} --run-dir {folder}/mine --ema 0.9 --nproc 1".split()) == 0
    return recipe, folder / "mine"


def by_hand(weights, x):
    hidden = np.tanh(x @ weights["0.weight"].numpy().T + weights["0.bias"].numpy())
    return hidden @ weights["2.weight"].numpy().T + weights["2.bias"].numpy()


def test_each_format_loads_without_lockstep_and_takes_any_batch_size(trained, tmp_path):
    pytest.importorskip("onnxscript")
    recipe, run = trained
    before = contents(run)
    for format in ("safetensors", "pt2", "onnx"):
        flags = ("--format", format, "--out", f"m.{format}", "--recipe", recipe, "--weights", "last")
        result = succeeded(lockstep_apart("export", run, *flags))
        assert "the live model's" in result.out
        assert result.err == ""
        described = json.loads(Path(f"m.{format}.json").read_text())
        assert described["info"] == {"classes": ["chat", "猫"]}
        assert described["sha256"] == hashlib.sha256(Path(f"m.{format}").read_bytes()).hexdigest()
    assert described["inputs"] == [{"name": "input", "dtype": "float32", "shape": ["batch", 2]}]
    assert len(list(tmp_path.iterdir())) == 6
    assert contents(run) == before

    expected = by_hand(load_file(run / "model.safetensors"), np.linspace(-2, 2, 34).reshape(17, 2))
    for one, many in json.loads(succeeded(python("-c", LOAD_ELSEWHERE, cwd=tmp_path)).out):
        np.testing.assert_allclose(one, expected[:1], atol=1e-5)
        np.testing.assert_allclose(many, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "written", "source"),
    [
        ("", "mine.safetensors", "best"),
        ("--out new/folder --weights ema", "new/folder/mine.safetensors", "ema"),
        ("--out new/w.bin --format safetensors --weights last", "new/w.bin", "model"),
    ],
)
def test_safetensors_needs_no_recipe_and_holds_the_chosen_weights(trained, capfd, flags, written, source):
    succeeded(lockstep_here(capfd, "export", trained[1], *flags.split()))
    expected = load_file(trained[1] / f"{source}.safetensors")
    torch.testing.assert_close(load_file(written), expected, rtol=0, atol=0)


def test_a_scripts_run_exports_as_safetensors_and_is_told_why_not_as_onnx(capfd):
    def tied():
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
        model[2].weight = model[0].weight
        return model

    trainer = lockstep.Trainer(
        lockstep.Config(run_dir="script", steps=2, batch_size=4, trackers=(), device="cpu"),
        model=tied,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
        step=lambda model, batch: {"loss": model(batch[0]).square().sum(1)},
        train=lockstep.Tensors(torch.linspace(0, 1, 16).reshape(8, 2)),
    )
    trainer.fit()
    assert "last weights" in succeeded(lockstep_here(capfd, "export", "script")).out
    torch.testing.assert_close(load_file("script.safetensors"), dict(trainer.model.state_dict()), rtol=0, atol=0)
    assert_refused(lockstep_here(capfd, "export", "script", "--format", "onnx"), "by a script", "--format safetensors")
    assert_refused(lockstep_here(capfd, "export", "script", "--weights", "ema"), "ema")
    assert_refused(lockstep_here(capfd, "eval", "script"), "by a script")


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        ("out + torch.rand_like(out)", "differs from the live one"),
        ("out if out.sum() > 0 else -out", "could not export"),
        ("out.reshape(2, 2)", "could not export"),
    ],
)
def test_a_model_that_does_not_survive_export_leaves_the_old_file(trained, tmp_path, hook, message):
    line = f"model.register_forward_hook(lambda _, __, out: {hook})"
    recipe = write_recipe(tmp_path, TRAINABLE + EXPORT.format(line=line))
    Path("out").mkdir()
    Path("out/m.pt2").write_text("old")
    result = lockstep_apart("export", trained[1], "--out", "out/m.pt2", "--recipe", recipe)
    assert result.status == 1
    assert message in result.err.partition("error: ")[2]
    assert [(path.name, path.read_text()) for path in Path("out").iterdir()] == [("m.pt2", "old")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format onxx", "Did you mean onnx?"),
        ("--out m.bin", "Add --format"),
        ("--out m.pt2 --format onnx", "Use --out m.onnx"),
        ("--out {run}/model.safetensors", "a run's own files"),
        ("--out {run}/checkpoints/x.safetensors", "a run's own files"),
        ("--out {run}/run.json --format safetensors", "a run's own files"),
        ("--out {run}/run.json/m.safetensors", "cannot be written"),
    ],
)
def test_a_bad_destination_is_refused(trained, capfd, flags, message):
    before = contents(trained[1])
    assert_refused(lockstep_here(capfd, "export", trained[1], *flags.format(run=trained[1]).split()), message)
    assert contents(trained[1]) == before


def test_a_recipe_with_no_export_method_is_told_what_to_add(trained, tmp_path, capfd):
    flags = ("--format", "pt2", "--recipe", write_recipe(tmp_path, TRAINABLE))
    assert_refused(lockstep_here(capfd, "export", trained[1], *flags), "add `export(self, run)`")


def test_a_missing_extra_names_its_install_command(trained, capfd, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "onnxscript" else find_spec(name, *rest)
    )
    result = lockstep_here(capfd, "export", trained[1], "--format", "onnx", "--recipe", trained[0])
    assert_refused(result, "pip install '.[onnx]'", "pip install onnxscript")


class Scaled(nn.Linear):
    temperature = 1.0

    def forward(self, x):
        return super().forward(x) / self.temperature


@pytest.mark.parametrize(("loads", "words"), [(False, "other outputs each time"), (True, "changed temperature to 0.5")])
def test_a_recipes_model_that_is_not_the_trained_one_is_refused(tmp_path, loads, words):
    def build(run):
        model = Scaled(5, 1)
        model.load_state_dict(run.weights() if loads else {}, strict=False)
        return nn.Sequential(model, nn.Sigmoid()), torch.zeros(1, 5)

    trainer = toys.trainer("run", **plain.job(model=lambda: Scaled(5, 1), steps=2))
    for _ in trainer.steps():
        trainer.model.temperature = 0.5
    with pytest.raises(lockstep.InputError, match=words):
        export(lockstep.Run("run"), SimpleNamespace(export=build), tmp_path / "m.pt2", "pt2")
    assert not (tmp_path / "m.pt2").exists()


def test_an_exported_image_classifier_names_pictures_as_predict_does(tmp_path, capfd):
    pytest.importorskip("onnxscript")
    random = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        Path("pictures", name).mkdir(parents=True)
        for number in range(10):
            pixels = random.integers(0, 100, (40 + number, 50, 3), dtype=np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(f"pictures/{name}/{number}.png")
    train = (
        "train classify --data pictures --model test_resnet --image-size 32 --resize crop --batch-size 12 --steps 30"
    )
    succeeded(lockstep_here(capfd, *train.split(), "--lr", 0.01, "--nproc", 1, "--trackers", "none"))
    succeeded(lockstep_here(capfd, "predict", "runs/classify", "pictures", "--out", "labels.csv"))
    succeeded(lockstep_apart("export", "runs/classify", "--out", "classifier.onnx"))
    assert os.fsencode(os.path.dirname(torch.__file__)) not in Path("classifier.onnx").read_bytes()

    # The code is the one that docs/export.md gives, and it knows only the two exported files.
    (usage,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/export.md").read_text(), re.DOTALL)
    names = {}
    exec(usage, names)
    with open("labels.csv", encoding="utf-8-sig", newline="") as file:
        _, *rows = csv.reader(file)
    assert len(rows) == 30
    assert len({row[1] for row in rows}) > 1, "one label for every picture would prove little"
    assert names["classify"]("classifier.onnx", [row[0] for row in rows]) == [row[1] for row in rows]


def test_a_model_with_no_tensor_to_compare_is_not_called_checked(trained, tmp_path, capfd):
    recipe = write_recipe(tmp_path, TRAINABLE + EXPORT.format(line="model.forward = lambda x: object()"))
    assert_refused(lockstep_here(capfd, "export", trained[1], "--recipe", recipe), "returns no tensor")
    assert not list(tmp_path.glob("*.safetensors"))


WITH_EXTRA_STATE = """
    plain_model = model

    def model(self):
        from torch import nn

        class Shift(nn.Module):
            state = {"by": 0.0}

            def forward(self, x):
                return x + x.new_tensor([self.state["by"], 0])

            def get_extra_state(self):
                return self.state

            def set_extra_state(self, state):
                self.state = state

        return self.plain_model().append(Shift())

    def train(self, trainer):
        trainer.model[3].state = {"by": 0.5, "names": ("a", "b")}
        trainer.fit()
"""


def test_export_and_eval_restore_a_modules_extra_state_in_a_branch(tmp_path, capfd):
    recipe = write_recipe(tmp_path, TRAINABLE + WITH_EXTRA_STATE + EXPORT.format(line=""))
    succeeded(lockstep_here(capfd, "train", recipe, *["--run-dir", "parent", "--epochs", "1", "--nproc", "1"]))
    succeeded(lockstep_here(capfd, "train", recipe, *["--run-dir", "run", "--branch-from", "parent", "--nproc", "1"]))
    shutil.rmtree("parent")
    scored = succeeded(lockstep_here(capfd, "eval", "run", "--recipe", recipe, "--weights", "last")).out
    expected = lockstep.Run("run").summary["metrics"]["val"]["loss"]
    assert float(re.search(r"loss (\S+)", scored)[1]) == pytest.approx(expected, rel=1e-6)

    assert "the live model's" in succeeded(lockstep_here(capfd, "export", "run", "--recipe", recipe)).out
    assert len(load_file("run.safetensors")) == 4
    described = json.loads(Path("run.safetensors.json").read_text())
    assert described["extra_state"] == {"3._extra_state": {"by": 0.5, "names": ["a", "b"]}}


def test_a_killed_run_exports_the_average_of_its_newest_checkpoint(capfd):
    job = plain.job(ema=0.5, checkpoint_every=2)
    toys.fit("short", **job | {"steps": 4})
    plain.killed_after(5, lambda: toys.trainer("killed", **job))
    assert "ema weights" in succeeded(lockstep_here(capfd, "export", "killed")).out
    torch.testing.assert_close(load_file("killed.safetensors"), load_file("short/ema.safetensors"), rtol=0, atol=0)

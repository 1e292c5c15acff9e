"""Each example runs, and does what it says."""

import json
import os
import re
import runpy
import shlex
import shutil
import string
from pathlib import Path

import pytest
import torch
from support.cli import REPOSITORY, lockstep_apart, lockstep_here, python, succeeded

import lockstep

EXAMPLES = REPOSITORY / "examples"
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_ddp_script_and_its_lockstep_version_both_learn(tmp_path):
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    before = python(*TORCHRUN, "--nproc-per-node=2", EXAMPLES / "from_ddp/before.py", cwd=tmp_path, env=on_cpu)
    assert float(re.search(r"epoch 10: accuracy (.*)", succeeded(before).out)[1]) > 0.93

    succeeded(python(EXAMPLES / "from_ddp/after.py", cwd=tmp_path))
    on_two = lockstep.Run("runs/from_ddp").summary
    assert on_two["metrics"]["val"]["accuracy"] > 0.93
    assert (on_two["world_size"], on_two["metrics"]["val"]["count"]) == (2, 360)

    shutil.rmtree("runs")
    lockstep.launch(runpy.run_path(str(EXAMPLES / "from_ddp/after.py"))["main"], nproc=3)
    assert lockstep.Run("runs/from_ddp").summary["weights_sha256"] == on_two["weights_sha256"]


def test_the_own_recipe_serves_each_command_in_its_docstring(capfd):
    pytest.importorskip("onnxscript")
    source = Path(shutil.copy(EXAMPLES / "own_recipe.py", ".")).read_text()
    lines = re.findall(r"^ *lockstep (.*)", source, re.MULTILINE)
    *others, export = map(shlex.split, lines)
    _, scores, answer = (succeeded(lockstep_here(capfd, *words)).out for words in others)
    succeeded(lockstep_apart(*export))

    assert float(re.search(r"accuracy (\S+)", scores)[1]) > 0.95
    # At radius 0.5, arm 2 of 4 is at the angle pi + 4 * 0.5, which is the point (0.21, -0.45).
    assert answer.split()[-2:] == ["arm", "2"]
    assert json.loads(Path("spirals.onnx.json").read_text())["info"]["classes"] == [f"arm {n}" for n in range(4)]


@pytest.fixture
def tiny_bert(tmp_path):
    transformers = pytest.importorskip("transformers")
    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    folder = tmp_path / "tiny"
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(vocab_size=len(vocabulary), dim=16, n_layers=1, n_heads=2, hidden_dim=32)
    transformers.DistilBertForMaskedLM(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    return folder


def test_the_text_model_learns_with_equal_bits_on_one_and_three_processes(tiny_bert):
    example = runpy.run_path(str(EXAMPLES / "huggingface_text.py"))
    one, three = (
        example["main"](f"--model {tiny_bert} --steps 12 --lr 0.02 --run-dir on-{n} --nproc {n}".split())
        for n in (1, 3)
    )
    assert one["weights_sha256"] == three["weights_sha256"]
    assert one["metrics"]["val"]["loss"] < 3.7, "guessing among 57 tokens gives ln 57 = 4.04"


def test_the_text_step_weights_tokens_as_hugging_faces_own_loss_does(tiny_bert):
    import transformers

    model = transformers.AutoModelForMaskedLM.from_pretrained(tiny_bert)
    ids = torch.arange(5, 21).reshape(2, 8)
    labels = torch.where(torch.tensor([[1] * 7 + [0], [1] + [0] * 7], dtype=torch.bool), ids, -100)
    rows = [{"input_ids": i, "attention_mask": torch.ones(8), "labels": y} for i, y in zip(ids, labels, strict=True)]
    expected = model(input_ids=ids, labels=labels).loss.item()

    step = runpy.run_path(str(EXAMPLES / "huggingface_text.py"))["step"]
    trainer = lockstep.Trainer(lockstep.Config(batch_size=2, micro_batch_size=1), model=lambda: model, step=step)
    assert trainer.evaluate(rows)["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_hydra_sweep_makes_one_run_for_each_setting_and_an_override_extends_one(tmp_path):
    pytest.importorskip("hydra")
    script = EXAMPLES / "hydra_sweep/train.py"
    succeeded(python(script, "--multirun", "lr=0.001,0.01", "trainer.epochs=1", cwd=tmp_path))
    runs = {path.name: lockstep.Run(path) for path in Path("runs/hydra").iterdir()}
    rates = {name: {row["lr"] for row in run.metrics() if "lr" in row} for name, run in runs.items()}
    assert rates == {"lr=0.001,seed=0": {0.001}, "lr=0.01,seed=0": {0.01}}

    succeeded(python(script, "trainer.epochs=2", "nproc=1", cwd=tmp_path))
    launches = lockstep.Run("runs/hydra/lr=0.01,seed=0").launches()
    assert [(launch["step"], launch["world_size"]) for launch in launches] == [(0, 2), (1437 // 64, 1)]


def test_the_notebook_trains_to_equal_bits_on_one_process_and_then_on_three(tmp_path, monkeypatch):
    nbclient = pytest.importorskip("nbclient")
    import nbformat

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    nbclient.NotebookClient(
        notebook, timeout=600, startup_timeout=300, resources={"metadata": {"path": tmp_path}}
    ).execute()

    printed = ["".join(output.get("text", "") for output in cell.get("outputs", [])) for cell in notebook.cells]
    (several,) = [text for text in printed if "same weights" in text]
    assert "same weights: True" in several
    assert "accuracy" in several, "what the leader prints reaches the cell"
    assert lockstep.Run("runs/notebook-three").summary["world_size"] == 3

"""The examples with phases, a batch_loss, an adapter and a validate function: each learns, on several processes."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from support.cli import REPOSITORY, lockstep_here, succeeded

import lockstep


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def example(name):
    return runpy.run_path(str(REPOSITORY / "examples" / name))


def test_the_gan_draws_digits_that_are_nearer_the_data_than_its_mean_is():
    gan = example("gan.py")
    summary = gan["main"](["--steps", "600"])
    real = gan["IMAGES"][:512].flatten(1)
    collapsed = 2 * (real - real.mean(0)).norm(dim=1).mean() - torch.cdist(real, real).mean()
    assert summary["best"]["metric"] == "distance" and summary["best"]["value"] < collapsed / 2
    assert Path("runs/gan/images/samples/step-00000600.png").exists()


def test_clip_finds_the_captions_with_equal_bits_on_one_and_three_processes(capfd):
    one, three = (example("clip_queue.py")["main"](f"--epochs 1 --nproc {n} --run-dir {n}".split()) for n in (1, 3))
    assert one["weights_sha256"] == three["weights_sha256"]
    assert one["metrics"]["val"]["accuracy"] > 0.7, "guessing gives 1 in 96"
    assert "Warning" not in capfd.readouterr().out


def test_the_detectors_best_weights_have_the_highest_map():
    summary = example("detector.py")["main"](["--epochs", "2", "--nproc", "2"])
    scores = [row["mAP"] for row in lockstep.Run("runs/detector").metrics() if row["split"] == "val"]
    assert (summary["best"]["metric"], summary["best"]["value"]) == ("mAP", max(scores)) and max(scores) > 0.5


def test_lora_improves_on_distilgpt2_in_small_checkpoints_and_its_export_loads(capfd):
    import peft
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    text = "The keeper of the lighthouse feeds seven purple herons at dawn. " * 24
    Path("text.txt").write_text(text)
    example("lora.py")["main"](["--text", "text.txt", "--steps", "3", "--save-every", "1"])
    checkpoints = lockstep.Run("runs/lora").checkpoints()
    # The adapter is 0.6 MB, and Adam has two moments for it.
    assert [sum(file.stat().st_size for file in folder.iterdir()) < 3e6 for folder in checkpoints] == [True] * 3
    assert len(list(Path("runs/lora/checkpoints").glob("*.safetensors"))) == 1

    succeeded(lockstep_here(capfd, "export", "runs/lora", "--format", "hf", "--out", "adapter"))
    reported = lockstep.Run("runs/lora").summary["best"]["value"]
    shutil.rmtree("runs")
    # AutoPeftModel would ask the hub whether a repository named "adapter" has a tokenizer.
    base = peft.PeftConfig.from_pretrained("adapter").base_model_name_or_path
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), "adapter")
    ids = torch.tensor([tokenizer(text).input_ids[:32]])
    assert model(ids, labels=ids).loss.item() == pytest.approx(reported, abs=1e-5)
    with model.disable_adapter():
        assert reported < model(ids, labels=ids).loss.item() - 0.1


def test_lightnings_own_trainer_gives_the_examples_best_weights_the_same_score(capfd):
    script = example("lightning_module.py")
    summary = script["main"](["--epochs", "3", "--nproc", "3"])
    assert "Warning" not in capfd.readouterr().out
    (module := script["Classifier"]()).load_state_dict(lockstep.Run("runs/lightning").weights())
    data = lockstep.from_lightning(script["Classifier"], lockstep.Config(epochs=1), datamodule=script["Digits"]())
    theirs = script["lightning"].Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (scores,) = theirs.validate(module, data.model.trainer.val_dataloaders, verbose=False)
    assert summary["best"]["value"] == pytest.approx(scores["val_f1"]) and scores["val_f1"] > 0.9

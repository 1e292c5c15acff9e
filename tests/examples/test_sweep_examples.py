"""The examples of docs/sweeps.md, on several processes."""

import runpy

import pytest
import torch
from support.cli import REPOSITORY

import lockstep


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_optuna_prunes_trials_of_three_ranks_and_resumes_an_interrupted_one():
    optuna = pytest.importorskip("optuna")
    main = runpy.run_path(str(REPOSITORY / "examples/optuna_sweep.py"))["main"]
    study = main(["--trials", "0"])
    for lr in (0.01, 0.02):
        study.enqueue_trial({"lr": lr, "width": 16})
    main(["--trials", "2", "--epochs", "2", "--nproc", "1"])
    study.enqueue_trial({"lr": 1e-4, "width": 16})
    interrupted = study.ask()  # it stays running, as after a kill
    interrupted.suggest_float("lr", 1e-4, 1e-1, log=True)
    interrupted.suggest_int("width", 8, 128)
    trials = main(["--trials", "4", "--epochs", "2", "--nproc", "3"]).trials

    pruned = lockstep.Run("runs/optuna/trial-2")
    assert trials[3].state == optuna.trial.TrialState.PRUNED
    assert pruned.config.params == {"lr": 1e-4, "width": 16}
    assert (pruned.summary["status"], pruned.summary["step"], pruned.summary["world_size"]) == (
        "failed",
        1437 // 192,
        3,
    )
    assert trials[3].intermediate_values == {
        row["step"]: row["loss"] for row in pruned.metrics() if row["split"] == "val"
    }
    assert trials[0].value == lockstep.Run("runs/optuna/trial-0").summary["best"]["value"]
    assert trials[4].state.is_finished() and lockstep.Run("runs/optuna/trial-4").config.params == trials[4].params


def test_grpo_raises_a_small_model_s_reward_with_equal_bits_on_one_and_three_processes(capfd):
    transformers = pytest.importorskip("transformers")
    import tokenizers

    grpo = runpy.run_path(str(REPOSITORY / "examples/grpo.py"))
    words = {word: number for number, word in enumerate(["<end>", "Say", ":", *grpo["WORDS"]])}
    by_word = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<end>"))
    by_word.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=by_word, eos_token="<end>").save_pretrained("tiny")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(words), **sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=True
    )
    transformers.LlamaForCausalLM(config).save_pretrained("tiny")

    def train(run_dir, steps, nproc):
        return grpo["main"](f"--model tiny --lr 0.01 --run-dir {run_dir} --steps {steps} --nproc {nproc}".split())

    assert train("one", 5, 1) == train("three", 5, 3)
    one, three = lockstep.Run("one"), lockstep.Run("three")
    assert one.summary["weights_sha256"] == three.summary["weights_sha256"]
    train("three", 80, 1)
    rewards = [row["reward"] for row in three.metrics()]
    assert rewards[0] < 0.35 and rewards[-1] > 0.5, "four tokens at random have the word with a chance under 0.25"
    assert "Warning" not in capfd.readouterr().out

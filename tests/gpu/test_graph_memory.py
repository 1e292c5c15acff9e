"""Whatever fits without graphs fits with them, and common models are captured. On the null runtime."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from support import toys
from torch import nn

import lockstep

MIB = 2**20
EAGER = "runs eagerly, not as a CUDA graph"


def fit(null_gpu, run_dir, memory_mb=80_000, **options):
    data = lockstep.Tensors(torch.ones(64, 1, 6, 6), torch.zeros(64, dtype=torch.long))
    job = {"device": "cuda", "train": data, "val": data, "steps": 6, "eval_every": 3} | options
    outcome = null_gpu.call(lambda: toys.trainer(run_dir, **job).fit(), memory_mb=memory_mb)
    assert outcome.value["status"] == "finished"
    return outcome


def with_activations(mib, check=lambda loss: None):
    """A step that holds so much memory until its backward pass."""

    def step(model, batch):
        loss = toys.classify(model, batch)["loss"]
        loss = loss + (loss[0] * torch.ones(mib(batch) * MIB // 8, device="cuda")).sum()
        check(loss)
        return {"loss": loss}

    return step


def test_a_step_that_waits_for_the_gpu_and_fills_most_of_it(null_gpu, tmp_path):
    step = with_activations(lambda batch: 1300, lambda loss: bool(loss.isnan().any()))
    assert f"The step {EAGER}: it waits for the GPU" in fit(null_gpu, tmp_path, 2000, step=step, graphs=True).output


@pytest.mark.parametrize("shows_in_the_shape", [True, False])
def test_graphs_give_way_to_a_later_batch_that_needs_their_memory(null_gpu, tmp_path, shows_in_the_shape):
    short, long = (torch.ones(1, 6, 6), 0, torch.ones(1)), (torch.ones(1, 6, 6), 0, torch.ones(4))
    if not shows_in_the_shape:
        short, long = (*short[:2], torch.ones(4, 1)), (*long[:2], torch.ones(1, 4))
    step = with_activations(lambda batch: 400 * batch[2].shape[-1])
    options = {"train": [short] * 18 + [long] * 18, "val": None, "shuffle": False, "graphs": True}
    outcome = fit(null_gpu, tmp_path, 2000, step=step, **options)
    assert outcome.counters.replays


def test_an_update_is_not_tried_as_a_graph_without_room_for_its_copies(null_gpu, tmp_path):
    def model():  # 256 MiB, and as much again for the gradient, the sum and each of Adam's moments
        return nn.ParameterList(torch.empty(16 * MIB // 4, device="cuda") for _ in range(16))

    def step(model, batch):
        return {"loss": sum(weight[0] for weight in model) * batch[1]}

    def main():
        options = {"model": model, "step": step, "val": None, "batch_size": 2, "graphs": True, "device": "cuda"}
        for progress in toys.trainer(tmp_path, **options).steps():
            if progress.step == 4:
                raise SystemExit(0 if torch.cuda.memory_stats()["num_ooms"] == 0 else "it ran out of memory")

    assert f"The update {EAGER}: the GPU has no room" in null_gpu.call(main, memory_mb=2000).output


def normalised(wrap):
    def build():
        warnings.simplefilter("ignore", FutureWarning)
        return nn.Sequential(wrap(nn.Conv2d(1, 4, 3)), nn.Flatten(), wrap(nn.Linear(64, 3)))

    return build


def smoothed(model, batch):
    weight = torch.arange(1.0, 4, device=batch[0].device)
    return {"loss": F.cross_entropy(model(batch[0]), batch[1], weight, label_smoothing=0.1)}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=100, **sizes))


TEXT = lockstep.Tensors(torch.ones(64, 16, dtype=torch.long), (torch.arange(16) < 9).long().repeat(64, 1))


@pytest.mark.parametrize(
    "options",
    [
        {"model": normalised(nn.utils.weight_norm)},
        {"model": normalised(nn.utils.spectral_norm)},
        {"step": smoothed},
        {
            "model": llama,
            "step": lambda model, batch: {"loss": model(batch[0], batch[1], labels=batch[0]).loss},
            "train": TEXT,
            "val": TEXT,
            "precision": "bf16",
        },
    ],
    ids=["weight_norm", "spectral_norm", "class weights with label smoothing", "a Llama with a mask"],
)
def test_these_are_captured(null_gpu, tmp_path, options):
    outcome = fit(null_gpu, tmp_path, **options)
    assert EAGER not in outcome.output and outcome.counters.replays > 20


def test_the_smoothed_loss_that_a_graph_can_hold_is_torch_s():
    from lockstep.compute.capturable import avoiding_syncs

    logits, labels, weight = torch.randn(5, 3, 4), torch.randint(-1, 3, (5, 4)), torch.tensor([1.0, 2, 5])
    expected = F.cross_entropy(logits, labels, weight, ignore_index=-1, label_smoothing=0.2)
    with avoiding_syncs(torch.no_grad()):
        torch.testing.assert_close(
            F.cross_entropy(logits, labels, weight, ignore_index=-1, label_smoothing=0.2), expected
        )

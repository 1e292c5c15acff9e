"""Phases, several optimizers and batch_loss on the null runtime: what is captured, and what memory it takes."""

import null_cuda
import pytest
import torch
import torch.nn.functional as F
from support import plain, toys
from support.counting import counted_steps
from support.step_kinds import KINDS
from torch import nn

import lockstep


def steady_step(run_dir, **options):
    """The counters of a step in which every phase runs, once the graphs have been recorded."""
    job = plain.job(**options, device="cuda", graphs=True, ema=0.9, clip_grad_norm=1.0, steps=18, log_every=50)
    return counted_steps(toys.trainer(run_dir, **job))[15].spent


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("kind", "graphs"), [("phases", 2 * (3 + 1)), ("batch_loss", 3 + 1 + 3 + 1)])
def test_every_pass_and_update_is_a_graph_and_the_host_never_waits(null_gpu, tmp_path, kind, graphs, precision):
    outcome = null_gpu.call(lambda: steady_step(tmp_path, **KINDS[kind] | {"precision": precision}))
    assert "eagerly" not in outcome.output
    assert (outcome.value.replays, outcome.value.syncs) == (graphs, 0)


@pytest.mark.parametrize("kind", ["Muon", "SAM"])
def test_an_optimizer_that_needs_the_host_leaves_the_step_a_graph(null_gpu, tmp_path, kind):
    outcome = null_gpu.call(lambda: steady_step(tmp_path, **KINDS[kind]))
    assert "The update runs eagerly" in outcome.output
    assert outcome.value.replays == (6 if kind == "SAM" else 3)


@pytest.mark.parametrize("kind", ["phases", "batch_loss"])
def test_three_nccl_ranks_make_calls_that_pair_up(null_gpu, tmp_path, kind):
    job = plain.job(**KINDS[kind], device="cuda", val=plain.DATA, batch_size=20, drop_last=False)
    outcome = null_gpu.call(lambda: toys.fit(tmp_path, 3, **job), gpus=3)
    assert outcome.value["status"] == "finished" and outcome.nccl and not null_cuda.unpaired(outcome.nccl)


def encoder():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.Sequential(nn.Embedding(1000, 256), nn.TransformerEncoder(layer, 4, enable_nested_tensor=False))


def embed(model, batch):
    return {"query": model(batch[0]).mean(1), "key": model(batch[1]).mean(1)}


def contrast(model, rows):
    return {"loss": F.cross_entropy(rows["query"] @ rows["key"].T, torch.arange(len(rows["key"]), device="cuda"))}


@pytest.mark.parametrize("graphs", [True, False])
def test_batch_loss_over_32_micro_batches_takes_the_memory_of_one(null_gpu, tmp_path, graphs):
    def peak(name, **options):
        data = lockstep.Tensors(*torch.randint(1000, (2, 1024, 64)))
        job = {"model": encoder, "train": data, "val": None, "batch_size": 1024, "micro_batch_size": 32, "steps": 4}
        outcome = null_gpu.call(lambda: toys.fit(tmp_path / name, **job, **options, device="cuda", graphs=graphs))
        assert "eagerly" not in outcome.output
        return outcome.counters.peak_device_bytes

    without = peak("plain", step=lambda model, batch: contrast(model, embed(model, batch)))
    ratio = peak("whole", step=embed, batch_loss=contrast) / without
    print(f"{ratio:.3f} times {without >> 20} MiB")
    assert ratio < 1.2

"""The memory and the NCCL calls of `exact` with large gradients. On the null runtime."""

import importlib
from contextlib import suppress

import null_cuda
import pytest
import torch
import torch.distributed as dist
from support import toys
from torch import nn

import lockstep
from lockstep.checkpoint import checkpointer
from lockstep.checks import trial
from lockstep.cluster import world
from lockstep.job import replica
from lockstep.training import session

TOKENS = torch.ones(64, 512, dtype=torch.long)


def llama():
    """TinyLlama's sizes: 1.1 B parameters."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "vocab_size": 32_000}
    with torch.device("cuda"):
        return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=4, use_cache=False))


def next_token(model, batch):
    return {"loss": model(batch[0], labels=batch[0]).loss}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), fused=True)


def stock_ddp():
    """At its leanest: the gradients are views of DDP's buckets, and stay so between steps."""
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    options = {"gradient_as_bucket_view": True, "init_sync": False, "find_unused_parameters": True}
    model = nn.parallel.DistributedDataParallel(llama(), **options)
    optimizer = adamw(model)
    for step in range(3):
        if step == 2:
            torch.cuda.reset_peak_memory_stats()
        optimizer.zero_grad(set_to_none=False)
        for _ in range(2):
            with torch.autocast("cuda", torch.bfloat16):
                loss = next_token(model, [TOKENS[:1].cuda()])["loss"]
            loss.backward()
        optimizer.step()
    return torch.cuda.max_memory_allocated()


class EnoughError(Exception):
    """Ends a loop early."""


def never_save_after_an_error():
    """It would write and hash gigabytes of zeros."""
    session.Session._save_finished_steps = lambda *arguments: False


def test_a_llama_on_eight_ranks_needs_at_most_5_percent_more_memory_than_under_ddp(null_gpu, tmp_path):
    def exact():
        job = {"model": llama, "step": next_token, "optimizer": adamw, "train": lockstep.Tensors(TOKENS), "val": None}
        settings = {"batch_size": 16, "micro_batch_size": 1, "precision": "bf16", "device": "cuda"}
        with suppress(EnoughError):
            for progress in toys.trainer(tmp_path, **job, **settings).steps():
                if progress.step == 2:
                    raise EnoughError
        return max(world.current().all_gather(torch.cuda.max_memory_allocated()))

    def main():
        importlib.import_module("transformers.models.llama.modeling_llama")  # once, for all the ranks
        # These take no memory on the GPU, but would move 4 GB through the host for each rank.
        replica.Replica._first_weights = lambda *arguments: {}
        replica.models.load = checkpointer.Checkpointer.prepare = trial.checksum = lambda *arguments: 0
        never_save_after_an_error()
        return lockstep.launch(exact, 8), stock_ddp()

    outcome = null_gpu.call(main, gpus=8, env={"NCCL_SOCKET_IFNAME": "lo"})
    ours, theirs = outcome.value
    assert 4 * 4 * 1.1e9 < ours <= 1.05 * theirs  # weights, two moments and a gradient, of 4 bytes each
    assert not null_cuda.unpaired(outcome.nccl)


def wide():
    """128 MiB."""
    return nn.Sequential(*(nn.Linear(2048, 2048, device="cuda") for _ in range(8)))


@pytest.mark.parametrize(
    ("hosts", "micro_batches", "options"),
    [
        ("aaa", 8, {"graphs": False}),
        ("aab", 2, {"graphs": False}),
        ("aabb", 4, {"graphs": True}),
        ("ab", 2, {"graphs": False, "backend": "gloo"}),
    ],
    ids=["uneven shares", "unequal nodes and an idle rank", "graphs", "gloo"],
)
def test_buckets_go_during_the_backward_pass_in_calls_that_pair_up(null_gpu, tmp_path, hosts, micro_batches, options):
    def main():
        never_save_after_an_error()
        own, calls = world.current(), []
        own.hosts, own.host = list(hosts), hosts[own.rank]

        def step(model, batch):
            hidden, before = model[0](batch[0]), null_cuda.counters()
            hidden.register_hook(lambda grad: calls.append((null_cuda.counters() - before).nccl_calls))
            return {"loss": model[1:](hidden).sum(1)}

        data = lockstep.Tensors(torch.ones(6 * micro_batches - 1, 2048))  # the last step is short
        job = {"model": wide, "step": step, "optimizer": toys.plain_sgd, "train": data, "val": None, "device": "cuda"}
        settings = {"batch_size": micro_batches, "micro_batch_size": 1, "drop_last": False, "steps": 6} | options
        with suppress(EnoughError):
            for progress in toys.trainer(tmp_path, **job, **settings).steps():
                if progress.step == 6:
                    raise EnoughError
        return max(calls), null_cuda.counters().replays

    outcome = null_gpu.call(lambda: lockstep.launch(main, len(hosts)), gpus=len(hosts))
    early_calls, replays = outcome.value
    assert "runs eagerly" not in outcome.output and bool(replays) == options["graphs"]
    if "backend" not in options:
        assert {call.rank for call in outcome.nccl} == set(range(len(hosts))) and not null_cuda.unpaired(outcome.nccl)
        assert early_calls or options["graphs"]


def test_a_gradient_from_another_stream_stays_until_the_pass_has_ended(null_gpu, tmp_path):
    def main():
        never_save_after_an_error()
        side, kept = torch.cuda.Stream(), []

        def step(model, batch):
            hidden = model[0](batch[0])
            hidden.register_hook(lambda grad: kept.append([layer.weight.grad is not None for layer in model[3:5]]))
            hidden = model[1:4](hidden)
            with torch.cuda.stream(side):
                hidden = model[4](hidden)
            return {"loss": model[5:](hidden).sum(1)}

        data = lockstep.Tensors(torch.ones(2, 2048))
        job = {"model": wide, "step": step, "optimizer": toys.plain_sgd, "train": data, "val": None, "device": "cuda"}
        with suppress(EnoughError):
            for progress in toys.trainer(tmp_path, **job, batch_size=1, micro_batch_size=1, steps=3).steps():
                if progress.step == 2:
                    raise EnoughError
        return kept[-1]

    assert null_gpu.call(main).value == [False, True]

"""Sharding on the null runtime: memory, graphs and NCCL's calls."""

import itertools

import null_cuda
import pytest
import torch
from support import toys
from support.ranks import on_ranks

import lockstep
from lockstep.loop import writer


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_sharded_optimizer_is_captured_and_its_calls_pair_up(null_gpu, tmp_path, precision):
    def main():
        writer._MOST_BYTES = 2048  # so that the saves also read from the GPU in the background
        data = lockstep.Tensors(torch.randn(96, 1, 6, 6), torch.randint(3, (96,)))
        options = {"clip_grad_norm": 1.0, "ema": 0.9, "on_nonfinite": "skip", "precision": precision, "graphs": True}
        options |= {"train": data, "val": data, "batch_size": 4, "checkpoint_every": 4, "device": "cuda"}
        marks = [
            null_cuda.counters() for _ in toys.trainer(tmp_path, shard_optimizer=True, steps=12, **options).steps()
        ]
        return [after - before for before, after in itertools.pairwise(marks[3:])]

    outcome = null_gpu.call(lambda: on_ranks(main, 3), gpus=3)
    assert "eagerly" not in outcome.output and "whole on every rank" not in outcome.output
    assert all(step.replays for steps in outcome.value for step in steps)  # the idle rank's are its updates
    assert all(min(step.syncs for step in steps) == 0 for steps in outcome.value)
    assert not null_cuda.unpaired(outcome.nccl)

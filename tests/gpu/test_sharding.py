"""Sharding on the null runtime: memory, graphs and NCCL's calls."""

import gc
import importlib
import resource
import signal

import null_cuda
import pytest
import torch
from support import toys
from support.counting import counted_steps
from support.ranks import on_ranks

import lockstep
from lockstep.checkpoint import writer
from lockstep.errors import RunError


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_sharded_optimizer_is_captured_and_its_calls_pair_up(null_gpu, tmp_path, precision):
    def main():
        writer._MOST_BYTES = 2048  # so that the saves also read from the GPU in the background
        data = lockstep.Tensors(torch.randn(96, 1, 6, 6), torch.randint(3, (96,)))
        options = {"clip_grad_norm": 1.0, "ema": 0.9, "on_nonfinite": "skip", "precision": precision, "graphs": True}
        options |= {"train": data, "val": data, "batch_size": 4, "checkpoint_every": 4, "device": "cuda"}
        steps = counted_steps(toys.trainer(tmp_path, shard_optimizer=True, steps=12, **options))
        return [steps[number].spent for number in range(5, 13)]

    outcome = null_gpu.call(lambda: on_ranks(main, 3), gpus=3)
    assert "eagerly" not in outcome.output and "whole on every rank" not in outcome.output
    assert all(step.replays for steps in outcome.value for step in steps)  # the idle rank's are its updates
    assert all(min(step.syncs for step in steps) == 0 for steps in outcome.value)
    assert not null_cuda.unpaired(outcome.nccl)


def test_a_7b_llama_trains_on_eight_gpus_and_never_has_to_fit_on_one(null_gpu, tmp_path):
    def llama():
        from transformers import LlamaConfig, LlamaForCausalLM

        with torch.device("meta"):  # so that its weights are untouched pages of the host, which cost no memory
            model = LlamaForCausalLM(LlamaConfig(use_cache=False))
        return model.to_empty(device="cpu")

    def main():
        gc.disable()  # no weight may wait for the collector
        data = lockstep.Tensors(torch.randint(32000, (8, 256)))
        job = {"model": llama, "step": lambda model, batch: {"loss": model(batch[0], labels=batch[0]).loss}}
        job |= {"train": data, "val": None, "batch_size": 8, "micro_batch_size": 1, "steps": 1, "precision": "bf16"}
        trainer = toys.trainer(tmp_path, strategy="fsdp", device="cuda", clip_grad_norm=1.0, **job)
        trainer.evaluate(torch.utils.data.Subset(data, range(3)))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**26, 2**26))  # the save begins, but 75 GiB are not written
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        with pytest.raises(RunError, match="Could not write"):
            trainer.fit()
        return sum(p.nbytes for p in trainer.model.parameters()), null_cuda.counters()

    def launch():
        importlib.import_module("transformers.models.llama.modeling_llama")  # once, for all the ranks
        return on_ranks(main, 8)

    outcome = null_gpu.call(launch, gpus=8, memory_mb=80_000)
    for weights, counters in outcome.value:
        assert counters.peak_device_bytes < weights == 4 * 6_738_415_616
        assert 2**30 < counters.peak_pinned_bytes <= 8 * 2**30
    assert not null_cuda.unpaired(outcome.nccl)

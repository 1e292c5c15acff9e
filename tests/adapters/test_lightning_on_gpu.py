"""LightningModules on the null runtime: what is captured, and what a graph must not freeze."""

import random

import null_cuda
import pytest
from support.counting import counted_steps
from support.lightning_modules import TRAIN, Busy, Plain, X, Y, ours
from support.tape import TapeRecorder

import lockstep
from lockstep.compute import cuda_graphs, graph_replay, metrics


class Ramp(Plain):
    def training_step(self, batch):
        return min(self.global_step / 100, 1) * super().training_step(batch, 0)


def test_a_step_is_captured_and_never_waits_unless_it_reads_a_counter(null_gpu, tmp_path):
    def both():
        data = {"train": lockstep.Tensors(X.repeat(4, 1), Y.repeat(4))}
        trainer = ours(Plain, tmp_path / "plain", data, device="cuda", graphs=True, precision="bf16", steps=16)
        steps = counted_steps(trainer)
        ours(Ramp, tmp_path / "ramp", {"train": TRAIN}, device="cuda").fit()
        return steps[15].spent

    outcome = null_gpu.call(both)
    assert (outcome.value.replays, outcome.value.syncs) == (3 + 1, 0)
    (reason,) = [line for line in outcome.output.splitlines() if "eagerly" in line]
    assert "training_step reads global_step" in reason


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_validation_epoch_end"])
def test_a_value_that_a_hook_changes_just_before_a_save_is_no_error(tmp_path, monkeypatch, hook):
    class Fading(Plain):
        weight = 1.0

        def training_step(self, batch):
            return self.weight * super().training_step(batch, 0)

    setattr(Fading, hook, lambda self: setattr(self, "weight", self.weight / 2))
    monkeypatch.setattr(cuda_graphs, "recorder_for", lambda device, model, recorder=TapeRecorder(): recorder)  # noqa: B008
    monkeypatch.setattr(metrics, "is_host", lambda device: False)
    monkeypatch.setattr(graph_replay.seeds, "host_state", random.getstate)
    eager, replayed = (ours(Fading, tmp_path / str(graphs), epochs=2, graphs=graphs).fit() for graphs in (False, True))
    assert cuda_graphs.recorder_for(None, None).replays and replayed["weights_sha256"] == eager["weights_sha256"]


def test_three_nccl_ranks_make_calls_that_pair_up(null_gpu, tmp_path):
    def fit():
        return ours(Busy, tmp_path, device="cuda", epochs=1).fit()

    outcome = null_gpu.call(lambda: lockstep.launch(fit, 3), gpus=3)
    assert outcome.value["status"] == "finished" and outcome.nccl and not null_cuda.unpaired(outcome.nccl)

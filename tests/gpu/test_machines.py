"""What can change the bits is the same on all ranks, or is said and recorded. On the null runtime."""

import importlib
import json

import pytest
import torch
from support import toys

import lockstep
from lockstep.cluster import world

OUTSIDE = "Outside the promise of equal bits: "


def switches():
    import torch.backends as backends

    return backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.cuda.flash_sdp_enabled()


def switches_seen(run_dir, nproc, **options):
    def main():
        seen = set()

        def step(model, batch):
            seen.add(switches())
            return toys.classify(model, batch)

        toys.trainer(run_dir, device="cuda", step=step, **{"steps": 2} | options).fit()
        return set.union(*world.current().all_gather(seen))

    return lockstep.launch(main, nproc)


def test_switches_that_a_script_sets_before_launch_reach_ranks_that_are_spawned(null_gpu, tmp_path):
    def script():
        assert torch.cuda.is_available()  # after which ranks cannot be forked
        torch.set_float32_matmul_precision("high")
        importlib.import_module("torch.backends.cuda").enable_flash_sdp(False)  # cloudpickle cannot take torch.backends
        return switches_seen(tmp_path, 2)

    assert null_gpu.call(script, gpus=2).value == {(True, True, False)}
    machine = lockstep.Run(tmp_path).launches()[0]["machine"]
    assert (machine["tf32"], machine["cuda.flash_sdp"]) == (True, False)


def test_tf32_is_a_setting_and_a_resume_with_another_is_said(null_gpu, tmp_path):
    def script(**options):
        return switches_seen(tmp_path, 1, **options), torch.get_float32_matmul_precision()

    assert null_gpu.call(lambda: script(tf32=True)).value == ({(True, True, True)}, "highest")
    outcome = null_gpu.call(lambda: script(tf32=False, steps=4))
    assert outcome.value[0] == {(False, False, True)}
    assert f"{OUTSIDE}tf32 was True and is now False." in outcome.output
    assert "tf32 was True and is now False" in lockstep.Run(tmp_path).launches()[1]["outside_promise"]


def test_two_models_of_gpu_and_one_rank_s_nondeterministic_op_and_fallback_are_said(null_gpu, tmp_path):
    def step(model, batch):
        if model.training and batch[0].device.index == 2:
            values = batch[0].flatten().float()
            values.scatter_reduce(0, values.long() * 0, values, "prod").sum().item()
        return toys.classify(model, batch)

    output = null_gpu.call(lambda: toys.fit(tmp_path, 3, device="cuda", step=step), gpus=3, odd_gpu=1).output
    mixed, op = lockstep.Run(tmp_path).launches()[0]["outside_promise"]
    assert "(Null H100) on rank 0, but cuda (Null A100) on rank 1" in mixed
    assert "scatter_reduce" in op and op.endswith("has no deterministic kernel (on rank 2)")
    assert output.count(OUTSIDE) == 2 and output.index(OUTSIDE + mixed) < output.index("step ")
    assert "The step runs eagerly, not as a CUDA graph: it waits for the GPU" in output


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_driver_that_is_too_old_is_refused_unless_the_run_is_on_the_cpu(null_gpu, tmp_path, nproc):
    def fit(**options):
        return null_gpu.call(lambda: toys.fit(tmp_path / "run", nproc, **options), old_driver=True, check=False)

    refused = fit(device="auto")
    assert refused.status == 2 and not list(tmp_path.iterdir())
    assert "too old" in refused.output and "580" in refused.output and 'device="cpu"' in refused.output
    assert fit(device="cpu", steps=2).value["step"] == 2
    assert fit(device="auto", steps=4).value["step"] == 4


def test_a_checkpoint_names_the_version_that_wrote_it(tmp_path):
    toys.fit(tmp_path, steps=1)
    manifest = json.loads((lockstep.Run(tmp_path).checkpoints()[0] / "manifest.json").read_text())
    assert manifest["lockstep"] == lockstep.__version__

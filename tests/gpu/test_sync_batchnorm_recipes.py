"""The two jobs whose originals use SyncBatchNorm: their bits on a CPU, and their calls on the null runtime."""

import dataclasses

import null_cuda
import pytest
from support.motion_data import write_contact_set, write_encoder
from support.pictures import cifar_binary

import lockstep
from lockstep.recipes.cifar10 import Cifar10
from lockstep.recipes.motion.recipe import Motion

SHORT = {"epochs": None, "steps": 2, "batch_size": 6, "micro_batch_size": 2, "eval_every": 2, "trackers": ()}


def train(recipe, run_dir, nproc=1, stop_at=None, **changes):
    settings = {**recipe.config_defaults(), **SHORT, "run_dir": run_dir, "device": "cpu", "sync_batchnorm": True}

    def main():
        trainer = recipe.build(lockstep.Config(**settings | changes))
        for progress in trainer.steps():
            if progress.step == stop_at:
                trainer.stop()

    lockstep.launch(main, nproc)
    return lockstep.Run(run_dir).summary


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    root = tmp_path_factory.mktemp("recipes")
    cifar_binary(root / "cifar", each=10)
    data, encoder = write_contact_set(root / "rooms", clips=12, points=300), write_encoder(root / "text")
    train(first := Motion(data=data, size="tiny", timesteps=2, text_encoder=encoder), root / "map")
    return {
        "cifar10": Cifar10(data=root / "cifar", alpha=0.05),
        "motion": dataclasses.replace(first, stage="motion", map_run=root / "map"),
    }


@pytest.mark.parametrize("name", ["cifar10", "motion"])
def test_equal_bits_on_one_two_and_three_processes_and_across_a_resume(recipes, tmp_path, name):
    unbroken = train(recipes[name], tmp_path / "a")
    assert train(recipes[name], tmp_path / "b", 2, stop_at=1)["step"] == 1
    resumed = train(recipes[name], tmp_path / "b", 3)
    assert (resumed["weights_sha256"], resumed["metrics"]) == (unbroken["weights_sha256"], unbroken["metrics"])
    assert train(recipes[name], tmp_path / "c", sync_batchnorm=False)["weights_sha256"] != unbroken["weights_sha256"]


@pytest.mark.parametrize(("name", "gpus"), [("cifar10", 4), ("motion", 2)])
def test_nccl_calls_pair_up_with_an_idle_rank_and_uneven_shares(recipes, null_gpu, tmp_path, name, gpus):
    outcome = null_gpu.call(
        lambda: train(recipes[name], tmp_path, gpus, device="cuda", graphs=True, steps=3), gpus=gpus
    )
    assert outcome.value["status"] == "finished" and "Outside the promise" not in outcome.output
    assert outcome.output.count("runs eagerly") == 1
    assert {call.rank for call in outcome.nccl} == set(range(gpus)) and not null_cuda.unpaired(outcome.nccl)

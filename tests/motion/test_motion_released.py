import pickle
import shutil

import numpy as np
import pytest
import torch
from support.afford_motion import write_release

from lockstep import Config, InputError, Run
from lockstep.cli.main import main
from lockstep.recipes.motion.recipe import Motion

# From afford-motion's own loaders, models and sampler (commit 3e00983) on these files, with 2 timesteps and no noise.
MAPS = {
    "H3D": [0.95216, 0.97989, 0.83222, 0.9596, 0.71084, 0.8699],
    "HUMANISE": [0.9114, 0.84223, 0.79606, 1.01025, 0.88301, 0.99248],
}
MOTIONS = {
    "H3D": [0.11048, -0.19228, 0.04719, 0.18389, -0.28666, 0.02329],
    "HUMANISE": [0.52314, 0.45953, 0.49095, 0.58153, 0.36789, 0.48198],
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    root = write_release(tmp_path_factory.mktemp("release"))
    yield root
    shutil.rmtree(root)


@pytest.mark.parametrize("name", ["H3D", "HUMANISE"])
def test_its_checkpoints_give_the_samples_that_its_own_code_gives(release, name, monkeypatch):
    monkeypatch.chdir(release)
    shared = f"train motion --data data/{name} --text-encoder clip --lr 0 --timesteps 2 --trackers none --device cpu"
    assert main(f"{shared} --init-from {name}-map.pt --run-dir {name}-map".split()) == 0
    second = f"{shared} --init-from {name}-motion.pt --run-dir {name}-motion --stage motion --map-run {name}-map"
    assert main(second.split()) == 0
    assert Run(f"{name}-motion").info["drop_by"] == {"H3D": "erase", "HUMANISE": "mask"}[name]
    assert Run(f"{name}-motion").settings["weights"] == str(release / f"{name}-motion.pt")

    monkeypatch.setattr(torch, "randn", lambda shape, generator, **options: torch.zeros(shape, **options))
    for stage in ("map", "motion"):
        assert main(f"eval {name}-{stage} --samples 1 --out out".split()) == 0
    stem, folder, key = ("000007-0", "humanml", "motion") if name == "H3D" else ("00001", "joints", "joints")
    distances = np.load(f"out/{name}/pred_contact/{stem}.npy")
    np.testing.assert_allclose(distances[0, [0, 1000, 2000, 4000, 6000, 8191], range(6)], MAPS[name], atol=5e-5)
    motion = pickle.loads((release / f"out/{folder}/{stem}.pkl").read_bytes())[key]
    np.testing.assert_allclose(motion[[0, 5, 10, 15, 20, 30], [0, 1, 2, 30, 49, 65]], MOTIONS[name], atol=5e-5)


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_a_checkpoint_that_cannot_be_used_rightly_is_refused_with_the_fix(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = shutil.copytree(release / "data/HUMANISE", tmp_path / "data/HUMANISE")
    torch.save({"timestep_embedder.time_embed.0.weight": Trap()}, "trap.pt")

    def refused(cause, checkpoint=release / "HUMANISE-motion.pt", **changes):
        recipe = Motion(**{"data": data, "stage": "motion", "text_encoder": str(release / "clip"), **changes})
        with pytest.raises(InputError, match=cause):
            recipe.build(Config(steps=1, batch_size=1, run_dir="run", init_from=checkpoint, device="cpu"))

    refused("has no Mean_Std_CM_.*--mean-std")
    for sets in ("HumanML3D_HUMANISE_PROX", "HUMANISE"):  # first one that does not fit the data, then a choice of two
        np.savez(f"data/Mean_Std_CM_{sets}_pos.npz", mean=np.zeros(66), std=np.zeros(66))
        refused("Mean_Std_CM_HumanML3D_HUMANISE_PROX_pos.npz.*--mean-std")
    refused("66 finite numbers", mean_std=tmp_path / "data/Mean_Std_CM_HUMANISE_pos.npz")
    refused("Give --stage motion --size full", size="tiny")
    refused("never runs pickled code", None, weights=tmp_path / "trap.pt")
    refused("would keep random weights", None, lr=0)
    floor = shutil.copytree(release / "data/H3D", tmp_path / "data/H3D", ignore=shutil.ignore_patterns("contacts"))
    refused("learnt on stored scenes", release / "H3D-motion.pt", data=floor, lr=0)
    assert not (tmp_path / "sprung").exists() and not (tmp_path / "run").exists()

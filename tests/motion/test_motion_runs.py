import dataclasses
import json
import pickle
import shutil

import numpy as np
import pytest
from null_cuda import stop_before_values
from PIL import Image
from support.motion_data import glide, room, write_clip, write_contact_set, write_encoder, write_floor_set

import lockstep
from lockstep import InputError, Run
from lockstep.cli.main import main
from lockstep.recipes.motion import metrics
from lockstep.recipes.motion.pipeline import Trained
from lockstep.recipes.motion.recipe import Motion

SHORT = {"steps": 4, "batch_size": 6, "micro_batch_size": 2, "eval_every": 2, "trackers": (), "device": "cpu"}


def train(recipe, run_dir, nproc=1, stop_at=None, **changes):
    config = lockstep.Config(**{**recipe.config_defaults(), **SHORT, "run_dir": run_dir, **changes})

    def job():
        trainer = recipe.build(config)
        for progress in trainer.steps():
            if progress.step == stop_at:
                trainer.stop()

    job() if nproc == 1 else lockstep.launch(job, nproc=nproc)
    return Run(run_dir)


def outcome(run):
    return run.summary["step"], run.summary["weights_sha256"], run.losses(), run.summary["metrics"]["val"]


def command(*words):
    try:
        return main([str(word) for word in words])
    except SystemExit as stop:
        return stop.code


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def rooms(tmp_path_factory, encoder):
    """The recipes and the runs of both stages, on generated scenes."""
    root = tmp_path_factory.mktemp("rooms")
    data = write_contact_set(root / "data", clips=34, points=300)  # more than one piece of predicted maps
    first = Motion(data=data, size="tiny", timesteps=4, text_encoder=encoder, scene_features=True)
    second = dataclasses.replace(first, stage="motion", scene_features=False, map_run=root / "map", drop_by="mask")
    return {"map": (first, train(first, root / "map")), "motion": (second, train(second, root / "motion"))}


@pytest.mark.parametrize("stage", ["map", "motion"])
def test_scenes_give_equal_bits_on_any_processes_and_across_a_resume(rooms, stage, tmp_path, monkeypatch):
    recipe, unbroken = rooms[stage]
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))  # so that two ranks build it, not one
    assert train(recipe, tmp_path / "run", nproc=2, stop_at=2).summary["step"] == 2
    assert outcome(train(recipe, tmp_path / "run", nproc=3)) == outcome(unbroken)


def test_real_clips_give_equal_bits_on_one_and_two_processes_and_across_a_resume(data_dir, tmp_path):
    first = Motion(data=data_dir / "cmu_motion", size="tiny", timesteps=2)
    second = dataclasses.replace(first, stage="motion", map_run=tmp_path / "map")
    for recipe in (first, second):
        unbroken = train(recipe, tmp_path / recipe.stage)
        train(recipe, tmp_path / f"{recipe.stage}-2", nproc=2, stop_at=2)
        assert outcome(train(recipe, tmp_path / f"{recipe.stage}-2", nproc=2)) == outcome(unbroken)
        assert "train: 175 clips\n" in (unbroken.path / "train.log").read_text()
        assert sum(tensor.numel() for tensor in unbroken.weights().values()) < 1e6  # DistilBERT has 66 million


def test_predicted_maps_change_training_but_do_not_depend_on_threads(rooms, tmp_path, monkeypatch):
    recipe, mixed = rooms["motion"]
    assert train(dataclasses.replace(recipe, mix_ratio=0), tmp_path / "true").losses() != mixed.losses()
    maps = []
    for threads in (1, 2):
        monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / f"cache-{threads}"))
        train(recipe, tmp_path / f"run-{threads}", steps=1, threads=threads)
        maps.append(sorted(path.read_bytes() for path in (tmp_path / f"cache-{threads}").glob("motion/maps-*/*.bin")))
    assert maps[0] == maps[1] and [len(data) for data in maps[0]].count(34 * 256 * 6 * 2) == 1


def test_a_resume_takes_a_moved_map_run_and_refuses_another(rooms, tmp_path):
    recipe, unbroken = rooms["motion"]
    train(recipe, tmp_path / "run", stop_at=2)
    other = train(rooms["map"][0], tmp_path / "other", seed=1)
    with pytest.raises(InputError, match="other has other weights"):
        train(dataclasses.replace(recipe, map_run=other.path), tmp_path / "run")
    with pytest.raises(InputError, match=r"(?s)Give the same --map-run.*--branch-from .*/run$"):
        train(unmixed := dataclasses.replace(recipe, map_run=None), tmp_path / "run")
    assert min(train(unmixed, tmp_path / "run-2", branch_from=f"{tmp_path}/run@2").losses()) == 3
    moved = shutil.copytree(recipe.map_run, tmp_path / "moved")
    assert outcome(train(dataclasses.replace(recipe, map_run=moved), tmp_path / "run")) == outcome(unbroken)


def test_a_resume_takes_a_moved_encoder_and_refuses_a_changed_one(rooms, tmp_path):
    recipe, unbroken = rooms["map"]
    recipe = dataclasses.replace(recipe, text_encoder=write_encoder(tmp_path / "encoder"))
    train(recipe, tmp_path / "run", stop_at=2)
    moved = shutil.copytree(recipe.text_encoder, tmp_path / "moved")
    write_encoder(recipe.text_encoder, seed=1)
    with pytest.raises(InputError, match="encoder has changed since"):
        train(recipe, tmp_path / "run")
    assert outcome(train(dataclasses.replace(recipe, text_encoder=str(moved)), tmp_path / "run")) == outcome(unbroken)


def test_the_rate_falls_linearly_and_only_a_constant_one_can_be_extended(rooms, tmp_path):
    recipe = dataclasses.replace(rooms["map"][0], lr=1.0)
    rows = train(recipe, tmp_path / "linear", log_every=1).metrics()
    # The warm-up of 100 steps, times 1, 3/4, 1/2 and 1/4.
    assert [row["lr"] for row in rows if row["split"] == "train"] == pytest.approx([0.01, 0.015, 0.015, 0.01])
    with pytest.raises(InputError, match="cannot change its length"):
        train(recipe, tmp_path / "linear", steps=6)
    recipe = dataclasses.replace(recipe, schedule="constant")
    train(recipe, tmp_path / "extended", steps=2)
    assert outcome(train(recipe, tmp_path / "extended")) == outcome(train(recipe, tmp_path / "whole"))


def test_sample_writes_joints_a_gif_and_a_map_in_the_scenes_own_coordinates(rooms, tmp_path):
    cloud = room(1000)[0] + np.array([100, 200, 30, 0, 0, 0])
    np.save(tmp_path / "scene.npy", cloud)
    words = ["sample", rooms["motion"][1].path, "--map-run", rooms["map"][1].path, "--text", "../sit $\\x$"]
    words += ["--scene", tmp_path / "scene.npy", "--frames", 10, "--out", tmp_path / "out"]
    assert command(*words) == 0
    assert command(*words, "--samples", 2) == 0 and command(*words, "--seed", 1) == 0
    first, again, other, seeded = (np.load(tmp_path / f"out/sit-x-{number}.npy") for number in range(4))
    assert not np.array_equal(seeded, other)
    assert first.shape == (10, 22, 3) and np.array_equal(first, again) and not np.array_equal(first, other)
    np.testing.assert_allclose(first[:, 15].mean(0), [100, 200, 31.62], atol=1)
    with np.load(tmp_path / "out/sit-x-0-map.npz") as saved:
        assert np.abs(saved["points"][:, None] - cloud[:, :3]).max(2).min(1).max() < 1e-4
        np.testing.assert_allclose(saved["affordance"], np.exp(-(saved["dist"] ** 2) / 1.28), atol=1e-5)
    with Image.open(tmp_path / "out/sit-x-0.gif") as gif, Image.open(tmp_path / "out/sit-x-0-map.png") as picture:
        assert gif.n_frames == 10 and np.array(picture).std() > 10


def test_eval_measures_the_real_clips_too_and_is_the_same_on_two_processes(rooms):
    recipe, run = rooms["motion"]
    result = recipe.evaluate(run, samples=2, sampler="ddim", guidance=2)
    assert lockstep.launch(lambda: recipe.evaluate(run, samples=2, sampler="ddim", guidance=2), nproc=2) == result
    # The generated people glide at 1 m/s, both along one line, through the table that is their target.
    real = {"speed": 1, "foot_skating": 1, "bone_drift": 0, "lift": 0, "target_within_0.3": 1}
    assert {name: result[f"real_{name}"] for name in real} == pytest.approx(real, abs=1e-4)
    assert 0 < result["map_error"] < 1 and result["apd"] > 0 and result["count"] == 2
    assert result["real_apd"] is None  # each clip has a room of its own
    assert "apd" not in rooms["map"][0].evaluate(rooms["map"][1], samples=1)


def test_eval_writes_the_same_files_on_three_processes_and_never_over_earlier_ones(rooms, tmp_path):
    recipe, run = rooms["motion"]
    result = recipe.evaluate(run, samples=3, plant_feet=True, out=tmp_path / "1")
    assert lockstep.launch(lambda: recipe.evaluate(run, samples=3, plant_feet=True, out=tmp_path / "3"), 3) == result
    written = files(tmp_path / "1")
    assert written == files(tmp_path / "3") and len(written) == 4
    entry = pickle.loads(written["joints/00035.pkl"])
    assert (entry["index"], entry["text"], entry["scene_trans"][0, 3]) == (35, "walk to the table", 0.5)
    assert entry["joints"].shape == (65, 66)
    assert entry["joints"][:, 3 * 15 + 2].mean() == pytest.approx(1.62, abs=0.1)  # the head's height, with Z up
    assert result["real_goal_distance"] > 0 and 0.9 < result["real_non_collision"] <= 1
    assert result["foot_skating"] < recipe.evaluate(run, samples=3)["foot_skating"]
    with pytest.raises(InputError, match="holds files already"):
        recipe.evaluate(run, out=tmp_path / "1")
    with pytest.raises(InputError, match="have 300 points, and this model makes 256"):
        rooms["map"][0].evaluate(rooms["map"][1], out=tmp_path / "maps")


def test_eval_reads_the_custom_set_of_captions_and_scenes(rooms, tmp_path, capfd):
    (tmp_path / "custom/points").mkdir(parents=True)
    cloud = room(300)[0]
    cloud[:, 3:] = (cloud[:, 3:] + 1) * 127.5
    for number in range(2):
        np.savez(tmp_path / f"custom/points/{number:04d}.npz", points=cloud)
    (tmp_path / "custom/anno.csv").write_text(
        "scene_id,scene_trans_x,scene_trans_y,scene_trans_z,utterance,others,frame\n"
        "den,1,2,3,he sits,he/PRON sit/VERB,50\nden,1,2,3,he lies,,\n"
    )
    recipe, run = rooms["motion"]
    result = recipe.evaluate(run, data=tmp_path / "custom", samples=1, out=tmp_path / "out")
    assert result["count"] == 1 and result["real_contact"] is None and "map_error" not in result
    entry = pickle.loads((tmp_path / "out/joints/00000.pkl").read_bytes())
    assert (entry["set"], entry["tokens"], entry["joints"].shape) == ("custom", "he/PRON sit/VERB", (50, 66))
    assert entry["scene_trans"][:3, 3].tolist() == [-1, -2, -3]
    printed = capfd.readouterr().out
    assert "1 left out, no length: 1" in printed and "Warning" not in printed
    table = tmp_path / "custom/anno.csv"
    table.write_text(table.read_text().replace(",", ";").replace(";1;", ";1,5;"))
    with pytest.raises(InputError, match=r"Write 0.5, not 0,5"):
        recipe.evaluate(run, data=tmp_path / "custom", out=tmp_path / "commas")
    with pytest.raises(InputError, match="Give it to lockstep eval"):
        train(dataclasses.replace(recipe, data=tmp_path / "custom"), tmp_path / "run")


def test_a_kept_step_has_the_weights_of_a_run_that_stopped_there(rooms, tmp_path):
    recipe = rooms["map"][0]
    stopped = train(recipe, tmp_path / "stopped", stop_at=2)
    run = train(recipe, tmp_path / "run", keep_every=2, keep_checkpoints=1)
    for which in ("ema", "last"):
        assert Trained(run, which, 2).weights_digest == Trained(stopped, which).weights_digest
    assert recipe.evaluate(run, step=2, samples=1) == recipe.evaluate(stopped, samples=1)
    second, motion = rooms["motion"]
    early = second.evaluate(motion, map_run=run.path, map_step=2, samples=1)
    assert early == second.evaluate(motion, map_run=stopped.path, samples=1) != second.evaluate(motion, samples=1)
    with pytest.raises(InputError, match="step 7"):
        recipe.sample(run, tmp_path / "out", "sit", step=7)


def test_several_sets_train_as_one_on_any_processes_and_across_a_resume(tmp_path, encoder):
    sets = [write_contact_set(tmp_path / "rooms", clips=3, points=256), write_floor_set(tmp_path / "floor", clips=6)]
    words = ["train", "motion", "--data", sets[0], "--data", sets[1], "--size", "tiny", "--timesteps", 2]
    words += ["--text-encoder", encoder, "--steps", 1, "--batch-size", 2, "--micro-batch-size", 2, "--trackers", "none"]
    assert command(*words, "--device", "cpu", "--run-dir", tmp_path / "map") == 0
    assert Run(tmp_path / "map").settings["data"] == list(map(str, sets))

    recipe = Motion(data=sets, stage="motion", size="tiny", timesteps=2, text_encoder=encoder, map_run=tmp_path / "map")
    unbroken = train(recipe, tmp_path / "one")
    train(recipe, tmp_path / "three", nproc=3, stop_at=2)
    assert outcome(train(recipe, tmp_path / "three")) == outcome(unbroken)
    assert unbroken.summary["metrics"]["val"]["count"] == recipe.evaluate(unbroken, samples=1)["count"] == 4
    # The last column is the pelvis's step along the ground: 1 m/s at 30 frames a second, then 1 and 3 m/s at 20.
    steps = np.repeat([1 / 30, 1 / 20, 3 / 20], [30 + 31 + 32, 44 + 46 + 48, 45 + 47 + 49])
    assert unbroken.weights()["scale.std"][-1].item() == pytest.approx(np.sqrt(np.square(steps).mean() / 2), rel=1e-4)


def test_a_run_that_saw_only_stored_floors_says_so_in_a_furnished_room(rooms, tmp_path, encoder, capfd):
    write_clip(tmp_path / "data", "a", glide(40))
    (tmp_path / "data/train.txt").write_text("a\n" * 6)
    (tmp_path / "data/contacts").mkdir()
    np.savez(tmp_path / "data/contacts/a.npz", points=room(300)[0][:, [0, 2, 1]] * [1, 0, 1])
    np.save(tmp_path / "room.npy", room(300)[0])
    recipe = Motion(data=tmp_path / "data", size="tiny", timesteps=2, text_encoder=encoder)
    for (own, run), says in (((recipe, train(recipe, tmp_path / "run")), True), (rooms["map"], False)):
        own.sample(run, tmp_path / "out", "sit", scene=tmp_path / "room.npy")
        assert ("learnt on an empty floor" in capfd.readouterr().out) == says


def test_eval_refuses_data_of_another_kind_and_says_which_clips_have_no_target(rooms, tmp_path, capfd):
    recipe, run = rooms["map"]
    with pytest.raises(InputError, match=r"learnt on scenes at 30 frames a second, .* has an empty floor at 20"):
        recipe.evaluate(run, data=write_floor_set(tmp_path / "floor", clips=1))
    slow = write_contact_set(tmp_path / "HumanML3D", clips=1, points=256)
    with pytest.raises(InputError, match="has scenes at 20 frames a second"):
        recipe.evaluate(run, data=slow)

    folder = slow.rename(tmp_path / "other") / "contact_motion"
    (folder / "target_mask/00001.npy").unlink()
    np.savez(folder / "contacts/00002.npz", points=room(256, 2)[0], dist=np.full((256, 22), 5.5))
    assert recipe.evaluate(run, data=folder.parent, samples=1)["real_target_mean"] == 5.5
    assert "over 1 of 2 clips" in capfd.readouterr().out
    for number in (1, 2):
        np.savez(folder / f"contacts/0000{number}.npz", points=np.abs(room(256)[0]) * [1, 1, 1, 255, 255, 255])
    with pytest.raises(InputError, match=r"colours from -1 to 1, .* from 0 to 255"):
        recipe.evaluate(run, data=folder.parent)


def test_eval_scores_a_clip_that_the_run_trained_on_only_under_split_train(rooms, tmp_path):
    recipe, run = rooms["map"]
    moved = shutil.copytree(recipe.data, tmp_path / "moved")
    (moved / "train.txt").write_text("0\n")
    (moved / "test.txt").write_text("1\n34\n")  # clip 1 has changed sides since the run
    with pytest.raises(InputError, match=r"test.txt has clips .*: 000001\. .*Take them out of test.txt"):
        recipe.evaluate(run, data=moved)
    (moved / "test.txt").unlink()
    with pytest.raises(InputError, match="give --split train"):
        recipe.evaluate(run, data=moved)
    assert recipe.evaluate(run, data=moved, split="train", samples=1)["count"] == 1


def test_a_shifted_table_is_refused_by_train_and_by_eval(rooms, tmp_path):
    recipe, run = rooms["map"]
    table = shutil.copytree(recipe.data, tmp_path / "data") / "contact_motion/anno.csv"
    table.write_text(table.read_text().replace("scene0002", ",,,,Sitting clips,\nscene0002"))
    with pytest.raises(InputError, match="line 4 has no scene_trans_x"):
        train(dataclasses.replace(recipe, data=tmp_path / "data"), tmp_path / "run")
    with pytest.raises(InputError, match="line 4 has no scene_trans_x"):
        recipe.evaluate(run, data=tmp_path / "data")
    assert not (tmp_path / "run").exists()


def test_sample_plants_the_feet_unless_it_is_told_not_to(rooms, tmp_path):
    words = ["sample", rooms["motion"][1].path, "--text", "go", "--frames", 4, "--out", tmp_path]
    assert command(*words) == 0 and command(*words, "--no-plant-feet") == 0
    planted, as_generated = (np.load(tmp_path / f"go-{number}.npy") for number in range(2))
    assert np.abs(planted - as_generated).max() > 0.01
    assert (
        metrics.of_motion(planted[..., [0, 2, 1]], 30, np.ones(21))["foot_skating"]
        < (metrics.of_motion(as_generated[..., [0, 2, 1]], 30, np.ones(21))["foot_skating"])
    )


def test_the_commands_take_h3d_data_and_clip_through_both_stages(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    write_floor_set(tmp_path / "data")
    write_encoder(tmp_path / "clip", "clip")
    (tmp_path / "data/new_joint_vecs").mkdir()
    for number in range(1, 10):
        rows = np.random.default_rng(number).random((44, 263), np.float32) / 10
        np.save(tmp_path / f"data/new_joint_vecs/{number:06d}.npy", rows)
    shared = "train motion --data data --size tiny --text-encoder clip --steps 2 --timesteps 4 --batch-size 4"
    shared += " --micro-batch-size 2 --nproc 1 --trackers none --device cpu"
    assert command(*shared.split(), "--stage", "map") == 0
    assert "1 left out, missing: 000000" in "".join(capfd.readouterr())
    assert command(*shared.split(), "--stage", "motion") == 0
    assert json.loads((tmp_path / "runs/motion-motion/run.json").read_text())["info"]["representation"] == "h3d"

    monkeypatch.chdir(tmp_path / "runs")
    sample = ["sample", "motion-motion", "--text", "run", "--out", "out"]
    assert command(*sample) == 2 and "needs a predicted map" in capfd.readouterr().err
    assert command(*sample, "--map-run", "motion-map") == 0
    assert np.load("out/run-0.npy").shape == (44, 22, 3)
    # Runs that learnt on a floor move in the same way among furniture.
    cloud = room(1000)[0][:, [0, 2, 1]]
    np.save("room.npy", cloud)
    assert command(*sample, "--map-run", "motion-map", "--scene", "room.npy") == 0
    assert np.ptp(np.load("out/run-1.npy") - np.load("out/run-0.npy"), axis=(0, 1)).max() < 1e-4
    assert command(*["sample", "motion-map", "--text", "hop", "--out", "maps"]) == 0
    assert sorted(path.name for path in (tmp_path / "runs/maps").iterdir()) == ["hop-0-map.npz", "hop-0-map.png"]
    assert command(*["eval", "motion-motion", "--map-run", "motion-map", "--nproc", "1"]) == 0
    assert "foot skating" in capfd.readouterr().out
    assert command("eval", "motion-motion", "--map-run", "motion-map", "--samples", 3, "--out", "scored") == 0
    one, all_three = (files(tmp_path / "runs/scored")[f"{name}/000008-0.pkl"] for name in ("humanml", "humanml_mm"))
    assert b"numpy._core" not in one  # NumPy 1 has no such module
    one, all_three, scale = pickle.loads(one), pickle.loads(all_three), Run("motion-motion").weights("ema")
    assert one | {"motion": 0} == {"name": "000008", "text": "walk", "tokens": ["walk/VERB"], "m_len": 44, "motion": 0}
    assert one["motion"].shape == (196, 263) and all_three["motion"].shape == (3, 196, 263)
    unscaled = all_three["motion"][0] * scale["scale.std"].numpy() + scale["scale.mean"].numpy()
    np.testing.assert_allclose(unscaled, one["motion"], atol=1e-6)
    shutil.copytree(tmp_path / "clip", "moved")
    write_encoder(tmp_path / "clip", "clip", seed=1)
    assert command(*sample, "--map-run", "motion-map", "--text-encoder", "moved") == 0
    assert command(*sample, "--map-run", "motion-map") == 2 and "has changed" in capfd.readouterr().err


def test_runs_that_do_not_fit_together_are_refused_with_the_cause(rooms, tmp_path):
    (recipe, run), map_run = rooms["motion"], rooms["map"][1]
    for changes, cause in [
        ({"sigma": 0.5}, "sigma is 0.8 there and 0.5 here"),
        ({"size": "full"}, "size is tiny there and full here"),
        ({"text_encoder": write_encoder(tmp_path / "other", seed=1)}, "other is not .* with which"),
        ({"data": write_floor_set(tmp_path / "floor")}, "learnt on scenes and the motion stage has an empty floor"),
        ({"map_run": run.path}, "is a run of --stage motion"),
        ({"map_run": tmp_path / "gone"}, "no predicted maps.*gone"),
        ({"map_run": None, "mix_ratio": 0.5}, "no predicted maps to mix in"),
    ]:
        with pytest.raises(InputError, match=cause):
            train(dataclasses.replace(recipe, **changes), tmp_path / "run")
    np.save(tmp_path / "grey.npy", room(100)[0][:, :3])
    with pytest.raises(InputError, match="reads 3 scene features"):
        recipe.sample(run, tmp_path / "out", "sit", scene=tmp_path / "grey.npy")
    with pytest.raises(InputError, match="itself a run of --stage map"):
        recipe.sample(map_run, tmp_path / "out", "sit", map_run=run.path)
    assert not (tmp_path / "run").exists() and not (tmp_path / "out").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["floor", "contact"])
def test_captured_graphs_at_full_size_give_the_eager_bits(tmp_path, encoder, layout):
    write = write_floor_set if layout == "floor" else write_contact_set
    first = Motion(data=write(tmp_path / "data", frames=196), text_encoder=encoder)
    pairs = []
    for recipe in (first, dataclasses.replace(first, stage="motion", map_run=tmp_path / "map-True")):
        eager, replayed = (
            train(recipe, tmp_path / f"{recipe.stage}-{graphs}", device="cuda", graphs=graphs, steps=8)
            for graphs in (False, True)
        )
        assert "eager" not in (replayed.path / "train.log").read_text().replace(str(tmp_path), "")
        pairs.append((eager, replayed))
    stop_before_values()
    for eager, replayed in pairs:
        assert outcome(replayed) == outcome(eager)

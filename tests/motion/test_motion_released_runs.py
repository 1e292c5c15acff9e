"""A stored run has only the records of a motion run of that release, as its weights would take megabytes."""

from pathlib import Path

import pytest
from support.motion_data import write_encoder, write_floor_set

import lockstep
from lockstep.cli.train import resolve
from lockstep.recipes.motion.training import parts

STORED = Path(__file__).parents[1] / "core/released_formats"
COMMAND = "motion --data clips --size tiny --text-encoder encoder --steps 4 --timesteps 4 --batch-size 4"
COMMAND += " --micro-batch-size 2 --stage motion --trackers none --device cpu --run-dir motion"


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_motion_runs_command_keeps_its_settings_and_its_split(version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_encoder(tmp_path / "encoder")
    (write_floor_set(tmp_path / "clips") / "val.txt").write_text("000002\n000008\n000009\n")  # one is trained on
    (launch,) = lockstep.Run(STORED / f"{version}-motion").launches()

    recipe, config = resolve(COMMAND.split()).request.settle(launch["defaults"])
    assert launch["config"].items() <= config.to_dict().items()
    for name in launch["settings"].keys() - {"data", "text_encoder", "map_run"}:
        assert getattr(recipe, name) == launch["settings"][name], name
    made = parts(recipe, config)
    for split, dataset in (("train", made.train), ("val", made.val)):
        assert launch["data"][split]["length"] == len(dataset)


@pytest.mark.parametrize("flags", [[], ["--lr", "0"]])
def test_the_upgrade_leaves_motion_its_own_answer_to_drop_last(flags):
    (launch,) = lockstep.Run(STORED / "2-motion").launches()
    _, config = resolve([*COMMAND.split(), *flags]).request.settle(launch["defaults"])
    assert config.drop_last == (not flags)

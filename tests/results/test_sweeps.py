"""A script's params are recorded, kept and shown, and `ls --mean-over` averages the runs that differ in a seed."""

import enum
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import toys
from support.cli import TRAINABLE, assert_refused, contents, lockstep_here, succeeded, write_recipe

from lockstep import Config, InputError, Run
from lockstep.cli.train import resolve
from lockstep.run.recipe_record import as_config_file
from lockstep.tools.listing.entry import Entry
from lockstep.tools.listing.means import groups_of
from lockstep.tools.listing.state import State

PASSWORD = "correct-horse-battery"


def params_of(width, seed):
    return {"model": {"width": width, "note": "<b>x</b>"}, "seed": seed, "lr": 0.01, "api_key": PASSWORD}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    runs = tmp_path_factory.mktemp("sweep")
    for width, seed in ((16, 0), (32, 0), (16, 1), (16, 2)):
        toys.fit(runs / f"w{width}-s{seed}", steps=2, seed=seed, params=params_of(width, seed))
    return runs


@pytest.fixture
def sweep(original, tmp_path, monkeypatch):
    shutil.copytree(original, tmp_path / "runs")
    monkeypatch.chdir(tmp_path)


def test_params_become_plain_values_that_the_script_cannot_change_afterwards():
    layers = [1, 2]
    mode = enum.Enum("Mode", "FAST")
    values = {"a": np.int64(3), "b": np.float32(0.5), "c": (1, Path("x")), "d": mode.FAST, "e": np.True_, "f": layers}
    config = Config(params=values)
    layers.append(3)
    assert json.dumps(config.params) == '{"a": 3, "b": 0.5, "c": [1, "x"], "d": "FAST", "e": true, "f": [1, 2]}'
    assert len({config, Config(params=config.params), Config()}) == 2


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (["a"], "params is a list"),
        ({"act": {"kind": torch.nn.ReLU()}}, r"params\['act'\]\['kind'\] is a ReLU"),
        ({"limit": float("inf")}, "JSON cannot record"),
        ({1: 2}, "has the key 1"),
        ({"a.b": 1, "a": {"b": 2}}, "has a.b twice"),
    ],
)
def test_params_that_cannot_be_recorded_are_refused(params, message):
    with pytest.raises(InputError, match=message):
        Config(params=params)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (params_of(24, 0), "the param model width was 16 and is now 24"),
        (params_of(16, 0) | {"depth": 2}, "the param depth was not set and is now 2"),
        ({}, "the param seed was 0 and is now not set"),
    ],
)
def test_a_resume_with_other_params_is_refused_and_changes_nothing(sweep, change, message):
    before = contents("runs")
    with pytest.raises(InputError, match=message):
        toys.trainer("runs/w16-s0", steps=4, params=change).fit()
    assert contents("runs") == before


def test_equal_params_resume_on_three_ranks_and_a_branch_may_change_them(sweep):
    same = dict(reversed(params_of(16, 0).items())) | {"api_key": "a-new-key"}
    toys.fit("branch", steps=4, branch_from="runs/w16-s0")
    toys.fit("runs/w16-s0", 3, steps=4, params=same)
    assert [launch["step"] for launch in Run("runs/w16-s0").launches()] == [0, 2]
    assert Run("runs/w16-s0").summary["weights_sha256"] == Run("branch").summary["weights_sha256"]
    assert "the param lr was 0.01 and is now not set" in Path("branch/run.json").read_text()


def test_ls_diff_and_the_report_show_each_param_and_no_file_has_a_secret(sweep, capfd):
    assert Run("runs/w32-s0").config.params == {"model": {"width": 32, "note": "<b>x</b>"}, "seed": 0, "lr": 0.01}
    rows = json.loads(succeeded(lockstep_here(capfd, "ls", "--json")).out)
    shown = {row["run"]: row["settings"] for row in rows}
    assert shown["runs/w16-s1"] == {"seed": 1, "params.seed": 1, "model.width": 16}
    compared = lockstep_here(capfd, "diff", "runs/w16-s0", "runs/w32-s0").out
    assert ["model.width", "16", "32"] in [line.split() for line in compared.splitlines()]
    succeeded(lockstep_here(capfd, "report", "runs/w16-s0", "--out", "report.html"))
    page = Path("report.html").read_text()
    assert "model.width" in page and "&lt;b&gt;x" in page and "<b>x" not in page
    assert not [path for path in Path().rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]


def test_flags_add_to_the_params_of_a_file_and_of_the_recipe(tmp_path):
    recipe = write_recipe(tmp_path, TRAINABLE.replace('"epochs": 2', '"epochs": 2, "params": {"a": 1, "b": 1}'))
    file = tmp_path / "c.yaml"
    file.write_text("params:\n  b: 1e-3\n  c: '1e-3'\n  net:\n    width: 1\n    depth: 2\n")
    words = ["d=False", "e=007", "f=[1,a]", "g='3'", "h=none", "i=.5", "j=a b=c", "net.width=8", '{"k": null}']
    params = resolve(["--params", *words, recipe, "--config", str(file), "--params=l=-2"]).config.params
    expected = {"a": 1, "b": 0.001, "c": "1e-3", "net": {"width": 8, "depth": 2}, "d": False, "e": "007", "f": [1, "a"]}
    expected |= {"g": "3", "h": "none", "i": 0.5, "j": "a b=c", "k": None, "l": -2}
    assert json.dumps(params) == json.dumps(expected)


@pytest.mark.parametrize(
    ("word", "message"),
    [("width", "NAME=VALUE"), ("a=1,b=2", "several"), ("a=[1", "Close each"), ("a=[&x [*x]]", "deep")],
)
def test_a_flag_that_is_no_param_is_refused(word, message):
    with pytest.raises(InputError, match=message):
        resolve(["digits", "--params", word])


TEXTS = st.text(max_size=8) | st.sampled_from(["1e-3", "None", "no", "-.5", "010", "a\t#b", "a\xa0b", "x " * 60, "="])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS
NAMES = TEXTS.filter(lambda name: name and "." not in name)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner), max_leaves=6)


@settings(max_examples=25)
@given(st.dictionaries(NAMES, VALUES, max_size=4))
def test_params_come_back_from_a_run_s_config_file_with_their_types(tmp_path, params):
    file = tmp_path / "config.yaml"
    file.write_text(as_config_file(Config(steps=1, params=params).to_dict()), "utf-8")
    assert json.dumps(resolve(["digits", "--config", str(file)]).config.params) == json.dumps(params)


def test_a_recipe_s_run_with_params_is_resumed_from_its_config_file(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    train = ["train", write_recipe(tmp_path, TRAINABLE), "--run-dir", "a", "--nproc", "1"]
    succeeded(lockstep_here(capfd, *train, "--epochs", "1", "--params", "tag='1e3'"))
    assert_refused(lockstep_here(capfd, *train, "--params", "tag=1e3"), "the param tag was 1e3 and is now 1000.0")
    succeeded(lockstep_here(capfd, *train, "--config", "a/config.yaml", "--epochs", "2"))
    assert (Run("a").summary["step"], Run("a").config.params) == (8, {"tag": "1e3"})


def test_runs_that_differ_only_in_their_seed_share_a_row(sweep, capfd):
    scores = [Run(f"runs/w16-s{seed}").summary["best"]["value"] for seed in range(3)]
    rows = json.loads(succeeded(lockstep_here(capfd, "ls", "--mean-over", "seed", "--json")).out)
    narrow, wide = sorted(rows, key=lambda row: row["settings"]["model.width"])
    assert [narrow["mean"], narrow["std"]] == pytest.approx([np.mean(scores), np.std(scores, ddof=1)])
    assert (narrow["count"], narrow["settings"], wide["count"], wide["std"]) == (3, {"model.width": 16}, 1, None)

    lines = [line.split() for line in succeeded(lockstep_here(capfd, "ls", "--mean-over", "seed")).out.splitlines()]
    assert ["runs/w16-s*", "2", "loss", f"{narrow['mean']:.5g}", f"{narrow['std']:.5g}", "3", "model.width=16"] in lines
    (row,) = json.loads(succeeded(lockstep_here(capfd, "ls", "--mean-over", "seed,model.width", "--json")).out)
    assert row["count"] == 4
    assert_refused(lockstep_here(capfd, "ls", "--mean-over", "sead"), "No run has a setting named 'sead'", "seed")


def test_a_param_does_not_hide_the_optimizer_s_other_value(sweep, capfd):
    faster = lambda model: torch.optim.AdamW(model.parameters(), lr=0.5)  # noqa: E731
    toys.fit("runs/fast", steps=2, seed=3, params=params_of(16, 3), optimizer=faster)
    rows = json.loads(succeeded(lockstep_here(capfd, "ls", "--mean-over", "seed", "--json")).out)
    assert sorted(row["count"] for row in rows) == [1, 1, 3]
    (fast,) = (row for row in rows if row["runs"] == ["runs/fast"])
    assert fast["settings"] == {"optimizer.lr": 0.5, "model.width": 16}


def test_ls_shows_a_param_that_only_some_runs_have(sweep, capfd):
    toys.fit("runs/more", steps=2, params=params_of(16, 0) | {"augment": True})
    assert succeeded(lockstep_here(capfd, "ls")).out.count("augment=true") == 1


def entry(name, seed, score, state="finished", note=""):
    best = None if score is None else {"step": 1, "metric": "loss", "value": score}
    return Entry(Path(name), 0.0, State(state, note), step=1, best=best, settings={"seed": seed})


def test_only_runs_that_have_ended_are_in_the_mean_and_each_seed_counts_once():
    ended = [entry("a", 0, 1.0), entry("b", 1, 2.0, "stopped", "time_limit"), entry("c", 2, 3.0)]
    others = [entry("d", 3, 9.0, "failed"), entry("e", 4, 9.0, "stopped", "SIGTERM"), entry("f", 5, None)]
    others += [entry("a.old-1", 0, 9.0), entry("copy", 0, 1.0)]
    (group,) = groups_of(ended + others, ["seed"])
    assert (group.mean, group.deviation, group.counted) == (2.0, 1.0, ended)
    assert group.note == "not counted: 1 failed, 1 stopped, 1 with no score, 1 moved aside by --fresh, 1 repeated"


def test_there_is_no_mean_where_one_seed_has_two_scores():
    (group,) = groups_of([entry("a", 0, 1.0), entry("b", 1, 2.0), entry("c", 0, 3.0)], ["seed"])
    assert group.mean is None and "a and c both have seed 0" in group.note

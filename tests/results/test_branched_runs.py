"""`verify` and `diff` on branches, with and without their parent, and on skipped steps."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from support.cli import assert_refused, contents, lockstep_here, succeeded
from support.tiny_run import command, train

from lockstep import Run
from lockstep.run import manifest

PARENT = {"ema": 0.9, "keep_every": 10, "skip_steps": [3]}
CHANGED = PARENT | {"lr": 1e-6, "clip_grad_norm": 0.5, "skip_steps": [3, 12, 22], "keep_checkpoints": 1}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The branches fork at step 10. Their parent is no longer where it was then."""
    folder = tmp_path_factory.mktemp("branches")
    train(folder / "made/parent", **PARENT)
    train(folder / "made/same", 3, branch_from=f"{folder}/made/parent@10", **PARENT)
    train(folder / "made/changed", branch_from=f"{folder}/made/parent@10", **CHANGED)
    return (folder / "made").rename(folder / "runs")


@pytest.fixture(autouse=True)
def runs(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "runs"))


def lines(result):
    return [" ".join(line.split()) for line in result.out.splitlines()]


def verify(capfd, *flags):
    script = command(run_dir="changed", branch_from="elsewhere@10", **CHANGED | {"skip_steps": []})
    return lockstep_here(capfd, "verify", "changed", *flags, "--", *script)


@pytest.mark.usefixtures("forked_replays")
def test_a_branch_is_compared_with_its_parent_and_replayed_from_its_fork_with_its_skips(capfd):
    before = contents(".")
    found = lines(succeeded(verify(capfd, "--full")))
    assert found[-5:-1] == [
        "skipped steps 1 to 10: the parent trained them, and `lockstep verify parent` checks that run",
        "ok the fork at step 10: it has the weights and the optimizer state of parent/checkpoints/step-00000010",
        "ok steps 11 to 20: the same bits on 1 process, leaving out step 12 as the run did",
        "ok steps 21 to 24: the same bits on 1 process, leaving out step 22 as the run did",
    ]
    assert contents(".") == before


def test_without_its_parent_a_branch_s_fork_is_taken_on_trust_and_an_inherited_best_score_is_no_fault(capfd):
    train("ended", branch_from="parent", **PARENT)
    shutil.rmtree("parent")
    assert Run("ended").summary["best"] and not Run("ended").losses()
    result = succeeded(lockstep_here(capfd, "verify", "ended"))
    assert "skipped the fork at step 24: there is no parent to compare it with" in lines(result)
    result = lockstep_here(capfd, "verify", "ended", "--full")
    assert result.status == 3 and "not verifiable  the fork at step 24" in result.out


@pytest.mark.usefixtures("forked_replays")
def test_a_branch_that_has_lost_its_fork_is_replayed_from_its_parent_s_checkpoint(capfd):
    shutil.rmtree("changed/checkpoints/step-00000010")
    assert any(line.startswith("ok steps 11 to 20") for line in lines(succeeded(verify(capfd, "--full"))))
    shutil.rmtree("parent")
    result = lockstep_here(capfd, "verify", "changed", "--full")
    assert result.status == 3 and "steps 11 to 20: neither the branch nor a parent" in result.out


def test_a_fork_that_is_not_its_parent_s_and_a_hidden_skip_fail(capfd):
    fork = Run("same").checkpoints()[0]
    state = {
        name: tensor + name.endswith("5.bias/exp_avg") for name, tensor in load_file(fork / "state.safetensors").items()
    }
    save_file(state, fork / "state.safetensors")
    content = manifest.read(fork)
    manifest.write(fork, content | {"files": {name: manifest.describe_file(fork / name) for name in content["files"]}})
    result = lockstep_here(capfd, "verify", "same")
    assert result.status == 1 and "step-00000010 in state/optimizer/state/5.bias/exp_avg\n" in result.out

    (Run("changed").path / "summary.json").write_text(json.dumps(Run("changed").summary | {"skipped_steps": [3, 22]}))
    result = lockstep_here(capfd, "verify", "changed")
    assert result.status == 1 and "disagree on step 12" in result.out


def test_an_unchanged_branch_matches_its_parent_and_without_it_the_steps_that_both_have(capfd):
    assert lines(succeeded(lockstep_here(capfd, "diff", "parent", "same")))[:2] == [
        "The runs agree bit for bit: the losses of all 24 steps, and the weights.",
        "same branched from parent at step 10. Nothing was changed.",
    ]
    train("parent", fresh=True, **PARENT)
    assert "same branched from parent.old-1 at step 10" in succeeded(lockstep_here(capfd, "diff", "parent", "same")).out
    shutil.rmtree("parent.old-1")
    result = succeeded(lockstep_here(capfd, "diff", "parent", "same"))
    assert "the losses of the 14 steps that both have, and the weights" in result.out and "not at hand" in result.out
    train("short", steps=4)
    assert_refused(lockstep_here(capfd, "diff", "short", "same"), "no step in common")


def test_diff_names_a_skipped_step_and_looks_into_the_parent_for_earlier_ones(capfd):
    result = lockstep_here(capfd, "diff", "same", "changed")
    assert result.status == 1
    # The new rate is first used in step 11, which comes before the step that the branch skips.
    assert lines(result)[0].startswith("The runs part at step 11: the gradient is the same, but the weights differ")
    assert "the optimizer's group lr was 0.01 and is now 1e-06" in result.out
    train("unskipped", ema=0.9)
    result = lockstep_here(capfd, "diff", "changed", "unskipped")
    assert lines(result)[0] == (
        f"The runs part at step 3: the loss is none (the step was skipped) against {Run('unskipped').losses()[3]}."
    )
    assert "skip_steps [3] []" in lines(result)

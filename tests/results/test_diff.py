import json
import shutil

import pytest
from support.cli import assert_refused, contents, lockstep_here, succeeded
from support.tiny_run import train


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """In order, so that sample 40 is in the fourth batch of 12."""
    run = tmp_path_factory.mktemp("diff") / "plain"
    train(run, shuffle=False)
    return run


@pytest.fixture
def diff(plain, tmp_path, capfd):
    def against_plain(nproc=1, **changes):
        train(tmp_path / "other", nproc, shuffle=False, **changes)
        return lockstep_here(capfd, "diff", plain, tmp_path / "other")

    return against_plain


def rows(result):
    return [line.split() for line in result.out.splitlines()]


def test_a_resized_run_matches_and_both_are_left_untouched(plain, tmp_path, capfd):
    train(tmp_path / "other", 2, shuffle=False, kill_at=7)
    train(tmp_path / "other", 3, shuffle=False, log_every=5, eval_every=4)
    before = contents(plain), contents(tmp_path)
    result = succeeded(lockstep_here(capfd, "diff", plain, tmp_path / "other"))
    assert result.out.startswith("The runs agree bit for bit: the losses of all 24 steps, and the weights.")
    assert ["processes", "1", "3"] in rows(result)
    assert ["log_every", "3", "5"] in rows(result)
    assert (contents(plain), contents(tmp_path)) == before


@pytest.mark.parametrize(("sample", "step"), [(0, 1), (40, 4), (95, 8)])
def test_one_changed_sample_is_found_at_the_step_that_first_reads_it(diff, sample, step):
    result = diff(changed=sample)
    assert result.status == 1
    assert result.out.startswith(f"The runs part at step {step}: the loss is ")
    is_fingerprinted = sample != 40
    assert ("train fingerprint" in result.out) == is_fingerprinted
    assert ("may miss a few changed samples" in result.out) != is_fingerprinted


def test_other_validation_data_is_a_mismatch_but_does_not_hide_where_training_parts(plain, tmp_path, capfd):
    train(tmp_path / "val", shuffle=False, changed_val=0)
    result = lockstep_here(capfd, "diff", plain, tmp_path / "val")
    assert (result.status, result.out[:37]) == (1, "The runs part at step 8: val loss is ")
    train(tmp_path / "both", shuffle=False, changed_val=0, changed=95, eval_every=1)
    train(tmp_path / "often", shuffle=False, eval_every=1)
    assert "at step 8: the loss" in lockstep_here(capfd, "diff", tmp_path / "often", tmp_path / "both").out


def test_a_change_in_the_last_update_shows_in_the_weights(tmp_path, capfd):
    train(tmp_path / "a", steps=1, lr=0.1)
    train(tmp_path / "b", steps=1, lr=0.2)
    result = lockstep_here(capfd, "diff", tmp_path / "a", tmp_path / "b")
    assert result.status == 1
    assert result.out.startswith("The runs part at step 1: the weights differ in 0.bias")


def test_another_rate_is_found_at_its_own_step_before_the_loss_shows_it(diff):
    assert diff(lr=0.2).out.startswith("The runs part at step 1: the gradient is the same, but the weights differ")


def test_steps_without_checksums_are_compared_by_their_losses(plain, tmp_path, capfd):
    train(tmp_path / "other", shuffle=False, lr=0.2)
    (tmp_path / "other" / "step_checksums.csv").unlink()
    assert lockstep_here(capfd, "diff", plain, tmp_path / "other").out.startswith("The runs part at step 2: the loss")
    (tmp_path / "other" / "step_checksums.csv").write_text("step,gradient,weights\n1,2\n")
    assert_refused(lockstep_here(capfd, "diff", plain, tmp_path / "other"), "Line 2", "damaged")


def test_a_changed_setting_is_named(diff):
    result = diff(seed=5)
    assert result.status == 1
    assert ["seed", "0", "5"] in rows(result)


def test_a_shorter_run_agrees_as_far_as_it_goes_but_is_no_match(diff):
    result = diff(steps=11)
    assert result.status == 1
    assert "agree up to step 11" in result.out
    assert "plain goes on to step 24" in result.out


def test_code_and_versions_are_those_of_the_launch_that_took_the_step(plain, tmp_path, capfd):
    other = shutil.copytree(plain, tmp_path / "other")
    first = json.loads((other / "launches.jsonl").read_text())
    second = first | {
        "step": 10,
        "code": {"tiny_run.py": "f" * 64},
        "versions": first["versions"] | {"torch": "\x1b[2J"},
    }
    (other / "launches.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in (first, second, first | {"step": 20}))
    )
    (other / "losses.csv").write_text((other / "losses.csv").read_text().replace("\n11,", "\n11,1"))
    result = lockstep_here(capfd, "diff", plain, other)
    assert "part at step 11" in result.out
    assert ["tiny_run.py", first["code"]["tiny_run.py"][:12], "f" * 12] in rows(result)
    assert ["torch", first["versions"]["torch"], "\\x1b[2J"] in rows(result)


def test_a_run_with_no_steps_is_refused_rather_than_called_equal(plain, tmp_path, capfd):
    other = shutil.copytree(plain, tmp_path / "other")
    (other / "losses.csv").write_text("step,loss\n")
    assert_refused(lockstep_here(capfd, "diff", other, other), "no losses")

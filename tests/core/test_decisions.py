"""Settings, stopping and the best score: decisions that need no process."""

import json
import signal
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep import Config, InputError
from lockstep.checkpoint.other_nodes import LocalRun, ahead_of_leader
from lockstep.durations import describe, to_seconds
from lockstep.job.clock import Clock
from lockstep.job.stopping import Ballot, Timers, ending
from lockstep.optim.best import Best, Goal, direction


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(90, 90), ("90", 90), ("1.5s", 1.5), ("10m", 600), ("1h30m", 5400), ("2 Hours", 7200), ("1-01:00:05", 90005)],
)
def test_durations_mean_what_they_say(text, seconds):
    assert to_seconds(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "10x", "-5m", 0, "m", "1h30", float("inf"), True, "10:30"])
def test_other_durations_are_refused(text):
    with pytest.raises(InputError, match="like 90s"):
        to_seconds(text)


@given(st.integers(10, 3599))
def test_a_printed_duration_reads_back(seconds):
    assert to_seconds(describe(seconds)) == seconds


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"batch_size": 100, "micro_batch_size": 32}, "Use --micro-batch-size 25 or --batch-size 96"),
        ({"batch_size": 8, "micro_batch_size": 16}, "larger than batch_size 8"),
        ({"batch_size": 0}, "whole number of 1 or more"),
        ({"batch_size": 2.5}, "whole number"),
        ({"epochs": 1, "steps": 1}, "only one of them"),
        ({"precision": "bf61"}, "Did you mean bf16"),
        ({"trackers": "tensorbord"}, "Did you mean tensorboard"),
        ({"ema": 1}, "between 0 and 1"),
        ({"drop_last": "false"}, "true or false"),
        ({"checkpoint_every": "often"}, "like 90s"),
        ({"sync_batchnorm": True, "strategy": "fsdp"}, "--strategy exact"),
    ],
)
def test_impossible_settings_name_the_fix(values, message):
    with pytest.raises(InputError, match=message):
        Config(**values)


def test_a_config_survives_its_own_plain_form():
    config = Config(run_dir="~/a", steps=1e3, micro_batch_size=8, checkpoint_every="50", trackers="none")
    assert (config.steps, config.checkpoint_every, config.trackers) == (1000, 50, ())
    assert "~" not in str(config.run_dir)
    assert Config(**config.to_dict()) == config


LOWER = (
    "loss top5_error bits_per_dim dice_loss valLoss rmse WER brier_score fid_score neg_log_likelihood in/critic/loss"
)
HIGHER = (
    "accuracy log_likelihood distill_accuracy terrain_iou gloss_bleu mIoU mAP map_50 rougeL top1 acc1 F1 auroc "
    "lossy/accuracy f1_macro negation_cue_f1 recall@5"
)
UNCLEAR = (
    "gloss terrain distinct_2 score anomaly_score neg_recall neg_mean_squared_error accuracy_drop error_free_rate "
    "1-accuracy loss_improvement"
)


@pytest.mark.parametrize(
    ("name", "higher"),
    [(name, higher) for names, higher in ((LOWER, False), (HIGHER, True), (UNCLEAR, None)) for name in names.split()],
)
def test_the_better_direction_follows_the_name(name, higher):
    assert direction(name) is higher


def test_an_unknown_direction_is_asked_for():
    with pytest.raises(InputError, match="best_mode"):
        Goal("wobble", direction("wobble")).is_higher_better()


def test_a_tie_or_a_nan_is_no_new_best():
    best = Best()
    for step, value in enumerate([float("nan"), 3.0, 2.0, 2.0, float("nan"), 2.5], 1):
        best = best.after(value, step, higher=False)
    assert best == Best(value=2.0, step=3, since=3)


def test_a_run_that_is_complete_finishes_despite_a_signal():
    vote = Ballot(signal=signal.SIGTERM, out_of_time=True)
    assert ending(vote, 10, 10, False).status == "finished"
    assert ending(vote, 9, 10, False) == ("stopped", "SIGTERM", 15, False)
    assert ending(Ballot(save=True), 9, 10, False) is None


def test_timers_follow_the_clock_that_they_are_given():
    now = [0.0]
    timers = Timers(Config(checkpoint_every="10m", time_limit="1h"), job_end=7200, now=lambda: now[0])

    def at(seconds, used=0):
        now[0] = seconds
        return timers.ballot(used)

    assert (at(599).save, at(600).save) == (False, True)
    timers.saved()
    assert (at(1199).save, at(1200).save) == (False, True)
    assert (at(1200, used=3599).out_of_time, at(1200, used=3600).out_of_time) == (False, True)
    assert (at(7079).job_ending, at(7080).job_ending) == (False, True)


def test_set_up_does_not_count_towards_the_time_limit():
    times = iter([0, 30, 32, 33])
    clock = Clock(lambda: next(times))
    clock.resume({"compute": 100.0, "setup": 5.0})
    clock.lap("setup")
    clock.lap("compute")
    assert clock.used == 103


@pytest.mark.parametrize(
    ("held", "rank"),
    [
        ([None, None], None),
        ([None, ("a", 0)], None),
        ([None, ("a", 5), ("a", 9)], 2),
        ([("a", 9), ("a", 9), None], None),
        ([("a", 9), ("a", 5)], None),
        ([("a", 5), None, ("a", 9)], 2),
        ([("new", 0), ("old", 9)], None),
    ],
)
def test_the_leader_does_not_repeat_steps_that_another_node_has_saved(held, rank):
    assert ahead_of_leader([run and LocalRun(*run) for run in held]) == rank


def test_a_duration_may_be_a_timedelta_or_a_numpy_number():
    config = Config(time_limit=timedelta(days=2), hang_timeout=np.int64(90), checkpoint_every=timedelta(minutes=5))
    stored = json.loads(json.dumps(config.to_dict()))
    assert [to_seconds(stored[name]) for name in ("time_limit", "hang_timeout", "checkpoint_every")] == [
        172800,
        90,
        300,
    ]

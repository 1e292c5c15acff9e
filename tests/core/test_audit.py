"""Catching a faulty device by asking the others."""

import random
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import plain, toys

import lockstep
from lockstep.checks import repeatability
from lockstep.checks.audit import Cause, judge
from lockstep.checks.repeatability import FaultyDeviceError
from lockstep.cluster import world
from lockstep.compute.checksum import checksum


@pytest.mark.parametrize(
    ("results", "cause", "ranks"),
    [
        (["aa", "aa", "aa"], Cause.NONE, []),
        (["aa", "bb", "aa"], Cause.FAULTY_DEVICE, [1]),
        (["ba", "aa"], Cause.FAULTY_DEVICE, [0]),
        (["aa", "bb"], Cause.ONE_OF_TWO, [0, 1]),
        (["ab", "ab", "ab"], Cause.NOT_REPEATABLE, []),
        (["ab"], Cause.NOT_REPEATABLE, []),
        (["aa", "bb", "cc"], Cause.DEPENDS_ON_RANK, [0, 1, 2]),
    ],
)
def test_a_mismatch_is_settled_by_a_third_rank_or_by_repeating(results, cause, ranks):
    assert judge(results) == (cause, ranks)


@given(st.sets(st.tuples(st.integers(0, 99), st.integers(0, 31)), min_size=1, max_size=3))
def test_the_checksum_notices_any_few_flipped_bits(flips):
    flipped = torch.ones(100)
    for index, bit in flips:
        flipped.view(torch.uint8)[4 * index + bit // 8] ^= 1 << bit % 8
    assert checksum([flipped]) != checksum([torch.ones(100)])


def flipping(rank, first, choose):
    """A step whose gradient has one wrong bit on that rank, from that step on."""

    def flip(gradient):
        index, bit = choose()
        gradient = gradient.clone()
        gradient.view(-1).view(torch.int32)[index] ^= 1 << bit
        return gradient

    def step(model, batch, step_number):
        weight = model[0].weight.clone()
        if world.current().rank == rank and step_number + 1 >= first and weight.requires_grad:
            weight.register_hook(flip)
        return {"loss": (model[1:](batch[0] @ weight.T + model[0].bias)[:, 0] - batch[1]) ** 2}

    return step


def test_one_flipped_bit_names_its_rank_in_each_of_20_trials(tmp_path):
    def trial(seed):
        chance = random.Random(seed)
        rank, first, place = chance.randrange(3), chance.randrange(2, 9), (chance.randrange(40), chance.randrange(23))
        job = plain.job(step=flipping(rank, first, lambda: place), audit_every=4, seed=seed)
        with pytest.raises(FaultyDeviceError) as failed:
            toys.trainer(tmp_path / str(seed), **job).fit()
        passed = (first - 1) // 4 * 4
        expected = rf"step {passed + 4} has failed: rank {rank} on {world.current().host} \(cpu.* passed is {passed},"
        assert re.search(expected, str(failed.value))

    lockstep.launch(lambda: [trial(seed) for seed in range(20)], nproc=3)


def test_no_checkpoint_after_the_last_good_audit_is_trusted(tmp_path, capfd):
    job = plain.job(audit_every=5, checkpoint_every=1, keep_checkpoints=1, steps=12, val=plain.DATA)
    faulty = flipping(1, 7, lambda: (random.SystemRandom().randrange(40), random.SystemRandom().randrange(23)))
    with pytest.raises(SystemExit) as ended:
        toys.fit(tmp_path / "b", 2, **job | {"step": faulty})
    assert ended.value.code == 1 and capfd.readouterr().err.count("has failed: rank 1 on") == 1
    assert sorted(path.name for path in tmp_path.glob("b/checkpoints/*")) == [
        "step-00000005",
        "step-00000009.untrusted",
    ]
    for name in "ab":
        toys.fit(tmp_path / name, **job | {"step": flipping(None, 0, None)})
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")


def test_a_restart_with_the_faulty_device_does_not_train_on(tmp_path, capfd):
    job = plain.job(step=flipping(1, 3, lambda: (0, 22)), checkpoint_every=1, shard_optimizer=True)
    for audit_every in (2, None, None):  # with no failed audit on record, these would only leave the promise
        with pytest.raises(SystemExit):
            toys.fit(tmp_path, 2, audit_every=audit_every, **job)
        assert "One of the two devices is faulty" in capfd.readouterr().err
        assert lockstep.Run(tmp_path).checkpoints()[-1].name == "step-00000002"


def test_a_step_that_stops_being_repeatable_is_no_faulty_device(tmp_path, capfd):
    def step(model, batch, step_number):
        return {"loss": plain.step(model, batch)["loss"] * (random.SystemRandom().random() if step_number > 2 else 1)}

    assert toys.fit(tmp_path, 3, **plain.job(step=step, audit_every=2))["status"] == "finished"
    assert capfd.readouterr().out.count("Outside the promise of equal bits: the step is not repeatable") == 1


def test_audits_are_on_by_default(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(repeatability, "AUDIT_SHARE", 1e9)  # as if the steps took long
    with pytest.raises(SystemExit):
        toys.fit(tmp_path, 3, **plain.job(step=flipping(2, 9, lambda: (0, 3)), steps=300))
    assert re.search("audit of step 20. has failed: rank 2", capfd.readouterr().err)


def test_10_000_sound_steps_raise_no_alarm_and_audits_change_no_bit(tmp_path, capfd):
    job = {"train": lockstep.Tensors(torch.randn(96, 1, 6, 6), torch.randint(3, (96,))), "val": None, "batch_size": 4}
    hashes = {toys.fit(tmp_path / str(n), 2, audit_every=n, **job)["weights_sha256"] for n in (0, 1)}
    long = plain.job(steps=10_000, batch_size=8, audit_every=10, log_every=1000)
    assert len(hashes) == 1 and toys.fit(tmp_path / "long", 2, **long)["status"] == "finished"
    assert "Outside" not in capfd.readouterr().out

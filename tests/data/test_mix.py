"""Mixtures of datasets."""

from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import sources, toys
from support.sources import Ids, by_epoch, job, seen
from torch.utils.data import Subset

import lockstep
from lockstep import Config, InputError
from lockstep.data.sampling.mix import MixOrder
from lockstep.data.sampling.proportions import Proportions
from lockstep.datasets import Mix


def mix(first=2, second=1, **options):
    return Mix([(Ids(20), first), (Ids(7, first=1000), second)], **options)


def assert_used_up_in_turn(samples, every):
    for start in range(0, len(samples), len(every)):
        one_pass = samples[start : start + len(every)]
        assert len(set(one_pass)) == len(one_pass) and set(one_pass) <= set(every)


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=8), st.integers(1, 300), st.integers(0, 10**12))
def test_any_step_holds_the_proportions_and_so_do_the_totals(weights, size, first):
    shares = np.array([Fraction(size * weight, sum(weights)) for weight in weights])
    for step in range(first, first + 20):
        before, after = (np.array(Proportions(tuple(weights)).after(n, size), object) for n in (step, step + 1))
        assert sum(after - before) == size and max(abs(after - before - shares)) < 1
        assert max(abs(before - step * shares)) < 1.5


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=1, max_size=4),
    st.integers(1, 12), st.integers(12, 40), st.booleans(),
)  # fmt: skip
def test_no_source_repeats_until_it_is_used_up_whatever_the_epochs(parts, batch, length, drop_last):
    order = MixOrder(
        Mix([(Ids(size), weight) for size, weight in parts], length), Config(batch_size=batch, drop_last=drop_last)
    )
    steps = [order.batch(step).micro_batches[0].indices for step in range(25)]
    starts, total = np.cumsum([0, *(size for size, _ in parts)]), sum(weight for _, weight in parts)
    for (_, weight), start, stop in zip(parts, starts, starts[1:], strict=False):
        own = [step[(step >= start) & (step < stop)] for step in steps]
        assert all(abs(len(some) - len(step) * weight / total) < 1 for some, step in zip(own, steps, strict=True))
        assert_used_up_in_turn(np.concatenate(own).tolist(), range(start, stop))


def test_a_run_has_each_pass_in_a_new_order_and_logs_shares_and_passes(tmp_path):
    steps = seen(tmp_path, train=mix(length=30), epochs=4)
    assert [sum(sample >= 1000 for micro in micros for sample in micro) for _, micros in steps] == [2] * 20
    large = [sample for epoch in by_epoch(steps) for sample in epoch if sample < 1000]
    assert_used_up_in_turn(large, range(20))
    assert len({tuple(large[at : at + 20]) for at in range(0, 80, 20)} - {tuple(range(20))}) == 4
    log = (tmp_path / "train.log").read_text()
    assert "20 samples, a share of 66.7%, 4 passes" in log and "7 samples, a share of 33.3%, 5.71 passes" in log


def test_without_shuffle_each_source_is_read_in_order(tmp_path):
    samples = by_epoch(seen(tmp_path, train=mix(), epochs=1, shuffle=False))[0]
    assert [sample for sample in samples if sample < 1000] == list(range(18)), "two thirds of all 27"


def test_a_mix_has_equal_bits_on_any_processes_and_after_a_kill(tmp_path):
    def make():
        noisy = lockstep.Tensors(torch.arange(9), transform=lambda x: x + torch.randint(50, x.shape))
        return {"train": Mix([(noisy, 0.45), (list(torch.arange(30)), 0.55)], 26), "val": mix(length=11)}

    sources.assert_exact(tmp_path, make, drop_last=False)


def test_a_branch_with_other_weights_reads_on_in_each_source(tmp_path):
    first = seen(tmp_path / "a", train=mix(), steps=2)
    options = {"train": mix(1, 1), "batch_size": 4, "branch_from": tmp_path / "a"}
    later = seen(tmp_path / "b", steps=5, **options) + seen(tmp_path / "b", steps=8, **options)
    assert [sum(sample >= 1000 for micro in micros for sample in micro) for _, micros in later] == [2] * 6
    samples = [sample for epoch in by_epoch(first + later) for sample in epoch]
    assert sorted(sample for sample in samples if sample < 1000) == list(range(20))
    assert_used_up_in_turn([sample for sample in samples if sample >= 1000], range(1000, 1007))


def test_a_branch_that_changes_nothing_has_the_parent_s_bits(tmp_path):
    options = job(train=mix(0.37, 0.63), steps=12, keep_every=5, drop_last=False)
    parent = toys.trainer(tmp_path / "a", **options).fit()
    branch = toys.trainer(tmp_path / "b", branch_from=f"{tmp_path}/a@5", **options).fit()
    assert branch["weights_sha256"] == parent["weights_sha256"]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (mix(1, 1), r"the Mix had the weights \[2, 1\] and now has \[1, 1\]"),
        (mix(length=12), "the Mix had the length 27 and now has 12"),
        (Mix([(Ids(20), 2), (Ids(7, first=2000), 1)]), "the train data has other content"),
    ],
)
def test_a_changed_mix_is_noticed_on_a_resume(tmp_path, changed, message):
    toys.trainer(tmp_path, **job(train=mix(), steps=2)).fit()
    assert toys.trainer(tmp_path, **job(train=mix(0.5, 0.25))).step == 2
    with pytest.raises(InputError, match=message):
        toys.trainer(tmp_path, **job(train=changed))


def test_indexed_it_is_one_fixed_draw_in_proportion():
    samples = list(mix(length=30))
    assert samples == list(mix(length=30)) and sorted(own for own in samples if own < 1000) == list(range(20))
    assert_used_up_in_turn([own for own in samples if own >= 1000], range(1000, 1007))


def test_a_mix_within_a_mix_shares_its_weight_out(tmp_path):
    steps = seen(tmp_path, train=Mix([(mix(), 1), (Subset(Ids(9, first=2000), [3, 4]), 1)]), steps=8)
    counts = [Counter(sample // 1000 for micro in micros for sample in micro) for _, micros in steps]
    assert counts == [{0: 2, 1: 1, 2: 3}] * 8


def test_an_error_names_the_source_and_its_own_index(tmp_path):
    class InBatches(torch.utils.data.Dataset):
        def __len__(self):
            return 100

        def __getitems__(self, indices):
            return [1 // (index - 57) for index in indices]

    with pytest.raises(ZeroDivisionError, match="sample 57 of Mix source 1"):
        toys.trainer(tmp_path, **job(train=Mix([(Ids(9), 1), (InBatches(), 99)]))).fit()


@pytest.mark.parametrize(
    "data", [lambda: {"train": Subset(mix(), range(12))}, lambda: {"train": mix(), "sampler": range(12)}]
)
def test_a_mix_that_would_repeat_one_draw_in_every_epoch_is_refused(tmp_path, data):
    with pytest.raises(InputError, match="Mix would be read by index"):
        toys.trainer(tmp_path / "run", **job(**data()))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[(Ids(3), 1), (Ids(3), 0)]], "Source 1 of the Mix has the weight 0. Give a number above 0"),
        ([[(Ids(3), -1.0)]], "weight -1.0"),
        ([[(Ids(3), float("nan"))]], "weight nan"),
        ([[(Ids(3), 1), ([], 1)]], "source 1 dataset is empty"),
        ([[(sources.Counting(3), 1)]], "iterable dataset"),
        ([[Ids(3), Ids(3)]], "pairs"),
        ([[]], "pairs"),
        ([[(Ids(3), 1)], 0], "length of a Mix is 0"),
    ],
)
def test_a_bad_mix_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        Mix(*arguments)

"""An order that is never built whole."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import sources
from support.sources import Ids
from torch.utils.data import Subset

import lockstep
from lockstep.data.conventions import Conventions
from lockstep.data.order import Order, Place, evaluation_share, permute
from lockstep.data.seeds import derive

keys = st.integers(0, 2**63 - 1)


@given(st.integers(1, 5000), keys)
def test_the_keyed_order_is_a_permutation(length, key):
    assert sorted(permute(np.arange(length), length, key)) == list(range(length))


@given(st.integers(10**5, 2**62), keys, st.floats(0, 1))
def test_a_stretch_of_a_huge_order_is_in_range_and_has_no_repeats(length, key, where):
    values = permute(min(int(where * length), length - 2000) + np.arange(2000), length, key)
    assert len(set(values)) == 2000 and values.min() >= 0 and values.max() < length


def surprises(order):
    """For each of a few statistics, its distance from what chance gives, in standard deviations."""
    n, positions = len(order), np.arange(len(order))
    table = np.histogram2d(positions, order, 16)[0]
    pairs = np.histogram2d(order[:-1], order[1:], 16)[0]
    low_bits = np.histogram2d(positions % 16, order % 16, 16)[0]
    return [
        np.corrcoef(positions, order)[0, 1] * math.sqrt(n),
        *(np.corrcoef(order[:-lag], order[lag:])[0, 1] * math.sqrt(n) for lag in (1, 2, math.isqrt(n) + 1)),
        ((np.diff(order) > 0).sum() - (n - 1) / 2) / math.sqrt((n + 1) / 12),
        *((stats.chi2_contingency(own).statistic - 225) / math.sqrt(450) for own in (table, pairs, low_bits)),
        (len(np.unique(np.diff(order) % n)) - n * (1 - 1 / math.e)) / math.sqrt(0.097 * n),
    ]


@given(st.integers(5000, 40_000), st.integers(0, 2**32 - 1))
def test_it_passes_the_tests_of_mixing_that_numpy_s_does(length, key):
    for order in (np.random.RandomState(key).permutation(length), permute(np.arange(length), length, key)):
        assert np.abs(surprises(order)).max() < 5


def test_those_tests_fail_an_order_that_only_looks_mixed():
    assert np.abs(surprises(np.arange(10_007) * 6187 % 10_007)).max() > 5


def test_all_orders_of_a_tiny_set_are_equally_likely():
    orders = permute(np.tile(np.arange(4), 12_000), 4, np.repeat(np.arange(12_000), 4)).reshape(-1, 4)
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > 0.001


def test_the_keyed_order_never_changes():
    order = Order(10**9, 4, 4, seed=7)
    assert order.batch(10**8).micro_batches[0].indices.tolist() == [565870634, 115248181, 685747424, 706890310]


@given(st.integers(70_000, 200_000), st.integers(3000, 80_000), st.integers(0, 60_000), st.booleans())
def test_its_pieces_join_up_from_any_place(length, batch, start, shuffle):
    order = Order(length, batch, batch, drop_last=False, shuffle=shuffle, origin=Place(0, 0, start), most_held=0)
    read = np.concatenate([order.batch(step).micro_batches[0].indices for step in range(order.steps_until(1))])
    positions = np.arange(start, length)
    assert np.array_equal(read, permute(positions, length, derive(0, "order", 0)) if shuffle else positions)


def test_an_evaluation_s_pieces_join_up():
    work = [micro for rank in range(3) for micro in evaluation_share(200_001, 7000, 0, 3, rank, group=2)]
    assert np.array_equal(np.concatenate([micro.indices for micro in work]), np.arange(200_001))


@pytest.mark.parametrize("length", [2**24, 2**24 + 1])
def test_only_a_new_run_of_more_than_2_to_the_24_samples_gets_it(tmp_path, monkeypatch, length):
    def first_samples(name):
        return sources.seen(tmp_path / name, train=Ids(length), steps=1)[0][1][0]

    as_released = np.random.RandomState(divmod(derive(0, "order", 0), 2**32)).permutation(length)[:2].tolist()
    assert (first_samples("new") == as_released) == (length == 2**24)
    monkeypatch.setattr(Conventions.__new__, "__defaults__", tuple(Conventions(order=1)))
    assert first_samples("old") == as_released


def test_a_trillion_samples_take_little_memory(tmp_path):
    sources.seen(tmp_path / "imports", train=Ids(100), steps=1)
    tracemalloc.start()
    train = Subset(Ids(10**12), range(10**6, 10**12))
    samples = sources.by_epoch(sources.seen(tmp_path / "run", train=train, steps=3))[0]
    last = evaluation_share(10**12, 8, 0, 3, 2)[-1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6 and min(samples) >= 10**6 and last.indices[-1] == 10**12 - 1


def test_a_large_set_has_equal_bits_on_any_processes_and_after_a_kill(tmp_path):
    sources.assert_exact(tmp_path, lambda: {"train": Ids(10**9)})


def test_large_tensors_give_the_rows_that_the_order_names(tmp_path):
    rows = lockstep.Tensors(torch.arange(2**24 + 10, dtype=torch.int32), transform=lambda x: x, fingerprint="rows")
    expected = sources.by_epoch(sources.seen(tmp_path / "ids", train=Ids(2**24 + 5, first=5), steps=3))
    assert (
        sources.by_epoch(sources.seen(tmp_path / "rows", train=Subset(rows, range(5, len(rows))), steps=3)) == expected
    )

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep.data import seeds
from lockstep.data.order import Order, evaluation_share, share
from lockstep.parallel import tree

counts, rank_counts = st.integers(1, 70), st.integers(1, 20)


def epoch_ids(order, epoch):
    steps = range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
    return [int(i) for done in steps for micro in order.batch(done).micro_batches for i in micro.indices]


@given(st.integers(1, 200), st.integers(1, 6), st.integers(1, 5), st.integers(0, 2**40), st.booleans())
def test_an_epoch_has_each_sample_once(length, micro, per_step, seed, drop_last):
    ids = epoch_ids(Order(length, micro * per_step, micro, seed, drop_last), 0)
    assert len(ids) == len(set(ids)) == (length - length % (micro * per_step) if drop_last else length)


def test_the_order_does_not_depend_on_the_micro_batch_size():
    assert epoch_ids(Order(50, 10, 2), 3) == epoch_ids(Order(50, 10, 5), 3)


def test_seeds_that_differ_only_above_32_bits_give_other_draws():
    def draw(seed):
        seeds.reseed(Order(8, 4, 2, seed).batch(0).micro_batches[0].seed)
        return torch.rand(4).tolist(), np.random.rand()

    assert draw(1) == draw(1) != draw(1 + 2**32)


def test_each_micro_batch_has_its_own_seed():
    order = Order(64, 8, 2)
    training = [micro.seed for step in range(50) for micro in order.batch(step).micro_batches]
    evaluation = [micro.seed for micro in evaluation_share(64, 2, 0, 1, 0)]
    assert len({*training, *evaluation}) == 200 + 32


@given(counts, rank_counts)
def test_ranks_share_micro_batches_evenly_and_in_order(count, ranks):
    shares = [share(count, ranks, rank) for rank in range(ranks)]
    assert [number for own in shares for number in own] == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    assert shares[0][0] == 0


@given(st.integers(1, 100), st.integers(1, 9), rank_counts)
def test_evaluation_is_never_padded(length, size, ranks):
    work = [micro for rank in range(ranks) for micro in evaluation_share(length, size, 0, ranks, rank)]
    assert [index for micro in work for index in micro.indices] == list(range(length))


def bracketed(numbers):
    middle = (len(numbers) + 1) // 2
    return numbers[0] if len(numbers) == 1 else (bracketed(numbers[:middle]), bracketed(numbers[middle:]))


@given(counts, rank_counts)
def test_the_sum_has_the_same_brackets_on_any_number_of_ranks(count, ranks):
    known = {node: bracketed(list(node)) for own in tree.subtrees_by_rank(count, ranks) for node in own}
    assert tree.fold(range(count), known, lambda a, b: (a, b)) == bracketed(list(range(count)))


@given(counts, rank_counts)
def test_a_stack_that_merges_siblings_gives_each_rank_its_subtrees(count, ranks):
    for rank in range(ranks):
        stack = {}
        for number, place in zip(share(count, ranks, rank), tree.positions_of_rank(count, ranks, rank), strict=True):
            stack[place.level] = (stack[place.level], number) if place.adds else number
            for level in place.merged:
                stack[level - 1] = (stack[level - 1], stack.pop(level))
        assert list(stack.values()) == [bracketed(list(node)) for node in tree.subtrees_by_rank(count, ranks)[rank]]


@given(st.integers(1, 5000), rank_counts)
def test_a_rank_holds_only_logarithmically_many_sums(count, ranks):
    assert max(map(len, tree.subtrees_by_rank(count, ranks))) <= 2 * count.bit_length()


@pytest.mark.parametrize(("count", "ranks"), [(2, 2), (7, 2), (3, 3), (12, 4), (64, 8)])
def test_ranks_that_divide_the_tree_send_one_sum_each(count, ranks):
    assert [len(own) for own in tree.subtrees_by_rank(count, ranks)] == [1] * ranks

"""The exchange's plan, run on symbols: every rank must end with the tree's brackets, for few bytes between nodes."""

import itertools
from collections import defaultdict, deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.parallel import tree
from lockstep.parallel.exact import buckets
from lockstep.parallel.exact.routes import INBOX, route


def bracketed(numbers):
    middle = (len(numbers) + 1) // 2
    # A set, as a + b is b + a.
    return numbers[0] if len(numbers) == 1 else frozenset((bracketed(numbers[:middle]), bracketed(numbers[middle:])))


def cells(place):
    return [(place.level, position) for position in place.span]


@given(st.integers(1, 40), st.lists(st.sampled_from("abcd"), min_size=1, max_size=10), st.integers(1, 30))
def test_any_ranks_on_any_nodes_end_with_the_brackets_of_the_tree(count, hosts, length):
    routes = [route(count, tuple(hosts), rank, length) for rank in range(len(hosts))]
    memories = [
        {(level, at): (at, bracketed(list(subtree))) for level, subtree in enumerate(own) for at in range(length)}
        for own in tree.subtrees_by_rank(count, len(hosts))
    ]
    for stages in zip(*(own.stages for own in routes), strict=True):
        wires = defaultdict(deque)
        for rank, stage in enumerate(stages):
            for place, peer in stage.sends:
                wires[rank, peer].append([memories[rank][cell] for cell in cells(place)])
        for rank, (stage, memory) in enumerate(zip(stages, memories, strict=True)):
            filled = [cell for place, _ in stage.receives for cell in cells(place)]
            sent = {cell for place, _ in stage.sends for cell in cells(place)}
            assert len(set(filled) - sent) == len(filled)  # they all run at once
            for place, peer in stage.receives:
                memory.update(zip(cells(place), wires[peer, rank].popleft(), strict=True))
            for target, source in stage.adds:
                for ours, theirs in zip(cells(target), cells(source), strict=True):
                    assert memory[ours][0] == memory[theirs][0]
                    memory[ours] = memory[ours][0], frozenset((memory[ours][1], memory[theirs][1]))
            for target, source in stage.copies:
                memory.update(zip(cells(target), [memory[cell] for cell in cells(source)], strict=True))
        assert not any(wires.values())
    for own, memory in zip(routes, memories, strict=True):
        assert [memory[0, at] for at in range(length)] == [(at, bracketed(list(range(count)))) for at in range(length)]
        assert all(position < own.inbox for level, position in memory if level == INBOX)


def traffic(count, nodes, each):
    """In gradients: the most that leaves a node, that a rank sends, and that an inbox holds."""
    hosts = tuple(str(node) for node in range(nodes) for _ in range(each))
    length, leaving, sent, inbox = len(hosts), defaultdict(int), defaultdict(int), 0
    for rank, host in enumerate(hosts):
        own = route(count, hosts, rank, length)
        inbox = max(inbox, own.inbox)
        for place, peer in (send for stage in own.stages for send in stage.sends):
            sent[rank] += len(place.span)
            leaving[host] += len(place.span) * (hosts[peer] != host)
    return max(leaving.values()) / length, max(sent.values()) / length, inbox / length


def ring(ranks):
    return 2 * (ranks - 1) / ranks


@pytest.mark.parametrize(("nodes", "rounds"), [(2, 1), (2, 3), (3, 1), (4, 1), (4, 5), (8, 1), (8, 2)])
def test_nodes_that_divide_the_tree_send_no_more_than_a_ring(nodes, rounds):
    for each in range(1, 9):
        count, ranks = nodes * each * rounds, nodes * each
        if nodes == 3 and each > 1:
            continue  # halving never gives thirds of more than three
        leaving, _, inbox = traffic(count, nodes, each)
        assert leaving == pytest.approx(ring(nodes)) and leaving <= ring(ranks) and inbox <= 3


@pytest.mark.parametrize(("nodes", "each"), list(itertools.product((1, 2, 4, 8), (2, 4, 8))))
def test_a_rank_with_one_subtree_sends_what_it_would_in_a_ring(nodes, each):
    assert traffic(2 * nodes * each, nodes, each)[1] == pytest.approx(ring(nodes * each))


def test_a_bucket_goes_once_its_parameters_and_the_buckets_before_it_are_done():
    #       the head      0            1              2              3
    parts = [range(2), range(2, 8), range(8, 31), range(31, 35), range(35, 40)]
    own = buckets.Buckets(parts, length=40, each=10)
    assert [own.finish([number]) for number in (2, 3, 1, 0)] == [[], [], [3, 2, 1], []] and own.rest() == [0]
    own.sort([5, 0, 0, 9])
    assert [own.finish([number]) for number in (1, 2, 0)] == [[2, 1], [], []] and own.rest() == [3, 0]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_7b_model_s_bucket_is_small_and_a_tiny_model_has_one(device):
    assert buckets.bucket_length(7 * 10**9, 4, device, 512) * 4 < 130 * 2**20
    assert buckets.bucket_length(512_000, 4, device, 512) == 512_000

"""Putting other tensors into what a graph has returned."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep import pytree

Pair = namedtuple("Pair", "first second")


@dataclass
class Box:
    first: object
    second: object


def build(shape, numbers):
    """`shape` is a leaf, or a container's kind and its two children. The leaf "tensor" takes the next number."""
    if not isinstance(shape, tuple):
        return torch.tensor(next(numbers)) if shape == "tensor" else shape
    kind, children = shape[0], [build(child, numbers) for child in shape[1:]]
    if kind in (Pair, Box):
        return kind(*children)
    return kind(zip("ba", children, strict=True)) if issubclass(kind, dict) else kind(children)


KINDS = st.sampled_from([tuple, list, dict, OrderedDict, Pair, Box])


@given(st.recursive(st.sampled_from(["tensor", None, b"\x01", 2.0]), lambda child: st.tuples(KINDS, child, child)))
def test_a_rebuilt_value_is_the_one_that_would_have_been_built_from_the_new_tensors(shape):
    rebuild = pytree.rebuilder(build(shape, iter(range(1000))))
    for first in (1000, 2000):
        numbers = range(first, first + 1000)
        assert repr(rebuild(map(torch.tensor, numbers))) == repr(build(shape, iter(numbers)))

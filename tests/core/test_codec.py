import json
import random
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep import InputError
from lockstep.run import codec
from lockstep.run.tensors import weights

keys = st.one_of(st.text(max_size=3), st.just("$"), st.integers(), st.tuples(st.integers()))
plain = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(), st.frozensets(st.booleans())
)
nested = st.recursive(plain, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner))


def through_json(value):
    tensors = {}
    text = json.dumps(codec.encode(value, tensors), allow_nan=False)
    return codec.decode(json.loads(text), lambda entry: tensors[entry["key"]])


@given(nested)
def test_plain_state_comes_back_with_its_types(value):
    assert repr(through_json(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        Counter({3: 1}),
        defaultdict(list, a=[1]),
        OrderedDict(a=torch.arange(3)),
        deque([1.5], maxlen=4),
        {"a/b": torch.ones(1), "a": {"b": torch.zeros(1)}},
        np.arange(6, dtype=np.int16).reshape(2, 3).T,
        np.float64(0.1),
        np.zeros((0, 2)),
        Path("a b"),
        random.Random(0).getstate(),
        np.random.default_rng(0).bit_generator.state,
    ],
)
def test_state_that_training_code_keeps_comes_back(value):
    assert repr(through_json(value)) == repr(value)


def test_an_arbitrary_object_is_refused_by_its_place():
    with pytest.raises(InputError, match="state/a/0 is a object"):
        codec.encode({"a": [object()]}, {})


def test_the_hash_sees_names_shapes_and_signs_but_not_layout():
    grid = torch.arange(6.0).view(2, 3)
    variants = [{"a": grid}, {"b": grid}, {"a": grid.view(3, 2)}, {"a": torch.where(grid == 0, -0.0, grid)}]
    assert len({weights.sha256(variant) for variant in variants}) == 4
    assert weights.sha256({"a": grid.T.contiguous().T}) == weights.sha256({"a": grid})

"""The checksums of each step's gradient and weights."""

import hashlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import toys
from torch import nn

import lockstep
from lockstep.compute.checksum import StepChecksums
from lockstep.run.reader import read_checksums

ROW = 65344
FACTORS = np.frombuffer(hashlib.shake_128(b"lockstep").digest(8 * ROW), "<i8") | 1
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.complex64]


def of_weights(tensors, on_host=True):
    result = StepChecksums(tensors, [], torch.device("cpu"), on_host).finish()
    return int(result[1])


def by_definition(tensors):
    """As docs/run-folder.md has it."""
    parts = []
    for tensor in tensors:
        reals = torch.view_as_real(tensor).flatten() if tensor.is_complex() else tensor.flatten()
        padded = torch.cat([reals, reals.new_zeros(-len(reals) % 64)])
        parts.append(padded.view(torch.int16 if reals.itemsize == 2 else torch.int32).numpy().astype(np.int64))
    words = np.concatenate(parts)
    row = np.pad(words, (0, -len(words) % ROW)).reshape(-1, ROW).sum(0).astype(np.int32)
    return int((row * FACTORS).sum())


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from([0, 1, 65, ROW - 1, ROW, 9 * ROW + 7]), st.sampled_from(DTYPES)), min_size=1))
def test_the_cpu_and_the_gpu_code_both_follow_the_definition(kinds):
    torch.manual_seed(0)
    tensors = [torch.randn(length, dtype=dtype) for length, dtype in kinds[:4]]
    assert of_weights(tensors, on_host=True) == of_weights(tensors, on_host=False) == by_definition(tensors)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 3 * ROW - 1), st.integers(1, ROW - 1), st.integers(0, 31))
def test_a_flipped_bit_two_flipped_signs_and_two_swapped_values_all_show(place, distance, bit):
    values = torch.randn(4 * ROW, generator=torch.Generator().manual_seed(0))
    pair = [place, place + distance]
    flipped, negated, swapped = values.clone(), values.clone(), values.clone()
    flipped.numpy().view(np.uint32)[place] ^= 1 << bit
    negated[pair] *= -1
    swapped[pair] = values[pair[::-1]]
    assert len({of_weights(each.split(100_000)) for each in (values, flipped, negated, swapped)}) == 4


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.sampled_from([64, 8 * ROW, 25 * ROW + 64]), st.sampled_from([torch.float32, torch.float64]), st.floats(0, 1))
def test_the_pass_that_reads_a_flat_gradient_also_finds_a_nan_anywhere(length, dtype, place):
    vector = torch.ones(length, dtype=dtype)
    checksums = StepChecksums([vector], [], torch.device("cpu"), on_host=True)
    assert checksums.read_gradient([vector], b"\x01", vector) == length
    assert checksums.finish()[0] == by_definition([vector])
    vector[round(place * (length - 1))] = torch.nan
    assert np.isnan(checksums.read_gradient([vector], b"\x01", vector))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_parameter_is_followed_when_it_changes_or_moves(transposed):
    weight = nn.Parameter(torch.randn(5, 7).T if transposed else torch.randn(7, 5))
    checksums = StepChecksums([weight], [], torch.device("cpu"), on_host=True)
    for change in (lambda: None, lambda: weight.data.add_(1), lambda: setattr(weight, "data", weight.data * 2)):
        change()
        assert checksums.finish()[1] == by_definition([weight.detach()])


class Awkward(nn.Module):
    """Rows that three ranks cannot share evenly, more than one row of the checksum, and weights of every kind."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(36, 301), nn.BatchNorm1d(301), nn.Linear(301, 257), nn.Linear(257, 3)])
        self.unused = nn.Linear(2, 2)
        self.frozen = nn.Parameter(torch.randn(3), requires_grad=False)
        self.transposed = nn.Parameter(torch.randn(2, 3).T)

    def forward(self, x):
        x = x.flatten(1)
        for layer in self.layers:
            x = layer(x).tanh()
        return x + self.frozen + self.transposed.sum(1)


def test_the_checksums_are_the_same_with_any_sharding_and_across_resumes(tmp_path):
    job = {"model": Awkward, "val": None}
    toys.fit(tmp_path / "one", steps=6, **job)
    toys.fit(tmp_path / "many", 3, steps=2, strategy="fsdp", **job)
    toys.fit(tmp_path / "many", 3, steps=4, shard_optimizer=True, **job)
    toys.fit(tmp_path / "many", 2, steps=6, **job)
    checksums = read_checksums(tmp_path / "one")
    assert read_checksums(tmp_path / "many") == checksums
    assert len({value for pair in checksums.values() for value in pair}) == 12


def test_the_recorded_checksums_are_those_of_a_plain_loop_s_gradient_and_weights(tmp_path):
    x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])

    def model():
        layer = nn.Linear(2, 1, bias=False)
        nn.init.zeros_(layer.weight)
        return layer

    job = {"model": model, "step": lambda model, batch: {"loss": model(batch[0])[:, 0]}, "optimizer": toys.plain_sgd}
    toys.fit(tmp_path, steps=3, skip_steps=(2,), batch_size=2, train=lockstep.Tensors(x), val=None, **job)
    gradient = x.mean(0)
    rows = [f"{by_definition([values]) % 2**64:016x}" for values in (gradient, -gradient, -2 * gradient)]
    assert read_checksums(tmp_path) == {1: (rows[0], rows[1]), 3: (rows[0], rows[2])}

"""State is put back into the same tensors and containers, since CUDA graphs and the user's objects hold those."""

import copy

import pytest
import torch
from torch import nn

from lockstep.compute.attributes import Attributes
from lockstep.compute.snapshot import ModelSnapshot, Snapshot


def test_tensors_and_containers_are_restored_in_place_even_after_an_error():
    weight, table = nn.Parameter(torch.ones(3)), {"step": 1}
    address = weight.data_ptr()
    with pytest.raises(KeyError), Snapshot([weight], [table]):
        weight.data.mul_(5)
        table.update(step=2, more=3)
        raise KeyError
    assert (weight.tolist(), weight.data_ptr(), table) == ([1, 1, 1], address, {"step": 1})


def in_inference_mode(model):
    with torch.inference_mode():
        model[0].weight.mul_(2)


CHANGES = {
    "a forward pass": (lambda model: model(torch.randn(4, 2)), []),
    "a weight in place": (lambda model: model[0].weight.data.mul_(2), ["0.weight"]),
    "a weight in inference mode": (in_inference_mode, ["0.weight"]),
    "a weight's data": (lambda model: setattr(model[0].bias, "data", torch.ones(3)), ["0.bias"]),
    "a resized buffer": (lambda model: model[1].running_mean.resize_(9).fill_(1), []),
    "a replaced buffer": (lambda model: setattr(model[1], "running_var", torch.zeros(3)), []),
    "attributes": (lambda model: (model.seen.append(2), model.scale.add_(1), setattr(model, "new", 1)), []),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_model_is_put_back_whatever_is_done_to_it(name):
    change, written = CHANGES[name]
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    model.seen, model.scale = [1], torch.ones(2)
    before, held = copy.deepcopy(model.state_dict()), list(model.state_dict(keep_vars=True).values())
    snapshot = ModelSnapshot(model, Attributes(model))
    with snapshot.watching():
        change(model)
        found = set(snapshot.written_parameters())
    assert [key for key, parameter in model.named_parameters() if parameter in found] == written
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(old is new for old, new in zip(held, model.state_dict(keep_vars=True).values(), strict=True))
    assert (model.seen, model.scale.tolist(), hasattr(model, "new")) == ([1], [1, 1], False)

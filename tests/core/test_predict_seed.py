"""predict(seed=): other draws for each seed, and the same ones on any number of processes."""

import random

import numpy as np
import pytest
import torch
from support import toys

import lockstep


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index, random.random()


def draw(model, batch):
    return torch.stack([batch[0], batch[1], torch.rand(len(batch[0])), torch.tensor(np.random.rand(len(batch[0])))], 1)


def draws(trainer):
    return torch.stack([trainer.predict(Noise(), draw, seed=seed) for seed in (None, 0, 1, -1, 2**70, np.int64(1))])


def test_each_seed_has_its_own_draws_on_any_number_of_processes_and_training_keeps_its_bits(tmp_path):
    def main():
        trainer = toys.trainer(tmp_path / "a", steps=4)
        (result,) = [draws(trainer) for progress in trainer.steps() if progress.step == 2]
        return result

    on_three = lockstep.launch(main, 3)
    toys.fit(tmp_path / "b", steps=4)
    assert toys.outcome(tmp_path / "a") == toys.outcome(tmp_path / "b")
    assert torch.equal(on_three, draws(toys.trainer(tmp_path / "a", steps=4)))
    assert torch.equal(on_three[2], on_three[5])
    assert on_three[:, :, 0].tolist() == [list(range(7))] * 6
    assert on_three[:5, :, 1:].unique().numel() == 5 * 7 * 3, "no draw comes twice"
    assert not (on_three == draws(toys.trainer(tmp_path / "c", seed=1)))[:, :, 1:].any()


def test_a_seed_that_is_no_whole_number_or_that_differs_between_ranks_is_refused(tmp_path):
    with pytest.raises(lockstep.InputError, match=r"seed is 0\.5"):
        toys.trainer(tmp_path).predict(Noise(), draw, seed=0.5)

    def main():
        trainer = toys.trainer(tmp_path)
        trainer.predict(Noise(), draw, seed=trainer.rank)

    with pytest.raises(lockstep.InputError, match="different seeds"):
        lockstep.launch(main, 2, reraise=True)

"""A small training job in which a test can make something happen on one rank, at one step."""

import time

import torch

import lockstep
from lockstep.cluster import world


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return torch.full((4,), index / 48) + torch.randn(4)


def trainer(action=None, *, rank=1, at=3, always=False, in_backward=False, **settings):
    """`action` runs on `rank` inside step `at`, counted from 1; with `always`, in every later step too."""

    def step(model, batch, step_number):
        output = model(batch)
        due = step_number + 1 >= at if always else step_number + 1 == at
        if action and due and model.training and world.current().rank == rank:
            if in_backward:
                output.register_hook(lambda gradient: action())
            else:
                action()
        return {"loss": output.square().sum(1)}

    usual = {"run_dir": "run", "steps": 12, "batch_size": 12, "micro_batch_size": 4, "trackers": (), "device": "cpu"}
    return lockstep.Trainer(
        lockstep.Config(**usual | settings),
        model=lambda: torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(4, 2)),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9),
        step=step,
        train=Samples(),
    )


def sleep_for_ever():
    time.sleep(1_000_000)  # the line to name


def crash():
    raise ArithmeticError("rank one's " + "own fault")

"""Small regression jobs, and the plain PyTorch loops that give their expected values."""

import os
import signal
import time

import torch
from support.jobs import fork
from torch import nn

import lockstep

X = torch.randn(48, 5, generator=torch.Generator().manual_seed(1))
Y = X @ torch.arange(1.0, 6.0) / 5
DATA = lockstep.Tensors(X, Y)


def network():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))


def step(model, batch):
    return {"loss": (model(batch[0])[:, 0] - batch[1]) ** 2}


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)


def job(**options):
    """Options for `toys.trainer`: 4 steps an epoch, each of 3 micro-batches, in dataset order."""
    parts = {"model": network, "step": step, "optimizer": sgd, "train": DATA, "val": None}
    if "phases" in options:
        del parts["step"], parts["optimizer"]
    length = {} if "epochs" in options else {"steps": 8}
    return parts | {"batch_size": 12, "micro_batch_size": 4, "shuffle": False} | length | options


def batches(steps, size=12):
    for number in range(steps):
        start = number * size % len(X)
        yield X[start : start + size], Y[start : start + size]


def seeded(make=network):
    torch.manual_seed(0)
    return make()


def backward(model, batch, step=step):
    model.zero_grad()
    (loss := step(model, batch)["loss"].mean()).backward()
    return loss


def assert_close(run_dir, model, which="last"):
    torch.testing.assert_close(lockstep.Run(run_dir).weights(which), dict(model.state_dict()), atol=1e-5, rtol=0)


def killed_after(last, make_trainer, nproc=1):
    """Train in other processes, and kill -9 them all once the newest checkpoint before that step is on disk."""

    def main():
        trainer = make_trainer()
        every = trainer.config.checkpoint_every
        for progress in trainer.steps():
            if progress.step == last and trainer.is_leader:
                newest = trainer.config.run_dir / f"checkpoints/step-{(last - 1) // every * every:08}"
                while not newest.exists():
                    time.sleep(0.002)
                os.killpg(0, signal.SIGKILL)

    process = fork(lambda: (os.setsid(), lockstep.launch(main, nproc)))
    process.join()
    assert process.exitcode == -signal.SIGKILL

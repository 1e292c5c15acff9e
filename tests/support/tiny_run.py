"""A user's training script: 8 steps an epoch. Tests call `train`, or run the file with its arguments as JSON."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import lockstep
from lockstep.cluster import world

ANSWERS = {"sync_batchnorm": False, "scheduler_interval": "epoch"}
DEFAULTS = {"batch_size": 12, "micro_batch_size": 2, "checkpoint_every": 5, "log_every": 3, "trackers": ()}
DEFAULTS |= {"device": "cpu"}  # the tests fork, which a process that has used a GPU cannot


def command(**arguments):
    return [sys.executable, __file__, json.dumps(arguments, default=str)]


class Points(torch.utils.data.Dataset):
    """Not a dataset of tensors, so its fingerprint sees only a few samples, and not number 40."""

    def __init__(self, count, changed=None):
        self.x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
        self.changed = changed

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index] + torch.tensor([1e-3 * (index == self.changed), 0, 0, 0])
        return x, (x.sum() > 0).long()


def network():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, nn.BatchNorm1d(4), nn.Tanh(), second, nn.Dropout(0.2), nn.Linear(4, 2))


def step(model, batch):
    logits = model(batch[0])
    loss = nn.functional.cross_entropy(logits, batch[1], reduction="none")
    return {"loss": loss, "accuracy": logits.argmax(1) == batch[1]}


def train(run_dir, nproc=1, *, lr=0.01, changed=None, changed_val=None, kill_at=None, body=None, info=None, **settings):
    length = {} if settings.keys() & {"steps", "time_limit"} else {"epochs": 3}
    config = lockstep.Config(run_dir=run_dir, **DEFAULTS | ANSWERS | length | settings)

    def main():
        trainer = lockstep.Trainer(
            config,
            model=network,
            optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=lr),
            step=step,
            train=Points(96, changed),
            val=Points(20, changed_val),
            info=info,
        )
        pids = world.current().all_gather(os.getpid())
        for progress in trainer.steps():
            if body:
                body(trainer, progress)
            if progress.step == kill_at:
                _await_checkpoint(run_dir, kill_at - kill_at % config.checkpoint_every)
                if not trainer.is_leader:
                    signal.pause()
                for pid in reversed(pids):  # all at once, as a rank that survived would save
                    os.kill(pid, signal.SIGKILL)
        return trainer

    if kill_at is None:
        return main() if nproc == 1 else lockstep.launch(lambda: main().step, nproc=nproc)
    try:
        lockstep.launch(main, nproc=nproc)
    except SystemExit as stop:
        return stop.code
    raise AssertionError("the run was not killed")


def _await_checkpoint(run_dir, step):
    deadline = time.monotonic() + 120
    while step and not Path(run_dir, "checkpoints", f"step-{step:08}").exists() and time.monotonic() < deadline:
        time.sleep(0.01)


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    train(**arguments)
    Path(arguments["run_dir"], "after-training.txt").write_text("the script went on")

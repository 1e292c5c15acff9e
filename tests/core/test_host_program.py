"""Lockstep leaves the program around it as it was."""

import gc
import inspect
import os
import sys
import threading
from pathlib import Path

import pytest
import torch
from support import toys
from support.jobs import fork
from support.ranks import on_ranks

import lockstep


@pytest.mark.parametrize(
    "options", [{"batch_size": 0}, {"step": lambda model, batch: {}}, {"train": [torch.zeros(n) for n in range(9)]}]
)
def test_an_input_error_that_is_caught_leaves_no_hook_behind(tmp_path, monkeypatch, options):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    caught = False
    gc.disable()
    try:
        toys.trainer(tmp_path, **options).fit()
    except lockstep.InputError:
        caught = True
    finally:
        gc.enable()
    assert caught and sys.excepthook is sys.__excepthook__


def test_torch_s_switches_are_put_back_after_each_call(tmp_path):
    def main():
        def switches():
            return torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()

        torch.set_num_threads(3)
        trainer = toys.trainer(tmp_path, threads=2, steps=3)
        seen = [switches(), *(switches() for _ in trainer.steps()), switches()]
        for call in (trainer.fit, trainer.evaluate):
            call()
            seen.append(switches())
        return seen

    assert lockstep.launch(main, nproc=2) == [(3, False), *[(2, True)] * 3, *[(3, False)] * 3]


@pytest.mark.parametrize("on_device", [True, False])
def test_background_threads_start_no_openmp_threads_beside_the_training_s(tmp_path, on_device):
    def native_threads():
        return set(map(int, os.listdir("/proc/self/task"))) - {own.native_id for own in threading.enumerate()}

    def train():
        torch.set_num_threads(2)
        data = lockstep.Tensors(torch.ones(640, 4096), on_device=on_device)  # large enough for ops to be split up
        trainer = lockstep.Trainer(
            lockstep.Config(run_dir=tmp_path, steps=6, batch_size=32, threads=2, checkpoint_every=1, device="cpu"),
            model=lambda: torch.nn.Linear(4096, 64),
            optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.0),
            step=lambda model, batch: {"loss": model(batch[0]).mean(1)},
            train=data,
        )
        before = native_threads()
        assert [(len(native_threads()) - len(before), torch.get_num_threads()) for _ in trainer.steps()] == [(0, 2)] * 6

    process = fork(train)
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("strategy", ["exact", "ddp"])
def test_the_step_is_at_most_nine_of_lockstep_s_frames_below_fit(tmp_path, strategy):
    def main():
        depths = []

        def step(model, batch):
            frames = inspect.stack(0)
            below_fit = frames[: [frame.function for frame in frames].index("fit") + 1]
            depths.append(sum(Path(f.filename).is_relative_to(Path(lockstep.__file__).parent) for f in below_fit))
            return toys.classify(model, batch)

        toys.trainer(tmp_path, step=step, strategy=strategy, steps=2, eval_every=1).fit()
        return max(depths)

    assert max(on_ranks(main, 2)) <= 9

"""The memory of a whole run on a CPU, as the kernel counts it."""

import resource

import psutil
import torch
from support import plain, toys
from support.jobs import Job
from torch import nn

WIDTH, LAYERS = 512, 128  # 128 MiB


def test_eight_micro_batches_with_adam_and_saves_take_at_most_7_4_copies_of_the_weights(tmp_path):
    def fit(width):
        def model():
            return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(LAYERS)))

        def step(model, batch):
            return {"loss": sum(layer(batch[1].expand(width)).sum() for layer in model)}

        job = plain.job(model=model, step=step, optimizer=lambda model: torch.optim.Adam(model.parameters()), steps=2)
        toys.trainer(tmp_path / str(width), **job | {"batch_size": 8, "micro_batch_size": 1}).fit()

    def main():
        fit(2)  # loads the libraries
        before = psutil.Process().memory_info().rss
        fit(WIDTH)
        torch.save(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before, tmp_path / "peak")

    running = Job(main, tmp_path / "log")
    assert running.wait() == 0, running.output
    # The weights, Adam's two moments, three partial sums and the staging make 7. A whole gradient would make 8.
    assert 6 < torch.load(tmp_path / "peak") / (4 * LAYERS * WIDTH**2) <= 7.4

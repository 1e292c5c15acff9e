"""Each kind of order on the null runtime: what is captured, and whether the host waits."""

import null_cuda
import pytest
import torch
from support import plain, toys
from support.counting import counted_steps
from torch.utils import data

import lockstep
from lockstep.datasets import Buckets, Mix


class Pairs(data.IterableDataset):
    def __iter__(self):
        return zip(plain.X, plain.Y, strict=True)


SOURCES = {
    "sampler": {"sampler": data.WeightedRandomSampler(range(48), 96)},
    "buckets": {"batch_sampler": Buckets([1, 2] * 24, 4)},
    # A short last batch would have a graph of its own, which is captured in one of the counted steps.
    "mix": {"train": Mix([(plain.DATA, 2), (data.Subset(plain.DATA, range(5)), 1)]), "drop_last": True},
    "stream": {"train": Pairs(), "val": Pairs(), "collate": data.default_collate, "workers": 2, "eval_every": 12},
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_step_is_replayed_as_graphs_and_the_host_never_waits(null_gpu, tmp_path, name):
    def last_steps():
        job = plain.job(**SOURCES[name], device="cuda", graphs=True, steps=12, log_every=50)
        steps = counted_steps(toys.trainer(tmp_path, **job))
        return [steps[number].spent for number in (9, 10, 11)]

    outcome = null_gpu.call(last_steps)
    assert "eagerly" not in outcome.output
    assert {(step.replays, step.syncs) for step in outcome.value} == {(3 + 1, 0)}


def test_three_nccl_ranks_make_calls_that_pair_up_on_a_stream_of_pictures(null_gpu, tmp_path):
    pictures = type("Pictures", (Pairs,), {"__iter__": lambda self: zip(torch.ones(8, 1, 6, 6), [0] * 8, strict=True)})
    job = {"train": pictures(), "val": pictures(), "epochs": 2, "drop_last": False, "channels_last": True}
    outcome = null_gpu.call(lambda: toys.fit(tmp_path, 3, **job, device="cuda"), gpus=3)
    assert outcome.value["step"] == 4 and outcome.nccl and not null_cuda.unpaired(outcome.nccl)


def test_rows_that_the_body_changes_through_numpy_go_to_the_gpu_again(null_gpu, tmp_path):
    def uploads_by_epoch():
        labels = plain.Y.numpy().copy()
        trainer = toys.trainer(tmp_path, **plain.job(train=lockstep.Tensors(plain.X, labels), device="cuda", steps=12))
        feeds = []
        for progress in trainer.steps():
            if progress.step % 4 == 1:
                feeds.append(trainer._replica.feeds[trainer._arguments.train])
            labels[7] += progress.step == 8
        return [feed is not feeds[0] for feed in feeds]

    assert null_gpu.call(uploads_by_epoch).value == [False, False, True]

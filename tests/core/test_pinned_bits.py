"""The bits that releases have given. A change that fails here would alter users' results: never edit the values."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import pinned_jobs
from torch import nn

import lockstep
from lockstep.data import seeds
from lockstep.data.order import Order, evaluation_share
from lockstep.parallel import tree


def test_seeds_follow_from_their_keys():
    keys = [(0, "train", 0, 0), (7, "train", 1000, 3), (7, "update", 12), (2**40, "model"), (0, "eval", 2)]
    assert [seeds.derive(*key) for key in keys] == [
        5257463487963123035,
        1800720061266415431,
        3849724287908946212,
        3699722668210978582,
        2297892982044873757,
    ]


def test_a_shuffled_order_and_its_seeds():
    order = Order(length=10, batch_size=4, micro_batch_size=2, seed=7, drop_last=False)
    micros = [micro for step in range(6) for micro in order.batch(step).micro_batches]
    assert [micro.indices.tolist() for micro in micros] == [
        [7, 1],
        [8, 6],
        [4, 9],
        [3, 0],
        [5, 2],
        [6, 8],
        [1, 2],
        [5, 4],
        [3, 9],
        [7, 0],
    ]
    assert (micros[-1].seed, micros[-1].sample_seed) == (224465574993735135, 4176125730551982710)
    validation = evaluation_share(10, 4, seed=7, ranks=1, rank=0)[-1]
    assert (validation.seed, validation.sample_seed) == (946004433268582768, 6879621257388903494)


@pytest.mark.parametrize(
    ("count", "brackets"),
    [
        (3, "((0+1)+2)"),
        (5, "(((0+1)+2)+(3+4))"),
        (6, "(((0+1)+2)+((3+4)+5))"),
        (7, "(((0+1)+(2+3))+((4+5)+6))"),
        (11, "((((0+1)+2)+((3+4)+5))+(((6+7)+8)+(9+10)))"),
    ],
)
def test_the_brackets_of_the_sum(count, brackets):
    leaves = {range(number, number + 1): str(number) for number in range(count)}
    assert tree.fold(range(count), leaves, lambda a, b: f"({a}+{b})") == brackets


def coarse(tensor, step=2.0**-8):
    return (tensor / step).round() * step


class Samples(torch.utils.data.Dataset):
    """Each read draws from all three global generators."""

    def __len__(self):
        return 67

    def __getitem__(self, index):
        draws = [index % 7 / 4, random.random(), np.random.rand(), torch.rand(()).item()]
        return torch.tensor(draws, dtype=torch.float64)


def collate(samples):
    return torch.stack(samples) + torch.rand(1, dtype=torch.float64)


class Portable(nn.Module):
    """Dropout and BatchNorm, in arithmetic that no instruction set rounds in its own way.

    The forward pass is in float64, whose last bits vanish in the float32 gradients and statistics. The clipping norm
    is exact, because `scale` has gradients of few digits and `offset` has ones that are too small to count. Those keep
    all their digits, so the order of their sum shows.
    """

    def __init__(self):
        super().__init__()
        self.scale, self.offset = nn.Parameter(torch.rand(4)), nn.Parameter(torch.zeros(4))
        self.scale.register_hook(coarse)
        self.norm = nn.BatchNorm1d(4, affine=False)

    def forward(self, x):
        if self.training:
            x = x * (torch.rand(x.shape) < 0.75) / 0.75
            self.norm.num_batches_tracked += 1
        mean, variance = self.norm.running_mean.double(), self.norm.running_var.double()
        x = F.batch_norm(x, mean, variance, training=self.training)
        self.norm.running_mean.copy_(mean)
        self.norm.running_var.copy_(variance)
        return x * self.scale.double() + self.offset.double() * 2.0**-30


def optimizer(model):
    # Powers of two, so that a fused multiply-add rounds as a multiplication and an addition do.
    groups = [{"params": [model.scale]}, {"params": [model.offset], "lr": 2.0**57}]
    return torch.optim.SGD(groups, lr=0.125, momentum=0.5)


def fit(run_dir, steps, workers=0):
    config = lockstep.Config(
        run_dir=run_dir, seed=7, steps=steps, batch_size=28, micro_batch_size=4, drop_last=False,
        clip_grad_norm=0.5, ema=0.5, workers=workers, trackers=(), device="cpu", scheduler_interval="epoch",
        sync_batchnorm=False,
    )  # fmt: skip
    return lockstep.Trainer(
        config,
        model=Portable,
        optimizer=optimizer,
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        step=lambda model, x: {"loss": ((model(x) - x) ** 2).sum(1).float()},
        train=Samples(),
        val=Samples(),
        collate=collate,
    ).fit()


@pytest.mark.parametrize("launches", [[(9, 1, 0)], [(4, 3, 0), (9, 2, 1)]], ids=["unbroken", "resumed"])
def test_a_whole_run(tmp_path, launches):
    for steps, nproc, workers in launches:
        summary = lockstep.launch(partial(fit, tmp_path, steps, workers), nproc)
    assert summary["weights_sha256"] == "6d490435e4598c6189145b5e8400440684d4dcdc018609a636fef270c3f3b671"
    assert summary["metrics"]["val"] == {"loss": 0.8507606135820275, "count": 67}
    assert lockstep.Run(tmp_path).losses()[9] == 1.7922676774588497


FEATURE_BITS = {
    "phases": ("9a442e2f853d", "20e1dafa6c2e", "f0867441078a"),
    "batch_loss": ("cdc82b8bf0e1", "63c2b064662b", "c9723198c0d6"),
    "closure": ("0b8e32b5ef8d", "4515bec3dbc8", "b45902848d95"),
    "sync_batchnorm": ("ac8e30759657", "fed5d38e7af0", "239cab20c6fd"),
    "fp16": ("705d26da25fe", "ee240ffba8f2", "06dd74db7971"),
    "skips": ("c0bab4f53fd1", "5dba5fe810c7", "da3dd7f52cea"),
    "mix": ("d30bf2509734", "fd71ea72d450", "20b9a681ac71"),
    "sampler": ("fdb68c9fd36e", "99775d6d13fc", "4d029229ec14"),
    "batch_sampler": ("6f0f20c36d74", "bc223a9f3ade", "9b99889095da"),
    "stream": ("6324d712f620", "fd33fdb31556", "05dc3e86a983"),
}


@pytest.mark.parametrize("feature", FEATURE_BITS)
def test_a_new_run_with_each_feature(tmp_path, feature):
    pinned_jobs.trainer(tmp_path, **pinned_jobs.ANSWERS | pinned_jobs.FEATURES[feature]()).fit()
    assert pinned_jobs.bits(tmp_path) == FEATURE_BITS[feature]

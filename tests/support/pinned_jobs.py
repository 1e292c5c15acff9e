"""Jobs whose bits are pinned, and the scripts of the stored run folders. Never change what they compute.

Their arithmetic is the same on every CPU. The forward and backward passes are in float64, whose last bits vanish in
the float32 gradients and statistics. Rates and momenta are powers of two, so a fused multiply-add changes nothing.
"""

import hashlib
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import lockstep
from lockstep.datasets import Buckets, Mix


class Samples(torch.utils.data.Dataset):
    """Each read draws from all three global generators, and from one that the dataset keeps."""

    def __init__(self, length, shift=0.0):
        self.length = length
        self.shift = shift
        self.generator = np.random.default_rng()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        first = self.shift + index % 7 / 4 + self.generator.random()
        return torch.tensor([first, random.random(), np.random.rand(), torch.rand(()).item()], dtype=torch.float64)


class Stream(torch.utils.data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for number in range(41):
            draws = [number % 7 / 4 + self.epoch, random.random(), np.random.rand(), torch.rand(()).item()]
            yield torch.tensor(draws, dtype=torch.float64)


class Float64BatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        mean = self.running_mean.double()
        variance = self.running_var.double()
        x = F.batch_norm(x, mean, variance, self.weight.double(), self.bias.double(), self.training, 0.25, 2.0**-4)
        if self.training:
            self.running_mean.copy_(mean)
            self.running_var.copy_(variance)
        return x


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(4, 4) - 0.5)
        self.bias = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        if self.training:
            x = x * (torch.rand(x.shape) < 0.75) / 0.75
        return F.softsign(F.linear(x, self.weight.double(), self.bias.double()))


class Half(nn.Module):
    """Rounds its input and its gradient to the autocast type. A product with the identity is exact in any order."""

    def forward(self, x):
        return F.linear(x.float(), torch.eye(4)).double()


def network(*middle):
    return nn.Sequential(Layer(), *(part() for part in middle), Layer())


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.125, momentum=0.5)


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def squared_error(model, x):
    return {"loss": ((model(x) - x) ** 2).sum(1).float()}


def large_error(model, x):
    """Its gradient overflows in fp16 until the loss scale has fallen."""
    return {"loss": 32 * squared_error(model, x)["loss"]}


def weighted_error(model, x):
    mask = x > 0.5
    return {"loss": lockstep.Weighted(((model(x) - x) ** 2 * mask).sum().float(), mask.sum())}


def summed_error(model, x):
    return {"loss": ((model(x) - x) ** 2).sum().float() / 4}


def error_with_nan_in_step_6(model, x, step_number):
    return {"loss": squared_error(model, x)["loss"] * torch.where(step_number == 5, torch.nan, 1.0)}


def imitation(model, x):
    return {"loss": ((model[-1](x) - model[0](x).detach()) ** 2).sum(1).float()}


def phases(first=squared_error):
    return {
        "first": lockstep.Phase(first, lambda model: sgd(model[0]), halving),
        "second": lockstep.Phase(imitation, lambda model: sgd(model[-1]), every=2),
    }


def embed(model, x):
    return {"output": model(x), "input": x}


def contrast(model, outputs):
    logits = outputs["output"] @ outputs["input"].T
    return {"loss": F.cross_entropy(logits, torch.arange(len(logits))).float()}


class Extragradient(torch.optim.Optimizer):
    """Steps with the gradient of half a step ahead."""

    @torch.no_grad()
    def step(self, closure):
        (group,) = self.param_groups
        closure()
        before = [parameter.clone() for parameter in group["params"]]
        for parameter in group["params"]:
            parameter -= group["lr"] / 2 * parameter.grad
        closure()
        for parameter, value in zip(group["params"], before, strict=True):
            parameter.copy_(value - group["lr"] * parameter.grad)


def extragradient(model):
    return Extragradient(model.parameters(), {"lr": 0.125})


def mix():
    return Mix([(Samples(13), 0.7), (Samples(9, shift=2.0), 0.3)], length=41)


def sampler():
    return torch.utils.data.RandomSampler(range(41), replacement=True, num_samples=30, generator=torch.Generator())


def buckets():
    return Buckets([1 + index % 5 for index in range(41)], max_tokens=12)


def trainer(run_dir, **options):
    """The options are arguments of the Trainer or fields of its Config."""
    settings = {"seed": 7, "steps": 9, "batch_size": 12, "micro_batch_size": 4, "trackers": (), "device": "cpu"}
    settings |= {name: options.pop(name) for name in list(options) if hasattr(lockstep.Config, name)}
    arguments = {"model": network, "train": Samples(41), "val": Samples(10)}
    if "phases" not in options:
        arguments |= {"optimizer": sgd, "step": squared_error}
    return lockstep.Trainer(lockstep.Config(run_dir=run_dir, **settings), **arguments | options)


# New runs. They give every setting whose default a release may change.
ANSWERS = {"drop_last": False, "shuffle": True, "scheduler_interval": "epoch", "sync_batchnorm": False, "ema": 0.5}
FEATURES = {
    "phases": lambda: {"phases": phases(), "val_step": squared_error},
    "batch_loss": lambda: {"step": embed, "batch_loss": contrast},
    "closure": lambda: {"optimizer": extragradient, "scheduler": halving},
    "sync_batchnorm": lambda: {"model": lambda: network(lambda: Float64BatchNorm(4)), "sync_batchnorm": True},
    "fp16": lambda: {"model": lambda: network(Half, Layer), "step": large_error, "precision": "fp16"},
    "skips": lambda: {"step": error_with_nan_in_step_6, "on_nonfinite": "skip", "skip_steps": (2,)},
    "mix": lambda: {"train": mix()},
    "sampler": lambda: {"sampler": sampler()},
    "batch_sampler": lambda: {"batch_sampler": buckets(), "step": weighted_error},
    "stream": lambda: {"train": Stream(), "val": Stream()},
}


def classifier_with_old_habits():
    """In float64, so that the last bits of its moving average can be left out of the comparison."""
    model = nn.Sequential(Layer(), nn.BatchNorm1d(4, momentum=0.25), nn.Dropout(0.5), Layer()).double()
    model[2].eval()
    return model


def weighted_cross_entropy(model, x):
    """A scalar with class weights and ignored labels. The first label counts, so that no micro-batch gives NaN."""
    labels = (x[:, 1] * 4).long()
    labels[1:] = torch.where(x[1:, 2] < 0.4, -100, labels[1:])
    logits = model(x)
    loss = F.cross_entropy(logits, labels, weight=torch.tensor([1.0, 2.0, 4.0, 8.0], dtype=torch.float64))
    return {"loss": loss, "neg_recall": -logits.softmax(1)[:, 0]}


# The runs in tests/core/released_formats/2-NAME. Each leaves settings unset, as a user's script did.
STORED_RUNS = {
    "habits": lambda: {
        "model": classifier_with_old_habits,
        "step": weighted_cross_entropy,
        "scheduler": halving,
        "micro_batch_size": 2,
        "shuffle": False,
        "ema": 0.9,
        "best_metric": "neg_recall",
    },
    "phases": lambda: {
        "model": lambda: network(Half),
        "phases": phases(large_error),
        "val_step": squared_error,
        "precision": "fp16",
        "skip_steps": (2, 7),
        "train": mix(),
    },
    "batch_loss": lambda: {"step": embed, "batch_loss": contrast, "sampler": sampler()},
    "closure": lambda: {"optimizer": extragradient, "step": summed_error, "train": Stream(), "val": Stream()},
    "sync_batchnorm": lambda: {
        "model": lambda: network(lambda: Float64BatchNorm(4)),
        "sync_batchnorm": True,
        "step": error_with_nan_in_step_6,
        "on_nonfinite": "skip",
        "batch_sampler": buckets(),
    },
}


def bits(run_dir):
    """Return short hashes of a run's weights, of its training losses and of its validation losses, all in float32."""
    run = lockstep.Run(run_dir)
    kinds = ["last", "best", "ema"] if run.config.ema else ["last", "best"]
    weights = [tensor.flatten() for kind in kinds for _, tensor in sorted(run.weights(kind).items())]
    losses = torch.tensor(list(run.losses().values()))
    scores = torch.tensor([row["loss"] for row in run.metrics() if row["split"] == "val"])
    return tuple(_short_hash(values) for values in (torch.cat(weights), losses, scores))


def _short_hash(values):
    assert len(values)
    return hashlib.sha256(values.float().nan_to_num(-1.0).numpy().tobytes()).hexdigest()[:12]

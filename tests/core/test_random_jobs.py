"""Jobs put together at random. Each trains as a plain loop with a DataLoader does, and keeps its bits."""

import collections
import dataclasses
import itertools
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import losses, toys
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils import data

import lockstep
from lockstep.run.reader import read_checksums

X = torch.randn(29, 6, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
Y = X.sum(1).tanh()
Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor


class Reading(data.Dataset):
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.read(index)


class ByBatches(Reading):
    def __getitems__(self, indices):
        return [(2 * X[index], Y[index]) for index in indices]


def noisy():
    generator = np.random.default_rng()
    return Reading(lambda i: (X[i] + generator.random() + random.random() + torch.rand(6), Y[i]))


def arrow():
    import datasets

    table = datasets.Dataset.from_dict({"x": X.tolist(), "y": Y.tolist()})
    return table.with_transform(lambda rows: {name: torch.tensor(own, dtype=X.dtype) for name, own in rows.items()})


DATASETS = {
    "TensorDataset": lambda: data.TensorDataset(X, Y),
    "Subset": lambda: data.Subset(data.TensorDataset(X, Y), range(28, 2, -1)),
    "ConcatDataset": lambda: data.TensorDataset(X[:9], Y[:9]) + Reading(lambda i: (-X[i], Y[i])),
    "StackDataset": lambda: data.StackDataset(x=X, y=Y),
    "a list": lambda: list(zip(X, Y, strict=True)),
    "NumPy": lambda: Reading(lambda i: (X[i].numpy(), Y[i].item())),
    "named tuples": lambda: Reading(lambda i: Pair(X[i], Y[i])),
    "__getitems__": lambda: ByBatches(lambda i: (2 * X[i], Y[i])),
    "Hugging Face": arrow,
    "random augmentation": noisy,
}


def columns(batch):
    if isinstance(batch, Record | SimpleNamespace):
        return batch.x, batch.y
    return (batch["x"], batch["y"]) if isinstance(batch, collections.abc.Mapping) else tuple(batch[:2])


def collating(make):
    return lambda samples: make(*columns(data.default_collate(samples)))


BATCHES = {
    "the default": None,
    "a dataclass": collating(Record),
    "a namespace": collating(lambda x, y: SimpleNamespace(x=x, y=y)),
    "a UserDict": collating(lambda x, y: collections.UserDict(x=x, y=y)),
    "with names": collating(lambda x, y: (x, y, ["name"] * len(y))),
    "without the outliers": collating(lambda x, y: (x[x[:, 0].abs() < 1.2], y[x[:, 0].abs() < 1.2])),
}


class Applying(nn.Module):
    def __init__(self, layer, apply):
        super().__init__()
        self.layer, self.call = layer, apply

    def forward(self, x):
        return self.call(self.layer, x)


def tied():
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def over_time(layer, x):
    return layer(x.view(-1, 3, 2))[0].flatten(1)


def carrying(layer, x):
    x, layer.hidden = layer(x) + getattr(layer, "hidden", 0), x.mean().detach()
    return x


LAYERS = {
    "LayerNorm": lambda: nn.LayerNorm(6),
    "convolution": lambda: Applying(nn.Conv1d(2, 2, 3, padding=1), lambda f, x: f(x.view(-1, 2, 3)).flatten(1)),
    "GRU": lambda: Applying(nn.GRU(2, 2, batch_first=True), over_time),
    "embedding": lambda: Applying(nn.Embedding(2, 6), lambda f, x: x + f((x[:, 0] > 0).long())),
    "tied": tied,
    "frozen": lambda: nn.Linear(6, 6).requires_grad_(False),
    "unused": lambda: Applying(nn.Linear(6, 6), lambda f, x: x),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
    "checkpointed": lambda: Applying(
        nn.Linear(6, 6), lambda f, x: torch.utils.checkpoint.checkpoint(f, x, use_reentrant=False)
    ),
    "dropout": lambda: nn.Dropout(0.2),
    "BatchNorm": lambda: Applying(nn.BatchNorm1d(2), lambda f, x: f(x.view(-1, 2, 3)).flatten(1)),
    "a hidden state": lambda: Applying(nn.Linear(6, 6), carrying),
}

OPTIMIZERS = {
    "SGD": lambda parameters: optim.SGD(parameters, 0.05, momentum=0.9, nesterov=True, weight_decay=0.01),
    "AdamW": lambda parameters: optim.AdamW(parameters, 0.01, amsgrad=True),
    "RMSprop": lambda parameters: optim.RMSprop(parameters, 0.01, centered=True),
    "NAdam": lambda parameters: optim.NAdam(parameters, 0.01),
    "Adagrad": lambda parameters: optim.Adagrad(parameters, 0.05, lr_decay=0.1),
    "two groups": lambda parameters: optim.Adam([{"params": parameters[:1], "lr": 0.03}, {"params": parameters[1:]}]),
}

SCHEDULERS = {  # each with its interval
    "none": (None, "epoch"),
    "StepLR": (lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5), "epoch"),
    "cosine": (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 3), "epoch"),
    "restarts": (lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2), "step"),
    "warm-up": (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 4)), "step"),
    "sequential": (
        lambda own: lr_scheduler.SequentialLR(
            own, [lr_scheduler.LinearLR(own, total_iters=2), lr_scheduler.ExponentialLR(own, 0.9)], [2]
        ),
        "step",
    ),
}
NOT_AS_A_PLAIN_LOOP = {"random augmentation", "dropout", "BatchNorm"}  # other draws or statistics
LOSSES = {"one for each example": losses.each} | losses.OF_THE_WHOLE_BATCH | losses.DEPENDING_ON_THE_CUT


def random_jobs(count, seed, loss_names, layer_names):
    """Each choice goes through all its values before it repeats one, so that few jobs have many different pairs."""
    chance = random.Random(seed)

    def in_turns(values):
        return itertools.chain.from_iterable(chance.sample(list(values), len(values)) for _ in itertools.count())

    choices = {
        "dataset": in_turns(DATASETS),
        "batch": in_turns(BATCHES),
        "loss": in_turns(loss_names),
        "optimizer": in_turns(OPTIMIZERS),
        "scheduler": in_turns(SCHEDULERS),
        "micro_batch_size": in_turns([2, 3, 6]),
        "drop_last": in_turns([False, True]),
        "clip": in_turns([None, 0.5]),
        "stop": in_turns(range(1, 6)),
    }
    layers, depths = in_turns(layer_names), in_turns([1, 2, 3])
    return [
        SimpleNamespace(
            layers=list(itertools.islice(layers, next(depths))),
            **{name: next(values) for name, values in choices.items()},
        )
        for _ in range(count)
    ]


def step(loss, model, batch):
    x, y = columns(batch)
    labels = (y.abs() * 1000).long() % 3
    return {"loss": loss(model(x), labels)}


def options(job):
    scheduler, interval = SCHEDULERS[job.scheduler]
    return {
        "model": lambda: nn.Sequential(*(LAYERS[name]() for name in job.layers), nn.Linear(6, 3)).double(),
        "step": partial(step, LOSSES[job.loss]),
        "optimizer": lambda model: OPTIMIZERS[job.optimizer](list(model.parameters())),
        "scheduler": scheduler,
        "scheduler_interval": interval,
        "train": DATASETS[job.dataset](),
        "val": None,
        "collate": BATCHES[job.batch],
        "epochs": 3,
        "batch_size": 12,
        "micro_batch_size": job.micro_batch_size,
        "drop_last": job.drop_last,
        "clip_grad_norm": job.clip,
        "shuffle": False,
    }


def plain_loop(job):
    parts = SimpleNamespace(**options(job))
    torch.manual_seed(0)
    optimizer = parts.optimizer(model := parts.model())
    scheduler = parts.scheduler and parts.scheduler(optimizer)
    for _ in range(parts.epochs):
        for batch in data.DataLoader(parts.train, parts.batch_size, collate_fn=parts.collate, drop_last=job.drop_last):
            model.zero_grad()
            if len(columns(batch)[0]):  # collate may have left out every sample. There is no gradient then
                parts.step(model, batch)["loss"].mean().backward()
            if job.clip:
                nn.utils.clip_grad_norm_(model.parameters(), job.clip)
            optimizer.step()
            if scheduler and parts.scheduler_interval == "step":
                scheduler.step()
        if scheduler and parts.scheduler_interval == "epoch":
            scheduler.step()
    return dict(model.state_dict())


REPEATED_NOISY_SAMPLE = SimpleNamespace(
    dataset="random augmentation",
    batch="a namespace",
    layers=["LayerNorm"],
    loss="one for each example",
    optimizer="SGD",
    scheduler="none",
    micro_batch_size=2,
    drop_last=False,
    clip=None,
    stop=1,
)


SOUND_LOSSES = [name for name in LOSSES if name not in losses.DEPENDING_ON_THE_CUT]
SOUND_LAYERS = [name for name in LAYERS if name != "a hidden state"]
SOUND_JOBS = random_jobs(16, 0, SOUND_LOSSES, SOUND_LAYERS)
UNSOUND_JOBS = random_jobs(len(losses.DEPENDING_ON_THE_CUT), 1, losses.DEPENDING_ON_THE_CUT, LAYERS)
for carrying_job in random_jobs(3, 2, SOUND_LOSSES, SOUND_LAYERS):
    carrying_job.layers.insert(1, "a hidden state")
    UNSOUND_JOBS.append(carrying_job)


def name_of(job):
    return f"{job.dataset}, {job.loss}"


@pytest.mark.parametrize("job", UNSOUND_JOBS, ids=name_of)
def test_a_random_job_that_depends_on_the_cut_is_refused(tmp_path, job):
    with pytest.raises(lockstep.InputError, match=r"carries .*hidden|depends on how the batch is cut"):
        toys.trainer(tmp_path, **options(job)).fit()


@pytest.mark.parametrize("job", [REPEATED_NOISY_SAMPLE, *SOUND_JOBS], ids=name_of)
def test_a_random_job_matches_a_plain_loop_and_keeps_its_bits(tmp_path, job):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    toys.fit(whole, **options(job))
    assert "Warning" not in (whole / "train.log").read_text()
    assert not lockstep.Run(whole).launches()[0]["outside_promise"]
    if NOT_AS_A_PLAIN_LOOP.isdisjoint([job.dataset, *job.layers]):
        torch.testing.assert_close(lockstep.Run(whole).weights(), plain_loop(job), atol=1e-6, rtol=0)
    toys.fit_until(job.stop, resumed, **options(job))
    toys.fit(resumed, 3, **options(job))
    assert toys.outcome(resumed) == toys.outcome(whole)
    assert read_checksums(resumed) == read_checksums(whole)

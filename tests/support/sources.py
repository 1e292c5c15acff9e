"""Jobs that show which samples they were given, and small files of each kind that Lockstep reads."""

import io
import json
import random
import tarfile

import numpy as np
import torch
from support import plain, toys
from torch import nn
from torch.utils.data import IterableDataset

import lockstep


class Ids(torch.utils.data.Dataset):
    def __init__(self, length, first=0):
        self.length, self.first = length, first

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.first + range(self.length)[index]


class Counting(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


def numbers(batch):
    return (torch.as_tensor(batch).reshape(len(batch), -1).double().sum(1, keepdim=True) % 97 / 97).float()


def network():
    return nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.2), nn.Tanh(), nn.Linear(4, 1))


def step(model, batch):
    return {"loss": (model(x := numbers(batch))[:, 0] - x[:, 0]) ** 2}


def job(**options):
    """Options for `toys.trainer`, whose weights depend on every sample and on their order."""
    return {"model": network, "step": step, "optimizer": plain.sgd, "val": None, "audit_every": 0} | options


def seen(run_dir, **options):
    """Train in this process. For each step, its Progress and the samples of each of its micro-batches."""
    micro_batches, steps = [], []

    def noting(model, batch):
        if model.training:
            micro_batches.append(batch.tolist())
        return step(model, batch)

    for progress in toys.trainer(run_dir, **job(step=noting, **options)).steps():
        steps.append((progress, micro_batches[:]))
        micro_batches.clear()
    return steps


def by_epoch(steps):
    epochs = {}
    for progress, micro_batches in steps:
        epochs.setdefault(progress.epoch, []).extend(sample for micro in micro_batches for sample in micro)
    return list(epochs.values())


def assert_exact(folder, make, kill_at=8, **options):
    """One process with no workers, against three with two each that are killed, and one that finishes their run."""
    options = {"steps": 14, "checkpoint_every": 3, "eval_every": 7} | options
    toys.trainer(folder / "alone", **job(**make(), **options)).fit()
    plain.killed_after(kill_at, lambda: toys.trainer(folder / "killed", **job(**make(), workers=2, **options)), 3)
    assert lockstep.Run(folder / "killed").checkpoints()
    toys.trainer(folder / "killed", **job(**make(), **options)).fit()
    assert toys.outcome(folder / "killed") == toys.outcome(folder / "alone")
    assert [row["outside_promise"] for row in lockstep.Run(folder / "killed").launches()] == [[], []]


def write_shards(folder, count=40, each=10):
    """By the webdataset package. Returns their pattern."""
    import webdataset

    with webdataset.ShardWriter(str(folder / "part-%03d.tar"), maxcount=each, verbose=0) as writer:
        for number in range(count):
            content = random.Random(number).randbytes(100 * number)
            writer.write({"__key__": f"set/{number:04}", "cls": number, "left.bin": content, "json": {"n": number}})
    return str(folder / f"part-{{000..{(count - 1) // each:03}}}.tar")


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def write_with_header(path, tokens, magic=20240520, version=1):
    header = np.zeros(256, np.int32)
    header[:3] = magic, version, len(tokens)
    path.write_bytes(header.tobytes() + tokens.tobytes())
    return path


def write_rows(folder, files=3, each=15):
    for number in range(files):
        rows = (json.dumps({"n": number * each + row}) for row in range(each))
        (folder / f"{number}.jsonl").write_text("\n".join(rows))
    return sorted(map(str, folder.glob("*.jsonl")))

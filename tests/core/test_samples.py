"""The step gets exactly what a DataLoader would give it."""

import collections
import dataclasses
import os
import random
import sqlite3
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import plain, toys
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

import lockstep
from lockstep import pytree
from lockstep.cluster import forking


def received(run_dir, dataset, **options):
    """The batches that the step gets in one epoch, in dataset order."""
    seen = []

    def step(model, batch):
        seen.append(batch)
        return {"loss": model.w.sum()}

    job = {"model": toys.Scalar, "step": step, "train": dataset, "val": None, "shuffle": False, "epochs": 1}
    toys.trainer(run_dir, **job | {"batch_size": 4, "micro_batch_size": 4} | options).fit()
    return seen


class Records(Dataset):
    """Row i of the file holds the number i."""

    def __init__(self, path, opening):
        np.repeat(np.arange(240, dtype=np.float32), 100).tofile(path)
        self.path, self.opening, self.handle = path, opening, None
        if opening == "at once":
            self.handle = open(path, "rb")  # noqa: SIM115
            self.handle.read(4)

    def __len__(self):
        return 240

    def __getitem__(self, index):
        if self.opening == "database":
            self.handle = self.handle or (os.getpid(), sqlite3.connect(":memory:"))
            assert self.handle[0] == os.getpid(), "another process has opened this connection"
            return self.handle[1].execute("select ?", [index]).fetchone()[0]
        self.handle = self.handle or open(self.path, "rb")  # noqa: SIM115
        self.handle.seek(index * 400)
        os.sched_yield()
        return np.frombuffer(self.handle.read(400), np.float32)[-1]


@pytest.mark.parametrize(("opening", "workers"), [("lazily", 2), ("at once", 2), ("at once", 0), ("database", 2)])
def test_no_file_position_or_connection_is_shared(tmp_path, opening, workers):
    batches = received(tmp_path / "run", Records(tmp_path / "rows", opening), workers=workers)
    assert torch.cat(batches).tolist() == list(range(240))


class Counting(Dataset):
    def __init__(self):
        self.reads = []

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.reads.append(index)
        return index


def test_looking_at_a_dataset_leaves_no_trace(tmp_path):
    received(tmp_path, dataset := Counting())
    assert dataset.reads == list(range(8))


def test_a_dataset_that_cannot_work_in_a_fork_is_looked_at_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(forking, "_IDLE_SECONDS", 0.5)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        dataset = type("Pooled", (Counting,), {"__getitem__": lambda self, index: pool.submit(int, index).result()})()
        batches = [batch.tolist() for batch in received(tmp_path, dataset)]  # with those of the checks, in place too
    assert batches[batches.index([0, 1, 2, 3]) + 1] == [4, 5, 6, 7]


@dataclasses.dataclass
class Later:
    x: torch.Tensor
    prediction: torch.Tensor = dataclasses.field(init=False)


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))

    def __getnewargs__(self):
        return tuple(self)


class Frozen(collections.abc.Mapping):
    def __init__(self, **items):
        self._items = items

    __getitem__, __iter__, __len__ = (lambda s, k: s._items[k]), (lambda s: iter(s._items)), (lambda s: len(s._items))


def boxes(x):
    from torchvision import tv_tensors

    return tv_tensors.BoundingBoxes(x.T, format="XYXY", canvas_size=(9, 9))


def encoding(x):
    from transformers import BatchEncoding

    return BatchEncoding({"input_ids": x.T})


CONTAINERS = {
    "dataclass": lambda x: Later(x.T),
    "tuple subclass": lambda x: Pair(x.T, "name"),
    "mapping": lambda x: Frozen(x=x.T),
    "defaultdict": lambda x: collections.defaultdict(list, x=x.T),
    "namespace": lambda x: types.SimpleNamespace(x=x),
    "BoundingBoxes": boxes,
    "BatchEncoding": encoding,
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_batch_keeps_its_classes_and_attributes(tmp_path, name):
    def collate(rows):
        return CONTAINERS[name](torch.tensor(rows).repeat(4, 1))

    for workers in (0, 1):
        expected = next(iter(DataLoader(range(8), 4, collate_fn=collate, num_workers=workers)))
        batch = received(tmp_path / str(workers), range(8), collate=collate, workers=workers)[0]
        assert type(batch) is type(expected) and repr(getattr(batch, "__dict__", batch)) == repr(
            getattr(expected, "__dict__", expected)
        )
    copy = pytree.map_tensors(torch.zeros_like, expected)  # as on the way to a GPU
    assert type(copy) is type(expected) and all(tensor.any() for tensor in pytree.tensors_in(expected))
    assert not any(tensor.any() for tensor in pytree.tensors_in(copy))


@pytest.mark.parametrize(("nproc", "strategy"), [(1, "exact"), (3, "exact"), (2, "ddp")])
@pytest.mark.parametrize(("bad", "reduce"), [(None, torch.mean), (-1.0, torch.clone)])
def test_counts_come_from_the_batch_that_arrived(tmp_path, bad, reduce, nproc, strategy):
    values = [9.0, bad, bad, bad] + [bad] * 4 + [1.0] * 8  # nine good samples, whose mean is 17 / 9
    job = {"model": toys.Scalar, "optimizer": toys.plain_sgd, "train": values, "val": values, "strategy": strategy}
    job["step"] = lambda model, x: {"loss": reduce(model.w * x), "value": reduce(x)}
    job["collate"] = lambda samples: torch.tensor([sample for sample in samples if sample != bad])
    scores = toys.fit(tmp_path, nproc, **job, batch_size=16, micro_batch_size=4, steps=1, shuffle=False)["metrics"][
        "val"
    ]
    assert (scores["value"], scores["count"]) == (pytest.approx(17 / 9), 9)
    assert lockstep.Run(tmp_path).weights()["w"].item() == pytest.approx(-17 / 9)


@pytest.mark.parametrize("shape", [lambda x: x.T, lambda x: x.reshape(1, -1)], ids=["time first", "packed"])
def test_a_short_first_dimension_need_not_count_examples(tmp_path, shape):
    trainer = toys.trainer(
        tmp_path, model=toys.Scalar, step=lambda model, x: {"loss": x.mean()}, train=None, batch_size=4,
        micro_batch_size=4, collate=lambda samples: shape(torch.stack(samples)),
    )  # fmt: skip
    assert trainer.evaluate([torch.ones(2)] * 8)["count"] == 8


def test_a_hugging_face_transform_gets_whole_batches_unless_it_is_random_row_by_row(tmp_path):
    import datasets

    def pad(rows):
        ids = [torch.tensor(list(word.encode())) for word in rows["word"]]
        return {"ids": torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)}

    words = datasets.Dataset.from_dict({"word": ["a", "bbb", "cc", "dddd"] * 3})
    padded = Subset(words.with_transform(pad), range(8))
    expected = [batch["ids"].tolist() for batch in DataLoader(padded, 4)]
    assert [batch["ids"].tolist() for batch in received(tmp_path / "a", padded)] == expected

    # Each sample then has a seed of its own, as in the first release.
    noisy = words.with_transform(lambda rows: {"x": [random.random() for _ in rows["word"]]})
    one_by_one = type("Rows", (Dataset,), {"__len__": lambda _: 12, "__getitem__": lambda _, index: noisy[index]})()
    assert repr(received(tmp_path / "b", noisy)) == repr(received(tmp_path / "c", one_by_one))


GLOBAL = np.random.default_rng()


class Drawing(Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return plain.X[index] * float(self.draw()), plain.Y[index]


def albumentations_crop():
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations

    crop, picture = albumentations.Compose([albumentations.RandomCrop(1, 1)]), np.linspace(0, 1, 400).reshape(20, 20, 1)
    return Drawing(lambda: crop(image=picture.astype(np.float32))["image"].item())


def noisy_tensors():
    own = torch.Generator()
    own.seed()
    return lockstep.Tensors(plain.X[:24], plain.Y[:24], transform=lambda x, y: (x * torch.rand(1, generator=own), y))


KEEPERS = {
    "albumentations": albumentations_crop,
    "bound method": lambda: ConcatDataset([Drawing(random.Random().random)]),
    "global": lambda: Drawing(lambda: GLOBAL.random()),
    "Tensors": noisy_tensors,
}


@pytest.mark.parametrize("name", KEEPERS)
def test_a_generator_that_a_dataset_keeps_is_seeded(tmp_path, capfd, name):
    def fit(folder, nproc, **options):
        job = plain.job(optimizer=lambda model: torch.optim.SGD(model.parameters(), 0), **options)
        lockstep.launch(lambda: toys.trainer(folder, **job | {"train": KEEPERS[name]()}).fit(), nproc)

    fit(tmp_path / "a", 1)
    fit(tmp_path / "b", 2, steps=3, workers=1)
    fit(tmp_path / "b", 1)
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")
    assert len(set(lockstep.Run(tmp_path / "a").losses().values())) == 8  # no epoch repeats its draws
    assert "Outside" not in capfd.readouterr().out


def test_the_search_for_generators_loads_nothing_from_a_library_s_lazy_registry(tmp_path):
    from transformers.models.auto.modeling_auto import MODEL_MAPPING

    dataset = Drawing(random.Random().random)
    dataset.registry = MODEL_MAPPING
    dataset.gone = weakref.proxy(Counting())
    loaded = set(sys.modules)
    first, second = (received(tmp_path / name, dataset)[0][0] for name in "ab")
    assert torch.equal(first, second)
    assert not [name for name in set(sys.modules) - loaded if name.startswith("transformers.models.")]


def test_a_generator_that_cannot_be_reached_is_said(tmp_path, capfd):
    job = plain.job(train=Drawing(lambda: np.random.default_rng().random()))
    toys.fit(tmp_path, 2, **job | {"steps": 3})
    assert toys.fit(tmp_path, **job)["status"] == "finished"
    assert capfd.readouterr().out.count("has a generator that Lockstep cannot reach") == 2
    assert all(launch["outside_promise"] for launch in lockstep.Run(tmp_path).launches())


def test_a_worker_s_info_has_the_user_s_dataset(tmp_path):
    dataset = Drawing(lambda: (info := torch.utils.data.get_worker_info()) is None or type(info.dataset) is Drawing)
    assert torch.equal(received(tmp_path, dataset, workers=1)[0][0], plain.X[:4])

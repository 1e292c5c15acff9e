"""A resume is refused if a few samples have changed, however the dataset holds them, and only then."""

import argparse
import dataclasses
import logging
import os
from pathlib import Path

import datasets
import numpy as np
import pandas
import polars
import pyarrow
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import toys
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

import lockstep
from lockstep import InputError
from lockstep.cluster import world
from lockstep.cluster.health.watchdog import Watchdog
from lockstep.data.conventions import Conventions
from lockstep.data.fingerprint import content, holdings
from lockstep.data.fingerprint.inspector import DatasetInspector
from lockstep.datasets import Mix

LABELS = [index % 3 for index in range(240)]
EDITED = [*LABELS[:100], 7, *LABELS[101:]]  # none of the 16 samples that are read at the start


class Holder(Dataset):
    """Sample i is `labels[i]`, or 0 without labels."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 240

    def __getitem__(self, index):
        return float(self.labels[index]) if "labels" in vars(self) else 0.0


@dataclasses.dataclass
class Example:
    text: str
    label: int


def columns(labels):
    return {"text": [f"good and/or bad, {label} stars" for label in labels], "label": [0] * len(labels)}


def closure(labels):
    return Holder(transform=lambda index: labels[index])


HOLDERS = {
    "list": lambda labels: Holder(labels=labels),
    "texts": lambda labels: Holder(texts=columns(labels)["text"]),
    "bytes": lambda labels: Holder(files=[bytes([200, label]) for label in labels]),
    "array": lambda labels: Holder(labels=np.array(labels)),
    "array of texts": lambda labels: Holder(texts=np.array(columns(labels)["text"])),
    "tensor": lambda labels: Holder(x=torch.tensor([labels, labels], dtype=torch.bfloat16).T),
    "dict by id": lambda labels: Holder(by_id={f"id{n}": label for n, label in enumerate(labels)}),
    "dict of columns": lambda labels: Holder(rows=columns(labels)),
    "corrections": lambda labels: Holder(corrections={100: labels[100]}),
    "paths and labels": lambda labels: Holder(rows=[(f"/data/{n}.jpg", label) for n, label in enumerate(labels)]),
    "file names": lambda labels: Holder(files=[Path(f"/data/{n}-{label}.jpg") for n, label in enumerate(labels)]),
    "records": lambda labels: Holder(rows=[Example("a", label) for label in labels]),
    "plain list": lambda labels: [{"x": torch.ones(2), "y": [label]} for label in labels],
    "pandas": lambda labels: Holder(table=pandas.DataFrame(columns(labels))),
    "pandas column": lambda labels: Holder(texts=pandas.DataFrame(columns(labels))["text"].values),
    "pyarrow": lambda labels: Holder(table=pyarrow.table(columns(labels))),
    "polars": lambda labels: Holder(table=polars.DataFrame(columns(labels))),
    "Hugging Face": lambda labels: datasets.Dataset.from_dict({"ids": [[1] * (1 + label) for label in labels]}),
    "wrapped Hugging Face": lambda labels: Holder(rows=datasets.Dataset.from_dict(columns(labels)).shuffle(seed=0)),
    "wrapped tensors": lambda labels: Holder(inner=Subset(TensorDataset(torch.tensor(labels)), range(200))),
    "ConcatDataset": lambda labels: ConcatDataset([Holder(labels=LABELS), Holder(labels=labels)]),
    "fingerprint of a part": lambda labels: ConcatDataset([Holder(fingerprint=sum(labels))]),
    "helper object": lambda labels: Holder(index=argparse.Namespace(labels=labels)),
    "closure": closure,
}


def changed(before, after):
    old, new = holdings.hashes(before), holdings.hashes(after)
    return [name for name in old if new.get(name, old[name]) != old[name]]


@pytest.mark.parametrize("kind", HOLDERS)
def test_one_edited_row_is_noticed(kind):
    make = HOLDERS[kind]
    assert holdings.hashes(make(list(LABELS))) == holdings.hashes(make(list(LABELS)))
    assert len(changed(make(LABELS), make(EDITED))) == 1


@pytest.mark.parametrize(
    "hold",
    [
        list,
        np.array,
        lambda paths: np.array(paths, "S"),
        lambda paths: [(Path(path), 1) for path in paths],
        lambda paths: dict.fromkeys(paths, 1),
        lambda paths: pandas.DataFrame({"path": paths}),
        lambda paths: datasets.Dataset.from_dict({"image": [{"path": path, "bytes": None} for path in paths]}),
        lambda paths: [os.path.splitext(path)[0] for path in paths[:2]],
    ],
)
def test_data_may_move(hold):
    roots = ["/mnt/old disk/pets", "data/pets", "../pets-2", "s3://bucket/pets"]
    hashes = [holdings.hashes(Holder(files=hold([f"{root}/cat/{n}.jpg" for n in range(240)]))) for root in roots]
    assert hashes[0] and all(other == hashes[0] for other in hashes)


def test_settings_handles_models_and_the_order_of_a_set_are_no_data(tmp_path):
    def launch(number, file):
        settings = {f"option {n}": n for n in range(40)} | {"run_dir": "a" * number, "gpus": list(range(number))}
        words = [f"word {n}" for n in range(50)][:: (-1) ** number]
        return Holder(
            settings=settings,
            few={"workers": number},
            arguments=argparse.Namespace(**settings),
            config=lockstep.Config(steps=number, skip_steps=(number,)),
            rank=number,
            file=file,
            log=logging.getLogger("data"),
            generator=np.random.default_rng(),
            teacher=torch.nn.BatchNorm1d(64).apply(lambda layer: layer.running_mean.fill_(number)),
            words=words,
            lengths={word: len(word) for word in words},
        )

    with open(tmp_path / "a", "w") as first, open(tmp_path / "b", "w") as second:
        assert changed(launch(1, first), launch(2, second)) == []


values = st.recursive(
    st.integers(-9, 9) | st.text("ab", min_size=1) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=4,
)


@given(st.lists(values, min_size=1, max_size=4), st.data())
def test_any_two_small_collections_that_differ_have_other_hashes(rows, data):
    at = data.draw(st.integers(0, len(rows) - 1))
    other = [*rows[:at], data.draw(values.filter(lambda value: value != rows[at])), *rows[at + 1 :]]
    assert content.digest(rows) != content.digest(other)


def test_a_file_far_larger_than_memory_is_hashed_by_parts(tmp_path):
    tokens = np.memmap(tmp_path / "sparse.bin", np.uint8, "w+", shape=(2, 2**36))
    before = holdings.hashes(Holder(tokens=tokens))
    tokens[-1, -1] = 1
    assert before and holdings.hashes(Holder(tokens=tokens)) != before


def trainer(run_dir, train, **options):
    job = {"model": toys.Scalar, "step": lambda model, x: {"loss": model.w * x}, "val": None, "epochs": 3}
    return toys.trainer(run_dir, train=train, **job | {"batch_size": 120, "micro_batch_size": 40} | options)


class Flow(IterableDataset):
    def __init__(self, labels):
        self.labels = labels

    def __iter__(self):
        return iter(self.labels)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda labels: Subset(Holder(labels=labels), range(130)),
        lambda labels: Mix([(Holder(), 1), (Holder(labels=labels), 1)]),
        Flow,
    ],
    ids=["Subset", "Mix", "stream"],
)
def test_a_finished_run_is_not_passed_off_as_that_of_edited_labels(tmp_path, wrap):
    trainer(tmp_path / "a", wrap(LABELS), epochs=1).fit()
    before = toys.contents(tmp_path / "a")
    with pytest.raises(InputError, match=r"(?s)train data has other content in its .*labels.*--fresh.*branch"):
        trainer(tmp_path / "a", wrap(EDITED), epochs=1)
    assert toys.contents(tmp_path / "a") == before

    for epochs in (2, 3):
        trainer(tmp_path / "b", wrap(EDITED), epochs=epochs, branch_from=tmp_path / "a").fit()


def test_a_rank_with_a_stale_copy_of_the_labels_is_refused(tmp_path, capfd):
    with pytest.raises(SystemExit, match="2"):
        lockstep.launch(lambda: trainer(tmp_path, Holder(labels=EDITED if os.environ["RANK"] == "2" else LABELS)), 3)
    assert "different data from rank 0: train labels (list)" in capfd.readouterr().err


class Cached(Holder):
    def __getitem__(self, index):
        self.on_disk[index] = self.in_memory[index] = self.labels[index] + 1
        return float(self.in_memory[index])


def test_a_cache_that_reading_fills_is_no_data(tmp_path):
    on_disk = np.memmap(tmp_path / "cache", np.int64, "w+", shape=240)
    for steps, nproc in [(1, 3), (2, 1), (3, 1)]:
        train = Cached(labels=LABELS, on_disk=on_disk, in_memory=[None] * 240)
        summary = lockstep.launch(lambda: trainer(tmp_path / "a", train, epochs=None, steps=steps).fit(), nproc)  # noqa: B023
    assert summary["step"] == 3


class Relabelled(Holder):
    def state_dict(self):
        return {"labels": list(self.labels)}

    def load_state_dict(self, saved):
        self.labels = saved["labels"]


@pytest.mark.parametrize("is_built_anew", [True, False])
@pytest.mark.parametrize("is_in_state", [True, False])
def test_a_dataset_that_the_body_changes_resumes_to_the_bits_of_an_unbroken_run(tmp_path, is_built_anew, is_in_state):
    def fit(name, train, steps):
        running = trainer(
            tmp_path / name, train, epochs=None, steps=steps, state={"data": train} if is_in_state else {}
        )
        if not is_in_state:
            train.labels[100] = LABELS[100] + running.step // 2
        for progress in running.steps():
            train.labels[100] += progress.epoch_end
            train.steps[progress.step] = is_in_state

    def build():
        return Relabelled(labels=list(LABELS), steps=np.zeros(7))

    fit("a", build(), 6)
    train = build()
    for steps in (2, 3, 6):
        fit("b", build() if is_built_anew else train, steps)
    assert toys.outcome(tmp_path / "b")["losses.csv"] == toys.outcome(tmp_path / "a")["losses.csv"]


def test_a_released_run_s_datasets_are_read_apart_as_they_were_then():
    vocabulary = {}

    class Words(list):
        def __getitem__(self, index):
            return vocabulary.setdefault(super().__getitem__(index), len(vocabulary))

    watchdog = Watchdog(world.current().monitor, None, print)
    inspect = DatasetInspector(None, 0, Conventions(checks_data=False), watchdog).inspect
    val = {"val": Words("dcba")}
    assert inspect({"train": Words("abcd")} | val, 2)["val"] == inspect(val, 2)["val"]
    assert not vocabulary

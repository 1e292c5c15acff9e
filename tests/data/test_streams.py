"""Iterable datasets: the order is what one reader alone would get."""

import itertools
import os
import random
import re
import signal
import sys
import time

import datasets
import numpy as np
import pytest
import torch
import torch.distributed as dist
import webdataset
from support import plain, sources, toys
from support.sources import Counting, Ids, by_epoch, job, seen, write_rows, write_shards
from torch.utils.data import IterableDataset, Subset, default_collate, get_worker_info

import lockstep
from lockstep import InputError


class Stream(IterableDataset):
    """Gives `samples(epoch)`."""

    def __init__(self, samples):
        self.samples, self.epoch = samples, None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(self.samples(self.epoch))


class SplitsItself(IterableDataset):
    def __iter__(self):
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        assert get_worker_info() is None and os.environ.get("WORLD_SIZE", "1") == "1"
        for number in range(rank, random.randrange(20, 33), ranks):
            yield number + random.randrange(50) + int(torch.randint(9, ()))


class GoesOn(IterableDataset):
    """Each epoch starts where the last one ended."""

    def __init__(self):
        self.numbers = itertools.count()

    def __iter__(self):
        return itertools.islice(self.numbers, 14)


def from_hugging_face(folder, **shuffle):
    rows = datasets.load_dataset("json", data_files=write_rows(folder), streaming=True, cache_dir=str(folder))["train"]
    return rows.shuffle(buffer_size=8, **shuffle)


def one_cycle(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=2)


def take_n(samples):
    return torch.tensor([sample["n"] for sample in samples])


def label(sample):
    return int(sample["cls"])


@pytest.mark.parametrize("drop_last", [True, False])
def test_a_stream_trains_as_the_same_samples_do_in_a_list(tmp_path, drop_last):
    options = job(
        epochs=2, drop_last=drop_last, shuffle=False, ema=0.9, skip_steps=[4], clip_grad_norm=0.5,
        scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
    )  # fmt: skip
    toys.fit(tmp_path / "list", **options | {"train": Ids(19), "val": Ids(9)})
    toys.fit(tmp_path / "stream", 1 if drop_last else 3, **options | {"train": Counting(19), "val": Counting(9)})
    assert toys.outcome(tmp_path / "stream") == toys.outcome(tmp_path / "list")


def test_epochs_end_where_the_stream_does_and_a_finished_run_can_be_extended(tmp_path):
    train = Stream(lambda epoch: range(100 * epoch, 100 * epoch + [12, 8, 18][epoch]))
    steps = seen(tmp_path, train=train, epochs=2)
    assert seen(tmp_path, train=train, epochs=2) == []
    steps += seen(tmp_path, train=train, epochs=3)
    assert [(own.step, own.epoch) for own, _ in steps if own.epoch_end] == [(2, 1), (3, 2), (6, 3)]
    assert by_epoch(steps) == [[*range(12)], [*range(100, 106)], [*range(200, 218)]]
    trainer = toys.trainer(tmp_path, **job(train=train, epochs=4))
    assert (trainer.total_steps, trainer.steps_per_epoch, train.epoch) == (None, None, None)
    with pytest.raises(InputError, match="has reached epoch 3"):
        toys.trainer(tmp_path, **job(train=train, epochs=2))


def test_an_endless_stream_ends_by_time_and_questions_a_schedule_by_epochs(tmp_path):
    options = job(train=Stream(itertools.count), scheduler=lambda own: torch.optim.lr_scheduler.StepLR(own, 1))
    assert toys.trainer(tmp_path, **options, steps=None, time_limit=0.05).fit()["reason"] == "time_limit"
    parts = {name: options[name] for name in ("model", "step", "optimizer", "scheduler", "train")}
    with pytest.raises(lockstep.InputError, match="a stream, which may never end"):
        lockstep.Trainer(lockstep.Config(run_dir=tmp_path / "unset", time_limit=1), **parts)


def test_a_stream_that_splits_itself_and_draws_has_equal_bits_anywhere(tmp_path, capfd):
    def collate(samples):
        return default_collate(samples) + random.randrange(5)

    parts = {"train": SplitsItself(), "val": SplitsItself(), "collate": collate}
    sources.assert_exact(tmp_path, lambda: parts, drop_last=False)
    assert "are read again. A map-style dataset, such as Shards" in capfd.readouterr().out


def test_hugging_face_s_stream_has_its_own_order_and_equal_bits_anywhere(tmp_path):
    rows = from_hugging_face(tmp_path, seed=3)  # built before the ranks fork, so that they share its epoch
    sources.assert_exact(tmp_path, lambda: {"train": rows, "val": rows.take(7), "collate": take_n}, kill_at=11)
    for epoch, samples in enumerate(by_epoch(seen(tmp_path / "seen", train=rows, collate=take_n, epochs=2))):
        rows.set_epoch(epoch)
        assert samples == [row["n"] for row in rows][:42]


@pytest.mark.parametrize("resampled", [False, True])
def test_webdataset_s_unseeded_shuffles_have_equal_bits_anywhere(tmp_path, resampled):
    pattern = write_shards(tmp_path)

    def make():
        shards = webdataset.WebDataset(pattern, shardshuffle=0 if resampled else 4, resampled=resampled, seed=1)
        samples = shards.shuffle(10).map(label)
        return {"train": samples.with_epoch(30) if resampled else samples}

    first, second = by_epoch(seen(tmp_path / "seen", **make(), epochs=2))
    assert first != second
    if resampled:
        parts = [step for end in (7, 10) for step in seen(tmp_path / "parts", **make(), steps=end)]
        assert by_epoch(parts) == [first, second]
    else:
        sources.assert_exact(tmp_path, make, kill_at=11)


@pytest.mark.parametrize("kind", ["detshuffle", "goes on"])
def test_a_stream_with_state_gives_what_a_lone_reader_gets_across_resumes(tmp_path, kind):
    pattern = write_shards(tmp_path, 14)

    def make():
        shards = webdataset.WebDataset(pattern, shardshuffle=False)
        return GoesOn() if kind == "goes on" else shards.compose(webdataset.detshuffle(5)).map(label)

    steps = [step for end in (2, 5, 6, 8) for step in seen(tmp_path / "run", train=make(), steps=end)]
    alone = make()
    assert by_epoch(steps) == [list(alone)[:12] for _ in range(4)]


def test_a_stream_may_have_workers_of_its_own(tmp_path):
    shards = webdataset.WebDataset(write_shards(tmp_path, 20), shardshuffle=False).map(label)
    loader = webdataset.WebLoader(shards, batch_size=None, num_workers=2)
    in_turns = [first + n for n in range(9) for first in (0, 10)]
    assert by_epoch(seen(tmp_path / "run", train=loader, epochs=1)) == [in_turns]


def test_workers_collate_all_but_what_cannot_be_sent_as_it_is(tmp_path):
    samples = [torch.ones(2), 1, torch.ones(10**5)[:2], 1, lambda: 1, 1] * 2

    def is_in_a_worker(samples, rank=os.getpid()):  # noqa: B008
        return torch.tensor([os.getppid() != rank] * len(samples))

    steps = seen(tmp_path, train=Stream(lambda _: samples), collate=is_in_a_worker, workers=2, epochs=1)
    assert by_epoch(steps) == [[True, True, False, False, False, False] * 2]


def test_the_reader_sees_what_the_body_did_at_an_epoch_s_end(tmp_path):
    train, ends = Counting(6), []
    for progress in toys.trainer(tmp_path, **job(train=train, epochs=3)).steps():
        train.length += 6 * progress.epoch_end
        ends += [progress.step] * progress.epoch_end
    assert ends == [1, 3, 6]


def test_evaluate_and_predict_keep_the_stream_s_order_on_three_ranks(tmp_path):
    def main():
        trainer = toys.trainer(tmp_path, **job(train=None, step=lambda model, batch: {"loss": batch.double()}))
        return trainer.predict(Counting(15), lambda model, batch: 2 * batch).tolist(), trainer.evaluate(Counting(3))

    assert lockstep.launch(main, nproc=3) == (list(range(0, 30, 2)), {"loss": 1.0, "count": 3})


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_each_other_strategy_trains_as_a_plain_loop_does_with_idle_ranks(tmp_path, strategy):
    model, pairs = plain.seeded(), list(zip(plain.X[:17], plain.Y[:17], strict=True))
    optimizer = plain.sgd(model)
    for rows in [slice(0, 12), slice(12, 17)] * 2:
        plain.backward(model, (plain.X[rows], plain.Y[rows]))
        optimizer.step()
    toys.fit(tmp_path, 3, **plain.job(train=Stream(lambda _: pairs), epochs=2, drop_last=False, strategy=strategy))
    plain.assert_close(tmp_path, model)


def test_a_branch_goes_on_from_the_same_sample_with_any_batch_size_or_stream(tmp_path):
    toys.trainer(tmp_path / "a", **job(train=Counting(50), steps=7, keep_every=3)).fit()
    branch = {"branch_from": f"{tmp_path}/a@3", "steps": 5, "shuffle": False}
    assert by_epoch(seen(tmp_path / "b", train=Counting(50), batch_size=4, **branch)) == [[*range(18, 26)]]
    assert by_epoch(seen(tmp_path / "c", train=Stream(lambda _: range(100, 150)), **branch)) == [[*range(118, 130)]]
    assert by_epoch(seen(tmp_path / "d", train=Ids(50), **branch)) == [[*range(18, 30)]]


def test_a_stream_that_has_changed_before_the_run_s_place_does_not_resume(tmp_path):
    toys.trainer(tmp_path / "a", **job(train=Counting(90), steps=8)).fit()
    before, changed = toys.contents(tmp_path / "a/checkpoints"), Stream(lambda _: [*range(40), *range(41, 90)])
    with pytest.raises(InputError, match="first 48 samples of the stream's epoch 1 are not those"):
        toys.trainer(tmp_path / "a", **job(train=changed)).fit()
    with pytest.raises(InputError, match="the train data has other content"):
        toys.trainer(tmp_path / "a", **job(train=Stream(lambda _: range(1, 90))))
    assert toys.contents(tmp_path / "a/checkpoints") == before
    assert by_epoch(seen(tmp_path / "b", train=changed, steps=9, branch_from=tmp_path / "a")) == [[*range(49, 55)]]


@pytest.mark.parametrize(
    ("split", "start", "message"),
    [
        ("train", 0, "train stream gives the ranks different samples"),
        ("train", 40, "(?s)train stream gives the ranks different samples.*Step 6 is saved"),
        ("val", 40, "(?s)stream to evaluate gives the ranks different samples.*Step 8 is saved"),
    ],
)
def test_a_stream_that_differs_between_ranks_is_named(tmp_path, capfd, split, start, message):
    def main():
        rank = int(os.environ["RANK"])
        uneven = Stream(lambda _: [*range(start), *range(rank // 2, 9)])
        toys.trainer(tmp_path, **job(**{"train": Counting(50), split: uneven})).fit()

    with pytest.raises(SystemExit, match="2"):
        lockstep.launch(main, nproc=3)
    assert re.search(message, capfd.readouterr().err)


def exit_at_40(samples):
    return sys.exit() if 40 in samples else torch.tensor(samples)


EXITED = r"test_streams\.py, line \d+, has called sys\.exit\(\)\.\nThis happened while "


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": Stream(lambda _: os.urandom(20))}, "read twice under one seed"),
        ({"train": Counting(0)}, "train stream is empty"),
        ({"train": Ids(9), "val": Counting(0)}, "val stream is empty"),
        ({"train": Subset(Counting(9), [0])}, "Subset of an iterable dataset"),
        ({"train": {"train": Counting(9)}}, r"give one of them, such as \['train'\]"),
        ({"train": Counting(9), "scheduler": one_cycle, "scheduler_interval": "step"}, "ends after 2 steps"),
        ({"train": Counting(5)}, "gave 5 samples in epoch 1, so no batch is ever full"),
        ({"train": Stream(lambda _, once=iter(range(12)): once)}, "(?s)0 samples in epoch 2.*Step 2 is saved"),  # noqa: B008
        ({"train": Stream(lambda _: map(torch.zeros, range(9)))}, "cannot be stacked"),
        ({"train": Stream(lambda _: (n if n < 40 else exit() for n in range(60)))}, EXITED + "reading sample 40"),
        ({"train": Counting(60), "collate": exit_at_40, "workers": 1}, EXITED + "collating the samples 40"),
    ],
)
def test_a_bad_stream_is_named(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        toys.trainer(tmp_path, **job(**options)).fit()


def test_a_stream_that_drew_its_seed_is_refused_as_it_could_not_resume(tmp_path):
    pattern = write_shards(tmp_path, 10)
    random.seed(0)
    unused = np.random.default_rng()
    for stream, fix in [
        (webdataset.WebDataset(pattern, shardshuffle=4).map(label), r"WebDataset\(..., seed=0\)"),
        (from_hugging_face(tmp_path), r"shuffle\(seed=0\)"),
    ]:
        with pytest.raises(InputError, match=f"could not resume.*{fix}"):
            toys.trainer(tmp_path / "run", **job(train=stream))
    for stream in [
        webdataset.WebDataset(pattern, shardshuffle=4, seed=0).map(label),
        webdataset.WebDataset(pattern, shardshuffle=False).map(label),
        Stream(lambda _: range(10 if unused else 0)),
    ]:
        toys.trainer(tmp_path / "run", **job(train=stream))


def test_a_stream_of_batches_is_refused_unless_collate_says_that_they_are_samples(tmp_path):
    shards = webdataset.WebDataset(write_shards(tmp_path, 20), shardshuffle=False)
    pairs = shards.map(lambda sample: (np.ones(3), label(sample)))
    by_hand = Stream(lambda _: ({"x": x, "y": x[:, 0]} for x in torch.ones(20, 3).split(6)))
    for stream, size in [
        (pairs.batched(7), 7),
        (from_hugging_face(tmp_path, seed=0).map(lambda row: {"x": [1, 2]}).batch(5), 5),
        (by_hand, 6),
    ]:
        with pytest.raises(InputError, match=f"seems to yield batches of {size} samples"):
            toys.trainer(tmp_path / "run", **job(train=stream))

    toys.trainer(tmp_path / "run", **job(train=by_hand, collate=lambda samples: default_collate(samples)))
    for sample in [(torch.ones(6), torch.ones(6)), (torch.ones(6, 3), 1), torch.ones(5, 3)]:
        toys.trainer(tmp_path / "run", **job(train=Stream(lambda _, sample=sample: [sample] * 12)))


def test_an_error_in_the_stream_comes_after_a_save_and_the_repaired_stream_resumes(tmp_path):
    broken = Stream(lambda _: (number + 0 // (number - 40) for number in range(60)))
    with pytest.raises(ZeroDivisionError, match=r"(?s)reading sample 40 of the stream.*Step 6 is saved"):
        toys.trainer(tmp_path, **job(train=broken, collate=torch.tensor, workers=2)).fit()
    assert by_epoch(seen(tmp_path, train=Counting(60), epochs=1)) == [[*range(36, 60)]]


def test_a_worker_that_is_killed_ends_the_run_after_a_save(tmp_path):
    def collate(samples):
        if 100 in samples:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.tensor(samples)

    with pytest.raises(RuntimeError, match=r"(?s)terminated abruptly.*is saved"):
        toys.trainer(tmp_path, **job(train=Counting(200), collate=collate, workers=2)).fit()


def test_a_signal_cuts_the_reading_again_short(tmp_path):
    def signalling(epoch):
        yield from range(40)
        os.kill(os.getppid(), signal.SIGTERM)
        for number in range(40, 90):
            time.sleep(0.1)
            yield number

    toys.trainer(tmp_path, **job(train=Counting(90), steps=14)).fit()
    with pytest.raises(SystemExit) as stopped:
        toys.trainer(tmp_path, **job(train=Stream(signalling))).fit()
    assert (stopped.value.code, lockstep.Run(tmp_path).summary["step"]) == (128 + signal.SIGTERM, 14)

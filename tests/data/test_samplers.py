"""sampler=, batch_sampler= and Buckets."""

import random
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import plain, sources, toys
from support.sources import Ids, by_epoch, job, seen
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import lockstep
from lockstep import InputError
from lockstep.datasets import Buckets


class Shuffling:
    """Each epoch's order follows from the last one's."""

    def __init__(self, length):
        self.indices, self.epochs = list(range(length)), []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class Changing(Shuffling):
    """From the third epoch on, it gives what a function makes of its indices."""

    def __init__(self, change):
        super().__init__(12)
        self.change = change

    def __iter__(self):
        return iter(self.change(self.indices) if self.epochs[-1] >= 2 else self.indices)


def timm_s():
    from timm.data.distributed_sampler import RepeatAugSampler

    return RepeatAugSampler(Ids(24), num_replicas=1, rank=0)


def transformers_s():
    from transformers.trainer_pt_utils import LengthGroupedSampler

    return LengthGroupedSampler(2, lengths=[n % 5 for n in range(24)])


SAMPLERS = {
    "random": lambda: data.RandomSampler(Ids(24)),
    "own generator": lambda: data.RandomSampler(Ids(24), generator=torch.Generator().manual_seed(1)),
    "weighted": lambda: data.WeightedRandomSampler(torch.arange(24.0), 24, generator=torch.Generator()),
    "subset": lambda: data.SubsetRandomSampler(torch.arange(24)),
    "in place": lambda: Shuffling(24),
    "timm": timm_s,
    "transformers": transformers_s,
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_each_epoch_is_new_and_a_resume_goes_on_in_it(tmp_path, name):
    def run(folder, steps):
        return seen(tmp_path / folder, train=Ids(24), sampler=SAMPLERS[name](), steps=steps)

    whole = run("whole", 16)
    assert len(set(map(tuple, by_epoch(whole)))) == 4
    assert by_epoch([*run("parts", 8), *run("parts", 10), *run("parts", 16)]) == by_epoch(whole)


def test_a_sampler_is_read_once_an_epoch_though_workers_read_ahead(tmp_path):
    sampler = Shuffling(12)
    trainer = toys.trainer(tmp_path, **job(train=Ids(12), sampler=sampler, epochs=3, workers=2))
    assert (trainer.steps_per_epoch, trainer.total_steps) == (2, 6)
    trainer.fit()
    assert sampler.epochs == [0, 1, 2]


def test_a_list_trains_as_a_plain_loop_on_those_samples_does(tmp_path):
    indices, model = [5, 5, 47, -1, 3, 9] * 4, plain.seeded()
    optimizer = plain.sgd(model)
    for batch in [indices[:12], indices[12:]] * 2:
        plain.backward(model, (plain.X[batch], plain.Y[batch]))
        optimizer.step()
    toys.fit(tmp_path, **plain.job(sampler=indices, epochs=2))
    plain.assert_close(tmp_path, model)


def test_uneven_micro_batches_weigh_each_sample_alike(tmp_path):
    lists, model = [[0], [1, 2, 3, 4, 5], [6, 7], [8, 9, 10], [11]], plain.seeded()
    optimizer = plain.sgd(model)
    for batch in [slice(0, 8), slice(8, 12)] * 2:
        plain.backward(model, (plain.X[batch], plain.Y[batch]))
        optimizer.step()
    toys.fit(tmp_path, 3, **plain.job(batch_sampler=lists, epochs=2, drop_last=False))
    plain.assert_close(tmp_path, model)


def test_a_sample_that_comes_again_gets_other_draws(tmp_path):
    noisy = type("Noisy", (Ids,), {"__getitem__": lambda self, index: random.getrandbits(40)})(3)
    assert len(set(by_epoch(seen(tmp_path, train=noisy, sampler=[1] * 12, epochs=1))[0])) == 12


def test_timm_s_scheduled_batches_reach_the_dataset_with_their_choice(tmp_path):
    from timm.data.scheduled_sampler import ScheduledBatchSampler

    keyed = type("Keyed", (Ids,), {"__getitem__": lambda self, key: key[1] if isinstance(key, tuple) else 0})(60)
    steps = seen(tmp_path, train=keyed, batch_sampler=ScheduledBatchSampler(range(60), [2, 5]), epochs=1)
    assert {tuple(micro) for _, micros in steps for micro in micros} == {(0, 0), (1,) * 5}


def test_a_sampler_has_equal_bits_on_any_processes_and_after_a_kill(tmp_path):
    sources.assert_exact(
        tmp_path, lambda: {"train": Ids(24), "sampler": data.WeightedRandomSampler(range(24), 26)}, drop_last=False
    )


def test_buckets_have_equal_bits_on_any_processes_and_after_a_kill(tmp_path):
    texts = [torch.arange(n % 9 + 1) + n for n in range(40)]
    pad = {"train": texts, "val": texts[:7], "collate": lambda samples: pad_sequence(samples, batch_first=True)}
    sources.assert_exact(tmp_path, lambda: pad | {"batch_sampler": Buckets(map(len, texts), 20)}, drop_last=False)


@given(st.lists(st.integers(0, 50), min_size=1, max_size=200), st.integers(50, 400))
def test_buckets_hold_each_sample_once_within_the_budget(lengths, budget):
    buckets, lengths = Buckets(lengths, budget), np.array(lengths)
    lists = list(buckets)
    assert len(lists) == len(buckets) and sorted(sum(lists, [])) == list(range(len(lengths)))  # noqa: RUF017
    assert all(len(own) * lengths[own].max() <= budget for own in lists)
    assert sum((len(own) + 1) * max(1, lengths[own].max()) <= budget for own in lists) <= 1  # all but one are full
    spans = sorted((lengths[own].min(), lengths[own].max()) for own in lists)
    assert all(before[1] <= after[0] for before, after in zip(spans, spans[1:], strict=False))  # noqa: RUF007


@pytest.mark.parametrize(
    ("lengths", "budget", "message"),
    [
        ([3, 90, 5], 64, "Sample 1 has 90 tokens.*Raise max_tokens to 90"),
        ([], 64, "one whole number for each sample"),
        ([1.5], 64, "one whole number for each sample"),
        ([-1], 64, "length -1"),
        ([3], 0, "max_tokens is 0"),
    ],
)
def test_bad_buckets_are_named(lengths, budget, message):
    with pytest.raises(InputError, match=message):
        Buckets(lengths, budget)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": data.DistributedSampler(Ids(12), 1, 0)}, "DistributedSampler, which gives each rank"),
        ({"batch_sampler": data.BatchSampler(data.DistributedSampler(Ids(12), 2, 0), 2, True)}, "DistributedSampler"),
        ({"sampler": iter(range(12))}, "has __len__"),
        ({"batch_sampler": data.BatchSampler(sources.Counting(12), 2, True)}, "has __len__"),
        ({"sampler": []}, "empty"),
        ({"sampler": range(13)}, "index 12, but the train dataset has 12"),
        ({"sampler": [[0, 1]] * 6}, "use batch_sampler="),
        ({"sampler": [0.5] * 6}, "whole numbers"),
        ({"sampler": torch.ones(12, dtype=torch.bool)}, "whole numbers"),
        ({"batch_sampler": range(12)}, "use sampler="),
        ({"batch_sampler": [[0], [1]]}, "3 micro-batches, but the batch_sampler gives only 2"),
        ({"batch_sampler": Buckets([1] * 11, 2)}, "11 lengths, but the train dataset has 12"),
        ({"sampler": range(12), "batch_sampler": [[0]]}, "Leave one out"),
        ({"sampler": range(12), "train": sources.Counting(12)}, "iterable dataset"),
    ],
)
def test_a_bad_sampler_is_named_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        toys.trainer(tmp_path / "run", **job(**{"train": Ids(12)} | options))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_whose_length_changes_is_named_once_the_steps_before_are_saved(tmp_path, workers):
    with pytest.raises(InputError, match=r"(?s)had the length 12, but gave 11 in epoch 3.*Step 4 is saved"):
        toys.trainer(tmp_path, **job(train=Ids(12), sampler=Changing(lambda own: own[1:]), workers=workers)).fit()
    assert by_epoch(seen(tmp_path, train=Ids(12), sampler=Changing(list), steps=6)) == [list(range(12))]


def test_a_sampler_that_comes_to_differ_between_ranks_is_named(tmp_path, capfd):
    sampler = Changing(lambda own: own[::-1] if torch.distributed.get_rank() == 2 else own)
    with pytest.raises(SystemExit, match="2"):
        toys.fit(tmp_path, 3, **job(train=Ids(12), sampler=sampler))
    assert re.search(r"(?s)gives the ranks different indices.*Step 4 is saved", capfd.readouterr().err)


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (None, "came from a sampler and now comes from the dataset"),
        (range(11, -1, -1), "the sampler gives other indices"),
        (range(6), "the sampler had the length 12 and now has 6"),
        (Changing(reversed), "other indices for epoch 3"),
    ],
)
def test_a_changed_sampler_is_noticed_on_a_resume(tmp_path, sampler, message):
    toys.trainer(tmp_path / "a", **job(train=Ids(12), sampler=Changing(list), steps=5)).fit()
    before = toys.contents(tmp_path / "a/checkpoints")
    with pytest.raises(InputError, match=message):
        toys.trainer(tmp_path / "a", **job(train=Ids(12), sampler=sampler)).fit()
    assert toys.contents(tmp_path / "a/checkpoints") == before
    assert len(seen(tmp_path / "b", train=Ids(12), sampler=sampler, steps=7, branch_from=tmp_path / "a")) == 2


def test_workers_do_not_read_ahead_of_what_validate_does_to_the_sampler(tmp_path):
    indices = list(range(12))

    def validate(trainer):
        indices.reverse()
        return {"loss": 0.0}

    steps = seen(tmp_path / "steps", train=Ids(12), sampler=indices, validate=validate, epochs=2)
    assert by_epoch(steps) == [[*range(12)], [*range(11, -1, -1)]]
    toys.trainer(tmp_path / "fit", **job(train=Ids(12), sampler=indices, validate=validate, epochs=2, workers=2)).fit()
    assert toys.outcome(tmp_path / "fit") == toys.outcome(tmp_path / "steps")


def test_weights_that_the_script_changes_resume_through_state(tmp_path):
    class Mining(data.WeightedRandomSampler):
        def state_dict(self):
            return {"weights": self.weights}

        def load_state_dict(self, state):
            self.weights = state["weights"]

    def run(folder, steps):
        sampler = Mining(torch.ones(12), 12)
        options = job(train=Ids(12), sampler=sampler, state={"sampler": sampler}, steps=steps)
        for progress in toys.trainer(tmp_path / folder, **options).steps():
            if progress.epoch_end:
                sampler.weights = sampler.weights * torch.arange(12)
        return lockstep.Run(tmp_path / folder).summary["weights_sha256"]

    assert [run("parts", steps) for steps in (3, 4, 8)][-1] == run("whole", 8)


@pytest.mark.parametrize("read_by", ["workers", "Tensors"])
@pytest.mark.parametrize("step", [4, 7])
def test_a_sampler_in_state_is_saved_as_the_loop_has_read_it(tmp_path, read_by, step):
    class Saved(Shuffling):
        def state_dict(self):
            return {"indices": self.indices}

        def load_state_dict(self, state):
            self.indices = state["indices"]

    def fit(folder, **options):
        sampler, pictures = Saved(24), toys.Pictures(24)
        train = lockstep.Tensors(pictures.images[..., :6, :6], pictures.labels) if read_by == "Tensors" else pictures
        options |= {"train": train, "workers": 2, "sampler": sampler, "state": {"sampler": sampler}}
        return toys.fit(tmp_path / folder, steps=10, val=None, keep_every=step, **options)["weights_sha256"]

    whole = fit("a")
    assert fit("branch", branch_from=f"{tmp_path / 'a'}@{step}") == whole
    for folder in ("a", "branch"):
        for checkpoint in lockstep.Run(tmp_path / folder).checkpoints()[1:]:
            shutil.rmtree(checkpoint)
        assert fit(folder) == whole


def test_a_branch_that_adds_or_drops_a_batch_sampler_begins_its_epoch_again(tmp_path):
    options, lists = (
        {"train": Ids(12), "batch_size": 4, "micro_batch_size": 2, "shuffle": False},
        [[0], [1, 2], [3], [4]],
    )
    seen(tmp_path / "a", steps=2, **options)
    added = seen(tmp_path / "b", steps=3, batch_sampler=lists, branch_from=tmp_path / "a", **options)
    dropped = seen(tmp_path / "c", steps=4, branch_from=tmp_path / "b", **options)
    assert (by_epoch(added), by_epoch(dropped)) == ([[0, 1, 2]], [[0, 1, 2, 3]])

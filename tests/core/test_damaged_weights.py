"""Whatever reads weights checks their hash, and a resume or a branch gets round damage or says why it cannot."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import plain, toys
from torch import nn

import lockstep
from lockstep.recipes.vision import weight_files
from lockstep.run.tensors import frozen


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


def with_a_base(is_frozen=True):
    model = plain.network()
    model.base = nn.Parameter(torch.randn(300_000), requires_grad=not is_frozen)
    return model


JOB = plain.job(model=with_a_base, val=plain.DATA, ema=0.5, checkpoint_every=4)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    toys.fit(run_dir := tmp_path_factory.mktemp("finished"), **JOB)
    return run_dir


@pytest.fixture
def run(original, tmp_path):
    return lockstep.Run(shutil.copytree(original, tmp_path / "run"))


def start_from(source):
    return toys.trainer("unused", **JOB, init_from=source)


@pytest.mark.parametrize(("which", "name"), [("last", "model"), ("ema", "ema"), ("best", "best")])
def test_a_damaged_file_is_refused_even_as_a_copy_and_the_training_command_mends_it(run, original, which, name):
    flip_a_bit(path := run.path / f"{name}.safetensors")
    with pytest.raises(lockstep.InputError, match=rf"{name}\.safetensors is damaged.*training command"):
        run.weights(which)
    with pytest.raises(lockstep.InputError, match="is damaged"):
        weight_files.read(path)  # the --weights of the image recipes
    with pytest.raises(lockstep.InputError, match="is damaged"):
        start_from(shutil.copy(path, run.path.with_name("copy.safetensors")))
    toys.fit(run.path, **JOB)
    assert path.read_bytes() == (original / path.name).read_bytes()


@pytest.mark.parametrize(("which", "name"), [("last", "model"), ("ema", "ema"), ("best", "best")])
def test_a_file_that_carries_no_hash_is_checked_against_its_run(tmp_path, which, name):
    run = lockstep.Run(shutil.copytree(Path(__file__).with_name("released_formats") / "2", tmp_path / "run"))
    flip_a_bit(run.path / f"{name}.safetensors")
    with pytest.raises(lockstep.InputError, match="is damaged"):
        run.weights(which)


def test_weights_that_were_edited_and_saved_elsewhere_are_taken(run):
    edited = load_file(run.path / "model.safetensors") | {"0.bias": torch.ones(8)}
    save_file(edited, path := run.path.with_name("edited.safetensors"))
    assert start_from(path).model[0].bias.tolist() == [1] * 8


@pytest.mark.parametrize("pattern", ["frozen-*", "step-00000008/model.safetensors"])
def test_no_reader_takes_a_damaged_checkpoint_or_an_earlier_one_in_its_place(run, pattern):
    (run.path / "summary.json").unlink()  # as after a kill
    flip_a_bit(next((run.path / "checkpoints").glob(pattern)))
    for read in (
        lambda: run.weights("last"),
        lambda: run.weights("ema", step=8),
        lambda: run.weights("best", step=8),
        lambda: start_from(run.path),
        lambda: start_from(run.checkpoints()[-1]),
        lambda: toys.trainer("unused", **JOB, branch_from=run.path),
    ):
        with pytest.raises(lockstep.InputError, match="damaged"):
            read()


def test_a_resume_goes_back_to_a_checkpoint_that_does_not_need_the_damaged_frozen_weights(tmp_path):
    def train(run_dir, steps):
        trainer = toys.trainer(run_dir, **plain.job(model=lambda: with_a_base(False), checkpoint_every=2, steps=steps))
        for progress in trainer.steps():
            if progress.step == 3:
                trainer.model.base.requires_grad_(False).mul_(2)
        return lockstep.Run(run_dir).summary["weights_sha256"]

    train(tmp_path / "a", 4)
    (tmp_path / "a/model.safetensors").unlink()
    flip_a_bit(next((tmp_path / "a/checkpoints").glob("frozen-*")))
    (leftover := tmp_path / "a/checkpoints/.tmp-shards-0f-old").mkdir()
    assert train(tmp_path / "a", 6) == train(tmp_path / "b", 6) and not leftover.exists()


def test_pruning_frozen_weights_does_not_read_the_kept_checkpoints_again(run, monkeypatch):
    frozen.prune(run.path)
    monkeypatch.setattr(Path, "read_bytes", None)
    frozen.prune(run.path)
    assert len(list(run.path.glob("checkpoints/frozen-*"))) == 1


def test_a_branch_whose_parent_prunes_its_checkpoint_has_all_it_needs_or_says_so(run, tmp_path):
    def pruning():
        shutil.rmtree(run.checkpoints()[0])
        return with_a_base()

    with pytest.raises(lockstep.InputError, match=r"parent has removed.*keep_every"):
        toys.trainer(tmp_path / "early", **JOB | {"model": pruning}, branch_from=f"{run.path}@4")
    branch = toys.trainer(tmp_path / "branch", **JOB, branch_from=run.path)
    shutil.rmtree(run.path / "checkpoints")
    branch.fit()
    assert (tmp_path / "branch/best.safetensors").read_bytes() == (run.path / "best.safetensors").read_bytes()

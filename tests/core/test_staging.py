"""A save needs little memory, holds the state of its own step however slow the disk is, and waits for every rank."""

import re
import resource
import signal
import threading
import time

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import plain, toys
from support.ranks import on_ranks
from torch import nn

import lockstep
from lockstep.checkpoint import writer
from lockstep.cluster import world
from lockstep.run import manifest
from lockstep.run.tensors import checkpoints, pieces, weights
from lockstep.run.tensors.shards import Shards

TYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64]
SHARDED = [{"shard_optimizer": True}, {"strategy": "fsdp"}]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.dictionaries(st.text(max_size=4), st.tuples(st.sampled_from(TYPES), st.lists(st.integers(0, 5), max_size=3))))
def test_files_in_pieces_are_those_of_the_safetensors_library(tmp_path_factory, layout):
    folder, generator = tmp_path_factory.mktemp("pieces"), torch.Generator().manual_seed(0)
    tensors = {name: torch.randint(9, shape, generator=generator).to(kind) for name, (kind, shape) in layout.items()}
    save_file(tensors, folder / "theirs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "BYTES", 16)
        weights.write(folder / "ours", pieces.read(folder / "theirs"))
        in_pieces = weights.sha256(tensors)
    torch.testing.assert_close(load_file(folder / "ours"), tensors, atol=0, rtol=0)
    assert in_pieces == weights.sha256(tensors)


def test_saving_on_a_cpu_takes_one_copy_of_the_weights_and_none_of_the_optimizer(tmp_path):
    def model():
        return nn.ParameterList(torch.ones(2**20) for _ in range(32))

    def main():
        job = plain.job(model=model, step=lambda model, batch: {"loss": sum(p.sum() for p in model) * batch[1]})
        job |= {"optimizer": lambda model: torch.optim.Adam(model.parameters()), "micro_batch_size": 12}
        trainer = toys.trainer(tmp_path, **job | {"steps": 4, "checkpoint_every": 2, "ema": 0.9})
        before = psutil.Process().memory_info().rss
        trainer.fit()
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 2**27

    # Adam's two moments, the sum, a gradient and the staging make 5. Staging the state would add 3.
    assert on_ranks(main, 2)[0] < 6.5


@pytest.mark.parametrize(
    ("options", "room"), [({}, 2000), (SHARDED[0], 2000), (SHARDED[1], 0)], ids=["whole", "shard_optimizer", "fsdp"]
)
def test_what_does_not_fit_in_the_staging_is_read_before_it_changes(tmp_path, monkeypatch, options, room):
    job = options | {"steps": 4, "checkpoint_every": 1, "keep_checkpoints": 4, "ema": 0.5, "eval_every": 2}
    toys.fit(tmp_path / "a", 2, **job)
    monkeypatch.setattr(writer, "_MOST_BYTES", room)  # the weights have 1000 bytes
    write = weights.write
    monkeypatch.setattr(weights, "write", lambda *args, **options: time.sleep(0.03) or write(*args, **options))
    toys.fit(tmp_path / "b", 2, **job)
    for both in zip(*(lockstep.Run(tmp_path / name).checkpoints() for name in "ab"), strict=True):
        first, second = (checkpoints.Stored(path, manifest.read(path)) for path in both)
        torch.testing.assert_close(first.model | first.state(), second.model | second.state(), atol=0, rtol=0)
    assert toys.outcome(tmp_path / "a") == toys.outcome(tmp_path / "b")


@pytest.mark.parametrize("options", SHARDED, ids=["shard_optimizer", "fsdp"])
def test_steps_go_on_while_a_rank_writes_and_the_checkpoint_waits_for_it(tmp_path, monkeypatch, options):
    def main():
        disk_is_free, write = threading.Event(), weights.write
        if world.current().rank == 2:
            monkeypatch.setattr(
                weights, "write", lambda *args, **options: disk_is_free.wait(300) and write(*args, **options)
            )
        for progress in toys.trainer(tmp_path, steps=7, checkpoint_every=4, **options).steps():
            if progress.step == 6:
                early = manifest.checkpoints(tmp_path)
                world.current().barrier()
                disk_is_free.set()
        return early

    assert on_ranks(main, 3) == [[]] * 3
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-00000004", "step-00000007"]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_shard_that_cannot_be_written_stops_all_ranks_and_keeps_the_old_checkpoint(tmp_path, capfd, rank):
    def model():
        return nn.Sequential(nn.Flatten(), nn.Linear(36, 900), nn.Linear(900, 36), nn.Linear(36, 3))

    def main():
        trainer = toys.trainer(tmp_path, model=model, shard_optimizer=True, checkpoint_every=5, keep_checkpoints=1)
        for progress in trainer.steps():
            if progress.step == 7 and trainer.rank == rank:
                while not lockstep.Run(tmp_path).checkpoints():
                    time.sleep(0.01)
                resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            elif progress.step == 7:
                Shards.write = late_write

    def late_write(shards, *arguments, write=Shards.write):
        time.sleep(0.5)  # the other rank fails meanwhile
        (tmp_path / "found").write_text(str(shards.folder.exists()))
        write(shards, *arguments)

    with pytest.raises(SystemExit) as ended:
        lockstep.launch(main, nproc=2)
    assert ended.value.code == 1 and (tmp_path / "found").read_text() == "True"
    assert re.search(f"Could not write {tmp_path}/checkpoints/step-00000010: File too large", capfd.readouterr().err)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000005"]

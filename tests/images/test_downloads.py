import errno
import fcntl
import hashlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from support.pictures import serving
from support.ranks import on_ranks

from lockstep import InputError
from lockstep.datasets import cache_dir, download, once

CONTENT = os.urandom(3 << 20)
CHECKSUM = f"sha256:{hashlib.sha256(CONTENT).hexdigest()}"


@pytest.fixture(autouse=True)
def no_mirror(private_cache, monkeypatch):
    monkeypatch.delenv("LOCKSTEP_MIRROR")  # These tests give loopback addresses themselves.


def four_ranks_download(files, tmp_path, monkeypatch):
    """The server answers only once all four ranks have gone for the lock."""
    flock = fcntl.flock

    def announce(*arguments):
        (tmp_path / f"arrived-{os.getpid()}").touch()
        return flock(*arguments)

    def wait_for_all():
        deadline = time.monotonic() + 15
        while len(list(tmp_path.glob("arrived-*"))) < 4 and time.monotonic() < deadline:
            time.sleep(0.01)

    def fetch():
        try:
            return (
                download(f"{address}/set.bin", tmp_path / "to" / "set.bin", checksum=CHECKSUM).read_bytes() == CONTENT
            )
        except InputError as error:
            return str(error)

    monkeypatch.setattr(fcntl, "flock", announce)
    with serving(files, wait_for_all) as (address, asked):
        return on_ranks(fetch, 4), asked


def test_four_ranks_that_need_a_slow_download_fetch_it_once(tmp_path, monkeypatch):
    assert four_ranks_download({"set.bin": CONTENT}, tmp_path, monkeypatch) == ([True] * 4, ["set.bin"])


def test_a_failed_download_reaches_every_rank_and_says_what_to_put_where(tmp_path, monkeypatch):
    messages, asked = four_ranks_download({}, tmp_path, monkeypatch)
    assert asked == ["set.bin"]
    assert len(set(messages)) == 1
    assert "404" in messages[0] and f"copy it to {tmp_path / 'to' / 'set.bin'}" in messages[0]


def test_wrong_bytes_are_not_kept_and_a_later_try_starts_afresh(tmp_path):
    files = {"set.bin": CONTENT[:-1]}
    with serving(files) as (address, _):
        with pytest.raises(InputError, match="checksum"):
            download(f"{address}/set.bin", tmp_path / "set.bin", checksum=CHECKSUM)
        assert not (tmp_path / "set.bin").exists()
        files["set.bin"] = CONTENT
        assert download(f"{address}/set.bin", tmp_path / "set.bin", checksum=CHECKSUM).read_bytes() == CONTENT


def test_the_next_address_is_tried_when_one_fails(tmp_path):
    with serving({"b/set.bin": b"<html>", "c/set.bin": CONTENT}) as (address, asked):
        download([f"{address}/{name}/set.bin" for name in "abc"], tmp_path / "set.bin", checksum=CHECKSUM[:15])
    assert asked == ["a/set.bin", "b/set.bin", "c/set.bin"]
    assert (tmp_path / "set.bin").read_bytes() == CONTENT


def test_a_mirror_replaces_every_address(tmp_path, monkeypatch):
    with serving({"mirror/set.bin": CONTENT}) as (address, asked):
        monkeypatch.setenv("LOCKSTEP_MIRROR", f"{address}/mirror/")
        download(f"{address}/origin/set.bin", tmp_path / "set.bin", checksum=CHECKSUM)
    assert asked == ["mirror/set.bin"]


def test_a_killed_maker_leaves_nothing_that_looks_whole(tmp_path):
    def die_halfway(path):
        path.write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)

    target = tmp_path / "made" / "table[1].txt"
    child = multiprocessing.get_context("fork").Process(target=once, args=(target, die_halfway))
    child.start()
    child.join()
    assert not target.exists()
    assert once(target, lambda path: path.write_text("whole")).read_text() == "whole"
    assert [path.name for path in target.parent.iterdir() if path.suffix != ".lock"] == [target.name]


@pytest.mark.parametrize("refusal", [errno.ENOLCK, 524], ids=["NFS", "DVS"])
def test_without_locks_three_ranks_make_a_folder_at_once_and_all_get_one_whole_copy(tmp_path, monkeypatch, refusal):
    def refuse(*arguments):
        raise OSError(refusal, "No locks")

    def make(folder):
        folder.mkdir()
        (folder / "first").write_text(str(os.getpid()))
        torch.distributed.barrier()
        (folder / "second").write_text(str(os.getpid()))

    monkeypatch.setattr(fcntl, "flock", refuse)
    seen = on_ranks(lambda: [path.read_text() for path in once(tmp_path / "set", make).iterdir()], 3)
    assert seen == [[seen[0][0]] * 2] * 3
    assert {path.name for path in tmp_path.glob("*set*")} == {"set", ".set.lock"}


def test_a_cache_that_cannot_be_written_names_the_variable(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="LOCKSTEP_CACHE"):
        once(tmp_path / "file" / "table", lambda path: path.touch())


def test_the_cache_follows_its_variable_and_then_xdg(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_dir() == tmp_path / "cache"
    monkeypatch.delenv("LOCKSTEP_CACHE")
    assert cache_dir() == tmp_path / "xdg" / "lockstep"


def test_the_package_and_the_recipes_import_without_torch():
    modules = "lockstep.datasets, " + ", ".join(
        f"lockstep.recipes.{n}" for n in ("nice", "cifar10", "finetune", "classify")
    )
    code = f"import sys, {modules}; print(sorted({{'torch', 'numpy', 'PIL'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"

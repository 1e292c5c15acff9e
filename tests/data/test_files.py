"""Token files and tar shards."""

import os
import pickle
import resource
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
import torch
import webdataset
from support import sources, toys
from support.sources import job, write_shards, write_tar, write_with_header

import lockstep
from lockstep import InputError
from lockstep.datasets import Shards, Tokens

IDS = np.random.default_rng(0).integers(50_000, size=41)


def raw(path, tokens):
    tokens.tofile(path)
    return path


def npy(path, tokens):
    with open(path, "wb") as file:
        np.save(file, tokens)
    return path


def cut(path, count):
    os.truncate(path, path.stat().st_size - count)
    return path


@pytest.mark.parametrize(
    ("write", "dtype"),
    [
        (lambda path: raw(path, IDS.astype(np.uint16)), "uint16"),
        (lambda path: raw(path, IDS.astype(np.uint32)), np.uint32),
        (lambda path: raw(path, IDS.astype(np.int32)), torch.int32),
        (lambda path: npy(path, IDS.astype(np.uint16)), None),
        (lambda path: npy(path, IDS.astype(">i8")[None]), "uint16"),
        (lambda path: write_with_header(path, IDS.astype(np.uint16)), None),
        (lambda path: write_with_header(path, IDS.astype(np.uint32), 20240801, 7), None),
    ],
)
def test_each_format_gives_the_same_samples(tmp_path, capsys, write, dtype):
    tokens = Tokens(write(tmp_path / "a.bin"), 8, dtype)
    assert [own.tolist() for own in tokens] == [IDS[at : at + 9].tolist() for at in range(0, 40, 8)]
    assert (tokens[-1].dtype, capsys.readouterr().err) == (torch.int64, "")


def test_a_subclass_of_tokens_gives_its_own_samples_in_a_batch_too(tmp_path):
    class Inputs(Tokens):
        def __getitem__(self, index):
            return super().__getitem__(index)[:-1]

    assert next(iter(torch.utils.data.DataLoader(Inputs(npy(tmp_path / "a.npy", IDS), 4), 2))).tolist() == [
        IDS[:4].tolist(), IDS[4:8].tolist(),
    ]  # fmt: skip


def test_no_sample_spans_two_files_however_they_are_named(tmp_path):
    files = [npy(tmp_path / f"part{n}.npy", IDS[:size]) for n, size in enumerate([16, 3, 17])]
    (tmp_path / "README.txt").write_text("")
    expected = [IDS[:9].tolist(), IDS[:9].tolist(), IDS[8:17].tolist()]
    for named in (files, set(files), tmp_path, f"{tmp_path}/part*.npy", f"{tmp_path}/part{{0..2}}.npy"):
        assert [own.tolist() for own in pickle.loads(pickle.dumps(Tokens(named, 8)))] == expected


def test_more_files_than_may_be_open_at_once(tmp_path):
    for number in range(300):
        npy(tmp_path / f"{number:03}.npy", np.array([number, 0]))

    def main():
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 200,) * 2)
        return [int(own[0]) for own in Tokens(tmp_path, 1).__getitems__(range(300))]

    assert lockstep.launch(main, nproc=2) == list(range(300))


@pytest.mark.parametrize(
    ("write", "dtype", "message"),
    [
        (lambda path: raw(path, IDS.astype(np.uint16)), None, "cannot be told.*dtype=.*look like uint16"),
        (lambda path: raw(path, IDS.astype(np.uint32)), None, "look like uint32"),
        (lambda path: raw(path, IDS.astype(np.uint16)), "uint32", "82 bytes, which is no whole number of uint32"),
        (lambda path: raw(path, IDS), "float32", "whole numbers"),
        (lambda path: raw(path, IDS[:0]), "uint16", "is empty"),
        (lambda path: npy(path, IDS[:8]), None, "needs 9 tokens.*has 8"),
        (lambda path: npy(path, IDS / 2), None, "holds float64"),
        (lambda path: npy(path, IDS.astype(object)), None, "holds object"),
        (lambda path: npy(path, IDS[:40].reshape(4, 10)), None, r"shape \(4, 10\)"),
        (lambda path: cut(npy(path, IDS), 8), None, "gives 41 tokens.*cut"),
        (lambda path: cut(write_with_header(path, IDS.astype(np.uint16)), 2), None, "gives 41 tokens.*cut"),
        (lambda path: write_with_header(path, IDS, version=9), None, "version 9"),
        (lambda path: raw(path.with_suffix(".bin.gz"), IDS), "uint16", "Unpack"),
        (lambda path: path, None, "There is no file"),
        (lambda path: path.parent, None, "has no .bin or .npy files"),
        (lambda path: [], None, "no file names"),
    ],
)
def test_a_bad_token_file_is_named(tmp_path, write, dtype, message):
    with pytest.raises(InputError, match=message):
        Tokens(write(tmp_path / "a.bin"), 8, dtype)


def test_an_unlikely_dtype_gets_a_warning(tmp_path, capsys):
    Tokens(raw(tmp_path / "a.bin", IDS.astype(np.uint32)), 8, "uint16")
    Tokens(raw(tmp_path / "b.bin", IDS[:40].astype(np.uint16)), 8, "uint32")
    assert capsys.readouterr().err.count("Check the dtype") == 2


def test_token_files_may_move_but_not_change(tmp_path):
    def trainer(path, tokens):
        return toys.trainer(tmp_path / "run", **job(train=Tokens(npy(tmp_path / path, tokens), 2), steps=2))

    trainer("a.npy", IDS).fit()
    assert trainer("moved.npy", IDS).step == 2
    with pytest.raises(InputError, match="other content"):
        trainer("a.npy", IDS + (np.arange(41) == 17))


def test_a_token_file_may_get_another_mode_but_not_other_content_with_its_old_time(tmp_path):
    tokens = Tokens(path := npy(tmp_path / "a.npy", IDS), 2)
    before = os.stat(path)
    os.chmod(path, 0o600)
    assert tokens[0].tolist() == IDS[:3].tolist()
    touched = os.stat(path).st_ctime_ns
    while os.stat(path).st_ctime_ns == touched:  # that clock is coarse
        npy(path, IDS + 1)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match=r"a\.npy has been changed"):
        tokens[0]


def test_a_npy_header_that_is_no_python_is_named(tmp_path):
    path = tmp_path / "a.npy"
    npy(path, IDS)
    path.write_bytes(path.read_bytes().replace(b"}", b" ", 1))
    with pytest.raises(InputError, match=r"header of .*a\.npy is damaged"):
        Tokens(path, 2)


def test_a_shard_that_is_cut_inside_a_member_larger_than_any_memory_is_named(tmp_path):
    member = tarfile.TarInfo("0001.mp4")
    member.size = 2**50
    (tmp_path / "a.tar").write_bytes(member.tobuf() + b"x" * 10240)
    with pytest.raises(InputError, match=r"a\.tar is cut short.*inside 0001\.mp4"):
        Shards(tmp_path / "a.tar")


def test_a_token_file_that_is_cut_during_a_run_is_named_after_a_save(tmp_path):
    trainer = toys.trainer(tmp_path / "run", **job(train=Tokens(path := npy(tmp_path / "a.npy", IDS), 2)))
    with pytest.raises(InputError, match=r"(?s)a.npy has been changed or cut.*Step 1 is saved"):
        for _ in trainer.steps():
            cut(path, 300)


def test_tokens_have_equal_bits_on_any_processes_and_after_a_kill(tmp_path):
    files = [npy(tmp_path / "a.npy", IDS), write_with_header(tmp_path / "b.bin", IDS[::-1].astype(np.uint16))]
    sources.assert_exact(tmp_path, lambda: {"train": Tokens(files, 3), "val": Tokens(files[0], 3)})


def as_webdataset_reads(pattern):
    samples = webdataset.WebDataset(str(pattern), shardshuffle=False)
    return [{key: own[key] for key in own.keys() - {"__url__", "__local_path__"}} for own in samples]


def test_shards_give_what_webdataset_does_and_are_indexed_once(tmp_path, capsys):
    expected = as_webdataset_reads(pattern := write_shards(tmp_path))
    assert list(Shards(pattern)) == expected and len(expected) == 40
    assert "Indexing 4 shards" in capsys.readouterr().err
    assert Shards(tmp_path, transform=lambda sample: sample["cls"])[-1] == b"39"
    assert capsys.readouterr().err == ""


def test_a_damaged_index_is_named(tmp_path):
    shards = Shards(pattern := write_shards(tmp_path, 20))
    os.truncate(index := shards._indexes[0].path, 300)
    with pytest.raises(InputError, match=r"is damaged\. Delete it"):
        Shards(pattern)
    os.remove(index)
    assert len(Shards(pattern)) == 20


def test_a_shard_from_the_tar_command_reads_as_in_webdataset(tmp_path):
    (folder := tmp_path / "files" / ("long" * 30) / "v1.2").mkdir(parents=True)
    for name in ("a.JPG", "a.seg.png", "b.jpg", "empty.txt", "é.txt", "README"):
        (folder / name).write_bytes(name.encode() * (name != "empty.txt"))
    subprocess.run(["tar", "--sort=name", "-cf", tmp_path / "a.tar", "-C", tmp_path / "files", "."], check=True)
    expected = [own for own in as_webdataset_reads(tmp_path / "a.tar") if not own["__key__"].endswith("v1")]
    assert list(Shards(tmp_path / "a.tar")) == expected and len(expected) == 4


PAIRS = [("a.x", b"1" * 600), ("a.y", b"2"), ("b.x", b"3"), ("b.y", b"4")]


def changed(path, at, content):
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(content)
    return path


def cut_at(path, size):
    os.truncate(write_tar(path, PAIRS), size)
    return path


def with_link(path):
    with tarfile.open(write_tar(path, PAIRS), "a") as tar:
        link = tarfile.TarInfo("b.z")
        link.type, link.linkname = tarfile.LNKTYPE, "a.x"
        tar.addfile(link)
    return path


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: cut_at(path, 700), "a.tar is cut short"),
        (lambda path: cut_at(path, 2560), "a.tar is cut short"),  # just between two samples
        (lambda path: cut_at(path, 2600), "a.tar is cut short"),
        (lambda path: cut_at(path, 0), "no tar file"),
        (lambda path: changed(write_tar(path, PAIRS), 2560, b"?"), "damaged"),
        (lambda path: write_tar(path, PAIRS, "w:gz"), "compressed.*gunzip"),
        (lambda path: write_tar(path, PAIRS, "w:xz"), "compressed.*unxz"),
        (lambda path: write_tar(path, []), "empty"),
        (lambda path: write_tar(path, PAIRS[::2] + PAIRS[1::2]), "sample a do not follow each other"),
        (lambda path: write_tar(path, PAIRS[:1] * 2), "a.x twice"),
        (with_link, "b.z .* is a link"),
        (lambda path: f"{write_tar(path, PAIRS).parent}/{{a,b}}.tar", "no file .*b.tar, which is part of"),
        (lambda path: "https://example.org/a.tar", "files on disk"),
    ],
)
def test_a_bad_shard_is_named(tmp_path, write, message):
    with pytest.raises(InputError, match=message):
        Shards(write(tmp_path / "a.tar"))


def test_a_shard_may_move_but_a_changed_byte_is_noticed_even_with_the_old_time(tmp_path):
    shards, status = Shards(path := write_tar(tmp_path / "a.tar", PAIRS)), (tmp_path / "a.tar").stat()
    assert Shards(shutil.copy(path, tmp_path / "moved.tar")).fingerprint == shards.fingerprint
    os.utime(changed(path, 900, b"?"), ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(InputError, match=r"a\.tar has been changed"):
        shards[0]
    assert Shards(path).fingerprint != shards.fingerprint and b"?" in Shards(path)[0]["x"]


def test_shards_have_equal_bits_on_any_processes_and_after_a_kill(tmp_path):
    pattern = write_shards(tmp_path)
    sources.assert_exact(
        tmp_path, lambda: {"train": Shards(pattern, lambda own: int(own["cls"]) + np.random.randint(9))}
    )

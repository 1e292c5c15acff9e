import gzip
import hashlib
import os
import pickle
import shutil
import struct
import tarfile

import numpy as np
import pytest
from support.pictures import cifar_batches, cifar_binary, idx, mnist_files, serving

from lockstep import InputError, datasets
from lockstep.datasets import cifar
from lockstep.datasets.idx import MD5

IMAGES = "train-images-idx3-ubyte"


def pixels(images):
    return np.stack([picture for picture, _ in images])


@pytest.mark.parametrize("layout", ["{}.gz", "{}", "MNIST/raw/{}", "{0}/{0}", "dotted", "unpacked by a browser"])
def test_mnist_reads_alike_however_it_was_unpacked(tmp_path, layout):
    arrays = mnist_files(tmp_path / "original")
    for name, array in arrays.items():
        special = {"dotted": name.replace("-idx", ".idx"), "unpacked by a browser": f"{name}.gz"}
        path = tmp_path / "data" / special.get(layout, layout.format(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(idx(array)) if layout == "{}.gz" else idx(array))
    data = datasets.mnist(tmp_path / "data", val_fraction=0)
    assert np.array_equal(pixels(data["train"])[..., 0], arrays[IMAGES])
    assert np.array_equal(data["test"].labels, arrays["t10k-labels-idx1-ubyte"])


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[: len(whole) // 2],
        lambda whole: gzip.decompress(whole)[:-784],
        lambda whole: whole[:100] + bytes(50) + whole[150:],
        lambda whole: b"",
        lambda whole: b"<html>403 Forbidden</html>",
        lambda whole: idx(np.zeros((119, 28, 28))),
        lambda whole: idx(np.zeros((120, 14, 14))),
    ],
    ids=["cut gzip", "cut idx", "garbled", "empty", "html", "fewer than the labels", "other size"],
)
def test_a_cut_or_damaged_mnist_file_is_named_and_left_alone(tmp_path, damage):
    mnist_files(tmp_path)
    file = tmp_path / f"{IMAGES}.gz"
    damaged = damage(file.read_bytes())
    file.write_bytes(damaged)
    with pytest.raises(InputError, match=IMAGES):
        datasets.mnist(tmp_path)
    assert file.read_bytes() == damaged


def test_a_partial_copy_names_what_is_missing(tmp_path):
    mnist_files(tmp_path / "mnist")
    (tmp_path / "mnist" / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(InputError, match=r"Add t10k-labels-idx1-ubyte\.gz"):
        datasets.mnist(tmp_path / "mnist")
    cifar_binary(tmp_path)
    (tmp_path / "cifar-10-batches-bin" / "data_batch_3.bin").unlink()
    with pytest.raises(InputError, match=r"Add data_batch_3\.bin"):
        datasets.cifar10(tmp_path)


@pytest.mark.parametrize("reader", ["mnist", "cifar10"])
def test_a_mistyped_folder_is_refused_and_not_downloaded_over(tmp_path, reader):
    with pytest.raises(InputError, match="typo is not a folder"):
        getattr(datasets, reader)(tmp_path / "typo")


def test_without_a_network_the_error_says_which_files_go_where(private_cache):
    with pytest.raises(InputError) as caught:
        datasets.mnist()
    assert str(private_cache / "mnist") in str(caught.value)
    assert all(f"{name}.gz" in str(caught.value) for name in MD5)
    with pytest.raises(InputError, match=f"copy it to {private_cache}/cifar10/cifar-10-python.tar.gz"):
        datasets.cifar10()


def test_real_mnist_is_fetched_once_passes_its_checksums_and_splits_85_to_15(data_dir, tmp_path, monkeypatch):
    with serving({path.name: path.read_bytes() for path in (data_dir / "mnist").glob("*.gz")}) as (address, asked):
        monkeypatch.setenv("LOCKSTEP_MIRROR", address)
        datasets.mnist()
        data = datasets.mnist()
    assert len(asked) == 4
    assert len(data["train"]) + len(data["val"]) == 60_000 and abs(len(data["val"]) - 9_000) <= 5
    assert data["test"].labels[:10].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]
    assert pixels(data["test"]).mean() / 255 == pytest.approx(0.1325, abs=1e-4)
    assert not {p.tobytes() for p, _ in data["train"]} & {p.tobytes() for p, _ in data["val"]}


def python2_pickle(rows, labels):
    """The opcodes of the official files, which Python 2 and an old NumPy wrote."""
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01M" + struct.pack("<H", len(rows)) + b"M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89T" + struct.pack("<I", rows.size) + rows.tobytes() + b"tb"
    )
    return b"\x80\x02}(U\x04data" + array + b"U\x06labels](" + b"".join(b"K" + bytes([n]) for n in labels) + b"eu."


def cifar_pickled(root, protocol="python2"):
    folder = root / "cifar-10-batches-py"
    folder.mkdir(parents=True)
    for name, (rows, labels) in cifar_batches().items():
        batch = {b"data": rows, b"labels": labels}
        (folder / name).write_bytes(
            python2_pickle(rows, labels) if protocol == "python2" else pickle.dumps(batch, protocol)
        )
    return root


@pytest.mark.parametrize("protocol", ["python2", 2, 4, 5])
def test_both_cifar_layouts_give_the_same_pictures(tmp_path, protocol):
    binary = datasets.cifar10(cifar_binary(tmp_path / "bin"))
    pickled = datasets.cifar10(cifar_pickled(tmp_path / "py", protocol))
    assert {name: images.fingerprint for name, images in pickled.items()} == {
        n: i.fingerprint for n, i in binary.items()
    }
    rows, labels = cifar_batches()["test_batch"]
    picture, label = pickled["test"][3]
    assert label == labels[3]
    assert picture[5, 7].tolist() == [rows[3, channel * 1024 + 5 * 32 + 7] for channel in range(3)]


def test_a_pickled_batch_cannot_run_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (cifar_pickled(tmp_path) / "cifar-10-batches-py" / "data_batch_2").write_bytes(pickle.dumps({b"data": Touch()}))
    with pytest.raises(InputError, match=r"data_batch_2 .* asks to run \w+\.mkdir"):
        datasets.cifar10(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("layout", [cifar_binary, cifar_pickled])
def test_a_cut_cifar_batch_is_named(tmp_path, layout):
    (file,) = layout(tmp_path / "data").glob("*/data_batch_4*")
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(InputError, match="data_batch_4"):
        datasets.cifar10(tmp_path / "data")


def test_the_cifar_archive_is_read_in_place_or_downloaded(tmp_path, monkeypatch):
    expected = datasets.cifar10(cifar_pickled(tmp_path / "data"))["train"].fingerprint
    archive = tmp_path / "data" / "cifar-10-python.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(tmp_path / "data" / "cifar-10-batches-py", "cifar-10-batches-py")
    shutil.rmtree(tmp_path / "data" / "cifar-10-batches-py")
    assert datasets.cifar10(tmp_path / "data")["train"].fingerprint == expected
    assert os.listdir(tmp_path / "data") == [archive.name]

    monkeypatch.setattr(cifar, "MD5", hashlib.md5(archive.read_bytes()).hexdigest())
    with serving({archive.name: archive.read_bytes()}) as (address, _):
        monkeypatch.setenv("LOCKSTEP_MIRROR", address)
        assert datasets.cifar10()["train"].fingerprint == expected

    archive.write_bytes(archive.read_bytes()[:50_000])
    with pytest.raises(InputError, match="not a whole CIFAR-10 archive"):
        datasets.cifar10(archive)


def test_real_cifar_has_its_published_channel_means(data_dir):
    data = datasets.cifar10(data_dir / "cifar10_subset", val_fraction=0)
    assert (len(data["train"]), len(data["test"])) == (4000, 1000)
    assert pixels(data["train"]).mean((0, 1, 2)) / 255 == pytest.approx([0.4937, 0.4834, 0.4476], abs=1e-4)


@pytest.mark.parametrize("load", [datasets.mnist, datasets.cifar10])
def test_a_folder_without_the_set_is_refused_and_nothing_is_downloaded_in_its_place(load, tmp_path):
    with pytest.raises(InputError, match=r"has none of .* leave --data out"):
        load(tmp_path)

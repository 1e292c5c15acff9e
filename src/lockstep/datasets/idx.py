"""MNIST, in its official idx files."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from lockstep.datasets.cache import cache_dir
from lockstep.datasets.downloads import download
from lockstep.datasets.images import Images, hold_out, in_memory
from lockstep.errors import InputError

MIRRORS = ("https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/")
MD5 = {
    "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
}
_PLACES = (".", "raw", "MNIST/raw", "MNIST", "mnist")
_FIX = "Replace it with a whole copy."


def mnist(root: str | Path | None = None, *, val_fraction: float = 0.15, seed: int = 42) -> dict[str, Images]:
    """Return MNIST's `train`, `val` and `test` images, 28 x 28 x 1. `val` is a seeded share of the training files.

    The four idx files may be in `root` or where torchvision puts them below it, gzipped or not. Without `root`,
    they are downloaded to the cache.
    """
    files = _download() if root is None else _find(Path(root).expanduser())
    train, test = (_pair(files[first], files[first + 1]) for first in (0, 2))
    return {**hold_out(train, val_fraction, seed), "test": test}


def _find(root: Path) -> list[Path]:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give the folder with MNIST's files, or none to download them.")
    places = [{name: _spelling(root / place, name) for name in MD5} for place in _PLACES]
    found = max(places, key=lambda files: sum(map(bool, files.values())))
    missing = [f"{name}.gz" for name, path in found.items() if path is None]
    if len(missing) == len(MD5):
        raise InputError(
            f"{root} has none of MNIST's files, such as {missing[0]}. "
            "Give the folder that has them, or leave --data out to download them."
        )
    if missing:
        raise InputError(f"{root} has only part of MNIST. Add {', '.join(missing)} from {MIRRORS[0]}.")
    return [path for path in found.values() if path]


def _spelling(folder: Path, name: str) -> Path | None:
    # Some unpackers write train-images.idx3-ubyte, and some put each file in a folder of its own name.
    dotted = name.replace("-idx", ".idx")
    spellings = (name, dotted, f"{name}.gz", f"{dotted}.gz", f"{name}/{name}", f"{name}/{dotted}")
    return next((folder / spelling for spelling in spellings if (folder / spelling).is_file()), None)


def _download() -> list[Path]:
    folder = cache_dir() / "mnist"
    try:
        return [
            download([f"{mirror}{name}.gz" for mirror in MIRRORS], folder / f"{name}.gz", checksum=f"md5:{md5}")
            for name, md5 in MD5.items()
        ]
    except InputError as error:
        names = ", ".join(f"{name}.gz" for name in MD5)
        raise InputError(
            f"{error}\nMNIST is four files: {names}. A folder with all four also serves as --data."
        ) from None


def _pair(images_file: Path, labels_file: Path) -> Images:
    pixels = _read(images_file, dimensions=3)
    labels = _read(labels_file, dimensions=1)
    if pixels.shape[1:] != (28, 28) or not len(pixels):
        raise InputError(f"{images_file} holds images of shape {pixels.shape}. MNIST's are 28 x 28.")
    if len(pixels) != len(labels):
        raise InputError(
            f"{images_file} has {len(pixels)} images, but {labels_file} has {len(labels)} labels. "
            "Take both files from the same copy."
        )
    return in_memory(pixels[..., None], labels, [str(label) for label in range(max(10, int(labels.max()) + 1))])


def _read(path: Path, dimensions: int) -> np.ndarray:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):  # Browsers unpack a .gz and keep its name.
            data = gzip.decompress(data)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). {_FIX}") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    header = 4 + 4 * dimensions
    if len(data) < header or data[:4] != bytes([0, 0, 8, dimensions]):
        raise InputError(f"{path} does not start like an MNIST file. {_FIX}")
    shape = np.frombuffer(data, ">u4", dimensions, offset=4).tolist()
    if len(data) != header + math.prod(shape):
        raise InputError(
            f"{path} is cut short or damaged: it holds {len(data):,} bytes, "
            f"and its header promises {header + math.prod(shape):,}. {_FIX}"
        )
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)

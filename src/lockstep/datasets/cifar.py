"""CIFAR-10, in both official layouts."""

import io
import pickle
import tarfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.datasets.cache import cache_dir, cannot_write, once
from lockstep.datasets.downloads import download
from lockstep.datasets.images import Images, digest, hold_out, in_memory
from lockstep.errors import InputError

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
MD5 = "c58f30108f718f92721af3b95e74349a"
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_ARCHIVES = ("cifar-10-binary.tar.gz", "cifar-10-python.tar.gz")
_PIXELS = 3 * 32 * 32
_FIX = "Replace it with a whole copy."


def cifar10(root: str | Path | None = None, *, val_fraction: float = 0.1, seed: int = 42) -> dict[str, Images]:
    """Return CIFAR-10's `train`, `val` and `test` images, 32 x 32 x 3. `val` is a seeded share of the training batches.

    `root` is, or holds, `cifar-10-batches-bin`, `cifar-10-batches-py` or the archive of either. Without `root`, the
    set is downloaded to the cache. The Python layout is read without running any pickled code.
    """
    if root is None:
        files = _unpack(download(URL, cache_dir() / "cifar10" / "cifar-10-python.tar.gz", checksum=f"md5:{MD5}"))
    else:
        files = _find(Path(root).expanduser())
    return {**hold_out(_join(files[:-1]), val_fraction, seed), "test": _join(files[-1:])}


def _find(root: Path) -> list[Path]:
    if root.is_file():
        return _unpack(root)
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give the folder with CIFAR-10's files, or none to download them.")
    for folder in (root, root / "cifar-10-batches-bin", root / "cifar-10-batches-py"):
        files = _batches(folder, folder)
        if files:
            return files
    for name in _ARCHIVES:
        if (root / name).is_file():
            return _unpack(root / name)
    raise InputError(
        f"{root} has none of CIFAR-10's files, such as cifar-10-batches-bin. "
        "Give the folder that has them, or leave --data out to download them."
    )


def _batches(folder: Path, origin: Path) -> list[Path] | None:
    for suffix in (".bin", ""):
        files = [folder / f"{name}{suffix}" for name in _BATCHES]
        missing = [file.name for file in files if not file.is_file()]
        if not missing:
            return files
        if len(missing) < len(files):
            raise InputError(f"{origin} has only part of CIFAR-10. Add {', '.join(missing)}.")
    return None


def _unpack(archive: Path) -> list[Path]:
    def make(folder: Path) -> None:
        folder.mkdir()
        for name, content in _members(archive).items():
            try:
                (folder / name).write_bytes(content)
            except OSError as error:
                raise cannot_write(target, error) from None

    status = archive.stat()
    key = digest(f"{archive.resolve()} {status.st_size} {status.st_mtime_ns}")
    target = cache_dir() / "cifar10" / key
    files = _batches(once(target, make), archive)
    if not files:
        raise InputError(f"{archive} holds no CIFAR-10 batches. Give {' or '.join(_ARCHIVES)}.")
    return files


def _members(archive: Path) -> dict[str, bytes]:
    """Return the archive's batch files, by their bare names. Nothing else in an archive is ever written."""
    found = {}
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                name = member.name.rpartition("/")[2]
                is_batch = member.isfile() and name.removesuffix(".bin") in _BATCHES
                file = tar.extractfile(member) if is_batch else None
                if file:
                    found[name] = file.read()
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise InputError(f"{archive} is not a whole CIFAR-10 archive ({cause}). {_FIX}") from None
    return found


def _join(files: list[Path]) -> Images:
    pixels, labels = (np.concatenate(part) for part in zip(*map(_read, files), strict=True))
    return in_memory(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels, CLASSES)


def _read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    pixels, labels = _binary(path, data) if path.suffix == ".bin" else _pickled(path, data)
    if not len(labels) or labels.min() < 0 or labels.max() >= len(CLASSES):
        raise InputError(f"{path} is not a CIFAR-10 batch: it is empty, or has labels outside 0 to 9. {_FIX}")
    return pixels, labels


def _binary(path: Path, data: bytes) -> tuple[np.ndarray, np.ndarray]:
    if len(data) % (1 + _PIXELS):
        raise InputError(f"{path} is cut short: its {len(data):,} bytes are not whole records of 3,073. {_FIX}")
    records = np.frombuffer(data, np.uint8).reshape(-1, 1 + _PIXELS)
    return records[:, 1:], records[:, 0]


def _pickled(path: Path, data: bytes) -> tuple[np.ndarray, np.ndarray]:
    try:
        loaded = _PlainData(io.BytesIO(data), encoding="bytes").load()
        batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in loaded.items()}
        labels = np.array(batch["labels"], np.int64).reshape(-1)
        return batch["data"].pixels().reshape(len(labels), _PIXELS), labels
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{path} is not a CIFAR-10 batch ({error}). {_FIX}") from None


class _Recorded:
    """Stands in for the NumPy calls that a pickled array asks for, and only notes their arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def pixels(self) -> np.ndarray:
        if self.state is None:  # protocol 5
            content, _, shape, order = self.arguments[:4]
        else:
            _, shape, _, fortran, content = self.state
            order = "F" if fortran else "C"
        return np.frombuffer(content, np.uint8).reshape(shape, order=order)


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Recorded
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in protocol 2
            return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")

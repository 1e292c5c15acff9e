"""The objects below one URL, through fsspec. Each request ends in time, with its result or with a `StoreError`."""

import os
import queue
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from lockstep import locations
from lockstep.durations import describe, to_seconds
from lockstep.errors import InputError
from lockstep.run import secrets

T = TypeVar("T")
R = TypeVar("R")

TIMEOUT_VARIABLE = "LOCKSTEP_STORE_TIMEOUT"
_PARALLEL_REQUESTS = 4
_CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_")
_CHECK_ACCESS = "Check the credentials and the endpoint in the environment, and what they are allowed in that bucket."

# Making one takes longer than most requests. After an error they are made anew, as the user may then change a key.
_connections: dict[tuple[Any, ...], Any] = {}


class StoreError(InputError):
    """A request to the store has failed."""


def timeout() -> float:
    """Return how many seconds to wait for a store that does not answer."""
    return to_seconds(os.environ.get(TIMEOUT_VARIABLE) or "2m", TIMEOUT_VARIABLE)


def brief_cause(error: BaseException) -> str:
    """Return why a request has failed, for the run's own files. The libraries' messages may name the endpoint."""
    cause = error.__cause__ or error
    if type(cause) in (OSError, PermissionError, FileNotFoundError, TimeoutError):
        return str(cause).rstrip(".") or type(cause).__name__
    return type(cause).__name__ if isinstance(error, StoreError) else str(error).rstrip(".")


class Bucket:
    """Reads and writes whole objects, by their keys below `url`. It cannot be used after a fork."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.url = url
        self._timeout = timeout()
        protocol = locations.protocol_of(url)
        try:
            kind = fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            extra = locations.EXTRAS.get(protocol)
            fix = f"{str(error).rstrip('.')}."
            if extra:
                fix = f"Run `pip install '.[{extra}]'` in a clone of Lockstep, or `pip install {extra}fs`."
            raise StoreError(f"{url} needs a package that is not installed. {fix}") from None
        except ValueError:
            raise StoreError(f"{url} has a protocol that fsspec does not know. Give s3://, gs:// or a path.") from None
        # fsspec's own cache would keep the credentials of the first use, and its cached listings would hide other jobs.
        settings = frozenset(item for item in os.environ.items() if item[0].startswith(_CLOUD_VARIABLES))
        key = (os.getpid(), protocol, url.split("/")[2], settings)
        self._files = _connections.get(key) or self._ask(lambda: fsspec.url_to_fs(url, skip_instance_cache=True)[0])
        self._files.dircache.use_listings_cache = False
        _connections[key] = self._files
        self._root: str = self._files._strip_protocol(url)
        self._has_buckets = kind.async_impl  # the others, such as SFTP, have folders that must be made

    def read(self, key: str, size: int | None = None) -> bytes | None:
        """Return an object, or None if there is none. Giving its size saves a request."""
        span = {} if size is None else {"start": 0, "end": size}
        return self._ask(lambda: self._files.cat_file(self._path(key), **span), if_missing=None)

    def download(self, target: str) -> bool:
        """Copy the object at the URL itself to a file. Return False if there is no such object."""
        is_file = self._ask(lambda: self._files.info(self._root)["type"] == "file", if_missing=False)
        if is_file:
            self._ask(lambda: self._files.get_file(self._root, target), may_take_long=True)
        return is_file

    def write(self, key: str, content: bytes) -> None:
        """Write an object in one request. Through `open`, an exception would leave half of it there."""
        self._ask(lambda: self._files.pipe_file(self._writable(key), content))

    def create(self, key: str, content: bytes) -> bool:
        """Write an object unless there is one, and return whether it now has this content."""
        try:
            self._ask(lambda: self._files.pipe_file(self._writable(key), content, mode="create"))
        except StoreError:
            # Stores refuse in different words, and a request may have worked although its answer was lost.
            found = None
            with suppress(StoreError):  # the first error says more
                found = self.read(key)
            if found is None:
                raise
            return found == content
        return True

    def copy_to(self, other: "Bucket", key: str) -> None:
        """Have the store copy an object, if that exists."""
        self._ask(lambda: self._files.cp_file(self._path(key), other._writable(key)), if_missing=None)

    def remove(self, key: str) -> None:
        self._ask(lambda: self._files.rm_file(self._path(key)), if_missing=None)

    def names(self, folder: str = "", kind: str = "file") -> list[str]:
        """Return the names of the objects in a folder, or with the kind "directory" those of its folders."""
        path = self._path(folder)
        entries = self._ask(lambda: self._files.ls(path, detail=True), if_missing=[])
        paths = [entry["name"].rstrip("/") for entry in entries if entry["type"] == kind]
        return sorted(found.rpartition("/")[2] for found in paths if found != path)

    def check_exists(self) -> None:
        """Refuse a bucket that is missing. Some stores would make it on the first write."""
        if not self._has_buckets:
            return
        name = self._root.partition("/")[0]

        def look() -> bool:
            with suppress(PermissionError):  # the credentials may be limited to a part of the bucket
                self._files.info(name)
            return True

        if not self._ask(look, if_missing=False):
            raise StoreError(f"Cannot use {self.url}: there is no bucket named {name}. Create it, or name another.")

    def check_writable(self) -> None:
        """Refuse a store in which a job could not write, prune, or keep a second job out. It leaves nothing there."""
        self.check_exists()
        key = f".probe-{uuid.uuid4().hex}"
        self.create(key, b"first")
        has_overwritten = self.create(key, b"second")
        self.remove(key)
        if has_overwritten:
            raise StoreError(
                f"Cannot use {self.url}: the store ignores conditional writes, so two jobs could overwrite each "
                "other's checkpoints. Upgrade the store, or use another."
            )

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}".rstrip("/")

    def _writable(self, key: str) -> str:
        path = self._path(key)
        if not self._has_buckets:
            self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    def _ask(self, request: Callable[[], Any], if_missing: Any = ..., may_take_long: bool = False) -> Any:
        """Make a request on a thread of its own, as the libraries would try again for many minutes."""
        answers: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

        def run() -> None:
            try:
                answers.put((request(), None))
            except Exception as error:
                answers.put((None, error))

        threading.Thread(target=run, name="lockstep-request", daemon=True).start()
        try:
            result, error = answers.get(timeout=None if may_take_long else self._timeout)
        except queue.Empty:
            result = None
            error = TimeoutError(f"no answer in {describe(self._timeout)}")
        if error is None:
            return result
        if isinstance(error, FileNotFoundError) and if_missing is not ...:
            return if_missing
        for key in [key for key in list(_connections) if key[0] == os.getpid()]:  # a parent's cannot be closed here
            _connections.pop(key, None)
        cause = secrets.hide(str(error)).rstrip(".") or type(error).__name__
        raise StoreError(f"Cannot use {self.url}: {cause}. {_CHECK_ACCESS}") from error


def in_parallel(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `work(item)` for each item, a few at a time. After an error, no more are begun, and it is raised.

    A ThreadPoolExecutor would keep a process from exiting, and cannot be used while it exits.
    """
    numbers = iter(range(len(items)))
    results: dict[int, R] = {}
    errors: list[BaseException] = []

    def serve() -> None:
        for number in numbers:
            if errors:
                return
            try:
                results[number] = work(items[number])
            except Exception as error:
                errors.append(error)

    count = min(len(items), _PARALLEL_REQUESTS)
    threads = [threading.Thread(target=serve, name="lockstep-transfer", daemon=True) for _ in range(count)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except KeyboardInterrupt as interrupt:
        errors.append(interrupt)
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(items))]

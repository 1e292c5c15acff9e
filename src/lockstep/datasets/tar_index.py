"""Where each sample lies in a tar file. This module does not import torch.

An index has a header (the count of samples and a hash of their content), the offset of each sample's record and of the
end, and the records. Each record is JSON: `[key, crc, [[extension, offset, size], ...]]`.
"""

import hashlib
import json
import os
import re
import struct
import tarfile
import zlib
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

from lockstep.datasets.cache import cache_dir, cannot_write, once
from lockstep.datasets.paths import File
from lockstep.errors import InputError

HEADER = struct.Struct("<Q32s")
SPAN = struct.Struct("<QQ")
_COMPRESSED = {b"\x1f\x8b": "gunzip", b"BZh": "bunzip2", b"\xfd7zXZ": "unxz", b"\x28\xb5\x2f\xfd": "unzstd"}
_PIECE = 2**24  # bytes. A member may be larger than the memory
_AGAIN = "Copy or write it again, or leave it out."


def path_of(shard: File) -> Path:
    """Return where the cache keeps a shard's index.

    The time of the inode's last change is part of the name, as a copy may keep the modification time.
    """
    key = repr((os.path.realpath(shard.path), shard.size, shard.modified, os.stat(shard.path).st_ctime_ns))
    return cache_dir() / "shards" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.index1"


def header(index: File) -> tuple[int, bytes]:
    count, digest = HEADER.unpack(index.read(0, HEADER.size).ljust(HEADER.size, b"\0"))
    if 8 * count > index.size or index.read(HEADER.size + 8 * count, 8) != struct.pack("<Q", index.size):
        raise InputError(f"{index.path}, the index of a shard, is damaged. Delete it, and it will be made again.")
    return count, digest


def build(task: tuple[File, Path]) -> None:
    shard, path = task
    try:
        once(path, lambda temporary: _write(shard, temporary))
    except OSError as error:
        raise cannot_write(path, error) from None


def _write(shard: File, path: Path) -> None:
    records = []
    digest = hashlib.sha256()
    for key, crc, members in _samples(shard):
        records.append(json.dumps([key, crc, members], separators=(",", ":")).encode())
        digest.update(json.dumps([key, crc, [(extension, size) for extension, _, size in members]]).encode())
    offsets = list(accumulate(map(len, records), initial=HEADER.size + 8 * (len(records) + 1)))
    table = struct.pack(f"<{len(offsets)}Q", *offsets)
    path.write_bytes(b"".join([HEADER.pack(len(records), digest.digest()), table, *records]))


def _samples(shard: File) -> list[list[Any]]:
    """Group a shard's files into samples, as WebDataset does.

    A file's key is its name up to the first dot, and the files of one key follow each other.
    """
    samples: list[list[Any]] = []
    seen: dict[str, set[str]] = {}
    for member in _members(shard):
        folder, slash, name = member.name.rpartition("/")
        stem, dot, extension = name.partition(".")
        if not (stem and dot) or re.match(r"__[^/]*__($|/)", member.name):
            continue
        if not member.isreg() or member.issparse():
            raise InputError(
                f"{member.name} in {shard.path} is a link or a sparse file. "
                "Write the shard with the content itself: tar --dereference --hard-dereference."
            )
        key = folder + slash + stem
        extension = extension.lower()
        if samples and samples[-1][0] == key:
            if any(file[0] == extension for file in samples[-1][2]):
                raise InputError(f"{shard.path} has {member.name} twice in a row. Give each sample its own key.")
        elif key in seen and extension not in seen[key]:
            raise InputError(
                f"The files of the sample {key} do not follow each other in {shard.path}, so it would be read in "
                "pieces. Write the shard in order: tar --sort=name."
            )
        else:
            samples.append([key, 0, []])
        seen.setdefault(key, set()).add(extension)
        end = member.offset_data + member.size
        for start in range(member.offset_data, end, _PIECE):
            samples[-1][1] = zlib.crc32(shard.read(start, min(_PIECE, end - start)), samples[-1][1])
        samples[-1][2].append([extension, member.offset_data, member.size])
    return samples


def _members(shard: File) -> Iterator[tarfile.TarInfo]:
    try:
        with open(shard.path, "rb") as file, _open(shard, file) as tar:
            for member in tar:
                if member.isreg() and not member.issparse() and member.offset_data + member.size > shard.size:
                    raise tarfile.ReadError(f"it ends inside {member.name}")
                if not member.isdir():
                    yield member
            # tarfile takes a cut between two files, or a damaged header, for the end.
            rest = shard.size - file.seek(tar.offset)
            if rest < tarfile.BLOCKSIZE:
                raise tarfile.ReadError("it lacks a tar file's end")
            if any(block.strip(b"\0") for block in iter(lambda: file.read(2**20), b"")):
                raise tarfile.ReadError(f"what follows byte {tar.offset:,} is no part of it")
    except MemoryError:  # a header that claims gigabytes for a file's name
        raise InputError(f"{shard.path} has a damaged header. {_AGAIN}") from None
    except tarfile.TarError as error:
        raise InputError(f"{shard.path} is cut short or damaged: {error}. {_AGAIN}") from None
    except OSError as error:
        raise InputError(f"Cannot read {shard.path}: {error.strerror}. Check its permissions.") from None


def _open(shard: File, file: IO[bytes]) -> tarfile.TarFile:
    try:
        return tarfile.open(fileobj=file, mode="r:")
    except tarfile.ReadError as error:
        start = os.pread(file.fileno(), 8, 0)
        for command in (command for magic, command in _COMPRESSED.items() if start.startswith(magic)):
            raise InputError(
                f"{shard.path} is compressed, so a sample cannot be read without all those before it. Unpack it with "
                f"{command}, or give the Trainer a webdataset.WebDataset, which reads it as a stream."
            ) from None
        raise InputError(f"{shard.path} is no tar file, or is cut short: {error}. {_AGAIN}") from None

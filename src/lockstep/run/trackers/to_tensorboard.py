"""TensorBoard: one event file in RUN/tensorboard, which always mirrors the run folder."""

import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event

from lockstep.run.trackers.entries import Entry, Start

_TIME_BYTES = 9  # an event starts with its wall time: one tag byte and a double


class TensorBoard:
    """Appends to the event file if all of it still holds. Otherwise it first writes the history to a new file."""

    def __init__(self, start: Start) -> None:
        folder = Path(start.run_dir, "tensorboard")
        folder.mkdir(exist_ok=True)
        old = sorted(folder.glob("events.out.tfevents.*.lockstep"))
        # Records that still stand are copied as they are, which keeps their times and spares their checksums.
        old_records = {_without_time(record[12:-4]): record for path in old for record in _records(path)}
        events = [Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()]
        events += map(_event, start.history())
        content = b"".join(old_records.get(_without_time(event)) or _frame(event) for event in events)

        if len(old) == 1:
            written = old[0].read_bytes()
            if content.startswith(written):
                self._path = old[0]
                self._append(content[len(written) :])
                return
        # A running TensorBoard only moves on to files whose names sort later.
        number = max([int(time.time()), *(int(path.name.split(".")[3]) + 1 for path in old)])
        self._path = folder / f"events.out.tfevents.{number}.lockstep"
        (folder / "next.tmp").write_bytes(content)
        for path in old:
            path.unlink()
        os.replace(folder / "next.tmp", self._path)

    def write(self, entries: list[Entry]) -> None:
        self._append(b"".join(_frame(_event(entry)) for entry in entries))

    def close(self) -> None:
        """Every write is already in the file."""

    def _append(self, data: bytes) -> None:
        with open(self._path, "ab") as file:
            file.write(data)


def _event(entry: Entry) -> bytes:
    event = Event(wall_time=entry.time, step=entry.step)
    for tag, value in entry.values.items():
        event.summary.value.add(tag=tag, simple_value=value)
    if entry.picture:
        image = event.summary.value.add(tag=entry.group).image
        png = Path(entry.picture).read_bytes()
        image.encoded_image_string = png
        image.width, image.height = struct.unpack(">II", png[16:24])
    return event.SerializeToString()


def _without_time(event: bytes) -> bytes:
    return event[_TIME_BYTES:]


# TensorBoard's own RecordWriter does the rest, but importing it takes longer than a small run's training.
# A record is: the data's length (8 bytes), the length's checksum (4), the data, the data's checksum (4).


def _frame(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _records(path: Path) -> Iterator[bytes]:
    """Yield the whole records of a file, which a crash may have cut short."""
    content = path.read_bytes()
    at = 0
    while at + 12 <= len(content) and _checksum(content[at : at + 8]) == content[at + 8 : at + 12]:
        end = at + 16 + struct.unpack_from("<Q", content, at)[0]
        if end <= len(content):
            yield content[at:end]
        at = end


def _crc32c_of_byte(value: int) -> int:
    for _ in range(8):
        value = (value >> 1) ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC32C = [_crc32c_of_byte(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """Return the masked CRC-32C that TensorBoard's records carry."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC32C[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    rotated = (crc >> 15) | (crc << 17)
    return struct.pack("<I", (rotated + 0xA282EAD8) & 0xFFFFFFFF)

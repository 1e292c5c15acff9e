"""One save's files from all the ranks. Each rank writes its own in the background, and the leader waits for them.

They tell each other through the folder, so no thread takes part in a collective, and the leader commits a checkpoint
even while the loop is paused.
"""

import json
import os
import shutil
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lockstep.errors import RunError
from lockstep.run import files, manifest
from lockstep.run.tensors import pieces, weights
from lockstep.run.tensors.pieces import Pieces, Sources

SHARD = "shard"  # the kind of file that goes into the checkpoint as it is. The leader joins those of other kinds


class Shards:
    def __init__(self, run_dir: Path, ranks: int, target: Path) -> None:
        """On the leader. `target` is what they are for, and what errors name."""
        # A new name each time, so that no rank of a launch that was killed can add to it.
        self.folder = run_dir / "checkpoints" / f".tmp-shards-{uuid.uuid4().hex}"
        self._ranks, self.target = ranks, target
        with files.writing(target):
            self.folder.mkdir(parents=True)

    def path(self, kind: str, rank: int) -> Path:
        return self.folder / f"{kind}-{rank:05}.safetensors"

    def write(self, rank: int, by_kind: Mapping[str, Sources]) -> None:
        files.appears(self.folder, 60)
        with files.writing(self.target):
            for kind, tensors in by_kind.items():
                weights.write(self.path(kind, rank), tensors)

    def announce(self, rank: int) -> None:
        with files.writing(self.target):
            files.sync(shard := self.path(SHARD, rank))
            files.write_json(self._receipt(rank), manifest.describe_file(shard))

    def collect(self, gives_up: Callable[[], bool]) -> dict[Path, Any]:
        """Wait for every rank. Returns their shards, each with its entry for the manifest."""
        pause = 0.001
        with files.writing(self.target):
            while late := self._late():
                if gives_up():
                    raise RunError(
                        f"Could not write {self.target}: the part of rank {late[0]} has not arrived. Earlier "
                        "checkpoints are unharmed. Check that rank's disk, then run the same command to resume."
                    )
                time.sleep(pause := min(2 * pause, 0.2))
            return {self.path(SHARD, rank): json.loads(self._receipt(rank).read_bytes()) for rank in range(self._ranks)}

    def joined(self, kind: str) -> dict[str, Pieces]:
        """Whole tensors, from all ranks' rows."""
        found = defaultdict(list)
        with files.writing(self.target):
            for rank in range(self._ranks):
                for name, rows in pieces.read(self.path(kind, rank)).items():
                    found[name].append(rows)
        return {name: pieces.joined(rows) for name, rows in found.items()}

    def remove(self) -> None:
        """Renamed first, so that a rank that still writes finds all of it gone."""
        doomed = self.folder
        with suppress(OSError):
            doomed = self.folder.rename(f"{self.folder}-old")
        shutil.rmtree(doomed, ignore_errors=True)

    def _late(self) -> list[int]:
        there = set(os.listdir(self.folder))  # listing makes NFS ask the server, where a lookup may not
        return [rank for rank in range(self._ranks) if self._receipt(rank).name not in there]

    def _receipt(self, rank: int) -> Path:
        return self.folder / f"done-{rank:05}.json"

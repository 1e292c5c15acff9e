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
from lockstep.run import files, layout, manifest
from lockstep.run.tensors import pieces, weights
from lockstep.run.tensors.pieces import Pieces, Sources

SHARD = "shard"  # the kind of file that goes into the checkpoint as it is. The leader joins those of other kinds


class Shards:
    """The temporary folder of one save. The leader makes it, and sends this object to the other ranks."""

    def __init__(self, run_dir: Path, ranks: int, target: Path) -> None:
        """`target` is the checkpoint or the file that the parts are for. Errors name it."""
        # A new name each time, so that no rank of a launch that was killed can add to it.
        self.folder = run_dir / layout.CHECKPOINTS / f".tmp-shards-{uuid.uuid4().hex}"
        self._ranks = ranks
        self._target = target
        with files.writing(target):
            self.folder.mkdir(parents=True)

    def write(self, rank: int, by_kind: Mapping[str, Sources]) -> None:
        """Write a file for each kind of this rank's tensors."""
        files.appears(self.folder, 60)
        with files.writing(self._target):
            for kind, tensors in by_kind.items():
                weights.write(self._part(kind, rank), tensors)

    def announce(self, rank: int) -> None:
        """Tell the leader that this rank's files are complete."""
        shard = self._part(SHARD, rank)
        with files.writing(self._target):
            files.sync(shard)
            files.write_json(self._receipt(rank), manifest.describe_file(shard))

    def collect(self, gives_up: Callable[[], bool]) -> dict[Path, Any]:
        """Wait for every rank. Return the files of kind `SHARD`, each with its entry for the manifest."""
        pause = 0.001
        with files.writing(self._target):
            late = self._late_ranks()
            while late:
                if gives_up():
                    raise RunError(
                        f"Could not write {self._target}: the part of rank {late[0]} has not arrived. Earlier "
                        "checkpoints are unharmed. Check that rank's disk, then run the same command to resume."
                    )
                pause = min(2 * pause, 0.2)
                time.sleep(pause)
                late = self._late_ranks()
            receipts = [json.loads(self._receipt(rank).read_bytes()) for rank in range(self._ranks)]
        return {self._part(SHARD, rank): receipt for rank, receipt in enumerate(receipts)}

    def joined(self, kind: str) -> dict[str, Pieces]:
        """Return the whole tensors of this kind, from all ranks' rows."""
        parts = defaultdict(list)
        with files.writing(self._target):
            for rank in range(self._ranks):
                for name, rows in pieces.read(self._part(kind, rank)).items():
                    parts[name].append(rows)
        return {name: pieces.joined(rows_by_rank) for name, rows_by_rank in parts.items()}

    def remove(self) -> None:
        """Remove the folder. It is renamed first, so that a rank that still writes finds all of it gone."""
        doomed = self.folder
        with suppress(OSError):
            doomed = self.folder.rename(f"{self.folder}-old")
        shutil.rmtree(doomed, ignore_errors=True)

    def _late_ranks(self) -> list[int]:
        present = set(os.listdir(self.folder))  # listing makes NFS ask the server, where a lookup may not
        return [rank for rank in range(self._ranks) if self._receipt(rank).name not in present]

    def _part(self, kind: str, rank: int) -> Path:
        return self.folder / f"{kind}-{rank:05}.safetensors"

    def _receipt(self, rank: int) -> Path:
        return self.folder / f"done-{rank:05}.json"

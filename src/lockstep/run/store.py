"""`RunStore`, through which a training job makes its changes to the run folder.

There are three kinds of change, and a reader or a crash never sees half of one:

- A small file or a file of weights is written under a temporary name, and then replaces the old one.
- A log gets lines appended. Readers ignore a last line that is not complete.
- A checkpoint is filled as a `Draft`. `commit` writes its manifest last, and only then gives it its name.

Only three things are written otherwise: the trackers' subfolders, the ranks' parts of a sharded save, in a folder that
`open_shards` makes, and a launcher's record of ranks that have died (summary.py).
"""

import itertools
import json
import os
import shutil
import threading
import uuid
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.errors import InputError, RunError
from lockstep.locations import Location
from lockstep.run import files, layout, manifest, summary
from lockstep.run.locks import FolderLock
from lockstep.run.manifest import Manifest, StateEntries
from lockstep.run.reader import read_header
from lockstep.run.recipe_record import as_config_file
from lockstep.run.remote.working_copy import folder_for
from lockstep.run.tensors import checkpoints, frozen, weights
from lockstep.run.tensors.checkpoints import Draft, Payload
from lockstep.run.tensors.shards import Shards


class LogEnd(NamedTuple):
    """The bytes of a log from some offset on."""

    start: int
    content: bytearray


class RunStore:
    """One job's run folder. Only the leader writes, from the loop's thread and from the one that saves.

    Attributes:
        path: The absolute path, as the script may change its current folder later.
        shown: The path or the URL as the user gave it, for messages.
    """

    is_at_url = False
    """Whether any node can reach the run, even one that does not see this folder."""

    def __init__(self, location: Location, restarted: bool, say: Callable[[str], None]) -> None:
        self._as_given = folder_for(location)
        self.path = self._as_given.absolute()
        self.shown = location
        self._say = say
        # After a restart, the job's own earlier leader may still be finishing a save.
        self._lock = FolderLock(self.path, location, wait_seconds=60.0 if restarted else 2.0, say=say)
        self._earlier_launches: list[str] = []
        self._changing = threading.RLock()  # held while checkpoints are renamed, so that an upload sees none of that

    # For a run at a URL, remote_store.py fills these in. On a disk there is nothing to do.

    def connect(self) -> None:
        """Bring the folder into line with the URL. The leader calls this before it looks at the folder."""

    def fetch(self, path: Path) -> None:
        """Download a checkpoint or a file of weights, if only the URL has it."""

    def hurry(self) -> None:
        """Say that the next checkpoint is the last, so that it is uploaded before anything else."""

    def upload(self, in_a_hurry: bool = False) -> None:
        """Wait until the URL has the folder. `in_a_hurry` leaves out older checkpoints that are not kept for good."""

    def upload_or_warn(self) -> None:
        """Upload in a hurry, after a failure. Another error must not take the place of that."""
        try:
            self.upload(in_a_hurry=True)
        except (InputError, RunError) as error:
            self._say(f"Warning: {error}")

    # Looking at the folder, and taking it

    @property
    def is_run(self) -> bool:
        """Whether the folder holds a run. Its checkpoints show that, even if run.json has been lost."""
        manifests = self.path.glob(f"{layout.CHECKPOINTS}/step-*/{manifest.NAME}")
        return (self.path / layout.HEADER).exists() or any(manifests)

    @property
    def is_owned(self) -> bool:
        """False once the folder has been moved or removed under the job, as another may then have its name."""
        return self._lock.is_same_folder

    def check_owned(self) -> None:
        """End the job if the folder is no longer the one that it has locked."""
        if not self.is_owned:
            raise RunError(
                f"{self.shown} has been moved or removed while this job was training there, so the job stops, and "
                "writes nothing more. To resume, give --run-dir the folder's new place."
            )

    def check(self, fresh: bool) -> None:
        """Refuse a folder in which a run would overwrite someone else's files."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"run_dir {self.shown} is a file. Give a folder.")
        if not self.is_run:
            self._refuse_foreign_files()
        elif not fresh:
            self._read_header()  # it refuses another program's run.json, and a later release's
        elif self._is_working_directory():
            raise InputError(f"--fresh would move {self.shown}, which you are working in. Give another --run-dir.")

    def is_stale(self, restarted_by: Sequence[str]) -> bool:
        """Return whether the run is from before the job that has been restarted, so that --fresh is still to do."""
        keepers = set()
        for line in files.complete_lines(self.path / layout.LAUNCHES):
            with suppress(ValueError, TypeError, KeyError):  # a damaged line names nobody
                keepers.update(json.loads(line)["keepers"])
        return self.is_run and keepers.isdisjoint(restarted_by)

    def holds_work_of_other(self, job: str) -> bool:
        """Return whether starting again here would wipe out logs and best weights that this job would not repeat."""
        has_steps = len(files.complete_lines(self.path / layout.LOSSES)) > 1
        return has_steps and not self._is_working_directory() and self._read_header().get("job") != job

    def lock(self, create: bool) -> None:
        """Keep other jobs out until `unlock`. Without `create`, a folder that has no lock file is left as it is."""
        self._lock.acquire(create)

    def unlock(self) -> None:
        """Let other jobs in. If no launch has begun, remove the folders and the file that `lock` has made."""
        self._lock.release()

    def last_launch(self) -> tuple[int, float] | None:
        """Return the number and the time of the newest launch, which tell it from any other."""
        lines = files.complete_lines(self.path / layout.LAUNCHES)
        try:
            return len(lines), json.loads(lines[-1])["time"]
        except (IndexError, ValueError, TypeError, KeyError):
            return None

    def take_over(self, launch: tuple[int, float] | None) -> bool:
        """Lock the folder in the place of that launch's leader. Return False while another process has it."""
        if not self._lock.acquire_if_free():
            return False
        if self.last_launch() != launch:
            self.unlock()
            raise RunError(f"another launch has begun in {self.shown}.")
        self._remove_leftovers()
        return True

    def move_aside(self) -> None:
        """Rename the run to NAME.old-N, and lock a new folder in its place. The user's files stay where they were."""
        real = self.path.resolve()
        candidates = (real.with_name(f"{real.name}.old-{number}") for number in itertools.count(1))
        target = next(path for path in candidates if not path.exists())
        users_entries = self._users_entries()
        with files.writing(target):
            real.rename(target)
            real.mkdir()
            for name in users_entries:
                if name.endswith("/"):
                    (real / name).mkdir()
                else:
                    (target / name).rename(real / name)
        self.unlock()
        self.lock(create=True)
        shown_target = self._as_given.with_name(target.name) if real == self.path else target
        self._say(f"Moved the earlier run to {shown_target}.")

    @contextmanager
    def probe_file(self) -> Iterator[Path]:
        """Make an empty file in the folder, or in its nearest parent that exists, for other nodes to look for."""
        home = next(path for path in (self.path, *self.path.parents) if path.exists())
        probe = home / f".tmp-probe-{uuid.uuid4().hex}"
        try:
            files.write_text(probe, "")
            yield probe
        finally:
            probe.unlink(missing_ok=True)

    # The record of a launch

    def begin(self, header: dict[str, Any], launch: dict[str, Any]) -> str:
        """Write run.json, config.yaml and the launch's row, and clear away what a killed launch has left.

        Returns the run's id.
        """
        self._lock.keep_folder()
        lasting = self._read_header()
        if not lasting:
            if self.is_run:
                self._say(f"Warning: run.json in {self.shown} was missing or damaged, and has been written anew.")
            lasting = {"id": uuid.uuid4().hex, "created": datetime.now(UTC).isoformat(timespec="seconds")}
        of_folder = {"format": manifest.FORMAT, "found": self._users_entries()}
        files.write_json(self.path / layout.HEADER, lasting | of_folder | header)

        recipe = {"recipe": header["recipe"]} if header["recipe"] else {}
        settings = recipe | header["config"] | header["settings"]
        files.write_text(self.path / layout.CONFIG, as_config_file(settings))

        self._earlier_launches = files.complete_lines(self.path / layout.LAUNCHES)
        self.record_launch(launch)

        with files.writing(self.path):
            (self.path / layout.SUMMARY).unlink(missing_ok=True)
        self._remove_leftovers()
        return lasting["id"]

    def record_launch(self, launch: dict[str, Any]) -> None:
        """Write this launch's row of launches.jsonl, or write it again."""
        self.check_owned()
        lines = [*self._earlier_launches, json.dumps(launch)]
        files.write_text(self.path / layout.LAUNCHES, "\n".join(lines) + "\n")

    def write_tokenizer(self, contents: Mapping[str, bytes]) -> None:
        """Keep a tokenizer's files, by their names, for an export."""
        with files.replacing(self.path / layout.TOKENIZER) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            for name, content in contents.items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)

    def write_summary(self, content: dict[str, Any]) -> None:
        summary.write(self.path, content)

    def record_failure(self, error: dict[str, Any], step: int, world_size: int) -> None:
        """Mark the run as failed in summary.json. This never raises."""
        summary.record_failure(self.path, error, step=step, world_size=world_size)

    # Logs and pictures

    def append_logs(
        self, losses: Mapping[int, float], metrics: Sequence[dict[str, Any]], timings: Sequence[dict[str, Any]]
    ) -> None:
        """Append to losses.csv, metrics.jsonl and timing.jsonl."""
        self.check_owned()
        self._append(layout.LOSSES, [f"{step},{loss!r}" for step, loss in losses.items()])
        self._append(layout.METRICS, [json.dumps(row, allow_nan=False) for row in metrics])
        self._append(layout.TIMING, [json.dumps(row, allow_nan=False) for row in timings])

    def append_checksums(self, checksums: Mapping[int, tuple[int, int]]) -> None:
        """Append each step's checksums of its gradient and its weights to step_checksums.csv."""
        self.check_owned()
        lines = [
            f"{step},{of_gradient:016x},{of_weights:016x}" for step, (of_gradient, of_weights) in checksums.items()
        ]
        self._append(layout.CHECKSUMS, lines)

    def append_to_console_log(self, lines: Sequence[str]) -> None:
        self._append(layout.CONSOLE_LOG, lines)

    def log_sizes(self) -> dict[str, int]:
        """Return the size of each log that a resume cuts back, for a checkpoint to record."""
        return {name: (self.path / name).stat().st_size for name in layout.STEP_LOGS if (self.path / name).exists()}

    def read_log_ends(self, starts: Mapping[str, int]) -> dict[str, LogEnd]:
        """Return each of those logs from its offset on. An end may be empty, and then still says where it is."""
        ends = {}
        for name in layout.STEP_LOGS:
            with suppress(OSError), (self.path / name).open("rb") as log:
                size = log.seek(0, os.SEEK_END)
                start = log.seek(min(size, starts.get(name, 0)))
                ends[name] = LogEnd(start, bytearray(log.read()))
        return ends

    def replace_log_ends(self, ends: Mapping[str, LogEnd]) -> None:
        """Make the logs end so. What agrees already is not touched, as a checkpoint may count on it."""
        sizes = self.log_sizes()
        for name, end in ends.items():
            if sizes.get(name, 0) < end.start:
                raise RunError(f"{name} in {self.shown} lacks more rows than this rank has kept.")
        for name, (start, content) in ends.items():
            path = self.path / name
            with files.writing(path), path.open("a+b") as log:
                log.seek(start)
                agreed = log.read(len(content))
                if not content.startswith(agreed):
                    agreed = agreed[: next(place for place, byte in enumerate(agreed) if byte != content[place])]
                log.truncate(start + len(agreed))
                log.write(content[len(agreed) :])

    def write_picture(self, name: str, step: int, picture: Any) -> Path:
        """Save a PIL image, and return its path."""
        path = layout.picture_path(self.path, name, step)
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as temporary:
            picture.save(temporary, format="PNG")
        return path

    def write_profile(self, export: Callable[[str], None]) -> Path:
        """Have torch's profiler export its trace to profile.json, and return that path."""
        path = self.path / layout.PROFILE
        with files.writing(path):
            export(str(path))
        return path

    # Weights

    def write_weights(self, name: str, payload: Payload, extra_state: str | None) -> None:
        """Write model.safetensors, ema.safetensors or best.safetensors."""
        with files.replacing(self.path / name) as temporary:
            weights.write(temporary, payload.weights, extra_state, digest=weights.UNSEALED)
            payload.release()
            weights.seal(temporary)

    def publish(self, step: int) -> str:
        """Make the weights of that step's checkpoint the run's model.safetensors, and return their hash."""
        self.check_owned()
        checkpoint = manifest.folder_for(self.path, step)
        self._copy_out(checkpoint, layout.MODEL)
        return manifest.read(checkpoint)["weights_sha256"]

    # Checkpoints

    def saved_steps(self) -> list[int]:
        return [manifest.step_of(path) for path in manifest.checkpoints(self.path)]

    def newest_checkpoint(self) -> Manifest | None:
        """Return the manifest of the newest whole checkpoint, or None if the run has never saved."""
        for replaced in self.path.glob(f"{layout.CHECKPOINTS}/step-*.replaced"):
            with suppress(OSError):  # its replacement is there, unless a kill came between the two renames of `commit`
                os.rename(replaced, replaced.with_suffix(""))
        newest = checkpoints.newest_whole(self._as_given, self._say, self.fetch)
        return None if newest is None else manifest.read(newest)

    def open_shards(self, ranks: int, target: Path) -> Shards:
        """Make a temporary folder, in which each rank writes its part of `target`."""
        self.check_owned()
        return Shards(self.path, ranks, target)

    @contextmanager
    def draft(self, step: int, frozen_keys: Collection[str]) -> Iterator[Draft]:
        """Give a checkpoint to fill and to `commit`. If the block ends without that, nothing of it is left."""
        folder = self.path / layout.CHECKPOINTS / f".tmp-step-{step:08}"
        try:
            with files.writing(manifest.folder_for(self.path, step)):
                folder.mkdir(parents=True, exist_ok=True)
                yield Draft(folder, frozen_keys)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def commit(self, draft: Draft, entries: StateEntries, keep: bool) -> None:
        """Make the draft the checkpoint of its step, with the best weights so far. With `keep` it is never pruned.

        All that its manifest names is on disk before the manifest is: its files, the frozen weights and the logs.
        """
        if (self.path / layout.BEST).exists():
            draft.add_best(self.path / layout.BEST)
        for name in self.log_sizes():
            files.sync(self.path / name)
        draft.finish(entries, keep)

        final = manifest.folder_for(self.path, entries["step"])
        replaced = final.with_suffix(".replaced")
        with self._changing:
            if final.exists():  # no system call replaces a folder in one go
                shutil.rmtree(replaced, ignore_errors=True)
                os.rename(final, replaced)
            os.rename(draft.folder, final)
        files.sync(final.parent)
        shutil.rmtree(replaced, ignore_errors=True)

    def prune(self, keep: int, trusted_step: int | None = None) -> None:
        """Remove all but the newest `keep` checkpoints, those marked to stay, and the newest up to `trusted_step`."""
        steps = self.saved_steps()
        trusted = [] if trusted_step is None else [step for step in steps if step <= trusted_step]
        for step in steps[:-keep]:
            checkpoint = manifest.folder_for(self.path, step)
            if step in trusted[-1:] or (checkpoint / layout.KEEP).exists():
                continue
            # It is renamed first, so that a kill cannot leave half a checkpoint under a real name.
            doomed = checkpoint.with_name(f".tmp-old-{checkpoint.name}")
            with self._changing, suppress(OSError):
                checkpoint.rename(doomed)
            shutil.rmtree(doomed, ignore_errors=True)
        frozen.prune(self.path)

    def repair_frozen(self, content: Manifest, sources: Iterable[weights.Weights]) -> list[Path]:
        """Write a checkpoint's damaged files of frozen weights again. Return those that no source can mend."""
        return frozen.repair(manifest.folder_for(self.path, content["step"]), content, sources)

    def rewind(self, step: int, log_sizes: Mapping[str, int], best: Mapping[str, Any] | None = None) -> None:
        """Put the folder back as it was at that step's checkpoint. A new branch gives its parent's `best` weights."""
        self._set_aside_after(step, "damaged")
        for name in layout.STEP_LOGS:
            self._cut_log(name, log_sizes.get(name, 0), step)
        for name, heading in ((layout.LOSSES, "step,loss"), (layout.CHECKSUMS, "step,gradient,weights")):
            if (self.path / name).stat().st_size == 0:
                self._append(name, [heading])
        for picture_step, picture in layout.pictures(self.path):
            if picture_step > step:
                picture.unlink()

        checkpoint = manifest.folder_for(self.path, step)
        if best is not None:
            with files.replacing(self.path / layout.BEST) as temporary:
                weights.write_entries(temporary, best)
        elif (checkpoint / layout.BEST).exists():
            self._copy_out(checkpoint, layout.BEST)
        else:
            (self.path / layout.BEST).unlink(missing_ok=True)

    def distrust_after(self, step: int) -> None:
        """Take the later checkpoints out of use, and with them the best weights, which may come from one of them."""
        with self._changing:
            self._set_aside_after(step, "untrusted")
            best = self.path / layout.BEST
            if best.exists():
                best.rename(self.path / f"{layout.BEST}.untrusted")
            trusted = manifest.checkpoints(self.path)
            if trusted and (trusted[-1] / layout.BEST).exists():
                self._copy_out(trusted[-1], layout.BEST)
        self.upload_or_warn()

    def _remove_leftovers(self) -> None:
        with files.writing(self.path):
            for path in layout.leftovers(self.path):
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink()

    def _set_aside_after(self, step: int, reason: str) -> None:
        """Rename the checkpoints after a step, as training will need their names again."""
        for checkpoint in manifest.checkpoints(self.path):
            if manifest.step_of(checkpoint) <= step:
                continue
            target = checkpoint.with_name(f"{checkpoint.name}.{reason}")
            number = 0
            while target.exists():
                number += 1
                target = checkpoint.with_name(f"{checkpoint.name}.{reason}-{number}")
            with files.writing(checkpoint):
                checkpoint.rename(target)

    def _copy_out(self, checkpoint: Path, name: str) -> None:
        with files.replacing(self.path / name) as temporary:
            weights.copy(checkpoint / name, temporary)

    def _append(self, name: str, lines: Sequence[str]) -> None:
        if not lines:
            return
        path = self.path / name
        with files.writing(path), path.open("a", encoding="utf-8", errors="backslashreplace") as log:
            log.write("".join(f"{line}\n" for line in lines))

    def _cut_log(self, name: str, size: int, step: int) -> None:
        """Cut a log back to the whole lines in its first `size` bytes, or make an empty one."""
        path = self.path / name
        with files.writing(path), path.open("a+b") as log:
            log.seek(0)
            end = log.read(size).rfind(b"\n") + 1
            if name == layout.TIMING:
                # The row that closed the last launch came after its checkpoint, and its times cannot be taken again.
                log.seek(end)
                row = log.readline()
                if row.startswith(b'{"step": %d,' % step) and row.endswith(b"\n"):
                    end += len(row)
            log.truncate(end)

    def _read_header(self) -> dict[str, Any]:
        """Return the content of run.json. It is empty if there is none, or if it is damaged beside checkpoints."""
        try:
            json.loads((self.path / layout.HEADER).read_bytes())
        except (FileNotFoundError, ValueError):
            if manifest.checkpoints(self.path) or not self.is_run:
                return {}
        return read_header(self._as_given if self._as_given.absolute() == self.path else self.path)

    def _refuse_foreign_files(self) -> None:
        clashes = [name for name in layout.OVERWRITTEN if (self.path / name).exists()]
        clashes += [str(path.relative_to(self.path)) for _, path in layout.pictures(self.path)]
        if manifest.checkpoints(self.path):
            clashes.append(layout.CHECKPOINTS)
        if clashes:
            raise InputError(
                f"{self.shown} holds {clashes[0]} but no run.json, so it is not a Lockstep run, "
                "and training there would overwrite files. Give another --run-dir."
            )

    def _is_working_directory(self) -> bool:
        return Path.cwd().is_relative_to(self.path.resolve())

    def _users_entries(self) -> list[str]:
        """Return what the folder held before it was a run, such as the data. An empty folder's name ends in /."""
        of_lockstep = {layout.HEADER, *layout.OVERWRITTEN, *layout.ADDED_TO}
        if layout.pictures(self.path):
            of_lockstep.add(layout.IMAGES)
        names = sorted({path.name for path in self.path.iterdir()} - of_lockstep)
        if not self.is_run:
            return [f"{name}/" if _is_empty_folder(self.path / name) else name for name in names]

        try:
            recorded = self._read_header().get("found")
        except InputError:
            return []
        if not isinstance(recorded, list):  # run.json is missing or damaged
            return []
        return [entry for name in names for entry in (name, f"{name}/") if entry in recorded]


def _is_empty_folder(path: Path) -> bool:
    with suppress(OSError), os.scandir(path) as entries:
        return not path.is_symlink() and next(entries, None) is None
    return False

"""Saving and restoring a run across its ranks. Every rank calls every method; the leader does the writing."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep import compat
from lockstep.compute import models
from lockstep.errors import InputError, RunError
from lockstep.loop.runtime import Runtime
from lockstep.loop.state import TrainState
from lockstep.loop.writer import HostCopy, WeightCopies, Writer
from lockstep.parallel import sharing
from lockstep.run import checkpoints, codec, files, frozen, logs, manifest, weights
from lockstep.run.checkpoints import BEST, MODEL
from lockstep.run.folder import Folder


class Checkpointer:
    def __init__(self, runtime: Runtime, folder: Folder) -> None:
        self._folder, run_dir = folder, runtime.world.broadcast(folder.path)
        self._runtime, self._run_dir, self._world, self._device = runtime, run_dir, runtime.world, runtime.device
        self.keep = runtime.config.keep_checkpoints
        self.step = 0  # of the newest checkpoint
        self._unfinished = False  # a signal cut its validation short, so it lacks what the loop's body does
        self._log_sizes: dict[str, int] = {}
        self._inherited: Path | None = None  # a parent's best weights
        self._writer: Writer | None = None
        self._weights, self._copy_state = WeightCopies(), HostCopy()
        if runtime.config.strategy == "fsdp" and self._world.size > 1:
            self._check_shared()

    def restore(self, content: dict[str, Any], model: nn.Module, parent: Path | None = None) -> dict[str, Any]:
        """Load the weights of this run's checkpoint, or a parent's, into the model. Returns the rest of its state."""
        folder = manifest.folder_for(parent or self._run_dir, content["step"])
        if parent is None:
            self._world.on_leader(lambda: self._repair_frozen(folder, content, model))
        parameters = {name: parameter for parameter, name in models.names(model).items()}
        sharded = any(map(compat.is_sharded, parameters.values()))
        stored = checkpoints.Stored(folder, content) if sharded or self._world.is_leader else None
        read: Callable[[str], torch.Tensor]
        if stored is not None and sharded:
            saved_model, read = stored.model, stored.tensor
        else:
            saved_model = sharing.from_leader(self._world, lambda: stored.model if stored else {})
            read = sharing.from_leader(self._world, lambda: stored.state() if stored else {}).__getitem__

        def fetch(entry: dict[str, Any]) -> torch.Tensor:
            if stored is not None and sharded and "like" in entry:
                like = parameters[entry["like"]]
                return compat.sharded_like(like, stored.tensor(entry["key"], compat.rows_of(like)))
            # A copy, because the file that it maps will be pruned.
            return read(entry["key"]).to(self._device if entry["cuda"] and "like" not in entry else "cpu", copy=True)

        state = codec.decode(content["state"], fetch)
        models.load(model, saved_model | state.pop("extra"))
        if parent is None:
            self.step, self._log_sizes, self._unfinished = content["step"], content["logs"], state["unfinished"]
        return state

    def inherit_best(self, parent: Path, step: int) -> None:
        self._inherited = manifest.folder_for(parent, step) / BEST

    def _repair_frozen(self, folder: Path, content: dict[str, Any], model: nn.Module) -> None:
        """All checkpoints need the one file of frozen weights, but as a rule the model has just been given them."""

        def sources() -> Iterator[weights.Weights]:
            yield {key: own for key, own in models.entries(model).items() if type(own) is nn.Parameter}
            for path in (self._run_dir / MODEL, self._run_dir / BEST):
                with suppress(InputError):
                    yield weights.read(path)

        if lost := frozen.repair(folder, content, sources()):
            raise InputError(
                f"{folder.parent / lost[0]}, which has the run's frozen weights, is missing or damaged. Restore it "
                "from a copy, or have the model function load the same weights."
            )

    def _check_shared(self) -> None:
        """Under fsdp each rank writes and reads its own shards, so all must see the leader's folder."""
        home = self._world.on_leader(
            lambda: next(path for path in (self._run_dir, *self._run_dir.parents) if path.exists())
        )
        probe = home / f".tmp-probe-{self._world.broadcast(uuid.uuid4().hex)}"
        try:
            self._world.on_leader(lambda: files.write_text(probe, ""))
            blind = [rank for rank, sees in enumerate(self._world.all_gather(files.appears(probe))) if not sees]
        finally:
            if self._world.is_leader:
                probe.unlink(missing_ok=True)
        if blind:
            raise InputError(
                f"fsdp needs a run folder that all ranks share, but rank {blind[0]} on {self._world.hosts[blind[0]]} "
                f"cannot see {self._run_dir}. Put it on a shared file system, or use --strategy exact or ddp."
            )

    def open(self) -> None:
        """On the leader: put the folder back as it was at the newest checkpoint."""
        self._writer = Writer(self._folder.check_owned)
        checkpoints.set_aside_after(self._run_dir, self.step)
        self._check_logs()
        logs.cut_back(self._run_dir, self.step, self._log_sizes)
        best, self._inherited = self._inherited or manifest.folder_for(self._run_dir, self.step) / BEST, None
        if best.exists():
            self._copy_file(best, BEST)
        else:
            (self._run_dir / BEST).unlink(missing_ok=True)

    def distrust_after(self, step: int) -> None:
        """On the leader: take the later checkpoints out of use, and the weight files that may come from them."""
        self.close()
        checkpoints.set_aside_after(self._run_dir, step, "untrusted")
        trusted = [folder / BEST for folder in manifest.checkpoints(self._run_dir)[-1:] if (folder / BEST).exists()]
        if (self._run_dir / BEST).exists():
            (self._run_dir / BEST).rename(self._run_dir / f"{BEST}.untrusted")
        for best in trusted:
            self._copy_file(best, BEST)

    def _check_logs(self) -> None:
        for name in logs.shortened(self._run_dir, self._log_sizes):
            self._runtime.notices.warn(f"{name} has been cut short, so it lacks rows from before step {self.step + 1}.")

    def prepare(self, state: TrainState) -> None:
        """Set aside, in the background, the memory that saving this much will need."""
        entries = {key: value for key, value in models.entries(state.model).items() if torch.is_tensor(value)}
        if self._writer is not None and not any(map(compat.is_sharded, entries.values())):
            codec.encode(state.state_dict(), tensors := dict[str, torch.Tensor]())
            self._writer.submit(partial(self._weights.reserve, entries))
            self._writer.submit(partial(self._copy_state.reserve, tensors))

    def close(self) -> None:
        """Let a write that is under way finish, and free the host copies."""
        if self._writer is not None:
            self._writer.close()
        self._writer, self._weights, self._copy_state = None, WeightCopies(), HostCopy()

    @property
    def failed(self) -> bool:
        return self._writer is not None and self._writer.failed

    def wait(self) -> None:
        """Until all is on disk. If a write failed, every rank raises its error."""
        self._world.on_leader(lambda: self._writer.wait() if self._writer else None)

    def save(self, state: TrainState, header: dict[str, Any], trusted: int | None) -> None:
        """Returns once the tensors are copied. The rest happens in the background."""
        with self._saving():
            self._save(state.step, state.model, state.state_dict(), header, trusted)

    @contextmanager
    def _saving(self) -> Iterator[None]:
        self._runtime.clock.lap("other")
        with self._runtime.watchdog.patient("saving"):
            yield
        self._runtime.clock.lap("checkpoint")

    def _save(
        self, step: int, model: nn.Module, state: dict[str, Any], header: dict[str, Any], trusted: int | None
    ) -> None:
        if self._world.is_leader and self._folder.is_owned:
            self._check_logs()
            self._log_sizes = logs.sizes(self._run_dir)
        if (step, state["unfinished"]) == (self.step, self._unfinished):
            return
        self._unfinished, every = state["unfinished"], self._runtime.config.keep_every
        keep = (every is not None and step % every == 0) or step == (header["branch"] or {}).get("step")
        self.wait()  # the last save still reads the host copies
        entries = models.entries(model)
        extra = {key: entries.pop(key) for key in list(entries) if not isinstance(entries[key], torch.Tensor)}
        tensors: dict[str, torch.Tensor] = {}
        tree = codec.encode(state | {"extra": extra}, tensors)
        rows = {key: compat.local(tensors.pop(key)) for key in list(tensors) if compat.is_sharded(tensors[key])}
        shards = self._write_shards(step, rows) if any(map(compat.is_sharded, entries.values())) else {}
        saved_model, self.step = sharing.to_leader(self._world, entries), step
        if self._writer is None:
            return
        names, noted = models.names(model), weights.encode_extra(extra)
        aliases = {key: names[value] for key, value in entries.items() if names.get(value, key) != key}
        constant = frozen.worth_sharing(
            saved_model, [key for key, value in entries.items() if value in names and not value.requires_grad]
        )
        content = header | {"aliases": aliases, "step": step, "logs": self._log_sizes, "state": tree, "files": shards}
        learned = [key for key, value in entries.items() if isinstance(value, nn.Parameter)]
        saved_state = self._copy_state(tensors)

        def write(copies: weights.Weights) -> None:
            checkpoints.refuse_nan(((key, copies[key]) for key in learned), step)
            for key in checkpoints.infinite(saved_state)[:1]:
                self._runtime.notices.warn(
                    f"the optimizer's {key.partition('/state/')[2] or key} is not finite, as after a spike in the "
                    "gradient, so those weights no longer train. Branch from an earlier step, with clip_grad_norm."
                )
            checkpoints.write(self._run_dir, content, copies, saved_state, noted, constant, keep)
            checkpoints.prune(self._run_dir, self.keep, trusted)

        self._submit(MODEL, saved_model, write)

    def save_weights(self, name: str, entries: Mapping[str, Any]) -> None:
        """Write a top-level weight file in the background. A checkpoint waits for it, and holds the same one."""
        tensors = {key: value for key, value in entries.items() if isinstance(value, torch.Tensor)}
        extra = weights.encode_extra(entries)

        def write(copies: weights.Weights) -> None:
            with files.replacing(self._run_dir / name) as temporary:
                weights.write(temporary, copies, extra)

        with self._saving():
            self._submit(name, sharing.to_leader(self._world, tensors), write)

    def publish(self) -> str:
        """Make the newest checkpoint's weights the run's model.safetensors, and return their hash."""
        self.wait()
        newest = manifest.folder_for(self._run_dir, self.step)

        def copy() -> str:
            self._folder.check_owned()
            self._copy_file(newest / MODEL, MODEL)
            checkpoints.prune(self._run_dir, self.keep)
            return manifest.read(newest)["weights_sha256"]

        return self._world.on_leader(copy)

    def _submit(self, name: str, tensors: weights.Weights, write: Callable[[weights.Weights], None]) -> None:
        if self._writer is not None:
            self._weights.put(name, tensors, write)
            self._writer.submit(partial(self._weights.write, name))

    def _copy_file(self, source: Path, name: str) -> None:
        with files.replacing(self._run_dir / name) as temporary:
            weights.copy(source, temporary)

    def _write_shards(self, step: int, rows: dict[str, torch.Tensor]) -> dict[str, Any]:
        # In the foreground: the leader may commit only once every shard is on disk, and its thread cannot ask.
        own = {key: tensor.detach().cpu().contiguous() for key, tensor in rows.items()}
        results = self._world.all_gather(
            _or_message(lambda: checkpoints.write_shard(self._run_dir, step, self._world.rank, own))
        )
        for result in results:
            if isinstance(result, str):
                raise RunError(result)
        return {name: entry for result in results for name, entry in result.items()}


def _or_message(write: Callable[[], Any]) -> Any:
    try:
        return write()
    except RunError as error:
        return str(error)

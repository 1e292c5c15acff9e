"""Saving and restoring a run across its ranks. Every rank calls every method; the leader commits what is written."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep import compat
from lockstep.checkpoint import other_nodes
from lockstep.checkpoint.identity import Identity
from lockstep.checkpoint.saver import STATE, WEIGHTS, Saved, Saver
from lockstep.checkpoint.writer import Key
from lockstep.compute import models
from lockstep.errors import InputError
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.parallel import sharing
from lockstep.run import codec, files, layout, logs, manifest
from lockstep.run.layout import BEST, MODEL
from lockstep.run.store import RunStore
from lockstep.run.tensors import checkpoints, frozen, integrity, weights
from lockstep.run.tensors.shards import SHARD


class Checkpointer:
    def __init__(
        self, runtime: Runtime, folder: RunStore, identity: Identity, owned: Mapping[str, Collection[str]]
    ) -> None:
        """`owned` has, for each optimizer that is sharded, the parameters whose state this rank holds."""
        self._folder, run_dir = folder, runtime.world.broadcast(folder.path)
        self._runtime, self._run_dir, self._world, self._device = runtime, run_dir, runtime.world, runtime.device
        self._identity = identity
        self.keep = runtime.config.keep_checkpoints
        self.step = 0  # of the newest checkpoint
        self._unfinished = False  # a signal cut its validation short, so it lacks what the loop's body does
        self._log_sizes: dict[str, int] = {}
        self._inherited: dict[str, Any] | None = None  # a parent's best weights
        self._owned, self._in_rows = owned, runtime.strategy.shards_weights and self._world.size > 1
        self._saver = Saver(runtime, folder, is_sharded=self._in_rows or bool(owned))
        if self._in_rows:
            other_nodes.require_shared(self._world, run_dir)

    def restore(self, content: manifest.Manifest, model: nn.Module, parent: Path | None = None) -> dict[str, Any]:
        """Load the weights of this run's checkpoint, or a parent's, into the model. Returns the rest of its state."""
        folder, tree = manifest.folder_for(parent or self._run_dir, content["step"]), dict(content["state"])
        if parent is None:
            self._world.on_leader(lambda: self._repair_frozen(folder, content, model))
        for key, names in self._owned.items():
            tree[key] = tree[key] | {"state": {name: own for name, own in tree[key]["state"].items() if name in names}}
        parameters = {name: parameter for parameter, name in models.names(model).items()}
        stored = checkpoints.Stored(folder, content) if self._in_rows or self._world.is_leader else None
        read: Callable[[str], torch.Tensor]
        if stored is not None and self._in_rows:
            saved_model, read = stored.model, stored.tensor
        else:
            wanted = {entry["key"] for entry in codec.tensor_entries(tree)}
            saved_model = sharing.from_leader(self._world, lambda: stored.model if stored else {})
            read = sharing.from_leader(
                self._world, lambda: stored.state() if stored else {}, lambda key, own: own if key in wanted else None
            ).__getitem__

        def fetch(entry: dict[str, Any]) -> torch.Tensor:
            if stored is not None and self._in_rows and "like" in entry:
                like = parameters[entry["like"]]
                return compat.sharded_like(like, stored.tensor(entry["key"], compat.rows_of(like)))
            # A copy, because the file that it maps will be pruned.
            return read(entry["key"]).to(self._device if entry["cuda"] and "like" not in entry else "cpu", copy=True)

        state = codec.decode(tree, fetch)
        models.load(model, saved_model | state.pop("extra"))
        if parent is None:
            self.step, self._log_sizes, self._unfinished = content["step"], content["logs"], state["unfinished"]
        return state

    def inherit_best(self, parent: Path, step: int) -> None:
        """Take a copy now, as a parent that trains on may prune that checkpoint before this run's loop starts."""

        def take() -> None:
            folder = manifest.folder_for(parent, step)
            if BEST in manifest.read(folder)["files"]:
                self._inherited = copy.deepcopy(integrity.read_checked(folder / BEST))

        self._world.on_leader(take)

    def _repair_frozen(self, folder: Path, content: manifest.Manifest, model: nn.Module) -> None:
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

    def open(self) -> None:
        """On the leader: put the folder back as it was at the newest checkpoint."""
        checkpoints.set_aside_after(self._run_dir, self.step)
        self._check_logs()
        logs.cut_back(self._run_dir, self.step, self._log_sizes)
        best = manifest.folder_for(self._run_dir, self.step) / BEST
        if self._inherited is not None:
            with files.replacing(self._run_dir / BEST) as temporary:
                weights.write_entries(temporary, self._inherited)
            self._inherited = None
        elif best.exists():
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
        self._saver.prepare(self._own_weights(models.entries(state.model)))

    def close(self) -> None:
        self._saver.close()

    @property
    def failed(self) -> bool:
        return self._saver.failed

    @property
    def is_busy(self) -> bool:
        """Whether this rank is still writing in the background. If not, it need not `reclaim` until the next save."""
        return self._saver.is_busy

    def wait(self) -> None:
        """Until all is on disk. If a write failed, every rank raises its error."""
        self._saver.wait()

    def reclaim(self) -> None:
        """Before the optimizers or the moving average change: a save may still be reading them where they are."""
        self._saver.reclaim()

    def save(self, state: TrainState, step_fingerprint: Any, trusted: int | None) -> None:
        """Returns once the next forward and backward passes may run. The rest happens in the background."""
        header = {**self._identity.manifest_entries(step_fingerprint), "lacks_some_state": False}
        with self._saver.pausing():
            self._save(state.step, state.model, state.state_dict(), header, trusted)
        if state.modes.optimizers:  # they are about to go back to train mode
            self.reclaim()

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
        self.wait()  # for the last save's staging
        self.step, entries, names = step, models.entries(model), models.names(model)
        extra = {key: entries.pop(key) for key in list(entries) if not isinstance(entries[key], torch.Tensor)}
        tree, own, lendable = self._encode(state | {"extra": extra})
        aliases = {key: names[value] for key, value in entries.items() if names.get(value, key) != key}
        content = header | {"aliases": aliases, "step": step, "logs": self._log_sizes, "state": tree}
        learned = [key for key, value in entries.items() if isinstance(value, nn.Parameter)]
        constant = frozen.worth_sharing(entries, [key for key in learned if not entries[key].requires_grad])
        noted = weights.encode_extra(extra)

        def commit(saved: Saved) -> None:
            with checkpoints.unfinished(self._run_dir, step) as folder:
                stores = frozen.write(folder / MODEL, saved.weights, noted, constant, weights.UNSEALED)
                weights.write(folder / layout.STATE, saved.state)
                saved.release()
                checkpoints.refuse_nan(folder / MODEL, learned, step)
                for key in checkpoints.infinite([folder / layout.STATE, *saved.shards])[:1]:
                    self._runtime.notices.warn(
                        f"the optimizer's {key.partition('/state/')[2] or key} is not finite, as after a spike in the "
                        "gradient, so those weights no longer train. Branch from an earlier step, with clip_grad_norm."
                    )
                checkpoints.commit(folder, content | {"frozen": stores}, saved.shards, constant, keep)
            checkpoints.prune(self._run_dir, self.keep, trusted)

        target, from_all = manifest.folder_for(self._run_dir, step), self._in_rows or bool(self._owned)
        self._saver.save(target, self._own_weights(entries) | own, commit, from_all, lendable)

    def _encode(self, state: dict[str, Any]) -> tuple[Any, dict[Key, torch.Tensor], set[Key]]:
        """All ranks' state as JSON, this rank's tensors of it, and those of them that only an update changes."""
        tree = codec.encode(state, tensors := dict[str, torch.Tensor]())
        mine = {key: tree[key]["state"] for key in self._owned}
        in_shard = {entry["key"] for entry in codec.tensor_entries(mine)}
        keys = {key: (SHARD if key in in_shard or compat.is_sharded(tensors[key]) else STATE, key) for key in tensors}
        own = {key: compat.local(tensors[key[1]]) for key in keys.values() if self._world.is_leader or key[0] == SHARD}
        lendable = {keys[entry["key"]] for entry in codec.tensor_entries(tree) if "like" in entry}
        for theirs in self._world.all_gather(mine) if mine else ():
            for key, states in theirs.items():
                tree[key]["state"] = tree[key]["state"] | states
        return tree, own, lendable

    def _own_weights(self, entries: Mapping[str, Any]) -> dict[Key, torch.Tensor]:
        return {
            (WEIGHTS, key): compat.local(value).detach()
            for key, value in entries.items()
            if torch.is_tensor(value) and (self._world.is_leader or compat.is_sharded(value))
        }

    def save_weights(self, name: str, entries: Mapping[str, Any]) -> None:
        """Write a top-level weight file in the background. A checkpoint waits for it, and holds the same one."""
        extra = weights.encode_extra(entries)

        def commit(saved: Saved) -> None:
            with files.replacing(self._run_dir / name) as temporary:
                weights.write(temporary, saved.weights, extra, None, weights.UNSEALED)
                saved.release()
                weights.seal(temporary)

        with self._saver.pausing():
            self._saver.save(self._run_dir / name, self._own_weights(entries), commit, self._in_rows)

    def publish(self) -> str:
        """Make the newest checkpoint's weights the run's model.safetensors, and return their hash."""
        self.wait()
        newest = manifest.folder_for(self._run_dir, self.step)

        def copy_out() -> str:
            self._folder.check_owned()
            self._copy_file(newest / MODEL, MODEL)
            checkpoints.prune(self._run_dir, self.keep)
            return manifest.read(newest)["weights_sha256"]

        return self._world.on_leader(copy_out)

    def publish_model(self, model: nn.Module) -> str:
        """Do the same with the model's weights, which a hook may have changed after the newest checkpoint."""
        self.save_weights(MODEL, models.entries(model))
        self.wait()
        return self._world.on_leader(lambda: weights.sha256(weights.read(self._run_dir / MODEL)))

    def _copy_file(self, source: Path, name: str) -> None:
        with files.replacing(self._run_dir / name) as temporary:
            weights.copy(source, temporary)

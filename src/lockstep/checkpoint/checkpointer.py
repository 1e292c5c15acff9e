"""Turning the ranks' training state into a checkpoint, and back. saver.py moves the tensors, and `RunStore` commits."""

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep import compat
from lockstep.checkpoint import other_nodes
from lockstep.checkpoint.identity import Identity
from lockstep.checkpoint.saver import STATE, WEIGHTS, Saver
from lockstep.checkpoint.starting_point import Parent
from lockstep.checkpoint.writer import Key
from lockstep.compute import models
from lockstep.errors import InputError, RunError
from lockstep.job.runtime import Runtime
from lockstep.job.state import TrainState
from lockstep.parallel import sharing
from lockstep.run import codec, layout, manifest
from lockstep.run.manifest import JobEntries, Manifest, StateEntries
from lockstep.run.store import RunStore
from lockstep.run.tensors import checkpoints, frozen, integrity, weights
from lockstep.run.tensors.checkpoints import Draft, Payload
from lockstep.run.tensors.shards import SHARD


class _EncodedState(NamedTuple):
    tree: dict[str, Any]  # all ranks' state, as JSON data
    tensors: dict[Key, torch.Tensor]  # those that this rank writes
    lendable: set[Key]  # those that only an update changes, so that they need no copy


class Checkpointer:
    """Saves and restores a run. Every rank calls every method, unless it says that it is for the leader.

    Attributes:
        step: The step of the newest checkpoint, which may still be on its way to the disk.
    """

    def __init__(
        self, runtime: Runtime, store: RunStore, identity: Identity, owned: Mapping[str, Collection[str]]
    ) -> None:
        """`owned` has, for each optimizer that is sharded, the parameters whose state this rank holds."""
        self._runtime = runtime
        self._world = runtime.world
        self._store = store
        self._identity = identity
        self._owned = owned
        self._run_dir = self._world.broadcast(store.path)  # the other ranks may have been given another path
        self._has_sharded_weights = runtime.strategy.shards_weights and self._world.size > 1
        self._is_sharded = self._has_sharded_weights or bool(owned)
        self._saver = Saver(runtime, store, self._is_sharded)

        self.step = 0
        self._is_unfinished = False  # that checkpoint is from before its step's validation and loop body
        self._newest_kept_step = 0  # of this launch's checkpoints
        self._log_sizes: dict[str, int] = {}
        self._parents_best: dict[str, Any] | None = None
        self._is_at_url = self._world.broadcast(isinstance(store.shown, str))
        if self._has_sharded_weights and not self._is_at_url:
            other_nodes.require_shared(self._world, store)

    # Going on from a checkpoint

    def restore(self, content: Manifest, model: nn.Module, parent: Parent | None = None) -> dict[str, Any]:
        """Load the weights of this run's checkpoint, or a parent's, into the model. Return the rest of its state."""
        if parent is None:
            self._world.on_leader(lambda: self._repair_frozen(content, model))
        checkpoint = manifest.folder_for(parent.folder if parent else self._run_dir, content["step"])
        tree = self._without_other_ranks_state(content["state"])
        is_downloaded = isinstance(parent.location, str) if parent else self._is_at_url
        is_only_on_leaders_node = is_downloaded and len(set(self._world.hosts)) > 1
        if self._has_sharded_weights and not is_only_on_leaders_node:
            saved_weights, state = self._read_on_each_rank(checkpoint, content, tree, model)
        else:
            saved_weights, state = self._read_on_leader(checkpoint, content, tree, model)
        models.load(model, saved_weights | state.pop("extra"))

        if parent is None:
            self.step = content["step"]
            self._log_sizes = content["logs"]
            self._is_unfinished = state["unfinished"]
        return state

    def inherit_best(self, parent: Path, step: int) -> None:
        """Keep a copy of the parent's best weights, as it may prune that checkpoint before this run's loop starts."""

        def read() -> None:
            checkpoint = manifest.folder_for(parent, step)
            if layout.BEST in manifest.read(checkpoint)["files"]:
                self._parents_best = copy.deepcopy(integrity.read_checked(checkpoint / layout.BEST))

        self._world.on_leader(read)

    def open(self) -> None:
        """On the leader, put the folder back as it was at the newest checkpoint."""
        self._warn_of_shortened_logs()
        self._store.rewind(self.step, self._log_sizes, self._parents_best)
        self._parents_best = None

    def take_over(self) -> None:
        """Go on from what is on disk, in the place of a leader that may have been lost in the middle of a save."""
        newest = max(self._store.saved_steps(), default=0)
        if self._newest_kept_step > newest:
            self._runtime.notices.warn(
                f"the leader was lost while it saved step {self._newest_kept_step}, so keep_every lacks that one."
            )
        self.step = newest

    def _without_other_ranks_state(self, tree: dict[str, Any]) -> dict[str, Any]:
        tree = dict(tree)
        for optimizer, names in self._owned.items():
            of_this_rank = {name: slots for name, slots in tree[optimizer]["state"].items() if name in names}
            tree[optimizer] = tree[optimizer] | {"state": of_this_rank}
        return tree

    def _read_on_leader(
        self, checkpoint: Path, content: Manifest, tree: dict[str, Any], model: nn.Module
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the weights and the state. The leader sends them, so nodes need no shared file system."""
        stored = checkpoints.Stored(checkpoint, content) if self._world.is_leader else None
        needed = {entry["key"]: entry for entry in codec.tensor_entries(tree)}
        held = models.entries(model)
        parameters = {name: parameter for parameter, name in models.names(model).items()}

        def keep_weight(key: str, whole: torch.Tensor) -> torch.Tensor:
            return _rows_like(held[key], whole) if key in held and compat.is_sharded(held[key]) else whole

        def keep_state(key: str, whole: torch.Tensor) -> torch.Tensor | None:
            """Move each tensor as it arrives, so that the host never holds all the state that belongs on a GPU."""
            if key not in needed:
                return None
            parameter = parameters.get(needed[key].get("like", ""))
            if parameter is not None and compat.is_sharded(parameter):
                return _rows_like(parameter, whole)
            return self._copy_to_its_device(whole, needed[key])

        saved_weights = sharing.from_leader(self._world, lambda: stored.model if stored else {}, keep_weight)
        tensors = sharing.from_leader(self._world, lambda: stored.state() if stored else {}, keep_state)
        return saved_weights, codec.decode(tree, lambda entry: tensors[entry["key"]])

    def _read_on_each_rank(
        self, checkpoint: Path, content: Manifest, tree: dict[str, Any], model: nn.Module
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the weights and the state. Of a tensor that is sharded like its parameter, a rank reads its rows."""
        stored = checkpoints.Stored(checkpoint, content)
        parameters = {name: parameter for parameter, name in models.names(model).items()}

        def fetch(entry: dict[str, Any]) -> torch.Tensor:
            if "like" not in entry:
                return self._copy_to_its_device(stored.tensor(entry["key"]), entry)
            parameter = parameters[entry["like"]]
            return compat.sharded_like(parameter, stored.tensor(entry["key"], compat.rows_of(parameter)))

        return stored.model, codec.decode(tree, fetch)

    def _copy_to_its_device(self, tensor: torch.Tensor, entry: dict[str, Any]) -> torch.Tensor:
        """Return a copy, as the mapped file will be pruned. A parameter's state goes where the parameter is."""
        goes_to_device = entry["cuda"] or "like" in entry
        return tensor.to(self._runtime.device if goes_to_device else "cpu", copy=True)

    def _repair_frozen(self, content: Manifest, model: nn.Module) -> None:
        """Mend the one file of frozen weights that all checkpoints need. As a rule, the model has just loaded them."""

        def sources() -> Iterator[weights.Weights]:
            yield {key: value for key, value in models.entries(model).items() if type(value) is nn.Parameter}
            for name in (layout.MODEL, layout.BEST):
                with suppress(InputError):
                    yield weights.read(self._run_dir / name)

        lost = self._store.repair_frozen(content, sources())
        if lost:
            raise InputError(
                f"{lost[0]}, which has the run's frozen weights, is missing or damaged. Restore it "
                "from a copy, or have the model function load the same weights."
            )

    # Saving

    def prepare(self, state: TrainState) -> None:
        """Set aside the memory for the first save, in the background."""
        self._saver.prepare(self._weights_of_this_rank(models.entries(state.model)))

    def save(self, state: TrainState, step_fingerprint: Any, trusted_step: int | None) -> None:
        """Start a checkpoint of the current step, and return once the next forward and backward passes may run.

        The newest checkpoint up to `trusted_step`, which an audit has passed, is not pruned.
        """
        job = self._identity.manifest_entries(step_fingerprint)
        with self._saver.pausing():
            self._save(state, job, trusted_step)
        if state.modes.optimizers:  # they are about to go back to train mode, which changes their tensors
            self.reclaim()

    def save_weights(self, name: str, entries: Mapping[str, Any]) -> None:
        """Write a top-level file of weights in the background. A later checkpoint waits for it."""
        write = partial(self._store.write_weights, name, extra_state=weights.encode_extra_state(entries))
        with self._saver.pausing():
            tensors = self._weights_of_this_rank(entries)
            self._saver.save(self._run_dir / name, tensors, write, from_all_ranks=self._has_sharded_weights)

    def publish(self) -> str:
        """Make the newest checkpoint's weights the run's model.safetensors, and return their hash."""

        def copy_out() -> str:
            digest = self._store.publish(self.step)
            self._store.prune(self._runtime.config.keep_checkpoints)
            return digest

        self.wait()
        return self._world.on_leader(copy_out)

    def publish_model(self, model: nn.Module) -> str:
        """Do the same with the model's weights, which a hook may have changed after the newest checkpoint."""
        self.save_weights(layout.MODEL, models.entries(model))
        self.wait()
        return self._world.on_leader(lambda: weights.sha256(weights.read(self._run_dir / layout.MODEL)))

    def distrust_after(self, step: int) -> None:
        """On the leader, take the later checkpoints out of use, and the weight files that may come from them."""
        self.close()
        self._store.distrust_after(step)

    @property
    def failed(self) -> bool:
        """Whether a write in the background has failed on this rank. `wait` raises its error."""
        return self._saver.failed

    @property
    def is_busy(self) -> bool:
        """Whether this rank is still writing in the background. If not, it need not `reclaim` until the next save."""
        return self._saver.is_busy

    def wait(self) -> None:
        """Wait until all is on disk. If a write has failed, every rank raises its error."""
        self._saver.wait()

    def reclaim(self) -> None:
        """Wait until no save reads the optimizers' state or the moving average. Call it before they change."""
        self._saver.reclaim()

    def close(self) -> None:
        """Let a write that is under way finish. This needs no other rank."""
        self._saver.close()

    def _save(self, state: TrainState, job: JobEntries, trusted_step: int | None) -> None:
        saved_state = state.state_dict()
        if self._world.is_leader and self._store.is_owned:
            self._warn_of_shortened_logs()
            self._log_sizes = self._store.log_sizes()
        if state.step == self.step and saved_state["unfinished"] == self._is_unfinished:
            return
        self._is_unfinished = saved_state["unfinished"]
        self.wait()  # the last save must give its staging memory back
        self.step = state.step

        state_dict = models.entries(state.model)
        tensors = {key: value for key, value in state_dict.items() if isinstance(value, torch.Tensor)}
        extra = {key: value for key, value in state_dict.items() if key not in tensors}
        encoded = self._encode(saved_state | {"extra": extra})
        entries: StateEntries = {
            **job,
            "step": state.step,
            "state": encoded.tree,
            "lacks_some_state": False,
            "aliases": _aliases(state.model, tensors),
            "logs": self._log_sizes,
        }
        parameter_keys = [key for key, value in tensors.items() if isinstance(value, nn.Parameter)]
        frozen_keys = frozen.worth_sharing(tensors, [key for key in parameter_keys if not tensors[key].requires_grad])
        extra_state = weights.encode_extra_state(extra)
        keep = self._is_kept_for_good(entries)
        if keep:
            self._newest_kept_step = state.step

        def commit(payload: Payload) -> None:
            """This runs on the leader's writing thread, while training goes on."""
            with self._store.draft(entries["step"], frozen_keys) as draft:
                draft.write(payload, extra_state)
                self._check_finite(draft, parameter_keys, entries["step"])
                self._store.commit(draft, entries, keep)
            self._store.prune(self._runtime.config.keep_checkpoints, trusted_step)

        target = manifest.folder_for(self._run_dir, state.step)
        of_this_rank = self._weights_of_this_rank(tensors) | encoded.tensors
        self._saver.save(target, of_this_rank, commit, from_all_ranks=self._is_sharded, lendable=encoded.lendable)

    def _encode(self, state: dict[str, Any]) -> _EncodedState:
        """Split the state into JSON data and tensors. The leader writes those that all ranks have alike."""
        all_tensors: dict[str, torch.Tensor] = {}
        tree = codec.encode(state, all_tensors)
        owned_state = {optimizer: tree[optimizer]["state"] for optimizer in self._owned}
        owned_keys = {entry["key"] for entry in codec.tensor_entries(owned_state)}
        per_parameter_keys = {entry["key"] for entry in codec.tensor_entries(tree) if "like" in entry}

        tensors: dict[Key, torch.Tensor] = {}
        for key, tensor in all_tensors.items():
            if key in owned_keys or compat.is_sharded(tensor):
                tensors[SHARD, key] = compat.local(tensor)
            elif self._world.is_leader:
                tensors[STATE, key] = compat.local(tensor)
        lendable = {(kind, key) for kind, key in tensors if key in per_parameter_keys}

        if owned_state:
            for state_of_rank in self._world.all_gather(owned_state):
                for optimizer, by_parameter in state_of_rank.items():
                    tree[optimizer]["state"] = tree[optimizer]["state"] | by_parameter
        return _EncodedState(tree, tensors, lendable)

    def _weights_of_this_rank(self, entries: Mapping[str, Any]) -> dict[Key, torch.Tensor]:
        """Return this rank's rows of the sharded weights, and on the leader all other weights too."""
        return {
            (WEIGHTS, key): compat.local(value).detach()
            for key, value in entries.items()
            if torch.is_tensor(value) and (self._world.is_leader or compat.is_sharded(value))
        }

    def _is_kept_for_good(self, entries: StateEntries) -> bool:
        keep_every = self._runtime.config.keep_every
        branch = entries["branch"]
        is_fork = branch is not None and branch["step"] == entries["step"]
        return is_fork or (keep_every is not None and entries["step"] % keep_every == 0)

    def _check_finite(self, draft: Draft, parameter_keys: list[str], step: int) -> None:
        name = draft.first_nan_weight(parameter_keys)
        if name is not None:
            raise RunError(
                f"{name} is NaN after step {step}, although the loss and the gradients were finite, so nothing was "
                "saved. Look at the optimizer's settings, such as an eps of 0, and at what else changes the weights."
            )
        # Once Adam's second moment is infinite, that weight never moves again.
        key = draft.first_nonfinite_optimizer_state()
        if key is not None:
            self._runtime.notices.warn(
                f"the optimizer's {key.partition('/state/')[2] or key} is not finite, as after a spike in the "
                "gradient, so those weights no longer train. Branch from an earlier step, with clip_grad_norm."
            )

    def _warn_of_shortened_logs(self) -> None:
        sizes = self._store.log_sizes()
        for name in (layout.METRICS, layout.LOSSES):
            if sizes.get(name, 0) < self._log_sizes.get(name, 0):
                self._runtime.notices.warn(
                    f"{name} has been cut short, so it lacks rows from before step {self.step + 1}."
                )


def _rows_like(sharded: Any, whole: torch.Tensor) -> torch.Tensor:
    """Return this rank's rows of a whole tensor, sharded as a weight is."""
    return compat.sharded_like(sharded, whole[compat.rows_of(sharded)])


def _aliases(model: nn.Module, tensors: Mapping[str, Any]) -> dict[str, str]:
    """Return the first name of each tied weight, by its other names in the state dict."""
    first_names = models.names(model)
    return {key: first_names[tensor] for key, tensor in tensors.items() if first_names.get(tensor, key) != key}

"""`shard_optimizer`: each whole parameter has one owner, which keeps its optimizer state, steps it and sends it out."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep import compat
from lockstep.cluster.notices import Notices
from lockstep.cluster.world import Link, World
from lockstep.data import seeds
from lockstep.errors import RunError
from lockstep.optim import optimizer_trials as trials
from lockstep.optim.optimizer_state import OptimizerState, inner_optimizers
from lockstep.optim.optimizers import is_torch_own, keeps_own_state, parameters_of
from lockstep.optim.scoring_weights import has_modes
from lockstep.optim.sharding import Sharding

T = TypeVar("T")


def deal(pools: Sequence[Mapping[T, int]], ranks: int) -> dict[T, int]:
    """Return an owner for each item. Each pool maps items to their sizes.

    Within a pool the largest item goes first, and each goes to the rank that has the least so far.
    """
    owners: dict[T, int] = {}
    loads = [0] * ranks
    for sizes in pools:
        for item in sorted(sizes, key=lambda item: -sizes[item]):
            if item not in owners:
                owners[item] = loads.index(min(loads))
                loads[owners[item]] += sizes[item]
    return owners


def owners_of(parameters: Collection[nn.Parameter], optimizers: list[Optimizer], ranks: int) -> dict[nn.Parameter, int]:
    """Return an owner for every parameter, since a script may unfreeze one or give it to an optimizer later."""
    trained = [
        {parameter: parameter.numel() for parameter in parameters_of(optimizer) if parameter.requires_grad}
        for optimizer in optimizers
    ]
    owners = deal(trained, ranks)
    untrained = {parameter: parameter.numel() for parameter in parameters if parameter not in owners}
    return owners | deal([untrained], ranks)


class ByOwner(Sharding):
    """Lets each rank step only the parameters that it owns, by hiding the others' gradients from the optimizer.

    Every rank still has the whole gradient, so clipping is unchanged.
    """

    def __init__(
        self,
        owners: dict[nn.Parameter, int],
        names: dict[nn.Parameter, str],
        world: World,
        link: Link,
        notices: Notices,
        optimizers: list[Optimizer],
    ) -> None:
        self._owners = owners
        self._names = names
        self._world = world
        self._link = link
        self._sharded: list[Optimizer] = []
        for optimizer in optimizers:
            obstacles = [reason for reason in world.all_gather(self._obstacle(optimizer)) if reason]
            if obstacles:
                notices.warn(
                    f"shard_optimizer leaves {type(optimizer).__name__} whole on every rank, as {obstacles[0]}. "
                    "That keeps the bits, but saves no memory."
                )
                continue
            self._sharded.append(optimizer)
            for parameter in self._owned_by_others(optimizer):
                optimizer.state.pop(parameter, None)  # Adagrad makes its state when it is built
        self._third_party = [optimizer for optimizer in self._sharded if not is_torch_own(optimizer)]
        self.publishes = bool(self._sharded)

    def owned(self, optimizer: Optimizer) -> Collection[str] | None:
        if optimizer not in self._sharded:
            return None
        return {name for parameter, name in self._names.items() if self._owners[parameter] == self._world.rank}

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        hidden_grads = {}
        if optimizer in self._sharded:
            hidden_grads = {parameter: parameter.grad for parameter in self._owned_by_others(optimizer)}
        random_state = seeds.state(self._link.device) if optimizer in self._third_party else None
        for parameter in hidden_grads:
            parameter.grad = None
        try:
            yield
        finally:
            for parameter, grad in hidden_grads.items():
                parameter.grad = grad
        if random_state is not None and seeds.state(self._link.device) != random_state:
            _refuse(optimizer, trials.DRAWS)

    def publish(self, trained: Sequence[nn.Parameter]) -> None:
        sharded = {parameter for optimizer in self._sharded for parameter in parameters_of(optimizer)}
        weights_by_owner: list[list[torch.Tensor]] = [[] for _ in range(self._world.size)]
        for parameter in trained:
            if parameter in sharded:
                weights_by_owner[self._owners[parameter]].append(parameter.detach())
        with self._world.waits:
            for owner, weights in enumerate(weights_by_owner):
                compat.broadcast_each(weights, owner, self._link.group)

    def check(self) -> None:
        """Try each optimizer that is not torch's again from its present state, as it may act otherwise later on."""
        for optimizer in self._third_party:
            obstacle = None
            with suppress(Exception):  # its state need not make sense when it is cut down
                obstacle = trials.obstacle(optimizer, self._names, self._part, steps=2)
            findings_by_rank = self._world.all_gather((obstacle, OptimizerState(optimizer, self._names).shared()))
            _, leaders_state = findings_by_rank[0]
            for reason, shared_state in findings_by_rank:
                if reason or shared_state != leaders_state:
                    _refuse(optimizer, reason or "its state differs between the ranks")

    def _obstacle(self, optimizer: Optimizer) -> str | None:
        """Return why this optimizer cannot be sharded without changing its result, if it cannot."""
        reason = trials.first_obstacle(optimizer, self._names, self._part)
        if reason:
            return reason
        if keeps_own_state(optimizer) or inner_optimizers(optimizer):
            return "it saves its state in a way of its own"
        if has_modes(optimizer):
            return "its train() and eval() need the state of all parameters"
        return None

    def _part(self, parameter: nn.Parameter, rows: int) -> slice | None:
        """Return the rows of a parameter that this rank steps: all or none."""
        return slice(None) if self._owners[parameter] == self._world.rank else None

    def _owned_by_others(self, optimizer: Optimizer) -> list[nn.Parameter]:
        return [parameter for parameter in parameters_of(optimizer) if self._owners[parameter] != self._world.rank]


def _refuse(optimizer: Optimizer, reason: str) -> NoReturn:
    raise RunError(
        f"{type(optimizer).__name__} no longer gives the bits of an unsharded run, as {reason}. Nothing has been saved "
        "since it last did. Resume with --no-shard-optimizer (shard_optimizer=False)."
    )

"""`shard_optimizer`: each whole parameter has one owner, which keeps its optimizer state, steps it and sends it out."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn, TypeVar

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
    """An owner for each item, given its size. In each pool the largest goes first, to the rank that has the least."""
    owners, loads = dict[T, int](), [0] * ranks
    for sizes in pools:
        for item in sorted(sizes, key=lambda item: -sizes[item]):
            if item not in owners:
                owners[item] = loads.index(min(loads))
                loads[owners[item]] += sizes[item]
    return owners


def owners_of(parameters: Collection[nn.Parameter], optimizers: list[Optimizer], ranks: int) -> dict[nn.Parameter, int]:
    """Also for those that a script may thaw, or add to an optimizer, during the run."""
    trained = [{p: p.numel() for p in parameters_of(optimizer) if p.requires_grad} for optimizer in optimizers]
    owners = deal(trained, ranks)
    return owners | deal([{p: p.numel() for p in parameters if p not in owners}], ranks)


class ByOwner(Sharding):
    """Every rank has the whole gradient, so clipping is as ever. An optimizer skips parameters that have none."""

    def __init__(
        self, owners: dict[nn.Parameter, int], names: dict[nn.Parameter, str], world: World, link: Link,
        notices: Notices, optimizers: list[Optimizer],
    ) -> None:  # fmt: skip
        self._owners, self._names, self._world, self._link = owners, names, world, link
        self._optimizers = []
        for optimizer in optimizers:
            if reason := next(filter(None, world.all_gather(self._obstacle(optimizer))), None):
                notices.warn(
                    f"shard_optimizer leaves {type(optimizer).__name__} whole on every rank, as {reason}. "
                    "That keeps the bits, but saves no memory."
                )
                continue
            self._optimizers.append(optimizer)
            for parameter in self._others(optimizer):
                optimizer.state.pop(parameter, None)  # Adagrad makes its state when it is built
        self._unknown = [optimizer for optimizer in self._optimizers if not is_torch_own(optimizer)]
        self.publishes = bool(self._optimizers)

    def owned(self, optimizer: Optimizer) -> Collection[str] | None:
        own = {name for parameter, name in self._names.items() if self._owners[parameter] == self._world.rank}
        return own if optimizer in self._optimizers else None

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        hidden = {p: p.grad for p in self._others(optimizer)} if optimizer in self._optimizers else {}
        untouched = seeds.state(self._link.device) if optimizer in self._unknown else None
        for parameter in hidden:
            parameter.grad = None
        try:
            yield
        finally:
            for parameter, grad in hidden.items():
                parameter.grad = grad
        if untouched is not None and seeds.state(self._link.device) != untouched:
            _refuse(optimizer, trials.DRAWS)

    def publish(self, trained: Sequence[nn.Parameter]) -> None:
        held = {parameter for optimizer in self._optimizers for parameter in parameters_of(optimizer)}
        by_owner: list[list[nn.Parameter]] = [[] for _ in range(self._world.size)]
        for parameter in filter(held.__contains__, trained):
            by_owner[self._owners[parameter]].append(parameter)
        with self._world.waits:
            for owner, parameters in enumerate(by_owner):
                compat.broadcast_each([parameter.detach() for parameter in parameters], owner, self._link.group)

    def check(self) -> None:
        """An optimizer may change its ways later in a run, so it is tried again from the state that it has now."""
        for optimizer in self._unknown:
            found = None
            with suppress(Exception):  # its state need not make sense when it is cut down
                found = trials.obstacle(optimizer, self._names, self._part, steps=2)
            everyone = self._world.all_gather((found, OptimizerState(optimizer, self._names).shared()))
            for reason, shared in everyone:
                if reason or shared != everyone[0][1]:
                    _refuse(optimizer, reason or "its state differs between the ranks")

    def _obstacle(self, optimizer: Optimizer) -> str | None:
        if reason := trials.first_obstacle(optimizer, self._names, self._part):
            return reason
        if keeps_own_state(optimizer) or inner_optimizers(optimizer):
            return "it saves its state in a way of its own"
        return "its train() and eval() need the state of all parameters" if has_modes(optimizer) else None

    def _part(self, parameter: nn.Parameter, rows: int) -> slice | None:
        return slice(None) if self._owners[parameter] == self._world.rank else None

    def _others(self, optimizer: Optimizer) -> list[nn.Parameter]:
        return [parameter for parameter in parameters_of(optimizer) if self._owners[parameter] != self._world.rank]


def _refuse(optimizer: Optimizer, reason: str) -> NoReturn:
    raise RunError(
        f"{type(optimizer).__name__} no longer gives the bits of an unsharded run, as {reason}. Nothing has been saved "
        "since it last did. Resume with --no-shard-optimizer (shard_optimizer=False)."
    )

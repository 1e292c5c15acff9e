"""Several datasets as one, in set proportions."""

import math
import numbers
import operator
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from lockstep.config import Config
from lockstep.data.checks import check_dataset, check_whole
from lockstep.data.order import Order, Place, Samples, permute
from lockstep.data.samples import one_sample
from lockstep.data.sampling.proportions import Proportions
from lockstep.data.seeds import derive
from lockstep.data.unwrapping import unwrap
from lockstep.errors import InputError
from lockstep.text import counted


class Mix(Dataset[Any]):
    """Sources in proportion to their weights. Each is read in its own shuffled order, and again only once used up.

    As a Trainer's `train`, every step holds the proportions as nearly as whole numbers allow, and each source goes on
    where the last epoch left it. Indexed, as by validation or a Subset, it is one fixed draw of `length` samples.

    Example:
        Mix([(web, 0.7), (code, 0.3)])

    Args:
        sources: Pairs of a map-style dataset and its weight. Weights count samples, and need not add up to 1.
        length: The samples in an epoch. Unset, as many as all the sources have together.
    """

    def __init__(self, sources: Iterable[tuple[Any, float]], length: int | None = None) -> None:
        datasets, shares = zip(*_flattened(sources), strict=True)
        common = math.lcm(*(share.denominator for share in shares))
        self._sources, self._proportions = Sources(datasets), Proportions(tuple(int(own * common) for own in shares))
        self._length = None if length is None else check_whole(length, "The length of a Mix")

    def __len__(self) -> int:
        return self._length or len(self._sources)

    def __getitem__(self, index: int) -> Any:
        at = range(len(self))[operator.index(index)]
        before, after = (self._proportions.after(count, 1) for count in (at, at + 1))
        return self._sources[int(self._sources.indices(before, after, seed=0)[0])]


class Sources(ConcatDataset[Any]):
    """A Mix's sources, laid end to end. Its order's indices point into this."""

    def __len__(self) -> int:
        return sum(map(len, self.datasets))  # type: ignore[arg-type]

    def __getitem__(self, index: int) -> Any:
        number = bisect_right(self.cumulative_sizes, index)
        source, at = self.datasets[number], index - (number and self.cumulative_sizes[number - 1])
        try:
            return one_sample(source, at)
        except Exception as error:
            error.add_note(f"It comes from sample {at} of Mix source {number}, which is the Mix's sample {index}.")
            raise

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """With this, samples that need no random draws are not seeded one by one."""
        return [self[index] for index in indices]

    @property
    def lengths(self) -> list[int]:
        return np.diff([0, *self.cumulative_sizes]).tolist()

    def indices(self, before: Sequence[int], after: Sequence[int], seed: int | None) -> np.ndarray:
        """What each source gives between two counts of its samples. With no seed, they are not shuffled."""
        counts = np.subtract(after, before)
        source = np.repeat(np.arange(len(counts)), counts)
        turn = np.arange(len(source)) - (counts.cumsum() - counts)[source]
        lengths = np.array(self.lengths)[source]
        passes, indices = np.divmod(np.array(before)[source] + turn, lengths)
        if seed is not None:
            keys = np.array([derive(seed, "source", number) for number in range(len(counts))])
            indices = permute(indices, lengths, keys[source] ^ passes)
        # Spread evenly, so that each micro-batch is mixed too.
        spread = np.argsort((turn + 0.5) / counts[source], kind="stable")
        return (np.array(self.cumulative_sizes)[source] - lengths + indices)[spread]


class MixOrder(Order):
    def __init__(self, mix: Mix, config: Config) -> None:
        micro = config.micro_batch_size or config.batch_size
        super().__init__(len(mix), config.batch_size, micro, config.seed, config.drop_last, config.shuffle)
        self._sources, self._proportions = mix._sources, mix._proportions
        self._at_origin = [0] * len(self._sources.datasets)

    def _samples(self, place: Place, count: int) -> Samples:
        seed = self.seed if self.shuffle else None
        order = self._sources.indices(self._given(place.step), self._given(place.step + 1), seed)
        return Samples(order, self._edges(0, count), repeats=True)

    def _given(self, steps: int) -> list[int]:
        """The samples that each source has given. An epoch's short last batch holds the proportions by itself."""
        sizes, epochs = Counter[int](), self.place(steps).epoch - self.origin.epoch
        if epochs and not self.drop_last:
            sizes[max(0, self.length - self.origin.start) % self.batch_size] += 1
            sizes[self.length % self.batch_size] += epochs - 1
        del sizes[0]
        sizes[self.batch_size] = steps - self.origin.step - sizes.total()
        parts = [self._proportions.after(count, size) for size, count in sizes.items()]
        return [sum(column) for column in zip(self._at_origin, *parts, strict=True)]

    def describe(self) -> dict[str, Any]:
        return {"kind": "a Mix", "length": self.length, "weights": list(self._proportions.weights)}

    def state_dict(self, step: int) -> dict[str, Any]:
        sources = {"lengths": self._sources.lengths, "at_origin": self._at_origin, "given": self._given(step)}
        return super().state_dict(step) | {"sources": sources}

    def load_state_dict(self, saved: Mapping[str, Any], is_branch: bool) -> None:
        """In a branch with other weights, the sources that it has kept go on where they were."""
        if sources := saved.get("sources"):
            counts = sources["given" if saved["place"][0] == self.origin.step else "at_origin"]
            known = dict(zip(enumerate(sources["lengths"]), counts, strict=True))
            self._at_origin = [known.get(source, 0) for source in enumerate(self._sources.lengths)]

    def report(self, steps: int | None) -> list[str]:
        """Each source's share, and its passes in a run of so many steps."""
        lines, whole = [], sum(weights := self._proportions.weights)
        for number, (dataset, length) in enumerate(zip(self._sources.datasets, self._sources.lengths, strict=True)):
            share = weights[number] / whole
            given = share * self.length if steps is None else self._given(steps)[number]
            name = getattr(base := unwrap(dataset)[0], "name", None)
            lines.append(
                f"Mix source {number}, {name if isinstance(name, str) else type(base).__name__}: "
                f"{counted(length, 'sample')}, a share of {100 * share:.3g}%, "
                f"{float(f'{given / length:.3g}'):g} passes {'an epoch' if steps is None else 'in the run'}."
            )
        return lines


def _flattened(sources: Any) -> list[tuple[Any, Fraction]]:
    """Each dataset with its share of 1. A Mix within a Mix gives its own sources, so that all of them are read."""
    pairs = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, Dataset) else []
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise InputError("Give Mix a list of (dataset, weight) pairs, as in Mix([(web, 0.7), (code, 0.3)]).")
    flat: list[tuple[Any, Fraction]] = []
    for number, (dataset, weight) in enumerate(pairs):
        if isinstance(dataset, IterableDataset):
            raise InputError(
                f"Source {number} of the Mix is an iterable dataset, which cannot be shuffled by index. Give a "
                "map-style one, such as Shards or Tokens, or mix the streams into one, as interleave_datasets does."
            )
        check_dataset(dataset, f"Mix source {number}")
        weight = weight.item() if getattr(weight, "shape", None) == () else weight
        if not isinstance(weight, numbers.Real) or not 0 < float(weight) < math.inf:
            raise InputError(
                f"Source {number} of the Mix has the weight {weight!r}. Give a number above 0, or leave the source out."
            )
        share = Fraction(str(float(weight)))  # as it was typed: 0.7 of 10 is 7
        if isinstance(dataset, Mix) and dataset._length is None:
            inner = dataset._proportions.weights
            flat += zip(dataset._sources.datasets, (share * own / sum(inner) for own in inner), strict=True)
        else:
            flat.append((dataset, share))
    return [(dataset, share / sum(own for _, own in flat)) for dataset, share in flat]

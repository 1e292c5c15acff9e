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
        datasets, shares = zip(*_datasets_with_shares(sources), strict=True)
        denominator = math.lcm(*(share.denominator for share in shares))
        self._sources = Sources(datasets)
        self._proportions = Proportions(tuple(int(share * denominator) for share in shares))
        self._length = None if length is None else check_whole(length, "The length of a Mix")

    def __len__(self) -> int:
        return self._length or len(self._sources)

    def __getitem__(self, index: int) -> Any:
        position = range(len(self))[operator.index(index)]  # a range counts from the end, and raises IndexError
        # The sample is that of a step of size 1.
        before = self._proportions.after(position, 1)
        after = self._proportions.after(position + 1, 1)
        indices = self._sources.indices(before, after, seed=0)
        return self._sources[int(indices[0])]


class Sources(ConcatDataset[Any]):
    """A Mix's sources, laid end to end. Training reads this dataset, at the indices that `MixOrder` gives."""

    def __len__(self) -> int:
        # It is counted anew, so that the loop notices if the script changes a source's length.
        return sum(map(len, self.datasets))  # type: ignore[arg-type]

    def __getitem__(self, index: int) -> Any:
        number = bisect_right(self.cumulative_sizes, index)
        source = self.datasets[number]
        index_in_source = index - self.cumulative_sizes[number - 1] if number else index
        try:
            return one_sample(source, index_in_source)
        except Exception as error:
            error.add_note(
                f"It comes from sample {index_in_source} of Mix source {number}, which is the Mix's sample {index}."
            )
            raise

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Read several samples. With this method, samples that draw no random numbers are not seeded one by one."""
        return [self[index] for index in indices]

    @property
    def lengths(self) -> list[int]:
        return np.diff([0, *self.cumulative_sizes]).tolist()

    def indices(self, before: Sequence[int], after: Sequence[int], seed: int | None) -> np.ndarray:
        """Return the indices of the samples that take each source from having given `before` samples to `after`.

        With a seed, each pass over each source is shuffled anew.
        """
        counts = np.subtract(after, before)
        # From here on, each array has one entry for each sample.
        source = np.repeat(np.arange(len(counts)), counts)
        number_in_source = np.arange(len(source)) - (counts.cumsum() - counts)[source]
        source_length = np.array(self.lengths)[source]
        passes_done, index_in_source = np.divmod(np.array(before)[source] + number_in_source, source_length)
        if seed is not None:
            keys = np.array([derive(seed, "source", number) for number in range(len(counts))])
            index_in_source = permute(index_in_source, source_length, keys[source] ^ passes_done)
        source_start = np.array(self.cumulative_sizes)[source] - source_length
        # Each source's samples are spread evenly over the step, so that each micro-batch is mixed too.
        interleaved = np.argsort((number_in_source + 0.5) / counts[source], kind="stable")
        return (source_start + index_in_source)[interleaved]


class MixOrder(Order):
    """The order of a Mix: each step takes its share from each source, and a source goes on across epochs."""

    def __init__(self, mix: Mix, config: Config) -> None:
        micro_batch_size = config.micro_batch_size or config.batch_size
        super().__init__(len(mix), config.batch_size, micro_batch_size, config.seed, config.drop_last, config.shuffle)
        self._sources = mix._sources
        self._proportions = mix._proportions
        self._counts_at_origin = [0] * len(self._sources.datasets)

    def _samples(self, place: Place, count: int) -> Samples:
        seed = self.seed if self.shuffle else None
        order = self._sources.indices(self._counts_after(place.step), self._counts_after(place.step + 1), seed)
        return Samples(order, self._edges(0, count), repeats=True)

    def _counts_after(self, steps: int) -> list[int]:
        """Return how many samples each source has given after so many steps."""
        # The steps of each size hold the proportions among themselves.
        parts = [self._proportions.after(count, size) for size, count in self._steps_by_size(steps).items()]
        return [sum(counts) for counts in zip(self._counts_at_origin, *parts, strict=True)]

    def _steps_by_size(self, steps: int) -> Counter[int]:
        """Count the steps since the origin by the size of their batch, as an epoch's last one may be short."""
        sizes: Counter[int] = Counter()
        epochs_ended = self.place(steps).epoch - self.origin.epoch
        if epochs_ended and not self.drop_last:
            first_epoch_length = max(0, self.length - self.origin.start)
            sizes[first_epoch_length % self.batch_size] += 1
            sizes[self.length % self.batch_size] += epochs_ended - 1
            del sizes[0]  # these epochs have no short batch
        sizes[self.batch_size] = steps - self.origin.step - sizes.total()
        return sizes

    def describe(self) -> dict[str, Any]:
        return {"kind": "a Mix", "length": self.length, "weights": list(self._proportions.weights)}

    def state_dict(self, step: int) -> dict[str, Any]:
        sources = {
            "lengths": self._sources.lengths,
            "at_origin": self._counts_at_origin,
            "given": self._counts_after(step),
        }
        return super().state_dict(step) | {"sources": sources}

    def load_state_dict(self, saved: Mapping[str, Any], is_branch: bool) -> None:
        """Go on from a checkpoint. In a branch with other weights, the sources that it keeps go on where they were."""
        sources = saved.get("sources")
        if not sources:
            return
        origin_is_here = Place(*saved["place"]).step == self.origin.step
        counts = sources["given"] if origin_is_here else sources["at_origin"]
        # A source is recognised by its position and its length.
        counts_by_source = dict(zip(enumerate(sources["lengths"]), counts, strict=True))
        self._counts_at_origin = [counts_by_source.get(source, 0) for source in enumerate(self._sources.lengths)]

    def report(self, steps: int | None) -> list[str]:
        """Return a line for each source, with its share and its passes in a run of so many steps, or in an epoch."""
        weights = self._proportions.weights
        period = "an epoch" if steps is None else "in the run"
        lines = []
        for number, length in enumerate(self._sources.lengths):
            share = weights[number] / sum(weights)
            samples_read = share * self.length if steps is None else self._counts_after(steps)[number]
            passes = float(f"{samples_read / length:.3g}")  # three digits, but 1230 and not 1.23e+03
            lines.append(
                f"Mix source {number}, {_name_of(self._sources.datasets[number])}: {counted(length, 'sample')}, "
                f"a share of {100 * share:.3g}%, {passes:g} passes {period}."
            )
        return lines


def _name_of(dataset: Any) -> str:
    base, _ = unwrap(dataset)
    name = getattr(base, "name", None)
    return name if isinstance(name, str) else type(base).__name__


def _datasets_with_shares(sources: Any) -> list[tuple[Any, Fraction]]:
    """Check the argument of Mix, and return each dataset with its share of 1."""
    pairs = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, Dataset) else []
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise InputError("Give Mix a list of (dataset, weight) pairs, as in Mix([(web, 0.7), (code, 0.3)]).")
    weighted: list[tuple[Any, Fraction]] = []
    for number, (dataset, weight) in enumerate(pairs):
        _check_source(dataset, number)
        exact_weight = _checked_weight(weight, number)
        if isinstance(dataset, Mix) and dataset._length is None:
            # Read by index, a Mix would be one fixed draw. So its sources join these, and all their samples are read.
            inner_weights = dataset._proportions.weights
            for inner_dataset, inner_weight in zip(dataset._sources.datasets, inner_weights, strict=True):
                weighted.append((inner_dataset, exact_weight * inner_weight / sum(inner_weights)))
        else:
            weighted.append((dataset, exact_weight))
    total = sum(weight for _, weight in weighted)
    return [(dataset, weight / total) for dataset, weight in weighted]


def _check_source(dataset: Any, number: int) -> None:
    if isinstance(dataset, IterableDataset):
        raise InputError(
            f"Source {number} of the Mix is an iterable dataset, which cannot be shuffled by index. Give a "
            "map-style one, such as Shards or Tokens, or mix the streams into one, as interleave_datasets does."
        )
    check_dataset(dataset, f"Mix source {number}")


def _checked_weight(weight: Any, number: int) -> Fraction:
    """Return a source's weight as the decimal that was typed, so that 0.7 of 10 samples is exactly 7."""
    if getattr(weight, "shape", None) == ():  # a tensor or an array of one number
        weight = weight.item()
    if not isinstance(weight, numbers.Real) or not 0 < float(weight) < math.inf:
        raise InputError(
            f"Source {number} of the Mix has the weight {weight!r}. Give a number above 0, or leave the source out."
        )
    return Fraction(str(float(weight)))

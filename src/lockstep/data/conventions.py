"""The rules that decide a run's bits and that a release may change. A run keeps those that it began with."""

from typing import NamedTuple


class Conventions(NamedTuple):
    """The defaults are those of a new run. Each checkpoint and each launch records its run's."""

    order: int = 2
    """From 2, a set of more than 2^24 samples is shuffled by a keyed permutation, in constant memory."""
    seeding: int = 2
    """From 2, the generators that a dataset keeps are seeded, and its `__getitems__` is called."""
    checks_data: bool = True
    """Whether all that a dataset holds is hashed, and data that would mislead, such as a stream of batches, refused."""
    warms_up_average: bool = True
    """Whether the moving average of the weights starts with a lower decay."""
    channels_last_on: str = "any"
    """On which devices convolutions may be channels-last: "any", "cuda", or "none" if its start has ruled that out."""
    right_by_default: bool = True
    """Whether the run is under the checks of being right by default, and has its scalars weighted by their counts."""
    follows_lightning: bool = True
    """Whether a LightningModule's schedulers advance, its last epoch ends and its scores add up as in Lightning."""
    asks_scheduler_argument: bool = True
    """Whether a scheduler is refused if it is unclear what its `step` takes. Otherwise its first guess stands."""
    replaces_kernels: bool = True
    """Whether the operators for which torch has no deterministic CUDA kernel get those of `compute/operators`.

    Attention, `roi_align` and recurrent dropout then take the routes that are chosen there too.
    """

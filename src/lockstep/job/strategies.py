"""The table from the values of `Config.strategy` to the strategies. This module does not import torch.

A new strategy needs a subpackage of `parallel/` that implements `parallel/strategy.py`, a row here, and its name in
`config.py`. docs/architecture.md has the details.
"""

from lockstep.parallel.ddp.strategy import Ddp
from lockstep.parallel.exact.strategy import Exact
from lockstep.parallel.fsdp.strategy import Fsdp
from lockstep.parallel.strategy import Strategy

STRATEGIES: dict[str, Strategy] = {
    Exact.name: Exact(),
    Ddp.name: Ddp(),
    Fsdp.name: Fsdp(),
}
DEFAULT_STRATEGY = STRATEGIES[Exact.name]
"""It runs every job on any machines, so tools fall back on it."""

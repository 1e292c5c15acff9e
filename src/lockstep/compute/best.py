"""The best validation so far, and early stopping. Pure."""

import math
import re
from dataclasses import dataclass, replace

from lockstep.config import Config
from lockstep.errors import InputError, suggest

_LOWER = r"loss|err|nll|neg|perplex|ppl|mse|mae|bits|bpd|dist|\b(wer|cer|fid|kl|l1|l2)\b"
_HIGHER = r"acc|top|auc|precision|recall|iou|dice|bleu|rouge|score|likelihood|psnr|ssim|correct|reward|\b(f1|r2|map)\b"


def higher_is_better(config: Config) -> bool:
    if config.best_mode != "auto":
        return config.best_mode == "max"
    words = config.best_metric.lower().replace("_", " ")
    for pattern, higher in ((_LOWER, False), (_HIGHER, True)):
        if re.search(pattern, words):
            return higher
    raise InputError(
        f"Lockstep cannot tell whether a higher {config.best_metric!r} is better. Set best_mode to min or max."
    )


def check_metric(config: Config, names: list[str]) -> None:
    if config.best_metric not in names:
        raise InputError(
            f"best_metric is {config.best_metric!r}, but the step returns no such value. "
            + suggest(config.best_metric, names)
        )


@dataclass(frozen=True)
class Best:
    value: float | None = None
    step: int | None = None
    since: int = 0  # validations in a row that were no better

    def after(self, value: float, step: int, higher: bool) -> "Best":
        better = self.value is None or (value > self.value if higher else value < self.value)
        return Best(value, step) if better and not math.isnan(value) else replace(self, since=self.since + 1)

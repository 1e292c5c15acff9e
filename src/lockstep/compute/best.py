"""Which validation value counts, which way is better, and the best so far. Pure."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from lockstep.errors import InputError, suggest

# A word may have a short qualifier joined to it, as in mIoU, valloss and rougeL.
_WORD = r"(?:val|valid|test|train|avg|mean|total|log|ms|sacre|top\d*|[mrnws])?(?:{})(?:e?s|\d+|l|lsum)?"
_LOWER = "loss|err|error|nll|perplexity|ppl|mse|mae|mape|msle|bit|bpd|bpb|bpc|dist|distance|wer|cer|eer|fid|kl|l1|l2"
_LOWER += "|brier|divergence|lpips|hausdorff"
_HIGHER = "acc|accuracy|auc|auroc|auprc|rocauc|prauc|precision|recall|iou|dice|bleu|rouge|likelihood|loglikelihood|psnr"
_HIGHER += "|ssim|correct|reward|f1|r2|ap|ndcg|mrr|fscore|f1score|bertscore|pearson|spearman|correlation|jaccard"
_WEAK = "score|top"


def direction(name: str) -> bool | None:
    """Whether higher is better, judging by whole words. The last one that tells decides, as in dice_loss."""
    words = [word.lower() for word in re.split(r"[\W_]+", name.rpartition("/")[2])]
    if not any(re.fullmatch(_WORD.format(f"{_LOWER}|{_HIGHER}"), word) for word in words):
        words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*", name)]
    for candidates in ((_LOWER, False), (_HIGHER, True)), ((_WEAK, True),):
        for word in reversed(words):
            for pattern, higher in candidates:
                if re.fullmatch(_WORD.format(pattern), word):
                    return higher != bool({"neg", "negative"} & set(words))
    return None


@dataclass(frozen=True)
class Goal:
    """`Config.best_metric`, and what it means for one run."""

    metric: str
    higher: bool | None  # None if it cannot be told
    first_set: str = ""  # these prefixes stand in where a name has no set's or no phase's
    first_phase: str = ""

    def is_higher_better(self) -> bool:
        if self.higher is None:
            raise InputError(
                f"Lockstep cannot tell whether a higher {self.metric!r} is better. Set best_mode to min or max."
            )
        return self.higher

    def find(self, names: Collection[str], metric: str | None = None) -> str | None:
        name, first_set, first_phase = metric or self.metric, self.first_set, self.first_phase
        meanings = [prefix + name for prefix in ("", first_set, first_phase, first_set + first_phase)]
        meanings.append(name.replace("/", f"/{first_phase}", 1))  # it has a set's prefix only
        return next((meaning for meaning in meanings if meaning in names), None)

    def require(self, names: Collection[str], metric: str | None = None) -> str:
        if (name := self.find(names, metric)) is None:
            what = f"ReduceLROnPlateau watches {metric!r}" if metric else f"best_metric is {self.metric!r}"
            raise InputError(f"{what}, but validation gives no such value. {suggest(metric or self.metric, names)}")
        return name


@dataclass(frozen=True)
class Best:
    value: float | None = None
    step: int | None = None
    since: int = 0  # validations in a row that were no better

    def after(self, value: float, step: int, higher: bool) -> "Best":
        better = self.value is None or (value > self.value if higher else value < self.value)
        return Best(value, step) if better and not math.isnan(value) else replace(self, since=self.since + 1)

"""Which validation value counts, which way is better, and the best so far. Pure."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from lockstep.errors import InputError, suggest

# A word may have a short qualifier joined to it, as in mIoU, valloss and rougeL.
_WORD = r"(?:val|valid|test|train|avg|mean|total|log|ms|sacre|top\d*|[mrnws])?(?:{})(?:e?s|\d+|l|lsum)?"
_LOWER = _WORD.format(
    "loss|err|error|nll|perplexity|ppl|mse|mae|mape|msle|bit|bpd|bpb|bpc|dist|distance|wer|cer|eer|fid|kl|l1|l2"
    "|brier|divergence|lpips|hausdorff"
)
_HIGHER = _WORD.format(
    "acc|accuracy|auc|auroc|auprc|rocauc|prauc|precision|recall|iou|dice|bleu|rouge|likelihood|loglikelihood|psnr"
    "|ssim|correct|reward|f1|r2|ap|ndcg|mrr|fscore|f1score|bertscore|pearson|spearman|correlation|jaccard"
)
# After the measure, these say only how it is taken. Any other word there may make it something else: accuracy_drop.
_NEUTRAL = (
    r"score|rate|value|mean|avg|average|macro|micro|weighted|total|all|val|valid|test|epoch|step|ema|at|k|\d+|top\d*"
)
# Before it, these may turn it around, or may only name a class: neg_mse and neg_recall.
_TURNING = r"neg|negative|negated|minus|inv|inverse|not|non|no|1|delta|drop|gap|diff|change|gain|std|var|lost|missed"


def direction(name: str) -> bool | None:
    """Return whether higher is better, if the name leaves no doubt. Its last measure decides, as in dice_loss."""
    name = name.rpartition("/")[2]
    words = [word.lower() for word in re.split(r"[\W_]+", name) if word]
    if not any(re.fullmatch(f"{_LOWER}|{_HIGHER}", word) for word in words):
        words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*", name)]
    if "per" in words:  # as in bits_per_dim
        words = words[: words.index("per")]
    while words and re.fullmatch(_NEUTRAL, words[-1]) and not re.fullmatch(r"top\d+", "".join(words)):
        words.pop()
    if not words or any(re.fullmatch(_TURNING, word) for word in words[:-1]):
        is_negated_likelihood = words[:1] in (["neg"], ["negative"]) and words[-1].endswith("likelihood")
        return False if is_negated_likelihood else None
    if re.fullmatch(_LOWER, words[-1]):
        return False
    return True if re.fullmatch(rf"{_HIGHER}|top\d+", words[-1]) else None


@dataclass(frozen=True)
class Goal:
    """`Config.best_metric`, and what it means for one run."""

    metric: str
    higher: bool | None  # None if it cannot be told
    first_set: str = ""  # these prefixes stand in where a name has no set's or no phase's
    first_phase: str = ""

    def is_higher_better(self) -> bool:
        """Return whether a higher value is better, or refuse the run if that cannot be told."""
        if self.higher is None:
            raise InputError(
                f"Lockstep cannot tell whether a higher {self.metric!r} is better. Set best_mode to min or max."
            )
        return self.higher

    def find(self, names: Collection[str], metric: str | None = None) -> str | None:
        """Return which of a validation's names is meant by the best metric, or by this other one. Else None."""
        name = metric or self.metric
        prefixes = ("", self.first_set, self.first_phase, self.first_set + self.first_phase)
        meanings = [prefix + name for prefix in prefixes]
        meanings.append(name.replace("/", f"/{self.first_phase}", 1))  # it has a set's prefix only
        return next((meaning for meaning in meanings if meaning in names), None)

    def require(self, names: Collection[str], metric: str | None = None) -> str:
        """Do as `find`, but raise an error if there is no such name."""
        name = self.find(names, metric)
        if name is None:
            what = f"ReduceLROnPlateau watches {metric!r}" if metric else f"best_metric is {self.metric!r}"
            raise InputError(f"{what}, but validation gives no such value. {suggest(metric or self.metric, names)}")
        return name


@dataclass(frozen=True)
class Best:
    """The best validation so far."""

    value: float | None = None
    step: int | None = None
    since: int = 0  # validations in a row that were no better

    def after(self, value: float, step: int, higher: bool) -> "Best":
        """Return the best after one more validation, which gave this value at this step."""
        is_better = self.value is None or (value > self.value if higher else value < self.value)
        if is_better and not math.isnan(value):
            return Best(value, step)
        return replace(self, since=self.since + 1)

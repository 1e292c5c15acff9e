"""Reading the run folders of earlier releases. No other module knows that there were any.

Each function takes a record as it is on disk, and returns it as this release would have written it. What an older
format only implied becomes an explicit setting, so a run goes on as it began. This module does not import torch.
"""

import re
from typing import Any

from lockstep.run import secrets

FORMAT = 3

Record = dict[str, Any]

# The rules that each format's runs began under. data/conventions.py says what they mean.
_CONVENTIONS_OF_FORMAT_1 = {"order": 1, "seeding": 1}
_CONVENTIONS_OF_FORMAT_2 = {
    "checks_data": False,
    "asks_scheduler_argument": False,
    "warms_up_average": False,
    "right_by_default": False,
    "follows_lightning": False,
}

_FOLDER_FIELDS_OF_FORMAT_2 = {"split_by": "position", "layout": "plain", "head_lr_scale": 1.0, "head_dropout": False}

# The defaults that format 3 changed, with the values that they had before. A run's own command leaves them unset.
# With a LightningModule, today's batch_size and shuffle come from its loader.
_SCRIPT_DEFAULTS_OF_FORMAT_2 = {"drop_last": True, "shuffle": True, "batch_size": 32}
# The same for the built-in recipes, with their own fields beside those of Config.
_RECIPE_DEFAULTS_OF_FORMAT_2: dict[str, Record] = {
    "digits": {},
    "nice": {"optimizer": "adam"},
    "cifar10": {},
    "finetune": _FOLDER_FIELDS_OF_FORMAT_2 | {"optimizer": "sgd"},
    "classify": _FOLDER_FIELDS_OF_FORMAT_2 | {"lr": 1e-3},
    "motion": {"drop_by": "erase", "check_data": False},
}

# The fields that built-in recipes gained with format 3, with the values that give their earlier behaviour.
_RECIPE_FIELDS_OF_FORMAT_2: dict[str, Record] = {
    "finetune": _FOLDER_FIELDS_OF_FORMAT_2,
    "classify": _FOLDER_FIELDS_OF_FORMAT_2,
    "nice": {"init": "uniform"},
    "motion": {"check_data": False},
}


def header(content: Record) -> Record:
    """Upgrade the content of run.json."""
    if content["format"] < 2 and content["recipe"] == "motion":
        content["info"] = {"has_scene_network": False, "flat_scenes": False} | content["info"]
    if content["format"] < 3:
        content["settings"] = _RECIPE_FIELDS_OF_FORMAT_2.get(content["recipe"], {}) | content["settings"]
        content["settings"] = secrets.leave_out(content["settings"])
    return content


def launch(row: Record, recipe: str | None) -> Record:
    """Upgrade a row of launches.jsonl. Rows have named their format since format 3."""
    if "format" not in row:
        row["conventions"] = _CONVENTIONS_OF_FORMAT_2 | row.get("conventions", _CONVENTIONS_OF_FORMAT_1)
        row["defaults"] = _defaults_of_format_2(recipe)
        row["settings"] = _RECIPE_FIELDS_OF_FORMAT_2.get(recipe or "", {}) | row.get("settings", {})
        row["settings"] = secrets.leave_out(row["settings"])
    return row


def manifest(content: Record) -> Record:
    """Upgrade a checkpoint's manifest."""
    if content["format"] < 2:
        _manifest_to_format_2(content)
    if content["format"] < 3:
        _manifest_to_format_3(content)
    return content | {"format": FORMAT}


def _manifest_to_format_2(content: Record) -> None:
    settings = content["identity"]["settings"]
    if content["config"]["strategy"] != "ddp":
        settings.setdefault("sync_batchnorm", False)
    content.update(conventions=_CONVENTIONS_OF_FORMAT_1, origin=[], branch=None, cwd=None, frozen=[])
    content["aliases"] = None  # the other names of a tied weight were not listed
    content["lacks_some_state"] = True  # less was saved of optimizers that wrap others
    content["higher_is_better"] = _direction_of_format_1(settings["best_metric"])

    state = content["state"]
    state.update(closure=False, training_weights={}, modes=None, attributes={}, skipped=[], random=None)
    last_logged = state["logbook"]["last"]
    if last_logged is not None:
        last_logged["items"][2] = {"lr": last_logged["items"][2]}


def _manifest_to_format_3(content: Record) -> None:
    identity = content["identity"]
    recipe = identity["recipe"]
    identity["settings"] = _RECIPE_FIELDS_OF_FORMAT_2.get(recipe, {}) | identity["settings"]
    identity["settings"] = secrets.leave_out(identity["settings"])
    content["conventions"] = _CONVENTIONS_OF_FORMAT_2 | content["conventions"]
    content["defaults"] = _defaults_of_format_2(recipe)
    content["step_fingerprint"] = None
    content["holdings"] = {}
    content.setdefault("lacks_some_state", False)
    if "order" not in content:
        content["order"] = {"place": _place_in_plain_order(content)}
    content["state"].update(average_began=0, units={})
    _lightning_state_to_format_3(content["state"]["user"].get("module"))

    settings = identity["settings"]
    if settings["best_mode"] != "auto":
        content["higher_is_better"] = settings["best_mode"] == "max"
    content.setdefault("higher_is_better", _direction_of_format_2(settings["best_metric"]))


def _lightning_state_to_format_3(state: Any) -> None:
    """Give the module's changed attributes their paths. Lists, and objects that save themselves, load in place."""
    if isinstance(state, dict) and state.keys() >= {"attributes", "holders", "epoch_began"}:
        state["hparams"] = secrets.leave_out(state["hparams"])
        values = [[["self", name], isinstance(value, list), value] for name, value in state.pop("attributes").items()]
        state["changes"] = values + [[["self", name], True, value] for name, value in state.pop("holders").items()]


def _defaults_of_format_2(recipe: str | None) -> Record:
    if recipe == "motion":  # its drop_last follows from its other settings, as it did then
        return dict(_RECIPE_DEFAULTS_OF_FORMAT_2[recipe])
    if recipe in _RECIPE_DEFAULTS_OF_FORMAT_2:
        return {"drop_last": True} | _RECIPE_DEFAULTS_OF_FORMAT_2[recipe]
    return dict(_SCRIPT_DEFAULTS_OF_FORMAT_2)


def _place_in_plain_order(content: Record) -> list[int]:
    """Return the step, the finished epochs and the samples read in the next one. Format 1 had no other order."""
    settings = content["identity"]["settings"]
    length = content["identity"]["data"]["train"]["length"]
    whole_batches, rest = divmod(length, settings["batch_size"])
    steps_per_epoch = whole_batches + (rest > 0 and not settings["drop_last"])
    epochs, steps = divmod(content["step"], steps_per_epoch)
    return [content["step"], epochs, steps * settings["batch_size"]]


def _direction_of_format_1(metric: str) -> bool:
    """Return whether best_mode="auto" took the highest value for the best."""
    lower = r"loss|err|nll|neg|perplex|ppl|mse|mae|bits|bpd|dist|\b(wer|cer|fid|kl|l1|l2)\b"
    return not re.search(lower, metric.lower().replace("_", " "))


def _direction_of_format_2(metric: str) -> bool | None:
    """The same for format 2, which went by the last word that it knew. None means that it knew none."""
    qualified = r"(?:val|valid|test|train|avg|mean|total|log|ms|sacre|top\d*|[mrnws])?(?:{})(?:e?s|\d+|l|lsum)?"
    lower = qualified.format(
        "loss|err|error|nll|perplexity|ppl|mse|mae|mape|msle|bit|bpd|bpb|bpc|dist|distance|wer|cer|eer|fid|kl|l1|l2"
        "|brier|divergence|lpips|hausdorff"
    )
    higher = qualified.format(
        "acc|accuracy|auc|auroc|auprc|rocauc|prauc|precision|recall|iou|dice|bleu|rouge|likelihood|loglikelihood|psnr"
        "|ssim|correct|reward|f1|r2|ap|ndcg|mrr|fscore|f1score|bertscore|pearson|spearman|correlation|jaccard"
    )
    words = re.split(r"[\W_]+", metric.rpartition("/")[2].lower())
    if not any(re.fullmatch(f"{lower}|{higher}", word) for word in words):
        words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*", metric)]
    known = [word for word in words if re.fullmatch(f"{lower}|{higher}", word)]
    if not known and not any(re.fullmatch(qualified.format("score|top"), word) for word in words):
        return None
    is_higher = not known or not re.fullmatch(lower, known[-1])
    return is_higher != ("neg" in words or "negative" in words)

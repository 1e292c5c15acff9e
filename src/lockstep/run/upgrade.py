"""Reading the run folders of earlier releases. No other module knows that there were any.

Each function takes a record as it is on disk, and returns it as this release would have written it. What an older
format only implied becomes an explicit setting, so a run goes on as it began. This module does not import torch.
"""

import copy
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
    "channels_last_on": "cuda",
    "right_by_default": False,
    "follows_lightning": False,
    "replaces_kernels": False,
}

# The fields that Config has gained since format 1. A run's own command gives them these values.
_LATER_CONFIG_FIELDS: Record = {
    "branch_from": None,
    "skip_steps": [],
    "on_nonfinite": "stop",
    "keep_every": None,
    "audit_every": None,
    "tf32": None,
    "shard_optimizer": False,
    "per_micro_batch": False,
    "params": {},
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

# The fields that built-in recipes gained with format 2, with the values that give their earlier behaviour.
_RECIPE_FIELDS_OF_FORMAT_1: dict[str, Record] = {
    "finetune": {"schedule": "constant"},
    "classify": {"schedule": "constant"},
    "motion": dict.fromkeys(("text_tokens", "time_width", "scene_network", "weights", "mean_std")),
}
# The same for format 3.
_RECIPE_FIELDS_OF_FORMAT_2: dict[str, Record] = {
    "finetune": _FOLDER_FIELDS_OF_FORMAT_2,
    "classify": _FOLDER_FIELDS_OF_FORMAT_2,
    "nice": {"init": "uniform"},
    "motion": {"check_data": False},
}


# What the motion recipe has since added to a run's `info`.
_LATER_MOTION_INFO = {
    "text_tokens": None,
    "time_width": None,
    "has_scene_network": False,
    "flat_scenes": False,
    "map_weights": None,
    "kinds_of_data": None,
    "trained_clips": None,
}


def header(content: Record) -> Record:
    """Upgrade the content of run.json."""
    if content["format"] < 3:
        # None for `pretrained` means that the model was not looked at. An empty list means that it has no such part.
        content = _with_missing(content, {"found": [], "branch": None, "pretrained": None})
        content["config"] = _with_missing(content["config"], _LATER_CONFIG_FIELDS)
        content["settings"] = _recipe_settings(content["recipe"], content["settings"])
        if content["recipe"] == "motion":
            content["info"] = _with_missing(content["info"], _LATER_MOTION_INFO)
    return content | {"format": FORMAT}


def launch(row: Record, recipe: str | None) -> Record:
    """Upgrade a row of launches.jsonl. Rows have named their format since format 3."""
    if "format" not in row:
        row = _with_missing(row, {"keepers": [], "tf32": None, "machine": {}, "git": None})
        row["conventions"] = _CONVENTIONS_OF_FORMAT_2 | row.get("conventions", _CONVENTIONS_OF_FORMAT_1)
        row["defaults"] = _defaults_of_format_2(recipe)
        row["config"] = _with_missing(row.get("config", {}), _LATER_CONFIG_FIELDS)
        row["settings"] = _recipe_settings(recipe, row.get("settings", {}))
    return row | {"format": FORMAT}


def weight_notes(notes: Record) -> Record:
    """Upgrade the notes in the metadata of a file of weights. Format 2 had no hash of the modules' extra state."""
    return _with_missing(notes, {"extra": None, "frozen": None, "extra_sha256": None})


def frozen_files(content: Record) -> list[str]:
    """Return the files of frozen weights that a manifest names, which need not be whole. Format 1 had none."""
    return list(content.get("frozen", ()))


def manifest(content: Record) -> Record:
    """Upgrade a checkpoint's manifest."""
    if content["format"] < 2:
        _manifest_to_format_2(content)
    if content["format"] < 3:
        _manifest_to_format_3(content)
    return content | {"format": FORMAT}


def _with_missing(record: Record, values: Record) -> Record:
    """Return the record, with those of the values added that it lacks."""
    return record | {name: copy.deepcopy(value) for name, value in values.items() if name not in record}


def _recipe_settings(recipe: str | None, settings: Record) -> Record:
    """Return a recipe's settings with the fields that it has gained, and without secrets, which format 2 recorded."""
    for gained in (_RECIPE_FIELDS_OF_FORMAT_1, _RECIPE_FIELDS_OF_FORMAT_2):
        settings = _with_missing(settings, gained.get(recipe or "", {}))
    return secrets.leave_out(settings)


def _manifest_to_format_2(content: Record) -> None:
    settings = content["identity"]["settings"]
    if content["config"]["strategy"] != "ddp":
        settings.setdefault("sync_batchnorm", False)
    content.update(conventions=_CONVENTIONS_OF_FORMAT_1, origin=[], branch=None)
    content.setdefault("cwd", None)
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
    # per_micro_batch is not added here. It answers checks that the run is not under, so either value may resume it.
    identity["settings"] = _recipe_settings(recipe, identity["settings"])
    content["config"] = _with_missing(content["config"], _LATER_CONFIG_FIELDS)
    content["conventions"] = _CONVENTIONS_OF_FORMAT_2 | content["conventions"]
    content["defaults"] = _defaults_of_format_2(recipe)
    content["step_fingerprint"] = None
    content["holdings"] = {}
    for replaced_by_those in ("code", "arrays"):
        content.pop(replaced_by_those, None)
    content.setdefault("lockstep", None)
    content.setdefault("frozen", {})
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
    if not isinstance(state, dict) or not state.keys() >= {"attributes", "holders", "epoch_began"}:
        return  # it is a script's own object
    state["hparams"] = secrets.leave_out(state["hparams"])
    attributes = [[["self", name], isinstance(value, list), value] for name, value in state.pop("attributes").items()]
    holders = [[["self", name], True, value] for name, value in state.pop("holders").items()]
    state["changes"] = attributes + holders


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
    has_short_batch = rest > 0 and not settings["drop_last"]
    steps_per_epoch = whole_batches + 1 if has_short_batch else whole_batches
    epochs, steps = divmod(content["step"], steps_per_epoch)
    return [content["step"], epochs, steps * settings["batch_size"]]


def _direction_of_format_1(metric: str) -> bool:
    """Return whether best_mode="auto" took the highest value for the best."""
    lower = r"loss|err|nll|neg|perplex|ppl|mse|mae|bits|bpd|dist|\b(wer|cer|fid|kl|l1|l2)\b"
    return not re.search(lower, metric.lower().replace("_", " "))


def _direction_of_format_2(metric: str) -> bool | None:
    """Return the same for format 2, which went by the last word that it knew. None means that it knew none."""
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

"""What to tell a user who types a flag or a key that Lockstep does not have."""

import difflib
from collections.abc import Collection

# Each of our names, with what other training scripts call it. The first of ours that a command has is the hint.
_SYNONYMS = {
    "lr": "learning-rate base-lr init-lr",
    "weight-decay": "wd l2",
    "schedule": "sched scheduler lr-scheduler lr-schedule lr-scheduler-type lr-policy step-size milestones",
    "lr-decay": "gamma lr-gamma",
    "model": "net network arch a architecture backbone model-name",
    "alpha": "width-mult width-multiplier",
    "width": "hidden hidden-dim hidden-size mid-dim",
    "depth": "layers num-layers n-layers hidden-layers",
    "image-size": "size img-size input-size imgsz resolution crop-size",
    "data": "dataset data-dir data-path data-root datadir dataset-path dataset-dir root train-dir",
    "val-fraction": "val-split valid-split validation-split val-ratio val-size valid-size",
    "epochs": "num-epochs n-epochs nepochs max-epochs total-epochs num-train-epochs",
    "steps": "max-steps max-iters max-iter iters iterations num-steps train-steps",
    "time-limit": "train-time training-time max-time time time-budget duration hours minutes",
    "batch-size": "b bs global-batch-size total-batch-size",
    "micro-batch-size": "per-device-train-batch-size per-gpu-batch-size batch-size-per-gpu local-batch-size",
    "seed": "random-seed manual-seed",
    "config": "cfg config-file",
    "trackers": "wandb tensorboard report-to",
    "init-from": "checkpoint ckpt load load-from model-path",
    "workers": "j num-workers n-workers",
    "clip-grad-norm": "max-grad-norm grad-clip gradient-clip-val",
    "checkpoint-every": "save-every save-freq save-interval save-steps",
    "log-every": "print-freq print-every log-interval log-freq logging-steps",
    "eval-every": "eval-freq eval-interval eval-steps val-every",
    "precision": "amp fp16 bf16 half mixed-precision",
    "sync-batchnorm": "sync-bn syncbn",
    "backend": "dist-backend",
    "device": "gpu cuda no-cuda cpu",
    "nproc": "gpus devices nproc-per-node world-size ngpus num-gpus",
    "nnodes": "nodes num-nodes",
    "rdzv-endpoint": "master-addr master-port dist-url init-method port",
    "out": "o output output-dir",
    "run-dir": "out output output-dir save-dir save-path log-dir logdir checkpoint-dir snapshot-path resume",
}
# Where the value does not carry over as it is.
_DIFFERENCES = {
    "time-limit": "Give it a unit, as in 0.5h or 30m.",
    "run-dir": "A run that is already in that folder resumes.",
    "precision": "It takes fp32, bf16, fp16 or auto.",
    "device": "It takes auto, cpu or cuda.",
    "rdzv-endpoint": "Only a job on several machines needs it, and not under srun or torchrun.",
}
_NO_SUCH_SETTING = {
    **dict.fromkeys(("rank", "node-rank", "distributed"), "Leave it out: the launcher tells each process its rank."),
    **dict.fromkeys(("num-classes", "classes"), "Leave it out: the classes come from the data."),
    **dict.fromkeys(
        ("gradient-accumulation-steps", "accumulate-grad-batches", "grad-accum", "accum-steps"),
        "Set batch_size to the whole step's examples, and micro_batch_size to one forward pass's.",
    ),
}


def hint(name: str, names: Collection[str]) -> str | None:
    """Return one or two sentences on what to write in place of `name`."""
    if _bare(name) in _NO_SUCH_SETTING:
        return _NO_SUCH_SETTING[_bare(name)]
    guess = nearest(name, names)
    return guess and f"Did you mean {guess}? {_DIFFERENCES.get(_bare(guess), '')}".strip()


def nearest(name: str, names: Collection[str]) -> str | None:
    """Return the one of `names` that `name` was most likely meant to be."""
    known = {_bare(each): each for each in names}
    word = _bare(name)
    meanings = [ours for ours, theirs in _SYNONYMS.items() if word in theirs.split()]
    if meanings and word not in known:
        # If this command has no such setting, one that is only spelled alike would mislead.
        return next((known[ours] for ours in meanings if ours in known), None)
    close = difflib.get_close_matches(word, known, n=1, cutoff=0.75)
    close = close or [each for each in known if len(word) > 2 and each.startswith(word)]
    close = close or difflib.get_close_matches(word, known, n=1, cutoff=0.7)
    return known[close[0]] if close else None


def _bare(name: str) -> str:
    return name.lstrip("-").lower().replace("_", "-")

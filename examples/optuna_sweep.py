"""Optuna chooses hyperparameters, and prunes trials that run on several processes. Needs `pip install optuna`.

    python optuna_sweep.py --trials 12 --nproc 2
    lockstep ls runs/optuna

Each trial is a run of its own. The same command again goes on with the study, and resumes an interrupted trial.
"""

import argparse
from functools import partial
from pathlib import Path

import optuna
import torch
import torch.nn.functional as F
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState
from sklearn.datasets import load_digits
from torch import nn

import lockstep


def step(model, batch):
    x, y = batch
    logits = model(x)
    return {"loss": F.cross_entropy(logits, y, reduction="none"), "accuracy": logits.argmax(1) == y}


def train(trial, config):
    """Run one trial. Every rank runs this, with its own copy of `trial`."""
    images, labels = load_digits(return_X_y=True)
    x = torch.tensor(images / 16, dtype=torch.float32)
    y = torch.tensor(labels)
    is_val = torch.arange(len(y)) % 5 == 0
    width = config.params["width"]
    trainer = lockstep.Trainer(
        config,
        model=lambda: nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=config.params["lr"]),
        step=step,
        train=lockstep.Tensors(x[~is_val], y[~is_val]),
        val=lockstep.Tensors(x[is_val], y[is_val]),
    )
    for progress in trainer.steps():
        # Only the leader talks to Optuna. Its exception ends the other ranks too.
        if progress.val and trainer.is_leader:
            trial.report(progress.val["loss"], progress.step)
            if trial.should_prune():
                raise optuna.TrialPruned(f"the loss is {progress.val['loss']:.3f} at step {progress.step}")


def objective(args, trial):
    # Suggest here, before the launch, so that all ranks get the same values.
    params = {"lr": trial.suggest_float("lr", 1e-4, 1e-1, log=True), "width": trial.suggest_int("width", 8, 128)}
    config = lockstep.Config(
        run_dir=args.folder / f"trial-{trial.user_attrs.get('resumes', trial.number)}",
        params=params,
        epochs=args.epochs,
        batch_size=192,
        micro_batch_size=32,
        trackers=(),
    )
    lockstep.launch(partial(train, trial, config), nproc=args.nproc, reraise=True)
    return lockstep.Run(config.run_dir).summary["best"]["value"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path("runs/optuna"))
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--nproc", type=int, default=2)
    args = parser.parse_args(argv)

    # The leader reports from another process, so the study must be in a file. One in memory would never prune.
    args.folder.mkdir(parents=True, exist_ok=True)
    study = optuna.create_study(
        study_name="digits",
        storage=JournalStorage(JournalFileBackend(str(args.folder / "study.log"))),
        load_if_exists=True,
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
    )
    trials = study.trials
    study.sampler = optuna.samplers.TPESampler(seed=len(trials))  # a restart must not draw the first values again
    ended = (TrialState.COMPLETE, TrialState.PRUNED)
    if trials and trials[-1].state == TrialState.RUNNING:  # it was interrupted
        last = trials[-1]
        study.enqueue_trial(last.params, user_attrs={"resumes": last.user_attrs.get("resumes", last.number)})

    study.optimize(partial(objective, args), n_trials=max(0, args.trials - len(study.get_trials(states=ended))))
    if study.get_trials(states=[TrialState.COMPLETE]):
        print(f"best: {study.best_params}, with a loss of {study.best_value:.4f}")
    return study


if __name__ == "__main__":
    main()

"""Settings from Hydra, with overrides and sweeps. Needs `pip install hydra-core`.

python train.py lr=0.003 trainer.epochs=20
python train.py --multirun lr=0.001,0.01 trainer.seed=0,1
lockstep ls runs/hydra --mean-over seed
lockstep report runs/hydra/*
"""

import hydra
import torch
import torch.nn.functional as F
from hydra.utils import instantiate
from omegaconf import OmegaConf
from sklearn.datasets import load_digits

import lockstep


def step(model, batch):
    x, y = batch
    logits = model(x)
    return {"loss": F.cross_entropy(logits, y, reduction="none"), "accuracy": logits.argmax(1) == y}


def train(settings):
    images, labels = load_digits(return_X_y=True)
    x = torch.tensor(images / 16, dtype=torch.float32)
    y = torch.tensor(labels)
    is_val = torch.arange(len(y)) % 5 == 0
    return lockstep.Trainer(
        lockstep.Config(**OmegaConf.to_container(settings.trainer, resolve=True)),
        model=lambda: instantiate(settings.model),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=settings.lr),
        step=step,
        train=lockstep.Tensors(x[~is_val], y[~is_val]),
        val=lockstep.Tensors(x[is_val], y[is_val]),
    ).fit()


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(settings):
    # Hydra runs once, outside the ranks. launch() hands back the leader's summary, and a sweeper can use the loss.
    summary = lockstep.launch(lambda: train(settings), nproc=settings.nproc)
    return summary["metrics"]["val"]["loss"]


if __name__ == "__main__":
    main()

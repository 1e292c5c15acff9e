"""before.py on Lockstep. Each of these gives the same weights, and resumes the others' run:

python after.py
torchrun --standalone --nproc-per-node 3 after.py
srun python after.py
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import lockstep


def make_data():
    images, labels = load_digits(return_X_y=True)
    x = torch.tensor(images / 16, dtype=torch.float32)
    y = torch.tensor(labels)
    is_val = torch.arange(len(y)) % 5 == 0
    return TensorDataset(x[~is_val], y[~is_val]), TensorDataset(x[is_val], y[is_val])


def make_model():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))


def step(model, batch):
    x, y = batch
    logits = model(x)
    return {"loss": F.cross_entropy(logits, y, reduction="none"), "accuracy": logits.argmax(1) == y}


def main():
    train, val = make_data()
    lockstep.Trainer(
        lockstep.Config(run_dir="runs/from_ddp", epochs=10, batch_size=96, micro_batch_size=32, clip_grad_norm=1.0),
        model=make_model,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 4, gamma=0.3),
        step=step,
        train=train,
        val=val,
    ).fit()


if __name__ == "__main__":
    lockstep.launch(main, nproc=2)

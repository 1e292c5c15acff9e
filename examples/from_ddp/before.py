"""A usual DistributedDataParallel script. after.py is the same job on Lockstep.

torchrun --standalone --nproc-per-node 2 before.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS = 10
BATCH_SIZE = 96
CHECKPOINT = "checkpoint.pt"


def make_data():
    images, labels = load_digits(return_X_y=True)
    x = torch.tensor(images / 16, dtype=torch.float32)
    y = torch.tensor(labels)
    is_val = torch.arange(len(y)) % 5 == 0
    return TensorDataset(x[~is_val], y[~is_val]), TensorDataset(x[is_val], y[is_val])


def make_model():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))


def main():
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    torch.manual_seed(rank)

    train, val = make_data()
    sampler = DistributedSampler(train)
    train_loader = DataLoader(train, BATCH_SIZE // world_size, sampler=sampler, drop_last=True)
    # This sampler repeats examples to fill the last round, so the accuracy depends on the process count.
    val_loader = DataLoader(val, BATCH_SIZE // world_size, sampler=DistributedSampler(val, shuffle=False))

    model = DistributedDataParallel(make_model().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, gamma=0.3)

    first_epoch = 0
    if os.path.exists(CHECKPOINT):
        saved = torch.load(CHECKPOINT, map_location=device)
        model.module.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        scheduler.load_state_dict(saved["scheduler"])
        first_epoch = saved["epoch"] + 1

    for epoch in range(first_epoch, EPOCHS):
        model.train()
        sampler.set_epoch(epoch)
        for x, y in train_loader:
            loss = F.cross_entropy(model(x.to(device)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        scheduler.step()

        model.eval()
        totals = torch.zeros(2, device=device)
        with torch.no_grad():
            for x, y in val_loader:
                totals[0] += (model(x.to(device)).argmax(1) == y.to(device)).sum()
                totals[1] += len(y)
        dist.all_reduce(totals)

        if rank == 0:
            print(f"epoch {epoch + 1}: accuracy {totals[0] / totals[1]:.4f}")
            parts = {"model": model.module, "optimizer": optimizer, "scheduler": scheduler}
            torch.save({"epoch": epoch} | {name: part.state_dict() for name, part in parts.items()}, CHECKPOINT)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

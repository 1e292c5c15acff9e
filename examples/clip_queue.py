"""CLIP-style training: pictures of three handwritten digits are matched to their captions, such as 3 0 7.

    python clip_queue.py --nproc 2

The step only embeds. `batch_loss` sees the whole batch and a queue of earlier captions, so each picture has the
same negatives on any number of processes.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import lockstep


class Clip(nn.Module):
    def __init__(self, width=32, queue=256):
        super().__init__()
        self.image = nn.Sequential(
            nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16), nn.Flatten(), nn.Linear(3 * 16, width)
        )
        self.text = nn.Sequential(nn.Embedding(10, 16), nn.Flatten(), nn.Linear(3 * 16, width))
        self.log_scale = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("queue", F.normalize(torch.randn(queue, width)))


def step(model, batch):
    pictures, captions = batch
    return {"image": F.normalize(model.image(pictures)), "text": F.normalize(model.text(captions))}


def batch_loss(model, outputs):
    image = outputs["image"]
    text = outputs["text"]
    targets = torch.arange(len(image), device=image.device)  # picture i belongs to caption i
    logits = model.log_scale.exp() * image @ torch.cat([text, model.queue]).T
    in_batch = logits[:, : len(text)]
    if model.training:
        model.queue = torch.cat([text.detach(), model.queue])[: len(model.queue)]
    loss = F.cross_entropy(logits, targets) + F.cross_entropy(in_batch.T, targets)
    return {"loss": loss / 2, "accuracy": in_batch.argmax(1) == targets}


def make_pairs(digits, labels, count):
    chosen = torch.randint(len(labels), (count, 3), generator=torch.Generator().manual_seed(0))
    return lockstep.Tensors(torch.tensor(digits / 16, dtype=torch.float32)[chosen], torch.tensor(labels)[chosen])


def train(args):
    digits, labels = load_digits(return_X_y=True)
    config = lockstep.Config(
        run_dir=args.run_dir, epochs=args.epochs, batch_size=96, micro_batch_size=32, best_metric="accuracy"
    )
    return lockstep.Trainer(
        config,
        model=Clip,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=5e-3),
        step=step,
        batch_loss=batch_loss,
        train=make_pairs(digits[:1500], labels[:1500], 9600),
        val=make_pairs(digits[1500:], labels[1500:], 960),
    ).fit()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--run-dir", default="runs/clip")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--nproc", type=int, default=1)
    args = parser.parse_args(argv)
    return lockstep.launch(lambda: train(args), nproc=args.nproc)


if __name__ == "__main__":
    main()

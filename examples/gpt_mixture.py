"""Trains a small GPT on a mixture of token files, with Muon and AdamW, a warm-up, and the loss of each source.

    python gpt_mixture.py --nproc 2
    python gpt_mixture.py --vocabulary 50304 --source web 0.7 'fineweb/*.bin' --source code 0.3 'code/*.npy'

With no --source, the tokens are the bytes of Python's own manual and of its standard library.
"""

import argparse
import sysconfig
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Subset

import lockstep
from lockstep.datasets import Mix, Tokens, cache_dir, once

HELD_OUT = 64  # samples at the end of each source


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.RMSNorm(width, elementwise_affine=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):  # (batch, length, width)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm(x))))


class GPT(nn.Module):
    def __init__(self, vocabulary, length, width=64, depth=2):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.position = nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.Sequential(*(Block(width, heads=4) for _ in range(depth)))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens) + self.position))


def optimizers(model):
    """Muon takes the blocks' matrices, and AdamW the rest."""
    rest = [parameter for name, parameter in model.named_parameters() if not name.startswith("blocks.")]
    return [torch.optim.Muon(model.blocks.parameters(), lr=0.02), torch.optim.AdamW(rest, lr=0.01)]


def sample_sources():
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = {"manual": "".join(topics.values()).encode(), "code": b"".join(map(Path.read_bytes, library[:40]))}
    for (name, text), weight in zip(texts.items(), (0.75, 0.25), strict=True):
        save = partial(np.save, arr=np.frombuffer(text, np.uint8))
        yield name, weight, once(cache_dir() / f"example-{name}.npy", save)


def train(args):
    names = []
    mixed = []
    val = {}
    for number, (name, weight, files) in enumerate(args.source or sample_sources()):
        # Each sample carries the number of its source.
        samples = Tokens(files, args.length, args.dtype, transform=lambda tokens, source=number: (tokens, source))
        names.append(name)
        mixed.append((Subset(samples, range(len(samples) - HELD_OUT)), float(weight)))
        val[name] = Subset(samples, range(len(samples) - HELD_OUT, len(samples)))

    def val_step(model, batch):
        tokens = batch[0]
        losses = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return {"loss": losses.view(len(tokens), -1).mean(1)}

    def step(model, batch):
        values = val_step(model, batch)
        for number, name in enumerate(names):
            is_from_source = batch[1] == number
            values[f"{name}_loss"] = lockstep.Weighted((values["loss"] * is_from_source).sum(), is_from_source.sum())
        return values

    def schedule(optimizer):
        warm_up = max(1, args.steps // 10)
        return torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda done: min((done + 1) / warm_up, 1 - done / args.steps)
        )

    config = lockstep.Config(
        run_dir=args.run_dir,
        steps=args.steps,
        batch_size=16,
        micro_batch_size=4,
        scheduler_interval="step",
        clip_grad_norm=1.0,
        eval_every=100,
        log_every=10,
    )
    return lockstep.Trainer(
        config,
        model=lambda: GPT(args.vocabulary, args.length),
        optimizer=optimizers,
        scheduler=schedule,
        step=step,
        val_step=val_step,
        train=Mix(mixed),
        val=val,
    ).fit()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--source", nargs=3, action="append", metavar=("NAME", "WEIGHT", "FILES"))
    parser.add_argument("--dtype", help="of raw files: uint16 or uint32")
    parser.add_argument("--vocabulary", type=int, default=256)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--run-dir", default="runs/gpt")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--nproc", type=int, default=1)
    args = parser.parse_args(argv)
    return lockstep.launch(lambda: train(args), nproc=args.nproc)


if __name__ == "__main__":
    main()

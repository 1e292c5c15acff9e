"""A GAN that draws 8x8 digits. Its critic and its generator are two phases of one step.

    python gan.py --nproc 2

The losses of a GAN say little about its samples, so `validate` measures those, and picks the best weights.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torchvision.utils import make_grid

import lockstep

IMAGES = torch.tensor(load_digits().images / 16, dtype=torch.float32)[:, None]


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(
            nn.Linear(16, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 64), nn.Sigmoid()
        )
        self.critic = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))

    def draw(self, like):
        return self.generator(torch.randn(len(like), 16, device=like.device)).view_as(like)


def critic_step(gan, batch):
    (real,) = batch
    return {"loss": F.softplus(-gan.critic(real)) + F.softplus(gan.critic(gan.draw(real).detach()))}


def generator_step(gan, batch):
    return {"loss": F.softplus(-gan.critic(gan.draw(batch[0])))}


def validate(trainer):
    """Return the energy distance, which is 0 if the samples and the data have one distribution."""
    drawn = trainer.predict(lockstep.Tensors(IMAGES[:512]), lambda gan, batch: gan.draw(batch[0]))
    trainer.log_image("samples", make_grid(drawn[:64]))
    fake = drawn.flatten(1)
    real = IMAGES[:512].flatten(1)
    across = torch.cdist(fake, real).mean()
    among_fake = torch.cdist(fake, fake).mean()
    among_real = torch.cdist(real, real).mean()
    return {"distance": 2 * across - among_fake - among_real}


def adam(part):
    return torch.optim.Adam(part.parameters(), lr=2e-3, betas=(0.5, 0.999))


def train(args):
    config = lockstep.Config(
        run_dir=args.run_dir,
        steps=args.steps,
        batch_size=96,
        micro_batch_size=32,
        eval_every=200,
        best_metric="distance",
    )
    return lockstep.Trainer(
        config,
        model=Gan,
        phases={
            "critic": lockstep.Phase(step=critic_step, optimizer=lambda gan: adam(gan.critic)),
            "generator": lockstep.Phase(step=generator_step, optimizer=lambda gan: adam(gan.generator)),
        },
        train=lockstep.Tensors(IMAGES),
        validate=validate,
    ).fit()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--run-dir", default="runs/gan")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--nproc", type=int, default=1)
    args = parser.parse_args(argv)
    return lockstep.launch(lambda: train(args), nproc=args.nproc)


if __name__ == "__main__":
    main()

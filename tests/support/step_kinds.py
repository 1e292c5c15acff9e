"""Jobs with several optimizers, phases, closures and a batch_loss. As a script, it trains one: KIND RUN_DIR."""

import sys

import torch
import torch.nn.functional as F
from support import plain, toys
from torch import nn
from torch.optim import lr_scheduler as schedulers

import lockstep
from lockstep import Phase


def halving(optimizer):
    return schedulers.ExponentialLR(optimizer, 0.5)


def muon_and_adamw(model):
    matrix = model[0].weight
    rest = [parameter for parameter in model.parameters() if parameter is not matrix]
    return [torch.optim.Muon([matrix], 0.1), torch.optim.AdamW(rest, 0.01)]


class Gan(nn.Module):
    def __init__(self, noise=0.0):
        super().__init__()
        self.noise = noise
        self.generator = nn.Sequential(nn.Linear(1, 5), *([nn.BatchNorm1d(5)] if noise else []))
        self.critic = plain.network()

    def fake(self, y):
        return self.generator(y[:, None] + self.noise * torch.randn_like(y)[:, None])


def critic_step(model, batch):
    x, y = batch
    return {"loss": F.softplus(-model.critic(x)[:, 0]) + F.softplus(model.critic(model.fake(y))[:, 0])}


def generator_step(model, batch):
    return {"loss": F.softplus(-model.critic(model.fake(batch[1]))[:, 0])}


def phases(every=2, generator=generator_step):
    return {
        "critic": Phase(critic_step, lambda model: torch.optim.Adam(model.critic.parameters(), 0.01)),
        "generator": Phase(generator, lambda model: plain.sgd(model.generator), halving, every=every),
    }


class Sam(torch.optim.Optimizer):
    """As the widely copied ones are: it declares that it can do without a closure, and then fails halfway."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "momentum": 0.9})
        self.base = torch.optim.SGD(self.param_groups, 0.1, momentum=0.9)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        norm, before = nn.utils.get_total_norm([p.grad for p in parameters]), [p.clone() for p in parameters]
        for parameter in parameters:
            parameter.add_(0.05 * parameter.grad / norm)
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for parameter, value in zip(parameters, before, strict=True):
            parameter.copy_(value)
        self.base.step()


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), lr=0.2, max_iter=3)


class Towers(nn.Module):
    def __init__(self, noisy=False):
        super().__init__()
        extra = [nn.BatchNorm1d(4), nn.Dropout(0.2)] if noisy else []
        self.image, self.text = nn.Sequential(nn.Linear(5, 4), *extra), nn.Linear(1, 4)
        self.scale = nn.Parameter(torch.ones(()))
        self.register_buffer("queue", torch.zeros(24, 4))
        self.register_buffer("pushes", torch.zeros((), dtype=torch.long))


def embed(model, batch):
    return {"image": model.image(batch[0]), "text": model.text(batch[1][:, None]), "sign": batch[1] > 0}


def contrast(model, outputs):
    image, text = outputs["image"], outputs["text"]
    logits, labels = (
        model.scale * image @ torch.cat([text, model.queue]).T,
        torch.arange(len(image), device=image.device),
    )
    if model.training:
        model.queue = torch.cat([text.detach(), model.queue])[:24]
        model.pushes += 1
    bias = model.text.bias.square().sum()  # a parameter that the step uses too
    return {"loss": F.cross_entropy(logits, labels) + bias, "accuracy": logits.argmax(1) == labels}


NOISY = lockstep.Tensors(plain.X, plain.Y, transform=lambda x, y: (x + 0.1 * torch.randn_like(x), y))
KINDS = {
    "Muon": {"optimizer": muon_and_adamw, "scheduler": halving, "precision": "bf16"},
    "phases": {"model": lambda: Gan(noise=1.0), "phases": phases(every=3), "precision": "fp16"},
    "SAM": {"optimizer": lambda model: Sam(model.parameters())},
    "L-BFGS": {"optimizer": lbfgs},
    "batch_loss": {"model": lambda: Towers(noisy=True), "step": embed, "batch_loss": contrast, "precision": "bf16"},
}


def spread(trainer):
    return {"spread": trainer.predict(NOISY, lambda model, batch: batch[0]).std()}


def with_everything(kind, **options):
    validation = {"val": {"a": NOISY, "b": plain.DATA}, "validate": spread}
    common = {"train": NOISY, "shuffle": True, "ema": 0.9, "clip_grad_norm": 1.0, "checkpoint_every": 2}
    return plain.job(**common | validation | KINDS[kind] | options)


if __name__ == "__main__":
    toys.fit(sys.argv[2], **with_everything(sys.argv[1]))

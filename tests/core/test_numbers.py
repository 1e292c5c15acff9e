"""Losses, gradients and metrics, against arithmetic and against a plain PyTorch loop."""

import pytest
import torch
import torch.nn.functional as F
from support import toys
from support.ranks import on_ranks
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import TensorDataset

import lockstep
from lockstep import Tensors, Weighted


@pytest.mark.parametrize("nproc", [1, 2, 3, 8])
def test_five_samples_with_one_right_score_a_fifth(nproc):
    def main():
        data = TensorDataset(torch.tensor([1.0, 0, 0, 0, 0]))
        config = lockstep.Config(batch_size=2, device="cpu")
        trainer = lockstep.Trainer(config, model=toys.Scalar, step=lambda _, b: {"loss": b[0], "accuracy": b[0] == 1})
        return trainer.evaluate(data)

    assert on_ranks(main, nproc) == [{"loss": 0.2, "accuracy": 0.2, "count": 5}] * nproc


def scalar_run(run_dir, nproc, step, train, **options):
    toys.fit(run_dir, nproc, model=toys.Scalar, optimizer=toys.plain_sgd, step=step, train=train, val=None, **options)
    return lockstep.Run(run_dir).weights()["w"].item()


@pytest.mark.parametrize(("nproc", "strategy"), [(1, "exact"), (2, "exact"), (2, "ddp"), (2, "fsdp")])
def test_a_token_loss_is_divided_by_all_tokens(tmp_path, nproc, strategy):
    def step(model, x):
        return {"loss": Weighted((model.w * x).sum(), x.numel())}

    tokens = [torch.tensor([8.0]), torch.zeros(3)]
    options = {"batch_size": 2, "micro_batch_size": 1, "steps": 1, "strategy": strategy}
    assert scalar_run(tmp_path, nproc, step, tokens, **options) == -2


@pytest.mark.parametrize(("nproc", "strategy"), [(1, "exact"), (3, "exact"), (3, "ddp"), (3, "fsdp")])
def test_a_short_last_batch_has_its_own_mean(tmp_path, nproc, strategy):
    options = {"batch_size": 4, "micro_batch_size": 1, "drop_last": False, "epochs": 1, "strategy": strategy}
    assert scalar_run(tmp_path, nproc, lambda m, b: {"loss": m.w * b[0]}, Tensors(torch.ones(5)), **options) == -2


def test_a_scalar_mean_is_weighted_by_its_examples(tmp_path):
    data = Tensors(torch.tensor([1.0, 1.0, 4.0]))
    options = {"batch_size": 4, "micro_batch_size": 2, "drop_last": False, "shuffle": False, "steps": 1}
    assert scalar_run(tmp_path, 1, lambda m, b: {"loss": (m.w * b[0]).mean()}, data, **options) == pytest.approx(-2)


def test_masked_micro_batches_and_steps_add_nothing(tmp_path):
    def step(model, batch):
        return {"loss": Weighted((model.w + 1) * batch[0] * batch[1], batch[1])}

    data = Tensors(torch.tensor([5.0, 5, 7, 3]), torch.tensor([0.0, 0, 0, 0.5]))
    assert scalar_run(tmp_path, 1, step, data, batch_size=2, micro_batch_size=1, shuffle=False, steps=2) == -3
    assert lockstep.Run(tmp_path).losses() == {1: 0.0, 2: 3.0}


def ids_seen(run_dir, nproc, length, stop=None, **options):
    """For each step that this launch ran, the ids in micro-batch order."""

    def main():
        seen, steps = [], {}

        def step(model, batch):
            seen.extend(batch[0].tolist())
            return {"loss": model.w * batch[0]}

        data = TensorDataset(torch.arange(length))
        trainer = toys.trainer(run_dir, model=toys.Scalar, step=step, train=data, val=None, **options)
        for progress in trainer.steps():
            steps[progress.step], seen[:] = list(seen), []
            if progress.step == stop:
                break
        return steps

    ranks = on_ranks(main, nproc)
    return {step: [index for own in ranks for index in own[step]] for step in ranks[0]}


def test_each_epoch_has_a_new_order_with_every_id_once(tmp_path):
    steps = ids_seen(tmp_path, 2, 100, epochs=3, batch_size=10, micro_batch_size=5)
    orders = [tuple(index for step in range(first, first + 10) for index in steps[step]) for first in (1, 11, 21)]
    assert len(set(orders)) == 3
    assert all(sorted(order) == list(range(100)) for order in orders)


def test_a_resize_changes_no_step_s_samples(tmp_path):
    options = {"epochs": 2, "batch_size": 12, "micro_batch_size": 2}
    resized = {}
    for nproc, stop in ((2, 4), (3, 13), (1, None)):
        resized |= ids_seen(tmp_path / "b", nproc, 120, stop, **options)
    assert resized == ids_seen(tmp_path / "a", 1, 120, **options)
    assert list(resized) == list(range(1, 21))


class Mixed(nn.Module):
    """Tied, frozen and unused parameters."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen, self.unused = (nn.Linear(5, 5) for _ in range(4))
        self.head = nn.Linear(5, 3)
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)

    def forward(self, x):
        return self.head(self.tied(self.frozen(self.first(x).tanh())).tanh())


def in_groups(model):
    body = [parameter for name, parameter in model.named_parameters() if not name.startswith("head")]
    groups = [{"params": body, "weight_decay": 0.1}, {"params": model.head.parameters(), "lr": 0.02}]
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9)


@pytest.mark.parametrize(
    ("nproc", "strategy", "optimizer"),
    [
        (1, "exact", in_groups),
        (3, "exact", in_groups),
        (3, "ddp", in_groups),
        (3, "fsdp", in_groups),
        *((2, strategy, lambda m: torch.optim.AdamW(m.parameters(), 1e-3)) for strategy in ("exact", "ddp", "fsdp")),
    ],
)
def test_training_ends_within_1e_6_of_a_plain_loop(tmp_path, nproc, strategy, optimizer):
    generator = torch.Generator().manual_seed(1)
    x, y = torch.randn(70, 5, generator=generator), torch.randint(3, (70,), generator=generator)
    torch.manual_seed(7)
    model = Mixed()
    plain = optimizer(model)
    schedule, losses = schedulers.CosineAnnealingLR(plain, 4), []
    average = {name: value.clone() for name, value in model.state_dict().items()}
    for _ in range(4):
        for inputs, labels in zip(x.split(16), y.split(16), strict=True):
            plain.zero_grad()
            loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            plain.step()
            losses.append(loss.item())
            decay = max(0.5, (1 + len(losses)) / (10 + len(losses)))  # which stays under ema's 0.9
            average = {name: decay * average[name] + (1 - decay) * value for name, value in model.state_dict().items()}
        schedule.step()

    job = {"model": Mixed, "optimizer": optimizer, "scheduler": lambda o: schedulers.CosineAnnealingLR(o, 4)}
    settings = {"seed": 7, "epochs": 4, "batch_size": 16, "micro_batch_size": 4, "drop_last": False, "shuffle": False}
    data = {"train": TensorDataset(x, y), "val": TensorDataset(x, y)}
    summary = toys.fit(tmp_path, nproc, strategy=strategy, clip_grad_norm=0.3, ema=0.9, **job, **settings, **data)
    run = lockstep.Run(tmp_path)
    torch.testing.assert_close(run.weights("last"), dict(model.state_dict()), atol=1e-6, rtol=0)
    torch.testing.assert_close(run.weights("ema"), average, atol=1e-6, rtol=0)
    assert list(run.losses().values()) == pytest.approx(losses, abs=1e-6)
    model.load_state_dict(average)
    assert summary["metrics"]["val"]["loss"] == pytest.approx(F.cross_entropy(model(x), y).item(), abs=1e-6)


class Buffered(toys.Scalar):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1, affine=False)
        self.register_buffer("constant", torch.tensor([0.1, -0.0, -torch.inf], dtype=torch.float64))
        self.register_buffer("replaced", torch.zeros(()))

    def forward(self, x):
        self.replaced = self.replaced + x.mean()
        return self.w * self.norm(x)


@pytest.mark.parametrize(("nproc", "strategy"), [(1, "exact"), (3, "exact"), (2, "ddp"), (2, "fsdp")])
def test_buffers_are_averaged_by_examples_and_constants_keep_their_bits(tmp_path, nproc, strategy):
    data = Tensors(torch.tensor([0.0, 1, 2, 3, 5, 7, 10, 14]).view(-1, 1))  # means 1, 5, 12; variances 1, 4, 8
    options = {"batch_size": 9, "micro_batch_size": 3, "drop_last": False, "shuffle": False, "steps": 1}
    job = {"model": Buffered, "step": lambda model, batch: {"loss": model(batch[0])}, "train": data, "val": None}
    toys.fit(tmp_path, nproc, strategy=strategy, **job, **options)
    saved = lockstep.Run(tmp_path).weights()
    assert saved["replaced"].item() == pytest.approx(42 / 8)
    assert saved["norm.running_mean"].item() == pytest.approx(0.1 * 42 / 8)
    assert saved["norm.running_var"].item() == pytest.approx(0.9 + 0.1 * (3 * 1 + 3 * 4 + 2 * 8) / 8)
    assert saved["norm.num_batches_tracked"].item() == 1
    assert saved["constant"].numpy().tobytes() == Buffered().constant.numpy().tobytes()


def test_one_micro_batch_a_step_gives_the_bits_of_a_plain_loop(tmp_path):
    x, y = torch.randn(32, 1, 6, 6), torch.randint(3, (32,))

    def build():
        return nn.Sequential(*(layer for layer in toys.network() if not isinstance(layer, nn.Dropout)))

    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for inputs, labels in zip(x.split(8), y.split(8), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    toys.fit(tmp_path, model=build, train=Tensors(x, y), epochs=1, batch_size=8, micro_batch_size=None, shuffle=False)
    torch.testing.assert_close(lockstep.Run(tmp_path).weights("last"), dict(model.state_dict()), atol=0, rtol=0)


def test_fp16_skips_steps_that_overflow_and_then_learns(tmp_path):
    def step(model, batch):
        return {
            "loss": (model.w.half() * 4).float().expand(2)
        }  # the scaled gradient is 4 * scale, and fp16 ends at 65504

    options = {"batch_size": 2, "steps": 5, "precision": "fp16"}
    assert scalar_run(tmp_path, 1, step, Tensors(torch.ones(2)), **options) == -8  # 2**16, 2**15 and 2**14 overflow


def test_the_step_can_read_its_number(tmp_path):
    def step(model, batch, step_number):
        return {"loss": model.w * batch[0] * step_number}

    for steps in (2, 4):
        weight = scalar_run(tmp_path, 1, step, Tensors(torch.ones(2)), batch_size=2, steps=steps)
    assert weight == -(0 + 1 + 2 + 3)

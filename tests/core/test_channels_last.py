"""Convolutions become channels-last on a CPU, where that changes nothing but the rounding."""

import itertools
import json
import signal

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import plain, toys
from support.jobs import Job
from torch import nn

import lockstep
from lockstep import compat
from lockstep.cluster import signals
from lockstep.compute.operators import convolutions
from lockstep.data.conventions import Conventions

GENERATOR = torch.Generator().manual_seed(0)
IMAGES = torch.randn(12, 3, 6, 6, generator=GENERATOR)
LABELS = torch.randint(3, (12,), generator=GENERATOR)


class Network(nn.Module):
    def __init__(self, flatten=nn.functional.relu, width=8, noise=nn.Identity):
        super().__init__()
        self.first = nn.Conv2d(3, width, 3)
        self.second = nn.Sequential(noise(width), nn.ConvTranspose2d(width, 4, 2))
        self.head = nn.Linear(100, 3)
        self.flatten = flatten

    def forward(self, x):
        return self.head(self.flatten(self.second(self.first(x).tanh())).flatten(1))


def noisy():
    return Network(noise=lambda width: nn.Sequential(nn.BatchNorm2d(width), nn.Dropout(0.2)))


def viewed(x):
    return x.view(len(x), -1)


def strided(x):
    return x.as_strided((len(x), 100), (100, 1))


def job(**options):
    data = lockstep.Tensors(IMAGES, LABELS)
    settings = {"batch_size": 12, "micro_batch_size": 4, "steps": 4, "shuffle": False}
    return {"model": Network, "optimizer": plain.sgd, "train": data, "val": data} | settings | options


def is_channels_last(model):
    return model.first.weight.stride(1) == 1


def recorded(run_dir):
    return json.loads((lockstep.Run(run_dir).checkpoints()[-1] / "manifest.json").read_text())["conventions"]


def fused_adagrad(model):
    """It makes its state at once, and its kernel pairs the values by their places in memory."""
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, fused=True)
    for state in optimizer.state.values():
        state["sum"] += torch.linspace(0.1, 1, state["sum"].numel()).view_as(state["sum"])
    return optimizer


@pytest.mark.parametrize(
    ("flatten", "optimizer", "expected", "line"),
    [
        (F.relu, plain.sgd, True, ""),
        (F.relu, fused_adagrad, True, ""),
        (viewed, plain.sgd, False, "With reshape() for view() it would be faster"),
        (strided, plain.sgd, False, "other gradients on channels-last tensors"),
    ],
)
def test_the_result_is_a_plain_loops_in_either_layout(tmp_path, capfd, flatten, optimizer, expected, line):
    trainer = toys.trainer(tmp_path, **job(model=lambda: Network(flatten), optimizer=optimizer))
    trainer.fit()
    model = plain.seeded(lambda: Network(flatten))
    stepper = optimizer(model)
    for _ in range(4):
        plain.backward(model, (IMAGES, LABELS), toys.classify)
        stepper.step()

    assert is_channels_last(trainer.model) == expected
    assert line in "".join(capfd.readouterr())
    plain.assert_close(tmp_path, model)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert all(value.is_contiguous() and value.equal(trainer.model.state_dict()[key]) for key, value in saved.items())


@pytest.mark.parametrize(
    "options",
    [
        {"channels_last": False},
        {"strategy": "fsdp"},
        {"model": lambda: Network(width=4)},
        {"optimizer": lambda model: torch.optim.LBFGS(model.parameters(), max_iter=2)},
        {"val_step": lambda model, batch: {"size": viewed(model.first(batch[0])).mean(1)}},
    ],
    ids=["setting", "fsdp", "narrow", "lbfgs", "val_step"],
)
def test_what_keeps_the_first_layout(tmp_path, options):
    trainer = toys.trainer(tmp_path, **job(steps=1, **options))
    assert trainer.fit()["status"] == "finished"
    assert not is_channels_last(trainer.model)


@pytest.mark.parametrize("shard_optimizer", [False, True])
def test_one_and_three_ranks_and_a_resume_give_equal_bits(tmp_path, shard_optimizer):
    options = job(model=noisy, ema=0.9, clip_grad_norm=0.5, shard_optimizer=shard_optimizer)
    options["optimizer"] = lambda model: torch.optim.AdamW(model.parameters(), fused=shard_optimizer)
    trainer = toys.trainer(tmp_path / "a", **options)
    trainer.fit()
    toys.fit_until(2, tmp_path / "b", **options)
    toys.fit(tmp_path / "b", 3, **options)
    assert is_channels_last(trainer.model)
    assert toys.outcome(tmp_path / "a") == toys.outcome(tmp_path / "b")


def test_ddp_gives_the_result_of_exact(tmp_path):
    toys.fit(tmp_path / "exact", **job())
    toys.fit(tmp_path / "ddp", 2, **job(strategy="ddp"))
    torch.testing.assert_close(*(lockstep.Run(tmp_path / name).weights("last") for name in ("exact", "ddp")))


def test_weights_that_the_body_assigns_get_the_layout_back(tmp_path):
    options = job(optimizer=lambda model: torch.optim.AdamW(model.parameters(), fused=True))
    trainer = toys.trainer(tmp_path / "assigned", **options)
    for _ in trainer.steps():
        for parameter in trainer.model.parameters():
            parameter.data = parameter.data.contiguous()
    toys.fit(tmp_path / "left", **options)
    assert toys.outcome(tmp_path / "assigned") == toys.outcome(tmp_path / "left")


def test_a_run_keeps_its_layout_when_its_step_is_edited_to_allow_the_other(tmp_path):
    toys.fit_until(2, tmp_path, **job(model=lambda: Network(viewed)))
    edited = toys.trainer(tmp_path, **job(model=lambda: Network(nn.Flatten().forward)))
    assert edited.fit()["step"] == 4
    assert not is_channels_last(edited.model)
    assert recorded(tmp_path)["channels_last_on"] == "none"


def test_a_run_that_began_without_it_on_a_cpu_goes_on_so(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(Conventions.__new__, "__defaults__", tuple(Conventions(channels_last_on="cuda")))
        toys.fit_until(2, tmp_path / "old", **job(model=noisy))
    toys.fit(tmp_path / "old", **job(model=noisy))
    toys.fit(tmp_path / "without", **job(model=noisy, channels_last=False))
    assert toys.outcome(tmp_path / "old") == toys.outcome(tmp_path / "without")


def wide():
    layers = [nn.Conv2d(3, 128, 3), nn.Tanh(), nn.Conv2d(128, 128, 3, stride=2, padding=1), nn.Tanh()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 3))


def test_wide_convolutions_give_a_plain_loop_s_weights_and_equal_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")  # the products work on any CPU
    products = []
    original = convolutions._weight_gradient
    monkeypatch.setattr(convolutions, "_weight_gradient", lambda *given: products.append(1) or original(*given))
    options = job(model=wide, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.05), val=None)
    toys.fit(tmp_path / "one", **options)
    assert len(products) == 4 * 3

    model = plain.seeded(wide)
    optimizer = options["optimizer"](model)
    for _ in range(4):
        optimizer.zero_grad()
        F.cross_entropy(model(IMAGES), LABELS).backward()
        optimizer.step()
    plain.assert_close(tmp_path / "one", model)
    assert len(products) == 4 * 3  # torch has its own kernel back

    toys.fit_until(2, tmp_path / "three", **options)
    toys.fit(tmp_path / "three", 3, **options)
    assert toys.outcome(tmp_path / "three") == toys.outcome(tmp_path / "one")


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(pairs(1, 7), pairs(1, 4), pairs(1, 3), pairs(0, 3), pairs(1, 2), st.integers(0, 2), st.booleans())
def test_the_products_give_torch_s_gradients(size, kernel, stride, padding, dilation, examples, has_bias):
    assume(all(size[axis] + 2 * padding[axis] > dilation[axis] * (kernel[axis] - 1) for axis in (0, 1)))
    torch.manual_seed(0)
    layer = nn.Conv2d(128, 130, kernel, stride, padding, dilation, bias=has_bias)
    x = torch.randn(examples, 128, *size)

    def gradients(dtype):
        layer.to(dtype, memory_format=torch.channels_last)
        given = x.to(dtype).requires_grad_()
        return [found.float() for found in torch.autograd.grad(layer(given).sin().sum(), [given, *layer.parameters()])]

    expected = gradients(torch.float64)
    with compat.replacing_kernels({"convolution_backward": convolutions.convolution_backward}, "CPU"):
        torch.testing.assert_close(gradients(torch.float32), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("direction", [1, -1])
def test_two_loops_may_take_turns_and_end_in_any_order(tmp_path, direction):
    def process_state():
        handlers = [signal.getsignal(number) for number in signals.STOP_SIGNALS]
        return handlers, torch.get_num_threads(), torch.get_deterministic_debug_mode()

    def loop(steps, threads):
        def step(model, batch):
            seen.add((threads, torch.get_num_threads(), torch.get_float32_matmul_precision()))
            assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL or not has_begun
            return toys.classify(model, batch)

        options = job(model=wide, steps=steps, threads=threads, tf32=threads == 2 or None, step=step, val=None)
        return toys.trainer(tmp_path / str(steps), **options).steps()

    before, seen, has_begun = process_state(), set(), False
    for _ in itertools.zip_longest(*[loop(2, threads=2), loop(4, threads=1)][::direction]):
        has_begun = True
    assert seen == {(1, 1, "highest"), (2, 2, "high")}
    assert process_state() == before
    toys.fit(tmp_path / "alone", **job(model=wide, val=None))
    assert toys.outcome(tmp_path / "4") == toys.outcome(tmp_path / "alone")


def test_a_signal_stops_a_loop_whose_body_has_paused_another(tmp_path):
    def script():
        inner = toys.trainer(tmp_path / "inner", **job(steps=40, val=None)).steps()
        for progress in toys.trainer(tmp_path / "outer", **job(steps=40, val=None)).steps():
            if progress.step == 2:
                next(inner)
            if progress.step == 3:
                signal.raise_signal(signal.SIGTERM)

    assert Job(script, tmp_path / "log").wait() == 128 + signal.SIGTERM
    assert [lockstep.Run(tmp_path / name).summary["step"] for name in ("outer", "inner")] == [3, 1]


def test_a_resume_under_fsdp_says_that_the_bits_change(tmp_path):
    toys.fit_until(2, tmp_path, **job())
    toys.fit(tmp_path, **job(strategy="fsdp"))
    assert "makes convolutions channels-last" in lockstep.Run(tmp_path).launches()[-1]["outside_promise"][0]


def test_a_run_that_began_under_fsdp_keeps_its_bits_under_exact(tmp_path):
    toys.fit_until(2, tmp_path / "switched", **job(strategy="fsdp"))
    toys.fit(tmp_path / "switched", **job())
    toys.fit(tmp_path / "unbroken", **job(strategy="fsdp"))
    assert toys.outcome(tmp_path / "switched") == toys.outcome(tmp_path / "unbroken")
    assert not lockstep.Run(tmp_path / "switched").launches()[-1]["outside_promise"]


def test_the_trial_leaves_no_trace_in_the_script(tmp_path):
    calls = []

    def step(model, batch):
        calls.append(len(batch[0]))
        return toys.classify(model, batch)

    assert is_channels_last(toys.trainer(tmp_path, **job(step=step)).model)
    assert calls == []


def test_view_outside_the_trial_gets_advice(tmp_path):
    def validate(trainer):
        return {"size": trainer.model.first.weight.view(-1).norm()}

    with pytest.raises(RuntimeError, match=r"Use reshape\(\) in place of view"):
        toys.trainer(tmp_path, **job(validate=validate)).fit()

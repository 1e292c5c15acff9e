"""ddp and fsdp. test_numbers.py compares them with a plain loop."""

import pytest
import torch
from safetensors.torch import load_file
from support import toys
from support.ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import lockstep
from lockstep.parallel.fsdp.units import blocks


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def test_a_checkpoint_from_any_strategy_resumes_under_any_other(tmp_path, capfd):
    options = {"optimizer": momentum, "ema": 0.8, "clip_grad_norm": 1.0, "steps": 16}
    toys.fit(tmp_path / "a", **options)
    legs = [("exact", 1), ("ddp", 2), ("fsdp", 3), ("fsdp", 2), ("exact", 2), ("fsdp", 4), ("ddp", 3), ("exact", 1)]
    for number, (strategy, nproc) in enumerate(legs, 1):
        toys.fit(tmp_path / "b", nproc, **options | {"steps": 2 * number, "strategy": strategy})
    for which in ("last", "ema", "best"):
        mixed, exact = (lockstep.Run(tmp_path / name).weights(which) for name in "ba")
        torch.testing.assert_close(mixed, exact, atol=1e-5, rtol=0)
    assert capfd.readouterr().out.count("the strategy was fsdp, and exact rounds the gradient's norm otherwise") == 1


@pytest.mark.parametrize(("strategy", "precision"), [("ddp", "fp32"), ("fsdp", "fp16")])
def test_at_one_size_they_resume_exactly(tmp_path, strategy, precision):
    options = {"strategy": strategy, "precision": precision, "steps": 10}
    options["optimizer"] = lambda model: torch.optim.AdamW(model.parameters(), fused=True)
    toys.fit(tmp_path / "a", 2, **options)
    toys.fit_until(4, tmp_path / "b", 2, **options)
    toys.fit(tmp_path / "b", 2, **options)
    assert toys.outcome(tmp_path / "a") == toys.outcome(tmp_path / "b")


def test_fsdp_holds_and_saves_only_each_rank_s_part_of_the_state(tmp_path):
    def main():
        trainer = toys.trainer(
            tmp_path,
            model=lambda: nn.Sequential(nn.Flatten(), nn.Linear(36, 300), nn.ReLU(), nn.Linear(300, 3)),
            strategy="fsdp",
            steps=2,
        )
        trainer.fit()
        trainer.evaluate(weights="best")
        moments = [state[slot] for state in trainer.optimizer.state.values() for slot in ("exp_avg", "exp_avg_sq")]
        return sum(tensor.to_local().numel() for tensor in (*trainer.model.parameters(), *moments))

    parameters = 37 * 300 + 301 * 3
    assert on_ranks(main, 3) == [3 * parameters // 3] * 3
    shards = sorted(tmp_path.glob("checkpoints/*/shard-*"))
    assert [sum(tensor.numel() for tensor in load_file(path).values()) for path in shards] == [2 * parameters // 3] * 3


def test_fsdp_gathers_block_by_block_but_never_splits_tied_weights():
    model = nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(4, 4) for _ in range(4)), "head": nn.Linear(4, 4)})
    model.layers[3].weight = model.head.weight
    assert blocks(model) == list(model.layers)[:3]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))
        self.heads = nn.ModuleDict({"a": nn.Linear(2, 1)})


@pytest.mark.parametrize(
    ("choose", "first", "message"),
    [
        (lambda model, x, odd: model.heads.a(x if odd else model.layers[0](x)), 1, "part at layers.0"),
        (lambda model, x, odd: model.heads.a(model.layers[odd](x)), 40, "part at layers.0"),
    ],
)
def test_fsdp_refuses_ranks_that_take_different_paths(tmp_path, capfd, choose, first, message):
    def step(model, batch, step_number):
        return {"loss": choose(model, batch[0], int(batch[0].any() and step_number >= first))}

    data = lockstep.Tensors(torch.tensor([[0.0, 0], [0, 0], [1, 1], [1, 1]]))
    job = {"model": Branching, "step": step, "train": data, "val": None, "batch_size": 4, "shuffle": False}
    with pytest.raises(SystemExit) as ended:
        toys.fit(tmp_path, 2, strategy="fsdp", steps=50, hang_timeout=60, **job)
    assert ended.value.code == 2 and message in capfd.readouterr().err


@pytest.mark.parametrize("nproc", [2, 3])
def test_sync_batchnorm_normalises_over_all_ranks(tmp_path, nproc):
    def main():
        outputs = []

        def step(model, batch):
            outputs.append(model(batch[0]))
            return {"loss": outputs[-1]}

        data = lockstep.Tensors(torch.tensor([[0.0], [2], [4], [6]]))
        job = {"model": lambda: nn.BatchNorm1d(1), "step": step, "train": data, "val": None}
        toys.trainer(tmp_path, strategy="ddp", sync_batchnorm=True, batch_size=4, steps=1, shuffle=False, **job).fit()
        return outputs[0].flatten().tolist()

    first, second, *_ = on_ranks(main, nproc)
    assert first + second == pytest.approx([-1.342, -0.447, 0.447, 1.342], abs=1e-3)
    saved = lockstep.Run(tmp_path).weights()
    assert (saved["running_mean"].item(), saved["running_var"].item()) == pytest.approx((0.3, 1.567), abs=1e-3)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_sync_batchnorm_trains_as_one_large_micro_batch_does(tmp_path, reentrant):
    def build():
        return nn.Sequential(*(layer for layer in toys.network() if not isinstance(layer, nn.Dropout)))

    def step(model, batch):
        if reentrant is None or not model.training:
            return toys.classify(model, batch)
        return toys.classify(lambda x: checkpoint(model[1:], model[0](x), use_reentrant=reentrant), batch)

    options = {"model": build, "step": step, "optimizer": momentum, "steps": 6}
    toys.fit(tmp_path / "a", micro_batch_size=6, **options)
    toys.fit(tmp_path / "b", 3, strategy="ddp", sync_batchnorm=True, find_unused_parameters=False, **options)
    torch.testing.assert_close(*(lockstep.Run(tmp_path / name).weights("last") for name in "ab"), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("compression", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_compressed_gradients_are_rounded_to_16_bits(tmp_path, compression, dtype):
    job = {"model": toys.Scalar, "optimizer": toys.plain_sgd, "step": lambda m, b: {"loss": m.w * b[0]}, "val": None}
    data = lockstep.Tensors(torch.full((4,), 0.1))
    toys.fit(tmp_path, 2, strategy="ddp", grad_compression=compression, train=data, batch_size=4, steps=1, **job)
    assert lockstep.Run(tmp_path).weights()["w"].item() == -torch.tensor(0.1).to(dtype).item()


def test_a_compiled_model_under_ddp_has_bare_keys(tmp_path):
    job = {
        "step": lambda model, batch: {"loss": model(batch[0])},
        "train": lockstep.Tensors(torch.ones(12, 2)),
        "val": None,
    }
    for steps in (2, 4):
        toys.fit(
            tmp_path, 2, model=lambda: torch.compile(nn.Linear(2, 1)), strategy="ddp", compile=True, steps=steps, **job
        )
    saved = load_file(tmp_path / "model.safetensors")
    assert set(saved) == {"weight", "bias"}
    nn.Linear(2, 1).load_state_dict(saved)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_that_share_a_gpu_agree_with_exact(tmp_path, strategy):
    options = {"device": "cuda", "backend": "gloo", "channels_last": False, "optimizer": momentum, "steps": 6}
    toys.fit(tmp_path / "a", **options)
    toys.fit(tmp_path / "b", 3, strategy=strategy, **options)
    torch.testing.assert_close(*(lockstep.Run(tmp_path / name).weights("last") for name in "ab"), atol=1e-3, rtol=0)

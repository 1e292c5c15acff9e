"""What the jobs ask of a GPU, counted on the null runtime. Nothing here is a time, or a value that a GPU computed."""

import statistics
from dataclasses import dataclass, fields

import null_cuda
import pytest
import torch
from support import toys
from support.counting import counted_steps
from support.motion_data import write_encoder

import lockstep
from lockstep.recipes.cifar10 import Cifar10
from lockstep.recipes.classify import Classify
from lockstep.recipes.digits import Digits
from lockstep.recipes.finetune import Finetune
from lockstep.recipes.motion.recipe import Motion
from lockstep.recipes.nice import Nice


@dataclass(frozen=True)
class Cost:
    """Of the busiest rank. Steps count from the second validation on, when every graph has been recorded."""

    fallbacks: int
    """Lines that say that something runs eagerly."""
    steady_launches: int
    """Launches and copies outside graphs in the quietest step, which has no validation, check or logging."""
    mean_launches: float
    """The same in the average step, with validations and logging. Epochs are short here, so they weigh much."""
    steady_syncs: int
    """Times that the host waits for the GPU."""
    mean_syncs: float
    gpu_mib: int
    pinned_mib: int


# In the motion stages each step is a whole epoch, as the real set has few clips.
# fmt: off
BUDGETS = {
    #                    fallbacks     launches           syncs             MiB
    #                                steady    mean    steady   mean      GPU   pinned
    "digits":            Cost(   0,       20,     26,        0,   0.5,     150,       1),
    "nice":              Cost(   0,       10,     25,        0,   0.5,    1500,     250),
    "cifar10":           Cost(   0,       10,     38,        0,   0.5,    3500,      30),
    "finetune":          Cost(   0,       10,    105,        0,   2.5,    7200,     700),
    "classify":          Cost(   0,       10,     59,        0,   1.0,    1300,     240),
    "motion map":        Cost(   0,       24,    115,        0,   2.0,    7600,     120),
    "motion motion":     Cost(   0,       24,    294,        0,   2.0,   10800,     280),
    "masked DistilBERT": Cost(   0,       10,     40,        0,   1.0,    1300,     330),
    "exact, 3 ranks":    Cost(   0,       15,     25,        0,   1.0,     150,       1),
    "ddp, 3 ranks":      Cost(   0,      147,    196,        0,   1.0,      80,       1),
    "fsdp, 3 ranks":     Cost(   0,      182,    232,        0,   1.0,      80,       1),
}
# fmt: on


def count_steps(make_trainer):
    """Train to the end. Returns (validated, counters) for each step after the second validation, and the totals."""
    steps = counted_steps(make_trainer())
    second = [number for number, step in steps.items() if step.validated][1]
    return [step for number, step in steps.items() if number > second], null_cuda.counters()


def train(null_gpu, make_trainer, gpus=1):
    def on_each_rank():
        counted = count_steps(make_trainer)
        if gpus == 1:
            return [counted]
        ranks = [None] * gpus
        torch.distributed.all_gather_object(ranks, counted)
        return ranks

    return null_gpu.call(lambda: lockstep.launch(on_each_rank, gpus), gpus=gpus)


def cost_of(output, steps, totals):
    launches, syncs = [step.launches + step.copies for _, step in steps], [step.syncs for _, step in steps]
    return Cost(
        fallbacks=output.count("runs eagerly, not as a CUDA graph"),
        steady_launches=min(launches),
        mean_launches=round(statistics.mean(launches), 1),
        steady_syncs=min(syncs),
        mean_syncs=round(statistics.mean(syncs), 2),
        gpu_mib=totals.peak_device_bytes >> 20,
        pinned_mib=totals.peak_pinned_bytes >> 20,
    )


def assert_within_budget(name, outcome):
    assert "on cuda (Null H100)" in outcome.output and "Finished at step" in outcome.output
    for steps, totals in outcome.value:
        cost = cost_of(outcome.output, steps, totals)
        over = [field.name for field in fields(Cost) if getattr(cost, field.name) > getattr(BUDGETS[name], field.name)]
        assert not over, f"{name} is over its budget for {', '.join(over)}: {cost}\n{outcome.output}"


def assert_captured(outcome):
    """Every step replays a graph, and every validation replays more."""
    for steps, _ in outcome.value:
        plain = statistics.median(step.replays for validated, step in steps if not validated)
        assert all(step.replays > (plain if validated else 0) for validated, step in steps)


def train_recipe(null_gpu, recipe, run_dir, **length):
    """With all of the recipe's own settings but the length."""
    settings = {**recipe.config_defaults(), "epochs": None, "steps": None, "time_limit": None, **length}
    config = lockstep.Config(**settings | {"run_dir": run_dir, "graphs": True})
    return train(null_gpu, lambda: recipe.build(config))


def test_digits(null_gpu, tmp_path):
    outcome = train_recipe(null_gpu, Digits(), tmp_path, epochs=4)
    assert_captured(outcome)
    assert_within_budget("digits", outcome)


@pytest.mark.parametrize(
    ("name", "make_recipe"),
    [
        ("nice", lambda data: Nice(data=data / "mnist")),
        ("cifar10", lambda data: Cifar10(data=data / "cifar10_subset")),
        ("finetune", lambda data: Finetune(data=data / "flowers", pretrained=False, optimizer="sgd")),
        ("classify", lambda data: Classify(data=data / "flowers")),
    ],
    ids=["nice", "cifar10", "finetune", "classify"],
)
def test_an_image_job_at_full_size_on_real_files(null_gpu, data_dir, tmp_path, name, make_recipe):
    outcome = train_recipe(null_gpu, make_recipe(data_dir), tmp_path, epochs=4)
    assert_captured(outcome)
    assert_within_budget(name, outcome)


def test_both_motion_stages_at_full_size_on_real_clips(null_gpu, data_dir, tmp_path):
    # Few diffusion steps, as the second stage first samples a map for each clip. They change no shape in training.
    common = {
        "data": data_dir / "cmu_motion",
        "text_encoder": write_encoder(tmp_path / "text", width=768),
        "timesteps": 2,
    }
    for recipe in (Motion(**common), Motion(**common, stage="motion", map_run=tmp_path / "map")):
        outcome = train_recipe(null_gpu, recipe, tmp_path / recipe.stage, steps=12, eval_every=3)
        assert_captured(outcome)
        assert_within_budget(f"motion {recipe.stage}", outcome)


def test_a_hugging_face_model_with_a_mask(null_gpu, tmp_path):
    def make_trainer():
        from transformers import DistilBertConfig, DistilBertForSequenceClassification

        def step(model, batch):
            return {"loss": model(input_ids=batch[0], attention_mask=batch[1], labels=batch[2]).loss}

        mask = torch.arange(64) < torch.randint(8, 64, (160, 1))
        data = lockstep.Tensors(torch.randint(1, 1000, (160, 64)) * mask, mask.long(), torch.randint(2, (160,)))
        return lockstep.Trainer(
            lockstep.Config(run_dir=tmp_path, epochs=4, micro_batch_size=16, precision="bf16", graphs=True),
            model=lambda: DistilBertForSequenceClassification(DistilBertConfig(vocab_size=1000, n_layers=2)),
            optimizer=lambda model: torch.optim.AdamW(model.parameters(), fused=True),
            step=step,
            train=data,
            val=data,
        )

    assert_within_budget("masked DistilBERT", train(null_gpu, make_trainer))


@pytest.mark.parametrize("strategy", ["exact", "ddp", "fsdp"])
def test_three_nccl_ranks_make_calls_that_pair_up(null_gpu, tmp_path, strategy):
    def make_trainer():
        data = lockstep.Tensors(torch.randn(96, 1, 6, 6), torch.randint(3, (96,)))
        options = {"epochs": 4, "batch_size": 12, "clip_grad_norm": 1.0, "ema": 0.9, "graphs": True}
        return toys.trainer(tmp_path, device="cuda", strategy=strategy, train=data, val=data, **options)

    outcome = train(null_gpu, make_trainer, gpus=3)
    assert all(step.nccl_calls for steps, _ in outcome.value for _, step in steps)
    assert {call.rank for call in outcome.nccl} == {0, 1, 2} and not null_cuda.unpaired(outcome.nccl)
    if strategy == "exact":
        assert_captured(outcome)
    assert_within_budget(f"{strategy}, 3 ranks", outcome)


@pytest.mark.parametrize(("gpus", "micro_batches"), [(2, 1), (3, 8), (4, 3)])
def test_calls_pair_up_with_spare_ranks_uneven_shares_and_a_short_last_batch(null_gpu, tmp_path, gpus, micro_batches):
    options = {"batch_size": 2 * micro_batches, "train": toys.Pictures(35), "drop_last": False, "device": "cuda"}
    outcome = null_gpu.call(lambda: toys.fit(tmp_path, gpus, **options), gpus=gpus)
    assert outcome.value["status"] == "finished"
    assert {call.rank for call in outcome.nccl} == set(range(gpus)) and not null_cuda.unpaired(outcome.nccl)

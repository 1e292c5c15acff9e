"""`from_transformers`. The expected values are those of each trainer's own `train()`."""

import dataclasses
import os
import signal
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
import trl
from support import hf_trainers
from support.cli import lockstep_here, python, succeeded
from support.hf_trainers import TRAINERS, classifier, sft
from support.jobs import wait_for

import lockstep
from lockstep.adapters.transformers import refusals
from lockstep.data import objects

TIMINGS = ("_runtime", "_per_second", "_preparation_time")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The search for random generators goes deep into `datasets`, and would take longer than these runs' steps.
    monkeypatch.setattr(objects, "_MOST_OBJECTS", 1000)


def theirs(make):
    trainer = make("theirs")
    trainer.train()
    return trainer


def ours(make, folder="ours", *callbacks, **fields):
    """Train with Lockstep. Return the run's summary, and the transformers trainer."""
    built = []

    def make_trainer():
        built.append(make(folder))
        for callback in callbacks:
            built[0].add_callback(callback)
        return built[0]

    summary = lockstep.from_transformers(make_trainer, **fields).fit()
    return summary, built[0]


def history(trainer):
    entries = trainer.state.log_history
    return [{name: value for name, value in entry.items() if not name.endswith(TIMINGS)} for entry in entries]


def assert_same_training(trainer, expected, atol=1e-5):
    torch.testing.assert_close(trainer.model.state_dict(), expected.model.state_dict(), rtol=0, atol=atol)
    assert history(trainer) == [pytest.approx(entry, rel=10 * atol, abs=atol) for entry in history(expected)]


class KillAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            checkpoint = Path(args.output_dir, f"checkpoints/step-{self.step - 1:08}")
            wait_for(checkpoint.exists, "the thread that writes the checkpoint")
            os.kill(os.getpid(), signal.SIGKILL)


def killed_on_three_ranks(make, step=3, **fields):
    """Start the run named `resumed`, and kill it."""
    with pytest.raises(SystemExit):
        lockstep.launch(lambda: ours(make, "resumed", KillAt(step), **fields), 3)
    assert lockstep.Run("resumed").checkpoints()[-1].name == f"step-{step - 1:08}"


@pytest.mark.parametrize("make", TRAINERS)
def test_a_trainer_gives_its_own_result_with_equal_bits_on_three_ranks_and_across_a_kill(make):
    expected = theirs(make)
    summary, trainer = ours(make)
    assert_same_training(trainer, expected)
    weights = lockstep.Run("ours").weights("last")
    torch.testing.assert_close(weights, dict(expected.model.state_dict()), rtol=0, atol=1e-5)
    assert max((weights[key] - value).abs().max() for key, value in make("new").model.state_dict().items()) > 1e-3
    last_evaluation = {name: value for name, value in history(expected)[-2].items() if name.startswith("eval_")}
    scores = {f"eval_{name}": value for name, value in summary["metrics"]["val"].items()}
    assert scores == pytest.approx(last_evaluation, rel=1e-4, abs=1e-5)

    killed_on_three_ranks(make)
    resumed_summary, resumed = ours(make, "resumed")
    assert resumed_summary["weights_sha256"] == summary["weights_sha256"]
    assert history(resumed) == history(trainer)
    assert lockstep.Run("resumed").metrics() == lockstep.Run("ours").metrics()


class KillLeader(transformers.TrainerCallback):
    def __init__(self, step, counts_on_leader):
        self.step, self.counts_on_leader, self.count = step, counts_on_leader, 0

    def on_step_end(self, args, state, control, **_):
        is_leader = os.environ["RANK"] == "0"
        self.count += is_leader or not self.counts_on_leader
        if state.global_step == self.step and is_leader:
            wait_for(Path(args.output_dir, "checkpoints/step-00000002").exists, "the thread that writes it")
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(("counts_on_leader", "saved"), [(False, 3), (True, 2)])
def test_a_rank_saves_for_a_lost_leader_unless_its_callbacks_remember_other_things(counts_on_leader, saved):
    with pytest.raises(SystemExit):
        lockstep.launch(lambda: ours(classifier, "resumed", KillLeader(3, counts_on_leader)), 2)
    assert lockstep.Run("resumed").saved_steps()[-1] == saved
    if saved == 3:
        (summary, trainer), (resumed_summary, resumed) = ours(classifier), ours(classifier, "resumed")
        assert resumed_summary["weights_sha256"] == summary["weights_sha256"] and history(resumed) == history(trainer)
        assert lockstep.Run("resumed").metrics() == lockstep.Run("ours").metrics()


def test_dropout_noisy_embeddings_and_a_grouped_order_keep_their_bits_in_bf16():
    arguments = {"neftune_noise_alpha": 5, "train_sampling_strategy": "group_by_length", "bf16": True, "use_cpu": True}
    make = partial(classifier, model=partial(hf_trainers.bert, 0.2), gradient_checkpointing=True, **arguments)
    summary, trainer = ours(make)
    assert lockstep.Run("ours").config.precision == "bf16" and trainer.model.is_gradient_checkpointing
    killed_on_three_ranks(make)
    assert ours(make, "resumed")[0]["weights_sha256"] == summary["weights_sha256"]


@pytest.mark.parametrize("averages_tokens", [True, False])
def test_devices_gives_what_the_trainer_gives_on_so_many_processes(averages_tokens):
    arguments = {"average_tokens_across_devices": averages_tokens, "dataloader_drop_last": True, "use_cpu": True}
    make = partial(hf_trainers.language_model, **arguments, eval_strategy="no", gradient_accumulation_steps=2)
    expected = lockstep.launch(lambda: theirs(make).model.state_dict(), 2)
    ours(make, devices=2)
    assert lockstep.Run("ours").config.batch_size == 2 * 2 * 2
    torch.testing.assert_close(lockstep.Run("ours").weights("last"), dict(expected), rtol=0, atol=1e-5)


def test_a_script_that_builds_its_trainer_on_all_ranks_goes_on_to_evaluate_and_save_it(capfd):
    def main():
        trainer = sft("ours", use_cpu=True)
        assert trainer.args.world_size == 3
        lockstep.from_transformers(lambda: trainer).fit()
        trainer.save_model()  # this writes a model.safetensors of its own
        return trainer.evaluate()["eval_loss"]

    loss = lockstep.launch(main, 3)
    expected = theirs(sft)
    assert loss == pytest.approx(expected.evaluate()["eval_loss"], abs=1e-5)
    succeeded(lockstep_here(capfd, "export", "ours", "--format", "hf", "--weights", "last", "--out", "exported"))
    for folder in ("ours", "exported"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(loaded.state_dict(), expected.model.state_dict(), rtol=0, atol=1e-5)
        assert transformers.AutoTokenizer.from_pretrained(folder)("a c")["input_ids"] == [3, 5]
    assert lockstep.Run("ours").weights(step=4)  # the checkpoint is whole
    assert "FAILED" not in lockstep_here(capfd, "verify", "ours").out


def test_an_exported_adapter_loads_with_its_tokenizer(capfd):
    hf_trainers.llama().save_pretrained("base")
    model = partial(transformers.AutoModelForCausalLM.from_pretrained, Path("base").resolve())
    _, trainer = ours(partial(hf_trainers.sft_lora, model=model, eval_strategy="no"))
    assert "tokenizer" in succeeded(lockstep_here(capfd, "export", "ours", "--format", "hf", "--out", "adapter")).out
    inputs = transformers.AutoTokenizer.from_pretrained("adapter")("a b c", return_tensors="pt")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    torch.testing.assert_close(loaded(**inputs).logits, trainer.model.eval()(**inputs).logits, rtol=0, atol=1e-6)


def test_a_trainer_from_before_the_launch_is_refused_as_it_would_stay_untrained():
    trainer = classifier("ours")
    with pytest.raises(lockstep.InputError, match=r"built before lockstep\.launch"):
        lockstep.launch(lambda: lockstep.from_transformers(lambda: trainer).fit(), 2, reraise=True)

    def main():
        trainer = classifier("ours")
        return lockstep.from_transformers(lambda: trainer).total_steps

    assert lockstep.launch(main, 2, reraise=True) == 4


def test_early_stopping_and_the_best_model_are_the_trainers_also_across_a_kill():
    def make(folder):
        intervals = {"eval_steps": 1, "save_steps": 1, "max_steps": 20}
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
        stopping = transformers.EarlyStoppingCallback(3)
        return hf_trainers.language_model(folder, [stopping], **intervals, **best, lr_scheduler_type="constant")

    expected = theirs(make)
    assert expected.state.best_global_step + 3 == expected.state.global_step < 20
    summary, trainer = ours(make)
    assert_same_training(trainer, expected)
    assert (summary["step"], summary["status"]) == (expected.state.global_step, "finished")
    killed_on_three_ranks(make, expected.state.global_step - 1)
    for _ in range(2):  # the second time it has finished already
        resumed_summary, resumed = ours(make, "resumed")
        assert (resumed_summary["step"], resumed_summary["weights_sha256"]) == (
            summary["step"],
            summary["weights_sha256"],
        )
        torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)


class Recorder(transformers.TrainerCallback):
    def __init__(self):
        self.events = []


for event in refusals.EVENTS:
    setattr(Recorder, event, lambda self, _, state, *__, event=event, **___: self.events.append((event, state.epoch)))

BY_EPOCH = {"eval_strategy": "epoch", "logging_strategy": "epoch", "save_strategy": "epoch", "max_steps": -1}
OTHER_ARGUMENTS = [
    BY_EPOCH | {"num_train_epochs": 1.5, "eval_on_start": True, "label_smoothing_factor": 0.1, "optim": "adafactor"},
    BY_EPOCH | {"num_train_epochs": 2, "lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"}
    | {"lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9}, "dataloader_drop_last": True, "data_seed": 7},
    {"logging_steps": 0.75, "logging_first_step": True, "eval_delay": 3, "include_num_input_tokens_seen": "all"}
    | {"train_sampling_strategy": "sequential", "max_grad_norm": 0, "optim": "sgd", "dataloader_num_workers": 1},
]  # fmt: skip


@pytest.mark.parametrize("arguments", OTHER_ARGUMENTS)
def test_other_arguments_and_the_callbacks_events_are_as_in_the_trainer(arguments):
    expected_events, events = Recorder(), Recorder()
    expected = theirs(partial(classifier, callbacks=[expected_events], **arguments))
    _, trainer = ours(partial(classifier, callbacks=[events], **arguments))
    assert_same_training(trainer, expected)
    assert events.events == expected_events.events


def with_model_init_and_two_evaluations(folder):
    data = hf_trainers.splits(hf_trainers.labelled, list)
    data["eval_dataset"] = {"all": data["eval_dataset"], "few": data["eval_dataset"][:3]}
    args = transformers.TrainingArguments(folder, **hf_trainers.ARGUMENTS, metric_for_best_model="few_loss")
    return transformers.Trainer(None, args, model_init=lambda: hf_trainers.bert(), **data)


def on_a_stream(folder):
    trainer = hf_trainers.language_model(folder)
    trainer.train_dataset = trainer.train_dataset.to_iterable_dataset()
    return trainer


class Ramp(transformers.Trainer):
    def factor(self):
        return self.state.global_step

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = self.factor() * outputs.loss
        return (loss, outputs) if return_outputs else loss


class CountsCalls(Ramp):
    calls = 0

    def factor(self):
        self.calls += 1
        return self.calls


@pytest.mark.parametrize(
    "make", [with_model_init_and_two_evaluations, on_a_stream, partial(classifier, kind=Ramp), hf_trainers.dpo_lora]
)
def test_other_ways_to_build_a_trainer_give_its_own_result(make):
    expected = theirs(make)
    assert_same_training(ours(make)[1], expected)


def test_config_fields_take_the_place_of_the_arguments():
    same = {"max_steps": 3, "gradient_accumulation_steps": 1, "per_device_train_batch_size": 4, "max_grad_norm": 0.1}
    expected = theirs(partial(classifier, seed=5, **same))
    fields = {"steps": 3, "batch_size": 4, "micro_batch_size": 4, "clip_grad_norm": 0.1, "seed": 5}
    _, trainer = ours(classifier, run_dir="elsewhere", **fields)
    assert_same_training(trainer, expected)
    assert lockstep.Run("elsewhere").summary["step"] == 3 and not Path("ours").exists()


def test_every_argument_and_event_of_this_release_of_transformers_has_been_placed():
    placed = [*refusals.HONOURED, *refusals.WITHOUT_BEARING, *refusals.REFUSED]
    fields = [field.name for field in dataclasses.fields(transformers.TrainingArguments)]
    assert sorted(placed) == sorted([*fields, "activation_offloading"])
    events = [name for name in vars(transformers.TrainerCallback) if name.startswith("on_")]
    assert sorted([*refusals.EVENTS, *refusals.REFUSED_EVENTS]) == sorted(events)


class OwnStep(transformers.Trainer):
    def training_step(self, *arguments):
        return 2 * super().training_step(*arguments)


class OnSave(transformers.TrainerCallback):
    def on_save(self, *_, **__):
        pass


def grpo(folder):
    args = trl.GRPOConfig(folder, bf16=False)
    data = hf_trainers.splits(lambda draw: {"prompt": hf_trainers.text(draw)})
    return trl.GRPOTrainer(hf_trainers.llama(), lambda completions, **_: [0.0] * len(completions), args, **data)


@pytest.mark.parametrize(
    ("make", "fields", "words"),
    [
        (grpo, {}, "GRPOTrainer trains on what the model generates.*examples/grpo.py"),
        (partial(classifier, auto_find_batch_size=True), {}, "cannot honour auto_find_batch_size=True"),
        (partial(classifier, push_to_hub=True), {}, "cannot honour push_to_hub=True"),
        (partial(classifier, accelerator_config={"split_batches": True}), {}, "cannot honour split_batches"),
        (partial(classifier, kind=OwnStep), {}, "OwnStep has its own training_step"),
        (partial(classifier, callbacks=[OnSave]), {}, "OnSave has on_save"),
        (partial(classifier, kind=CountsCalls), {}, "(?s)depends on its earlier calls.*self.state.global_step"),
        (lambda folder: None, {}, "returned a NoneType"),
        (classifier, {"devices": 0}, "devices is 0"),
        (classifier, {"batch_size": 5}, "batch_size 5 is not a multiple"),
        (classifier, {"per_micro_batch": False}, "per_micro_batch is False"),
        (classifier, {"stepz": 3}, "stepz"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_and_leaves_nothing(make, fields, words):
    with pytest.raises(lockstep.InputError, match=words):
        ours(make, **fields)
    assert not Path("ours").exists()


def test_importing_lockstep_loads_none_of_these_libraries():
    code = "import sys, lockstep; print({'torch', 'transformers', 'accelerate', 'trl'} & sys.modules.keys())"
    assert succeeded(python("-c", code, cwd=".")).out.strip() == "set()"

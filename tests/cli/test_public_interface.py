"""What is public stays. Add to these lists with care, and never take from them."""

import dataclasses
import inspect
import re
import runpy

import pytest
from support.cli import REPOSITORY, flags_of

import lockstep
from lockstep.cli.main import COMMANDS
from lockstep.cli.parsing import recipes
from lockstep.recipes import BUILT_IN

REFERENCE = (REPOSITORY / "docs/reference.md").read_text()

MEMBERS = {
    "Config": (
        "audit_every branch_from keep_every on_nonfinite shard_optimizer skip_steps "
        "backend batch_size best_metric best_mode checkpoint_every clip_grad_norm compile device "
        "drop_last ema epochs eval_every find_unused_parameters fresh grad_compression graphs "
        "hang_timeout init_from keep_checkpoints log_every micro_batch_size patience per_micro_batch precision profile "
        "channels_last run_dir scheduler_interval seed shuffle steps strategy sync_batchnorm threads time_limit "
        "params tf32 to_dict trackers workers"
    ),
    "InputError": "",
    "Phase": "every optimizer scheduler step",
    "Progress": "epoch epoch_end loss step val",
    "Recipe": "build config_defaults data defaults lr may_change train",
    "Run": "checkpoint checkpoints fetch launches losses metrics saved_steps summary timing weights",
    "Tensors": "",
    "Trainer": (
        "config device evaluate fit is_leader log log_image model optimizer predict print rank recipe "
        "step steps steps_per_epoch stop total_steps world_size"
    ),
    "Weighted": "count total",
    "datasets": (
        "Buckets Images Mix Shards Tokens cache_dir cifar10 download find_images image_folder mnist once read_image"
        " read_rows read_text"
    ),
    "from_lightning": "",
    "from_transformers": "",
    "launch": "",
}
PARAMETERS = {
    "Trainer": (
        "config model step optimizer train val sampler batch_sampler scheduler phases batch_loss val_step validate "
        "collate state info recipe"
    ),
    "Trainer.evaluate": "dataset weights",
    "Trainer.predict": "dataset fn weights seed",
    "Trainer.log": "values split more",
    "Trainer.log_image": "name image",
    "Tensors": "tensors transform on_device fingerprint",
    "Weighted": "total count",
    "Run": "path",
    "Run.weights": "which step",
    "from_lightning": "make_module config train val datamodule",
    "from_transformers": "make_trainer devices config_fields",
    "launch": "main nproc max_restarts reraise",
}
FLAGS = {
    "train": "config data local-rank lr max-restarts nnodes nproc rdzv-endpoint",
    "submit": "account cpus-per-task dry-run gpus name nodes nproc partition setup time warning",
    "eval": (
        "clips data ddim-steps device guidance map-run micro-batch-size nproc out recipe sampler samples"
        " seed skip-bad-files split text-encoder threads weights step map-step plant-feet"
    ),
    "predict": "device micro-batch-size nproc out recipe skip-bad-files threads top weights",
    "sample": (
        "centre count data ddim-steps device frames guidance inpaint iterations map-run micro-batch-size"
        " out recipe sampler samples scene seed temperature text text-encoder threads up weights"
        " step map-step plant-feet"
    ),
    "export": "data format out recipe step weights",
    "ls": "json mean-over",
    "report": "out",
    "verify": "data full nproc",
    "replay": "data pdb step time-limit top trace",
    "diff": "",
    "why": "command-a command-b data step",
    "doctor": "backend device dry-run local-rank nproc run-dir timeout",
}
RECIPE_FIELDS = {
    "digits": "data lr width",
    "nice": "data lr optimizer init weight_decay lr_decay min_lr width depth sample_every",
    "cifar10": "data lr alpha momentum weight_decay augment val_fraction",
    "finetune": (
        "data lr model pretrained weights freeze_backbone image_size resize augment balance_classes "
        "optimizer momentum weight_decay val_fraction skip_bad_files on_device schedule "
        "head_lr_scale head_dropout split_by layout"
    ),
    "classify": (
        "data lr model pretrained weights freeze_backbone image_size resize augment balance_classes "
        "optimizer momentum weight_decay val_fraction skip_bad_files on_device schedule "
        "head_lr_scale head_dropout split_by layout"
    ),
    "motion": (
        "data lr stage size text_encoder map_run mix_ratio representation timesteps schedule sigma "
        "rotate scene_features drop_text drop_map drop_by up fps text_tokens time_width scene_network weights mean_std"
        " check_data"
    ),
}


def members(name):
    thing = getattr(lockstep, name)
    if name == "datasets":
        return set(thing.__all__)
    own = {*vars(thing), *getattr(thing, "__annotations__", ())} if isinstance(thing, type) else set()
    return {member for member in own if not member.startswith("_")}


def test_the_packages_names_are_frozen():
    assert {name: members(name) for name in lockstep.__all__} == {k: set(v.split()) for k, v in MEMBERS.items()}


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters_are_frozen(name):
    assert " ".join(inspect.signature(eval(f"lockstep.{name}")).parameters).removeprefix("self ") == PARAMETERS[name]


def test_commands_and_flags_are_frozen():
    config = {field.name.replace("_", "-") for field in dataclasses.fields(lockstep.Config)}
    found = {command: {flag[2:] for flag in flags_of(command) if not flag.startswith("--no-")} for command in COMMANDS}
    found["train"] ^= config  # If a field were not a flag, it would show here.
    assert found == {command: {"help", *flags.split()} for command, flags in FLAGS.items()}


def test_the_built_in_recipes_fields_are_frozen():
    found = {name: {field.name for field in dataclasses.fields(recipes.find(name))} for name in BUILT_IN}
    assert found == {name: set(fields.split()) for name, fields in RECIPE_FIELDS.items()}


@pytest.mark.parametrize("name", MEMBERS)
def test_the_reference_covers_each_name_with_its_members_and_parameters(name):
    section = REFERENCE.partition(f"\n## {name}\n")[2].partition("\n## ")[0]
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", section))))
    assert {name, *MEMBERS[name].split(), *PARAMETERS.get(name, "").split()} <= words


def test_the_reference_s_table_of_config_is_the_code_s():
    assert runpy.run_path(str(REPOSITORY / "docs/config_table.py"))["updated"](REFERENCE) == REFERENCE, "run make docs"


def test_the_reference_covers_each_flag():
    for command, flags in FLAGS.items():
        assert f"`lockstep {command}" in REFERENCE
        assert [flag for flag in flags.split() if not re.search(rf"--(no-)?{flag}\b", REFERENCE)] == []

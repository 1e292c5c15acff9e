"""What a trainer may have, and why the rest is refused: its arguments, its methods and its callbacks.

Whatever a later release of transformers adds is in none of these lists, so it is refused until it has been placed.
"""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import transformers
from transformers import TrainerCallback, TrainingArguments

from lockstep.errors import InputError

HONOURED = """
    output_dir per_device_train_batch_size gradient_accumulation_steps average_tokens_across_devices num_train_epochs
    max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim optim_args optim_target_modules
    weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm label_smoothing_factor neftune_noise_alpha
    bf16 fp16 bf16_full_eval fp16_full_eval tf32 use_cache use_cpu torch_compile torch_compile_backend
    activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing gradient_checkpointing_kwargs
    logging_strategy logging_steps logging_first_step logging_nan_inf_filter include_num_input_tokens_seen log_level
    log_level_replica log_on_each_node report_to project trackio_space_id trackio_bucket_id trackio_static_space_id
    eval_strategy eval_steps eval_delay per_device_eval_batch_size prediction_loss_only eval_on_start
    eval_do_concat_batches eval_use_gather_object eval_accumulation_steps include_for_metrics batch_eval_metrics
    save_strategy save_steps save_total_limit load_best_model_at_end metric_for_best_model greater_is_better
    seed data_seed full_determinism restore_callback_states_from_checkpoint accelerator_config dataloader_drop_last
    dataloader_num_workers remove_unused_columns label_names train_sampling_strategy length_column_name
    hub_token hub_private_repo hub_model_id hub_revision do_train do_eval do_predict
""".split()  # noqa: SIM905
"""These become fields of `Config`, or are read by the trainer's own code as it runs, or by the script."""

WITHOUT_BEARING = """
    run_name disable_tqdm skip_memory_metrics torch_empty_cache_steps liger_kernel_config save_only_model
    save_on_each_node enable_jit_checkpoint ignore_data_skip hub_strategy hub_always_push local_rank fsdp_config
    dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context
    dataloader_in_order ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend
    ddp_timeout
""".split()  # noqa: SIM905
"""These say how to do something that Lockstep does in its own way. They do not change the result."""

_SHARD = "To shard the model, give from_transformers strategy='fsdp', or shard_optimizer=True."
REFUSED = {
    "fsdp": _SHARD,
    "deepspeed": _SHARD,
    "parallelism_config": _SHARD,
    "auto_find_batch_size": "The batch would depend on the machine. Choose a per_device_train_batch_size that fits.",
    "use_liger_kernel": "Its kernels are not known to give the same bits each time.",
    "torch_compile_mode": "The other modes choose kernels by timing them, or record their own CUDA graphs.",
    "push_to_hub": "It would upload the whole run folder. Upload what `lockstep export --format hf` writes instead.",
    "resume_from_checkpoint": "The same command resumes a run. To start from a trainer's checkpoint, load its model.",
    "debug": "Lockstep stops at the first step that is not finite, and `lockstep replay` examines it.",
    "activation_offloading": "It has to span the backward pass. gradient_checkpointing saves memory too.",
}
"""Each of these must keep its default. The last is TRL's, whose other fields only its own code reads."""

_MAY_BE_OVERRIDDEN = """
    __init__ compute_loss compute_loss_context_manager autocast_smart_context_manager _prepare_input _prepare_inputs
    _get_num_items_in_batch get_train_dataloader get_eval_dataloader get_test_dataloader _get_dataloader
    _get_train_sampler _get_eval_sampler _set_signature_columns_if_needed _remove_unused_columns
    _get_collator_with_removed_columns num_examples create_optimizer create_scheduler create_optimizer_and_scheduler
    get_optimizer_cls_and_kwargs get_decay_parameter_names _get_learning_rate evaluate evaluation_loop predict
    prediction_step _determine_best_metric log floating_point_ops call_model_init _validate_args _move_model_to_device
    create_accelerator_and_postprocess _build_accelerator_args add_callback pop_callback remove_callback save_model
    _save _save_checkpoint _load_best_model _load_from_checkpoint save_state save_metrics log_metrics metrics_format
    create_model_card push_to_hub init_hf_repo hyperparameter_search
""".split()  # noqa: SIM905
"""Lockstep calls these as `train()` would. Or they only write and read the trainer's files, or are the script's."""

_INSTEAD_OF_METHOD = {
    "training_step": "Compute the loss in compute_loss. For what else it does, use a callback's on_step_end.",
    "train": "Do what else it does in make_trainer, or after fit().",
}
_ONLINE_TRAINERS = "GRPO AsyncGRPO RLOO PPO OnlineDPO GKD GOLD SDFT SDPO IWOPD Distillation AsyncDistillation"
_TRAINERS_OF_TRL = ("SFTTrainer", "DPOTrainer", "RewardTrainer", "KTOTrainer")

EVENTS = """
    on_init_end on_train_begin on_epoch_begin on_step_begin on_optimizer_step on_step_end on_log on_prediction_step
    on_evaluate on_epoch_end on_train_end on_predict on_push_begin
""".split()  # noqa: SIM905
"""The events that a callback gets when it would from the trainer."""

REFUSED_EVENTS = {
    "on_substep_end": "Each rank runs only some of a step's micro-batches. Use on_step_end.",
    "on_pre_optimizer_step": "The gradient is clipped and applied in one go. Use on_step_end; grad_norm is in the log.",
    "on_save": "There are no checkpoint-N folders. Use on_step_end, where control.should_save says that one is due.",
}


def check_arguments(args: Any) -> None:
    """Refuse `TrainingArguments` that cannot be honoured. They need not have been completed yet."""
    known = {*HONOURED, *WITHOUT_BEARING}
    unknown = [field.name for field in dataclasses.fields(TrainingArguments) if field.name not in known]
    for name in changed_fields(args, [*REFUSED, *unknown]):
        reason = REFUSED.get(name, "This release of Lockstep does not know it.")
        raise InputError(f"from_transformers cannot honour {name}={getattr(args, name)!r}. {reason} Leave {name} out.")
    if args.accelerator_config.split_batches:
        raise InputError(
            "from_transformers cannot honour split_batches=True in accelerator_config. Leave it out, and divide "
            "per_device_train_batch_size by the number of devices."
        )


def changed_fields(args: Any, names: list[str]) -> list[str]:
    """Return those of these fields that do not have their default. None, False and an empty value count as one."""
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    return [name for name in names if name in defaults and (getattr(args, name) or None) != (defaults[name] or None)]


def check_trainer(trainer: Any) -> None:
    """Refuse a trainer whose own `train()` would do something that Lockstep does not."""
    if not isinstance(trainer, transformers.Trainer):
        raise InputError(
            f"make_trainer returned a {type(trainer).__name__}. Have it return the transformers Trainer, and leave the "
            "call of its train() out."
        )
    name = type(trainer).__name__
    if any(is_a(trainer, f"{method}Trainer") for method in _ONLINE_TRAINERS.split()):
        raise InputError(
            f"{name} trains on what the model generates meanwhile, which from_transformers does not do. Write that as "
            "a plain step, as examples/grpo.py does: trainer.predict(seed=) gives the rollouts."
        )
    if trainer.train_dataset is None and not _is_overridden(trainer, "get_train_dataloader"):
        raise InputError(f"The {name} has no train_dataset. Give it one.")
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.is_model_parallel:
        raise InputError(
            f"The model is to be spread over devices, by a device_map or by Accelerate's own settings. {_SHARD}"
        )
    check_arguments(trainer.args)
    for problem in (*_problems_with_methods(trainer), *_problems_with_callbacks(trainer)):
        raise InputError(problem)


def is_a(trainer: Any, name: str) -> bool:
    """Return whether the trainer is an instance of TRL's class of this name. TRL need not be installed."""
    return any(kind.__name__ == name and _is_of_trl(kind) for kind in type(trainer).__mro__)


def has_trls_own(trainer: Any, method: str) -> bool:
    """Return whether this method is the one of a trainer of TRL that Lockstep knows."""
    owner = _owner(trainer, method)
    return _is_of_trl(owner) and owner.__name__ in _TRAINERS_OF_TRL


def events_of(callback: Any) -> list[str]:
    """Return the events that a callback acts on."""
    events = [name for name in vars(TrainerCallback) if name.startswith("on_")]
    return [name for name in events if _owner(callback, name) is not TrainerCallback]


def _problems_with_methods(trainer: Any) -> Iterator[str]:
    for name, _ in inspect.getmembers(transformers.Trainer, inspect.isfunction):
        # TRL's training_step only adds activation_offloading.
        is_known = name in _MAY_BE_OVERRIDDEN or (name == "training_step" and has_trls_own(trainer, name))
        if not is_known and _is_overridden(trainer, name):
            fix = _INSTEAD_OF_METHOD.get(name, "Take that method out, or move its work into a callback.")
            yield f"{type(trainer).__name__} has its own {name}, but Lockstep runs that part of the loop itself. {fix}"


def _problems_with_callbacks(trainer: Any) -> Iterator[str]:
    for callback in trainer.callback_handler.callbacks:
        for event in events_of(callback):
            if event not in EVENTS:
                reason = REFUSED_EVENTS.get(event, "This release of Lockstep does not know it.")
                yield f"The callback {type(callback).__name__} has {event}, which Lockstep cannot call. {reason}"


def _is_overridden(trainer: Any, method: str) -> bool:
    return _owner(trainer, method) is not transformers.Trainer


def _owner(thing: Any, attribute: str) -> Any:
    """Return the class that gives an object this attribute, or the object itself if that does."""
    return next((owner for owner in (thing, *type(thing).__mro__) if attribute in vars(owner)), None)


def _is_of_trl(kind: Any) -> bool:
    return isinstance(kind, type) and kind.__module__.startswith("trl.")

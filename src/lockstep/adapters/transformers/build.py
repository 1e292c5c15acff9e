"""Building a Lockstep Trainer around a transformers trainer."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import transformers

from lockstep import compat
from lockstep.adapted_trainer import AdaptedTrainer
from lockstep.adapters.transformers import callbacks, one_device, refusals, settings
from lockstep.adapters.transformers.adapter import TransformersAdapter
from lockstep.cluster import forking, world
from lockstep.compute import determinism
from lockstep.compute.step_function import resolve_precision
from lockstep.config import Config
from lockstep.errors import InputError, check_call
from lockstep.optim.best import Goal, direction
from lockstep.trainer import Trainer

_EXAMPLE = "from_transformers(lambda: Trainer(model, args, train_dataset=data))"


def build_trainer(make_trainer: Callable[[], Any], devices: int, given: Mapping[str, Any]) -> Trainer:
    """Build the trainer, set it up as its `train()` would, and return a Trainer that runs it."""
    _check_arguments(make_trainer, devices, given)
    ranks = world.current()
    backend = given.get("backend", "auto")
    device = ranks.connect(str(given.get("device", "auto")), backend).device
    with determinism.enforced(given.get("threads", 1), device):
        # The arguments' own seed is not known yet, and all ranks must draw the same for a new layer or a split.
        transformers.set_seed(given.get("seed", transformers.TrainingArguments.seed))
        trainer, is_new = one_device.build(make_trainer, ranks, device)
        if isinstance(trainer, transformers.Trainer):  # anything else is refused next
            callbacks.remove_replaced(trainer)
        refusals.check_trainer(trainer)
        if not is_new:
            _refuse_copy(trainer, ranks)
        one_device.forget_other_devices(trainer)
        settings.write_into_arguments(trainer, given, devices)
        transformers.set_seed(trainer.args.seed)  # Accelerate takes the order's seed from torch's
        _begin_training(trainer)
        data = settings.training_data(trainer, devices)
        config = settings.config_for(trainer, data, given)
        _check_evaluation(trainer, config)
        _set_up_model(trainer, config, ranks)

    adapter = TransformersAdapter(trainer, config, data, devices, ranks)
    return AdaptedTrainer(
        adapter,
        config,
        model=lambda: trainer.model.train(),
        step=adapter.step,
        optimizer=adapter.optimizer,
        validate=(lambda _: adapter.validate()) if trainer.eval_dataset is not None else None,
        state={"trainer": adapter},
        **data.arguments,
    )


def _check_arguments(make_trainer: Any, devices: Any, given: Mapping[str, Any]) -> None:
    if isinstance(make_trainer, transformers.Trainer):
        raise InputError(f"Give a function that builds the trainer, as in {_EXAMPLE}.")
    check_call(make_trainer, "make_trainer", (), _EXAMPLE)
    if not isinstance(devices, int) or isinstance(devices, bool) or devices < 1:
        raise InputError(
            f"devices is {devices!r}. Give the number of devices that the per-device batch was chosen for."
        )
    settings.check_given(given)


def _refuse_copy(trainer: Any, ranks: world.World) -> None:
    """Refuse a trainer from before `launch`. The script would go on to save and evaluate one that has not trained."""
    args = trainer.args
    if ranks.launcher != "spawn" or args.world_size == ranks.size:
        return
    # On a CPU, Accelerate looks for other ranks only under use_cpu. So a trainer that this rank has built may see none.
    if args.use_cpu or args.device.type != "cpu" or forking.is_inherited(trainer):
        raise InputError(
            "The trainer or its arguments were built before lockstep.launch. Only the ranks' copies would be trained, "
            "and the script's own trainer would keep its first weights. Build both in the function that you launch, "
            "as in lockstep.launch(main, nproc=4), or start the script with torchrun."
        )


def _begin_training(trainer: Any) -> None:
    """Run what `train()` does before its loop: `model_init`, checkpointing of activations, NEFTune and more."""
    if trainer.is_in_train or trainer.state.global_step:
        raise InputError(
            "make_trainer returned a trainer that has been used for training, so its model and its optimizer are no "
            "longer as they began. Have make_trainer build a new one each time."
        )
    with compat.replaced(trainer, "_inner_training_loop", lambda *arguments, **options: None):
        trainer.train()


def _check_evaluation(trainer: Any, config: Config) -> None:
    """Refuse settings that need an evaluation which would never come. Have the trainer watch `best_metric`."""
    args = trainer.args
    if args.eval_strategy != "no" and trainer.eval_dataset is None:
        raise InputError("eval_every is set, but the trainer has no eval_dataset. Give it one.")
    if config.patience and args.eval_strategy == "no":
        raise InputError("Early stopping (patience) watches the evaluations, but there are none. Set eval_strategy.")
    if args.metric_for_best_model is not None:
        args.metric_for_best_model = config.best_metric
        args.greater_is_better = Goal(config.best_metric, _is_higher_better(config)).is_higher_better()


def _is_higher_better(config: Config) -> bool | None:
    return direction(config.best_metric) if config.best_mode == "auto" else config.best_mode == "max"


def _set_up_model(trainer: Any, config: Config, ranks: world.World) -> None:
    """Put the model on this rank's device, with the precision and the compilation that the config asks for."""
    device = ranks.connect(config.device, config.backend).device
    one_device.place(trainer.args, device, ranks)
    one_device.prepare_models(trainer, resolve_precision(config.precision, device), device)
    if config.compile:
        # Dynamic shapes would make the kernels depend on which shapes a rank happened to see first.
        trainer.model.compile(backend=trainer.args.torch_compile_backend or "inductor", dynamic=False)
    if config.strategy == "fsdp" and ranks.size > 1:
        trainer._save = _refuse_saving


def _refuse_saving(*arguments: Any, **options: Any) -> NoReturn:
    raise InputError(
        "Under strategy='fsdp' each rank has only a part of the model, so the trainer cannot save it. "
        "`lockstep export RUN --format hf` writes the model and its tokenizer."
    )

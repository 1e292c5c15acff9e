"""Having transformers and Accelerate see one device in each process, whatever has launched it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.state import PartialState
from accelerate.utils import AutocastKwargs, DistributedType, extract_model_from_parallel
from transformers import TrainingArguments, training_args

from lockstep import compat
from lockstep.adapters.transformers import refusals
from lockstep.cluster.world import World

_SPREAD_OVER_GPUS = ("auto", "balanced", "balanced_low_0", "sequential", "cuda")


def build(make_trainer: Callable[[], Any], world: World, device: torch.device) -> tuple[Any, bool]:
    """Call `make_trainer`. Return the trainer, and whether that call has built it."""
    built: list[Any] = []
    with _seeing_only(device, world), compat.replaced(transformers.Trainer, "__init__", _noting(built)):
        trainer = make_trainer()
    return trainer, any(trainer is other for other in built)


def _noting(built: list[Any]) -> Callable[..., None]:
    """Return a `Trainer.__init__` that adds the trainer to this list, and leaves no empty `output_dir` behind."""
    original = transformers.Trainer.__init__

    def __init__(trainer: Any, model: Any = None, args: Any = None, *more: Any, **options: Any) -> None:
        folder = Path(args.output_dir if args else ".")  # transformers takes a URL for a folder too
        missing = [path for path in (folder, *folder.parents) if not path.exists()]
        original(trainer, model, args, *more, **options)
        built.append(trainer)
        for path in missing if args and args.should_save else ():
            with suppress(OSError):  # a job that is refused must leave nothing
                path.rmdir()

    return __init__


@contextmanager
def _seeing_only(device: torch.device, world: World) -> Iterator[None]:
    """Hide the other ranks and the other GPUs."""
    set_up_devices = vars(TrainingArguments)["_setup_devices"].func
    check_device_map = transformers.modeling_utils.check_and_set_device_map

    def set_up_one_device(args: Any) -> torch.device:
        refusals.check_arguments(args)  # now, before a repository is made on the hub or DeepSpeed is started
        args.ddp_backend = None
        with compat.replaced(torch.cuda, "set_device", lambda device: None):  # it would choose GPU 0
            set_up_devices(args)
        return place(args, torch.device("cpu") if args.use_cpu else device, world)

    def on_one_device(device_map: Any) -> Any:
        is_spread = isinstance(device_map, str) and device_map in _SPREAD_OVER_GPUS
        return check_device_map(device if is_spread else device_map)

    one_device = cached_property(set_up_one_device)
    one_device.__set_name__(TrainingArguments, "_setup_devices")
    with ExitStack() as stack:
        stack.enter_context(compat.replaced(PartialState, "_prepare_backend", lambda *_: (None, DistributedType.NO)))
        stack.enter_context(compat.replaced(PartialState, "default_device", device))
        stack.enter_context(compat.replaced(training_args, "_is_torch_distributed_initialized", lambda: False))
        stack.enter_context(compat.replaced(TrainingArguments, "_setup_devices", one_device))
        stack.enter_context(compat.replaced(transformers.modeling_utils, "check_and_set_device_map", on_one_device))
        yield


def forget_other_devices(trainer: Any) -> None:
    """Have a trainer see one device, even if it was built before `make_trainer` was called and has seen them all."""
    alone = {"distributed_type": DistributedType.NO, "num_processes": 1, "process_index": 0, "local_process_index": 0}
    for state in (trainer.args.distributed_state, trainer.accelerator.state, PartialState()):
        vars(state).update(alone, backend=None)
    trainer.args._n_gpu = min(trainer.args._n_gpu, 1)
    trainer._train_batch_size = trainer.args.per_device_train_batch_size


def place(args: Any, device: torch.device, world: World) -> torch.device:
    """Give `TrainingArguments` this device, and return it.

    They learn the rank too, though not the number of ranks. So only the leader writes when the script saves its model.
    """
    state = object.__new__(PartialState)  # all the usual ones share their attributes
    ranks = {"process_index": world.rank, "local_process_index": world.local_rank}
    vars(state).update(vars(args.distributed_state) | ranks | {"device": device})
    args.distributed_state = state
    args._n_gpu = int(device.type == "cuda")
    vars(args)["_setup_devices"] = device
    return device


def prepare_models(trainer: Any, precision: str, device: torch.device) -> None:
    """Have Accelerate put the trainer's models on the device, and their forward passes under autocast."""
    accelerator = trainer.accelerator
    others = [model for model in accelerator._models if model is not trainer.model]  # such as DPO's reference model
    accelerator.state.device = device
    accelerator.state._mixed_precision = "no" if precision == "fp32" else precision
    accelerator.native_amp = precision != "fp32"
    if trainer.args.gradient_checkpointing and accelerator.autocast_handler is None:
        # Autocast would keep a 16-bit copy of every weight through the forward pass, which no checkpoint reads again.
        accelerator.autocast_handler = AutocastKwargs(cache_enabled=False)
    accelerator._models.clear()
    for model in (trainer.model, *others):
        extract_model_from_parallel(model, keep_fp32_wrapper=False)  # it may have been prepared for another precision
        vars(model).pop("_is_accelerate_prepared", None)
        accelerator.prepare_model(model, evaluation_mode=True)  # in that mode it neither wraps nor shards the model

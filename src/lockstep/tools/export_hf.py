"""Writes a run's Hugging Face models, or their PEFT adapters, as folders for `from_pretrained`."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from lockstep.errors import InputError
from lockstep.run.reader import Run, read_header
from lockstep.text import counted, listed
from lockstep.tools.weight_file import write_checked

OTHERS = "other_weights.safetensors"
_CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")
_CHANGED = "If the script changes the model's layers, change its config to match, or use --format safetensors."
_IN_SCRIPT = "Load `lockstep.Run(path).weights()` into the model in your script, and call its save_pretrained."


def parts_of(run: Run) -> list[dict[str, Any]]:
    """What loop/pretrained.py has recorded."""
    parts = read_header(run.path).get("pretrained")
    if parts is None:
        raise InputError(
            f"{run.path} is from a Lockstep that did not record the model's config. Run its training command once "
            "more, which trains no further if the run has finished, and then export it."
        )
    if not parts:
        raise InputError(
            f"The model of {run.path} has no transformers model or PEFT adapter in it. Use --format safetensors."
        )
    for part in parts:
        if "problem" in part:
            raise InputError(f"The model of {run.path} cannot be exported: {part['problem']}. {_IN_SCRIPT}")
    return parts


def write(parts: list[dict[str, Any]], state: dict[str, Any], folder: Path) -> list[str]:
    """Several models get a subfolder each, as an adapter other than the default does. Returns the lines to print."""
    prefixes, lines = tuple({part["prefix"] for part in parts}), []
    for part in parts:
        names = [part["prefix"].removesuffix(".")] if len(prefixes) > 1 else []
        if sum(other["prefix"] == part["prefix"] for other in parts) > 1 and part["adapter"] != "default":
            names.append(part["adapter"])
        inside = Path(*(re.sub(r"^\.|[^\w.-]", "_", name) for name in names))
        (folder / inside).mkdir(parents=True, exist_ok=True)
        _write_configs(part, folder / inside)
        line = (_write_adapter if "adapter" in part else _write_model)(part, state, folder / inside)
        lines.append(f"{inside}/ has {line}" if names else f"It has {line}")
    if others := {key: value for key, value in state.items() if not key.startswith(prefixes)}:
        write_checked(folder / OTHERS, others)
        lines.append(f"The rest of your module ({listed(list(others), 3)}) is in {OTHERS}.")
    return lines


def check_no_leftovers(folder: Path, written: Collection[str]) -> None:
    """A folder may hold a tokenizer or an earlier export, but nothing that `from_pretrained` might load instead."""
    for name in ("model.safetensors", "model.safetensors.index.json", "adapter_config.json", OTHERS):
        if (folder / name).exists() and name not in written:
            raise InputError(f"{folder} holds the {name} of another model. Give --out another folder.")


def _write_configs(part: dict[str, Any], folder: Path) -> None:
    for name in part["files"].keys() & _CONFIGS:
        (folder / name).write_text(part["files"][name], "utf-8")


def _write_adapter(part: dict[str, Any], state: dict[str, Any], folder: Path) -> str:
    tensors = {key: state[own] for key, own in part["keys"].items()}
    write_checked(folder / "adapter_model.safetensors", tensors)
    return f"a PEFT adapter. Checked: its {counted(len(tensors), 'tensor')} equal the run's."


def _write_model(part: dict[str, Any], state: dict[str, Any], folder: Path) -> str:
    prefix, name = part["prefix"], part["class"]
    own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    if part["own"] or (kind := _stock_class(name)) is None:
        untied = {key: value for key, value in own.items() if key not in part["tied"]}
        write_checked(folder / "model.safetensors", untied)
        return f"the weights for {name}.from_pretrained. Checked: its {len(untied)} tensors equal the run's."
    # A config may name kernels on the hub, and Lockstep never runs code that only a run folder names.
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "local_files_only": True}
    try:
        config = kind.config_class.from_pretrained(folder, **options)
        with torch.device("meta"):
            model = kind(config)
        model.load_state_dict(own, assign=True)
        model.tie_weights()
        model.save_pretrained(folder)  # the published layout of some models is not the one that they have in memory
        _write_configs(part, folder)
        loaded = kind.from_pretrained(folder, **options).state_dict()
    except (RuntimeError, ValueError, TypeError, ImportError) as error:
        raise InputError(f"transformers cannot build this run's {name}: {str(error).strip()}\n{_CHANGED}") from None
    if odd := [key for key in own | loaded if not _equal(own.get(key), loaded.get(key))]:
        raise InputError(f"{name}.from_pretrained would not give back {listed(odd, 3)}. {_CHANGED}")
    return f"a {name}. Checked: from_pretrained gives the run's {len(own)} tensors."


def _stock_class(name: str) -> Any:
    """None without transformers, or with a release that lacks the model."""
    try:
        import transformers
    except ImportError:
        return None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind = getattr(transformers, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None


def _equal(ours: Any, theirs: Any) -> bool:
    if ours is None or theirs is None:
        return False
    return not torch.is_tensor(ours) or torch.equal(ours, theirs.to(ours.dtype))

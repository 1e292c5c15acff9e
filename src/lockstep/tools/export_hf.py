"""Writes a run's Hugging Face models, or their PEFT adapters, as folders for `from_pretrained`.

Each folder is loaded as its user will load it, and the model that comes back is compared with the run's.
"""

import importlib.util
import json
import math
import re
import warnings
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep import pytree
from lockstep.checkpoint import pretrained
from lockstep.data import hashing
from lockstep.errors import InputError
from lockstep.job.differences import differences
from lockstep.run import codec, layout
from lockstep.run.reader import Run, read_header
from lockstep.text import counted, listed
from lockstep.tools.export_attributes import Changed
from lockstep.tools.weight_file import write_checked

OTHERS = "other_weights.safetensors"
BASE_CONFIG = "base_config.json"
_CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")
_CHANGED = "If the script changes the model's layers, change its config to match, or use --format safetensors."
_IN_SCRIPT = "Load `lockstep.Run(path).weights()` into the model in your script, and call its save_pretrained."
_RUN_AGAIN = " Running the training command once more would record the base, which makes the export smaller."
_IN_PEFT = "base_model.model."
# A config may name kernels on the hub, and Lockstep never runs code that only a run folder names.
_LOADING = {"attn_implementation": "eager", "experts_implementation": "eager", "local_files_only": True}
# These settings of a config do not change the outputs in eval mode.
_INCIDENTAL = re.compile(r"^_|drop|cache|checkpointing|architectures|dtype|version|label2id|id2label|problem_type")


def parts_of(run: Run) -> list[dict[str, Any]]:
    """Return what checkpoint/pretrained.py has recorded."""
    parts = read_header(run.path).get("pretrained")
    if parts is None:
        raise InputError(
            f"{run.location} has no record of the model's config. Run its training command once "
            "more, which trains no further if the run has finished, and then export it."
        )
    if not parts:
        raise InputError(
            f"The model of {run.location} has no transformers model or PEFT adapter in it. Use --format safetensors."
        )
    for part in parts:
        if "problem" in part:
            raise InputError(f"The model of {run.location} cannot be exported: {part['problem']}. {_IN_SCRIPT}")
    return parts


def write(parts: list[dict[str, Any]], state: dict[str, Any], changed: Changed, folder: Path) -> list[str]:
    """Write the parts, and return the lines to print. Several get a subfolder each, apart from a default adapter."""
    prefixes = tuple({part["prefix"] for part in parts})
    lines = []
    for part in parts:
        prefix = part["prefix"]
        siblings = [other for other in parts if other["prefix"] == prefix and other is not part]
        names = [prefix.removesuffix(".")] if len(prefixes) > 1 else []
        if siblings and part["adapter"] != "default":
            names.append(part["adapter"])
        inside = Path(*(re.sub(r"^\.|[^\w.-]", "_", name) for name in names))
        (folder / inside).mkdir(parents=True, exist_ok=True)
        _write_configs(part, folder / inside)
        weights = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        if siblings:
            part, weights = _without_siblings(part, weights, siblings)
        attributes = {
            f"{layer}.".removeprefix(prefix)[:-1]: values
            for layer, values in changed.items()
            if f"{layer}.".startswith(prefix)
        }
        line = (_write_adapter if "adapter" in part else _write_model)(part, weights, attributes, folder / inside)
        lines.append(f"{inside}/ has {line}" if names else f"It has {line}")
    others = {key: value for key, value in state.items() if not key.startswith(prefixes)}
    if others:
        write_checked(folder / OTHERS, others)
        lines.append(f"The rest of your module ({listed(list(others), 3)}) is in {OTHERS}.")
    return lines


def add_tokenizer(run: Run, folder: Path) -> list[str]:
    """Put the run's tokenizer beside the model, if the run has one. Return the lines to print."""
    path = run.path / layout.TOKENIZER
    if not path.is_file():
        return []
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not (folder / name).exists()]
            archive.extractall(folder, names)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged: {error}. Run the training command again, which writes it anew.") from None
    return [f"It has the tokenizer ({listed(names, 4)})."]


def _without_siblings(
    part: dict[str, Any], weights: dict[str, Any], siblings: list[dict[str, Any]]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return an adapter and its model's weights as they are when no other adapter is loaded."""
    prefix = part["prefix"]
    ours = [key.removeprefix(prefix) for key in part["keys"].values()]
    theirs = {key.removeprefix(prefix) for other in siblings for key in other["keys"].values()}.difference(ours)

    def unwrapped(name: str) -> str:
        """Return a tensor's name without the parts that PEFT's wrappers add.

        PEFT moves a layer into a wrapper, which is not there if only the others need it.
        """
        match = re.fullmatch(r"(.+)\.(?:base_layer|original_module)(\..+)?", name)
        is_theirs = match and not any(key.startswith(f"{match[1]}.") for key in ours)
        return match[1] + (match[2] or "") if match and is_theirs else name

    # A wrapper comes before the layer in it, so that layer takes its place.
    layers = {unwrapped(name): layer for name, layer in part.get("layers", {}).items()}
    return part | {"layers": layers}, {unwrapped(key): value for key, value in weights.items() if key not in theirs}


def check_no_leftovers(folder: Path, written: Collection[str]) -> None:
    """Refuse a folder whose files would be confused with the export's.

    A folder may hold a tokenizer or an earlier export, but nothing that `from_pretrained` might load instead.
    """
    for name in ("model.safetensors", "model.safetensors.index.json", "adapter_config.json", OTHERS):
        if (folder / name).exists() and name not in written:
            raise InputError(f"{folder} holds the {name} of another model. Give --out another folder.")


def _write_configs(part: dict[str, Any], folder: Path) -> None:
    for name in part["files"].keys() & _CONFIGS:
        (folder / name).write_text(part["files"][name], "utf-8")


def _write_model(part: dict[str, Any], weights: dict[str, Any], changed: Changed, folder: Path) -> str:
    name = part["class"]
    kind = None if part["own"] else _stock_class(name)
    if kind is None:
        _refuse_unchecked(changed)
        untied = {key: value for key, value in weights.items() if key not in part["tied"]}
        write_checked(folder / "model.safetensors", untied)
        return f"the weights for {name}.from_pretrained. Checked: its {len(untied)} tensors equal the run's."
    try:
        config = kind.config_class.from_pretrained(folder, **_LOADING)
        with torch.device("meta"):
            model = kind(config)
        model.load_state_dict(weights, assign=True)
        model.tie_weights()
        model.save_pretrained(folder)  # the published layout of some models is not the one that they have in memory
        _write_configs(part, folder)
        loaded = kind.from_pretrained(folder, **_LOADING)
    except (RuntimeError, ValueError, TypeError, ImportError) as error:
        raise InputError(f"transformers cannot build this run's {name}: {str(error).strip()}\n{_CHANGED}") from None
    different = _different_weights(weights, loaded)
    if different:
        raise InputError(f"{name}.from_pretrained would not give back {listed(different, 3)}. {_CHANGED}")
    _check_layers(part, changed, loaded)
    return f"a {name}. Checked: from_pretrained gives the run's {len(weights)} tensors."


def _write_adapter(part: dict[str, Any], weights: dict[str, Any], changed: Changed, folder: Path) -> str:
    """Write the adapter, with each tensor of the run's base model that loading the base does not give."""
    sources = {key: source.removeprefix(part["prefix"]) for key, source in part["keys"].items()}
    is_wrapped = any(key.startswith("base_model.") for key in weights)  # else transformers' add_adapter has made it

    def write_with(more: list[str]) -> None:
        keys = sources | {key if is_wrapped else _IN_PEFT + key: key for key in more}
        write_checked(folder / "adapter_model.safetensors", {key: weights[source] for key, source in keys.items()})

    def load() -> Any:
        loaded = _load_adapter(part, folder)
        return loaded if loaded is None or is_wrapped else loaded.get_base_model()

    write_with([])
    loaded = load()
    if loaded is None:
        _refuse_unchecked(changed)
        write_with(_unpacked(weights, leave_out=set(sources.values())))
        return (
            "a PEFT adapter with all of its base model's tensors, since that model cannot be loaded here to compare "
            f"with. Checked: they equal the run's.{'' if 'base' in part else _RUN_AGAIN}"
        )
    lacking = [key for key in _different_weights(weights, loaded) if key in weights]
    if lacking:
        del loaded  # two would need twice the memory
        write_with(lacking)
        loaded = load()
    different = _different_weights(weights, loaded)
    if different:
        raise InputError(f"The adapter on its base model would not give back {listed(different, 3)}. {_CHANGED}")
    _check_layers(part, changed, loaded)
    added = f", with what differs from its base model ({listed(lacking, 3)})" if lacking else ""
    checked = f"Checked: on {part['base']['from']}, it gives the run's {counted(len(weights), 'tensor')}."
    return f"a PEFT adapter{added}. {checked}{_write_base_config(part['base'], folder)}"


def _load_adapter(part: dict[str, Any], folder: Path) -> Any:
    """Return the adapter on its base, or None if the base or one of the libraries is not on this machine."""
    base = part.get("base")
    kind = _stock_class(base["class"]) if base else None
    settings = json.loads(part["files"]["adapter_config.json"])
    # With a megatron_config, PEFT imports a module that the config names.
    if not base or kind is None or importlib.util.find_spec("peft") is None or settings.get("megatron_config"):
        return None
    from peft import PeftModel

    with torch.random.fork_rng(devices=()), warnings.catch_warnings(action="ignore"):
        torch.default_generator.seed()  # a weight that the base's files lack must not get the run's draws by chance
        options = {"dtype": base["config"]["dtype"], "revision": settings.get("revision") or "main", **_LOADING}
        try:
            config = kind.config_class.from_dict(base["config"], **_LOADING)
            model = kind.from_pretrained(base["from"], config=config, ignore_mismatched_sizes=True, **options)
        except OSError:
            return None
        try:
            return PeftModel.from_pretrained(model, folder, part["adapter"], torch_device="cpu")
        except (RuntimeError, ValueError, TypeError, KeyError, ImportError) as error:
            raise InputError(f"PEFT cannot load this run's adapter: {str(error).strip()}\n{_CHANGED}") from None


def _unpacked(weights: dict[str, Any], leave_out: Collection[str]) -> list[str]:
    """Return the keys of the tensors, apart from those of quantized layers, which PEFT cannot load."""
    tensors = {key: value for key, value in weights.items() if torch.is_tensor(value) and key not in leave_out}
    packed = [key for key, value in tensors.items() if key.endswith("weight") and not value.is_floating_point()]
    return [key for key in tensors if not key.startswith(tuple(name.rpartition(".")[0] + "." for name in packed))]


def _write_base_config(base: dict[str, Any], folder: Path) -> str:
    """Write the changes to the config of an adapter's base model.

    An adapter has no place for what the script has changed in its base's config, so that gets a file.
    """
    kind = _stock_class(base["class"])
    trained = kind.config_class.from_dict(base["config"], **_LOADING).to_dict()
    published = kind.config_class.from_pretrained(base["from"], **_LOADING).to_dict()
    paths = [path.split() for path, *_ in differences(codec.plain(published), codec.plain(trained))]
    names = [".".join(path) for path in paths if not any(map(_INCIDENTAL.search, path))]
    if len(trained.get("id2label") or ()) != len(published.get("id2label") or ()):
        names.append("num_labels")
    if not names:
        return ""
    (folder / BASE_CONFIG).write_text(json.dumps(base["config"], indent=2), "utf-8")
    return (
        f" In this run the base had another {listed(names, 5)} than its published config has. "
        f"Load it that way, or with the folder's {BASE_CONFIG} as config=."
    )


def _different_weights(weights: dict[str, Any], loaded: nn.Module) -> list[str]:
    theirs = loaded.state_dict()
    return [key for key in weights | theirs if not _equal(weights.get(key), theirs.get(key))]


def _refuse_unchecked(changed: Changed) -> None:
    for layer, values in changed.items():
        for name in values:
            raise InputError(
                f"The run has changed {f'{layer}.{name}'.lstrip('.')}, which is no weight, so from_pretrained would "
                "not give it back. Make it a buffer, or use --format safetensors, whose description has its value."
            )


def _check_layers(part: dict[str, Any], changed: Changed, loaded: nn.Module) -> None:
    """Refuse a loaded model that has other layers than the run's, or other settings that show in its outputs."""
    layers = {pretrained.layer_name(name): layer for name, layer in loaded.named_modules()}
    described = pretrained.describe_layers(loaded)
    settings = []
    for layer, theirs in described.items():
        ours = part.get("layers", {}).get(layer, {}) | pretrained.describe_settings(changed.get(layer, {}))
        where = layer or "the model"
        for name in (name for name in ours if name in theirs and not _same_setting(ours[name], theirs[name])):
            if name == "$class":
                _refuse_difference(f"{where} is another kind of layer than its config gives")
            elif name == "$code":
                _refuse_difference(f"{where} runs the script's function {listed(ours[name], 3)}")
            elif isinstance(ours[name], dict) and "$sum" in ours[name]:
                _refuse_difference(f"{where} has another {name} than its config gives")
            else:
                settings.append((layer, name, ours[name]))
    # Many settings, such as a padding index or a rate of dropout, make no difference. Only the outputs can tell.
    outputs = _outputs(loaded) if settings else None
    for layer, name, value in settings:
        was = getattr(layers[layer], name)
        if isinstance(value, dict) and isinstance(was, dict):
            value = was | {key: value[key] for key in value.keys() & was.keys()}
        vars(layers[layer])[name] = tuple(value) if isinstance(value, list) else value
    if outputs is None:
        settings = [found for found in settings if not _INCIDENTAL.search(f"{found[0]}.{found[1]}".lstrip("."))]
    elif _outputs(loaded) == outputs:
        settings = []
    if settings:
        names = [f"{layer}.{name} is {value}".lstrip(".") for layer, name, value in settings]
        _refuse_difference(f"{listed(names, 3)}, but its config gives another value")


def _refuse_difference(text: str) -> None:
    raise InputError(f"from_pretrained would not give the trained model's outputs: in the run, {text}. {_CHANGED}")


def _same_setting(ours: Any, theirs: Any) -> bool:
    if all(isinstance(value, dict) and isinstance(value.get("$sum"), float) for value in (ours, theirs)):
        return math.isclose(ours["$sum"], theirs["$sum"], rel_tol=0.01)  # one of them may have been cast to bf16
    return not any(differences(ours, theirs, shared=True))  # a dict has an entry for each adapter


def _outputs(model: Any) -> list[str] | None:
    """Return hashes of the outputs for a made-up text or picture, or None if the model takes neither."""
    try:
        if model.main_input_name == "pixel_values":
            side = getattr(model.config, "image_size", 224)
            shape = (1, model.config.num_channels, *((side, side) if isinstance(side, int) else side))
            pixels = torch.randn(shape, generator=torch.Generator().manual_seed(0))
            inputs = {"pixel_values": pixels.to(model.dtype)}
        else:
            inputs = {name: rows[:1] for name, rows in model.dummy_inputs.items()}
        with torch.no_grad(), torch.random.fork_rng(devices=()):
            return [hashing.sha256([tensor]) for tensor in pytree.tensors_in(model.eval()(**inputs))] or None
    except Exception:
        return None


def _stock_class(name: str) -> Any:
    """Return transformers' class of this name, or None without transformers, or with a release that lacks the model."""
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

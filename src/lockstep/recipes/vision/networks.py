"""Build any torchvision or timm classifier by name, with a new head."""

import abc
import dataclasses
import difflib
import inspect
import re
import sys
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

import lockstep
from lockstep.recipes.vision import weight_files
from lockstep.recipes.vision.pooling import make_pooling_deterministic
from lockstep.recipes.vision.preprocessing import Preprocessing

_TIMM_PREFIXES = ("hf-hub:timm/", "hf_hub:timm/", "timm/")


class Architecture(abc.ABC):
    """What a name stands for. Finding one downloads nothing."""

    name: str

    @abc.abstractmethod
    def preprocessing(self) -> Preprocessing:
        """Return what its published weights expect."""

    @abc.abstractmethod
    def create(self, classes: int, size: int) -> nn.Module:
        """Return the model with random weights."""

    @abc.abstractmethod
    def pretrained(self, classes: int, size: int) -> nn.Module:
        """Return the model with its published weights, which are downloaded once, and a random head."""

    @abc.abstractmethod
    def head(self, model: nn.Module) -> list[str]:
        """Return the names of the modules that are not pretrained."""

    @abc.abstractmethod
    def adapt(self, weights: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
        """Bring published weights to this model's keys and image size."""

    def load(self, model: nn.Module, path: Path) -> nn.Module:
        """Load everything but the head from a file."""
        head = tuple(f"{name}." for name in self.head(model))
        wanted = {key: value for key, value in model.state_dict().items() if not key.startswith(head)}
        fitting = {}
        problems = []
        for index, weights in weight_files.read(path).items():
            if weight_files.mismatch(weights, wanted, head):
                weights = self.adapt(weights, model)
            problem = weight_files.mismatch(weights, wanted, head)
            if problem:
                problems.append((len(weights), problem))
            else:
                fitting[index] = weights
        if not fitting:
            raise lockstep.InputError(
                f"{path} does not hold weights for {self.name}: {max(problems)[1]}. "
                "Give the --model that it was saved from."
            )
        chosen = [index for index in weight_files.MODEL_KEYS if index in fitting][:1] or list(fitting)
        if len(chosen) > 1:
            raise lockstep.InputError(
                f"{path} holds several state dicts for {self.name}: {', '.join(chosen)}. "
                f"Save the one that you want, as in torch.save(torch.load(path){chosen[0]}, 'weights.pt')."
            )
        weights = fitting[chosen[0]]
        model.load_state_dict({key: weights[key] for key in wanted if key in weights}, strict=False)
        return model

    def is_head_one_layer(self, model: nn.Module) -> bool:
        return not any(list(model.get_submodule(name).children()) for name in self.head(model))

    def freeze_backbone(self, model: nn.Module, head_dropout: bool = True) -> None:
        """Freeze all but the head. The rest stays in eval mode, so that BatchNorm keeps its statistics too."""
        model.requires_grad_(False)
        for child in model.children():
            child.eval()
        for name in self.head(model):
            model.get_submodule(name).requires_grad_(True).train()
            holder = model.get_submodule(name.rpartition(".")[0])
            holder.training = True
            for neighbour in holder.children():
                if isinstance(neighbour, nn.Dropout):
                    neighbour.train(head_dropout)


def find(name: str) -> Architecture:
    """Return the architecture of this name.

    `resnet50` and `resnet50.IMAGENET1K_V1` are torchvision's; `resnet50.a1_in1k` and `timm/resnet50` are timm's.
    """
    family, _, tag = name.partition(".")
    names = torchvision.models.list_models(torchvision.models)
    if family.lower() in names:
        published = torchvision.models.get_model_weights(family).__members__
        if (tag.upper() or "DEFAULT") in published:
            return _Torchvision(family.lower(), published[tag.upper() or "DEFAULT"])
    import timm

    bare = next((name.removeprefix(prefix) for prefix in _TIMM_PREFIXES if name.startswith(prefix)), name)
    known = [*timm.list_models(), *timm.list_pretrained()]
    if bare in known:
        return _Timm(bare)
    nearest = difflib.get_close_matches(bare, list(dict.fromkeys([*names, *known])), n=3)
    fix = f"Did you mean {' or '.join(nearest)}?" if nearest else "Give a name such as resnet50 or resnet18.a1_in1k."
    raise lockstep.InputError(f"Neither torchvision nor timm has a model named {name!r}. {fix}")


def check_size(model: nn.Module, name: str, size: int) -> None:
    """Try one picture now: a failure inside the first step would not name the flag."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, size, size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise size_error(name, size, error) from None
    for module, training in modes.items():
        module.training = training


def size_error(name: str, size: int, error: Exception) -> lockstep.InputError:
    cause = str(error).partition("\n")[0]
    return lockstep.InputError(f"{name} cannot take pictures of {size} pixels ({cause}). Give another --image-size.")


class _Torchvision(Architecture):
    def __init__(self, name: str, weights: Any) -> None:
        self.name = name
        self.weights = weights
        self.is_vgg = name.startswith("vgg")

    def preprocessing(self) -> Preprocessing:
        preset = self.weights.transforms()
        size = preset.crop_size[0]
        crop = None if self.is_vgg else min(size / preset.resize_size[0], 1.0)
        return Preprocessing(size, crop, preset.interpolation.value, tuple(preset.mean), tuple(preset.std))

    def create(self, classes: int, size: int) -> nn.Module:
        options: dict[str, Any] = {}
        if self.name in ("googlenet", "inception_v3"):
            options = {"aux_logits": False, "transform_input": True, "init_weights": True}
        elif self.name.startswith("vit_"):
            options = {"image_size": size}
        elif self.name.startswith("maxvit"):
            options = {"input_size": (size, size)}
        try:
            model = (
                self._vgg(classes)
                if self.is_vgg
                else torchvision.models.get_model(self.name, num_classes=classes, **options)
            )
        except (AssertionError, ValueError) as error:
            raise size_error(self.name, size, error) from None
        return make_pooling_deterministic(model)

    def _vgg(self, classes: int) -> nn.Module:
        with torch.device("meta"):  # Its own head has 120 million weights that need not be initialised.
            model = torchvision.models.get_model(self.name, init_weights=False)
        model.classifier = nn.Sequential(
            *(nn.Linear(25088, 4096), nn.ReLU(inplace=True), nn.Dropout(0.7)),
            *(nn.Linear(4096, 2048), nn.ReLU(inplace=True), nn.Dropout(0.7)),
            nn.Linear(2048, classes),
        )
        for layer in model.features.to_empty(device="cpu"):
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
            elif isinstance(layer, nn.BatchNorm2d):
                layer.reset_parameters()
        return model

    def pretrained(self, classes: int, size: int) -> nn.Module:
        # torch's own folder, so that weights fetched by torchvision are found. The name ends in the checksum.
        path = Path(torch.hub.get_dir(), "checkpoints", self.weights.url.rpartition("/")[2])
        digits = re.search(r"[-_]([0-9a-f]{8,})\.\w+$", path.name)
        try:
            lockstep.datasets.download(self.weights.url, path, checksum=f"sha256:{digits[1] if digits else ''}")
        except lockstep.InputError as error:
            raise lockstep.InputError(f"{error}\nOr give that file as --weights, or use --no-pretrained.") from None
        return self.load(self.create(classes, size), path)

    def head(self, model: nn.Module) -> list[str]:
        if self.is_vgg:
            return ["classifier"]
        return [name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)][-1:]

    def adapt(self, weights: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
        if self.name.startswith("densenet"):  # Its published files are older than the ban on dots in module names.
            return {re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2.", key): t for key, t in weights.items()}
        if self.name.startswith("vit_") and "encoder.pos_embedding" in weights:
            resize = torchvision.models.vision_transformer.interpolate_embeddings
            return resize(model.image_size, model.patch_size, weights)
        return {key: value for key, value in weights.items() if not key.startswith(("AuxLogits.", "aux1.", "aux2."))}


class _Timm(Architecture):
    def __init__(self, name: str) -> None:
        import timm

        self.name = name
        self.published = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()

    def preprocessing(self) -> Preprocessing:
        given = self.published
        crop = None if given.crop_mode == "squash" else min(given.crop_pct or 0.875, 1.0)
        return Preprocessing(given.input_size[-1], crop, given.interpolation, tuple(given.mean), tuple(given.std))

    def create(self, classes: int, size: int, **options: Any) -> nn.Module:
        import timm

        if self.published.fixed_input_size and self.published.input_size[1:] != (size, size):
            options["img_size"] = size
        try:
            return make_pooling_deterministic(timm.create_model(self.name, num_classes=classes, **options))
        except (AssertionError, ValueError, TypeError) as error:
            if "img_size" not in options:
                raise
            raise size_error(self.name, size, error) from None

    def pretrained(self, classes: int, size: int) -> nn.Module:
        if not self.published.has_weights:
            raise lockstep.InputError(f"timm has no weights for {self.name}. Give --weights, or use --no-pretrained.")
        try:
            # timm keeps the published head if its class count is the one asked for.
            overlay = {"num_classes": classes + 1} if classes == self.published.num_classes else None
            return self.create(classes, size, pretrained=True, pretrained_cfg_overlay=overlay)
        except lockstep.InputError:
            raise
        except Exception as error:  # The hub's client has many kinds of failure, and they change.
            hub = self.published.hf_hub_id
            source = f"model.safetensors from https://huggingface.co/{hub}" if hub else self.published.url
            cause = str(error).strip().partition("\n")[0]
            raise lockstep.InputError(
                f"Could not get the weights of {self.name} ({cause}).\n"
                f"On a machine with a network, fetch {source} and give it as --weights. Or use --no-pretrained."
            ) from None

    def head(self, model: Any) -> list[str]:
        # These are the layers that timm itself replaces. get_classifier may hold pretrained ones too.
        listed = self.published.classifier or ()
        names = {listed} if isinstance(listed, str) else set(listed)
        known = [name for name, _ in model.named_modules() if name in names]
        if known:
            return known
        found = model.get_classifier()
        heads = found if isinstance(found, tuple) else (found,)
        return [name for name, module in model.named_modules() if any(module is head for head in heads)]

    def adapt(self, weights: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
        convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
        if convert is None or len(inspect.signature(convert).parameters) < 2:
            return weights
        try:
            return convert(dict(weights), model)
        except Exception:  # It is another model's file, which the caller reports.
            return weights


def choose_preprocessing(architecture: Architecture, has_weights: bool, size: int | None, resize: str) -> Preprocessing:
    chosen = architecture.preprocessing()
    crops = {"auto": chosen.crop if has_weights else None, "stretch": None, "crop": chosen.crop or 1.0}
    return dataclasses.replace(chosen, size=size or chosen.size, crop=crops[resize])

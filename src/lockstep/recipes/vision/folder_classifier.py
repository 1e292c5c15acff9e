"""Train any named network on a folder of images. `finetune` and `classify` differ only in their defaults."""

import hashlib
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import lockstep
from lockstep.recipes.vision.checks import require
from lockstep.recipes.vision.classifier import Classifier, Split
from lockstep.recipes.vision.preprocessing import Preprocessing

_NEW_SPLIT = (
    "When a folder changes, its validation split changes too and takes in images that the run trained on, which "
    "inflates the score. A val/ folder avoids that."
)


@dataclass
class FolderClassifier(Classifier):
    data: Path | None = None
    """A folder with class folders, or with images and a table of labels, or with train/, val/ and test/ of those."""
    model: str = "resnet18"
    """Any torchvision or timm name, such as resnet50 or resnet18.a1_in1k."""
    pretrained: bool = False
    """Start from the model's published weights."""
    weights: Path | None = None
    """Start from this safetensors file or state dict instead, and download nothing. The head is new."""
    freeze_backbone: bool = False
    """Train only the new head."""
    image_size: int | None = None
    """The side of the square that pictures are resized to. Unset, the model's own."""
    resize: Literal["auto", "stretch", "crop"] = "auto"
    """Stretch the whole picture, or crop its centre. auto follows the weights, and stretches without any."""
    augment: bool = False
    """Give each training sample a random zoom and flip."""
    balance_classes: bool = False
    """Weight the training loss so that every class counts equally."""
    optimizer: Literal["sgd", "adam", "adamw"] = "adam"
    """Which optimizer."""
    momentum: float = 0.9
    """SGD's momentum."""
    weight_decay: float = 1e-5
    """The L2 penalty, or adamw's decay."""
    val_fraction: float = 0.2
    """The share of each class held out when there is no validation folder."""
    skip_bad_files: bool = False
    """Name the files that cannot be read and go on without them."""
    on_device: bool | None = None
    """Hold the pictures on the GPU, or stream them to it. Unset, they are held if they fit. The bits are equal."""
    schedule: Literal["constant", "cosine", "step", "onecycle", "plateau"] = "constant"
    """How the learning rate changes: along a cosine to 0, to a tenth at each third of the run, up to --lr and
    down again, or to a tenth when the validation loss stops falling."""

    may_change = ("skip_bad_files", "on_device")

    def config_defaults(self) -> Mapping[str, Any]:
        if self.schedule in ("cosine", "step", "onecycle"):
            return {**self.defaults, "scheduler_interval": "step"}
        return self.defaults

    def build(self, config: lockstep.Config) -> "lockstep.Trainer":
        self._check()
        from lockstep.recipes.vision import networks, schedules, training, transforms

        has_weights = self.pretrained or self.weights is not None
        preprocessing = networks.choose_preprocessing(
            networks.find(self.model), has_weights, self.image_size, self.resize
        )
        notes: list[str] = []
        data = self._read(self.data, preprocessing, skip_bad_files=self.skip_bad_files, say=notes.append)
        train, lr = data["train"], self.learning_rate(config)
        weights = [training.balancing_weights(train.labels)] if self.balance_classes else []
        prepare = transforms.Prepare(preprocessing, transforms.zoom_and_flip if self.augment else None)
        info: dict[str, Any] = {
            "model": self.model,
            "classes": list(train.classes),
            "preprocessing": preprocessing.to_dict(),
        }
        if "val" in data:
            info |= {"val_fingerprint": data["val"].fingerprint, "val_names": _names_digest(data["val"])}

        parent = _run_of(str(config.branch_from)) if config.branch_from else None
        if (source := parent or config.init_from or self.weights) and not _resumes(config):
            held_out, takes_head = "val" in data and data["val"].held_out, bool(config.init_from and not parent)
            notes += _compare_with_source(Path(source), info, takes_head=takes_head, held_out=held_out)
            if parent and _info_of(parent).get("classes", info["classes"]) != info["classes"]:
                notes.append(f"Warning: {parent} was trained on other classes, and the head goes on in their order.")
        if self.freeze_backbone and not (has_weights or config.init_from):
            notes.append("Warning: --freeze-backbone freezes random weights. Add --pretrained or --weights.")
        if self.optimizer != "sgd" and self.momentum != type(self).momentum:
            notes.append(f"Warning: {self.optimizer} does not use --momentum. Add --optimizer sgd, or leave it out.")
        if self.schedule == "plateau" and "val" not in data:
            raise lockstep.InputError("--schedule plateau needs validation images. Give --val-fraction above 0.")
        scheduler = partial(schedules.create, self.schedule, total=schedules.length(config, len(train)))

        def make(replaced: bool) -> "lockstep.Trainer":
            return lockstep.Trainer(
                config,
                recipe=self,
                model=lambda: self._initial_model(len(train.classes), preprocessing.size, replaced),
                optimizer=lambda model: training.optimizer(model, self.optimizer, lr, self.momentum, self.weight_decay),
                scheduler=None if self.schedule == "constant" else scheduler,
                step=training.step,
                train=train.tensors(*weights, transform=prepare, on_device=self.on_device),
                val=self.keep_held_out(data, preprocessing, self.on_device),
                info=info,
            )

        trainer = make(replaced=bool(config.init_from or parent) or _resumes(config))
        if has_weights and trainer.step == 0 and trainer.config.run_dir != config.run_dir:
            # `lockstep verify` replays from step 0 in another folder, whatever checkpoints this one has.
            del trainer
            trainer = make(replaced=bool(config.init_from))
        sizes = ", ".join(f"{len(images):,} {split}" for split, images in data.items())
        for note in (*notes, f"{len(train.classes)} classes; {sizes} images at {preprocessing.size} pixels"):
            trainer.print(note)
        return trainer

    def learning_rate(self, config: lockstep.Config) -> float:
        return self.lr

    def network(self, classes: int, preprocessing: Preprocessing) -> Any:
        from lockstep.recipes.vision import networks

        return networks.find(self.model).create(classes, preprocessing.size)

    def images(self, run: lockstep.Run, data: Path | None, split: Split | None, **options: Any) -> "tuple[str, Any]":
        if data is None and not Path(self.data or "").is_dir():
            raise lockstep.InputError(f"The run's images are no longer at {self.data}. Give --data FOLDER --split val.")
        own = data is None or data.resolve() == Path(self.data or "").resolve()
        options["skip_bad_files"] = options["skip_bad_files"] or (own and self.skip_bad_files)
        only = split or ("val" if data is None and "val_fingerprint" in run.info else "auto")
        read = partial(self._read, data or self.data, Preprocessing.of(run), classes=run.info["classes"])
        found = read(only=only, **options)
        if not own and "all" in found:  # It may be the run's own folder, moved.
            with suppress(lockstep.InputError):
                held = read(only="val", **options | {"say": lambda note: None})["val"]
                own = held.fingerprint == run.info.get("val_fingerprint")
        if own and "all" in found:
            note = "These include the images that the run trained on."
            options["say"](f"{note} --split val takes only the others." if "val_fingerprint" in run.info else note)
        if "val" in found and run.info.get("val_fingerprint") not in (None, found["val"].fingerprint):
            if found["val"].held_out:
                options["say"](f"Warning: These are not the run's val images. {_NEW_SPLIT}")
            elif own:
                options["say"]("Warning: The folder has changed, and these are not the run's val images.")
        return found.popitem()

    def _check(self) -> None:
        if self.data is None:
            raise lockstep.InputError("No images were given. Add --data FOLDER, with one folder in it for each class.")
        require(self, "above 0", "lr", "image_size")
        require(self, "0 or more", "weight_decay")
        require(self, "from 0 up to 1", "momentum", "val_fraction")

    def _read(self, root: Any, preprocessing: Preprocessing, **options: Any) -> "dict[str, lockstep.datasets.Images]":
        return lockstep.datasets.image_folder(root, **preprocessing.resize, val_fraction=self.val_fraction, **options)

    def _initial_model(self, classes: int, size: int, replaced: bool) -> Any:
        from lockstep.recipes.vision import networks

        architecture = networks.find(self.model)
        if replaced:  # The trainer replaces every weight, so none need be fetched.
            model = architecture.create(classes, size)
        elif self.weights is not None:
            model = architecture.load(architecture.create(classes, size), Path(self.weights))
        else:
            model = architecture.pretrained(classes, size) if self.pretrained else architecture.create(classes, size)
        if self.image_size is not None:
            networks.check_size(model, self.model, size)
        if self.freeze_backbone:
            architecture.freeze_backbone(model)
        return model


def _names_digest(images: "lockstep.datasets.Images") -> str:
    """Unlike the fingerprint, this does not follow the size that the pictures are read at."""
    paths = [images.path(index) for index in range(0, len(images), 1 + len(images) // 1000)]
    names = [unicodedata.normalize("NFC", path.name) for path in paths if path]
    return hashlib.sha256(ascii([len(images), names]).encode()).hexdigest()[:32]


def _run_of(checkpoint: str) -> Path:
    """The run folder that a `branch_from` names."""
    is_run = Path(checkpoint, "run.json").exists()
    return Path(checkpoint if is_run else re.sub(r"(@|/checkpoints/step-)\d+/?$", "", checkpoint))


def _info_of(source: Path) -> dict[str, Any]:
    """That of the run which this is, or whose weight file or checkpoint it is."""
    folder = source.parent if source.name in ("model.safetensors", "best.safetensors", "ema.safetensors") else source
    try:
        return lockstep.Run(folder.parent.parent if folder.parent.name == "checkpoints" else folder).info
    except lockstep.InputError:
        return {}


def _compare_with_source(source: Path, info: dict[str, Any], takes_head: bool, held_out: bool) -> list[str]:
    """The head's rows stand for the earlier run's classes."""
    earlier = _info_of(source)
    if takes_head and earlier.get("classes", info["classes"]) != info["classes"]:
        raise lockstep.InputError(
            f"{source} was trained on other classes. To keep all of it but the head, "
            f"give --weights {source / 'model.safetensors' if source.is_dir() else source} in place of --init-from."
        )
    before, now = earlier.get("preprocessing", {}), info["preprocessing"]
    warnings = [
        f"Warning: {source} was trained with {name} {before[name]}, and this run has {now[name]}. See {flag}."
        for name, flag in (("size", "--image-size"), ("crop", "--resize"))
        if before.get(name, now[name]) != now[name]
    ]
    related = set(earlier.get("classes", ())) & set(info["classes"])
    if held_out and related and earlier.get("val_names") != info["val_names"]:
        warnings.append(f"Warning: The val images are not those of {source}. {_NEW_SPLIT}")
    return warnings


def _resumes(config: lockstep.Config) -> bool:
    try:
        return not config.fresh and bool(lockstep.Run(config.run_dir).checkpoints())
    except lockstep.InputError:
        return False

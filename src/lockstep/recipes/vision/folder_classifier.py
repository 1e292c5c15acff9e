"""Train any named network on a folder of images. `finetune` and `classify` differ only in their defaults."""

import math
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

# A rate that a pretrained transformer can bear leaves a new last layer near chance for many epochs.
_HEAD_LR_SCALE = 50.0


@dataclass
class FolderClassifier(Classifier):
    data: Path | None = None
    """A folder with class folders, or with images and a table of labels, or with train/, val/ and test/ of those."""
    lr: float | None = None  # type: ignore[assignment]
    """The learning rate. Unset, it is 1e-3, or 1e-4 x sqrt(batch_size / 32) for Adam on pretrained weights."""
    head_lr_scale: float | None = None
    """The last layer's rate, as a multiple of --lr. Unset: 50 if it alone is new and Adam has no --lr, else 1."""
    model: str = "resnet18"
    """Any torchvision or timm name, such as resnet50 or resnet18.a1_in1k."""
    pretrained: bool = False
    """Start from the model's published weights."""
    weights: Path | None = None
    """Start from this safetensors file or state dict instead, and download nothing. The head is new."""
    freeze_backbone: bool = False
    """Train only the new head."""
    head_dropout: bool = True
    """With --freeze-backbone, whether the dropout in front of the head belongs to it, and so stays on."""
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
    """About this share of the pictures is held out when the data has no validation split."""
    split_by: Literal["content", "position"] = "content"
    """What holds a picture out. By position the share is exact, but a change to the folder moves other pictures."""
    layout: Literal["auto", "plain"] = "auto"
    """plain takes the class folders, or a table's labels, as they stand, and asks about nothing beside them."""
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
        from lockstep.recipes.vision import networks, provenance, schedules, training, transforms

        architecture = networks.find(self.model)
        preprocessing = networks.choose_preprocessing(architecture, self.has_weights, self.image_size, self.resize)
        notes: list[str] = []
        data = self._read(self.data, preprocessing, skip_bad_files=self.skip_bad_files, say=notes.append)
        train = data["train"]
        weights = [training.balancing_weights(train.labels)] if self.balance_classes else []
        prepare = transforms.Prepare(preprocessing, transforms.zoom_and_flip if self.augment else None)
        info: dict[str, Any] = {
            "model": self.model,
            "classes": list(train.classes),
            "preprocessing": preprocessing.to_dict(),
        }
        if "val" in data:
            info |= {"val_fingerprint": data["val"].fingerprint, "val_names": provenance.names_digest(data["val"])}

        resumes = _resumes(config)
        parent = provenance.run_of(str(config.branch_from)) if config.branch_from else None
        source = config.run_dir if resumes else parent or config.init_from or self.weights
        earlier = provenance.info_of(Path(source)) if source else {}
        if self.split_by == "content":
            info |= provenance.record(train, earlier)
        if not resumes:
            self._check_new_run(config)
        if source and not resumes:
            notes += _compare_with_source(Path(source), earlier, info, takes_head=bool(parent or config.init_from))
            provenance.check_unseen(data, Path(source), earlier)
        if self.schedule == "plateau" and "val" not in data:
            raise lockstep.InputError("--schedule plateau needs validation images. Give --val-fraction above 0.")
        scheduler = partial(schedules.create, self.schedule, total=schedules.length(config, len(train)))

        def optimizer(model: Any) -> Any:
            scale = self._head_lr_scale(config, architecture.is_head_one_layer(model))
            head = [model.get_submodule(name) for name in architecture.head(model)]
            lr = self.learning_rate(config)
            return training.optimizer(model, self.optimizer, lr, self.momentum, self.weight_decay, head, scale)

        def make(replaced: bool) -> "lockstep.Trainer":
            return lockstep.Trainer(
                config,
                recipe=self,
                model=lambda: self._initial_model(len(train.classes), preprocessing.size, replaced),
                optimizer=optimizer,
                scheduler=None if self.schedule == "constant" else scheduler,
                step=training.step,
                train=train.tensors(*weights, transform=prepare, on_device=self.on_device),
                val=self.keep_held_out(data, preprocessing, self.on_device),
                info=info,
            )

        trainer = make(replaced=bool(config.init_from or parent) or resumes)
        if self.has_weights and trainer.step == 0 and trainer.config.run_dir != config.run_dir:
            # `lockstep verify` replays from step 0 in another folder, whatever checkpoints this one has.
            del trainer
            trainer = make(replaced=bool(config.init_from))
        sizes = ", ".join(f"{len(images):,} {split}" for split, images in data.items())
        for note in (*notes, f"{len(train.classes)} classes; {sizes} images at {preprocessing.size} pixels"):
            trainer.print(note)
        return trainer

    @property
    def has_weights(self) -> bool:
        return self.pretrained or self.weights is not None

    def learning_rate(self, config: lockstep.Config) -> float:
        is_fine_tuning = self.has_weights and self.optimizer != "sgd"
        return self.lr or (fine_tuning_rate(config) if is_fine_tuning else 1e-3)

    def _head_lr_scale(self, config: lockstep.Config, is_one_layer: bool) -> float:
        """Return the factor on the head's learning rate.

        A head with hidden layers, such as VGG's, has enough weights to move quickly at the common rate.
        """
        is_new = self.has_weights and not config.init_from
        is_faster = is_new and is_one_layer and self.lr is None and self.optimizer != "sgd"
        return self.head_lr_scale or (_HEAD_LR_SCALE if is_faster else 1.0)

    def network(self, classes: int, preprocessing: Preprocessing) -> Any:
        from lockstep.recipes.vision import networks

        return networks.find(self.model).create(classes, preprocessing.size)

    def images(self, run: lockstep.Run, data: Path | None, split: Split | None, **options: Any) -> "tuple[str, Any]":
        if data is None and not Path(self.data or "").is_dir():
            raise lockstep.InputError(f"The run's images are no longer at {self.data}. Give --data FOLDER --split val.")
        from lockstep.recipes.vision import provenance

        is_own = data is None or data.resolve() == Path(self.data or "").resolve()
        options["skip_bad_files"] = options["skip_bad_files"] or (is_own and self.skip_bad_files)
        only = split or ("val" if data is None and "val_fingerprint" in run.info else "auto")
        read = partial(self._read, data or self.data, Preprocessing.of(run), classes=run.info["classes"])
        name, images = read(only=only, **options).popitem()
        if name == "train":
            return name, images

        everything = "To score the training images, give --split train."
        seen = provenance.were_trained_on(images, run.info)
        if seen.all():
            raise lockstep.InputError(
                f"{run.location} trained on all these images. Give others with --data. {everything}"
            )
        if seen.any():
            options["say"](f"Leaving out {seen.sum():,} of the images, which the run trained on. {everything}")
            return name, images.where(~seen)
        if provenance.TRAINED_ON in run.info:
            return name, images

        # A run that was split by position has no record of its pictures, so only its very own split is safe.
        fingerprint = run.info.get("val_fingerprint")
        if name == "all" and not is_own:  # It may be the run's own folder, moved.
            with suppress(lockstep.InputError):
                is_own = read(only="val", **options | {"say": lambda note: None})["val"].fingerprint == fingerprint
        if name == "all" and is_own:
            fix = "Give --split val." if fingerprint else "Give others with --data."
            raise lockstep.InputError(f"These include the images that {run.location} trained on. {fix} {everything}")
        if images.held_out and images.fingerprint != fingerprint:
            raise lockstep.InputError(
                f"The folder has changed, and {run.location} was split by position, so it has trained on some of "
                "today's val images. Put the folder back as it was, or give a folder of new pictures with --data."
            )
        return name, images

    def _check(self) -> None:
        if self.data is None:
            raise lockstep.InputError("No images were given. Add --data FOLDER, with one folder in it for each class.")
        require(self, "above 0", "lr", "head_lr_scale", "image_size")
        require(self, "0 or more", "weight_decay")
        require(self, "from 0 up to 1", "momentum", "val_fraction")

    def _check_new_run(self, config: lockstep.Config) -> None:
        if self.freeze_backbone and not (self.has_weights or config.init_from or config.branch_from):
            raise lockstep.InputError("--freeze-backbone would freeze random weights. Add --pretrained or --weights.")
        if self.optimizer != "sgd" and self.momentum != type(self).momentum:
            raise lockstep.InputError(
                f"{self.optimizer} does not use --momentum. Add --optimizer sgd, or leave it out."
            )

    def _read(self, root: Any, preprocessing: Preprocessing, **options: Any) -> "dict[str, lockstep.datasets.Images]":
        options |= {"val_fraction": self.val_fraction, "split_by": self.split_by, "layout": self.layout}
        return lockstep.datasets.image_folder(root, **preprocessing.resize, **options)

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
            architecture.freeze_backbone(model, self.head_dropout)
        return model


def fine_tuning_rate(config: lockstep.Config) -> float:
    # It follows the batch and not the process count, so a resized job keeps its bits.
    return 1e-4 * math.sqrt(config.batch_size / 32)


def _compare_with_source(source: Path, earlier: dict[str, Any], info: dict[str, Any], takes_head: bool) -> list[str]:
    """Compare this run with the one that it starts from. Return notes on what the user may well have meant.

    The head's rows stand for the earlier run's classes.
    """
    if takes_head and earlier.get("classes", info["classes"]) != info["classes"]:
        raise lockstep.InputError(
            f"{source} was trained on other classes. To keep all of it but the head, give --weights "
            f"{source / 'model.safetensors' if source.is_dir() else source} in place of --init-from or --branch-from."
        )
    before = earlier.get("preprocessing", {})
    now = info["preprocessing"]
    return [
        f"{source} was trained with {name} {before[name]}, and this run has {now[name]}. See {flag}."
        for name, flag in (("size", "--image-size"), ("crop", "--resize"))
        if before.get(name, now[name]) != now[name]
    ]


def _resumes(config: lockstep.Config) -> bool:
    try:
        return not config.fresh and bool(lockstep.Run(config.run_dir).saved_steps())
    except lockstep.InputError:
        return False

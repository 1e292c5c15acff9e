"""afford-motion's checkpoints: the settings that one implies, its normalisation, and its weights under our names."""

import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep import InputError
from lockstep.recipes.motion import statistics, text
from lockstep.recipes.motion.blueprint import Blueprint
from lockstep.recipes.motion.layouts import Layout
from lockstep.recipes.motion.representations import WIDTHS
from lockstep.recipes.motion.scene_network import FEATURES
from lockstep.recipes.motion.settings import Settings
from lockstep.recipes.motion.skeleton import MAP_JOINTS

Weights = dict[str, Tensor]
Rules = list[tuple[str, str | Callable[[re.Match[str]], str]]]

CLIP = "openai/clip-vit-base-patch32"
_SCENE_NETWORK = "POINTTRANS_C_N8192_E300/model.pth"
_TIME = "timestep_embedder.time_embed.0.weight"
_POINT_IN = "contact_model.encoder_adapter.weight"
_MOTION_IN = "motion_adapter.weight"
_MAP = len(MAP_JOINTS)

# Each list is applied in order. Their separate key and value layers are joined afterwards.
_BLOCK: Rules = [
    (r"\.linear1\.", ".before.0."),
    (r"\.bn1\.", ".before.1."),
    (r"\.bn2\.", ".after.0."),
    (r"\.linear3\.", ".after.1."),
    (r"\.bn3\.", ".norm."),
    (r"transformer2\.linear_q", "query"),
    (r"transformer2\.linear_([kv])", r"\1_proj"),
    (r"transformer2\.linear_p\.([013])", lambda found: f"position.{'013'.index(found[1])}"),
    (r"transformer2\.linear_w\.([0235])", lambda found: f"weigh.{'0235'.index(found[1])}"),
]
_FIRST: Rules = [(r"(enc\d\.0)\.linear", r"\1.0"), (r"(enc\d\.0)\.bn", r"\1.1"), (r"enc1\.0", "first")]
_MAP_RULES: Rules = [
    (r"^contact_model\.", ""),
    (r"timestep_embedder\.time_embed", "time_in.0.layers"),
    ("time_embedding_adapter", "time_in.1"),
    ("language_adapter", "text_in"),
    ("encoder_adapter", "point_in"),
    ("decoder_adapter", "point_query"),
    ("contact_layer", "out"),
    ("encoder_cross_attn", "encode"),
    ("decoder_cross_attn", "decode"),
    ("encoder_self_attn", "process"),
    (r"0\.module\.(q_)?norm", "norm"),
    (r"0\.module\.kv_norm", "source_norm"),
    (r"0\.module\.attention\.", ""),
    ("q_proj", "query"),
    ("o_proj", "out"),
    (r"1\.module\.", "feed_forward."),
]
_MOTION_RULES: Rules = [
    (r"timestep_embedder\.time_embed", "time_in.layers"),
    ("language_adapter", "text_in"),
    ("contact_adapter", "map_in"),
    ("motion_adapter", "motion_in"),
    ("motion_layer", "out"),
    (r"self_attn_layer\.(layers\.\d)\.", r"\1/"),  # the slash hides its linear1 from the blocks' rules
    ("contact_encoder", "map_encoder"),
    *_FIRST,
    (r"enc(\d)\.0", lambda found: f"layers.{2 * int(found[1]) - 3}.layers"),
    (r"enc(\d)\.1", lambda found: f"layers.{2 * int(found[1]) - 2}"),
    *_BLOCK,
    ("/", "."),
]
_SCENE_RULES: Rules = [
    *_FIRST,
    (r"enc(\d)\.0", lambda found: f"down.{int(found[1]) - 2}.layers"),
    (r"enc(\d)\.(\d)", lambda found: f"encoders.{int(found[1]) - 1}.{int(found[2]) - 1}"),
    (r"dec(\d)\.0\.linear1", lambda found: f"up.{int(found[1]) - 1}.own"),
    (r"dec(\d)\.0\.linear2", lambda found: f"up.{int(found[1]) - 1}.coarse"),
    (r"dec(\d)\.1", lambda found: f"decoders.{int(found[1]) - 1}"),
    *_BLOCK,
]


def is_checkpoint(path: Path) -> bool:
    try:
        return _TIME in _read(path)
    except InputError:
        return False


def settings_for(recipe: Settings) -> Settings:
    """Fill in what a recipe with `weights` has left unset, as in the published run of that shape."""
    assert recipe.weights
    path = recipe.weights
    weights = _read(recipe.weights)
    if _TIME not in weights or not {_POINT_IN, _MOTION_IN} & weights.keys() or "kv_mappling_layers.0.0.bias" in weights:
        raise InputError(
            f"{path} is not a checkpoint of afford-motion's Perceiver or trans_enc model. Give one of its "
            "ckpt/model*.pt files. For Lockstep's own weights, use --init-from."
        )
    stage = "map" if _POINT_IN in weights else "motion"
    if (recipe.stage, recipe.size) != (stage, "full"):
        raise InputError(f"{path} holds a full-size {stage} model. Give --stage {stage} --size full.")
    implied: dict[str, Any] = {}
    if stage == "motion":
        implied["representation"] = "h3d" if weights[_MOTION_IN].shape[1] == WIDTHS["h3d"] else "pos"
        implied["time_width"] = weights[_TIME].shape[1]
        implied["timesteps"] = 500 if implied["time_width"] == 128 else 1000
        implied["drop_by"] = "mask" if implied["time_width"] == 128 else "erase"
    elif _has_features(weights):
        implied["scene_network"] = _beside(recipe.folders[0]) / _SCENE_NETWORK
    if _is_of_humanml3d(weights, recipe.mean_std):
        implied["text_tokens"] = 20
    values = {name: value for name, value in implied.items() if getattr(recipe, name) is None}
    encoder = CLIP if recipe.text_encoder == type(recipe).text_encoder else recipe.text_encoder
    return dataclasses.replace(recipe, text_encoder=encoder, **values)


class Checkpoint:
    """`settings.weights` with the mean and std that it was trained with, for a model that has Y up."""

    def __init__(self, settings: Settings, blueprint: Blueprint, layout: Layout) -> None:
        assert settings.weights
        self.path = settings.weights
        self._blueprint = blueprint
        theirs = _read(settings.weights)
        if not text.is_clip(settings.text_encoder):
            raise InputError(f"{self.path} reads CLIP's vectors. Give --text-encoder {CLIP}, or a copy of it.")
        self._weights = _renamed(theirs, _MAP_RULES if settings.stage == "map" else _MOTION_RULES)
        self._is_h3d = _is_of_humanml3d(theirs, settings.mean_std)
        self._source, self._mean, self._std = self._statistics(settings, layout)
        if blueprint.stage == "map":
            # They give each point's xyz last, and we give it straight after the map.
            point_in = self._weights["point_in.weight"]
            self._weights["point_in.weight"] = torch.cat([point_in[:, :_MAP], point_in[:, _MAP:].roll(3, 1)], 1)
        if not self._is_h3d:
            self._turn()

    def load_into(self, model: Any) -> None:
        """Load afford-motion's weights into the model.

        The text's normaliser is left as it is made, since they use CLIP's vectors unscaled.
        """
        _load(model.network, self._weights, self.path)
        model.scale.set(self._mean, self._std)

    def describe(self) -> str:
        blueprint = self._blueprint
        return (
            f"Starting from afford-motion's {self.path}, normalised by {self._source}, with {blueprint.timesteps} "
            f"timesteps and {blueprint.text_tokens or 32} tokens of {blueprint.text_encoder}."
        )

    def _statistics(self, settings: Settings, layout: Layout) -> tuple[Path, np.ndarray, np.ndarray]:
        width = _MAP if settings.stage == "map" else WIDTHS[self._blueprint.representation]
        if settings.mean_std:
            return settings.mean_std, *statistics.read(settings.mean_std, width)
        if settings.stage == "motion" and self._is_h3d:
            given = statistics.of_humanml3d(layout.root)
            if not given:
                raise InputError(f"{self.path} needs HumanML3D's Mean.npy and Std.npy. Put them in {layout.root}.")
            return layout.root / "Mean.npy", given[0], given[1]
        # The checkpoint does not say which sets it learnt on, so only a single file that fits the data is taken.
        sets = "OriH3D" if self._is_h3d else "_".join(Path(folder).absolute().name for folder in settings.folders)
        kind = "CM_*_pos" if settings.stage == "motion" else f"Cont_*_contact_cont_joints_{settings.sigma}*"
        home = _beside(layout.root)
        found = sorted(path for path in home.glob(f"Mean_Std_{kind}.npz") if ("OriH3D" in path.name) == self._is_h3d)
        if len(found) != 1 or not found[0].match(f"Mean_Std_{kind.replace('*', sets, 1)}.npz"):
            listed = ", ".join(path.name for path in found) or f"no Mean_Std_{kind}.npz"
            raise InputError(
                f"{self.path} needs the mean and std that it was trained with, and {home} has {listed}. "
                "Give --mean-std the file that is named for the sets that the model learnt on."
            )
        return found[0], *statistics.read(found[0], width)

    def _turn(self) -> None:
        """Fold the quarter turn from Z up to Y up into every layer that reads or writes a position."""
        weights = self._weights
        if self._blueprint.stage == "map":
            weights["point_in.weight"][:, _MAP : _MAP + 3] = _y_up(weights["point_in.weight"][:, _MAP : _MAP + 3])
            return
        _turn_point_layers(weights)
        weights["motion_in.weight"] = _y_up(weights["motion_in.weight"])
        weights["out.weight"] = _y_up(weights["out.weight"].T).T
        weights["out.bias"] = _y_up(weights["out.bias"])
        self._mean = _y_up(torch.tensor(self._mean)).numpy()
        self._std = _y_up(torch.tensor(self._std)).abs().numpy()


def load_scene_network(network: nn.Module, path: Path) -> None:
    """Load afford-motion's scene network. Its file also holds the segmentation head that it was trained with."""
    weights = _renamed({key: value for key, value in _read(path).items() if key[:3] in ("enc", "dec")}, _SCENE_RULES)
    _turn_point_layers(weights)
    _load(network, weights, path)


def _beside(folder: Path) -> Path:
    """Return afford-motion's data/ folder, which holds the sets and the files that they share."""
    return Path(os.path.abspath(folder)).parent


def _has_features(weights: Weights) -> bool:
    return weights[_POINT_IN].shape[1] == _MAP + FEATURES + 3


def _is_of_humanml3d(weights: Weights, mean_std: Path | None) -> bool:
    """Return whether a model learnt on HumanML3D's own files.

    A model that learnt on HumanML3D's own files has Y up, and every other has Z up.
    """
    if _MOTION_IN in weights:
        return weights[_MOTION_IN].shape[1] == WIDTHS["h3d"]
    names_other_sets = mean_std and re.match("Mean_Std_Cont_(?!OriH3D)", Path(mean_std).name)
    return not (_has_features(weights) or names_other_sets)


def _read(path: Path) -> Weights:
    if not Path(path).is_file():
        raise InputError(f"{path} does not exist. Put afford-motion's file there; a resume reads it too.")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        return {key.removeprefix("module."): value.detach() for key, value in content.items()}
    except Exception:  # the unpickler, zipfile and torch each have errors of their own
        raise InputError(
            f"{path} is damaged, or holds more than a state dict, and Lockstep never runs pickled code. "
            "Download it again."
        ) from None


def _renamed(theirs: Weights, rules: Rules) -> Weights:
    ours = {}
    for key, value in theirs.items():
        if not key.endswith(".pe"):  # tables of sinusoids
            for pattern, replacement in rules:
                key = re.sub(pattern, replacement, key)
            ours[key] = value
    for key in [key for key in ours if "k_proj" in key and key.replace("k_proj", "v_proj") in ours]:
        ours[key.replace("k_proj", "key_value")] = torch.cat([ours.pop(key), ours.pop(key.replace("k_proj", "v_proj"))])
    return ours


def _y_up(rows: Tensor) -> Tensor:
    """Apply `skeleton.to_y_up` to each three columns."""
    x, y, z = rows.unflatten(-1, (-1, 3)).unbind(-1)
    return torch.stack([x, z, -y], -1).flatten(-2)


def _turn_point_layers(weights: Weights) -> None:
    for key, weight in weights.items():
        if re.search(r"(first|position|\d\.layers)\.0\.weight$", key):
            weight[:, :3] = _y_up(weight[:, :3])


def _load(module: nn.Module, weights: Weights, path: Path) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split()[6:])[:300]
        raise InputError(
            f"The weights in {path} do not fit the model: {cause}\nGive a file of afford-motion's published models, "
            f"with --text-encoder {CLIP}, and leave --representation, --time-width and --scene-features unset."
        ) from None

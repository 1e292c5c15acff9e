"""Files in the form of afford-motion's release. A weight's values follow from its name, on any version of torch."""

import zlib

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from support.motion_data import POSE, room, write_clip, write_contact_set, write_encoder


def filled(shapes):
    def values(key, shape):
        uniform = np.random.default_rng(zlib.crc32(key.encode())).random(shape, np.float32) - 0.5
        if len(shape) > 1:
            return uniform * 3 / shape[-1] ** 0.5
        return uniform / 2 + key.endswith(("weight", "running_var"))

    return {key: torch.from_numpy(values(key, shape)) for key, shape in shapes.items()}


def linear(name, inputs, outputs, bias=True):
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def norm(name, width, batch=True):
    parts = ("weight", "bias", "running_mean", "running_var") if batch else ("weight", "bias")
    return {f"{name}.{part}": (width,) for part in parts}


def block(name, width):
    shapes = linear(f"{name}.linear1", width, width, False) | linear(f"{name}.linear3", width, width, False)
    inner, few = f"{name}.transformer2.linear", width // 8
    for number, letter in enumerate("qkv", 1):
        shapes |= norm(f"{name}.bn{number}", width) | linear(f"{inner}_{letter}", width, width)
    shapes |= linear(f"{inner}_p.0", 3, 3) | norm(f"{inner}_p.1", 3) | linear(f"{inner}_p.3", 3, width)
    shapes |= norm(f"{inner}_w.0", width) | linear(f"{inner}_w.2", width, few)
    return shapes | norm(f"{inner}_w.3", few) | linear(f"{inner}_w.5", few, few)


def point_encoder(prefix, inputs, blocks):
    shapes = {}
    for level, count in enumerate(blocks, 1):
        name, width = f"{prefix}enc{level}", 16 * 2**level
        shapes |= linear(f"{name}.0.linear", inputs, width, False) | norm(f"{name}.0.bn", width)
        for number in range(1, count):
            shapes |= block(f"{name}.{number}", width)
        inputs = 3 + width
    return shapes


def scene_network():
    shapes = point_encoder("", 6, (2, 3, 4, 6, 3)) | linear("cls.0", 32, 32)
    for level in range(1, 6):
        name, width, top = f"dec{level}", 16 * 2**level, level == 5
        shapes |= linear(f"{name}.0.linear1.0", 2 * width if top else width, width) | norm(f"{name}.0.linear1.1", width)
        shapes |= linear(f"{name}.0.linear2.0", width if top else 2 * width, width) | block(f"{name}.1", width)
        shapes |= {} if top else norm(f"{name}.0.linear2.1", width)
    return shapes


def time_embedder(inputs, width):
    name = "timestep_embedder"
    shapes = linear(f"{name}.time_embed.0", inputs, width) | linear(f"{name}.time_embed.2", width, width)
    return shapes | {f"{name}.pe": (1000, 1, inputs)}


def attention(name, width, source=None):
    first, second = f"{name}.0.module", f"{name}.1.module"
    shapes = (
        norm(f"{second}.0", width, False) | linear(f"{second}.1", width, width) | linear(f"{second}.3", width, width)
    )
    for part, size in ({"q_norm": width, "kv_norm": source} if source else {"norm": width}).items():
        shapes |= norm(f"{first}.{part}", size, False)
    for letter in "qkvo":
        shapes |= linear(f"{first}.attention.{letter}_proj", source if source and letter in "kv" else width, width)
    return shapes


def map_model(features):
    shapes = linear("language_adapter", 512, 512) | linear("time_embedding_adapter", 128, 512)
    shapes |= linear("encoder_adapter", 9 + features, 256) | linear("decoder_adapter", 256, 256)
    shapes |= attention("encoder_cross_attn", 512, 256) | attention("decoder_cross_attn", 256, 512)
    shapes |= attention("encoder_self_attn.0", 512) | attention("encoder_self_attn.1", 512)
    inner = {f"contact_model.{key}": shape for key, shape in shapes.items()}
    return inner | time_embedder(128, 128) | linear("contact_layer", 256, 6)


def motion_model(columns, time_width):
    shapes = time_embedder(time_width, 512) | point_encoder("contact_encoder.", 9, (2, 2, 2, 2))
    shapes |= linear("contact_adapter", 256, 512) | linear("language_adapter", 512, 512)
    shapes |= linear("motion_adapter", columns, 512) | linear("motion_layer", 512, columns)
    for name in (f"self_attn_layer.layers.{number}" for number in range(5)):
        shapes |= {f"{name}.self_attn.in_proj_weight": (1536, 512), f"{name}.self_attn.in_proj_bias": (1536,)}
        shapes |= linear(f"{name}.self_attn.out_proj", 512, 512)
        shapes |= linear(f"{name}.linear1", 512, 1024) | linear(f"{name}.linear2", 1024, 512)
        shapes |= norm(f"{name}.norm1", 512, False) | norm(f"{name}.norm2", 512, False)
    return shapes


def write_release(root):
    """data/ with H3D and HUMANISE, a checkpoint of each stage for each as SET-STAGE.pt, and a CLIP in clip/."""
    data, random = root / "data", np.random.default_rng(0)
    write_contact_set(data / "HUMANISE", clips=1)
    (data / "HUMANISE/test.txt").write_text("000001\n")
    rows = np.zeros((42, 263), np.float32)
    rows[:, 3], rows[:, 4:67] = POSE[0, 1], POSE[1:].ravel()
    caption = "a person walks forward and then turns around#a/DET person/NOUN walk/VERB#0.0#0.0\n"  # over 20 letters
    (data / "H3D/contacts").mkdir(parents=True)
    floor = room(8192)[0][:, [0, 2, 1]] * [1, 0, 1]
    for split, name, frames in (("train", "000006", 41), ("test", "000007", 42)):
        write_clip(data / "H3D", name, rows[:frames], caption, "new_joint_vecs")
        np.savez(data / f"H3D/contacts/{name}.npz", points=floor, dist=np.ones((8192, 22)))
        (data / f"H3D/{split}.txt").write_text(f"{name}\n")

    np.save(data / "H3D/Mean.npy", random.uniform(-0.1, 0.1, 263).astype(np.float32))
    np.save(data / "H3D/Std.npy", random.uniform(0.1, 0.3, 263).astype(np.float32))
    widths = {f"Cont_{name}_contact_cont_joints_0.8": 6 for name in ("OriH3D", "HUMANISE")} | {"CM_HUMANISE_pos": 66}
    for name, width in widths.items():
        mean, std = (random.uniform(*limits, (1, width)).astype(np.float32) for limits in ((0.4, 0.6), (0.03, 0.08)))
        np.savez(data / f"Mean_Std_{name}.npz", mean=mean, std=std)

    models = {"H3D-map": map_model(0), "H3D-motion": motion_model(263, 512)}
    models |= {"HUMANISE-map": map_model(32), "HUMANISE-motion": motion_model(66, 128)}
    for name, shapes in models.items():
        torch.save({f"module.{key}": value for key, value in filled(shapes).items()}, root / f"{name}.pt")
    (data / "POINTTRANS_C_N8192_E300").mkdir()
    torch.save(filled(scene_network()), data / "POINTTRANS_C_N8192_E300/model.pth")
    write_encoder(root / "clip", "clip", projection=512)
    made = load_file(root / "clip/model.safetensors")
    made |= filled({key: value.shape for key, value in made.items() if key.startswith("text")})
    save_file({key: value.clone() for key, value in made.items()}, root / "clip/model.safetensors", {"format": "pt"})
    return root

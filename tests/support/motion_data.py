"""Small generated data for the motion recipe, for tests and benchmarks. Nothing is downloaded.

Example:
    from lockstep.recipes.motion.models import step
    from lockstep.recipes.motion.training import parts

    recipe = Motion(data=write_contact_set(root / "data"), text_encoder=write_encoder(root / "text"), stage="motion")
    made = parts(recipe, lockstep.Config())
    model = made.model()
    loss = step(model, default_collate([made.train[0], made.train[1]]))["loss"]
"""

import csv
import string

import numpy as np

# Standing, facing +Z, with the left side at +X.
_LEFT = {1: (0.1, 0.9, 0), 4: (0.1, 0.5, 0), 7: (0.1, 0.08, 0), 10: (0.1, 0, 0.12), 13: (0.08, 1.4, 0)}
_LEFT |= {16: (0.2, 1.4, 0), 18: (0.22, 1.12, 0), 20: (0.22, 0.86, 0.05)}
POSE = np.zeros((22, 3), np.float32)
POSE[[0, 3, 6, 9, 12, 15], 1] = 0.95, 1.05, 1.2, 1.3, 1.5, 1.62
for _joint, (_x, _y, _z) in _LEFT.items():
    POSE[_joint], POSE[_joint + 1] = (_x, _y, _z), (-_x, _y, _z)


def glide(frames, speed=1.0, fps=20):
    """The standing pose, moved along +Z with Y up. Float32 (frames, 22, 3)."""
    return (POSE + np.arange(frames)[:, None, None] * [0, 0, speed / fps]).astype(np.float32)


def z_up(points):
    return np.stack([points[..., 0], -points[..., 2], points[..., 1]], -1)


def room(count, seed=0):
    """A 4 m floor with a table, Z up: xyz and colours (count, 6), and which points are the table."""
    random = np.random.default_rng(seed)
    points = random.uniform(-1, 1, (count, 6)) * [2, 2, 0.01, 1, 1, 1]
    table = (np.abs(points[:, :2] - [0, -1.5]) < 0.4).all(1)
    points[table, 2] += 0.7
    return points.astype(np.float32), table


def write_encoder(folder, kind="bert", width=16, seed=0, projection=12):
    """A random text encoder that reads letters. Returns its name for `text_encoder`."""
    import torch
    import transformers as hf

    torch.manual_seed(seed)
    letters = string.ascii_lowercase
    shape = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "bert":
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
        tokenizer = hf.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
        model = hf.BertModel(hf.BertConfig(vocab_size=len(words), **shape))
    else:
        words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
        tokenizer = hf.CLIPTokenizer(vocab={word: number for number, word in enumerate(words)}, merges=[])
        text = shape | {"vocab_size": len(words), "bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
        vision = shape | {"image_size": 8, "patch_size": 4}
        model = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=projection))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_clip(root, name, joints, text="someone walks#someone/PRON walk/VERB#0.0#0.0\n", folder="new_joints"):
    for path in (root / folder, root / "texts"):
        path.mkdir(parents=True, exist_ok=True)
    np.save(root / folder / f"{name}.npy", joints)
    (root / "texts" / f"{name}.txt").write_bytes(text.encode())


def write_floor_set(root, clips=8, frames=44):
    """The HumanML3D layout with joints and captions only. Even clips walk at 1 m/s and odd ones run at 3."""
    names = [f"{number:06d}" for number in range(clips + 2)]
    for number, name in enumerate(names):
        verb, speed = (("walk", 1.0), ("run", 3.0))[number % 2]
        joints = glide(frames + number, speed)[-196:]  # cut from the front, so that no two clips are the same
        write_clip(root, name, joints, f"{verb}#{verb}/VERB#0.0#0.0\nto {verb}##0#0\n")
    (root / "train.txt").write_text("\n".join(names[:clips]))
    (root / "val.txt").write_text("\n".join(names[clips:]))
    return root


def write_contact_set(root, clips=8, points=8192, frames=30):
    """The HUMANISE layout: each clip crosses its own room at 1 m/s, towards the table."""
    folder = root / "contact_motion"
    for name in ("motions", "contacts", "target_mask"):
        (folder / name).mkdir(parents=True)
    rows = [["scene_id", "scene_trans_x", "scene_trans_y", "scene_trans_z", "utterance", "others"]]
    for number in range(clips + 2):
        cloud, table = room(points, number)
        joints = z_up(glide(min(frames + number, 196), fps=30))
        distance = np.stack([np.linalg.norm(cloud[:, None, :3] - joints[:, j], axis=-1).min(1) for j in range(22)], 1)
        np.save(folder / "motions" / f"{number:05d}.npy", joints)
        np.savez(folder / "contacts" / f"{number:05d}.npz", points=cloud, dist=distance, mask=np.arange(points))
        if number >= clips:
            np.save(folder / "target_mask" / f"{number:05d}.npy", table)
        rows.append([f"scene{number:04d}_00", 0.5, 0.0, 0.0, "walk to the table$$go, then stop", ""])
    with (folder / "anno.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    (root / "train.txt").write_text("".join(f"{number:06d}\n" for number in range(clips)))
    (root / "test.txt").write_text(f"{clips:06d}\n{clips + 1:06d}\n")
    return root

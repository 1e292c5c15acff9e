"""The layouts on disk, read one id at a time: HumanML3D, contact-motion and afford-motion's custom set."""

import re
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from lockstep import InputError
from lockstep.recipes.motion import representations, skeleton
from lockstep.recipes.motion.annotations import Annotations, split_cell
from lockstep.recipes.motion.sizes import FRAMES
from lockstep.recipes.motion.skeleton import JOINTS, MAP_JOINTS
from lockstep.recipes.motion.textfiles import Caption, parse_caption, read_caption_lines, read_split

UNREADABLE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)
_SIDES = {"left": "right", "right": "left", "clockwise": "counterclockwise"}
SIDE_WORDS = re.compile(r"\b(?:(?:counter|anti)[- ]?clockwise|left|right|clockwise)(?=\b|ward|most)", re.IGNORECASE)


class Unusable(Exception):
    """A clip to leave out. The arguments are the cause, which clips are counted by, and a detail."""


@dataclass
class Scene:
    points: np.ndarray  # (points, 3 + features)
    distance: np.ndarray | None  # (points, 6)
    target: np.ndarray | None = None  # (points,), true on the object that the caption names


@dataclass
class Clip:
    name: str
    captions: list[str]
    joints: np.ndarray  # (frames, 22, 3)
    vectors: np.ndarray | None = None  # (frames, 263)
    scene: Scene | None = None  # None stands for the floor
    # What afford-motion's files say of the first caption: a file's stem, the tokens, and any row of anno.csv.
    label: dict[str, str] = field(default_factory=dict)


@dataclass
class Entry:
    """What one id gave: its clips, and the (cause, name) of each part that was left out."""

    clips: list[Clip] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)


class Layout:
    """A data folder. The values on a subclass are its defaults."""

    up: str
    fps: float
    side: float  # of the floor, or of the window cut from a scene, in metres
    shortest = 24
    longest = FRAMES
    frame_multiple = 1
    has_scenes = True
    has_vectors = False
    has_motions = True
    colours = (-1.0, 1.0)  # black and white, for a layout that stores its colours as bytes

    def __init__(self, root: Path) -> None:
        self.root = root

    def names(self, split: str) -> list[str]:
        """Return a split's ids, or none if the folder has no such split."""
        path = self.root / f"{split}.txt"
        return read_split(path) if path.exists() else []

    def original(self, name: str) -> str:
        """Return the id in one spelling, which its mirror image shares."""
        return name

    def check_captions(self) -> None:
        """Refuse the folder if a caption could belong to another clip."""

    def files(self, name: str) -> list[Path]:
        """Return every file that may be read for an id."""
        raise NotImplementedError

    def read(self, name: str, representation: str) -> Entry:
        raise NotImplementedError


class HumanML3D(Layout):
    """new_joints/ or new_joint_vecs/, texts/, and perhaps contacts/."""

    up = "y"
    fps = 20.0
    side = 8.0
    shortest = 40
    longest = FRAMES + 3
    frame_multiple = 4

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.has_scenes = (root / "contacts").is_dir()
        self.has_vectors = (root / "new_joint_vecs").is_dir()
        self.has_joints = (root / "new_joints").is_dir()

    def original(self, name: str) -> str:
        return self._padded(name.removeprefix("M"))

    def files(self, name: str) -> list[Path]:
        names = dict.fromkeys([self._padded(name), name.removeprefix("M")])
        kinds = ("new_joints/{}.npy", "new_joint_vecs/{}.npy", "texts/{}.txt", "contacts/{}.npz")
        return [self.root / kind.format(name) for name in names for kind in kinds]

    def read(self, name: str, representation: str) -> Entry:
        name = self._padded(name)
        can_mirror = name.startswith("M") and representation != "h3d" and not self.has_scenes
        source = name[1:] if can_mirror and not self._has_motion(name) else name
        joints, vectors = self._motion(source, representation)
        joints = joints if source == name else skeleton.mirrored(joints)
        scene = _scene(self.root / "contacts" / f"{name}.npz", self.up) if self.has_scenes else None
        entry = Entry()
        for (start, end), captions in self._captions(name, source, entry).items():
            span = slice(int(start * self.fps), int(end * self.fps)) if start or end else slice(None)
            title = f"{name} at {start:g}-{end:g} s" if start or end else name
            line = min(captions)
            texts = [caption.text for caption in captions.values()]
            label = {"stem": f"{name}-{line}", "tokens": captions[line].tokens}
            _add(
                entry, Clip(title, texts, joints[span], None if vectors is None else vectors[span], scene, label), self
            )
        return entry

    def _has_motion(self, name: str) -> bool:
        return any((self.root / folder / f"{name}.npy").exists() for folder in ("new_joints", "new_joint_vecs"))

    def _padded(self, name: str) -> str:
        # A spreadsheet saves 000123 as 123.
        return name.zfill(6) if name.isdecimal() and len(name) < 6 and not self._has_motion(name) else name

    def _motion(self, name: str, representation: str) -> tuple[np.ndarray, np.ndarray | None]:
        if representation != "h3d" and self.has_joints:
            return skeleton.to_y_up(_motion(self.root / "new_joints" / f"{name}.npy", JOINTS, 3), self.up), None
        vectors = _motion(self.root / "new_joint_vecs" / f"{name}.npy", representations.WIDTHS["h3d"])
        return representations.decode(vectors, "h3d"), vectors if representation == "h3d" else None

    def _captions(self, name: str, source: str, entry: Entry) -> dict[tuple[float, float], dict[int, Caption]]:
        """Return each span's captions, by their line from 0."""
        path = self.root / "texts" / f"{name}.txt"
        swap = source != name and not path.exists()
        if swap:
            path = self.root / "texts" / f"{source}.txt"
        if not path.is_file():
            raise Unusable("no captions", f"no texts/{name}.txt")
        lines = read_caption_lines(path)
        spans: dict[tuple[float, float], dict[int, Caption]] = {}
        for number, line in enumerate(lines, 1):
            try:
                caption = parse_caption(line)
            except ValueError as error:
                entry.skipped.append(("a caption line that cannot be read", f"{name} (line {number}: {error})"))
                continue
            if swap:
                caption = replace(caption, text=_other_side(caption.text), tokens=_other_side(caption.tokens))
            if caption.text:
                spans.setdefault((caption.start, caption.end), {})[number - 1] = caption
        if not spans and not entry.skipped:
            raise Unusable("no captions", f"texts/{name}.txt is empty")
        return spans


class ContactMotion(Layout):
    """contact_motion/ with anno.csv, motions/ and contacts/, as prepared for HUMANISE and PROX."""

    up = "z"
    fps = 30.0
    side = 4.0

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.folder = root / "contact_motion"
        furnished = (self.folder / "contacts_fur").is_dir()
        self.contacts = self.folder / ("contacts_fur" if furnished else "contacts")
        if furnished or root.name == "HumanML3D":
            self.fps = 20.0

    @cached_property
    def annotations(self) -> Annotations:
        return Annotations(self.folder / "anno.csv", _count_numbered(self.folder.glob("motions/*.npy")))

    def check_captions(self) -> None:
        self.annotations.check()

    def original(self, name: str) -> str:
        return str(int(name)) if name.isdecimal() else name

    def files(self, name: str) -> list[Path]:
        stem = f"{int(name):05d}" if name.isdecimal() else name
        motion = self.folder / "motions" / f"{stem}.npy"
        target = self.folder / "target_mask" / f"{stem}.npy"
        return [motion, self.contacts / f"{stem}.npz", target, self.folder / "anno.csv"]

    def read(self, name: str, representation: str) -> Entry:
        rows = self.annotations.rows
        if not name.isdecimal() or int(name) >= len(rows):
            raise Unusable("no row in anno.csv", f"its rows are 0 to {len(rows) - 1}")
        motion, contacts, target, _ = self.files(name)
        joints = skeleton.to_y_up(_motion(motion, JOINTS, 3), self.up)
        scene = _scene(contacts, self.up)
        if target.exists():
            scene.target = _checked(_load(target)[""], target, len(scene.points)) != 0
        entry = Entry()
        row = rows[int(name)]
        captions = split_cell(row.get("utterance", ""))
        _add(entry, Clip(f"{int(name):06d}", captions, joints, scene=scene, label=_label(int(name), row)), self)
        return entry


class Custom(Layout):
    """anno.csv and points/: afford-motion's captions and scenes to test on. A clip's joints are zeros."""

    up = "z"
    fps = 30.0
    side = 4.0
    shortest = 2
    has_motions = False

    @cached_property
    def annotations(self) -> Annotations:
        return Annotations(self.root / "anno.csv", _count_numbered(self.root.glob("points/*.npz")))

    def check_captions(self) -> None:
        self.annotations.check()

    def names(self, split: str) -> list[str]:
        return [str(number) for number in range(len(self.annotations.rows))] if split == "test" else []

    def files(self, name: str) -> list[Path]:
        return [self.root / "points" / f"{int(name):04d}.npz", self.root / "anno.csv"]

    def read(self, name: str, representation: str) -> Entry:
        row = self.annotations.rows[int(name)]
        entry = Entry()
        frames = re.fullmatch(r"(\d{1,4})(?:\.0*)?", row.get("frame", ""))
        if not frames:
            raise Unusable("no length", f"its frame in anno.csv is {row.get('frame', '')!r}, not a count")
        scene = _scene(self.files(name)[0], self.up)
        black, white = self.colours
        scene.points[:, 3:6] = scene.points[:, 3:6] / (255 / (white - black)) + black
        joints = np.zeros((int(frames[1]), JOINTS, 3), np.float32)
        _add(entry, Clip(name, [row["utterance"]], joints, scene=scene, label=_label(int(name), row)), self)
        return entry


def open_layout(data: Path | None, up: str | None = None, fps: float | None = None) -> Layout:
    wanted = "new_joints/ or new_joint_vecs/ and texts/ (HumanML3D), or contact_motion/ (HUMANISE)"
    if data is None:
        raise InputError(f"The motion recipe needs data. Give --data DIR, a folder with {wanted}.")
    root = Path(data).absolute()
    layout: Layout
    if (root / "new_joints").is_dir() or (root / "new_joint_vecs").is_dir():
        layout = HumanML3D(root)
    elif (root / "contact_motion").is_dir():
        layout = ContactMotion(root)
    elif (root / "anno.csv").is_file() and (root / "points").is_dir():
        layout = Custom(root)
        up = None  # a run's --up describes the data that it was trained on
    else:
        problem = "holds no motions" if root.is_dir() else "is not a folder"
        raise InputError(f"{root} {problem}. Give --data a folder with {wanted}.")
    layout.up = up or layout.up
    layout.fps = fps or layout.fps
    return layout


def _count_numbered(paths: Iterable[Path]) -> int:
    """Return how many clips there are by the highest number among their files."""
    return max((int(path.stem) for path in paths if path.stem.isdecimal()), default=-1) + 1


def _label(number: int, row: dict[str, str]) -> dict[str, str]:
    scene = {name: cell for name, cell in row.items() if name.startswith("scene_")}
    return scene | {"stem": f"{number:05d}", "tokens": split_cell(row.get("others", ""))[0]}


def _other_side(text: str) -> str:
    return SIDE_WORDS.sub(lambda word: _SIDES.get(word[0].lower(), "clockwise"), text)


def _add(entry: Entry, clip: Clip, layout: Layout) -> None:
    frames = len(clip.joints)
    if layout.shortest <= frames <= layout.longest:
        entry.clips.append(clip)
    else:
        short = f"too short (under {layout.shortest} frames)"
        long = f"too long (over {layout.longest} frames)"
        entry.skipped.append((short if frames < layout.shortest else long, f"{clip.name} ({frames} frames)"))


def _short(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def _load(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of an .npz file by name, or that of an .npy file under the empty name."""
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {"": loaded, "points": loaded}
            return {"": np.zeros(0)} | {key: loaded[key] for key in ("points", "dist") if key in loaded}
    except FileNotFoundError:
        raise Unusable("missing", f"no {_short(path)}") from None
    except UNREADABLE:
        raise Unusable("unreadable", f"{_short(path)} is not a whole NumPy file of numbers") from None


def _checked(array: np.ndarray, path: Path, *shape: int | None) -> np.ndarray:
    fits = array.ndim == len(shape) and all(want in (None, got) for want, got in zip(shape, array.shape, strict=True))
    if not fits or array.dtype.kind not in "fiub":
        wanted = ", ".join(str(count or "n") for count in shape)
        raise Unusable("wrong shape", f"{_short(path)} is {array.dtype} {array.shape}, not ({wanted})")
    with np.errstate(over="ignore"):
        array = array.astype(np.float32)
    if not np.isfinite(array).all():
        raise Unusable("NaN or infinite values", _short(path))
    return array


def _motion(path: Path, *shape: int) -> np.ndarray:
    array = _load(path)[""]
    if array.shape[1:] == (np.prod(shape),):
        array = array.reshape(len(array), *shape)
    return _checked(array, path, None, *shape)


def _scene(path: Path, up: str) -> Scene:
    arrays = _load(path)
    points = _checked(arrays.get("points", np.zeros(0)), path, None, None)
    if points.shape[1] < 3 or not len(points):
        raise Unusable("wrong shape", f"{_short(path)} has points {points.shape}, not (n, 3) or wider")
    points[:, :3] = skeleton.to_y_up(points[:, :3], up)
    if "dist" not in arrays:
        return Scene(points, None)
    return Scene(points, _checked(arrays["dist"], path, len(points), JOINTS)[:, list(MAP_JOINTS.values())])

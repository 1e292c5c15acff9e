"""Turn an image file into upright 8-bit RGB pixels."""

import contextlib
import functools
import hashlib
import math
import os
import stat
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, PngImagePlugin

from lockstep.datasets.display import printable
from lockstep.datasets.filetypes import Kind, is_camera_raw, kind_of
from lockstep.errors import InputError, suggest

MAX_PIXELS = 500_000_000  # Multi-shot medium-format cameras make about 400 million.
_MAX_METADATA = 64 << 20

# Pillow only recognises these, or hands them to another program (EPS goes to Ghostscript).
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
# These have a signature that other files do not match by chance.
_CLEAR_SIGNATURE = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "AVIF", "JPEG2000", "BMP", "QOI", "PSD", "PPM")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class BadImageError(Exception):
    """Why a file could not be decoded. `transient` marks a fault of the file system, not of the file."""

    def __init__(self, reason: str, transient: bool = False) -> None:
        super().__init__(reason)
        self.transient = transient


@dataclass(frozen=True)
class Resize:
    size: int
    crop: float | None
    interpolation: str

    def __post_init__(self) -> None:
        if not 0 < self.size <= 16384:
            raise InputError(f"The image size is {self.size}. Give a number of pixels from 1 to 16384, such as 224.")
        if self.crop is not None and not 0 < self.crop <= 1:
            raise InputError(f"crop is {self.crop}. Give a share above 0 and up to 1, such as 0.875.")
        names = [name.lower() for name in Image.Resampling.__members__]
        if self.interpolation not in names:
            raise InputError(f"interpolation cannot be {self.interpolation!r}. {suggest(self.interpolation, names)}")

    def apply(self, image: Image.Image) -> Image.Image:
        box = None
        if self.crop is not None:
            side = min(image.size) * self.crop
            left = (image.width - side) / 2
            top = (image.height - side) / 2
            box = (left, top, left + side, top + side)
        return image.resize((self.size, self.size), Image.Resampling[self.interpolation.upper()], box)


def read_image(
    path: str | Path, size: int | None = None, *, crop: float | None = None, interpolation: str = "bilinear"
) -> np.ndarray:
    """Return a file's first frame as upright uint8 RGB, (height, width, 3), exactly as `image_folder` reads it.

    With `size`, the picture is stretched to that square. With `crop` too, the square is cut from its centre instead,
    and spans that share of the shorter side. A file that cannot be decoded raises `InputError`.
    """
    try:
        return decode(os.fspath(path), None if size is None else Resize(size, crop, interpolation)).pixels
    except BadImageError as error:
        raise InputError(f"{printable(path)}: {error}") from None


class Picture(NamedTuple):
    pixels: np.ndarray
    identity: int
    """A hash of the pixels that does not follow the size asked for, the file's format or its metadata."""
    white: float
    """The value that was taken for white, if the file does not say. Otherwise 0."""


def decode(path: str, resize: Resize | None, identify: bool = False) -> Picture:
    try:
        _check_file(path)
        # JPEG can decode at 1/2, 1/4 or 1/8. Twice the size needed lets the resampling filter do the rest.
        side = 2 * math.ceil(resize.size / (resize.crop or 1)) if resize else None
        image, white, is_whole = _load(path, side)
        identity = 0
        if identify:
            whole = image if is_whole else _load(path, None)[0]
            total = hashlib.sha256(str(whole.size).encode())
            total.update(whole.tobytes())
            identity = int.from_bytes(total.digest()[:8])
        return Picture(np.array(resize.apply(image) if resize else image), identity, white)
    except BadImageError:
        raise
    except Exception as error:  # Each of Pillow's plugins fails in its own way.
        raise _explain(path, error) from None


def _load(path: str, side: int | None) -> tuple[Image.Image, float, bool]:
    """Return the upright RGB picture, its assumed white, and whether it has been decoded at its full size."""
    # Given a name, Pillow maps an uncompressed TIFF into memory, and then gets a turned one's sides wrong.
    with _strict_pillow(), open(path, "rb") as stream, Image.open(stream, formats=_formats()) as file:
        full_size = file.size
        if side:
            file.draft(None, (side, side))
        is_whole = file.size == full_size
        file.load()
        image, white = _to_rgb(file)
        turn = _UPRIGHT.get(_orientation(file))
        return image if turn is None else image.transpose(turn), white, is_whole


def is_other_file(path: str) -> bool:
    """Return whether neither the name nor the first bytes suggest a picture."""
    kind = kind_of(os.path.basename(path))
    if kind is not Kind.UNKNOWN:
        return kind is Kind.OTHER
    if not os.path.isfile(path):
        return os.path.exists(path) and not os.path.isdir(path)  # A dead link or a closed folder may hide pictures.
    try:
        with _strict_pillow(), Image.open(path, formats=[name for name in _CLEAR_SIGNATURE if name in _formats()]):
            return False
    except Image.DecompressionBombError:
        return False
    except Exception as error:
        return getattr(error, "errno", None) is None


def _check_file(path: str) -> None:
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        os.listdir(path)  # A folder gets here when it could not be listed: this raises the cause.
    if not stat.S_ISREG(status.st_mode):
        raise BadImageError("it is not a regular file")
    if not status.st_size:
        raise BadImageError("the file is empty")
    if is_camera_raw(path):
        raise BadImageError("it is a camera's raw file; convert it to JPEG or PNG")


def _explain(path: str, error: Exception) -> BadImageError:
    if isinstance(error, Image.DecompressionBombError):
        return BadImageError(f"it has more than {MAX_PIXELS:,} pixels; scale it down")
    if isinstance(error, Image.UnidentifiedImageError):
        if kind_of(path) is Kind.UNSUPPORTED:
            return BadImageError("Pillow does not decode this format; convert it to JPEG or PNG")
        return BadImageError("its content is not an image")
    if isinstance(error, FileNotFoundError) and os.path.islink(path):
        return BadImageError(f"it links to {printable(os.readlink(path))}, which is missing", transient=True)
    if isinstance(error, OSError) and error.strerror:
        return BadImageError(error.strerror.lower(), transient=True)
    if "MAX_TEXT_" in str(error):
        return BadImageError(f"it has more than {_MAX_METADATA >> 20} MB of metadata; save it without")
    if isinstance(error, MemoryError):
        return BadImageError("there was not enough memory to decode it", transient=True)
    return BadImageError(f"it is cut short or damaged ({printable(str(error))})")


@functools.cache
def _formats() -> tuple[str, ...]:
    Image.init()
    names = [name for name in Image.ID if name not in _NOT_DECODED]
    return tuple(sorted(names, key=lambda name: name not in _CLEAR_SIGNATURE[:2]))


@contextlib.contextmanager
def _strict_pillow() -> Iterator[None]:
    # Pillow's limits are globals that other code sets too. It refuses at twice MAX_IMAGE_PIXELS, from the header.
    before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    PngImagePlugin.MAX_TEXT_CHUNK = _MAX_METADATA  # editors leave several MB of history there
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK = before


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged metadata is common, and the picture is still good.
        return 1


def _to_rgb(image: Image.Image) -> tuple[Image.Image, float]:
    if image.mode == "F" or image.mode.startswith("I"):
        return _deep_grey(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB"), 0
    return image.convert("RGB"), 0


def _deep_grey(image: Image.Image) -> tuple[Image.Image, float]:
    """Scale a greyscale picture of more than 8 bits down to 8.

    Pillow's own conversion clips at 255, which turns a 16-bit picture white.
    """
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    # Floats and 32-bit integers do not say what white is: take the least usual range that fits.
    whites: tuple[int, ...] = (1, 255, 65535) if image.mode == "F" else (65535, 2**31)
    if image.mode == "I" and getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (32,):
        whites = (255, *whites)
    peak = float(values.max())
    white = next((white for white in whites if peak <= white), peak)
    grey = np.rint(values * (255 / white)).clip(0, 255).astype(np.uint8)
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        grey = 255 - grey  # a TIFF in which 0 is white; Pillow turns only those of 8 bits or fewer
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    # A black picture is black on any scale.
    is_assumed = peak > 0 and len(whites) > 2
    return Image.fromarray(grey).convert("RGB"), white if is_assumed else 0

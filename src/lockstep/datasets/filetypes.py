"""What a name says about a file. The content decides whether it is a picture; this decides what a failure means."""

import enum
import os


class Kind(enum.Enum):
    IMAGE = enum.auto()
    """It must decode."""
    UNSUPPORTED = enum.auto()
    """A picture in a format that Pillow lacks. Leaving it out silently would lose data."""
    UNKNOWN = enum.auto()
    """It counts if it turns out to be a picture."""
    OTHER = enum.auto()
    """It is never opened."""


_IMAGE = """apng avif avifs blp bmp bw cur dcx dds dib fit fits flc fli ftc ftu gbr gif icb icns ico im j2c j2k jfif jp2
    jpc jpe jpeg jpf jpg jpx mpo msp pbm pcd pcx pfm pgm png pnm ppm psd pxr qoi ras rgb rgba sgi spi tga tif tiff vda
    vst webp xbm xpm"""
_CAMERA_RAW = "arw cr2 cr3 dng nef orf pef raf rw2 srw"
_UNSUPPORTED = f"dcm eps exr heic heif hif jxl svg {_CAMERA_RAW}"
_DOCUMENT = "csv json jsonl mat npy npz ods parquet pkl tsv txt xls xlsx xml yaml yml"
_OTHER = f"""aae bak bin cache crdownload db gz h5 htm html ini ipynb lock log md mov mp4 part pdf pt pth py safetensors
    tar tmp xmp zip {_DOCUMENT}"""
_KINDS = {
    suffix: kind
    for kind, suffixes in ((Kind.IMAGE, _IMAGE), (Kind.UNSUPPORTED, _UNSUPPORTED), (Kind.OTHER, _OTHER))
    for suffix in suffixes.split()
}
_JUNK = frozenset(["__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"])


def kind_of(name: str) -> Kind:
    _, dot, suffix = name.rpartition(".")
    return _KINDS.get(suffix.lower(), Kind.UNKNOWN) if dot else Kind.UNKNOWN


def is_document(name: str) -> bool:
    """Return whether files of this type can hold labels or a split. Office's lock files begin with ~$."""
    return name.rpartition(".")[2].lower() in _DOCUMENT.split() and not name.startswith("~$")


def is_camera_raw(name: str) -> bool:
    """Return whether the name is that of a camera's raw file.

    Most of these open as a TIFF, which would give their small preview in place of the photograph.
    """
    return os.path.splitext(name)[1][1:].lower() in _CAMERA_RAW.split()


def is_junk(name: str) -> bool:
    """Return whether this is a hidden file, an editor's backup or a folder that an operating system leaves behind."""
    return name[0] == "." or name[-1] == "~" or name in _JUNK

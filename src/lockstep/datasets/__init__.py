"""Image data sets, and the cache that they share. Importing this package loads neither torch nor NumPy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lockstep.datasets.cache import cache_dir, once

if TYPE_CHECKING:
    from lockstep.datasets.cifar import cifar10
    from lockstep.datasets.decoding import read_image
    from lockstep.datasets.downloads import download
    from lockstep.datasets.folders import image_folder
    from lockstep.datasets.idx import mnist
    from lockstep.datasets.images import Images
    from lockstep.datasets.listing import find_images

__all__ = ["Images", "cache_dir", "cifar10", "download", "find_images", "image_folder", "mnist", "once", "read_image"]

_HOMES = {
    "Images": "images",
    "cifar10": "cifar",
    "download": "downloads",
    "find_images": "listing",
    "image_folder": "folders",
    "mnist": "idx",
    "read_image": "decoding",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lockstep.datasets' has no attribute {name!r}")
    return getattr(import_module(f"lockstep.datasets.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)

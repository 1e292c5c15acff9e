"""Images, tokens, shards and mixtures, and the cache. Importing this package loads neither torch nor NumPy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lockstep.datasets.cache import cache_dir, once
from lockstep.user_text import read_rows, read_text

if TYPE_CHECKING:
    from lockstep.data.sampling.buckets import Buckets
    from lockstep.data.sampling.mix import Mix
    from lockstep.datasets.cifar import cifar10
    from lockstep.datasets.decoding import read_image
    from lockstep.datasets.downloads import download
    from lockstep.datasets.folders import image_folder
    from lockstep.datasets.idx import mnist
    from lockstep.datasets.images import Images
    from lockstep.datasets.listing import find_images
    from lockstep.datasets.shards import Shards
    from lockstep.datasets.tokens import Tokens

__all__ = [
    "Buckets", "Images", "Mix", "Shards", "Tokens", "cache_dir", "cifar10", "download", "find_images", "image_folder",
    "mnist", "once", "read_image", "read_rows", "read_text",
]  # fmt: skip

_HOMES = {
    "Buckets": "data.sampling.buckets",
    "Images": "datasets.images",
    "Mix": "data.sampling.mix",
    "Shards": "datasets.shards",
    "Tokens": "datasets.tokens",
    "cifar10": "datasets.cifar",
    "download": "datasets.downloads",
    "find_images": "datasets.listing",
    "image_folder": "datasets.folders",
    "mnist": "datasets.idx",
    "read_image": "datasets.decoding",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lockstep.datasets' has no attribute {name!r}")
    return getattr(import_module(f"lockstep.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)

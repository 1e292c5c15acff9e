"""Which function stands in for which of torch's kernels, while Lockstep works on a GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lockstep import compat
from lockstep.compute.operators import indexing, libraries, losses, pooling, resizing, sampling

# torch 2.11 to 2.14 all lack a deterministic kernel for each of these. Its docs are no guide to that:
# they list reflection_pad2d, which has one, and leave out adaptive_max_pool3d, which has none.
# tests/gpu/test_operators.py fails if the installed torch no longer refuses one of them.
KERNELS: dict[str, Callable[..., Any]] = {
    "nll_loss2d_forward": losses.pixel_loss,
    "_ctc_loss_backward": losses.ctc_backward,
    "_adaptive_avg_pool2d_backward": partial(pooling.adaptive_average_backward, axes=2),
    "_adaptive_avg_pool3d_backward": partial(pooling.adaptive_average_backward, axes=3),
    "adaptive_max_pool2d_backward": partial(pooling.adaptive_max_backward, axes=2),
    "adaptive_max_pool3d_backward": partial(pooling.adaptive_max_backward, axes=3),
    "avg_pool3d_backward": pooling.average_3d_backward,
    "max_pool3d_with_indices_backward": pooling.max_3d_backward,
    "fractional_max_pool2d_backward": pooling.fractional_max_backward,
    "fractional_max_pool3d_backward": pooling.fractional_max_backward,
    "max_unpool2d": pooling.max_unpool,
    "max_unpool3d": pooling.max_unpool,
    "upsample_linear1d_backward": resizing.resize_backward,
    "upsample_bilinear2d_backward": partial(resizing.resize_backward, keep_layout=True),
    "upsample_trilinear3d_backward": partial(resizing.resize_backward, keep_layout=True),
    "upsample_bicubic2d_backward": partial(resizing.resize_backward, is_cubic=True),
    "_upsample_bilinear2d_aa_backward": partial(resizing.resize_backward, antialias=True, keep_layout=True),
    "_upsample_bicubic2d_aa_backward": partial(resizing.resize_backward, is_cubic=True, antialias=True),
    "reflection_pad1d_backward": partial(resizing.pad_backward, reflect=True),
    "reflection_pad3d_backward": partial(resizing.pad_backward, reflect=True),
    "replication_pad1d_backward": partial(resizing.pad_backward, reflect=False),
    "replication_pad2d_backward": partial(resizing.pad_backward, reflect=False),
    "replication_pad3d_backward": partial(resizing.pad_backward, reflect=False),
    "grid_sampler_2d_backward": sampling.grid_sample_backward,
    "grid_sampler_3d_backward": sampling.grid_sample_backward,
    "cudnn_grid_sampler_backward": sampling.cudnn_grid_sample_backward,
    "_embedding_bag_dense_backward": indexing.embedding_bag_backward,
    "put_": indexing.put_,
    "bincount": indexing.bincount,
    "histc": indexing.histc,
    "median.dim": indexing.median,
    "nanmedian.dim": indexing.median,
}


@compat.overlapping
@contextmanager
def in_place() -> Iterator[None]:
    """Use these kernels on CUDA tensors, and have other libraries take the routes that go with them."""
    with (
        compat.replacing_kernels(KERNELS, "CUDA"),
        compat.without_slow_decompositions(),
        libraries.with_other_kernels(),
    ):
        yield

"""Each replaced kernel against torch's own. On a CPU the same functions stand in for the CPU's kernels."""

import math
from contextlib import contextmanager
from functools import partial

import null_cuda
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from lockstep import compat
from lockstep.compute import determinism
from lockstep.compute.operators import pooling, sampling, sums, table

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
# A half type's result is the 32-bit result rounded once. A sum that was kept in 16 bits would be further off.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 3e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11}
CPU_KERNELS = {name: function for name, function in table.KERNELS.items() if not name.startswith("cudnn")}
aten = torch.ops.aten


@contextmanager
def replaced(device, scratch_bytes=sums.SCRATCH_BYTES, most_turns=pooling._MOST_TURNS):
    add = pooling._add_to_distinct_cells

    def add_if_distinct(cells, places, values):
        # A CPU gives the same bits even where two values meet in a cell. A GPU would not.
        assert places.is_cuda or places.sort().values.diff().all()
        add(cells, places, values)

    with (
        compat.replaced(sums, "SCRATCH_BYTES", scratch_bytes),
        compat.replaced(pooling, "_MOST_TURNS", most_turns),
        compat.replaced(pooling, "_add_to_distinct_cells", add_if_distinct),
        determinism.enforced(1, torch.device(device)),
        table.in_place() if device == "cuda" else compat.replacing_kernels(CPU_KERNELS, "CPU"),
    ):
        yield


def numbers(data, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(data.draw(st.integers(0, 9))))


def integers(data, below, *shape):
    return torch.randint(below, shape, generator=torch.Generator().manual_seed(data.draw(st.integers(0, 9))))


def several(data, count, low, high):
    return [data.draw(st.integers(low, high)) for _ in range(count)]


def pictures(data, sizes, may_lack_batch=True):
    """A batch, which may be empty, channels-last or every other value of a larger one; or a single example."""
    kinds = ["plain", "channels-last", "strided", "empty", *["single"] * may_lack_batch]
    kind = data.draw(st.sampled_from(kinds))
    examples, channels = several(data, 2, 1, 3)
    batch = numbers(data, 0 if kind == "empty" else examples, channels, *sizes)
    if kind == "channels-last":
        return batch.movedim(1, -1).contiguous().movedim(-1, 1)
    if kind == "strided":
        return torch.stack([batch, batch], -1)[..., 0]
    return batch[0] if kind == "single" else batch


def agrees(data, device, function, *inputs, dtypes=FLOATS, roundings=1, takes_any_layout=True):
    """Compare the value and the gradients with those of torch's kernels, which work in 32 bits or more."""
    dtype = data.draw(st.sampled_from(dtypes))
    inputs = [tensor.to(device, dtype) for tensor in inputs]
    poison = data.draw(st.sampled_from([None, None, math.nan, math.inf]))
    is_reversed = takes_any_layout and data.draw(st.booleans())

    def outcome(work_type, grad=None):
        leaves = [tensor.to(work_type).detach().requires_grad_() for tensor in inputs]
        torch.manual_seed(0)
        value = function(*leaves)
        if grad is None:
            grad = numbers(data, *value.shape).to(device, dtype)
            if poison is not None and grad.numel():
                grad.view(-1)[data.draw(st.integers(0, grad.numel() - 1))] = poison
            if is_reversed and grad.ndim > 2:
                grad = grad.movedim(1, -1).contiguous().movedim(-1, 1)
        return grad, [value.detach(), *torch.autograd.grad(value, leaves, grad.to(work_type))]

    grad, expected = outcome(sums.wide(dtype))
    scratch_bytes = data.draw(st.sampled_from([sums.SCRATCH_BYTES, 3000, 300]))
    with replaced(device, scratch_bytes, most_turns=data.draw(st.sampled_from([1000, 0]))):
        found = outcome(dtype, grad)[1]
        again = outcome(dtype, grad)[1]
    if device == "cuda":
        null_cuda.stop_before_values()
    torch.testing.assert_close(again, found, rtol=0, atol=0, equal_nan=True)
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert ours.dtype == dtype and ours.shape == theirs.shape
        is_finite = theirs.isfinite()
        # What is not finite spreads no further than in torch, and does not vanish.
        assert ours[is_finite].isfinite().all()
        assert number > 1 or ours.isfinite().all() == is_finite.all() or function.__name__ == "sample"
        # The value comes from torch's kernel, which may round a half type more than once.
        tolerance = TOLERANCE[dtype] * (8 if number == 0 else roundings)
        floor = tolerance if number == 0 or roundings > 1 else min(tolerance, TOLERANCE[torch.float32])
        torch.testing.assert_close(ours[is_finite].to(theirs.dtype), theirs[is_finite], rtol=tolerance, atol=floor)


RESIZING = {
    "upsample_linear1d": 1,
    "upsample_bilinear2d": 2,
    "upsample_trilinear3d": 3,
    "upsample_bicubic2d": 2,
    "_upsample_bilinear2d_aa": 2,
    "_upsample_bicubic2d_aa": 2,
}


@on_each_device
@pytest.mark.parametrize("name", RESIZING)
@given(data=st.data())
def test_resizing(device, name, data):
    axes = RESIZING[name]
    sizes = several(data, axes, 1, 7 if axes == 3 else 20)
    if data.draw(st.booleans()):
        factors = [data.draw(st.sampled_from([0.3, 0.5, 0.77, 1.0, 1.5, 2.0, 3.1])) for _ in sizes]
        wanted = [math.floor(size * factor) for size, factor in zip(sizes, factors, strict=True)]
        # torch's CPU kernels ignore the factor of an axis that keeps its size. Its CUDA kernels do not.
        assume(all(new and (new != old or f == 1) for new, old, f in zip(wanted, sizes, factors, strict=True)))
    else:
        factors = [None] * axes
        wanted = several(data, axes, 1, 9 if axes == 3 else 30)
    align_corners = data.draw(st.booleans())

    class Resize(torch.autograd.Function):
        """The CPU has no antialiasing of half types, so the forward pass is made in 32 bits."""

        @staticmethod
        def forward(context, x):
            context.shape = x.shape
            return getattr(aten, name)(x.to(sums.wide(x.dtype)), wanted, align_corners, *factors).to(x.dtype)

        @staticmethod
        def backward(context, grad):
            return getattr(aten, f"{name}_backward")(grad, wanted, context.shape, align_corners, *factors)

    agrees(data, device, Resize.apply, pictures(data, sizes, may_lack_batch=False))


@on_each_device
@pytest.mark.parametrize(
    ("mode", "axes"), [("reflection", 1), ("reflection", 3), *[("replication", n) for n in (1, 2, 3)]]
)
@given(data=st.data())
def test_padding(device, mode, axes, data):
    sizes = several(data, axes, 1, 6)
    padding = []
    for size in reversed(sizes):
        before = data.draw(st.integers(1 - size, size - 1 if mode == "reflection" else 9))
        after = data.draw(st.integers(1 - size - min(before, 0), size - 1 if mode == "reflection" else 9))
        padding += [before, after]
    pad = getattr(aten, f"{mode}_pad{axes}d")
    agrees(data, device, lambda x: pad(x, padding), pictures(data, sizes))


@on_each_device
@pytest.mark.parametrize("kind", ["avg", "max"])
@pytest.mark.parametrize("axes", [1, 2, 3])
@given(data=st.data())
def test_adaptive_pooling(device, kind, axes, data):
    x = pictures(data, several(data, axes, 1, 9))
    wanted = several(data, axes, 1, 7)
    pool = getattr(F, f"adaptive_{kind}_pool{axes}d")
    # Where windows do not overlap, the gradient is torch's, which divides by each axis's size in turn.
    is_torchs = all(size % count == 0 for size, count in zip(x.shape[-axes:], wanted, strict=True))
    agrees(data, device, lambda x: pool(x, wanted), x, roundings=4 if is_torchs else 1)


def windows(data):
    """Return the kernel size, the stride and the padding of a pool, each in one of the forms that torch takes."""
    count = data.draw(st.sampled_from([3, 1]))
    kernel = several(data, count, 1, 4)
    stride = several(data, count, 1, 3) if data.draw(st.integers(0, 5)) < 5 else []
    return kernel, stride, [data.draw(st.integers(0, size // 2)) for size in kernel]


@on_each_device
@given(data=st.data())
def test_average_pooling_in_3d(device, data):
    options = (*windows(data), data.draw(st.booleans()), data.draw(st.booleans()))
    divisor = data.draw(st.sampled_from([None, None, 1, 5]))
    x = pictures(data, several(data, 3, 4, 8))
    dtypes = FLOATS
    if device == "cpu" and not overlaps(*options[:2]):
        dtypes = FLOATS[:2]  # this is left to torch, which has no CPU kernel for half types

    class Pool(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return F.avg_pool3d(x.to(sums.wide(x.dtype)), *options, divisor).to(x.dtype)

        @staticmethod
        def backward(context, grad):
            return aten.avg_pool3d_backward(grad, *context.saved_tensors, *options, divisor)

    agrees(data, device, Pool.apply, x, dtypes=dtypes, roundings=1 if overlaps(*options[:2]) else 4)


def overlaps(kernel, stride):
    return any(step < size for size, step in zip(kernel, stride or kernel, strict=True))


@on_each_device
@given(data=st.data())
def test_max_pooling_in_3d(device, data):
    options = (*windows(data), several(data, 3, 1, 2), data.draw(st.booleans()))
    x = pictures(data, several(data, 3, 7, 9))
    if data.draw(st.booleans()):
        x = x.round()  # with ties
    with_indices = data.draw(st.booleans())

    def pool(x):
        return F.max_pool3d(x, *options, return_indices=True)[0] if with_indices else F.max_pool3d(x, *options)

    # Without a batch axis, torch's CPU kernel refuses a gradient that looks channels-last.
    agrees(data, device, pool, x, takes_any_layout=x.ndim == 5)


@given(data=st.data())
def test_pooling_is_left_to_torch_only_where_no_cell_is_in_two_windows(data):
    kernel, stride, padding = windows(data)
    wanted = several(data, 3, 1, 3)
    gaps = several(data, 3, 1, 2)
    x = numbers(data, 1, *[data.draw(st.sampled_from([7, 8, 12])) for _ in range(3)])
    left_to_torch = []

    def torch_kernel(grad, *arguments):
        left_to_torch.append(name)

    def is_in_two_windows(pool):
        # A cell that is far above the rest shows in each window that it is in. One line along each axis will do.
        cells = torch.zeros(sum(x.shape[1:]), *x.shape)
        lines = [
            (0, *[i if other == axis else 0 for other in range(3)])
            for axis in range(3)
            for i in range(x.shape[1 + axis])
        ]
        for picture, cell in zip(cells, lines, strict=True):
            picture[cell] = 1
        return ((pool(cells) > 0).flatten(1).sum(1) > 1).any()

    pools = {
        "adaptive": partial(F.adaptive_avg_pool3d, output_size=wanted),
        "average": lambda x: F.avg_pool3d(x, kernel, stride, padding),
        "max": lambda x: F.max_pool3d(x, kernel, stride, padding, gaps),
    }
    for name, pool in pools.items():
        grad = pool(x)
        indices = torch.zeros_like(grad, dtype=torch.int64)
        if name == "adaptive":
            pooling.adaptive_average_backward(torch_kernel, grad, x, axes=3)
            pooling.adaptive_max_backward(torch_kernel, grad, x, indices, axes=3)
        elif name == "average":
            pooling.average_3d_backward(torch_kernel, grad, x, kernel, stride, padding, False, True, None)
        else:
            pooling.max_3d_backward(torch_kernel, grad, x, kernel, stride, padding, gaps, False, indices)
    assert not any(is_in_two_windows(pools[name]) for name in left_to_torch)


@on_each_device
@pytest.mark.parametrize("axes", [2, 3])
@settings(max_examples=25)
@given(data=st.data())
def test_fractional_max_pooling(device, axes, data):
    kernel = several(data, axes, 1, 3)
    wanted = several(data, axes, 1, 4)
    x = pictures(data, several(data, axes, 7, 9))
    examples = len(x) if x.ndim == axes + 2 else 1
    draws = (integers(data, 8, examples, x.shape[-axes - 1], axes) / 8).to(device)
    pool = getattr(F, f"fractional_max_pool{axes}d")

    def fractional(x):
        return pool(x, kernel, wanted, _random_samples=draws.to(x.dtype))

    # torch places the windows in the input's type, so those of a half type are others.
    agrees(data, device, fractional, x, dtypes=FLOATS[:2])


def test_fractional_pooling_whose_last_two_windows_rounding_has_put_at_one_place():
    x = torch.arange(81.0).view(1, 1, 9, 9).requires_grad_()
    draws = torch.full((1, 1, 2), 1 - 2**-24)

    def gradient():
        return torch.autograd.grad(F.fractional_max_pool2d(x, 1, 9, _random_samples=draws).sum(), x)[0]

    expected = gradient()
    assert expected.max() == 4
    with replaced("cpu"):
        assert torch.equal(gradient(), expected)


@on_each_device
@pytest.mark.parametrize("axes", [1, 2, 3])
@settings(max_examples=25)
@given(data=st.data())
def test_unpooling_keeps_the_last_value_for_a_cell_as_a_cpu_does(device, axes, data):
    x = pictures(data, several(data, axes, 4, 7))
    pooled, indices = getattr(F, f"max_pool{axes}d")(x, 3, 2, 1, return_indices=True)
    values = numbers(data, *pooled.shape).to(data.draw(st.sampled_from(FLOATS)))
    unpool = partial(getattr(F, f"max_unpool{axes}d"), kernel_size=3, stride=2, padding=1, output_size=x.shape[-axes:])
    with replaced(device, data.draw(st.sampled_from([sums.SCRATCH_BYTES, 300]))):
        found = unpool(values.to(device), indices.to(device))
    if device == "cuda":
        null_cuda.stop_before_values()
    assert torch.equal(found.cpu(), unpool(values, indices))


@on_each_device
@pytest.mark.parametrize(
    ("mode", "axes"), [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3), ("nearest", 3)]
)
@given(data=st.data())
def test_grid_sampling(device, mode, axes, data):
    x = pictures(data, several(data, axes, 1, 6), may_lack_batch=False)
    grid = numbers(data, len(x), *several(data, axes, 1, 4), axes) * data.draw(st.sampled_from([0.6, 3]))
    if data.draw(st.booleans()):
        grid = (grid * 4).round() / 4  # on the cells, between them and on the edges
    padding = data.draw(st.sampled_from(["zeros", "border", "reflection"]))
    align_corners = data.draw(st.booleans())

    class Sample(torch.autograd.Function):
        """The CPU's forward kernel would round a half type's coordinates, which the GPU's does not."""

        @staticmethod
        def forward(context, x, grid):
            context.save_for_backward(x, grid)
            wide = sums.wide(x.dtype)
            return F.grid_sample(x.to(wide), grid.to(wide), mode, padding, align_corners).to(x.dtype)

        @staticmethod
        def backward(context, grad):
            codes = F.GRID_SAMPLE_INTERPOLATION_MODES[mode], F.GRID_SAMPLE_PADDING_MODES[padding]
            backward = getattr(aten, f"grid_sampler_{axes}d_backward")
            return backward(grad, *context.saved_tensors, *codes, align_corners, [True, True])

    def sample(x, grid):
        is_half = x.element_size() == 2
        return Sample.apply(x, grid) if is_half else F.grid_sample(x, grid, mode, padding, align_corners)

    agrees(data, device, sample, x, grid)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_a_point_that_is_not_finite_spoils_no_other_points_gradient(mode, padding):
    x = torch.ones(1, 1, 9, 9, requires_grad=True)
    grid = torch.tensor([[[[0.1, 0.05], [math.nan, 0.9], [math.inf, -math.inf], [1e30, 0.9]]]])
    sample = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=False)
    (expected,) = torch.autograd.grad(sample(x, grid[:, :, :1]).sum(), x)
    codes = F.GRID_SAMPLE_INTERPOLATION_MODES[mode], F.GRID_SAMPLE_PADDING_MODES[padding]
    found, _ = sampling.grid_sample_backward(None, torch.ones(1, 1, 1, 4), x, grid, *codes, False, [True, False])
    assert found.isfinite().all()
    torch.testing.assert_close(found[..., 2:7, 2:7], expected[..., 2:7, 2:7])


def test_cudnns_grid_sampler_is_the_one_with_aligned_corners():
    torch.manual_seed(0)
    x = torch.randn(2, 3, 4, 5, requires_grad=True)
    grid = torch.randn(2, 3, 3, 2, requires_grad=True)
    grad = torch.randn(2, 3, 3, 3)
    expected = torch.autograd.grad(F.grid_sample(x, grid, align_corners=True), (x, grid), grad)
    with replaced("cpu"):
        torch.testing.assert_close(sampling.cudnn_grid_sample_backward(None, x, grid, grad), expected)


@on_each_device
@settings(max_examples=100)
@given(data=st.data())
def test_the_loss_over_pixels(device, data):
    scores = pictures(data, several(data, data.draw(st.integers(1, 3)), 1, 5), may_lack_batch=False)
    classes = scores.shape[1]
    target = integers(data, classes, len(scores), *scores.shape[2:])
    ignored = data.draw(st.sampled_from([-100, 0, 255]))
    target[integers(data, 4, *target.shape) < data.draw(st.sampled_from([0, 1, 4]))] = ignored
    if data.draw(st.booleans()):
        scores.movedim(1, -1)[target == ignored] = -math.inf
    weight = (integers(data, 5, classes) / 4).to(device) if data.draw(st.booleans()) else None
    reduction = data.draw(st.sampled_from(["mean", "sum", "none"]))

    def loss(scores):
        weights = None if weight is None else weight.to(scores.dtype)
        if device == "cpu":
            scores = scores.contiguous()  # torch's backward pass takes no other layout there
        return F.nll_loss(-scores.abs(), target.to(device), weights, ignore_index=ignored, reduction=reduction)

    agrees(data, device, loss, scores, roundings=4)


def test_the_loss_over_many_pixels_is_added_in_32_bits():
    log_probs = torch.full((2, 3, 64, 64), -1.0, dtype=torch.bfloat16)
    with replaced("cpu"):
        assert F.nll_loss(log_probs, torch.ones(2, 64, 64, dtype=torch.int64), reduction="sum") == 2 * 64 * 64


@on_each_device
@settings(max_examples=150)
@given(data=st.data())
def test_the_ctc_loss(device, data):
    frames, examples, classes = (
        data.draw(st.integers(1, 12)),
        data.draw(st.integers(1, 3)),
        data.draw(st.integers(2, 5)),
    )
    blank = data.draw(st.integers(0, classes - 1))
    input_lengths = [frames - less for less in several(data, examples, 0, frames)]
    target_lengths = several(data, examples, 0, 5)  # some are too long for their frames
    targets = (blank + 1 + integers(data, classes - 1, examples, 6)) % classes
    rows = [row[:length] for row, length in zip(targets, target_lengths, strict=True)]
    if data.draw(st.booleans()):
        targets = torch.cat(rows)
    else:
        targets = torch.stack([F.pad(row, (0, 6 - len(row)), value=-100) for row in rows])
    lengths = [input_lengths, target_lengths]
    if data.draw(st.booleans()):
        lengths = [torch.tensor(each, device=device) for each in lengths]
    options = (blank, data.draw(st.sampled_from(["none", "mean", "sum"])), data.draw(st.booleans()))

    def loss(scores):
        return F.ctc_loss(scores.log_softmax(2).transpose(0, 1), targets.to(device), *lengths, *options)

    # torch has no CTC loss for half types.
    agrees(data, device, loss, numbers(data, examples, frames, classes), dtypes=FLOATS[:2])


@on_each_device
@given(data=st.data())
def test_the_maximum_of_a_bag_of_embeddings(device, data):
    rows, features = several(data, 2, 1, 6)
    sizes = several(data, data.draw(st.integers(1, 5)), 0, 4)
    index_type = data.draw(st.sampled_from([torch.int64, torch.int32]))
    words = integers(data, rows, sum(sizes)).to(device, index_type)
    with_last = data.draw(st.booleans())
    offsets = torch.tensor([0, *(sizes if with_last else sizes[:-1])]).cumsum(0).to(device, index_type)
    mode = data.draw(st.sampled_from(["max", "max", "max", "sum"]))
    options = {"mode": mode, "include_last_offset": with_last, "padding_idx": data.draw(st.sampled_from([None, 0]))}

    def bags(weights):
        return F.embedding_bag(words, weights, offsets, **options)

    agrees(data, device, bags, numbers(data, rows, features), dtypes=FLOATS if mode == "max" else FLOATS[:2])


@on_each_device
@given(data=st.data())
def test_take_and_put(device, data):
    x = pictures(data, several(data, 2, 1, 3))
    index = integers(data, 2 * x.numel() or 1, data.draw(st.integers(0, 30)) if x.numel() else 0) - x.numel()
    agrees(data, device, lambda x: x.take(index.to(device)), x)

    source = numbers(data, len(index))
    accumulate = data.draw(st.booleans())
    with replaced(device):
        found = x.to(device, copy=True).put_(index.to(device), source.to(device), accumulate)
    torch.testing.assert_close(found.cpu(), x.put(index, source, accumulate))


@on_each_device
@given(data=st.data())
def test_counting(device, data):
    count = data.draw(st.integers(0, 30))
    values = integers(data, 6, count).to(device, data.draw(st.sampled_from([torch.int64, torch.uint8])))
    weights = (numbers(data, count) * 4).to(device, data.draw(st.sampled_from([*FLOATS, torch.int32])))
    least = data.draw(st.integers(0, 9))

    def counts():
        return values.bincount(weights, least), values.bincount(minlength=least), weights.float().histc(5, -3, least)

    expected = counts()
    with replaced(device):
        found = counts()
    if device == "cuda":
        null_cuda.stop_before_values()
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@on_each_device
@pytest.mark.parametrize("median", [torch.median, torch.nanmedian])
@given(data=st.data())
def test_a_medians_position_is_the_first_that_has_its_value(device, median, data):
    shape = several(data, data.draw(st.integers(0, 3)), 0, 5)
    axis = data.draw(st.integers(-1, max(len(shape), 1) - 1))
    assume(not shape or shape[axis])
    x = integers(data, 4, *shape).to(device, data.draw(st.sampled_from([*FLOATS, torch.int64])))
    if x.is_floating_point() and data.draw(st.booleans()):
        x = x.masked_fill(x == 3, math.nan)
    keepdim = data.draw(st.booleans())
    expected = median(x, axis, keepdim)
    with replaced(device):
        found = median(x, axis, keepdim)
    if device == "cuda":
        null_cuda.stop_before_values()
    torch.testing.assert_close(found.values, expected.values, rtol=0, atol=0, equal_nan=True)
    assert found.indices.shape == expected.indices.shape
    lines = x.movedim(axis, -1).reshape(found.values.numel(), shape[axis] if shape else 1).nan_to_num(3).tolist()
    medians = expected.values.flatten().nan_to_num(3).tolist()
    assert found.indices.flatten().tolist() == [line.index(value) for line, value in zip(lines, medians, strict=True)]


def test_a_gradient_penalty_under_autocast_gets_the_second_derivatives_in_full_precision():
    def penalty_gradient():
        x = torch.randn(2, 2, 5, 7, generator=torch.Generator().manual_seed(0), requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16):
            y = F.interpolate(F.pad(x, (2, 1, 0, 3), "replicate"), (11, 6), mode="bicubic")
            (first,) = torch.autograd.grad(F.adaptive_avg_pool2d(y, (3, 4)).sin().sum(), x, create_graph=True)
            return torch.autograd.grad(first.square().sum(), x)

    expected = penalty_gradient()
    with replaced("cpu"):
        torch.testing.assert_close(penalty_gradient(), expected)

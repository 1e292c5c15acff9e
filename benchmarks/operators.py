"""Lockstep's deterministic kernels against torch's own, at real sizes: one by one, and in whole models."""

import argparse
import math
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import lockstep
from benchmarks.measuring import Figure, Stopwatch, alternate, isolated, ratios
from lockstep.compute import determinism
from lockstep.compute.operators import table

_aten = torch.ops.aten
_CUDA = torch.device("cuda")
_LARGEST_ERROR = 1e-3  # of the largest value. A sum of thousands of terms in any order stays well inside that


@dataclass(frozen=True)
class Case:
    """A call of one operator, on inputs from a normal distribution."""

    function: Callable[..., torch.Tensor]
    shapes: tuple[tuple[int, ...], ...]
    waits: bool = False
    """Whether torch's own kernel waits for the GPU, so that no graph can hold it."""
    takes_half: bool = True
    """Whether torch's own kernel takes bfloat16."""


def _case(function: Callable[..., torch.Tensor], *shapes: tuple[int, ...], **options: Any) -> Case:
    return Case(partial(function, **options), shapes)


def _labels(below: int, *shape: int) -> torch.Tensor:
    return (torch.arange(math.prod(shape), device=_CUDA) * 7919 % below).view(shape)


def _ctc(scores: torch.Tensor) -> torch.Tensor:
    frames, examples, classes = scores.shape
    return F.ctc_loss(
        scores.log_softmax(2), 1 + _labels(classes - 1, examples, 40), [frames] * examples, [40] * examples
    )


def _largest_in_bags(weights: torch.Tensor) -> torch.Tensor:
    return F.embedding_bag(_labels(len(weights), 512, 64), weights, mode="max")


def _unpool(x: torch.Tensor) -> torch.Tensor:
    pool, unpool = (F.max_pool2d, F.max_unpool2d) if x.ndim == 4 else (F.max_pool3d, F.max_unpool3d)
    return unpool(*pool(x, 2, return_indices=True), 2)


def _sample(x: torch.Tensor, grid: torch.Tensor, mode: str = "bilinear", align_corners: bool = False) -> torch.Tensor:
    return F.grid_sample(x, grid / 2, mode, align_corners=align_corners)


_SOUND = (16, 128, 8192)
_FEATURES = (8, 256, 64, 64)
_VIDEO = (8, 64, 16, 56, 56)

CASES = {
    "the loss over pixels": _case(lambda x: F.cross_entropy(x, _labels(21, 8, 512, 512)), (8, 21, 512, 512)),
    "the CTC loss": Case(_ctc, ((200, 32, 1024),), waits=True, takes_half=False),
    "adaptive average pooling": _case(F.adaptive_avg_pool2d, _FEATURES, output_size=6),
    "adaptive average pooling, with no overlap": _case(F.adaptive_avg_pool2d, _FEATURES, output_size=2),
    "adaptive average pooling in 3-D": _case(F.adaptive_avg_pool3d, _VIDEO, output_size=5),
    "adaptive max pooling": _case(F.adaptive_max_pool2d, _FEATURES, output_size=6),
    "adaptive max pooling in 3-D": _case(F.adaptive_max_pool3d, _VIDEO, output_size=5),
    "average pooling in 3-D": _case(F.avg_pool3d, _VIDEO, kernel_size=3, stride=2, padding=1),
    "average pooling in 3-D, with no overlap": _case(F.avg_pool3d, _VIDEO, kernel_size=2),
    "max pooling in 3-D": _case(F.max_pool3d, _VIDEO, kernel_size=3, stride=2, padding=1),
    "max pooling in 3-D, with indices": _case(lambda x: F.max_pool3d_with_indices(x, 3, 2, 1)[0], _VIDEO),
    "max pooling in 3-D, with wide windows": _case(F.max_pool3d, (2, 64, 16, 28, 28), kernel_size=5, stride=1),
    "max pooling in 3-D, with no overlap": _case(F.max_pool3d, _VIDEO, kernel_size=2),
    "fractional max pooling": _case(F.fractional_max_pool2d, _FEATURES, kernel_size=2, output_size=45),
    "fractional max pooling in 3-D": _case(F.fractional_max_pool3d, _VIDEO, kernel_size=2, output_size=(11, 40, 40)),
    "unpooling": _case(_unpool, _FEATURES),
    "unpooling in 3-D": _case(_unpool, _VIDEO),
    "linear resizing": _case(F.interpolate, _SOUND, scale_factor=2, mode="linear"),
    "bilinear resizing": _case(F.interpolate, (8, 21, 64, 64), size=512, mode="bilinear"),
    "trilinear resizing": _case(F.interpolate, (2, 32, 48, 48, 48), scale_factor=2, mode="trilinear"),
    "bicubic resizing": _case(F.interpolate, (1, 768, 14, 14), size=24, mode="bicubic"),
    "antialiased bilinear resizing": _case(F.interpolate, (16, 3, 512, 512), size=224, mode="bilinear", antialias=True),
    "antialiased bicubic resizing": _case(F.interpolate, (1, 768, 37, 37), size=16, mode="bicubic", antialias=True),
    "reflection padding in 1-D": _case(F.pad, _SOUND, pad=(3, 3), mode="reflect"),
    "reflection padding in 3-D": _case(F.pad, _VIDEO, pad=(1,) * 6, mode="reflect"),
    # F.pad does not reach these kernels in deterministic mode. TorchScript does.
    "replication padding in 1-D": _case(_aten.replication_pad1d, _SOUND, padding=(3, 3)),
    "replication padding": _case(_aten.replication_pad2d, _FEATURES, padding=(1,) * 4),
    "replication padding in 3-D": _case(_aten.replication_pad3d, _VIDEO, padding=(1, 1, 1, 1, 2, 0)),
    "grid_sample": _case(_sample, _FEATURES, (8, 64, 64, 2)),
    "grid_sample, by cuDNN": _case(_sample, _FEATURES, (8, 64, 64, 2), align_corners=True),
    "grid_sample, nearest": _case(_sample, _FEATURES, (8, 64, 64, 2), mode="nearest"),
    "grid_sample, bicubic": _case(_sample, _FEATURES, (8, 64, 64, 2), mode="bicubic"),
    "grid_sample in 3-D": _case(_sample, (1, 3, 96, 96, 96), (1, 96, 96, 96, 3)),
    "EmbeddingBag's maximum": Case(_largest_in_bags, ((50_000, 256),), takes_half=False),
    "take and put_": _case(lambda x: x.take(_labels(100_000, 1_000_000)), (100_000,)),
    "bincount with weights": Case(lambda x: _labels(100, len(x)).bincount(x.detach()), ((1_000_000,),), waits=True),
    "histc": Case(lambda x: x.detach().histc(100, -3, 3), ((1_000_000,),), takes_half=False),
    "median": _case(lambda x: x.median(1).values, (64, 4001)),
    "nanmedian": _case(lambda x: x.nanmedian(1).values, (64, 4001)),
}


def passes(
    case: Case, dtype: torch.dtype = torch.float32, channels_last: bool = False
) -> Callable[[], list[torch.Tensor]]:
    """Return a function that gives the case's value and its gradients, for the same inputs each time."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=dtype, device=_CUDA) for shape in case.shapes]
    if channels_last and inputs[0].ndim > 3:
        inputs[0] = inputs[0].movedim(1, -1).contiguous().movedim(-1, 1)

    def run() -> list[torch.Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        value = case.function(*leaves)
        grads = torch.autograd.grad(value, leaves, value.detach()) if value.requires_grad else []
        return [value.detach(), *grads]

    return run


def as_graph(run: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
    """Return the tensors that a CUDA graph of the function fills, and its replay."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run()
    return outputs, graph.replay


def as_lockstep_runs() -> ExitStack:
    stack = ExitStack()
    stack.enter_context(determinism.enforced(1, _CUDA))
    stack.enter_context(table.in_place())
    return stack


def _try(case: Case, is_dry: bool) -> tuple[list[list[torch.Tensor]], float]:
    """Return the results of five eager runs and of a replay, and the seconds that one takes in a graph."""
    run = passes(case)
    results = []
    for _ in range(5):
        torch.manual_seed(0)
        results.append(run())
    if not case.waits:
        outputs, run = as_graph(run)
        torch.manual_seed(0)
        run()
        results.append([tensor.clone() for tensor in outputs])
    watch = Stopwatch(3, 2 if is_dry else 50, "cuda")
    for _ in range(watch.total):
        run()
        watch.tick(float)
    return results, watch.result()["step"]


def _compare(name: str, is_dry: bool) -> tuple[Figure, list[str]]:
    """Return one case's figure, and its faults."""
    (expected, *_), torch_seconds = _try(CASES[name], is_dry)
    with as_lockstep_runs():
        (found, *others), seconds = _try(CASES[name], is_dry)
    errors = [
        ((ours - theirs).abs().max() / theirs.abs().max()).item() for ours, theirs in zip(found, expected, strict=True)
    ]
    faults = []
    if not all(error <= _LARGEST_ERROR for error in errors):
        faults.append(f"{name} is off from torch's kernel by {errors}")
    if not all(all(map(torch.equal, found, other)) for other in others):
        faults.append(f"{name} gives other bits each time")
    detail = f"{1e3 * seconds:.3g} ms, off by {max(errors):.0e}, {'FAULTY' if faults else 'equal bits'}"
    return Figure(f"{name}: time of both passes against torch's", [seconds / torch_seconds], detail=detail), faults


def measure_kernels(options: argparse.Namespace, scratch: Path) -> tuple[list[Figure], list[str]]:
    """Return the figures, or a line in their place in a dry run. Raise if a kernel is wrong or does not repeat."""
    compared = isolated(lambda: [_compare(name, options.dry_run) for name in CASES])
    if options.dry_run:
        return [], [f"operators: dry run, nothing measured. All {len(compared)} reached their ends."]
    faults = [fault for _, found in compared for fault in found]
    if faults:
        raise RuntimeError("\n".join(faults))
    return [figure for figure, _ in compared], []


@dataclass(frozen=True)
class Model:
    build: Callable[[], nn.Module]
    inputs: tuple[int, ...]
    labels: tuple[int, ...]

    def on_gpu(self) -> nn.Module:
        with _CUDA:
            return self.build()


def _deeplab() -> nn.Module:
    from torchvision.models.segmentation import deeplabv3_resnet50

    return deeplabv3_resnet50(weights_backbone=None, num_classes=21)


def _vit() -> nn.Module:
    import timm

    return timm.create_model("vit_base_patch16_224", dynamic_img_size=True, num_classes=21)


def _video_resnet() -> nn.Module:
    from torchvision.models.video import r3d_18

    model = r3d_18(num_classes=21)
    model.stem.append(nn.MaxPool3d(3, stride=2, padding=1))  # as in Hara et al.'s 3-D ResNets
    return model


MODELS = {
    "DeepLabV3 on 8 x 512 x 512": Model(_deeplab, (8, 3, 512, 512), (8, 512, 512)),
    "ViT-B on 32 x 384 x 384": Model(_vit, (32, 3, 384, 384), (32,)),
    "a 3-D ResNet-18 on 32 x 16 x 112 x 112": Model(_video_resnet, (32, 3, 16, 112, 112), (32,)),
}


def _loss(model: nn.Module, batch: Any) -> torch.Tensor:
    scores = model(batch[0])
    return F.cross_entropy(scores["out"] if isinstance(scores, dict) else scores, batch[1])


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4)


def _batch(model: Model) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(model.inputs), torch.randint(21, model.labels)


def _peaks() -> dict[str, float]:
    return {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}


def plain_loop(model: Model, watch: Stopwatch) -> dict[str, float]:
    network = model.on_gpu()
    optimizer = _optimizer(network)
    batch = [tensor.cuda() for tensor in _batch(model)]
    for _ in range(watch.total):
        with torch.autocast("cuda", torch.bfloat16):
            loss = _loss(network, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        watch.tick(float)
    return watch.result() | _peaks()


def _trainer(model: Model, run_dir: Path, **settings: Any) -> lockstep.Trainer:
    settings |= {"batch_size": model.inputs[0], "precision": "bf16"}
    return lockstep.Trainer(
        lockstep.Config(run_dir=run_dir, device="cuda", trackers=(), fresh=True, **settings),
        model=model.on_gpu,
        optimizer=_optimizer,
        step=lambda network, batch: {"loss": _loss(network, batch)},
        train=lockstep.Tensors(*_batch(model)),
    )


def default_fit(model: Model, run_dir: Path) -> dict[str, float]:
    """Return the peaks of `fit()`, which decides by itself whether to record graphs."""
    _trainer(model, run_dir, steps=4).fit()
    return _peaks()


def lockstep_loop(model: Model, watch: Stopwatch, run_dir: Path, graphs: bool) -> dict[str, float]:
    trainer = _trainer(model, run_dir, steps=watch.total, graphs=graphs)
    for _ in trainer.steps():
        watch.tick(float)
    outside = lockstep.Run(run_dir).launches()[0]["outside_promise"]
    if outside:
        raise RuntimeError(f"The run has left the promise: {outside}")
    return watch.result() | _peaks()


def measure_models(options: argparse.Namespace, scratch: Path) -> tuple[list[Figure], list[str]]:
    """Return the figures. A dry run has those of memory, since torch's allocator works there as it does on a GPU."""
    figures = []
    for name, model in MODELS.items():
        watch = Stopwatch(3, 1) if options.dry_run else Stopwatch(5, 30, "cuda")
        sides = {
            "plain": partial(plain_loop, model, watch),
            "default": partial(default_fit, model, scratch / "run"),
            "eager": partial(lockstep_loop, model, watch, scratch / "run", False),
            "graphs": partial(lockstep_loop, model, watch, scratch / "run", True),
        }
        results = alternate(sides, options.repeats)
        for side, words in (("default", "by default"), ("eager", "with graphs=False"), ("graphs", "with graphs=True")):
            is_timed = side != "default" and not options.dry_run
            for kind in ("allocated", "reserved", "step") if is_timed else ("allocated", "reserved"):
                ours, plain = ([run[kind] for run in results[each]] for each in (side, "plain"))
                what = "a step's time" if kind == "step" else f"peak {kind} memory"
                size = f"{1e3 * statistics.median(plain):.3g} ms" if kind == "step" else f"{plain[0] >> 20} MiB"
                title = f"{name}, {words}: {what} against a plain loop's"
                target = None if side == "graphs" and kind != "step" else 1.1  # graphs that are asked for take memory
                figures.append(Figure(title, ratios(ours, plain), at_most=target, detail=f"which is {size}"))
    return figures, []

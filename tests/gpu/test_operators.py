"""The replaced kernels in a job, and what they ask of a GPU. test_operator_values.py has their values."""

from contextlib import nullcontext
from functools import partial

import null_cuda
import pytest
import torch
import torch.nn.functional as F
from support import toys
from torch import nn

import lockstep
from benchmarks import operators
from benchmarks.measuring import Stopwatch, isolated
from lockstep import compat
from lockstep.checkpoint import starting_point
from lockstep.compute import determinism
from lockstep.compute.operators import sums, table
from lockstep.data.conventions import Conventions

CUDA = torch.device("cuda")


def test_each_kernel_that_is_replaced_is_one_that_torch_refuses_and_is_in_the_gpu_check(null_gpu):
    def refusals():
        refused = set()

        def try_torchs_first(name, torch_kernel, *arguments):
            try:
                torch_kernel(*arguments)
            except RuntimeError as error:
                assert determinism.refused_op(error)
                refused.add(name)
            else:
                accepted.add(name)
            return table.KERNELS[name](torch_kernel, *arguments)

        accepted = set()
        kernels = {name: partial(try_torchs_first, name) for name in table.KERNELS}
        replacing = compat.replacing_kernels(kernels, "CUDA")
        with determinism.enforced(1, CUDA), replacing, compat.without_slow_decompositions():
            for case in operators.CASES.values():
                operators.passes(case)()
        return refused, accepted

    refused, accepted = null_gpu.call(refusals).value
    assert refused | accepted == set(table.KERNELS)
    # These add with atomics too, but torch does not say so. From 2.14 on it does for cuDNN's sampler.
    assert accepted - refused <= {"adaptive_max_pool3d_backward", "cudnn_grid_sampler_backward"}


@pytest.mark.parametrize(("dtype", "channels_last"), [(torch.float32, False), (torch.bfloat16, True)])
def test_at_real_sizes_a_kernel_has_torchs_layout_and_little_more_memory_and_is_captured(
    null_gpu, dtype, channels_last
):
    def observe(case):
        run = operators.passes(case, dtype if case.takes_half else torch.float32, channels_last)
        torch.cuda.reset_peak_memory_stats()
        before = null_cuda.counters()
        layouts = [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in run()]
        syncs = (null_cuda.counters() - before).syncs
        peak = torch.cuda.max_memory_allocated()
        if not case.waits:
            operators.as_graph(run)
        return layouts, syncs, peak

    def both_ways():
        theirs = {name: observe(case) for name, case in operators.CASES.items()}
        with operators.as_lockstep_runs():
            return theirs, {name: observe(case) for name, case in operators.CASES.items()}

    theirs, ours = null_gpu.call(both_ways).value
    assert {name: found[0] for name, found in ours.items()} == {name: found[0] for name, found in theirs.items()}
    assert [name for name, case in operators.CASES.items() if ours[name][1] and not case.waits] == []
    more_bytes = {name: ours[name][2] - theirs[name][2] for name in ours}
    assert {name: more >> 20 for name, more in more_bytes.items() if more > 1.5 * sums.SCRATCH_BYTES} == {}


@pytest.mark.parametrize("name", [name for name in operators.MODELS if "ViT" not in name])  # its checkpoint has 1 GB
def test_a_real_model_trains_on_a_gpu_that_has_a_tenth_more_memory_than_a_plain_loop_takes(null_gpu, tmp_path, name):
    def plain():
        return operators.plain_loop(operators.MODELS[name], Stopwatch(1, 1))

    def ours():
        return operators.lockstep_loop(operators.MODELS[name], Stopwatch(2, 1), tmp_path, graphs=True)

    theirs = null_gpu.call(plain).value
    peaks = null_gpu.call(ours, memory_mb=int(1.1 * theirs["reserved"]) >> 20).value
    assert peaks["reserved"] <= 1.1 * theirs["reserved"]


def test_by_default_a_real_model_takes_a_tenth_more_memory_at_most_although_more_is_free(null_gpu, tmp_path):
    model = operators.MODELS["a 3-D ResNet-18 on 32 x 16 x 112 x 112"]
    theirs = null_gpu.call(lambda: operators.plain_loop(model, Stopwatch(1, 1))).value
    ours = null_gpu.call(lambda: operators.default_fit(model, tmp_path))
    assert ours.value["reserved"] <= 1.1 * theirs["reserved"]
    assert "Set graphs=True" in ours.output


class Segmenter(nn.Module):
    """It has a kernel of each family that torch refuses."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(1, 3, 3, padding=1, padding_mode="replicate")
        self.shift = nn.Parameter(torch.eye(2, 3))

    def forward(self, x):
        x = self.convolution(x)
        x = F.grid_sample(x, F.affine_grid(self.shift.expand(len(x), 2, 3), x.shape, False), align_corners=False)
        x = F.max_pool3d(x[:, None], 3, stride=1, padding=1)[:, 0] + x
        return F.interpolate(F.adaptive_avg_pool2d(x, 4), 6, mode="bilinear")


def segment(model, batch):
    return {"loss": F.cross_entropy(model(batch[0]), (batch[0][:, 0] > 1).long())}


SEGMENTING = {"model": Segmenter, "step": segment, "steps": 6}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_segmenter_has_equal_bits_on_three_ranks_and_across_a_resume(tmp_path, device):
    job = SEGMENTING | {"device": device, "backend": "gloo"}
    on_cpu = {name: function for name, function in table.KERNELS.items() if not name.startswith("cudnn")}
    with compat.replacing_kernels(on_cpu, "CPU") if device == "cpu" else nullcontext():
        toys.fit_until(3, tmp_path / "resized", 3, **job)
        toys.fit(tmp_path / "resized", 2, **job)
        toys.fit_until(None, tmp_path / "whole", 1, **job)
    assert lockstep.Run(tmp_path / "resized").launches()[0]["outside_promise"] == []
    assert toys.outcome(tmp_path / "resized") == toys.outcome(tmp_path / "whole")


def is_torchs_kernel_in_place():
    with determinism.enforced(1, CUDA):
        try:
            F.adaptive_avg_pool2d(torch.ones(1, 5, 5, device=CUDA, requires_grad=True), 2).sum().backward()
        except RuntimeError as error:
            return "adaptive_avg_pool2d_backward" in determinism.refused_op(error)
    return False


def test_a_segmenter_is_captured_inside_the_promise_and_torch_gets_its_kernels_back(null_gpu, tmp_path):
    def train():
        seen = [is_torchs_kernel_in_place()]
        outer = toys.trainer(tmp_path / "outer", device="cuda", **SEGMENTING | {"steps": 2})
        for progress in outer.steps():
            if progress.step == 1:
                toys.trainer(tmp_path / "run", device="cuda", **SEGMENTING).fit()
                seen.append(is_torchs_kernel_in_place())
        return [*seen, is_torchs_kernel_in_place()]

    outcome = null_gpu.call(train)
    assert outcome.value == [True, False, True]
    assert lockstep.Run(tmp_path / "run").launches()[0]["outside_promise"] == []
    assert outcome.counters.replays and "eagerly" not in outcome.output


def test_a_run_that_began_with_torchs_kernels_goes_on_with_them(null_gpu, tmp_path):
    def fit(steps, conventions):
        with compat.replaced(starting_point, "Conventions", conventions):
            toys.fit(tmp_path, device="cuda", **SEGMENTING | {"steps": steps})

    null_gpu.call(lambda: fit(2, partial(Conventions, replaces_kernels=False)))
    null_gpu.call(lambda: fit(4, Conventions))
    first, second = (launch["outside_promise"] for launch in lockstep.Run(tmp_path).launches())
    assert first == second and "nll_loss2d" in second[0]


def test_the_compiler_leaves_a_replaced_kernel_alone():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def count(labels, weights):
        return torch._dynamo.disable(torch.bincount, recursive=False)(labels, weights)

    def main():
        with compat.replacing_kernels({"bincount": table.KERNELS["bincount"]}, "CPU"):
            counts = torch.compile(count, backend=backend)(torch.tensor([0, 2, 2]), torch.tensor([1.0, 2.0, 3.0]))
        return counts.tolist(), len(graphs)

    assert isolated(main) == ([1.0, 0.0, 5.0], 0)

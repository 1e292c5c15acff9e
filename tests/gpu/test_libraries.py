"""Determinism costs a job neither its fast kernels nor its memory. Values are tested on a CPU."""

import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import toys
from torch import nn

import lockstep
from lockstep import compat
from lockstep.compute.operators import libraries, recurrent, regions, sums

MIB = 2**20
EAGER = "runs eagerly"
quick = settings(max_examples=40, deadline=None, derandomize=True)


# Recurrent layers


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM, **options):
        super().__init__()
        self.layer = kind(6, 6, 2, batch_first=True, **options)
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        self.layer.flatten_parameters()
        return self.head(self.layer(x[:, 0])[0][:, -1])


def on_gpu(run_dir, **options):
    data = lockstep.Tensors(torch.ones(48, 1, 6, 6), torch.zeros(48, dtype=torch.long))
    return toys.trainer(run_dir, **{"device": "cuda", "train": data, "val": None, "steps": 5} | options)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_that_flattens_its_weights_and_has_dropout_is_a_graph(null_gpu, tmp_path, kind):
    def main():
        trainer = on_gpu(tmp_path, model=lambda: Recurrent(kind, dropout=0.1))
        before = [parameter.detach() for parameter in trainer.model.parameters()]
        trainer.fit()
        return all(
            old.data_ptr() == new.data_ptr() for old, new in zip(before, trainer.model.parameters(), strict=True)
        )

    outcome = null_gpu.call(main)
    assert outcome.value and EAGER not in outcome.output and outcome.counters.replays > 10


def test_under_fsdp_a_recurrent_layer_reads_the_weights_that_are_gathered_anew(null_gpu, tmp_path):
    def main():
        read = []

        def model():
            made = Recurrent()
            made.layer.register_forward_hook(lambda layer, *_: read.append(layer._flat_weights[0].untyped_storage()))
            return made

        # FSDP frees its gathered weights after each step. A private copy would stay, and never see an update.
        return [read[-1].nbytes() for _ in on_gpu(tmp_path, model=model, strategy="fsdp", steps=3).steps()]

    outcome = null_gpu.call(lambda: lockstep.launch(main, 3), gpus=3)
    assert outcome.value == [0, 0, 0] and "contiguous chunk" not in outcome.output


@quick
@given(
    kind=st.sampled_from(["lstm", "projected", "gru", "rnn_tanh", "rnn_relu"]),
    layers=st.integers(2, 3),
    form=st.sampled_from(["time first", "batch first", "packed"]),
    bias=st.booleans(),
    bidirectional=st.booleans(),
)
def test_layer_by_layer_gives_the_values_and_gradients_of_torch(kind, layers, form, bias, bidirectional):
    name = "lstm" if kind == "projected" else kind
    make = {"lstm": nn.LSTM, "gru": nn.GRU}.get(name, nn.RNN)
    options = {"projected": {"proj_size": 2}, "rnn_relu": {"nonlinearity": "relu"}}.get(kind, {})
    options |= {"bias": bias, "bidirectional": bidirectional, "batch_first": form == "batch first"}
    layer = make(3, 4, layers, dropout=0.4, dtype=torch.float64, **options)
    x = torch.randn(5, 5, 3, dtype=torch.float64)

    def results():
        torch.manual_seed(0)  # on a CPU, torch draws the same masks between its layers
        given = nn.utils.rnn.pack_padded_sequence(x, [2, 5, 1, 3, 3], enforce_sorted=False) if form == "packed" else x
        output, state = layer(given)
        values = [output.data if form == "packed" else output, *(state if name == "lstm" else [state])]
        return values, torch.autograd.grad(sum(value.square().sum() for value in values), list(layer.parameters()))

    expected = results()
    with compat.replacing_recurrent(name, lambda *given: recurrent.layer_by_layer(getattr(torch, name), *given)):
        torch.testing.assert_close(results(), expected)


# roi_align


@quick
@given(
    seed=st.integers(0, 1000),
    count=st.integers(0, 6),
    pixels=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    bins=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    scale=st.sampled_from([1.0, 0.25]),
    ratio=st.integers(-1, 3),
    aligned=st.booleans(),
    scratch=st.sampled_from([1, sums.SCRATCH_BYTES]),
)
def test_roi_align_has_the_gradient_of_torchvisions_kernel(seed, count, pixels, bins, scale, ratio, aligned, scratch):
    import torchvision

    torch.manual_seed(seed)
    features = torch.randn(2, 3, *pixels, dtype=torch.float64, requires_grad=True)
    starts = torch.rand(count, 2, dtype=torch.float64) * 16 - 4  # some lie outside the picture
    sizes = torch.rand(count, 2, dtype=torch.float64) * 20 * torch.randint(3, (count, 1))  # and some are empty
    boxes = torch.cat([torch.randint(2, (count, 1)), starts, starts + sizes], 1)
    grad = torch.randn(count, 3, *bins, dtype=torch.float64)

    expected = torchvision.ops.roi_align(features, boxes, bins, scale, ratio, aligned)
    with compat.replaced(sums, "SCRATCH_BYTES", scratch):
        found = regions.roi_align(features, boxes, scale, *bins, ratio, aligned)
        torch.testing.assert_close(*((each, *torch.autograd.grad(each, features, grad)) for each in (found, expected)))


def test_roi_align_and_torchmetrics_take_little_memory_even_if_imported_late(null_gpu, tmp_path):
    def main():
        peaks = []

        def validate(trainer):
            assert "torchmetrics" not in sys.modules
            from torchmetrics.functional.classification import multiclass_confusion_matrix
            from torchvision.ops import roi_align

            classes = torch.zeros(50_000, dtype=torch.long, device="cuda")
            multiclass_confusion_matrix(classes, classes, num_classes=1000, validate_args=False)
            features = torch.zeros(2, 256, 200, 200, device="cuda", requires_grad=True)  # 78 MiB
            for ratio in (2, -1):
                with torch.enable_grad():
                    roi_align(features, torch.zeros(2000, 5, device="cuda"), 7, 0.25, ratio).sum().backward()
            peaks.append(torch.cuda.max_memory_allocated() / MIB)
            return {"score": 0.0}

        summary = on_gpu(tmp_path, steps=1, validate=validate, best_metric="score", best_mode="max").fit()
        return summary["status"], peaks

    status, (peak,) = null_gpu.call(main).value
    assert status == "finished" and peak < 1000
    assert lockstep.Run(tmp_path).launches()[0]["outside_promise"] == []


# torchmetrics


@quick
@given(values=st.lists(st.integers(-2, 12), max_size=30), bins=st.integers(0, 10))
def test_counting_by_sorting_counts(values, bins):
    found = libraries._bincount(torch.tensor(values, dtype=torch.long), bins)
    assert found.tolist() == [values.count(number) for number in range(bins)]


def test_torchmetrics_gives_its_usual_result_and_gets_its_code_back():
    from torchmetrics.functional.classification import multiclass_confusion_matrix
    from torchmetrics.utilities import data

    guesses, labels = torch.randint(5, (2, 200))
    expected = multiclass_confusion_matrix(guesses, labels, 5)
    code = data._bincount.__code__
    first, second = libraries.with_the_same_values(), libraries.with_the_same_values()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)  # the loops of two trainers may end in either order
        assert data._bincount.__code__ is not code
        assert multiclass_confusion_matrix(guesses, labels, 5).equal(expected)
    assert data._bincount.__code__ is code


# Attention


def test_a_long_sequence_that_hides_nothing_gets_no_attention_mask(null_gpu, tmp_path):
    def main():
        from transformers import LlamaConfig, LlamaForCausalLM

        attend, read = F.scaled_dot_product_attention, torch.Tensor.__bool__
        masks = {}

        def watched(query, key, value, attn_mask=None, **options):
            masks[case] = attn_mask is not None
            return attend(query, key, value, attn_mask, **options)

        def step(model, batch):
            # The null runtime reads zeros, where a GPU would say that nothing is padded or packed.
            with compat.replaced(torch.Tensor, "__bool__", lambda tensor: read(tensor) or tensor.is_cuda):
                options = {"attention_mask": torch.ones_like(batch[0])} if case[1] == "ones" else {"use_cache": False}
                return {"loss": model(batch[0], labels=batch[0], **options).loss}

        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        with compat.replaced(F, "scaled_dot_product_attention", watched):
            for case in [(1024, "ones"), (1024, "no cache"), (64, "ones")]:
                text = lockstep.Tensors(torch.ones(8, case[0], dtype=torch.long))
                job = {"model": lambda: LlamaForCausalLM(LlamaConfig(vocab_size=8, **sizes)), "step": step}
                on_gpu(tmp_path / str(len(masks)), **job, train=text, batch_size=2, steps=3).fit()
        return masks

    assert null_gpu.call(main, odd_gpu=0).value == {
        (1024, "ones"): False,
        (1024, "no cache"): False,
        (64, "ones"): True,
    }


# The machine, and a resume


def test_the_workspace_does_not_depend_on_an_earlier_product_and_is_recorded(null_gpu, tmp_path):
    if not hasattr(torch.backends.cuda, "cublas_workspace_size"):
        pytest.skip("this torch does not tell the size")

    def main():
        import os

        os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
        torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")
        before = compat.cublas_workspace_bytes()
        on_gpu(tmp_path, steps=1).fit()
        return before

    assert null_gpu.call(main, odd_gpu=0).value != 32 * MIB
    machine = lockstep.Run(tmp_path).launches()[0]["machine"]
    assert (machine["cuBLAS's workspace"], machine["multiprocessors"]) == (8 * 4096 * 1024, 108)


def test_a_resume_holds_the_optimizers_state_once_and_not_on_the_host(null_gpu, tmp_path):
    def build(steps):
        def model():  # 8 MiB
            return nn.ParameterList(torch.zeros(MIB // 4) for _ in range(8))

        def step(model, batch):
            return {"loss": sum(weight[0] for weight in model) * batch[1]}

        return on_gpu(tmp_path, model=model, step=step, steps=steps)

    def resume():
        load = torch.optim.Optimizer.load_state_dict
        devices = set()

        def watched(optimizer, saved):
            devices.update(slots["exp_avg"].device.type for slots in saved["state"].values())
            load(optimizer, saved)
            torch.cuda.reset_peak_memory_stats()

        with compat.replaced(torch.optim.Optimizer, "load_state_dict", watched):
            trainer = build(2)
        return trainer.step, devices, (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / MIB

    null_gpu.call(lambda: build(1).fit())
    step, devices, passing_mib = null_gpu.call(resume).value
    assert (step, devices) == (1, {"cuda"}) and passing_mib < 4

import argparse
import hashlib
import math
import os
import types

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from support.pictures import serving
from torch.utils.flop_counter import FlopCounterMode

from lockstep import InputError
from lockstep.recipes.vision import flow, inpainting, networks, training, transforms
from lockstep.recipes.vision.mobilenet import mobilenet_v2
from lockstep.recipes.vision.pooling import WindowMeans
from lockstep.recipes.vision.preprocessing import Preprocessing


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def bent_flow(**size):
    """A new flow is nearly the identity, which would pass any test."""
    model = flow.Flow(**size)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=1 / math.sqrt(parameter.shape[-1]) if parameter.dim() == 2 else 0.5)
    return model


def test_parameter_counts_are_the_published_ones():
    with torch.device("meta"):
        assert parameters(flow.Flow()) == parameters(flow.Flow(init="identity")) == 19_158_352
        assert parameters(mobilenet_v2()) == 2_237_770 - 1_088  # torchvision has no expansion in the first block
        assert parameters(networks.find("vgg19").create(20, 224)) == 131_220_564
        assert parameters(networks.find("resnet18").create(1000, 224)) == 11_689_512


def test_mobilenet_does_the_published_multiply_adds():
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        mobilenet_v2().eval()(torch.zeros(1, 3, 32, 32))
    assert counter.get_total_flops() / 2 == pytest.approx(297.5e6 - 32 * 32 * 32 * 32, rel=0.01)


@pytest.mark.parametrize(("alpha", "stem"), [(0.25, 8), (1.5, 48)])
def test_the_width_multiplier_scales_all_but_the_last_1280(alpha, stem):
    model = mobilenet_v2(alpha)
    assert (model.features[0][0].out_channels, model.features(torch.zeros(2, 3, 32, 32)).shape[1]) == (stem, 1280)


def test_the_identity_start_is_the_papers_model_with_its_weights_stored_another_way():
    ours = bent_flow(width=12, depth=3, features=6, init="identity").double()
    ours.start_from(torch.rand(6).double() + 0.1)
    papers = flow.Flow(width=12, depth=3, features=6).double()
    weights = ours.state_dict()
    for name in (f"couplings.{number}" for number in range(4)):
        for layer in (2, 4):
            weights[f"{name}.{layer}.weight"] = weights[f"{name}.{layer}.weight"] + torch.eye(12)
        unit = weights.pop(f"{name}.6.unit")
        weights[f"{name}.6.weight"] = weights[f"{name}.6.weight"] * unit[:, None]
        weights[f"{name}.6.bias"] = weights[f"{name}.6.bias"] * unit
    papers.load_state_dict(weights)
    x = torch.rand(5, 6).double()
    torch.testing.assert_close(ours(x), papers(x))


def test_a_pixels_spread_is_that_of_its_dequantised_values():
    pixels = torch.randint(256, (4000, 1, 2, 1), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    pixels[:, 0, 0] = 0
    spread = flow.pixel_spread([(picture.numpy(), 0) for picture in pixels])
    torch.testing.assert_close(spread, flow.dequantise(pixels, None).std(0), rtol=0.05, atol=0)


def test_the_flow_inverts():
    model, x = bent_flow(width=200, depth=5), torch.rand(16, 784)
    z = model.encode(x)
    assert (z - x).abs().mean() > 0.3
    assert (model(z, inverse=True) - x).abs().max() < 1e-4


def test_the_flows_log_determinant_and_density_match_autograd():
    model, x = bent_flow(width=16, depth=2, features=6).double(), torch.rand(1, 6).double()
    jacobian = torch.autograd.functional.jacobian(model.encode, x).view(6, 6)
    assert jacobian.count_nonzero() > 18
    log_determinant = torch.linalg.slogdet(jacobian).logabsdet.item()
    assert model.log_determinant().item() == pytest.approx(log_determinant, abs=1e-9)
    cdf = model.encode(x).sigmoid()
    assert model(x).item() == pytest.approx((cdf * (1 - cdf)).log().sum().item() + log_determinant, abs=1e-9)


def test_the_papers_nats_are_its_bits_per_dim():
    assert flow.step(lambda x: torch.tensor([1980.50]), None)["bits_per_dim"].item() == pytest.approx(4.356, abs=1e-3)


def test_bf16_does_not_round_the_pixels_that_pass_through_the_flow():
    model, x = flow.Flow(8, 1), torch.rand(4, 784)
    with torch.autocast("cpu", torch.bfloat16):
        z, log_p = model.encode(x), model(x)
    assert log_p.dtype == torch.float32 and (z - model.encode(x)).abs().max() < 2e-4  # bf16's own steps are 4e-3


def test_dequantising_adds_fresh_noise_within_each_pixels_bin():
    pixels = torch.randint(256, (4, 28, 28, 1), dtype=torch.uint8)
    first, second = (flow.dequantise(pixels, None) for _ in range(2))
    noise = 256 * first - pixels.flatten(1)
    assert noise.min() >= 0 and noise.max() <= 1 and noise.mean().item() == pytest.approx(0.5, abs=0.02)
    assert not torch.equal(first, second)


def test_inpainting_holds_what_is_seen_and_climbs_to_the_likeliest_rest():
    generator = torch.Generator().manual_seed(0)
    masks = inpainting.masks(generator)
    assert [int(mask.sum()) for mask in masks.values()] == [392] * 6 + [588, 706]
    hidden, x, peak = torch.stack(list(masks.values())), torch.rand(8, 784), torch.rand(784)
    filled = inpainting.inpaint(lambda x: -300 * (x - peak).abs().sum(1), x, hidden, 300, generator)
    assert torch.equal(filled[~hidden], x[~hidden]) and (filled - peak)[hidden].abs().max() < 0.05


def test_each_sample_gets_its_own_crop_and_flip():
    picture = torch.randint(1, 256, (32, 32, 3), dtype=torch.uint8)
    padded = np.pad(picture.numpy(), ((4, 4), (4, 4), (0, 0)))
    crops = [padded[top : top + 32, left : left + 32] for top in range(9) for left in range(9)]
    possible = {crop[:, ::direction].tobytes() for crop in crops for direction in (1, -1)}
    assert {
        sample.numpy().tobytes() for sample in transforms.shift_and_flip(picture.expand(3000, -1, -1, -1))
    } == possible


def test_each_sample_gets_its_own_zoom_inside_the_picture():
    ramp = torch.arange(64, dtype=torch.uint8)
    picture = torch.stack([ramp.expand(64, 64), ramp[:, None].expand(64, 64), ramp.expand(64, 64)], 2)
    zoomed = transforms.zoom_and_flip(picture.expand(400, -1, -1, -1))
    width, height = (zoomed[:, 0, -1, 0] - zoomed[:, 0, 0, 0]) / 63, (zoomed[:, -1, 0, 1] - zoomed[:, 0, 0, 1]) / 63
    area = width.abs() * height
    assert 0.39 < area.min() < 0.45 and 0.9 < area.max() <= 1.001 and 150 < (width < 0).sum() < 250
    assert zoomed[:, 0, :, 0].diff().abs().min() > 0  # no column repeats the border


def test_normalising_matches_torchvision_and_suits_a_graph():
    pixels, chosen = torch.randint(256, (2, 8, 8, 3), dtype=torch.uint8), Preprocessing(8)
    (x,) = transforms.Prepare(chosen)(pixels)
    expected = torchvision.transforms.functional.normalize(pixels.permute(0, 3, 1, 2) / 255, chosen.mean, chosen.std)
    assert torch.allclose(x, expected, atol=1e-6)
    for augment in (transforms.shift_and_flip, transforms.zoom_and_flip):
        # The meta device has no values to read, and refuses to mix with tensors of the host.
        assert transforms.Prepare(chosen, augment)(pixels.to("meta"))[0].shape == (2, 3, 8, 8)


@given(*[st.integers(1, 16)] * 2, *[st.integers(1, 7)] * 2)
def test_window_means_are_adaptive_pooling(height, width, rows, columns):
    x = torch.randn(1, 2, height, width)
    assert torch.allclose(WindowMeans((rows, columns))(x), torch.nn.AdaptiveAvgPool2d((rows, columns))(x), atol=1e-6)


def test_balancing_is_torchs_weighted_cross_entropy():
    labels, logits = torch.tensor([0, 0, 0, 0, 1, 2, 2]), torch.randn(7, 3)
    weights = torch.from_numpy(training.balancing_weights(labels.numpy()))
    loss = training.step(lambda x: x, (logits, labels, weights))["loss"]
    expected = torch.nn.functional.cross_entropy(logits, labels, torch.tensor([1 / 4, 1, 1 / 2]))
    assert (loss.total.sum() / loss.count.sum()).item() == pytest.approx(expected.item())


def test_top5_counts_the_fifth_guess_and_not_the_sixth():
    values = training.score(torch.arange(10.0).expand(3, 10), torch.tensor([9, 5, 4]))
    assert (values["accuracy"].tolist(), values["top5_accuracy"].tolist()) == ([1, 0, 0], [1, 1, 0])


@pytest.mark.parametrize(
    ("name", "size", "crop", "interpolation", "mean"),
    [
        ("vgg19", 224, None, "bilinear", 0.485),
        ("resnet50", 224, 224 / 232, "bilinear", 0.485),
        ("resnet50.IMAGENET1K_V1", 224, 224 / 256, "bilinear", 0.485),
        ("resnet18.a1_in1k", 224, 0.95, "bicubic", 0.485),
        ("timm/vit_base_patch16_384", 384, 1.0, "bicubic", 0.5),
    ],
)
def test_preprocessing_follows_the_chosen_weights(name, size, crop, interpolation, mean):
    chosen = networks.choose_preprocessing(networks.find(name), True, None, "auto")
    assert (chosen.size, chosen.crop, chosen.interpolation, chosen.mean[0]) == (size, crop, interpolation, mean)


def test_a_mistyped_model_gets_the_nearest_names():
    with pytest.raises(InputError, match=r"Did you mean resnet18\.a1_in1k"):
        networks.find("resnet18.a1_1k")


@pytest.mark.parametrize("name", ["squeezenet1_1", "mobilenet_v3_small", "googlenet", "test_vit", "test_convnext"])
def test_only_the_head_learns_when_the_backbone_is_frozen(name):
    architecture = networks.find(name)
    model = architecture.create(3, 64)
    architecture.freeze_backbone(model)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    optimizer = training.optimizer(model, "adamw", 0.1, 0, 0.1)
    training.step(model, (torch.randn(2, 3, 64, 64), torch.tensor([0, 2])))["loss"].sum().backward()
    optimizer.step()
    changed = [len(value) for key, value in model.state_dict().items() if not torch.equal(value, before[key])]
    assert changed and set(changed) == {3}


def test_a_size_that_the_model_cannot_take_names_the_flag():
    with pytest.raises(InputError, match="--image-size"):
        networks.check_size(networks.find("squeezenet1_0").create(2, 8), "squeezenet1_0", 8)
    with pytest.raises(InputError, match="--image-size"):
        networks.find("vit_b_16").create(2, 100)


def test_vgg19_takes_its_features_from_a_file_in_torchvisions_layout(tmp_path):
    features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["E"])
    published = features.state_dict(prefix="features.") | {"classifier.6.bias": torch.zeros(1000)}
    torch.save(published, tmp_path / "vgg19.pth", _use_new_zipfile_serialization=False)  # as the real file is
    architecture = networks.find("vgg19")
    model = architecture.load(architecture.create(20, 224), tmp_path / "vgg19.pth")
    x = torch.randn(1, 3, 32, 32)
    assert torch.equal(model.features(x), features(x)) and model(x).shape == (1, 20)
    assert [layer.p for layer in model.classifier if isinstance(layer, torch.nn.Dropout)] == [0.7, 0.7]
    assert not any(isinstance(layer, torch.nn.AdaptiveAvgPool2d) for layer in model.modules())


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        safetensors.torch.save_file,
        lambda weights, path: torch.save(
            {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in weights.items()}}, path
        ),
        lambda weights, path: torch.save({"MODEL_STATE": weights, "EPOCHS_RUN": 3}, path),
        lambda weights, path: torch.save(
            {"loss": torch.ones(()), "args": argparse.Namespace(lr=0.1), "saved": (3, {"student": weights})}, path
        ),
        lambda weights, path: torch.save({"ema": {k: 0 * v for k, v in weights.items()}, "model": weights}, path),
    ],
    ids=["state dict", "safetensors", "a DDP checkpoint", "a snapshot", "nested among other things", "beside its EMA"],
)
def test_a_file_gives_the_backbone_and_never_the_head(tmp_path, save):
    source = timm.create_model("test_resnet", num_classes=3)
    save(source.state_dict(), tmp_path / "weights")
    architecture = networks.find("test_resnet")
    model = architecture.load(architecture.create(3, 32), tmp_path / "weights")
    assert torch.equal(model.conv1[0].weight, source.conv1[0].weight)
    assert not torch.equal(model.fc.weight, source.fc.weight)


@pytest.mark.parametrize("name", ["convformer_s18", "levit_128s", "volo_d1_224", "deit_tiny_distilled_patch16_224"])
def test_only_the_layers_that_give_the_classes_start_anew(name):
    architecture = networks.find(name)
    with torch.device("meta"):
        three, five = architecture.create(3, 224), architecture.create(5, 224).state_dict()
    sized = {key.rpartition(".")[0] for key, value in three.state_dict().items() if value.shape != five[key].shape}
    assert set(architecture.head(three)) == sized


def test_a_transformers_positions_are_resized_for_another_image_size(tmp_path):
    source = timm.create_model("test_vit")
    torch.save(source.state_dict(), tmp_path / "vit.pth")
    architecture = networks.find("test_vit")
    model = architecture.load(architecture.create(3, 64), tmp_path / "vit.pth")
    assert torch.equal(model.cls_token, source.cls_token) and model.pos_embed.shape[1] == 1 + (64 // 16) ** 2


def test_a_file_that_is_wrong_damaged_or_would_run_code_is_refused(tmp_path):
    class Touch:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    architecture = networks.find("test_resnet")
    model = architecture.create(3, 32)
    torch.save(model.state_dict() | {"layer4.9.conv1.weight": torch.zeros(1)}, tmp_path / "deeper")
    torch.save(torch.nn.Linear(1, 1).state_dict(), tmp_path / "other")
    torch.save({"conv1.weight": Touch()}, tmp_path / "code")
    (tmp_path / "cut").write_bytes((tmp_path / "deeper").read_bytes()[:10_000])
    (tmp_path / "empty").touch()
    torch.save({"student": model.state_dict(), "teacher": model.state_dict()}, tmp_path / "two")
    with pytest.raises(InputError, match=r"several state dicts for test_resnet: \['student'\], \['teacher'\]"):
        architecture.load(model, tmp_path / "two")
    causes = {"deeper": "has no layer4.9", "other": "lacks", "code": "could run code", "missing": "Cannot read"}
    for name, cause in (causes | {"cut": "damaged", "empty": "damaged"}).items():
        with pytest.raises(InputError, match=cause):
            architecture.load(model, tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_torchvision_weights_are_fetched_once_and_checked_by_their_name(tmp_path, monkeypatch):
    architecture = networks.find("squeezenet1_1")
    with pytest.raises(InputError, match=r"squeezenet1_1-b8a52dc0\.pth and copy it to .*checkpoints"):
        architecture.pretrained(3, 64)

    source = torchvision.models.squeezenet1_1()
    torch.save(source.state_dict(), tmp_path / "file")
    content = (tmp_path / "file").read_bytes()
    name = f"squeezenet1_1-{hashlib.sha256(content).hexdigest()[:8]}.pth"
    with serving({name: content, "squeezenet1_1-b8a52dc0.pth": content}) as (address, asked):
        monkeypatch.setenv("LOCKSTEP_MIRROR", address)
        with pytest.raises(InputError, match="checksum"):
            architecture.pretrained(3, 64)
        architecture.weights = types.SimpleNamespace(url=f"{address}/{name}")
        for _ in range(2):
            assert torch.equal(architecture.pretrained(3, 64).features[0].weight, source.features[0].weight)
    assert asked.count(name) == 1

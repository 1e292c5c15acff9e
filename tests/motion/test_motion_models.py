import math

import numpy as np
import pytest
import torch
from support.motion_data import room
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.recipes.motion import batches, points
from lockstep.recipes.motion.diffusion import Diffusion, Sampler
from lockstep.recipes.motion.models import MapModel, MotionModel, step
from lockstep.recipes.motion.sizes import SIZES, neighbour_tables

TINY, FULL = SIZES["tiny"], SIZES["full"]


def motion_batch(size=TINY, lengths=(9, 22), frames=28):
    torch.manual_seed(0)
    clouds = np.stack([room(size.points, seed)[0][:, :3] for seed in range(len(lengths))])
    neighbours = torch.tensor(np.stack([points.neighbours(cloud, size) for cloud in clouds]))
    text, affordance = torch.randn(len(lengths), 8), torch.rand(len(lengths), size.points, 6)
    padding = torch.arange(frames) >= torch.tensor(lengths)[:, None]
    return [text, torch.tensor(clouds), affordance, neighbours, torch.randn(len(lengths), frames, 66), padding]


def motion_model(size=TINY, **options):
    torch.manual_seed(0)
    return MotionModel(size, timesteps=10, text_width=8, motion_width=66, **options)


def seeded_loss(model, batch):
    torch.manual_seed(1)
    return step(model, batch)["loss"]


@pytest.mark.parametrize(("timesteps", "first_beta"), [(1000, 4.128e-5), (500, 8.742e-5)])
def test_the_schedule_has_the_published_values(timesteps, first_beta):
    diffusion = Diffusion(timesteps)
    assert diffusion.scheduler().betas[0].item() == pytest.approx(first_beta, rel=2e-4)
    assert diffusion.signal[timesteps // 2 - 1].item() ** 2 == pytest.approx(0.49384, abs=1e-5)
    assert diffusion.noise[timesteps // 2 - 1].item() ** 2 == pytest.approx(1 - 0.49384, abs=1e-5)


def kept(time, timesteps):
    start, now = (math.cos((u + 0.008) / 1.008 * math.pi / 2) ** 2 for u in (0, (time + 1) / timesteps))
    return now / start if time < timesteps - 1 else kept(time - 1, timesteps) * 0.001


def test_ddpm_follows_the_published_step_and_does_not_clip():
    sampled = Diffusion(5).sample(lambda x, _: x / 2 + 3, (1, 4, 2), Sampler(), torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, 4, 2, generator=generator)
    for time in range(4, -1, -1):
        now, before = kept(time, 5), kept(time - 1, 5)
        beta = 1 - now / before
        x = (beta * before**0.5 * (x / 2 + 3) + (1 - before) * (1 - beta) ** 0.5 * x) / (1 - now)
        x += (beta * (1 - before) / (1 - now)) ** 0.5 * torch.randn(1, 4, 2, generator=generator)
    torch.testing.assert_close(sampled, x)


@pytest.mark.parametrize("steps", [1, 7, 30, 50, 1000])
def test_ddim_starts_from_pure_noise_and_keeps_each_input_at_its_own_noise_level(steps):
    seen = []

    def denoise(x, time):
        seen.append((time.item(), x.item()))
        return torch.full_like(x, 5.0)

    assert Diffusion(100).sample(denoise, (1, 1, 1), Sampler(steps)).item() == pytest.approx(5)
    noises = [(x - 5 * kept(time, 100) ** 0.5) / (1 - kept(time, 100)) ** 0.5 for time, x in seen]
    assert (seen[0][0] == 99 and steps / 2 < len(seen) <= steps) or len(seen) == 100
    assert noises == pytest.approx([noises[0]] * len(seen), abs=1e-3)


@pytest.mark.parametrize("text_width", [512, 768])
def test_the_models_have_the_published_sizes(text_width):
    def count(model):
        return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)

    for features in (0, 32):
        model = MapModel(FULL, timesteps=500, text_width=text_width, scene_features=features)
        assert count(model) == pytest.approx(5.4e6, rel=0.05)
    for columns in (66, 263):
        model = MotionModel(FULL, timesteps=1000, text_width=text_width, motion_width=columns)
        assert count(model) == pytest.approx(12e6, rel=0.05)
    assert count(model.network.map_encoder) == pytest.approx(0.5e6, rel=0.05)


def test_full_size_makes_128_map_tokens_and_trains_every_parameter():
    batch = motion_batch(FULL, lengths=(196,), frames=196)
    model = motion_model(FULL, drop_text=0, drop_map=0)
    tokens = []
    model.network.map_encoder.register_forward_hook(lambda module, inputs, output: tokens.append(output.shape))
    for stage, inputs in ((model, batch), (MapModel(FULL, timesteps=10, text_width=8), batch[:3])):
        seeded_loss(stage, inputs).sum().backward()
        assert all(parameter.grad.isfinite().all() for parameter in stage.parameters())
    assert tokens == [(1, 128, 256)]


@pytest.mark.parametrize("drop_by", ["erase", "mask"])
def test_padding_changes_neither_loss_nor_gradient(drop_by):
    results = []
    for filler in (0.0, 1e6, float("nan")):
        model, batch = motion_model(drop_by=drop_by), motion_batch()
        batch[4][batch[5]] = filler
        loss = seeded_loss(model, batch)
        loss.sum().backward()
        results.append(torch.cat([loss, *(parameter.grad.flatten() for parameter in model.parameters())]))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_a_padded_clip_is_denoised_as_it_is_alone():
    network = motion_model().eval().network
    text, xyz, affordance, neighbours, motion, padding = motion_batch()
    keep, time = torch.zeros(2, dtype=torch.bool), torch.tensor([3, 4])
    both = network.conditions(text, network.map_encoder(xyz, affordance, neighbours), keep, keep)
    alone = network.conditions(
        text[1:], network.map_encoder(xyz[1:], affordance[1:], neighbours[1:]), keep[1:], keep[1:]
    )
    expected = network(motion[1:, :22], time[1:], padding[1:, :22], alone)
    torch.testing.assert_close(network(motion, time, padding, both)[1:, :22], expected)


def test_the_loss_is_the_mean_over_a_clips_own_frames():
    model, batch = motion_model(), motion_batch()
    for parameter in model.network.out.parameters():
        torch.nn.init.zeros_(parameter)
    expected = torch.stack([batch[4][0, :9].square().mean(), batch[4][1, :22].square().mean()])
    torch.testing.assert_close(seeded_loss(model, batch), expected)


@pytest.mark.parametrize("drop_by", ["erase", "mask"])
@pytest.mark.parametrize(("setting", "position"), [("drop_text", 0), ("drop_map", 2)])
def test_a_dropped_condition_has_no_effect_in_training_and_is_kept_in_validation(drop_by, setting, position):
    model = motion_model(**{"drop_text": 0, "drop_map": 0, setting: 1}, drop_by=drop_by)
    batch, other = motion_batch(), motion_batch()
    other[position] = torch.rand_like(other[position])
    assert torch.equal(seeded_loss(model, batch), seeded_loss(model, other))
    assert not torch.equal(seeded_loss(model.eval(), batch), seeded_loss(model, other))


def test_guidance_moves_away_from_the_motion_without_text():
    model, (text, *scene, _, padding) = motion_model().eval(), motion_batch()

    def one_step(vectors, guidance):
        return model.generate(vectors, *scene, padding, Sampler(1, guidance), torch.Generator().manual_seed(0))

    plain, blank = one_step(text, 1), one_step(text * 0, 1)
    assert not torch.allclose(plain, blank, atol=1e-4)
    torch.testing.assert_close(one_step(text, 2.5), blank + 2.5 * (plain - blank))


@pytest.mark.parametrize("stage", ["map", "motion"])
def test_a_step_reads_no_value_and_takes_nothing_from_the_host(stage):
    """What a CUDA graph needs. The meta device has no values, so a shape or a branch that depends on one fails."""

    class OnlyOnDevice(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            assert all(tensor.is_meta for tensor in tensors), func
            return func(*args, **kwargs or {})

    with torch.device("meta"):
        rows = {name: torch.ones(2, dtype=torch.long) for name in ("first", "count", "length")}
        rows |= {name: torch.ones(2, 256, 6, dtype=torch.half) for name in ("affordance", "predicted")}
        rows |= {"motion": torch.ones(2, 199, 66)} if stage == "motion" else {}
    shared = {"table": np.ones((3, 8), "f4"), "order": np.arange(3), "points": np.ones((256, 3), "f4")}
    shared["neighbours"] = np.zeros(sum(count * k for count, _, k in neighbour_tables(TINY)), np.int16)
    assemble = batches.Assemble(list(rows), shared, 3, 4, augment=True, rotate=True, mix_ratio=0.5)
    model = (motion_model() if stage == "motion" else MapModel(TINY, timesteps=10, text_width=8)).to("meta")
    assemble(*rows.values())
    with OnlyOnDevice():
        loss = step(model, assemble(*rows.values()))["loss"]
        loss.sum().backward()
    assert loss.shape == (2,)


def test_both_stages_run_under_autocast_with_a_float32_loss():
    for model, batch in (
        (motion_model(), motion_batch()),
        (MapModel(TINY, timesteps=10, text_width=8), motion_batch()[:3]),
    ):
        with torch.autocast("cpu", torch.bfloat16):
            loss = seeded_loss(model, batch)
        loss.sum().backward()
        assert loss.dtype == torch.float32
        torch.testing.assert_close(loss, seeded_loss(model, batch), rtol=0.05, atol=0)

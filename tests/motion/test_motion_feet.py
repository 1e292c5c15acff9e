import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.motion_data import POSE, glide

from lockstep.recipes.motion import feet, metrics

LEGS = [4, 7, 10, 5, 8, 11]


def skating(joints):
    return metrics.of_motion(joints, 20, np.ones(21))["foot_skating"]


@given(st.integers(0, 1000), st.integers(2, 40), st.sampled_from([0, 0.01, 0.3]))
def test_only_the_legs_move_and_no_bone_or_foot_height_changes(seed, frames, noise):
    joints = glide(frames) + np.random.default_rng(seed).normal(0, noise, (frames, 22, 3)).astype(np.float32)
    planted = feet.planted(joints, 20)
    assert np.array_equal(np.delete(planted, LEGS, 1), np.delete(joints, LEGS, 1))
    np.testing.assert_allclose(planted[:, [10, 11], 1], joints[:, [10, 11], 1], atol=1e-6)
    np.testing.assert_allclose(metrics.bone_lengths(planted), metrics.bone_lengths(joints), atol=1e-5)


def test_a_crouching_body_that_sways_keeps_its_feet_where_they_are():
    crouch = POSE.copy()
    crouch[[4, 5], 2] = 0.2
    joints = crouch + 0.1 * np.sin(np.arange(41) * np.pi / 5)[:, None, None] * [1, 0, 0]
    planted = feet.planted(joints, 20)
    assert skating(joints) > 0.7 and skating(planted) < 0.03
    np.testing.assert_allclose(planted[:, [10, 11]] - crouch[[10, 11]], 0, atol=0.02)
    assert (planted[:, [4, 5], 2] > 0.1).all()  # the knees still bend forward


@pytest.mark.parametrize("drift", [0, 0.5])
def test_real_walks_stay_as_they_are_and_lose_an_added_slide(data_dir, drift):
    root = data_dir / "cmu_motion"
    walks = [np.load(root / f"new_joints/{name}.npy") for name in (root / "val.txt").read_text().split()]
    walks = [walk + np.arange(len(walk))[:, None, None] * [drift / 20, 0, 0] for walk in walks]
    planted = [feet.planted(walk, 20) for walk in walks]
    assert np.nanmean([skating(walk) for walk in walks]) > 0.9 * drift
    assert np.nanmean([skating(walk) for walk in planted]) < 0.15
    moved = np.mean([np.linalg.norm(a - b, axis=-1)[:, [10, 11]].mean() for a, b in zip(walks, planted, strict=True)])
    assert moved < 0.03 + 0.1 * drift

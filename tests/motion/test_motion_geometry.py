import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.motion_data import POSE, glide, room, z_up

from lockstep.recipes.motion import lengths, metrics, points, representations, skeleton
from lockstep.recipes.motion.sizes import SIZES

seeds = st.integers(0, 2**31)


def test_joints_are_recovered_on_a_walk_round_a_square():
    # Each frame turns a quarter and steps 1 m ahead. R(90 degrees) takes (x, z) to (-z, x).
    rows = np.zeros((5, 263))
    rows[:, 0], rows[:, 2], rows[:, 3] = np.pi / 4, 1, 0.9
    rows[:, 4:7] = 0.1, 0.8, 0.2
    joints = representations.decode(rows, "h3d")
    pelvis = [[0, 0.9, 0], [-1, 0.9, 0], [-1, 0.9, -1], [0, 0.9, -1], [0, 0.9, 0]]
    hip = [[0.1, 0.8, 0.2], [-1.2, 0.8, 0.1], [-1.1, 0.8, -1.2], [0.2, 0.8, -1.1], [0.1, 0.8, 0.2]]
    assert joints.shape == (5, 22, 3)
    np.testing.assert_allclose(joints[:, 0], pelvis, atol=1e-6)
    np.testing.assert_allclose(joints[:, 1], hip, atol=1e-6)


@given(seeds, st.integers(2, 30), st.sampled_from(["pos", "local"]), st.floats(-4, 4))
def test_rows_turned_with_the_scene_decode_to_the_turned_joints(seed, frames, representation, angle):
    joints = np.random.default_rng(seed).normal(size=(frames, 22, 3)).astype(np.float32)
    rows = representations.encode(joints, representation)
    rows = skeleton.turned(rows.reshape(frames, -1, 3), angle).reshape(frames, -1)
    cos, sin = np.cos(angle), np.sin(angle)
    expected = joints @ np.array([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]])
    np.testing.assert_allclose(representations.decode(rows, representation), expected, atol=1e-5)


@given(seeds)
def test_the_map_matches_brute_force(seed):
    random = np.random.default_rng(seed)
    cloud, joints = random.normal(size=(9, 3)), random.normal(size=(5, 22, 3))
    nearest = [[min(np.linalg.norm(p - pose[j]) for pose in joints) for j in (0, 10, 11, 12, 20, 21)] for p in cloud]
    affordance = points.closeness(points.distances(cloud, joints), 0.8)
    np.testing.assert_allclose(affordance, np.exp(-np.square(nearest) / 1.28), rtol=1e-5)
    np.testing.assert_allclose(points.to_distance(affordance, 0.8), nearest, atol=1e-3)


@pytest.mark.parametrize("available", [256, 700])
def test_every_level_is_a_farthest_point_sample_with_its_true_neighbours(available):
    cloud = room(available)[0][:, :3]
    order = points.spread(cloud, 256)
    assert len(set(order)) == 256
    for count in range(1, 64):
        gaps = np.linalg.norm(cloud[:, None] - cloud[order[:count]], axis=-1).min(1)
        assert order[count] == gaps.argmax()
    gaps = np.linalg.norm(cloud[order, None] - cloud[order], axis=-1)
    levels = [(256, 256), (64, 256), (64, 64), (16, 64), (16, 16), (4, 16), (4, 4)]
    expected = np.concatenate([gaps[:count, :among].argsort(1)[:, :4].ravel() for count, among in levels])
    assert points.neighbours(cloud[order], SIZES["tiny"]).tolist() == expected.tolist()
    assert points.spread(skeleton.turned(cloud, 1.0), 256).tolist() == order.tolist()


def test_a_cloud_with_few_or_repeated_points_keeps_them_all():
    assert set(points.spread(room(20)[0], 256)) == set(range(20))
    assert sorted(points.spread(np.zeros((256, 3)), 256)) == list(range(256))


def test_changing_the_up_axis_keeps_left_and_right():
    assert np.linalg.det(skeleton.to_y_up(np.eye(3), "z")) == 1
    np.testing.assert_array_equal(skeleton.to_y_up(z_up(POSE), "z"), POSE)
    np.testing.assert_array_equal(skeleton.from_y_up(POSE, "z"), z_up(POSE))


@given(st.floats(-4, 4))
def test_a_clip_is_started_at_the_origin_facing_z(angle):
    moved = skeleton.turned(glide(5), angle) + np.array([3, 0, -2])
    np.testing.assert_allclose(skeleton.facing_forward(moved), glide(5), atol=1e-5)


def test_h3d_statistics_have_one_std_for_each_of_seven_blocks():
    moments = representations.Moments()
    for sign in (1, -1):
        moments.add(5 + sign * np.arange(1.0, 264)[None])
    mean, std = representations.mean_and_std(moments.result(), "h3d")
    np.testing.assert_allclose(mean, 5)
    np.testing.assert_allclose(std, np.repeat([1, 2.5, 4, 36, 130.5, 226.5, 261.5], [1, 2, 1, 63, 126, 66, 4]))


def test_statistics_under_rotation_are_those_of_the_turned_data():
    moments = representations.Moments()
    moments.add(np.array([[3.0, 1, 4], [3, 3, 4]]))
    mean, std = representations.mean_and_std(moments.result(), "pos", rotate=True)
    np.testing.assert_allclose([mean, std], [[0, 2, 0], [5 / 2**0.5, 1, 5 / 2**0.5]])


def test_metrics_of_motions_worked_out_by_hand():
    bones = metrics.bone_lengths(POSE[None])[0]
    hop = glide(10, speed=1.5)
    hop[4, :, 1] += 0.3
    expected = {"speed": 1.5, "lift": 0.3, "foot_skating": 1.5, "bone_drift": 0, "bone_error": 0}
    assert metrics.of_motion(hop, 20, bones) == pytest.approx(expected, abs=1e-5)
    swelling = metrics.of_motion(np.stack([POSE, POSE * 1.2]), 20, bones)
    assert (swelling["bone_drift"], swelling["bone_error"]) == pytest.approx((0.1 / 1.1, 0.1), abs=1e-5)
    assert np.isnan(metrics.of_motion(hop + np.array([0, 1, 0]), 20, bones)["foot_skating"])
    assert metrics.apd([hop + np.array([x, 0, 0]) for x in (0, 1, 3)]) == pytest.approx(2 * 22**0.5)
    near = metrics.to_target(np.array([[0.2] + [0.8] * 5, [0.0] * 6, [0.6] * 6]), np.array([True, False, True]))
    assert near.tolist() == pytest.approx([0.65, 0.4, 0.4, 0, 1, 1])


def test_a_caption_gets_about_the_length_of_its_clips():
    model = lengths.fit(np.repeat(np.eye(2), 10, 0), np.repeat([48, 160], 10))
    assert [lengths.estimate(model, vector, 40, 196) for vector in ([1, 0], [0, 1], [0, 1e9])] == [48, 160, 196]


def test_contact_collision_and_goal_distance_follow_the_body_through_a_scene():
    joints = glide(21)  # 5 cm a frame along +Z
    # The spine's capsule has a radius of 12 cm. It holds the first point in 5 frames, and is within 5 cm of it in 7.
    scene = np.array([[0, 1.12, 0.5], [3, 0, 0], [0, 1.12, 2], [0, 3, 0]])
    assert metrics.in_scene(joints, scene) == pytest.approx({"contact": 7 / 21, "non_collision": 1 - 5 / 21 / 4})
    assert metrics.goal_distance(joints, scene[2:], "walk to the door") == pytest.approx(0.88)
    assert metrics.goal_distance(joints, scene[2:3], "Stand up from the bed") == pytest.approx(1.88)
    assert metrics.goal_distance(joints[:11], scene, "walk") == 0

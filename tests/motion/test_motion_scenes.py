import numpy as np
import plyfile
import pytest
from PIL import Image, ImageSequence
from support.motion_data import glide, room

from lockstep import InputError
from lockstep.recipes.motion import drawing, scenes


def write_ply(path, xyz, colours=None, faces=None, **options):
    columns = [*xyz.T, *([] if colours is None else colours.astype("u1").T)]
    vertices = np.rec.fromarrays(columns, names=["x", "y", "z", "red", "green", "blue"][: len(columns)])
    elements = [plyfile.PlyElement.describe(vertices, "vertex")]
    if faces:
        table = np.array([(face,) for face in faces], [("vertex_indices", "i4", (4,))])
        elements.append(plyfile.PlyElement.describe(table, "face"))
    plyfile.PlyData(elements, **options).write(str(path))
    return path


@pytest.mark.parametrize("form", ["text", "little", "big", "npy", "npy 0-255", "npy 0-1"])
def test_a_scene_reads_the_same_from_each_kind_of_file(tmp_path, form):
    cloud, path = room(50)[0], tmp_path / "scene.npy"
    colours = np.round((cloud[:, 3:] + 1) * 127.5)
    if form.startswith("npy"):
        stored = {"npy": cloud[:, 3:], "npy 0-255": colours, "npy 0-1": colours / 255}[form]
        np.save(path, np.concatenate([np.concatenate([cloud[:, :3], stored], 1), np.full((1, 6), np.nan)]))
    else:
        order = ">" if form == "big" else "<"
        path = write_ply(tmp_path / "scene.PLY", cloud[:, :3], colours, text=form == "text", byte_order=order)
    np.testing.assert_allclose(scenes.read_scene(path), cloud, atol=0.005)
    if form != "npy":
        np.testing.assert_allclose(scenes.read_scene(path, 0, 1)[:, 3:], colours / 255, atol=1e-6)


def test_features_on_the_scale_of_training_stay_as_they_are(tmp_path):
    np.save(tmp_path / "a.npy", cloud := np.random.default_rng(0).random((20, 6)))
    assert np.array_equal(scenes.read_scene(tmp_path / "a.npy", 0, 255), cloud)


@pytest.mark.parametrize("text", [True, False])
def test_a_ply_header_may_have_a_byte_order_mark_and_a_comment_in_any_script(tmp_path, text):
    path = write_ply(tmp_path / "a.ply", xyz := room(50)[0][:, :3], text=text, comments=["TextureFile NAME.png"])
    path.write_bytes("\ufeff".encode() + path.read_bytes().replace(b"NAME", "Küche 厨房".encode()))
    np.testing.assert_allclose(scenes.read_scene(path), xyz)


def test_a_mesh_of_four_corners_becomes_an_even_floor(tmp_path):
    corners = np.array([[0.0, 0, 0], [4, 0, 0], [4, 2, 0], [0, 2, 0]])
    cloud = scenes.read_scene(write_ply(tmp_path / "floor.ply", corners, faces=[[0, 1, 2, 3]]))
    counts = np.histogram2d(*cloud[:, :2].T, (4, 2), [[0, 4], [0, 2]])[0]
    np.testing.assert_allclose(counts / len(cloud), 1 / 8, rtol=0.03)


@pytest.mark.parametrize("up", ["y", "z"])
def test_a_window_is_centred_on_the_floor_and_maps_back_to_the_scene(up):
    cloud, table = room(3000)
    cloud = cloud[:, [0, 2, 1] if up == "y" else [0, 1, 2]] + np.array([10.0, 20, 30])
    window = scenes.cut(cloud, "scene", None, 4.2, None)
    assert window.up == up
    np.testing.assert_allclose(window.points[:, 1], table * 0.7, atol=0.03)
    np.testing.assert_allclose(window.points[:, [0, 2]].max(0), 2, atol=0.02)
    np.testing.assert_allclose(window.to_scene(window.points), cloud, atol=1e-5)
    corner = scenes.cut(cloud, "scene", up, 2, (11, 31 if up == "y" else 21))
    inside = (cloud[:, 0] >= 10) & (cloud[:, 2] >= 30 if up == "y" else cloud[:, 1] >= 20)
    np.testing.assert_allclose(corner.to_scene(corner.points), cloud[inside], atol=1e-5)


@pytest.mark.parametrize(
    ("cloud", "centre", "message"),
    [
        (np.random.default_rng(0).random((5000, 3)) * 3, None, "--up y or --up z"),
        (room(500)[0] * 1000, None, "Scale it to metres"),
        (room(500)[0], (50, 50), "between -2.0 -2.0 and 2.0 2.0"),
    ],
)
def test_a_doubtful_scene_is_refused_with_the_fix(cloud, centre, message):
    with pytest.raises(InputError, match=message):
        scenes.cut(cloud, "scene", None, 4, centre)


def test_a_broken_scene_file_is_named(tmp_path):
    (tmp_path / "cut.ply").write_bytes(write_ply(tmp_path / "cut.ply", room(99)[0][:, :3]).read_bytes()[:500])
    (tmp_path / "empty.ply").touch()
    (tmp_path / "byte.ply").write_text("ply\nformat ascii 1.0\nelement vertex 1\nproperty uchar x\nend_header\n300\n")
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "flat.npy", np.zeros(300))
    np.save(tmp_path / "few.npy", np.zeros((3, 300)))
    for path in [*tmp_path.iterdir(), tmp_path / "gone.ply"]:
        with pytest.raises(InputError, match=path.name):
            scenes.read_scene(path)


def test_the_gif_plays_in_real_time_and_shows_the_body_crossing_it(tmp_path):
    drawing.write_gif(tmp_path / "a.gif", glide(12, speed=6, fps=30), None, "$\\frac{ <b>", 30)
    with Image.open(tmp_path / "a.gif") as gif:
        frames = [
            (np.array(frame.convert("RGB"), int), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)
        ]
    assert len(frames) == 12 and sum(duration for _, duration in frames) == 400
    orange = [np.nonzero(pixels[..., 0] - pixels[..., 2] > 120)[1].mean() for pixels, _ in frames]
    assert (np.diff(orange) > 5).all()


def tilted(cloud, degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return cloud[:, :3] @ [[1, 0, 0], [0, cos, sin], [0, -sin, cos]]


def test_a_scene_with_no_level_floor_is_refused_until_its_up_axis_is_given():
    cloud = room(2000)[0]
    assert scenes.cut(tilted(cloud, 1), "scene", None, 4, None).up == "z"
    for scene, cause in (
        (tilted(cloud, 6), "slopes by 6 degrees"),
        (tilted(cloud, 20), "slopes by 20 degrees"),
        (cloud * [0.11, 0.11, 1, 1, 1, 1], "no level floor"),
        (cloud * 0.15 / 4, "0.15 x 0.15 x 0.03 m"),
    ):
        with pytest.raises(InputError, match=f"{cause}.*add --up"):
            scenes.cut(scene, "scene", None, 4, None)
        assert scenes.cut(scene, "scene", "z", 4, None).up == "z"


def test_stray_points_under_a_floor_do_not_lower_it():
    cloud = room(2000)[0]
    cloud[:100, 2] = np.linspace(-2, -0.5, 100)
    window = scenes.cut(cloud, "scene", "z", 4, None)
    assert window.origin[1] == pytest.approx(0, abs=0.01)


def test_a_real_room_has_a_floor_and_a_tilted_depth_image_has_none(data_dir):
    if not (data_dir / "scenes").is_dir():
        pytest.skip("needs the scanned scenes")
    office, depth = (scenes.read_scene(data_dir / f"scenes/{name}.ply") for name in ("office_chairs", "single-depth-1"))
    window = scenes.cut(office, "office", None, 8, None)
    assert window.up == "z"
    for side in (4, 8):
        with pytest.raises(InputError, match="no level floor"):
            scenes.cut(depth, "depth", None, side, None)


def test_furniture_is_drawn_as_a_surface_of_its_true_size_and_the_ceiling_is_left_out(tmp_path):
    square = np.random.default_rng(0).uniform(-0.5, 0.5, (3000, 3)) * [1, 0, 1]
    table, ceiling = square + np.array([1, 0.7, 0]), 3 * square + [0, 2.5, 0]
    scene = np.block([[table, np.tile([0, 1, 0], (3000, 1))], [ceiling, np.tile([1, 0, 1], (3000, 1))]])
    drawing.write_gif(tmp_path / "a.gif", glide(2), scene, "", 20)
    with Image.open(tmp_path / "a.gif") as gif:
        red, green, blue = np.moveaxis(np.array(gif.convert("RGB"), int), -1, 0)
    # The picture is 4 m high, so a square metre seen from 35 degrees above covers this much of it.
    assert ((green - red > 60) & (green - blue > 60)).sum() == pytest.approx(80**2 * np.sin(np.radians(35)), rel=0.2)
    assert not ((red - green > 60) & (blue - green > 60)).any()

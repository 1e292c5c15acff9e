import json
import os
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile
from support.pictures import class_folders, picture

from lockstep import InputError
from lockstep.datasets import decoding, find_images, image_folder, read_image


def quadrant_means(pixels):
    y, x = pixels.shape[0] // 2, pixels.shape[1] // 2
    return np.array([part.mean((0, 1)) for part in (pixels[:y, :x], pixels[:y, x:], pixels[y:, :x], pixels[y:, x:])])


def test_awkward_files_load_as_expected_and_the_bad_ones_are_named(data_dir, tmp_path):
    folder = data_dir / "awkward_images"
    expected = json.loads((folder / "expected.json").read_text())
    good = {name: file for name, file in expected["files"].items() if file["status"] == "ok"}
    bad = set(expected["files"]) - set(good)
    assert (len(good), len(bad), len(find_images([folder]))) == (32, 4, 36)

    root = class_folders(tmp_path / "data", 1)
    (root / "awkward").symlink_to(folder)
    with pytest.raises(InputError, match="4 files") as caught:
        image_folder(root, 64)
    assert all(name in str(caught.value) for name in bad)

    images = image_folder(root, 64, skip_bad_files=True, val_fraction=0)["train"]
    for index in np.flatnonzero(images.labels == 0):
        path = images.path(index)
        file = good.pop(unicodedata.normalize("NFC", path.name))
        whole = read_image(path)
        assert whole.shape == (file["height"], file["width"], 3), path.name
        for pixels in (whole, images[index][0]):
            assert np.abs(quadrant_means(pixels) - file["quadrant_means"]).max() <= expected["tolerance"], path.name
    assert not good


WRITABLE = "avif bmp dds dib gif ico jfif jp2 jpg mpo pcx png ppm qoi sgi tga tiff webp"


@pytest.mark.parametrize("suffix", WRITABLE.split())
def test_every_format_that_pillow_writes_is_found_and_read(tmp_path, suffix):
    if f".{suffix}" not in Image.registered_extensions():
        pytest.skip("this build of Pillow lacks the format")
    Image.new("RGB", (32, 32), (200, 100, 50)).save(tmp_path / f"a.{suffix}")
    (path,) = find_images([tmp_path])
    assert read_image(path).mean((0, 1)) == pytest.approx([200, 100, 50], abs=3)


def test_a_png_may_hold_megabytes_of_metadata(tmp_path):
    Image.new("RGB", (4, 4), (9, 8, 7)).save(tmp_path / "a.png", icc_profile=bytes(1_800_000))
    assert read_image(tmp_path / "a.png")[0, 0].tolist() == [9, 8, 7]


def test_bytes_that_were_saved_as_32_bit_integers_keep_their_values(tmp_path):
    Image.fromarray(np.array([[0, 100, 200]], np.int32)).save(tmp_path / "a.tif")
    assert read_image(tmp_path / "a.tif")[0, :, 0].tolist() == [0, 100, 200]


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [("jpg", "RGB"), ("png", "RGB"), ("webp", "RGB"), *(("tiff", mode) for mode in ("RGB", "L", "RGBA", "CMYK"))],
)
def test_every_exif_orientation_comes_out_upright(tmp_path, suffix, mode):
    upright = np.zeros((48, 32, 3), np.uint8)
    upright[:24, :16] = 255
    sideways = upright.swapaxes(0, 1)
    stored = [turned[::y, ::x] for turned in (upright, sideways) for y, x in ((1, 1), (1, -1), (-1, -1), (-1, 1))]
    for orientation, array in zip((1, 2, 3, 4, 5, 8, 7, 6), stored, strict=True):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(array).convert(mode).save(tmp_path / f"a.{suffix}", exif=exif)
        pixels = read_image(tmp_path / f"a.{suffix}")
        assert pixels.shape == upright.shape
        assert np.abs(quadrant_means(pixels) - quadrant_means(upright)).max() < 5, orientation


@pytest.mark.parametrize(
    ("name", "value"),
    [("a.png", np.uint16(257 * 100)), ("a.pgm", np.uint16(257 * 100)), ("a.tif", np.float32(100 / 255))],
)
def test_deep_grey_is_scaled_and_not_white(tmp_path, name, value):
    Image.fromarray(np.full((4, 4), value)).save(tmp_path / name)
    assert (read_image(tmp_path / name) == 100).all()


def test_a_deep_tiff_in_which_0_is_white_is_no_negative(tmp_path):
    Image.fromarray(np.full((4, 4), 55 * 257, np.uint16)).save(tmp_path / "a.tif", tiffinfo={262: 0})
    assert (read_image(tmp_path / "a.tif") == 200).all()


def test_transparency_shows_white(tmp_path):
    Image.new("RGBA", (4, 4), (0, 0, 0, 51)).save(tmp_path / "a.png")
    assert (read_image(tmp_path / "a.png") == 204).all()


def test_damaged_metadata_does_not_cost_the_picture(tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "a.jpg", exif=b"Exif\0\0not a TIFF header")
    assert read_image(tmp_path / "a.jpg")[0, 0] == pytest.approx([255, 0, 0], abs=2)


def test_a_cut_file_is_refused_even_if_other_code_made_pillow_lenient(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    path = picture(tmp_path / "a.jpg", size=(200, 200))
    path.write_bytes(path.read_bytes()[:4000])
    with pytest.raises(InputError, match=r"a\.jpg: it is cut short"):
        read_image(path)
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_a_picture_above_the_limit_is_refused_from_its_header(tmp_path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 25_000, 20_001, 8, 2, 0, 0, 0))
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    with pytest.raises(InputError, match=r"huge\.png: it has more than 500,000,000 pixels"):
        read_image(tmp_path / "huge.png", 32)


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photograph_is_read(tmp_path):
    Image.new("L", (16_320, 12_240), 90).save(tmp_path / "phone.jpg")  # above Pillow's own limit
    assert (read_image(tmp_path / "phone.jpg", 32) == 90).all()


@pytest.mark.parametrize("side", [64, 2048])
def test_a_jpeg_and_a_png_of_its_pixels_are_one_picture(tmp_path, side):
    """Or one could be trained on, and the other scored."""
    Image.radial_gradient("L").resize((side, side)).convert("RGB").save(tmp_path / "a.jpg")
    Image.open(tmp_path / "a.jpg").save(tmp_path / "a.png")
    resize = decoding.Resize(8, None, "bilinear")
    jpeg, png = (decoding.decode(str(tmp_path / name), resize, identify=True) for name in ("a.jpg", "a.png"))
    assert jpeg.identity == png.identity


def test_a_crop_matches_torchvision(tmp_path):
    from torchvision.transforms import functional

    path = picture(tmp_path / "a.png", size=(128, 64))
    expected = functional.center_crop(functional.resize(Image.open(path), [32]), [28])
    assert np.abs(read_image(path, 28, crop=0.875).astype(int) - np.array(expected)).max() <= 1


def test_pictures_that_pillow_cannot_decode_are_named_with_the_fix(tmp_path):
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(100))
    picture(tmp_path / "b.NEF", format="TIFF")
    Image.new("RGB", (4, 4)).save(tmp_path / "c.eps")
    paths = find_images([tmp_path])
    assert len(paths) == 3
    for path in paths:
        with pytest.raises(InputError, match="convert it to JPEG or PNG"):
            read_image(path)


def test_a_pipe_with_a_pictures_name_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "a.jpg")
    with pytest.raises(InputError, match="not a regular file"):
        read_image(tmp_path / "a.jpg")

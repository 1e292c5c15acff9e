import os
import shutil
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.pictures import COLOURS, class_folders, picture
from support.ranks import on_ranks

from lockstep import InputError
from lockstep.datasets import image_folder, read_image
from lockstep.datasets.images import hold_out, in_memory


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def read(root, **options):
    notes = []
    return image_folder(root, 8, say=notes.append, **options), "\n".join(notes)


def names(images):
    return sorted("/".join(images.path(index).parts[-2:]) for index in range(len(images)))


def sizes(data):
    return {split: len(images) for split, images in data.items()}


def fingerprints(root):
    return [images.fingerprint for images in read(root)[0].values()]


def test_junk_is_ignored_and_capitals_are_read(root):
    for name in ("cat/a.jpg", "dog/B.JPG", ".ipynb_checkpoints/a.jpg", "__MACOSX/cat/a.jpg", "cat/@eaDir/a.jpg"):
        picture(root / name)
    for name in ("cat/._a.jpg", "dog/Thumbs.db", "dog/desktop.ini", "dog/README", "dog/B.JPG~", "LICENSE.txt"):
        (root / name).write_text("BMW is not a picture")
    data, notes = read(root, val_fraction=0)
    assert data["train"].classes == ("cat", "dog")
    assert names(data["train"]) == ["cat/a.jpg", "dog/B.JPG"] and not notes


def test_broken_files_are_all_named_or_skipped_on_request(root):
    class_folders(root, 5, {"cat": (0, 0, 0), "dog": (200, 200, 200)})
    cut, empty = root / "cat" / "1.png", root / "dog" / "3.png"
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    empty.write_bytes(b"")
    for _ in ("decoded", "cached"):
        with pytest.raises(InputError, match=r"(?s)cat/1\.png: it is cut.*dog/3\.png: the file is empty.*--skip-bad"):
            read(root)
    data, notes = read(root, skip_bad_files=True)
    assert sum(sizes(data).values()) == 8 and str(cut) in notes and str(empty) in notes


def test_broken_files_of_every_split_are_named_at_once(root):
    for split in ("train", "val", "test"):
        (class_folders(root / split, 2) / "red" / f"{split}.jpg").touch()
    with pytest.raises(InputError, match=r"(?s)3 files.*train\.jpg.*val\.jpg.*test\.jpg"):
        read(root)


@pytest.mark.parametrize(
    "folders", [("train", "val", "test"), ("Train", "VALID", "Test"), ("TRAINING", "Validation", "testing")]
)
def test_split_folders_are_found_in_any_case(root, folders):
    for each, folder in zip((4, 2, 1), folders, strict=True):
        class_folders(root / folder, each)
    data, notes = read(root)
    assert sizes(data) == {"train": 12, "val": 6, "test": 3} and not notes


def test_a_split_that_lacks_a_class_keeps_the_training_labels(root):
    class_folders(root / "train")
    picture(root / "val" / "red" / "a.png")
    assert read(root)[0]["val"].labels.tolist() == [2]


def test_a_class_that_is_only_in_val_is_named(root):
    class_folders(root / "train")
    picture(root / "val" / "Green" / "a.png")
    with pytest.raises(InputError, match=r"lack: Green.*Did you mean green"):
        read(root)


def test_a_copy_of_a_scored_picture_is_not_trained_on_whatever_its_format(root):
    for split in ("train", "val", "test"):
        class_folders(root / split)
    shutil.copy(root / "train" / "red" / "0.png", root / "val" / "red" / "copy.png")
    for path in (root / "train" / "blue" / "a.png", root / "test" / "green" / "other format.bmp"):
        picture(path, seed=1)
    data, notes = read(root)
    assert sizes(data) == {"train": 14, "val": 16, "test": 16}
    assert not {"red/0.png", "blue/a.png"} & set(names(data["train"])) and "copy.png" in notes
    assert read(root, only="train")[0]["train"].fingerprint == data["train"].fingerprint


def test_a_selection_of_other_classes_is_refused_but_one_picture_in_two_classes_is_not(root):
    shutil.copy(class_folders(root) / "red" / "0.png", root / "blue" / "copy.png")
    assert "1 picture in two classes" in read(root)[1]
    (root / "favourites").mkdir()
    for name in ("red", "green"):
        shutil.copy(root / name / "1.png", root / "favourites" / f"{name}.png")
    with pytest.raises(InputError, match="most of the class 'favourites'"):
        read(root)


def sides(root, size=8, **options):
    data = image_folder(root, size, **options)
    return {images.path(at).stem: split for split, images in data.items() for at in range(len(images))}


def test_nothing_that_is_added_removed_renamed_or_resized_moves_a_picture(root):
    for number in range(200):
        picture(root / ("cat", "dog")[number % 2] / f"{number}.png", size=(6, 6))
    before = sides(root)
    assert 23 <= list(before.values()).count("val") <= 57  # 40, within three deviations of the binomial
    assert before != sides(root, seed=1)
    assert all(side == "val" for name, side in sides(root, val_fraction=0.5).items() if before[name] == "val")

    for number in range(0, 20, 2):
        (root / "cat" / f"{number}.png").unlink()
        picture(root / "cat" / f"-{number}.png")
        Image.open(root / "dog" / f"{number + 1}.png").save(root / "dog" / f"copy of {number + 1}.bmp")
    (root / "cat" / "50.png").rename(root / "dog" / "50.png")
    (root / "dog").rename(root / "a dog")
    after = sides(root, size=5)
    assert all(side == before[name.removeprefix("copy of ")] for name, side in after.items() if name[0] != "-")


def test_a_large_jpeg_is_the_same_picture_at_any_size_and_with_other_metadata(root):
    for name, size in (("small", (300, 200)), ("large", (2100, 2060))):
        image = Image.linear_gradient("L").resize(size)
        (root / name).mkdir(parents=True)
        image.save(root / name / "a.jpg")
        image.save(root / name / "b.jpg", comment=b"edited")
    found = [image_folder(root, size, val_fraction=0)["train"].identities.tolist() for size in (8, 600)]
    assert found[0] == found[1] and len(set(found[0])) == 2


def test_a_class_that_is_held_out_whole_is_refused(root):
    picture(class_folders(root) / "rare" / "a.png")
    with pytest.raises(InputError, match=r"'rare'.* has no picture to train on.*--val-fraction 0"):
        read(root, val_fraction=0.9)


def test_a_split_by_position_takes_a_fifth_of_each_class_and_never_the_test_folder(root):
    class_folders(root / "train", 10)
    class_folders(root / "test", 1)
    data, _ = read(root, split_by="position")
    assert np.bincount(data["val"].labels).tolist() == [2, 2, 2] and len(data["test"]) == 3
    assert len(set(names(data["train"]) + names(data["val"]))) == 30


@pytest.mark.parametrize(("kind", "peaks"), [(np.float32, (0.9, 1.8)), (np.int32, (250, 1000))])
def test_deep_pictures_that_would_get_different_scales_are_refused(root, kind, peaks):
    for name, peak in zip(("dim", "bright"), peaks, strict=True):
        (root / name).mkdir(parents=True)
        Image.fromarray(np.full((4, 4), peak, kind)).save(root / name / "a.tif")
    with pytest.raises(InputError, match=r"dim/a\.tif has values up to .*bright/a\.tif"):
        read(root)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=60), st.floats(0, 0.99), st.integers(0, 2**32 - 1))
def test_a_split_loses_nothing_leaks_no_copy_and_trains_on_every_class(pictures, fraction, seed):
    pictures = np.array(pictures)
    images = in_memory(pictures.astype(np.uint8).reshape(-1, 1, 1, 1), pictures % 4, "abcd")
    parts = {
        name: [int(p.item()) for p, _ in part] for name, part in hold_out(images, fraction, seed, pictures).items()
    }
    assert sorted(parts["train"] + parts.get("val", [])) == sorted(pictures)
    assert not set(parts["train"]) & set(parts.get("val", []))
    assert {p % 4 for p in parts["train"]} == set(pictures % 4)


def test_pixels_and_labels_stay_together_through_the_split_and_the_tensors(root):
    for images in read(class_folders(root))[0].values():
        dataset = images.tensors(np.arange(len(images)))
        for index in range(len(images)):
            pixels, label, position = dataset[index]
            assert images.classes[label] == images.path(index).parent.name and position == index
            assert np.array_equal(pixels, read_image(images.path(index), 8))


def test_train_can_be_a_vehicle(root):
    class_folders(root, 2, {"bus": (0, 0, 0), "car": (99, 99, 99), "train": (200, 200, 200)})
    data, notes = read(root)
    assert data["train"].classes == ("bus", "car", "train") and not notes


def test_two_classes_can_have_the_names_of_splits(root):
    classes = ("bus", "car", "ship", "test", "train")
    class_folders(root, 2, {name: (40 * number, 0, 0) for number, name in enumerate(classes)})
    assert read(root)[0]["train"].classes == classes


def test_what_is_left_out_is_said(root):
    class_folders(root / "train")
    picture(root / "train" / "stray.png")
    picture(root / "test" / "unlabelled.png")
    picture(root / "extra" / "a.png")
    data, notes = read(root)
    assert list(data) == ["train", "val"] and sum(sizes(data).values()) == 15
    assert all(name in notes for name in ("train/stray.png", "test/unlabelled.png", "extra/a.png"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "Cannot read .* No such file"),
        (["a.png"], "no class folders"),
        (["train/a.png", "test/b.png"], "train has no class folders"),
        (["cat/a.png"], "only one class"),
        (["val/cat/a.png", "test/cat/a.png"], "no train images"),
        (["train/cat/a.png", "train/dog/a.png", "val/a.png"], "val has no class folders"),
        (["train/cat/a.png", "val/cat/a.png", "valid/cat/a.png"], "both val/ and valid/"),
    ],
)
def test_a_folder_of_the_wrong_shape_says_how_to_mend_it(root, files, message):
    for name in files:
        picture(root / name)
    with pytest.raises(InputError, match=message):
        read(root)


def test_links_are_followed_but_not_in_circles(root, tmp_path):
    elsewhere = class_folders(tmp_path / "elsewhere", 2)
    picture(root / "red" / "deep" / "er" / "a.png")
    (root / "blue").symlink_to(elsewhere / "blue")
    (root / "red" / "linked.png").symlink_to(elsewhere / "red" / "0.png")
    (root / "red" / "deep" / "up").symlink_to(root)
    (root / "red" / "itself").symlink_to("itself")
    assert names(read(root, val_fraction=0)[0]["train"]) == ["blue/0.png", "blue/1.png", "er/a.png", "red/linked.png"]


def test_dead_links_are_named_until_their_targets_return(root, tmp_path):
    class_folders(root)
    (root / "red" / "gone.png").symlink_to(tmp_path / "disk" / "0.png")
    (root / "yellow").symlink_to(tmp_path / "disk")
    with pytest.raises(InputError, match=r"(?s)gone\.png: it links to.*yellow: it links to"):
        read(root)
    picture(tmp_path / "disk" / "0.png")
    assert sum(sizes(read(root)[0]).values()) == 17


def test_any_name_is_read_and_accents_match_however_they_are_stored(root):
    classes = ["café", "my dogs (old)", "новый", "猫"]
    for split, form in (("train", "NFC"), ("val", "NFD")):
        for name in classes:
            folder = root / split / unicodedata.normalize(form, name)
            for file in ("صورة 1.png", "line\nbreak.png", "no suffix", os.fsdecode(b"latin\xe9.png")):
                picture(folder / file, format="PNG")
    data, _ = read(root)
    assert list(data["val"].classes) == classes and np.bincount(data["val"].labels).tolist() == [4] * 4
    assert all(data["val"].path(index).is_file() for index in range(16))


def test_the_fingerprint_follows_content_and_labels_but_not_place_or_time(root, tmp_path):
    before = fingerprints(class_folders(root))
    copy = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)
    os.utime(copy / "red" / "0.png", (1, 1))
    (copy / "red" / "notes.txt").touch()
    assert fingerprints(copy) == before
    (copy / "green" / "4.png").rename(copy / "red" / "-1.png")  # the same place in the order, another label
    assert fingerprints(copy)[0] != before[0]
    picture(root / "red" / "0.png", seed=5)
    assert fingerprints(root)[0] != before[0]


def test_only_changed_files_are_decoded_again_even_if_size_and_time_are_kept(root, private_cache, capsys):
    path = picture(class_folders(root) / "red" / "same size.bmp", COLOURS["red"])
    read(root)
    assert "Decoding 16 files" in capsys.readouterr().err
    read(root)
    assert not capsys.readouterr().err

    before = path.stat()
    picture(path, COLOURS["blue"])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    (root / "blue" / "0.png").unlink()
    images = read(root, val_fraction=0)[0]["train"]
    assert "Decoding 1 file" in capsys.readouterr().err and len(images) == 15
    assert all(np.array_equal(images[i][0], read_image(images.path(i), 8)) for i in range(15))
    assert len(list(private_cache.rglob("pixels.bin"))) == 1


def test_an_entry_in_use_outlives_a_change_to_the_folder(root, private_cache):
    in_use, _ = read(class_folders(root))
    picture(root / "red" / "new.png")
    read(root)
    assert len(list(private_cache.rglob("pixels.bin"))) == 2
    del in_use
    read(root)
    assert len(list(private_cache.rglob("pixels.bin"))) == 1


@pytest.mark.parametrize("file", ["pixels.bin", "rows.npy", "names.bin", "index.json"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 10)], ids=["removed", "cut"])
def test_a_damaged_cache_is_made_again(root, private_cache, file, damage):
    before = fingerprints(class_folders(root))
    damage(next(private_cache.rglob(file)))
    assert fingerprints(root) == before


def test_three_ranks_decode_once_and_write_nothing_beside_the_data(root, capfd):
    class_folders(root, 12)
    before = {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))}

    def load():
        images = image_folder(root, 256, val_fraction=0)["train"]  # large enough for several decoding tasks
        return all(np.array_equal(images[i][0], read_image(images.path(i), 256)) for i in range(36))

    assert on_ranks(load, 3) == [True] * 3
    assert capfd.readouterr().err.count("Decoding") == 1
    assert {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))} == before


def test_listing_in_parallel_finds_the_same_files(root, monkeypatch):
    before = fingerprints(class_folders(root))
    monkeypatch.setattr("lockstep.datasets.listing._WORTH_A_POOL", 1)
    assert fingerprints(root) == before


def test_a_run_folder_inside_the_data_is_not_a_class(root):
    before = fingerprints(class_folders(root))
    run = picture(root / "runs" / "classify" / "images" / "a.png").parent.parent
    for name in ("run.json", "launches.jsonl"):
        (run / name).touch()
    assert fingerprints(root) == before


def test_evaluation_reads_one_split_with_the_runs_classes(root):
    classes = ["red", "other", "blue", "green"]
    class_folders(root / "test", 2)
    assert read(root, classes=classes, only="auto")[0]["test"].labels.tolist() == [2, 2, 3, 3, 0, 0]
    assert sizes(read(root / "test", classes=classes, only="auto")[0]) == {"all": 6}
    held = read(root / "test", classes=classes, only="val")[0]["val"]
    assert names(held) == names(read(root / "test")[0]["val"])
    with pytest.raises(InputError, match="no val images"):
        read(root, classes=classes, only="val")

import contextlib
import itertools
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.motion_data import POSE, glide, room, write_clip, write_contact_set, write_encoder, write_floor_set, z_up
from torch.utils.data import default_collate

from lockstep import Config, InputError
from lockstep.recipes.motion import batches, representations, skeleton, text
from lockstep.recipes.motion.annotations import Annotations, split_cell
from lockstep.recipes.motion.clips import Source
from lockstep.recipes.motion.recipe import Motion
from lockstep.recipes.motion.sizes import SIZES
from lockstep.recipes.motion.textfiles import Caption, parse_caption
from lockstep.recipes.motion.training import parts

SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


def load(root, *names, representation="pos", up=None):
    if names:
        (root / "train.txt").write_text("\n".join(names))
    return Source.open(root, SIZES["tiny"], representation, 0.8, up, None).load("train")


def read_annotations(path, clips=0):
    table = Annotations(path, clips)
    table.check()
    return [split_cell(row.get("utterance", "")) for row in table.rows]


def joints_of(clips, number, representation="pos"):
    return representations.decode(clips.arrays["motion"][number, : clips.lengths[number]], representation)


def h3d_walk(frames):
    rows = np.zeros((frames, 263), np.float32)
    rows[:, 2], rows[:, 3], rows[:, 4:67] = 0.05, POSE[0, 1], POSE[1:].ravel()
    return rows


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_caption_and_split_files_read_as_clean_ones_do(tmp_path, save):
    write_clip(tmp_path, "000007", glide(60))
    (tmp_path / "texts/000007.txt").write_bytes(save("jeté to mark #1#jeté/NOUN#0.0#0.0\nleap#leap/VERB#nan#nan\n"))
    (tmp_path / "train.txt").write_bytes(save("000007\n7\n"))
    clips = load(tmp_path)
    assert (clips.names, clips.captions, clips.skipped) == (["000007"] * 2, [["jeté to mark #1", "leap"]] * 2, {})


def test_captions_in_old_encodings_are_refused_together_and_read_once_they_are_utf8(tmp_path):
    captions = {"cp932": "歩く", "cp1251": "шаг", "gbk": "跑步", "cp1252": "läuft"}
    for encoding, caption in captions.items():
        write_clip(tmp_path, encoding, glide(40))
        (tmp_path / f"texts/{encoding}.txt").write_bytes(caption.encode(encoding))
    with pytest.raises(InputError, match="(?s)" + ".*".join(f"{name}.txt.*as UTF-8" for name in captions)):
        load(tmp_path, *captions)
    for encoding, caption in captions.items():
        (tmp_path / f"texts/{encoding}.txt").write_bytes(caption.encode())
    assert load(tmp_path).captions == [[caption] for caption in captions.values()]


@pytest.mark.parametrize("line", ["go#go/VERB#0,5#3,0", "go##0#2,5", "go#0,5#3,0"])
def test_times_with_decimal_commas_are_refused_with_the_line(tmp_path, line):
    write_clip(tmp_path, "a", glide(80), f"go to #1, #2\n{line}\n")
    with pytest.raises(InputError, match=r"a.txt, line 2: .*Write 0.5, not 0,5"):
        load(tmp_path, "a")


@given(st.lists(st.sampled_from(["walk", "#", "#1", "c#", "2", "left/right", "a#b"]), min_size=1), st.booleans())
def test_a_caption_may_hold_hashes_and_so_may_its_tokens(words, in_tokens):
    tokens = " ".join(f"{word}/X" for word in words if "#" not in word or (in_tokens and word != "a#b"))
    assert parse_caption(f"go {' '.join(words)}#go/VERB {tokens}#1.5#4") == Caption(f"go {' '.join(words)}", 1.5, 4)


@pytest.mark.parametrize("line", ["go to #1", "go to #1###", "go to #1#go/VERB"])
def test_a_caption_needs_no_tokens_or_times(line):
    assert parse_caption(line) == Caption("go to #1")


def test_a_caption_may_have_times_and_no_tokens():
    assert parse_caption("walk#1.0#3.5") == Caption("walk", 1.0, 3.5)
    assert parse_caption("step on #1 #2") == Caption("step on #1 #2")


@pytest.mark.parametrize("line", ["go#go/VERB#0.0#0.0#", "go#go#0:01#0:04", "go#go/VERB#0.0#0.0run#run/VERB#0.0#0.0"])
def test_a_garbled_line_is_not_taken_for_a_caption(line):
    with pytest.raises(ValueError, match="caption#tokens#from#to"):
        parse_caption(line)


@pytest.mark.parametrize("empty", ['""', ""])
def test_an_empty_row_is_a_clip_where_the_motions_need_it(tmp_path, empty):
    folder = write_contact_set(tmp_path, clips=2, points=256) / "contact_motion"
    for rows, second in ((f"sit\n{empty}\nlie\nstand\n", ""), (f"sit\n{empty}\nhop\nlie\nstand\n", "hop")):
        (folder / "anno.csv").write_text(f"utterance\n{rows}")
        assert load(tmp_path, "0", "1", "2", "3").captions == [["sit"], [second], ["lie"], ["stand"]]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_annotations_read_as_spreadsheets_save_them(tmp_path, save, delimiter):
    table = 'My clips||\nscene_id|Utterance|others\na|"sit, then ""wave""$$café"|\nb||\nc|NA|x\n||\n'
    (tmp_path / "anno.csv").write_bytes(save(table.replace("|", delimiter)))
    assert read_annotations(tmp_path / "anno.csv") == [['sit, then "wave"', "café"], [""], ["NA"]]


@pytest.mark.parametrize("row", ["b,sit, then wave,", "b,sit, then wave,x", 'b,"sit,\nc,lie,', "b"])
def test_an_annotation_row_that_could_shift_or_cut_captions_is_refused(tmp_path, row):
    (tmp_path / "anno.csv").write_text(f"scene_id,utterance,others\na,walk,\n{row}\n")
    with pytest.raises(InputError, match=r"anno.csv, line 3"):
        read_annotations(tmp_path / "anno.csv")


def test_a_row_of_units_is_not_taken_for_the_first_clip(tmp_path):
    (tmp_path / "anno.csv").write_text("scene_id,scene_trans_x,utterance\n,(m),\na,0.5,walk\n")
    with pytest.raises(InputError, match=r"anno.csv, line 2: .*not a number"):
        read_annotations(tmp_path / "anno.csv")


def anno(path, rows):
    path.write_text("".join(f"{row}\n" for row in ["scene_id,scene_trans_x,utterance", *rows]))
    return path


CLIP_ROWS = [f"room,0.5,caption {number}" for number in range(6)]


@pytest.mark.parametrize(
    ("rows", "clips", "cause"),
    [
        ([*CLIP_ROWS[:2], ",,Sitting clips", *CLIP_ROWS[2:]], 6, "line 4 has no scene_trans_x"),
        ([*CLIP_ROWS[:2], "Sitting clips,,", *CLIP_ROWS[2:5]], 6, "line 4 has no scene_trans_x"),
        (["", *CLIP_ROWS[:2], ",,", *CLIP_ROWS[3:]], 6, "line 5 is empty"),
        ([*CLIP_ROWS[:2], ",,", *CLIP_ROWS[3:]], 5, "line 4 is empty"),
        ([*CLIP_ROWS[:2], *CLIP_ROWS[3:]], 6, "it has 5 rows"),
        ([*CLIP_ROWS[:3], *CLIP_ROWS[2:]], 6, "it has 7 rows"),
        ([*CLIP_ROWS[:2], "", *CLIP_ROWS[3:]], 4, "it has 5 rows"),
        ([",,Sitting clips", ",,sit", ",,lie"], 2, "it has 3 rows"),
    ],
    ids=["title", "title and a lost row", "cleared and blank", "cleared", "deleted", "pasted", "erased", "bare title"],
)
def test_a_table_whose_rows_may_have_shifted_is_refused(tmp_path, rows, clips, cause):
    with pytest.raises(InputError, match=f"anno.csv could give clips the captions of others: .*{cause}"):
        read_annotations(anno(tmp_path / "anno.csv", rows), clips)


def test_one_slip_in_the_table_never_gives_a_clip_the_caption_of_another(tmp_path):
    for at, removed in itertools.product(range(6), (0, 1)):
        for added in ([], [""], [",,"], [",,A title"], ["A title"], CLIP_ROWS[at - 1 : at]):
            rows = [*CLIP_ROWS[:at], *added, *CLIP_ROWS[at + removed :]]
            if removed and set(added) & {*CLIP_ROWS}:
                continue  # a row that is overwritten with another is a caption like any other
            with contextlib.suppress(InputError):
                found = read_annotations(anno(tmp_path / "anno.csv", rows), 6)
                assert all(found[n] in ([f"caption {n}"], [""]) for n in range(6)), rows


def test_a_whole_table_serves_a_folder_with_only_the_first_clips(tmp_path):
    assert read_annotations(anno(tmp_path / "anno.csv", CLIP_ROWS), 2)[:2] == [["caption 0"], ["caption 1"]]


@pytest.mark.parametrize(("split", "name"), [("val", "000002"), ("test", "2"), ("test", "M000002")])
def test_a_training_clip_or_its_mirror_in_another_list_is_refused(tmp_path, encoder, split, name):
    root = write_floor_set(tmp_path)
    write_clip(root, "M000002", glide(46) + 0.01)  # HumanML3D's own mirror images are not exact
    (root / f"{split}.txt").write_text(f"000008\n{name}\n")
    with pytest.raises(InputError, match=f"{split}.txt has clips that train.txt lists too.*: {name}. "):
        parts(Motion(data=root, size="tiny", text_encoder=encoder), Config())


@pytest.mark.parametrize("mirror", [False, True])
def test_a_copy_of_a_training_clip_under_another_id_or_in_another_folder_is_refused(tmp_path, encoder, mirror):
    first, second = write_floor_set(tmp_path / "first", 2), write_floor_set(tmp_path / "second", 2, frames=60)
    waving = glide(40)
    waving[:, 20] = (0.5, 2, 0)
    write_clip(first, "000000", waving, "Left hand up")
    write_clip(
        second, "000003", *((skeleton.mirrored(waving), "right hand up") if mirror else (waving, "Left hand up"))
    )
    with pytest.raises(InputError, match=r"second/val.txt has clips that have the motion .*: 000003\. "):
        parts(Motion(data=(first, second), size="tiny", text_encoder=encoder), Config())


def test_every_bad_clip_is_counted_and_named(tmp_path):
    arrays = {"good": glide(40), "most": glide(199), "short": glide(39), "long": glide(200), "none": glide(0)}
    arrays |= {"flat": np.zeros((50, 21, 3)), "nan": glide(50) * np.nan, "objects": np.array([{}])}
    for name, array in (arrays | dict.fromkeys(["cut", "mute", "blank", "times"], glide(50))).items():
        write_clip(tmp_path, name, array)
    (tmp_path / "new_joints/cut.npy").write_bytes((tmp_path / "new_joints/cut.npy").read_bytes()[:999])
    (tmp_path / "texts/mute.txt").unlink()
    (tmp_path / "texts/blank.txt").write_text("\n")
    (tmp_path / "texts/times.txt").write_text("walk#walk/VERB#soon#1.0")
    clips = load(tmp_path, *arrays, "cut", "mute", "blank", "times", "gone")
    assert clips.names == ["good", "most"]
    for pattern in (
        r"2 left out, too short.*short \(39 frames\), none",
        r"1 left out, too long.*long \(200",
        r"1 left out, wrong shape: flat .*\(50, 21, 3\)",
        r"1 left out, NaN.*: nan",
        r"2 left out, unreadable: objects .* cut",
        r"2 left out, no captions: mute .* blank",
        r"1 left out, a caption line.*times \(line 1",
        r"1 left out, missing: gone",
    ):
        assert re.search(pattern, clips.report())
    many = load(tmp_path, "good", *(f"gone{number}" for number in range(30)))
    assert "30 left out" in many.report() and "gone29" in (many.folder / "skipped.txt").read_text()
    with pytest.raises(InputError, match=r"(?s)No clip in .*too short"):
        load(tmp_path, "short")


@pytest.mark.parametrize("representation", ["pos", "local", "h3d"])
def test_a_timed_caption_is_a_clip_of_its_own(tmp_path, representation):
    rows = h3d_walk(100)
    rows[50:, 2] = 0.1
    write_clip(tmp_path, "a", rows, "all##0#0\nfast##2.5#4.5\nwhole##0#0\nbrief##1#2\n", "new_joint_vecs")
    clips = load(tmp_path, "a", representation=representation)
    assert (clips.captions, clips.lengths.tolist()) == ([["all", "whole"], ["fast"]], [100, 40])
    np.testing.assert_allclose(joints_of(clips, 1, representation), glide(40, speed=2), atol=1e-5)
    assert "a at 1-2 s (20 frames)" in clips.report()


def test_an_h3d_map_lies_under_the_stored_path_when_the_body_faces_another_way(tmp_path):
    rows = h3d_walk(100)
    rows[:, 4:67] = skeleton.turned(POSE[1:], 0.5).ravel()
    write_clip(tmp_path, "a", rows, "all##0#0\nlate##2#5", "new_joint_vecs")
    clips = load(tmp_path, "a", representation="h3d")
    for number, frames in enumerate((100, 60)):
        nearest = np.linalg.norm(clips.floor["points"][:, None] - glide(frames)[:, 0], axis=-1).min(1)
        np.testing.assert_allclose(clips.arrays["affordance"][number, :, 0], np.exp(-(nearest**2) / 1.28), atol=1e-3)


def test_a_mirrored_id_uses_its_own_files_or_else_mirrors_the_clip_and_its_words(tmp_path):
    left, right = glide(40), glide(40)
    left[:, 20], right[:, 21] = (0.5, 2, 0), (-0.5, 2, 0)
    for name, joints in {"1": left, "2": left, "M2": glide(44)}.items():
        write_clip(
            tmp_path, name, joints, "Left hand up, upright, leftwards##0#0\nclockwise, counter-clockwise, anticlockwise"
        )
    clips = load(tmp_path, "M1", "M2")
    np.testing.assert_allclose(joints_of(clips, 0), right, atol=1e-6)
    assert clips.captions[0] == ["right hand up, upright, rightwards", "counterclockwise, clockwise, clockwise"]
    assert clips.lengths[1] == 44


def test_the_wrong_up_axis_or_unit_is_refused_with_the_fix(tmp_path):
    write_clip(tmp_path, "z", z_up(glide(40)))
    write_clip(tmp_path, "cm", glide(40) * 100)
    with pytest.raises(InputError, match="Add --up z"):
        load(tmp_path, "z")
    np.testing.assert_allclose(joints_of(load(tmp_path, "z", up="z"), 0), glide(40), atol=1e-6)
    with pytest.raises(InputError, match="not in metres"):
        load(tmp_path, "cm")


def test_the_cache_is_built_once_outside_the_data_and_follows_its_changes(tmp_path):
    root = write_floor_set(tmp_path / "data")
    files, first = sorted(root.rglob("*")), load(root)
    assert load(root).folder == first.folder and sorted(root.rglob("*")) == files
    assert load(shutil.copytree(root, tmp_path / "moved")).fingerprint == first.fingerprint
    np.save(root / "new_joints/000000.npy", glide(44, speed=2))
    second = load(root)
    np.testing.assert_allclose(joints_of(second, 0), glide(44, speed=2), atol=1e-6)
    (root / "texts/000000.txt").write_text("hop")
    assert load(root).captions[0] == ["hop"]
    assert len({first.fingerprint, second.fingerprint, load(root).fingerprint}) == 3


@pytest.mark.parametrize("name", ["motion.bin", "index.json", "points.npy", "sizes.json"])
def test_a_cache_entry_that_has_lost_a_file_is_made_again(tmp_path, name):
    root = write_floor_set(tmp_path / "data")
    first = load(root)
    (first.folder / name).unlink()
    second = load(root)
    assert np.array_equal(second.arrays["motion"], first.arrays["motion"]) and second.floor.keys() == first.floor.keys()
    assert load(root).folder == second.folder


def test_stored_scenes_of_humanml3d_are_used_for_the_clip_and_its_parts(tmp_path):
    write_clip(tmp_path, "a", glide(100), "all##0#0\npart##1#4")
    (tmp_path / "contacts").mkdir()
    np.savez(tmp_path / "contacts/a.npz", points=room(300)[0][:, :3], dist=np.full((300, 22), 0.8))
    np.testing.assert_allclose(load(tmp_path, "a").arrays["affordance"], np.full((2, 256, 6), np.exp(-0.5)), atol=1e-3)
    before = load(tmp_path).fingerprint
    np.savez(tmp_path / "contacts/a.npz", points=room(300)[0][:, :3], dist=np.full((300, 22), 0.9))
    assert load(tmp_path).fingerprint != before


def test_a_run_records_the_size_and_the_colour_scale_of_stored_scenes(tmp_path, encoder):
    write_clip(tmp_path, "a", glide(40))
    (tmp_path / "train.txt").write_text("a")
    (tmp_path / "contacts").mkdir()
    cloud = room(3000)[0][:, [0, 2, 1, 3, 4, 5]]
    for black, white in ((-1, 1), (0, 1), (0, 255)):
        colours = black + (cloud[:, 3:] + 1) / 2 * (white - black)
        np.savez(tmp_path / "contacts/a.npz", points=np.concatenate([cloud[:, :3], colours], 1))
        made = parts(Motion(data=tmp_path, size="tiny", text_encoder=encoder), Config()).blueprint
        assert (made.side, made.colours) == (4, [black, white])


@pytest.mark.parametrize("layout", ["floor", "contact"])
def test_a_batch_has_the_true_map_of_its_own_turned_points_and_motion(tmp_path, encoder, layout):
    root = write_contact_set(tmp_path, points=300) if layout == "contact" else write_floor_set(tmp_path)
    recipe = Motion(data=root, stage="motion", size="tiny", representation="pos", rotate=True, text_encoder=encoder)
    train = parts(recipe, Config()).train
    _, xyz, affordance, _, motion, padding = default_collate([train[0] for _ in range(4)])
    frames = 30 if layout == "contact" else 44
    assert padding.tolist() == [[False] * frames + [True] * (196 - frames)] * 4
    joints = motion[:, :frames].unflatten(-1, (22, 3))
    nearest = torch.stack([torch.cdist(xyz, joints[:, :, j]).amin(2) for j in (0, 10, 11, 12, 20, 21)], -1)
    torch.testing.assert_close(affordance, torch.exp(-(nearest**2) / 1.28), atol=1e-3, rtol=0)
    assert joints[..., 15, 1].eq(POSE[15, 1]).all() and len(joints[:, -1, 0, 0].unique()) == 4


def test_training_draws_caption_start_and_map_while_validation_takes_the_first(tmp_path, encoder):
    write_clip(tmp_path, "a", glide(43), "one##0#0\ntwo##0#0\nsix##0#0")
    clips = load(tmp_path, "a")
    vectors, expected = text.CaptionVectors(encoder, clips.captions), text.encode(encoder, ["one", "two", "six"])
    torch.manual_seed(0)
    for augment, ratio, captions, starts in ((True, 0.25, {0, 1, 2}, {0, 1, 2, 3}), (False, 0, {0}, {0})):
        mix = {"predicted": np.full((1, 256, 6), -1, np.float16), "mix_ratio": ratio}
        dataset = batches.dataset(clips, vectors, stage="motion", frame_multiple=4, augment=augment, **mix)
        drawn, _, affordance, _, motion, padding = dataset.transform(*(rows[[0] * 400] for rows in dataset.tensors))
        gaps, which = torch.cdist(drawn.double(), torch.tensor(expected).double()).min(1)
        assert gaps.max() < 1e-5 and set(which.tolist()) == captions
        assert set((motion[:, 0, 2] * 20).round().tolist()) == starts and (~padding).sum(1).eq(40).all()
        assert affordance.eq(-1).float().mean() == pytest.approx(ratio, abs=0.06)


def test_mean_and_std_are_read_if_they_are_there_and_computed_if_not(tmp_path, encoder):
    write_clip(tmp_path, "a", h3d_walk(40), folder="new_joint_vecs")
    (tmp_path / "train.txt").write_text("a")
    recipe = Motion(data=tmp_path, stage="motion", size="tiny", text_encoder=encoder)
    np.testing.assert_allclose(parts(recipe, Config()).model().scale.mean, h3d_walk(1)[0])
    np.save(tmp_path / "Mean.npy", np.full(263, 2.0))
    np.save(tmp_path / "Std.npy", np.full(263, 3.0))
    assert parts(recipe, Config()).model().scale(torch.full((263,), 8.0)).eq(2).all()
    np.save(tmp_path / "Std.npy", np.ones(66))
    with pytest.raises(InputError, match="263 finite numbers"):
        parts(recipe, Config())


def test_bad_clips_of_the_contact_layout_are_named(tmp_path):
    folder = write_contact_set(tmp_path, clips=4, points=256) / "contact_motion"
    (folder / "contacts/00001.npz").unlink()
    np.savez(folder / "contacts/00002.npz", points=room(256)[0], dist=np.zeros((256, 6)))
    (folder / "contacts/00003.npz").write_bytes((folder / "contacts/00003.npz").read_bytes()[:500])
    clips = load(tmp_path, "000000", "000001", "000002", "000003", "000099")
    assert clips.captions == [["walk to the table", "go, then stop"]]
    found = {cause: names[0][:6] for cause, names in clips.skipped.items()}
    assert found == {
        "missing": "000001",
        "wrong shape": "000002",
        "unreadable": "000003",
        "no row in anno.csv": "000099",
    }


@pytest.mark.parametrize("kind", ["bert", "clip"])
def test_caption_vectors_are_the_encoders_own_on_any_number_of_threads(tmp_path, kind):
    import transformers

    name, captions = write_encoder(tmp_path, kind), ["run", "walk on", "hop", "", "far " * 20]
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    vectors, threads = text.encode(name, captions), torch.get_num_threads()
    for caption, vector in zip(captions, vectors, strict=True):
        inputs = tokenizer(caption, return_tensors="pt", truncation=True, max_length=34 if kind == "clip" else 99)
        if kind == "clip":
            expected = model.text_projection(model.text_model(**inputs).pooler_output)
        else:
            expected = model(**inputs).last_hidden_state.mean(1)
        np.testing.assert_allclose(vector, expected[0].detach(), atol=1e-5)
    torch.set_num_threads(3)
    try:
        assert text.encode(name, captions).tobytes() == vectors.tobytes() and torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)


def test_cached_captions_follow_a_new_commit_of_a_hub_encoder(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = tmp_path / "models--me--encoder"
    (model / "refs").mkdir(parents=True)
    for seed in range(2):
        snapshot = write_encoder(model / "snapshots" / (str(seed) * 40), seed=seed)
        (model / "refs/main").write_text(str(seed) * 40)
        cached = text.CaptionVectors("me/encoder", [["hop"]]).of_clips(slice(None))
        np.testing.assert_allclose(cached, text.encode(snapshot, ["hop"]), atol=1e-5)


@pytest.mark.parametrize("lost", ["tokenizer*", "model.safetensors", "config.json"])
def test_an_encoder_folder_that_lacks_a_part_is_refused(tmp_path, encoder, lost):
    folder = shutil.copytree(encoder, tmp_path / "encoder", ignore=shutil.ignore_patterns(lost, "vocab*"))
    with pytest.raises(InputError, match="save_pretrained"):
        text.encode(str(folder), ["walk"])

"""Labels and splits from folders, tables and lists are used, or refused by name. Many layouts are public data sets'."""

import csv
import io
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.pictures import picture

from lockstep import InputError
from lockstep.datasets import image_folder
from lockstep.datasets.names import holding_several_labels

CLASSES = "train/gull/1.png train/gull/2.png train/wren/3.png train/wren/4.png"
FLAT = "a.png b.png c.png"
ABC = {"train": {"a": "wren", "b": "gull", "c": "wren"}}
TRAINING = {"train": {"1": "gull", "2": "gull", "3": "wren", "4": "wren"}}
XY = "x/1.png x/2.png y/3.png"
XY_SPLIT = {"train": {"1": "x", "3": "y"}, "test": {"2": "x"}}
SYNSETS = ("train/n00000001/a", "train/n00000002/b", "val/v", "val/w")
IMAGENET = {"train": {"a": "n00000001", "b": "n00000002"}, "val": {"v": "n00000002", "w": "n00000001"}}


def make(root, pictures, tables):
    for name in pictures.split():
        picture(root / name, size=(4, 4))
    for name, content in tables.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def read(root, **options):
    """Each split's class by file, and the warnings."""
    notes = []
    data = image_folder(root, 4, say=notes.append, **{"val_fraction": 0} | options)
    labels = {
        split: {images.path(i).stem: images.classes[images[i][1]] for i in range(len(images))}
        for split, images in data.items()
    }
    return labels, "\n".join(note for note in notes if note.startswith("Warning: "))


LAYOUTS = {
    "a table in val": (
        f"{CLASSES} val/v.png val/w.png",
        {"val/labels.csv": "file_name,label\nv.png,WREN\nw.png,gull\n"},
        TRAINING | {"val": {"v": "wren", "w": "gull"}},
    ),
    "Tiny ImageNet": (
        "train/n01/images/a.JPEG train/n02/images/b.JPEG val/images/v.JPEG val/images/w.JPEG test/images/t.JPEG",
        {
            "val/val_annotations.txt": "v.JPEG\tn02\t0\t32\t44\t62\nw.JPEG\tn01\t52\t55\t57\t59\n",
            "train/n01/n01_boxes.txt": "a.JPEG\t0\t10\t63\t58\n",
            "words.txt": "n01\tgoldfish, Carassius auratus\nn02\tbullfrog\n",
        },
        {"train": {"a": "n01", "b": "n02"}, "val": {"v": "n02", "w": "n01"}},
    ),
    "ImageNet with lists": (
        "train/n01/a.JPEG train/n02/b.JPEG val/v.JPEG val/w.JPEG",
        {"val.txt": "v.JPEG n02\nw.JPEG n01\n", "train.txt": "n01/a.JPEG n01\nn02/b.JPEG n02\n"},
        {"train": {"a": "n01", "b": "n02"}, "val": {"v": "n02", "w": "n01"}},
    ),
    "Kaggle's CIFAR-10, whose test pictures have the same numbers": (
        "train/1.png train/2.png test/1.png test/2.png test/3.png",
        {"trainLabels.csv": "id,label\n1,frog\n2,truck\n", "sampleSubmission.csv": "id,label\n1,cat\n2,cat\n3,cat\n"},
        {"train": {"1": "frog", "2": "truck"}},
    ),
    "Kaggle's cassava": (
        "train_images/7.jpg train_images/8.jpg test_images/9.jpg",
        {"train.csv": "image_id,label\n7.jpg,3\n8.jpg,0\n", "train_tfrecords/a.tfrec": "x", "test.csv": "id\n9.jpg\n"},
        {"train": {"7": "3", "8": "0"}},
    ),
    "GTSRB": (
        "Train/0/a.png Train/1/b.png Test/00000.png Test/00001.png Meta/0.png",
        {
            "Test.csv": "Width,Height,ClassId,Path\n53,54,1,Test/00000.png\n42,45,0,Test/00001.png\n",
            "Train.csv": "Width,Height,ClassId,Path\n27,26,0,Train/0/a.png\n28,27,1,Train/1/b.png\n",
        },
        {"train": {"a": "0", "b": "1"}, "test": {"00000": "1", "00001": "0"}},
    ),
    "Hugging Face's metadata.jsonl": (
        "train/a.png train/b.png test/c.png",
        {
            "metadata.jsonl": "\n".join(
                json.dumps({"file_name": name, "text": f"A {label}", "label": label})
                for name, label in (("train/a.png", "wren"), ("train/b.png", "gull"), ("test/c.png", "wren"))
            )
        },
        {"train": {"a": "wren", "b": "gull"}, "test": {"c": "wren"}},
    ),
    "class folders with captions": (
        CLASSES,
        {"train/metadata.csv": "file_name,text\ngull/1.png,A gull\nwren/3.png,A wren\n"},
        TRAINING,
    ),
    "Roboflow's columns of 0 and 1": (
        "train/a.jpg train/b.jpg valid/c.jpg",
        {
            "train/_classes.csv": "filename, gull, wren\na.jpg, 0, 1\nb.jpg, 1, 0\n",
            "valid/_classes.csv": "filename, gull, wren\nc.jpg, 0, 1\n",
        },
        {"train": {"a": "wren", "b": "gull"}, "val": {"c": "wren"}},
    ),
    "a table for each split of one folder": (
        "images/a.png images/b.png images/c.png images/d.png",
        {"train.csv": "a.png,wren\nb.png,gull", "valid.csv": "c.png,wren", "test.csv": "d.png,gull"},
        {"train": {"a": "wren", "b": "gull"}, "val": {"c": "wren"}, "test": {"d": "gull"}},
    ),
    "a column of splits": (
        FLAT,
        {"all.csv": "Split,path,kind\nTrain,a.png,wren\ntrain,b.png,gull\ndev,c.png,wren"},
        {"train": {"a": "wren", "b": "gull"}, "val": {"c": "wren"}},
    ),
    "fastai's is_valid": (
        FLAT,
        {"labels.csv": "name,label,is_valid\na.png,wren,False\nb.png,gull,False\nc.png,wren,True"},
        {"train": {"a": "wren", "b": "gull"}, "val": {"c": "wren"}},
    ),
    "pandas' row numbers, which look like the pictures' names": (
        "0.png 1.png 2.png",
        {"labels.csv": ",id,label\n0,2,1.0\n1,0,2.0\n2,1,0.0\n"},
        {"train": {"2": "1", "0": "2", "1": "0"}},
    ),
    "numbers beside names": (FLAT, {"t.csv": "file,label,class_name\na.png,1,wren\nb.png,0,gull\nc.png,1,wren"}, ABC),
    "another table about the same pictures": (
        FLAT,
        {"site.csv": "file,site\na.png,0\nb.png,1\nc.png,1", "t.csv": "file,label\na.png,wren\nb.png,gull\nc.png,wren"},
        ABC,
    ),
    "Windows paths": (
        "img/a.png img/b.png img/c.png",
        {"t.csv": "file,class\nC:\\birds\\data\\img\\a.png,wren\n.\\img\\B.PNG,gull\nimg\\c.png,wren"},
        ABC,
    ),
    "wrappers, and splits under other names": (
        "archive/seg_train/seg_train/x/1.png archive/seg_train/seg_train/y/2.png archive/seg_test/seg_test/y/3.png "
        "archive/seg_pred/seg_pred/4.png preview.png",
        {},
        {"train": {"1": "x", "2": "y"}, "test": {"3": "y"}},
    ),
    "splits inside the classes": (
        "x/train/1.png x/Val/2.png y/train/3.png y/test/4.png",
        {},
        {"train": {"1": "x", "3": "y"}, "val": {"2": "x"}, "test": {"4": "y"}},
    ),
    "class folders and a table of splits": (
        XY,
        {"s.csv": "file,set\nx/1.png,train\nx/2.png,test\ny/3.png,train"},
        XY_SPLIT,
    ),
    "class folders and splits with no header": (XY, {"s.txt": "1.png train\n2.png test\n3.png train"}, XY_SPLIT),
    "class folders and a list of the test pictures": (XY, {"meta/test.txt": "x/2\n"}, XY_SPLIT),
    "class folders beside notes and logs": (
        XY,
        {
            "train_log.txt": "epoch 1 loss 0.5\nepoch 2 loss 0.4\n",
            "results.csv": "epoch,loss\n1,0.5\n2,0.4\n",
            "classes.txt": "1 x\n2 y\n",
            "credits.txt": "x/1.png by Zoë\n".encode("cp1252"),
            "sizes.csv": "file,width\n1.png,4\n2.png,4\n3.png,4",
            "names.csv": "file,class,probability\n1.png,y,0.9",
        },
        {"train": {"1": "x", "2": "x", "3": "y"}},
    ),
    "the parts of a download": (
        "part_1/a.png part_1/b.png part_2/c.png",
        {"metadata.csv": "image_id,dx,age\na,wren,1\nb,gull,2\nc,wren,3"},
        ABC,
    ),
    "a row of totals": (FLAT, {"t.csv": "file,gull,wren\na.png,0,1\nb.png,1,0\nc.png,0,1\nTotal,12,12"}, ABC),
    "numbers that the training table gives the class folders": (
        f"{CLASSES} val/v.png",
        {"train.txt": "gull/1.png 7\nwren/3.png 5", "val.txt": "v.png 5"},
        TRAINING | {"val": {"v": "wren"}},
    ),
    "a competition's test table with no labels": (
        "train/a.png train/b.png train/c.png test/d.png",
        {"train.csv": "id,site,target\na,n,wren\nb,s,gull\nc,s,wren", "test.csv": "id,site\nd,n"},
        ABC,
    ),
    "ImageNet from Kaggle": (
        " ".join(f"ILSVRC/Data/CLS-LOC/{name}.JPEG" for name in (*SYNSETS, "test/t")),
        {
            "LOC_val_solution.csv": "ImageId,PredictionString\n"
            "v,n00000002 1 2 3 4 n00000002 5 6 7 8 \nw,n00000001 1 2 3 4",
            "LOC_train_solution.csv": "ImageId,PredictionString\na,n00000001 1 2 3 4",
            "LOC_sample_submission.csv": "ImageId,PredictionString\nt,n00000001 1 2 3 4",
            "ILSVRC/ImageSets/CLS-LOC/val.txt": "v 1\nw 2",
            "ILSVRC/Annotations/CLS-LOC/val/v.xml": "<annotation><filename>v</filename></annotation>",
        },
        IMAGENET,
    ),
    "ImageNet with Caffe's lists, whose test labels are all 0": (
        " ".join(f"{name}.JPEG" for name in (*SYNSETS, *(f"test/t{number}" for number in range(10)))),
        {"val.txt": "v.JPEG 1\nw.JPEG 0", "test.txt": "".join(f"t{number}.JPEG 0\n" for number in range(10))},
        IMAGENET,
    ),
    "Imagenette": (
        f"{CLASSES} val/wren/v.png",
        {
            "noisy_imagenette.csv": "path,noisy_labels_0,noisy_labels_50,is_valid\n"
            "train/gull/1.png,gull,wren,False\ntrain/wren/3.png,wren,wren,False\nval/wren/v.png,wren,gull,True"
        },
        TRAINING | {"val": {"v": "wren"}},
    ),
    "MIT Indoor 67": (
        " ".join(f"indoorCVPR_09/Images/{name}" for name in XY.split()),
        {"TrainImages.txt": "x/1.png\r\ny/3.png", "TestImages.txt": "x/2.png"},
        XY_SPLIT,
    ),
    "Kaggle's chest X-rays, which hold a copy of themselves": (
        " ".join(f"chest_xray/{again}{name}" for again in ("", "chest_xray/") for name in CLASSES.split()),
        {},
        TRAINING,
    ),
    "letters as classes": (FLAT, {"t.csv": "a.png,Q\nb.png,q\nc.png,Q"}, {"train": {"a": "Q", "b": "q", "c": "Q"}}),
    "years inside a class": ("x/2020/1.png x/2021/2.png y/3.png", {}, {"train": {"1": "x", "2": "x", "3": "y"}}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_right_labels_and_no_warning(tmp_path, name):
    pictures, tables, labels = LAYOUTS[name]
    assert read(make(tmp_path / "data", pictures, tables)) == (labels, "")


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    return make(tmp_path_factory.mktemp("flat"), "a.png b.png c.png d.png", {})


@given(
    separator=st.sampled_from(",;\t| "),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], [["Birds of 2024"]], [["Survey", "north shore"], []]]),
    header=st.sampled_from([("file", "label"), ("IMAGE ID", "Class"), ("foto", "vogel")]),
    spelling=st.sampled_from(["{}.png", "{}", "./{}.PNG"]),
    order=st.permutations(range(4)),
    swap=st.booleans(),
    gap=st.sampled_from([[], [[]], [["", ""]]]),
)
def test_a_table_means_the_same_however_it_was_saved(
    flat, separator, end, encoding, quoting, title, header, spelling, order, swap, gap
):
    wanted = {"a": "wren", "b": "Möwe, great", "c": "wren", "d": "wren"}
    rows = [(spelling.format(name), "Wren" if name == "d" else label) for name, label in wanted.items()]
    rows = [row[::-1] if swap else row for row in (header, *(rows[at] for at in order))]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=end, quoting=quoting)
    writer.writerows([*title, *rows[:3], *gap, *rows[3:], *gap])
    (flat / "labels.csv").write_bytes(text.getvalue().encode(encoding))
    assert read(flat) == ({"train": wanted}, "")


@pytest.mark.parametrize(
    ("pictures", "tables", "message"),
    [
        (FLAT, {"t.csv": "file,sex,site\na.png,f,x\nb.png,m,y"}, "column 'sex' or column 'site'. Give the right one"),
        (FLAT, {"t.csv": "file,text\na.png,A wren\nb.png,A gull"}, "no column of labels"),
        (FLAT, {"t.csv": "file,score\na.png,0.5\nb.png,2"}, "has fractions"),
        (FLAT, {"t.csv": "file,class,probability\na.png,x,0.5\nb.png,y,1"}, "a model's predictions"),
        (FLAT, {"t.csv": "file,x,y\na.png,1,1\nb.png,0,1"}, "line 2: the picture is both 'x' and 'y'"),
        (FLAT, {"t.csv": "file,label\na.png,x\nb.png,y\na.png,y"}, "is 'x' in .*line 2, and 'y' in .*line 4"),
        (FLAT, {"t.csv": "file,label\na.png,tench, Tinca\nb.png,y"}, "line 2: there are more cells than headings"),
        (FLAT, {"t.csv": "file,label\na.png,café\nb.png,y".encode("cp1252")}, "line 2: this is not UTF-8"),
        (FLAT, {"t.csv": "file,label,split\na.png,x,0\nb.png,y,1"}, "Write train, val or test"),
        (FLAT, {"t.csv": "file,label\na.png,x\nb.png,x"}, "only one class"),
        (FLAT, {"t.csv": "gone.png,z\na.png,x\nb.png,y"}, "line 1: there is no picture gone.png"),
        (FLAT, {"t.csv": "file,label\nu.png,x\nv.png,y"}, "t.csv names none of its images"),
        (FLAT, {"train.csv": "a.png,x\nb.png,y", "val.csv": "a.png,x"}, "a.png is in train .* and in val"),
        ("i/x/a.png i/y/a.png i/b.png", {"t.csv": "a.png,p\nb.png,q"}, "could mean .*x/a.png or .*y/a.png"),
        ("x/a.png b.png c.png", {"t.csv": "y/a.png,x\nb.png,x\nc.png,y"}, "there is no picture y/a.png"),
        (FLAT, {"t.csv": "file,label\na.png,x\nb.png,y\nc.png,#REF!"}, "line 4: the label '#REF!' is a spreadsheet"),
        (FLAT, {"t.csv": "file,label\na.png,x\nb.png,y\nc.png,x y"}, "line 4: .* several labels"),
        (
            FLAT,
            {"t.jsonl": '{"file": "a.png", "label": "x"}\n{"file": "b.png", "label": "\\ud83d"}'},
            "line 2: .*damaged",
        ),
        (FLAT, {"t.csv": "a.png,sea_gull\nb.png,sea-gull\nc.png,x"}, "may be one class"),
        (f"{CLASSES} test/t.png", {"test.csv": "t.png,crow"}, "lack: crow"),
        ("0.png 1.png", {"t.csv": "0,1\n1,0"}, "column 1 and column 2 could both name the pictures"),
        (f"{CLASSES} val/v.png", {"val.txt": "v.png 1"}, "lack: 1. .* The training classes are gull, wren"),
        ("train/1.png train/2.png test/1.png test/3.png", {"t.csv": "id,label\n1,x\n2,y\n3,y"}, "no picture 3"),
    ],
)
def test_a_table_that_is_ambiguous_or_wrong_is_refused_with_the_cause(tmp_path, pictures, tables, message):
    with pytest.raises(InputError, match=message):
        read(make(tmp_path / "data", pictures, tables))


DOUBTS = {
    "inner folders that may be the classes": ("b/barn/1.png b/beach/2.png c/cave/3.png", {}, "b/barn/ and b/beach/"),
    "folders that only hold pictures": ("images/1.png masks/2.png images/3.png", {}, "images/ does not look like"),
    "two spellings of a class": ("Cat/1.png cat/2.png cat/3.png", {}, "'Cat' and 'cat'"),
    "a table that groups otherwise": (XY, {"t.csv": "id,dx\n1,p\n2,q\n3,p"}, "t.csv give different classes"),
    "a table that swaps the classes": (XY, {"t.csv": "id,label\n1,y\n2,y\n3,x"}, "t.csv give different classes"),
    "labelled pictures beside the splits": (
        "train/x/1.png train/y/2.png holdout/x/3.png",
        {},
        "holdout/x has labelled",
    ),
    "folds": (XY, {"t.csv": "file,fold\n1.png,0\n2.png,1\n3.png,0"}, "t.csv, line 2: column 'fold'"),
    "a split in codes": (XY, {"partition.txt": "1.png 0\n2.png 2\n3.png 0"}, "partition.txt may give a split"),
    "a split in JSON": (XY, {"a.json": '{"train": ["x/1.png"], "test": ["x/2.png"]}'}, "a.json may give the split"),
    "a split in a MATLAB file": (XY, {"lists/test_list.mat": "x"}, "test_list.mat may give the split"),
    "labels in a workbook": (XY, {"labels.xlsx": "x"}, "labels.xlsx may give"),
    "a result that is named as a split": (XY, {"val_errors.txt": "x/2.png"}, "val_errors.txt may give a split"),
    "a test folder among the classes": ("x/1.png y/2.png test/3.png", {}, "test/ among its class folders"),
    "an unknown split inside a class": ("x/train/1.png x/later/2.png y/3.png", {}, "x/later/, which could be"),
    "an unknown split in a column": (XY, {"t.csv": "id,set,dx\n1.png,train,x\n2.png,later,x"}, "the split 'later'"),
    "DTD's ten partitions": (
        "images/x/1.png images/x/2.png images/y/3.png",
        {"labels/train1.txt": "x/1.png\ny/3.png", "labels/test1.txt": "x/2.png", "labels/test2.txt": "x/1.png"},
        "is in test .*test2.txt.* and in train .*train1.txt",
    ),
    "FGVC-Aircraft's three levels of classes": (
        "data/images/1.jpg data/images/2.jpg data/images/3.jpg",
        {"data/images_family_train.txt": "1 A300\n2 A310", "data/images_variant_train.txt": "1 A300B4\n2 A310"},
        "images_family_train.txt.*images_variant_train.txt",
    ),
    "Oxford's 102 flowers": (
        "jpg/1.jpg jpg/2.jpg jpg/3.jpg",
        {"imagelabels.mat": "x", "setid.mat": "x"},
        "imagelabels.mat",
    ),
    "masks with the pictures' names": (
        "images/1.jpg images/2.jpg images/3.jpg annotations/trimaps/1.png",
        {"annotations/trainval.txt": "1 x\n2 x\n3 y"},
        "trainval.txt, line 1 could mean",
    ),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_a_doubtful_layout_is_refused_by_name_and_one_table_settles_it(tmp_path, name):
    pictures, tables, message = DOUBTS[name]
    root = make(tmp_path / "data", pictures, tables)
    with pytest.raises(InputError, match=message):
        read(root)
    rows = zip(pictures.split(), ("p,train", "q,", "p,test"), strict=False)
    make(root, "", {"settled.csv": "file,label,split\n" + "".join(f"{file},{rest}\n" for file, rest in rows)})
    assert read(root)[0] == {"train": {"1": "p", "2": "q"}, "test": {"3": "p"}}


@pytest.mark.parametrize("name", list(DOUBTS)[:15])
def test_a_plain_layout_takes_the_class_folders_as_they_stand(tmp_path, name):
    pictures, tables, _ = DOUBTS[name]
    paths = [file.removeprefix("train/").split("/") for file in pictures.split() if "holdout" not in file]
    wanted = {"train": {path[-1][0]: path[0] for path in paths}}
    assert read(make(tmp_path / "data", pictures, tables), layout="plain") == (wanted, "")


@pytest.mark.parametrize(
    ("cells", "are_lists"),
    [
        ("cat|dog; cat", True),
        ("cat, dog; cat; dog", True),
        ("['cat', 'dog']; ['cat']", True),
        ("clear road; clear road water; haze road; haze road water", True),
        ("golden retriever; labrador retriever; border collie; border terrier; collie", False),
        ("maillot; maillot, tank suit; tench, Tinca tinca", False),
        ("fox; red fox; wolf; red wolf; grey whale; great white shark", False),
        ("fresh apple; fresh pear; rotten apple; rotten pear", False),
    ],
)
def test_a_list_of_labels_is_told_from_a_name_of_several_words(cells, are_lists):
    assert bool(holding_several_labels(cells.split("; "))) == are_lists


@pytest.mark.parametrize("table", ["a.png,x\nb.png,y", "a.png,x\nb.png,y\nc.png,NaN"])
def test_a_picture_without_a_label_is_left_out_with_a_warning(tmp_path, table):
    labels, warnings = read(make(tmp_path / "data", FLAT, {"t.csv": table}))
    assert labels == {"train": {"a": "x", "b": "y"}} and "Leaving out 1 image" in warnings


def test_a_huge_log_beside_the_labels_is_not_read_whole(tmp_path):
    root = make(tmp_path / "data", FLAT, {"t.csv": "a.png,wren\nb.png,gull\nc.png,wren", "log.txt": "started\n"})
    os.truncate(root / "log.txt", 2**38)  # sparse
    assert read(root) == (ABC, "")


def test_missing_files_are_skipped_on_request(tmp_path):
    root = make(tmp_path / "data", FLAT, {"t.csv": "a.png,wren\ngone.png,crow\nb.png,gull\nc.png,wren"})
    assert read(root, skip_bad_files=True)[0] == ABC


def test_a_numbered_class_is_that_output_of_the_model(tmp_path):
    table = "".join(f"p{number}.png,{number}\n" for number in range(12))
    root = make(tmp_path / "data", " ".join(f"p{n}.png" for n in range(12)), {"t.csv": f"file,label\n{table}"})
    images = image_folder(root, 4, val_fraction=0)["train"]
    assert [f"p{label}" for label in images.labels] == [images.path(i).stem for i in range(12)]


def test_an_edited_label_changes_the_fingerprint_and_decodes_nothing(tmp_path, capsys):
    table = "a.png,x,train\nb.png,y,train\nc.png,{},val"
    prints = []
    for label in "xy":
        root = make(tmp_path / "data", "" if prints else FLAT, {"t.csv": f"file,label,split\n{table.format(label)}"})
        capsys.readouterr()
        data = image_folder(root, 4)
        prints.append([images.fingerprint for images in data.values()])
    assert prints[0][0] == prints[1][0] and prints[0][1] != prints[1][1]
    assert "Decoding" not in capsys.readouterr().err and not data["val"].held_out


def test_evaluation_reads_a_table_with_the_runs_classes(tmp_path):
    root = make(tmp_path / "data", FLAT, {"t.csv": "file,site,bird\na.png,n,wren\nb.png,s,gull\nc.png,s,wren"})
    assert image_folder(root, 4, classes=["wren", "crow", "gull"], only="auto")["all"].labels.tolist() == [0, 2, 0]

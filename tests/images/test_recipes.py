"""The four recipes, small, through the command line."""

import csv
import json
import math
import shutil

import numpy as np
import pytest
import safetensors.torch
import timm  # imported once here, so that each forked rank need not
import torch
from null_cuda import stop_before_values
from PIL import Image
from support.cli import assert_refused, contents, lockstep_here, succeeded
from support.pictures import COLOURS, cifar_binary, class_folders, mnist_files, picture
from support.tiny_classifier import TinyClassifier

import lockstep
from lockstep.cli.train import resolve
from lockstep.cluster import replay_request
from lockstep.datasets import read_image
from lockstep.recipes.vision import schedules

QUIET = ("--trackers", "none", "--device", "cpu")
FOLDER = ("--model", "test_resnet", "--image-size", 32, "--batch-size", 6, "--micro-batch-size", 2)
# Each of these is a formula, markup or mathtext to something.
NAMES = {"=1+1": COLOURS["blue"], "[bold]猫": COLOURS["green"], 'a $\\x$, "b"': COLOURS["red"]}


@pytest.fixture
def run(capfd):
    return lambda *argv: lockstep_here(capfd, *argv)


def small(name, folder):
    """The flags of a recipe at a size for tests. An epoch is four steps of three micro-batches."""
    data = folder / "data"
    if name == "nice":
        mnist_files(data)
        flags = ("--width", 16, "--depth", 2, "--batch-size", 24, "--micro-batch-size", 8, "--sample-every", 1)
    elif name == "cifar10":
        cifar_binary(data, each=10)
        flags = ("--alpha", 0.05, "--batch-size", 9, "--micro-batch-size", 3)
    elif name == "finetune":
        class_folders(data, 10)
        safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), folder / "start.safetensors")
        flags = (*FOLDER, "--weights", folder / "start.safetensors", "--balance-classes")
    else:
        class_folders(data, 10)
        flags = (*FOLDER, "--augment")
    return ("train", name, "--data", data, *flags, *QUIET)


def digest(folder):
    return lockstep.Run(folder).summary["weights_sha256"]


def stop_at(step, argv, nproc):
    job = resolve([str(word) for word in argv[1:]])

    def main():
        trainer = job.recipe.build(job.config)
        for progress in trainer.steps():
            if progress.step == step:
                trainer.stop()

    lockstep.launch(main, nproc=nproc)


@pytest.mark.parametrize("name", ["nice", "cifar10", "finetune", "classify"])
def test_equal_bits_on_one_two_and_three_processes_and_across_a_resume(name, run, tmp_path):
    argv = (*small(name, tmp_path), "--steps", 6)
    succeeded(run(*argv, "--run-dir", tmp_path / "one", "--nproc", 1))
    stop_at(3, (*argv, "--run-dir", tmp_path / "many"), nproc=3)
    assert lockstep.Run(tmp_path / "many").summary["step"] == 3

    # The data has moved, and the first weights are gone.
    (tmp_path / "start.safetensors").unlink(missing_ok=True)
    moved = shutil.move(tmp_path / "data", tmp_path / "moved")
    succeeded(
        run(
            *(moved if word == tmp_path / "data" else word for word in argv),
            "--run-dir",
            tmp_path / "many",
            "--nproc",
            2,
        )
    )
    one, many = lockstep.Run(tmp_path / "one"), lockstep.Run(tmp_path / "many")
    assert digest(one.path) == digest(many.path)
    assert one.losses() == many.losses() and len(set(one.losses().values())) == 6
    assert one.summary["metrics"] == many.summary["metrics"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nice", "cifar10", "finetune", "classify"])
def test_a_captured_graph_gives_the_eager_bits(name, run, tmp_path):
    argv = (*small(name, tmp_path)[:-1], "cuda", "--steps", 8, "--nproc", 1)
    output = succeeded(run(*argv, "--run-dir", tmp_path / "graph"))
    succeeded(run(*argv, "--run-dir", tmp_path / "eager", "--no-graphs"))
    assert "eagerly" not in output.out + output.err
    assert not lockstep.Run(tmp_path / "graph").launches()[0]["outside_promise"]
    stop_before_values()
    assert digest(tmp_path / "graph") == digest(tmp_path / "eager")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_held_and_streamed_pictures_give_equal_bits(run, tmp_path, device):
    argv = (*small("classify", tmp_path)[:-1], device, "--steps", 5, "--nproc", 1)
    for flag in ("--on-device", "--no-on-device"):
        succeeded(run(*argv, flag, "--run-dir", tmp_path / flag))
    stop_before_values()
    assert digest(tmp_path / "--on-device") == digest(tmp_path / "--no-on-device")


def test_nice_learns_and_its_grids_leave_the_bits_alone(run, tmp_path):
    argv = (*small("nice", tmp_path), "--epochs", 3, "--nproc", 1, "--optimizer", "adam", "--lr", 0.02)
    succeeded(run(*argv, "--run-dir", tmp_path / "drawn"))
    succeeded(run(*argv, "--run-dir", tmp_path / "plain", "--sample-every", 0))
    assert digest(tmp_path / "drawn") == digest(tmp_path / "plain")
    assert [len(list(tmp_path.glob(f"{name}/images/samples/*.png"))) for name in ("drawn", "plain")] == [3, 0]
    scores = [row["log_likelihood"] for row in lockstep.Run(tmp_path / "drawn").metrics() if row["split"] == "val"]
    assert -784 * math.log(4) < scores[-1] and scores == sorted(scores)  # log(1/4) is the prior's peak


def test_nice_tests_its_best_weights_once_and_samples_with_every_mask(run, tmp_path):
    # This rate overshoots, so the last epoch is not the best.
    argv = (*small("nice", tmp_path), "--epochs", 4, "--optimizer", "adam", "--lr", 0.5)
    argv += ("--run-dir", tmp_path / "run", "--nproc", 1)
    for _ in range(2):
        succeeded(run(*argv))
    trained = lockstep.Run(tmp_path / "run")
    assert trained.summary["best"]["step"] < 16
    (test,) = [row for row in trained.metrics() if row["split"] == "test"]
    line = f"{test['log_likelihood']:.2f} nats"
    assert line in succeeded(run("eval", trained.path, "--split", "test", "--nproc", 2)).out
    assert line not in succeeded(run("eval", trained.path, "--split", "test", "--weights", "last", "--nproc", 1)).out

    succeeded(run("sample", trained.path, "--out", tmp_path / "out", "--iterations", 2, "--count", 5))
    masks = ("top", "bottom", "left", "right", "odd", "even", "random-75", "random-90")
    assert {path.stem for path in (tmp_path / "out").iterdir()} == {"samples", *(f"inpaint-{mask}" for mask in masks)}
    page = np.array(Image.open(tmp_path / "out" / "inpaint-top.png"))
    labels, grid = (
        page[:, : -3 * 302],
        page[::3, -3 * 302 :: 3],
    )  # ten cells of 30 pixels and a border, enlarged 3 times
    assert all(row.max() > 200 for row in np.array_split(labels, 3))
    original, _, filled = grid[2:].reshape(3, 30, -1)
    assert np.array_equal(original[14:], filled[14:]) and not np.array_equal(original[:14], filled[:14])


@pytest.mark.parametrize("name", ["cifar10", "finetune"])
def test_the_recipes_with_sgd_train_under_fsdp(name, run, tmp_path):
    argv = (*small(name, tmp_path), "--steps", 1, *(["--optimizer", "sgd"] if name == "finetune" else []))
    succeeded(run(*argv, "--run-dir", tmp_path / "fsdp", "--strategy", "fsdp", "--nproc", 2))
    succeeded(run(*argv, "--run-dir", tmp_path / "exact", "--nproc", 1))
    torch.testing.assert_close(*(lockstep.Run(tmp_path / n).weights("last") for n in ("fsdp", "exact")), atol=0, rtol=0)


@pytest.mark.parametrize(("optimizer", "contrast"), [("adamw", 25), ("rmsprop", 50)])
def test_nice_samples_under_fsdp(run, tmp_path, optimizer, contrast):
    argv = (*small("nice", tmp_path), "--epochs", 1, "--optimizer", optimizer)
    succeeded(run(*argv, "--run-dir", tmp_path / "fsdp", "--strategy", "fsdp", "--nproc", 3))
    succeeded(run(*argv, "--run-dir", tmp_path / "exact", "--nproc", 1))
    sharded, whole = (
        np.array(Image.open(next(tmp_path.glob(f"{n}/images/samples/*"))), int) for n in ("fsdp", "exact")
    )
    assert np.abs(sharded - whole).mean() < 0.1 and whole.std() > contrast


def test_nice_rises_on_real_mnist(run, data_dir, tmp_path):
    flags = (
        "--width",
        32,
        "--depth",
        1,
        "--steps",
        20,
        "--eval-every",
        10,
        "--batch-size",
        128,
        "--micro-batch-size",
        64,
    )
    succeeded(
        run("train", "nice", "--data", data_dir / "mnist", *flags, *QUIET, "--run-dir", tmp_path / "run", "--nproc", 2)
    )
    first, second, test = [row for row in lockstep.Run(tmp_path / "run").metrics() if row["split"] != "train"]
    # From the paper's first weights, the likelihood is still below 0 after two epochs.
    assert 0 < first["log_likelihood"] < second["log_likelihood"] and test["count"] == 10_000


def test_a_cut_mnist_file_is_status_2_and_makes_no_run_folder(run, tmp_path):
    argv = small("nice", tmp_path)
    file = tmp_path / "data" / "train-images-idx3-ubyte.gz"
    file.write_bytes(file.read_bytes()[:1000])
    assert_refused(run(*argv, "--run-dir", tmp_path / "run", "--nproc", 2), str(file), "cut short")
    assert not (tmp_path / "run").exists()


def test_cifar10_follows_a_cosine_and_serves_eval_and_predict(run, tmp_path):
    folder = tmp_path / "run"
    succeeded(run(*small("cifar10", tmp_path), "--epochs", 2, "--log-every", 2, "--run-dir", folder, "--nproc", 1))
    trained = lockstep.Run(folder)
    rates = {row["step"]: row["lr"] for row in trained.metrics() if row["split"] == "train"}
    assert (rates[2], rates[6]) == pytest.approx((0.1, (0.1 + 1e-6) / 2))
    test = trained.summary["metrics"]["test"]
    assert test["count"] == 10 and test["top5_accuracy"] >= test["accuracy"]
    assert f"loss {test['loss']:.4f}" in succeeded(run("eval", folder, "--split", "test", "--nproc", 1)).out
    row = succeeded(run("predict", folder, picture(tmp_path / "a.jpg"), "--top", 10, "--nproc", 1)).out
    assert "airplane" in row and "truck" in row


def test_cifar10_can_train_on_every_training_image_and_score_the_test_set(run, tmp_path):
    argv = (*small("cifar10", tmp_path), "--val-fraction", 0, "--steps", 1, "--run-dir", tmp_path / "run", "--nproc", 1)
    succeeded(run(*argv))
    trained = lockstep.Run(tmp_path / "run")
    assert trained.launches()[0]["data"]["train"]["length"] == 50 and list(trained.summary["metrics"]) == ["test"]
    assert f"loss {trained.summary['metrics']['test']['loss']:.4f}" in succeeded(run("eval", trained.path)).out
    assert_refused(run("eval", trained.path, "--split", "val"), "--split test")


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [("cosine", [(1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]), ("step", [1, 1, 0.1, 0.1, 0.01, 0.01])],
)
def test_a_chosen_schedule_spans_the_run(run, tmp_path, schedule, factors):
    argv = (*small("classify", tmp_path), "--schedule", schedule, "--steps", 6, "--log-every", 1)
    succeeded(run(*argv, "--run-dir", tmp_path / "run", "--nproc", 1))
    rates = [row["lr"] for row in lockstep.Run(tmp_path / "run").metrics() if row["split"] == "train"]
    assert rates == pytest.approx([1e-3 * factor for factor in factors])


def test_onecycle_peaks_at_the_given_rate_and_plateau_waits_for_three_bad_validations():
    def rates(name, *loss):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
        scheduler = schedules.create(name, optimizer, 10)
        for _ in range(10):
            yield optimizer.param_groups[0]["lr"]
            optimizer.step()
            scheduler.step(*loss)

    first, _, peak, *_, last = rates("onecycle")
    assert (first, peak) == pytest.approx((0.5 / 25, 0.5)) and last < 1e-5
    assert list(rates("plateau", 1.0))[:5] == [0.5, 0.5, 0.5, 0.5, 0.05]


def test_a_table_of_labels_trains_to_the_bits_of_the_same_class_folders(run, tmp_path):
    argv = (*small("classify", tmp_path), "--steps", 2)
    succeeded(run(*argv, "--run-dir", tmp_path / "folders", "--nproc", 1))
    rows = []
    for path in list(tmp_path.glob("data/*/*.png")):
        moved = path.rename(tmp_path / "data" / f"{path.parent.name}-{path.name}")
        rows.append(f"{moved.stem};{path.parent.name}\n")
    (tmp_path / "data" / "labels.csv").write_text("".join(["id;label\n", *rows]))
    succeeded(run(*argv, "--run-dir", tmp_path / "table", "--nproc", 3))
    assert digest(tmp_path / "table") == digest(tmp_path / "folders")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A classifier of three colours, whose training data is gone."""
    folder = tmp_path_factory.mktemp("trained")
    class_folders(folder / "data", 10, NAMES)
    argv = ("classify", "--data", folder / "data", *FOLDER[:4], "--batch-size", 8, "--micro-batch-size", 8, *QUIET)
    job = resolve([*map(str, argv), "--epochs", "12", "--lr", "0.005", "--run-dir", str(folder / "run")])
    lockstep.launch(lambda: job.recipe.train(job.recipe.build(job.config)), nproc=1)
    shutil.rmtree(folder / "data")
    return folder / "run"


def test_training_ends_with_accuracy_by_class_and_a_confusion_matrix(trained):
    assert lockstep.Run(trained).info["classes"] == list(NAMES)
    rows = [
        line.split()[-5:] for line in (trained / "train.log").read_text().splitlines() if any(n in line for n in NAMES)
    ]
    counts = [row[0] for row in rows]
    diagonal = [[count if at == row else "." for at in range(3)] for row, count in enumerate(counts)]
    assert rows == [[count, "100.0%", *row] for count, row in zip(counts, diagonal, strict=True)]
    assert sum(map(int, counts)) == 30 - lockstep.Run(trained).launches()[0]["data"]["train"]["length"]
    assert len(list(trained.glob("images/confusion-val/*.png"))) == 1


def test_eval_counts_a_known_mistake_alike_on_any_number_of_processes(run, trained, tmp_path):
    first, second, _ = NAMES
    class_folders(tmp_path / "new", 2, NAMES)
    picture(tmp_path / "new" / first / "wrong.png", NAMES[second])
    for nproc in (1, 3):
        argv = ("eval", trained, "--data", tmp_path / "new", "--out", tmp_path / "matrix.csv", "--nproc", nproc)
        out = succeeded(run(*argv, "--micro-batch-size", 2)).out
        assert out.count("accuracy 85.7%, balanced accuracy 88.9%") == 1 and "66.7%" in out and "7 images" in out
        header, *rows = csv.reader((tmp_path / "matrix.csv").read_text().splitlines())
        assert header[1:] == [row[0] for row in rows] == ["'=1+1", *list(NAMES)[1:]]
        assert ["".join(row[1:]) for row in rows] == ["210", "020", "002"]
    assert_refused(run("eval", trained, "--nproc", 1), "no longer at", "--data")


def test_predict_names_pictures_and_keeps_names_as_text(run, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = ["@SUM(A1).png", "+[red]x\x1b[2J.jpg", "deep/er/é.webp"]
    for name, colour in zip(files, NAMES.values(), strict=True):
        picture(tmp_path / name, colour)
    before = contents(trained)
    table = succeeded(run("predict", trained, *files[:2], "deep", "--nproc", 1)).out
    assert "+[red]x\\x1b[2J.jpg" in table and "[bold]猫" in table

    for nproc in (1, 2):
        succeeded(
            run(
                "predict",
                trained,
                *files[:2],
                "deep",
                "--out",
                f"{nproc}.csv",
                "--nproc",
                nproc,
                "--micro-batch-size",
                1,
            )
        )
    assert (tmp_path / "1.csv").read_bytes() == (tmp_path / "2.csv").read_bytes()
    rows = list(csv.DictReader((tmp_path / "2.csv").read_text().splitlines()))
    assert [row["file"] for row in rows] == [f"'{files[0]}", f"'{files[1]}", files[2]]
    assert [row["class"] for row in rows] == ["'=1+1", *list(NAMES)[1:]]
    assert contents(trained) == before


def test_predict_answers_for_the_good_files_and_names_the_bad(run, trained, tmp_path):
    good = picture(tmp_path / "new" / "good.png")
    (tmp_path / "new" / "bad.png").touch()
    result = run("predict", trained, tmp_path / "new", "--nproc", 1)
    assert result.status == 2 and "good.png" in result.out and "bad.png: the file is empty" in result.err
    assert "bad.png" in succeeded(run("predict", trained, tmp_path / "new", "--skip-bad-files", "--nproc", 1)).out
    assert_refused(run("predict", trained, tmp_path / "typo.png", "--nproc", 1), "typo.png does not exist")
    assert_refused(run("predict", trained, good, "--out", good, "--nproc", 1), "names a picture")


@pytest.mark.parametrize("command", ["eval", "predict"])
@pytest.mark.parametrize("name", ["a.avif", "a.jpg", "a.pdf", "run/losses.csv", "run/metrics.jsonl"])
def test_out_never_replaces_a_picture_or_a_run_s_record(run, trained, tmp_path, command, name):
    shutil.copytree(trained, tmp_path / "run")
    pictures = class_folders(tmp_path / "new", 1, NAMES)
    (tmp_path / name).touch()
    before = contents(tmp_path)
    source = ["--data", pictures] if command == "eval" else [pictures]
    assert_refused(run(command, trained, *source, "--out", tmp_path / name, "--nproc", 1), name)
    assert contents(tmp_path) == before


def test_starting_from_a_run_needs_its_classes_and_another_crop_is_said(run, trained, tmp_path):
    argv = (*small("classify", tmp_path), "--steps", 1, "--run-dir", tmp_path / "run", "--nproc", 1)
    for source in (trained, trained / "best.safetensors", lockstep.Run(trained).checkpoints()[-1]):
        assert_refused(run(*argv, "--init-from", source), "other classes", "--weights")
    succeeded(run(*argv))
    again = run(*argv, "--init-from", tmp_path / "run", "--resize", "crop", "--run-dir", tmp_path / "again")
    assert "was trained with crop None" in succeeded(again).out
    backbone = run(*argv, "--weights", tmp_path / "run/model.safetensors", "--run-dir", tmp_path / "backbone")
    assert "was trained with crop None" in succeeded(backbone).out


def test_a_project_that_has_moved_with_its_weights_file_resumes(run, tmp_path, monkeypatch):
    words = [str(word).removeprefix(f"{tmp_path}/first/") for word in small("finetune", tmp_path / "first")]
    monkeypatch.chdir(tmp_path / "first")
    succeeded(run(*words, "--steps", 1, "--nproc", 1))
    monkeypatch.chdir((tmp_path / "first").rename(tmp_path / "second"))
    assert "Resuming" in succeeded(run(*words, "--steps", 2, "--nproc", 1)).out
    assert_refused(run(*words, "--steps", 3, "--nproc", 1, "--weights", "other.safetensors"), "weights was")


def test_the_weights_and_run_json_are_enough_to_use_the_model_in_plain_timm(run, trained, tmp_path):
    info = json.loads((trained / "run.json").read_text())["info"]
    model = timm.create_model(info["model"], num_classes=len(info["classes"])).eval()
    model.load_state_dict(safetensors.torch.load_file(trained / "best.safetensors"))
    path, given = picture(tmp_path / "a.png", (120, 130, 30)), info["preprocessing"]
    pixels = read_image(path, given["size"], crop=given["crop"], interpolation=given["interpolation"])
    x = torch.tensor((pixels / 255 - given["mean"]) / given["std"]).float().permute(2, 0, 1)
    succeeded(run("predict", trained, path, "--out", tmp_path / "out.csv", "--nproc", 1))
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert float(row["probability"]) == pytest.approx(model(x[None]).softmax(1).max().item(), abs=1e-5)


@pytest.mark.parametrize("name", ["nice", "cifar10", "finetune"])
def test_export_gives_the_best_weights_and_inputs_that_fit(name, run, tmp_path):
    argv = (*small(name, tmp_path), "--steps", 1, "--run-dir", tmp_path / "run", "--nproc", 1)
    succeeded(run(*argv))
    module, inputs = resolve([str(word) for word in argv[1:]]).recipe.export(lockstep.Run(tmp_path / "run"))
    best = safetensors.torch.load_file(tmp_path / "run" / "best.safetensors")
    assert all(torch.equal(value, best[key]) for key, value in module.state_dict().items())
    assert not module.training and module(*inputs).isfinite().all()


def test_a_frozen_backbone_keeps_its_weights_and_statistics(run, tmp_path):
    argv = (*small("finetune", tmp_path), "--freeze-backbone", "--epochs", 2, "--optimizer", "adamw")
    succeeded(run(*argv, "--run-dir", tmp_path / "run", "--nproc", 1))
    start, end = (
        safetensors.torch.load_file(tmp_path / "start.safetensors"),
        lockstep.Run(tmp_path / "run").weights("last"),
    )
    assert {key for key in start if not torch.equal(start[key], end[key])} == {"fc.weight", "fc.bias"}


def test_finetunes_rate_follows_the_batch_and_its_budget_carries_across_restarts(run, tmp_path):
    class_folders(tmp_path / "data", 10)
    argv = ("train", "finetune", "--data", tmp_path / "data", *FOLDER, *QUIET, "--no-pretrained", "--log-every", 1)
    steps = []
    for _ in range(2):
        succeeded(run(*argv, "--time-limit", "0.5s", "--run-dir", tmp_path / "run", "--nproc", 1))
        steps.append(lockstep.Run(tmp_path / "run").summary["step"])
    assert steps[0] == steps[1] > 0
    assert lockstep.Run(tmp_path / "run").metrics()[0]["lr"] == pytest.approx(1e-4 * math.sqrt(6 / 32))


def test_a_replay_from_step_0_starts_from_the_given_weights_though_the_run_has_checkpoints(run, tmp_path, monkeypatch):
    argv = (*small("finetune", tmp_path), "--steps", 2, "--run-dir", tmp_path / "run", "--nproc", 1)
    succeeded(run(*argv))
    monkeypatch.setenv(replay_request.VARIABLE, json.dumps({"run_dir": str(tmp_path / "replay"), "save_at": [2]}))
    succeeded(run(*argv))
    assert digest(tmp_path / "replay") == digest(tmp_path / "run")


def test_no_picture_that_a_run_trained_on_is_scored_later(run, tmp_path):
    argv = (*small("classify", tmp_path), "--steps", 1, "--nproc", 1)
    succeeded(run(*argv, "--run-dir", tmp_path / "run"))
    data = lockstep.datasets.image_folder(tmp_path / "data", 8)
    held = f"on {len(data['val'])} images"
    assert held in succeeded(run("eval", tmp_path / "run", "--data", tmp_path / "data")).out
    assert f"on {len(data['train'])} images" in succeeded(run("eval", tmp_path / "run", "--split", "train")).out
    assert_refused(
        run(*argv, "--run-dir", tmp_path / "next", "--init-from", tmp_path / "run", "--val-fraction", 0.5), "inflate"
    )

    # A trained picture moves to a new val folder, beside one that is new.
    old = data["train"].path(0)
    (tmp_path / "data").rename(tmp_path / "train")
    (tmp_path / "data").mkdir()
    (tmp_path / "train").rename(tmp_path / "data/train")
    new = picture(tmp_path / "data/val" / old.parent.name / "new.png")
    (tmp_path / "data/train" / old.parent.name / old.name).rename(new.with_name("old.png"))
    output = succeeded(run("eval", tmp_path / "run")).out
    assert "Leaving out 1 of the images" in output and "on 1 image" in output
    assert "transforms.py" in lockstep.Run(tmp_path / "run").launches()[0]["code"]


@pytest.mark.parametrize(
    ("name", "flags", "kind", "rates"),
    [
        ("finetune", (), "AdamW", [1e-4 * 2**0.5, 5e-3 * 2**0.5]),
        ("finetune", ("--freeze-backbone",), "AdamW", [5e-3 * 2**0.5]),
        ("finetune", ("--lr", "0.01"), "AdamW", [0.01]),
        ("finetune", ("--optimizer", "sgd"), "SGD", [1e-4 * 2**0.5]),
        ("classify", (), "Adam", [1e-4, 5e-3]),
    ],
)
def test_a_new_last_layer_learns_faster_than_pretrained_weights(tmp_path, name, flags, kind, rates):
    class_folders(tmp_path / "data", 22)
    safetensors.torch.save_file(TinyClassifier(3).state_dict(), tmp_path / "start.safetensors")
    given = ["--data", tmp_path / "data", "--model", "tiny_classifier", "--weights", tmp_path / "start.safetensors"]
    given += ["--image-size", 4, "--val-fraction", 0, "--run-dir", tmp_path / "run"]
    job = resolve([name, *map(str, given), *flags, *QUIET])
    trainer = job.recipe.build(job.config)
    assert type(trainer.optimizer).__name__ == kind
    assert [group["lr"] for group in trainer.optimizer.param_groups] == pytest.approx(rates)
    assert trainer.model.classifier[0].training, "the head's dropout"


def test_changed_pictures_refuse_a_resume(run, tmp_path):
    argv = (*small("classify", tmp_path), "--run-dir", tmp_path / "run", "--nproc", 1)
    succeeded(run(*argv, "--steps", 1))
    picture(tmp_path / "data" / "red" / "0.png", seed=1)
    before = contents(tmp_path / "run")
    result = run(*argv, "--steps", 2)
    assert result.status == 2 and "data" in result.err and contents(tmp_path / "run") == before


def test_broken_files_stop_every_rank_before_training_or_are_skipped(run, tmp_path):
    argv = (*small("classify", tmp_path), "--steps", 1, "--run-dir", tmp_path / "run")
    (tmp_path / "data" / "red" / "[empty].jpg").touch()
    result = run(*argv, "--nproc", 2)
    assert result.status == 2 and result.err.count("[empty].jpg") == 1 and not (tmp_path / "run").exists()
    succeeded(run(*argv, "--skip-bad-files", "--nproc", 1))
    assert "[empty].jpg" in (tmp_path / "run" / "train.log").read_text()
    held = lockstep.Run(tmp_path / "run").summary["metrics"]["val"]["count"]
    assert f"on {held} images" in succeeded(run("eval", tmp_path / "run", "--nproc", 1)).out


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("nice", ("--width", 0), "--width is 0"),
        ("nice", ("--lr", -1), "--lr is -1"),
        ("nice", ("--lr", "1e60"), "--lr is 1e+60, which is beyond what 32-bit floats"),
        ("nice", ("--lr-decay", 995), "--lr-decay is 995"),
        ("nice", ("--depth", "1e12"), "GB of memory"),
        ("cifar10", ("--lr", "1e-60"), "Give a number nearer to 0.1"),
        ("cifar10", ("--alpha", "1e6"), "--alpha 1e+06 would need"),
        ("classify", ("--weight-decay", "1e60"), "--weight-decay is 1e+60"),
        ("classify", ("--schedule", "plateau", "--val-fraction", 0), "needs validation images"),
        ("finetune", ("--schedule", "cosine"), "Add --epochs or --steps"),
        ("cifar10", ("--alpha", 0), "--alpha is 0"),
        ("classify", ("--momentum", 0.5), "adam does not use --momentum"),
        ("classify", ("--freeze-backbone",), "would freeze random weights"),
        ("classify", ("--val-fraction", 20), "--val-fraction is 20"),
        ("classify", ("--model", "resnet_18"), "Did you mean resnet18"),
        ("classify", ("--model", "squeezenet1_1", "--pretrained"), "--weights"),
        ("finetune", ("--weights", "missing.pth"), "missing.pth"),
        ("finetune", ("--data", "none"), "--data FOLDER"),
    ],
)
def test_a_bad_setting_is_refused_with_the_fix(run, tmp_path, name, flags, words):
    result = run(*small(name, tmp_path), *flags, "--run-dir", tmp_path / "run", "--nproc", 1)
    assert result.status == 2 and words in result.err and "Traceback" not in result.err
    assert not (tmp_path / "run").exists()


def test_a_branch_needs_no_first_weights_and_keeps_its_classes(run, tmp_path):
    argv = (*small("finetune", tmp_path), "--steps", 1, "--nproc", 1)
    succeeded(run(*argv, "--run-dir", tmp_path / "a"))
    (tmp_path / "start.safetensors").unlink()
    succeeded(run(*argv, "--run-dir", tmp_path / "b", "--branch-from", tmp_path / "a@1"))
    min((tmp_path / "data").iterdir()).rename(tmp_path / "data/zebra")
    assert_refused(run(*argv, "--run-dir", tmp_path / "c", "--branch-from", tmp_path / "a@1"), "other classes")

import io
import itertools
import json
import math
import shlex
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.browser import chromium
from support.cli import assert_refused, lockstep_here, succeeded
from support.tiny_run import train

from lockstep import Run
from lockstep.tools.report.charts import BOTTOM, LEFT, RIGHT, TOP, Chart, Series, downsample, number
from lockstep.tools.report.spikes import find_spikes

HOSTILE = """</script></style></title><img src=x onerror="alert(1)">'"&amp; {{ 7*7 }} 猫"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


def draw(trainer, progress):
    if progress.step % 4 == 0:
        trainer.log_image("samples", torch.rand(3, 16, 24))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "resized"
    train(path, 2, body=draw, kill_at=12)
    train(path, 3, body=draw, log_every=2)
    return path


@pytest.fixture
def show(browser, capfd, tmp_path):
    def report(*runs, **view):
        succeeded(lockstep_here(capfd, "report", *runs, "--out", tmp_path / "page.html"))
        browser.open(tmp_path / "page.html", **view)
        assert browser.seen("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening") == []
        fetched = [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")]
        assert [url for url in fetched if not url.startswith("data:")] == [(tmp_path / "page.html").as_uri()]
        assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return browser

    return report


def test_the_page_has_the_curves_time_line_time_and_pictures_of_a_resized_run(show, run):
    page, summary = show(run), Run(run).summary
    figures = dict(zip(page.all("#runs dt"), page.all("#runs dd"), strict=True))
    assert (figures["steps"], figures["launches"]) == ("24", "2")
    assert float(figures["val loss"]) == pytest.approx(summary["metrics"]["val"]["loss"], rel=1e-3)
    assert page.all("#curves figcaption bdi") == ["loss", "accuracy", "learning rate"]
    assert page.all("#curves .chart:first-child .linear polyline", "e.points.length") == [24, 3]
    assert page.all("#curves .chart:first-child .restart", "e.x1.baseVal.value") == pytest.approx(
        [LEFT + (RIGHT - LEFT) * 10 / 24], abs=0.1
    )

    assert page.all("#launches .bar div") == ["2 processes", "3 processes"]
    first, second = page.all("#launches .bar div", "e.getBoundingClientRect().width")
    assert first / second == pytest.approx(10 / 14, rel=0.01)
    assert page.all("#launches tr:last-child td")[1:4] == ["resized 2 → 3", "11 to 24", "3"]
    assert page.all("#launches tr:last-child td")[-1] == "log_every: 3 → 2"

    seconds = Run(run).timing()[-1]["seconds"]
    assert f"compute {round(100 * seconds['compute'] / sum(seconds.values()))}%" in page.all("#time .legend")[0]
    assert page.all("#pictures figcaption") == ["step 4", "step 12", "step 16", "step 24"]
    assert page.all("#pictures img", "e.naturalWidth") == [24] * 4


def test_a_picture_that_is_a_link_out_of_the_run_is_left_out(show, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "images/private").mkdir()
    (copy / "images/private/step-00000004.png").symlink_to(run / "images/samples/step-00000004.png")
    assert "private" not in show(copy).evaluate("document.body.innerText")


def test_the_pointer_shows_the_value_under_it(show, run):
    page = show(run)
    x, y = page.all("#curves svg", "(b => [b.right - 5, b.top + 50])(e.getBoundingClientRect())")[0]
    page.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)
    assert page.all(".readout:not([hidden])")[0].startswith(f"train: {Run(run).losses()[24]:.5g} at step 24 val: ")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1240), ("dark", 380)])
def test_the_page_follows_the_colour_scheme_and_fits_a_phone(show, run, scheme, width):
    picture = Image.open(io.BytesIO(show(run, scheme=scheme, width=width).screenshot())).convert("L")
    assert (picture.getpixel((2, 2)) > 128) == (scheme == "light")
    darkest, brightest = picture.getextrema()
    assert brightest - darkest > 180


def test_several_runs_share_charts_and_list_only_what_differs(show, run, tmp_path):
    other = tmp_path / "sweep" / "resized"
    train(other, 3, seed=7, log_every=2)
    page = show(run, other)
    assert page.all("#runs h3") == [f"{run.parent.name}/resized", "sweep/resized"]
    assert len(page.all("#curves .chart:first-child .linear polyline")) == 4
    assert page.all("#differences tr:has(td)", "[...e.cells].map(cell => cell.textContent)") == [["seed", "0", "7"]]


def test_a_run_in_progress_has_a_page_even_with_half_written_files(show, tmp_path):
    def copy(trainer, progress):
        if progress.step == 9:
            shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoints", ".tmp*"))

    train(tmp_path / "run", body=copy, steps=10)
    with open(tmp_path / "copy" / "metrics.jsonl", "a") as file:
        file.write('{"step": 9, "spl')
    (tmp_path / "copy" / "images" / "samples").mkdir(parents=True)
    (tmp_path / "copy" / "images" / "samples" / "step-00000009.png").write_bytes(b"\x89PNG\r\n")
    page = show(tmp_path / "copy")
    assert page.all(".status") == ["in progress"]
    assert page.all("#curves figcaption bdi")[0] == "loss"

    for name in ("metrics.jsonl", "losses.csv", "timing.jsonl", "launches.jsonl"):
        (tmp_path / "copy" / name).unlink()
    assert "No step has been logged yet." in show(tmp_path / "copy").all("#curves")[0]


def test_class_names_paths_value_names_and_errors_stay_text(show, run, tmp_path):
    def fail(trainer, progress):
        trainer.log({HOSTILE: progress.step, "caption": HOSTILE}, split="val")
        trainer.log_image(HOSTILE, torch.zeros(4, 4))
        if progress.step == 9:
            raise KeyError(HOSTILE)

    folder = tmp_path / HOSTILE.replace("/", "")
    with pytest.raises(SystemExit):
        train(folder, 2, body=fail, info={"classes": [HOSTILE], HOSTILE: "x" * 500})
    for runs in ([folder], [folder, run]):
        page = show(*runs)
        assert page.all(".status")[0] == "failed"
        assert page.all("#runs bdi")[0] == folder.name
        assert HOSTILE in page.all("#curves figcaption bdi")
        assert HOSTILE in page.all("#runs dd")
        assert json.dumps([HOSTILE], ensure_ascii=False) in page.all("#settings td")
        assert "onerror" in page.all(".error pre")[0]
        assert page.all("script, [onerror], img:not([src^='data:'])", "e.tagName") == ["SCRIPT"]


def test_a_long_run_gives_a_small_page_that_keeps_a_spike_of_one_step(show, run, tmp_path):
    long = shutil.copytree(run, tmp_path / "long")
    losses = (f"{step},{1000.0 if step == 123_456 else 1 / step}\n" for step in range(1, 300_001))
    (long / "losses.csv").write_text("step,loss\n" + "".join(losses))
    rows = (
        json.dumps({"step": step, "split": "train", "accuracy": step / 3e5}) + "\n" for step in range(10, 300_001, 10)
    )
    (long / "metrics.jsonl").write_text("".join(rows))
    page = show(long)
    assert (tmp_path / "page.html").stat().st_size < 150_000
    ((x, y),) = page.all(
        "#curves .chart:first-child .log polygon",
        "(p => [p.x, p.y])([...e.points].reduce((a, b) => b.y < a.y ? b : a))",
    )
    assert (x, y) == pytest.approx((LEFT + (RIGHT - LEFT) * 123_456 / 300_000, TOP), abs=3)
    drawn = "e.getBoundingClientRect().width > 0"
    assert page.all("#curves .chart:first-child :is(.linear, .log)", drawn) == [False, True]
    page.evaluate("document.querySelector('#curves input').click()")
    assert page.all("#curves .chart:first-child :is(.linear, .log)", drawn) == [True, False]


def with_rows(run, folder, metrics, losses, timing):
    shutil.copytree(run, folder)
    (folder / "summary.json").unlink()
    for name, rows in (("metrics.jsonl", metrics), ("timing.jsonl", timing)):
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "losses.csv").write_text("step,loss\n" + "".join(f"{at},{loss}\n" for at, loss in enumerate(losses, 1)))
    return folder


def legends(page):
    labels = page.all("#curves .chart", "[...e.querySelectorAll('.legend > span')].map(span => span.textContent)")
    return list(zip(page.all("#curves figcaption bdi"), labels, strict=True))


def test_validation_sets_share_their_values_charts_and_so_do_the_rates(show, run, tmp_path):
    training = {"split": "train", "lr": 0.1, "lr/1": 0.01, "grad_norm": 2.0, "loss": None}
    validation = {"split": "val", "in/loss": 1.0, "in/count": 9, "ood/loss": 2.0, "ood/count": 5, "ood/auroc": 0.7}
    rows = [{"step": step} | row for step in (2, 4) for row in (training, validation)]
    page = show(with_rows(run, tmp_path / "sets", rows, [3, math.nan, 2, 1], []))
    assert legends(page) == [
        ("loss", ["train", "val in", "val ood"]),
        ("auroc", ["val ood"]),
        ("grad_norm", ["train"]),
        ("learning rate", ["lr", "lr/1"]),
    ]
    assert page.all("#curves .chart:first-child polyline", "e.points.length") == [3, 2, 2]
    assert len(set(page.all("#curves .chart:first-child polyline", "getComputedStyle(e).stroke"))) == 3
    assert not [label for label in page.all("#runs dt") if "count" in label]


def test_each_phase_has_a_chart_and_the_first_has_every_steps_loss(show, run, tmp_path):
    losses = {"critic/loss": 1.0, "generator/loss": 2.0}
    training = {"split": "train", "critic/lr": 0.1, "critic/lr/1": 0.2, "generator/lr": 0.3} | losses
    training["lr"] = 0.1
    rows = [{"step": step} | row for step in (2, 4) for row in (training, {"split": "val", "count": 3} | losses)]
    page = show(with_rows(run, tmp_path / "phases", rows, [4, 3, 2, 1], []))
    assert legends(page) == [
        ("critic/loss", ["train", "val"]),
        ("generator/loss", ["train", "val"]),
        ("learning rate", ["critic/lr", "critic/lr/1", "generator/lr"]),
    ]
    assert page.all("#curves .chart:first-child polyline", "e.points.length") == [4, 2]
    titles = show(tmp_path / "phases", shutil.copytree(tmp_path / "phases", tmp_path / "again")).all("#curves bdi")
    assert titles[2:] == ["critic/loss", "generator/loss", "critic/lr", "critic/lr/1", "generator/lr"]


def shares(page, selector, x):
    """Where along the first chart's axis the elements are."""
    return page.all(f"#curves .chart:first-child {selector}", f"({x} - {LEFT}) / {RIGHT - LEFT}")


def test_spikes_and_skipped_steps_are_marked_and_each_has_its_replay_command(show, run, tmp_path):
    losses = [1 + 0.01 * (step % 3) for step in range(100)]
    losses[39:41], losses[69:72] = [3, 5], [math.nan] * 3
    folder = with_rows(run, tmp_path / "it's <b>", [], losses, [])
    launch = Run(run).launches()[0] | {"command": ["train.py", "a b"], "config": {"skip_steps": [72]}}
    (folder / "launches.jsonl").write_text(json.dumps(launch) + "\n")
    page = show(folder)
    assert shares(page, ".linear .spike", "e.cx.baseVal.value") == pytest.approx([0.4], abs=0.002)
    assert shares(page, ".skipped", "e.getBBox().x + 3") == pytest.approx([0.7, 0.71, 0.72], abs=0.002)
    assert page.all("#incidents th") == ["step 40", "steps 70 to 71", "step 72"]
    assert page.all("#incidents td:not(:last-child)") == [
        "spike The loss jumps from about 1.01 to 3, and peaks at 5 at step 41.",
        "skipped A loss or a gradient was not finite.",
        "skipped In skip_steps.",
    ]
    for step, command in zip((40, 70, 72), page.all("#incidents code"), strict=True):
        words = shlex.split(command)
        assert words[words.index("replay") :][:5] == ["replay", str(folder), "--step", str(step), "--"]
        assert words[-2:] == ["train.py", "a b"]
    assert page.all(".linear a", "document.querySelector(e.getAttribute('href')).cells[0].textContent") == ["step 40"]
    assert show(folder, width=380).all("#incidents") and not show(run).all("#incidents, .spike, .skipped")


def test_a_branch_is_drawn_from_its_fork_and_leaves_its_parent_s_curves_there(show, run, tmp_path):
    branch = tmp_path / "branch"
    train(branch, branch_from=f"{run}@20", lr=0.001, epochs=5, skip_steps=[30])
    page = show(branch)
    assert shares(page, ".linear .line polyline", "e.points[0].x") == pytest.approx([1 / 20], abs=0.002)
    assert shares(page, ".skipped", "e.getBBox().x + 3") == pytest.approx([10 / 20], abs=0.002)
    assert f"Branched from {run} at step 20. Changed: " in page.all(".origin")[0]
    assert page.all(".origin code") == [f"lockstep report {run} {branch}"]
    assert page.all("#launches td")[1:3] == ["branched", "21 to 40"]

    page = show(run, branch)
    assert shares(page, ".fork", "e.x1.baseVal.value") == [20 / 40]
    points = "[...e.points].map(p => [p.x, p.y])"
    for section in ("#curves", "#by-time"):
        losses, scores, own_losses, own_scores = page.all(f"{section} .chart:first-child .linear polyline", points)
        assert (own_losses[0], own_scores[0]) == (losses[19], scores[1])  # of the steps 20 and 16

    with open(branch / "losses.csv", "w") as file:
        file.write("step,loss\n21,0.6\n22,50.0\n")
    assert show(branch).all("#incidents th") == ["step 22"]  # which only the parent's losses show to be one


@pytest.mark.parametrize("shift", [0, -2000])
def test_a_jump_is_a_spike_and_noise_a_fall_and_the_harm_after_a_jump_are_not(shift):
    steps = np.arange(1, 20_001)
    losses = shift + 300 + 3000 / steps**0.5 + np.random.default_rng(0).normal(0, 10, len(steps))
    assert find_spikes(dict(zip(steps.tolist(), losses.tolist(), strict=True))) == []
    losses[499] = losses[480:499].mean() + 8 * 10
    losses[9000:9200] += 1000 * 0.95 ** np.arange(200)
    losses[15_000] = math.nan
    assert [spike.step for spike in find_spikes(dict(zip(steps.tolist(), losses.tolist(), strict=True)))] == [500, 9001]
    assert find_spikes({step: 1 + 1e-6 * (step == 50) for step in range(1, 100)}) == []


def test_runs_are_compared_by_training_time_without_their_set_up(show, run, tmp_path):
    rows = [{"step": step, "split": "val", "accuracy": step / 4} for step in (1, 4)]
    folders = []
    for name, pace in (("slow", 600), ("fast", 150)):
        timing = [{"step": step, "seconds": {"setup": 999, "compute": pace * step}} for step in (2, 4)]
        folders.append(with_rows(run, tmp_path / name, rows, [], timing))
    page = show(*folders)
    assert "in minutes" in page.all("#by-time[open] summary")[0]
    places = f"[...e.points].map(p => (p.x - {LEFT}) / {RIGHT - LEFT})"
    assert page.all("#by-time polyline", places) == [[1 / 4, 1], [1 / 16, 1 / 4]]


def test_a_value_that_was_logged_once_is_a_figure_and_not_a_chart(show, run, tmp_path):
    rows = [{"step": 3, "split": "train", "lr": 0.5, "accuracy": 0.25}, {"step": 3, "split": "val", "accuracy": 0.75}]
    page = show(with_rows(run, tmp_path / "short", rows, [3, 2, 1], [{"step": 3, "samples_per_second": 40}]))
    assert page.all("figcaption bdi") == ["loss"]
    assert dict(zip(page.all(".once dt"), page.all(".once dd"), strict=True)) == {
        "train accuracy": "0.25",
        "val accuracy": "0.75",
        "learning rate": "0.5",
        "samples a second": "40",
    }


def test_where_the_page_is_written(run, tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy = shutil.copytree(run, tmp_path / "copy")
    assert succeeded(lockstep_here(capfd, "report", "copy")).out == "Wrote copy/report.html\n"
    succeeded(lockstep_here(capfd, "report", "copy", run))
    succeeded(lockstep_here(capfd, "report", "copy", "--out", "new/folder/page.html"))
    assert len(list(tmp_path.rglob("*.html"))) == 3
    assert_refused(lockstep_here(capfd, "report", "copy", "--out", copy / "metrics.jsonl"), "not a page")
    assert_refused(lockstep_here(capfd, "report", "copy", "--out", copy / "run.json" / "a.html"), "cannot be written")


@given(st.lists(st.one_of(st.floats(), st.none(), st.integers(-(10**30), 10**30)), max_size=30), st.booleans())
def test_any_values_are_drawn_inside_the_frame(values, from_zero):
    points = downsample(list(enumerate(values, start=1)), limit=7)
    assert len(points) <= 7
    if not points:
        return
    finite = [value for value in values if value is not None and abs(value) < 1e300]
    assert (min(point.low for point in points), max(point.high for point in points)) == (min(finite), max(finite))
    for view in Chart("loss", [Series("a", 0, "line", points)], len(values), [], from_zero=from_zero).views:
        labels = [label for _, label in view["ticks"]]
        assert len(set(labels)) == len(labels) >= 2
        for pair in itertools.chain(view["drawn"][0]["line"].split(), view["drawn"][0]["band"].split()):
            x, y = map(float, pair.split(","))
            assert LEFT <= x <= RIGHT
            assert TOP <= y <= BOTTOM


def test_numbers_read_well():
    values = (0.97222, 1980.5001, 2.5e-5, 12_000_000, 360, -0.5, math.nan, None)
    assert [number(value) for value in values] == [
        "0.9722",
        "1,981",
        "2.5e-05",
        "12M",
        "360",
        "-0.5",
        *["not finite"] * 2,
    ]

"""`make gpu-check` and `make bench`: their verdicts, and a dry run of one job."""

import json
from dataclasses import replace

import pytest

from benchmarks import equal_bits, gpu_check, output, streams
from benchmarks.gpu_check import Check, Result
from benchmarks.measuring import Figure


def test_a_part_that_fails_or_hangs_does_not_stop_the_rest_and_a_long_one_goes_on(tmp_path):
    turns = iter(["unfinished", "unfinished", "passed"])
    parts = {
        "exits": lambda check: check.python("exits", "-c", "print('half way'); raise SystemExit('the cause')"),
        "raises": lambda check: 1 / 0,
        "hangs": lambda check: replace(check, minutes=0.01).python("hangs", "-c", "import signal; signal.pause()"),
        "long": lambda check: Result(next(turns), "a score"),
    }
    check = Check(tmp_path, None, minutes=5, dry_run=False, machine="one GPU")
    results = gpu_check.run(parts, check, turns=2)
    assert [result.status for result in results.values()] == ["failed", "failed", "timed out", "unfinished"]
    assert "the cause" in (tmp_path / "exits.log").read_text()

    gpu_check.run({"long": parts["long"]}, check, turns=2)
    report = (tmp_path / "report.md").read_text()
    assert all(words in report for words in ("| exits | failed", "half way", "| long | passed", "| tests | not run"))
    gpu_check.run({"raises": parts["raises"]}, replace(check, machine="another GPU"), turns=1)
    assert "exits" not in (tmp_path / "report.md").read_text()


def test_a_dry_run_passes_nothing(tmp_path):
    gpu_check.run({"graphs": lambda check: Result("passed", "")}, Check(tmp_path, None, 5, True, "no GPU"), turns=1)
    report = (tmp_path / "report.md").read_text()
    assert "DRY RUN" in report and "| graphs | ran" in report and "passed" not in report


@pytest.mark.parametrize(
    ("first", "second", "dry_run", "expected"),
    [
        ([2.0, 1.0], [2.0, 1.0], False, (True, "equal weights")),
        ([2.0, 1.0], [2.0, 1.5], False, (False, "from step 2 on")),
        ([0.0, 0.0], [0.0, 0.0], False, (False, "never changed")),
        ([0.0, 0.0], [0.0, 0.0], True, (True, "no bits to compare")),
    ],
)
def test_equal_bits_are_claimed_only_of_runs_that_computed(first, second, dry_run, expected):
    runs = [{"bits": ("abc", dict(enumerate(losses, 1)), None), "fallbacks": []} for losses in (first, second)]
    passed, said = equal_bits.verdict(*runs, dry_run)
    assert passed == expected[0] and expected[1] in said


@pytest.mark.parametrize(
    ("values", "target", "expected"),
    [
        ([0.9, 1.1, 1.2], 1.0, "level, 1.10x (0.90 to 1.20)  [at most 1: level]"),
        ([0.9, 1.2, 1.3], 1.1, "level, 1.20x (0.90 to 1.30)  [at most 1.1: MISSED]"),
        ([0.7, 0.8, 0.9], 1.0, "0.80x (0.70 to 0.90)  [at most 1: met]"),
    ],
)
def test_a_range_that_crosses_one_reads_level(values, target, expected):
    assert output.line(Figure("time", values, at_most=target)) == f"time: {expected}"


@pytest.mark.parametrize(
    ("in_turn", "side_by_side", "expected"),
    [("aa", "aa", "equal bits"), ("aa", "ab", "OTHER BITS"), ("ab", "ab", "no verdict on the bits")],
)
def test_the_trial_of_streams_claims_equal_bits_only_of_every_run(in_turn, side_by_side, expected):
    runs = [
        [{"weights": weights, "step": step, "memory": memory} for weights in side]
        for side, step, memory in ((in_turn, 3.0, 100), (side_by_side, 2.0, 150))
    ]
    figure = streams.figure("nice", *runs)
    assert figure.median == 1.5 and figure.detail.startswith(expected) and "1.50x the memory" in figure.detail


def test_every_side_of_a_benchmark_reaches_its_end_on_a_gpu(null_gpu, tmp_path):
    # classify, because its training set is a Subset.
    def bench():
        import runpy
        import sys

        sys.argv = ["benchmarks", "classify", "streams", "--out", str(tmp_path)]
        runpy.run_module("benchmarks", run_name="__main__")

    said = null_gpu.call(bench).output
    assert said.startswith("DRY RUN") and "lockstep; lightning; accelerate; hand-written; bare graph" in said
    assert said.count("Both ways were captured") == 2
    assert json.loads((tmp_path / "results.json").read_text())["figures"] == []

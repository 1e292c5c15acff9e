import math
import runpy

import pytest
from support.cli import REPOSITORY

import lockstep


def test_the_gpt_learns_both_sources_to_the_same_bits_on_one_and_three_processes(tmp_path):
    main = runpy.run_path(str(REPOSITORY / "examples/gpt_mixture.py"))["main"]
    one, three = (main(["--steps=20", "--length=16", f"--nproc={n}", f"--run-dir={tmp_path}/{n}"]) for n in (1, 3))
    assert one["weights_sha256"] == three["weights_sha256"]
    assert max(one["metrics"]["val"][f"{name}/loss"] for name in ("manual", "code")) < 0.7 * math.log(256)

    rows = [row for row in lockstep.Run(tmp_path / "1").metrics() if row["split"] == "train"]
    assert [row["loss"] for row in rows] == pytest.approx(
        [0.75 * r["manual_loss"] + 0.25 * r["code_loss"] for r in rows]
    )
    assert len(rows) == 2 and "example-code.npy" in (tmp_path / "1/train.log").read_text()

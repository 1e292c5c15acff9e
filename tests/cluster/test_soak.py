import sys
from pathlib import Path

from support.jobs import require, wait_for


def test_one_fault_of_each_kind_leaves_the_bits_of_an_unbroken_run(start):
    require("mount", "unshare", root=True)
    job = start([sys.executable, Path(__file__).parents[1] / "soak.py", "--faults", 9, "--seed", 1])
    wait_for(lambda: job.status is not None, lambda: job.output, seconds=900)
    assert job.status == 0, job.output
    assert "1 fill_the_disk, 1 freeze" in job.output and "equal the unbroken run's" in job.output
    assert "branched 2 times" in job.output and "3 replicated, 3 shard_optimizer, 3 fsdp" in job.output

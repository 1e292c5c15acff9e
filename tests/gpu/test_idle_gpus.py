"""`lockstep train` tells of GPUs that it will not use. tests/cluster/test_submit.py has the same for `submit`."""

import pytest


@pytest.mark.parametrize(
    ("gpus", "flags", "words"),
    [
        (8, ["--batch-size", 16], ["leaves 7 of its 8 GPUs idle", "--micro-batch-size 2 ", "--batch-size 128 "]),
        (4, ["--nproc", 1], ["leaves 3 of its 4 GPUs idle", "--nproc 4"]),
        (2, [], []),
        (2, ["--device", "cpu", "--nproc", 1], []),
    ],
)
def test_train_mentions_idle_gpus_once_before_it_starts(null_gpu, tmp_path, gpus, flags, words):
    outcome = null_gpu.lockstep("train", "digits", "--steps", 1, "--run-dir", tmp_path, *flags, gpus=gpus)
    before_training = outcome.output.partition("Training ")[0]
    assert all(word in before_training for word in words)
    assert outcome.output.count(" idle.") == bool(words)

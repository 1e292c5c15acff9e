"""Trainers of transformers and TRL on the null runtime: what is captured, and how much memory it needs."""

from functools import partial

import null_cuda
from support.counting import counted_steps

import lockstep
from benchmarks import sft
from benchmarks.measuring import isolated

JOB = sft.Job("cuda", vocabulary=16384, width=256, layers=1, row_length=512, rows=4, steps_between_logs=3)


def test_a_packed_step_is_captured_and_needs_only_the_fixed_sums_memory_beyond_the_trainers(null_gpu):
    def count():
        steps = {}

        def train(make_trainer, processes):
            steps.update(counted_steps(lockstep.from_transformers(make_trainer, graphs=True)))

        sft.run(JOB, train, logs=1)
        return steps[5].spent

    def all_sides():
        from trl import SFTTrainer  # noqa: F401  (once, before the sides are forked)

        sides = (sft.without_graphs, sft.through_own_train)
        return isolated(count), [isolated(partial(sft.run, JOB, side, logs=1))["memory"] for side in sides]

    spent, (our_memory, their_memory) = null_gpu.call(all_sides).value
    assert (spent.replays, spent.syncs) == (4 + 1, 0)
    # The fixed sum of four micro-batches holds three gradients at once, where the trainer adds them into one.
    gradient = 4 * (JOB.vocabulary * JOB.width + 12 * JOB.width**2)
    assert our_memory <= their_memory + 2 * gradient


def test_three_nccl_ranks_train_and_evaluate_in_fp16_with_calls_that_pair_up(null_gpu, tmp_path):
    def on_three_ranks():
        from support.hf_trainers import classifier

        make_trainer = partial(classifier, tmp_path / "run", fp16=True, max_steps=2)
        return lockstep.launch(lambda: lockstep.from_transformers(make_trainer).fit(), 3)

    outcome = null_gpu.call(on_three_ranks, gpus=3)
    assert outcome.value["metrics"]["val"]["rows"] == 7 and "on cuda" in outcome.output
    assert outcome.nccl and not null_cuda.unpaired(outcome.nccl)

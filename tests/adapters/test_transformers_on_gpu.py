"""TRL's SFTTrainer on the null runtime: what is captured, and how much memory it needs."""

from functools import partial

from support.counting import counted_steps

import lockstep
from benchmarks import sft
from benchmarks.measuring import isolated

JOB = sft.Job("cuda", vocabulary=16384, width=256, layers=1, row_length=512, rows=4, steps_between_logs=3)


def test_a_packed_step_is_captured_and_needs_no_more_memory_than_in_the_trainer(null_gpu):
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
    assert our_memory <= their_memory

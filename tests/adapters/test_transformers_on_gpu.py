"""Trainers of transformers and TRL on the null runtime: what is captured, and how much memory it needs."""

import importlib
from dataclasses import replace
from functools import partial

import null_cuda
import torch
from support.counting import counted_steps

import lockstep
from benchmarks import sft
from benchmarks.measuring import isolated

JOB = sft.Job("cuda", vocabulary=16384, width=256, layers=1, row_length=512, rows=4, steps_between_logs=3)


def test_a_packed_step_is_captured_on_a_gpu_that_has_only_the_memory_which_the_trainer_takes(null_gpu):
    full_size = replace(sft.ON_GPU, steps_between_logs=1)
    gradient = 4 * (JOB.vocabulary * JOB.width + 12 * JOB.width**2)

    def count():
        steps = {}

        def train(make_trainer, processes):
            steps.update(counted_steps(lockstep.from_transformers(make_trainer, graphs=True)))

        sft.run(JOB, train, logs=1)
        return steps[5].spent

    def peaks(job, train):
        return isolated(partial(sft.run, job, train, logs=1))

    def all_sides():
        for module in ("trl.trainer.sft_trainer", "lockstep.adapters.transformers.build"):
            importlib.import_module(module)  # once, before the sides are forked
        torch.Tensor.uniform_ = torch.Tensor.normal_ = lambda tensor, *given, **named: tensor  # the GPU holds no values

        small = [peaks(JOB, train)["reserved"] for train in (sft.without_graphs, sft.through_own_train)]
        theirs = peaks(full_size, sft.through_own_train)
        ours = isolated(partial(sft.run_on_small_null_gpu, theirs["reserved"] // 2**20, full_size, logs=1))
        return isolated(count), small, ours, theirs

    spent, (our_memory, their_memory), ours, theirs = null_gpu.call(all_sides).value
    assert (spent.replays, spent.syncs) == (4 + 1, 0)
    assert our_memory <= their_memory + 2 * gradient  # where there is room, the fixed sum takes it
    assert ours["replays"] == 3 * 4  # each micro-batch of the second step: once to train, and in two checks
    assert ours["allocated"] <= theirs["allocated"] and ours["reserved"] <= theirs["reserved"]


def test_three_nccl_ranks_train_and_evaluate_in_fp16_with_calls_that_pair_up(null_gpu, tmp_path):
    def on_three_ranks():
        from support.hf_trainers import classifier

        make_trainer = partial(classifier, tmp_path / "run", fp16=True, max_steps=2)
        return lockstep.launch(lambda: lockstep.from_transformers(make_trainer).fit(), 3)

    outcome = null_gpu.call(on_three_ranks, gpus=3)
    assert outcome.value["metrics"]["val"]["rows"] == 7 and "on cuda" in outcome.output
    assert outcome.nccl and not null_cuda.unpaired(outcome.nccl)

"""Giving convolutions the layout that they are fastest in, if a trial step works with it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

from lockstep.checks.trial import CollectiveCalled, Trial
from lockstep.compute import determinism, models
from lockstep.data import seeds
from lockstep.data.inputs import Input
from lockstep.job.arguments import Arguments
from lockstep.job.replica import Replica
from lockstep.job.runtime import Runtime
from lockstep.optim import optimizers

_SAMPLED_VALUES = 256  # of each gradient
_TOLERANCE = 0.25  # far above the rounding of 16 bits. Values that are read in the wrong order differ by about 1.4

_WORKS = "works"
_FAILS = "The step fails on channels-last tensors. With reshape() for view() it would be faster."
_DIFFERS = "The step gives other gradients on channels-last tensors, as as_strided() may, so they are not used."


class _Gradients(NamedTuple):
    samples: list[torch.Tensor]  # some values of each parameter's gradient
    has_drawn: bool  # random numbers fill a tensor in the order of its memory, so they follow its layout


def choose(
    runtime: Runtime,
    arguments: Arguments,
    replica: Replica,
    micro_batch_size: int,
    all_optimizers: Sequence[Optimizer],
    is_new: bool,
) -> bool:
    """Make the convolutions' weights channels-last where that may be done. Every rank must call this.

    Return False if the step, or the strategy that the run begins with, has ruled it out. The run then records that,
    so that neither an edit nor another strategy changes its bits.
    """
    kernels = replica.faster_as_channels_last()
    if not kernels or not _allow_it(all_optimizers):
        return True
    if not runtime.strategy.supports_channels_last:
        return not is_new

    trial = Trial(runtime, replica)
    size = micro_batch_size if arguments.batch_sampler is None else 2  # only the sampler knows how many fit together
    work = partial(_verdict, trial, arguments, replica, size, kernels, compares=is_new)
    # On a GPU the step may talk to the other ranks, so all of them run it.
    takes_part = runtime.world.is_leader or runtime.device.type == "cuda"
    with runtime.working():
        verdict = runtime.world.broadcast(trial.run(work, on_all_threads=True) if takes_part else None)

    # Without a verdict the step has failed for a reason of its own. A run that has begun then stays as it was.
    if verdict == _WORKS or (verdict is None and not is_new):
        replica.channels_last = kernels
        runtime.is_channels_last = True
        optimizers.make_channels_last(kernels, all_optimizers)
        return True
    if verdict is not None:
        runtime.notices.say(verdict)
    return False


def _allow_it(all_optimizers: Sequence[Optimizer]) -> bool:
    # L-BFGS flattens each gradient with view(), and so may any optimizer that is not torch's.
    return all(optimizers.is_torch_own(each) and not isinstance(each, LBFGS) for each in all_optimizers)


def _verdict(
    trial: Trial, arguments: Arguments, replica: Replica, size: int, kernels: list[nn.Parameter], compares: bool
) -> str | None:
    """Return `_WORKS`, or what to tell the user. Call this inside `Trial.run`."""
    items = trial.examples(arguments.train, size, count=1)
    if not items:
        return None
    originals = [kernel.data for kernel in kernels]
    with determinism.kept(), suppress(CollectiveCalled), models.without_batch_effects(trial.model):
        determinism.relax()
        expected = _gradients(trial, replica, items[0]) if compares else None
        try:
            optimizers.make_channels_last(kernels, [])
            found = _gradients(trial, replica, items[0])
            _run_the_other_steps(trial, arguments, replica, items)
        except Exception as error:
            if models.is_about_layout(error):
                return _FAILS
            raise
        finally:
            for kernel, original in zip(kernels, originals, strict=True):
                kernel.data = original
        return _DIFFERS if expected is not None and _differ(expected, found) else _WORKS
    return None


def _gradients(trial: Trial, replica: Replica, item: Input) -> _Gradients:
    """Run each phase's step forward and backward."""
    samples: dict[tuple[str, int], torch.Tensor] = {}
    has_drawn = False

    def take(phase: str, number: int, parameter: Any) -> None:
        gradient = parameter.grad.to_dense().flatten()
        parameter.grad = None
        stride = 1 + len(gradient) // _SAMPLED_VALUES
        samples[phase, number] = gradient[::stride].real.to(torch.float32, copy=True)

    for phase, step in replica.steps.items():
        with trial.undoing():
            batch = trial.batch_of(item)
            generators = seeds.state(trial.device)
            trial.rehearse(step, batch, partial(take, phase))
            has_drawn |= seeds.state(trial.device) != generators
    return _Gradients([samples[key] for key in sorted(samples)], has_drawn)


def _run_the_other_steps(trial: Trial, arguments: Arguments, replica: Replica, items: list[Input]) -> None:
    """Run `batch_loss` and validation's steps. Raise only if one fails on the layout of a tensor."""
    try:
        if replica.batch_loss is not None:
            trial.batch_loss_checksum(items)
        for dataset in list(arguments.val_sets.values())[:1]:
            for item in trial.examples(dataset, items[0].size, count=1):
                with models.evaluating(trial.model):
                    for step in replica.scoring_steps.values():
                        trial.rehearse(step, trial.batch_of(item))
    except Exception as error:
        if models.is_about_layout(error):
            raise


def _differ(expected: _Gradients, found: _Gradients) -> bool:
    if expected.has_drawn or not expected.samples:
        return False
    before = torch.cat(expected.samples)
    return bool((torch.cat(found.samples) - before).norm() > _TOLERANCE * before.norm())

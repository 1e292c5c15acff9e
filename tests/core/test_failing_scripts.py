"""When the user's own code fails, its error is shown, the finished steps are saved, and the mended script goes on."""

import itertools
import random
import sys
from collections import OrderedDict
from types import SimpleNamespace

import null_cuda
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import plain, toys
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, SequentialLR

import lockstep
from lockstep.checkpoint.restore_point import KeptCopies
from lockstep.cluster import world


class Typo(Exception):
    pass


class History:
    def __init__(self):
        self.entries = []

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries.clear()
        self.entries.extend(state["entries"])


def saved_steps(run_dir):
    return [int(path.name[5:]) for path in lockstep.Run(run_dir).checkpoints()]


def script(run_dir, place=None, rank=None, **options):
    """Eight steps, in which each part of the user's code changes state, and then fails if it is at `place`."""
    history = History()

    def maybe_fail(here, is_due):
        if here == place and is_due and rank in (None, world.current().rank):
            raise Typo(f"a typo in {here}")

    def step(model, batch, step_number):
        if step_number.is_cuda:  # the null runtime's GPU reads as zeros
            step_number = world.current().monitor.step
        result = toys.classify(model, batch)
        maybe_fail("step" if model.training else "val_step", step_number == (5 if model.training else 6))
        if model.training:
            result["loss"].register_hook(lambda gradient: maybe_fail("backward", step_number == 5))
        return result

    def validate(trainer):
        history.entries.append(-trainer.step)
        trainer.log(validated=trainer.step)
        maybe_fail("validate", trainer.step == 6)
        return {"seen": len(history.entries) + trainer.evaluate()["count"]}

    def factor(count):
        maybe_fail("scheduler", count == 4)
        return 0.9**count

    def scheduler(optimizer):
        return SequentialLR(optimizer, [ExponentialLR(optimizer, 0.8), LambdaLR(optimizer, factor)], [2])

    settings = {"steps": 8, "eval_every": 3, "ema": 0.9, "scheduler_interval": "step", "val": toys.Pictures(6)}
    parts = {"step": step, "validate": validate, "scheduler": scheduler, "state": {"history": history}}
    trainer = toys.trainer(run_dir, **settings | parts | options)
    for progress in trainer.steps():
        history.entries.append(torch.rand(1).item())
        trainer.model[4].p *= 0.9
        trainer.optimizer.param_groups[0]["weight_decay"] *= 2
        trainer.log(drawn=sum(history.entries), was_validated=progress.val is not None)
        trainer.model.eval()
        maybe_fail("body", progress.step == 5)
        maybe_fail("body after a validation", progress.step == 6)
        trainer.model.train()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    script(run_dir := tmp_path_factory.mktemp("unbroken"))
    return toys.outcome(run_dir)


@pytest.mark.parametrize(
    ("place", "saved"),
    [("step", 5), ("val_step", 6), ("validate", 6), ("scheduler", 6), ("body", 5), ("body after a validation", 6)],
)
def test_the_mended_script_ends_as_an_unbroken_one(tmp_path, unbroken, place, saved):
    with pytest.raises(Typo, match=f"a typo in {place}"):
        script(tmp_path, place)
    assert (saved_steps(tmp_path), lockstep.Run(tmp_path).summary["status"]) == ([saved], "failed")
    script(tmp_path)
    assert toys.outcome(tmp_path) == unbroken


@pytest.mark.parametrize(
    ("place", "rank", "saved", "options"),
    [
        ("backward", 1, 5, {}),
        ("validate", 0, 6, {"shard_optimizer": True}),
        ("body", 2, 5, {"strategy": "fsdp"}),
        ("step", None, 5, {"strategy": "fsdp"}),
    ],
)
def test_so_does_one_that_has_failed_on_one_of_three_ranks(tmp_path, capfd, unbroken, place, rank, saved, options):
    with pytest.raises(SystemExit, match="1"):
        lockstep.launch(lambda: script(tmp_path, place, rank, **options), nproc=3)
    error = lockstep.Run(tmp_path).summary["error"]
    assert capfd.readouterr().err.count(f"Typo: a typo in {place}") == 1
    assert saved_steps(tmp_path) == [saved] and "a typo" in error["message"] and rank in (None, error["rank"])
    script(tmp_path)
    assert toys.outcome(tmp_path) == unbroken


@pytest.mark.parametrize("place", ["step", "body"])
def test_ranks_on_gpus_save_with_calls_that_pair_up(null_gpu, tmp_path, place):
    def main():
        with pytest.raises(SystemExit):
            lockstep.launch(lambda: script(tmp_path, place, rank=1, device="cuda"), nproc=3)

    outcome = null_gpu.call(main, gpus=3)
    assert saved_steps(tmp_path) == [5] and f"a typo in {place}" in outcome.output, outcome.output
    assert not null_cuda.unpaired(outcome.nccl)


@pytest.mark.parametrize("has_noisy_update", [False, True])
def test_a_body_that_fails_after_quiet_steps_gets_the_same_state_and_draws_again(tmp_path, has_noisy_update):
    def draw():
        return torch.rand(1).item() + abs(np.random.randn()) + random.random()

    def train(run_dir, fails=False):
        def draw_once(*arguments):
            draw()
            hooks.pop().remove()

        hooks = []
        trainer = toys.trainer(run_dir, steps=6, optimizer=toys.plain_sgd, val=None)
        for progress in trainer.steps():
            if progress.step == 3 and has_noisy_update:
                hooks.append(trainer.optimizer.register_step_post_hook(draw_once))
            if progress.step == 4:
                trainer.model.share_memory()  # the values stay the same
                trainer.model[4].p *= draw() / 5
                if fails:
                    raise Typo

    train(tmp_path / "unbroken")
    with pytest.raises(Typo):
        train(tmp_path / "mended", fails=True)
    assert saved_steps(tmp_path / "mended") == [4]
    train(tmp_path / "mended")
    assert toys.outcome(tmp_path / "mended") == toys.outcome(tmp_path / "unbroken")


CHANGES = [
    lambda model: None,
    lambda model: model.waiting.append(model.done.pop(0) if model.done else 1),
    lambda model: model.done.append(model.waiting.pop() if model.waiting else []),
    lambda model: [item.append(2) for item in model.done if isinstance(item, list)],
    lambda model: model.table.update(key=len(model.table)),
    lambda model: model.names.update({f"{name}'": model.names.pop(name) for name in list(model.names)}),
    lambda model: setattr(model, "number", {int: 1.0, float: True, bool: 1}[type(model.number)]),
    lambda model: model.append(torch.nn.Dropout()),
    lambda model: setattr(model[-1], "p", model[-1].p / 2),
]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(CHANGES), st.booleans()), max_size=12))
def test_copies_that_are_kept_from_step_to_step_take_back_only_the_last_change(changes):
    model = torch.nn.Sequential(torch.nn.Dropout())
    vars(model).update(waiting=[], done=[], table=OrderedDict(), names={"a": 1}, number=1)
    kept = KeptCopies()
    for change, is_taken_back in changes:
        before = repr(vars(model))
        copies = kept.of_model(model)
        change(model)
        if is_taken_back:
            copies.put_back()
            assert repr(vars(model)) == before


@pytest.mark.parametrize(
    "hold", [lambda large: large[:4], lambda large: SimpleNamespace(cache=large), torch.Tensor.numpy]
)
def test_kept_copies_do_not_hold_on_to_much_memory(hold):
    model = torch.nn.Identity()
    large = torch.empty(2**22)
    model.scratch, memory = hold(large), StorageWeakRef(large.untyped_storage())
    kept = KeptCopies()
    kept.of_model(model).summary()
    model.scratch = large = None
    assert memory.expired()


def test_a_tensor_that_torch_func_leaves_in_the_model_can_be_watched():
    model = torch.nn.Identity()
    torch.func.grad(lambda x: setattr(model, "last", x.detach()) or x.sum())(torch.ones(2))
    copies = KeptCopies().of_model(model)
    assert copies.tensors[0] is model.last and copies.summary() == copies.summary()


def test_a_scheduler_that_runs_out_under_fit_loses_no_step(tmp_path):
    def fit(run_dir, rates):
        job = plain.job(scheduler=lambda optimizer: LambdaLR(optimizer, lambda count: rates[count]))
        toys.trainer(run_dir, scheduler_interval="step", **job).fit()

    rates = [1 / count for count in range(1, 12)]
    with pytest.raises(IndexError):
        fit(tmp_path / "a", rates[:6])
    assert saved_steps(tmp_path / "a") == [6]
    with pytest.raises(lockstep.InputError, match="schedule"):
        fit(tmp_path / "a", [1.0] * 11)
    for name in "ab":
        fit(tmp_path / name, rates)
    assert toys.outcome(tmp_path / "a") == toys.outcome(tmp_path / "b")


@pytest.mark.parametrize(
    "change",
    [
        lambda trainer: trainer.model[0].weight.data.mul_(0.999),
        lambda trainer: setattr(trainer.model[0].weight, "data", trainer.model[0].weight.data * 0.999),
        lambda trainer: trainer.model[0].weight.detach().neg_(),
        lambda trainer: trainer.model[0].weight.data.neg_(),
        lambda trainer: setattr(trainer.model[1].bias, "data", trainer.model[1].bias.data[:-1]),
        lambda trainer: trainer.model[1].num_batches_tracked.add_(1),
        lambda trainer: trainer.optimizer.state[trainer.model[0].weight]["exp_avg"].mul_(0.5),
    ],
    ids=["through data", "assigned", "negated", "negated through data", "shortened", "a counter", "momentum"],
)
def test_a_body_that_has_changed_a_tensor_before_it_fails_is_not_saved(tmp_path, capsys, change):
    trainer = toys.trainer(tmp_path, checkpoint_every=2)
    with pytest.raises(Typo):
        for progress in trainer.steps():
            if progress.step == 3:
                change(trainer)
                raise Typo
    assert saved_steps(tmp_path) == [2] and "Step 3 is not saved" in capsys.readouterr().out


def test_an_optimizer_s_own_error_is_raised_and_its_half_update_is_not_saved(tmp_path):
    class Fragile(torch.optim.Optimizer):
        calls = 0

        def step(self, closure=None):
            Fragile.calls += 1
            self.param_groups[0]["params"][0].data.mul_(0.5)
            return None.sign() if Fragile.calls >= fails_at else None

    def optimizers(model):
        return [Fragile(model[0].parameters(), {"lr": 0.1}), toys.plain_sgd(model[2])]

    for fails_at in (1, 3):
        Fragile.calls = 0
        with pytest.raises(AttributeError, match="no attribute 'sign'"):
            toys.trainer(tmp_path / str(fails_at), **plain.job(optimizer=optimizers)).fit()
        assert saved_steps(tmp_path / str(fails_at)) == []


@pytest.mark.parametrize(
    "error", [FileNotFoundError("data/torch_features/1.pt"), RuntimeError("out of resource: shared memory")]
)
def test_an_error_that_only_sounds_like_a_known_one_gets_no_advice(tmp_path, error):
    def step(model, batch):
        raise error

    with pytest.raises(type(error)) as raised:
        toys.trainer(tmp_path, step=step, workers=1).fit()
    assert not hasattr(raised.value, "__notes__")


def test_a_break_saves_at_once_even_if_a_progress_bar_holds_the_loop(tmp_path):
    from tqdm import tqdm

    bar = tqdm(toys.trainer(tmp_path, **plain.job()).steps(), file=sys.stdout)
    for progress in bar:
        if progress.step == 3:
            break
    assert (saved_steps(tmp_path), lockstep.Run(tmp_path).summary["status"]) == ([3], "stopped")


def test_steps_can_be_taken_a_few_at_a_time_and_a_new_trainer_takes_over_from_a_half_read_loop(tmp_path):
    steps = toys.trainer(tmp_path / "a", **plain.job()).steps()
    taken = [*itertools.islice(steps, 2), *itertools.islice(steps, 2), next(steps)]
    assert [progress.step for progress in taken] == [1, 2, 3, 4, 5]
    for name in "ab":
        toys.fit(tmp_path / name, **plain.job())
    assert toys.outcome(tmp_path / "a")["weights_sha256"] == toys.outcome(tmp_path / "b")["weights_sha256"]

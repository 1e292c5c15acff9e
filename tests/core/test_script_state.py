"""State that a script or a model changes by itself: it is exact, or the job is refused."""

import copy
import os
import signal
from functools import partial

import pytest
import torch
from support import toys
from support.ranks import on_ranks
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler as schedulers

import lockstep


def run_with(body, folder, stop=None, **options):
    trainer = toys.trainer(folder, **options)
    for progress in trainer.steps():
        body(trainer, progress)
        if progress.step == stop:
            break


def test_what_the_body_froze_stays_frozen_after_a_resume(tmp_path):
    def body(trainer, progress):
        if progress.step == 2:
            trainer.model[1].requires_grad_(False).eval()

    run_with(body, tmp_path / "a")
    run_with(body, tmp_path / "b", stop=5)
    lockstep.launch(lambda: run_with(body, tmp_path / "b"), nproc=3)
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")
    assert lockstep.Run(tmp_path / "b").weights("last")["1.num_batches_tracked"] == 2


def test_the_body_may_prune_by_assigning_a_buffer(tmp_path):
    def model():
        network = toys.network()
        prune.identity(network[5], "weight")
        return network

    def body(trainer, progress):
        if progress.step == 4:
            prune.l1_unstructured(trainer.model[5], "weight", 0.5)

    run_with(body, tmp_path / "a", model=model)
    lockstep.launch(lambda: run_with(body, tmp_path / "b", stop=6, model=model), nproc=3)
    run_with(body, tmp_path / "b", model=model)
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")
    assert sorted(lockstep.Run(tmp_path / "a").weights("last")["5.weight_mask"].flatten()) == [0] * 96 + [1] * 96


@pytest.mark.parametrize("at", [0, 3])
@pytest.mark.parametrize(
    "change", [lambda model: prune.identity(model[5], "weight"), lambda model: model.add_module("5", nn.Linear(64, 3))]
)
def test_parameters_that_a_resume_could_not_rebuild_are_refused(tmp_path, change, at):
    trainer = toys.trainer(tmp_path, checkpoint_every=2)
    with pytest.raises(lockstep.InputError, match=r"parameter 5\.\w+ has been added, replaced"):
        if at == 0:
            change(trainer.model)
        for progress in trainer.steps():
            if progress.step == at:
                change(trainer.model)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-00000002"] * bool(at)


class FrozenNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval().requires_grad_(False)
        return self


def test_a_model_s_own_train_method_holds_from_the_first_step(tmp_path):
    toys.fit(tmp_path, model=lambda: FrozenNorm(*toys.network()), steps=3)
    saved = lockstep.Run(tmp_path).weights()
    assert saved["1.num_batches_tracked"] == 0 and saved["1.weight"].eq(1).all()


class Taught(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.teacher = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1), requires_grad=False)

    def teach(self):
        self.teacher.data.lerp_(self.w.data, 0.5)


def rising(**options):
    """A job in which `w` rises by its batch's mean in each step."""
    data = lockstep.Tensors(torch.ones(6))
    job = {"model": Taught, "optimizer": toys.plain_sgd, "step": lambda model, batch: {"loss": -model.w * batch[0]}}
    return job | {"train": data, "val": data, "steps": 3} | options


def test_a_teacher_that_the_step_moves_is_refused_although_it_starts_equal_to_its_student(tmp_path):
    job = rising(step=lambda model, batch: model.teach() or {"loss": -model.w * batch[0]}, val=None)
    with pytest.raises(lockstep.InputError, match="The step changes the parameter teacher"):
        toys.trainer(tmp_path, **job).fit()


@pytest.mark.parametrize("killed_between_renames", [False, True])
def test_the_body_s_last_work_is_saved_after_a_signal_in_the_last_validation(tmp_path, killed_between_renames):
    def step(model, batch, step_number):
        if step_number == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return {"loss": -model.w * batch[0]}

    def body(trainer, progress):
        trainer.model.teach()

    with pytest.raises(SystemExit):
        run_with(body, tmp_path, **rising(step=step))
    if killed_between_renames:
        (tmp_path / "checkpoints/step-00000003").rename(tmp_path / "checkpoints/step-00000003.replaced")
    run_with(body, tmp_path, **rising())
    assert lockstep.Run(tmp_path).weights("last")["teacher"].item() == pytest.approx(1 / 8 + 2 / 4 + 3 / 2)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-00000003"]


def test_a_state_dict_may_leave_out_frozen_weights(tmp_path):
    class Adapted(Taught):
        def state_dict(self, **options):
            return {"w": super().state_dict(**options)["w"]}

    for steps in (1, 3):
        toys.fit(tmp_path, 2, **rising(model=Adapted, steps=steps))
    assert lockstep.Run(tmp_path).weights("last") == {"w": pytest.approx(3)}


class Delayed(torch.optim.Optimizer):
    """Applies the gradient of the step before."""

    def step(self, closure=None):
        weight = self.param_groups[0]["params"][0]
        weight.data -= self.state[weight].get("before", 0)
        self.state[weight]["before"] = weight.grad


def test_an_optimizer_may_keep_a_gradient(tmp_path):
    job = {"step": lambda model, batch, step_number: {"loss": -model.w * batch[0] * 10**step_number}}
    toys.fit(tmp_path, **rising(optimizer=lambda model: Delayed([model.w], {}), **job))
    assert lockstep.Run(tmp_path).weights("last")["w"].item() == pytest.approx(1 + 10)


@pytest.mark.parametrize("change", ["indices", "tensors", "in place"])
def test_a_dataset_of_tensors_may_change_at_an_epoch_s_end(tmp_path, change):
    data = torch.utils.data.Subset(lockstep.Tensors(torch.arange(1.0, 4)), [0] * 6)

    def body(trainer, progress):
        if change == "indices":
            data.indices = [progress.step % 3] * 6
        elif change == "tensors":
            data.dataset.tensors = (data.dataset.tensors[0] + 1,)
        else:
            data.dataset.tensors[0].add_(1)

    run_with(body, tmp_path, **rising(train=data, val=data))
    assert lockstep.Run(tmp_path).summary["metrics"]["val"]["loss"] == pytest.approx(-(1 + 2 + 3) * 3)


@pytest.mark.parametrize("case", ["dataset", "own train", "kept gradient"])
def test_these_keep_their_bits_on_three_ranks_and_across_a_resume(tmp_path, case):
    def main(folder, stop=None):
        pictures = toys.Pictures(24)
        data = torch.utils.data.Subset(lockstep.Tensors(pictures.images[..., :6, :6], pictures.labels), range(12))
        options = {
            "own train": {"model": lambda: FrozenNorm(*toys.network())},
            "kept gradient": {"optimizer": lambda model: Delayed([model[5].bias], {})},
        }
        trainer = toys.trainer(folder, train=data, steps=7, **options.get(case, {}))

        def choose():
            if case == "dataset":
                data.indices = range(epoch := trainer.step // 2, epoch + 12)

        choose()
        for progress in trainer.steps():
            if progress.epoch_end:
                choose()
            if progress.step == stop:
                trainer.stop()

    main(tmp_path / "a")
    lockstep.launch(partial(main, tmp_path / "b", stop=3), nproc=3)
    lockstep.launch(partial(main, tmp_path / "b"), nproc=3)
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")


def test_a_dataset_that_grows_is_refused(tmp_path):
    data = [(torch.ones(1),)] * 6
    with pytest.raises(lockstep.InputError, match="had 6 samples and now has 7"):
        run_with(lambda *_: data.append(data[0]), tmp_path, **rising(train=data))


def test_a_lazy_module_with_only_buffers_is_refused_by_name(tmp_path):
    with pytest.raises(lockstep.InputError, match="LazyBatchNorm1d with no size yet"):
        toys.trainer(tmp_path, model=lambda: nn.Sequential(nn.Linear(2, 2), nn.LazyBatchNorm1d(affine=False)))


class Curriculum(torch.utils.data.Dataset):
    level = 1.0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.level


@pytest.mark.parametrize("workers", [0, 2])
def test_workers_see_what_the_body_did_to_the_dataset_at_an_epoch_s_end(tmp_path, workers):
    data = Curriculum()

    def body(trainer, progress):
        data.level += progress.epoch_end

    job = {"model": toys.Scalar, "optimizer": toys.plain_sgd, "step": lambda model, x: {"loss": -model.w * x}}
    run_with(body, tmp_path, train=data, val=None, steps=5, workers=workers, **job)
    assert lockstep.Run(tmp_path).weights()["w"].item() == pytest.approx(1 + 1 + 2 + 2 + 3)


def test_a_parameter_that_a_later_step_changes_stops_the_run_before_it_is_saved(tmp_path, capfd):
    def step(model, batch, step_number):
        if step_number == 2:
            model.teacher.data += batch[0].sum()
        return {"loss": -model.w * batch[0]}

    job = rising(step=step, train=lockstep.Tensors(torch.arange(6.0)), val=None, checkpoint_every=2, steps=6)
    with pytest.raises(SystemExit):
        toys.fit(tmp_path, 3, **job)
    assert "teacher now differs between the ranks" in capfd.readouterr().err
    assert [path.name for path in lockstep.Run(tmp_path).checkpoints()] == ["step-00000002"]


class Buffered(nn.Module):
    def __init__(self, value, persistent=True, change=lambda model, x: None):
        super().__init__()
        self.network, self.change = toys.network(), change
        self.register_buffer("held", value, persistent=persistent)

    def forward(self, x):
        self.change(self, x)
        return self.network(x)


def grow(model, x):
    model.held = torch.zeros(len(model.held) + 1)


@pytest.mark.parametrize(
    "arguments",
    [
        (torch.zeros(()), False, lambda model, x: model.held.lerp_(x.mean(), 0.1)),
        (None, True, lambda model, x: setattr(model, "held", x.mean())),
        (torch.zeros(1), False, grow),
        (torch.eye(2).to_sparse(), False),
        (torch.arange(4.0).expand(3, 4),),
    ],
)
def test_unusual_buffers_resume_without_a_warning(tmp_path, capsys, arguments):
    for steps in (2, 4):
        summary = toys.fit(tmp_path, model=lambda: Buffered(*copy.deepcopy(arguments)), steps=steps)
    assert summary["step"] == 4 and "Warning" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.eye(2).to_sparse(),), "held is sparse"),
        ((torch.zeros(2, dtype=torch.complex128),), "held is complex128"),
        ((torch.zeros(0), True, lambda model, x: model.held.resize_(3)), "changed its shape"),
    ],
)
def test_a_buffer_that_cannot_be_kept_is_refused_by_name(tmp_path, arguments, message):
    with pytest.raises(lockstep.InputError, match=message):
        toys.trainer(tmp_path / "run", model=lambda: Buffered(*arguments)).fit()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("rank", [0, 2])
def test_a_break_from_a_held_loop_stops_all_ranks_when_that_one_evaluates(tmp_path, rank):
    def main():
        trainer = toys.trainer(tmp_path, hang_timeout=60)
        bar = trainer.steps()
        for progress in bar:
            if (progress.step, trainer.rank) == (5, rank):
                break
        return trainer.evaluate()

    results, summary = on_ranks(main, 3), lockstep.Run(tmp_path).summary
    assert (summary["status"], summary["step"], results) == ("stopped", 5, [summary["metrics"]["val"]] * 3)


def test_a_break_from_a_held_loop_stops_all_ranks_when_that_one_fits_another_trainer(tmp_path):
    def main():
        first, second = (toys.trainer(tmp_path / name, hang_timeout=60, steps=4) for name in "ab")
        bar = first.steps()
        for progress in bar:
            if progress.step == 2 and first.is_leader:
                break
        second.fit()

    lockstep.launch(main, nproc=2)
    assert [lockstep.Run(tmp_path / name).summary["step"] for name in "ab"] == [2, 4]


def test_a_signal_with_a_break_ends_the_job_as_a_signal_does(tmp_path, capfd):
    def body(trainer, progress):
        os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit) as ended:
        lockstep.launch(lambda: run_with(body, tmp_path, stop=1), nproc=2)
    assert ended.value.code == 143 and "error" not in capfd.readouterr().err
    assert lockstep.Run(tmp_path).summary["status"] == "stopped"


def test_evaluating_on_the_leader_alone_saves_and_says_so(tmp_path, capfd):
    def body(trainer, progress):
        if progress.step == 5 and trainer.is_leader:
            trainer.evaluate()

    with pytest.raises(SystemExit):
        lockstep.launch(lambda: run_with(body, tmp_path), nproc=2)
    assert "has called evaluate or predict without the others" in capfd.readouterr().out
    assert [path.name for path in lockstep.Run(tmp_path).checkpoints()] == ["step-00000005"]


def test_a_held_loop_gives_way_to_the_next_and_rows_logged_between_loops_stay(tmp_path):
    trainer = toys.trainer(tmp_path, steps=6)
    bar = trainer.steps()
    next(bar)
    for stop in (2, 4):
        for progress in trainer.steps():
            if progress.step == stop:
                break
        trainer.log(score=stop, split="test")
    trainer.fit()
    trainer.log(score=6, split="test")
    assert trainer.fit()["metrics"]["test"] == {"score": 6}
    assert [row["score"] for row in lockstep.Run(tmp_path).metrics() if row["split"] == "test"] == [2, 4, 6]


@pytest.mark.parametrize("launches", [["ab"], ["a", "b"]])
def test_a_signal_in_a_run_s_last_step_stops_the_next_run(tmp_path, launches):
    def step(model, batch, step_number):
        if step_number == 2 and model.training:
            os.kill(os.getpid(), signal.SIGTERM)
        return toys.classify(model, batch)

    def main(names):
        for name in names:
            toys.trainer(tmp_path / name, step=step, steps=3, val=None).fit()

    with pytest.raises(SystemExit) as ended:
        for names in launches:
            lockstep.launch(partial(main, names), nproc=2)
    summaries = [lockstep.Run(tmp_path / name).summary for name in "ab"]
    assert ended.value.code == 143
    assert [(summary["status"], summary["step"]) for summary in summaries] == [("finished", 3), ("stopped", 1)]


def test_a_second_trainer_does_not_change_the_first_one_s_threads(tmp_path):
    def main():
        seen = set()
        first = toys.trainer(tmp_path / "a", step=lambda *a: seen.add(torch.get_num_threads()) or toys.classify(*a))
        toys.trainer(tmp_path / "b", threads=2)
        first.evaluate()
        torch.set_num_threads(2)
        first.fit()
        return seen

    assert lockstep.launch(main, nproc=2) == {1}


def test_a_trainer_that_only_evaluates_takes_init_from_and_does_not_pass_off_its_own_weights_as_a_run_s(tmp_path):
    trained = toys.fit(tmp_path / "run")["metrics"]["val"]
    val = toys.Pictures(23, seed=1)
    assert toys.trainer(tmp_path / "none", train=None, init_from=tmp_path / "run").evaluate(val) == trained
    assert toys.trainer(tmp_path / "run", train=None).evaluate(val, weights="last") == trained
    with pytest.raises(lockstep.InputError, match="pass weights='last'"):
        toys.trainer(tmp_path / "run", train=None).evaluate(val)

    def loaded():
        model = toys.network()
        model.load_state_dict(lockstep.Run(tmp_path / "run").weights("last"))
        return model

    assert toys.trainer(tmp_path / "run", train=None, model=loaded).evaluate(val) == trained


class Falling(schedulers.LRScheduler):
    def __init__(self, optimizer, length):
        self._length = length
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (1 - self.last_epoch / self._length) for rate in self.base_lrs]


@pytest.mark.parametrize(
    "make", [Falling, lambda optimizer, length: schedulers.LambdaLR(optimizer, lambda at: 0.1 ** (at >= length - 2))]
)
def test_a_length_that_a_schedule_hides_is_found(tmp_path, make):
    def fit(steps):
        toys.trainer(tmp_path, steps=steps, scheduler=lambda o: make(o, steps), scheduler_interval="step").fit()

    fit(13)
    with pytest.raises(lockstep.InputError, match="schedule depends on it"):
        fit(17)


class Narrow(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.late = (nn.Parameter(torch.full((1,), 64, dtype=torch.bfloat16)) for _ in range(2))


def test_the_average_of_16_bit_weights_moves_and_takes_in_groups_that_are_added(tmp_path):
    def body(trainer, progress):
        if progress.step == 1:
            trainer.optimizer.add_param_group({"params": [trainer.model.late]})

    options = {"model": Narrow, "optimizer": lambda model: torch.optim.SGD([model.w], lr=1.0), "ema": 0.99, "val": None}
    options |= {"step": lambda m, b: {"loss": -(m.w + m.late) * b[0]}, "train": lockstep.Tensors(torch.ones(4))}
    for stop in (1, 10, None):
        run_with(body, tmp_path, stop, batch_size=4, steps=40, **options)

    def average(first_step):  # of a weight that rises by 1 a step, from that one on
        value = 64
        for step in range(first_step, 41):
            decay = min(0.99, max(0.5, (1 + step) / (10 + step)))
            value = decay * value + (1 - decay) * (65 + step - first_step)
        return value

    saved = lockstep.Run(tmp_path).weights("ema")
    assert [saved["w"].item(), saved["late"].item()] == pytest.approx([average(1), average(2)], abs=0.25)
    assert saved["w"].dtype == torch.bfloat16


def test_an_empty_micro_batch_need_not_call_the_model(tmp_path):
    def step(model, batch):
        return {"loss": lockstep.Weighted(model.w * batch[0], 2) if batch[0].any() else lockstep.Weighted(0.0, 0)}

    job = {"model": toys.Scalar, "optimizer": toys.plain_sgd, "step": step, "val": None, "shuffle": False}
    toys.fit(tmp_path, 3, train=lockstep.Tensors(torch.tensor([0.0, 0, 3, 5, 0, 0])), steps=1, **job)
    assert lockstep.Run(tmp_path).weights()["w"].item() == pytest.approx(-4)


def test_fresh_leaves_what_the_folder_held_before_the_run(tmp_path):
    run = tmp_path / "run"
    (run / "data").mkdir(parents=True)
    (run / "data/a.csv").touch()
    for attempt in range(3):
        (run / "samples").mkdir(exist_ok=True)
        toys.fit(run, steps=1, fresh=True)
        for name in ("notes.txt", "samples/last.txt"):
            (run / name).write_text(str(attempt))
    assert (run / "data/a.csv").exists() and not (tmp_path / "run.old-1/data").exists()
    for name in ("notes.txt", "samples/last.txt"):
        assert [(tmp_path / f"run.old-{number}" / name).read_text() for number in (1, 2)] == ["0", "1"]

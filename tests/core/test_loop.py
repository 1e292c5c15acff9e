"""What a script sees: steps(), stop(), break, evaluate, predict, log and its own state."""

import functools
import re
import signal
import types

import pytest
import torch
from PIL import Image
from support import toys
from support.ranks import on_ranks
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import lockstep


class Tally:
    def __init__(self):
        self.steps = []

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_steps_yields_once_a_step_with_the_loss_and_the_validation(tmp_path):
    seen = list(toys.trainer(tmp_path).steps())
    assert [(p.step, p.epoch) for p in seen] == [(step, 1 if step <= 16 else 2) for step in range(1, 21)]
    assert [(p.step, p.val["count"]) for p in seen if p.epoch_end or p.val] == [(16, 23)]
    assert [p.loss for p in seen] == pytest.approx(list(lockstep.Run(tmp_path).losses().values()))


@pytest.mark.parametrize(("rank", "how"), [(0, "break"), (2, "break"), (1, "stop")])
def test_one_rank_stops_all_at_that_step(tmp_path, rank, how):
    def main():
        trainer = toys.trainer(tmp_path)
        for progress in trainer.steps():
            if (progress.step, trainer.rank) == (5, rank):
                if how == "break":
                    break
                trainer.stop()
        return progress.step, trainer.evaluate()

    results, summary = on_ranks(main, 3), lockstep.Run(tmp_path).summary
    assert (summary["status"], summary["step"]) == ("stopped", 5)
    assert results == [(5, summary["metrics"]["val"])] * 3


def test_a_break_from_a_generator_that_is_kept_does_not_hang(tmp_path):
    kept = []

    def main():
        trainer = toys.trainer(tmp_path)
        kept.append(trainer.steps())
        for progress in kept[0]:
            if progress.step == 5 and trainer.rank == 1:
                break

    lockstep.launch(main, nproc=2)
    assert lockstep.Run(tmp_path).summary["step"] == 5


def test_a_loop_can_be_left_and_entered_again(tmp_path):
    trainer, handler = toys.trainer(tmp_path / "a"), signal.getsignal(signal.SIGINT)
    for progress in trainer.steps():
        if progress.step == 7:
            break
    assert signal.getsignal(signal.SIGINT) is handler
    trainer.fit()
    toys.fit(tmp_path / "b")
    assert toys.outcome(tmp_path / "a") == toys.outcome(tmp_path / "b")


def passing_through(items):
    for item in items:  # noqa: UP028 - as a progress bar does it
        yield item


@pytest.mark.parametrize("wrap", [iter, passing_through])
def test_an_exception_in_the_body_saves_no_half_done_state(tmp_path, wrap):
    def run(crash_at):
        tally = Tally()
        for progress in wrap(toys.trainer(tmp_path, state={"tally": tally}, checkpoint_every=5).steps()):
            if progress.step == crash_at:
                raise KeyError("mine")
            tally.steps.append(progress.step)
        return tally.steps

    with pytest.raises(KeyError, match="mine"):
        run(crash_at=13)
    assert lockstep.Run(tmp_path).summary["status"] == "failed"
    assert run(crash_at=None) == list(range(1, 21))


def test_a_break_while_an_older_exception_is_handled_is_still_a_break(tmp_path):
    try:
        raise KeyError
    except KeyError:
        for _ in passing_through(toys.trainer(tmp_path).steps()):
            break
    assert lockstep.Run(tmp_path).summary["status"] == "stopped"


def test_random_draws_and_evaluation_in_the_body_change_no_bit(tmp_path):
    def main(folder):
        trainer, draws = toys.trainer(folder), []
        for _ in trainer.steps():
            trainer.evaluate(toys.Pictures(5))
            draws.append(torch.rand(1).item())
        return draws

    draws = on_ranks(lambda: main(tmp_path / "a"), 3)
    assert draws[0] == draws[2] == main(tmp_path / "b")
    assert len(set(draws[0])) == 20
    toys.fit(tmp_path / "c")
    assert toys.outcome(tmp_path / "a") == toys.outcome(tmp_path / "c")


def test_parameters_can_be_frozen_in_the_body(tmp_path):
    trainer = toys.trainer(tmp_path)
    for progress in trainer.steps():
        if progress.step == 3:
            frozen, moving = trainer.model[0].requires_grad_(False).weight.clone(), trainer.model[5].weight.clone()
    assert torch.equal(trainer.model[0].weight, frozen)
    assert not torch.equal(trainer.model[5].weight, moving)


def test_a_part_left_in_eval_mode_stays_so(tmp_path):
    def build():
        model = toys.network()
        model[1].eval()
        return model

    toys.fit(tmp_path, model=build)
    assert lockstep.Run(tmp_path).weights("last")["1.running_var"].tolist() == [1, 1, 1, 1]


def test_early_stopping_and_the_best_weights_follow_the_chosen_metric(tmp_path):
    def step(model, batch):
        return {"loss": -model.w * batch[0], "score": -(model.w - 3).abs()}  # w is the step's number

    data = lockstep.Tensors(torch.ones(6))
    job = {"model": toys.Scalar, "optimizer": toys.plain_sgd, "step": step, "train": data, "val": data}
    for nproc in (2, 1):  # the second launch has nothing left to do
        summary = toys.fit(tmp_path, nproc, best_metric="score", best_mode="max", patience=2, **job)
        assert (summary["status"], summary["step"], summary["best"]["step"]) == ("finished", 5, 3)
    trainer = toys.trainer(tmp_path, best_metric="score", best_mode="max", **job)
    scores = [trainer.evaluate(weights=which)["score"] for which in ("best", "last")]
    assert scores == pytest.approx([0, -2], abs=1e-6)
    assert lockstep.Run(tmp_path).weights("best")["w"].item() == pytest.approx(3)


@pytest.mark.parametrize(("nproc", "strategy"), [(1, "exact"), (3, "exact"), (3, "fsdp")])
def test_predict_returns_outputs_in_dataset_order_on_every_rank(nproc, strategy):
    def function(model, batch):
        x = batch[0]
        return {
            "same": model(x[:, None])[:, 0],
            "pair": (x + 1, [f"n{v:.0f}" for v in x]),
            "array": x.numpy(),
            "ragged": x.repeat(int(x[0]) + 1, 1).T,
        }

    def identity():
        layer = nn.Linear(1, 1, bias=False)
        nn.init.ones_(layer.weight)
        return nn.Sequential(layer, nn.Dropout(0.9))

    def main():
        config = lockstep.Config(batch_size=2, strategy=strategy, device="cpu")
        return lockstep.Trainer(config, model=identity, step=toys.classify).predict(
            lockstep.Tensors(torch.arange(7.0)), function
        )

    for result in on_ranks(main, nproc):
        assert result["same"].tolist() == result["array"].tolist() == list(range(7))
        assert (result["pair"][0].tolist(), result["pair"][1]) == (list(range(1, 8)), [f"n{n}" for n in range(7)])
        assert [len(row) for row in result["ragged"]] == [1, 1, 3, 3, 5, 5, 7]


def test_a_script_s_own_output_appears_once_even_across_a_crash(tmp_path, capfd):
    def main(crash_at):
        trainer = toys.trainer(tmp_path, checkpoint_every=5, steps=12)
        for progress in trainer.steps():
            trainer.log(mine=torch.tensor(progress.step / 2))
            trainer.log_image("../grid", torch.full((3, 2, 4), 0.2))
            assert progress.step != crash_at
        trainer.log(trainer.evaluate(), split="test")
        trainer.print("[bold]done")

    with pytest.raises(SystemExit):
        lockstep.launch(lambda: main(9), nproc=2)
    lockstep.launch(lambda: main(None), nproc=2)
    run = lockstep.Run(tmp_path)
    assert [(row["step"], row["mine"]) for row in run.metrics() if "mine" in row] == [(n, n / 2) for n in range(1, 13)]
    assert run.summary["metrics"]["test"] == run.summary["metrics"]["val"]
    assert capfd.readouterr().out.count("[bold]done") == (tmp_path / "train.log").read_text().count("[bold]done") == 1
    picture = Image.open(next(tmp_path.glob("images/*/step-00000012.png")))
    assert (picture.size, picture.getpixel((0, 0))) == ((4, 2), (51, 51, 51))


def test_profile_writes_a_trace_and_a_table_and_changes_no_bit(tmp_path, capsys):
    assert toys.fit(tmp_path / "a", profile=True)["weights_sha256"] == toys.fit(tmp_path / "b")["weights_sha256"]
    shares = dict(re.findall(r"^  (\w+) .* ms +([\d.]+)%$", capsys.readouterr().out, re.MULTILINE))
    assert {"data", "compute", "communication", "update", "checkpoint"} <= shares.keys()
    assert sum(map(float, shares.values())) == pytest.approx(100, abs=0.5)
    trace = (tmp_path / "a" / "profile.json").read_text()
    assert "aten::convolution" in trace
    assert "Optimizer.step#AdamW.step" in trace


@pytest.mark.parametrize("how", ["pre-hook", "post-hook", "global hook", "class", "under scheduler", "over scheduler"])
def test_whatever_a_script_has_put_around_the_optimizers_step_is_called(tmp_path, request, how):
    calls = []

    def note(*arguments):
        calls.append(1)

    def noting(step):
        @functools.wraps(step)
        def wrapper(*arguments):
            note()
            return step(*arguments)

        return wrapper

    class Own(torch.optim.SGD):
        pass

    def optimizer(model):
        built = Own(model.parameters(), lr=0.01)
        if how == "pre-hook":
            built.register_step_pre_hook(note)
        elif how == "post-hook":
            built.register_step_post_hook(note)
        elif how == "global hook":
            request.addfinalizer(register_optimizer_step_post_hook(note).remove)
        elif how == "class":
            Own.step = noting(Own.step)
        elif how == "under scheduler":
            built.step = types.MethodType(noting(Own.step), built)
        return built

    def scheduler(optimizer):
        built = None if how == "class" else torch.optim.lr_scheduler.StepLR(optimizer, 2)
        if how == "over scheduler":
            optimizer.step = noting(optimizer.step)
        return built

    trainer = toys.trainer(tmp_path, optimizer=optimizer, scheduler=scheduler, steps=4)
    assert [len(calls) for _ in trainer.steps()] == [1, 2, 3, 4]


def test_such_an_op_in_evaluation_is_said_and_leaves_training_strict(tmp_path, capfd):
    def function(model, batch):
        return torch.zeros(len(batch[1])).put_(torch.tensor([0]), torch.ones(1))

    def main():
        total = toys.trainer(tmp_path, threads=2).predict(toys.Pictures(8), function).sum().item()
        return total, torch.is_deterministic_algorithms_warn_only_enabled()

    assert lockstep.launch(main, nproc=2) == (4, False)
    assert capfd.readouterr().out.count("Evaluation is outside the promise") == 1


def test_an_op_with_no_deterministic_kernel_is_said_in_one_line(tmp_path, capfd):
    def step(model, batch):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        return toys.classify(model, batch)

    assert toys.fit(tmp_path, 2, step=step, threads=2, steps=3)["status"] == "finished"
    assert capfd.readouterr().out.count("Outside the promise of equal bits: put_ has no deterministic kernel") == 1
    assert lockstep.Run(tmp_path).launches()[0]["outside_promise"] == ["put_ has no deterministic kernel"]


def test_a_row_that_is_logged_before_training_is_printed_and_then_kept(tmp_path, capsys):
    trainer = toys.trainer(tmp_path, steps=1)
    trainer.log(baseline=torch.tensor(0.25), split="test")
    assert capsys.readouterr().out == "test baseline 0.25\n"
    trainer.fit()
    assert lockstep.Run(tmp_path).metrics()[0] == {"step": 0, "split": "test", "baseline": 0.25}

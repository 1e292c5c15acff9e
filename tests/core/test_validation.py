"""Named validation sets, val_step and validate."""

import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import plain, toys, trackers
from support.ranks import on_ranks
from support.step_kinds import with_everything
from torch.optim.lr_scheduler import ReduceLROnPlateau

import lockstep
from lockstep import InputError, Tensors

ONES = Tensors(torch.ones(6))
RISING = {"model": toys.Scalar, "optimizer": toys.plain_sgd, "step": lambda m, b: {"loss": -m.w * b[0]}, "train": ONES}


def test_named_sets_share_one_row_and_the_first_picks_the_best(tmp_path):
    sets = {"in": Tensors(-torch.ones(5)), "ood": Tensors(torch.ones(3))}  # w is the step's number
    summary = toys.fit(tmp_path, 3, **RISING, val=sets, patience=2)
    assert summary["metrics"]["val"] == pytest.approx({"in/loss": 3, "in/count": 5, "ood/loss": -3, "ood/count": 3})
    assert (summary["reason"], summary["best"]["step"], summary["best"]["metric"]) == ("early stopping", 1, "in/loss")
    other = toys.trainer(tmp_path / "other", **RISING, val=sets, best_metric="ood/loss", steps=4)
    assert other.fit()["best"]["step"] == 4 and other.evaluate().keys() == summary["metrics"]["val"].keys()


@pytest.mark.parametrize(
    ("asked", "meant"), [("loss", "in/up/loss"), ("down/loss", "in/down/loss"), ("ood/loss", "ood/up/loss")]
)
def test_best_metric_may_leave_out_the_first_set_or_the_first_phase(tmp_path, asked, meant):
    phases = {name: lockstep.Phase(RISING["step"], toys.plain_sgd) for name in ("up", "down")}
    config = lockstep.Config(run_dir=tmp_path, steps=1, batch_size=6, best_metric=asked, trackers=())
    trainer = lockstep.Trainer(config, model=toys.Scalar, phases=phases, train=ONES, val={"in": ONES, "ood": ONES})
    assert trainer.fit()["best"]["metric"] == meant


def test_val_step_replaces_the_step_and_needs_no_loss(tmp_path, capsys):
    job = RISING | {"val": ONES, "val_step": lambda model, batch: {"distance": (model.w - 2).abs()}, "steps": 4}
    summary = toys.fit(tmp_path / "a", **job, best_metric="distance")
    assert summary["metrics"]["val"] == pytest.approx({"distance": 2, "count": 6}) and summary["best"]["step"] == 2
    assert toys.fit(tmp_path / "b", **job)["best"] is None
    assert capsys.readouterr().out.count("no best weights are kept") == 1


def auroc(trainer):
    scores = trainer.predict(plain.DATA, lambda model, batch: model(batch[0])[:, 0])
    return {"auroc": roc_auc_score(plain.Y > 0, scores), "draw": torch.rand(())}


def test_validate_sees_the_average_and_drives_the_best_weights_and_the_schedule(tmp_path):
    def plateau(optimizer):
        return ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0, threshold=10)

    job = plain.job(validate=auroc, best_metric="auroc", ema=0.5, scheduler=plateau, steps=14, checkpoint_every=3)
    summary = toys.fit(tmp_path / "a", **job)
    model = plain.network()
    model.load_state_dict(lockstep.Run(tmp_path / "a").weights("ema"))
    assert summary["metrics"]["val"]["auroc"] == roc_auc_score(plain.Y > 0, model(plain.X)[:, 0].detach())
    rows = lockstep.Run(tmp_path / "a").metrics()
    assert summary["best"]["value"] == max(row["auroc"] for row in rows if "auroc" in row)
    assert len({row["draw"] for row in rows if "draw" in row}) == 1
    assert [row["lr"] for row in rows if "lr" in row] == [0.1, 0.05, 0.025]

    plain.killed_after(8, lambda: toys.trainer(tmp_path / "b", **job), nproc=3)
    toys.fit(tmp_path / "b", 2, **job)
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")


def test_validate_may_ask_for_the_last_weights(tmp_path):
    def both(trainer):
        return {which: -trainer.evaluate(ONES, weights=which)["loss"] for which in ("last", "ema")}

    scores = toys.fit(tmp_path, **RISING, val=ONES, validate=both, ema=0.5, steps=2)["metrics"]["val"]
    assert scores == pytest.approx({"loss": -1.25, "count": 6, "last": 2, "ema": 1.25})


def test_validate_may_only_log_pictures(tmp_path):
    job = plain.job(validate=lambda trainer: trainer.log_image("noise", torch.rand(4, 4)))
    assert toys.fit(tmp_path, **job)["best"] is None
    first, second = (path.read_bytes() for path in tmp_path.glob("images/noise/*.png"))
    assert first == second


def test_a_tracker_gets_the_values_of_each_set_each_phase_and_validate(tmp_path):
    toys.fit(tmp_path, **with_everything("phases", precision="fp32", trackers=["tensorboard"]))
    series = trackers.without_timing(trackers.from_tensorboard(tmp_path))
    assert series == trackers.from_metrics_file(tmp_path, trackers.as_float32)
    assert {"val/a/critic/loss", "val/b/generator/loss", "val/spread", "train/critic/grad_norm"} <= series.keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validate": auroc, "best_metric": "auc"}, "best_metric is 'auc'.*Did you mean auroc"),
        ({"validate": auroc, "patience": 2}, "best_metric is 'loss'"),
        ({"validate": lambda trainer: 0.5}, "validate returned a float"),
        ({"validate": lambda trainer: {"each": torch.ones(3)}}, r"shape \(3,\)"),
        ({"validate": lambda trainer: {"loss": 1}, "val": plain.DATA}, "Rename it"),
        ({"validate": lambda: {}}, r"validate is called with \(trainer\)"),
        ({"val": {"in": plain.DATA}, "best_metric": "out/loss"}, "Did you mean in/loss"),
        ({"val": {"in": []}}, r"val\['in'\] dataset is empty"),
    ],
)
def test_bad_input(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        toys.trainer(tmp_path, **plain.job(**options)).fit()


def test_a_validate_that_differs_between_ranks_is_refused(tmp_path, capfd):
    with pytest.raises(SystemExit) as ended:
        on_ranks(lambda: toys.trainer(tmp_path, **plain.job(validate=lambda t: {"loss": t.rank // 2})).fit(), 3)
    assert ended.value.code == 2 and "0.0 on rank 0, but 1.0 on rank 2" in capfd.readouterr().err

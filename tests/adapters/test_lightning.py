"""`from_lightning`. The expected values are those of Lightning's own Trainer, on one device and the whole batch."""

import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from PIL import Image
from sklearn.metrics import f1_score
from support import plain, toys
from support.cli import lockstep_here, python, succeeded
from support.lightning_modules import (
    TRAIN,
    VAL,
    Busy,
    Data,
    Plain,
    Stream,
    X,
    Y,
    assert_as_lightning,
    last_values,
    ours,
    theirs,
    variant,
    with_everything,
)
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import BatchSampler, DataLoader

import lockstep
from lockstep import InputError


def fit(make, run_dir, nproc=1, data=None, **settings):
    return lockstep.launch(lambda: ours(make, run_dir, data, **settings).fit(), nproc)


@pytest.mark.parametrize(("nproc", "strategy"), [(4, "exact"), (2, "ddp")])
def test_a_module_with_hooks_metrics_lists_and_schedulers_trains_as_in_lightning(tmp_path, capfd, nproc, strategy):
    fit(Busy, tmp_path, nproc, clip_grad_norm=0.8, strategy=strategy)
    assert_as_lightning(tmp_path, theirs(Busy, gradient_clip_val=0.8))
    printed = capfd.readouterr().out
    assert [line for line in printed.splitlines() if "Warning" in line and "idle" not in line] == []
    assert "Every rank runs" not in printed
    assert lockstep.Run(tmp_path).info == {"hyper_parameters": {"lr": 0.1, "noisy": False}}


def test_sync_batchnorm_gives_what_lightning_gives_on_the_whole_batch(tmp_path):
    def make():
        module = Busy(noisy=True)
        module.net[2].p = module.teacher[2].p = 0.0  # dropout
        return module

    fit(make, tmp_path, sync_batchnorm=True, epochs=2)
    assert_as_lightning(tmp_path, theirs(make, max_epochs=2))


def test_a_step_that_is_not_finite_is_skipped_as_a_listed_one_is_and_its_hook_changes_nothing(tmp_path):
    class Spiking(Busy):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx)["loss"] / (self.global_step != 1)

    found = fit(Spiking, tmp_path / "found", on_nonfinite="skip", steps=6)
    listed = fit(Spiking, tmp_path / "listed", skip_steps=(2,), steps=6, checkpoint_every=1, keep_checkpoints=6)
    assert (found["weights_sha256"], found["metrics"]) == (listed["weights_sha256"], listed["metrics"])
    torch.testing.assert_close(*(lockstep.Run(tmp_path / "listed").weights(step=n) for n in (1, 2)), atol=0, rtol=0)


def test_a_hook_that_fails_at_an_epoch_s_end_loses_no_step(tmp_path):
    class Failing(Plain):
        def on_train_epoch_end(self):
            self.ends = [*getattr(self, "ends", []), self.global_step]
            self.log("ends", float(len(self.ends)))
            assert is_mended or self.current_epoch == 0

    is_mended = False
    with pytest.raises(AssertionError):
        ours(Failing, tmp_path / "a", None).fit()
    run = lockstep.Run(tmp_path / "a")
    assert run.checkpoints()[-1].name == f"step-{max(run.losses()):08}"
    is_mended = True
    assert fit(Failing, tmp_path / "a")["weights_sha256"] == fit(Failing, tmp_path / "b")["weights_sha256"]
    assert run.metrics() == lockstep.Run(tmp_path / "b").metrics()


def test_compile_takes_the_networks_and_does_not_start_again_for_each_step(tmp_path):
    graphs = []

    def main():
        with torch.compiler.set_stance(force_backend=lambda graph, inputs: graphs.append(graph) or graph.forward):
            return [len(graphs) for _ in ours(Busy, tmp_path, compile=True, epochs=1).steps()]

    first, _, third, _ = lockstep.launch(main, 2)
    assert first == third > 0
    assert_as_lightning(tmp_path, theirs(Busy, max_epochs=1))


def test_a_sharded_module_trains_as_in_lightning(tmp_path):
    module = variant(Busy, on_train_batch_end=Plain.on_train_batch_end, on_train_epoch_start=Plain.on_train_epoch_start)
    fit(module, tmp_path, 2, strategy="fsdp")
    assert_as_lightning(tmp_path, theirs(module))


def test_equal_bits_on_three_ranks_after_a_kill_in_the_middle_of_an_epoch(tmp_path):
    make = partial(with_everything, precision="fp16")
    make(tmp_path / "a").fit()
    plain.killed_after(8, lambda: make(tmp_path / "b"), nproc=3)
    history = lockstep.launch(lambda: (trainer := make(tmp_path / "b")).fit() and trainer.model.history, 2)
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")
    assert history == [[0, 4], [1, 8], [2, 12]]
    assert [launch["outside_promise"] for launch in lockstep.Run(tmp_path / "b").launches()] == [[], []]


@pytest.mark.usefixtures("forked_replays")
def test_a_run_is_verified_and_its_branch_has_its_bits(tmp_path, capfd):
    parent = lockstep.launch(lambda: with_everything(tmp_path / "a", keep_checkpoints=2).fit(), 3)
    branch = with_everything(tmp_path / "b", branch_from=f"{tmp_path / 'a'}@9").fit()
    assert branch["weights_sha256"] == parent["weights_sha256"]
    command = sys.executable, "-m", "support.lightning_modules", "other"
    succeeded(lockstep_here(capfd, "verify", tmp_path / "a", "--", *command))


def test_the_older_package_a_short_last_batch_and_a_modules_own_loaders(tmp_path):
    import pytorch_lightning

    class Older(pytorch_lightning.LightningModule):
        validation_step = Plain.validation_step

        def setup(self, stage):
            self.net = torch.nn.Linear(5, 2)

        def training_step(self, batch):
            return None if self.global_step == 2 else Plain.training_step(self, batch, 0)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            cycle = schedulers.OneCycleLR(optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}

        def train_dataloader(self):
            return DataLoader(TRAIN, 20)

        def val_dataloader(self):
            return DataLoader(VAL, 7)

    summary = fit(Older, tmp_path, 3, {}, batch_size=20, drop_last=False)
    assert_as_lightning(tmp_path, theirs(Older, {}, pytorch_lightning))
    assert summary["best"]["value"] == min(row.get("val_loss", 9) for row in lockstep.Run(tmp_path).metrics())


def test_a_data_module_with_a_collate_function_and_two_validation_loaders(tmp_path):
    (other := tmp_path / "other").mkdir()
    summary = fit(Plain, tmp_path / "run", 3, {"datamodule": Data(tmp_path)}, best_metric="val_loss")
    assert_as_lightning(tmp_path / "run", theirs(Plain, {"datamodule": Data(other)}))
    scores = summary["metrics"]["val"]
    assert (scores["val_loss"], scores["count/dataloader_idx_1"]) == (scores["val_loss/dataloader_idx_0"], 8)


ORDER = [number * 7 % 20 for number in range(24)]
THIRDS = [ORDER[start : start + 4] for start in range(0, 24, 4)]


@pytest.mark.parametrize(
    ("train", "whole"),
    [
        (DataLoader(TRAIN, 12, sampler=ORDER), None),
        (DataLoader(TRAIN, batch_sampler=THIRDS), DataLoader(TRAIN, 12, sampler=ORDER)),
        (DataLoader(Stream(TRAIN), 12), None),
    ],
    ids=["sampler", "batch_sampler", "iterable"],
)
def test_a_loaders_own_order_is_followed(tmp_path, train, whole):
    module = variant(Busy, configure_optimizers=Plain.configure_optimizers)
    val = DataLoader(Stream(VAL), 5)
    steps, nproc = (12, 2) if isinstance(train.dataset, Stream) else (6, 1)
    fit(module, tmp_path, nproc, {"train": train, "val": val}, steps=steps)
    assert_as_lightning(tmp_path, theirs(module, {"train": whole or train, "val": val}, max_steps=steps))


def test_hooks_come_in_lightnings_order_with_its_counters(tmp_path):
    def noting(name):
        def hook(self, *arguments, **options):
            counts = [own for own in arguments[:3] if isinstance(own, int)][:1]
            self.calls.append((name, self.global_step, self.current_epoch, self.training, *counts))
            return getattr(Plain, name)(self, *arguments, **options)

        return hook

    stages = ("fit", "train", "train_epoch", "train_batch", "validation", "validation_epoch", "validation_batch")
    names = [f"on_{stage}_{end}" for stage in stages for end in ("start", "end")]
    names += ["prepare_data", "setup", "configure_model", "configure_optimizers", "validation_step", "teardown"]

    def make():
        (module := variant(**{name: noting(name) for name in names})()).calls = []
        return module

    calls = lockstep.launch(lambda: (trainer := ours(make, tmp_path, eval_every=2)).fit() and trainer.model.calls, 1)
    assert calls == theirs(make, val_check_interval=2).lightning_module.calls


def test_a_metric_that_is_logged_on_each_step_has_its_value_on_the_whole_batch(tmp_path):
    fit(partial(variant(Busy, configure_optimizers=sgd), lr=0.0), tmp_path, 3, steps=4, log_every=1)
    guesses = plain.seeded(Busy).net(X).argmax(1)
    expected = [f1_score(Y[start : start + 12], guesses[start : start + 12]) for start in range(0, 48, 12)]
    rows = lockstep.Run(tmp_path).metrics()
    assert [row["train_f1"] for row in rows if "train_f1" in row] == pytest.approx(expected)
    assert last_values(tmp_path)["train_f1_epoch"] == pytest.approx(f1_score(Y[:48], guesses[:48]))


class Meter:
    total = 0.0


def add_to_a_number(self, batch):
    self.total += float(batch[0].sum())


def add_to_an_object(self, batch):
    self.meter.total += float(batch[0].sum())


def keep_the_first_two(self, batch):
    if len(self.rows) < 2:
        self.rows.append(batch[0].sum())


@pytest.mark.parametrize("keep", [add_to_a_number, add_to_an_object, keep_the_first_two])
def test_a_validation_that_keeps_its_own_state_runs_whole_on_every_rank(tmp_path, capfd, keep):
    class Counting(Plain):
        def on_validation_epoch_start(self):
            self.total, self.meter, self.rows = 0.0, Meter(), []

        def validation_step(self, batch, batch_idx):
            keep(self, batch)

        def on_validation_epoch_end(self):
            self.log("sum", self.total + self.meter.total + sum(self.rows))
            del self.meter

    fit(Counting, tmp_path, 2, epochs=1)
    assert_as_lightning(tmp_path, theirs(Counting, max_epochs=1))
    assert "Every rank runs all of validation" in capfd.readouterr().out


def sgd(module):
    return Plain.configure_optimizers(module)


def timm_cosine(module):
    from timm.scheduler import CosineLRScheduler

    return [optimizer := sgd(module)], [{"scheduler": CosineLRScheduler(optimizer, 3)}]


def plateau(optimizer):
    return schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=10)


FORMS = {
    "a list": lambda m: [sgd(m)],
    "two lists": lambda m: ([o := sgd(m)], [schedulers.StepLR(o, 1)]),
    "a list of dicts": lambda m: [{"optimizer": (o := sgd(m)), "lr_scheduler": schedulers.ExponentialLR(o, 0.5)}],
    "every second epoch": lambda m: ([o := sgd(m)], {"scheduler": schedulers.StepLR(o, 1), "frequency": 2}),
    "a training value": lambda m: {"optimizer": (o := sgd(m)), "lr_scheduler": plateau(o), "monitor": "train_loss"},
    "L-BFGS": lambda m: torch.optim.LBFGS(m.parameters(), lr=0.05, max_iter=2),
    "timm": timm_cosine,
}


@pytest.mark.parametrize("form", FORMS)
def test_the_forms_of_configure_optimizers(tmp_path, form):
    by_epoch = {"lr_scheduler_step": lambda self, scheduler, metric: scheduler.step(epoch=self.current_epoch)}
    module = variant(configure_optimizers=FORMS[form], **by_epoch if form == "timm" else {})
    ours(module, tmp_path, {"train": TRAIN}).fit()
    plain.assert_close(tmp_path, theirs(module, {"train": DataLoader(TRAIN, 12)}).lightning_module)


def test_a_scheduler_that_a_hook_steps_goes_on_after_a_resume(tmp_path):
    class Stepping(Plain):
        def configure_optimizers(self):
            self.cycle = schedulers.StepLR(optimizer := sgd(self), 3, 0.5)
            return optimizer

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.cycle.step()

    for steps in (5, 12):
        ours(Stepping, tmp_path, steps=steps).fit()
    plain.assert_close(tmp_path, theirs(Stepping).lightning_module)


def test_the_logger_should_stop_the_checkpoint_hooks_and_evaluate(tmp_path):
    class Drawing(Plain):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            if batch_idx == 1:
                self.logger.experiment.add_image("inputs", batch[0][None].sigmoid(), self.global_step)
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def on_train_epoch_end(self):
            self.logger.log_metrics({"rate": self.optimizers().optimizer.param_groups[0]["lr"]})
            self.trainer.should_stop = self.current_epoch == 1

        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = checkpoint["global_step"]

        def on_load_checkpoint(self, checkpoint):
            self.loaded = checkpoint["mine"]

    data = {"train": TRAIN, "val": {"in": VAL, "ood": TRAIN}}
    summary = fit(Drawing, tmp_path, 3, data)
    assert (summary["status"], summary["step"], last_values(tmp_path)["rate"]) == ("stopped", 8, 0.1)
    assert Image.open(tmp_path / "images/inputs/step-00000008.png").size == (5, 4)
    trainer = ours(Drawing, tmp_path, data)
    expected = F.cross_entropy(trainer.model.net(X[48:]), Y[48:]).item()
    assert trainer.model.loaded == 8 and summary["metrics"]["val"]["loss"] == pytest.approx(expected)
    assert trainer.evaluate(DataLoader(VAL, 9)) == pytest.approx({"loss": expected, "count": 23})
    assert trainer.evaluate(weights="best")["loss"] == summary["best"]["value"]


def doing(action, **members):
    def training_step(self, batch, batch_idx):
        action(self, batch)
        return Plain.training_step(self, batch, batch_idx)

    def setup(self, stage):
        self.total, self.rows, self.sum = 0.0, [], torchmetrics.SumMetric()

    return variant(training_step=training_step, setup=setup, **members)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Plain(), "a function that builds the module"),
        (plain.network, "returned a Sequential"),
        (variant(automatic_optimization=False), "manual optimization.*lockstep.Phase"),
        (variant(training_step=lambda self, batch, batch_idx, optimizer_idx: 0), "optimizer_idx.*phases="),
        (variant(training_step=lambda self, dataloader_iter: 0), "dataloader_iter"),
        (variant(training_step=lambda self, batch: {"total": 0}), 'a dict with a "loss"'),
        (variant(optimizer_step=lambda *arguments: 0), "overrides optimizer_step.*warm-up"),
        (variant(on_after_backward=lambda self: 0), "on_after_backward.*register_step_pre_hook"),
        (variant(configure_callbacks=lambda self: []), "configure_callbacks.*patience"),
        (variant(validation_epoch_end=lambda self, outputs: 0), "on_validation_epoch_end"),
        (variant(validation_step=Plain.__base__.validation_step), "no validation_step"),
        (variant(configure_optimizers=lambda m: [sgd(m), sgd(m)]), "2 optimizers.*phases="),
        (variant(configure_optimizers=lambda m: None), "Return an optimizer"),
        (variant(configure_optimizers=lambda m: {"optimizer": sgd(m), "scheduler": 0}), "Did you mean lr_scheduler"),
        (variant(configure_optimizers=lambda m: ([o := sgd(m)], [plateau(o)])), "no monitor"),
        (variant(setup=lambda self, stage: self.trainer.estimated_stepping_batches), "from configure_optimizers on"),
        (variant(on_train_batch_start=lambda self, batch, batch_idx: batch[0]), "the batch in on_train_batch_start"),
        (doing(lambda self, batch: self.trainer.checkpoint_callback), "self.trainer.checkpoint_callback"),
        (doing(lambda self, batch: self.logger.experiment.add_histogram), "add_histogram.*add_image"),
        (doing(lambda self, batch: self.all_gather(batch[0])), "all_gather.*batch_loss="),
        (doing(lambda self, batch: self.log("x", batch[0])), r"'x'\) got the shape \(4, 5\)"),
        (doing(lambda self, batch: self.log("x", 1, reduce_fx=torch.median)), "reduce_fx=median"),
        (doing(lambda self, batch: self.log("x", torchmetrics.SumMetric())), "Make it an attribute"),
        (doing(lambda self, batch: self.sum.compute()), "computes or resets self.sum"),
        (doing(keep_the_first_two), "reads and changes the list self.rows"),
        (doing(add_to_a_number, on_train_epoch_end=lambda self: self.total), "changes self.total and a hook reads it"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_and_leaves_no_folder(tmp_path, make, message):
    with pytest.raises(InputError, match=message):
        ours(make, tmp_path / "run").fit()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "There is no data"),
        ({"train": TRAIN, "datamodule": object()}, "Both datamodule and train"),
        ({"datamodule": Data}, "Give a LightningDataModule"),
        ({"train": {"a": DataLoader(TRAIN), "b": DataLoader(VAL)}}, "2 training loaders.*StackDataset"),
        ({"train": DataLoader(TRAIN, None)}, "batch_size=None.*micro_batch_size=1"),
        ({"train": DataLoader(TRAIN, batch_sampler=BatchSampler(range(48), 12, False))}, "would have 36 samples"),
        ({"train": TRAIN, "val": DataLoader(VAL, batch_sampler=THIRDS)}, "Give it a batch_size"),
        ({"train": TRAIN, "val": []}, "empty"),
    ],
)
def test_bad_data_is_refused(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        ours(Plain, tmp_path, data)


def test_lockstep_does_not_import_lightning(tmp_path):
    code = "import sys, lockstep; lockstep.from_lightning; print([m for m in sys.modules if m.startswith(NAMES)])"
    names = "NAMES = 'lightning', 'pytorch_lightning', 'torchmetrics'"
    assert succeeded(python("-c", f"{names}; {code}", cwd=tmp_path)).out.strip() == "[]"


@pytest.mark.parametrize("batch_size", [None, 12])
def test_a_loss_with_a_count_of_its_own_is_lightning_s(tmp_path, batch_size):
    def training_step(self, batch):
        loss = F.cross_entropy(self.net(batch[0]), batch[1], weight=torch.tensor([1.0, 5.0]))
        self.log("weighted", loss, on_step=False, on_epoch=True, batch_size=batch_size and len(batch[1]))
        return loss

    module = variant(training_step=training_step)
    ours(module, tmp_path).fit()
    expected = theirs(module)
    plain.assert_close(tmp_path, expected.lightning_module)
    assert last_values(tmp_path)["weighted"] == pytest.approx(float(expected.callback_metrics["weighted"]), abs=1e-5)


def test_a_loss_that_depends_on_the_cut_is_refused(tmp_path):
    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1], reduction="sum")

    with pytest.raises(lockstep.InputError, match="depends on how the batch is cut"):
        ours(variant(training_step=training_step), tmp_path).fit()


@pytest.mark.parametrize("batch_size", [lambda labels: None, len])
def test_a_refused_value_has_its_logged_name_and_advice_that_a_module_can_follow(tmp_path, batch_size):
    def logging_a_sum(**options):
        def training_step(self, batch):
            total = batch[1].sum().float()
            self.log("positives", total, on_step=False, on_epoch=True, batch_size=batch_size(batch[1]), **options)
            return F.cross_entropy(self.net(batch[0]), batch[1])

        return variant(training_step=training_step)

    with pytest.raises(lockstep.InputError, match="'positives' depends on how the batch is cut") as refusal:
        ours(logging_a_sum(), tmp_path).fit()
    assert "validate=" not in str(refusal.value) and 'reduce_fx="sum"' in str(refusal.value)

    advised = logging_a_sum(reduce_fx="sum")
    ours(advised, tmp_path).fit()
    assert last_values(tmp_path)["positives"] == float(theirs(advised).callback_metrics["positives"])


def test_a_mean_that_is_logged_with_a_batch_size_is_lightning_s(tmp_path):
    def training_step(self, batch):
        losses = F.cross_entropy(self.net(batch[0]), batch[1], reduction="none")
        tokens = 1 + 2 * batch[1]
        per_token = (losses * tokens).sum().item() / tokens.sum().item()
        self.log("per_token", per_token, on_step=False, on_epoch=True, batch_size=tokens.sum().item())
        self.log("per_example", losses.mean().item(), on_step=False, on_epoch=True, batch_size=len(losses))
        return losses.mean()

    module = variant(training_step=training_step)
    ours(module, tmp_path).fit()
    found, expected = last_values(tmp_path), theirs(module).callback_metrics
    for name in ("per_token", "per_example"):
        assert found[name] == pytest.approx(float(expected[name]), abs=1e-5)
    assert not any("(" in name for name in found)

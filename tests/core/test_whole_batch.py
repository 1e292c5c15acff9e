"""A step gives the whole batch's result, or it is refused. Expected values come from a plain loop."""

import collections
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import losses, plain, toys
from torch import nn

import lockstep
from lockstep.checks.split import grows
from lockstep.compute.denominators import Denominators, count_of

X = plain.X
# Some micro-batches of four have no label but 0, and some have no label 1.
Y = torch.tensor([0, 0, 0, 0, 1, 2, 2, 1, 0, 2, 0, 0, 1, 1, 2, 0] * 3)
DATA = lockstep.Tensors(X, Y)


def network():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))


def step_for(loss, **more):
    def step(model, batch):
        out = model(batch[0])
        return {"loss": loss(out, batch[1])} | {name: value(out, batch[1]) for name, value in more.items()}

    return step


def job(step, **options):
    return plain.job(model=network, step=step, train=DATA, steps=4) | options


def plain_loop(step, size=12, steps=4, parts=1):
    optimizer = plain.sgd(model := plain.seeded(network))
    for x, y in list(zip(X.split(size), Y.split(size), strict=True))[:steps]:
        model.zero_grad()
        for part in zip(x.chunk(parts), y.chunk(parts), strict=True):
            (step(model, part)["loss"].mean() / parts).backward()
        optimizer.step()
    return model


def refusal(run_dir, **options):
    with pytest.raises(lockstep.InputError) as refused:
        toys.trainer(run_dir / "run", **options).fit()
    assert not list(run_dir.iterdir())
    return str(refused.value)


@pytest.mark.parametrize("name", losses.OF_THE_WHOLE_BATCH)
def test_a_scalar_is_weighted_by_the_count_that_it_was_divided_by(tmp_path, capsys, name):
    step = step_for(losses.OF_THE_WHOLE_BATCH[name])
    scores = toys.trainer(tmp_path, **job(step, val=DATA, batch_size=20, steps=3)).fit()["metrics"]["val"]
    model = plain_loop(step, size=20)  # whose last batch is short
    plain.assert_close(tmp_path, model)
    assert scores["loss"] == pytest.approx(step(model, (X, Y))["loss"].item(), abs=2e-5)
    assert "Warning" not in capsys.readouterr().out


@pytest.mark.parametrize("name", losses.DEPENDING_ON_THE_CUT)
def test_a_loss_that_depends_on_the_cut_is_refused(tmp_path, name):
    message = refusal(tmp_path, **job(step_for(losses.DEPENDING_ON_THE_CUT[name])))
    assert all(word in message for word in ("'loss'", "Weighted", "batch_loss", "per_micro_batch"))


def test_each_way_that_the_refusal_gives_works(tmp_path):
    step = step_for(losses.dice)
    toys.trainer(tmp_path / "whole", **job(step, micro_batch_size=None, val=DATA)).fit()
    rows = {"step": lambda model, batch: (model(batch[0]), batch[1])}
    rows["batch_loss"] = lambda model, outputs: {"loss": losses.dice(*outputs)}
    toys.trainer(tmp_path / "batch_loss", **job(step) | rows).fit()
    toys.trainer(tmp_path / "each", **job(step, per_micro_batch=True, val=DATA)).fit()
    plain.assert_close(tmp_path / "whole", plain_loop(step))
    plain.assert_close(tmp_path / "batch_loss", plain_loop(step))
    plain.assert_close(tmp_path / "each", plain_loop(step, parts=3))


def test_per_micro_batch_does_not_reweight(tmp_path):
    step = step_for(losses.OF_THE_WHOLE_BATCH["class weights"])
    toys.trainer(tmp_path, **job(step, per_micro_batch=True)).fit()
    plain.assert_close(tmp_path, plain_loop(step, parts=3))


def test_where_every_example_counts_the_same_the_bits_are_those_of_a_mean_by_examples(tmp_path):
    def seven_tokens(out, y):
        return F.cross_entropy(out.repeat_interleave(7, 0), y.repeat_interleave(7))

    for name in ("counted", "by examples"):
        options = job(step_for(seven_tokens), per_micro_batch=name != "counted", batch_size=20, val=DATA)
        toys.trainer(tmp_path / name, **options).fit()
    assert toys.outcome(tmp_path / "counted") == toys.outcome(tmp_path / "by examples")


@pytest.mark.parametrize("strategy", ["exact", "fsdp", "ddp"])
def test_counts_hold_on_three_ranks_and_across_a_resume(tmp_path, strategy):
    step = step_for(losses.OF_THE_WHOLE_BATCH["smoothed, weighted and ignored"])
    options = job(step, val=DATA, strategy=strategy)
    toys.fit(tmp_path / "one", **options)
    toys.fit_until(2, tmp_path / "three", 3, **options)
    toys.fit(tmp_path / "three", 2, **options)
    plain.assert_close(tmp_path / "three", plain_loop(step), "last")
    assert strategy == "ddp" or toys.outcome(tmp_path / "three") == toys.outcome(tmp_path / "one")


def test_counts_are_found_in_a_compiled_step(tmp_path, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda step, **options: compile_(step, backend="eager", fullgraph=True))
    for name in ("ignored labels", "a clamped mask"):
        step = step_for(losses.OF_THE_WHOLE_BATCH[name])
        lockstep.launch(lambda: toys.trainer(tmp_path / name, **job(step, compile=True)).fit(), nproc=2)  # noqa: B023
        plain.assert_close(tmp_path / name, plain_loop(step))


def test_a_transformers_model_s_own_loss_is_the_whole_batch_s(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    def make():
        no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
        return GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout))

    def step(model, batch):
        return {"loss": model(batch[0], labels=batch[0].masked_fill(~batch[1], -100)).loss}

    ids = torch.arange(12 * 9).view(12, 9) % 19
    mask = torch.arange(9) < 2 + torch.arange(12)[:, None] % 7
    toys.trainer(tmp_path, **plain.job(model=make, step=step, train=lockstep.Tensors(ids, mask), steps=1)).fit()
    optimizer = plain.sgd(model := plain.seeded(make))
    plain.backward(model, (ids, mask), step)
    optimizer.step()
    plain.assert_close(tmp_path, model)


def test_scores_with_a_count_of_their_own_are_the_whole_set_s(tmp_path):
    scores = {
        "accuracy": lambda out, y: (out.argmax(1) == y)[y > 0].float().mean(),
        "recall": lambda out, y: ((out.argmax(1) == y) & (y == 1)).sum() / (y == 1).sum(),
        "number": lambda out, y: F.cross_entropy(out, losses.ignoring(y)).item(),
        "dice": losses.dice,
    }
    options = job(step_for(losses.each), val=DATA, val_step=step_for(losses.each, **scores))
    reported = toys.trainer(tmp_path, **options).fit()["metrics"]["val"]
    out = plain_loop(step_for(losses.each))(X).detach()
    assert {name: reported[name] for name in scores} == pytest.approx(
        {name: float(score(out, Y)) for name, score in scores.items()}, abs=1e-5
    )


def auroc(out, y):
    from torchmetrics.functional.classification import binary_auroc

    return binary_auroc(out.softmax(1)[:, 1].detach(), (y == 1).long())


@pytest.mark.filterwarnings("ignore:No .* samples in targets")
@pytest.mark.parametrize(
    "score", [auroc, lambda out, y: (out.argmax(1) != y).sum(), lambda out, y: out.max(), lambda out, y: out.std()]
)
@pytest.mark.parametrize("options", [{}, {"per_micro_batch": True}, {"micro_batch_size": None}], ids=str)
def test_a_score_that_depends_on_the_cut_is_refused(tmp_path, score, options):
    val_step = step_for(losses.each, score=score)
    message = refusal(tmp_path, **job(step_for(losses.each), val=DATA, val_step=val_step, **options))
    assert "'score'" in message and "validate=" in message


def test_evaluate_alone_is_checked_and_weighted_too(tmp_path):
    def evaluate(loss):
        return toys.trainer(tmp_path, **job(None, train=None, val_step=step_for(loss))).evaluate(DATA)["loss"]

    loss = losses.OF_THE_WHOLE_BATCH["ignored labels"]
    assert evaluate(loss) == pytest.approx(loss(plain.seeded(network)(X), Y).item())
    with pytest.raises(lockstep.InputError, match="depends on how the set is cut"):
        evaluate(losses.DEPENDING_ON_THE_CUT["a root"])


def test_a_score_that_is_0_for_an_untrained_model_is_refused_at_the_first_validation(tmp_path):
    def step(model, batch, step_number):
        out = model(batch[0])
        return {"loss": losses.each(out, batch[1]), "best": out.max() * (step_number > 0)}

    with pytest.raises(lockstep.InputError, match="'best' of val_step depends on how the set is cut"):
        toys.trainer(tmp_path, **job(step_for(losses.each), val=DATA, val_step=step)).fit()


def per_token(out, y):
    """A mean over each example's tokens, of which it has one more than its label says."""
    mask = torch.arange(3) <= y[:, None]
    return (out.square() * mask).sum(1) / mask.sum(1)


OF_EACH_EXAMPLE = {
    "a row's mean": lambda out, y: out.square().mean(1),
    "a mean of rows' means": lambda out, y: out.square().mean(1).mean(),
    "a mean of means over tokens": lambda out, y: per_token(out, y).mean(),
    "in bits": lambda out, y: (losses.each(out, y) / 784).mean(),
    "time first": lambda out, y: out.T.square().mean(0).mean(),
    "weighted rows": lambda out, y: (out.square().mean(1) * (y + 1)).sum() / (y + 1).sum(),
    "weighted means over tokens": lambda out, y: (per_token(out, y) * (y + 1)).sum() / (y + 1).sum(),
    "with a penalty": lambda out, y: (losses.each(out, y) + torch.arange(7.0).mean()).mean(),
    "a guard on the host": losses.OF_THE_WHOLE_BATCH["a count on the host"],
}


@pytest.mark.parametrize("name", OF_EACH_EXAMPLE)
def test_a_micro_batch_of_one_example_counts_as_one_example(tmp_path, name):
    step = step_for(OF_EACH_EXAMPLE[name], accuracy=lambda out, y: (out.argmax(1) == y).float().mean())
    batch = X[1:10], Y[1:10]  # micro-batches of 4, 4 and 1
    data = lockstep.Tensors(*batch)
    scores = toys.trainer(tmp_path, **job(step, train=data, val=data, steps=1)).fit()["metrics"]["val"]
    optimizer = plain.sgd(model := plain.seeded(network))
    plain.backward(model, batch, step)
    optimizer.step()
    plain.assert_close(tmp_path, model)
    assert scores["loss"] == pytest.approx(step(model, batch)["loss"].mean().item(), rel=1e-5)


def test_a_score_keeps_its_count_through_a_guard_and_python_s_arithmetic(tmp_path):
    def confidence(out, y):
        return out.softmax(1)[y == 1, 1].mean()

    scores = {
        "guarded": lambda out, y: confidence(out, y) if (y == 1).any() else 0.0,
        "an integer guard": lambda out, y: confidence(out, y) if (y == 1).any() else 0,
        "percent": lambda out, y: 100 * F.cross_entropy(out, losses.ignoring(y)).item() / 2,
    }
    reported = toys.trainer(tmp_path, **job(None, train=None, val_step=step_for(losses.each, **scores))).evaluate(DATA)
    out = plain.seeded(network)(X).detach()
    assert {name: reported[name] for name in scores} == pytest.approx(
        {name: float(score(out, Y)) for name, score in scores.items()}, rel=1e-5
    )


def test_a_count_that_only_a_trained_model_shows_is_used(tmp_path):
    def val_step(model, batch, step_number):
        out, y = model(batch[0]), batch[1]
        chosen = (y + 1) * (step_number > 0)
        return {"loss": losses.each(out, y), "precision": (out[:, 1].exp() * chosen).sum() / max(int(chosen.sum()), 1)}

    scores = toys.trainer(tmp_path, **job(MEAN, val=DATA, val_step=val_step)).fit()["metrics"]
    expected = val_step(plain_loop(MEAN), (X, Y), 1)["precision"].item()
    assert scores["val"]["precision"] == pytest.approx(expected, rel=1e-5)


def test_a_rare_label_s_count_is_found_behind_an_epsilon(tmp_path):
    x, y = X.repeat(9, 1), torch.zeros(9 * 48, dtype=torch.long)
    y[[0, 1, 5]] = 1
    step = step_for(lambda out, y: (losses.each(out, y) * y).sum() / (y.sum() + 1e-5))
    toys.trainer(tmp_path, **job(step, train=lockstep.Tensors(x, y), steps=1)).fit()
    optimizer = plain.sgd(model := plain.seeded(network))
    plain.backward(model, (x[:12], y[:12]), step)
    optimizer.step()
    plain.assert_close(tmp_path, model)


def repeating_a_class(samples):
    return torch.utils.data.default_collate([sample for sample in samples for _ in range(3 if sample[1] == 1 else 1)])


def test_a_mean_counts_the_samples_that_collate_adds(tmp_path):
    step = step_for(F.cross_entropy)
    toys.trainer(tmp_path, **job(step, collate=repeating_a_class)).fit()
    expected = plain_loop(lambda model, batch: step(model, repeating_a_class(list(zip(*batch, strict=True)))))
    plain.assert_close(tmp_path, expected)


def noisy(reduce):
    def step(model, batch):
        noise = torch.randn_like(batch[0]) * torch.rand(len(batch[0]), 1)
        return {"loss": reduce(F.dropout(model(batch[0] + noise), 0.3) - noise[:, :3])}

    return step


def with_gradient_penalty(model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return {"loss": (slope.norm(dim=1) - 1).square().mean()}


def mixing(samples):
    x, y = torch.utils.data.default_collate(samples)
    return (x + x.roll(1, 0)) / 2, y


def time_first(samples):
    return torch.stack([x.repeat(4, 1) * torch.arange(4.0)[:, None] for x, _ in samples], 1)


def in_a_namespace(collate):
    return lambda samples: SimpleNamespace(parts=collate(samples))


def on_the_namespace(step):
    return lambda model, batch: step(model, batch.parts)


def with_dropout():
    return nn.Sequential(nn.Dropout(0.3), network())


def sorting_by_label(model, batch):
    order = batch[1].argsort(stable=True)
    return {"loss": F.cross_entropy(model(batch[0][order]), batch[1][order])}


def counting_labels(samples):
    x, y = torch.utils.data.default_collate(samples)
    return x, y, int((y == 1).sum())


def divided_by_the_batch_s_count(model, batch):
    x, y, count = batch
    return {"loss": (losses.each(model(x), y) * (y == 1)).sum() / max(count, 1)}


def instance_norm_by_batch_norm(model, batch):
    """As AdaIN is usually written."""
    x = batch[0]
    normalised = F.batch_norm(x[None], torch.zeros(len(x)), torch.ones(len(x)), training=True)
    return {"loss": model(normalised[0]).square().mean()}


MEAN = step_for(F.cross_entropy)
ORDINARY = {
    "noise": {"step": noisy(lambda error: error.square().mean())},
    "noise from a fixed seed": {
        "step": step_for(
            lambda out, y: (
                (out + 1 - 0.2 * torch.randn(out.shape, generator=torch.Generator().manual_seed(1))).square().mean(1)
            )
        )
    },
    "noise with a sign": {"step": noisy(torch.mean)},
    "noise for some rows": {
        "step": step_for(lambda out, y: (out[y > 0] + torch.randn_like(out[y > 0])).square().mean())
    },
    "its own bf16": {"step": step_for(lambda out, y: out.bfloat16().square().mean())},
    "dropout on sorted examples": {"model": with_dropout, "step": sorting_by_label},
    "a count of labels in the batch": {"collate": counting_labels, "step": divided_by_the_batch_s_count},
    "instance norm by batch_norm": {"step": instance_norm_by_batch_norm},
    "a gradient penalty": {"step": with_gradient_penalty},
    "BatchNorm": {"model": lambda: nn.Sequential(nn.BatchNorm1d(5), network())},
    "a fixed size": {"step": step_for(lambda out, y: out.view(4, 3).square().mean())},
    "a timing": {"step": step_for(F.cross_entropy, seconds=lambda out, y: __import__("time").process_time())},
    "mixing in collate": {"collate": mixing},
    "mixing into an object": {"collate": in_a_namespace(mixing), "step": on_the_namespace(MEAN)},
    "mixing in a transform": {"train": lockstep.Tensors(X, Y, transform=lambda x, y: (x - x.mean(0), y))},
    "time first": {"collate": time_first, "step": lambda model, x: {"loss": model(x.cumsum(0)).square().mean()}},
    "a count in the batch": {
        "collate": lambda samples: (*torch.utils.data.default_collate(samples), len(samples)),
        "step": lambda model, batch: {"loss": losses.each(model(batch[0]), batch[1]).sum() / batch[2]},
    },
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_step_is_not_refused(tmp_path, capsys, name):
    assert toys.trainer(tmp_path, **job(MEAN, steps=1) | ORDINARY[name]).fit()["status"] == "finished"
    assert "Warning" not in capsys.readouterr().out


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


class WithoutDeterministicBackward(torch.autograd.Function):
    """As adaptive pooling is on a GPU. put_ has no deterministic kernel on a CPU either."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return torch.zeros_like(gradient).put_(torch.arange(gradient.numel()), gradient)


DICE = step_for(losses.dice)
TWO_COUNTS = losses.DEPENDING_ON_THE_CUT["terms with different counts"]
HIDDEN = {
    "a noisy sum": {"step": noisy(lambda error: error.square().sum())},
    "a noisy root": {"step": noisy(lambda error: error.square().mean().sqrt())},
    "a sum on micro-batches of one": {"step": step_for(lambda out, y: out.square().sum()), "micro_batch_size": 1},
    "two counts after dropout": {
        "model": with_dropout,
        "step": step_for(lambda out, y: F.cross_entropy(out, y) + (out[y > 0] + 1).square().mean()),
    },
    "two counts, one of them often 0": {
        "train": lockstep.Tensors(X, (torch.arange(48) % 8 == 3).long()),
        "step": step_for(TWO_COUNTS),
        "batch_size": 48,
        "micro_batch_size": 24,
    },
    "a sum that needs autocast": {
        "step": lambda model, batch: {"loss": model(batch[0].bfloat16()).float().square().sum()},
        "precision": "bf16",
    },
    "Dice with a kernel that is not deterministic": {
        "step": step_for(lambda out, y: losses.dice(WithoutDeterministicBackward.apply(out), y)),
        "threads": 2,
    },
    "Dice after BatchNorm": {"step": DICE, "model": lambda: nn.Sequential(nn.BatchNorm1d(5), network())},
    "Dice after mixing": {"step": DICE, "collate": mixing},
    "Dice on a stream": {"step": DICE, "train": Rows()},
    "Dice under ddp": {"step": DICE, "strategy": "ddp"},
    "Dice on an object": {
        "collate": in_a_namespace(torch.utils.data.default_collate),
        "step": on_the_namespace(DICE),
    },
    "Dice on lists": {
        "collate": lambda samples: collections.UserDict(x=[x for x, _ in samples], y=[int(y) for _, y in samples]),
        "step": lambda model, batch: DICE(model, (torch.stack(batch["x"]), torch.tensor(batch["y"]))),
    },
}


@pytest.mark.parametrize("name", HIDDEN)
def test_neither_noise_nor_the_batch_s_form_hides_a_dependence_on_the_cut(tmp_path, name):
    assert "'loss' depends on how the batch is cut" in refusal(tmp_path, **job(None) | HIDDEN[name])


@given(
    labels=st.lists(st.integers(-1, 2), min_size=1, max_size=9),
    weights=st.none() | st.lists(st.floats(0.25, 4), min_size=3, max_size=3),
    factor=st.floats(0.1, 10),
)
def test_a_cross_entropy_s_count_is_torch_s_own_denominator(labels, weights, factor):
    logits = torch.zeros(len(labels), 3, requires_grad=True)
    with Denominators():
        loss = F.cross_entropy(logits, torch.tensor(labels), weights and torch.tensor(weights), ignore_index=-1)
        scaled = (loss * factor).float().detach()
    assert float(count_of(scaled)) == pytest.approx(float(loss.grad_fn._saved_total_weight))


@pytest.mark.parametrize("ratio", [1, 4])
def test_noise_alone_is_never_taken_for_growth_and_does_not_hide_it(ratio):
    generator = torch.Generator().manual_seed(0)

    def verdict():
        wholes, pieces = [], []
        for _ in range(32):
            wholes.append(ratio * torch.randn(8, generator=generator).square().mean())
            pieces.append(torch.randn(8, generator=generator).square().mean())
            if (answer := grows(wholes, pieces, is_random=True)) is not None:
                return answer
        return False

    share = sum(verdict() for _ in range(100)) / 100
    assert share == 0 if ratio == 1 else share >= 0.8


def test_a_second_backward_pass_keeps_torch_s_error_and_gets_advice(tmp_path):
    def step(model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        return {"loss": loss}

    with pytest.raises(RuntimeError, match="backward through the graph a second time") as raised:
        toys.trainer(tmp_path, **job(step)).fit()
    assert "take any backward() out of the step" in "".join(raised.value.__notes__)

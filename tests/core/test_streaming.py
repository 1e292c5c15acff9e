"""Gradients that are summed, freed and sent during the backward pass give the bits of those that wait for its end."""

import os
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from core import test_pinned_bits
from support import plain, toys
from support.jobs import Job
from support.tape import TapeRecorder
from support.troubled import crash, sleep_for_ever
from torch import nn
from torch.utils.checkpoint import checkpoint

import lockstep
from lockstep.cluster import world
from lockstep.compute import cuda_graphs, graph_replay, metrics
from lockstep.errors import RunError
from lockstep.parallel.exact import buckets

WIDTH = 24


def make_small(monkeypatch):
    """Treat these models as large ones."""
    monkeypatch.setitem(buckets.LEAST_BYTES, "cpu", 1)


@pytest.fixture
def small_buckets(monkeypatch):
    make_small(monkeypatch)


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm, self.last, self.never = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 1), nn.Linear(WIDTH, WIDTH)
        self.narrow = nn.Parameter(torch.ones(WIDTH, WIDTH, dtype=torch.bfloat16))
        self.phase = nn.Parameter(torch.ones(WIDTH, dtype=torch.complex64))
        self.first = nn.Linear(5, WIDTH)  # registered last, so its bucket would hold up the others

    def block(self, number, x):
        return self.layers[number](x).tanh() + x @ self.narrow.float() / WIDTH

    def forward(self, x, middle):
        x = F.dropout(self.norm(self.first(x)), 0.1) * self.phase.abs()
        return self.last(self.block(0, middle(self, x)))[:, 0]


def through(middle):
    return lambda model, batch: {"loss": (model(batch[0], middle) - batch[1]) ** 2}


def in_order(model, x):
    return model.block(3, model.block(2, model.block(1, x)))


def routed(model, x):
    for number in torch.randint(4, (2,)).tolist():
        x = model.block(number, x)
    return x


def checkpointed(model, x, reentrant=True):
    """Sometimes, and around weights that are also used outside."""
    for number in torch.randint(3, (3,)).tolist():
        if torch.rand(()) < 0.3:
            x = checkpoint(model.block, number, x, use_reentrant=reentrant)
    return x


class Recomputed(torch.autograd.Function):
    """As reversible layers do, this calls backward inside the backward pass."""

    @staticmethod
    def forward(context, x, function):
        context.x, context.function = x.detach(), function
        return function(x)

    @staticmethod
    def backward(context, grad):
        with torch.enable_grad():
            context.function(context.x.requires_grad_()).backward(grad)
        return context.x.grad, None


def recomputed(model, x):
    return Recomputed.apply(Recomputed.apply(x, partial(model.block, 0)), partial(model.block, 1))


def hooked():
    def borrow(bias):  # it reads the gradient of another parameter, which came earlier
        bias.grad += model.last.weight.grad[0]

    model = Deep()
    model.first.bias.register_post_accumulate_grad_hook(borrow)
    return model


def clamped():
    def clamp(*arguments):  # the older way to be called once `.grad` is set
        weight.grad.clamp_(-0.01, 0.01)

    model = Deep()
    weight = model.layers[2].weight
    model.layers[1].weight.register_hook(torch.sign)
    model.leaf = torch.autograd.graph.get_gradient_edge(weight).node
    model.leaf.register_hook(clamp)
    return model


def once(action):
    """`action(model)` is called halfway through the backward pass of the third step's second micro-batch."""

    def step(model, batch, step_number):
        def middle(model, x):
            if step_number == 2 and batch[0][0, 0] == plain.X[4, 0]:
                x.register_hook(lambda grad: action(model))
            return in_order(model, x)

        return through(middle)(model, batch)

    return step


def refused(model):
    if not torch.are_deterministic_algorithms_enabled():  # as they are on a GPU; the retry finds them relaxed
        torch.use_deterministic_algorithms(True)
    torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))


class Twice(torch.optim.SGD):
    def step(self, closure):
        super().step()
        super().step(closure)


def phase(part):
    return lockstep.Phase(step=through(routed), optimizer=lambda model: plain.sgd(getattr(model, part)))


CASES = {
    "fp16, and hooks that come before ours": {"model": clamped, "step": through(in_order), "precision": "fp16"},
    "sync_batchnorm": {"step": through(in_order), "sync_batchnorm": True, "steps": 2},
    "idle ranks and a short batch": {"batch_size": 20, "micro_batch_size": 4, "drop_last": False, "steps": 4},
    "checkpoint and audit": {"step": through(partial(checkpointed, reentrant=False)), "audit_every": 2},
    "reentrant checkpoint": {"step": through(checkpointed)},
    "reversible": {"step": through(recomputed)},
    "post-accumulate hook": {"model": hooked, "step": through(in_order)},
    "refused op": {"step": once(refused), "micro_batch_size": 4},
    "phases": {"phases": {"a": phase("layers"), "b": phase("first")}},
    "closure": {"optimizer": lambda model: Twice(model.parameters(), 0.01)},
    "batch_loss": {
        "step": lambda model, batch: {"y": model(batch[0], routed)},
        "batch_loss": lambda model, rows: {"loss": (rows["y"].std() - model.never.bias.sum()) ** 2},
    },
}


def job(**options):
    usual = {
        "model": Deep,
        "step": through(routed),  # which leaves parameters unused
        "optimizer": lambda model: torch.optim.SGD(model.parameters(), 0.01),
    }
    return plain.job(**usual | {"steps": 3, "batch_size": 24, "micro_batch_size": 3} | options)


def fit_all(folder, hosts):
    def main():
        own = world.current()
        own.hosts, own.host = list(hosts), hosts[own.rank]
        return {name: toys.trainer(folder / name, **job(**CASES[name])).fit()["weights_sha256"] for name in CASES}

    return Job(lambda: torch.save(lockstep.launch(main, len(hosts)), folder / "hashes"), folder / "log")


def hashes(folder, hosts):
    folder.mkdir()
    running = fit_all(folder, hosts)
    assert running.wait() == 0, running.output
    assert running.output.count("Outside the promise") == running.output.count("put_ has no deterministic kernel") == 1
    return torch.load(folder / "hashes")


def test_every_kind_of_step_keeps_its_bits_on_three_ranks_and_two_nodes(tmp_path, monkeypatch):
    from_whole_gradients = hashes(tmp_path / "whole", "a")
    make_small(monkeypatch)
    monkeypatch.setattr(buckets, "_WANTED_BUCKETS", 12)
    assert hashes(tmp_path / "streamed", "aab") == from_whole_gradients


def test_the_pinned_bits(tmp_path, small_buckets):
    test_pinned_bits.test_a_whole_run(tmp_path, [(5, 1, 0), (9, 2, 0)])


def test_graphs_give_the_bits_of_eager_steps(tmp_path, monkeypatch):
    options = job(step=through(in_order), steps=6)
    expected = toys.fit(tmp_path / "eager", **options)["weights_sha256"]
    make_small(monkeypatch)
    monkeypatch.setattr(cuda_graphs, "recorder_for", lambda device, model, recorder=TapeRecorder(): recorder)  # noqa: B008
    monkeypatch.setattr(graph_replay.seeds, "host_state", tuple)
    monkeypatch.setattr(metrics, "is_host", lambda device: False)  # as on a GPU, no value is read in the step
    assert toys.fit(tmp_path / "graphs", **options)["weights_sha256"] == expected
    assert cuda_graphs.recorder_for(None, None).replays > 30
    assert toys.fit(tmp_path / "graphs on three", 3, **options)["weights_sha256"] == expected


def with_hook(action):
    """`action(model, step_number)` is called when all but the first layers have their gradients."""

    def step(model, batch, step_number):
        def middle(model, x):
            x.register_hook(lambda grad: action(model, step_number))
            return in_order(model, x)

        return through(middle)(model, batch)

    return step


def test_gradients_are_freed_and_summed_over_the_ranks_while_the_pass_runs(tmp_path, small_buckets):
    def main():
        seen, totals = [], []

        def look(model, step_number):
            if step_number == 2:
                assert all(layer.weight.grad is None for layer in model.layers)
                # The last update's `.grad` is a view of the sum. Only the other ranks can make these equal.
                for _ in range(3000):
                    if len(set(world.current().all_gather(tuple(totals[-1].flatten().tolist())))) == 1:
                        return seen.append(totals[-1].clone())

        trainer = toys.trainer(tmp_path, **job(step=with_hook(look), steps=3, batch_size=9))
        totals.extend(trainer.model.layers[3].weight.grad for _ in trainer.steps())
        assert torch.equal(seen[0], totals[-1]) and seen[0].any()
        assert "lockstep-exchange" not in [thread.name for thread in threading.enumerate()]

    lockstep.launch(main, 3)


def test_a_gradient_that_comes_too_late_is_an_error_whose_fix_works(tmp_path, small_buckets):
    def late(model):
        with torch.enable_grad():
            model.layers[3].weight.sum().backward()

    with pytest.raises(RunError, match="post-accumulate-grad hook"):
        toys.trainer(tmp_path / "a", **job(step=once(late), micro_batch_size=4)).fit()
    assert toys.fit(tmp_path / "b", **job(step=once(late), micro_batch_size=4, model=hooked))["status"] == "finished"


class Unreadable(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        if index == 45 and os.path.exists("broken"):  # the last rank's last micro-batch
            raise OSError("the disk is gone")
        return plain.X[index], plain.Y[index]


def test_a_rank_that_cannot_read_leaves_nobody_waiting_for_its_buckets(tmp_path, small_buckets):
    def fit(name, nproc):
        options = job(step=through(in_order), train=Unreadable(), batch_size=12, micro_batch_size=2, steps=5)
        return Job(lambda: toys.fit(name, nproc, **options), tmp_path / "log", cwd=tmp_path)

    assert fit("a", 1).wait() == 0
    (tmp_path / "broken").touch()
    failed = fit("b", 3)
    assert failed.wait() != 0 and "the disk is gone" in failed.output and "Step 3 is saved" in failed.output
    (tmp_path / "broken").unlink()
    assert fit("b", 1).wait() == 0 and toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")


@pytest.mark.parametrize(
    ("action", "message"),
    [(sleep_for_ever, "is behind, after step 2, at "), (crash, "ArithmeticError: rank one's own")],
)
def test_a_rank_that_fails_halfway_through_its_sends_is_the_one_named(tmp_path, small_buckets, action, message):
    step = with_hook(lambda model, number: action() if (number, world.current().rank) == (2, 1) else None)
    failed = Job(
        lambda: toys.fit(tmp_path / "run", 3, **job(step=step, batch_size=9, hang_timeout=3)), tmp_path / "log"
    )
    assert failed.wait() == 1 and message in failed.output and action.__name__ in failed.output
    assert lockstep.Run(tmp_path / "run").summary["error"]["rank"] == 1


def test_sends_that_a_caught_error_left_behind_do_not_reach_the_next_trainer(tmp_path, small_buckets):
    def failing(model, batch, step_number):
        if (step_number, world.current().rank) == (2, 0):
            crash()  # before it has sent anything
        return with_hook(lambda model, number: crash() if number == 2 else None)(model, batch, step_number)

    def main():
        with pytest.raises(ArithmeticError):
            toys.trainer(tmp_path / "failed", **job(step=failing, batch_size=6)).fit()
        return toys.trainer(tmp_path / "next", **job()).fit()["weights_sha256"]

    assert lockstep.launch(main, 2) == toys.fit(tmp_path / "alone", **job())["weights_sha256"]

"""Replayed steps against eager ones. Each test runs on a recorded tape on the CPU, and on CUDA graphs on a GPU."""

import contextlib
import os
import random
import subprocess
import sys
from types import SimpleNamespace

import null_cuda
import pytest
import torch
from null_cuda import stop_before_values
from support import toys
from support.tape import TapeRecorder
from torch import nn
from torch.optim import lr_scheduler as schedulers

import lockstep
from lockstep import compat
from lockstep.cluster import world
from lockstep.cluster.notices import Notices
from lockstep.compute import cuda_graphs, graph_replay, metrics
from lockstep.errors import RunError


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(cuda_graphs, "recorder_for", lambda device, model: TapeRecorder())
        monkeypatch.setattr(metrics, "is_host", lambda device: False)  # take the GPU's way through the update
        # On a GPU, random kernels draw from the device's generator. On the tape they draw from torch's CPU one.
        monkeypatch.setattr(graph_replay.seeds, "host_state", random.getstate)
    return request.param


@pytest.fixture
def replays(monkeypatch):
    """The name of each function that was replayed, once for each replay."""
    names, original = [], graph_replay.Replayer._replay

    def counting(self, *arguments):
        names.append(self._name)
        return original(self, *arguments)

    monkeypatch.setattr(graph_replay.Replayer, "_replay", counting)
    return names


def noisy(length=50):
    source = toys.Pictures(length)
    return lockstep.Tensors(
        source.images[..., :6, :6], source.labels, transform=lambda x, y: (x + torch.randn_like(x), y)
    )


def assert_graphs_change_nothing(tmp_path, **options):
    options = {"train": noisy(), "drop_last": False, "ema": 0.9, "clip_grad_norm": 1.0} | options
    toys.fit(tmp_path / "eager", graphs=False, **options)
    toys.fit(tmp_path / "graph", **options | {"steps": 11})
    toys.fit(tmp_path / "graph", **options)
    assert toys.outcome(tmp_path / "graph") == toys.outcome(tmp_path / "eager")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_replays_give_the_eager_bits_with_a_changing_learning_rate(tmp_path, device, replays, capsys, name, precision):
    assert_graphs_change_nothing(
        tmp_path,
        device=device,
        precision=precision,
        optimizer=lambda m: getattr(torch.optim, name)(
            m.parameters(), 0.01, **{"momentum": 0.9} if name == "SGD" else {}
        ),
        scheduler=lambda optimizer: schedulers.ExponentialLR(optimizer, 0.9),
        scheduler_interval="step",
    )
    assert "eagerly" not in capsys.readouterr().out
    assert replays.count("step") >= 50
    # Of 20 updates, five are eager: two in the first launch, whose first makes the optimizer's state, one in the
    # second, and two for short batches. Each launch adds a replay that checks its graph.
    assert replays.count("update") >= 20 - 5 + 2
    assert replays.count("validation step") >= 20


def test_each_parameter_group_keeps_its_own_changing_rate_in_a_replay(tmp_path, device):
    def optimizer(model):
        groups = [{"params": [model[0].w], "lr": 1.0}, {"params": [model[1].w], "lr": 16.0}]
        return torch.optim.SGD(groups, fused=True)

    toys.fit(
        tmp_path,
        device=device,
        steps=6,
        model=lambda: torch.nn.ModuleList([toys.Scalar(), toys.Scalar()]),
        optimizer=optimizer,
        scheduler=lambda optimizer: schedulers.ExponentialLR(optimizer, 0.5),
        scheduler_interval="step",
        step=lambda model, batch: {"loss": -(model[0].w + model[1].w) * batch[0]},
        train=lockstep.Tensors(torch.ones(64)),
        val=None,
    )
    if device == "cuda":
        stop_before_values()
    weights = lockstep.Run(tmp_path).weights("last")
    # Every gradient is -1, so each weight is the sum of its six rates.
    assert [weights["0.w"].item(), weights["1.w"].item()] == pytest.approx([63 / 32, 63 / 2])


def test_the_average_moves_by_a_weight_on_the_device_as_torch_s_lerp_does():
    kinds = [torch.float32, torch.float64, torch.complex64, torch.float32]
    averages = [torch.randn(3, 4, 5, 2, dtype=kind).to(memory_format=torch.channels_last) for kind in kinds]
    weights = [torch.randn_like(average) for average in averages]
    expected = [average.lerp(weight, 0.125) for average, weight in zip(averages, weights, strict=True)]
    untouched = [weight.clone() for weight in weights]
    compat.lerp_each_on_device(averages, weights, torch.tensor(0.125))
    torch.testing.assert_close((averages, weights), (expected, untouched))


def test_loader_fed_batches_are_replayed(tmp_path, device, replays):
    assert_graphs_change_nothing(tmp_path, device=device, train=toys.Pictures(), workers=1)
    assert replays.count("step") >= 50


def test_a_scheduler_that_changes_the_momentum_is_not_frozen(tmp_path, device):
    def one_cycle(optimizer):
        return schedulers.OneCycleLR(optimizer, 0.05, total_steps=20)

    assert_graphs_change_nothing(tmp_path, device=device, scheduler=one_cycle, scheduler_interval="step")


def test_the_step_number_is_live_in_a_graph(tmp_path, device, replays):
    def step(model, batch, step_number):
        return {"loss": toys.classify(model, batch)["loss"] / (1 + step_number)}

    assert_graphs_change_nothing(tmp_path, device=device, step=step)
    assert "step" in replays


def scaled_by(factor):
    return lambda model, batch: {"loss": toys.classify(model, batch)["loss"] * factor(batch)}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"step": scaled_by(lambda batch: 1 + 0 * batch[0].max().item())}, "it waits for the GPU"),
        ({"step": scaled_by(lambda batch: random.random())}, "it draws random numbers on the host"),
        ({"train": [(*sample, "name") for sample in toys.Pictures(50)]}, "its batch holds a str"),
    ],
)
def test_a_step_that_cannot_be_captured_runs_eagerly_and_says_why(tmp_path, device, replays, capsys, options, reason):
    assert_graphs_change_nothing(tmp_path, device=device, **options)
    assert capsys.readouterr().out.count(f"The step runs eagerly, not as a CUDA graph: {reason}") == 2  # once a launch
    assert "step" not in replays


@pytest.mark.gpu
def test_training_goes_on_after_a_capture_that_fails_halfway(tmp_path, capsys):
    def step(model, batch):
        if model.training and torch.cuda.is_current_stream_capturing():
            batch[0].sum().item()
        return toys.classify(model, batch)

    assert_graphs_change_nothing(tmp_path, device="cuda", step=step)
    assert capsys.readouterr().out.count("runs eagerly") == 2


def test_a_python_value_that_changes_later_is_an_error(tmp_path, device):
    weight = [1.0]
    null_cuda.stop_before_values()
    trainer = toys.trainer(tmp_path, device=device, graphs=True, train=noisy(), step=scaled_by(lambda _: weight[0]))
    with pytest.raises(RunError, match="no longer matches the eager run"):
        for progress in trainer.steps():
            weight[0] = 1.0 if progress.step < 4 else 0.5


def test_a_body_that_fails_after_a_graph_has_been_checked_loses_no_step(tmp_path, device):
    trainer = toys.trainer(tmp_path, device=device, graphs=True, train=noisy(48), batch_size=24, micro_batch_size=8)
    with pytest.raises(ZeroDivisionError):
        for progress in trainer.steps():
            _ = 1 / (2 - progress.step)
    assert [path.name for path in lockstep.Run(tmp_path).checkpoints()] == ["step-00000002"]


def test_a_python_value_that_only_the_buffers_depend_on_is_noticed_too(tmp_path, device):
    null_cuda.stop_before_values()
    trainer = toys.trainer(tmp_path, device=device, graphs=True, train=noisy(48), batch_size=8, micro_batch_size=8)
    with pytest.raises(RunError, match="no longer matches the eager run"):
        for progress in trainer.steps():
            trainer.model[1].momentum = 0.1 if progress.step < 3 else 0.5


def test_a_graph_is_recorded_only_if_an_eager_run_still_fits_beside_it():
    assert cuda_graphs.fits(free=80, need=30, pooled=0, more=10)
    assert not cuda_graphs.fits(free=80, need=45, pooled=0, more=0)
    assert cuda_graphs.fits(free=50, need=30, pooled=30, more=10)  # a second shape shares the pool
    assert not cuda_graphs.fits(free=50, need=0, pooled=30, more=20)  # the update's copies, and the step's next check


@pytest.fixture
def crowded(monkeypatch):
    """Graphs always fit, and never leave room for anything else."""

    def has_room(replayer, graph, on_host):
        replayer._owner.crowds_gpu |= replayer.runs_training_step
        return True

    monkeypatch.setattr(graph_replay.Replayer, "_has_room", has_room)


def test_graphs_that_keep_making_room_give_the_eager_bits(tmp_path, device, replays, crowded):
    """An epoch ends with a short micro-batch, for which they make room in the middle of a step."""

    def counting():  # a whole number in a buffer takes the value that the step's first micro-batch gives it
        model = toys.network()
        model.register_buffer("drawn", torch.zeros((), dtype=torch.long))
        return model

    def step(model, batch):
        model.drawn.add_(torch.randint_like(model.drawn, 1000))
        return toys.classify(model, batch)

    data = lockstep.Tensors(torch.randn(23, 1, 6, 6), torch.arange(23) % 3)
    job = {"model": counting, "step": step, "train": data, "device": device, "drop_last": False}
    job |= {"eval_every": 7, "checkpoint_every": 11, "audit_every": 15}
    toys.fit(tmp_path / "eager", graphs=False, **job)
    toys.fit(tmp_path / "crowded", graphs=True, **job)
    assert "step" in replays
    assert toys.outcome(tmp_path / "crowded") == toys.outcome(tmp_path / "eager")


@pytest.mark.parametrize("work", ["eval_every", "audit_every", "checkpoint_every"])
def test_a_graph_that_is_out_of_date_is_found_before_it_makes_room(tmp_path, device, crowded, monkeypatch, work):
    weight = [1.0]
    end_step = graph_replay.Graphs.end_step

    def change_after_third_step(graphs):
        end_step(graphs)
        weight[0] = 1.0 if graphs._steps < 3 else 0.5

    monkeypatch.setattr(graph_replay.Graphs, "end_step", change_after_third_step)
    monkeypatch.setattr(graph_replay, "CHECK_SHARE", 1e-30)
    null_cuda.stop_before_values()
    job = {"train": noisy(), "step": scaled_by(lambda _: weight[0]), work: 5}
    with pytest.raises(RunError, match="no longer matches the eager run"):
        toys.trainer(tmp_path, device=device, graphs=True, **job).fit()


@pytest.mark.gpu
def test_a_step_that_takes_most_of_the_memory_is_replayed_to_the_end(tmp_path, capsys):
    torch.cuda.empty_cache()
    size = int(0.6 * torch.cuda.mem_get_info()[0])

    def step(model, batch):
        torch.empty(size, dtype=torch.uint8, device="cuda")
        return toys.classify(model, batch)

    assert toys.fit(tmp_path, device="cuda", train=noisy(), step=step, val=None, graphs=True)["status"] == "finished"
    assert "runs eagerly" not in capsys.readouterr().out


def replayer_on(recorder):
    graphs = graph_replay.Graphs(recorder, torch.device("cpu"), Notices(world.current()))
    graphs.may_record = True
    return graph_replay.Replayer("step", graphs), graphs.notices


def doubled(replayer, function):
    """Six calls, with a check after the third."""
    results = []
    for number in range(6):
        results.append(replayer.run(function, torch.tensor(number), seed=0).item())
        if number == 2:
            replayer.check(now=True)
    return results


@pytest.mark.parametrize(("seconds", "pause"), [(0.001, 1), (0.5, 100)])
def test_later_checks_take_half_a_percent_of_the_time_and_come_at_most_once_a_second(monkeypatch, seconds, pause):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(graph_replay, "time", clock)

    def double(x):  # only an eager run calls it
        clock.now += seconds
        return x * 2

    def is_checked_after(waited):
        replayer.run(double, torch.tensor(1), seed=0)
        clock.now = before = clock.now + waited
        replayer.check()
        return clock.now > before

    replayer, _ = replayer_on(TapeRecorder())
    doubled(replayer, double)
    assert [is_checked_after(0.4 * pause) for _ in range(6)] == [False, False, True] * 2


def test_running_out_of_memory_in_a_later_check_only_ends_the_replays():
    calls = []

    def double(x):
        calls.append(x)
        if len(calls) == 4:  # after the eager call, the rehearsal and the recording
            raise torch.OutOfMemoryError
        return x * 2

    replayer, notices = replayer_on(TapeRecorder())
    assert doubled(replayer, double) == [0, 2, 4, 6, 8, 10]
    said = notices.collect()
    assert len(said) == 1 and "no room" in said[0] and not replayer.active


def test_a_kernel_that_is_not_deterministic_leaves_the_promise_and_is_no_error():
    class Drifting(TapeRecorder):
        def record(self, function):
            outputs, again = super().record(function)
            return outputs, lambda: (again(), outputs.add_(self.replays * (self.replays > 3)))

    replayer, notices = replayer_on(Drifting())
    assert doubled(replayer, lambda x: x * 2) == [0, 2, 4, 6, 8, 10]
    assert len(notices.collect()) == 2
    assert notices.outside_promise == ["the step has a kernel that gives other bits each time"]


def test_a_check_goes_on_past_a_tensor_left_in_the_graphs_memory_and_does_not_harm_it():
    cache = []

    class Lending(TapeRecorder):
        can_lend = True
        lending = staticmethod(contextlib.nullcontext)

        is_first_pool = True

        def leftovers(self):
            return cache if self.is_first_pool else []

        def release(self):
            self.is_first_pool = False

        def record(self, function):
            outputs, again = super().record(function)
            return outputs, lambda: (again(), [tensor.zero_() for tensor in self.leftovers()])

    factors = {1: 2, 2: 2}

    def scale(x):
        if factors[2] != 2 and not cache:
            cache.append(torch.ones(3))
        return x * factors[len(x)]

    replayer, _ = replayer_on(Lending())
    for size in (2, 1) * 3:
        replayer.run(scale, torch.ones(size), seed=0)
    replayer.graphs = dict(sorted(replayer.graphs.items(), key=lambda item: len(item[1].inputs)))
    factors[2] = 3  # only the graph that is checked second is out of date
    with pytest.raises(RunError, match="no longer matches the eager run"):
        replayer.check(now=True)
    assert replayer.run(scale, torch.ones(1), seed=0).item() == 2
    assert cache[0].tolist() == [1, 1, 1]


def test_a_check_finds_one_other_bit_in_the_state_that_a_graph_leaves(device, monkeypatch):
    recorder = cuda_graphs.recorder_for(torch.device(device, 0), nn.Module())
    monkeypatch.setattr(recorder, "copies_to_host", lambda size: True)
    graphs = graph_replay.Graphs(recorder, torch.device(device, 0), Notices(world.current()))
    graphs.may_record = True
    replayer = graph_replay.Replayer("step", graphs)
    state = torch.zeros(600_000, device=device)  # it comes back from the host in three pieces
    last = [0.0]

    def count(x):
        state[:-1].add_(x)
        state[-1:].fill_(last[0])

    for _ in range(4):
        replayer.run(count, torch.ones(1, device=device), seed=0, state=lambda: [state])
    replayer.check(now=True)
    replayer.run(count, torch.ones(1, device=device), seed=0, state=lambda: [state])
    try:
        assert replayer.graphs
        if device == "cuda":
            stop_before_values()
        last[0] = -0.0
        with pytest.raises(RunError, match="no longer matches the eager run"):
            replayer.check(now=True)
        assert state[:-1].unique().tolist() == [5] and not state[-1].signbit()
    finally:
        graphs.drop()


def assign_weights(trainer):
    for parameter in trainer.model.parameters():
        parameter.data = parameter.data.clamp(-0.1, 0.1)


def replace_momentum(trainer):
    for state in trainer.optimizer.state.values():
        state["momentum_buffer"] = torch.zeros_like(state["momentum_buffer"])


@pytest.mark.parametrize("change", [assign_weights, replace_momentum])
def test_no_graph_reads_memory_that_the_body_has_left(tmp_path, device, replays, change):
    def train(graphs):
        options = {"optimizer": lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9), "steps": 8}
        trainer = toys.trainer(tmp_path / str(graphs), device=device, train=noisy(), graphs=graphs, **options)
        for progress in trainer.steps():
            if progress.step == 4:
                change(trainer)
                replays.clear()

    train(graphs=False)
    train(graphs=True)
    assert {"step", "update"} <= set(replays)
    assert toys.outcome(tmp_path / "True") == toys.outcome(tmp_path / "False")


def test_a_graph_is_dropped_before_its_replay_once_a_weight_has_moved(null_gpu, tmp_path):
    def main():
        trainer = toys.trainer(tmp_path, device="cuda", train=noisy(), graphs=True, steps=5, val=None)
        replayed = []
        for progress in trainer.steps():
            replayed.append(null_cuda.counters().replays)
            if progress.step == 4:
                assign_weights(trainer)
        return replayed

    *_, third, fourth, fifth = null_gpu.call(main).value
    assert third < fourth == fifth


def test_a_step_that_assigns_a_weight_is_not_recorded():
    weight = nn.Parameter(torch.ones(3))
    notices = Notices(world.current())
    graphs = graph_replay.Graphs(recorder := TapeRecorder(), torch.device("cpu"), notices, [weight])
    replayer = graph_replay.Replayer("step", graphs)

    def clamp(x):
        weight.data = weight.data.clamp(max=1)
        return x * weight.detach()

    for _ in range(3):
        graphs.may_record = True
        assert replayer.run(clamp, torch.ones(3), seed=0).tolist() == [1, 1, 1]
    assert recorder.recorded == 0


def test_checking_the_graphs_leaves_the_bodys_random_numbers_alone(tmp_path, device, monkeypatch):
    check = graph_replay.Replayer.check
    monkeypatch.setattr(graph_replay.Replayer, "check", lambda self, now=False: check(self, now=True))

    def draws(graphs):
        trainer = toys.trainer(tmp_path / str(graphs), device=device, train=noisy(), graphs=graphs, steps=5, val=None)
        return [random.random() for _ in trainer.steps()]

    assert draws(graphs=True) == draws(graphs=False)


def test_steps_does_not_use_graphs_unless_asked(tmp_path, device, replays):
    assert len(list(toys.trainer(tmp_path, device=device, train=noisy()).steps())) == 20
    assert replays == []


def test_only_so_many_shapes_are_recorded():
    replayer, notices = replayer_on(recorder := TapeRecorder())
    for size in [*range(graph_replay.MAX_GRAPHS + 9, 0, -1)] * 3:
        x = torch.randn(size)
        assert torch.equal(replayer.run(lambda x: x * 2, x, seed=0), x + x)
    assert (recorder.recorded, len(notices.collect())) == (graph_replay.MAX_GRAPHS, 1)


@pytest.mark.parametrize(("flatten", "fits"), [(torch.Tensor.reshape, True), (torch.Tensor.view, False)])
def test_channels_last_is_used_unless_the_step_cannot_take_it_and_its_trial_leaves_no_trace(
    null_gpu, tmp_path, flatten, fits
):
    def step(model, batch):
        model.calls = getattr(model, "calls", 0) + 1
        return {"loss": flatten(model(batch[0]), len(batch[0]), -1).mean(1)}

    def build():
        images = lockstep.Tensors(torch.zeros(48, 3, 5, 5))
        job = {"model": lambda: nn.Sequential(nn.Conv2d(3, 4, 3)), "step": step, "train": images, "val": None}
        model = toys.trainer(tmp_path, device="cuda", **job).model
        weight = model[0].weight
        return weight.is_contiguous(memory_format=torch.channels_last), weight.grad, hasattr(model, "calls")

    assert null_gpu.call(build).value == (fits, None, False)


NCCL_RANK = """
import os, sys
os.environ["NCCL_HOSTID"] = "host" + os.environ["RANK"]
from support import toys
toys.fit(sys.argv[1], None, device="cuda", backend="nccl", precision="bf16")
"""


@pytest.mark.gpu
def test_three_nccl_ranks_and_three_gloo_ranks_give_the_bits_of_one(tmp_path):
    (tmp_path / "rank.py").write_text(NCCL_RANK)
    environment = os.environ | {
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]
    subprocess.run([*torchrun, tmp_path / "rank.py", tmp_path / "nccl"], env=environment, check=True, timeout=300)
    toys.fit(tmp_path / "gloo", 3, device="cuda", backend="gloo", precision="bf16")
    toys.fit(tmp_path / "one", device="cuda", precision="bf16")
    assert toys.outcome(tmp_path / "nccl") == toys.outcome(tmp_path / "gloo") == toys.outcome(tmp_path / "one")

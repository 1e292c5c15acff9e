"""Whatever fits without graphs fits with them, and common models are captured. On the null runtime."""

import itertools
import warnings

import null_cuda
import pytest
import torch
import torch.nn.functional as F
from support import toys
from support.counting import counted_steps
from torch import nn

import lockstep
from lockstep.adapted_trainer import AdaptedTrainer
from lockstep.cluster import processes
from lockstep.compute import cuda_graphs, graph_replay
from lockstep.job.adapter import Adapter
from lockstep.parallel.exact import room

MIB = 2**20
EAGER = "runs eagerly, not as a CUDA graph"


def fit(null_gpu, run_dir, memory_mb=80_000, **options):
    data = lockstep.Tensors(torch.ones(64, 1, 6, 6), torch.zeros(64, dtype=torch.long))
    job = {"device": "cuda", "train": data, "val": data, "steps": 6, "eval_every": 3} | options
    outcome = null_gpu.call(lambda: toys.trainer(run_dir, **job).fit(), memory_mb=memory_mb)
    assert outcome.value["status"] == "finished"
    return outcome


def with_activations(mib, check=lambda loss: None):
    """A step that holds so much memory until its backward pass."""

    def step(model, batch):
        loss = toys.classify(model, batch)["loss"]
        loss = loss + (loss[0] * torch.ones(mib(batch) * MIB // 8, device="cuda")).sum()
        check(loss)
        return {"loss": loss}

    return step


@pytest.mark.parametrize(("memory_mb", "is_on_host"), [(750, True), (1000, False)])
def test_partial_sums_that_the_gpu_has_no_room_for_lie_on_the_host(null_gpu, tmp_path, memory_mb, is_on_host):
    """The weights have 128 MiB. With Adam a plain loop holds 4 such, and the sum of 8 micro-batches 2 more."""

    def model():
        return nn.Sequential(nn.Flatten(), nn.Linear(36, 1024), *(nn.Linear(1024, 1024) for _ in range(32)))

    job = {"model": model, "optimizer": lambda model: torch.optim.Adam(model.parameters()), "steps": 3}
    output = fit(null_gpu, tmp_path, memory_mb, batch_size=16, micro_batch_size=2, **job).output
    assert ("some lie in the host's memory" in output) == is_on_host


def test_three_nccl_ranks_exchange_partial_sums_that_lie_on_the_host(null_gpu, tmp_path):
    def main():
        room.belongs_on_host = lambda *sizes: True
        return toys.fit(tmp_path, 3, device="cuda", steps=3, batch_size=24, micro_batch_size=2, val=None)

    outcome = null_gpu.call(main, gpus=3)
    assert outcome.value["status"] == "finished" and "some lie in the host's memory" in outcome.output
    assert outcome.nccl and not null_cuda.unpaired(outcome.nccl)


@pytest.mark.gpu
def test_partial_sums_on_the_host_give_the_same_bits(tmp_path, monkeypatch):
    job = {"device": "cuda", "steps": 4, "batch_size": 16, "micro_batch_size": 2, "val": None}
    toys.fit(tmp_path / "on the GPU", **job)
    monkeypatch.setattr(room, "belongs_on_host", lambda *sizes: True)
    toys.fit(tmp_path / "on the host", **job)
    assert toys.outcome(tmp_path / "on the host") == toys.outcome(tmp_path / "on the GPU")


def test_a_step_that_waits_for_the_gpu_and_fills_most_of_it(null_gpu, tmp_path):
    step = with_activations(lambda batch: 1300, lambda loss: bool(loss.isnan().any()))
    assert f"The step {EAGER}: it waits for the GPU" in fit(null_gpu, tmp_path, 2000, step=step, graphs=True).output


@pytest.mark.parametrize("shows_in_the_shape", [True, False])
def test_graphs_give_way_to_a_later_batch_that_needs_their_memory(null_gpu, tmp_path, shows_in_the_shape):
    short, long = (torch.ones(1, 6, 6), 0, torch.ones(1)), (torch.ones(1, 6, 6), 0, torch.ones(4))
    if not shows_in_the_shape:
        short, long = (*short[:2], torch.ones(4, 1)), (*long[:2], torch.ones(1, 4))
    step = with_activations(lambda batch: 400 * batch[2].shape[-1])
    options = {"train": [short] * 18 + [long] * 18, "val": None, "shuffle": False, "graphs": True}
    outcome = fit(null_gpu, tmp_path, 2000, step=step, **options)
    assert outcome.counters.replays


def takes(mib):
    """Need so much memory for a moment, in one piece."""
    torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def crowding(null_gpu, run_dir, build=toys.trainer, **options):
    """Train a step that takes 1,200 of 2,000 MiB. Return the steps that replayed it, and how often it was recorded."""

    def main():
        replayed, recorded = set(), []
        replay, record = graph_replay.Replayer._replay, graph_replay.Replayer._record

        def noting(replayer, graph, seed):
            if replayer.runs_training_step and not graph.checked and seed:  # a check's seed is 0
                replayed.add(trainer._training.state.step + 1)
            return replay(replayer, graph, seed)

        graph_replay.Replayer._replay = noting
        graph_replay.Replayer._record = lambda *given: recorded.append(given[0].runs_training_step) or record(*given)
        job = {"step": with_activations(lambda batch: 1200), "train": lockstep.Tensors(*ROWS), "val": None}
        trainer = build(run_dir, device="cuda", graphs=True, **job | options)
        assert trainer.fit()["status"] == "finished" and torch.cuda.memory_stats()["num_ooms"] == 0
        return sorted(replayed), sum(recorded)

    return null_gpu.call(main, memory_mb=2000).value


ROWS = (torch.ones(600, 1, 6, 6), torch.zeros(600, dtype=torch.long))


@pytest.mark.parametrize(
    ("options", "eager_steps"),
    [
        ({"validate": lambda trainer: takes(1700), "eval_every": 4}, [1, 5]),
        ({"checkpoint_every": 4}, [1, 5]),
        ({"audit_every": 4}, [1, 5]),
        ({"train": lockstep.Tensors(ROWS[0][:19], ROWS[1][:19]), "drop_last": False}, [1, 4]),
    ],
    ids=["a validation", "a save", "an audit", "a new shape"],
)
def test_graphs_that_crowd_the_gpu_make_room_for_other_work_and_come_back(null_gpu, tmp_path, options, eager_steps):
    replayed, _ = crowding(null_gpu, tmp_path, steps=7, **options)
    assert sorted({*range(1, 8)} - {*replayed}) == eager_steps


def test_graphs_that_must_make_room_after_every_step_are_recorded_ever_more_rarely(null_gpu, tmp_path):
    job = {"validate": lambda trainer: takes(1700), "eval_every": 1, "batch_size": 2}
    assert crowding(null_gpu, tmp_path, steps=14, **job) == ([2, 4, 7, 12], 4)
    assert crowding(null_gpu, tmp_path, steps=16, **job) == ([16], 1)  # a resume


def test_graphs_that_crowd_the_gpu_make_room_for_a_hook(null_gpu, tmp_path):
    class Hooks(Adapter):
        def attach(self, handle):
            self.handle = handle

        def after_step(self):
            if self.handle.step == 4:
                self.handle.make_room()
                takes(1700)

    def build(run_dir, step, train, val, **settings):
        config = lockstep.Config(run_dir=run_dir, batch_size=2, trackers=(), **settings)
        adam = lambda model: torch.optim.Adam(model.parameters())  # noqa: E731
        return AdaptedTrainer(Hooks(), config, model=toys.network, step=step, optimizer=adam, train=train)

    assert crowding(null_gpu, tmp_path, build, steps=8)[0] == [2, 3, 4, 6, 7, 8]


def greedy_collate(samples, mib=itertools.chain([10] * 12, itertools.repeat(1000))):  # noqa: B008
    takes(next(mib))
    return torch.utils.data.default_collate(samples)


def greedy_optimizer(model):
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_step_post_hook(lambda *given: takes(1000))
    return optimizer


@pytest.mark.parametrize(
    "options",
    [{"collate": greedy_collate, "train": toys.Pictures(), "workers": 0}, {"optimizer": greedy_optimizer}],
    ids=["collate", "update"],
)
def test_no_graph_takes_memory_that_the_rest_of_each_step_needs(null_gpu, tmp_path, options):
    assert crowding(null_gpu, tmp_path, steps=4, **options)[0] == []


def wide_model():  # 64 MiB, and as much again for the gradient, the sum and each of Adam's moments
    return nn.ParameterList(torch.empty(4 * MIB // 4, device="cuda") for _ in range(16))


def wide_step(model, batch):
    return {"loss": sum(weight[0] for weight in model) * batch[1]}


def test_an_update_is_not_tried_as_a_graph_without_room_for_its_copies(null_gpu, tmp_path):
    def main():
        processes.available_memory = lambda: 0
        options = {"model": wide_model, "step": wide_step, "val": None, "batch_size": 2, "graphs": True}
        for progress in toys.trainer(tmp_path, device="cuda", **options).steps():
            if progress.step == 4:
                raise SystemExit(0 if torch.cuda.memory_stats()["num_ooms"] == 0 else "it ran out of memory")

    assert f"The update {EAGER}: the GPU has no room" in null_gpu.call(main, memory_mb=750).output


def test_a_large_update_stays_eager_while_the_step_is_replayed(null_gpu, tmp_path):
    def main():
        graph_replay.MAX_UPDATE_BYTES = 100 * MIB
        options = {"model": wide_model, "step": wide_step, "val": None, "batch_size": 2, "steps": 5, "graphs": True}
        return counted_steps(toys.trainer(tmp_path, device="cuda", **options))[4].spent.replays

    assert null_gpu.call(main).value == 1


def test_graphs_with_their_checks_saves_and_audits_take_the_memory_of_an_eager_run(null_gpu, tmp_path):
    def step(model, batch):
        loss = wide_step(model, batch)["loss"]
        return {"loss": loss + (loss[0] * torch.ones(200 * MIB // 4, device="cuda")).sum()}

    def peak(graphs):
        job = {"model": wide_model, "step": step, "val": None, "checkpoint_every": 3, "audit_every": 1, "steps": 4}
        outcome = fit(null_gpu, tmp_path / str(graphs), graphs=graphs, **job)
        assert EAGER not in outcome.output and bool(outcome.counters.replays) == graphs
        return outcome.counters.peak_device_bytes

    workspaces = 2 * 32 * MIB  # cuBLAS has these for the stream that records
    assert peak(graphs=True) <= 1.05 * peak(graphs=False) + workspaces


@pytest.mark.parametrize("first_step", [0, 3], ids=["from the start", "once the graphs exist"])
def test_no_step_is_replayed_over_a_tensor_that_an_eager_run_has_kept(null_gpu, tmp_path, first_step):
    def main():
        kept, replayed_pools, endangered = [], [], []
        replay = torch.cuda.CUDAGraph.replay
        torch.cuda.CUDAGraph.replay = lambda graph: (replayed_pools.append(graph.pool()), replay(graph))

        def step(model, batch):
            if len(endangered) >= first_step and not torch.cuda.is_current_stream_capturing():
                kept.append(torch.ones(5, device="cuda"))  # as a cache would
            return toys.classify(model, batch)

        def kept_in(pool):
            blocks = [block for segment in torch.cuda.memory_snapshot(pool) for block in segment["blocks"]]
            return {block["address"] for block in blocks} & {tensor.data_ptr() for tensor in kept}

        graph_replay.CHECK_SHARE = 1e-30  # only the saves check the graphs
        data = lockstep.Tensors(torch.ones(64, 1, 6, 6), torch.zeros(64, dtype=torch.long))
        job = {"step": step, "train": data, "val": None, "steps": 9, "checkpoint_every": 3, "graphs": True}
        for _ in toys.trainer(tmp_path, device="cuda", **job).steps():
            endangered.append([len(kept_in(pool)) for pool in replayed_pools[-1:]])
            replayed_pools.clear()
        return endangered, len(kept)

    outcome = null_gpu.call(main)
    endangered, kept = outcome.value
    assert kept and endangered == [[]] + [[0]] * 8 and EAGER not in outcome.output


@pytest.mark.parametrize(
    ("size", "in_use", "spare", "on_host"),
    [(500, 3000, 8000, True), (10, 100, 8000, False), (100, 7000, 8000, False), (500, 3000, 1500, False)],
    ids=["large", "small", "small beside the activations", "too large for the host"],
)
def test_where_a_check_keeps_its_copies(size, in_use, spare, on_host):
    assert cuda_graphs.belongs_on_host(size * MIB, in_use * MIB, spare * MIB) == on_host


@pytest.mark.parametrize(
    ("group", "folder", "limit_file", "entry"),
    [
        ("0::/job/task", "job", "memory.max", "anon"),
        ("4:memory:/job/task", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_the_hosts_spare_memory_heeds_a_jobs_limit(tmp_path, group, folder, limit_file, entry):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    assert processes.available_memory(tmp_path) == 0
    write("proc/meminfo", "MemTotal:  900 kB\nMemAvailable:   100 kB\n")
    write("proc/self/cgroup", f"1:cpu:/other\n{group}\n")
    write(f"sys/fs/cgroup/{folder}/memory.stat", f"file 4000\n{entry} 1000\n")
    write(f"sys/fs/cgroup/{folder}/{limit_file}", "max\n")
    assert processes.available_memory(tmp_path) == 102400
    write(f"sys/fs/cgroup/{folder}/{limit_file}", "9000\n")
    assert processes.available_memory(tmp_path) == 8000


def normalised(wrap):
    def build():
        warnings.simplefilter("ignore", FutureWarning)
        return nn.Sequential(wrap(nn.Conv2d(1, 4, 3)), nn.Flatten(), wrap(nn.Linear(64, 3)))

    return build


def smoothed(model, batch):
    weight = torch.arange(1.0, 4, device=batch[0].device)
    return {"loss": F.cross_entropy(model(batch[0]), batch[1], weight, label_smoothing=0.1)}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=100, **sizes))


TEXT = lockstep.Tensors(torch.ones(64, 16, dtype=torch.long), (torch.arange(16) < 9).long().repeat(64, 1))


@pytest.mark.parametrize(
    "options",
    [
        {"model": normalised(nn.utils.weight_norm)},
        {"model": normalised(nn.utils.spectral_norm)},
        {"step": smoothed},
        {
            "model": llama,
            "step": lambda model, batch: {"loss": model(batch[0], batch[1], labels=batch[0]).loss},
            "train": TEXT,
            "val": TEXT,
            "precision": "bf16",
        },
    ],
    ids=["weight_norm", "spectral_norm", "class weights with label smoothing", "a Llama with a mask"],
)
def test_these_are_captured(null_gpu, tmp_path, options):
    outcome = fit(null_gpu, tmp_path, **options)
    assert EAGER not in outcome.output and outcome.counters.replays > 20


def test_the_smoothed_loss_that_a_graph_can_hold_is_torch_s():
    from lockstep.compute.capturable import avoiding_syncs

    logits, labels, weight = torch.randn(5, 3, 4), torch.randint(-1, 3, (5, 4)), torch.tensor([1.0, 2, 5])
    expected = F.cross_entropy(logits, labels, weight, ignore_index=-1, label_smoothing=0.2)
    with avoiding_syncs(torch.no_grad()):
        torch.testing.assert_close(
            F.cross_entropy(logits, labels, weight, ignore_index=-1, label_smoothing=0.2), expected
        )

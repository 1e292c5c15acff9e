"""The null CUDA runtime itself. Other tests trust its counters, its failures and its log."""

import itertools
import sys
import warnings

import null_cuda
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from null_cuda import NcclCall, unpaired

MIB = 2**20


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def test_it_counts_launches_copies_waits_and_graphs_and_values_read_as_zero(null_gpu):
    def main():
        x = ones(4)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            before = null_cuda.counters()
            x.add_(1).add_(1).add_(1)
            assert null_cuda.counters().launches == before.launches
        before = null_cuda.counters()
        graph.replay()
        graph.replay()
        values = (x + x).tolist()
        return values, null_cuda.counters() - before

    values, counted = null_gpu.call(main).value
    assert values == [0, 0, 0, 0]
    assert (counted.launches, counted.copies, counted.syncs, counted.replays, counted.replayed_nodes) == (1, 1, 1, 2, 6)


def test_each_gpu_has_its_own_memory_and_runs_out_of_it(null_gpu):
    def main():
        kept = [torch.empty(600 * MIB, dtype=torch.uint8, device=f"cuda:{gpu}") for gpu in (0, 1)]
        with pytest.raises(torch.OutOfMemoryError):
            kept[0].clone()
        return torch.cuda.mem_get_info(1)

    outcome = null_gpu.call(main, gpus=2, memory_mb=1000)
    assert outcome.value == (400 * MIB, 1000 * MIB)
    assert outcome.counters.peak_device_bytes == 1200 * MIB


def test_the_machine_is_as_described(null_gpu):
    def names():
        assert torch.cuda.device_count() == 2 and not null_cuda.counters().started
        return [torch.cuda.get_device_name(gpu) for gpu in (0, 1)]

    outcome = null_gpu.call(names, gpus=4, odd_gpu=3, env={"CUDA_VISIBLE_DEVICES": "3,1"})
    assert outcome.value == ["Null A100", "Null H100"]
    outcome = null_gpu.call(lambda: (torch.cuda.device_count(), torch.cuda.is_available()), old_driver=True)
    assert outcome.value == (1, False) and "driver on your system is too old" in outcome.output


@pytest.mark.parametrize(
    ("case", "error"), [("joined", None), ("unjoined", "unjoined work"), ("host waits", "during capture")]
)
def test_a_capture_fails_where_a_real_one_would(null_gpu, case, error):
    def main():
        x, side = ones(4), torch.cuda.Stream()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                x.add_(1)
            if case != "unjoined":
                torch.cuda.current_stream().wait_stream(side)
            if case == "host waits":
                x.sum().item()

    outcome = null_gpu.call(main, check=False)
    assert (outcome.status != 0 and error in outcome.output) if error else outcome.status == 0, outcome.output


def test_optimizers_attention_and_convolutions_find_every_symbol(null_gpu):
    def main():
        for deterministic in (False, True):  # which decides between cuDNN's attention and torch's own
            torch.use_deterministic_algorithms(deterministic)
            model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1), torch.nn.BatchNorm2d(4), torch.nn.Linear(64, 64))
            model.cuda()
            for mask in (None, ones(128, 128, dtype=torch.bool)):
                with torch.autocast("cuda", torch.bfloat16):
                    q = model(ones(2, 4, 128, 64))
                    F.scaled_dot_product_attention(q, q, q, mask).sum().backward()
            for kind in (torch.optim.SGD, torch.optim.AdamW):
                for way in ("fused", "foreach"):
                    kind(model.parameters(), lr=0.1, **{way: True}).step()
        torch.erfinv(ones(4))  # compiled at run time, by NVRTC

    assert null_gpu.call(main).counters.launches > 0


def test_recurrent_layers_get_one_buffer_that_holds_each_weight_once(null_gpu):
    def main():
        warnings.simplefilter("error")  # torch warns if the weights are not where cuDNN has said
        layers = [torch.nn.LSTM(3, 8, 3, bidirectional=True, proj_size=5), torch.nn.GRU(9, 4, 2, dropout=0.5)]
        for layer in (*layers, torch.nn.RNN(2, 6).half()):
            weights = sorted(layer.cuda().parameters(), key=torch.Tensor.data_ptr)
            assert all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in itertools.pairwise(weights))
            assert weights[0].untyped_storage().nbytes() == sum(weight.nbytes for weight in weights)
            layer(ones(7, 2, layer.input_size, dtype=weights[0].dtype))[0].sum().backward()

    null_gpu.call(main)


def test_collectives_are_logged_with_their_sizes(null_gpu, tmp_path):
    def rank_main(rank):
        warnings.simplefilter("ignore", FutureWarning)
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=rank, world_size=3)
        x, y = ones(12), ones(12)
        dist.all_reduce(x)
        dist.reduce(x, 1)
        dist.reduce_scatter_tensor(y[:4], x)
        dist.all_gather_into_tensor(y, x[:4])
        dist.all_to_all_single(y, x)
        dist.all_to_all(list(y.chunk(3)), list(x.chunk(3)))
        dist.destroy_process_group()

    outcome = null_gpu.call(
        lambda: torch.multiprocessing.start_processes(rank_main, (), 3, start_method="fork"), gpus=3
    )
    last_rank = [(call.name, call.bytes) for call in outcome.nccl if call.rank == 2]
    assert last_rank[:4] == [("all_reduce", 48), ("reduce", 48), ("reduce_scatter", 16), ("all_gather", 16)]
    assert last_rank[4] in (("all_to_all", 16), ("send", 16))  # older versions of torch build it from messages
    assert last_rank.count(("send", 16)) >= 3 and not unpaired(outcome.nccl)


def calls(*ranks):
    """Each rank is a list of (batch, name, bytes, peer)."""
    return [NcclCall("a", len(ranks), rank, *call) for rank, own in enumerate(ranks) for call in own]


def test_calls_that_would_hang_are_found():
    def swap(peer, second_batch):
        return [(1, "send", 8, peer), (second_batch, "recv", 8, peer)]

    assert not unpaired(calls(swap(1, 1), swap(0, 1)))
    assert unpaired(calls(swap(1, 2), swap(0, 2)))  # each waits for its send to end before it receives
    assert unpaired(calls([(1, "send", 8, 1)], [(1, "recv", 4, 0)]))
    assert unpaired(calls([(1, "all_reduce", 8, -1)], []))
    assert unpaired(calls([(1, "all_reduce", 8, -1)], [(1, "all_gather", 8, -1)]))
    assert unpaired(calls([(1, "broadcast", 8, 0)], [(1, "broadcast", 8, 1)]))


def test_a_command_runs_on_it_and_its_status_comes_back(null_gpu):
    code = "import ctypes, sys; print(hasattr(ctypes.CDLL(None), 'null_cuda_counters')); sys.exit(3)"
    outcome = null_gpu.run([sys.executable, "-c", code], check=False)
    assert (outcome.status, outcome.output) == (3, "True\n")

"""The bytes that cross between two hosts, as the kernel counts them on the cable."""

import psutil
import torch
from support import plain, toys
from torch import nn

import lockstep
from lockstep.cluster import world


def test_fewer_bytes_leave_a_node_than_in_a_ring_and_the_bits_stay(start, tmp_path, hosts):
    def model():
        return nn.Sequential(nn.Linear(5, 800), *(nn.Linear(800, 800) for _ in range(3)), nn.Linear(800, 1))

    job = plain.job(model=model, optimizer=lambda model: torch.optim.SGD(model.parameters(), 1e-3), steps=4)
    job |= {"batch_size": 8, "micro_batch_size": 1}

    def main():
        sent = []
        for _ in toys.trainer(tmp_path / "four", **job).steps():
            world.current().barrier()
            sent.append(psutil.net_io_counters(pernic=True)["cable"].bytes_sent)
            world.current().barrier()
        torch.save((sent[3] - sent[0]) / 3, tmp_path / f"sent-{world.current().rank}")

    shared = {"WORLD_SIZE": 4, "MASTER_ADDR": hosts[0].name, "MASTER_PORT": 29500}
    commands = [hosts[rank // 2].function(lambda: lockstep.launch(main), tmp_path) for rank in range(4)]
    jobs = [start(command, shared | {"RANK": rank}) for rank, command in enumerate(commands)]
    assert [job.wait() for job in jobs] == [0] * 4, "".join(job.output for job in jobs)
    gradient = sum(parameter.nbytes for parameter in model().parameters())
    # No sum can do with less than one gradient. A ring of four ranks sends 1.5 over the cable.
    assert all(1 <= torch.load(tmp_path / f"sent-{rank}") / gradient <= 1.1 for rank in (0, 2))
    toys.fit(tmp_path / "one", **job)
    assert toys.outcome(tmp_path / "four") == toys.outcome(tmp_path / "one")

"""Reading a process's place from its environment. The Slurm values are those of a real Slurm 22.05."""

import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep import InputError
from lockstep.cluster import environment, network, world
from lockstep.cluster.environment import default_nproc, detect, first_host
from lockstep.cluster.slurm import should_requeue
from lockstep.cluster.world import RankDevice

TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
TORCHRUN |= {"MASTER_ADDR": "head", "MASTER_PORT": "1234"}
MPI = {f"OMPI_COMM_WORLD_{name}": value for name, value in {"RANK": "2", "SIZE": "4", "LOCAL_RANK": "0"}.items()}
MPI |= {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "PMIX_NAMESPACE": "77"}


def slurm(**values):
    return {f"SLURM_{name}": str(value) for name, value in ({"JOB_ID": 7} | values).items()}


def task(**values):
    usual = {"STEP_ID": 0, "PROCID": 2, "LOCALID": 0, "NTASKS": 4, "STEP_NUM_TASKS": 4, "GTIDS": "2,3"}
    return slurm(**usual | {"STEP_NODELIST": "node[1-2]", "JOB_NODELIST": "node[0-2]"} | values)


def place(env):
    found = detect(env)
    return found.launcher, found.rank, found.size, found.local_rank, found.local_size, found.address


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, ("none", 0, 1, 0, 1, "127.0.0.1")),
        ({"WORLD_SIZE": "8", "MASTER_ADDR": "head"}, ("none", 0, 1, 0, 1, "127.0.0.1")),
        ({"WORLD_SIZE": "8", "RANK": ""}, ("none", 0, 1, 0, 1, "127.0.0.1")),
        (TORCHRUN, ("torchrun", 3, 4, 1, 2, "head")),
        (task(PROCID=1, NTASKS=2, STEP_NUM_TASKS=2, GTIDS="1") | TORCHRUN, ("torchrun", 3, 4, 1, 2, "head")),
        (task(), ("slurm", 2, 4, 0, 2, "node1")),
        (task(LOCALID=1, GTIDS="0,2"), ("slurm", 2, 4, 1, 2, "node1")),
        (task(STEP_NUM_TASKS=3, GTIDS="2"), ("slurm", 2, 3, 0, 1, "node1")),
        (task(LOCALID=2, GTIDS="0,1,2,3"), ("slurm", 2, 4, 2, 4, "127.0.0.1")),
        (task() | {"MASTER_ADDR": "fast1"}, ("slurm", 2, 4, 0, 2, "fast1")),
        (task() | MPI, ("mpi", 2, 4, 0, 2, "node0")),
        (MPI | {"OMPI_MCA_orte_hnp_uri": "77.0;tcp://127.0.0.1,10.1.2.3:40000"}, ("mpi", 2, 4, 0, 2, "10.1.2.3")),
        (MPI | {"PMIX_NAMESPACE": "prterun-gpu-a-07-3023@1"}, ("mpi", 2, 4, 0, 2, "gpu-a-07")),  # Open MPI 5.0.11
        (
            {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"},
            ("mpi", 1, 2, 1, 2, "127.0.0.1"),
        ),
    ],
)
def test_the_innermost_launcher_gives_rank_size_and_address(env, expected):
    assert place(env) == expected


@pytest.mark.parametrize(
    "env",
    [
        slurm(NTASKS=4, JOB_NUM_NODES=2, JOB_NAME="interactive"),
        task(PROCID=0, STEP_NUM_TASKS=1, GTIDS="0"),
        task(PROCID=0, PTY_PORT=40000),
        task(PROCID=0, STEP_ID=4294967290),
    ],
    ids=["salloc", "one task of four", "srun --pty", "interactive step"],
)
def test_a_shell_inside_an_allocation_waits_for_nobody(env):
    assert detect(env).size == 1
    assert default_nproc(detect(env)) is None


def test_a_batch_script_without_srun_starts_its_tasks_or_asks_for_srun():
    assert default_nproc(detect(slurm(PROCID=0, NTASKS=4, JOB_NUM_NODES=1))) == 4
    with pytest.raises(InputError, match=r"2 nodes.*add srun"):
        default_nproc(detect(slurm(PROCID=0, NTASKS=4, JOB_NUM_NODES=2)))


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("alpha,beta", "alpha"),
        ("nodeA,nodeB[001,003]", "nodeA"),
        ("gpu-a[007-009]", "gpu-a007"),
        ("r[1-2]n[05,09]-ib,x", "r1n05-ib"),
    ],
)
def test_the_leader_is_on_the_first_node_of_the_list(nodes, first):
    assert first_host(nodes) == first


@given(job=st.integers(1, 67_000_000), later=st.integers(1, 13_999), step=st.integers(0, 50))
def test_jobs_near_each_other_in_the_queue_get_different_ports(job, later, step):
    ports = [detect(task(JOB_ID=number, STEP_ID=step)).ports[0] for number in (job, job + later)]
    assert ports[0] != ports[1]
    assert ports[0] != detect(task(JOB_ID=job, STEP_ID=step + 1)).ports[0]
    assert all(1024 < port < 32768 for port in ports)


def test_a_given_port_is_the_only_one_tried():
    assert detect(task() | {"MASTER_PORT": "4000"}).ports == (4000,)


def test_a_requeue_or_an_elastic_restart_shows():
    counts = [
        {},
        {"TORCHELASTIC_RESTART_COUNT": "0"},
        {"TORCHELASTIC_RESTART_COUNT": "2"},
        {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"},
    ]
    assert [detect(TORCHRUN | count).restarted for count in counts] == [False, False, True, True]


def test_a_torchrun_with_no_id_is_known_across_its_restarts_and_from_another():
    def attempt(folder, count):
        log = f"/tmp/torchelastic_x/{folder}/attempt_{count}/0/error.json"
        names = {"RUN_ID": "none", "RESTART_COUNT": str(count), "ERROR_FILE": log}
        return detect(TORCHRUN | {f"TORCHELASTIC_{name}": value for name, value in names.items()})

    assert attempt("none_a", 0).keepers == attempt("none_a", 1).restarted_by != attempt("none_b", 1).restarted_by


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (TORCHRUN | {"RANK": "4"}, "rank 4 of 4"),
        (TORCHRUN | {"WORLD_SIZE": "four"}, "WORLD_SIZE is 'four'"),
        (TORCHRUN | {"MASTER_PORT": "70000"}, "MASTER_PORT is 70000"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "not MASTER_ADDR or MASTER_PORT"),
        (MPI, "-x MASTER_ADDR"),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "1"}, "-genv MASTER_ADDR HOST"),
    ],
)
def test_a_broken_environment_is_named(env, message):
    with pytest.raises(InputError, match=message):
        detect(env)


def test_a_program_that_a_rank_starts_is_not_that_rank(monkeypatch):
    for name, value in TORCHRUN.items():
        monkeypatch.setenv(name, value)
    assert environment.here().size == 4
    monkeypatch.setenv(environment.OWNER, str(os.getppid()))
    assert environment.here().size == 1


def test_local_rank_three_takes_the_only_gpu_it_sees_or_the_fourth():
    assert (world.gpu_index(3, visible=1), world.gpu_index(3, visible=4)) == (0, 3)


def test_nccl_is_chosen_only_when_each_rank_has_its_own_gpu():
    def choose(*gpus, device="auto", backend="auto"):
        return world.choose_backend([RankDevice("a", gpu) for gpu in gpus], device, backend, has_nccl=True)

    assert choose("x", "y") == ("nccl", [])
    assert choose("x", "y", backend="gloo") == choose(None, None) == ("gloo", [])
    backend, [note] = choose("x", "y", "x")
    assert backend == "gloo" and "3 processes share 2 GPUs" in note
    for gpus, wishes, message in [
        (("x", "x"), {"backend": "nccl"}, "NCCL needs one for each"),
        ((None, None), {"backend": "nccl"}, "needs GPUs"),
        (("x", None), {}, "Rank 1 on a sees no GPU"),
        ((None,), {"device": "cuda"}, "--device cpu"),
    ]:
        with pytest.raises(InputError, match=message):
            choose(*gpus, **wishes)


def test_a_job_on_one_host_keeps_gloo_on_loopback():
    route = ("127.0.0.1", "127.0.1.1")
    assert network.gloo_interface(route, [route, route]) in ("lo", "lo0")


@pytest.mark.parametrize(
    ("fields", "number", "expected"),
    [
        ({}, signal.SIGUSR1, True),
        ({}, signal.SIGTERM, True),
        ({}, None, True),
        ({}, signal.SIGINT, False),
        ({"JobState": "COMPLETING", "Reason": "TimeLimit"}, signal.SIGTERM, True),
        ({"JobState": "COMPLETING"}, signal.SIGTERM, False),
        ({"JobState": "CANCELLED"}, signal.SIGUSR1, False),
        ({"JobState": "PENDING"}, signal.SIGTERM, False),
        ({"BatchFlag": "0"}, signal.SIGUSR1, False),
        ({"Requeue": "0"}, signal.SIGUSR1, False),
    ],
)
def test_only_a_batch_job_that_nobody_cancelled_is_requeued(fields, number, expected):
    job = {"JobState": "RUNNING", "Reason": "None", "BatchFlag": "1", "Requeue": "1"}
    assert should_requeue(job | fields, number) is expected

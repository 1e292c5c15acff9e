import pytest
from support.jobs import DIGITS, Job, bits_of, command_line, require, summary_of
from support.slurm import slurm_cluster
from support.two_hosts import two_hosts


@pytest.fixture
def start(tmp_path):
    """Start a command or a function as a job of its own. Whatever is left of it is killed after the test."""
    jobs = []

    def start(what, env=None):
        jobs.append(Job(what, tmp_path / f"job-{len(jobs)}.log", env, cwd=tmp_path))
        return jobs[-1]

    yield start
    for job in jobs:
        job.stop()


@pytest.fixture(scope="session")
def running_slurm():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(running_slurm):
    yield running_slurm
    running_slurm.clear()


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as pair:
        yield pair


@pytest.fixture
def mpirun():
    require("mpirun")
    on_loopback = ["--mca", "oob_tcp_if_include", "lo"]
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", *on_loopback]


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The weights' hash and every step's loss, of DIGITS in one process."""
    folder = tmp_path_factory.mktemp("unbroken")
    job = Job(command_line(*DIGITS, "--nproc", 1), folder / "log", cwd=folder)
    assert job.wait() == 0, job.output
    assert summary_of(folder / "run")["metrics"]["val"]["accuracy"] > 0.9
    return bits_of(folder / "run")

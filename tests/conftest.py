import gc
import os
import signal
import sys
from pathlib import Path

import null_cuda
import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from support import huge_pages
from support.jobs import ForkedReplay, unavailable

from lockstep.tools import rerun

settings.register_profile(
    "lockstep", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("lockstep")
# Hypothesis also draws the constants that it finds in the project's imported modules. Its examples would then change
# with any edit of the source, and with the tests that a worker has run before.
providers._get_local_constants = providers.Constants
torch.set_num_threads(1)
# With more ranks than cores, gloo's thread wakes, displaces the thread that holds its lock, and spins on that lock.
# Under this policy, which the tests' processes inherit, a thread that wakes displaces none.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
sys.path.append(startup := str(Path(__file__).parent / "support" / "startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), startup]))


def places_in_the_run(files, root):
    """Return a number for each file to sort it by. Workers take whole files, in that order.

    The cluster's and the store's tests mostly wait, so they are spread among those that keep the cores busy.
    With the quick files last, no core waits at the end for a long test on the other.
    """
    quick = {root / name for name in (root / "tests/quick.txt").read_text().split()}
    waiting = {file for file in files - quick if file.parent.name in ("cluster", "storage")}
    places = dict.fromkeys(quick, 1.0)
    for group, share in ((waiting, 0.7), (files - quick - waiting, 1.0)):
        places |= {file: share * number / len(group) for number, file in enumerate(sorted(group))}
    return places


def pytest_collection_modifyitems(config, items):
    places = places_in_the_run({item.path for item in items}, config.rootpath)
    items.sort(key=lambda item: (places[item.path], item.path))
    gc.set_threshold(700, 10, 10)  # Python's own again, in a worker that has imported that sitecustomize
    if torch.cuda.device_count() == 0:  # counting does not start CUDA, so tests can still fork
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device; `make test` runs it on the null runtime"))


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCKSTEP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cheap_forks():
    huge_pages.renew()


@pytest.fixture(autouse=True)
def no_signal_handler_is_left():
    """A handler that stayed would fail some later test, and only if this worker happened to get it."""
    before = signal.getsignal(signal.SIGUSR1)
    yield
    if signal.getsignal(signal.SIGUSR1) != before:
        gc.collect()  # a traceback may still hold a loop
    assert signal.signal(signal.SIGUSR1, before) == before


@pytest.fixture
def forked_replays(monkeypatch):
    """Have `verify`, `replay` and `why` run a Python command in a fork, which need not import torch again."""
    start = rerun._start

    def fork_or_start(command, environment, log):
        return (ForkedReplay if log and command[0] == sys.executable else start)(command, environment, log)

    monkeypatch.setattr(rerun, "_start", fork_or_start)


@pytest.fixture(autouse=True)
def no_seed_from_an_earlier_test():
    """A Trainer would warn of an earlier test's `torch.manual_seed`. A seed this large is not taken for a script's."""
    if torch.initial_seed() < 2**32:
        torch.default_generator.manual_seed(2**40)


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real data sets. CONTRIBUTING.md lists what it holds."""
    folder = os.environ.get("LOCKSTEP_TEST_DATA", "")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set LOCKSTEP_TEST_DATA to the folder of real data sets")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def null_gpu():
    """Runs a function or a command in a process of its own on the null CUDA runtime: see null_cuda.Server."""
    imports = ["torch._dynamo", "torch.distributed.fsdp", "lockstep.trainer", "timm", "transformers.modeling_utils"]
    try:
        server = null_cuda.Server(imports)
    except null_cuda.UnavailableError as error:
        unavailable(str(error))
    yield server
    server.close()

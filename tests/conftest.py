import gc
import os
import sys
from collections import Counter
from pathlib import Path

import null_cuda
import pytest
import torch
from hypothesis import HealthCheck, settings
from support.jobs import unavailable

settings.register_profile(
    "lockstep", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("lockstep")
torch.set_num_threads(1)
# With more ranks than cores, gloo's thread wakes, displaces the thread that holds its lock, and spins on that lock.
# Under this policy, which the tests' processes inherit, a thread that wakes displaces none.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
sys.path.append(startup := str(Path(__file__).parent / "support" / "startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), startup]))


def pytest_collection_modifyitems(config, items):
    # Workers take whole files. With the quick ones last, no core waits at the end for a long test on the other.
    quick = {config.rootpath / name for name in Path(__file__).with_name("quick.txt").read_text().split()}
    tests_in = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path in quick, -tests_in[item.path], item.path))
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

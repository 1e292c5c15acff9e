import contextlib

import pytest
from support import seaweed
from support.jobs import unavailable


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not seaweed.program():
        unavailable("SeaweedFS is not installed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with seaweed.server(tmp_path_factory.mktemp("seaweed")) as started:
            for name, value in seaweed.environment(started.port).items():
                patch.setenv(name, value)
            yield started


@pytest.fixture
def link(server, monkeypatch):
    with contextlib.closing(seaweed.Link(server.port)) as opened:
        for name, value in seaweed.environment(opened.port).items():
            monkeypatch.setenv(name, value)
        yield opened


@pytest.fixture
def new_machine(tmp_path_factory, monkeypatch):
    """Call it to go on with an empty disk. It returns that disk's folder."""

    def switch():
        disk = tmp_path_factory.mktemp("disk")
        monkeypatch.setenv("LOCKSTEP_CACHE", str(disk))
        return disk

    return switch

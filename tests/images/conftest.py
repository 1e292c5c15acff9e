import pytest
from support.pictures import serving


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """Each test starts with empty caches, and any download goes to a loopback server that has nothing."""
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving({}) as (address, _):
        monkeypatch.setenv("LOCKSTEP_MIRROR", address)
        yield tmp_path / "cache"

import pytest

from tests.e2e.probes import Collector


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    """Keeps the sessions of a `kvbaton serve` out of the home folder."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture(scope="module")
def collector():
    collector = Collector()
    yield collector
    collector.server.stop(0)

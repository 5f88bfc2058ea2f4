import pytest

from benchmarks.oracle import write_tiny_model
from tests.e2e.probes import Collector


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny model")
    write_tiny_model(folder)
    return str(folder)


@pytest.fixture(scope="module")
def collector():
    collector = Collector()
    yield collector
    collector.server.stop(0)

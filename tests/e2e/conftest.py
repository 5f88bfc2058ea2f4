import pytest

from tests.e2e.probes import Collector


@pytest.fixture(scope="module")
def collector():
    collector = Collector()
    yield collector
    collector.server.stop(0)

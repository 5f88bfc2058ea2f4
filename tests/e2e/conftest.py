import pytest

from benchmarks.oracle import write_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny model")
    write_tiny_model(folder)
    return str(folder)

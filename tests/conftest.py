import atexit
import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that all stay. Each full collection of them would take a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton would report its frozen objects as leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    """A runner sets batch invariance for its whole process. Tests that need no torch must not import it here."""
    try:
        return (yield)
    finally:
        if invariance := sys.modules.get("kvbaton.worker.kernels.invariance"):
            invariance.set_enabled(False)


@pytest.fixture
def on_hopper():
    import torch

    if not pytest.importorskip("kvbaton.worker.kernels.launch").is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from testing.oracle import write_tiny_model

    folder = tmp_path_factory.mktemp("tiny model")
    write_tiny_model(folder)
    return str(folder)


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A folder with the checkpoints `text`, `retrained` and `vision`, and the adapters `a` and `b` of `text`."""
    from tests.mesh.features import install_processors, save_talker
    from tests.tiny_models import save_tiny_adapter, save_tiny_vision_model

    folder = tmp_path_factory.mktemp("checkpoints")
    save_talker(folder / "text")
    save_talker(folder / "retrained", seed=1)
    save_tiny_vision_model(folder / "vision")
    save_tiny_adapter(folder / "a", folder / "text", 1)
    save_tiny_adapter(folder / "b", folder / "text", 2, r=8, target_modules=["q_proj", "down_proj"])
    install_processors(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield folder


@pytest.fixture(scope="session")
def test_data():
    """The folder of published configs, chat templates and traces."""
    if not (folder := os.environ.get("KVBATON_TEST_DATA")):
        pytest.skip("needs KVBATON_TEST_DATA")
    return Path(folder)

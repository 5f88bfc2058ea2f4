import pytest

from tests.mesh.rig import Rig


@pytest.fixture
async def rig():
    rig = Rig()
    yield rig
    await rig.close()


@pytest.fixture
async def real():
    from tests.mesh.real import RealRig  # it imports torch

    rig = RealRig()
    yield rig
    await rig.close()


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    """A folder with the checkpoints `text`, `retrained` and `vision`, and the adapters `a` and `b` of `text`."""
    from tests.mesh.features import install_processors, save_talker
    from tests.tiny_models import save_tiny_adapter, save_tiny_vision_model

    folder = tmp_path_factory.mktemp("shelf")
    save_talker(folder / "text")
    save_talker(folder / "retrained", seed=1)
    save_tiny_vision_model(folder / "vision")
    save_tiny_adapter(folder / "a", folder / "text", 1)
    save_tiny_adapter(folder / "b", folder / "text", 2, r=8, target_modules=["q_proj", "down_proj"])
    install_processors(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield folder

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

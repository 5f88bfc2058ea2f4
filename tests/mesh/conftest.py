import pytest

from tests.mesh.rig import Rig


@pytest.fixture
async def rig():
    rig = Rig()
    yield rig
    await rig.close()

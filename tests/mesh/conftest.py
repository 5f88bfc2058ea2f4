from types import SimpleNamespace

import pytest

from kvbaton.scheduler import lookups
from kvbaton.v1.mesh_pb2 import PrefixSource
from kvbaton.worker.kv_tiers.tiers import Tiers
from tests.mesh.rig import Rig


@pytest.fixture(autouse=True)
def patient_lookups(monkeypatch):
    """Here the KV store shares its event loop with all other services, so it is often late without being frozen."""
    monkeypatch.setattr(lookups, "DEADLINE_SECONDS", 2.0)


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


@pytest.fixture
def source(monkeypatch):
    """Stands in for the scheduler's choice: every prompt is pointed at `source.worker`."""
    chosen, fetch = SimpleNamespace(worker=None), Tiers.fetch

    def pointed(self, sequence, source):
        peer = chosen.worker and chosen.worker.report().peer
        return fetch(self, sequence, PrefixSource(peer=peer, tokens=256) if peer else PrefixSource())

    monkeypatch.setattr(Tiers, "fetch", pointed)
    return chosen

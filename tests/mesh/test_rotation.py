"""The mesh token and the certificates change under load, in one service after another."""

import asyncio
from itertools import count

import grpc
import pytest

from kvbaton.config import watched_file
from kvbaton.rpc import server
from kvbaton.v1.worker_pb2 import DescribeRequest
from kvbaton.v1.worker_pb2_grpc import WorkerStub
from tests.rpc.certificates import issue, mount


@pytest.fixture
def secrets(tmp_path, monkeypatch):
    """Gives each service its own copy of a Secret, as pods have. Returns a function that changes them in turn."""
    old, new = issue(tmp_path, "old"), issue(tmp_path, "new")
    both = {"ca": old["ca"] + new["ca"]}
    steps = [
        old | {"token_file": b"old\n"},
        old | both | {"token_file": b"old\nnew\n"},
        new | both | {"token_file": b"new\nold\n"},
        new | {"token_file": b"new\n"},
    ]
    folders, numbers, init = [], count(), server.Mesh.__init__

    def mounted(mesh, settings):
        folders.append(folder := tmp_path / f"pod{next(numbers)}")
        init(mesh, type(settings)(**vars(settings) | mount(folder, steps[0]) | {"mesh_token": None}))

    async def rotate(between):
        while len(steps) > 1:
            del steps[0]
            for folder in folders:
                mount(folder, steps[0])
                await between()

    monkeypatch.setattr(watched_file, "RECHECK_SECONDS", 0)
    monkeypatch.setattr(server.Mesh, "__init__", mounted)
    return rotate


async def test_a_rotation_loses_no_stream_and_ends_with_the_old_token_refused(rig, secrets, caplog):
    await rig.start("p1", "d1", delay=0.01, pages=4000)
    long = [await rig.read(rig.submit(max_tokens=2000), 2) for _ in range(2)]

    async def work():
        await rig.read_all([rig.submit(max_tokens=3) for _ in range(2)])
        assert len((await rig.status()).workers) == 2  # on new connections

    caplog.clear()
    await secrets(work)
    assert not caplog.text
    assert not any(stream._end for stream in long)  # they have lasted through all of it
    rig.workers["d1"].model.delay = 0
    await rig.read_all(long)

    mesh = rig.workers["p1"].worker._mesh
    async with mesh.channel(f"127.0.0.1:{rig.workers['d1'].port}") as channel:
        describe = WorkerStub(channel).Describe
        await describe(DescribeRequest(), metadata=[("kvbaton-mesh-token", "new")])
        with pytest.raises(grpc.aio.AioRpcError, match="UNAUTHENTICATED"):
            await describe(DescribeRequest(), metadata=[("kvbaton-mesh-token", "old")])

    # Channels that were made before the rotation must connect again with what is valid now.
    for name in ("kvstore0", "scheduler0"):
        await rig.kill(name)
        await rig.restart(name)
    await asyncio.gather(rig.add("d2"), rig.drain("d1"))
    await rig.assert_clean()

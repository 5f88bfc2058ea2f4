"""How nodes meet, on loopback and without ranks. tests/e2e/test_nodes.py has whole workers."""

import asyncio
import os
import socket
from dataclasses import replace

import grpc
import pytest

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import RequestError, StartupError
from kvbaton.rpc.lifecycle import spawn
from kvbaton.v1.admin_pb2 import SharedTensors
from kvbaton.worker.distributed.rendezvous import keep_nccl_on
from kvbaton.worker.executor.controls import MultiprocessControls
from kvbaton.worker.executor.nodes import greeting, relay
from kvbaton.worker.executor.nodes.agreement import check_nodes, check_same, describe_node
from kvbaton.worker.executor.nodes.follower import join
from kvbaton.worker.executor.nodes.hub import Hub
from kvbaton.worker.kernels.device import device_of_rank
from kvbaton.worker.kvcache.sizing import GIB, HostMemory, host_budget
from testing.served import free_port
from tests.mesh.rig import eventually

FACTS = {"--tp": "6"}


@pytest.fixture
def settings():
    meeting = {"nnodes": 3, "master_addr": "127.0.0.1", "master_port": free_port()}
    return WorkerSettings(model="m", kvstore="s:1", tp=6, mesh_token="secret", **meeting)


@pytest.fixture
async def leader(settings):
    """The task that gathers two followers, and the leader's end of two sockets to each."""
    pairs = [socket.socketpair() for _ in range(4)]
    hub = Hub(settings, FACTS, [theirs for _, theirs in pairs])
    yield (gathering := asyncio.create_task(hub.gather())), [ours for ours, _ in pairs]
    gathering.cancel()
    await hub.server.stop()


def joining(settings, node):
    return asyncio.create_task(join(replace(settings, node_rank=node), FACTS))


async def test_each_follower_gets_its_own_sockets_and_none_is_admitted_twice(settings, leader, caplog):
    (gathering, ours), _ = leader, caplog.set_level("INFO", "kvbaton")
    early = joining(settings, 2)
    await eventually(lambda: "for node 1\n" in caplog.text)
    early.cancel()  # its place is free again
    await eventually(lambda: caplog.text.count("for node 1, 2") == 2)
    (one, _), (two, call) = await asyncio.gather(joining(settings, 1), joining(settings, 2))
    assert await gathering == ["127.0.0.1"] * 3

    pairs = [socket.socketpair() for _ in range(2)]
    relaying = spawn(relay.relay(call, [theirs for _, theirs in pairs]))
    near = [await asyncio.open_connection(sock=each) for each in ours[2:]]
    far = [await asyncio.open_connection(sock=each) for each, _ in pairs]
    near[0][1].write(large := os.urandom(5 << 20))
    far[1][1].write(b"last words")
    far[1][1].close()
    assert (await far[0][0].readexactly(len(large)), await near[1][0].read()) == (large, b"last words")

    await two.close()
    await asyncio.wait([relaying])
    assert await near[0][0].read() == await far[0][0].read() == b""
    restarted = joining(settings, 2)  # it must wait for the next leader
    await eventually(lambda: "it still has another node 2" in caplog.text)
    assert not restarted.done()
    restarted.cancel()
    await one.close()


@pytest.mark.parametrize("metadata", [(), (("kvbaton-mesh-token", "another"),)])
async def test_the_hub_says_nothing_without_the_token(settings, leader, metadata):
    async with grpc.aio.insecure_channel(f"127.0.0.1:{settings.master_port}") as channel:
        method = channel.stream_stream(f"/{relay.SERVICE}/{relay.METHOD}")
        with pytest.raises(grpc.aio.AioRpcError) as refusal:
            await method(metadata=metadata, wait_for_ready=True).read()
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


async def test_a_follower_shows_no_token_to_a_server_that_does_not_know_it(settings):
    seen = []

    class Echo(grpc.GenericRpcHandler):
        def service(self, details):
            seen.append((details.method, dict(details.invocation_metadata)))
            return grpc.unary_unary_rpc_method_handler(self.echo)

        async def echo(self, message, context):
            return message[32:] + b"127.0.0.1"

    server = grpc.aio.server(handlers=[Echo()])
    server.add_insecure_port(f"127.0.0.1:{settings.master_port}")
    await server.start()
    with pytest.raises(StartupError, match="does not know the mesh token"):
        await joining(settings, 1)
    await server.stop(0)
    assert len(seen) == 1 and "secret" not in str(seen)


async def test_a_follower_refuses_a_proof_for_another_address(settings, leader, monkeypatch):
    monkeypatch.setattr(greeting, "caller", lambda context: "192.0.2.1")
    with pytest.raises(StartupError, match=r"sees this node at 192\.0\.2\.1.* without NAT"):
        await joining(settings, 1)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"node_rank": 3}, "must be below --nnodes"),
        ({"nnodes": 1, "node_rank": 1}, "must be below --nnodes"),
        ({"tp": 4}, "is 4, which --nnodes 3 does not divide"),
        ({"master_addr": None}, "needs --master-addr"),
        ({"master_addr": "leader:29501"}, "host name or address alone"),
        ({"master_addr": "leader"}, "cannot reach --host 127.0.0.1"),
        ({"mesh_token": None}, "needs --mesh-token"),
        ({"disk_cache": "/kv"}, "--disk-cache cannot go with --nnodes 3"),
        ({"shared_cache": "mooncake://m:1"}, "--shared-cache cannot go with --nnodes 3"),
    ],
)
def test_flags_that_cannot_work_are_refused(settings, changes, reason):
    check_nodes(settings)
    with pytest.raises(StartupError, match=reason):
        check_nodes(replace(settings, **changes))


def test_nodes_may_differ_only_in_what_is_their_own(settings, tiny):
    checkpoint = open_checkpoint(settings := replace(settings, model=tiny), weights=True)
    leaders = describe_node(settings, checkpoint)
    own = replace(settings, node_rank=1, host="::", id="b", model="/elsewhere", mesh_token="next", threads=3)
    check_same(leaders, 1, describe_node(own, checkpoint))
    assert "secret" not in str(leaders)
    with pytest.raises(StartupError, match=r"node 1 differs .* --kv-dtype is fp8 there and auto on node 0$"):
        check_same(leaders, 1, describe_node(replace(own, kv_dtype="fp8"), checkpoint))
    with pytest.raises(StartupError, match=r"the version of torch is 1\.0 there"):
        check_same(leaders, 1, leaders | {"the version of torch": "1.0"})


def test_gpus_and_host_memory_go_by_the_ranks_of_one_node(settings, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert device_of_rank(replace(settings, device="cuda", node_rank=2), 1) == "cuda:1"
    sizes = 2, 60 * GIB, 16 * GIB, HostMemory(100 * GIB, 100 * GIB)
    assert host_budget(settings, *sizes) == host_budget(replace(settings, nnodes=1, tp=2), *sizes)
    assert host_budget(replace(settings, host_cache_gib=240), *sizes).nbytes == 40 * GIB
    with pytest.raises(StartupError, match="--host-cache-gib 330"):
        host_budget(replace(settings, host_cache_gib=330), *sizes)


def test_cuda_ipc_is_refused_across_nodes():
    with pytest.raises(RequestError, match="CUDA IPC cannot reach"):
        MultiprocessControls(None, 2).stage_shared(SharedTensors())


@pytest.mark.parametrize(("preset", "chosen"), [({}, "=lo"), ({"NCCL_SOCKET_IFNAME": "ib"}, "ib")])
def test_nccl_gets_the_interface_of_the_address_unless_it_has_one(monkeypatch, preset, chosen):
    monkeypatch.setattr(os, "environ", dict(preset))
    keep_nccl_on("127.0.0.1")
    assert os.environ["NCCL_SOCKET_IFNAME"] == chosen

import asyncio
import socket
from contextlib import AsyncExitStack, suppress

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvbaton.cli import pair
from kvbaton.cli.layout import free_gpu_memory
from kvbaton.cli.pair import lay_out
from kvbaton.config.settings import PairSettings
from kvbaton.errors import StartupError
from kvbaton.rpc.server import LIVENESS, Mesh, Server, bind
from testing.served import free_port
from tests.rpc.certificates import issue, mount


def workers(gpus, **changes):
    usual = {"model": "m", "kvstore": "a:1", "id": "pod", "port": 50, "metrics_port": 90, "device": "cuda"}
    return [member.settings for member in lay_out(PairSettings(**usual | changes), gpus)]


def test_one_gpu_is_divided_by_role():
    decode, prefill = workers([80_000])
    assert (decode.id, decode.port, decode.metrics_port, decode.pool_share) == ("pod/decode", 50, 90, 0.8)
    assert (prefill.id, prefill.port, prefill.metrics_port, prefill.pool_share) == (
        "pod/prefill",
        51,
        91,
        0.2,
    )
    assert {(each.device, each.device_workers, each.device_memory_mib) for each in (decode, prefill)} == {
        ("cuda:0", 2, 80_000)
    }


def test_two_gpus_give_one_each():
    assert [(each.device, each.pool_share) for each in workers([80_000, 80_000])] == [
        ("cuda:0", 1),
        ("cuda:1", 1),
    ]


def test_it_needs_a_port():
    with pytest.raises(StartupError, match="--port"):
        workers([], port=0)


def test_gpus_that_cannot_be_counted_are_not_taken_for_one(caplog):
    with pytest.raises(StartupError, match="NVML"):
        workers([])
    workers([], device="cpu")
    assert not caplog.text
    workers([], device="auto")
    assert "both workers share one device" in caplog.text


def three_free_ports():
    while True:
        port = free_port()
        with suppress(StartupError), bind("127.0.0.1", port + 1), bind("127.0.0.1", port + 2):
            return port


@pytest.mark.parametrize("troubled", [0, 1])
async def test_its_health_is_that_of_both_workers(troubled, monkeypatch):
    async def health(service):
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port + 2}") as channel:
            with suppress(grpc.aio.AioRpcError):
                request = health_pb2.HealthCheckRequest(service=service)
                answer = await health_pb2_grpc.HealthStub(channel).Check(request)
                return answer.status == answer.SERVING

    async def becomes(alive, ready):
        await asyncio.sleep(0.3)
        async with asyncio.timeout(20):
            while (await health(LIVENESS), await health("")) != (alive, ready):
                await asyncio.sleep(0.05)

    monkeypatch.setattr(pair, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(pair, "ANSWER_SECONDS", 1)
    port, sound, other, ready = three_free_ports(), Server(), Server(), asyncio.Event()
    reporting = asyncio.create_task(
        pair.report_health(PairSettings(model="m", kvstore="a:1", port=port), ready.set)
    )
    try:
        await sound.start("127.0.0.1", port + 1 - troubled)
        await sound.set_ready(True)
        await becomes(None, None)
        await other.start("127.0.0.1", port + troubled)
        await becomes(alive=True, ready=False)
        assert not ready.is_set()
        await other.set_ready(True)
        await becomes(alive=True, ready=True)
        assert ready.is_set()
        await other.stop()
        with socket.create_server(("127.0.0.1", port + troubled)):  # as of a frozen process
            await becomes(alive=False, ready=False)
        await becomes(alive=True, ready=False)
    finally:
        reporting.cancel()
        await asyncio.wait([reporting])
        await asyncio.gather(sound.stop(), other.stop())


async def test_under_mutual_tls_a_probe_needs_no_certificate(tmp_path, monkeypatch):
    monkeypatch.setattr(pair, "POLL_SECONDS", 0.02)
    port, ready, files = three_free_ports(), asyncio.Event(), mount(tmp_path, issue(tmp_path, "mesh"))
    mesh = Mesh(settings := PairSettings(model="m", kvstore="a:1", port=port, **files))
    async with AsyncExitStack() as stack:
        for offset in range(2):
            await mesh.listen(server := mesh.server(), port + offset)
            stack.push_async_callback(server.stop)
            await server.set_ready(True)
        reporting = asyncio.create_task(pair.report_health(settings, ready.set))
        stack.push_async_callback(asyncio.wait, [reporting])
        stack.callback(reporting.cancel)
        await asyncio.wait_for(ready.wait(), 20)
        channel = await stack.enter_async_context(grpc.aio.insecure_channel(f"127.0.0.1:{port + 2}"))
        answer = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert answer.status == answer.SERVING


@pytest.mark.gpu
def test_nvml_sees_the_gpus_that_torch_does():
    import torch

    free = free_gpu_memory()
    assert len(free) == torch.cuda.device_count()
    assert 0 < free[0] <= torch.cuda.mem_get_info(0)[1] >> 20

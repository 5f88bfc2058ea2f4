import asyncio
import json
import subprocess
import sys

import pytest
from aiohttp import web
from kubernetes.aio import client

from kvbaton.errors import StartupError
from kvbaton.kube import api
from kvbaton.rpc import endpoint_slices
from kvbaton.rpc.discovery import Replicas
from kvbaton.rpc.server import bind

READY, STARTING, DRAINING = {"ready": True}, {"ready": False}, {"ready": False, "terminating": True}


def endpoint_slice(name, pods, family="IPv4"):
    listed = [
        {"addresses": [address], "conditions": state, "targetRef": {"name": f"pod-{address[-1]}"}}
        for address, state in pods.items()
    ]
    return {
        "metadata": {"name": name, "resourceVersion": "8"},
        "addressType": family,
        "endpoints": listed or None,
    }


class ApiServer:
    """Lists `slices`, and sends to a watch whatever is put in `lines`."""

    def __init__(self):
        self.slices, self.lines, self.status, self.calls = [], asyncio.Queue(), 200, 0
        self.port = 0

    async def start(self):
        app = web.Application()
        app.router.add_get("/apis/discovery.k8s.io/v1/namespaces/ours/endpointslices", self._get)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)
        await self._runner.setup()
        listener = bind("127.0.0.1", self.port)
        self.port = listener.getsockname()[1]
        await web.SockSite(self._runner, listener).start()

    async def stop(self):
        await self._runner.cleanup()

    def send(self, kind, body):
        self.lines.put_nowait(json.dumps({"type": kind, "object": body}) + "\n")

    async def _get(self, request):
        self.calls += 1
        if request.query["labelSelector"] != "kubernetes.io/service-name=store" or self.status != 200:
            return web.json_response({}, status=self.status)
        if "watch" not in request.query:
            return web.json_response({"metadata": {"resourceVersion": "7"}, "items": self.slices})
        assert request.query["resourceVersion"] == "7"
        response = web.StreamResponse()
        await response.prepare(request)
        while (line := await self.lines.get()).endswith("\n"):
            await response.write(line.encode())
        await response.write_eof(line.encode())
        return response


@pytest.fixture
async def server(monkeypatch):
    server = ApiServer()
    await server.start()
    configuration = client.Configuration(host=f"http://127.0.0.1:{server.port}")
    monkeypatch.setattr(api, "in_cluster", lambda _: (configuration, "ours"))
    monkeypatch.setattr(endpoint_slices, "RETRY_SECONDS", 0.02)
    yield server
    await server.stop()


@pytest.fixture
async def changes(server):
    server.slices = [endpoint_slice("a", {"10.0.0.1": READY})]
    queue = asyncio.Queue()

    async def follow():
        async for addresses in Replicas("k8s://store:50", "--kvstore").changes():
            queue.put_nowait(addresses)

    async def next_change():
        return [address.removesuffix(":50") for address in await asyncio.wait_for(queue.get(), 10)]

    following = asyncio.create_task(follow())
    assert await next_change() == ["10.0.0.1"]
    yield next_change
    assert not following.done() and queue.empty()
    following.cancel()
    await asyncio.wait([following])


async def test_a_pod_is_a_replica_from_when_it_is_ready_until_it_is_gone(server, changes):
    server.send("MODIFIED", endpoint_slice("a", {"10.0.0.1": READY, "10.0.0.2": STARTING}))
    server.send("MODIFIED", endpoint_slice("a", {"10.0.0.1": DRAINING, "10.0.0.2": STARTING}))
    server.send("MODIFIED", endpoint_slice("a", {"10.0.0.1": DRAINING, "10.0.0.2": READY}))
    assert await changes() == ["10.0.0.1", "10.0.0.2"]
    server.send("MODIFIED", endpoint_slice("a", {"10.0.0.2": READY}))
    assert await changes() == ["10.0.0.2"]
    server.send("MODIFIED", endpoint_slice("a", {}))
    assert await changes() == []


async def test_slices_add_up_and_a_pod_counts_once(server, changes):
    server.send("ADDED", endpoint_slice("b", {"fd00::1": READY, "fd00::2": READY}, "IPv6"))
    assert await changes() == ["10.0.0.1", "[fd00::2]"]
    server.send("DELETED", endpoint_slice("b", {"fd00::2": READY}, "IPv6"))
    assert await changes() == ["10.0.0.1"]


@pytest.mark.parametrize(
    "ending",
    [
        "",
        '{"type": "MODI',
        '{"type": "ERROR", "object": {"code": 410, "reason": "Expired", "message": "old"}}',
    ],
    ids=["timed-out", "cut-off", "expired"],
)
async def test_a_change_between_two_watches_is_not_lost(server, changes, ending):
    for address in ("10.0.0.2", "10.0.0.3"):
        server.slices = [endpoint_slice("a", {address: READY})]
        server.lines.put_nowait(ending)
        assert await changes() == [address]


async def test_the_last_list_stands_through_an_outage(server, changes):
    await server.stop()
    await asyncio.sleep(0.3)
    server.slices = [endpoint_slice("a", {"10.0.0.2": READY})]
    await server.start()
    assert await changes() == ["10.0.0.2"]


async def test_a_refusal_is_logged_once_and_tried_again(server, changes, caplog):
    server.status, server.slices = 403, []
    server.lines.put_nowait("")
    while server.calls < 8:
        await asyncio.sleep(0.01)
    server.status = 200
    assert await changes() == []
    assert caplog.text.count("403 Forbidden") == 1


@pytest.mark.parametrize(
    "text",
    ["", "host", "host:0", "k8s://store", "k8s://a,b:1", "k8s://Store:1", "k8s://a:70000", "http://a:1"],
)
def test_a_bad_value_is_refused_by_the_name_of_its_flag(text):
    with pytest.raises(StartupError, match="--kvstore takes"):
        Replicas(text, "--kvstore")


def test_outside_a_pod_it_says_so(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(StartupError, match="--kvstore k8s:// works only in a pod"):
        Replicas("k8s://store:50", "--kvstore")


def test_fixed_addresses_do_not_import_the_kubernetes_client():
    code = "import sys, kvbaton.rpc.discovery as d; d.Replicas('a:1', ''); assert 'kubernetes' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

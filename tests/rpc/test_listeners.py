import asyncio
import errno
import http.client
import socket

import pytest

from kvbaton.config.settings import KvStoreSettings
from kvbaton.errors import StartupError
from kvbaton.observability import metrics_server
from kvbaton.rpc import server as rpc
from kvbaton.rpc.discovery import Replicas
from tests.rpc.certificates import issue, mount


@pytest.fixture
def metrics(monkeypatch):
    """Starts a metrics server, and returns a function that gets the status of a path from it."""
    servers = []
    for path in metrics_server.probes:
        monkeypatch.setitem(metrics_server.probes, path, lambda: False)

    def start(host):
        servers.append(server := metrics_server.start_http_server(0, host)[0])

        def get(path):
            connection = http.client.HTTPConnection("127.0.0.1", server.server_port, timeout=10)
            connection.request("GET", path)
            with connection.getresponse() as response:
                return response.status

        return get

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


async def test_probes_need_no_certificate_and_notice_a_stuck_event_loop(metrics, tmp_path, monkeypatch):
    async def statuses():
        return [await asyncio.to_thread(get, path) for path in ("/livez", "/readyz", "/metrics")]

    get, mesh = metrics("127.0.0.1"), rpc.Mesh(KvStoreSettings(**mount(tmp_path, issue(tmp_path, "a"))))
    assert await statuses() == [503, 503, 200]
    await mesh.listen(server := mesh.server(), 0)
    assert await statuses() == [200, 503, 200]
    await server.set_ready(True)
    assert await statuses() == [200, 200, 200]
    monkeypatch.setattr(rpc, "_PROBE_SECONDS", 0.05)
    assert [get("/livez"), get("/readyz")] == [503, 503]  # these calls block the loop
    await server.stop()


def test_the_wildcard_of_ipv6_serves_ipv4_on_a_kernel_without_ipv6(metrics, monkeypatch):
    class Ipv4Only(socket.socket):
        def __init__(self, family=socket.AF_INET, *args, **options):
            if family == socket.AF_INET6:
                raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")
            super().__init__(family, *args, **options)

    monkeypatch.setattr(socket, "socket", Ipv4Only)
    assert metrics("::")("/metrics") == 200
    with pytest.raises(StartupError, match=r"cannot listen on \[::1\]:0: Address family"):
        rpc.bind("::1", 0)


async def test_ipv6_replicas_are_written_in_brackets():
    assert await anext(Replicas("[fd00::1]:70, a:70", "--kvstore").changes()) == ["[fd00::1]:70", "a:70"]
    with pytest.raises(StartupError, match="in brackets"):
        Replicas("fd00::1:70", "--kvstore")

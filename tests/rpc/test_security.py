import asyncio
import ssl
from contextlib import AsyncExitStack

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvbaton.config import watched_file
from kvbaton.config.settings import KvStoreSettings
from kvbaton.errors import StartupError
from kvbaton.rpc.server import Mesh
from kvbaton.rpc.tls import Certificates
from tests.rpc.certificates import issue, mount


@pytest.fixture(autouse=True)
def read_at_once(monkeypatch):
    monkeypatch.setattr(watched_file, "RECHECK_SECONDS", 0)


@pytest.fixture(scope="module")
def issued(tmp_path_factory):
    return [issue(tmp_path_factory.mktemp(name), name) for name in ("old", "new")]


def shown(path, data):
    path.write_bytes(data)
    return Mesh(KvStoreSettings(mesh_token_file=str(path)))


def test_a_token_file_is_read_as_people_write_it(tmp_path):
    mesh = shown(tmp_path / "tokens", b"\xef\xbb\xbf# since May\r\n\r\n  first one \r\nsecond")
    assert mesh.metadata == (("kvbaton-mesh-token", "first one"),)
    assert mesh._tokens.accepted == ["first one", "second"]


@pytest.mark.parametrize(
    ("data", "reason"),
    [(b"\n \n", "no token"), ("secret".encode("utf-16"), "line 1"), ("a\nsecreté".encode(), "line 2")],
)
def test_a_bad_token_file_stops_a_start_and_later_changes_nothing(tmp_path, caplog, data, reason):
    with pytest.raises(StartupError, match=f"--mesh-token-file .*{reason}"):
        shown(tmp_path / "tokens", data)
    mesh = shown(tmp_path / "tokens", b"good")
    (tmp_path / "tokens").write_bytes(data)
    assert mesh.metadata == (("kvbaton-mesh-token", "good"),)
    assert reason in caplog.text
    assert "secret" not in caplog.text.replace(str(tmp_path), "")


def test_settings_that_do_not_fit_are_refused(tmp_path, issued):
    old, new = issued
    for options, message in (
        ({"mesh_token": "a", "mesh_token_file": "b"}, "set one"),
        ({"mesh_token_file": str(tmp_path / "none")}, "No such file"),
        ({"mesh_cert": "a", "mesh_key": "b"}, "--mesh-cert, --mesh-key and --mesh-ca go together"),
        (mount(tmp_path / "a", old | {"key": new["key"]}), "a PEM certificate and its key"),
        (mount(tmp_path / "b", old | {"ca": b""}), "--mesh-ca must name a PEM certificate"),
        ({"host": "[::]"}, "without brackets"),
    ):
        with pytest.raises(StartupError, match=message):
            Mesh(KvStoreSettings(**options))


async def reaches(channel):
    try:
        await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10)
    except grpc.aio.AioRpcError as error:
        assert error.code() is grpc.StatusCode.UNAVAILABLE
        return False
    return True


async def test_servers_and_channels_follow_renewed_certificates(tmp_path, issued, caplog):
    old, new = issued
    ours, theirs = (Mesh(KvStoreSettings(**mount(tmp_path / name, old))) for name in ("ours", "theirs"))
    async with AsyncExitStack() as stack:
        address = f"127.0.0.1:{await theirs.listen(server := theirs.server(), 0)}"
        stack.push_async_callback(server.stop)
        stub = health_pb2_grpc.HealthStub(await stack.enter_async_context(ours.channel(address)))
        watch = stub.Watch(health_pb2.HealthCheckRequest())
        assert (await watch.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING

        mount(tmp_path / "theirs", old | {"cert": new["cert"]})  # half way through a rewrite
        assert await reaches(await stack.enter_async_context(ours.channel(address)))
        assert "stays in force" in caplog.text

        mount(tmp_path / "theirs", new)
        stale = await stack.enter_async_context(ours.channel(address))
        assert not await reaches(stale)
        waiting = asyncio.create_task(stale.channel_ready())
        await asyncio.sleep(0)
        mount(tmp_path / "ours", new)
        assert await reaches(stale)
        await asyncio.wait_for(waiting, 10)

        # It trusts the server, which no longer trusts it.
        outsider = Mesh(KvStoreSettings(**mount(tmp_path / "outsider", old | {"ca": new["ca"]})))
        assert not await reaches(await stack.enter_async_context(outsider.channel(address)))
        await server.set_ready(True)
        assert (await watch.read()).status == health_pb2.HealthCheckResponse.SERVING


async def test_an_http_server_follows_a_renewed_certificate(tmp_path, issued):
    paths = mount(tmp_path, issued[0])
    context = Certificates("tls", paths["mesh_cert"], paths["mesh_key"]).http_server()
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname, client.verify_mode = False, ssl.CERT_NONE
    async with await asyncio.start_server(lambda _, each: each.close(), "127.0.0.1", ssl=context) as server:
        for files in issued:
            mount(tmp_path, files)
            _, writer = await asyncio.open_connection(*server.sockets[0].getsockname(), ssl=client)
            served = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
            writer.close()
            assert served == ssl.PEM_cert_to_DER_cert(files["cert"].decode())

import asyncio
import base64
import json
import shutil
import ssl

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes.aio import client

from kvbaton.kube.credentials import complete, self_signed


@pytest.fixture
async def cluster():
    """A Secret that does not exist yet, and a way to complete it."""
    stored = {}

    async def secret(request):
        if request.content_type == "application/apply-patch+yaml":
            stored.setdefault("metadata", {"resourceVersion": "1"})
        elif request.method == "PATCH":
            patch = json.loads(await request.text())
            if (version := patch["metadata"]["resourceVersion"]) != stored["metadata"]["resourceVersion"]:
                return web.json_response({}, status=409)
            stored["metadata"] |= patch["metadata"] | {"resourceVersion": version + "1"}
            stored["data"] = stored.get("data", {}) | patch["data"]
        return web.json_response(stored, status=200 if stored else 404)

    app = web.Application()
    app.router.add_route("*", "/api/v1/namespaces/ns/secrets/keys", secret)
    async with (
        TestServer(app) as server,
        client.ApiClient(client.Configuration(host=f"http://127.0.0.1:{server.port}")) as connection,
    ):
        yield stored, lambda **fresh: complete(connection, "ns", {"name": "keys"}, fresh)


async def test_only_what_is_missing_is_added(cluster):
    stored, fill = cluster
    assert await fill(a=b"first") == {"a": b"first"}
    assert await fill(a=b"second", b=b"second") == {"a": b"first", "b": b"second"}
    assert [base64.b64decode(each) for each in stored["data"].values()] == [b"first", b"second"]


async def test_pods_that_start_together_get_the_same_values(cluster):
    stored, fill = cluster
    results = await asyncio.gather(*(fill(a=bytes([number])) for number in range(4)))
    assert results == [{"a": base64.b64decode(stored["data"]["a"])}] * 4


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
async def test_the_certificate_is_its_own_authority_for_the_longest_name(tmp_path):
    host = f"{'s' * 63}.{'n' * 63}.svc"
    trusting = ssl.create_default_context(cadata=self_signed(host, tmp_path)["tls.crt"].decode())
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(tmp_path / "tls.crt", tmp_path / "tls.key")
    async with await asyncio.start_server(
        lambda _, writer: writer.close(), "127.0.0.1", ssl=serving
    ) as server:
        _, writer = await asyncio.open_connection(
            *server.sockets[0].getsockname(), ssl=trusting, server_hostname=host
        )
        assert writer.get_extra_info("peercert")["subjectAltName"] == (("DNS", host),)
        writer.close()

import base64
import json
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes.aio import client

from kvbaton.scaler.metrics_api.registration import MANIFEST, PATIENCE_ROUNDS, SHARED_LABEL, Registration

NAME = "v1beta1.external.metrics.k8s.io"
SHARED = {SHARED_LABEL: "true"}
OWNER = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "name": "role"}


def manifest(namespace, **metadata):
    service = {"namespace": namespace, "name": "scaler", "port": 10250}
    spec = {"groupPriorityMinimum": 100, "versionPriority": 100, "service": service}
    return {"kind": "APIService", "metadata": {"name": NAME} | metadata, "spec": spec}


@pytest.fixture
async def cluster(tmp_path):
    cluster = SimpleNamespace(stored=None, writes=[])
    (tmp_path / MANIFEST).write_text(json.dumps(manifest("ours", ownerReferences=[OWNER], labels=SHARED)))
    (tmp_path / "tls.crt").write_text("first")

    async def role(_):
        return web.json_response({"metadata": {"uid": "7"}})

    async def read(_):
        return web.json_response(cluster.stored, status=200 if cluster.stored else 404)

    async def apply(request):
        assert request.content_type == "application/apply-patch+yaml"
        cluster.stored = json.loads(await request.text())
        cluster.writes.append((request.query["force"], cluster.stored["metadata"].get("resourceVersion")))
        cluster.stored["metadata"]["resourceVersion"] = str(len(cluster.writes))
        return web.json_response(cluster.stored)

    app, path = web.Application(), f"/apis/apiregistration.k8s.io/v1/apiservices/{NAME}"
    app.router.add_get("/apis/rbac.authorization.k8s.io/v1/clusterroles/role", role)
    app.router.add_get(path, read)
    app.router.add_patch(path, apply)
    async with (
        TestServer(app) as server,
        client.ApiClient(client.Configuration(host=f"http://127.0.0.1:{server.port}")) as connection,
    ):
        cluster.register = Registration(connection, tmp_path).register
        yield cluster


async def test_a_free_apiservice_is_made_once_and_follows_the_certificate(cluster, tmp_path):
    for authority in ("first", "first", "second"):
        (tmp_path / "tls.crt").write_text(authority)
        assert await cluster.register() is None
        assert base64.b64decode(cluster.stored["spec"]["caBundle"]).decode() == authority
    assert cluster.stored["metadata"]["ownerReferences"] == [OWNER | {"uid": "7"}]
    # Either write would fail if someone else had come between it and the read.
    assert cluster.writes == [("false", None), ("true", "1")]


def available(status):
    return {"status": {"conditions": [{"type": "Available", "status": status}]}}


async def test_that_of_a_stranger_is_left_alone_even_if_it_is_down(cluster):
    cluster.stored = manifest("keda", resourceVersion="5") | available("False")
    for _ in range(2 * PATIENCE_ROUNDS):
        assert "the Service keda/scaler provides it" in await cluster.register()
    assert not cluster.writes


async def test_that_of_another_release_is_taken_only_when_it_stays_down(cluster):
    down = ["False"] * PATIENCE_ROUNDS
    for namespace, statuses in [("second", [*down, "True", *down]), ("third", down)]:
        for status in statuses:
            cluster.stored = manifest(namespace, resourceVersion="5", labels=SHARED) | available(status)
            assert await cluster.register() is None
    assert not cluster.writes
    await cluster.register()
    assert (cluster.writes, cluster.stored["spec"]["service"]["namespace"]) == ([("true", "5")], "ours")

import json
import shutil
import ssl
import subprocess
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer, unused_port
from kubernetes.aio import client
from prometheus_client import CollectorRegistry, generate_latest

from kvbaton.scaler.demand import KV_PERCENT, OPEN_STREAMS, WAITING_REQUESTS, Demand
from kvbaton.scaler.metrics_api import other_releases
from kvbaton.scaler.metrics_api.server import MetricsApi

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make certificates")
HPA = {"X-Remote-User": "hpa"}
STREAMS = f"/namespaces/ours/{OPEN_STREAMS}"


@pytest.fixture(scope="module")
def certs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certs")
    for file, name, signer in [
        ("ca", "ca", None),
        ("next-ca", "next-ca", None),
        ("tls", "scaler", None),
        ("proxy", "front-proxy", "ca"),
        ("sibling", "someone-else", "ca"),
        ("next-proxy", "front-proxy", "next-ca"),
    ]:
        command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
        command += f" -keyout {file}.key -out {file}.crt"
        command += f" -CA {signer}.crt -CAkey {signer}.key" if signer else ""
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
async def rig(certs, monkeypatch):
    rig = SimpleNamespace(reviews=[], authority="ca")

    async def published(_):
        data = {
            "client-ca-file": (certs / f"{rig.authority}.crt").read_text(),
            "allowed-names": '["front-proxy"]',
            "username-headers": '["X-Remote-User"]',
            "group-headers": '["X-Remote-Group"]',
            "extra-headers-prefix": '["X-Remote-Extra-"]',
        }
        return web.json_response({"data": {f"requestheader-{name}": value for name, value in data.items()}})

    async def review(request):
        rig.reviews.append(spec := (await request.json())["spec"])
        return web.json_response({"spec": spec, "status": {"allowed": spec["user"] == "hpa"}}, status=201)

    async def their_metrics(request):
        if request.match_info["where"] != "theirs/other":
            raise web.HTTPNotFound
        registry, theirs = CollectorRegistry(auto_describe=True), Demand("other", samples=1)
        registry.register(theirs)  # with no sample yet, as in a scaler that starts
        theirs.add({OPEN_STREAMS: 7, WAITING_REQUESTS: 9})
        return web.Response(
            body=generate_latest(registry.restricted_registry(request.query.getall("name[]")))
        )

    async def get(path, caller="proxy", headers=HPA):
        tls = ssl.create_default_context(cafile=certs / "tls.crt")
        tls.check_hostname = False
        if caller:
            tls.load_cert_chain(certs / f"{caller}.crt", certs / f"{caller}.key")
        url = f"https://127.0.0.1:{port}/apis/external.metrics.k8s.io/v1beta1{path}"
        async with aiohttp.ClientSession() as session, session.get(url, ssl=tls, headers=headers) as response:
            return response.status, json.loads(await response.text())

    app, port, demand = web.Application(), unused_port(), Demand("mine", samples=1)
    app.router.add_get(
        "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication", published
    )
    app.router.add_post("/apis/authorization.k8s.io/v1/subjectaccessreviews", review)
    app.router.add_get("/scalers/{where:.+}", their_metrics)
    demand.add({OPEN_STREAMS: 2.5})
    async with (
        TestServer(app) as cluster,
        client.ApiClient(client.Configuration(host=f"http://127.0.0.1:{cluster.port}")) as connection,
    ):
        monkeypatch.setattr(
            other_releases, "URL", f"{cluster.make_url('/scalers')}/{{namespace}}/{{release}}"
        )
        rig.server, rig.get = MetricsApi(demand, connection, "ours", certs), get
        await rig.server.start("127.0.0.1", port)
        yield rig
        await rig.server.stop()


async def test_the_proxy_gets_a_value_for_a_user_whom_the_cluster_allows(rig):
    headers = [*HPA.items(), ("X-Remote-Group", "a"), ("X-Remote-Group", "b"), ("X-Remote-Extra-K%2fid", "7")]
    status, body = await rig.get(f"{STREAMS}?labelSelector=release%3Dmine", headers=headers)
    assert (status, body["items"][0]["value"]) == (200, "2500m")
    (review,) = rig.reviews
    assert (review["groups"], review["extra"]) == (["a", "b"], {"k/id": ["7"]})
    assert review["resourceAttributes"].items() > {"namespace": "ours", "resource": OPEN_STREAMS}.items()


async def test_another_release_s_signal_comes_from_its_own_scaler(rig):
    _, body = await rig.get(f"/namespaces/theirs/{OPEN_STREAMS}?labelSelector=release%3Dother")
    assert [(each["value"], each["metricLabels"]) for each in body["items"]] == [
        ("7000m", {"release": "other"})
    ]
    assert rig.reviews[0]["resourceAttributes"]["namespace"] == "theirs"


@pytest.mark.parametrize("caller", [None, "next-proxy"])
async def test_a_caller_without_a_certificate_of_the_authority_cannot_connect(rig, caller):
    with pytest.raises(aiohttp.ClientConnectionError):
        await rig.get(STREAMS, caller)


@pytest.mark.parametrize(
    ("caller", "headers", "status"),
    [("sibling", HPA, 401), ("proxy", {}, 401), ("proxy", {"X-Remote-User": "intern"}, 403)],
)
@pytest.mark.parametrize("path", ["", STREAMS])
async def test_other_callers_are_refused(rig, path, caller, headers, status):
    assert (await rig.get(path, caller, headers))[0] == status


async def test_a_rotated_authority_replaces_the_old_one(rig):
    rig.authority = "next-ca"
    await rig.server.load_trust()
    assert (await rig.get(STREAMS, "next-proxy"))[0] == 200
    with pytest.raises(aiohttp.ClientConnectionError):
        await rig.get(STREAMS, "proxy")


@pytest.mark.parametrize(
    ("path", "status"),
    [
        (f"/namespaces/theirs/{OPEN_STREAMS}", 503),
        (f"{STREAMS}?labelSelector=release%3Dother", 503),
        (f"/namespaces/theirs/{KV_PERCENT}?labelSelector=release%3Dother", 503),
        (f"{STREAMS}?labelSelector=release%3Dnot.a/name", 404),
        (f"/namespaces/not.a.name/{OPEN_STREAMS}", 404),
        ("/namespaces/ours/queue_depth", 404),
        (f"/namespaces/ours/{KV_PERCENT}", 503),
    ],
)
async def test_what_it_cannot_measure_is_an_error_and_not_a_zero(rig, path, status):
    code, body = await rig.get(path)
    assert (code, body["kind"]) == (status, "Status")

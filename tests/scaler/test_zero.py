import asyncio

from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes.aio import client

from kvbaton.config.settings import ScalerSettings
from kvbaton.scaler.pods import zero
from kvbaton.scaler.pods.zero import Idleness, Zero


def seconds_with_pods(*, requests, loads_in=20, unknown=(), by_hand=()):
    """When the workers have pods, with 10 idle seconds and 100 to start. At first they have none."""
    idleness, started, seconds = Idleness(10, 100, now=0), None, []
    for now in range(300):
        started = now if now in by_hand else started
        has_pods, active = started is not None, None if now in unknown else now in requests
        serving = has_pods and now - started >= loads_in
        if idleness.wanted(now, active=active, has_pods=has_pods, serving=serving):
            started = started if has_pods else now
            seconds.append(now)
        else:
            started = None
    return seconds


def test_workers_stay_from_the_first_request_until_they_have_been_idle():
    assert seconds_with_pods(requests=()) == []
    assert seconds_with_pods(requests=[*range(50, 80), 88]) == [*range(50, 98)]


def test_a_worker_loads_to_the_end_without_its_client_but_not_for_ever():
    assert seconds_with_pods(requests=[50]) == [*range(50, 80)]
    assert seconds_with_pods(requests=[50], loads_in=1000) == [*range(50, 160)]
    assert seconds_with_pods(requests=(), by_hand=[200]) == [*range(200, 230)]


def test_nothing_changes_while_requests_cannot_be_counted():
    assert seconds_with_pods(requests=(), unknown=range(300)) == []
    assert seconds_with_pods(requests=[50], unknown=range(75, 200)) == [*range(50, 209)]


async def test_only_a_deployment_at_zero_is_woken_and_a_refusal_is_tried_again(monkeypatch):
    monkeypatch.setattr(zero, "ROUND_SECONDS", 0)
    specs, conflicts = {"prefill": {}, "decode": {"replicas": 3}}, [409]  # Kubernetes leaves a zero out

    async def scale(request):
        name = request.match_info["name"].rpartition("/")[2]
        if request.method == "PUT":
            if conflicts:
                return web.json_response({}, status=conflicts.pop())
            specs[name] = (await request.json())["spec"]
        return web.json_response({"spec": specs[name]})

    app = web.Application()
    app.router.add_route(
        "*", "/apis/apps/v1/namespaces/ns/{name:deployments/prefill|statefulsets/decode}/scale", scale
    )
    settings = ScalerSettings(
        scheduler="", tokenizer_metrics="", release="", deployments="prefill,statefulset/decode"
    )
    async with (
        TestServer(app) as server,
        client.ApiClient(client.Configuration(host=f"http://127.0.0.1:{server.port}")) as connection,
    ):
        await asyncio.wait_for(Zero(connection, "ns", settings).tend(lambda: False, lambda: False), 10)
    assert specs == {"prefill": {"replicas": 1}, "decode": {"replicas": 3}}

from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes.aio import client

from kvbaton.kube.api import COMPONENT_LABEL
from kvbaton.scaler.pods.groups import RANK_LABEL, follow_leaders


async def test_each_node_s_set_gets_the_size_of_its_own_role_s_leaders():
    # The last has lost its leaders, as in the middle of an upgrade.
    sizes = {"decode-0": 3, "decode-1": 1, "decode-2": 3, "prefill-0": 0, "prefill-1": 2, "unified-1": 5}
    written = {}

    def stateful_set(name):
        labels = dict(zip((COMPONENT_LABEL, RANK_LABEL), name.split("-"), strict=True))
        spec = {"replicas": sizes[name], "selector": {}, "template": {}}
        return {"metadata": {"name": name, "labels": labels}, "spec": spec}

    async def listed(request):
        assert request.query["labelSelector"] == "kvbaton/workers-of=llm"
        return web.json_response({"items": list(map(stateful_set, sizes))})

    async def scale(request):
        written[request.match_info["name"]] = (await request.json())["spec"]["replicas"]
        return web.json_response({})

    app = web.Application()
    app.router.add_get("/apis/apps/v1/namespaces/ns/statefulsets", listed)
    app.router.add_patch("/apis/apps/v1/namespaces/ns/statefulsets/{name}/scale", scale)
    async with (
        TestServer(app) as server,
        client.ApiClient(client.Configuration(host=f"http://127.0.0.1:{server.port}")) as connection,
    ):
        await follow_leaders(connection, "ns", "llm")
    assert written == {"decode-1": 3, "prefill-1": 0}

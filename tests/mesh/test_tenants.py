"""Through two API servers and the split, no tenant can hit, read, resume or abort what is another's."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, nullcontext

import aiohttp
import openai
import pytest

from kvbaton.client import AsyncClient
from kvbaton.errors import RequestError
from tests.mesh.rig import eventually
from tests.mesh.test_tier_kinds import OPTIONS, PROMPT, always_load, forget, swap  # noqa: F401
from tests.mesh.test_tiers import stored
from tests.worker.kv_tiers.mooncake_server import mooncake_store, needs_mooncake

TENANTS = """
tenants:
  a: {keys: [a, a2]}
  b: {keys: [b]}
  c: {keys: [c]}
  d: {keys: [d]}
  friend: {keys: [friend], cache_group: a}
  limited: {keys: [limited], requests_per_minute: 3, max_concurrency: 1}
  default: {keys: [default]}
"""
LONG = {"max_tokens": 1500, "ignore_eos": True}


@pytest.fixture
async def fleet(real, checkpoints, tmp_path):
    (keys := tmp_path / "keys").write_text(TENANTS)
    async with AsyncExitStack() as stack:

        async def start(*workers, api_server=None, **options):
            settings = {"api_keys": str(keys)} | (api_server or {})
            await real.serve(checkpoints / "text", *workers, api_server=settings, **options)
            real.servers = real.api_server, await real.add_api_server()

        def grpc_of(key, server=0):
            stack.push_async_exit(client := AsyncClient(real.servers[server].address, api_key=key))
            return client

        real.begin, real.grpc_of = start, grpc_of
        real.http_of = lambda key, server=0: real.servers[server].http.with_options(api_key=key)
        yield real


async def code_of(call):
    with pytest.raises(RequestError) as caught:
        await call
    return caught.value.code.name


@pytest.mark.parametrize(
    "storage", ["disk", pytest.param("shared", marks=[needs_mooncake, pytest.mark.slow])]
)
async def test_in_each_tier_a_prefix_is_hit_by_its_owner_alone(fleet, tmp_path, storage):
    async def hits(worker, key):
        before = Counter(worker.hits)
        answer = await fleet.grpc_of(key).generate(PROMPT, max_tokens=2, ignore_eos=True)
        found = Counter(worker.hits) - before
        assert found.total() == answer.cached_tokens
        return list(found)

    with mooncake_store() if storage == "shared" else nullcontext() as store:
        place = {"shared_cache": store.url} if store else {"disk_cache": str(tmp_path / "disk")}
        await fleet.begin("p1", **OPTIONS | place)
        await fleet.add("d1", shared_cache=None, disk_cache=None, prefix_cache=False)
        await eventually(lambda: fleet.dispatcher.fleet.workers == 2)
        worker = fleet.workers["p1"]
        assert [await hits(worker, key) for key in ("a", "default", "friend")] == [[], [], ["pool"]]
        await stored(fleet)
        for stranger, tier in (("b", "host"), ("c", storage)):
            await forget(worker, host=tier != "host")
            assert [await hits(worker, key) for key in (stranger, "a2")] == [[], [tier]]
        worker = await swap(fleet, "p1", "p2", shared_cache=None, disk_cache=None)
        assert [await hits(worker, key) for key in ("d", "a")] == [[], ["peer"]]


async def test_a_session_is_its_tenants_and_those_from_before_tenants_are_the_defaults(fleet):
    await fleet.begin("p1", "d1")
    session = await fleet.grpc_of("a").open_session()
    first = await fleet.grpc_of("a").generate([5, 6, 7], session_id=session, max_tokens=2, ignore_eos=True)
    for key in ("b", "friend", "default"):
        other = fleet.grpc_of(key, 1)
        assert await code_of(other.generate([8], session_id=session, max_tokens=1)) == "NOT_FOUND"
        assert await code_of(other.close_session(session)) == "NOT_FOUND"
        with pytest.raises(openai.NotFoundError):
            await fleet.http_of(key).delete(f"/sessions/{session}", cast_to=object)
    second = await fleet.grpc_of("a2", 1).generate([8], session_id=session, max_tokens=1)
    assert second.prompt_tokens == first.prompt_tokens + 2 + 1

    fleet._api_server = fleet._api_server | {"api_keys": None}
    old = await (await fleet.add_api_server()).client.open_session()
    assert await code_of(fleet.grpc_of("a").close_session(old)) == "NOT_FOUND"
    await fleet.grpc_of("default").close_session(old)


async def test_a_response_is_its_tenants_and_others_cannot_evict_it(fleet):
    await fleet.begin("p1", "d1", api_server={"response_store_mib": 1})
    own, other = fleet.http_of("a").responses, fleet.http_of("b", 1).responses
    done = await own.create(input="A secret", max_output_tokens=4, extra_body={"ignore_eos": True})
    fleet.workers["d1"].model.delay = 0.02
    stream = await own.create(
        input="Hi", background=True, stream=True, max_output_tokens=400, extra_body={"ignore_eos": True}
    )
    running = (await anext(stream)).response
    for call in (
        other.retrieve(done.id),
        other.input_items.list(done.id),
        other.delete(done.id),
        other.create(input=[{"type": "item_reference", "id": done.output[0].id}]),
        other.retrieve(running.id, stream=True),
        other.create(input="Hi", extra_headers={"Last-Event-ID": f"{running.id}:0"}),
        other.cancel(running.id),
    ):
        with pytest.raises(openai.NotFoundError):
            await call
    with pytest.raises(openai.BadRequestError, match="names nothing that is stored"):
        await other.create(input="And?", previous_response_id=done.id)
    assert (await fleet.http_of("a2", 1).responses.cancel(running.id)).status == "cancelled"
    await stream.close()
    large = {
        "tools": [{"type": "function", "name": "f", "description": "x" * 400_000}],
        "tool_choice": "none",
    }
    evicted, *_ = [await other.create(input="Hi", max_output_tokens=1, **large) for _ in range(4)]
    with pytest.raises(openai.NotFoundError):
        await other.retrieve(evicted.id)
    assert (await own.retrieve(done.id)).output_text == done.output_text


async def test_an_id_names_only_the_tenants_own_request(fleet):
    await fleet.begin("p1", "d1")
    fleet.workers["d1"].model.delay = 0.02
    streams = {key: fleet.grpc_of(key).stream("Once", request_id="same", **LONG) for key in ("a", "default")}
    for stream in streams.values():
        await anext(stream)
    assert [await fleet.grpc_of("b", server).abort("same") for server in (0, 1)] == [False, False]
    assert await fleet.grpc_of("default", 1).abort("same")
    assert [chunk async for chunk in streams["default"]][-1].finish_reason == "abort"
    assert await code_of(fleet.grpc_of("a").generate("Once", request_id="same")) == "ALREADY_EXISTS"
    assert await fleet.grpc_of("a2", 1).abort("same")
    assert [chunk async for chunk in streams["a"]][-1].finish_reason == "abort"


async def test_only_its_key_resumes_a_stream_and_anothers_abort_does_not_end_it(fleet):
    await fleet.begin("p1", "d1")

    async def post(server, key, after=""):
        body = {"prompt": "Once", "max_tokens": 20, "ignore_eos": True, "stream": True}
        headers = {"Authorization": f"Bearer {key}", "Last-Event-ID": after, "X-Request-Id": "same"}
        async with http.post(
            f"{fleet.servers[server].url}/v1/completions", json=body, headers=headers
        ) as reply:
            return reply.status, await reply.text()

    fleet.workers["d1"].model.delay = 0.002
    async with aiohttp.ClientSession() as http:
        first = (await post(0, "a"))[1].split("\n")[0].removeprefix("id: ")
        status, text = await post(1, "b", first)
        assert status == 409 and "cannot_resume" in text
        await fleet.grpc_of("b").abort("same")
        assert '"finish_reason":"length"' in (await post(1, "a", first))[1]


async def test_limits_hold_for_all_api_servers_together(fleet):
    await fleet.begin("p1", "d1")
    fleet.workers["d1"].model.delay = 0.02
    here, there = (fleet.grpc_of("limited", server) for server in (0, 1))
    heard = fleet.servers[1].server._frontend._limits
    await anext(stream := here.stream("Once", **LONG))
    await eventually(lambda: heard._open_anywhere("limited"))
    with pytest.raises(RequestError, match="max_concurrency"):
        await there.generate("Once", max_tokens=1)
    await stream.aclose()
    await eventually(lambda: not heard._open_anywhere("limited"))
    for _ in range(2):
        await there.generate("Once", max_tokens=1)
    await asyncio.sleep(0.2)
    for client in (here, there):
        with pytest.raises(RequestError, match="requests_per_minute"):
            await client.generate("Once", max_tokens=1)


async def test_a_quiet_tenant_is_served_while_a_flood_holds_every_slot_that_it_can(fleet):
    await fleet.begin("p1", "d1", max_running=4, reserve_tokens=16)
    fleet.workers["d1"].model.delay = 0.02
    flood = [asyncio.create_task(fleet.grpc_of("b").generate("Once", **LONG)) for _ in range(12)]
    await eventually(lambda: fleet.dispatcher.fleet.waiting == 9 and fleet.dispatcher.fleet.running == 3)
    await fleet.grpc_of("a", 1).generate("Twice", max_tokens=3, ignore_eos=True)
    assert all(each.cancel() for each in flood)
    await asyncio.wait(flood)

"""One API server's part in tenants' limits, priorities, memory and usage."""

import asyncio
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anthropic
import grpc
import openai
import pytest
import yaml
from prometheus_client import REGISTRY

from kvbaton.client import AsyncClient
from kvbaton.config import watched_file
from kvbaton.errors import RequestError
from kvbaton.tokenizer import rate_limits
from kvbaton.tokenizer.admission.budget import Budget
from kvbaton.tokenizer.protocol.tenant import Tenant
from kvbaton.v1.scheduler_pb2 import UsageReport
from tests.tokenizer.scripted import CHAT, MODEL, serving, until


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.monotonic())
    monkeypatch.setattr(rate_limits, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def tenants(tmp_path):
    @asynccontextmanager
    async def start(settings=None, **limits):
        """Tenant `a` has the limits. Each one's key is its name."""
        listed = {"a": {"keys": ["a"]} | limits, "b": {"keys": ["b"]}}
        (path := tmp_path / "keys").write_text(yaml.dump({"tenants": listed}))
        async with serving(api_keys=str(path), **settings or {}) as server:
            yield server

    return start


async def ask(server, key="a", headers=None, **fields):
    """The status, and `Retry-After` if there is one."""
    body, headers = (
        {"prompt": [1] * 10, "max_tokens": 2} | fields,
        {"Authorization": f"Bearer {key}"} | (headers or {}),
    )
    async with server.http.post("/v1/completions", json=body, headers=headers) as reply:
        await reply.read()
        return (reply.status, int(reply.headers["Retry-After"])) if reply.status == 429 else reply.status


def sample(name, **labels):
    return REGISTRY.get_sample_value(f"kvbaton_{name}", labels) or 0


async def test_a_refused_request_is_admitted_after_its_retry_after_and_is_no_missed_target(tenants, clock):
    async with tenants({"ttft_ms": 60_000}, requests_per_minute=3) as server:
        missed = sample("target_requests_total", target="all", outcome="missed")
        assert [await ask(server) for _ in range(5)] == [200, 200, 200, (429, 20), (429, 20)]
        assert await ask(server, "b") == 200
        clock.now += 19
        assert await ask(server) == (429, 1)
        clock.now += 1.01
        assert [await ask(server), await ask(server)] == [200, (429, 20)]
        clock.now += 3600  # idle time earns one minute's requests at most
        assert [await ask(server) for _ in range(4)].count(200) == 3
        assert sample("target_requests_total", target="all", outcome="missed") == missed


async def test_each_api_refuses_in_its_own_way(tenants):
    async with tenants(requests_per_minute=1) as server:
        assert await ask(server) == 200
        with pytest.raises(openai.RateLimitError, match="requests_per_minute of 1"):
            await server.openai.with_options(api_key="a").responses.create(input="a", background=True)
        async with anthropic.AsyncAnthropic(base_url=server.url, api_key="a", max_retries=0) as client:
            with pytest.raises(anthropic.RateLimitError):
                await client.messages.create(model=MODEL, max_tokens=2, messages=CHAT)
        async with AsyncClient(server.address, api_key="a") as client:
            with pytest.raises(RequestError) as caught:
                await client.generate("a")
        assert caught.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED and 50 < caught.value.retry_after <= 60


async def test_prompts_and_answers_count_and_a_large_call_is_paid_off_afterwards(tenants, clock):
    async with tenants(tokens_per_minute=60) as server:
        before = [sample("tenant_tokens_total", tenant="a", kind=kind) for kind in ("prompt", "completion")]
        assert await ask(server, prompt=[1] * 200, n=2, max_tokens=5) == 200
        assert await ask(server) == (429, 200 + 10 - 60 + 1)
        after = [sample("tenant_tokens_total", tenant="a", kind=kind) for kind in ("prompt", "completion")]
        assert after == [before[0] + 200, before[1] + 10]
        clock.now += 151
        assert await ask(server) == 200


async def test_calls_that_come_together_cannot_all_use_the_same_room(tenants, clock):
    async with tenants(tokens_per_minute=100) as server:
        statuses = await asyncio.gather(*(ask(server, prompt="a " * 2000) for _ in range(8)))
        assert statuses.count(200) == 1


async def test_what_the_server_fails_or_finds_invalid_costs_no_tokens(tenants, clock):
    async with tenants(tokens_per_minute=5) as server:
        assert await ask(server, prompt=[1] * 9000) == 400
        server.engine.script = [RequestError(grpc.StatusCode.UNAVAILABLE, "no worker")]
        assert [await ask(server), await ask(server)] == [503, 503]


async def test_a_call_frees_its_place_however_it_ends(tenants):
    async with tenants(max_concurrency=1) as server:
        script, server.engine.script = server.engine.script, []
        waiting = asyncio.create_task(ask(server, n=3))
        stream = await server.engine.stream()
        assert await ask(server) == (429, 1) and sample("tenant_open_streams", tenant="a") == 3
        waiting.cancel()
        await until(lambda: stream.closed)
        server.engine.script = script
        assert [await ask(server, max_tokens=-1), await ask(server), await ask(server)] == [400, 200, 200]


async def test_calls_on_another_api_server_count_until_it_reports_their_end_or_falls_silent(tenants, clock):
    async with tenants(max_concurrency=1) as server:
        server.engine.on_usage(UsageReport(sender=1, open={"a": 1}))
        assert await ask(server) == (429, 1)
        asyncio.get_running_loop().call_later(0.02, server.engine.on_usage, UsageReport(sender=1))
        assert await ask(server) == 200
        server.engine.on_usage(UsageReport(sender=1, open={"a": 1}))
        clock.now += rate_limits.LEASE_SECONDS + 0.01
        assert await ask(server) == 200


async def test_a_stream_resumes_at_the_limit_but_resuming_is_no_way_around_it(tenants, clock):
    async with tenants(requests_per_minute=1) as server:
        body = {"prompt": [1] * 10, "max_tokens": 2, "stream": True}
        async with server.http.post(
            "/v1/completions", json=body, headers={"Authorization": "Bearer a"}
        ) as reply:
            again = {"Last-Event-ID": (await reply.text()).split("\n")[0].removeprefix("id: ")}
        before = [sample("tenant_tokens_total", tenant="a", kind=kind) for kind in ("prompt", "resumed")]
        assert [await ask(server, headers=again, stream=True) for _ in range(2)] == [200, (429, 60)]
        after = [sample("tenant_tokens_total", tenant="a", kind=kind) for kind in ("prompt", "resumed")]
        assert after == [before[0], before[1] + 10]


async def test_a_limit_that_is_lowered_or_added_counts_fairly_from_then_on(
    tenants, clock, tmp_path, monkeypatch
):
    monkeypatch.setattr(watched_file, "RECHECK_SECONDS", 0)
    async with tenants(tokens_per_minute=2000) as server:
        assert await ask(server, prompt=[1] * 1000) == 200
        script, server.engine.script = server.engine.script, []
        waiting = asyncio.create_task(ask(server, "b"))
        await server.engine.stream(1)
        server.engine.script = script
        (tmp_path / "keys").write_text(
            "tenants: {a: {keys: a, tokens_per_minute: 10}, b: {keys: b, max_concurrency: 1}}"
        )
        before = sample("tenant_requests_total", tenant="b", outcome="rate_limited")
        assert [await ask(server), await ask(server, "b")] == [200, (429, 1)]
        assert sample("tenant_requests_total", tenant="b", outcome="rate_limited") == before + 1
        waiting.cancel()


async def test_a_priority_is_lowered_to_the_ceiling_and_raises_the_weight(tenants):
    async with tenants(highest_priority=2, weight=3) as server:
        for key, priority in (("a", 1000), ("a", 1), ("a", -5), ("b", 1)):
            assert await ask(server, key, priority=priority) == 200
        sent = [
            (each.request.tenant, each.request.priority, each.request.weight)
            for each in server.engine.streams
        ]
        assert sent == [("a", 2, 9), ("a", 1, 6), ("a", -5, 3), ("b", 0, 1)]
        assert await ask(server, priority=1001) == 400


async def test_floods_leave_memory_for_another_tenant():
    budget, size = Budget(2**24), 2**14
    for name in "abc":
        with pytest.raises(RequestError, match="other requests fill"):
            while True:
                (await budget.account(Tenant(name)).__aenter__()).take(size)
    async with budget.account(Tenant("quiet")) as account:
        account.take(10 * size)
    assert budget.used_by["quiet"] == 0 < budget.used_by["c"]

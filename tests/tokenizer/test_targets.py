"""How the API server judges requests against the latency targets, and how a refusal for overload looks."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import anthropic
import openai
import pytest
from grpc import StatusCode
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import REGISTRY

from kvbaton.errors import RequestError
from kvbaton.loadgen.answer import Answer
from kvbaton.observability import telemetry as tracing
from kvbaton.tokenizer.outputs import telemetry
from tests.tokenizer.scripted import CHAT, MODEL, serving, until

TARGETS = {"ttft_ms": 1000, "tpot_ms": 25}
NAMES = ("ttft", "tpot", "all")
OVERLOAD = RequestError(StatusCode.RESOURCE_EXHAUSTED, "it would miss its target", retry_after=2)


def value(name, **labels):
    return REGISTRY.get_sample_value(name, labels) or 0


def verdicts():
    return Counter(
        {
            (name, outcome == "met"): value("kvbaton_target_requests_total", target=name, outcome=outcome)
            for name in NAMES
            for outcome in ("met", "missed")
        }
    )


def counted(ttft, tpot):
    return Counter([("ttft", ttft), ("tpot", tpot), ("all", ttft and tpot)])


@pytest.fixture
def play(monkeypatch):
    """Runs a request whose tokens come at given times, on a clock of the test's. With `leaves`, its client does."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(telemetry, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    async def play(server, times, leaves=None):
        clock.now, server.engine.script, index = 0.0, [], len(server.engine.streams)
        streams = value("kvbaton_open_streams")
        call = asyncio.create_task(server.grpc.generate([5], max_tokens=len(times) + bool(leaves)))
        stream = await server.engine.stream(index)
        for clock.now in times:
            before = value("kvbaton_completion_tokens_total")
            stream.feed([7])
            await until(lambda: value("kvbaton_completion_tokens_total") > before)  # noqa: B023
        if leaves:
            clock.now = leaves
            call.cancel()
        await asyncio.wait([call])
        await until(lambda: value("kvbaton_open_streams") == streams)

    return play


async def test_requests_are_judged_as_the_load_generator_does(play, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(tracing, "tracer", provider.get_tracer("test"))
    uneven, slow = [0.9, 0.901, 0.902, 0.97], [0.1, 0.13, 0.16]
    seen = []
    async with serving(**TARGETS) as server:
        for times in ([0.5], [1.1], uneven, slow, [2, 2.01], [2, 3]):
            usage = SimpleNamespace(completion_tokens=len(times))
            answer = Answer(None, 0, 0, [(at, 1) for at in times], usage=usage)
            seen.append(met := (answer.ttft <= 1, (answer.tpot or 0) <= 0.025))
            before = verdicts()
            await play(server, times)
            assert verdicts() - before == counted(*met)
            noted = exporter.get_finished_spans()[-1].attributes
            assert [noted[f"kvbaton.met_target.{name}"] for name in NAMES] == [*met, all(met)]
    assert len(set(seen)) == 4
    assert [value("kvbaton_target_attainment", target=name) for name in NAMES] == [3 / 6, 4 / 6, 2 / 6]
    assert [value("kvbaton_target_seconds", target=name) for name in NAMES[:2]] == [1, 0.025]


@pytest.mark.parametrize(
    ("times", "leaves", "expected"),
    [
        ([], 0.5, Counter()),
        ([0.5, 0.52], 0.53, Counter()),
        ([], 1.5, counted(False, True)),
        ([0.5, 0.52], 9, counted(True, False)),
    ],
)
async def test_a_client_that_leaves_counts_only_if_it_was_kept_waiting(play, times, leaves, expected):
    async with serving(**TARGETS) as server:
        before = verdicts()
        await play(server, times, leaves)
        assert verdicts() - before == expected


async def test_refusals_and_failures_are_misses_and_invalid_requests_are_not():
    failure, missed = RequestError(StatusCode.UNAVAILABLE, "lost"), counted(False, False)
    async with serving(**TARGETS) as server:

        async def outcome(script, **fields):
            server.engine.script, before, shed = script, verdicts(), value("kvbaton_shed_requests_total")
            status, _ = await server.post("/v1/completions", {"prompt": "a"} | fields)
            return status, verdicts() - before, value("kvbaton_shed_requests_total") - shed

        assert await outcome([OVERLOAD]) == (429, missed, 1)
        assert await outcome([7, failure]) == (503, missed, 0)
        assert await outcome([], max_tokens=10**6) == (400, Counter(), 0)
        assert await outcome([], model="other") == (404, Counter(), 0)
        budget = server.server._frontend.budget
        budget.used = budget.capacity
        assert await outcome([]) == (429, missed, 0)
        before = verdicts()
        with pytest.raises(RequestError, match="request-memory-mib"):
            await server.grpc.generate("a")
        assert verdicts() - before == missed


async def test_only_targets_that_are_set_are_counted(play):
    for targets, expected in ({}, []), ({"tpot_ms": 25}, [("tpot", True), ("all", True)]):
        async with serving(**targets) as server:
            before = verdicts()
            await play(server, [5, 5.01])
            assert verdicts() - before == Counter(expected)


@pytest.mark.parametrize("stream", [False, True])
async def test_overload_is_a_retryable_error_in_every_api(api_server, stream):
    api_server.engine.script = [OVERLOAD]
    ours, common = api_server.openai, {"model": MODEL, "stream": stream}
    async with anthropic.AsyncAnthropic(base_url=api_server.url, api_key="unused", max_retries=0) as theirs:
        for call in (
            ours.completions.create(prompt="a", **common),
            ours.chat.completions.create(messages=CHAT, **common),
            ours.responses.create(input="a", **common),
            theirs.messages.create(messages=CHAT, max_tokens=9, **common),
        ):
            with pytest.raises((openai.RateLimitError, anthropic.RateLimitError), match="miss its") as caught:
                await call
            assert caught.value.response.headers["Retry-After"] == "2"
    with pytest.raises(RequestError) as refused:
        await (anext(api_server.grpc.stream("a")) if stream else api_server.grpc.generate("a"))
    assert (refused.value.code, refused.value.retry_after) == (StatusCode.RESOURCE_EXHAUSTED, 2)


async def test_a_background_response_that_is_refused_fails_as_rate_limited(api_server):
    api_server.engine.script = [OVERLOAD]
    responses = api_server.openai.responses
    events = await responses.create(model=MODEL, input="a", background=True, stream=True)
    *_, last = [event async for event in events]
    assert (last.type, last.response.error.code) == ("response.failed", "rate_limit_exceeded")

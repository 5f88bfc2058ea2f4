"""The scaler's view of a real API server."""

import asyncio

from grpc import StatusCode
from prometheus_client import start_http_server

from kvbaton.errors import RequestError
from kvbaton.scaler import sources
from kvbaton.scaler.demand import ACTIVE, OPEN_STREAMS
from kvbaton.scaler.traffic import Traffic
from tests.scaler.closed_loop import settings
from tests.tokenizer.scripted import until


async def test_the_scaler_sees_requests_that_end_between_its_polls(api_server, monkeypatch):
    monkeypatch.setattr(sources, "POLL_SECONDS", 0.01)
    metrics, _ = start_http_server(0, "127.0.0.1")
    scaler = sources.Sources(settings(), None)
    following = asyncio.create_task(scaler.follow_tokenizer(f"127.0.0.1:{metrics.server_port}"))
    try:
        await until(scaler.sample)
        await api_server.post("/v1/completions", {"prompt": "a", "max_tokens": 10**6})
        await api_server.grpc.generate([5] * 10, max_tokens=3)
        api_server.engine.script = [RequestError(StatusCode.RESOURCE_EXHAUSTED, "full")]
        await api_server.post("/v1/completions", {"prompt": [5] * 20})
        polls = len(scaler._traffic)
        await until(lambda: len(scaler._traffic) > polls + 1)
        assert Traffic.total(scaler._traffic) == Traffic(2, 30, 250, 1, 10, 0, 3, 1, 3)
        assert [scaler.sample(), scaler.sample()] == [{OPEN_STREAMS: 0, ACTIVE: each} for each in (1, 0)]
    finally:
        following.cancel()
        metrics.shutdown()
        metrics.server_close()


def test_a_restarted_api_server_counts_from_zero():
    assert Traffic(offered=3, shed=5).since(Traffic(offered=9)) == Traffic(offered=3, shed=5)

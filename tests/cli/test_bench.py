import argparse
import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from grpc import StatusCode

from kvbaton.cli import bench
from kvbaton.errors import RequestError, StartupError
from kvbaton.loadgen import Spread, Workload, run_load
from tests.tokenizer.scripted import MODEL, serving


async def run(*words):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return await asyncio.to_thread(bench.run, parser.parse_args(words))


@asynccontextmanager
async def endpoint(*steps):
    """Another server, which answers each request with these chunks and pauses."""

    async def complete(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for step in steps:
            if isinstance(step, dict):
                await response.write(f"data: {json.dumps(step)}\r\n\r\n".encode())
            else:
                await asyncio.sleep(step)
        return response

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    async with Server(app, host="127.0.0.1") as server:
        yield Workload(url=f"127.0.0.1:{server.port}", model="any", requests=2)


def chunk(text, tokens=None, finish_reason=None):
    usage = tokens and {"prompt_tokens": 1, "completion_tokens": tokens}
    return {"choices": [{"text": text, "finish_reason": finish_reason}], "usage": usage}


@pytest.mark.parametrize("prompts", ["tokens", "text", "chat"])
async def test_distinct_prompts_are_sent_and_counted_from_usage(capsys, prompts):
    async with serving(api_key="key") as api_server:
        api_server.engine.script = [60000] * 9  # tokens that have no text
        flags = f"--url {api_server.url}/v1/ --api-key key --requests 6 --input-tokens 20 --output-tokens 9 --json"
        assert await run(*flags.split(), "--prompts", prompts, "--rate", "500") == 0
    report = json.loads(capsys.readouterr().out)
    sent = {tuple(stream.request.prompt) for stream in api_server.engine.streams}
    assert (report["model"], report["completed"], report["output_tokens"], len(sent)) == (MODEL, 6, 54, 6)
    assert report["input_tokens"] == sum(map(len, sent))
    assert prompts == "chat" or report["input_tokens"] == 120
    assert 0 < report["first_token_ms"]["p50"] <= report["second_token_ms"]["p50"]


async def test_concurrency_is_a_limit():
    async with serving() as api_server:
        api_server.engine.script = []
        load = asyncio.create_task(
            run_load(Workload(url=api_server.url, requests=3, concurrency=2, output_tokens=1))
        )
        await api_server.engine.stream(1)
        await asyncio.sleep(0.1)
        assert len(api_server.engine.streams) == 2
        for index in range(3):
            (await api_server.engine.stream(index)).feed([100])
        assert (await load).completed == 3


async def test_tokens_of_one_chunk_share_its_wait():
    async with endpoint(0.1, chunk("a", 1), 0.2, chunk("bcde", 5, "length")) as workload:
        report = await run_load(workload)
    assert report.first_token_ms.p50 > 95 and report.second_token_ms.p50 > 295
    assert report.inter_token_ms.mean == pytest.approx(report.inter_chunk_ms.mean / 4)


async def test_usage_in_the_last_chunk_only_is_not_taken_for_a_burst():
    async with endpoint(chunk(""), 0.1, chunk("a"), 0.1, chunk("b"), chunk("", 7, "length")) as workload:
        report = await run_load(workload)
    assert report.output_tokens == 14 and report.first_token_ms.p50 > 95
    assert report.inter_token_ms == report.inter_chunk_ms


@pytest.mark.parametrize(
    ("last", "words"),
    [({"error": {"message": "broke"}}, "broke"), (0, "finish reason"), (chunk("", None, "stop"), "no usage")],
)
async def test_a_broken_stream_is_a_failure(last, words):
    async with endpoint(chunk("a"), last) as workload:
        report = await run_load(workload)
    assert (report.completed, report.failed, report.output_tokens) == (0, 2, 0)
    assert words in next(iter(report.errors))


async def test_the_command_prints_a_table_and_fails_if_requests_do(capsys):
    async with serving() as api_server:
        assert await run("--url", api_server.url, "--requests", "2", "--output-tokens", "3") == 0
        assert "second token" in capsys.readouterr().out
        api_server.engine.script = [RequestError(StatusCode.RESOURCE_EXHAUSTED, "full")]
        with pytest.raises(StartupError, match=r"2 of 2 .* HTTP 429: full"):
            await run("--url", api_server.url, "--requests", "2")
        with pytest.raises(StartupError, match="cannot list the models"):
            await run("--url", api_server.url + "/other")


def test_percentiles_are_by_nearest_rank():
    assert Spread.of([number / 1000 for number in range(200, 0, -1)]) == Spread(100.5, 100, 198, 200)

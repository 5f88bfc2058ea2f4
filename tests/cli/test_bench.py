import argparse
import asyncio
import json
import statistics
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from grpc import StatusCode

from kvbaton.cli import bench
from kvbaton.errors import RequestError, StartupError
from kvbaton.loadgen import Lognormal, Request, Spread, Targets, Workload, find_goodput, run_load
from kvbaton.loadgen.plan import plan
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
    assert report.tpot_ms.mean == pytest.approx(report.inter_token_ms.mean)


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


async def test_with_a_rate_no_request_waits_for_another():
    async with serving() as api_server:
        api_server.engine.script = []
        load = asyncio.create_task(
            run_load(Workload(url=api_server.url, requests=20, rate=1000, output_tokens=1))
        )
        await api_server.engine.stream(19)
        for stream in api_server.engine.streams:
            stream.feed([100])
        assert (await load).completed == 20


async def test_a_wait_for_a_slot_is_reported_and_counts_against_the_target():
    async with endpoint(0.05, chunk("a", 1, "length")) as workload:
        capped = replace(workload, requests=10, rate=1000, concurrency=1)
        (trial,) = (await find_goodput(capped, Targets(ttft_ms=300), trials=1)).trials
    assert trial.report.first_token_ms.p50 < 300 < trial.report.client_wait_ms.max
    assert not trial.passed


async def test_the_turns_of_a_session_wait_for_each_other():
    trace = [Request(0.01 * turn, 8, 1, session=session) for turn in range(3) for session in "ab"]
    async with endpoint(0.1, chunk("a", 1, "length")) as workload:
        report = await run_load(replace(workload, requests=None, trace=trace))
    assert report.completed == 6 and report.seconds > 0.29
    assert report.session_wait_ms.max > 170 and report.rate < 5 / 0.19


def test_drawn_lengths_fit_the_context_and_are_the_same_at_every_rate():
    workload = Workload(
        requests=2000, input_tokens=Lognormal(1000, 1), output_tokens=Lognormal(200, 0.6), seed=1
    )
    slow, quick = (plan(replace(workload, rate=rate), 4096) for rate in (5, 10))
    assert statistics.median(each.input_tokens for each in slow.requests) == pytest.approx(1000, rel=0.1)
    totals = [each.input_tokens + each.output_tokens for each in slow.requests]
    assert max(totals) == 4096 and 100 < slow.clipped <= totals.count(4096)
    assert [replace(each, at=each.at / 2) for each in slow.requests] == quick.requests
    assert quick.requests[-1].at == pytest.approx(200, rel=0.1)


async def test_the_command_searches_with_new_prompts_and_fails_if_no_rate_passes(capsys):
    async with serving() as api_server:
        flags = (
            f"--url {api_server.url} --rate 200 --requests 4 --output-tokens uniform:2:4 --trials 2".split()
        )
        assert await run(*flags, "--ttft-ms", "60000", "--tpot-ms", "60000") == 0
        assert "goodput: at least 400.00 requests/s" in capsys.readouterr().out
        assert len({tuple(stream.request.prompt) for stream in api_server.engine.streams}) == 8
        api_server.engine.script = [RequestError(StatusCode.RESOURCE_EXHAUSTED, "full")]
        with pytest.raises(StartupError, match=r"4 of 4 .* HTTP 429: full"):
            await run(*flags, "--ttft-ms", "60000", "--json")
    (trial,) = json.loads(capsys.readouterr().out)["trials"]
    assert (trial["attainment"], trial["latency_ratio"]) == (0, None)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--trace any --input-tokens 5", "its own lengths"),
        ("--plot any.png", "need a target"),
        ("--ttft-ms 5 --plot any.txt", "must end in"),
        ("--ttft-ms 5 --plot no/such/folder.png", "cannot write"),
        ("--ttft-ms 5 --requests 9 --trial-seconds 2", "leave out --trial-seconds"),
    ],
)
async def test_flags_that_cannot_work_are_refused_before_anything_is_sent(flags, words):
    with pytest.raises(StartupError, match=words):
        await run("--url", "ftp://unused", *flags.split())


@pytest.mark.parametrize(
    "length", ["0", "-3", "1.5", "uniform:9:2", "uniform::2", "lognormal:9:nan", "normal:1:2"]
)
def test_a_bad_length_is_refused(capsys, length):
    bench.add_arguments(parser := argparse.ArgumentParser())
    with pytest.raises(SystemExit):
        parser.parse_args([f"--input-tokens={length}"])
    assert "is no length" in capsys.readouterr().err

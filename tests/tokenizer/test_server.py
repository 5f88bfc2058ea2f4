import asyncio
import logging
import shutil
import signal
import socket
import ssl
import subprocess
import sys

import grpc
import openai
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind
from prometheus_client.parser import text_string_to_metric_families

from kvbaton.client import AsyncClient, RequestError, request
from kvbaton.errors import StartupError
from kvbaton.observability import telemetry
from kvbaton.tokenizer.api.auth import Access
from kvbaton.tokenizer.main import run
from kvbaton.v1.inference_pb2 import GenerateBatchRequest
from kvbaton.v1.inference_pb2_grpc import InferenceStub
from kvbaton.v1.scheduler_pb2 import Fleet
from testing.served import free_port
from tests.tokenizer.scripted import ANSWER, CHAT, END, MODEL, checkpoint, ids, serving, settings_with, until

COMPLETIONS = "/v1/completions"


async def code_of(call):
    with pytest.raises(RequestError) as caught:
        await call
    return caught.value.code


async def health(api_server):
    async with (
        grpc.aio.insecure_channel(api_server.address) as channel,
        api_server.http.get("/health") as response,
    ):
        answer = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        return response.status, answer.status == answer.SERVING


async def test_health_follows_the_fleet(api_server):
    for length, expected in ((0, (503, False)), (64, (200, True)), (0, (503, False))):
        api_server.engine.fleet = Fleet(max_length=length)
        api_server.server.fleet_changed()
        assert await health(api_server) == expected
    await api_server.grpc.generate("Hi")  # in an outage, dispatch decides how long it waits
    assert api_server.engine.request.max_tokens == 63


async def test_a_drain_finishes_open_streams_and_turns_late_arrivals_away(api_server):
    api_server.engine.script = ids("one")
    deltas = api_server.grpc.stream("Hi")
    await anext(deltas)
    drain = asyncio.create_task(api_server.server.drain())
    assert await health(api_server) == (503, False)
    async with AsyncClient(api_server.address, resume_timeout=0) as impatient:
        assert await code_of(impatient.generate("Hi")) == StatusCode.UNAVAILABLE
    async with api_server.http.post(COMPLETIONS, json={"prompt": "Hi"}) as response:
        assert (response.status, response.headers["Retry-After"]) == (503, "1")
    assert not drain.done()
    api_server.engine.streams[0].feed([*ids(" two"), END])
    await asyncio.wait_for(drain, 5)
    assert [(delta.text, delta.finish_reason) async for delta in deltas] == [(" two", "stop")]


async def test_requests_that_outlast_the_drain_get_an_error():
    async with serving(drain_timeout=0.05, resume_timeout=0) as api_server:
        api_server.engine.script = ids("one")
        chunks = await api_server.openai.chat.completions.create(model=MODEL, messages=CHAT, stream=True)
        whole = asyncio.create_task(api_server.grpc.generate("Hi"))
        await api_server.engine.stream(1)
        await api_server.server.drain()
        await api_server.server.stop()
        assert await code_of(whole) == StatusCode.UNAVAILABLE and "outlasted" in str(whole.exception())
        with pytest.raises(openai.APIError, match="outlasted"):
            [chunk async for chunk in chunks]


@pytest.mark.parametrize("api", ["http", "grpc"])
async def test_a_client_that_stops_reading_is_not_buffered_for_and_slows_nobody(api_server, api):
    """16 MB of answers overfill the socket's buffers, so the server must stop taking tokens."""
    api_server.engine.script, api_server.engine.fleet = [], Fleet(max_length=8192)
    prompts, longest = [[5]] * 32, ids("-" * 64)[:1]
    async with grpc.aio.insecure_channel(api_server.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        if api == "http":
            body = {"prompt": prompts, "stream": True}
            asking = asyncio.ensure_future(api_server.http.post(COMPLETIONS, json=body))
        else:
            call = InferenceStub(channel).GenerateBatchStream(
                GenerateBatchRequest(requests=map(request, prompts))
            )
        await api_server.engine.stream(31)
        stalled = list(api_server.engine.streams)
        for _ in range(400):
            for stream in stalled:
                stream.feed(longest * 20)
            await asyncio.sleep(0.002)
        api_server.engine.script = [*ids(ANSWER), END]
        assert (await api_server.grpc.generate("Hi", timeout=5)).text == ANSWER
        await asyncio.sleep(0.2)
        assert all(stream.unread for stream in stalled)
        if api == "http":
            (await asking).close()
        else:
            call.cancel()
        await until(lambda: all(stream.closed for stream in stalled))


async def test_each_key_opens_only_its_own_calls():
    async with serving(api_key="user\n", admin_key="root") as api_server:
        assert await health(api_server) == (200, True)
        for key, status in (("", 401), ("user", 401), ("root", 200)):
            reply = await api_server.http.get("/metrics", headers={"Authorization": f"Bearer {key}"})
            assert reply.status == status
        for key, status in ((None, 401), ("root", 401), ("usér", 401), ("user", 200)):
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            for path in (COMPLETIONS, "/tokenize"):
                assert (await api_server.post(path, {"prompt": "Hi"}, headers=headers))[0] == status
        async with AsyncClient(api_server.address, api_key="root", admin_key="user") as swapped:
            for client in (api_server.grpc, swapped):
                for call in (
                    client.generate("Hi"),
                    anext(client.stream("Hi")),
                    client.abort("x"),
                    client.status(),
                ):
                    assert await code_of(call) == StatusCode.UNAUTHENTICATED
        assert len(api_server.engine.streams) == 1
        async with AsyncClient(api_server.address, api_key="user", admin_key="root") as client:
            assert ((await client.generate("Hi")).text, (await client.status()).queued) == (ANSWER, 7)


def test_without_an_admin_key_only_loopback_is_admin():
    access = Access(settings_with(api_key="user"))
    for peer in ("ipv4:127.0.0.1:5", "ipv6:%5B::1%5D:5", "ipv6:[::ffff:127.0.0.1]:5"):
        access.check_admin("", peer)
    for peer in ("ipv4:192.0.2.1:5", "ipv6:%5B2001:db8::1%5D:5", ""):
        with pytest.raises(RequestError, match="loopback"):
            access.check_admin("Bearer user", peer)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
async def test_both_apis_speak_tls(tmp_path):
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    async with (
        serving(tls_cert=cert, tls_key=key) as api_server,
        AsyncClient(api_server.address, ca_file=cert) as client,
    ):
        assert (await client.generate("Hi")).text == ANSWER
        assert await code_of(api_server.grpc.generate("Hi")) == StatusCode.UNAVAILABLE
        url, context = api_server.url.replace("http", "https"), ssl.create_default_context(cafile=cert)
        assert (await api_server.post(url + COMPLETIONS, {"prompt": "Hi"}, ssl=context))[0] == 200


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(telemetry, "tracer", provider.get_tracer("test"))
    return exporter.get_finished_spans


@pytest.mark.parametrize("api", ["http", "grpc"])
async def test_a_request_is_one_span_below_its_caller(api_server, spans, api):
    headers = {"traceparent": f"00-{7:032x}-{9:016x}-01"}
    if api == "http":
        await api_server.post(COMPLETIONS, {"prompt": "Hi", "max_tokens": 2}, headers=headers)
    else:
        async with grpc.aio.insecure_channel(api_server.address) as channel:
            await InferenceStub(channel).Generate(
                request("Hi", max_tokens=2), metadata=tuple(headers.items())
            )
    tokenize, root = spans()
    assert (root.kind, root.context.trace_id, root.parent.span_id) == (SpanKind.SERVER, 7, 9)
    assert (tokenize.name, tokenize.parent.span_id) == ("tokenize", root.context.span_id)
    assert api_server.engine.request.traceparent == f"00-{7:032x}-{root.context.span_id:016x}-01"
    assert root.attributes["gen_ai.usage.output_tokens"] == 2
    assert root.attributes["gen_ai.response.finish_reasons"] == ("length",)


async def test_failures_close_their_spans_with_the_cause(api_server, spans):
    api_server.engine.script = [RequestError(StatusCode.UNAVAILABLE, "no worker is left")]
    await code_of(api_server.grpc.generate("Hi"))
    await code_of(api_server.grpc.generate("Hi", top_p=2))
    api_server.engine.script = []
    await code_of(api_server.grpc.generate("Hi", timeout=0.3))
    await until(lambda: len(spans()) == 6)
    roots = [span for span in spans() if span.parent is None]
    assert [root.attributes["error.type"] for root in roots] == [
        "unavailable",
        "invalid_argument",
        "cancelled",
    ]
    assert roots[0].status.description == "no worker is left"


async def test_metrics_count_requests_and_show_the_fleet(api_server):
    async def scrape():
        families = text_string_to_metric_families(await (await api_server.http.get("/metrics")).text())
        return {
            (each.name, *each.labels.values()): each.value for family in families for each in family.samples
        }

    api_server.engine.fleet = Fleet(max_length=64, running=3, waiting=4, kv_usage=0.5)
    before = await scrape()
    await api_server.grpc.generate([1, 2, 3], max_tokens=5)
    after = await scrape()
    for key, change in (
        (("kvbaton_prompt_tokens_total",), 3),
        (("kvbaton_completion_tokens_total",), 5),
        (("kvbaton_first_token_seconds_count",), 1),
        (("kvbaton_requests_total", "length"), 1),
        (("kvbaton_open_streams",), 0),
    ):
        assert after[key] - before.get(key, 0) == change
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    assert [after[(f"vllm:{name}",)] for name in gauges] == [3, 4, 0.5]


@pytest.mark.parametrize("log_prompts", [False, True])
async def test_prompts_are_logged_only_on_request_and_on_one_line(caplog, log_prompts):
    caplog.set_level(logging.DEBUG, "kvbaton")
    async with serving(log_prompts=log_prompts) as api_server:
        await api_server.grpc.generate("secret\nforged", request_id="mine")
    assert "'mine'" in caplog.text and "\nforged" not in caplog.text
    assert ("secret" in caplog.text) == log_prompts


async def test_a_busy_port_fails_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with pytest.raises(StartupError, match=f"cannot listen on 127.0.0.1:{port}"):
            await run(settings_with(model="./missing", grpc_port=port))


async def test_the_service_runs_without_torch_refuses_until_ready_and_ends_on_sigterm():
    with socket.socket() as scheduler:
        scheduler.bind(("127.0.0.1", 0))  # it never listens
        program = f"""
import asyncio, logging, sys
from kvbaton.config.settings import TokenizerSettings
from kvbaton.tokenizer.main import run
logging.basicConfig(level="INFO", stream=sys.stdout)
asyncio.run(run(TokenizerSettings(
    model={str(checkpoint().folder)!r}, scheduler="127.0.0.1:{scheduler.getsockname()[1]}", grpc_port=0,
    http_port={free_port()},
)))
sys.exit("torch.nn" in sys.modules)
"""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, **pipes)
        try:
            while b"gRPC at " not in (line := await process.stdout.readline()):
                assert line, await process.stderr.read()
            async with AsyncClient(line.split()[-1].decode()) as client:
                assert await client.tokenize("Hi") == ids("Hi")
                with pytest.raises(RequestError, match="no worker is ready"):
                    await client.generate("Hi")
            process.send_signal(signal.SIGTERM)
            _, errors = await asyncio.wait_for(process.communicate(), 20)
            assert process.returncode == 0 and b"torch" not in errors.lower()
        finally:
            if process.returncode is None:
                process.kill()

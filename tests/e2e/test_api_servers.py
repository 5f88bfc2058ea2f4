"""Streams through an API server process that is killed or frozen, with another replica beside it."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from itertools import islice

import httpx2
import openai
import psutil
import pytest

from kvbaton.client import Client
from testing.served import KVBATON, Served, free_ports, metrics, wait_until
from tests.e2e.probes import ON_CPU

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "Tell me a long story."}]
SAMPLED = {"temperature": 1, "seed": 3, "min_tokens": 60}
TOKEN = ("--mesh-token", "of this test")


@pytest.fixture(scope="module")
def mesh():
    with Served(MODEL, *ON_CPU, *TOKEN) as mesh:
        yield mesh


@contextmanager
def replica(mesh):
    """Another API server of the mesh, as its process, its URL and its gRPC address."""
    http, grpc = free_ports(2)
    scheduler = psutil.Process(mesh.pids()["tokenizer"]).environ()["KVBATON_SCHEDULER"]
    flags = ("--scheduler", scheduler, "--http-port", str(http), "--grpc-port", str(grpc), *TOKEN)
    process, url = subprocess.Popen([*KVBATON, "tokenizer", MODEL, *flags]), f"http://127.0.0.1:{http}"

    def ready():
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{url}/health").is_success

    try:
        wait_until(ready, 120)
        yield process, url, f"127.0.0.1:{grpc}"
    finally:
        process.kill()
        process.wait()


def events(lines):
    """Each event's id and data."""
    for line in lines:
        if line.startswith("id: "):
            event_id = line.removeprefix("id: ")
        elif line.startswith("data: {"):
            yield event_id, json.loads(line.removeprefix("data: "))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_every_kind_of_stream_goes_on_through_the_other_replica(mesh, fault):
    expected = mesh.client.generate(CHAT, max_tokens=60, **SAMPLED).text
    before = metrics(mesh.url)["kvbaton_resumes_total"]
    body, path = {"messages": CHAT, "max_tokens": 60, "stream": True, **SAMPLED}, "/v1/chat/completions"
    with replica(mesh) as (process, url, address), Client([address, mesh.address]) as client:
        doomed, other = (openai.OpenAI(base_url=f"{each}/v1", api_key="unused") for each in (url, mesh.url))
        background = doomed.responses.create(
            input=CHAT, max_output_tokens=60, background=True, stream=True, extra_body=SAMPLED
        )
        chunks = client.stream(CHAT, max_tokens=60, **SAMPLED)
        over_grpc, numbered = [next(chunks)], [next(background) for _ in range(6)]
        with httpx2.stream("POST", url + path, json=body, timeout=60) as reply:
            over_http = list(islice(events(reply.iter_lines()), 4))
            assert mesh.pages_held()
            os.kill(process.pid, fault)
        background.close()
        wait_until(lambda: not mesh.pages_held())

        headers = {"Last-Event-ID": over_http[-1][0]}
        with httpx2.stream("POST", mesh.url + path, json=body, headers=headers, timeout=60) as reply:
            over_http += events(reply.iter_lines())
        over_grpc += chunks
        numbered += other.responses.retrieve(numbered[0].response.id, stream=True, starting_after=5)
    assert "".join(data["choices"][0]["delta"]["content"] for _, data in over_http) == expected
    assert "".join(chunk.text for chunk in over_grpc) == expected
    assert "".join(getattr(event, "delta", "") for event in numbered) == expected
    assert [event.sequence_number for event in numbered] == list(range(len(numbered)))
    assert numbered[-1].response.output_text == expected
    assert metrics(mesh.url)["kvbaton_resumes_total"] == before + 3

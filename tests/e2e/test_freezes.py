"""Processes that stop with their connections open, on a mesh with one of each service."""

import os
import secrets
import signal
from contextlib import contextmanager

import grpc
import pytest

from kvbaton.client import request
from kvbaton.v1.inference_pb2_grpc import InferenceStub
from testing.oracle import greedy
from testing.served import Served, wait_until
from tests.e2e.probes import ON_CPU, alive
from tests.e2e.test_lifecycle import PROMPT, generate

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def mesh(tiny, collector):
    flags = (
        "--peer-timeout",
        8,
        "--kv-tokens",
        16384,
        "--chunk-tokens",
        16384,
        "--otlp-endpoint",
        collector.endpoint,
    )
    # Over tcp a read needs its owner, so freezing the owner leaves it stuck.
    with Served(tiny, *ON_CPU, *flags, environment={"UCX_TLS": "tcp"}) as mesh:
        yield mesh


@contextmanager
def frozen(mesh, name):
    pid = mesh.pids()[name]
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def splits(mesh):
    wait_until(lambda: mesh.ready() == {"prefill-0", "decode-0"})
    before = mesh.workers()["decode-0"].pages_received
    mesh.client.generate([secrets.randbelow(1000) for _ in range(9)], max_tokens=3, **GREEDY)
    return mesh.workers()["decode-0"].pages_received > before


@pytest.mark.slow
def test_a_ucx_read_from_a_frozen_peer_is_quarantined_and_its_request_finishes(mesh, tiny, collector):
    prompt, trace_id = [index % 900 for index in range(12_000)], secrets.token_hex(16)
    with grpc.insecure_channel(mesh.address) as channel:
        parent = [("traceparent", f"00-{trace_id}-00f067aa0ba902b7-01")]
        chunks = InferenceStub(channel).GenerateStream(
            request(prompt, max_tokens=5, **GREEDY), metadata=parent
        )
        wait_until(lambda: (now := mesh.workers())["prefill-0"].running and now["decode-0"].pages_held)
        # Decode is held until the pages are posted, and let go once their owner is frozen.
        with frozen(mesh, "decode-0"):
            tokens = list(next(chunks).token_ids)
            wait_until(lambda: any(span.name == "prefill_forward" for _, span in collector.trace(trace_id)))
            os.kill(mesh.pids()["prefill-0"], signal.SIGSTOP)
        with frozen(mesh, "prefill-0"):
            # On a busy machine, decode was frozen for so long that it must register again.
            wait_until(lambda: (decode := mesh.workers().get("decode-0")) and decode.pages_quarantined, 30)
            assert len(mesh.client.generate([1, 2, 3], max_tokens=3, **GREEDY).token_ids) == 3
        tokens += [token for chunk in chunks for token in chunk.token_ids]
    assert tokens == greedy(tiny, prompt, 5)
    wait_until(lambda: mesh.pages_held() == 0 and splits(mesh))
    failed = {
        span.name
        for _, span in collector.trace(trace_id)
        if span.status.code == span.status.STATUS_CODE_ERROR
    }
    assert "dispatch" in failed


@pytest.mark.slow
def test_while_the_only_store_is_paused_streams_go_on_and_afterwards_the_split_is_back(mesh, tiny):
    wait_until(lambda: splits(mesh))
    pids = mesh.pids()
    chunks = mesh.client.stream([7, 8, 9], max_tokens=1500, **GREEDY)
    tokens = [*next(chunks).token_ids, *next(chunks).token_ids]
    with frozen(mesh, "kvstore-0"):
        assert list(mesh.client.generate([4, 5, 6], max_tokens=8, **GREEDY).token_ids) == greedy(
            tiny, [4, 5, 6], 8
        )
        tokens += [token for chunk in chunks for token in chunk.token_ids]
    assert (len(tokens), tokens[:8]) == (1500, greedy(tiny, [7, 8, 9], 8))
    wait_until(lambda: splits(mesh))
    wait_until(lambda: mesh.pages_held() == 0)
    assert mesh.pids() == pids


@pytest.mark.slow
def test_a_fall_back_to_tcp_is_reported_and_ctrl_c_leaves_no_process(mesh, tiny):
    """It stops the mesh, so it comes last."""
    assert generate(mesh) == greedy(tiny, PROMPT, 10)
    assert mesh.workers()["decode-0"].transport == "tcp"
    assert "WARNING decode-0: pages from prefill-0 move by tcp" in mesh.log
    chunks = mesh.client.stream(PROMPT, max_tokens=16_000, ignore_eos=True)
    next(chunks)
    mesh.process.send_signal(signal.SIGINT)
    assert mesh.process.wait(20) == 0
    assert len(mesh.pids()) == 5
    assert not any(map(alive, mesh.pids().values()))
    assert "Traceback" not in mesh.log

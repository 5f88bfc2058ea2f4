import os
import re
import signal

import psutil
import pytest

from testing.oracle import likeliest
from testing.served import Served, metrics, wait_until
from tests.e2e.probes import ON_CPU


@pytest.fixture(scope="module")
def mesh(tiny):
    with Served(tiny, *ON_CPU, "--decode-tp", 2, "--peer-timeout", 3, "--kv-tokens", 8192) as mesh:
        yield mesh


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    "fault", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)], ids=["dead", "stuck"]
)
@pytest.mark.slow
def test_losing_one_rank_ends_its_worker_and_loses_no_stream(mesh, tiny, fault):
    wait_until(lambda: len(mesh.ready()) == 2, 120)
    worker, before = mesh.workers()["decode-0"], metrics(mesh.url)["kvbaton_failovers_total"]
    ranks = {
        int(rank): int(pid) for rank, pid in re.findall(r"rank (\d): running as process (\d+)", mesh.log)
    }
    assert worker.effective["ranks"] == "tp 2, pp 1, dp 1"
    assert not any("libtorch" in each.path for each in psutil.Process(worker.pid).memory_maps())
    streams = [
        mesh.client.stream([5, 6, last], max_tokens=300, temperature=0, ignore_eos=True) for last in (7, 8)
    ]
    tokens = [[*next(chunks).token_ids, *next(chunks).token_ids] for chunks in streams]
    os.kill(ranks[1], fault)
    for last, got, chunks in zip((7, 8), tokens, streams, strict=True):
        got += [token for chunk in chunks for token in chunk.token_ids]
        assert len(got) == 300 and got == likeliest(tiny, [5, 6, last], got)
    assert metrics(mesh.url)["kvbaton_failovers_total"] > before
    wait_until(lambda: not any(map(running, [worker.pid, *ranks.values()])), 10)
    assert ("rank 1 has ended" if fault == signal.SIGKILL else "rank 1 has been silent") in mesh.log

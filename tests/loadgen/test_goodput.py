from collections import Counter

import pytest

from kvbaton.loadgen import Targets, Workload, find_goodput
from kvbaton.loadgen.answer import Answer
from kvbaton.loadgen.plan import plan
from kvbaton.loadgen.plot import draw
from kvbaton.loadgen.report import Run


def server(ttft=lambda rate: 0.1, tpot=lambda rate: 0.01, failing=lambda rate: 0):
    """Stands in for sending. Latencies, and the share of requests that fail, are functions of the rate."""

    async def send(workload):
        rate, planned = workload.rate, plan(workload, None)
        failed = round(failing(rate) * len(planned.requests))
        answers = [Answer(each, each.at, 0) for each in planned.requests[failed:]]
        for answer in answers:
            for tokens in (1, 128):
                chunk = b'{"choices": [{}], "usage": {"completion_tokens": %d}}' % tokens
                answer.take(chunk, ttft(rate) + (tokens - 1) * tpot(rate))
        return Run("any", planned, answers, Counter(full=failed), planned.requests[-1].at, rate, [], True)

    return send


async def search(sender, rate=None, **options):
    return await find_goodput(Workload(rate=rate, seed=0), Targets(1000, 25), sender=sender, **options)


@pytest.mark.parametrize("start", [1, 16, 50])
@pytest.mark.parametrize(
    "sender", [server(tpot=lambda rate: 0.025 * rate / 13), server(ttft=lambda rate: (rate / 13) ** 4)]
)
async def test_the_search_finds_where_either_target_is_reached(sender, start):
    goodput = await search(sender, start)
    assert goodput.bracketed and goodput.requests_per_second == pytest.approx(13, rel=0.02)


async def test_failed_requests_miss_the_targets():
    goodput = await search(server(failing=lambda rate: 0.05 if rate <= 10 else 0.2))
    assert 9 < goodput.requests_per_second <= 10


async def test_the_search_gives_up_once_an_idle_server_misses():
    goodput = await search(server(tpot=lambda rate: 0.03), trials=100)
    assert goodput.requests_per_second == 0 and len(goodput.trials) < 10


async def test_the_plot_names_the_goodput(tmp_path):
    pytest.importorskip("matplotlib")
    draw(await search(server(), trials=2), tmp_path / "plot.svg")
    assert "goodput: at least 8.00" in (tmp_path / "plot.svg").read_text()

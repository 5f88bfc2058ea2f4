"""The timer finds the costs of a device that keeps exactly to them."""

from types import SimpleNamespace

import pytest

from kvbaton.cluster.step_costs import StepCosts, Streams
from kvbaton.worker.startup import step_timer
from kvbaton.worker.startup.warmup import Bounds

COSTS = StepCosts(((1, 0.005), (128, 0.006), (256, 0.0075), (512, 0.012), (4096, 0.08)), 1e-9, 5e-8)


@pytest.mark.parametrize("gpu", [True, False])
@pytest.mark.parametrize(
    ("tokens", "context_length", "slots"), [(8192, 40960, 256), (512, 2048, 256), (512, 4096, 2)]
)
def test_it_finds_the_costs_although_one_round_is_disturbed(monkeypatch, gpu, tokens, context_length, slots):
    clock, launched = SimpleNamespace(now=0.0, queued=0.0), []

    def launch(step):
        assert len(step.tokens) <= tokens and all(row.slot <= slots for row in step.rows)
        assert all(row.start + row.size <= context_length for row in step.rows)
        pairs = sum(size * (start + size / 2) for _, start, size, _ in step.rows if size > 1)
        context = sum(start for _, start, size, _ in step.rows if size == 1)
        launched.append(step)
        seconds = COSTS.step_seconds(len(step.tokens), pairs, context) * (
            3 if len(launched) in (2, 3, 4) else 1
        )
        ends = clock.queued = clock.queued + seconds
        return SimpleNamespace(wait=lambda: setattr(clock, "now", ends))

    monkeypatch.setattr(step_timer, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    timer = step_timer.StepTimer(
        launch, Bounds(slots, slots, tokens, context_length, True, False), 1000, gpu=gpu
    )
    read = timer.read_from(range(1, 5000), 16)
    found = timer.costs()
    assert {page for step in launched for each in step.page_writes for page in each.pages} == {*read}
    assert (found.pair, found.context) == pytest.approx(
        (COSTS.pair, COSTS.context), rel=0.5 if not gpu else 0.15
    )
    for size in (1, 40, *[300, tokens // 2] * gpu):
        assert found.step_seconds(size) == pytest.approx(COSTS.step_seconds(size), rel=0.05)
    assert found.tokens_within(Streams(1), found.step_seconds(40)) == pytest.approx(39)

"""Prompts that run aside, beside streams, give what they give alone. A CPU stands in with one stream for all."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from kvbaton.client import request
from kvbaton.errors import StartupError
from kvbaton.worker.batching.pacing import Pace, Pacing
from kvbaton.worker.runner import side_by_side
from kvbaton.worker.sampling.output import SamplerOutput
from kvbaton.worker.startup import builder
from testing.oracle import greedy
from tests.mesh.rig import eventually
from tests.mesh.test_features import ENDLESS, PROMPT, Run
from tests.tiny_hybrids import save_tiny
from tests.worker.runner.driving import DEVICES, imitate_graphs, random_tokens


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """A tiny model would never gain from a division, so pacing takes each in turn."""

    def pace(self, prompts, streams, credit, *, divided):
        divisions = self.costs.divisions if streams.rows and self.costs else ()
        return Pace(40, divisions[len(prompts) % len(divisions)] if divisions else None)

    monkeypatch.setattr(Pacing, "pace", pace)
    if request.param == "cpu":
        monkeypatch.setattr(builder, "check_divisible", lambda _: None)
        part = SimpleNamespace(stream=None, multiprocessors=100, entered=lambda **_: nullcontext())
        monkeypatch.setattr(side_by_side, "divide", lambda *_: (part, part))
        monkeypatch.setattr(SamplerOutput, "has_ended", lambda _: False)
        imitate_graphs(monkeypatch)
    return {"device": request.param, "dtype": "float32", "max_running": 32, "side_by_side": True}


def steps_beside_one_aside(worker):
    queued = count = 0
    for step in worker.model.steps:
        queued += bool(step.aside) - step.finishes_aside
        count += bool(queued and step.rows and not step.aside)
    return count


@pytest.mark.slow
async def test_no_feature_changes(real, checkpoints, device):
    options = {"max_adapters": 2, "load_roots": str(checkpoints), "pooling": "mean", **device}
    await real.serve(checkpoints / "text", "u1", api_server={"hidden_states": True}, **options)
    session = {"session_id": await real.client.open_session()}
    session["parent_turn"] = (await real.client.generate(PROMPT, max_tokens=5, **session)).turn_id
    for name in "ab":
        await real.client.load_adapter(name, checkpoints / name)
    worker = real.workers["u1"]
    worker.scheduler.builder.pace, pace = lambda *_: Pace(64), worker.scheduler.builder.pace
    calm = await Run(real, "text", session, "").end()
    await real.client.flush_cache()
    worker.scheduler.builder.pace = pace
    async for _ in (stream := real.client.stream(PROMPT, max_tokens=1900, **ENDLESS)):
        break
    (await Run(real, "text", session, "").end()).assert_equals(calm)
    await stream.aclose()
    assert steps_beside_one_aside(worker)


async def test_streams_equal_transformers_through_preemption_aborts_and_a_drain(real, tiny, device):
    await real.serve(tiny, "u1", kv_tokens=900, reserve_tokens=0, **device)
    prompts = [
        random_tokens(length, length) for length in (3, 16, 17, 41, 65, 81, 130, 200, 250, 33, 90, 161)
    ]
    worker, options = real.workers["u1"], {"temperature": 0, "ignore_eos": True}
    answers = asyncio.create_task(
        real.client.generate_batch([request(each, max_tokens=70, **options) for each in prompts])
    )
    await eventually(lambda: any(step.aside for step in worker.model.steps))
    aborted = asyncio.create_task(real.client.generate(random_tokens(300), max_tokens=9, **options))
    await eventually(lambda: worker.scheduler.num_preemptions)
    aborted.cancel()
    if (
        device["device"] == "cpu"
    ):  # a GPU worker that starts keeps all others of its process from running kernels
        await real.add("u2")
        await real.drain("u1")
    assert [list(each.token_ids) for each in await answers] == [greedy(tiny, each, 70) for each in prompts]
    assert steps_beside_one_aside(worker)
    await eventually(lambda: all(each.clean for each in real.workers.values()))


@pytest.mark.parametrize(
    ("model", "options", "error"),
    [
        ("text", {}, "needs a whole H100 or H200, not a CPU"),
        ("text", {"speculate": "ngram"}, "cannot work with --speculate"),
        ("text", {"attention": "transformers"}, "run by transformers"),
        ("vision", {}, "add --language-model-only"),
        ("hybrid", {}, "recurrent layers"),
    ],
)
async def test_it_is_refused_where_it_cannot_work(real, checkpoints, tmp_path, model, options, error):
    if model == "hybrid":
        save_tiny(tmp_path, "qwen3_5")
    with pytest.raises(StartupError, match=f"--side-by-side .*{error}"):
        await real.serve(
            tmp_path if model == "hybrid" else checkpoints / model, "u1", side_by_side=True, **options
        )

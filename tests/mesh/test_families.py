"""Every family through disaggregated workers, against transformers, whatever happens to a request on its way."""

import asyncio
from functools import partial

import numpy as np
import pytest
import torch

from kvbaton.client import request
from testing.oracle import greedy
from tests import tiny_hybrids
from tests.mesh.rig import eventually
from tests.tiny_minicpm import save_tiny_minicpm
from tests.tiny_models import save_tiny_model
from tests.worker.models.test_families import MODELS
from tests.worker.runner.driving import random_tokens

OURS = {
    "mistral": "window",
    "gemma3": "window",
    "qwen3_moe": "full",
    "deepseek_v3": "latent",
    "deepseek_v32": "latent",
}
FAMILIES = {
    **{
        name: (partial(save_tiny_model, family=MODELS[name][0], **MODELS[name][1]), kind)
        for name, kind in OURS.items()
    },
    **{name: (partial(tiny_hybrids.save_tiny, family=name), "recurrent") for name in tiny_hybrids.FAMILIES},
    "minicpm": (save_tiny_minicpm, "sparse"),
    "gpt2": (partial(save_tiny_model, family="gpt2"), "full"),
}
# Each has the kind of cache of a family that stays quick, and crosses a handoff in another quick test.
SLOW = ("deepseek_v3", "qwen3_5", "qwen3_next", "nemotron_h", "granitemoehybrid")
SCORED = list(range(0, 320, 5))


def ask(prompt, max_tokens):
    return request(
        prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True, logprobs=0, logprob_token_ids=SCORED
    )


@torch.no_grad()
def check(model, prompt, answer, tolerance=1e-3):
    expected = (
        model(torch.tensor([[*prompt, *answer.token_ids[:-1]]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
    )
    got = [[each.logprob for each in position.chosen] for position in answer.logprobs]
    np.testing.assert_allclose(got, expected[:, SCORED], atol=tolerance)


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[pytest.mark.slow] * (each in SLOW)) for each in FAMILIES]
)
async def test_logits_match_whole_chunked_and_after_a_hit_a_preemption_and_a_migration(
    real, tmp_path, family
):
    save, kind = FAMILIES[family]
    model = save(tmp_path)
    await real.serve(
        tmp_path,
        "p1",
        "d1",
        api_server={"skip_tokenizer": True},
        chunk_tokens=37,
        kv_tokens=256,
        reserve_tokens=0,
    )
    decode, short, long = real.workers["d1"], random_tokens(11), random_tokens(90, seed=1)
    for prompt, cached in ((short, 0), (long, 0), (long, 80)):
        (answer,) = await real.client.generate_batch([ask(prompt, 8)])
        assert answer.cached_tokens == cached
        check(model, prompt, answer)
    assert decode.report().load.pages_received
    assert {
        (each.requested["cache"], each.effective["cache"]) for each in (await real.client.status()).workers
    } == {("auto", kind)}

    async def disturbed(prompt):
        decode.model.delay, decode.model.computed_tokens = 0.1, 0
        answering = asyncio.ensure_future(real.client.generate_batch([ask(prompt, 40)] * 2))
        await eventually(lambda: decode.model.computed_tokens > 4 and decode.report().load.running == 2)
        return answering

    growing = short if family == "mistral" else long[:62]  # a full window needs no more pages
    answering = await disturbed(growing)
    with decode.pages_taken():  # as if other requests had grown
        decode.model.delay = 0
        await eventually(
            lambda: decode.report().load.retractions or answering.done() or not decode.scheduler.in_flight
        )
    assert any(answer.retractions for answer in await answering)
    for answer in await answering:
        check(model, growing, answer)

    heir = await real.add("d2")
    await real.client.release_memory(worker="d2")
    await eventually(lambda: real.dispatcher.fleet.workers == 2)
    answering = await disturbed(long)
    await real.client.resume_memory()
    await eventually(lambda: real.dispatcher.fleet.workers == 3)
    await real.drain("d1")
    for answer in await answering:
        check(model, long, answer)
    assert 0 < heir.model.computed_tokens < 80
    await eventually(lambda: heir.clean)


async def test_a_full_cache_lets_a_sliding_model_hit_anywhere(real, tmp_path):
    model = FAMILIES["gemma3"][0](tmp_path)
    await real.serve(tmp_path, "p1", "d1", api_server={"skip_tokenizer": True}, cache="full")
    for prompt, cached in ((random_tokens(90), 0), ([*random_tokens(50), 1, 2], 48)):
        (answer,) = await real.client.generate_batch([ask(prompt, 8)])
        assert answer.cached_tokens == cached
        check(model, prompt, answer)


@pytest.mark.slow
async def test_the_real_gpt2_runs_by_the_fallback(real):
    await real.serve("openai-community/gpt2", "p1", "d1", kv_tokens=256, chunk_tokens=8)
    prompt = await real.client.tokenize(
        "The river Thames flows through London, and the river Seine flows through"
    )
    answer = await real.client.generate(prompt, max_tokens=12, temperature=0)
    assert list(answer.token_ids) == greedy("openai-community/gpt2", prompt, 12)
    assert {each.effective["attention"] for each in (await real.client.status()).workers} == {"transformers"}

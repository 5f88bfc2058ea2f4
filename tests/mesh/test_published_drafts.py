"""MTP heads and speculators draft as their references do, and their drafts change no logit, recurrent layers' included.

The vocabulary is so small that an untrained draft is often right.
"""

import asyncio
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.client import request
from kvbaton.errors import StartupError
from kvbaton.v1.admin_pb2 import UpdateWeightsRequest
from kvbaton.worker.speculative.proposer import Proposer
from tests.mesh.rig import eventually
from tests.mesh.test_families import FAMILIES
from tests.mesh.test_ranks import replace
from tests.mesh.test_speculation import ALWAYS, DRAFTS, usage
from tests.tiny_drafts import save_mtp, save_speculator
from tests.tiny_models import save_tiny_model
from tests.worker.models.test_families import MODELS
from tests.worker.runner import driving
from tests.worker.runner.driving import DEVICES, imitate_graphs

VOCABULARY = 4
random_tokens = partial(driving.random_tokens, vocabulary=VOCABULARY)
SPECULATORS = {
    "llama": (
        {"model_type": "llama", "rope_theta": 50.0},
        {"norm_before_residual": True, "norm_before_fc": True},
    ),
    "qwen3": (
        {
            "model_type": "qwen3",
            "num_hidden_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"],
            "use_sliding_window": True,
            "sliding_window": 6,
        },
        {"fc_norm": True, "norm_output": True, "eagle_aux_hidden_state_layer_ids": [1, 8]},
    ),
}


def with_head(folder, family):
    kind, config = MODELS.get(family, (family, None))
    save = (
        partial(save_tiny_model, family=kind, num_nextn_predict_layers=1, **config)
        if config
        else FAMILIES[family][0]
    )
    return save_mtp(folder, save(folder, vocab_size=VOCABULARY))


def ask(prompt, length=24, **options):
    options = {"logprobs": 0, "logprob_token_ids": range(VOCABULARY)} | options
    return request(prompt, max_tokens=length, temperature=2, seed=len(prompt), ignore_eos=True, **options)


def chained(prompt, length=24):
    """A request for logprobs keeps steps from being chained."""
    return ask(prompt, length, logprobs=None, logprob_token_ids=[])


@torch.no_grad()
def check(model, prompt, answer):
    logits = model(torch.tensor([[*prompt, *answer.token_ids[:-1]]])).logits[0, len(prompt) - 1 :]
    got = [[each.logprob for each in position.chosen] for position in answer.logprobs]
    np.testing.assert_allclose(got, logits.log_softmax(-1), atol=1e-3)


@pytest.fixture
def proposals(monkeypatch):
    """What workers in this process have verified: {the position of the first draft token: the draft tokens}."""
    found, verify = {}, Proposer.verify

    def spy(self, rows, shape, *rest):
        batch, count = self._inputs.batch(shape), len(rows.slots)
        found[int(batch.positions[1])] = batch.tokens[1:count].tolist()
        return verify(self, rows, shape, *rest)

    monkeypatch.setattr(Proposer, "verify", spy)
    return found


async def drafts_as(reference, real, proposals, prompt):
    proposals.clear()
    (answer,) = await real.client.generate_batch([ask(prompt)])
    check(reference.target, prompt, answer)
    expected = reference.drafts([*prompt, *answer.token_ids], len(prompt), DRAFTS)
    assert len(proposals) > 5
    assert proposals == {at: expected[at][: len(tokens)] for at, tokens in proposals.items()}
    return answer


def assert_some_accepted(before):
    _, drafts, accepted = (usage() - before).tolist()
    assert 0 < accepted < drafts


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next", "deepseek_v3", "glm4_moe", "deepseek_v32"])
async def test_an_mtp_head_drafts_as_its_reference_cold_and_on_a_hit(real, tmp_path, proposals, family):
    reference = with_head(tmp_path, family)
    await real.serve(tmp_path, "p1", "d1", speculate="MTP", **ALWAYS)
    before = usage()
    for cached in (0, 48):
        assert (await drafts_as(reference, real, proposals, random_tokens(60))).cached_tokens == cached
    assert_some_accepted(before)
    assert {each.effective["speculation"] for each in (await real.client.status()).workers} == {"mtp"}


@pytest.mark.parametrize("kind", SPECULATORS)
async def test_a_speculator_drafts_as_its_reference_cold_and_on_a_hit(real, tmp_path, proposals, kind):
    target = save_tiny_model(tmp_path / "model", "llama", num_hidden_layers=8, vocab_size=VOCABULARY)
    layers, options = SPECULATORS[kind]
    reference = save_speculator(tmp_path / "draft", target, layers, **options)
    await real.serve(tmp_path / "model", "p1", "d1", speculate=str(tmp_path / "draft"), **ALWAYS)
    before = usage()
    for prompt, cached in ((random_tokens(60), 0), (random_tokens(35), 32)):
        assert (await drafts_as(reference, real, proposals, prompt)).cached_tokens == cached
    assert_some_accepted(before)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
async def test_recurrent_streams_are_the_same_in_chained_graphs_and_after_a_swap_a_migration_and_a_death(
    real, tmp_path, device, monkeypatch
):
    model = with_head(tmp_path, "qwen3_5_moe").target
    await real.serve(tmp_path, "p1", "d1", api_server={"skip_tokenizer": True})
    prompts = [random_tokens(length, length) for length in (1, 2, 40)]
    expected = await real.client.generate_batch(ask(each, 90) for each in prompts)
    for prompt, answer in zip(prompts, expected, strict=True):
        check(model, prompt, answer)
    if device == "cpu":
        imitate_graphs(monkeypatch)
    options = {"speculate": "mtp", "speculate_backoff": False, "device": device, "dtype": "float32"}
    options |= {"max_running": 4, "chunk_tokens": 16, "pacing": False}
    for name in ("p2", "d2", "d3", "d4"):
        await real.add(name, **options)
    for name in ("d3", "d4"):
        await real.client.release_memory(worker=name)
    for name in ("p1", "d1"):
        await real.drain(name)
    await eventually(lambda: real.dispatcher.fleet.workers == 2)

    async def decodes(name):
        worker = real.workers[name]
        worker.model.delay, worker.model.steps = 0.02, []
        await eventually(
            lambda: sum(step.chained and len(step.rows) == 12 for step in worker.model.steps) > 2
        )
        worker.model.gate.clear()
        return worker

    async def wake(name):
        workers = real.dispatcher.fleet.workers
        await real.client.resume_memory(worker=name)
        await eventually(lambda: real.dispatcher.fleet.workers == workers + 1)

    before = usage()
    asked = asyncio.ensure_future(real.client.generate_batch(chained(each, 90) for each in prompts))
    first = await decodes("d2")

    def pick_once():
        if not first.scheduler.in_flight:
            del first.scheduler.choose_victim
        return next(iter(first.scheduler.admitted))

    first.scheduler.choose_victim, first.scheduler.builder._chains = pick_once, False
    first.model.gate.set()
    await eventually(lambda: first.report().load.retractions)
    first.scheduler.builder._chains = True
    await decodes("d2")
    await wake("d3")
    first.model.gate.set()
    # At full speed, d3 could end the streams before d2 has stopped.
    second, _ = await asyncio.gather(decodes("d3"), real.drain("d2"))
    assert second.report().load.pages_received
    await wake("d4")
    await real.kill("d3")
    assert [each.token_ids for each in await asked] == [each.token_ids for each in expected]
    assert_some_accepted(before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes"),
    [("qwen3_5", {"tp": 2}), ("qwen3_5_moe", {"dp": 2}), ("deepseek_v3", {"dp": 2, "tp": 2})],
)
async def test_several_ranks_draft_as_one(real, tmp_path, family, sizes):
    model = with_head(tmp_path, family).target
    await real.serve(tmp_path, "p1", "d1", speculate="mtp", **ALWAYS)

    async def counts():
        await real.client.flush_cache()
        before = usage()
        for prompt in (random_tokens(5), random_tokens(60)):
            check(model, prompt, *await real.client.generate_batch([ask(prompt, 40)]))
        assert_some_accepted(before)
        return (usage() - before).tolist()

    expected = await counts()
    await replace(real, "p1", "p2", pp=2)
    await replace(real, "d1", "d2", **sizes)
    assert await counts() == expected


async def test_a_weight_update_needs_no_head(real, tmp_path):
    with_head(tmp_path / "first", "deepseek_v3")
    retrained = FAMILIES["deepseek_v3"][0](tmp_path / "second", vocab_size=VOCABULARY, seed=1)
    await real.serve(tmp_path / "first", "p1", "d1", speculate="mtp", load_roots=str(tmp_path), **ALWAYS)
    await real.client.update_weights([UpdateWeightsRequest(folder=str(tmp_path / "second"))])
    before, prompt = usage(), random_tokens(20)
    check(retrained, prompt, *await real.client.generate_batch([ask(prompt)]))
    assert_some_accepted(before)


async def test_a_model_without_a_head_is_refused(real, tmp_path):
    save_tiny_model(tmp_path / "llama", "llama")
    with pytest.raises(StartupError, match="the model's config has none; --speculate ngram would work"):
        await real.serve(tmp_path / "llama", "u1", speculate="mtp")
    with_head(tmp_path / "qwen", "qwen3_5")
    tensors = load_file(path := tmp_path / "qwen/model.safetensors")
    save_file({name: each.clone() for name, each in tensors.items() if not name.startswith("mtp.")}, path)
    with pytest.raises(StartupError, match="which is not among its weights"):
        await real.serve(tmp_path / "qwen", "u2", speculate="mtp")

"""Draft tokens change no output, and a draft model's are those of its uncached reference wherever the request runs."""

import asyncio
import json
import shutil
from types import SimpleNamespace

import pytest
import torch

from kvbaton.client import request
from kvbaton.errors import StartupError
from kvbaton.worker import metrics
from kvbaton.worker.speculative.draft_proposer import DraftProposer
from scripts.draft.network import Draft
from scripts.draft.texts import answer
from scripts.draft.training import train
from tests.mesh.rig import eventually
from tests.mesh.test_families import FAMILIES, ask, check
from tests.mesh.test_ranks import replace
from tests.tiny_models import save_tiny_model
from tests.worker.runner.driving import DEVICES, imitate_graphs, random_tokens

DRAFTS, LENGTH = 3, 40
ALWAYS = {"api_server": {"skip_tokenizer": True}, "speculate_backoff": False, "chunk_tokens": 37}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A model of 8 layers, so that its three aux hidden states differ, and a briefly trained draft model."""
    folder = tmp_path_factory.mktemp("drafted")
    model = save_tiny_model(folder / "model", "llama", num_hidden_layers=8, initializer_range=0.04)
    model.requires_grad_(False)
    texts = list(answer(model, [random_tokens(8, 100 + seed) for seed in range(128)], 40, (), 128))
    (draft := train(model, texts, 200, 4)).save(folder / "draft")
    return SimpleNamespace(folder=folder / "model", draft=str(folder / "draft"), model=model, reference=draft)


@torch.no_grad()
def reference_usage(pair, prompt, output):
    """(steps, draft tokens, accepted ones) after the first token, by the draft's plain form."""
    tokens = torch.tensor([[*prompt, *output]])
    states = pair.model(tokens, output_hidden_states=True).hidden_states
    found = pair.reference(torch.cat([states[2], states[4], states[5]], 2), tokens, DRAFTS)
    drafts = [pair.reference.vocabulary[(each[0] @ pair.reference.head.T).argmax(1)] for each in found]
    known, usage = len(prompt) + 1, torch.zeros(3, dtype=torch.int64)
    while known < tokens.shape[1]:
        count = min(DRAFTS, tokens.shape[1] - known - 1)
        right = next((at for at in range(count) if drafts[at][known - 2] != tokens[0, known + at]), count)
        usage += torch.tensor([1, count, right])
        known += 1 + right
    return usage.tolist()


def usage():
    counters = metrics.DECODE_STEPS.labels("true"), metrics.DRAFT_TOKENS, metrics.ACCEPTED_TOKENS
    return torch.tensor([int(counter._value.get()) for counter in counters])


@pytest.mark.slow
async def test_a_draft_model_proposes_as_its_reference_after_chunks_a_hit_a_swap_and_a_handoff(real, pair):
    await real.serve(pair.folder, "p1", "d1", speculate=pair.draft, reserve_tokens=0, **ALWAYS)
    long = random_tokens(96)
    prompts = [long[:1], long[:16], long[:64], long, long, [*long[:48], 7, 7], [*long[:48], 7]]

    async def drafts_as_reference(prompt):
        before = usage()
        (found,) = await real.client.generate_batch([ask(prompt, LENGTH)])
        check(pair.model, prompt, found)
        assert (usage() - before).tolist() == reference_usage(pair, prompt, found.token_ids), len(prompt)
        return found

    before = usage()
    # A page is reused only if the token after it is the same too.
    assert [(await drafts_as_reference(each)).cached_tokens for each in prompts] == [0, 0, 0, 48, 80, 32, 48]
    steps, drafts, right = (usage() - before).tolist()
    assert 1.2 * steps < steps + right < steps + drafts

    decode = real.workers["d1"]
    decode.model.delay, decode.model.computed_tokens = 0.05, 0
    swapped = asyncio.ensure_future(drafts_as_reference(long[:70]))
    await eventually(lambda: decode.model.computed_tokens > 8)
    scheduler = decode.scheduler

    def pick_once():
        if not scheduler.in_flight:
            del scheduler.choose_victim
        return next(iter(scheduler.admitted))

    scheduler.choose_victim, decode.model.delay = pick_once, 0
    assert (await swapped).retractions == 1

    await replace(real, "p1", "p2", pp=2)
    await replace(real, "d1", "d2", tp=2)
    await drafts_as_reference(random_tokens(80, 1))
    await real.drain("p2")
    await eventually(lambda: real.dispatcher.fleet.workers == 1)
    await drafts_as_reference(random_tokens(80, 2))


@pytest.mark.parametrize("device", DEVICES)
async def test_drafts_are_the_same_in_the_padded_steps_of_graphs(real, pair, device, monkeypatch):
    if device == "cpu":
        imitate_graphs(monkeypatch)
    options = ALWAYS | {"device": device, "dtype": "float32", "max_running": 4}
    await real.serve(pair.folder, "p1", "d1", speculate=pair.draft, **options)
    prompts, before = [random_tokens(length, length) for length in (5, 48, 77)], usage()
    expected = torch.zeros(3, dtype=torch.int64)
    for prompt in prompts:
        (found,) = await real.client.generate_batch([ask(prompt, LENGTH)])
        check(pair.model, prompt, found)
        expected += torch.tensor(reference_usage(pair, prompt, found.token_ids))
    assert torch.equal(usage() - before, expected)
    for prompt, found in zip(
        prompts, await real.client.generate_batch(ask(each, LENGTH) for each in prompts), strict=True
    ):
        check(pair.model, prompt, found)


async def test_greedy_and_seeded_output_and_stops_are_the_same_with_a_draft(real, pair, monkeypatch):
    await real.serve(pair.folder, "p1", "d1", api_server={"skip_tokenizer": True})
    requests = [
        request(random_tokens(3 + 9 * seed, seed), max_tokens=LENGTH, ignore_eos=True, seed=seed, **options)
        for seed in range(6)
        for options in (
            {"temperature": 0},
            {"temperature": 0.1, "top_k": 5},
            {"temperature": 0, "frequency_penalty": 0.02},
        )
    ]
    for each, plain in zip(requests[::3], (await real.client.generate_batch(requests))[::3], strict=True):
        each.stop_token_ids.append(plain.token_ids[-1])
    expected = await real.client.generate_batch(requests)
    options = {"speculate": pair.draft, "speculate_backoff": False, "max_running": 8}
    for name in ("p", "d"):
        await real.add(f"{name}2", **options)
    for name in ("p", "d"):
        await real.drain(f"{name}1")
    await eventually(lambda: real.dispatcher.fleet.workers == 2)
    before, found = usage(), await real.client.generate_batch(requests)
    assert [(each.token_ids, each.finish_reason) for each in found] == [
        (each.token_ids, each.finish_reason) for each in expected
    ]
    assert (usage() - before)[2] > 50 and real.workers["d2"].report().load.pages_received

    lags, move_back = [], DraftProposer.move_back  # with no penalty in the batch, steps are chained
    monkeypatch.setattr(DraftProposer, "move_back", lambda *given: lags.append(move_back(*given)) or lags[-1])
    found = await real.client.generate_batch(requests[1::3])
    assert [each.token_ids for each in found] == [each.token_ids for each in expected[1::3]]
    assert {0, 1, DRAFTS} <= {*torch.cat(lags).tolist()}


async def test_streams_whose_steps_are_chained_migrate_unchanged(real, pair):
    await real.serve(pair.folder, "d1", speculate=pair.draft, **ALWAYS)
    requests = [
        request(random_tokens(20 + seed, seed), max_tokens=100, ignore_eos=True, temperature=0)
        for seed in range(3)
    ]
    expected, model = await real.client.generate_batch(requests), real.workers["d1"].model
    model.delay = 0.05
    asked = asyncio.ensure_future(real.client.generate_batch(requests))
    await eventually(lambda: any(batch.step.chained for batch in real.workers["d1"].scheduler.in_flight))
    model.gate.clear()
    await real.add("d2", speculate=pair.draft, speculate_backoff=False, chunk_tokens=37)
    await eventually(lambda: real.dispatcher.fleet.workers == 2)
    model.gate.set()
    await real.drain("d1")
    assert [each.token_ids for each in await asked] == [each.token_ids for each in expected]
    assert real.workers["d2"].report().load.pages_received


@pytest.mark.parametrize(
    "family", ["gemma3", "mistral", "minicpm", "deepseek_v3", "granitemoehybrid", "gpt2"]
)
async def test_ngram_drafts_leave_no_trace_in_any_kind_of_cache(real, tmp_path, family):
    model = FAMILIES[family][0](tmp_path)
    await real.serve(tmp_path, "p1", "d1", speculate="NGram", speculate_tokens=5, **ALWAYS)
    few = ask(prompt := random_tokens(75, vocabulary=3), 50)
    few.logit_bias.update(dict.fromkeys(range(3), 50))  # with three tokens, some drafts are right
    before, (found,) = usage(), await real.client.generate_batch([few])
    check(model, prompt, found)
    _, drafts, right = (usage() - before).tolist()
    assert 0 < right < drafts


@pytest.mark.parametrize(
    ("family", "options"),
    [("mistral", {}), ("deepseek_v3", {}), pytest.param("deepseek_v3", {"dp": 2}, marks=pytest.mark.slow)],
)
async def test_eagle_drafts_leave_no_trace_in_a_window_or_a_latent_cache(real, tmp_path, family, options):
    save, _ = FAMILIES[family]
    model = save(tmp_path / "model", num_hidden_layers=8)
    Draft(model, torch.arange(2), torch.ones(3 * model.config.hidden_size)).save(tmp_path / "draft")
    await real.serve(tmp_path / "model", "p1", "d1", speculate=str(tmp_path / "draft"), **ALWAYS, **options)
    prompts = [random_tokens(length, length) for length in (9, 75)]
    requests = [request(each, max_tokens=60, temperature=0, ignore_eos=True) for each in prompts]
    for each in requests:  # with two tokens, an untrained draft is sometimes right
        each.logit_bias.update(dict.fromkeys(range(2), 50))
    before, found = usage(), await real.client.generate_batch(requests)
    for prompt, each in zip(prompts, found, strict=True):
        logits = model(torch.tensor([[*prompt, *each.token_ids[:-1]]])).logits[0, len(prompt) - 1 :]
        assert list(each.token_ids) == logits[:, :2].argmax(1).tolist()
    _, drafts, right = (usage() - before).tolist()
    assert 0 < right < drafts
    assert any(step.chained for step in real.workers["d1"].model.steps) == ("dp" not in options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vocab_size": 400}, "draft is for a vocabulary of 400, and the model's is 320"),
        ({"target_hidden_size": 96}, "hidden size of 96"),
        ({"model_type": "gpt2"}, "layers of the draft .* are of type gpt2"),
        ({"speculators_model_type": "dflash"}, "is a speculator of type dflash"),
        ({"norm_before_fc": True}, "lack input_norm.weight"),
        (
            {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 3, 8]}},
            r"layers \[1, 4, 9\], and the model has 8",
        ),
    ],
)
async def test_a_draft_that_does_not_fit_is_refused(real, pair, tmp_path, change, message):
    config = shutil.copytree(pair.draft, tmp_path / "draft") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(StartupError, match=message):
        await real.serve(pair.folder, "u1", speculate=str(config.parent))


async def test_options_that_could_do_nothing_are_refused(real, pair):
    with pytest.raises(StartupError, match="--speculate takes mtp, ngram or an EAGLE-3 draft"):
        await real.serve(pair.folder, "u1", speculate="./n gram")
    with pytest.raises(StartupError, match="--layerwise-tokens 64 would never pause a step of at most 64"):
        await real.add("u2", speculate=None, layerwise_tokens=64)
    with pytest.raises(StartupError, match="--speculate-tokens needs --speculate"):
        await real.add("u3", speculate=None, speculate_tokens=5)

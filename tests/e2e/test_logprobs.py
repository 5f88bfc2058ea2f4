"""Logprobs through disaggregated workers, against transformers."""

import openai
import pytest
import torch

from kvbaton.client import request
from testing.oracle import load
from testing.served import Served

PROMPT = list(range(100, 700))  # several chunks, each with several blocks of scores
CLOSE = {"abs": 1e-3}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def mesh(request, tiny):
    flags = ("--device", request.param, "--dtype", "float32", "--chunk-tokens", 300, "--max-running", 8)
    with Served(tiny, "--served-model-name", "tiny", "--kv-tokens", 8192, *flags) as mesh:
        yield mesh


@pytest.fixture
def http(mesh):
    return openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="unused", max_retries=0)


@torch.no_grad()
def oracle(tiny, tokens):
    """[position, vocabulary]; position 0 is meaningless."""
    return load(tiny)(torch.tensor([tokens])).logits[0].log_softmax(-1).roll(1, 0)


@pytest.mark.slow
def test_a_mixed_batch_gets_what_each_item_asks_for(mesh, tiny):
    asks = [
        {"logprobs": 3, "prompt_logprobs_from": 0, "logprob_token_ids": [5, 900]},
        {"logprobs": 0, "prompt_logprobs_from": 590, "logprob_text": False},
        {
            "logprobs": 5,
            "temperature": 1.5,
            "top_k": 20,
            "repetition_penalty": 2,
        },  # none of which changes a logprob
        {},
    ]
    *answers, plain = mesh.client.generate_batch(
        request(PROMPT, max_tokens=6, ignore_eos=True, **ask) for ask in asks
    )
    assert not plain.logprobs and not plain.prompt_logprobs
    for ask, answer in zip(asks, answers, strict=False):
        tokens, start = [*PROMPT, *answer.token_ids], ask.get("prompt_logprobs_from", len(PROMPT))
        entries, expected = [*answer.prompt_logprobs, *answer.logprobs], oracle(tiny, tokens)
        assert [entry.token.token_id for entry in entries] == tokens[start:]
        assert bool(entries[-1].token.text) == ask.get("logprob_text", True)
        for at, entry in enumerate(entries, start):
            assert entry.token.HasField("logprob") == (at > 0)
            if at:
                listed = [entry.token, *entry.top, *entry.chosen]
                right = expected[at, [each.token_id for each in listed]].tolist()
                assert [each.logprob for each in listed] == pytest.approx(right, **CLOSE)
                best = expected[at].topk(ask["logprobs"]).values.tolist()
                assert [each.logprob for each in entry.top] == pytest.approx(best, **CLOSE)
                assert [each.token_id for each in entry.chosen] == ask.get("logprob_token_ids", [])


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.slow
def test_echo_scores_a_batch_of_token_prompts_as_evaluation_tools_ask(http, tiny, max_tokens):
    prompts = [PROMPT[:40], PROMPT[:3]]
    options = {"max_tokens": max_tokens, "temperature": 0, "logprobs": 1, "echo": True}
    for prompt, choice in zip(
        prompts, http.completions.create(model="tiny", prompt=prompts, **options).choices, strict=True
    ):
        scores, expected = choice.logprobs, oracle(tiny, prompt)
        assert len(scores.tokens) == len(prompt) + max_tokens
        assert "".join(scores.tokens) == choice.text
        assert all(
            choice.text.startswith(token, at)
            for token, at in zip(scores.tokens, scores.text_offset, strict=True)
        )
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        assert scores.token_logprobs[1 : len(prompt)] == pytest.approx(
            expected[range(len(prompt)), prompt][1:].tolist(), **CLOSE
        )
        best = [max(top.values()) for top in scores.top_logprobs[1 : len(prompt)]]
        assert best == pytest.approx(expected[1:].max(1).values.tolist(), **CLOSE)


@pytest.mark.slow
def test_a_streamed_chat_has_one_entry_for_each_token_up_to_a_stop_string(http):
    options = {
        "model": "tiny",
        "messages": [{"role": "user", "content": "hi"}],
        "max_tokens": 12,
        "temperature": 0,
    }
    options |= {"logprobs": True, "top_logprobs": 2}
    whole = http.chat.completions.create(**options).choices[0].logprobs.content
    assert [entry.token for entry in whole] == [entry.top_logprobs[0].token for entry in whole]
    assert bytes(whole[0].bytes).decode() == whole[0].token
    chunks = http.chat.completions.create(stream=True, stop=[whole[4].token + whole[5].token], **options)
    streamed = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert [entry.logprob for entry in streamed] == pytest.approx(
        [entry.logprob for entry in whole[:6]], **CLOSE
    )


@pytest.mark.slow
def test_an_aborted_request_keeps_its_logprobs(mesh):
    chunks = mesh.client.stream([5, 6], request_id="cut", max_tokens=8000, ignore_eos=True, logprobs=0)
    received = [next(chunks)]
    mesh.client.abort("cut")
    received += chunks
    assert received[-1].finish_reason == "abort"
    assert all([entry.token.token_id for entry in chunk.logprobs] == chunk.token_ids for chunk in received)

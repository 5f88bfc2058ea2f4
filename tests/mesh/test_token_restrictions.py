"""allowed_token_ids and bad_words through a prefill and a decode worker, against transformers."""

import asyncio

import openai
import pytest
import torch
from transformers import AutoTokenizer

from kvbaton.client import RequestError
from testing.oracle import greedy, load

PROMPT = list(range(100, 130))
A, B, C, END = 67, 68, 69, 2  # the tiny tokenizer's ids
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 40}


@pytest.fixture
async def mesh(real, checkpoints):
    return await real.serve(checkpoints / "text", "p1", "d1")


def expected(checkpoints, allowed=None, bad_words=()):
    tokenizer = AutoTokenizer.from_pretrained(checkpoints / "text")
    spellings = [
        tokenizer.encode(lead + word, add_special_tokens=False) for word in bad_words for lead in ("", " ")
    ]
    output = load(str(checkpoints / "text")).generate(
        torch.tensor([PROMPT]),
        do_sample=False,
        max_new_tokens=GREEDY["max_tokens"],
        eos_token_id=[999],
        bad_words_ids=spellings or None,
        prefix_allowed_tokens_fn=allowed and (lambda *_: allowed),
    )
    return output[0, len(PROMPT) :].tolist()


async def test_both_apis_give_the_tokens_of_transformers_and_leave_other_rows_alone(mesh, checkpoints):
    letters = list(range(A, A + 6))
    free = (await mesh.client.generate(PROMPT, allowed_token_ids=letters, **GREEDY)).text
    words = [free[0], free[5:7], free[10:14]]
    cases = [{}, {"allowed_token_ids": letters}, {"allowed_token_ids": letters, "bad_words": words}]
    cases += [{"allowed_token_ids": letters, "bad_words": words[1:]}, {"bad_words": ["<s>", "zz"]}]
    answers = await asyncio.gather(*(mesh.client.generate(PROMPT, **GREEDY, **case) for case in cases))
    assert answers[0].token_ids == greedy(str(checkpoints / "text"), PROMPT, 40)
    assert len({answer.text for answer in answers[:4]}) == 4
    for case, answer in zip(cases, answers, strict=True):
        assert answer.token_ids == expected(
            checkpoints, case.get("allowed_token_ids"), case.get("bad_words", ())
        )
        over_http = await mesh.http.completions.create(model="tiny", prompt=PROMPT, extra_body=GREEDY | case)
        assert over_http.choices[0].text == answer.text


async def test_no_bias_or_temperature_brings_a_token_back(mesh):
    options = {"temperature": 50, "max_tokens": 200, "logit_bias": {A: 100, 5: 100}, "seed": 1}
    answer = await mesh.client.generate("a", allowed_token_ids=[A, B, C], bad_words=[" aa", "bc"], **options)
    assert set(answer.text) == set("abc")
    assert "aa" not in answer.text and "bc" not in answer.text
    # Only the answer counts: the prompt's "a" does not start a bad word.
    first = await mesh.client.generate("a", bad_words="aa", logit_bias={A: 100}, temperature=0, max_tokens=1)
    assert first.text == "a"


async def test_they_narrow_a_grammar_and_fail_where_it_leaves_no_token(mesh):
    options = {"regex": "[a-z]{30}", "temperature": 1}
    answer = await mesh.client.generate("a", allowed_token_ids=[A, B, END], bad_words=["aa", "bb"], **options)
    assert (answer.text, answer.finish_reason) in [("ab" * 15, "stop"), ("ba" * 15, "stop")]
    for field, case in [
        ("allowed_token_ids", {"regex": "a{5}b", "allowed_token_ids": [A]}),
        ("bad_words", {"regex": "a{5}b", "bad_words": ["aab"]}),
        ("bad_words", {"allowed_token_ids": [A], "bad_words": ["aaa"]}),
    ]:
        with pytest.raises(RequestError) as caught:
            await mesh.client.generate("a", max_tokens=20, **case)
        assert (caught.value.code.name, caught.value.field) == ("INVALID_ARGUMENT", field)


async def test_bad_values_are_refused_by_name(mesh):
    for field, problem, case in [
        ("allowed_token_ids", "empty", {"allowed_token_ids": []}),
        ("allowed_token_ids", "token id -1", {"allowed_token_ids": [5, -1]}),
        ("allowed_token_ids", "token id 99999", {"allowed_token_ids": [99999]}),
        ("allowed_token_ids", "min_tokens", {"allowed_token_ids": [END], "min_tokens": 1}),
        ("bad_words", "no token to sample", {"allowed_token_ids": [A], "bad_words": ["a"]}),
        ("bad_words", "from 1 to 256", {"bad_words": [""]}),
        ("bad_words", "limit is 512", {"bad_words": ["a"] * 513}),
        ("bad_words", "limit is 4096", {"bad_words": [f"{each:200}"[::-1] for each in range(20)]}),
    ]:
        with pytest.raises(RequestError, match=problem) as caught:
            await mesh.client.generate("a", **case)
        with pytest.raises(openai.BadRequestError, match=problem) as over_http:
            await mesh.http.completions.create(model="tiny", prompt="a", extra_body=case)
        assert caught.value.field == over_http.value.param == field

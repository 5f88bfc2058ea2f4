"""`text_offset` indexes the text that the completion returns."""

import dataclasses
import json
import random
import unicodedata

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from kvbaton.tokenizer.tokenization.tokenizer import Vocabulary
from tests.tokenizer.scripted import END, ids, oracle, serving, smol, without_ids

TEXT = "Grüße, 世界 🌍! That is all."


async def choices(api_server, **fields):
    """The text, tokens and offsets of a whole answer. A stream must add up to the same."""
    body = {"prompt": "Hi", "logprobs": 1} | fields
    (whole,) = (await api_server.post("/v1/completions", body))[1]["choices"]
    text, tokens, offsets = "", [], []
    async with api_server.http.post("/v1/completions", json=body | {"stream": True}) as response:
        for event in without_ids(await response.text()).split("\n\n")[:-2]:
            (choice,) = json.loads(event.removeprefix("data: "))["choices"]
            text += choice["text"]
            tokens += choice["logprobs"]["tokens"]
            offsets += choice["logprobs"]["text_offset"]
            assert all(at <= len(text) for at in offsets)
    assert (text, tokens, offsets) == (whole["text"], *map(whole["logprobs"].get, ("tokens", "text_offset")))
    return text, tokens, offsets


def starts(tokenizer, text):
    return [start for start, _ in tokenizer.encode(text).offsets]


async def test_offsets_are_those_of_the_tokenizer(api_server):
    api_server.engine.script, expected = [*ids(TEXT), END], starts(oracle().backend_tokenizer, TEXT)
    assert (await choices(api_server))[::2] == (TEXT, [*expected, len(TEXT)])
    for prompt in (TEXT, ids(TEXT)):
        text, _, offsets = await choices(api_server, prompt=prompt, echo=True)
        assert (text, offsets) == (2 * TEXT, [*expected, *(len(TEXT) + at for at in expected), 2 * len(TEXT)])


@pytest.mark.parametrize("seed", range(25))
async def test_each_token_stands_at_its_offset_whatever_is_skipped_broken_or_cut(api_server, seed):
    chance = random.Random(seed)
    pool = [
        1,
        3,
        *ids("🌍世"),
        *ids(" one two three"),
        *ids(" one"),
    ]  # special tokens, and parts of characters
    script = api_server.engine.script = [*chance.choices(pool, k=12), END]
    skips, stop = chance.random() < 0.7, chance.choice([[], ["e two"], [" one one", "ree o"]])
    text, tokens, offsets = await choices(api_server, skip_special_tokens=skips, stop=stop)
    assert offsets == sorted(offsets) and offsets[-1] <= len(text)
    for index, (token, at) in enumerate(zip(tokens, offsets, strict=True)):
        if token.startswith(" ") or (script[index] in (1, 3) and not skips):
            assert at == min(len(text), len(oracle().decode(script[:index], skip_special_tokens=skips)))
            assert text.startswith(token, at) or (stop and token.startswith(text[at:]))


async def test_an_echo_allows_for_bos_a_leading_space_and_normalisation():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.train_from_iterator(["a café is open"], trainers.BpeTrainer(special_tokens=["<s>"]))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    model = dataclasses.replace(smol(), vocabulary=Vocabulary(tokenizer), end_token_ids=frozenset())
    async with serving(model) as api_server:
        api_server.engine.script = [tokenizer.token_to_id("▁open")]
        for prompt in ("café is a", unicodedata.normalize("NFD", "a café is a café")):
            text, _, offsets = await choices(api_server, prompt=prompt, echo=True, max_tokens=1, logprobs=0)
            assert (text, offsets[:-1]) == (prompt + " open", starts(tokenizer, prompt))
            assert text[offsets[-1] :] == " open"

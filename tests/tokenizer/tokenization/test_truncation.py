import functools
from dataclasses import replace

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from kvbaton.checkpoint.checkpoint import Pooling
from kvbaton.tokenizer.inputs.pooling import PoolingEncoder, embed_requests
from kvbaton.tokenizer.protocol.request import Options
from kvbaton.tokenizer.tokenization.tokenizer import Vocabulary
from kvbaton.tokenizer.tokenization.truncation import PairEncoder, TooSparse
from tests.tokenizer.scripted import MODEL, smol

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = " ".join(f"river {number}" for number in range(600))
TEXTS = [
    "Tea",
    WORDS,
    " " * 10_000 + "the end",
    "the start" + "\n" * 10_000 + WORDS + " " * 10_000,
    ("x" * 900 + " a ") * 20,  # to WordPiece, a long word is one unknown token
    "\u0301\x00" * 5000 + WORDS,  # which BERT's normaliser removes
]


@functools.cache
def load(name, side):
    oracle = AutoTokenizer.from_pretrained(name, truncation_side=side)
    ours = Tokenizer.from_str(oracle.backend_tokenizer.to_str())
    return PairEncoder(Vocabulary(ours, "", side)), oracle


@pytest.mark.parametrize(("name", "side"), [(MINILM, "right"), (MINILM, "left"), (MODEL, "right")])
def test_a_text_is_cut_where_transformers_cuts_it(name, side):
    encoder, oracle = load(name, side)
    for text in TEXTS:
        assert encoder.encode([text], 32)[0] == oracle(text, truncation=True, max_length=32).input_ids


@pytest.mark.parametrize("limit", [32, 33])
def test_a_pair_is_cut_where_transformers_cuts_it(limit):
    encoder, oracle = load(MINILM, "right")
    for text in TEXTS:
        for pair in (["Tea", text], [text, WORDS[:400]]):
            expected = oracle(*pair, truncation=True, max_length=limit)
            assert encoder.encode(pair, limit) == (expected.input_ids, expected.token_type_ids.index(1))


def test_a_text_that_cannot_be_read_to_its_tokens_is_refused():
    with pytest.raises(TooSparse, match="1048576 characters"):
        load(MINILM, "right")[0].encode([" " * 2**20 + "the end"], 32)


@pytest.mark.parametrize("name", [MINILM, MODEL])
@pytest.mark.parametrize("limit", [None, 16])
def test_special_tokens_in_a_text_are_text(name, limit):
    encoder, oracle = load(name, "right")
    pair = ["a [SEP] <|im_end|>", "[CLS][UNK] \u2603 b"]
    expected = oracle(*pair, truncation=bool(limit), max_length=limit, split_special_tokens=True).input_ids
    assert encoder.encode(pair, limit)[0] == expected != oracle(*pair, split_special_tokens=False).input_ids


async def test_a_checkpoints_own_prompt_keeps_its_special_tokens():
    pooling = Pooling("last", prompts={"query": "<|im_start|>"})
    model = replace(smol(), checkpoint=replace(smol().checkpoint, pooling=pooling))
    options = {"dimensions": None, "truncate": False, "prompt_name": "query"}
    requests = embed_requests(model, {"input": "<|im_start|>"}, Options(), **options)
    ((tokens, _),) = [each async for each in PoolingEncoder(model).encode(requests, [12], 32)]
    assert tokens == [1, *load(MODEL, "right")[1].encode("<|im_start|>", split_special_tokens=True)]

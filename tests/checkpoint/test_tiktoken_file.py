"""Kimi's vocabulary file, against the library that its own tokenizer runs on."""

import json
import random
from base64 import b64encode

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from kvbaton.checkpoint import tiktoken_file
from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.checkpoint.tokenizer_loader import load_tokenizer, load_vocabulary

tiktoken = pytest.importorskip("tiktoken")
PARTS = [
    *"你好世界のは한é😀'.,\n\t  ",
    "Hello",
    "WORLD",
    "camelCase",
    "'ll",
    "12345",
    "नमस्ते",
    "\r\n",
    "<|im_end|>",
]
NAMED = {0: ("[BOS]", True), 1: ("[EOS]", True), 2: ("<|im_end|>", True), 11: ("<think>", False)}


def test_text_gets_tiktokens_tokens_and_none_of_the_checkpoints_code_runs(tmp_path):
    texts = ["".join(random.Random(seed).choices(PARTS, k=30)) for seed in range(200)]
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trained.train_from_iterator(
        [each.replace(PARTS[-1], "") for each in texts],
        trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False),
    )
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    ranks = {bytes(map(byte_of.get, token)): rank for token, rank in trained.get_vocab().items()}
    lines = [
        b"%s %d\r\n" % (b64encode(token), rank)
        for token, rank in sorted(ranks.items(), key=lambda each: each[1])
    ]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines) + b"\n")
    added = {len(ranks) + at: {"content": text, "special": special} for at, (text, special) in NAMED.items()}
    config = {
        "added_tokens_decoder": added,
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": "hi",
    }
    config |= {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["absent.Tokenizer", None]},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    specials = {fields["content"]: token for token, fields in added.items()}
    oracle = tiktoken.Encoding(
        "", pat_str="|".join(tiktoken_file._PIECES), mergeable_ranks=ranks, special_tokens=specials
    )

    checkpoint = Checkpoint(tmp_path, None, {}, 64)
    tokenizer = load_tokenizer(checkpoint, trust_remote_code=False)
    for text in [*texts, "<think>"]:
        assert tokenizer.encode(text) == oracle.encode(text, allowed_special="all")
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert (
        tokenizer.decode(list(added), skip_special_tokens=True) == "<think>"
        and tokenizer.chat_template == "hi"
    )
    assert load_vocabulary(checkpoint, trust_remote_code=False)[1:] == (len(ranks) + 256, len(ranks) + 1)

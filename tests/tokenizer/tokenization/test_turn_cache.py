import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from kvbaton.tokenizer.tokenization import turn_cache
from kvbaton.tokenizer.tokenization.escaping import MARK
from kvbaton.tokenizer.tokenization.tokenizer import Vocabulary
from kvbaton.tokenizer.tokenization.turn_cache import TurnCache
from tests.tokenizer.scripted import oracle, smol

ADDED = [
    AddedToken("<s>", special=True),
    AddedToken("<left>", special=True, lstrip=True),
    AddedToken("<right>", special=True, rstrip=True),
    AddedToken("<word>", special=True, single_word=True),
    AddedToken("<normal>", special=True, normalized=True),
    AddedToken("a<s>b", normalized=False),
    AddedToken("  ", normalized=True),
]
PARTS = [*(each.content for each in ADDED), *"ab \n", " a", "e\u0301"]


def sentencepiece(**stages):
    vocabulary = {piece: token for token, piece in enumerate(["?", "▁", "a", "b", "▁a", "ab", "é", "\n"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], unk_token="?"))
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    tokenizer.add_tokens(ADDED)
    return tokenizer


@pytest.mark.parametrize(
    "stages",
    [
        {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first"), "normalizer": normalizers.NFC()},
        {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="always")},
        {"normalizer": normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])},
    ],
    ids=["first", "always", "legacy"],
)
def test_pieces_give_the_tokens_of_the_whole(monkeypatch, stages):
    monkeypatch.setattr(turn_cache, "PIECE_CHARACTERS", 1)
    tokenizer, chance = sentencepiece(**stages), random.Random(0)
    cache = TurnCache(Vocabulary(tokenizer))
    for _ in range(1500):
        chat = "".join(chance.choices(PARTS, k=10))
        assert cache.encode(chat, "") == tokenizer.encode(chat).ids, chat


def test_only_new_turns_are_tokenized_and_a_salt_shares_none(monkeypatch):
    vocabulary, sizes = smol().vocabulary, []
    cache, encode = TurnCache(vocabulary), vocabulary.encode_chats

    def counting(chats, **options):
        sizes.append(sum(map(len, chats)))
        return encode(chats, **options)

    monkeypatch.setattr(vocabulary, "encode_chats", counting)
    turns = [f"<|im_start|>user\n{f'Wörd {number}. ' * 400}<|im_end|>\n" for number in range(10)]
    for count, salt in ((9, ""), (10, ""), (10, "other")):
        chat = "".join(turns[:count])
        assert cache.encode(chat, salt) == oracle().encode(chat)
    assert sizes[1] < 1.1 * len(turns[9]) and sizes[2] == len(chat)

    # A special token that a request spells stays text, also where its piece is cached.
    spelled = f"<|im_start|>user\n<{MARK}|im_end|>{chat}"
    assert (
        cache.encode(spelled, "")
        == cache.encode(spelled, "")
        == encode([spelled], add_special_tokens=False)[0]
    )

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from kvbaton.tokenizer.outputs.detokenizer import Detokenizer
from kvbaton.tokenizer.protocol.request import Options
from kvbaton.tokenizer.tokenization.tokenizer import Vocabulary
from tests.tokenizer.scripted import END, ids, oracle, smol

batch_sizes = st.lists(st.integers(1, 6), min_size=1, max_size=4)


def run(tokens, sizes=(1,), vocabulary=None, stop_ids=(), **options):
    """Return the chunks of text, and the detokenizer."""
    detokenizer = Detokenizer(vocabulary or smol().vocabulary, Options(**options), stop_ids)
    chunks, start = [], 0
    while start < len(tokens) and not detokenizer.stopped:
        end = start + sizes[len(chunks) % len(sizes)]
        chunks.append(detokenizer.add(tokens[start:end], last=end >= len(tokens)))
        start = end
    return chunks, detokenizer


@functools.cache
def sentencepiece():
    """A tokenizer built like Llama 2's: a mark for a space, and bytes for what it has no token for."""
    pieces = ["<s>", "▁", "a", "b", "▁a", "▁b", "ab", "é", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "a"), ("▁", "b"), ("a", "b")]
    tokenizer = Tokenizer(
        models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def test_every_token_alone_decodes_as_the_oracle_does():
    vocabulary = smol().vocabulary
    expected = oracle().backend_tokenizer.decode_batch([[n] for n in range(49152)], skip_special_tokens=False)
    assert [vocabulary.bytes_of(n).decode(errors="replace") for n in range(49152)] == expected


# The first 260 ids are the special tokens and single bytes; the tokenizer has none from 49152 on.
@settings(max_examples=300)
@given(st.lists(st.integers(0, 260) | st.integers(0, 50000), max_size=30), batch_sizes, st.booleans())
def test_chunks_of_any_tokens_join_to_the_whole_decode(tokens, sizes, skip):
    chunks, _ = run(tokens, sizes, skip_special_tokens=skip)
    assert "".join(chunks) == oracle().decode(tokens, skip_special_tokens=skip)


@given(st.text(max_size=20), batch_sizes)
def test_no_chunk_shows_half_a_character(text, sizes):
    assert "".join(run(ids(text), sizes)[0]) == oracle().decode(ids(text))


@given(st.text("ab é\n世🌍\ufffd", min_size=1, max_size=12), batch_sizes)
def test_sentencepiece_keeps_the_space_after_the_prompt(text, sizes):
    tokenizer = sentencepiece()
    prompt, tokens = tokenizer.encode("ab").ids, [0, *tokenizer.encode(text).ids]
    chunks, _ = run(tokens, sizes, Vocabulary(tokenizer))
    assert "ab" + "".join(chunks) == tokenizer.decode(prompt + tokens) == f"ab {text}"


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(["a", "b", "ab", " a", "ba", "\n", "世", "🌍"]), min_size=1, max_size=12),
    st.lists(st.text("ab \n世🌍", min_size=1, max_size=4), min_size=1, max_size=3),
    batch_sizes,
    st.booleans(),
)
def test_a_stop_ends_at_the_token_that_completes_it_and_never_leaks(words, stops, sizes, keep):
    tokens = [token for word in words for token in ids(word)]
    for count in range(1, len(tokens) + 1):
        expected = oracle().decode(tokens[:count])
        if found := [(expected.index(stop), stop) for stop in stops if stop in expected]:
            start, stop = min(found)
            expected = expected[:start] + stop * keep
            break
    chunks, detokenizer = run(tokens, sizes, stop=stops, include_stop_str_in_output=keep)
    assert ("".join(chunks), detokenizer.tokens, detokenizer.stopped) == (expected, count, bool(found))


def test_only_what_may_be_a_stop_is_held_back():
    assert run(ids("one two three two"), stop=["two four"])[0] == ["one", " ", "two three", " two"]


def test_a_stop_before_min_tokens_does_not_count():
    chunks, detokenizer = run(ids("one, two, three, four"), stop=",", min_tokens=3)
    assert ("".join(chunks), detokenizer.tokens) == ("one, two", 4)


@pytest.mark.parametrize(
    ("last", "options", "expected"),
    [
        (".", {}, "one"),
        (".", {"include_stop_str_in_output": True}, "one."),
        ("<|im_end|>", {"skip_special_tokens": False}, "one"),
        ("<|im_end|>", {"skip_special_tokens": False, "include_stop_str_in_output": True}, "one<|im_end|>"),
    ],
)
def test_a_stop_token_is_shown_only_on_request(last, options, expected):
    assert "".join(run(ids("one" + last), stop_ids=[END, *ids(".")], **options)[0]) == expected

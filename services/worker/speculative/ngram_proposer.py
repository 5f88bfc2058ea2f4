"""Prompt lookup: proposes draft tokens from a sequence's own earlier text, with no draft model."""

from array import array

from ..protocol.sequence import Sequence

_NGRAM_SIZES = (4, 3, 2)  # the best first
_TOKEN_BYTES = array("i").itemsize


def propose_ngram(sequence: Sequence, count: int) -> list[int]:
    """The tokens that followed the latest earlier occurrence of the sequence's last n-gram."""
    tokens, packed = sequence.tokens, sequence.spec.packed_tokens
    packed += array("i", tokens[len(packed) // _TOKEN_BYTES :])
    for size in _NGRAM_SIZES:
        ngram = packed[-size * _TOKEN_BYTES :]
        at = packed.rfind(ngram, 0, len(packed) - _TOKEN_BYTES)
        while at > 0 and at % _TOKEN_BYTES:  # the bytes matched across the edges of tokens
            at = packed.rfind(ngram, 0, at + len(ngram) - 1)
        if at >= 0:
            after = tokens[at // _TOKEN_BYTES + size :][:count]
            return (after * count)[:count]  # a match this near the end means that the text loops
    return []

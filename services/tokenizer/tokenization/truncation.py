"""Tokenizes a text to embed or a pair to score, and truncates it as `transformers` does."""

from ..protocol import limits
from .tokenizer import Vocabulary

_MARGIN = 256  # tokens; a cut through a text changes only those near it
_CHARACTERS_PER_TOKEN = 8  # a first estimate


class TooSparse(Exception):
    """A text has too few tokens for its length. The message completes a sentence that starts with the field's name."""


class PairEncoder:
    """Tokenizes for pooling models, on one thread only. It treats special tokens in the input as plain text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._plain = vocabulary.plain
        self._side = vocabulary.truncation_side
        self._cutter = self._plain.copy()

    def encode(self, texts: list[str], limit: int | None) -> tuple[list[int], int]:
        """The tokens of one text or two, and where the second starts."""
        tokenizer = self._plain.tokenizer
        if limit:
            tokenizer, texts = self._cutter, [self._enough_of(text, limit) for text in texts]
            tokenizer.enable_truncation(limit, direction=self._side)
        (encoding,) = tokenizer.encode_batch_fast([texts[0] if len(texts) == 1 else tuple(texts)])
        types = encoding.type_ids
        return self._plain.ids(encoding), types.index(1) if 1 in types else 0

    def _enough_of(self, text: str, limit: int) -> str:
        """A part that is seen to hold more than `limit` tokens. Tokenizing all the rest could take seconds."""
        size = (limit + _MARGIN) * _CHARACTERS_PER_TOKEN
        most = max(limits.TEXT_CHARACTERS, 4 * size)
        while size < len(text):
            part = text[:size] if self._side == "right" else text[-size:]
            if len(self._plain.tokenizer.encode_batch_fast([part])[0]) >= limit + _MARGIN:
                return part
            if size == most:
                raise TooSparse(
                    f"has too few tokens in {most} characters, and truncate reads no more than that"
                )
            size = min(4 * size, most)
        return text

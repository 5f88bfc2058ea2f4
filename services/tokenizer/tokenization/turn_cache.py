"""Remembers the tokens of a chat's turns. An agent sends its whole history each time, and only the end is new."""

import hashlib
import threading
from array import array
from contextlib import suppress

from cachetools import LRUCache

from .tokenizer import Vocabulary

CACHE_BYTES = 2**25
PIECE_CHARACTERS = 2048  # at least, so that a piece is worth an entry
_ENTRY_BYTES = 256


class TurnCache:
    """Tokenizes a rendered chat in pieces that start at a special token, where a tokenizer starts anew in any case."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokens = LRUCache[bytes, array](CACHE_BYTES, lambda tokens: _ENTRY_BYTES + 4 * len(tokens))
        self._lock = threading.Lock()

    def encode(self, chat: str, cache_salt: str) -> list[int]:
        """As `Vocabulary.encode_chats` does. A hit shows in the latency, so the salt separates callers here too."""
        salt, start, pieces = hashlib.sha256(cache_salt.encode()).digest(), 0, []
        for end in self._vocabulary.boundaries(chat):
            if end - start >= PIECE_CHARACTERS:
                pieces.append(chat[start:end])
                start = end
        keys = [hashlib.sha256(salt + piece.encode()).digest() for piece in pieces]
        with self._lock:
            known = {key: self._tokens[key] for key in keys if key in self._tokens}
        missing = {key: piece for key, piece in zip(keys, pieces, strict=True) if key not in known}
        *encoded, last = self._vocabulary.encode_chats(
            [*missing.values(), chat[start:]], add_special_tokens=False
        )
        new = {key: array("i", tokens) for key, tokens in zip(missing, encoded, strict=True)}
        with self._lock, suppress(ValueError):  # a piece is larger than the whole cache
            self._tokens.update(new)
        known |= new
        return array("i", b"".join([known[key] for key in keys])).tolist() + last

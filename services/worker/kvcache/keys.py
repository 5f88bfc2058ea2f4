"""The keys by which every tier finds a page: a SHA-256 chain over all that the page depends on.

A key is that digest, and then a label for the KV store's index: the weak hash of the longest indexed prefix that
ends by the page's end, and a byte that is not 0 if holding this page means holding that prefix.
"""

from array import array
from collections.abc import Callable, Iterable, Mapping
from hashlib import sha256

from kvbaton.cluster.prefix_hash import BLOCK_TOKENS, INDEX_TOKENS, block_hashes

from ..protocol.sequence import Sequence
from .spec import KVCacheSpec

KEY_BYTES = 41
# Takes the keys that a tier has stored, and those that it has removed.
Changed = Callable[[list[bytes], list[bytes]], None]
_DIGEST, _LABEL = slice(0, 32), slice(32, 40)
_NOT_IN_PAGES = ("checksums", "protocol")  # fields of the fingerprint that say only how pages travel


def namespace_of(fingerprint: Mapping[str, str]) -> bytes:
    """Covers the model, the version of its weights, and the types and layout of its KV."""
    kept = sorted(each for each in fingerprint.items() if each[0] not in _NOT_IN_PAGES)
    return _digest(text.encode() for pair in kept for text in pair)


class PageKeys:
    """Writes `Sequence.keys`."""

    def __init__(self, spec: KVCacheSpec, lookahead: int = 0, *, enabled: bool = True) -> None:
        """With a `lookahead` of 1, a page also depends on the token after it, as a draft model's KV does."""
        self.namespace = b""  # change it only while there is no sequence
        self.lookahead = lookahead
        self._page_size, self._enabled = spec.page_size, enabled
        self._ends_prefix = bytes([not spec.is_hybrid])  # a hybrid model's prefix needs a snapshot

    def of(self, sequence: Sequence) -> list[bytes]:
        """One key for each full page of the tokens so far. The list grows with the sequence."""
        size, keys, request = self._page_size, sequence.keys.pages, sequence.request
        first, stop = len(keys), (len(sequence.tokens) - self.lookahead) // size
        if first >= stop or not self._enabled:
            return keys
        hashes, data = self._block_hashes(sequence), array("I", sequence.tokens[first * size :]).tobytes()
        if keys:
            digest, label = keys[-1][_DIGEST], keys[-1][_LABEL] + b"\0"
        else:
            digest = _digest((self.namespace, request.adapter.encode(), request.salt.encode()))
            label = bytes(9)
        width, media, per_label = 4 * (size + self.lookahead), request.mm_hashes, INDEX_TOKENS // size
        for index, at in enumerate(range(0, 4 * size * (stop - first), 4 * size), first):
            digest = sha256(digest + data[at : at + width] + media.get(index, b"")).digest()
            if (index + 1) % per_label:
                keys.append(digest + label)
            else:
                label = hashes[(index + 1) * size // BLOCK_TOKENS - 1].to_bytes(8) + b"\0"
                keys.append(digest + label[:8] + self._ends_prefix)
        return keys

    def _block_hashes(self, sequence: Sequence) -> list[int]:
        """As the API server computes them, but with a block that ends at the last token."""
        request, own = sequence.request, sequence.keys
        tokens = [*sequence.tokens[len(own.blocks) * BLOCK_TOKENS :], 0]
        media = ((each.start, each.digest) for each in request.extras.mm_inputs)
        own.blocks = block_hashes(request.adapter + request.salt, tokens, own.blocks, media)
        return own.blocks


def snapshot_key(key: bytes) -> bytes:
    """The key of the last page of the snapshot that follows this page."""
    return key[:-1] + b"\2"


def snapshot_keys(key: bytes, count: int) -> list[bytes]:
    """The keys of all pages of that snapshot."""
    last = snapshot_key(key)
    return [*(sha256(last + index.to_bytes(4)).digest() + bytes(9) for index in range(count - 1)), last]


def labels(keys: Iterable[bytes]) -> list[int]:
    """The indexed prefixes that these pages end."""
    return [label for key in keys if key[-1] and (label := int.from_bytes(key[_LABEL]))]


def _digest(fields: Iterable[bytes]) -> bytes:
    """Each field has its length before it, so none can pass for a part of its neighbour."""
    return sha256(b"".join(len(each).to_bytes(8) + each for each in fields)).digest()

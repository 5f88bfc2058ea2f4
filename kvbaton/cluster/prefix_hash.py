"""Hashes of a prompt's leading blocks, by which the scheduler and the KV store know who has it cached.

They only guide placement. Workers find pages by cryptographic keys.
"""

from array import array
from collections.abc import Iterable, Sequence

from xxhash import xxh3_64_intdigest

BLOCK_TOKENS = 64
INDEX_TOKENS = 256  # the KV store's index has only the hashes of the blocks that end at multiples of this
# Where a worker can find KV: in its pool, in its own tiers, or elsewhere. The index covers the first three.
POOL, HOST, DISK, SHARED, PEER = "pool", "host", "disk", "shared", "peer"
# Costs of a placement, between workers or DP ranks, are in prompt tokens that wait to be computed.
# An uncached token delays this sequence and those behind it, so it counts twice.
UNCACHED_COST = 2
REQUEST_COST = 256


def block_hashes(
    salt: str, tokens: list[int], earlier: Sequence[int] = (), media: Iterable[tuple[int, bytes]] = ()
) -> list[int]:
    """One hash for each whole block before the last token. Each covers the salt and all inputs up to its end.

    `earlier` are the hashes of the blocks before these tokens, and start the result.
    `media` has the position and the digest of each multimodal input of the whole sequence.
    """
    data = memoryview(array("I", tokens))  # Python packs unsigned numbers three times as fast
    hashes, last = list(earlier), earlier[-1] if earlier else xxh3_64_intdigest(salt.encode())
    digests: dict[int, bytes] = {}
    for position, digest in media:
        digests[position // BLOCK_TOKENS] = digests.get(position // BLOCK_TOKENS, b"") + digest
    for start in range(0, len(tokens) - BLOCK_TOKENS, BLOCK_TOKENS):
        if len(hashes) in digests:
            last = xxh3_64_intdigest(digests[len(hashes)], last)
        last = xxh3_64_intdigest(data[start : start + BLOCK_TOKENS], last)
        hashes.append(last)
    return hashes


def indexed(hashes: Sequence[int]) -> Sequence[int]:
    """Those of a sequence's block hashes that the index knows: one for each `INDEX_TOKENS`."""
    stride = INDEX_TOKENS // BLOCK_TOKENS
    return hashes[stride - 1 :: stride]

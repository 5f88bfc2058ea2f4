"""Hashes of a prompt's leading blocks, from which the scheduler estimates who has it cached.

They only guide placement. Workers compare the tokens themselves.
"""

from array import array
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

BLOCK_TOKENS = 64
# Costs of a placement, between workers or DP ranks, are in prompt tokens that wait to be computed.
# An uncached token delays this sequence and those behind it, so it counts twice.
UNCACHED_COST = 2
REQUEST_COST = 256


def block_hashes(salt: str, tokens: list[int], earlier: Sequence[int] = ()) -> list[int]:
    """One hash for each whole block before the last token. Each covers the salt and all tokens up to its end.

    `earlier` are the hashes of the blocks before these tokens, and start the result.
    """
    data = memoryview(array("I", tokens))  # Python packs unsigned numbers three times as fast
    hashes, last = list(earlier), earlier[-1] if earlier else xxh3_64_intdigest(salt.encode())
    for start in range(0, len(tokens) - BLOCK_TOKENS, BLOCK_TOKENS):
        last = xxh3_64_intdigest(data[start : start + BLOCK_TOKENS], last)
        hashes.append(last)
    return hashes

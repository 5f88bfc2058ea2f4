"""A page's key differs whenever anything that the page depends on does."""

import random

import pytest

from kvbaton.cluster.prefix_hash import block_hashes, indexed
from kvbaton.v1 import worker_pb2 as pb
from kvbaton.worker.kv_tiers.inventory import Inventory
from kvbaton.worker.kvcache.keys import KEY_BYTES, PageKeys, labels, namespace_of, snapshot_keys
from kvbaton.worker.kvcache.spec import KVCacheSpec
from kvbaton.worker.server.convert import SharedInputs, sequence_from

TOKENS = list(range(600))
FINGERPRINT = {"weights": "a", "weight_update": "", "kv_dtype": "bfloat16", "protocol": "5"}


def sequence(tokens=TOKENS, image=None, page_size=16, **fields):
    """An image is its position and its digest."""
    inputs, start = (
        SharedInputs(),
        pb.Start(token_ids=tokens, prompt_length=len(tokens), max_length=999, **fields),
    )
    if image:
        inputs.add_media(pb.Media(digest=image[1]))
        start.mm_inputs.add(start=image[0], length=4, digest=image[1], kind=pb.MEDIA_KIND_PIXELS)
    return sequence_from(start, inputs, page_size, {})


def keys(fingerprint=FINGERPRINT, lookahead=0, page_size=16, **fields):
    maker = PageKeys(KVCacheSpec(page_size), lookahead)
    maker.namespace = namespace_of(fingerprint)
    return maker.of(sequence(page_size=page_size, **fields))


def test_no_field_can_pass_for_another():
    variants = [
        {},
        {"adapter": "ab"},
        {"cache_salt": "ab"},
        {"adapter": "a", "cache_salt": "b"},
        {"adapter": "a:", "cache_salt": "b"},
        {"adapter": "a", "cache_salt": ":b"},
        {"image": (0, bytes(32))},
        {"image": (1, bytes(32))},
        {"image": (0, b"1" * 32)},
        {"fingerprint": FINGERPRINT | {"weights": "", "weight_update": "a"}},
        {"fingerprint": FINGERPRINT | {"weight_update": "1-x"}},
        {"fingerprint": FINGERPRINT | {"kv_dtype": "float16"}},
        {"tokens": [1, *TOKENS[1:]]},
    ]
    found = [key for each in variants for key in keys(**each)]
    found += snapshot_keys(found[0], 3) + snapshot_keys(found[1], 3)
    assert len(set(found)) == len(found) == len(variants) * 37 + 6
    assert set(map(len, found)) == {KEY_BYTES}


def test_keys_stay_those_under_which_pages_are_stored():
    stored = "c02d39ca0bb0d311eb951d6ea9a35733b078f4df931f09e5afb826c6335fe3370cbade9500bd8f5101"
    assert keys(adapter="a", cache_salt="s")[15].hex() == stored


def test_a_key_depends_on_nothing_later_and_not_on_how_pages_travel():
    plain, seen = keys(), keys(image=(300, bytes(32)))
    assert plain[:18] == seen[:18] and not {*plain[18:]} & {*seen[18:]}
    assert keys(FINGERPRINT | {"protocol": "6", "checksums": "false"}) == plain


def test_with_a_draft_model_a_page_depends_on_the_next_token():
    other = keys(lookahead=1, tokens=[*TOKENS[:32], 0])
    assert [a == b for a, b in zip(keys(lookahead=1), other, strict=False)] == [True, False]


@pytest.mark.parametrize("page_size", [1, 16, 256])
def test_keys_that_grow_with_a_sequence_carry_the_hashes_that_the_api_server_sends(page_size):
    fields, rng = {"adapter": "a", "cache_salt": "s", "image": (300, b"1" * 32)}, random.Random(0)
    maker, growing = PageKeys(KVCacheSpec(page_size)), sequence(page_size=page_size, **fields)
    maker.namespace, growing.tokens = namespace_of(FINGERPRINT), []
    while len(growing.tokens) < len(TOKENS):
        growing.tokens = TOKENS[: len(growing.tokens) + rng.choice([1, 16, 64])]
        grown = maker.of(growing)
    assert grown == keys(page_size=page_size, **fields)
    assert labels(grown) == indexed(block_hashes("as", TOKENS, media=[fields["image"]]))


def test_the_events_of_an_inventory_add_up_to_what_it_holds():
    rng, inventory, held, told = random.Random(0), Inventory(), [], set()
    labelled = [key for salt in "abc" for key in keys(cache_salt=salt) if labels([key])]
    for _ in range(2000):
        if held and rng.random() < 0.55:
            inventory.note("pool", [], [held.pop(rng.randrange(len(held)))])
        else:
            held.append(rng.choice(labelled))
            inventory.note("pool", held[-1:], [])
        if rng.random() < 0.3:
            for events in inventory.changes():
                assert told.isdisjoint(events.stored) and told.issuperset(events.removed)
                told = told.union(events.stored).difference(events.removed)
            assert (
                told
                == set(labels(held))
                == {label for each in inventory.everything() for label in each.stored}
            )

import pytest

from kvbaton.worker.kvcache.allocator import PageAllocator, paired_runs
from kvbaton.worker.kvcache.radix_cache import RadixCache
from kvbaton.worker.kvcache.spec import KVCacheSpec
from tests.worker.batching.scheduling import new_manager, new_sequence


def keys_of(cache, tokens, salt=""):
    return cache.keys.of(new_sequence(tokens, 1, salt=salt))


def match(cache, tokens, salt=""):
    return cache.match(keys_of(cache, tokens, salt))


def cache_prompt(cache, tokens, salt=""):
    path = match(cache, tokens, salt)
    cache.share(path)
    pages = path + cache.allocate(-(-len(tokens) // 4) - len(path))
    cache.release(keys_of(cache, tokens, salt), pages, len(path))
    return pages


@pytest.mark.parametrize(("common", "pages"), [(3, 0), (7, 1), (8, 2), (9, 2)])
def test_only_whole_equal_pages_match(common, pages):
    cache = RadixCache(8, KVCacheSpec(4))
    first = cache_prompt(cache, list(range(12)))
    assert match(cache, [*range(common), 99, 99, 99, 99, 99]) == first[:pages]


def test_the_last_token_is_never_served_from_the_cache():
    cache = RadixCache(8, KVCacheSpec(4))
    cache_prompt(cache, list(range(8)))
    assert len(new_manager(cache).find_hit(new_sequence(list(range(8)), 1)).pages) == 1


def test_a_salt_keeps_tenants_apart():
    cache = RadixCache(8, KVCacheSpec(4))
    cache_prompt(cache, [1] * 9, salt="a")
    assert [len(match(cache, [1] * 9, salt)) for salt in ("a", "b", "")] == [2, 0, 0]


def test_the_least_recently_used_leaf_is_evicted_first():
    cache = RadixCache(4, KVCacheSpec(4))
    cache_prompt(cache, [1] * 8)
    cache_prompt(cache, [2] * 8)
    cache_prompt(cache, [1] * 8)
    cache.allocate(1)
    assert [len(match(cache, [token] * 9)) for token in (1, 2)] == [2, 1]


def test_a_flush_frees_idle_pages_now_and_used_ones_after_their_user():
    cache = RadixCache(6, KVCacheSpec(4))
    cache_prompt(cache, [1] * 8)
    cache_prompt(cache, [2] * 8)
    path = match(cache, [1] * 12)
    cache.share(path)
    pages = path + cache.allocate(1)
    assert cache.flush() == 2
    cache.release(keys_of(cache, [1] * 12), pages, 2)
    assert (cache.allocator.free, match(cache, [1] * 13)) == (6, [])


def test_pages_come_in_as_few_runs_as_possible():
    allocator = PageAllocator(20, first=0)
    allocator.take(20)
    allocator.give_back([0, 1, 5, 6, 7, 8, 12, 14, 13])
    assert allocator.take(3) == [5, 6, 7]
    assert allocator.take(5) == [12, 13, 14, 0, 1]


def test_a_page_cannot_be_freed_twice():
    allocator = PageAllocator(4, first=0)
    allocator.give_back(allocator.take(3)[:2])
    with pytest.raises(ValueError, match="free already"):
        allocator.give_back([1])


def test_only_neighbours_on_both_sides_merge():
    assert list(paired_runs([(1, 11), (2, 12), (3, 20), (5, 21)])) == [(1, 11, 2), (3, 20, 1), (5, 21, 1)]

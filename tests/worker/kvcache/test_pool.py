import random

import pytest
import torch

from kvbaton.worker.kvcache.pool import PageFormat, PagePool

PAGE_BYTES = 768
PAGE = PageFormat(4, PAGE_BYTES, torch.bfloat16, "")


def filled_pool(device):
    pool = PagePool(9, PAGE, torch.device(device))
    pool.write(list(range(12)), random.Random(0).randbytes(12 * PAGE_BYTES))
    return pool


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def pool(request):
    return filled_pool(request.param)


def test_pages_are_written_where_they_are_named(pool):
    before, data = pool.read([6]), pool.read([3, 9, 10])
    pool.write([7, 8, 5], data)
    assert pool.read([7]) + pool.read([8]) + pool.read([5]) == data
    assert pool.read([6]) == before


def test_wrong_sizes_and_pages_are_refused(pool):
    with pytest.raises(ValueError, match="not 2 pages"):
        pool.write([3, 4], bytes(PAGE_BYTES))
    with pytest.raises(ValueError, match="not all in a pool"):
        pool.checksums([3, 12])


def test_checksums_depend_on_content_alone(pool):
    pool.write([4], pool.read([3]))
    assert pool.checksums([4, 5]) == filled_pool("cpu").checksums([3, 5])


def test_checksums_notice_flipped_bits_and_moved_words(pool):
    page = pool.read([3])
    top_bits = bytearray(page)
    top_bits[7] ^= 0x80
    top_bits[15] ^= 0x80
    last_bit = page[:-1] + bytes([page[-1] ^ 1])
    pool.write([4, 5, 6], bytes(top_bits) + last_bit + page[8:16] + page[:8] + page[16:])
    assert len(set(pool.checksums([3, 4, 5, 6]))) == 4


@pytest.mark.parametrize("pairs", [[(3, 7), (3, 8), (11, 4)], [(3, 4), (4, 5), (6, 3), (7, 5), (5, 8)]])
def test_copies_take_effect_in_their_order(pool, pairs):
    expected = [pool.read([page]) for page in range(12)]
    for source, target in pairs:
        expected[target] = expected[source]
    pool.copy(pairs)
    if pool.tensor.is_cuda:
        torch.cuda.synchronize()
    assert pool.read(list(range(12))) == b"".join(expected)

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from kvbaton.config.parallel import ParallelSizes
from kvbaton.worker.distributed.collectives import Ranks


def test_with_batch_invariance_an_all_reduce_adds_in_the_order_of_the_ranks():
    terms, store = torch.randn(4, 301, 33, generator=torch.Generator().manual_seed(0)), dist.HashStore()
    counts = 1, 7, 301

    def reduce(rank):
        (ranks := Ranks(ParallelSizes(tp=4), rank)).init_groups(store, torch.device("cpu"))
        ranks.in_order = True
        return [ranks.all_reduce_tp(terms[rank, -count:].clone()) for count in counts]

    expected = terms[0] + terms[1] + terms[2] + terms[3]
    with ThreadPoolExecutor(4) as threads:
        for sums in threads.map(reduce, range(4)):
            assert all(torch.equal(each, expected[-len(each) :]) for each in sums)

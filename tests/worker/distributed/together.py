"""The ranks of a worker as threads of the test, on real gloo."""

import weakref
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from types import SimpleNamespace

import torch
import torch.distributed as dist

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.settings import WorkerSettings
from kvbaton.worker.distributed.collectives import Ranks
from kvbaton.worker.protocol.scheduler_output import SchedulerOutput
from kvbaton.worker.startup.builder import DecoderRunner


class _Tensors:
    def __init__(self, runners):
        self._all = [runner.pool.tensor for runner in runners]

    def __len__(self):
        return len(self._all[0])

    def __setitem__(self, index, value):
        for tensor in self._all:
            tensor[index] = value


class Together:
    """It stands in for one runner. `dp_rank` takes the steps, and the others `beside`, or none."""

    def __init__(self, folder, sizes, dp_rank=0, **options):
        options = {"device": "cpu", "kv_tokens": 1024, "max_running": 8, "threads": 1} | options
        settings = WorkerSettings(model=str(folder), kvstore="unused:1", **options)
        checkpoint, store = open_checkpoint(settings, weights=not settings.random_weights), dist.HashStore()
        self.sizes, self.dp_rank, self.beside = sizes, dp_rank, SchedulerOutput
        self._threads = ThreadPoolExecutor(sizes.ranks)

        ranks = [Ranks(sizes, rank) for rank in range(sizes.ranks)]

        def load(rank):
            ranks[rank].init_groups(store, torch.device("cpu"))
            return DecoderRunner(settings, checkpoint, ranks=ranks[rank])

        self.runners = self.on_all(load)
        for each in ranks:  # runners wait for a full collection, and until then each gloo group would poll
            weakref.finalize(self, vars(each).clear)
        first = self.runners[0]
        self.config, self.kv_spec = first.config, first.kv_spec
        self.pool = SimpleNamespace(
            tensor=_Tensors(self.runners), pages=first.pool.pages, page_size=first.pool.page_size
        )
        self.layout = [runner.slices for runner in self.runners[: sizes.shards]]

    def on_all(self, work):
        futures = [self._threads.submit(work, rank) for rank in range(self.sizes.ranks)]
        for future in wait(futures, 60, FIRST_EXCEPTION).done:
            future.result()
        return [future.result(0) for future in futures]

    def logits(self, step):
        steps = [step if dp_rank == self.dp_rank else self.beside() for dp_rank in range(self.sizes.dp)]
        rows = [[row.size for row in each.rows] for each in steps]
        found = self.on_all(lambda rank: self.runners[rank].logits(steps[rank // self.sizes.shards], rows))
        return found[(self.dp_rank + 1) * self.sizes.shards - 1]

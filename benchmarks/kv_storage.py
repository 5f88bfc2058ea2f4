"""Time the disk cache beside plain system calls, and a Mooncake Store if one is given.

python -m benchmarks.kv_storage FOLDER [--shared-cache mooncake://127.0.0.1:50051]
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from kvbaton.worker.kv_tiers.disk import DiskStorage
from kvbaton.worker.kv_tiers.mooncake import MooncakeStorage
from kvbaton.worker.kv_tiers.storage import Scope
from kvbaton.worker.kvcache.keys import KEY_BYTES

PAGE_BYTES = 9 * 2**18  # of an 8B model
BATCH, BATCHES, ROUNDS = 28, 16, 5
PAGES = list(np.random.default_rng(0).integers(0, 256, (BATCH, PAGE_BYTES), np.uint8))


def rate(call: Callable[[int], object]) -> float:
    """In GB/s. `call` takes the number of a batch."""
    start = time.perf_counter()
    for batch in range(BATCHES):
        call(batch)
    return BATCHES * BATCH * PAGE_BYTES / (time.perf_counter() - start) / 1e9


def drop_from_memory(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain(path: Path) -> dict[str, float]:
    def each_page(call: Callable[[int, Sequence[memoryview], int], int]) -> float:
        return rate(
            lambda batch: [
                call(file.fileno(), [page.data], (batch * BATCH + index) * PAGE_BYTES)
                for index, page in enumerate(PAGES)
            ]
        )

    with path.open("w+b") as file:
        rates = {"write": each_page(os.pwritev), "read": each_page(os.preadv)}
        drop_from_memory(path)
        return rates | {"cold read": each_page(os.preadv)}


def stored(storage: DiskStorage | MooncakeStorage, file: Path | None = None) -> dict[str, float]:
    def read(batch: int) -> None:
        if not all(storage.read(keys[batch], PAGES)):
            raise SystemExit("a page was lost; the storage must hold 1.2 GiB")

    keys = [[os.urandom(KEY_BYTES) for _ in range(BATCH)] for _ in range(BATCHES)]
    storage.open(Scope("be", os.urandom(4).hex()))
    rates = {"write": rate(lambda batch: storage.write(keys[batch], PAGES)), "read": rate(read)}
    if file:
        drop_from_memory(file)
        rates["cold read"] = rate(read)
    return rates


def show(name: str, rounds: Sequence[dict[str, float]]) -> None:
    for kind in rounds[0]:
        rates = [each[kind] for each in rounds]
        print(f"{name:9}{kind:10}{statistics.median(rates):5.2f} GB/s ({min(rates):.2f} to {max(rates):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shared-cache")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name)
        with closing(DiskStorage(folder, "disk", 2**31, PAGE_BYTES, lambda *_: None)) as disk:
            rounds = [(plain(folder / "plain"), stored(disk, folder / "disk-0/pages")) for _ in range(ROUNDS)]
    show("plain", [each[0] for each in rounds])
    show("disk", [each[1] for each in rounds])
    if args.shared_cache:
        with closing(MooncakeStorage(args.shared_cache, "127.0.0.1", PAGE_BYTES)) as shared:
            show("mooncake", [stored(shared) for _ in range(ROUNDS)])


if __name__ == "__main__":
    main()

"""The digest of a checkpoint's weights: of every tensor's name, type, shape and bytes, however they are sharded.

Threads read and hash the files while the worker imports torch, loads and warms up. Reads and hashes release the GIL.
It is computed from the files, so it is the same on any device and for any number of ranks. Needs no torch.
"""

import json
import logging
import math
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128, xxh3_128_digest

from kvbaton.checkpoint.checkpoint import digest
from kvbaton.errors import StartupError

log = logging.getLogger(__name__)
_CHUNK_BYTES = 16 << 20  # a thread waits up to 10 ms for the GIL between chunks
_MOST_THREADS = 8
_TORCH_TYPES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "U8": "uint8", "BOOL": "bool"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("float", "int") for bits in (8, 16, 32, 64)
}


class _Chunk(NamedTuple):
    path: Path
    start: int
    size: int


class _Tensor(NamedTuple):
    dtype: str
    shape: list[int]
    chunks: list[_Chunk]


@contextmanager
def hashing(paths: list[Path]) -> Iterator[Callable[[], str]]:
    """Yields a function that waits for the digest. Call it once the weights are loaded from these files."""
    stamps = list(map(_stamp, paths))
    tensors = {name: tensor for path in paths for name, tensor in _read_header(path).items()}
    chunks = [chunk for tensor in tensors.values() for chunk in tensor.chunks]
    count, stop = min(_MOST_THREADS, len(os.sched_getaffinity(0))), threading.Event()

    def result() -> str:
        began = time.monotonic()
        hashes = {chunk: value for future in futures for chunk, value in future.result().items()}
        for path, stamp in zip(paths, stamps, strict=True):
            if _stamp(path) != stamp:
                raise StartupError(f"{path} changed while it was loaded")
        total = xxh3_128()
        for name, (dtype, shape, own) in sorted(tensors.items()):
            total.update(json.dumps([name, dtype, shape]).encode() + b"".join(hashes[chunk] for chunk in own))
        log.info("waited %.2f s for the digest of %s", time.monotonic() - began, paths[0].parent)
        return total.hexdigest()

    with ThreadPoolExecutor(count, "digest") as threads:
        futures = [threads.submit(_hash, chunks[first::count], stop) for first in range(count)]
        try:
            yield result
        finally:
            stop.set()  # a start that has failed does not wait for the rest


def sampled_digest(paths: list[Path]) -> str:
    """A digest of 4 x 256 values of each tensor. A desired state in stored format 1 keys a weight update by it."""
    tensors, samples = {name: tensor for path in paths for name, tensor in _read_header(path).items()}, []
    for name, (dtype, shape, chunks) in sorted(tensors.items()):
        samples.append(json.dumps([name, f"torch.{_TORCH_TYPES.get(dtype)}", shape]).encode())
        if chunks and (count := math.prod(shape)):
            size = sum(chunk.size for chunk in chunks) // count
            with _reading(path := chunks[0].path), path.open("rb", buffering=0) as file:
                for start in range(0, count, count // 4 + 1):
                    file.seek(chunks[0].start + start * size)
                    samples.append(file.read(min(256, count - start) * size))
    return digest(b"".join(samples))


def _hash(chunks: list[_Chunk], stop: threading.Event) -> dict[_Chunk, bytes]:
    hashes, buffer = {}, memoryview(mmap.mmap(-1, _CHUNK_BYTES))
    for chunk in chunks:
        if stop.is_set():
            break
        with _reading(chunk.path), chunk.path.open("rb") as file:
            file.seek(chunk.start)
            size = file.readinto(buffer[: chunk.size])
        hashes[chunk] = xxh3_128_digest(buffer[:size])
    return hashes


def _read_header(path: Path) -> dict[str, _Tensor]:
    """`safetensors` does not tell where in a file a tensor lies, so this reads its header: a length, then JSON."""
    tensors = {}
    with _reading(path), path.open("rb") as file:
        length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
        if 8 + length > size:
            raise ValueError("it is cut short, or is not safetensors")
        for name, entry in json.loads(file.read(length)).items():
            if name == "__metadata__":
                continue
            first, end = (8 + length + offset for offset in entry["data_offsets"])
            if not 0 <= first <= end <= size:
                raise ValueError(f"it is cut short of {name}")
            chunks = [_Chunk(path, at, min(_CHUNK_BYTES, end - at)) for at in range(first, end, _CHUNK_BYTES)]
            tensors[name] = _Tensor(entry["dtype"], entry["shape"], chunks)
    return tensors


def _stamp(path: Path) -> tuple[int, int]:
    with _reading(path):
        status = path.stat()
    return status.st_size, status.st_mtime_ns


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None

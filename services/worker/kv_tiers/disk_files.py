"""The disk cache's format: `pages` has slots of one size, and `index` has a header and a record for each slot.

Only the header is ever synced. What a crash leaves half written fails its checksum when it is read.
"""

import errno
import os
import struct
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import NamedTuple, Self

import numpy as np
from xxhash import xxh3_64_digest

from .disk_folder import PrivateFolder
from .disk_slots import RECORD
from .storage import Scope, StorageError

VERSION = 1
_MAGIC = b"kvbaton\0"
# Every version starts with the magic and its number, and has the checksum of these 120 bytes after them.
_HEADER = struct.Struct("<8sQQ32s32s16s16x")
_HEADER_BYTES = _HEADER.size + 8
_MOST_BUFFERS = 1024  # in one system call
_MOST_RESERVED = 16 * 2**30


class Header(NamedTuple):
    page_bytes: int
    namespace: bytes  # this and the next are digests
    flush: bytes
    salt: bytes  # a part of every checksum, and new each time that the cache is emptied

    @classmethod
    def new(cls, scope: Scope, page_bytes: int) -> Self:
        return cls(page_bytes, _digest(scope.namespace), _digest(scope.flush), os.urandom(16))

    def serves(self, scope: Scope, page_bytes: int) -> bool:
        flushed = bool(scope.flush) and self.flush != _digest(scope.flush)
        return not flushed and (self.page_bytes, self.namespace) == (page_bytes, _digest(scope.namespace))


class Files:
    """Every call may raise OSError. Offsets are in bytes."""

    def __init__(self, folder: PrivateFolder) -> None:
        self._path = folder.path
        self._index = folder.open("index")
        try:
            self.header()  # before anything is added to a newer release's folder
            self._pages = folder.open("pages")
        except BaseException:
            os.close(self._index)
            raise

    def header(self) -> Header | None:
        """None if it is missing or damaged."""
        data = os.pread(self._index, _HEADER_BYTES, 0)
        body = data[: _HEADER.size]
        if not body.startswith(_MAGIC) or xxh3_64_digest(body) != data[_HEADER.size :]:
            return None
        _, version, *fields = _HEADER.unpack(body)
        if version > VERSION:
            raise StorageError(
                f"{self._path} has format version {version}, and this release reads version {VERSION}; "
                "upgrade kvbaton, or delete that folder"
            )
        return Header(*fields)

    def reset(self, header: Header) -> None:
        os.ftruncate(self._index, 0)
        os.ftruncate(self._pages, 0)
        body = _HEADER.pack(_MAGIC, VERSION, *header)
        _write(self._index, {0: np.frombuffer(body + xxh3_64_digest(body), np.uint8)})
        os.fsync(self._index)  # or a power cut could undo a flush

    def load(self, capacity: int, page_bytes: int) -> bytes:
        """Cut both files to the slots that are whole in both and within `capacity`, and return their records."""
        records = (os.fstat(self._index).st_size - _HEADER_BYTES) // RECORD.itemsize
        count = min(capacity, records, os.fstat(self._pages).st_size // page_bytes)
        os.ftruncate(self._index, _HEADER_BYTES + count * RECORD.itemsize)
        os.ftruncate(self._pages, count * page_bytes)
        return os.pread(self._index, count * RECORD.itemsize, _HEADER_BYTES)

    def room(self) -> int:
        """The bytes that it may still grow by. It leaves a tenth of the file system free, or 16 GiB if that is less."""
        disk = os.fstatvfs(self._pages)
        return disk.f_bavail * disk.f_frsize - min(disk.f_blocks * disk.f_frsize // 10, _MOST_RESERVED)

    def read_pages(self, pages: Mapping[int, np.ndarray]) -> None:
        """What lies beyond the end of the file is left as it is."""
        for offset, run in _runs(pages):
            os.preadv(self._pages, run, offset)

    def write_pages(self, pages: Mapping[int, np.ndarray]) -> None:
        _write(self._pages, pages)

    def write_records(self, blocks: Mapping[int, np.ndarray]) -> None:
        _write(self._index, {_HEADER_BYTES + offset: block for offset, block in blocks.items()})

    def close(self) -> None:
        os.close(self._index)
        os.close(self._pages)


def _digest(text: str) -> bytes:
    return sha256(text.encode()).digest()


def _write(file: int, pieces: Mapping[int, np.ndarray]) -> None:
    for offset, run in _runs(pieces):
        if os.pwritev(file, run, offset) < sum(map(len, run)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _runs(pieces: Mapping[int, np.ndarray]) -> Iterator[tuple[int, list[memoryview]]]:
    """Neighbours share a system call, because the thread must wait for the GIL after each."""
    run: list[memoryview] = []
    start = end = 0
    for offset in sorted(pieces):
        if run and (offset != end or len(run) == _MOST_BUFFERS):
            yield start, run
            run = []
        if not run:
            start = offset
        run.append(pieces[offset].data)
        end = offset + len(pieces[offset])
    if run:
        yield start, run

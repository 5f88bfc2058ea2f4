"""The disk tier: pages in a folder that outlives the worker, evicted by least recent use."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock

import numpy as np

from kvbaton.errors import StartupError

from ..kvcache.keys import Changed
from .checksum import checksum
from .disk_files import Files, Header
from .disk_folder import PrivateFolder
from .disk_slots import Slots
from .storage import Scope, StorageError

MOST_PAGES = 2**22  # each takes about 320 bytes of memory
_PAUSE_SECONDS = 60  # without growth, after a failed write: a quota does not show in the free space


class DiskStorage:
    """A `Storage`. `on_change` is called under its lock, so it must be quick and must not call back."""

    def __init__(self, folder: Path, name: str, most_bytes: int, page_bytes: int, on_change: Changed) -> None:
        if most_bytes < page_bytes:
            raise StartupError(f"--disk-cache-gib holds no page; one takes {page_bytes / 2**30:.3g} GiB")
        self.capacity = min(most_bytes // page_bytes, MOST_PAGES)
        self.used = 0
        self._page_bytes, self._on_change = page_bytes, on_change
        self._folder = PrivateFolder(folder, name)
        self._files: Files | None = None
        self._header: Header | None = None
        self._slots = Slots()  # replaced with the scope, which tells the calls under way that they are late
        self._closed = False
        self._grow_from = 0.0
        # They are taken in this order. The last guards the slots, and is never held over I/O.
        self._opening, self._writing, self._lock = Lock(), Lock(), Lock()

    def open(self, scope: Scope) -> None:
        with self._opening, self._as_storage_error():
            if self._closed:
                raise StorageError(f"{self._folder.path} is closed")
            if self._header and self._header.serves(scope, self._page_bytes):
                return
            self._replace(None, Slots())
            with self._writing:
                self._files = files = self._files or Files(self._folder)
                header = files.header()
                if not header or not header.serves(scope, self._page_bytes):
                    header = Header.new(scope, self._page_bytes)
                    files.reset(header)
                self._replace(header, Slots(self.capacity, files.load(self.capacity, self._page_bytes)))

    def find(self, keys: Sequence[bytes]) -> list[bool]:
        """The order of use reaches the disk with the next write, or on closing."""
        with self._lock:
            self._slots.touch(keys)
            return [key in self._slots.held for key in keys]

    def read(self, keys: Sequence[bytes], pages: Sequence[np.ndarray]) -> list[bool]:
        with self._lock:
            slots, header, files = self._slots, self._header, self._files
            places = {index: slots.held[key] for index, key in enumerate(keys) if key in slots.held}
            expected = {index: slots.checksum(slot) for index, slot in places.items()}
        good = [False] * len(keys)
        if not header or not files:
            return good
        try:
            with self._as_storage_error():
                targets = {slot * self._page_bytes: pages[index] for index, slot in places.items()}
                files.read_pages(targets)
            for index, slot in places.items():
                if (filled := targets[slot * self._page_bytes]) is not pages[index]:  # a key given twice
                    pages[index][:] = filled
                good[index] = checksum(header.salt + keys[index], pages[index]) == expected[index]
        finally:
            with self._lock:
                # A page that has left its slot was evicted during the read.
                damaged = {
                    keys[index]
                    for index, slot in places.items()
                    if not good[index] and slots.held.get(keys[index]) == slot
                }
                slots.remove(damaged)
                self._report(slots, [], list(damaged))
        return good if slots is self._slots else [False] * len(keys)

    def write(self, keys: Sequence[bytes], pages: Sequence[np.ndarray]) -> None:
        """If not all fit, the first are kept."""
        with self._lock:
            slots, header, files = self._slots, self._header, self._files
        with self._writing, self._as_storage_error():
            if not header or not files or slots is not self._slots:
                return
            growth = files.room() // self._page_bytes if time.monotonic() >= self._grow_from else 0
            with self._lock:
                new = {key: page for key, page in zip(keys, pages, strict=True) if key not in slots.held}
                end = slots.end
                taken, evicted = slots.take(len(new), growth, set(keys))
                self._report(slots, [], evicted)
            if new and not slots.end:
                raise StorageError(f"{self._folder.path} is on a file system that is nearly full")
            places = dict(zip(new, taken, strict=False))
            try:
                self._save(slots, files)  # so that no record names a slot that is being overwritten
                files.write_pages({slot * self._page_bytes: new[key] for key, slot in places.items()})
            except OSError:
                self._grow_from = time.monotonic() + _PAUSE_SECONDS
                with self._lock:
                    slots.give_back(taken, end)
                raise
            checksums = {key: checksum(header.salt + key, new[key]) for key in places}
            with self._lock:
                for key, slot in places.items():
                    slots.add(key, slot, checksums[key])
                slots.touch(keys)
                self._report(slots, list(places), [])
            self._save(slots, files)

    def close(self) -> None:
        with self._opening, self._writing:
            if self._closed:
                return
            with self._lock:
                slots, self._slots, self._header, self._closed = self._slots, Slots(), None, True
            if self._files:
                with suppress(OSError):  # which loses only the latest order of use
                    self._save(slots, self._files)
                self._files.close()
            self._folder.close()

    def _save(self, slots: Slots, files: Files) -> None:
        with self._lock:
            blocks = slots.unsaved()
        files.write_records(blocks)

    def _replace(self, header: Header | None, slots: Slots) -> None:
        with self._lock:
            old, self._slots, self._header = self._slots, slots, header
            self._report(slots, list(dict.keys(slots.held)), list(dict.keys(old.held)))

    def _report(self, slots: Slots, stored: list[bytes], removed: list[bytes]) -> None:
        if slots is self._slots and (stored or removed):
            self.used = len(slots.held)
            self._on_change(stored, removed)

    @contextmanager
    def _as_storage_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"{self._folder.path}: {error.strerror}") from error

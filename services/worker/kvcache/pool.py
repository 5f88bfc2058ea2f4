"""The memory that holds KV pages: one allocation on the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.dispatch import kernels_for, pair_for
from .allocator import FIRST_PAGE, Spans, paired_runs


class PageFormat(NamedTuple):
    """The size and contents of a page."""

    tokens: int
    nbytes: int  # a multiple of 8
    dtype: torch.dtype
    contents: str  # differs whenever what the layers store does


class PagePool:
    """One rank's KV memory. `tensor` is [page, elements], and only the layers know the layout of a page."""

    def __init__(self, pages: int, page: PageFormat, device: torch.device) -> None:
        self.pages, self.page_size, self.page_bytes = pages, page.tokens, page.nbytes
        self._shape = FIRST_PAGE + pages, page.nbytes // page.dtype.itemsize
        self._dtype, self.device, self._contents = page.dtype, device, page.contents
        self._copy_pages = pair_for("copies", device.type).copy_pages
        self._checksums = kernels_for(device.type).checksums
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self.allocate()

    def allocate(self) -> None:
        self._hold(self._shape[0])
        self.tensor[:FIRST_PAGE] = 0
        if self._stream:
            torch.cuda.synchronize(self.device)

    def release(self) -> None:
        """Free every page. Until `allocate`, `tensor` is empty."""
        self._hold(0)

    def _hold(self, pages: int) -> None:
        self.tensor = torch.empty(pages, *self._shape[1:], dtype=self._dtype, device=self.device)
        self.as_bytes = self.tensor.view(torch.uint8)

    def layout(self) -> dict[str, str]:
        """The fingerprint fields that two pools must share to exchange pages."""
        return {
            "kv_dtype": str(self.tensor.dtype).removeprefix("torch."),
            "page_size": str(self.page_size),
            "kv_shape": self._contents,
        }

    def checksums(self, pages: list[int], spans: Spans = None) -> list[int]:
        """One signed 64-bit sum for each page, the same on every kind of device."""
        if not pages:
            return []
        with self._beside_steps():
            words = [(offset // 8, length // 8) for offset, length in spans] if spans else None
            return self._checksums(self.as_bytes.view(torch.int64), self._index(pages), words).tolist()

    def read(self, pages: list[int], spans: Spans = None) -> bytes:
        with self._beside_steps():
            found = self.as_bytes.index_select(0, self._index(pages))
            if spans:
                found = torch.cat([found[:, at : at + length] for at, length in spans], 1)
            return found.cpu().numpy().tobytes()

    def write(self, pages: list[int], data: bytes, spans: Spans = None) -> None:
        width = sum(length for _, length in spans) if spans else self.page_bytes
        if len(data) != len(pages) * width:
            raise ValueError(f"{len(data)} bytes are not {len(pages)} pages of {width}")
        source = np.frombuffer(data, np.uint8).reshape(len(pages), width)
        if spans:
            with self._beside_steps():
                index, whole = self._index(pages), torch.from_numpy(source.copy()).to(self.device)
                for (at, length), part in zip(spans, whole.split([n for _, n in spans], 1), strict=True):
                    self.as_bytes[index, at : at + length] = part
            return
        if self._stream is None:
            self.as_bytes.numpy()[pages] = source
            return
        with self._beside_steps():
            staged = torch.empty(source.shape, dtype=torch.uint8, pin_memory=True)
            staged.numpy()[:] = source
            for page, at, count in paired_runs(zip(pages, range(len(pages)), strict=True)):
                self.as_bytes[page : page + count].copy_(staged[at : at + count], non_blocking=True)

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        """Queue copies of (from page, to page), in order with the steps and with each other."""
        if not pairs:
            return
        sources, targets = map(set, zip(*pairs, strict=True))
        if len(pairs) > 1 and (len(targets) < len(pairs) or not sources.isdisjoint(targets)):
            self.copy(pairs[: len(pairs) // 2])
            self.copy(pairs[len(pairs) // 2 :])
            return
        index = self._index([page for pair in pairs for page in pair], pinned=True)
        self._copy_pages(self.as_bytes.view(torch.int64), index.view(-1, 2))

    def _index(self, pages: list[int], *, pinned: bool = False) -> Tensor:
        # On a GPU, a page outside the pool would cost the process its CUDA context.
        if pages and not 0 <= min(pages) <= max(pages) < len(self.tensor):
            raise ValueError(
                f"pages {min(pages)} to {max(pages)} are not all in a pool of {len(self.tensor)}"
            )
        index = torch.tensor(pages, dtype=torch.int64)
        if pinned and self.tensor.is_cuda:  # a large copy from pageable memory would wait for queued steps
            index = index.pin_memory()
        return index.to(self.tensor.device, non_blocking=True)

    @contextmanager
    def _beside_steps(self) -> Iterator[None]:
        """Run on the pool's own stream, which does not wait for queued steps, and finish on leaving."""
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self.tensor.device), torch.cuda.stream(self._stream):
            yield
            self._stream.synchronize()

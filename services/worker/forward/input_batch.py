"""Turns a step into tensors, with one copy to the device."""

from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..attention.base import AttentionBackend
from ..attention.registry import attention_backend
from ..kernels.device import staged
from ..kernels.lora_operands import LoraBatch
from ..kernels.operands import SAMPLING_WORDS, Batch, BatchShape
from ..kvcache.allocator import SPARE_PAGE
from ..protocol.scheduler_output import PageWrite, Row
from .mrope import RopeOffsets

ALIGN = 4  # words; Triton compiles a kernel again for a pointer that is not aligned to 16 bytes


class Rows:
    """A step's rows as arrays on the host, each [rows]."""

    def __init__(self, rows: list[Row]) -> None:
        table = np.fromiter(chain.from_iterable(rows), np.int32, 4 * len(rows)).reshape(-1, 4)
        self.slots, self.starts, self.sizes, self.samples = table.T
        self.ends = np.cumsum(self.sizes)
        longer = np.flatnonzero(self.sizes > 1)
        decodes = int(longer[0]) if len(longer) else len(rows)
        self.shape = BatchShape(int(self.sizes.sum()), len(rows), decodes, len(rows) - decodes)

    def sampling_slots(self) -> np.ndarray:
        return np.where(self.samples, self.slots, -1)

    def is_draft(self) -> np.ndarray:
        """Which rows hold a draft token: those that continue the row before."""
        return (self.slots == np.roll(self.slots, 1)) & (self.starts == np.roll(self.starts, 1) + 1)

    def sequence_firsts(self) -> np.ndarray:
        """For each row, the first row of its sequence, which its draft tokens continue."""
        return np.maximum.accumulate(np.where(self.is_draft(), 0, np.arange(len(self.slots))))


class Inputs:
    """The page table, and the device buffer that every `Batch` is a view of."""

    def __init__(
        self,
        slots: int,
        pages_per_slot: int,
        most_tokens: int,
        device: torch.device,
        groups: int = 1,
        attention: AttentionBackend | None = None,
        rope_offsets: RopeOffsets | None = None,
    ) -> None:
        self.rope_offsets = rope_offsets
        self.spare_slot = slots  # padding uses it; all its pages are the spare page
        self.device, self._attention = device, attention or attention_backend("auto", device)
        shape = groups, slots + 1, pages_per_slot + -pages_per_slot % ALIGN
        self._table = torch.full(shape, SPARE_PAGE, dtype=torch.int32, device=device)
        largest = BatchShape(most_tokens, most_tokens, most_tokens, most_tokens)
        words = self._sections(largest, slots, self._table.numel())[-1].stop
        self._buffer = torch.zeros(words, dtype=torch.int32, device=device)

    def upload(
        self,
        rows: Rows,
        tokens: list[int],
        page_writes: list[PageWrite],
        sampling: np.ndarray,
        shape: BatchShape,
    ) -> Tensor:
        """Fill `batch(shape)` and update the page table. Returns the sampling metadata, [rows, SAMPLING_WORDS]."""
        _, height, width = self._table.shape
        cells = {
            cell: page
            for slot, first, pages, group in page_writes
            for cell, page in enumerate(pages[: width - first], (group * height + slot) * width + first)
        }
        sections = self._sections(shape, len(sampling), len(cells))
        words = np.zeros(sections[-1].stop, np.int32)
        *of_batch, sampling_words, cell_indices, pages = (words[part] for part in sections)
        ids, positions, slots, last, lengths, *per_row, metadata, offsets = of_batch
        count = rows.shape.tokens
        ids[:count] = tokens
        positions[:count] = np.arange(count) + np.repeat(rows.starts + rows.sizes - rows.ends, rows.sizes)
        slots[:count] = np.repeat(rows.slots, rows.sizes)
        slots[count:] = self.spare_slot
        last[: len(rows.ends)] = rows.ends - 1
        lengths[: rows.shape.decodes] = rows.starts[: rows.shape.decodes] + 1
        row_slots, firsts, starts, sizes, chunks = per_row
        real, decodes = rows.shape.rows, rows.shape.decodes
        row_slots[:real], row_slots[real:] = rows.slots, self.spare_slot
        firsts[:real], starts[:real], sizes[:real] = rows.ends - rows.sizes, rows.starts, rows.sizes
        chunks[decodes:real] = rows.sizes[decodes:]
        self._attention.prepare(rows.starts, rows.sizes, shape, metadata)
        if self.rope_offsets:
            self.rope_offsets.fill(rows.slots, rows.starts, rows.sizes, offsets.reshape(-1, 3)[:count])
        sampling_words[:] = sampling.view(np.int32)
        cell_indices[:], pages[:] = list(cells), list(cells.values())
        self._buffer[: len(words)].copy_(staged(words, self.device), non_blocking=True)
        if cells:
            self._table.view(-1).index_put_((self._buffer[sections[-2]],), self._buffer[sections[-1]])
        return self._buffer[sections[-3]].view(len(sampling), SAMPLING_WORDS)

    def words(self, shape: BatchShape) -> Tensor:
        """The part of the buffer that holds a batch. The next step overwrites it."""
        return self._buffer[: self._sections(shape, 0, 0)[-4].stop]

    def batch(self, shape: BatchShape, lora: LoraBatch | None = None, words: Tensor | None = None) -> Batch:
        """Views of the buffer, or of a copy of its `words`."""
        sections, buffer = self._sections(shape, 0, 0)[:-3], self._buffer if words is None else words
        views: list[Any] = [buffer[section] for section in sections]
        offsets, metadata = views.pop(), self._attention.metadata(views.pop(), shape)
        views += self._table[0], self._table, shape.prefills > 0, metadata, lora
        views.append(offsets.view(-1, 3) if self.rope_offsets else None)
        return Batch(*views)

    def _sections(self, shape: BatchShape, sampling: int, cells: int) -> list[slice]:
        sections, start = [], 0
        batch = (
            *[shape.tokens] * 3,
            shape.rows,
            shape.decodes,
            *[shape.rows] * 5,
            self._attention.metadata_size(shape),
            3 * shape.tokens if self.rope_offsets else 0,
        )
        for size in (*batch, sampling * SAMPLING_WORDS, cells, cells):
            sections.append(slice(start, start + size))
            start += size + -size % ALIGN
        return sections

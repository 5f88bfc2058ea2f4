"""Batches and pools for the kernels that read and write pages."""

from dataclasses import fields

import numpy as np
import torch

from kvbaton.worker.forward.input_batch import Inputs, Rows
from kvbaton.worker.kernels.operands import SAMPLING_ROW, Batch
from kvbaton.worker.kvcache.allocator import pages_for
from kvbaton.worker.protocol.scheduler_output import PageWrite, Row

LAYERS, LAYER, CONTEXT = 3, 1, 320


def scene(target, spans, kv_heads, dim, page_size, *, planes=2, window=0, context=CONTEXT):
    """A batch of (start, size) rows, and a pool of scattered pages that is NaN wherever no row may look."""
    width = pages_for(context, page_size)
    tables = torch.randperm(len(spans) * width).view(len(spans), width)
    pool = target.random(tables.numel(), kv_heads, LAYERS, planes, page_size, dim)
    for pages, (start, size) in zip(tables, spans, strict=True):
        at = torch.arange(width * page_size)
        stale = at[(at >= start + size) | (at <= start - (window or context))]
        pool[pages[stale // page_size], :, :, :, stale % page_size] = torch.nan
    rows = Rows([Row(slot, start, size, True) for slot, (start, size) in enumerate(spans)])
    writes = [PageWrite(slot, 0, pages) for slot, pages in enumerate(tables.tolist())]
    shape = rows.shape
    if (
        shape.prefills
    ):  # as in a graph: an empty prefill row, and empty decode rows that overlap the first prefill row
        shape = shape._replace(decodes=shape.decodes + 2, prefills=shape.prefills + 1)
    inputs = Inputs(len(spans), width, shape.tokens, torch.device("cpu"))
    inputs.upload(rows, [0] * shape.tokens, writes, np.zeros(0, SAMPLING_ROW), shape)
    batch = inputs.batch(shape)
    return pool, batch, Batch(*(target.put(getattr(batch, field.name)) for field in fields(batch)))


def within_larger_pages(pool):
    """The same values, with NaN before and after them in every page."""
    pages = pool.new_full((len(pool), pool[0].numel() + 128), torch.nan)
    return pages[:, 64:-64].view(pool.shape).copy_(pool)

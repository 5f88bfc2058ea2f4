"""Times the kernels of sliding windows, experts and MLA at real shapes, in bf16.

The floor is the larger of two: bytes over the GPU's read rate, and operations over cuBLAS's rate.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvbaton.worker.forward.input_batch import Inputs, Rows
from kvbaton.worker.kernels import attention, copies, elementwise, experts, experts_ref, mla, rope
from kvbaton.worker.kernels.experts_ref import Routing
from kvbaton.worker.kernels.mla_ref import LatentRope
from kvbaton.worker.kernels.operands import SAMPLING_ROW, Batch, Matrix, Norm, Rope
from kvbaton.worker.kvcache.allocator import pages_for
from kvbaton.worker.protocol.scheduler_output import PageWrite, Row

from .floors import graph_ms

DEVICE = torch.device("cuda")
_PAGE = 16
_LAYERS = 8  # a case runs once on each, so that it does not find its data in the L2 cache


class Case(NamedTuple):
    """A kernel call, with the bytes and operations that set its floor."""

    run: Callable[[int], object]  # takes the layer
    nbytes: float
    operations: float = 0


def _random(*shape: int, deviation: float = 1.0) -> Tensor:
    return torch.empty(shape, device=DEVICE, dtype=torch.bfloat16).normal_(0, deviation)


def _pool_and_batch(
    rows: int, start: int, size: int, heads: int, planes: int, dim: int
) -> tuple[Tensor, Batch]:
    width = pages_for(start + size, _PAGE)
    tables = torch.randperm(rows * width).view(rows, width).tolist()
    step = Rows([Row(slot, start, size, True) for slot in range(rows)])
    inputs = Inputs(rows, width, rows * size, DEVICE)
    writes = [PageWrite(slot, 0, pages) for slot, pages in enumerate(tables)]
    inputs.upload(step, [0] * rows * size, writes, np.zeros(0, SAMPLING_ROW), step.shape)
    return _random(rows * width, heads, _LAYERS, planes, _PAGE, dim), inputs.batch(step.shape)


def _work(rows: int, start: int, size: int, window: int) -> tuple[int, int]:
    """The positions that are read, and the pairs of a query and a key."""
    seen = [min(length, window or length) for length in range(start + 1, start + size + 1)]
    return rows * (seen[0] + size - 1), rows * sum(seen)


def gemma_attention(rows: int, start: int, size: int, window: int) -> Case:
    (pool, batch), queries = _pool_and_batch(rows, start, size, 8, 2, 256), _random(rows * size, 16, 256)
    read, pairs = _work(rows, start, size, window)
    return Case(
        lambda layer: attention.attend(queries, pool, layer, batch, None, window),
        read * 8 * 2 * 256 * 2 + 2 * queries.nbytes,
        pairs * 16 * 4 * 256,
    )


def mla_attention(rows: int, start: int, size: int, heads: int) -> Case:
    pool, batch = _pool_and_batch(rows, start, size, 1, 1, 576)
    absorbed, rotary = _random(heads, rows * size, 512).transpose(0, 1), _random(rows * size, heads, 64)
    read, pairs = _work(rows, start, size, 0)
    return Case(
        lambda layer: mla.attend(absorbed, rotary, pool, layer, batch, 0.04),
        read * 576 * 2 + 2 * absorbed.nbytes + rotary.nbytes,
        pairs * heads * 2 * (576 + 512),
    )


def mla_store(tokens: int) -> Case:
    pool, batch = _pool_and_batch(1, 0, tokens, 1, 1, 576)
    rotary, compressed = _random(_LAYERS, tokens, 128, 192)[..., 128:], _random(tokens, 576)
    rotation = LatentRope(_random(tokens, 2, 32).float(), True, Norm(_random(512), 1e-6))
    return Case(
        lambda layer: mla.rotate_and_store(rotary[layer], compressed, rotation, pool, layer, batch),
        2 * (rotary[0].nbytes + compressed.nbytes),
    )


def partial_rope(tokens: int) -> Case:
    (pool, batch), qkv = _pool_and_batch(1, 0, tokens, 4, 2, 256), _random(_LAYERS, tokens, 40 * 256)
    norm = Norm(_random(256), 1e-6, 1.0)
    rotation = Rope(_random(tokens, 2, 32).float(), norm, norm, True)
    return Case(
        lambda layer: rope.rotate_and_store(qkv[layer], rotation, pool, layer, batch), tokens * 24 * 256 * 4
    )


def moe(tokens: int, count: int, hidden: int, width: int, groups: int = 1) -> Case:
    """Routing, both matmuls and the sum, with every expert as likely as another."""
    bias = torch.zeros(count, device=DEVICE)
    routing = Routing(8, True, 2.5, bias, groups, groups // 2) if groups > 1 else Routing(8, True)
    gate_up, down = (
        _random(count, 2 * width, hidden, deviation=0.02),
        _random(count, hidden, width, deviation=0.02),
    )
    x, residual, logits = _random(tokens, hidden), _random(tokens, hidden), _random(_LAYERS, tokens, count)
    touched = sum(len(experts_ref.top_experts(each, routing)[1].unique()) for each in logits) / _LAYERS

    def run(layer: int) -> None:
        routes = experts.route(x, logits[layer], routing, None, range(count), False)
        inner = experts.grouped_matmul(x, Matrix(gate_up, None), routes, True, True)
        outputs = experts.grouped_matmul(inner, Matrix(down, None), routes, False, False)
        experts.add_weighted(residual, outputs, routes, None, 1.0)

    return Case(
        run,
        touched * 3 * width * hidden * 2 + 3 * x.nbytes,
        tokens * 8 * 6 * width * hidden,
    )


def added_norm(tokens: int) -> Case:
    (residual, x), norm = _random(2, _LAYERS, tokens, 3840), Norm(_random(3840), 1e-6, 1.0)
    return Case(lambda layer: elementwise.add_norm(residual[layer], x[layer], norm), 3 * x[0].nbytes)


def page_copies(count: int) -> Case:
    words = _random(2 * count, 1 << 19).view(torch.int64)
    pairs = torch.randperm(2 * count, device=DEVICE).view(count, 2)
    return Case(lambda _: copies.copy_pages(words, pairs), words.nbytes)


CASES: dict[str, Callable[[], Case]] = {
    **{f"Qwen3-30B-A3B's experts, {n} tokens": partial(moe, n, 128, 2048, 768) for n in (1, 32, 512, 8192)},
    "DeepSeek-V3's experts, 32 tokens": partial(moe, 32, 256, 7168, 2048, 8),
    "heads of 256, decode 32 at 4096": partial(gemma_attention, 32, 4095, 1, 0),
    "heads of 256, decode 32 at 4096, window 1024": partial(gemma_attention, 32, 4095, 1, 1024),
    "heads of 256, prefill 8192": partial(gemma_attention, 1, 0, 8192, 0),
    "heads of 256, prefill 8192, window 1024": partial(gemma_attention, 1, 0, 8192, 1024),
    "MLA, 16 heads, decode 32 at 4096": partial(mla_attention, 32, 4095, 1, 16),
    "MLA, 128 heads, decode 32 at 4096": partial(mla_attention, 32, 4095, 1, 128),
    "MLA, 128 heads, prefill 2048": partial(mla_attention, 1, 0, 2048, 128),
    "MLA rope and store, 4096 tokens": partial(mla_store, 4096),
    "partial rope and store, 8192 tokens": partial(partial_rope, 8192),
    "norm added to the residual, 8192 tokens": partial(added_norm, 8192),
    "copies of 325 pages of 1 MiB": partial(page_copies, 325),
}


def _all_layers(case: Case) -> None:
    for layer in range(_LAYERS):
        case.run(layer)


def report(bytes_per_ms: float) -> None:
    square = _random(8192, 8192)
    operations_per_ms = 2 * 8192**3 / graph_ms(lambda: square @ square.T)
    print(f"cuBLAS does {operations_per_ms / 1e9:.0f} TFLOP/s")
    for name, make in CASES.items():
        case = make()
        taken = graph_ms(partial(_all_layers, case), 5) / _LAYERS
        floor, bound = max(
            (case.nbytes / bytes_per_ms, "bytes"), (case.operations / operations_per_ms, "operations")
        )
        print(
            f"{name:46} {taken:8.3f} ms, floor {floor:7.3f} ms by {bound:10} {floor / taken:6.1%}", flush=True
        )
        del case
        torch.cuda.empty_cache()

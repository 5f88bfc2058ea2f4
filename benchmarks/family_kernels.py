"""Times the kernels of attention, experts and MLA at real shapes, in bf16 unless a case says FP8.

The floor is the larger of two: bytes over the GPU's read rate, and operations over cuBLAS's rate.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvbaton.worker.attention.tiled import TritonBackend
from kvbaton.worker.forward.input_batch import Inputs, Rows
from kvbaton.worker.kernels import attention, copies, elementwise, experts, experts_ref, mla, rope
from kvbaton.worker.kernels.experts_ref import Routing
from kvbaton.worker.kernels.fp8_ref import FP8, quantize
from kvbaton.worker.kernels.mla_ref import LatentRope
from kvbaton.worker.kernels.mla_up import UpProjection
from kvbaton.worker.kernels.operands import SAMPLING_ROW, Batch, Matrix, Norm, Rope
from kvbaton.worker.kvcache.allocator import pages_for
from kvbaton.worker.protocol.scheduler_output import PageWrite, Row

from .floors import graph_ms

DEVICE = torch.device("cuda")
Spans = list[tuple[int, int]]  # each row's first position and its number of tokens
_PAGE = 16
_LAYERS = 8  # a case runs once on each, so that it does not find its data in the L2 cache


class Case(NamedTuple):
    """A kernel call, with the bytes and operations that set its floor."""

    run: Callable[[int], object]  # takes the layer
    nbytes: float
    operations: float = 0


def _random(*shape: int, deviation: float = 1.0) -> Tensor:
    return torch.empty(shape, device=DEVICE, dtype=torch.bfloat16).normal_(0, deviation)


def _pool_and_batch(spans: Spans, heads: int, planes: int, dim: int) -> tuple[Tensor, Batch]:
    widths = [pages_for(start + size, _PAGE) for start, size in spans]
    tables = torch.randperm(sum(widths)).split(widths)
    step = Rows([Row(slot, start, size, True) for slot, (start, size) in enumerate(spans)])
    inputs = Inputs(len(spans), max(widths), step.shape.tokens, DEVICE)
    writes = [PageWrite(slot, 0, pages.tolist()) for slot, pages in enumerate(tables)]
    inputs.upload(step, [0] * step.shape.tokens, writes, np.zeros(0, SAMPLING_ROW), step.shape)
    return _random(sum(widths), heads, _LAYERS, planes, _PAGE, dim), inputs.batch(step.shape)


def _work(spans: Spans, window: int) -> tuple[int, int]:
    """The positions that are read, and the pairs of a query and a key."""
    rows = [[min(at + 1, window or at + 1) for at in range(start, start + size)] for start, size in spans]
    return sum(seen[0] + len(seen) - 1 for seen in rows), sum(map(sum, rows))


def paged_attention(
    spans: Spans, heads: int = 32, dim: int = 128, window: int = 0, fp8: bool = False
) -> Case:
    pool, batch = _pool_and_batch(spans, 8, 2, dim)
    pool, queries = pool.to(FP8) if fp8 else pool, _random(len(batch.tokens), heads, dim)
    read, pairs = _work(spans, window)
    return Case(
        lambda layer: attention.attend(queries, pool, layer, batch, None, window),
        read * 8 * 2 * dim * pool.itemsize + 2 * queries.nbytes,
        pairs * heads * 4 * dim,
    )


def mla_attention(spans: Spans, heads: int) -> Case:
    pool, batch = _pool_and_batch(spans, 1, 1, 576)
    tokens = len(batch.tokens)
    absorbed, rotary = _random(heads, tokens, 512).transpose(0, 1), _random(tokens, heads, 64)
    read, pairs = _work(spans, 0)
    return Case(
        lambda layer: mla.attend(absorbed, rotary, pool, layer, batch, 0.04),
        read * 576 * 2 + 2 * absorbed.nbytes + rotary.nbytes,
        pairs * heads * 2 * (576 + 512),
    )


def mla_prefill(start: int, size: int, heads: int) -> Case:
    """With `kv_b_proj`. The floor is that of the expanded form."""
    (pool, batch), backend = _pool_and_batch([(start, size)], 1, 1, 576), TritonBackend()
    queries, up = _random(size, heads, 192), UpProjection(_random(heads, 256, 512, deviation=0.04), 128)
    read, pairs = _work([(start, size)], 0)
    return Case(
        lambda layer: backend.attend_mla(queries, up, pool, layer, batch, 0.07, None),
        read * 576 * 2 + queries.nbytes * 5 / 3,
        heads * 2 * (read * 256 * 512 + pairs * (192 + 128)),
    )


def mla_store(tokens: int) -> Case:
    pool, batch = _pool_and_batch([(0, tokens)], 1, 1, 576)
    rotary, compressed = _random(_LAYERS, tokens, 128, 192)[..., 128:], _random(tokens, 576)
    rotation = LatentRope(_random(tokens, 2, 32).float(), True, Norm(_random(512), 1e-6))
    return Case(
        lambda layer: mla.rotate_and_store(rotary[layer], compressed, rotation, pool, layer, batch),
        2 * (rotary[0].nbytes + compressed.nbytes),
    )


def partial_rope(tokens: int) -> Case:
    (pool, batch), qkv = _pool_and_batch([(0, tokens)], 4, 2, 256), _random(_LAYERS, tokens, 40 * 256)
    norm = Norm(_random(256), 1e-6, 1.0)
    rotation = Rope(_random(tokens, 2, 32).float(), norm, norm, True)
    return Case(
        lambda layer: rope.rotate_and_store(qkv[layer], rotation, pool, layer, batch), tokens * 24 * 256 * 4
    )


def _stack(count: int, rows: int, inputs: int, fp8: bool) -> Matrix:
    weight = _random(count, rows, inputs, deviation=0.02)
    values, scales = quantize(weight, 128) if fp8 else (weight, None)
    return Matrix(values, None, scales)


def moe(tokens: int, count: int, hidden: int, width: int, groups: int = 1, fp8: bool = False) -> Case:
    """Routing, both matmuls and the sum, with every expert as likely as another."""
    bias = torch.zeros(count, device=DEVICE)
    routing = Routing(8, True, 2.5, bias, groups, groups // 2) if groups > 1 else Routing(8, True)
    gate_up, down = _stack(count, 2 * width, hidden, fp8), _stack(count, hidden, width, fp8)
    x, residual, logits = _random(tokens, hidden), _random(tokens, hidden), _random(_LAYERS, tokens, count)
    touched = sum(len(experts_ref.top_experts(each, routing)[1].unique()) for each in logits) / _LAYERS

    def run(layer: int) -> None:
        routes = experts.route(x, logits[layer], routing, None, range(count), False)
        inner = experts.grouped_matmul(x, gate_up, routes, True, "silu")
        outputs = experts.grouped_matmul(inner, down, routes, False, None)
        experts.add_weighted(residual, outputs, routes, None, 1.0)

    return Case(
        run,
        touched * 3 * width * hidden * down.weight.itemsize + 3 * x.nbytes,
        tokens * 8 * 6 * width * hidden / (1 + fp8),  # FP8 counts half
    )


def added_norm(tokens: int) -> Case:
    (residual, x), norm = _random(2, _LAYERS, tokens, 3840), Norm(_random(3840), 1e-6, 1.0)
    return Case(lambda layer: elementwise.add_norm(residual[layer], x[layer], norm), 3 * x[0].nbytes)


def page_copies(count: int) -> Case:
    words = _random(2 * count, 1 << 19).view(torch.int64)
    pairs = torch.randperm(2 * count, device=DEVICE).view(count, 2)
    return Case(lambda _: copies.copy_pages(words, pairs), words.nbytes)


_EVEN, _UNEVEN = [(4095, 1)] * 32, [(299, 1)] * 100 + [(31999, 1)]
ATTENTION: dict[str, Callable[[], Case]] = {
    "decode 256 at 1152": partial(paged_attention, [(1151, 1)] * 256),
    "decode 256 at 1152, FP8": partial(paged_attention, [(1151, 1)] * 256, fp8=True),
    "decode 100 at 300 and one at 32000": partial(paged_attention, _UNEVEN),
    "prefill 4096": partial(paged_attention, [(0, 4096)]),
    "prefill 4000 after 28000": partial(paged_attention, [(28000, 4000)]),
    "prefill 4000 after 28000, FP8": partial(paged_attention, [(28000, 4000)], fp8=True),
    "prefill 600 after 30000": partial(paged_attention, [(30000, 600)]),
    "prefill 60 after 30000": partial(paged_attention, [(30000, 60)]),
    "heads of 256, decode 32 at 4096, window 1024": partial(paged_attention, _EVEN, 16, 256, 1024),
    "heads of 256, prefill 8192": partial(paged_attention, [(0, 8192)], 16, 256),
    "heads of 256, prefill 8192, window 1024": partial(paged_attention, [(0, 8192)], 16, 256, 1024),
    "MLA, 16 heads, decode 32 at 4096": partial(mla_attention, _EVEN, 16),
    "MLA, 16 heads, decode 100 at 300, one at 32000": partial(mla_attention, _UNEVEN, 16),
    "MLA, 128 heads, decode 32 at 4096": partial(mla_attention, _EVEN, 128),
    "MLA, 16 heads, prefill 8000 after 24000": partial(mla_prefill, 24000, 8000, 16),
    "MLA, 16 heads, prefill 600 after 30000": partial(mla_prefill, 30000, 600, 16),
    "MLA, 128 heads, prefill 2048": partial(mla_prefill, 0, 2048, 128),
}
OTHERS: dict[str, Callable[[], Case]] = {
    **{f"Qwen3-30B-A3B's experts, {n} tokens": partial(moe, n, 128, 2048, 768) for n in (1, 32, 512, 8192)},
    **{
        f"Qwen3-30B-A3B's experts, {n} tokens, FP8": partial(moe, n, 128, 2048, 768, fp8=True)
        for n in (32, 8192)
    },
    "DeepSeek-V3's experts, 32 tokens": partial(moe, 32, 256, 7168, 2048, 8),
    "MLA rope and store, 4096 tokens": partial(mla_store, 4096),
    "partial rope and store, 8192 tokens": partial(partial_rope, 8192),
    "norm added to the residual, 8192 tokens": partial(added_norm, 8192),
    "copies of 325 pages of 1 MiB": partial(page_copies, 325),
}


def _all_layers(case: Case) -> None:
    for layer in range(_LAYERS):
        case.run(layer)


def report(bytes_per_ms: float, cases: dict[str, Callable[[], Case]]) -> None:
    square = _random(8192, 8192)
    operations_per_ms = 2 * 8192**3 / graph_ms(lambda: square @ square.T)
    print(f"cuBLAS does {operations_per_ms / 1e9:.0f} TFLOP/s")
    for name, make in cases.items():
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

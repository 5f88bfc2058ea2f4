"""One layer of MiniCPM4.1-8B's sparse attention at 65,536 tokens, beside dense attention.

Queries and keys are independent noise, which is the worst case: neighbours agree on no block by more than chance.

    python -m benchmarks.sparse
"""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

from kvbaton.worker.forward.input_batch import Inputs, Rows
from kvbaton.worker.kernels import sparse
from kvbaton.worker.kernels.operands import SAMPLING_ROW, Batch
from kvbaton.worker.kernels.sparse_ref import Sparsity
from kvbaton.worker.protocol.scheduler_output import PageWrite, Row

from .floors import graph_ms, read_bytes_per_ms

TOKENS, CHUNK, REQUESTS, PAGE = 65536, 8192, 16, 16
HEADS, KV_HEADS, DIM = 32, 2, 128
SPARSITY = Sparsity(stride=16, first_blocks=1, local_blocks=32, kept_blocks=96, dense_below=8192)


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def batch_of(rows: list[Row]) -> Batch:
    width, step = TOKENS // PAGE, Rows(rows)
    inputs = Inputs(REQUESTS, width, CHUNK, torch.device("cuda"))
    writes = [PageWrite(row.slot, 0, list(range(row.slot * width, (row.slot + 1) * width))) for row in rows]
    inputs.upload(step, [0] * step.shape.tokens, writes, np.zeros(0, SAMPLING_ROW), step.shape)
    return inputs.batch(step.shape)


def main() -> None:
    pool = noise(REQUESTS * TOKENS // PAGE, KV_HEADS, 1, 2, PAGE, DIM)
    means, queries = noise(len(pool), KV_HEADS, sum(SPARSITY.slots(PAGE)), DIM) / 6, noise(CHUNK, HEADS, DIM)

    def run(batches: list[Batch]) -> None:
        for batch in batches:
            sparse.compress(pool, 0, batch, means, SPARSITY)
            sparse.attend(queries[: len(batch.positions)], pool, 0, batch, means, SPARSITY, DIM**-0.5)

    def report(name: str, batches: list[Batch], dense_ms: float) -> None:
        milliseconds = graph_ms(partial(run, batches), repeats=5)
        print(
            f"{name}: {milliseconds:.3f} ms; dense {dense_ms:.3f} ms, {dense_ms / milliseconds:.2f} times that"
        )
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            run(batches)
            torch.cuda.synchronize()
        kernels = [each for each in profiler.key_averages() if each.device_time_total]
        print(
            "   ",
            ", ".join(f"{each.key[:12]} {each.device_time_total / 1000:.3f}" for each in kernels),
            flush=True,
        )

    decoding = [batch_of([Row(slot, TOKENS - 1, 1, True) for slot in range(REQUESTS)])]
    report(
        f"decode, {REQUESTS} requests, against one read of their KV",
        decoding,
        pool.nbytes / read_bytes_per_ms(),
    )
    whole = noise(1, HEADS, TOKENS, DIM), noise(1, KV_HEADS, TOKENS, DIM), noise(1, KV_HEADS, TOKENS, DIM)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        dense_ms = graph_ms(
            lambda: F.scaled_dot_product_attention(*whole, is_causal=True, enable_gqa=True), repeats=3
        )
    chunks = [batch_of([Row(0, start, CHUNK, True)]) for start in range(0, TOKENS, CHUNK)]
    report(f"prefill, in chunks of {CHUNK}, against cuDNN", chunks, dense_ms)


if __name__ == "__main__":
    main()

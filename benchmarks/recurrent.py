"""The kernels of one Mamba or linear attention layer in bf16, each beside its floor.

A floor is the longer of two times: the bytes that must be read and written over the GPU's read
bandwidth, and the recurrence's operations over cuBLAS's rate.

    python -m benchmarks.recurrent
"""

import argparse
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvbaton.worker.forward.input_batch import Inputs, Rows
from kvbaton.worker.kernels import convolution, recurrent
from kvbaton.worker.kernels.operands import SAMPLING_ROW, Batch, Norm, StateRows
from kvbaton.worker.kernels.recurrent_operands import Columns, Recurrence, Sizes
from kvbaton.worker.protocol.scheduler_output import PageWrite, Row

from .floors import graph_ms, read_bytes_per_ms

# With the float32 words of a page of 16 tokens.
MODELS = {
    "qwen3.5-9b": (Sizes(delta=True, heads=32, groups=16, key_dim=128, value_dim=128, taps=4), 131072),
    "granite-4.0-h-micro": (Sizes(delta=False, heads=64, groups=1, key_dim=128, value_dim=64, taps=4), 32768),
}
WORKLOADS = {"decode 32": [1] * 32, "prefill 4096": [4096]}
_LAYERS = 4  # timed in turn, so that none finds its matrices in L2


class Timed(NamedTuple):
    """A kernel call, with the bytes and operations that set its floor."""

    kernel: str
    run: Callable[[int], object]  # takes a layer
    bytes: int
    operations: int = 0


def _random(*shape: int, device: str) -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def _layer(sizes: Sizes, device: str) -> Recurrence:
    widths = [sizes.channels, sizes.values, sizes.heads, sizes.heads * sizes.delta]
    channels, gates, steps, rates = (
        each.to(device) for each in torch.arange(sum(widths), dtype=torch.int32).split(widths)
    )
    return Recurrence(
        sizes,
        Columns(channels, gates, steps, rates if sizes.delta else None),
        filters=_random(sizes.channels, 1, sizes.taps, device=device),
        filter_bias=None if sizes.delta else _random(sizes.channels, device=device),
        log_decay=torch.randn(sizes.heads, device=device),
        step_bias=torch.randn(sizes.heads, device=device),
        skip=None if sizes.delta else torch.randn(sizes.heads, device=device),
    )


def _batch(sizes: list[int], pages: int, device: str) -> Batch:
    """Every row goes on from position 1, and has scattered pages."""
    rows = Rows([Row(slot, 1, size, False) for slot, size in enumerate(sizes)])
    inputs = Inputs(len(sizes), pages, sum(sizes), torch.device(device))
    scattered = torch.randperm(len(sizes) * pages).view(-1, pages).tolist()
    writes = [PageWrite(slot, 0, own) for slot, own in enumerate(scattered)]
    inputs.upload(rows, [0] * sum(sizes), writes, np.zeros(0, SAMPLING_ROW), rows.shape)
    return inputs.batch(rows.shape)


def kernels(sizes: Sizes, page_words: int, rows: list[int], device: str) -> Iterator[Timed]:
    tokens, layer = sum(rows), _layer(sizes, device)
    page_rows, past_rows = page_words // sizes.key_dim, (sizes.taps - 1) * sizes.channel_rows
    firsts = [at * (sizes.values + past_rows) for at in range(_LAYERS + 1)]
    pages = -(-firsts.pop() // page_rows)
    pool = torch.zeros(len(rows) * pages, page_rows, sizes.key_dim, device=device)
    batch, scalars = _batch(rows, pages, device), sizes.heads * (1 + sizes.delta)
    states = [StateRows(pool, batch.page_table, first, sizes.values) for first in firsts]
    pasts = [StateRows(pool, batch.page_table, first + sizes.values, past_rows) for first in firsts]
    projected = _random(_LAYERS, tokens, sizes.channels + sizes.values + scalars, device=device)
    mixed = [convolution.convolve(projected[at], layer, pasts[at], batch) for at in range(_LAYERS)]
    found = _random(_LAYERS, tokens, sizes.values, device=device)
    norm = Norm(_random(sizes.value_dim if sizes.delta else sizes.values, device=device), 1e-6)
    matrices = sizes.values * sizes.key_dim
    yield Timed(
        "convolve",
        lambda at: convolution.convolve(projected[at], layer, pasts[at], batch),
        sizes.channels * (4 * tokens + 8 * len(rows) * (sizes.taps - 1)),
    )
    yield Timed(
        "recur",
        lambda at: recurrent.recur(mixed[at], projected[at], layer, states[at], batch),
        2 * tokens * (sizes.channels + scalars + sizes.values) + 8 * len(rows) * matrices,
        2 * tokens * matrices * (2 + sizes.delta),
    )
    yield Timed(
        "gated_norm",
        lambda at: recurrent.gated_norm(found[at], projected[at], layer, norm, len(norm.weight)),
        6 * tokens * sizes.values,
    )


def _microseconds(timed: Timed) -> float:
    layers = list(range(_LAYERS)) * 4

    def work() -> None:
        for layer in layers:
            timed.run(layer)

    return 1000 * graph_ms(work) / len(layers)


def measure() -> Iterator[dict[str, Any]]:
    square = _random(4096, 4096, device="cuda")
    bytes_per_us = read_bytes_per_ms() / 1000
    operations_per_us = 8 * 2 * 4096**3 / graph_ms(lambda: [square @ square.T for _ in range(8)]) / 1000
    yield {
        "gpu": torch.cuda.get_device_name(),
        "read_tb_per_s": round(bytes_per_us / 1e6, 2),
        "cublas_tflop_per_s": round(operations_per_us / 1e6),
    }
    for model, (sizes, page_words) in MODELS.items():
        for workload, rows in WORKLOADS.items():
            for timed in kernels(sizes, page_words, rows, "cuda"):
                floor = max(timed.bytes / bytes_per_us, timed.operations / operations_per_us)
                times = {"us": round(_microseconds(timed), 1), "floor_us": round(floor, 1)}
                yield {"model": model, "workload": workload, "kernel": timed.kernel} | times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "kernels are timed on a GPU, and there is none\n")
    for line in measure():
        print(json.dumps(line), flush=True)

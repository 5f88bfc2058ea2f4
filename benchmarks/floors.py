"""What this GPU allows for a model shape in bf16: the floors that the benchmarks compare with.

A floor is the sum of a workload's matmuls and attention, each timed alone, with nothing
else counted. It uses none of the engine's code.

    python -m benchmarks.floors --shape qwen3-8b
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .shapes import DENSE_SHAPES, SHAPES

LONG_PROMPT = 4096  # of the first-token workload
PROMPT, OUTPUT = 1024, 256  # of each request in the throughput workloads
REQUESTS = (256, 128)
_PAGE = 16


def graph_ms(work: Callable[[], object], repeats: int = 9) -> float:
    """The median time of `work` in a CUDA graph."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    times = []
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return sorted(times)[repeats // 2]


def _random(*shape: int, deviation: float = 1.0) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(0, deviation)


@triton.jit
def _read_all(source: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    block = tl.program_id(0).to(tl.int64)
    tl.store(out + block, tl.sum(tl.load(source + block * BLOCK + tl.arange(0, BLOCK))))


def read_bytes_per_ms() -> float:
    source, out = torch.randn(2**31, device="cuda"), torch.empty(2**31 // 8192, device="cuda")
    return source.nbytes / graph_ms(lambda: _read_all[(len(out),)](source, out, 8192, num_warps=8))


def matmuls_ms(config: dict[str, Any]) -> tuple[int, dict[int, float]]:
    """The bytes of weights that a step reads, and cuBLAS's time for all its matmuls by number of rows."""
    hidden, mlp, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    layer = [(queries + 2 * keys, hidden), (hidden, queries), (2 * mlp, hidden), (hidden, mlp)]
    weights = [_random(*shape, deviation=0.02) for shape in layer * config["num_hidden_layers"]]
    head = _random(config["vocab_size"], hidden, deviation=0.02)

    def step(inputs: dict[int, Tensor], sampled: int) -> None:
        for weight in weights:
            F.linear(inputs[weight.shape[1]], weight)
        F.linear(inputs[hidden][:sampled], head)

    times = {}
    for rows in (1, *REQUESTS, LONG_PROMPT):
        inputs = {width: _random(rows, width) for width in (hidden, queries, mlp)}
        times[rows] = graph_ms(partial(step, inputs, 1 if rows == LONG_PROMPT else rows))
    return sum(weight.nbytes for weight in (*weights, head)), times


def prefill_attention_ms(config: dict[str, Any], length: int) -> float:
    """All layers of causal attention by cuDNN, for LONG_PROMPT tokens in prompts of `length`."""
    heads = [config["num_attention_heads"], *[config["num_key_value_heads"]] * 2]
    q, k, v = (_random(LONG_PROMPT // length, count, length, config["head_dim"]) for count in heads)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        layer = graph_ms(lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))
    return layer * config["num_hidden_layers"]


@triton.jit
def _paged_decode(
    queries: tl.tensor, pool: tl.tensor, table: tl.tensor, out: tl.tensor, length: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    request, head = tl.program_id(0), tl.program_id(1)
    members, dims = tl.arange(0, 16)[:, None], tl.arange(0, DIM)[None, :]
    at = ((request * KV_HEADS + head) * GROUP + members) * DIM + dims
    query = tl.load(queries + at, members < GROUP, 0.0)
    top, total = tl.full([16], -float("inf"), tl.float32), tl.zeros([16], tl.float32)
    found = tl.zeros([16, DIM], tl.float32)
    for start in range(0, length, TILE):
        positions = start + tl.arange(0, TILE)
        page = tl.load(table + request * (length // PAGE) + positions // PAGE).to(tl.int64)
        keys = pool + (((page * KV_HEADS + head) * 2 * PAGE + positions % PAGE) * DIM)[:, None] + dims
        scores = tl.dot(query, tl.trans(tl.load(keys))) * DIM**-0.5
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        found = found * fade[:, None] + tl.dot(weights.to(tl.bfloat16), tl.load(keys + PAGE * DIM))
        top, total = new_top, total * fade + tl.sum(weights, 1)
    tl.store(out + at, found / total[:, None], members < GROUP)


def decode_attention_ms(config: dict[str, Any], requests: int) -> float:
    """All layers of plain paged attention, at the mean context of the throughput workloads."""
    heads, kv_heads, dim = config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]
    length = PROMPT + OUTPUT // 2
    table = torch.randperm(requests * length // _PAGE, device="cuda", dtype=torch.int32)
    pools = [_random(len(table), kv_heads, 2, _PAGE, dim) for _ in range(4)]  # each far larger than L2
    queries, out = _random(requests, heads, dim), _random(requests, heads, dim)

    def step(tile: int, warps: int, stages: int) -> None:
        for layer in range(config["num_hidden_layers"]):
            _paged_decode[(requests, kv_heads)](
                queries, pools[layer % len(pools)], table, out, length,
                kv_heads, heads // kv_heads, dim, _PAGE, tile, num_warps=warps, num_stages=stages,
            )  # fmt: skip

    return min(graph_ms(partial(step, *tiles), 5) for tiles in ((64, 4, 3), (128, 4, 2), (64, 2, 3)))


def floors(shape: str) -> dict[str, Any]:
    config = SHAPES[shape]
    speed = read_bytes_per_ms()
    weight_bytes, matmuls = matmuls_ms(config)
    prefill = {length: prefill_attention_ms(config, length) for length in (PROMPT, LONG_PROMPT)}
    decode = {requests: decode_attention_ms(config, requests) for requests in REQUESTS}

    embedding_bytes = (
        0 if config.get("tie_word_embeddings") else 2 * config["vocab_size"] * config["hidden_size"]
    )

    def throughput(requests: int) -> float:
        prompts = requests * PROMPT / LONG_PROMPT * (matmuls[LONG_PROMPT] + prefill[PROMPT])
        return 1000 * requests * OUTPUT / (prompts + OUTPUT * (matmuls[requests] + decode[requests]))

    return {
        "shape": shape,
        "gpu": torch.cuda.get_device_name(),
        "latency_ms": weight_bytes / speed,
        "first_token_ms": matmuls[LONG_PROMPT] + prefill[LONG_PROMPT],
        **{f"throughput_{requests}": throughput(requests) for requests in REQUESTS},
        "parts": {
            "read_tb_per_s": speed / 1e9,
            "weight_bytes": weight_bytes,
            "bytes_beside_weights": torch.cuda.mem_get_info()[1] - weight_bytes - embedding_bytes,
            "page_bytes": 4
            * _PAGE
            * config["num_hidden_layers"]
            * config["num_key_value_heads"]
            * config["head_dim"],
            "products_ms_by_rows": matmuls,
            "prefill_attention_ms_by_prompt_length": prefill,
            "decode_attention_ms_by_requests": decode,
        },
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=DENSE_SHAPES, default="qwen3-8b")
    shape = parser.parse_args().shape
    if not torch.cuda.is_available():
        parser.exit(1, "floors are measured on a GPU, and there is none\n")
    print(json.dumps(floors(shape)))

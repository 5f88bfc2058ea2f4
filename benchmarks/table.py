"""Lays out the results of `benchmarks.serving`, with what each is to be compared to."""

from collections.abc import Callable
from typing import Any

Results = dict[str, Any]


def _against(value: float, other: float, name: str) -> str:
    return f"{value:,.{2 if value < 100 else 0}f} ({value / other:.2f} x {name})"


def _floor(part: str, figure: str, floor: str) -> Callable[[Results], str]:
    return lambda r: _against(r[part][figure], r["floors"][floor], "the floor")


def _fp8(layout: str, figure: str) -> Callable[[Results], str]:
    return lambda r: _against(r["fp8"][layout][figure], r[layout][figure], "bfloat16's")


def _disturbed(figure: str, run: str = "disturbed") -> Callable[[Results], str]:
    return lambda r: _against(r["split"][run][figure], r["chunked"]["disturbed"][figure], "unified's")


def _baseline(figure: str) -> Callable[[Results], str]:
    return lambda r: _against(r["transformers"][figure], r["split"][figure], "the split's")


def _handoff_ms(r: Results) -> str:
    return f"{r['split']['second_token_ms'] - r['split']['first_token_ms'] - r['split']['token_ms']:.1f}"


def _pool_share(r: Results) -> str:
    parts = r["floors"]["parts"]
    return f"{sum(r['unified']['pages'].values()) * parts['page_bytes'] / parts['bytes_beside_weights']:.1%}"


# Each with the parts that it needs.
_ROWS: list[tuple[str, str, Callable[[Results], str]]] = [
    ("One request, split, ms a token", "split", _floor("split", "token_ms", "latency_ms")),
    ("First token of 4,096, split, ms", "split", _floor("split", "first_token_ms", "first_token_ms")),
    ("Second token beyond one step, split, ms", "split", _handoff_ms),
    ("First token of 128, split, ms", "split", lambda r: f"{r['split']['short_first_token_ms']:.1f}"),
    ("256 requests, unified, tokens/s", "unified", _floor("unified", "tokens_per_second", "throughput_256")),
    ("128 requests, split, tokens/s", "split", _floor("split", "tokens_per_second", "throughput_128")),
    ("GPU idle, 256 streams", "unified", lambda r: f"{r['unified']['gpu_idle']:.1%}"),
    ("Beside long prompts, split: p99 gap, ms", "split chunked", _disturbed("p99_gap_ms")),
    ("The same with handoffs", "split chunked", _disturbed("p99_gap_ms", "handed_off")),
    ("Beside long prompts, split: first token, ms", "split chunked", _disturbed("first_token_ms")),
    ("FP8, one request, split, ms a token", "fp8 split", _fp8("split", "token_ms")),
    ("FP8, 256 requests, unified, tokens/s", "fp8 unified", _fp8("unified", "tokens_per_second")),
    ("KV pages, of the memory that the weights leave", "unified", _pool_share),
    ("Start to ready, unified, s", "start", lambda r: f"{r['start']['start_s']:.1f}"),
    ("One tokenizer, gRPC, tokens/s", "tokenizer", lambda r: f"{r['tokenizer']['grpc']['delivered']:,.0f}"),
    ("One tokenizer, HTTP, tokens/s", "tokenizer", lambda r: f"{r['tokenizer']['http']['delivered']:,.0f}"),
    ("transformers, one request, ms a token", "transformers split", _baseline("token_ms")),
    ("transformers, first token of 4,096, ms", "transformers split", _baseline("first_token_ms")),
    ("transformers, 128 requests, tokens/s", "transformers split", _baseline("tokens_per_second")),
]


def table(results: Results) -> str:
    rows = (
        f"| {what} | {cell(results)} |" for what, needs, cell in _ROWS if {*needs.split()} <= results.keys()
    )
    return "\n".join(
        [f"| {results['floors']['shape']} on {results['floors']['gpu']} | |", "|---|---|", *rows]
    )

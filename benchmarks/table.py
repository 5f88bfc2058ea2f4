"""Lays out the results of `benchmarks.serving`, with what each is to be compared to."""

from collections.abc import Callable
from typing import Any

Results = dict[str, Any]


def _against(value: float, other: float, name: str) -> str:
    return f"{value:,.{2 if value < 100 else 0}f} ({value / other:.2f} x {name})"


def _floor(part: str, figure: str, floor: str) -> Callable[[Results], str]:
    return lambda r: _against(r[part][figure], r["floors"][floor], "the floor")


def _fp8(layout: str, figure: str) -> Callable[[Results], str]:
    return lambda r: _against(r["fp8"][layout][figure], r[layout][figure], "bfloat16")


def _disturbed(figure: str, run: str = "disturbed") -> Callable[[Results], str]:
    return lambda r: _against(r["split"][run][figure], r["chunked"]["disturbed"][figure], "colocated")


def _baseline(figure: str) -> Callable[[Results], str]:
    return lambda r: _against(r["transformers"][figure], r["split"][figure], "kvbaton")


def _handoff_ms(r: Results) -> str:
    return f"{r['split']['second_token_ms'] - r['split']['first_token_ms'] - r['split']['token_ms']:.1f}"


def _pool_share(r: Results) -> str:
    parts = r["floors"]["parts"]
    return f"{sum(r['unified']['pages'].values()) * parts['page_bytes'] / parts['bytes_beside_weights']:.1%}"


# Each with the parts that it needs.
_ROWS: list[tuple[str, str, Callable[[Results], str]]] = [
    ("TPOT, one request, disaggregated, ms", "split", _floor("split", "token_ms", "latency_ms")),
    ("TTFT, 4,096 tokens, disaggregated, ms", "split", _floor("split", "first_token_ms", "first_token_ms")),
    ("Second token beyond one step, disaggregated, ms", "split", _handoff_ms),
    ("TTFT, 128 tokens, disaggregated, ms", "split", lambda r: f"{r['split']['short_first_token_ms']:.1f}"),
    (
        "256 requests, colocated, tokens/s",
        "unified",
        _floor("unified", "tokens_per_second", "throughput_256"),
    ),
    (
        "128 requests, disaggregated, tokens/s",
        "split",
        _floor("split", "tokens_per_second", "throughput_128"),
    ),
    ("GPU idle, 256 streams", "unified", lambda r: f"{r['unified']['gpu_idle']:.1%}"),
    ("Beside long prompts, disaggregated: p99 ITL, ms", "split chunked", _disturbed("p99_gap_ms")),
    ("The same with handoffs", "split chunked", _disturbed("p99_gap_ms", "handed_off")),
    ("Beside long prompts, disaggregated: TTFT, ms", "split chunked", _disturbed("first_token_ms")),
    ("FP8, TPOT, one request, disaggregated, ms", "fp8 split", _fp8("split", "token_ms")),
    ("FP8, 256 requests, colocated, tokens/s", "fp8 unified", _fp8("unified", "tokens_per_second")),
    ("KV pages, of the memory that the weights leave", "unified", _pool_share),
    ("Start to ready, colocated, s", "start", lambda r: f"{r['start']['start_s']:.1f}"),
    ("One API server, gRPC, tokens/s", "tokenizer", lambda r: f"{r['tokenizer']['grpc']['delivered']:,.0f}"),
    ("One API server, HTTP, tokens/s", "tokenizer", lambda r: f"{r['tokenizer']['http']['delivered']:,.0f}"),
    ("transformers, TPOT, one request, ms", "transformers split", _baseline("token_ms")),
    ("transformers, TTFT, 4,096 tokens, ms", "transformers split", _baseline("first_token_ms")),
    ("transformers, 128 requests, tokens/s", "transformers split", _baseline("tokens_per_second")),
]


def table(results: Results) -> str:
    rows = (
        f"| {what} | {cell(results)} |" for what, needs, cell in _ROWS if {*needs.split()} <= results.keys()
    )
    return "\n".join(
        [f"| {results['floors']['shape']} on {results['floors']['gpu']} | |", "|---|---|", *rows]
    )

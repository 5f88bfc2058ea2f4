"""Sets kvbaton's figures beside vLLM's, with the target of each."""

from dataclasses import dataclass

from .rows import Figures

Results = dict[str, dict[str, dict[str, Figures]]]  # by server, set-up and row
MAIN_SHAPE = "qwen3-8b"
# On any other shape only these rows have a target, which is to be no slower.
COMMON_ROWS = "single", "long", "mixed"


@dataclass(frozen=True)
class Line:
    label: str
    setup: str
    row: str
    figure: str
    ratio: float | None = None  # the target, as a share of vLLM's figure
    limit: float | None = None  # or as a figure to stay under

    @property
    def more_is_better(self) -> bool:
        return self.figure.endswith("per_second")


LINES = [
    Line("One request, TPOT, ms", "default", "single", "tpot_ms", 0.80),
    Line("TTFT of 4,096 tokens, ms", "default", "prompt", "ttft_ms", 0.92),
    Line("TTFT of 32,000 tokens, ms", "default", "long", "ttft_ms", 0.97),
    Line("TTFT of 32,000 tokens, FP8, ms", "fp8", "long", "ttft_ms", 1.0),
    Line("100 short streams beside one of 32,000, TPOT, ms", "default", "beside", "tpot_ms", 0.85),
    Line("Mixed, TPOT p50, ms", "default", "mixed", "tpot_ms", 0.90),
    Line("Mixed, TPOT p50, FP8, ms", "fp8", "mixed", "tpot_ms", 0.90),
    Line("Mixed, TPOT p50, chunks of 512, ms", "chunks", "mixed", "tpot_ms", 0.90),
    Line("Mixed, TTFT p50, ms", "default", "mixed", "ttft_ms", 0.95),
    Line("Mixed, gap between tokens p99, ms", "default", "mixed", "gap_p99_ms", 0.80),
    Line("A short prompt behind four of 32,000, TTFT, ms", "default", "behind", "ttft_ms", limit=300),
    Line("An agent's turn on 30,000 cached tokens, TTFT, ms", "default", "agent", "ttft_ms", 1.0),
    Line("256 at once, 1,024 in and 256 out, tokens/s", "default", "burst", "tokens_per_second", 1.10),
    Line("Start to ready, s", "default", "start", "seconds", 0.25),
]


def rows_of(setup: str) -> set[str]:
    """The rows that the table needs in this set-up."""
    return {line.row for line in LINES if line.setup == setup}


def table(shape: str, results: Results) -> str:
    lines = [f"| {shape} | vLLM | kvbaton | Ratio | Target | Met |", "|---|---|---|---|---|---|"]
    for line in LINES:
        (theirs, their_cell), (ours, our_cell) = (
            _figure(line, results, name) for name in ("vllm", "kvbaton")
        )
        if theirs is None and ours is None:
            continue
        ratio = ours / theirs if ours is not None and theirs else None
        ratio_cell = "" if ratio is None else f"{ratio:.2f}"
        if (
            ours is not None
            and theirs is not None
            and (ours < theirs if line.more_is_better else ours > theirs)
        ):
            our_cell, ratio_cell = f"**{our_cell}**", f"**{ratio_cell}, lost**"
        target, met = _target(shape, line, ours, ratio)
        verdict = {None: "", True: "yes", False: "no"}[met]
        lines.append(f"| {line.label} | {their_cell} | {our_cell} | {ratio_cell} | {target} | {verdict} |")
    return "\n".join(lines)


def _figure(line: Line, results: Results, server: str) -> tuple[float | None, str]:
    if not (found := results.get(server, {}).get(line.setup, {}).get(line.row)):
        return None, ""
    value = found[line.figure]
    return value, f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _target(shape: str, line: Line, ours: float | None, ratio: float | None) -> tuple[str, bool | None]:
    if shape != MAIN_SHAPE:
        if line.row not in COMMON_ROWS:
            return "", None
        return "no slower", None if ratio is None else ratio <= 1
    if line.ratio is None:
        return f"under {line.limit}", None if ours is None or line.limit is None else ours < line.limit
    if line.more_is_better:
        return f"at least {line.ratio:.2f}", None if ratio is None else ratio >= line.ratio
    return f"at most {line.ratio:.2f}", None if ratio is None else ratio <= line.ratio

"""Measure what the host cache gains and costs: kvbaton with and without it, and vLLM with its offloading."""

import argparse
import json
import shlex
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from kvbaton.loadgen import Request, Targets, Trial, Workload, read_trace
from kvbaton.loadgen.plan import plan
from kvbaton.loadgen.report import Run
from testing.served import wait_until

from .shapes import SHAPES
from .versus import rows, servers
from .versus.rows import Figures
from .versus.servers import Server

SERVERS = "tiers", "no-tiers", "vllm"
# Even a prompt that fills the context can meet these when it is computed whole.
TARGETS = Targets(ttft_ms=1000, tpot_ms=25)
LOOSE_TARGETS = Targets(ttft_ms=2000, tpot_ms=50)


@dataclass(frozen=True)
class Load:
    sizes: rows.Sizes = rows.FULL
    histories: int = 16
    history: int = 12000
    turn: int = 600  # what an agent's median turn adds
    answer: int = 16
    block: int = 40
    pool_tokens: int = 96000  # half of the histories
    host_gib: float = 64
    trace: Sequence[Request] = ()
    rates: Sequence[float] = ()


SMALL = Load(rows.SMALL, histories=4, history=400, turn=40, answer=2, pool_tokens=1024, host_gib=0.1)


def _turns(url: str, load: Load, salt: str, length: int, *, answer: int, at_once: bool) -> list[Run]:
    """Send each history's first `length` tokens: in one run, or each in its own after a pause."""
    workload = Workload(url=url, vocab_size=load.sizes.vocabulary, seed=0, salt=salt)
    firsts = range(0, load.histories * servers.CONTEXT_LENGTH, servers.CONTEXT_LENGTH)
    trace = [Request(0, length, answer, range(at, at + length // load.block), load.block) for at in firsts]
    runs = []
    for part in [trace] if at_once else [[each] for each in trace]:
        time.sleep(load.sizes.pause)
        runs.append(rows.complete(replace(workload, trace=part)))
    return runs


def rounds(url: str, load: Load) -> Figures:
    """All histories take a turn at once, three times. The pool holds half of them."""
    lengths = range(load.history, load.history + 4 * load.turn, load.turn)
    runs = [_turns(url, load, "rounds", each, answer=load.answer, at_once=True)[0] for each in lengths]
    return {
        "cold_seconds": runs[0].seconds,
        "round_seconds": statistics.median(each.seconds for each in runs[1:]),
    }


def alone(url: str, load: Load) -> Figures:
    """The histories take their turns one at a time, so each has left the pool when its turn comes."""

    def ttft_ms(length: int) -> float:
        runs = _turns(url, load, "alone", length, answer=1, at_once=False)
        return 1000 * statistics.median(each.answers[0].arrivals[0][0] for each in runs)

    lengths = load.history, load.history + load.block, load.history + load.block + load.turn
    return dict(zip(("cold_ms", "short_turn_ms", "turn_ms"), map(ttft_ms, lengths), strict=True))


def no_reuse(url: str, load: Load) -> Figures:
    """Bursts of new prompts, each several times the pool, so that every page is saved and none is loaded."""
    speeds = [rows.burst(url, load.sizes)["tokens_per_second"] for _ in range(2)]
    return {"tokens_per_second": statistics.mean(speeds), "each": speeds}


def agents(url: str, load: Load) -> Figures:
    """The trace at each rate. Its sessions all start at once, so their first turns are sent beforehand, untimed."""
    firsts = {each.session: each for each in reversed(load.trace)}.values()
    later, figures = [each for each in load.trace if each not in firsts], {}
    for rate in load.rates:
        workload = Workload(url=url, vocab_size=load.sizes.vocabulary, seed=0, salt=str(rate))
        rows.complete(replace(workload, trace=[replace(each, at=0, output_tokens=1) for each in firsts]))
        run = rows.complete(replace(workload, trace=later, rate=rate))
        trial = Trial.of(run, TARGETS)
        figures[f"{rate:g}"] = {
            "rate_reached": trial.rate,
            "attainment": trial.attainment,
            "loose_attainment": Trial.of(run, LOOSE_TARGETS).attainment,
            "ttft_ms": trial.report.first_token_ms and trial.report.first_token_ms.p50,
            "ttft_p90_ms": trial.ttft_p90_ms,
            "tpot_p90_ms": trial.tpot_p90_ms,
            "cached_share": (trial.report.cached_tokens or 0) / sum(each.input_tokens for each in later),
            "seconds": run.seconds,
        }
    return figures


ROWS: dict[str, Callable[[str, Load], Figures]] = {
    each.__name__: each for each in (rounds, alone, no_reuse, agents)
}


@contextmanager
def kvbaton(shape: str, load: Load, host_gib: float, flags: Sequence[str], log: Path) -> Iterator[Server]:
    own = "--kv-tokens", str(load.pool_tokens), "--host-cache-gib", str(host_gib)
    with servers.kvbaton(shape, "default", [*own, *flags], log) as server:
        wait_until(lambda: not host_gib or "the host cache holds" in log.read_text(), 120)
        yield server


def serving(
    name: str, args: argparse.Namespace, load: Load, flags: Sequence[str]
) -> AbstractContextManager[Server]:
    log = args.logs / f"tiers-{name}.log"
    if name != "vllm":
        return kvbaton(args.shape, load, load.host_gib * (name == "tiers"), flags, log)
    own = "--num-gpu-blocks-override", str(load.pool_tokens // 16), "--kv-offloading-size", str(load.host_gib)
    return servers.vllm(args.vllm, args.shape, "default", [*own, *args.vllm_flags], log)


def parse(words: Sequence[str] | None) -> tuple[argparse.Namespace, Load, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags are passed to `kvbaton serve`.", allow_abbrev=False
    )
    add = parser.add_argument
    add("--vllm", type=shlex.split, metavar="COMMAND", help="what starts vLLM, without `serve`")
    add("--vllm-flags", type=shlex.split, default=[], metavar="FLAGS", help="more flags for `vllm serve`")
    add("--shape", choices=SHAPES, default="qwen3-8b", help="`tiny` scales the loads down for a CPU")
    add("--servers", nargs="+", choices=SERVERS, help="default: ours, and vllm with --vllm")
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    add("--trace", type=Path, help="for the row `agents`, as in `kvbaton bench`")
    add("--requests", type=int, default=70, help="so many of the trace's, which fit the context")
    add("--rates", type=float, nargs="+", default=[0.6], help="arrivals a second")
    add("--pool-tokens", type=int, help="the size of the KV pool")
    add("--host-gib", type=float, help="the size of the host cache")
    add("--logs", type=Path, default=Path("."), metavar="DIR", help="folder for the log of each server")
    args, flags = parser.parse_known_args(words)
    args.servers = args.servers or SERVERS[: 2 + bool(args.vllm)]
    if "vllm" in args.servers and not args.vllm:
        parser.error("measuring vLLM needs --vllm")
    load = SMALL if args.shape == "tiny" else Load()
    load = replace(
        load, pool_tokens=args.pool_tokens or load.pool_tokens, host_gib=args.host_gib or load.host_gib
    )
    if args.trace:
        fitting = plan(Workload(trace=read_trace(args.trace), requests=args.requests), servers.CONTEXT_LENGTH)
        load = replace(load, trace=fitting.requests, rates=args.rates)
    return args, load, flags


def main(words: Sequence[str] | None = None) -> None:
    args, load, flags = parse(words)
    for name in args.servers:
        with serving(name, args, load, flags) as server:
            rows.warm_up(server.url, load.sizes)
            for row in args.rows:
                print(name, row, json.dumps(ROWS[row](server.url, load)), flush=True)


if __name__ == "__main__":
    # The servers have sessions of their own, so a signal to this process must unwind it to stop them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()

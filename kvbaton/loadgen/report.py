"""Sums up a run."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from .answer import Answer
from .plan import Plan


@dataclass(frozen=True)
class Run:
    model: str
    plan: Plan
    answers: list[Answer]  # of the requests that completed
    errors: Counter[str]
    seconds: float
    rate: float | None
    held: list[float]  # seconds for each turn that had to wait for the one before it
    open_loop: bool


def percentile(values: Iterable[float], percent: int) -> float:
    """By nearest rank."""
    ordered = sorted(values)
    return ordered[(percent * len(ordered) - 1) // 100]


@dataclass(frozen=True)
class Spread:
    """Of some durations, in milliseconds."""

    mean: float
    p50: float
    p99: float
    max: float

    @staticmethod
    def of(seconds: list[float]) -> "Spread | None":
        if not seconds:
            return None
        ms = sorted(1000 * each for each in seconds)
        return Spread(sum(ms) / len(ms), percentile(ms, 50), percentile(ms, 99), ms[-1])


@dataclass(frozen=True)
class Report:
    """Only completed requests count towards tokens and times."""

    model: str
    completed: int
    failed: int
    errors: dict[str, int]  # how often each message came
    seconds: float
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_second: float
    output_tokens_per_second: float
    first_token_ms: Spread | None  # from sending the request
    # Also from sending it: in a disaggregated server, this includes the handoff.
    second_token_ms: Spread | None
    inter_token_ms: Spread | None  # over all tokens; those of one chunk share the wait for it equally
    inter_chunk_ms: Spread | None  # the waits themselves, which show a stall at full length
    tpot_ms: Spread | None = None  # over requests: the mean time for each token after the first
    rate: float | None = None  # arrivals a second; below the workload's if sessions fell behind
    # From when a request was due until it was sent. The times above leave this out.
    client_wait_ms: Spread | None = None
    session_wait_ms: Spread | None = None  # of the turns that had to wait for the one before them
    clipped: int = 0  # requests whose drawn lengths were cut to fit the context
    skipped: int = 0  # requests of the trace that do not fit the context

    @staticmethod
    def of(run: Run) -> "Report":
        answers, errors, seconds = run.answers, run.errors, run.seconds
        first, second, per_token, per_chunk = [], [], [], []
        for answer in answers:
            if not answer.arrivals:
                continue
            (last, tokens), *later = answer.arrivals
            first.append(last)
            if tokens > 1 or later:
                second.append(last if tokens > 1 else later[0][0])
            for now, tokens in later:
                per_chunk.append(now - last)
                per_token += [(now - last) / tokens] * tokens
                last = now
        usages = [answer.usage for answer in answers if answer.usage]
        details = [usage.prompt_tokens_details for usage in usages if usage.prompt_tokens_details]
        output_tokens = sum(usage.completion_tokens for usage in usages)
        return Report(
            model=run.model,
            completed=len(answers),
            failed=errors.total(),
            errors=dict(errors.most_common()),
            seconds=seconds,
            input_tokens=sum(usage.prompt_tokens for usage in usages),
            cached_tokens=sum(each.cached_tokens or 0 for each in details),
            output_tokens=output_tokens,
            requests_per_second=len(answers) / seconds,
            output_tokens_per_second=output_tokens / seconds,
            first_token_ms=Spread.of(first),
            second_token_ms=Spread.of(second),
            inter_token_ms=Spread.of(per_token),
            inter_chunk_ms=Spread.of(per_chunk),
            tpot_ms=Spread.of([answer.tpot for answer in answers if answer.tpot is not None]),
            rate=run.rate,
            client_wait_ms=Spread.of([answer.waited for answer in answers if run.open_loop]),
            session_wait_ms=Spread.of(run.held),
            clipped=run.plan.clipped,
            skipped=run.plan.skipped,
        )

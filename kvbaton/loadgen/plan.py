"""Turns a workload into requests that fit the model's context."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from ..errors import StartupError
from .lengths import draw
from .workload import Request, Workload

_REQUESTS = 64
_TEMPLATE_TOKENS = 64  # kept free for what a tokenizer or a chat template adds to text


@dataclass(frozen=True)
class Plan:
    requests: list[Request]  # in order of arrival
    clipped: int = 0  # drawn lengths that were cut to fit the context
    skipped: int = 0  # requests of a trace that do not fit it


def plan(workload: Workload, context_length: int | None) -> Plan:
    room = sys.maxsize
    if context_length and workload.lengths_vary:
        room = max(2, context_length - (workload.prompts != "tokens") * _TEMPLATE_TOKENS)
    return _drawn(workload, room) if workload.trace is None else _replayed(workload, workload.trace, room)


def _drawn(workload: Workload, room: int) -> Plan:
    """With one seed, every rate has the same lengths and the same pattern of arrivals."""
    chance, at, requests, clipped = Random(workload.seed), 0.0, [], 0
    for _ in range(workload.requests or _REQUESTS):
        prompt, answer = draw(workload.input_tokens, chance), draw(workload.output_tokens, chance)
        if prompt + answer > room:
            answer = min(answer, max(room - prompt, room // 2))
            prompt, clipped = room - answer, clipped + 1
        requests.append(Request(at, prompt, answer))
        gap = chance.expovariate(1)
        at += gap / workload.rate if workload.rate else 0
    return Plan(requests, clipped=clipped)


def _replayed(workload: Workload, trace: Sequence[Request], room: int) -> Plan:
    """Long requests are skipped: cut short, a session's later turns would all be the same cached prompt."""
    requests: list[Request] = []
    skipped = 0
    for request in sorted(trace, key=lambda each: each.at):
        if len(requests) == workload.requests:
            break
        if request.input_tokens + request.output_tokens > room:
            skipped += 1
        else:
            requests.append(request)
    if not requests:
        raise StartupError(f"none of the trace's {len(trace)} requests fits a context of {room} tokens")
    start, scale = requests[0].at, 1.0
    if workload.rate:
        if not (span := requests[-1].at - start):
            raise StartupError(
                f"these {len(requests)} requests all arrive at once, so a rate needs more of the trace"
            )
        scale = (len(requests) - 1) / workload.rate / span
    return Plan([replace(each, at=(each.at - start) * scale) for each in requests], skipped=skipped)

"""Reads a streamed answer, and notes when its tokens came."""

import math
from dataclasses import dataclass, field
from typing import Any

import msgspec

from .workload import Request


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class Failure(Exception):
    """A request was refused, or its stream broke."""


@dataclass
class Answer:
    request: Request
    sent: float  # seconds from the start of the run
    waited: float  # seconds at the client, from when the request was due until it was sent
    arrivals: list[tuple[float, int]] = field(default_factory=list)  # (seconds since sending, new tokens)
    tokens: int = 0
    usage: _Usage | None = None
    finish_reason: str | None = None
    running_count: bool = False  # chunks have had usage from the first token on

    @property
    def ttft(self) -> float:
        """Seconds from when the request was due, so that waiting at the client counts."""
        return self.waited + self.arrivals[0][0] if self.arrivals else math.inf

    @property
    def tpot(self) -> float | None:
        """Mean seconds for each token after the first."""
        if not self.arrivals or not self.usage or self.usage.completion_tokens < 2:
            return None
        return (self.arrivals[-1][0] - self.arrivals[0][0]) / (self.usage.completion_tokens - 1)

    def take(self, payload: bytes, now: float) -> None:
        chunk = _decode_chunk(payload)
        if chunk.error:
            raise Failure(error_message(chunk.error))
        self.usage = chunk.usage or self.usage
        if not chunk.choices:
            return
        choice, delta = chunk.choices[0], chunk.choices[0].delta
        self.finish_reason = choice.finish_reason or self.finish_reason
        if chunk.usage and (self.running_count or not self.tokens):
            new, self.running_count = chunk.usage.completion_tokens - self.tokens, True
        else:  # the best guess is one token for each chunk that has text
            said = delta and (delta.content or delta.reasoning_content or delta.reasoning)
            new = 1 if choice.text or said else 0
        if new > 0:
            self.tokens += new
            self.arrivals.append((now, new))


def error_message(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)

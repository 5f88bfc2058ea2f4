"""The seam between the APIs, which deal in text, and dispatch, which deals in tokens and workers."""

from dataclasses import dataclass
from typing import Literal, Protocol

from kvbaton.v1.scheduler_pb2 import Fleet
from kvbaton.v1.worker_pb2 import Score, Scoring, TokenChoice

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, slots=True)
class Job:
    """One validated sequence to generate."""

    request_id: str
    prompt: list[int]
    max_tokens: int  # it fits; with 0, the prompt is computed and no token is returned
    choice: TokenChoice
    priority: int = 0
    cache_salt: str = ""
    traceparent: str = ""  # of the request's root span
    scoring: Scoring | None = None


class TokenStream(Protocol):
    """A job's tokens, in order and exactly once, however many workers had a hand in them."""

    # Set by the time that `next` returns the last tokens, and not before.
    # With "stop", the last token is the stop token.
    finish_reason: FinishReason | None
    cached_tokens: int
    retractions: int
    # By position. Those of the prompt and of the tokens that `next` returns are here by then, for the taking.
    scores: dict[int, Score]

    async def next(self) -> list[int]:
        """Wait for new tokens and return all that have come. Only the last list can be empty.

        Raises RequestError if the job cannot be finished, after the tokens that did come.
        """

    def close(self) -> None:
        """End the job on every service, with the reason "abort" if it is still running. Always call this."""


class Backend(Protocol):
    fleet: Fleet  # replaced as news comes; max_length is 0 while no request can be served

    def submit(self, job: Job) -> TokenStream: ...

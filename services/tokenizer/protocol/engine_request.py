"""The seam between the APIs, which deal in text, and dispatch, which deals in tokens and workers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from kvbaton.cluster.desired_state import DesiredStateClient
from kvbaton.sampling_params import SamplingParams
from kvbaton.v1.scheduler_pb2 import Fleet
from kvbaton.v1.worker_pb2 import LogprobsParams, MultimodalInput

from ..sessions.keeper import Sessions
from .logprobs import Scores
from .request import Options

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One validated sequence to generate."""

    request_id: str
    prompt: list[int]
    max_tokens: int  # it fits; with 0, the prompt is computed and no token is returned
    sampling: SamplingParams
    seed: int = 0
    priority: int = 0
    cache_salt: str = ""
    traceparent: str = ""  # of the request's root span
    scoring: LogprobsParams | None = None
    adapter: str = ""  # its identity
    mm_inputs: list[MultimodalInput] = field(default_factory=list)
    second_text: int = 0  # in a pair of texts, the index of the second one's first token
    replica: int | None = None
    options: Options | None = None  # as they were asked for, for dumps
    wide_call: int = 0  # the number of its call, if that has several sequences
    meter: Callable[[int], None] = lambda size: None  # is told the bytes of output as they arrive
    on_end: Callable[[], None] = lambda: None  # no worker will need it again


class TokenStream(Protocol):
    """A job's tokens, in order and exactly once, however many workers had a hand in them."""

    # Set by the time that `next` returns the last tokens, and not before.
    # With "stop", the last token is the stop token.
    finish_reason: FinishReason | None
    cached_tokens: int
    retractions: int
    weight_version: str
    scores: Scores  # has those of the prompt, and of the tokens that `next` returns, by then

    async def next(self) -> list[int]:
        """Wait for new tokens and return all that have come. Only the last list can be empty.

        Raises RequestError or InvalidOption if the job cannot be finished, after the tokens that did come.
        """

    def close(self) -> None:
        """End the job on every service, with the reason "abort" if it is still running. Always call this."""


class EngineClient(Protocol):
    fleet: Fleet  # replaced as news comes; max_length is 0 while no request can be served
    desired_state: DesiredStateClient
    sessions: Sessions

    def submit(self, job: EngineRequest, leader: Any = None) -> TokenStream:
        """`leader` is the stream of another sample of the same prompt, whose pages this one will share."""

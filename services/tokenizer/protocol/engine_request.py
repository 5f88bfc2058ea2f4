"""A tokenized request as dispatch takes it, and the stream of tokens that comes back."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from kvbaton.sampling_params import SamplingParams
from kvbaton.v1.worker_pb2 import MEDIA_KIND_UNSPECIFIED, LogprobsParams, MediaKind

from .logprobs import SequenceLogprobs
from .request import Options

FinishReason = Literal["stop", "length", "abort"]
_ENTRY_BYTES = 512  # of an input in a cache, beside its data


class MultimodalInput(NamedTuple):
    """Positions of a prompt whose inputs are not their tokens' embeddings, as in worker.proto."""

    start: int
    length: int
    digest: bytes
    data: bytes
    kind: MediaKind = MEDIA_KIND_UNSPECIFIED
    size: tuple[int, int] = (0, 0)

    @classmethod
    def of(
        cls, start: int, length: int, data: bytes, salt: str, kind: MediaKind, size: tuple[int, int] = (0, 0)
    ) -> "MultimodalInput":
        """The same bytes in another shape are another input."""
        digest = hashlib.sha256(repr((salt, size)).encode())
        digest.update(data)
        return cls(start, length, digest.digest(), data, kind, size)

    @property
    def held_bytes(self) -> int:
        return len(self.data) + _ENTRY_BYTES

    def __repr__(self) -> str:
        return f"MultimodalInput({self.start}, {self.length})"


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One validated sequence to generate."""

    request_id: str
    prompt: list[int]
    max_tokens: int  # within the length limit; with 0, the prompt is computed and no token is returned
    sampling: SamplingParams
    seed: int = 0
    priority: int = 0
    tenant: str = ""  # and `weight`, as in scheduler.proto
    weight: float = 1.0
    cache_salt: str = ""
    traceparent: str = ""  # of the request's root span
    logprobs: LogprobsParams | None = None
    adapter: str = ""  # the LoRA adapter's identity
    mm_inputs: list[MultimodalInput] = field(default_factory=list)
    second_text: int = 0  # in a pair of texts, the index of the second one's first token
    data_parallel_rank: int | None = None
    options: Options | None = None  # as the client sent them, for request dumps
    # Its grammar is more than `options` say: it has calls or a thought, or goes on from a text.
    framed: bool = False
    patient: bool = False  # a TTFT target is no reason to refuse it, as after a cold start
    # Of a resumed sequence: its tokens so far, which its stream returns first, and the fingerprint of their workers.
    # If `logprobs` begin before the end of these tokens, theirs are computed again.
    output: Sequence[int] = ()
    fingerprint: str = ""
    recall_key: bytes = field(default=b"", repr=False)  # as in worker.proto
    call_id: int = 0  # shared by the sequences of a multi-sequence request; otherwise 0
    meter: Callable[[int], None] = lambda size: None  # called with the bytes of output as it arrives
    on_end: Callable[[], None] = lambda: None  # called once no worker will need the request again

    @property
    def rescores(self) -> bool:
        """Whether it wants the logprobs of its `output`."""
        length = len(self.prompt) + len(self.output)
        return bool(self.output and self.logprobs and self.logprobs.first_position < length)


class TokenStream(Protocol):
    """An engine request's output tokens, in order and exactly once, across failover and migration."""

    # Set by the time that `next` returns the last tokens, and not before.
    # With "stop", the last token is the stop token.
    finish_reason: FinishReason | None
    cached_tokens: int
    retractions: int  # preemptions
    weight_version: str
    fingerprint: str  # of the workers that the sequence is tied to
    logprobs: SequenceLogprobs  # of the prompt, and of every token that `next` has returned

    async def next(self) -> list[int]:
        """Wait for new tokens and return all that have come. Only the last list can be empty.

        Raises RequestError or InvalidOption if the request cannot be finished, after the tokens that did come.
        """

    def close(self) -> None:
        """End the request on every service, with the reason "abort" if it is still running. Always call this."""

"""The description of a load."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from .lengths import Lengths


@dataclass(frozen=True)
class Request:
    at: float  # seconds from the start of the run
    input_tokens: int
    output_tokens: int
    # The prompt starts with these blocks, and the rest of it is unique. Equal ids stand for equal tokens.
    blocks: Sequence[int] = ()
    block_tokens: int = 0
    session: str | None = None  # it is not sent until the session's previous request has ended


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What to send, and where."""

    url: str = "http://127.0.0.1:8000"  # `/v1` is added if it has no path
    model: str | None = None  # by default, the first that the endpoint lists
    api_key: str | None = None
    requests: int | None = None  # by default 64, or the whole trace
    concurrency: int | None = None  # by default 16, and no limit with a rate or a trace
    rate: float | None = None  # arrivals a second: Poisson, or the trace's own scaled to this mean
    input_tokens: Lengths = 128
    output_tokens: Lengths = 128
    trace: Sequence[Request] | None = field(default=None, repr=False)  # in place of those lengths
    context_length: int | None = None  # by default the model's `max_model_len`, if the endpoint lists it
    prompts: Literal["tokens", "text", "chat"] = "tokens"
    vocab_size: int = 32000  # random token ids are below this
    temperature: float = 0.0
    extensions: bool = True  # send `ignore_eos` and `continuous_usage_stats`, which OpenAI itself lacks
    seed: int | None = None  # by default new prompts each run, so that none is in a prefix cache
    salt: str = ""  # changes a seed's prompts, but not their lengths or arrivals
    timeout: float = 600.0  # seconds for one request

    @property
    def open_loop(self) -> bool:
        """Whether requests have arrival times. Otherwise each is sent as soon as there is a free slot."""
        return bool(self.rate) or self.trace is not None

    @property
    def lengths_vary(self) -> bool:
        fixed = isinstance(self.input_tokens, int) and isinstance(self.output_tokens, int)
        return self.trace is not None or not fixed

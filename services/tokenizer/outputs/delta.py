"""What the APIs render: the state of a sequence, and what is new in its output."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ..parsing.message import ToolCall
from ..protocol.engine_request import FinishReason
from ..protocol.request import Request
from ..protocol.resume import Mark
from .logprobs import LogprobFormatter


@dataclass(eq=False, slots=True)
class SequenceState:
    """One sample of one request, as it stands now. Only its `OutputProcessor` writes to it."""

    request: Request
    request_id: str
    index: int  # of its request, in the call
    sample: int  # from 0 to n - 1
    formatter: LogprobFormatter | None  # if it has logprobs
    prompt: list[int] = field(default_factory=list)
    seed: int = 0
    weight_version: str = ""
    fingerprint: str = ""  # of its workers
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # among the completion tokens
    stop_string: str = ""  # the one that ended it
    cached_tokens: int = 0
    retractions: int = 0  # preemptions, under the name of the API's field
    turn_id: str = ""  # if it is in a session
    history_tokens: int = 0  # at the start of the prompt, from a session of texts or token ids


@dataclass(slots=True)
class Delta:
    """What is new in a sequence's output. Logprobs and hidden states are serialized `PositionLogprobs`."""

    sequence: SequenceState
    text: str
    token_ids: Sequence[int]  # only the last delta can have none
    finish_reason: FinishReason | Literal["tool_calls"] | None
    completion_tokens: int  # up to and including this delta
    logprobs: list[bytes] = field(default_factory=list)  # one for each token
    offsets: Sequence[int] = ()  # with logprobs: where each token starts in the output's text
    prompt_logprobs: list[bytes] = field(default_factory=list)  # empty bytes for the prompt's first token
    hidden_states: list[bytes] = field(default_factory=list)
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    mark: Mark | None = None  # of every delta that a sequence gives
    replayed: bool = False  # the client has it already, so it only restores an API's state

    @property
    def is_first(self) -> bool:
        return self.completion_tokens == len(self.token_ids)

    def text_and_calls(self) -> Iterator[str | ToolCall]:
        """In the order in which the model wrote them. No text is empty."""
        start = 0
        for call in self.tool_calls:
            yield from filter(None, (self.text[start : call.place], call))
            start = call.place
        if self.text[start:]:
            yield self.text[start:]

    @property
    def has_logprobs_or_states(self) -> bool:
        return bool(self.logprobs or self.prompt_logprobs or self.hidden_states)


class DeltaAccumulator:
    """Merges the deltas of one sequence into a single one, in a few bytes for each token."""

    def __init__(self, sequence: SequenceState) -> None:
        self._token_ids, self._offsets = array("i"), array("i")
        self._merged = Delta(sequence, "", self._token_ids, None, 0, offsets=self._offsets)
        self._text, self._reasoning = bytearray(), bytearray()
        self._characters = 0  # in the text

    def add(self, delta: Delta) -> None:
        merged = self._merged
        merged.finish_reason, merged.completion_tokens = delta.finish_reason, delta.completion_tokens
        merged.logprobs += delta.logprobs
        merged.prompt_logprobs += delta.prompt_logprobs
        merged.hidden_states += delta.hidden_states
        self._token_ids.extend(delta.token_ids)
        self._offsets.extend(delta.offsets)
        self._text += delta.text.encode()
        self._reasoning += delta.reasoning.encode()
        merged.tool_calls += [replace(call, place=self._characters + call.place) for call in delta.tool_calls]
        self._characters += len(delta.text)

    def merged(self) -> Delta:
        merged = self._merged
        merged.text, merged.reasoning = self._text.decode(), self._reasoning.decode()
        return merged

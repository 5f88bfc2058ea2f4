"""What is new in an answer, or all of it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from ..parsing.message import ToolCallDelta
from ..protocol.engine_request import FinishReason

if TYPE_CHECKING:
    from .processor import OutputProcessor


@dataclass(slots=True)
class Delta:
    """Its counts are as they stood when it was made. Logprobs and states are serialized Scores."""

    generation: "OutputProcessor"
    text: str
    token_ids: Sequence[int]
    finish_reason: FinishReason | Literal["tool_calls"] | None
    completion_tokens: int
    logprobs: list[bytes] = field(default_factory=list)  # one for each token
    offsets: Sequence[int] = ()  # with logprobs: where each token starts in the answer's text
    prompt_logprobs: list[bytes] = field(default_factory=list)  # empty bytes for the prompt's first token
    states: list[bytes] = field(default_factory=list)
    reasoning: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)

    @property
    def has_scores(self) -> bool:
        return bool(self.logprobs or self.prompt_logprobs or self.states)

    def as_message(self) -> dict[str, Any]:
        """A whole answer, as a chat template takes it."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.calls
            ]
        return message


class Answer:
    """Gathers the pieces of one answer, in a few bytes for each token."""

    def __init__(self, generation: "OutputProcessor") -> None:
        self._token_ids, self._offsets = array("i"), array("i")
        self._whole = Delta(generation, "", self._token_ids, None, 0, offsets=self._offsets)
        self._text, self._reasoning = bytearray(), bytearray()
        self._calls: dict[int, tuple[ToolCallDelta, bytearray]] = {}  # each with all its arguments

    def add(self, piece: Delta) -> None:
        whole = self._whole
        whole.finish_reason, whole.completion_tokens = piece.finish_reason, piece.completion_tokens
        whole.logprobs += piece.logprobs
        whole.prompt_logprobs += piece.prompt_logprobs
        whole.states += piece.states
        self._token_ids.extend(piece.token_ids)
        self._offsets.extend(piece.offsets)
        self._text += piece.text.encode()
        self._reasoning += piece.reasoning.encode()
        for call in piece.calls:
            self._calls.setdefault(call.index, (call, bytearray()))[1].extend(call.arguments.encode())

    def whole(self) -> Delta:
        whole = self._whole
        whole.text, whole.reasoning = self._text.decode(), self._reasoning.decode()
        whole.calls = [
            ToolCallDelta(call.index, call.id, call.name, arguments.decode())
            for call, arguments in self._calls.values()
        ]
        return whole

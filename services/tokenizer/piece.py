"""What is new in an answer, or all of it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from .job import FinishReason
from .logprobs import Scored
from .replies import CallPiece

if TYPE_CHECKING:
    from .generation import Generation


@dataclass(slots=True)
class Piece:
    """Its counts are as they stood when it was made."""

    generation: "Generation"
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | Literal["tool_calls"] | None
    completion_tokens: int
    logprobs: list[Scored] = field(default_factory=list)
    prompt_logprobs: list[Scored] = field(default_factory=list)
    states: list[bytes] = field(default_factory=list)  # each of float32
    reasoning: str = ""
    calls: list[CallPiece] = field(default_factory=list)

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


def joined(pieces: list[Piece]) -> Piece:
    """All pieces of one answer, as one."""
    last = pieces[-1]
    calls: dict[int, list[CallPiece]] = {}
    for call in (call for piece in pieces for call in piece.calls):
        calls.setdefault(call.index, []).append(call)
    return Piece(
        last.generation,
        "".join(piece.text for piece in pieces),
        [token for piece in pieces for token in piece.token_ids],
        last.finish_reason,
        last.completion_tokens,
        [scored for piece in pieces for scored in piece.logprobs],
        [scored for piece in pieces for scored in piece.prompt_logprobs],
        [state for piece in pieces for state in piece.states],
        "".join(piece.reasoning for piece in pieces),
        [
            CallPiece(index, parts[0].id, parts[0].name, "".join(part.arguments for part in parts))
            for index, parts in calls.items()
        ],
    )

"""Stores a sequence's prompt and output as a turn of its session."""

from typing import Any

from ..protocol.request import Chat, chat_tool_call
from ..sessions.keeper import Turn
from .delta import Delta, DeltaAccumulator, SequenceState


class SessionWriter:
    """Accumulates one sequence's deltas, and writes the turn with the last one."""

    def __init__(self, turn: Turn, sequence: SequenceState) -> None:
        self.turn = turn
        self._output = DeltaAccumulator(sequence)

    async def add(self, delta: Delta) -> None:
        """Await this before the delta is sent, so that the client's next request finds the finished turn."""
        await self.turn.remove_replaced()
        self._output.add(delta)
        if not delta.finish_reason:
            return
        sequence, output = delta.sequence, self._output.merged()
        if isinstance(prompt := sequence.request.prompt, Chat):
            await self.turn.finish(messages=[*prompt.messages, _assistant_message(output)])
        else:
            await self.turn.finish(tokens=sequence.prompt[sequence.history_tokens :] + list(output.token_ids))


def _assistant_message(output: Delta) -> dict[str, Any]:
    """In the form that chat templates take."""
    message: dict[str, Any] = {"role": "assistant", "content": output.text}
    if output.reasoning:
        message["reasoning_content"] = output.reasoning
    if output.tool_calls:
        message["tool_calls"] = [
            chat_tool_call(call.id, call.name, call.arguments) for call in output.tool_calls
        ]
    return message

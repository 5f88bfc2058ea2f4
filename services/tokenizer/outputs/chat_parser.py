"""Splits a chat's output into content, reasoning and tool calls, as it is generated."""

from ..inputs.tools import ToolPlan
from ..model_info import ModelInfo
from ..parsing.cursor import Cursor, Step
from ..parsing.message import MessageBuilder, MessageDelta
from ..protocol.request import Chat, Request
from ..reasoning_parsers.registry import FALLBACK

_PROMPT_END_TOKENS = 8  # enough to see whether the template has opened the reasoning


class ChatParser:
    """Runs the reasoning parser and then the tool parser over one output. What neither takes is content."""

    def __init__(self, cursor: Cursor, message: MessageBuilder, stages: list[Step[None]]) -> None:
        self._cursor = cursor
        self._message = message
        self._steps = self._read(stages)

    @property
    def num_calls(self) -> int:
        return self._message.num_calls

    def feed(self, text: str, *, last: bool) -> MessageDelta:
        self._cursor.add(text, last=last)
        next(self._steps, None)
        return self._message.take()

    def _read(self, stages: list[Step[None]]) -> Step[None]:
        for stage in stages:
            yield from stage
        content = self._message.content
        yield from self._cursor.rest(content.add if self.num_calls else content.add_verbatim)
        if not self.num_calls:
            content.add_verbatim("")


def chat_parser(
    model: ModelInfo, request: Request, plan: ToolPlan, prompt: list[int], *, constrained: bool
) -> ChatParser | None:
    """None if the output is only content. `constrained` is whether it follows a grammar."""
    if not isinstance(request.prompt, Chat):
        return None
    asked = request.options.separate_reasoning
    reasoning, separate = model.reasoning_parser or (FALLBACK if asked else None), asked is not False
    if constrained and not plan.allows_reasoning:
        reasoning = None
    if not plan.choice and not (reasoning and separate):
        return None
    cursor, message, stages = Cursor(), MessageBuilder(), []
    if reasoning:  # also if it stays in the content, since a call within it is only a draft
        prompt_end = b"".join(map(model.vocabulary.bytes_of, prompt[-_PROMPT_END_TOKENS:]))
        stages.append(reasoning.parse(cursor, message, prompt_end.decode(errors="replace"), separate))
    if plan.choice and model.tool_parser:
        stages.append(model.tool_parser.parse(cursor, message, plan.choice))
    return ChatParser(cursor, message, stages)

"""/v1/chat/completions."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from ...model_info import ModelInfo
from ...outputs.delta import Delta
from ...parsing.message import ToolCall
from ...protocol.request import invalid
from ...protocol.resume import CallIdentity
from ..http import json_body
from ..http.ignored import ignore
from . import custom_tools
from .generation import UNSUPPORTED, GenerationBody, OpenAIGeneration
from .logprobs import chat_logprobs
from .messages import UNSUPPORTED_IN_MESSAGES, ChatMessage, chat_of

_UNSUPPORTED = {**UNSUPPORTED, **UNSUPPORTED_IN_MESSAGES}
# Some templates write what a function returns, from `return` or `response`.
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict", "return", "response")


class ChatBody(GenerationBody, kw_only=True):
    """A request in the form of OpenAI's chat completions."""

    messages: list[ChatMessage]
    top_logprobs: int = 0
    include_reasoning: bool = True


class ChatCompletion(OpenAIGeneration):
    """One call to /v1/chat/completions."""

    response_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, model: ModelInfo, data: bytes, request_id: str, identity: CallIdentity) -> None:
        body = json_body.convert(json_body.parse(data), ChatBody, _UNSUPPORTED)
        if not isinstance(body.logprobs, bool | None):
            raise invalid("logprobs", "must be true or false in a chat; top_logprobs takes the number")
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        if body.prompt_logprobs_from is not None:
            raise invalid("prompt_logprobs_from", "applies only to /v1/completions")
        body.logprobs = body.top_logprobs if body.logprobs else None
        body.tools = [_without_unknown_fields(tool) for tool in body.tools]
        prompts = {"messages": chat_of(body.messages)}
        super().__init__(model, body, prompts, request_id, identity, field_names={"logprobs": "top_logprobs"})
        self._include_reasoning = body.include_reasoning
        self._tools = body.tools

    def events(self, delta: Delta) -> Iterable[bytes]:
        """As with OpenAI, the first chunk has only the role. Some clients read no content from that one."""
        chunk = self.chunk(delta, first=False)
        if not delta.is_first:
            return chunk
        return chain(self.chunk(Delta(delta.sequence, "", (), None, 0), first=True), chunk)

    def content(self, delta: Delta, *, first: bool) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} if first else {}
        message["content"] = delta.text or (None if delta.tool_calls else "")
        if delta.reasoning and self._include_reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [self._tool_call(call) for call in delta.tool_calls]
        formatter = delta.sequence.formatter
        return {
            "delta" if self.stream else "message": message,
            "logprobs": formatter and chat_logprobs(formatter, delta),
        }

    def _tool_call(self, call: ToolCall) -> dict[str, Any]:
        head: dict[str, Any] = {"index": call.index, "id": call.id} if self.stream else {"id": call.id}
        if any(tool.get("type") == "custom" and tool["custom"]["name"] == call.name for tool in self._tools):
            custom = {"name": call.name, "input": custom_tools.input_of(call.arguments)}
            return head | {"type": "custom", "custom": custom}
        return head | {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _without_unknown_fields(tool: dict[str, Any]) -> dict[str, Any]:
    """Templates would write them into the prompt. The others keep their order, which the prompt has too."""

    def known(fields: dict[str, Any], names: tuple[str, ...], path: str) -> dict[str, Any]:
        for name in (name for name in fields if name not in names and fields[name] is not None):
            ignore(path + name)
        return {name: value for name, value in fields.items() if name in names}

    if not isinstance(function := tool.get("function"), dict):
        return tool
    return known(tool, ("type", "function"), "tools[].") | {
        "function": known(function, _FUNCTION_FIELDS, "tools[].function.")
    }

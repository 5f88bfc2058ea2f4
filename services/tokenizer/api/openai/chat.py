"""/v1/chat/completions."""

from typing import Any

from ...model_info import ModelInfo
from ...outputs.delta import Delta
from ...parsing.message import ToolCallDelta
from ...protocol.request import invalid
from ..http import json_body
from .generation import UNSUPPORTED, GenerationBody, OpenAIGeneration
from .logprobs import chat_logprobs
from .messages import parse_messages


class _ChatBody(GenerationBody, kw_only=True):
    messages: list[dict[str, Any]]
    top_logprobs: int = 0


class ChatCompletion(OpenAIGeneration):
    """One call to /v1/chat/completions."""

    response_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, model: ModelInfo, data: bytes, request_id: str) -> None:
        body = json_body.convert(json_body.parse(data), _ChatBody, UNSUPPORTED)
        if not isinstance(body.logprobs, bool | None):
            raise invalid("logprobs", "must be true or false in a chat; top_logprobs takes the number")
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        if body.prompt_logprobs_from is not None:
            raise invalid("prompt_logprobs_from", "applies only to /v1/completions")
        body.logprobs = body.top_logprobs if body.logprobs else None
        prompts = {"messages": parse_messages(body.messages)}
        super().__init__(model, body, prompts, request_id, field_names={"logprobs": "top_logprobs"})

    def content(self, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} if delta.is_first else {}
        message["content"] = delta.text or (None if delta.tool_calls else "")
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [self._tool_call(call) for call in delta.tool_calls]
        formatter = delta.sequence.formatter
        return {
            "delta" if self.stream else "message": message,
            "logprobs": formatter and chat_logprobs(formatter, delta),
        }

    def _tool_call(self, call: ToolCallDelta) -> dict[str, Any]:
        index = {"index": call.index} if self.stream else {}
        if not call.id:
            return index | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return index | {"id": call.id, "type": "function", "function": function}

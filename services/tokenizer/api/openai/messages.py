"""Chat messages as the OpenAI API writes them, converted to the form that chat templates take."""

from typing import Any, Literal

import msgspec

from kvbaton.errors import brief

from ...inputs import validation
from ...protocol.request import Chat, chat_message, invalid
from ..http.json_body import Neutral, convert

# Clients send an earlier response back with the empty fields that it came with.
_UNSUPPORTED: Neutral = {"function_call": [], "refusal": [""], "annotations": [[]], "audio": []}


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(msgspec.Struct):
    function: _Function
    id: str = ""
    type: Literal["function"] = "function"


class _Message(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None
    name: str = ""
    tool_calls: list[_ToolCall] = []
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # as some clients spell it


class _TextPart(msgspec.Struct):
    type: str
    text: str


class _ImagePart(msgspec.Struct):
    type: str
    image_url: str | dict[str, Any]


class _ImageUrl(msgspec.Struct):
    url: str


def parse_messages(messages: list[dict[str, Any]]) -> Chat:
    validation.check_chat_length(len(messages), "messages")
    return Chat([_message(fields, f"messages[{index}].") for index, fields in enumerate(messages)])


def _message(fields: dict[str, Any], path: str) -> dict[str, Any]:
    message = convert(fields, _Message, _UNSUPPORTED, path)
    content, reasoning = message.content, message.reasoning_content or message.reasoning
    if content is None and not (message.tool_calls or reasoning):
        raise invalid(f"{path}content", "is required")
    if isinstance(content, list):
        content = [_part(part, f"{path}content[{index}].") for index, part in enumerate(content)]
    return chat_message(
        message.role,
        content or "",
        name=message.name,
        tool_calls=msgspec.to_builtins(message.tool_calls),
        tool_call_id=message.tool_call_id,
        reasoning_content=reasoning,
    )


def _part(part: dict[str, Any], path: str) -> dict[str, Any]:
    kind = part.get("type")
    if kind == "text":
        return {"type": "text", "text": convert(part, _TextPart, {}, path).text}
    if kind == "image_url":
        url = convert(part, _ImagePart, {}, path).image_url
        if not isinstance(url, str):
            url = convert(url, _ImageUrl, {"detail": ["auto", "high"]}, f"{path}image_url.").url
        return {"type": "image", "image": url}
    if kind in ("input_audio", "audio_url"):
        raise invalid(f"{path}type", f"is {kind!r}, and this model takes no audio")
    raise invalid(f"{path}type", f"is {brief(kind)}, which is not supported; 'text' and 'image_url' are")

"""Chat messages as the OpenAI API writes them, converted to the form that chat templates take."""

from typing import Any, Literal

import msgspec

from ...inputs import validation
from ...protocol.request import Chat, chat_message, invalid
from ..http.json_body import Instead, Neutral
from . import custom_tools

UNSUPPORTED_IN_MESSAGES: Neutral = {"messages.function_call": Instead("tool_calls"), "messages.audio": []}
_ANSWERING_ROLES = ("assistant", "tool")  # a model or a tool may have had nothing to say


class FunctionCall(msgspec.Struct):
    """The name and the JSON arguments of a call."""

    name: str
    arguments: str | dict[str, Any] = "{}"


class CustomCall(msgspec.Struct):
    """The name and the text of a call to a custom tool."""

    name: str
    input: str = ""


class ChatToolCall(msgspec.Struct):
    """A call that the model made. It has `function` or `custom`."""

    id: str = ""
    type: Literal["function", "custom"] = "function"
    function: FunctionCall | None = None
    custom: CustomCall | None = None


class ImageUrl(msgspec.Struct):
    """A data: URL, or one on the server's --image-hosts. With the detail `low`, the model sees a small copy."""

    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ChatImagePart(msgspec.Struct, tag_field="type", tag="image_url"):
    """An image."""

    image_url: str | ImageUrl


class InputAudio(msgspec.Struct):
    """An audio file in base64. Its bytes decide its format, whatever `format` says."""

    data: str
    format: str = ""


class ChatAudioPart(msgspec.Struct, tag_field="type", tag="input_audio"):
    """An audio clip."""

    input_audio: InputAudio


class AudioUrl(msgspec.Struct):
    """A data: URL, or one on the server's --image-hosts."""

    url: str


class ChatAudioUrlPart(msgspec.Struct, tag_field="type", tag="audio_url"):
    """An audio clip, as vLLM also takes it."""

    audio_url: str | AudioUrl


class ChatTextPart(msgspec.Struct, tag_field="type", tag="text"):
    """Text."""

    text: str


class ChatRefusalPart(msgspec.Struct, tag_field="type", tag="refusal"):
    """An assistant's refusal, which the model sees as its text."""

    refusal: str


class ChatThinkingPart(msgspec.Struct, tag_field="type", tag="thinking"):
    """An assistant's reasoning, where a client keeps it among the content."""

    thinking: str


ShownPart = str | ChatTextPart | ChatImagePart | ChatAudioPart | ChatAudioUrlPart | ChatRefusalPart
Part = ShownPart | ChatThinkingPart


class ChatMessage(msgspec.Struct):
    """One message of a chat."""

    role: str
    content: str | list[Part] | None = None
    name: str = ""
    tool_calls: list[ChatToolCall] = []
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # as some clients spell it
    refusal: str = ""


def chat_of(messages: list[ChatMessage]) -> Chat:
    validation.check_chat_length(len(messages), "messages")
    return Chat([_message(message, f"messages[{index}].") for index, message in enumerate(messages)])


def _message(message: ChatMessage, path: str) -> dict[str, Any]:
    if message.content is None and message.role not in _ANSWERING_ROLES:
        raise invalid(f"{path}content", "is required")
    content: str | list[dict[str, Any]] = message.refusal
    reasoning = message.reasoning_content or message.reasoning
    if isinstance(message.content, list):
        thoughts = [part.thinking for part in message.content if isinstance(part, ChatThinkingPart)]
        reasoning = reasoning or "".join(thoughts)
        content = [
            _part(part) for part in message.content if not isinstance(part, ChatThinkingPart)
        ] or content
    elif message.content:
        content = message.content
    return chat_message(
        message.role,
        content,
        name=message.name,
        tool_calls=[_call(call, f"{path}tool_calls[{at}].") for at, call in enumerate(message.tool_calls)],
        tool_call_id=message.tool_call_id,
        reasoning_content=reasoning,
    )


def _part(part: ShownPart) -> dict[str, Any]:
    match part:
        case ChatImagePart(image_url=url):
            image = ImageUrl(url) if isinstance(url, str) else url
            return {"type": "image", "image": image.url} | (
                {"detail": "low"} if image.detail == "low" else {}
            )
        case ChatAudioPart(input_audio=InputAudio(data=data)):
            return {"type": "audio", "audio": data if data.startswith("data:") else f"data:;base64,{data}"}
        case ChatAudioUrlPart(audio_url=place):
            return {"type": "audio", "audio": place if isinstance(place, str) else place.url}
        case ChatTextPart():
            return {"type": "text", "text": part.text}
        case ChatRefusalPart():
            return {"type": "text", "text": part.refusal}
    return {"type": "text", "text": part}


def _call(call: ChatToolCall, path: str) -> dict[str, Any]:
    if call.custom:
        function = FunctionCall(call.custom.name, custom_tools.arguments_of(call.custom.input))
    elif call.function:
        function = call.function
    else:
        raise invalid(path + call.type, "is required")
    return {"function": msgspec.structs.asdict(function), "id": call.id, "type": "function"}

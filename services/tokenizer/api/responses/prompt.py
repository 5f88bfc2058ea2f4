"""Turns a conversation's items into the request that the frontend takes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...protocol.request import Chat, Request, chat_message
from ..http.generate import REQUEST_ID_HEADER
from ..openai.custom_tools import arguments_of
from .body import ResponseBody, options_of
from .items import (
    AdditionalTools,
    Call,
    CallOutput,
    CustomToolCall,
    FunctionToolCall,
    InputImage,
    Item,
    Message,
    Part,
    Reasoning,
    Refusal,
)
from .tools import OfferedTool, model_name, offered_tools


class Placed(NamedTuple):
    """An item, and what errors call it."""

    item: Item
    path: str


def tools_of(body: ResponseBody, items: Sequence[Placed]) -> dict[str, OfferedTool]:
    added = {f"{path}.tools": item.tools for item, path in items if isinstance(item, AdditionalTools)}
    return offered_tools({"tools": body.tools} | added)


def request_of(
    body: ResponseBody, items: Sequence[Placed], tools: dict[str, OfferedTool], request_id: str
) -> Request:
    options, names = options_of(body)
    options.tools = [tool.in_chat_shape() for tool in tools.values()]
    names |= {f"tools[{index}]": tool.path for index, tool in enumerate(tools.values())}
    names["request_id"] = REQUEST_ID_HEADER
    messages = [chat_message("system", body.instructions)] if body.instructions else []
    for group in grouped(items):
        item, path = group[0]
        if _is_assistants(item):
            messages.append(_assistant_message([each.item for each in group]))
            continue
        if isinstance(item, Message):
            message, path = chat_message(item.role, _content(item.content)), f"{path}.content"
        else:
            assert isinstance(item, CallOutput)
            message = chat_message("tool", _content(item.output), tool_call_id=item.call_id)
            path = f"{path}.output"
        if isinstance(message["content"], list):  # it has images, whose errors name their parts
            own = f"messages[{len(messages)}].content"
            names |= {f"{own}[{at}]": f"{path}[{at}]" for at in range(len(message["content"]))}
        messages.append(message)
    return Request(Chat(messages), options, request_id, field_names=names, clamps_max_tokens=True)


def grouped(items: Iterable[Placed]) -> Iterator[list[Placed]]:
    """The items of each chat message.

    All that the model wrote in one turn is one message, so that the template renders it as it was generated,
    and the next prompt finds it in the prefix cache.
    """
    turn: list[Placed] = []
    has_text = has_calls = False
    for placed in items:
        item = placed.item
        if isinstance(item, AdditionalTools):
            continue
        # Text without a call ends a turn, unless a call comes next.
        if turn and (not _is_assistants(item) or (has_text and not has_calls and not isinstance(item, Call))):
            yield turn
            turn, has_text, has_calls = [], False, False
        if _is_assistants(item):
            turn.append(placed)
            has_text, has_calls = has_text or isinstance(item, Message), has_calls or isinstance(item, Call)
        else:
            yield [placed]
    if turn:
        yield turn


def _is_assistants(item: Item) -> bool:
    return isinstance(item, Reasoning | Call) or (isinstance(item, Message) and item.role == "assistant")


def _assistant_message(items: list[Item]) -> dict[str, Any]:
    parts = [part for item in items if isinstance(item, Message) for part in _content(item.content)]
    has_images = any(part["type"] == "image" for part in parts)
    return chat_message(
        "assistant",
        parts if has_images else "".join(part["text"] for part in parts),
        reasoning_content="".join(item.thought for item in items if isinstance(item, Reasoning)),
        tool_calls=[
            _tool_call(item) for item in items if isinstance(item, FunctionToolCall | CustomToolCall)
        ],
    )


def _tool_call(call: FunctionToolCall | CustomToolCall) -> dict[str, Any]:
    arguments = arguments_of(call.input) if isinstance(call, CustomToolCall) else call.arguments
    function = {"name": model_name(call.name, call.namespace), "arguments": arguments}
    return {"function": function, "id": call.call_id, "type": "function"}


def _content(content: str | list[Part]) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [
        {"type": "image", "image": part.image_url} | ({"detail": "low"} if part.detail == "low" else {})
        if isinstance(part, InputImage)
        else {"type": "text", "text": part.refusal if isinstance(part, Refusal) else part.text}
        for part in content
    ]

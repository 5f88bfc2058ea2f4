"""The items of a conversation, as clients send them and as they are stored."""

import base64
from contextlib import suppress
from typing import Any, Literal

import msgspec

from .tagged import Tagged
from .tools import Tool

_PACKED = "kvbaton1:"  # starts an `encrypted_content` of ours, and is its format's version


class InputText(Tagged, tag="input_text"):
    text: str


class TextLogprob(msgspec.Struct):  # without fields, so that those of a stored output are not parsed
    """It has no effect."""


class OutputText(Tagged, tag="output_text"):
    text: str
    annotations: list[Any] = msgspec.field(default_factory=list)
    logprobs: list[TextLogprob] = msgspec.field(default_factory=list)

    def __post_init__(self) -> None:
        self.annotations, self.logprobs = [], []  # no prompt has them, so they are not kept


class Refusal(Tagged, tag="refusal"):
    refusal: str


class InputImage(Tagged, tag="input_image"):
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class SummaryText(Tagged, tag="summary_text"):
    text: str


class ReasoningText(msgspec.Struct):
    text: str
    type: str = "reasoning_text"


Part = InputText | OutputText | Refusal | InputImage


class _Item(Tagged, kw_only=True):
    id: str = ""
    status: str = "completed"


class Message(_Item, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]

    def __post_init__(self) -> None:
        if isinstance(self.content, str):
            self.content = [(OutputText if self.role == "assistant" else InputText)(text=self.content)]


class Reasoning(_Item, tag="reasoning"):
    summary: list[SummaryText] = msgspec.field(default_factory=list)
    content: list[ReasoningText] = msgspec.field(default_factory=list)
    encrypted_content: str | None = None

    @property
    def thought(self) -> str:
        """Clients send back different parts of the item. Each holds the whole thought."""
        if (self.encrypted_content or "").startswith(_PACKED):
            with suppress(ValueError):
                return base64.b64decode(str(self.encrypted_content)[len(_PACKED) :], validate=True).decode()
        return "\n\n".join(part.text for part in self.content or self.summary)


class Call(_Item, kw_only=True):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionToolCall(Call, tag="function_call"):
    arguments: str = "{}"


class CustomToolCall(Call, tag="custom_tool_call"):
    input: str


class CallOutput(_Item, kw_only=True):
    call_id: str
    output: str | list[Part]


class FunctionCallOutput(CallOutput, tag="function_call_output"):
    pass


class CustomToolCallOutput(CallOutput, tag="custom_tool_call_output"):
    pass


class AdditionalTools(_Item, tag="additional_tools"):
    tools: list[Tool]
    role: str = "developer"


class Reference(Tagged, tag="item_reference"):
    id: str


class HostedCall(Tagged):
    """A call that another provider ran. What it found is in the items after it."""


class WebSearchCall(HostedCall, tag="web_search_call"):
    pass


class ToolSearchCall(HostedCall, tag="tool_search_call"):
    pass


Item = (
    Message
    | Reasoning
    | FunctionToolCall
    | CustomToolCall
    | FunctionCallOutput
    | CustomToolCallOutput
    | AdditionalTools
)
GivenItem = Item | Reference | WebSearchCall | ToolSearchCall


def pack_thought(thought: str) -> str:
    """For `encrypted_content`. The caller gets the thought in plain text too, so there is nothing to hide."""
    return _PACKED + base64.b64encode(thought.encode()).decode()


def with_type(fields: Any) -> Any:
    """A message or a reference may come without its `type`."""
    if not isinstance(fields, dict) or fields.get("type") is not None:
        return fields
    return fields | {"type": "item_reference" if fields.keys() - {"type"} == {"id"} else "message"}

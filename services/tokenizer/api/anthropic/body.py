"""The body of a Messages request. Docstrings here appear in /openapi.json."""

from typing import Any, Literal

import msgspec

from kvbaton.sampling_params import SamplingOptions

from ...protocol.request import Options
from ..http.json_body import Neutral

Effort = Literal["low", "medium", "high", "xhigh", "max"]


class _Typed(msgspec.Struct, tag_field="type", kw_only=True):
    pass


class _Block(_Typed, kw_only=True):
    cache_control: dict[str, Any] | None = None  # every prefix is cached, marked or not


class TextBlock(_Block, tag="text"):
    """Text."""

    text: str


class Base64Source(_Typed, tag="base64"):
    """An image's bytes. They decide its format, whatever `media_type` says."""

    data: str
    media_type: str = ""


class UrlSource(_Typed, tag="url"):
    """An image's address, on one of the server's --image-hosts."""

    url: str


class ImageBlock(_Block, tag="image"):
    """An image."""

    source: Base64Source | UrlSource


class TextSource(_Typed, tag="text"):
    """A document as plain text."""

    data: str
    media_type: str = ""


class ContentSource(_Typed, tag="content"):
    """A document as blocks."""

    content: str | list[TextBlock | ImageBlock]


class DocumentBlock(_Block, tag="document"):
    """A document, but not a PDF."""

    source: TextSource | ContentSource
    title: str = ""
    context: str = ""


class SearchResultBlock(_Block, tag="search_result"):
    """A result of the client's own search."""

    content: list[TextBlock]
    source: str = ""
    title: str = ""


class ToolReferenceBlock(_Block, tag="tool_reference"):
    """Loads a tool that has `defer_loading`."""

    tool_name: str


Content = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ToolResultBlock(_Block, tag="tool_result"):
    """What a tool returned."""

    tool_use_id: str
    content: str | list[Content] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class ToolUseBlock(_Block, tag="tool_use"):
    """A call that the model made."""

    id: str
    name: str
    input: dict[str, Any] = {}


class ThinkingBlock(_Block, tag="thinking"):
    """The model's reasoning."""

    thinking: str = ""
    signature: str = ""


class RedactedThinkingBlock(_Block, tag="redacted_thinking"):
    """Reasoning that only the server which wrote it can read."""

    data: str = ""


class MessagesTool(msgspec.Struct, kw_only=True):
    """A tool that the client runs. Any other `type` is one that Anthropic defines."""

    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False
    cache_control: dict[str, Any] | None = None


class ToolName(_Typed, tag="tool_reference"):
    """A tool that the request has declared."""

    name: str


class ToolDefinition(_Typed, tag="tool_definition"):
    """A new tool."""

    definition: MessagesTool


class ToolAdditionBlock(_Block, tag="tool_addition"):
    """Offers a tool."""

    tool: ToolName | ToolDefinition


class ToolRemovalBlock(_Block, tag="tool_removal"):
    """Withdraws a tool."""

    tool: ToolName


class UserTurn(msgspec.Struct, tag_field="role", tag="user"):
    """What the user said, and what tools returned."""

    content: str | list[Content | ToolResultBlock]


class AssistantTurn(msgspec.Struct, tag_field="role", tag="assistant"):
    """An earlier response. As the last message, the start of this one."""

    content: str | list[TextBlock | ToolUseBlock | ThinkingBlock | RedactedThinkingBlock]


class SystemTurn(msgspec.Struct, tag_field="role", tag="system"):
    """Instructions in the middle of a conversation."""

    content: str | list[TextBlock | ToolAdditionBlock | ToolRemovalBlock] = ""
    clear_at: Literal["next_user_message", "never"] = "never"


Turn = UserTurn | AssistantTurn | SystemTurn


class MessagesToolChoice(msgspec.Struct):
    """Whether the model must call a tool. `name` goes with the type `tool`."""

    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(msgspec.Struct):
    """Whether the model reasons first, for how many tokens, and whether the response shows it."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: str = "summarized"  # only "omitted" differs, since no summary is made


class OutputFormat(_Typed, tag="json_schema"):
    """The JSON Schema that the text must follow."""

    schema: dict[str, Any]


class OutputConfig(msgspec.Struct):
    """How hard the model thinks, and the form of its text."""

    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensBody(SamplingOptions, kw_only=True):
    """A Messages request, which needs no `max_tokens`."""

    messages: list[Turn]
    model: str = ""
    max_tokens: int | None = None
    system: str | list[TextBlock] = ""
    tools: list[MessagesTool] = msgspec.field(default_factory=list)
    tool_choice: MessagesToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # where `output_config.format` was while in beta
    stop_sequences: list[str] = msgspec.field(default_factory=list)
    stream: bool = False
    # Our own options, beside those for sampling.
    priority: int = 0
    cache_salt: str = ""
    data_parallel_rank: int | None = None
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    # These have no effect.
    metadata: dict[str, Any] | None = None
    cache_control: dict[str, Any] | None = None


class MessagesBody(CountTokensBody, kw_only=True):
    """A request in the form of Anthropic's Messages API."""

    max_tokens: int


UNSUPPORTED: Neutral = {
    "mcp_servers": [[]],
    "container": [],
    "compaction": [],
    "thread": [],
} | {  # the options of our other APIs that this one lacks
    name: [getattr(Options(), name)]
    for name in Options.__struct_fields__
    if name not in MessagesBody.__struct_fields__
}

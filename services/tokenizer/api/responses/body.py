"""The body of POST /v1/responses, and its options as the frontend takes them."""

from typing import Any, Literal

import msgspec

from kvbaton.errors import brief

from ...inputs.tools import TOOLS
from ...protocol import limits
from ...protocol.request import Options, invalid
from ..http import json_body
from ..http.json_body import Instead, Neutral
from ..openai.peer_fields import PEER_FIELDS
from .items import GivenItem, with_type
from .tagged import Tagged
from .tools import Tool, chat_tool_choice

_ITEMS = 2 * limits.MESSAGES  # several may make one message
_METADATA_KEYS, _KEY_CHARACTERS, _VALUE_CHARACTERS = 16, 64, 512  # as OpenAI has them
_UNSUPPORTED: Neutral = {
    **PEER_FIELDS,
    "structured_outputs": Instead("text.format, regex or ebnf"),
    "conversation": Instead("previous_response_id"),
    "prompt": Instead("instructions"),
    "messages": Instead("input"),
    "response_format": Instead("text.format"),
    "context_management": Instead("truncation", [[]]),
    "moderation": [],
    "input.content.file_id": Instead("image_url"),
    "input.output.file_id": Instead("image_url"),
}
# Options whose results have no place in a response.
_OTHER_APIS_OPTIONS = ("n", "session_id", "prompt_logprobs_from", "hidden_states_from")


class TextFormat(Tagged, tag="text"):
    pass


class JsonObjectFormat(Tagged, tag="json_object"):
    pass


class JsonSchemaFormat(Tagged, tag="json_schema"):
    schema: dict[str, Any]
    name: str = ""
    description: str | None = None
    strict: bool = False


class TextOptions(msgspec.Struct):
    format: TextFormat | JsonObjectFormat | JsonSchemaFormat = msgspec.field(default_factory=TextFormat)


class ReasoningOptions(msgspec.Struct):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None

    def __post_init__(self) -> None:
        if self.summary == "none":
            self.summary = None


class ResponseBody(Options, kw_only=True):
    """OpenAI's fields, beside our own options."""

    input: str | list[GivenItem] = msgspec.field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: list[Tool] = msgspec.field(default_factory=list)  # type: ignore[assignment]
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    max_output_tokens: int | None = None
    top_logprobs: int = 0
    include: list[str] = msgspec.field(default_factory=list)
    stream: bool = False
    store: bool = True
    background: bool = False
    # The caller's own labels, which come back in the response.
    metadata: dict[str, str] = msgspec.field(default_factory=dict)
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None


def parse_body(data: bytes) -> ResponseBody:
    fields = json_body.parse(data)
    for name, most in (("input", _ITEMS), ("tools", TOOLS)):  # before any work for each of them
        if isinstance(fields.get(name), list) and len(fields[name]) > most:
            raise invalid(name, f"has {len(fields[name])} items; the limit is {most}")
    if isinstance(fields.get("input"), list):
        fields["input"] = [with_type(item) for item in fields["input"]]
    body = json_body.convert(fields, ResponseBody, _UNSUPPORTED)
    usual = Options()
    for name in _OTHER_APIS_OPTIONS:
        if getattr(body, name) != getattr(usual, name):
            raise invalid(name, "is not supported by the Responses API; /v1/chat/completions takes it")
    if body.background and not body.store:
        raise invalid("background", "needs store to be true")
    _check_metadata(body.metadata)
    return body


def options_of(body: ResponseBody) -> tuple[Options, dict[str, str]]:
    """All options but the tools, and the names that the caller knows them by."""
    options = Options(**{name: getattr(body, name) for name in Options.__struct_fields__ if name != "tools"})
    names = {"prompt": "input"}

    def set_option(option: str, name: str, value: Any) -> None:
        if value is not None:
            if getattr(options, option) not in (None, value):
                raise invalid(name, f"and {option} differ; send one of them")
            setattr(options, option, value)
            names[option] = name

    options.tool_choice = chat_tool_choice(body.tool_choice)
    set_option("max_tokens", "max_output_tokens", body.max_output_tokens)
    set_option("reasoning_effort", "reasoning.effort", body.reasoning.effort)
    if body.top_logprobs or "message.output_text.logprobs" in body.include:
        set_option("logprobs", "top_logprobs", body.top_logprobs)
    form = body.text.format
    if body.constraint and not isinstance(form, TextFormat):
        raise invalid("text.format", f"cannot go with {body.constraint}")
    if isinstance(form, JsonObjectFormat):
        set_option("json_schema", "text.format", {"type": "object"})
    elif isinstance(form, JsonSchemaFormat):
        set_option("json_schema", "text.format.schema", form.schema)
        options.strict_schema |= form.strict
    return options, names


def _check_metadata(metadata: dict[str, str]) -> None:
    if len(metadata) > _METADATA_KEYS:
        raise invalid("metadata", f"has {len(metadata)} keys; the limit is {_METADATA_KEYS}")
    for key, value in metadata.items():
        if len(key) > _KEY_CHARACTERS or len(value) > _VALUE_CHARACTERS:
            limit = f"{_KEY_CHARACTERS} characters for a key and {_VALUE_CHARACTERS} for a value"
            raise invalid("metadata", f"is too long at {brief(key)}; the limit is {limit}")

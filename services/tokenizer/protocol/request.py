"""A request as an API hands it to the frontend: typed, but not yet validated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc
import msgspec

from kvbaton import sampling_params
from kvbaton.errors import InvalidOption, RequestError
from kvbaton.sampling_params import SamplingOptions
from kvbaton.v1.inference_pb2 import TokenizeRequest

MEDIA_PARTS = ("image", "audio")  # each has its data in a field of the same name


def invalid(name: str, problem: str) -> RequestError:
    return RequestError(grpc.StatusCode.INVALID_ARGUMENT, f"{name} {problem}", field=name)


def check_token_ids(token_ids: Sequence[int], vocab_size: int, name: str) -> None:
    try:
        sampling_params.check_token_ids(token_ids, vocab_size, name)
    except InvalidOption as error:
        raise invalid(name, error.problem) from None


class Options(SamplingOptions, kw_only=True):
    """All options of a request, named as in inference.proto and over HTTP. None asks for the default."""

    # How the prompt becomes tokens.
    model: str = ""
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    reasoning_effort: str | None = None
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)  # in OpenAI's shape
    # How it is continued.
    priority: int = 0
    cache_salt: str = ""
    data_parallel_rank: int | None = None
    max_tokens: int | None = None
    stop: str | list[str] = msgspec.field(default_factory=list)
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    logprob_token_ids: list[int] = msgspec.field(default_factory=list)
    prompt_logprobs_from: int | None = None
    logprob_text: bool | None = None
    hidden_states_from: int | None = None
    n: int = 1
    json_schema: dict[str, Any] | str | None = None  # a string is JSON text
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    strict_schema: bool = False  # refuse a `json_schema` that cannot be enforced whole
    tool_choice: str | dict[str, Any] | None = None  # in OpenAI's shape
    parallel_tool_calls: bool = True
    separate_reasoning: bool | None = None
    thinking_token_budget: int | None = None
    session_id: str = ""
    parent_turn: str = ""
    replace_turn: str = ""

    @property
    def stop_strings(self) -> list[str]:
        if isinstance(self.stop, str):
            return [self.stop] if self.stop else []
        return self.stop

    @property
    def constraint(self) -> str | None:
        """The option that gives a grammar."""
        names = ("json_schema", "regex", "ebnf", "structural_tag")
        return next((name for name in names if getattr(self, name) is not None), None)


# The options that a request to tokenize takes: the fields that it has in inference.proto.
PromptOptions: Any = msgspec.defstruct(
    "PromptOptions",
    [
        (each.name, each.type, getattr(Options(), each.name))
        for each in msgspec.structs.fields(Options)
        if each.name in TokenizeRequest.DESCRIPTOR.fields_by_name
    ],
    kw_only=True,
)


@dataclass(frozen=True, slots=True)
class Chat:
    """Messages as chat templates take them: role and content, and perhaps name, tool_calls, tool_call_id
    and reasoning_content. Content is a string, unless it has media: then it is a list of
    `{"type": "text", "text": str}` and `{"type": "image", "image": bytes or URL}`, perhaps with a `detail`.
    A clip is `{"type": "audio", "audio": bytes, URL or samples}`.
    """

    messages: list[dict[str, Any]]
    expand: Callable[[str], str] | None = None  # replaces the placeholders of media in the rendered chat
    opening: str = ""  # of the answer, in the model's own markup; never a caller's text

    def without_media_data(self) -> list[dict[str, Any]]:
        """The messages, with a placeholder for each image and clip."""
        return [
            message
            if isinstance(message["content"], str)
            else message | {"content": [_without_data(part) for part in message["content"]]}
            for message in self.messages
        ]


def _without_data(part: dict[str, Any]) -> dict[str, Any]:
    return {"type": part["type"]} if part["type"] in MEDIA_PARTS else part


def chat_message(role: str, content: str | list[dict[str, Any]], **optional: Any) -> dict[str, Any]:
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        content = "\n".join(part["text"] for part in content)
    return {"role": role, "content": content} | {name: value for name, value in optional.items() if value}


def chat_tool_call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass(frozen=True, slots=True)
class Embeddings:
    """A prompt that is given as embeddings."""

    data: bytes = field(repr=False)  # [positions, hidden] of float32


@dataclass(frozen=True, slots=True)
class Pooled:
    """A text to embed, or a pair of texts to score."""

    first: str | list[int]
    second: str | None
    truncate: bool


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt and its options."""

    prompt: str | Chat | list[int] | Embeddings | Pooled
    options: Options
    request_id: str = ""
    # So that errors name a field as the caller wrote it: the request's path in its batch, and the API's own names.
    path: str = ""
    field_names: Mapping[str, str] = field(default_factory=dict)
    repeats_prompt: bool = False  # each of its outputs has the prompt's text or tokens
    owns_id: bool = False  # no other live request may have its id
    clamps_max_tokens: bool = False  # a max_tokens above what fits is lowered, and is no error

    def name(self, option: str) -> str:
        return self.path + self.field_names.get(option, option)

    def invalid(self, option: str, problem: str) -> RequestError:
        return invalid(self.name(option), problem)

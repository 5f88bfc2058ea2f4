"""A request as both APIs hand it to the core: typed, but not yet checked."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc
import msgspec

from kvbaton.errors import RequestError

_short = reprlib.Repr()
_short.maxstring = 80
brief = _short.repr  # quotes a user's value in an error, whatever its size


def invalid(name: str, problem: str) -> RequestError:
    return RequestError(grpc.StatusCode.INVALID_ARGUMENT, f"{name} {problem}", field=name)


def check_token_ids(token_ids: Sequence[int], vocab_size: int, name: str) -> None:
    for token in (min(token_ids), max(token_ids)) if token_ids else ():
        if not 0 <= token < vocab_size:
            raise invalid(name, f"has the token id {brief(token)}; ids are from 0 to {vocab_size - 1}")


class PromptOptions(msgspec.Struct, kw_only=True):
    """How a prompt becomes tokens. Fields have the same names here, in inference.proto and over HTTP."""

    model: str = ""
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[dict[str, Any]] = []  # in OpenAI's shape


class Options(PromptOptions, kw_only=True):
    """How it is continued. None asks for the default."""

    priority: int = 0
    cache_salt: str = ""
    data_parallel_rank: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    logprob_token_ids: list[int] = []
    prompt_logprobs_from: int | None = None
    logprob_text: bool | None = None
    hidden_states_from: int | None = None
    n: int = 1
    logit_bias: dict[str, float] = {}  # JSON has only strings for keys
    logit_processor: str = ""
    logit_processor_params: dict[str, Any] = {}
    json_schema: dict[str, Any] | str | None = None  # a string is JSON text
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    tool_choice: str | dict[str, Any] | None = None  # in OpenAI's shape
    parallel_tool_calls: bool = True
    separate_reasoning: bool | None = None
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


@dataclass(frozen=True, slots=True)
class Chat:
    """Messages as chat templates take them: role and content, and perhaps name, tool_calls, tool_call_id
    and reasoning_content. Content is a string, unless it has images: then it is a list of
    `{"type": "text", "text": str}` and `{"type": "image", "image": bytes or URL}`.
    """

    messages: list[dict[str, Any]]
    expand: Callable[[str], str] | None = None  # gives each image of the rendered chat its tokens

    def shown(self) -> list[dict[str, Any]]:
        """The messages, with images only marked."""
        return [
            message
            if isinstance(message["content"], str)
            else message | {"content": [_without_image(part) for part in message["content"]]}
            for message in self.messages
        ]


def _without_image(part: dict[str, Any]) -> dict[str, Any]:
    return {"type": "image"} if part["type"] == "image" else part


def chat_message(role: str, content: str | list[dict[str, Any]], **optional: Any) -> dict[str, Any]:
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        content = "\n".join(part["text"] for part in content)
    return {"role": role, "content": content} | {name: value for name, value in optional.items() if value}


@dataclass(frozen=True, slots=True)
class Embeddings:
    data: bytes = field(repr=False)  # [positions, hidden] of float32


@dataclass(frozen=True, slots=True)
class Pooled:
    """A text to embed, or a pair of texts to score."""

    first: str | list[int]
    second: str | None
    truncate: bool


@dataclass(frozen=True, slots=True)
class Request:
    prompt: str | Chat | list[int] | Embeddings | Pooled
    options: Options
    request_id: str = ""
    # So that errors name a field as the caller wrote it: where the request is in its batch, and other names.
    path: str = ""
    spellings: Mapping[str, str] = field(default_factory=dict)
    repeats_prompt: bool = False  # each of its answers has the prompt's text or tokens

    def name(self, option: str) -> str:
        return self.path + self.spellings.get(option, option)

    def invalid(self, option: str, problem: str) -> RequestError:
        return invalid(self.name(option), problem)

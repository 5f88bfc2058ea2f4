"""The bodies of the OpenAI-compatible API, and the core's requests that they stand for."""

import base64
from dataclasses import dataclass
from typing import Any

import msgspec

from ...inputs import validation
from ...protocol.request import Embeddings, Options, PromptOptions, Request, brief, invalid
from ..http import json_body
from ..http.json_body import Neutral, convert
from .protocol_messages import chat

_UNSUPPORTED: Neutral = {
    "best_of": [1],
    "top_logprobs": [0],
    "prompt_logprobs": [],
    "echo": [False],
    "suffix": [""],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [[], ["text"]],
    "audio": [],
    "prediction": [],
    "reasoning_effort": [],
    "verbosity": [],
    "web_search_options": [],
    "store": [False],
    "service_tier": ["auto", "default"],
    "use_beam_search": [False],
    "length_penalty": [1, 1.0],
    "truncate_prompt_tokens": [],
}


class _StreamOptions(msgspec.Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _Body(Options, kw_only=True):
    logprobs: bool | int | None = None  # a number in completions, and a switch in chats
    stream: bool = False
    stream_options: dict[str, Any] = msgspec.field(default_factory=dict)
    return_token_ids: bool = False
    max_completion_tokens: int | None = None
    response_format: dict[str, Any] = msgspec.field(default_factory=dict)
    # The caller's own labels, which ask for nothing.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: dict[str, Any] | None = None


class _CompletionBody(_Body, kw_only=True):
    prompt: str | list[int | str | list[int]] | None = None
    prompt_embeddings: str | None = None  # in base64
    echo: bool = False


class _ChatBody(_Body, kw_only=True):
    messages: list[dict[str, Any]]
    top_logprobs: int = 0


class _SchemaFormat(msgspec.Struct):
    type: str
    json_schema: dict[str, Any]


class _NamedSchema(msgspec.Struct):
    schema: dict[str, Any]
    strict: bool = True  # output always follows the schema, which false allows too
    name: str = ""
    description: str = ""


class SessionBody(msgspec.Struct):
    ttl_seconds: float | None = None


class _TokenizeBody(PromptOptions):
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None


class DetokenizeBody(msgspec.Struct):
    tokens: list[int]
    model: str = ""
    skip_special_tokens: bool = False


@dataclass(frozen=True, slots=True)
class Order:
    """What to generate, and the shape in which the caller wants it."""

    id: str
    requests: list[Request]
    chat: bool
    stream: bool
    final_usage: bool
    running_usage: bool
    token_ids: bool
    echo: bool


def completion(data: bytes, request_id: str) -> Order:
    body = convert(json_body.parse(data), _CompletionBody, _UNSUPPORTED)
    if isinstance(body.logprobs, bool):
        body.logprobs = 0 if body.logprobs else None
    if body.prompt_logprobs_from is not None and not body.echo:
        raise invalid("prompt_logprobs_from", "needs echo to be true")
    if body.echo and body.logprobs is not None:
        body.prompt_logprobs_from = body.prompt_logprobs_from or 0
    if body.prompt_embeddings is None:
        if body.prompt is None:
            raise invalid("prompt", "is required")
        return _order(body, prompts_in(body.prompt, "prompt"), request_id)
    if body.prompt or body.echo:
        raise invalid("prompt_embeddings", f"cannot go with {'prompt' if body.prompt else 'echo'}")
    try:
        embeddings = Embeddings(base64.b64decode(body.prompt_embeddings, validate=True))
    except ValueError:
        raise invalid("prompt_embeddings", "is not valid base64") from None
    return _order(body, {"prompt_embeddings": embeddings}, request_id)


def prompts_in(value: Any, name: str) -> dict[str, str | list[int]]:
    """One prompt or a batch, keyed by the name of their field."""
    if isinstance(value, str) or set(map(type, value)) <= {int}:
        return {name: value}
    validation.check_batch_size(len(value), name)
    if any(type(item) is int for item in value):
        raise invalid(name, "must be a string, a list of token ids, or a list of either")
    return {f"{name}[{index}]": item for index, item in enumerate(value)}


def chat_completion(data: bytes, request_id: str) -> Order:
    body = convert(json_body.parse(data), _ChatBody, _UNSUPPORTED)
    if not isinstance(body.logprobs, bool | None):
        raise invalid("logprobs", "must be true or false in a chat; top_logprobs takes the number")
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    if body.prompt_logprobs_from is not None:
        raise invalid("prompt_logprobs_from", "applies only to /v1/completions")
    body.logprobs = body.top_logprobs if body.logprobs else None
    return _order(body, {"messages": chat(body.messages)}, request_id)


def tokenize(data: bytes) -> Request:
    body = convert(json_body.parse(data), _TokenizeBody, {"return_token_strs": [False]})
    options = Options(**{name: getattr(body, name) for name in PromptOptions.__struct_fields__})
    if body.messages is None and body.prompt is not None:
        return Request(body.prompt, options)
    if body.prompt is None and body.messages is not None:
        return Request(chat(body.messages), options, spellings={"prompt": "messages"})
    raise invalid("prompt", "or messages is required, and not both")


def session(data: bytes) -> SessionBody:
    return convert(json_body.parse(data) if data.strip() else {}, SessionBody, {})


def detokenize(data: bytes) -> DetokenizeBody:
    return convert(json_body.parse(data), DetokenizeBody, {})


def _order(body: _Body, prompts: dict[str, Any], request_id: str) -> Order:
    """`prompts` are keyed by the name of their field."""
    spellings = {"request_id": "X-Request-Id"}
    if isinstance(body, _ChatBody):
        spellings["logprobs"] = "top_logprobs"
    if body.max_completion_tokens is not None:
        if body.max_tokens not in (None, body.max_completion_tokens):
            raise invalid("max_completion_tokens", "and max_tokens differ; send one of them")
        body.max_tokens, spellings["max_tokens"] = body.max_completion_tokens, "max_completion_tokens"
    _constrain(body, spellings)
    usage = convert(body.stream_options, _StreamOptions, {"include_obfuscation": [False]}, "stream_options.")
    ids = [request_id] if len(prompts) == 1 else [f"{request_id}-{index}" for index in range(len(prompts))]
    echo = isinstance(body, _CompletionBody) and body.echo
    return Order(
        id=request_id,
        requests=[
            Request(prompt, body, each_id, "", spellings | {"prompt": name}, echo or body.return_token_ids)
            for each_id, (name, prompt) in zip(ids, prompts.items(), strict=True)
        ],
        chat=isinstance(body, _ChatBody),
        stream=body.stream,
        final_usage=usage.include_usage,
        running_usage=usage.continuous_usage_stats,
        token_ids=body.return_token_ids,
        echo=echo,
    )


def _constrain(body: _Body, spellings: dict[str, str]) -> None:
    """Turn response_format into the option that it stands for."""
    form = body.response_format
    kind = form.get("type", "text" if not form else None)
    if kind in ("text", "json_object") and (others := sorted(form.keys() - {"type"})):
        raise invalid(
            "response_format", f"of type {kind} takes no {brief(others[0])}; json_schema takes a schema"
        )
    if kind == "text":
        return
    if body.constraint:
        raise invalid("response_format", f"cannot go with {body.constraint}")
    if kind == "json_object":
        body.json_schema, spellings["json_schema"] = {"type": "object"}, "response_format"
    elif kind == "json_schema":
        named = convert(form, _SchemaFormat, {}, "response_format.").json_schema
        body.json_schema = convert(named, _NamedSchema, {}, "response_format.json_schema.").schema
        spellings["json_schema"] = "response_format.json_schema.schema"
    elif kind == "structural_tag":
        body.structural_tag = {name: value for name, value in form.items() if name != "type"}
        spellings["structural_tag"] = "response_format"
    else:
        problem = f"must be text, json_object, json_schema or structural_tag, not {brief(kind)}"
        raise invalid("response_format.type", problem)

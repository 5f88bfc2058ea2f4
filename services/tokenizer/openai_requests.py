"""The bodies of the OpenAI-compatible API, and the core's requests that they stand for."""

from dataclasses import dataclass
from typing import Any

import msgspec

from . import checks, json_body
from .json_body import Neutral, convert
from .request import Chat, Options, PromptOptions, Request, brief, invalid

_NOT_YET: Neutral = {
    "n": [1],
    "best_of": [1],
    "top_logprobs": [0],
    "prompt_logprobs": [],
    "echo": [False],
    "suffix": [""],
    "logit_bias": [{}],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [True, False],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "response_format": [{}, {"type": "text"}],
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
# Clients send an earlier answer back with the empty fields that it came with.
_NOT_YET_IN_MESSAGES: Neutral = {
    "tool_calls": [[]],
    "tool_call_id": [""],
    "function_call": [],
    "refusal": [""],
    "annotations": [[]],
    "audio": [],
    "reasoning_content": [""],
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
    # The caller's own labels, which ask for nothing.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: dict[str, Any] | None = None


class _CompletionBody(_Body, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool = False


class _ChatBody(_Body, kw_only=True):
    messages: list[dict[str, Any]]
    top_logprobs: int = 0


class _Message(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any]]
    name: str = ""


class _TextPart(msgspec.Struct):
    type: str
    text: str


class _TokenizeBody(PromptOptions, kw_only=True):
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
    body = convert(json_body.parse(data), _CompletionBody, _NOT_YET)
    if isinstance(body.logprobs, bool):
        body.logprobs = 0 if body.logprobs else None
    if body.prompt_logprobs_from is not None and not body.echo:
        raise invalid("prompt_logprobs_from", "needs echo to be true")
    if body.echo and body.logprobs is not None:
        body.prompt_logprobs_from = body.prompt_logprobs_from or 0
    prompt: Any = body.prompt
    if isinstance(prompt, str) or all(type(item) is int for item in prompt):
        return _order(body, {"prompt": prompt}, request_id)
    checks.check_batch_size(len(prompt), "prompt")
    if any(type(item) is int for item in prompt):
        raise invalid("prompt", "must be a string, a list of token ids, or a list of either")
    return _order(body, {f"prompt[{index}]": item for index, item in enumerate(prompt)}, request_id)


def chat_completion(data: bytes, request_id: str) -> Order:
    body = convert(json_body.parse(data), _ChatBody, _NOT_YET)
    if not isinstance(body.logprobs, bool | None):
        raise invalid("logprobs", "must be true or false in a chat; top_logprobs takes the number")
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    if body.prompt_logprobs_from is not None:
        raise invalid("prompt_logprobs_from", "applies only to /v1/completions")
    body.logprobs = body.top_logprobs if body.logprobs else None
    return _order(body, {"messages": _chat(body.messages)}, request_id)


def tokenize(data: bytes) -> Request:
    body = convert(json_body.parse(data), _TokenizeBody, {"tools": [[]], "return_token_strs": [False]})
    options = Options(**{name: getattr(body, name) for name in PromptOptions.__struct_fields__})
    if body.messages is None and body.prompt is not None:
        return Request(body.prompt, options)
    if body.prompt is None and body.messages is not None:
        return Request(_chat(body.messages), options, spellings={"prompt": "messages"})
    raise invalid("prompt", "or messages is required, and not both")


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
    usage = convert(body.stream_options, _StreamOptions, {"include_obfuscation": [False]}, "stream_options.")
    ids = [request_id] if len(prompts) == 1 else [f"{request_id}-{index}" for index in range(len(prompts))]
    return Order(
        id=request_id,
        requests=[
            Request(prompt, body, each_id, spellings=spellings | {"prompt": name})
            for each_id, (name, prompt) in zip(ids, prompts.items(), strict=True)
        ],
        chat=isinstance(body, _ChatBody),
        stream=body.stream,
        final_usage=usage.include_usage,
        running_usage=usage.continuous_usage_stats,
        token_ids=body.return_token_ids,
        echo=isinstance(body, _CompletionBody) and body.echo,
    )


def _chat(messages: list[dict[str, Any]]) -> Chat:
    checks.check_chat_length(len(messages), "messages")
    return Chat([_turn(fields, f"messages[{index}].") for index, fields in enumerate(messages)])


def _turn(fields: dict[str, Any], path: str) -> dict[str, str]:
    message = convert(fields, _Message, _NOT_YET_IN_MESSAGES, path)
    content = message.content
    if not isinstance(content, str):
        content = "\n".join(_text(part, f"{path}content[{index}].") for index, part in enumerate(content))
    return {"role": message.role, "content": content} | ({"name": message.name} if message.name else {})


def _text(part: dict[str, Any], path: str) -> str:
    if (kind := part.get("type")) != "text":
        raise invalid(f"{path}type", f"is {brief(kind)}, which is not supported; only 'text' is")
    return convert(part, _TextPart, {}, path).text

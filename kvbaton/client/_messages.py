"""Builds the API's messages from plain Python values. Chats and tools have the shapes of the OpenAI API."""

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from struct import pack
from typing import Any, TypedDict, Unpack

import grpc

from ..errors import RequestError
from ..v1.admin_pb2 import UpdateWeightsRequest
from ..v1.inference_pb2 import EmbedInput, EmbedRequest, GenerateRequest, TokenizeRequest

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Sequence[int] | Sequence[Sequence[float]]
Inputs = str | Sequence[str | Sequence[int]]


class PromptOptions(TypedDict, total=False):
    """The fields of TokenizeRequest, which inference.proto explains."""

    model: str
    add_special_tokens: bool
    add_generation_prompt: bool
    continue_final_message: bool
    reasoning_effort: str
    chat_template_kwargs: dict[str, Any]
    mm_processor_kwargs: dict[str, Any]
    tools: Sequence[Mapping[str, Any]]


class Options(PromptOptions, total=False):
    """The fields of GenerateRequest."""

    request_id: str
    priority: int
    cache_salt: str
    data_parallel_rank: int | None
    max_tokens: int | None
    min_tokens: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float
    presence_penalty: float
    seed: int | None
    skip_special_tokens: bool
    include_stop_str_in_output: bool
    logprobs: int | None
    logprob_token_ids: Sequence[int]
    prompt_logprobs_from: int | None
    logprob_text: bool
    hidden_states_from: int | None
    n: int
    logit_bias: Mapping[int, float]
    allowed_token_ids: Sequence[int] | None
    bad_words: str | Sequence[str]
    logit_processor: str
    logit_processor_params: dict[str, Any]
    json_schema: Mapping[str, Any] | str
    regex: str
    ebnf: str
    structural_tag: Mapping[str, Any] | str
    tool_choice: str
    tool_name: str
    parallel_tool_calls: bool
    separate_reasoning: bool
    thinking_token_budget: int
    strict_schema: bool
    session_id: str
    parent_turn: str
    replace_turn: str


class EmbedOptions(TypedDict, total=False):
    """The fields of EmbedRequest."""

    model: str
    dimensions: int | None
    truncate: bool
    prompt_name: str
    priority: int
    cache_salt: str


class RerankOptions(TypedDict, total=False):
    """The fields of RerankRequest."""

    model: str
    top_n: int | None
    truncate: bool
    priority: int


def request(prompt: Prompt, **options: Unpack[Options]) -> GenerateRequest:
    """One item of a batch. The prompt is text, chat messages, token ids, or an embedding for each position."""
    return GenerateRequest(**_fields(prompt, options))


def tokenize_request(prompt: str | Messages, options: PromptOptions) -> TokenizeRequest:
    return TokenizeRequest(**_fields(prompt, options))


def embed_request(inputs: Inputs, options: EmbedOptions) -> EmbedRequest:
    items = [inputs] if isinstance(inputs, str) else inputs
    return EmbedRequest(
        inputs=[
            EmbedInput(text=item) if isinstance(item, str) else EmbedInput(token_ids=item) for item in items
        ],
        **options,
    )


def with_last(messages: Iterable[UpdateWeightsRequest]) -> Iterable[UpdateWeightsRequest]:
    """Mark the last message, once it is known that there is no other and no error."""
    held = None
    for message in messages:
        if held is not None:
            yield held
        held = message
    if held is not None:
        held.last = True
        yield held


def _fields(prompt: Prompt, options: Mapping[str, Any]) -> dict[str, Any]:
    fields = dict(options)
    for name in ("stop", "bad_words"):
        if isinstance(fields.get(name), str):
            fields[name] = [fields[name]]  # protobuf would take each character for an item
    if (allowed := fields.get("allowed_token_ids")) is not None and not len(allowed):
        # On the wire an empty list is the same as none, which would allow every token.
        message = "allowed_token_ids must not be empty; leave it out to allow every token"
        raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, message, field="allowed_token_ids")
    for name in fields.keys() & {"json_schema", "structural_tag"}:
        fields[name] = fields[name] if fields[name] is None else _as_json(fields[name])
    if fields.get("logit_bias"):
        fields["logit_bias"] = {int(token): bias for token, bias in fields["logit_bias"].items()}
    if fields.get("tools"):
        fields["tools"] = [_tool(tool.get("function", tool)) for tool in fields["tools"]]
    if isinstance(prompt, str):
        return {"text": prompt, **fields}
    items: list[Any] = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
    if items and isinstance(items[0], Mapping):
        return {"messages": [_message(item) for item in items], **fields}
    if items and isinstance(items[0], Iterable):
        numbers = list(chain.from_iterable(items))
        return {"prompt_embeddings": pack(f"<{len(numbers)}f", *numbers), **fields}
    return {"token_ids": [operator.index(item) for item in items], **fields}


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _tool(function: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _as_json(value) if name == "parameters" else value for name, value in function.items()}


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    fields = dict(message)
    if not isinstance(fields.get("content"), str | None):
        fields["parts"] = [_part(part) for part in fields.pop("content")]
    if fields.get("tool_calls"):
        fields["tool_calls"] = [
            _call(call) if isinstance(call, Mapping) else call for call in fields["tool_calls"]
        ]
    return fields


def _call(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    return {
        "id": call.get("id"),
        "name": function["name"],
        "arguments": _as_json(function.get("arguments", {})),
    }


def _part(part: Mapping[str, Any]) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": text}:
            return {"text": text}
        case {"type": "image", "image": bytes(data)}:
            return {"image": data}
        case {"type": "image_url", "image_url": {"url": url}} | {"type": "image_url", "image_url": str(url)}:
            return {"image_url": url}
        case {"type": "audio", "audio": bytes(data)}:
            return {"audio": data}
    message = (
        f"a part of type {part.get('type')!r} cannot be sent; "
        "these can: `text`, `image` and `audio` (as bytes), and `image_url`"
    )
    raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, message, field="messages")

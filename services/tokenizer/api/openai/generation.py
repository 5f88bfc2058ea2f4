"""What completions and chat completions share: most of the body, and all of a response but a choice's content."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import msgspec

from kvbaton.errors import brief

from ...model_info import ModelInfo
from ...outputs.delta import Delta, SequenceState
from ...protocol.logprobs import hidden_state_of
from ...protocol.request import Options, Request, invalid
from ..http.encoding import event, event_parts
from ..http.generate import REQUEST_ID_HEADER
from ..http.json_body import Neutral, convert

_DONE = b"data: [DONE]\n\n"
UNSUPPORTED: Neutral = {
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


class GenerationBody(Options, kw_only=True):
    """The fields that both endpoints take."""

    logprobs: bool | int | None = None  # a number in completions, and a switch in chats
    stream: bool = False
    stream_options: dict[str, Any] = msgspec.field(default_factory=dict)
    return_token_ids: bool = False
    max_completion_tokens: int | None = None
    response_format: dict[str, Any] = msgspec.field(default_factory=dict)
    # The caller's own labels, which have no effect.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: dict[str, Any] | None = None


class _SchemaFormat(msgspec.Struct):
    type: str
    json_schema: dict[str, Any]


class _NamedSchema(msgspec.Struct):
    schema: dict[str, Any]
    strict: bool = True  # output always follows the schema, which false allows too
    name: str = ""
    description: str = ""


class OpenAIGeneration(ABC):
    """A `Generation` whose response is a list of choices."""

    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        model: ModelInfo,
        body: GenerationBody,
        prompts: dict[str, Any],
        request_id: str,
        *,
        field_names: dict[str, str],
        repeats_prompt: bool = False,
    ) -> None:
        """`prompts` are keyed by the name of their field. `field_names` is as in `Request`."""
        field_names = field_names | {"request_id": REQUEST_ID_HEADER}
        if body.max_completion_tokens is not None:
            if body.max_tokens not in (None, body.max_completion_tokens):
                raise invalid("max_completion_tokens", "and max_tokens differ; send one of them")
            body.max_tokens, field_names["max_tokens"] = body.max_completion_tokens, "max_completion_tokens"
        _apply_response_format(body, field_names)
        neutral = {"include_obfuscation": [False]}
        self._stream_options = convert(body.stream_options, _StreamOptions, neutral, "stream_options.")
        ids = [request_id] if len(prompts) == 1 else [f"{request_id}-{at}" for at in range(len(prompts))]
        repeats_prompt = repeats_prompt or body.return_token_ids
        self.requests = [
            Request(prompt, body, each_id, "", field_names | {"prompt": name}, repeats_prompt)
            for each_id, (name, prompt) in zip(ids, prompts.items(), strict=True)
        ]
        self.stream = body.stream
        self._token_ids = body.return_token_ids or not model.vocabulary.has_text
        self._head = {
            "id": request_id,
            "object": self.chunk_object if body.stream else self.response_object,
            "created": int(time.time()),
            "model": body.model or model.name,
        }

    @abstractmethod
    def content(self, delta: Delta) -> dict[str, Any]:
        """The fields of a choice that hold its text and its logprobs."""

    def response(self, outputs: list[Delta]) -> dict[str, Any]:
        return self._head | {
            "choices": (self._choice(output) for output in outputs),
            "usage": _total_usage([output.sequence for output in outputs]),
            "weight_version": outputs[-1].sequence.weight_version,
        }

    def events(self, delta: Delta) -> Iterable[bytes]:
        chunk = self._head | {
            "choices": [self._choice(delta)],
            "weight_version": delta.sequence.weight_version,
        }
        if self._stream_options.continuous_usage_stats:
            chunk["usage"] = _usage([delta.sequence], delta.completion_tokens)
        elif self._stream_options.include_usage:
            chunk["usage"] = None
        return event_parts(chunk)

    def last_events(self, sequences: list[SequenceState]) -> bytes:
        if not self._stream_options.include_usage:
            return _DONE
        return event(self._head | {"choices": [], "usage": _total_usage(sequences)}) + _DONE

    def _choice(self, delta: Delta) -> dict[str, Any]:
        sequence = delta.sequence
        choice = {
            "index": sequence.index * sequence.request.options.n + sequence.sample,
            **self.content(delta),
            "finish_reason": delta.finish_reason,
        }
        if delta.finish_reason:
            choice["seed"], choice["weight_version"] = sequence.seed, sequence.weight_version
            if sequence.turn_id:
                choice["turn_id"] = sequence.turn_id
        if delta.hidden_states:
            choice["hidden_states"] = (hidden_state_of(each).tolist() for each in delta.hidden_states)
        if self._token_ids:
            choice["token_ids"] = list(delta.token_ids)
            if delta.is_first:
                choice["prompt_token_ids"] = sequence.prompt
        return choice


def _total_usage(sequences: list[SequenceState]) -> dict[str, Any]:
    return _usage(sequences, sum(each.completion_tokens for each in sequences))


def _usage(sequences: list[SequenceState], completion_tokens: int) -> dict[str, Any]:
    """The samples of one request count its prompt once."""
    prompt_tokens = cached_tokens = retractions = 0
    index = None
    for sequence in sequences:
        if index != (index := sequence.index):
            prompt_tokens += len(sequence.prompt)
            cached_tokens += sequence.cached_tokens
        retractions += sequence.retractions
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "retractions": retractions,
    }


def _apply_response_format(body: GenerationBody, field_names: dict[str, str]) -> None:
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
        body.json_schema, field_names["json_schema"] = {"type": "object"}, "response_format"
    elif kind == "json_schema":
        named = convert(form, _SchemaFormat, {}, "response_format.").json_schema
        body.json_schema = convert(named, _NamedSchema, {}, "response_format.json_schema.").schema
        field_names["json_schema"] = "response_format.json_schema.schema"
    elif kind == "structural_tag":
        body.structural_tag = {name: value for name, value in form.items() if name != "type"}
        field_names["structural_tag"] = "response_format"
    else:
        problem = f"must be text, json_object, json_schema or structural_tag, not {brief(kind)}"
        raise invalid("response_format.type", problem)

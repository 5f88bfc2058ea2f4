"""What completions and chat completions share: most of the body, and all of a response but a choice's content."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import msgspec

from ...model_info import ModelInfo
from ...outputs.delta import Delta, SequenceState
from ...protocol.logprobs import hidden_state_of
from ...protocol.request import Request, invalid
from ...protocol.resume import CallIdentity
from ..http.encoding import event, event_parts
from ..http.generate import REQUEST_ID_HEADER
from ..http.json_body import Instead, Neutral
from .constraints import UNSUPPORTED_CONSTRAINTS, ConstraintFields, apply_constraint
from .peer_fields import PEER_FIELDS

_DONE = b"data: [DONE]\n\n"
# OpenAI's fields that change the result. Those that do not, such as `store` and `service_tier`, are ignored.
UNSUPPORTED: Neutral = {
    "best_of": [1],
    "top_logprobs": [0],
    "echo": [False],
    "suffix": [""],
    "functions": Instead("tools", [[]]),
    "function_call": Instead("tool_choice", ["none", "auto"]),
    "modalities": [[], ["text"]],
    "audio": [],
    "moderation": [],
    "web_search_options": [],
    **PEER_FIELDS,
    **UNSUPPORTED_CONSTRAINTS,
}


class StreamOptions(msgspec.Struct):
    """Where a stream reports usage: in a last chunk, and in every chunk."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(ConstraintFields, kw_only=True):
    """The fields that both endpoints take."""

    logprobs: bool | int | None = None  # a number in completions, and a switch in chats
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    max_completion_tokens: int | None = None
    # The caller's own labels, which have no effect.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: dict[str, Any] | None = None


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
        identity: CallIdentity,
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
        apply_constraint(body, field_names)
        self._stream_options = body.stream_options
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
            "created": int(identity.started),
            "model": body.model or model.name,
        }

    @abstractmethod
    def content(self, delta: Delta, *, first: bool) -> dict[str, Any]:
        """The fields of a choice that hold its text and its logprobs."""

    def response(self, outputs: list[Delta]) -> dict[str, Any]:
        return self._head | {
            "choices": (self._choice(output, first=True) for output in outputs),
            "usage": _total_usage([output.sequence for output in outputs]),
            "weight_version": outputs[-1].sequence.weight_version,
        }

    def events(self, delta: Delta) -> Iterable[bytes]:
        return self.chunk(delta, first=delta.is_first)

    def chunk(self, delta: Delta, *, first: bool) -> Iterable[bytes]:
        chunk = self._head | {
            "choices": [self._choice(delta, first=first)],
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

    def _choice(self, delta: Delta, *, first: bool) -> dict[str, Any]:
        sequence = delta.sequence
        choice = {
            "index": sequence.index * sequence.request.options.n + sequence.sample,
            **self.content(delta, first=first),
            "finish_reason": delta.finish_reason,
        }
        if delta.finish_reason:
            choice["stop_reason"] = _stop_reason(delta)
            choice["seed"], choice["weight_version"] = sequence.seed, sequence.weight_version
            if sequence.turn_id:
                choice["turn_id"] = sequence.turn_id
        if delta.hidden_states:
            choice["hidden_states"] = (hidden_state_of(each).tolist() for each in delta.hidden_states)
        if self._token_ids:
            choice["token_ids"] = list(delta.token_ids)
            if first:
                choice["prompt_token_ids"] = sequence.prompt
        return choice


def _total_usage(sequences: list[SequenceState]) -> dict[str, Any]:
    return _usage(sequences, sum(each.completion_tokens for each in sequences))


def _usage(sequences: list[SequenceState], completion_tokens: int) -> dict[str, Any]:
    """The samples of one request count its prompt once."""
    prompt_tokens = cached_tokens = reasoning_tokens = retractions = 0
    index = None
    for sequence in sequences:
        if index != (index := sequence.index):
            prompt_tokens += len(sequence.prompt)
            cached_tokens += sequence.cached_tokens
        reasoning_tokens += sequence.reasoning_tokens
        retractions += sequence.retractions
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": min(reasoning_tokens, completion_tokens)},
        "retractions": retractions,
    }


def _stop_reason(last: Delta) -> str | int | None:
    """As in vLLM: the caller's stop string or stop token that ended the output."""
    if last.sequence.stop_string or last.finish_reason in ("length", "abort") or not last.token_ids:
        return last.sequence.stop_string or None
    token = last.token_ids[-1]
    return token if token in last.sequence.request.options.stop_token_ids else None

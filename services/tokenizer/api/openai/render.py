"""Answers and errors in the shapes of the OpenAI API."""

import time
from collections.abc import Iterable
from typing import Any

import grpc

from kvbaton.errors import RequestError

from ...admission.uploads import UploadStalled
from ...model_info import ModelInfo
from ...outputs.delta import Delta
from ...outputs.logprobs import LogprobFormatter
from ...outputs.processor import OutputProcessor
from ...parsing.message import ToolCallDelta
from ...protocol.logprobs import state_of
from ..http.exchange import event
from .logprobs import CompletionLogprobs, chat_logprobs
from .protocol import Order

DONE = b"data: [DONE]\n\n"
_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.FAILED_PRECONDITION: 409,
    grpc.StatusCode.ABORTED: 409,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.ALREADY_EXISTS: 409,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def status_of(error: RequestError) -> int:
    if isinstance(error, UploadStalled):
        return 408
    return _STATUSES.get(error.code, 500)


def error_body(error: RequestError) -> dict[str, Any]:
    status = status_of(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = "model_not_found" if status == 404 and error.field == "model" else error.code.name.lower()
    return {"error": {"message": error.message, "type": kind, "param": error.field, "code": code}}


class Reply:
    """Renders the answers to one order, whole or as server-sent events. Large arrays are generators."""

    def __init__(self, order: Order, model: ModelInfo, generations: list[OutputProcessor]) -> None:
        self._order = order
        self._generations = generations
        self._begun: set[OutputProcessor] = set()
        self._logprobs: dict[OutputProcessor, CompletionLogprobs] = {}
        self._token_ids = order.token_ids or not model.vocabulary.spells
        name = order.requests[0].options.model or model.name
        chat_kind = "chat.completion.chunk" if order.stream else "chat.completion"
        kind = chat_kind if order.chat else "text_completion"
        self._head = {"id": order.id, "object": kind, "created": int(time.time()), "model": name}

    def whole(self, answers: list[Delta]) -> dict[str, Any]:
        choices, version = (self._choice(answer) for answer in answers), answers[-1].generation.weight_version
        return self._head | {"choices": choices, "usage": self._total(), "weight_version": version}

    def is_large(self, piece: Delta) -> bool:
        """Whether its event may take long to render."""
        return piece.has_scores or (
            piece.generation.request.repeats_prompt and piece.generation not in self._begun
        )

    def piece(self, piece: Delta) -> dict[str, Any]:
        chunk = self._head | {
            "choices": [self._choice(piece)],
            "weight_version": piece.generation.weight_version,
        }
        if self._order.running_usage:
            chunk["usage"] = _usage([piece.generation], piece.completion_tokens)
        elif self._order.final_usage:
            chunk["usage"] = None
        return chunk

    def ending(self) -> bytes:
        if not self._order.final_usage:
            return DONE
        return event(self._head | {"choices": [], "usage": self._total()}) + DONE

    def _choice(self, piece: Delta) -> dict[str, Any]:
        order, generation = self._order, piece.generation
        first = generation not in self._begun
        self._begun.add(generation)
        echo = generation.prompt_text() if order.echo and first else None
        choice: dict[str, Any] = {
            "index": generation.index * generation.request.options.n + generation.sample
        }
        if order.chat:
            message: dict[str, Any] = {"role": "assistant"} if first else {}
            message["content"] = piece.text or (None if piece.calls else "")
            if piece.reasoning:
                message["reasoning_content"] = piece.reasoning
            if piece.calls:
                message["tool_calls"] = [_tool_call(call, streamed=order.stream) for call in piece.calls]
            choice["delta" if order.stream else "message"] = message
        else:
            choice["text"] = echo + piece.text if echo else piece.text
        choice["logprobs"] = generation.formatter and self._logprobs_of(piece, generation.formatter, echo)
        choice["finish_reason"] = piece.finish_reason
        if piece.finish_reason:
            choice["seed"], choice["weight_version"] = generation.seed, generation.weight_version
            if generation.turn:
                choice["turn_id"] = generation.turn.id
        if piece.states:
            choice["hidden_states"] = (state_of(score).tolist() for score in piece.states)
        if self._token_ids:
            choice["token_ids"] = list(piece.token_ids)
            if first:
                choice["prompt_token_ids"] = generation.prompt
        return choice

    def _logprobs_of(self, piece: Delta, formatter: LogprobFormatter, echo: str | None) -> dict[str, Any]:
        if self._order.chat:
            return chat_logprobs(formatter, piece)
        if piece.generation not in self._logprobs:
            self._logprobs[piece.generation] = CompletionLogprobs(formatter)
        return self._logprobs[piece.generation].of(piece, echo)

    def _total(self) -> dict[str, Any]:
        return _usage(self._generations, sum(each.completion_tokens for each in self._generations))


def _tool_call(call: ToolCallDelta, *, streamed: bool) -> dict[str, Any]:
    place = {"index": call.index} if streamed else {}
    if not call.id:
        return place | {"function": {"arguments": call.arguments}}
    return place | {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


def _usage(generations: Iterable[OutputProcessor], completion_tokens: int) -> dict[str, Any]:
    """The samples of one request count its prompt once."""
    prompt_tokens = cached_tokens = retractions = 0
    index = None
    for generation in generations:
        if index != (index := generation.index):
            prompt_tokens += len(generation.prompt)
            cached_tokens += generation.cached_tokens
        retractions += generation.retractions
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "retractions": retractions,
    }

"""Answers and errors in the shapes of the OpenAI API."""

import time
from collections.abc import Iterable
from typing import Any

import grpc
import msgspec

from kvbaton.errors import RequestError

from .generation import Generation, Piece
from .logprobs import Scored
from .openai_requests import Order

DONE = b"data: [DONE]\n\n"
_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.ALREADY_EXISTS: 409,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def status_of(error: RequestError) -> int:
    return _STATUSES.get(error.code, 500)


def error_body(error: RequestError) -> dict[str, Any]:
    status = status_of(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = "model_not_found" if status == 404 and error.field == "model" else error.code.name.lower()
    return {"error": {"message": error.message, "type": kind, "param": error.field, "code": code}}


def event(body: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


class Reply:
    """Renders the answers to one order, whole or as server-sent events."""

    def __init__(self, order: Order, model: str, generations: list[Generation]) -> None:
        self._order = order
        self._generations = generations
        self._begun: set[int] = set()
        chat_kind = "chat.completion.chunk" if order.stream else "chat.completion"
        kind = chat_kind if order.chat else "text_completion"
        self._head = {"id": order.id, "object": kind, "created": int(time.time()), "model": model}

    def whole(self, answers: list[Piece]) -> dict[str, Any]:
        return self._head | {"choices": [self._choice(answer) for answer in answers], "usage": self._total()}

    def piece(self, piece: Piece) -> bytes:
        chunk = self._head | {"choices": [self._choice(piece)]}
        if self._order.running_usage:
            chunk["usage"] = _usage([piece.generation], piece.completion_tokens)
        elif self._order.final_usage:
            chunk["usage"] = None
        return event(chunk)

    def ending(self) -> bytes:
        if not self._order.final_usage:
            return DONE
        return event(self._head | {"choices": [], "usage": self._total()}) + DONE

    def _choice(self, piece: Piece) -> dict[str, Any]:
        order, generation = self._order, piece.generation
        first = generation.index not in self._begun
        self._begun.add(generation.index)
        choice: dict[str, Any] = {"index": generation.index}
        if order.chat:
            message = {"role": "assistant", "content": piece.text} if first else {"content": piece.text}
            choice["delta" if order.stream else "message"] = message
        else:
            choice["text"] = generation.prompt_text() + piece.text if order.echo and first else piece.text
        choice["logprobs"] = self._logprobs(piece, first)
        choice["finish_reason"] = piece.finish_reason
        if piece.finish_reason:
            choice["seed"] = generation.seed
        if order.token_ids:
            choice["token_ids"] = piece.token_ids
            if first:
                choice["prompt_token_ids"] = generation.prompt
        return choice

    def _logprobs(self, piece: Piece, first: bool) -> dict[str, Any] | None:
        speller, prompt = piece.generation.speller, piece.generation.prompt
        if speller is None or self._order.chat:
            return speller.for_chat(piece.logprobs) if speller else None
        echoed = [Scored(token, None) for token in prompt] if self._order.echo and first else []
        start = piece.generation.request.options.prompt_logprobs_from or 0
        echoed[start : start + len(piece.prompt_logprobs)] = piece.prompt_logprobs
        return speller.for_completion(echoed + piece.logprobs)

    def _total(self) -> dict[str, Any]:
        return _usage(self._generations, sum(each.completion_tokens for each in self._generations))


def _usage(generations: Iterable[Generation], completion_tokens: int) -> dict[str, Any]:
    prompt_tokens = cached_tokens = retractions = 0
    for generation in generations:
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

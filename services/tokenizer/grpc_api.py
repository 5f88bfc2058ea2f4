"""kvbaton.v1.Inference, as a translation to and from the core."""

import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.struct_pb2 import ListValue, Struct
from google.protobuf.unknown_fields import UnknownFieldSet

from kvbaton.errors import RequestError
from kvbaton.v1 import inference_pb2 as pb

from . import checks, limits
from .core import Core
from .generation import Piece
from .request import Chat, Options, Request, invalid

log = logging.getLogger(__name__)
Context = grpc.aio.ServicerContext
_PROMPTS = ("text", "messages", "token_ids")


def _rpc(method: Callable[[Any, Any, Context], Awaitable[Any]]) -> Callable[[Any, Any, Context], Any]:
    """Turn an error into the call's status."""

    @functools.wraps(method)
    async def handle(self: Any, message: Any, context: Context) -> Any:
        try:
            return await method(self, message, context)
        except RequestError as error:
            trailers = {"kvbaton-field": error.field, "retry-after": error.retry_after}
            metadata = tuple((key, str(value)) for key, value in trailers.items() if value is not None)
            await context.abort(error.code, error.message, metadata)
        except ConnectionError:  # nobody is left to tell
            context.set_code(grpc.StatusCode.CANCELLED)
        except Exception:
            log.exception("a request failed unexpectedly")
            await context.abort(grpc.StatusCode.INTERNAL, "the server failed; its log has the cause")

    return handle


class InferenceService:
    def __init__(self, core: Core) -> None:
        self._core = core

    @_rpc
    async def Generate(self, message: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        return (await self._whole([_request(message)], context))[0]

    @_rpc
    async def GenerateStream(self, message: pb.GenerateRequest, context: Context) -> None:
        await self._stream([_request(message)], context)

    @_rpc
    async def GenerateBatch(
        self, batch: pb.GenerateBatchRequest, context: Context
    ) -> pb.GenerateBatchResponse:
        return pb.GenerateBatchResponse(responses=await self._whole(_requests(batch), context))

    @_rpc
    async def GenerateBatchStream(self, batch: pb.GenerateBatchRequest, context: Context) -> None:
        await self._stream(_requests(batch), context)

    @_rpc
    async def Abort(self, message: pb.AbortRequest, _: Context) -> pb.AbortResponse:
        return pb.AbortResponse(found=self._core.abort(message.request_id))

    @_rpc
    async def Tokenize(self, message: pb.TokenizeRequest, _: Context) -> pb.TokenizeResponse:
        return pb.TokenizeResponse(token_ids=await self._core.tokenize(_request(message)))

    @_rpc
    async def Detokenize(self, message: pb.DetokenizeRequest, _: Context) -> pb.DetokenizeResponse:
        checks.check_model(message.model, self._core.model)
        text = await self._core.detokenize(
            list(message.token_ids), "token_ids", skip_special_tokens=message.skip_special_tokens
        )
        return pb.DetokenizeResponse(text=text)

    @_rpc
    async def ModelInfo(self, message: pb.ModelInfoRequest, _: Context) -> pb.ModelInfoResponse:
        model = self._core.model
        return pb.ModelInfoResponse(
            model=model.name,
            max_length=self._core.max_length,
            vocab_size=model.vocab_size,
            end_token_ids=sorted(model.end_token_ids),
            has_chat_template=bool(model.template.source),
        )

    async def _whole(self, requests: list[Request], context: Context) -> list[pb.GenerateResponse]:
        async with self._core.generate(requests, _headers(context)) as call:
            return [_response(answer) for answer in await call.whole()]

    async def _stream(self, requests: list[Request], context: Context) -> None:
        async with self._core.generate(requests, _headers(context)) as call:
            async for piece in call:
                try:
                    await context.write(_response(piece))
                except grpc.aio.InternalError as error:  # a write can fail before the cancellation is heard
                    raise ConnectionResetError from error


def _headers(context: Context) -> dict[str, Any]:
    return dict(tuple(context.invocation_metadata() or ()))


def _requests(batch: pb.GenerateBatchRequest) -> list[Request]:
    _refuse_unknown_fields(batch, "request")
    checks.check_batch_size(len(batch.requests), "requests")
    return [_request(message, f"requests[{index}].") for index, message in enumerate(batch.requests)]


def _request(message: pb.GenerateRequest | pb.TokenizeRequest, path: str = "") -> Request:
    _refuse_unknown_fields(message, path.rstrip(".") or "request")
    fields = {field.name: value for field, value in message.ListFields()}
    given = [name for name in _PROMPTS if name in fields] or ["text"]
    if len(given) > 1:
        raise invalid(path + given[1], f"cannot go with {given[0]}; set one of {', '.join(_PROMPTS)}")
    for name in fields.keys() & {"token_ids", "stop", "stop_token_ids", "logprob_token_ids"}:
        fields[name] = list(fields[name])
    if "messages" in fields:
        checks.check_chat_length(len(message.messages), f"{path}messages")
        fields["messages"] = Chat([_turn(each, f"{path}messages") for each in message.messages])
    if "chat_template_kwargs" in fields:
        fields["chat_template_kwargs"] = _plain(message.chat_template_kwargs, f"{path}chat_template_kwargs")
    prompt, request_id = fields.pop(given[0], ""), fields.pop("request_id", "")
    return Request(prompt, Options(**fields), request_id, path, {"prompt": given[0]})


def _turn(message: pb.ChatMessage, name: str) -> dict[str, str]:
    _refuse_unknown_fields(message, name)
    return {"role": message.role, "content": message.content} | (
        {"name": message.name} if message.name else {}
    )


def _refuse_unknown_fields(message: Any, name: str) -> None:
    """A newer client's option must not be ignored."""
    if len(unknown := UnknownFieldSet(message)):
        raise invalid(name, f"has field number {unknown[0].field_number}, which this server does not know")


def _plain(value: Any, name: str, depth: int = 1) -> Any:
    """A Struct as JSON would give it. It holds only doubles, and a template should print 3 and not 3.0."""
    if isinstance(value, Struct | ListValue) and depth >= limits.JSON_DEPTH:
        raise invalid(name, f"is nested too deeply; the limit is {limits.JSON_DEPTH} levels")
    try:
        if isinstance(value, Struct):
            return {key: _plain(item, name, depth + 1) for key, item in value.items()}
        if isinstance(value, ListValue):
            return [_plain(item, name, depth + 1) for item in value.items()]
    except ValueError:
        raise invalid(name, "has a Value with no kind set") from None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _response(piece: Piece) -> pb.GenerateResponse:
    generation, speller = piece.generation, piece.generation.speller
    return pb.GenerateResponse(
        text=piece.text,
        token_ids=piece.token_ids,
        finish_reason=piece.finish_reason,
        request_id=generation.request_id,
        index=generation.index,
        prompt_tokens=len(generation.prompt),
        completion_tokens=piece.completion_tokens,
        cached_tokens=generation.cached_tokens,
        retractions=generation.retractions,
        seed=generation.seed,
        logprobs=speller.for_grpc(piece.logprobs) if speller else None,
        prompt_logprobs=speller.for_grpc(piece.prompt_logprobs) if speller else None,
    )

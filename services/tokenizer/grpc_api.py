"""kvbaton.v1.Inference, as a translation to and from the core."""

from typing import Any

import grpc

from kvbaton.rpc import refusing
from kvbaton.v1 import inference_pb2 as pb

from . import embedding
from .core import Core
from .grpc_messages import inputs_of, refuse_unknown_fields, request_of, requests_of, response_of
from .request import Options, Request

Context = grpc.aio.ServicerContext


class InferenceService:
    def __init__(self, core: Core) -> None:
        self._core = core

    @refusing
    async def Generate(self, message: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        return (await self._whole([request_of(message)], context))[0]

    @refusing
    async def GenerateStream(self, message: pb.GenerateRequest, context: Context) -> None:
        await self._stream([request_of(message)], context)

    @refusing
    async def GenerateBatch(
        self, batch: pb.GenerateBatchRequest, context: Context
    ) -> pb.GenerateBatchResponse:
        return pb.GenerateBatchResponse(responses=await self._whole(requests_of(batch), context))

    @refusing
    async def GenerateBatchStream(self, batch: pb.GenerateBatchRequest, context: Context) -> None:
        await self._stream(requests_of(batch), context)

    @refusing
    async def Abort(self, message: pb.AbortRequest, _: Context) -> pb.AbortResponse:
        return pb.AbortResponse(found=self._core.abort(message.request_id))

    @refusing
    async def Embed(self, message: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        model, dimensions = self._core.model, _optional(message, "dimensions")
        requests = embedding.embed_requests(
            model,
            inputs_of(message),
            Options(model=message.model, priority=message.priority, cache_salt=message.cache_salt),
            dimensions=dimensions,
            truncate=message.truncate,
            prompt_name=message.prompt_name,
        )
        response = pb.EmbedResponse()
        for piece in await self._core.pool(requests, _headers(context)):
            length = len(piece.generation.prompt)
            response.embeddings.add(
                values=embedding.vector_of(model, piece.states[0], length, dimensions).tolist()
            )
            response.prompt_tokens += length
            response.weight_version = piece.generation.weight_version
        return response

    @refusing
    async def Rerank(self, message: pb.RerankRequest, context: Context) -> pb.RerankResponse:
        refuse_unknown_fields(message, "request")
        model, top_n = self._core.model, _optional(message, "top_n")
        options = Options(model=message.model, priority=message.priority)
        requests = embedding.rerank_requests(
            model, message.query, message.documents, options, top_n=top_n, truncate=message.truncate
        )
        pieces = await self._core.pool(requests, _headers(context))
        ranking = embedding.ranking_of(model, [piece.states[0] for piece in pieces], top_n)
        return pb.RerankResponse(
            results=[pb.Ranked(index=index, relevance_score=score) for index, score in ranking],
            prompt_tokens=sum(len(piece.generation.prompt) for piece in pieces),
            weight_version=pieces[-1].generation.weight_version,
        )

    @refusing
    async def OpenSession(self, message: pb.OpenSessionRequest, _: Context) -> pb.OpenSessionResponse:
        refuse_unknown_fields(message, "request")
        session_id, ttl = await self._core.sessions.open(_optional(message, "ttl_seconds"))
        return pb.OpenSessionResponse(session_id=session_id, ttl_seconds=ttl)

    @refusing
    async def CloseSession(self, message: pb.CloseSessionRequest, _: Context) -> pb.CloseSessionResponse:
        await self._core.sessions.close(message.session_id)
        return pb.CloseSessionResponse()

    @refusing
    async def Tokenize(self, message: pb.TokenizeRequest, _: Context) -> pb.TokenizeResponse:
        return pb.TokenizeResponse(token_ids=await self._core.preparer.tokenize(request_of(message)))

    @refusing
    async def Detokenize(self, message: pb.DetokenizeRequest, _: Context) -> pb.DetokenizeResponse:
        await self._core.preparer.adapter_of(message.model, "model")
        text = await self._core.detokenize(
            list(message.token_ids), "token_ids", skip_special_tokens=message.skip_special_tokens
        )
        return pb.DetokenizeResponse(text=text)

    @refusing
    async def ModelInfo(self, message: pb.ModelInfoRequest, _: Context) -> pb.ModelInfoResponse:
        model = self._core.model
        return pb.ModelInfoResponse(
            model=model.name,
            max_length=self._core.max_length,
            vocab_size=model.vocab_size,
            end_token_ids=sorted(model.end_token_ids),
            has_chat_template=bool(model.template.source),
            hidden_size=model.hidden_size,
            adapters=await self._core.preparer.adapter_names(),
        )

    async def _whole(self, requests: list[Request], context: Context) -> list[pb.GenerateResponse]:
        async with self._core.generate(requests, _headers(context)) as call:
            answers = await call.whole()
        responses: list[pb.GenerateResponse] = []
        for answer in answers:
            (responses[-1].more_samples if answer.generation.sample else responses).append(
                response_of(answer)
            )
        return responses

    async def _stream(self, requests: list[Request], context: Context) -> None:
        async with self._core.generate(requests, _headers(context)) as call:
            async for piece in call:
                try:
                    await context.write(response_of(piece))
                except grpc.aio.InternalError as error:  # a write can fail before the cancellation is heard
                    raise ConnectionResetError from error


def _headers(context: Context) -> dict[str, Any]:
    return dict(tuple(context.invocation_metadata() or ()))


def _optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None

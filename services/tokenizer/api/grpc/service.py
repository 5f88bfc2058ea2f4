"""kvbaton.v1.Inference, as a translation to and from the frontend."""

from contextlib import AbstractAsyncContextManager
from itertools import chain
from typing import Any, NamedTuple

import grpc

from kvbaton.rpc.server import refusing
from kvbaton.v1 import inference_pb2 as pb

from ...admission.shape import Shape
from ...frontend import Frontend
from ...inputs import pooling
from ...outputs.merge import CallOutputs
from ...outputs.pooling import embedding_of, ranking_of
from ...protocol.request import Options, Request
from ...protocol.resume import CallIdentity
from ..auth import Access
from ..refusals import counting_overload, recording_refusals
from .convert import inputs_of, refuse_unknown_fields, request_of, requests_of, response_of, response_parts
from .exchange import Context, GrpcExchange, upload_pool
from .resume import identity_of, resume_token

_SERVICE = pb.DESCRIPTOR.services_by_name["Inference"]
_UPLOADS = 16  # messages that are read at once


class _Call(NamedTuple):
    requests: list[Request]
    identity: CallIdentity | None


class InferenceService:
    """Serves the public gRPC API."""

    def __init__(self, frontend: Frontend, access: Access) -> None:
        self._frontend = frontend
        self._access = access
        self._pool = upload_pool(_UPLOADS)

    def add_to(self, server: grpc.aio.Server) -> None:
        """Every method is served as a stream of bytes, so that it decides when its message is read and parsed."""
        handlers: dict[str, Any] = {
            method.name: grpc.stream_stream_rpc_method_handler(self._handler(method.name))
            for method in _SERVICE.methods
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)])

    def _handler(self, name: str) -> Any:
        async def handle(_: Any, context: Context) -> None:
            await self._serve(name, context)

        return handle

    @refusing
    async def _serve(self, name: str, context: Context) -> None:
        with (
            recording_refusals(f"/{_SERVICE.full_name}/{name}"),
            counting_overload(self._frontend.attainment),
        ):
            exchange = GrpcExchange(context, self._pool)
            tenant = self._access.tenant_of(exchange.headers.get("authorization", ""))
            async with self._frontend.budget.account(tenant) as exchange.account:
                await getattr(self, name)(exchange)

    async def Generate(self, exchange: GrpcExchange) -> None:
        await self._respond(exchange, batch=False)

    async def GenerateStream(self, exchange: GrpcExchange) -> None:
        await self._stream(exchange, batch=False)

    async def GenerateBatch(self, exchange: GrpcExchange) -> None:
        await self._respond(exchange, batch=True)

    async def GenerateBatchStream(self, exchange: GrpcExchange) -> None:
        await self._stream(exchange, batch=True)

    async def Abort(self, exchange: GrpcExchange) -> None:
        message = await exchange.read(pb.AbortRequest, _unconverted)
        found = await self._frontend.abort(message.request_id, exchange.account.tenant)
        await exchange.send(pb.AbortResponse(found=found))

    async def Embed(self, exchange: GrpcExchange) -> None:
        model = self._frontend.model

        def convert(message: pb.EmbedRequest, _: Shape) -> tuple[list[Request], int | None]:
            dimensions = _optional(message, "dimensions")
            options = Options(model=message.model, priority=message.priority, cache_salt=message.cache_salt)
            requests = pooling.embed_requests(
                model,
                inputs_of(message),
                options,
                dimensions=dimensions,
                truncate=message.truncate,
                prompt_name=message.prompt_name,
            )
            return requests, dimensions

        requests, dimensions = await exchange.read(pb.EmbedRequest, convert)
        deltas = await self._frontend.pool(requests, exchange.headers, exchange.account)
        summary = pb.EmbedResponse(
            prompt_tokens=sum(len(delta.sequence.prompt) for delta in deltas),
            weight_version=deltas[-1].sequence.weight_version,
        )
        vectors = (pb.Vector(values=embedding_of(model, delta, dimensions).tolist()) for delta in deltas)
        parts = chain([summary], (pb.EmbedResponse(embeddings=[vector]) for vector in vectors))
        await exchange.send_rendered(await exchange.render(part.SerializeToString() for part in parts))

    async def Rerank(self, exchange: GrpcExchange) -> None:
        model = self._frontend.model

        def convert(message: pb.RerankRequest, _: Shape) -> tuple[list[Request], int | None]:
            refuse_unknown_fields(message, "request")
            top_n, options = (
                _optional(message, "top_n"),
                Options(model=message.model, priority=message.priority),
            )
            requests = pooling.rerank_requests(
                model, message.query, message.documents, options, top_n=top_n, truncate=message.truncate
            )
            return requests, top_n

        requests, top_n = await exchange.read(pb.RerankRequest, convert)
        deltas = await self._frontend.pool(requests, exchange.headers, exchange.account)
        ranking = ranking_of(model, deltas, top_n)
        await exchange.send(
            pb.RerankResponse(
                results=[pb.Ranked(index=index, relevance_score=score) for index, score in ranking],
                prompt_tokens=sum(len(delta.sequence.prompt) for delta in deltas),
                weight_version=deltas[-1].sequence.weight_version,
            )
        )

    async def OpenSession(self, exchange: GrpcExchange) -> None:
        message = await exchange.read(pb.OpenSessionRequest, _unconverted)
        refuse_unknown_fields(message, "request")
        wanted = _optional(message, "ttl_seconds")
        session_id, ttl = await self._frontend.sessions.open(wanted, exchange.account.tenant)
        await exchange.send(pb.OpenSessionResponse(session_id=session_id, ttl_seconds=ttl))

    async def CloseSession(self, exchange: GrpcExchange) -> None:
        message = await exchange.read(pb.CloseSessionRequest, _unconverted)
        await self._frontend.sessions.close(message.session_id, exchange.account.tenant)
        await exchange.send(pb.CloseSessionResponse())

    async def Tokenize(self, exchange: GrpcExchange) -> None:
        request = await exchange.read(pb.TokenizeRequest, request_of)
        tokens = await self._frontend.input_processor.tokenize(request, exchange.account)
        await exchange.send(pb.TokenizeResponse(token_ids=tokens))

    async def Detokenize(self, exchange: GrpcExchange) -> None:
        message = await exchange.read(pb.DetokenizeRequest, _unconverted)
        await self._frontend.loras.resolve(message.model, "model")
        text = await self._frontend.detokenize(
            message.token_ids, "token_ids", skip_special_tokens=message.skip_special_tokens
        )
        await exchange.send(pb.DetokenizeResponse(text=text))

    async def ModelInfo(self, exchange: GrpcExchange) -> None:
        await exchange.read(pb.ModelInfoRequest, _unconverted)
        model = self._frontend.model
        await exchange.send(
            pb.ModelInfoResponse(
                model=model.name,
                max_length=self._frontend.max_length,
                vocab_size=model.vocab_size,
                end_token_ids=sorted(model.end_token_ids),
                has_chat_template=bool(model.template.source),
                hidden_size=model.hidden_size,
                adapters=await self._frontend.loras.names(),
            )
        )

    def _generate(self, call: _Call, exchange: GrpcExchange) -> AbstractAsyncContextManager[CallOutputs]:
        exchange.account.response_limit //= 2  # gRPC copies a message in one go, on the event loop
        return self._frontend.generate(
            call.requests, exchange.headers, exchange.account, identity=call.identity
        )

    async def _respond(self, exchange: GrpcExchange, *, batch: bool) -> None:
        async with self._generate(await _read_call(exchange, batch=batch, stream=False), exchange) as call:
            outputs = await call.collect()
        responses: list[list[bytes]] = []
        for output in outputs:
            rendered = await exchange.render(response_parts(output))
            if output.sequence.sample:
                responses[-1] += await exchange.nested(
                    pb.GenerateResponse.MORE_SAMPLES_FIELD_NUMBER, rendered
                )
            else:
                responses.append(rendered)
        message: list[bytes] = []
        for rendered in responses:
            field = pb.GenerateBatchResponse.RESPONSES_FIELD_NUMBER
            message += await exchange.nested(field, rendered) if batch else rendered
            rendered.clear()
        await exchange.send_rendered(message)

    async def _stream(self, exchange: GrpcExchange, *, batch: bool) -> None:
        call = await _read_call(exchange, batch=batch, stream=True)
        async with self._generate(call, exchange) as outputs:
            async for delta in outputs:
                if delta.replayed:
                    continue
                token = resume_token(delta) if call.identity else b""
                if delta.has_logprobs_or_states:
                    await exchange.send_rendered(await exchange.render(response_parts(delta, token)))
                else:
                    await exchange.send(response_of(delta, token))


async def _read_call(exchange: GrpcExchange, *, batch: bool, stream: bool) -> _Call:
    def convert(message: Any, shape: Shape) -> _Call:
        requests = requests_of(message, shape) if batch else [request_of(message, shape)]
        messages, paths = message.requests if batch else [message], [each.path for each in requests]
        return _Call(requests, identity_of(messages, paths, exchange.headers, stream=stream))

    return await exchange.read(pb.GenerateBatchRequest if batch else pb.GenerateRequest, convert)


def _unconverted(message: Any, _: Shape) -> Any:
    return message


def _optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None

"""The client for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

import grpc

from kvbaton.rpc.call_status import server_status

from ..v1 import admin_pb2, inference_pb2
from ..v1.inference_pb2 import GenerateBatchRequest, GenerateRequest, GenerateResponse
from ._connection import Connection, own_errors
from ._messages import (
    EmbedOptions,
    Inputs,
    Messages,
    Options,
    Prompt,
    PromptOptions,
    RerankOptions,
    embed_request,
    request,
    tokenize_request,
    with_last,
)


class AsyncClient(Connection):
    """The same calls for asyncio. Make it inside the loop that will use it."""

    _grpc = grpc.aio

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> GenerateResponse:
        return await self._call("Generate", request(prompt, **options), timeout)

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[GenerateResponse, None]:
        return self._chunks("GenerateStream", request(prompt, **options), timeout)

    async def generate_batch(
        self, requests: Iterable[GenerateRequest], *, timeout: float | None = None
    ) -> list[GenerateResponse]:
        answer = await self._call("GenerateBatch", GenerateBatchRequest(requests=requests), timeout)
        return list(answer.responses)

    def stream_batch(
        self, requests: Iterable[GenerateRequest], *, timeout: float | None = None
    ) -> AsyncGenerator[GenerateResponse, None]:
        return self._chunks("GenerateBatchStream", GenerateBatchRequest(requests=requests), timeout)

    async def abort(self, request_id: str, *, timeout: float | None = None) -> bool:
        return (await self._call("Abort", inference_pb2.AbortRequest(request_id=request_id), timeout)).found

    async def embed(
        self, inputs: Inputs, *, timeout: float | None = None, **options: Unpack[EmbedOptions]
    ) -> inference_pb2.EmbedResponse:
        """`inputs` is a text, or a list of texts or of token id lists."""
        return await self._call("Embed", embed_request(inputs, options), timeout)

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> inference_pb2.RerankResponse:
        texts = [documents] if isinstance(documents, str) else documents
        return await self._call(
            "Rerank", inference_pb2.RerankRequest(query=query, documents=texts, **options), timeout
        )

    async def open_session(self, *, ttl_seconds: float | None = None, timeout: float | None = None) -> str:
        return (
            await self._call(
                "OpenSession", inference_pb2.OpenSessionRequest(ttl_seconds=ttl_seconds), timeout
            )
        ).session_id

    async def close_session(self, session_id: str, *, timeout: float | None = None) -> None:
        await self._call("CloseSession", inference_pb2.CloseSessionRequest(session_id=session_id), timeout)

    async def tokenize(
        self, prompt: str | Messages, *, timeout: float | None = None, **options: Unpack[PromptOptions]
    ) -> list[int]:
        message = tokenize_request(prompt, options)
        return list((await self._call("Tokenize", message, timeout)).token_ids)

    async def detokenize(
        self, token_ids: Iterable[int], *, skip_special_tokens: bool = False, timeout: float | None = None
    ) -> str:
        message = inference_pb2.DetokenizeRequest(
            token_ids=token_ids, skip_special_tokens=skip_special_tokens
        )
        return (await self._call("Detokenize", message, timeout)).text

    async def model_info(self, *, timeout: float | None = None) -> inference_pb2.ModelInfoResponse:
        return await self._call("ModelInfo", inference_pb2.ModelInfoRequest(), timeout)

    async def status(self, *, timeout: float | None = None) -> admin_pb2.StatusResponse:
        return await self._call("Status", admin_pb2.StatusRequest(), timeout)

    async def flush_cache(self, *, timeout: float | None = None) -> admin_pb2.FlushCacheResponse:
        return await self._call("FlushCache", admin_pb2.FlushCacheRequest(), timeout)

    async def drain(self, worker: str, *, timeout: float | None = None) -> admin_pb2.DrainResponse:
        return await self._call("Drain", admin_pb2.DrainRequest(worker=worker), timeout)

    async def set_role(
        self, worker: str, role: str, *, timeout: float | None = None
    ) -> admin_pb2.SetWorkerRoleResponse:
        return await self._call(
            "SetWorkerRole", admin_pb2.SetWorkerRoleRequest(worker=worker, role=role), timeout
        )

    async def load_adapter(self, name: str, source: str | Path, *, timeout: float | None = None) -> None:
        await self._call("LoadAdapter", admin_pb2.LoadAdapterRequest(name=name, source=str(source)), timeout)

    async def unload_adapter(self, name: str, *, timeout: float | None = None) -> None:
        await self._call("UnloadAdapter", admin_pb2.UnloadAdapterRequest(name=name), timeout)

    async def load_weights(
        self, source: str | Path, *, version: str = "", timeout: float | None = None
    ) -> str:
        """Update the weights from a checkpoint, and return their version."""
        message = admin_pb2.UpdateWeightsRequest(folder=str(source), version=version)
        return await self.update_weights([message], timeout=timeout)

    async def update_weights(
        self, messages: Iterable[admin_pb2.UpdateWeightsRequest], *, timeout: float | None = None
    ) -> str:
        """Return the new version. `kvbaton.trainer` makes these messages from torch tensors."""
        with own_errors(with_last(messages)) as watched:
            attempts = self._attempts("UpdateWeights", watched, timeout)
            with attempts.once(), server_status(call := attempts.start()):
                return (await call).version

    def read_weight(
        self, name: str, *, worker: str = "", timeout: float | None = None
    ) -> AsyncGenerator[admin_pb2.TensorPart, None]:
        return self._chunks("ReadWeight", admin_pb2.ReadWeightRequest(name=name, worker=worker), timeout)

    async def pause_generation(self, *, timeout: float | None = None) -> None:
        await self._call("PauseGeneration", admin_pb2.PauseGenerationRequest(), timeout)

    async def continue_generation(self, *, timeout: float | None = None) -> None:
        await self._call("ContinueGeneration", admin_pb2.ContinueGenerationRequest(), timeout)

    async def release_memory(self, *tags: str, worker: str = "", timeout: float | None = None) -> None:
        await self._call("ReleaseMemory", admin_pb2.MemoryRequest(tags=tags, worker=worker), timeout)

    async def resume_memory(self, *tags: str, worker: str = "", timeout: float | None = None) -> None:
        await self._call("ResumeMemory", admin_pb2.MemoryRequest(tags=tags, worker=worker), timeout)

    async def close(self) -> None:
        for channel in self._closing():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, method: str, message: object, timeout: float | None) -> Any:
        attempts = self._attempts(method, message, timeout)
        while True:
            try:
                return attempts.received(await attempts.start())
            except grpc.RpcError as error:
                pause = attempts.pause_after(error)
            await asyncio.sleep(pause)

    async def _chunks(self, method: str, message: object, timeout: float | None) -> AsyncGenerator[Any, None]:
        attempts = self._attempts(method, message, timeout)
        while True:
            call = attempts.start()
            try:
                async for piece in call:
                    yield attempts.received(piece)
                return
            except grpc.RpcError as error:
                if attempts.complete:
                    return
                pause = attempts.pause_after(error)
            finally:
                call.cancel()
            await asyncio.sleep(pause)

"""The blocking client."""

import time
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

import grpc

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


class Client(Connection):
    """The blocking client; threads may share one. Each `timeout` is in seconds, for the whole call."""

    _grpc = grpc

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> GenerateResponse:
        return self._call("Generate", request(prompt, **options), timeout)

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[GenerateResponse, None, None]:
        """The request starts with the iteration, and closing the generator cancels it."""
        return self._chunks("GenerateStream", request(prompt, **options), timeout)

    def generate_batch(
        self, requests: Iterable[GenerateRequest], *, timeout: float | None = None
    ) -> list[GenerateResponse]:
        return list(self._call("GenerateBatch", GenerateBatchRequest(requests=requests), timeout).responses)

    def stream_batch(
        self, requests: Iterable[GenerateRequest], *, timeout: float | None = None
    ) -> Generator[GenerateResponse, None, None]:
        return self._chunks("GenerateBatchStream", GenerateBatchRequest(requests=requests), timeout)

    def abort(self, request_id: str, *, timeout: float | None = None) -> bool:
        """End a request, and return whether it was live."""
        return self._call("Abort", inference_pb2.AbortRequest(request_id=request_id), timeout).found

    def embed(
        self, inputs: Inputs, *, timeout: float | None = None, **options: Unpack[EmbedOptions]
    ) -> inference_pb2.EmbedResponse:
        """`inputs` is a text, or a list of texts or of token id lists."""
        return self._call("Embed", embed_request(inputs, options), timeout)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> inference_pb2.RerankResponse:
        texts = [documents] if isinstance(documents, str) else documents
        return self._call(
            "Rerank", inference_pb2.RerankRequest(query=query, documents=texts, **options), timeout
        )

    def open_session(self, *, ttl_seconds: float | None = None, timeout: float | None = None) -> str:
        return self._call(
            "OpenSession", inference_pb2.OpenSessionRequest(ttl_seconds=ttl_seconds), timeout
        ).session_id

    def close_session(self, session_id: str, *, timeout: float | None = None) -> None:
        self._call("CloseSession", inference_pb2.CloseSessionRequest(session_id=session_id), timeout)

    def tokenize(
        self, prompt: str | Messages, *, timeout: float | None = None, **options: Unpack[PromptOptions]
    ) -> list[int]:
        message = tokenize_request(prompt, options)
        return list(self._call("Tokenize", message, timeout).token_ids)

    def detokenize(
        self, token_ids: Iterable[int], *, skip_special_tokens: bool = False, timeout: float | None = None
    ) -> str:
        message = inference_pb2.DetokenizeRequest(
            token_ids=token_ids, skip_special_tokens=skip_special_tokens
        )
        return self._call("Detokenize", message, timeout).text

    def model_info(self, *, timeout: float | None = None) -> inference_pb2.ModelInfoResponse:
        return self._call("ModelInfo", inference_pb2.ModelInfoRequest(), timeout)

    def status(self, *, timeout: float | None = None) -> admin_pb2.StatusResponse:
        return self._call("Status", admin_pb2.StatusRequest(), timeout)

    def flush_cache(self, *, timeout: float | None = None) -> admin_pb2.FlushCacheResponse:
        return self._call("FlushCache", admin_pb2.FlushCacheRequest(), timeout)

    def drain(self, worker: str, *, timeout: float | None = None) -> admin_pb2.DrainResponse:
        return self._call("Drain", admin_pb2.DrainRequest(worker=worker), timeout)

    def set_role(
        self, worker: str, role: str, *, timeout: float | None = None
    ) -> admin_pb2.SetWorkerRoleResponse:
        return self._call("SetWorkerRole", admin_pb2.SetWorkerRoleRequest(worker=worker, role=role), timeout)

    def load_adapter(self, name: str, source: str | Path, *, timeout: float | None = None) -> None:
        self._call("LoadAdapter", admin_pb2.LoadAdapterRequest(name=name, source=str(source)), timeout)

    def unload_adapter(self, name: str, *, timeout: float | None = None) -> None:
        self._call("UnloadAdapter", admin_pb2.UnloadAdapterRequest(name=name), timeout)

    def load_weights(self, source: str | Path, *, version: str = "", timeout: float | None = None) -> str:
        """Update the weights from a checkpoint, and return their version."""
        message = admin_pb2.UpdateWeightsRequest(folder=str(source), version=version)
        return self.update_weights([message], timeout=timeout)

    def update_weights(
        self, messages: Iterable[admin_pb2.UpdateWeightsRequest], *, timeout: float | None = None
    ) -> str:
        """Return the new version. `kvbaton.trainer` makes these messages from torch tensors."""
        with own_errors(with_last(messages)) as watched:
            attempts = self._attempts("UpdateWeights", watched, timeout)
            with attempts.once():
                return attempts.start().version

    def read_weight(
        self, name: str, *, worker: str = "", timeout: float | None = None
    ) -> Generator[admin_pb2.TensorPart, None, None]:
        return self._chunks("ReadWeight", admin_pb2.ReadWeightRequest(name=name, worker=worker), timeout)

    def pause_generation(self, *, timeout: float | None = None) -> None:
        self._call("PauseGeneration", admin_pb2.PauseGenerationRequest(), timeout)

    def continue_generation(self, *, timeout: float | None = None) -> None:
        self._call("ContinueGeneration", admin_pb2.ContinueGenerationRequest(), timeout)

    def release_memory(self, *tags: str, worker: str = "", timeout: float | None = None) -> None:
        self._call("ReleaseMemory", admin_pb2.MemoryRequest(tags=tags, worker=worker), timeout)

    def resume_memory(self, *tags: str, worker: str = "", timeout: float | None = None) -> None:
        self._call("ResumeMemory", admin_pb2.MemoryRequest(tags=tags, worker=worker), timeout)

    def close(self) -> None:
        for channel in self._closing():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, message: object, timeout: float | None) -> Any:
        attempts = self._attempts(method, message, timeout)
        while True:
            try:
                return attempts.received(attempts.start())
            except grpc.RpcError as error:
                pause = attempts.pause_after(error)
            time.sleep(pause)

    def _chunks(self, method: str, message: object, timeout: float | None) -> Generator[Any, None, None]:
        attempts = self._attempts(method, message, timeout)
        while True:
            call = attempts.start()
            try:
                yield from map(attempts.received, call)
                return
            except grpc.RpcError as error:
                if attempts.complete:
                    return
                pause = attempts.pause_after(error)
            finally:
                call.cancel()
            time.sleep(pause)

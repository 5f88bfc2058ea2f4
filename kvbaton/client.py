"""Clients of the gRPC API, blocking and asyncio. Every failed call raises RequestError."""

import operator
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import grpc

from .errors import RequestError
from .v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc
from .v1.inference_pb2 import GenerateBatchRequest, GenerateRequest, GenerateResponse

__all__ = ["AsyncClient", "Client", "GenerateRequest", "GenerateResponse", "RequestError", "request"]

Messages = Sequence[Mapping[str, str]]
Prompt = str | Messages | Sequence[int]
_Metadata = tuple[tuple[str, str], ...]


class PromptOptions(TypedDict, total=False):
    """The fields of TokenizeRequest, which inference.proto explains."""

    model: str
    add_special_tokens: bool
    add_generation_prompt: bool
    continue_final_message: bool
    chat_template_kwargs: dict[str, Any]


class Options(PromptOptions, total=False):
    """The fields of GenerateRequest."""

    request_id: str
    priority: int
    cache_salt: str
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


def request(prompt: Prompt, **options: Unpack[Options]) -> GenerateRequest:
    """One item of a batch. The prompt is text, chat messages or token ids."""
    if isinstance(stop := options.get("stop"), str):
        options["stop"] = [stop]  # protobuf would take each character for a stop string
    return GenerateRequest(**_fields(prompt, options))


def _fields(prompt: Prompt, options: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt, **options}
    items: list[Any] = list(prompt)
    if items and isinstance(items[0], Mapping):
        return {"messages": [dict(item) for item in items], **options}
    return {"token_ids": [operator.index(item) for item in items], **options}


def _bearer(key: str | None) -> _Metadata:
    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise RequestError(grpc.StatusCode.UNAUTHENTICATED, "a key must be printable ASCII")
    return (("authorization", f"Bearer {key}"),) if key else ()


@contextmanager
def _request_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        pairs: Any = error.trailing_metadata() or ()
        trailers = dict(tuple(pairs))
        raise RequestError(
            error.code(),
            error.details() or error.code().name,
            field=trailers.get("kvbaton-field"),
            retry_after=float(trailers["retry-after"]) if "retry-after" in trailers else None,
        ) from None


class _Connection:
    _grpc: Any  # the module that makes channels

    def __init__(
        self,
        address: str,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        tls: bool = False,
        ca_file: str | Path | None = None,
    ) -> None:
        """`address` is `host:port`. `ca_file` implies `tls`, and replaces the usual authorities."""
        self._api_key, self._admin_key = _bearer(api_key), _bearer(admin_key)
        options = [("grpc.max_receive_message_length", -1)]
        if tls or ca_file:
            credentials = grpc.ssl_channel_credentials(Path(ca_file).read_bytes() if ca_file else None)
            self._channel = self._grpc.secure_channel(address, credentials, options)
        else:
            self._channel = self._grpc.insecure_channel(address, options)
        self._inference = inference_pb2_grpc.InferenceStub(self._channel)
        self._admin = admin_pb2_grpc.AdminStub(self._channel)

    def _start(self, method: str, message: object, timeout: float | None) -> Any:
        stub, key = (
            (self._admin, self._admin_key)
            if hasattr(self._admin, method)
            else (self._inference, self._api_key)
        )
        return getattr(stub, method)(message, metadata=key, timeout=timeout)


class Client(_Connection):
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
        return self._pieces("GenerateStream", request(prompt, **options), timeout)

    def generate_batch(
        self, requests: Iterable[GenerateRequest], *, timeout: float | None = None
    ) -> list[GenerateResponse]:
        return list(self._call("GenerateBatch", GenerateBatchRequest(requests=requests), timeout).responses)

    def stream_batch(
        self, requests: Iterable[GenerateRequest], *, timeout: float | None = None
    ) -> Generator[GenerateResponse, None, None]:
        return self._pieces("GenerateBatchStream", GenerateBatchRequest(requests=requests), timeout)

    def abort(self, request_id: str, *, timeout: float | None = None) -> bool:
        """End a request, and return whether it was live."""
        return self._call("Abort", inference_pb2.AbortRequest(request_id=request_id), timeout).found

    def tokenize(
        self, prompt: str | Messages, *, timeout: float | None = None, **options: Unpack[PromptOptions]
    ) -> list[int]:
        message = inference_pb2.TokenizeRequest(**_fields(prompt, options))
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

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, message: object, timeout: float | None) -> Any:
        with _request_errors():
            return self._start(method, message, timeout)

    def _pieces(
        self, method: str, message: object, timeout: float | None
    ) -> Generator[GenerateResponse, None, None]:
        call = self._start(method, message, timeout)
        try:
            with _request_errors():
                yield from call
        finally:
            call.cancel()


class AsyncClient(_Connection):
    """The same calls for asyncio. Make it inside the loop that will use it."""

    _grpc = grpc.aio

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> GenerateResponse:
        return await self._call("Generate", request(prompt, **options), timeout)

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[GenerateResponse, None]:
        return self._pieces("GenerateStream", request(prompt, **options), timeout)

    async def generate_batch(
        self, requests: Iterable[GenerateRequest], *, timeout: float | None = None
    ) -> list[GenerateResponse]:
        answer = await self._call("GenerateBatch", GenerateBatchRequest(requests=requests), timeout)
        return list(answer.responses)

    def stream_batch(
        self, requests: Iterable[GenerateRequest], *, timeout: float | None = None
    ) -> AsyncGenerator[GenerateResponse, None]:
        return self._pieces("GenerateBatchStream", GenerateBatchRequest(requests=requests), timeout)

    async def abort(self, request_id: str, *, timeout: float | None = None) -> bool:
        return (await self._call("Abort", inference_pb2.AbortRequest(request_id=request_id), timeout)).found

    async def tokenize(
        self, prompt: str | Messages, *, timeout: float | None = None, **options: Unpack[PromptOptions]
    ) -> list[int]:
        message = inference_pb2.TokenizeRequest(**_fields(prompt, options))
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

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, method: str, message: object, timeout: float | None) -> Any:
        with _request_errors():
            return await self._start(method, message, timeout)

    async def _pieces(
        self, method: str, message: object, timeout: float | None
    ) -> AsyncGenerator[GenerateResponse, None]:
        call = self._start(method, message, timeout)
        try:
            with _request_errors():
                async for piece in call:
                    yield piece
        finally:
            call.cancel()

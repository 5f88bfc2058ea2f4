"""/v1/embeddings as OpenAI has it, and /v1/rerank as Cohere and Jina have it."""

import base64
import secrets
from typing import Any, Literal

import msgspec

from ...frontend import Frontend
from ...inputs import pooling
from ...outputs.delta import Delta
from ...protocol.request import Options, Request
from ..http import json_body
from ..http.exchange import HttpExchange
from .protocol import prompts_in


class EmbeddingsBody(msgspec.Struct, kw_only=True):
    input: str | list[int | str | list[int]]
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False
    prompt_name: str = ""
    priority: int = 0
    cache_salt: str = ""
    user: str = ""  # the caller's own label


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    text: str


class RerankBody(msgspec.Struct, kw_only=True):
    query: str
    documents: list[str | _Document]
    model: str = ""
    top_n: int | None = None
    return_documents: bool = True
    truncate: bool = False
    priority: int = 0


async def embeddings(core: Frontend, exchange: HttpExchange) -> dict[str, Any]:
    def read(data: bytes) -> tuple[EmbeddingsBody, list[Request]]:
        body = json_body.convert(json_body.parse(data), EmbeddingsBody, {})
        return body, pooling.embed_requests(
            core.model,
            prompts_in(body.input, "input"),
            Options(model=body.model, priority=body.priority, cache_salt=body.cache_salt),
            dimensions=body.dimensions,
            truncate=body.truncate,
            prompt_name=body.prompt_name,
        )

    def written(piece: Delta) -> list[float] | str:
        vector = pooling.vector_of(core.model, piece, body.dimensions)
        return (
            vector.tolist()
            if body.encoding_format == "float"
            else base64.b64encode(vector.tobytes()).decode()
        )

    body, requests = await exchange.read(read)
    pieces = await core.pool(requests, exchange.request.headers, exchange.account)
    data = (
        {"object": "embedding", "index": at, "embedding": written(piece)} for at, piece in enumerate(pieces)
    )
    return {"object": "list", "data": data} | _summary(body.model or core.model.name, pieces)


async def rerank(core: Frontend, exchange: HttpExchange) -> dict[str, Any]:
    def read(data: bytes) -> tuple[RerankBody, list[str], list[Request]]:
        body = json_body.convert(json_body.parse(data), RerankBody, {})
        texts = [each if isinstance(each, str) else each.text for each in body.documents]
        options = Options(model=body.model, priority=body.priority)
        requests = pooling.rerank_requests(
            core.model, body.query, texts, options, top_n=body.top_n, truncate=body.truncate
        )
        return body, texts, requests

    body, texts, requests = await exchange.read(read)
    pieces = await core.pool(requests, exchange.request.headers, exchange.account)
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index, score in pooling.ranking_of(core.model, pieces, body.top_n)
    ]
    return {"id": f"rerank-{secrets.token_hex(16)}", "results": results} | _summary(core.model.name, pieces)


def _summary(model: str, pieces: list[Delta]) -> dict[str, Any]:
    tokens = sum(len(piece.generation.prompt) for piece in pieces)
    return {
        "model": model,
        "weight_version": pieces[-1].generation.weight_version,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }

"""/v1/embeddings as OpenAI has it, and /v1/rerank as Cohere and Jina have it."""

import base64
import secrets
from typing import Any, Literal

import msgspec
from aiohttp import web

from ...frontend import Frontend
from ...inputs import pooling
from ...outputs.delta import Delta
from ...outputs.pooling import embedding_of, ranking_of
from ...protocol.request import Options, Request
from ..http import json_body
from ..http.exchange import HttpExchange
from ..http.json_body import Instead, Neutral
from .completions import prompts_in
from .peer_fields import PEER_FIELDS

# Other servers' fields that would change a vector or a score.
_UNSUPPORTED: Neutral = {
    **PEER_FIELDS,
    "truncate_prompt_tokens": Instead("truncate"),
    "max_tokens_per_doc": Instead("truncate"),
    "rank_fields": [["text"]],
    "add_special_tokens": [True],
    "normalize": [True],
    "use_activation": [True],
    "embed_dtype": ["float32"],
    "endianness": ["native", "little"],
}


class EmbeddingsBody(msgspec.Struct, kw_only=True):
    """Texts or token ids to embed."""

    input: str | list[int | str | list[int]]
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False
    prompt_name: str = ""
    priority: int = 0
    cache_salt: str = ""
    user: str = ""  # the caller's own label


class Document(msgspec.Struct):
    """A document as an object."""

    text: str


class RerankBody(msgspec.Struct, kw_only=True):
    """Documents to score against a query."""

    query: str
    documents: list[str | Document]
    model: str = ""
    top_n: int | None = None
    return_documents: bool = True
    truncate: bool = False
    priority: int = 0


async def embeddings(frontend: Frontend, exchange: HttpExchange) -> web.StreamResponse:
    def read(data: bytes) -> tuple[EmbeddingsBody, list[Request]]:
        body = json_body.convert(json_body.parse(data), EmbeddingsBody, _UNSUPPORTED)
        return body, pooling.embed_requests(
            frontend.model,
            prompts_in(body.input, "input"),
            Options(model=body.model, priority=body.priority, cache_salt=body.cache_salt),
            dimensions=body.dimensions,
            truncate=body.truncate,
            prompt_name=body.prompt_name,
        )

    def encoded(output: Delta) -> list[float] | str:
        vector = embedding_of(frontend.model, output, body.dimensions)
        return (
            vector.tolist()
            if body.encoding_format == "float"
            else base64.b64encode(vector.tobytes()).decode()
        )

    body, requests = await exchange.read(read)
    outputs = await frontend.pool(requests, exchange.request.headers, exchange.account)
    data = (
        {"object": "embedding", "index": at, "embedding": encoded(output)}
        for at, output in enumerate(outputs)
    )
    summary = _summary(body.model or frontend.model.name, outputs)
    return await exchange.send({"object": "list", "data": data} | summary)


async def rerank(frontend: Frontend, exchange: HttpExchange) -> web.StreamResponse:
    def read(data: bytes) -> tuple[RerankBody, list[str], list[Request]]:
        body = json_body.convert(json_body.parse(data), RerankBody, _UNSUPPORTED)
        texts = [each if isinstance(each, str) else each.text for each in body.documents]
        options = Options(model=body.model, priority=body.priority)
        requests = pooling.rerank_requests(
            frontend.model, body.query, texts, options, top_n=body.top_n, truncate=body.truncate
        )
        return body, texts, requests

    body, texts, requests = await exchange.read(read)
    outputs = await frontend.pool(requests, exchange.request.headers, exchange.account)
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index, score in ranking_of(frontend.model, outputs, body.top_n)
    ]
    summary = _summary(body.model or frontend.model.name, outputs)
    return await exchange.send({"id": f"rerank-{secrets.token_hex(16)}", "results": results} | summary)


def _summary(model: str, outputs: list[Delta]) -> dict[str, Any]:
    tokens = sum(len(output.sequence.prompt) for output in outputs)
    return {
        "model": model,
        "weight_version": outputs[-1].sequence.weight_version,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }

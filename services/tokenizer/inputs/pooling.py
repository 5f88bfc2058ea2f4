"""Embeddings and reranking: building their requests, and tokenizing them."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import grpc

from kvbaton.checkpoint.checkpoint import Pooling
from kvbaton.errors import ContextLengthExceeded, RequestError, brief
from kvbaton.v1.worker_pb2 import STATES_SUM, LogprobsParams

from ..model_info import ModelInfo
from ..protocol.request import Options, Pooled, Request, check_token_ids, invalid
from ..tokenization.batch_encoder import BATCH_CHARACTERS, refuse_if_far_too_long
from ..tokenization.truncation import PairEncoder, TooSparse
from . import validation


def embed_requests(
    model: ModelInfo,
    inputs: dict[str, str | list[int]],
    options: Options,
    *,
    dimensions: int | None,
    truncate: bool,
    prompt_name: str,
) -> list[Request]:
    """`inputs` are keyed by the name of their field."""
    pooling = _pooling(model, scores=False)
    _check_dimensions(model, pooling, dimensions)
    if prompt_name and prompt_name not in pooling.prompts:
        known = ", ".join(sorted(pooling.prompts)) or "none"
        raise invalid("prompt_name", f"{brief(prompt_name)} is not one of this model's prompts: {known}")
    prefix = _prefix(model, pooling, prompt_name)
    requests = []
    for name, item in inputs.items():
        if not item:
            raise invalid(name, "must not be empty")
        if isinstance(item, list) and (prompt_name or truncate):
            raise invalid("prompt_name" if prompt_name else "truncate", "does not apply to token ids")
        prompt = Pooled(prefix + item if isinstance(item, str) else item, None, truncate)
        requests.append(Request(prompt, options, field_names={"prompt": name}))
    return requests


def rerank_requests(
    model: ModelInfo,
    query: str,
    documents: Sequence[str],
    options: Options,
    *,
    top_n: int | None,
    truncate: bool,
) -> list[Request]:
    pooling = _pooling(model, scores=True)
    validation.check_batch_size(len(documents), "documents")
    if not query:
        raise invalid("query", "must not be empty")
    if top_n is not None and top_n < 1:
        raise invalid("top_n", f"must be at least 1, not {brief(top_n)}")
    query = _prefix(model, pooling, "") + query
    return [
        Request(Pooled(query, document, truncate), options, field_names={"prompt": f"documents[{index}]"})
        for index, document in enumerate(documents)
    ]


def pooling_params(model: ModelInfo, length: int) -> LogprobsParams:
    last = model.checkpoint.pooling is not None and model.checkpoint.pooling.mode == "last"
    return LogprobsParams(first_position=length if last else 1, states=STATES_SUM, states_only=True)


class PoolingEncoder:
    """Tokenizes as sentence-transformers does, but truncates a text only if asked to."""

    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self._thread = ThreadPoolExecutor(1, "tokenize-pooled")

    @cached_property
    def _pairs(self) -> PairEncoder:
        return PairEncoder(self._model.vocabulary)

    async def encode(
        self, requests: Sequence[Request], sizes: Sequence[int], limit: int
    ) -> AsyncIterator[tuple[list[int], int]]:
        """For each request, its tokens and where its second text starts. Long calls are interleaved."""
        loop, batch, characters = asyncio.get_running_loop(), [], 0
        for index, (request, size) in enumerate(zip(requests, sizes, strict=True), 1):
            batch.append(request)
            characters += size
            if characters >= BATCH_CHARACTERS or len(batch) == 32 or index == len(requests):
                for pair in await loop.run_in_executor(self._thread, self._encode_batch, batch, limit):
                    yield pair
                batch, characters = [], 0

    def _encode_batch(self, requests: list[Request], limit: int) -> list[tuple[list[int], int]]:
        return [self._encode(request, limit) for request in requests]

    def _encode(self, request: Request, limit: int) -> tuple[list[int], int]:
        model, prompt, second = self._model, request.prompt, 0
        assert isinstance(prompt, Pooled) and model.checkpoint.pooling
        if isinstance(prompt.first, list):
            tokens = prompt.first
        else:
            texts = [text for text in (prompt.first, prompt.second) if text is not None]
            for text in () if prompt.truncate else texts:
                refuse_if_far_too_long(request, text, limit, lambda part: self._pairs.encode([part], None)[0])
            if model.checkpoint.pooling.lower_case:
                texts = [text.lower() for text in texts]
            try:
                tokens, second = self._pairs.encode(texts, limit if prompt.truncate else None)
            except TooSparse as error:
                raise request.invalid("prompt", str(error)) from None
        if not 0 < len(tokens) <= limit:
            hint = "; truncate would cut it" if tokens and isinstance(prompt.first, str) else ""
            beside = " with the query" if prompt.second is not None else ""
            problem = f"has {len(tokens)} tokens{beside}; it must have from 1 to {limit}{hint}"
            if tokens:
                raise ContextLengthExceeded.of(request.name("prompt"), problem, limit, len(tokens))
            raise request.invalid("prompt", problem)
        check_token_ids(tokens, model.vocab_size, request.name("prompt"))
        return tokens, second


def _pooling(model: ModelInfo, *, scores: bool) -> Pooling:
    pooling = model.checkpoint.pooling
    if pooling and (pooling.mode == "score") == scores:
        return pooling
    if scores:
        problem = "is no cross-encoder, so it cannot rerank"
    elif pooling:
        problem = "is a cross-encoder, which reranks and gives no embeddings"
    else:
        problem = "gives no embeddings, unless the server has --pooling"
    raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, f"model {model.name!r} {problem}", field="model")


def _prefix(model: ModelInfo, pooling: Pooling, prompt_name: str) -> str:
    """The checkpoint's own prompt. Unlike the text after it, it may have special tokens."""
    prefix = pooling.prompts.get(prompt_name or pooling.default_prompt or "", "")
    return model.vocabulary.plain.trust(prefix) if model.vocabulary.has_text else prefix


def _check_dimensions(model: ModelInfo, pooling: Pooling, dimensions: int | None) -> None:
    if dimensions is None:
        return
    if not pooling.matryoshka:
        raise invalid(
            "dimensions", "is only for Matryoshka models, and this model's config does not say that it is one"
        )
    if not 1 <= dimensions <= model.hidden_size:
        raise invalid("dimensions", f"must be from 1 to {model.hidden_size}, not {brief(dimensions)}")
    if pooling.dimensions and dimensions not in pooling.dimensions:
        raise invalid(
            "dimensions", f"must be one of {', '.join(map(str, pooling.dimensions))}, not {dimensions}"
        )

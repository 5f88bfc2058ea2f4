"""The routes and errors of the OpenAI-compatible API."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from aiohttp import web

from kvbaton.errors import RequestError

from ...frontend import Frontend
from ..http.adapter import Route
from ..http.encoding import event
from ..http.exchange import HttpExchange
from ..http.generate import generate
from .chat import ChatBody, ChatCompletion
from .completions import Completion, CompletionBody
from .errors import error_fields
from .pooling import EmbeddingsBody, RerankBody, embeddings, rerank
from .sessions import SessionBody, close_session, open_session
from .tokenization import DetokenizeBody, TokenizeBody, detokenize, tokenize
from .transcriptions import TranscriptionBody, transcribe


class OpenAIAdapter:
    """The `ApiAdapter` for OpenAI's API, with vLLM's and our own additions."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._started = int(time.time())

    def routes(self) -> list[Route]:
        frontend, model = self._frontend, self._frontend.model
        return [
            Route(
                "POST",
                "/v1/completions",
                partial(generate, frontend, partial(Completion, model), "cmpl"),
                "Continue one prompt, or a batch of them.",
                CompletionBody,
            ),
            Route(
                "POST",
                "/v1/chat/completions",
                partial(generate, frontend, partial(ChatCompletion, model), "chatcmpl"),
                "Write the next message of a chat.",
                ChatBody,
            ),
            Route(
                "POST",
                "/v1/audio/transcriptions",
                partial(transcribe, frontend),
                "Write down a recording.",
                TranscriptionBody,
                "multipart/form-data",
            ),
            Route("POST", "/v1/embeddings", partial(embeddings, frontend), "Embed texts.", EmbeddingsBody),
            Route("POST", "/v1/rerank", partial(rerank, frontend), "Rank documents.", RerankBody),
            Route("POST", "/v1/sessions", partial(open_session, frontend), "Open a session.", SessionBody),
            Route("DELETE", "/v1/sessions/{id}", partial(close_session, frontend), "Delete a session."),
            Route("GET", "/v1/models", self._models, "List the model and its LoRA adapters."),
            Route("GET", "/v1/models/{name:.+}", self._model, "Describe the model or an adapter."),
            Route("POST", "/tokenize", partial(tokenize, frontend), "Tokenize a prompt.", TokenizeBody),
            Route("POST", "/detokenize", partial(detokenize, frontend), "Decode tokens.", DetokenizeBody),
        ]

    def authorization(self, headers: Mapping[str, str]) -> str:
        return headers.get("Authorization", "")

    def error_body(self, error: RequestError, status: int) -> dict[str, Any]:
        return {"error": error_fields(error, status)}

    def error_event(self, error: RequestError, status: int) -> bytes:
        return event(self.error_body(error, status))

    async def _models(self, exchange: HttpExchange) -> web.StreamResponse:
        names = [*self._frontend.model.names, *await self._frontend.loras.names()]
        return await exchange.send({"object": "list", "data": [self._model_card(name) for name in names]})

    async def _model(self, exchange: HttpExchange) -> web.StreamResponse:
        await self._frontend.loras.resolve(name := exchange.request.match_info["name"], "model")
        return await exchange.send(self._model_card(name))

    def _model_card(self, name: str) -> dict[str, Any]:
        model = self._frontend.model
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "kvbaton",
            "parent": None if name in model.names else model.name,
            "max_model_len": self._frontend.max_length,
        }

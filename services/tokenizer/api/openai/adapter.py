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
from . import pooling, sessions, tokenization
from .chat import ChatCompletion
from .completions import Completion
from .errors import error_fields


class OpenAIAdapter:
    """The `ApiAdapter` for OpenAI's API, with vLLM's and our own additions."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._started = int(time.time())

    def routes(self) -> list[Route]:
        frontend, model = self._frontend, self._frontend.model
        completions = partial(generate, frontend, partial(Completion, model), "cmpl")
        chat_completions = partial(generate, frontend, partial(ChatCompletion, model), "chatcmpl")
        return [
            Route("POST", "/v1/completions", completions),
            Route("POST", "/v1/chat/completions", chat_completions),
            Route("POST", "/v1/embeddings", partial(pooling.embeddings, frontend)),
            Route("POST", "/v1/rerank", partial(pooling.rerank, frontend)),
            Route("POST", "/v1/sessions", partial(sessions.open_session, frontend)),
            Route("DELETE", "/v1/sessions/{id}", partial(sessions.close_session, frontend)),
            Route("GET", "/v1/models", self._models),
            Route("GET", "/v1/models/{name:.+}", self._model),
            Route("POST", "/tokenize", partial(tokenization.tokenize, frontend)),
            Route("POST", "/detokenize", partial(tokenization.detokenize, frontend)),
        ]

    def authorization(self, headers: Mapping[str, str]) -> str:
        return headers.get("Authorization", "")

    def error_body(self, error: RequestError, status: int) -> dict[str, Any]:
        return {"error": error_fields(error, status)}

    def error_event(self, error: RequestError, status: int) -> bytes:
        return event(self.error_body(error, status))

    async def _models(self, exchange: HttpExchange) -> web.StreamResponse:
        names = [self._frontend.model.name, *await self._frontend.loras.names()]
        return await exchange.send({"object": "list", "data": [self._model_card(name) for name in names]})

    async def _model(self, exchange: HttpExchange) -> web.StreamResponse:
        await self._frontend.loras.resolve(name := exchange.request.match_info["name"], "model")
        return await exchange.send(self._model_card(name))

    def _model_card(self, name: str) -> dict[str, Any]:
        base = self._frontend.model.name
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "kvbaton",
            "parent": None if name == base else base,
            "max_model_len": self._frontend.max_length,
        }

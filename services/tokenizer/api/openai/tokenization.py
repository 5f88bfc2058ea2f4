"""/tokenize and /detokenize, as vLLM has them."""

from typing import Any

import msgspec
from aiohttp import web

from ...frontend import Frontend
from ...protocol.request import Options, PromptOptions, Request, invalid
from ..http import json_body
from ..http.exchange import HttpExchange
from .messages import parse_messages


class _TokenizeBody(PromptOptions):
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None


class _DetokenizeBody(msgspec.Struct):
    tokens: list[int]
    model: str = ""
    skip_special_tokens: bool = False


async def tokenize(frontend: Frontend, exchange: HttpExchange) -> web.StreamResponse:
    tokens = await frontend.input_processor.tokenize(await exchange.read(_request_of), exchange.account)
    return await exchange.send({"tokens": tokens, "count": len(tokens), "max_model_len": frontend.max_length})


async def detokenize(frontend: Frontend, exchange: HttpExchange) -> web.StreamResponse:
    body = await exchange.read(lambda data: json_body.convert(json_body.parse(data), _DetokenizeBody, {}))
    await frontend.loras.resolve(body.model, "model")
    text = await frontend.detokenize(body.tokens, "tokens", skip_special_tokens=body.skip_special_tokens)
    return await exchange.send({"prompt": text})


def _request_of(data: bytes) -> Request:
    body = json_body.convert(json_body.parse(data), _TokenizeBody, {"return_token_strs": [False]})
    options = Options(**{name: getattr(body, name) for name in PromptOptions.__struct_fields__})
    if body.messages is None and body.prompt is not None:
        return Request(body.prompt, options)
    if body.prompt is None and body.messages is not None:
        return Request(parse_messages(body.messages), options, field_names={"prompt": "messages"})
    raise invalid("prompt", "or messages is required, and not both")

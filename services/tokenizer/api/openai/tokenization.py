"""/tokenize and /detokenize, as vLLM has them."""

import msgspec
from aiohttp import web

from ...frontend import Frontend
from ...protocol.request import Options, PromptOptions, Request, invalid
from ..http import json_body
from ..http.exchange import HttpExchange
from .messages import UNSUPPORTED_IN_MESSAGES, ChatMessage, chat_of
from .peer_fields import PEER_FIELDS

_UNSUPPORTED = {"return_token_strs": [False], **PEER_FIELDS, **UNSUPPORTED_IN_MESSAGES}


class TokenizeBody(PromptOptions):
    """A prompt or messages, and the options that shape their tokens."""

    prompt: str | None = None
    messages: list[ChatMessage] | None = None


class DetokenizeBody(msgspec.Struct):
    """Token ids to turn into text."""

    tokens: list[int]
    model: str = ""
    skip_special_tokens: bool = False


async def tokenize(frontend: Frontend, exchange: HttpExchange) -> web.StreamResponse:
    tokens = await frontend.input_processor.tokenize(await exchange.read(_request_of), exchange.account)
    return await exchange.send({"tokens": tokens, "count": len(tokens), "max_model_len": frontend.max_length})


async def detokenize(frontend: Frontend, exchange: HttpExchange) -> web.StreamResponse:
    body = await exchange.read(lambda data: json_body.convert(json_body.parse(data), DetokenizeBody, {}))
    await frontend.loras.resolve(body.model, "model")
    text = await frontend.detokenize(body.tokens, "tokens", skip_special_tokens=body.skip_special_tokens)
    return await exchange.send({"prompt": text})


def _request_of(data: bytes) -> Request:
    body = json_body.convert(json_body.parse(data), TokenizeBody, _UNSUPPORTED)
    options = Options(**{name: getattr(body, name) for name in PromptOptions.__struct_fields__})
    if body.messages is None and body.prompt is not None:
        return Request(body.prompt, options)
    if body.prompt is None and body.messages is not None:
        return Request(chat_of(body.messages), options, field_names={"prompt": "messages"})
    raise invalid("prompt", "or messages is required, and not both")

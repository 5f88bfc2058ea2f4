"""Serves a generating endpoint of any API, as one response or as server-sent events."""

import secrets
from collections.abc import Callable

from aiohttp import web

from ...frontend import Frontend
from ...inputs import validation
from .adapter import Generation
from .exchange import HttpExchange
from .keep_alive import KeepAlive

REQUEST_ID_HEADER = "X-Request-Id"


def assign_request_id(exchange: HttpExchange, prefix: str) -> str:
    """The caller's id or a new one. The response will carry it."""
    request_id = exchange.request.headers.get(REQUEST_ID_HEADER) or f"{prefix}-{secrets.token_hex(16)}"
    validation.check_request_id(request_id, REQUEST_ID_HEADER)
    exchange.headers[REQUEST_ID_HEADER] = request_id
    return request_id


async def generate(
    frontend: Frontend, parse: Callable[[bytes, str], Generation], id_prefix: str, exchange: HttpExchange
) -> web.StreamResponse:
    """`parse` takes the body and the request id. It runs on a thread if the body is large."""
    headers, account = exchange.request.headers, exchange.account
    request_id = assign_request_id(exchange, id_prefix)
    generation = await exchange.read(lambda body: parse(body, request_id))
    while_held = KeepAlive().sender(exchange) if generation.stream else None
    async with frontend.generate(generation.requests, headers, account, while_held) as outputs:
        if not generation.stream:
            return await exchange.send(generation.response(await outputs.collect()))
        last = b""
        async for delta in outputs:
            if delta.has_logprobs_or_states or (delta.sequence.request.repeats_prompt and delta.is_first):
                await exchange.send_large_events(await account.step(generation.events, delta))
            elif outputs.finished:  # it shares a write with the end of the stream
                last = b"".join(generation.events(delta))
            else:
                await exchange.send_events(b"".join(generation.events(delta)))
        return await exchange.end_events(last + generation.last_events(outputs.sequences))

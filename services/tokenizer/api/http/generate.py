"""Serves a generating endpoint of any API, as one response or as server-sent events."""

import secrets
from collections.abc import Callable

from aiohttp import web

from ...admission.budget import blocks
from ...frontend import Frontend
from ...inputs import validation
from ...protocol.resume import CallIdentity
from .adapter import Generation
from .event_ids import EventIds
from .exchange import HttpExchange
from .keep_alive import KeepAlive

REQUEST_ID_HEADER = "X-Request-Id"
Parse = Callable[[bytes, str, CallIdentity], Generation]  # takes the body and the request id


def assign_request_id(exchange: HttpExchange, prefix: str, unique: bytes = b"") -> str:
    """The caller's id or a new one, which is random unless `unique` is given. The response will carry it."""
    own = f"{prefix}-{(unique or secrets.token_bytes(16)).hex()}"
    request_id = exchange.request.headers.get(REQUEST_ID_HEADER) or own
    validation.check_request_id(request_id, REQUEST_ID_HEADER)
    exchange.headers[REQUEST_ID_HEADER] = request_id
    return request_id


async def generate(
    frontend: Frontend, parse: Parse, id_prefix: str, exchange: HttpExchange
) -> web.StreamResponse:
    """`parse` runs on a thread if the body is large."""
    headers, account, ids = exchange.request.headers, exchange.account, EventIds(exchange)
    request_id = assign_request_id(exchange, id_prefix, ids.request_key)

    def read(body: bytes) -> tuple[Generation, CallIdentity]:
        generation = parse(body, request_id, identity := ids.identify(body))
        return generation, ids.admit(identity, generation.requests, stream=generation.stream)

    generation, identity = await exchange.read(read)
    keep_alive = KeepAlive().sender(exchange)
    while_held = keep_alive if generation.stream else None
    async with frontend.generate(
        generation.requests, headers, account, while_held, identity=identity
    ) as outputs:
        if not generation.stream:
            return await exchange.send(generation.response(await outputs.collect()))
        last = b""
        async for delta in outputs:
            if delta.replayed:
                async for _ in account.sliced(blocks(await account.step(generation.events, delta))):
                    pass
                await keep_alive()
            elif delta.has_logprobs_or_states or (delta.sequence.request.repeats_prompt and delta.is_first):
                parts = await account.step(generation.events, delta)
                await exchange.send_large_events(ids.added_to_parts(parts, delta))
            elif outputs.finished:  # it shares a write with the end of the stream
                last = ids.added_to(b"".join(generation.events(delta)), delta)
            else:
                await exchange.send_events(ids.added_to(b"".join(generation.events(delta)), delta))
        return await exchange.end_events(
            last + ids.added_to(generation.last_events(outputs.sequences), final=True)
        )

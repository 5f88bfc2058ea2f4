"""/v1/sessions, which is our own addition."""

import msgspec
from aiohttp import web

from ...frontend import Frontend
from ..http import json_body
from ..http.exchange import HttpExchange


class SessionBody(msgspec.Struct):
    """For how long the session may stay unused."""

    ttl_seconds: float | None = None


async def open_session(frontend: Frontend, exchange: HttpExchange) -> web.StreamResponse:
    body = await exchange.read(
        lambda data: json_body.convert(json_body.parse(data) if data.strip() else {}, SessionBody, {})
    )
    session_id, ttl = await frontend.sessions.open(body.ttl_seconds, exchange.account.tenant)
    return await exchange.send({"id": session_id, "object": "session", "ttl_seconds": ttl})


async def close_session(frontend: Frontend, exchange: HttpExchange) -> web.StreamResponse:
    await frontend.sessions.close(session_id := exchange.request.match_info["id"], exchange.account.tenant)
    return await exchange.send({"id": session_id, "object": "session", "deleted": True})

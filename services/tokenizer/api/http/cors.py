"""Lets web pages from the origins in --cors-origins call the API."""

import re

from aiohttp import web
from aiohttp.typedefs import Handler

from kvbaton.errors import StartupError

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([\w.-]+|\[[0-9a-f:.]+\])(:\d+)?", re.ASCII)
_DEFAULT_PORT = re.compile(r"(?:(^http://.*):80|(^https://.*):443)$")
# The key travels in a header and never in a cookie, so wildcards are valid. They do not cover Authorization.
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, POST, DELETE",
    "Access-Control-Allow-Headers": "*, Authorization",
    "Access-Control-Max-Age": "600",
}


def allow_origins(app: web.Application, setting: str | None) -> None:
    """Call this once the key check is among the middlewares: a preflight carries no key, and is answered first."""
    origins = {_origin(entry.strip()) for entry in (setting or "").split(",") if entry.strip()}
    if not origins:
        return

    def allowed(request: web.Request) -> str | None:
        origin = request.headers.get("Origin")
        return "*" if "*" in origins else origin if origin in origins else None

    @web.middleware
    async def preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if (
            request.method == "OPTIONS"
            and "Access-Control-Request-Method" in request.headers
            and allowed(request)
        ):
            return web.Response(status=204, headers=_PREFLIGHT)
        return await handler(request)

    async def on_response(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if origin := allowed(request):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "*"

    app.middlewares.insert(0, preflight)
    app.on_response_prepare.append(on_response)


def _origin(entry: str) -> str:
    """As a browser writes it: in lower case, with no slash at the end and no default port."""
    origin = entry.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise StartupError(
            f"--cors-origins must list origins such as https://example.com, or `*`, not {entry!r}"
        )
    return _DEFAULT_PORT.sub(r"\1\2", origin)

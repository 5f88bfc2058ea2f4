"""The mesh token: the secret that a service shows with each call to another."""

import hmac
from typing import Any

import grpc

from kvbaton.config.settings import CommonSettings
from kvbaton.config.watched_file import WatchedFile
from kvbaton.errors import StartupError

HEADER = "kvbaton-mesh-token"


def same_secret(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


class MeshTokens(grpc.aio.ServerInterceptor):
    """As an interceptor, it checks each call when that starts. So a call outlives the token that opened it."""

    def __init__(self, settings: CommonSettings) -> None:
        token, path = (settings.mesh_token or "").strip(), settings.mesh_token_file
        if token and path:
            raise StartupError("--mesh-token and --mesh-token-file both give the token; set one")
        if not (token.isascii() and token.isprintable()):
            raise StartupError("--mesh-token must be printable ASCII")
        self._fixed = [token] if token else []
        self._file = WatchedFile(path, "--mesh-token-file", _parse) if path else None

    @property
    def accepted(self) -> list[str]:
        """The first is the one to show."""
        return self._file.value if self._file else self._fixed

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get(HEADER, "")
        if not handler_call_details.method.startswith("/kvbaton.") or any(
            same_secret(given, token) for token in self.accepted
        ):
            return await continuation(handler_call_details)

        async def refuse(_: Any, context: grpc.aio.ServicerContext) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing --mesh-token")

        return grpc.stream_stream_rpc_method_handler(refuse)


def _parse(data: bytes) -> list[str]:
    """No error quotes the file. A comment must not become a token that anyone could guess."""
    tokens = []
    for number, line in enumerate(data.decode("utf-8-sig", errors="replace").split("\n"), 1):
        if (token := line.strip()) and not token.startswith("#"):
            if not (token.isascii() and token.isprintable()):
                raise ValueError(f"line {number} is not printable ASCII")
            tokens.append(token)
    if not tokens:
        raise ValueError("it has no token; write one on each line, and start none with #")
    return tokens

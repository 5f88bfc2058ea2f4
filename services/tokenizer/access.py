"""Who may call what: the API key, the admin key, and loopback."""

from typing import Any
from urllib.parse import unquote

import grpc

from kvbaton.errors import RequestError, StartupError
from kvbaton.rpc import is_loopback, same_secret
from kvbaton.settings import FrontDoorSettings


class Access:
    def __init__(self, settings: FrontDoorSettings) -> None:
        self._api_key = _clean(settings.api_key, "--api-key")
        self._admin_key = _clean(settings.admin_key, "--admin-key")

    def check_inference(self, authorization: str) -> None:
        if self._api_key is not None:
            _check_bearer(authorization, self._api_key, "API key")

    def check_admin(self, authorization: str, peer: str) -> None:
        """`peer` is as gRPC gives it: `ipv4:127.0.0.1:5000`, or `ipv6:%5B::1%5D:5000`."""
        if self._admin_key is not None:
            _check_bearer(authorization, self._admin_key, "admin key")
        elif not is_loopback(unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")):
            message = "admin calls are taken from loopback only, unless the server has an --admin-key"
            raise RequestError(grpc.StatusCode.PERMISSION_DENIED, message)


def _clean(key: str | None, flag: str) -> str | None:
    if key is None:
        return None
    key = key.strip()  # a secret that was read from a file ends in a newline
    if not (key and key.isascii() and key.isprintable()):
        raise StartupError(f"{flag} must be printable ASCII")
    return key


def _check_bearer(authorization: str, key: str, name: str) -> None:
    scheme, _, given = authorization.partition(" ")
    if not (scheme.lower() == "bearer" and given.isascii() and same_secret(given.strip(), key)):
        message = f"wrong or missing {name}; send it as `authorization: Bearer KEY`"
        raise RequestError(grpc.StatusCode.UNAUTHENTICATED, message)


class GrpcGuard(grpc.aio.ServerInterceptor):
    """Leaves health and reflection open."""

    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        method = handler_call_details.method
        authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")
        handler = await continuation(handler_call_details)
        if handler is None or not method.startswith("/kvbaton."):
            return handler
        if method.startswith("/kvbaton.v1.Admin/"):
            return self._guard_admin(handler, authorization)
        try:
            self._access.check_inference(authorization)
        except RequestError as error:
            return _refusal(error)
        return handler

    def _guard_admin(self, handler: Any, authorization: str) -> Any:
        """The peer is known only inside a handler. One that streams its responses must write them."""
        sides = (handler.request_streaming, handler.response_streaming)
        kind = "_".join("stream" if streams else "unary" for streams in sides)

        async def guarded(request: Any, context: grpc.aio.ServicerContext) -> Any:
            try:
                self._access.check_admin(authorization, context.peer())
            except RequestError as error:
                await context.abort(error.code, error.message)
            return await getattr(handler, kind)(request, context)

        return getattr(grpc, f"{kind}_rpc_method_handler")(
            guarded, handler.request_deserializer, handler.response_serializer
        )


def _refusal(error: RequestError) -> Any:
    async def refuse(_: Any, context: grpc.aio.ServicerContext) -> None:
        await context.abort(error.code, error.message)

    return grpc.stream_stream_rpc_method_handler(refuse)

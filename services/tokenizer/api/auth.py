"""Who may call what: API keys, the admin key, and loopback."""

import inspect
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError

from kvbaton.config.settings import ApiServerSettings
from kvbaton.config.watched_file import WatchedFile
from kvbaton.errors import RequestError, StartupError
from kvbaton.rpc.server import is_loopback, same_secret

from .. import metrics
from ..admission.uploads import UploadPool
from ..protocol.tenant import EVERYONE, Tenant
from .grpc.exchange import Context, receive, receive_only, upload_pool
from .keys_file import Keys, digest_of, is_key, parse_keys
from .refusals import record_refusal

_OTHER_UPLOADS = 8  # messages that are read at once for each service but Inference


class Access:
    """Checks the credentials of inference calls and admin calls."""

    def __init__(self, settings: ApiServerSettings) -> None:
        api_key = _clean(settings.api_key, "--api-key")
        self._admin_key = _clean(settings.admin_key, "--admin-key")
        self._keys: Keys = {digest_of(api_key): EVERYONE} if api_key else {}
        self._file = None
        if settings.api_keys:
            file = self._file = WatchedFile(
                settings.api_keys,
                "--api-keys",
                partial(parse_keys, default_key=api_key, admin_key=self._admin_key),
            )
            metrics.KEYS_REJECTED.set_function(lambda: file.error is not None)
        self._open = not (self._keys or self._file)

    def tenant_of(self, authorization: str) -> Tenant:
        """Raises unless the caller may make inference calls."""
        if self._open:
            return EVERYONE
        keys = self._file.value if self._file else self._keys
        if (tenant := keys.get(digest_of(_bearer(authorization)))) is None:
            raise _unauthenticated("API key")
        return tenant

    def check_metrics(self, authorization: str) -> None:
        """Metrics show what every tenant does, so an API key is not enough."""
        if not (self._open or (self._admin_key and same_secret(_bearer(authorization), self._admin_key))):
            message = "with API keys, /metrics needs the --admin-key here, and no key on the API server's metrics port"
            raise RequestError(grpc.StatusCode.UNAUTHENTICATED, message)

    def check_admin(self, authorization: str, peer: str) -> None:
        """`peer` is as gRPC gives it: `ipv4:127.0.0.1:5000`, or `ipv6:%5B::1%5D:5000`."""
        if self._admin_key is not None:
            if not same_secret(_bearer(authorization), self._admin_key):
                raise _unauthenticated("admin key")
        elif not is_loopback(unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")):
            message = "admin calls are taken from loopback only, unless the server has an --admin-key"
            raise RequestError(grpc.StatusCode.PERMISSION_DENIED, message)


def _clean(key: str | None, flag: str) -> str | None:
    if key is None:
        return None
    key = key.strip()  # a secret that was read from a file ends in a newline
    if not is_key(key):
        raise StartupError(f"{flag} must be printable ASCII")
    return key


def _bearer(authorization: str) -> str:
    scheme, _, given = authorization.partition(" ")
    return given.strip() if scheme.lower() == "bearer" and given.isascii() else ""


def _unauthenticated(name: str) -> RequestError:
    message = f"wrong or missing {name}; send it as `authorization: Bearer KEY`"
    return RequestError(grpc.StatusCode.UNAUTHENTICATED, message)


class GrpcGuard(grpc.aio.ServerInterceptor):
    """Checks a call's key before its message is read. Health and reflection need none."""

    def __init__(self, access: Access) -> None:
        self._access = access
        # By service, so that stalled calls to one hold up no other.
        self._pools = defaultdict[str, UploadPool](lambda: upload_pool(_OTHER_UPLOADS))

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        method = handler_call_details.method  # one of ours, once it has a handler
        service = method.rpartition("/")[0].lstrip("/")
        authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")
        handler = await continuation(handler_call_details)
        if handler is None:
            return None
        if service != "kvbaton.v1.Inference":
            return self._guarded(handler, service, method, authorization)
        try:
            self._access.tenant_of(authorization)
        except RequestError as error:
            return _refusal(method, error)
        return handler

    def _guarded(self, handler: Any, service: str, method: str, authorization: str) -> Any:
        """Served as a stream, because gRPC reads a lone message before its handler runs and knows the peer."""
        sides = (handler.request_streaming, handler.response_streaming)
        serve = getattr(handler, "_".join("stream" if streams else "unary" for streams in sides))
        pool, parse, admin = (
            self._pools[service],
            handler.request_deserializer,
            service == "kvbaton.v1.Admin",
        )

        async def messages(context: Context) -> AsyncIterator[Any]:
            while (data := await receive(context, pool)) is not None:
                yield parse(data)

        async def guarded(stream: AsyncIterator[bytes], context: Context) -> None:
            try:
                if admin:
                    self._access.check_admin(authorization, context.peer())
                if not handler.request_streaming:
                    request = parse(await receive_only(context, pool))
                else:  # an operator's stream of weights may pause for long
                    request = (parse(data) async for data in stream) if admin else messages(context)
                response = serve(request, context)
                if inspect.isasyncgen(response):
                    async for message in response:
                        await context.write(message)
                elif (message := await response) is not None:
                    await context.write(message)
            except RequestError as error:
                await _refuse(context, method, error)
            except DecodeError:
                await _refuse(
                    context,
                    method,
                    RequestError(grpc.StatusCode.INVALID_ARGUMENT, "the message is not valid"),
                )

        return grpc.stream_stream_rpc_method_handler(guarded, None, handler.response_serializer)


async def _refuse(context: Context, method: str, error: RequestError) -> None:
    record_refusal(method, error)
    await context.abort(error.code, error.message)


def _refusal(method: str, error: RequestError) -> Any:
    async def refuse(_: Any, context: Context) -> None:
        await _refuse(context, method, error)

    return grpc.stream_stream_rpc_method_handler(refuse)

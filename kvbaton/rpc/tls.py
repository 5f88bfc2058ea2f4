"""Certificates that are renewed while a service runs, and the servers and channels that follow them."""

import asyncio
import logging
import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partialmethod
from typing import Any, NamedTuple, Self

import grpc

from kvbaton.config.watched_file import RECHECK_SECONDS, WatchedFile
from kvbaton.errors import StartupError

log = logging.getLogger(__name__)


class Pem(NamedTuple):
    """The contents of the files."""

    cert: bytes
    key: bytes
    ca: bytes | None = None


class Certificates:
    """The files of `--NAME-cert`, `--NAME-key` and, for mutual TLS, `--NAME-ca`.

    They are rewritten one by one, so new contents count only once they fit together.
    """

    def __init__(self, name: str, *paths: str) -> None:
        self._name = name
        self._files = [
            WatchedFile(path, f"--{name}-{part}", bytes)
            for path, part in zip(paths, Pem._fields, strict=False)
        ]
        self._seen = self._read()
        self._current = self._seen, self._load(self._seen)

    @classmethod
    def named(cls, name: str, *paths: str | None) -> Self | None:
        """None if no file is named."""
        if not any(paths):
            return None
        if not all(paths):
            *others, last = (f"--{name}-{part}" for part in Pem._fields[: len(paths)])
            raise StartupError(f"{', '.join(others)} and {last} go together")
        return cls(name, *map(str, paths))

    def pem(self) -> Pem:
        return self._refreshed()[0]

    def grpc_server(self) -> grpc.ServerCredentials:
        """With an authority, callers must show a certificate that it has signed."""

        def configuration() -> grpc.ServerCertificateConfiguration:
            pem = self.pem()
            return grpc.ssl_server_certificate_configuration([(pem.key, pem.cert)], pem.ca)

        return grpc.dynamic_ssl_server_credentials(configuration(), configuration, self.pem().ca is not None)

    def http_server(self) -> ssl.SSLContext:
        # OpenSSL calls this in every handshake, also in one that names no host.
        def renew(connection: Any, *_: object) -> None:
            connection.context = self._refreshed()[1]

        context = self._load(self.pem())
        context.sni_callback = renew
        return context

    def _read(self) -> Pem:
        return Pem(*(file.value for file in self._files))

    def _refreshed(self) -> tuple[Pem, ssl.SSLContext]:
        if (pem := self._read()) != self._seen:
            self._seen = pem
            try:
                self._current = pem, self._load(pem)
            except StartupError as error:
                log.error("%s; the certificate from before stays in force", error)
        return self._current

    def _load(self, pem: Pem) -> ssl.SSLContext:
        context, name = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self._name
        try:
            with _as_file(pem.cert) as cert, _as_file(pem.key) as key:
                context.load_cert_chain(cert, key, password="")
        except OSError as error:
            raise StartupError(
                f"--{name}-cert and --{name}-key must name a PEM certificate and its key: {error}"
            ) from None
        if pem.ca is not None:
            try:
                with _as_file(pem.ca) as ca:
                    context.load_verify_locations(ca)
            except OSError as error:
                raise StartupError(f"--{name}-ca must name a PEM certificate: {error}") from None
        return context


@contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """The ssl module takes only paths, and the real file may have changed again since it was read."""
    with os.fdopen(os.memfd_create("pem"), "wb", buffering=0) as file:
        file.write(data)
        yield f"/proc/self/fd/{file.fileno()}"


class RenewingChannel:
    """A channel whose new calls use the newest certificates. A gRPC channel keeps those that it was made with.

    Calls that are open stay on their old channel, whose connection gRPC closes once it has long been idle.
    """

    def __init__(self, certificates: Certificates, connect: Callable[[Any], grpc.aio.Channel]) -> None:
        self._certificates, self._connect = certificates, connect
        self._channels: dict[Pem, grpc.aio.Channel] = {}
        self._closed = False

    def _current(self) -> grpc.aio.Channel:
        if self._closed:
            raise grpc.aio.UsageError("Channel is closed.")
        if (pem := self._certificates.pem()) not in self._channels:
            self._channels[pem] = self._connect(grpc.ssl_channel_credentials(pem.ca, pem.key, pem.cert))
        return self._channels[pem]

    def _method(self, kind: str, *method: Any, **coding: Any) -> Callable[..., Any]:
        return lambda *args, **options: getattr(self._current(), kind)(*method, **coding)(*args, **options)

    unary_unary = partialmethod(_method, "unary_unary")
    unary_stream = partialmethod(_method, "unary_stream")
    stream_unary = partialmethod(_method, "stream_unary")
    stream_stream = partialmethod(_method, "stream_stream")

    async def channel_ready(self) -> None:
        while True:
            with suppress(TimeoutError):  # it may be the certificate that keeps it from connecting
                async with asyncio.timeout(RECHECK_SECONDS):
                    return await self._current().channel_ready()

    async def close(self) -> None:
        self._closed = True
        for channel in self._channels.values():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

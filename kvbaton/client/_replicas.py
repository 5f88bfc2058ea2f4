"""A client's channels: one for each API server that it was given."""

import math
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from ..v1 import admin_pb2_grpc, inference_pb2_grpc

Metadata = tuple[tuple[str, str], ...]
PING_MS, PING_TIMEOUT_MS = 5_000, 10_000  # while a call is open; they find a server that is frozen or cut off
RECONNECT_SECONDS = 5.0


class Replicas:
    """All calls go to the current replica, until one of them finds it dead."""

    def __init__(
        self, module: Any, addresses: Sequence[str], patience: float, *, tls: bool, ca_file: str | Path | None
    ) -> None:
        """`module` makes the channels. A call waits for a replica for `patience` seconds."""
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.keepalive_time_ms", PING_MS),
            ("grpc.keepalive_timeout_ms", PING_TIMEOUT_MS),
            ("grpc.http2.ping_timeout_ms", PING_TIMEOUT_MS),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            # Despite its name, this is the limit on one attempt to connect.
            ("grpc.min_reconnect_backoff_ms", PING_TIMEOUT_MS),
            ("grpc.dns_min_time_between_resolutions_ms", 1000),
            ("grpc.use_local_subchannel_pool", 1),  # or a new channel would share the old one's connection
        ]
        self._open = partial(module.insecure_channel, options=options)
        if tls or ca_file:
            credentials = grpc.ssl_channel_credentials(Path(ca_file).read_bytes() if ca_file else None)
            self._open = partial(module.secure_channel, credentials=credentials, options=options)
        self.count, self.patience = len(addresses), patience
        self.channels: list[Any] = []  # with those that were replaced, which may still have calls
        self.current = 0
        self.answered = False  # some replica has, at some time
        self.closed = False
        self._addresses = addresses
        self._methods = [self._connect(address) for address in addresses]
        self._renewed = [-math.inf] * self.count

    def method(self, replica: int, name: str) -> Any:
        return self._methods[replica][name]

    def pass_over(self, replica: int) -> None:
        """Many calls fail together, and only the first of them moves the client on."""
        if self.current == replica:
            self.current = (replica + 1) % self.count

    def reconnect(self, replica: int) -> None:
        """The address may be a load balancer's, which picks a server for each connection."""
        if time.monotonic() - self._renewed[replica] > RECONNECT_SECONDS and not self.closed:
            self._renewed[replica] = time.monotonic()
            self._methods[replica] = self._connect(self._addresses[replica])

    def _connect(self, address: str) -> dict[str, Any]:
        self.channels.append(channel := self._open(address))
        return vars(inference_pb2_grpc.InferenceStub(channel)) | vars(admin_pb2_grpc.AdminStub(channel))

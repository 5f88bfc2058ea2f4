from collections.abc import Iterable as _Iterable
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar

from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from google.protobuf.internal import containers as _containers

DESCRIPTOR: _descriptor.FileDescriptor

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("queued", "warnings", "workers")
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    queued: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(
        self,
        workers: _Iterable[WorkerStatus | _Mapping] | None = ...,
        queued: int | None = ...,
        warnings: _Iterable[str] | None = ...,
    ) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = (
        "address",
        "fingerprint",
        "id",
        "metrics_address",
        "pages",
        "pages_cached",
        "pages_held",
        "pages_quarantined",
        "pages_received",
        "pid",
        "retractions",
        "role",
        "running",
        "state",
        "transport",
        "waiting",
    )
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: str | None = ..., value: str | None = ...) -> None: ...

    ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    PAGES_HELD_FIELD_NUMBER: _ClassVar[int]
    PAGES_CACHED_FIELD_NUMBER: _ClassVar[int]
    PAGES_QUARANTINED_FIELD_NUMBER: _ClassVar[int]
    PAGES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    RETRACTIONS_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    METRICS_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    id: str
    role: str
    pid: int
    state: str
    transport: str
    running: int
    waiting: int
    pages: int
    pages_held: int
    pages_cached: int
    pages_quarantined: int
    pages_received: int
    retractions: int
    address: str
    metrics_address: str
    fingerprint: _containers.ScalarMap[str, str]
    def __init__(
        self,
        id: str | None = ...,
        role: str | None = ...,
        pid: int | None = ...,
        state: str | None = ...,
        transport: str | None = ...,
        running: int | None = ...,
        waiting: int | None = ...,
        pages: int | None = ...,
        pages_held: int | None = ...,
        pages_cached: int | None = ...,
        pages_quarantined: int | None = ...,
        pages_received: int | None = ...,
        retractions: int | None = ...,
        address: str | None = ...,
        metrics_address: str | None = ...,
        fingerprint: _Mapping[str, str] | None = ...,
    ) -> None: ...

class FlushCacheRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FlushCacheResponse(_message.Message):
    __slots__ = ("pages",)
    PAGES_FIELD_NUMBER: _ClassVar[int]
    pages: int
    def __init__(self, pages: int | None = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ("worker",)
    WORKER_FIELD_NUMBER: _ClassVar[int]
    worker: str
    def __init__(self, worker: str | None = ...) -> None: ...

class DrainResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

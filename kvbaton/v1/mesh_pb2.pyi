from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar

from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper

DESCRIPTOR: _descriptor.FileDescriptor

class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROLE_UNSPECIFIED: _ClassVar[Role]
    ROLE_PREFILL: _ClassVar[Role]
    ROLE_DECODE: _ClassVar[Role]
    ROLE_UNIFIED: _ClassVar[Role]

class WorkerState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WORKER_STATE_UNSPECIFIED: _ClassVar[WorkerState]
    WORKER_STATE_STARTING: _ClassVar[WorkerState]
    WORKER_STATE_READY: _ClassVar[WorkerState]
    WORKER_STATE_DRAINING: _ClassVar[WorkerState]

ROLE_UNSPECIFIED: Role
ROLE_PREFILL: Role
ROLE_DECODE: Role
ROLE_UNIFIED: Role
WORKER_STATE_UNSPECIFIED: WorkerState
WORKER_STATE_STARTING: WorkerState
WORKER_STATE_READY: WorkerState
WORKER_STATE_DRAINING: WorkerState

class Peer(_message.Message):
    __slots__ = ("address", "id", "incarnation")
    ID_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    id: str
    incarnation: str
    address: str
    def __init__(
        self, id: str | None = ..., incarnation: str | None = ..., address: str | None = ...
    ) -> None: ...

class Load(_message.Message):
    __slots__ = (
        "flushes",
        "kv_tokens",
        "pages_cached",
        "pages_held",
        "pages_quarantined",
        "pages_received",
        "prefill_tokens",
        "retractions",
        "running",
        "waiting",
    )
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAGES_HELD_FIELD_NUMBER: _ClassVar[int]
    PAGES_CACHED_FIELD_NUMBER: _ClassVar[int]
    PAGES_QUARANTINED_FIELD_NUMBER: _ClassVar[int]
    PAGES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    RETRACTIONS_FIELD_NUMBER: _ClassVar[int]
    FLUSHES_FIELD_NUMBER: _ClassVar[int]
    running: int
    waiting: int
    prefill_tokens: int
    kv_tokens: int
    pages_held: int
    pages_cached: int
    pages_quarantined: int
    pages_received: int
    retractions: int
    flushes: int
    def __init__(
        self,
        running: int | None = ...,
        waiting: int | None = ...,
        prefill_tokens: int | None = ...,
        kv_tokens: int | None = ...,
        pages_held: int | None = ...,
        pages_cached: int | None = ...,
        pages_quarantined: int | None = ...,
        pages_received: int | None = ...,
        retractions: int | None = ...,
        flushes: int | None = ...,
    ) -> None: ...

class Member(_message.Message):
    __slots__ = (
        "beat",
        "fingerprint",
        "load",
        "max_length",
        "max_running",
        "metrics_address",
        "page_size",
        "pages",
        "peer",
        "pid",
        "prefix_cache",
        "reserve_tokens",
        "role",
        "state",
        "transport",
    )
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: str | None = ..., value: str | None = ...) -> None: ...

    PEER_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_RUNNING_FIELD_NUMBER: _ClassVar[int]
    RESERVE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    METRICS_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    BEAT_FIELD_NUMBER: _ClassVar[int]
    PREFIX_CACHE_FIELD_NUMBER: _ClassVar[int]
    peer: Peer
    role: Role
    state: WorkerState
    fingerprint: _containers.ScalarMap[str, str]
    max_length: int
    pages: int
    page_size: int
    max_running: int
    reserve_tokens: int
    load: Load
    transport: str
    pid: int
    metrics_address: str
    beat: int
    prefix_cache: bool
    def __init__(
        self,
        peer: Peer | _Mapping | None = ...,
        role: Role | str | None = ...,
        state: WorkerState | str | None = ...,
        fingerprint: _Mapping[str, str] | None = ...,
        max_length: int | None = ...,
        pages: int | None = ...,
        page_size: int | None = ...,
        max_running: int | None = ...,
        reserve_tokens: int | None = ...,
        load: Load | _Mapping | None = ...,
        transport: str | None = ...,
        pid: int | None = ...,
        metrics_address: str | None = ...,
        beat: int | None = ...,
        prefix_cache: bool | None = ...,
    ) -> None: ...

class Room(_message.Message):
    __slots__ = ("bootstrap_host", "bootstrap_room")
    BOOTSTRAP_HOST_FIELD_NUMBER: _ClassVar[int]
    BOOTSTRAP_ROOM_FIELD_NUMBER: _ClassVar[int]
    bootstrap_host: str
    bootstrap_room: int
    def __init__(self, bootstrap_host: str | None = ..., bootstrap_room: int | None = ...) -> None: ...

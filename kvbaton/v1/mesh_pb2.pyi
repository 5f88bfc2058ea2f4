from kvbaton.v1 import admin_pb2 as _admin_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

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
    WORKER_STATE_PAUSED: _ClassVar[WorkerState]
    WORKER_STATE_UPDATING: _ClassVar[WorkerState]
    WORKER_STATE_RELEASED: _ClassVar[WorkerState]
    WORKER_STATE_STALE: _ClassVar[WorkerState]
ROLE_UNSPECIFIED: Role
ROLE_PREFILL: Role
ROLE_DECODE: Role
ROLE_UNIFIED: Role
WORKER_STATE_UNSPECIFIED: WorkerState
WORKER_STATE_STARTING: WorkerState
WORKER_STATE_READY: WorkerState
WORKER_STATE_DRAINING: WorkerState
WORKER_STATE_PAUSED: WorkerState
WORKER_STATE_UPDATING: WorkerState
WORKER_STATE_RELEASED: WorkerState
WORKER_STATE_STALE: WorkerState

class Peer(_message.Message):
    __slots__ = ("id", "incarnation", "address", "tp", "pp")
    ID_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TP_FIELD_NUMBER: _ClassVar[int]
    PP_FIELD_NUMBER: _ClassVar[int]
    id: str
    incarnation: str
    address: str
    tp: int
    pp: int
    def __init__(self, id: _Optional[str] = ..., incarnation: _Optional[str] = ..., address: _Optional[str] = ..., tp: _Optional[int] = ..., pp: _Optional[int] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("running", "waiting", "prefill_tokens", "kv_tokens", "pages_held", "pages_cached", "pages_quarantined", "pages_received", "retractions", "flushes", "tiers", "streams", "stream_tokens")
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
    TIERS_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    STREAM_TOKENS_FIELD_NUMBER: _ClassVar[int]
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
    tiers: _containers.RepeatedCompositeFieldContainer[_admin_pb2.CacheTier]
    streams: int
    stream_tokens: int
    def __init__(self, running: _Optional[int] = ..., waiting: _Optional[int] = ..., prefill_tokens: _Optional[int] = ..., kv_tokens: _Optional[int] = ..., pages_held: _Optional[int] = ..., pages_cached: _Optional[int] = ..., pages_quarantined: _Optional[int] = ..., pages_received: _Optional[int] = ..., retractions: _Optional[int] = ..., flushes: _Optional[int] = ..., tiers: _Optional[_Iterable[_Union[_admin_pb2.CacheTier, _Mapping]]] = ..., streams: _Optional[int] = ..., stream_tokens: _Optional[int] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("peer", "role", "state", "fingerprint", "max_length", "pages", "page_size", "max_running", "reserve_tokens", "load", "transport", "pid", "metrics_address", "beat", "prefix_cache", "adapters", "released", "requested", "effective", "hybrid", "step_costs", "deployed_role", "fixed_role", "dp", "page_bytes", "link_speed", "pair_link_speed")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class AdaptersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class RequestedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class EffectiveEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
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
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    REQUESTED_FIELD_NUMBER: _ClassVar[int]
    EFFECTIVE_FIELD_NUMBER: _ClassVar[int]
    HYBRID_FIELD_NUMBER: _ClassVar[int]
    STEP_COSTS_FIELD_NUMBER: _ClassVar[int]
    DEPLOYED_ROLE_FIELD_NUMBER: _ClassVar[int]
    FIXED_ROLE_FIELD_NUMBER: _ClassVar[int]
    DP_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    LINK_SPEED_FIELD_NUMBER: _ClassVar[int]
    PAIR_LINK_SPEED_FIELD_NUMBER: _ClassVar[int]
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
    adapters: _containers.ScalarMap[str, str]
    released: _containers.RepeatedScalarFieldContainer[str]
    requested: _containers.ScalarMap[str, str]
    effective: _containers.ScalarMap[str, str]
    hybrid: HybridSpec
    step_costs: bytes
    deployed_role: Role
    fixed_role: bool
    dp: int
    page_bytes: int
    link_speed: float
    pair_link_speed: float
    def __init__(self, peer: _Optional[_Union[Peer, _Mapping]] = ..., role: _Optional[_Union[Role, str]] = ..., state: _Optional[_Union[WorkerState, str]] = ..., fingerprint: _Optional[_Mapping[str, str]] = ..., max_length: _Optional[int] = ..., pages: _Optional[int] = ..., page_size: _Optional[int] = ..., max_running: _Optional[int] = ..., reserve_tokens: _Optional[int] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., transport: _Optional[str] = ..., pid: _Optional[int] = ..., metrics_address: _Optional[str] = ..., beat: _Optional[int] = ..., prefix_cache: _Optional[bool] = ..., adapters: _Optional[_Mapping[str, str]] = ..., released: _Optional[_Iterable[str]] = ..., requested: _Optional[_Mapping[str, str]] = ..., effective: _Optional[_Mapping[str, str]] = ..., hybrid: _Optional[_Union[HybridSpec, _Mapping]] = ..., step_costs: _Optional[bytes] = ..., deployed_role: _Optional[_Union[Role, str]] = ..., fixed_role: _Optional[bool] = ..., dp: _Optional[int] = ..., page_bytes: _Optional[int] = ..., link_speed: _Optional[float] = ..., pair_link_speed: _Optional[float] = ...) -> None: ...

class HybridSpec(_message.Message):
    __slots__ = ("only", "window", "window_groups", "state_pages")
    ONLY_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    WINDOW_GROUPS_FIELD_NUMBER: _ClassVar[int]
    STATE_PAGES_FIELD_NUMBER: _ClassVar[int]
    only: bool
    window: int
    window_groups: int
    state_pages: int
    def __init__(self, only: _Optional[bool] = ..., window: _Optional[int] = ..., window_groups: _Optional[int] = ..., state_pages: _Optional[int] = ...) -> None: ...

class PrefixSource(_message.Message):
    __slots__ = ("peer", "tokens")
    PEER_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    peer: Peer
    tokens: int
    def __init__(self, peer: _Optional[_Union[Peer, _Mapping]] = ..., tokens: _Optional[int] = ...) -> None: ...

class Room(_message.Message):
    __slots__ = ("bootstrap_host", "bootstrap_room")
    BOOTSTRAP_HOST_FIELD_NUMBER: _ClassVar[int]
    BOOTSTRAP_ROOM_FIELD_NUMBER: _ClassVar[int]
    bootstrap_host: str
    bootstrap_room: int
    def __init__(self, bootstrap_host: _Optional[str] = ..., bootstrap_room: _Optional[int] = ...) -> None: ...

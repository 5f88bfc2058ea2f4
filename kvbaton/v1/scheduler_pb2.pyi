from kvbaton.v1 import mesh_pb2 as _mesh_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Refusal(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REFUSAL_UNSPECIFIED: _ClassVar[Refusal]
    REFUSAL_QUEUE_FULL: _ClassVar[Refusal]
    REFUSAL_NO_WORKER: _ClassVar[Refusal]
    REFUSAL_TOO_LONG: _ClassVar[Refusal]
REFUSAL_UNSPECIFIED: Refusal
REFUSAL_QUEUE_FULL: Refusal
REFUSAL_NO_WORKER: Refusal
REFUSAL_TOO_LONG: Refusal

class PlaceRequest(_message.Message):
    __slots__ = ("model", "routes", "releases", "abort_results", "usage")
    class ModelEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ROUTES_FIELD_NUMBER: _ClassVar[int]
    RELEASES_FIELD_NUMBER: _ClassVar[int]
    ABORT_RESULTS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    model: _containers.ScalarMap[str, str]
    routes: _containers.RepeatedCompositeFieldContainer[RouteRequest]
    releases: _containers.RepeatedCompositeFieldContainer[Release]
    abort_results: _containers.RepeatedCompositeFieldContainer[AbortResult]
    usage: _containers.RepeatedCompositeFieldContainer[UsageReport]
    def __init__(self, model: _Optional[_Mapping[str, str]] = ..., routes: _Optional[_Iterable[_Union[RouteRequest, _Mapping]]] = ..., releases: _Optional[_Iterable[_Union[Release, _Mapping]]] = ..., abort_results: _Optional[_Iterable[_Union[AbortResult, _Mapping]]] = ..., usage: _Optional[_Iterable[_Union[UsageReport, _Mapping]]] = ...) -> None: ...

class RouteRequest(_message.Message):
    __slots__ = ("id", "length", "max_new_tokens", "priority", "blocks", "fingerprint", "avoid", "migration", "needs_prefill", "age", "traceparent", "suspects", "no_handoff", "near", "adapter", "call", "isolated", "patient", "tenant", "weight")
    ID_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    MAX_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    AVOID_FIELD_NUMBER: _ClassVar[int]
    MIGRATION_FIELD_NUMBER: _ClassVar[int]
    NEEDS_PREFILL_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    SUSPECTS_FIELD_NUMBER: _ClassVar[int]
    NO_HANDOFF_FIELD_NUMBER: _ClassVar[int]
    NEAR_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    ISOLATED_FIELD_NUMBER: _ClassVar[int]
    PATIENT_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    id: int
    length: int
    max_new_tokens: int
    priority: int
    blocks: _containers.RepeatedScalarFieldContainer[int]
    fingerprint: str
    avoid: _containers.RepeatedScalarFieldContainer[str]
    migration: bool
    needs_prefill: bool
    age: float
    traceparent: str
    suspects: _containers.RepeatedScalarFieldContainer[str]
    no_handoff: bool
    near: _containers.RepeatedScalarFieldContainer[str]
    adapter: str
    call: int
    isolated: bool
    patient: bool
    tenant: str
    weight: float
    def __init__(self, id: _Optional[int] = ..., length: _Optional[int] = ..., max_new_tokens: _Optional[int] = ..., priority: _Optional[int] = ..., blocks: _Optional[_Iterable[int]] = ..., fingerprint: _Optional[str] = ..., avoid: _Optional[_Iterable[str]] = ..., migration: _Optional[bool] = ..., needs_prefill: _Optional[bool] = ..., age: _Optional[float] = ..., traceparent: _Optional[str] = ..., suspects: _Optional[_Iterable[str]] = ..., no_handoff: _Optional[bool] = ..., near: _Optional[_Iterable[str]] = ..., adapter: _Optional[str] = ..., call: _Optional[int] = ..., isolated: _Optional[bool] = ..., patient: _Optional[bool] = ..., tenant: _Optional[str] = ..., weight: _Optional[float] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("id", "prefill_only", "blocks", "generated")
    ID_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ONLY_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    GENERATED_FIELD_NUMBER: _ClassVar[int]
    id: int
    prefill_only: bool
    blocks: _containers.RepeatedScalarFieldContainer[int]
    generated: int
    def __init__(self, id: _Optional[int] = ..., prefill_only: _Optional[bool] = ..., blocks: _Optional[_Iterable[int]] = ..., generated: _Optional[int] = ...) -> None: ...

class PlaceResponse(_message.Message):
    __slots__ = ("placements", "fleet", "aborts", "earlier_aborts", "usage")
    PLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    FLEET_FIELD_NUMBER: _ClassVar[int]
    ABORTS_FIELD_NUMBER: _ClassVar[int]
    EARLIER_ABORTS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    placements: _containers.RepeatedCompositeFieldContainer[Placement]
    fleet: Fleet
    aborts: _containers.RepeatedCompositeFieldContainer[RelayedAbort]
    earlier_aborts: _containers.RepeatedCompositeFieldContainer[EarlierAbort]
    usage: _containers.RepeatedCompositeFieldContainer[UsageReport]
    def __init__(self, placements: _Optional[_Iterable[_Union[Placement, _Mapping]]] = ..., fleet: _Optional[_Union[Fleet, _Mapping]] = ..., aborts: _Optional[_Iterable[_Union[RelayedAbort, _Mapping]]] = ..., earlier_aborts: _Optional[_Iterable[_Union[EarlierAbort, _Mapping]]] = ..., usage: _Optional[_Iterable[_Union[UsageReport, _Mapping]]] = ...) -> None: ...

class Placement(_message.Message):
    __slots__ = ("id", "refusal", "detail", "decode", "prefill", "room", "fingerprint", "max_uncached_tokens", "max_length", "weight_version", "source")
    ID_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    MAX_UNCACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    id: int
    refusal: Refusal
    detail: str
    decode: _mesh_pb2.Peer
    prefill: _mesh_pb2.Peer
    room: _mesh_pb2.Room
    fingerprint: str
    max_uncached_tokens: int
    max_length: int
    weight_version: str
    source: _mesh_pb2.PrefixSource
    def __init__(self, id: _Optional[int] = ..., refusal: _Optional[_Union[Refusal, str]] = ..., detail: _Optional[str] = ..., decode: _Optional[_Union[_mesh_pb2.Peer, _Mapping]] = ..., prefill: _Optional[_Union[_mesh_pb2.Peer, _Mapping]] = ..., room: _Optional[_Union[_mesh_pb2.Room, _Mapping]] = ..., fingerprint: _Optional[str] = ..., max_uncached_tokens: _Optional[int] = ..., max_length: _Optional[int] = ..., weight_version: _Optional[str] = ..., source: _Optional[_Union[_mesh_pb2.PrefixSource, _Mapping]] = ...) -> None: ...

class Fleet(_message.Message):
    __slots__ = ("max_length", "running", "waiting", "kv_usage", "workers", "stand_in", "resting", "stores", "weight_version")
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    KV_USAGE_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    STAND_IN_FIELD_NUMBER: _ClassVar[int]
    RESTING_FIELD_NUMBER: _ClassVar[int]
    STORES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    max_length: int
    running: int
    waiting: int
    kv_usage: float
    workers: int
    stand_in: bool
    resting: int
    stores: _containers.RepeatedScalarFieldContainer[str]
    weight_version: str
    def __init__(self, max_length: _Optional[int] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., kv_usage: _Optional[float] = ..., workers: _Optional[int] = ..., stand_in: _Optional[bool] = ..., resting: _Optional[int] = ..., stores: _Optional[_Iterable[str]] = ..., weight_version: _Optional[str] = ...) -> None: ...

class RelayAbortRequest(_message.Message):
    __slots__ = ("request_id", "model")
    class ModelEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    model: _containers.ScalarMap[str, str]
    def __init__(self, request_id: _Optional[str] = ..., model: _Optional[_Mapping[str, str]] = ...) -> None: ...

class RelayAbortResponse(_message.Message):
    __slots__ = ("found",)
    FOUND_FIELD_NUMBER: _ClassVar[int]
    found: bool
    def __init__(self, found: _Optional[bool] = ...) -> None: ...

class RelayedAbort(_message.Message):
    __slots__ = ("id", "request_id")
    ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    request_id: str
    def __init__(self, id: _Optional[int] = ..., request_id: _Optional[str] = ...) -> None: ...

class EarlierAbort(_message.Message):
    __slots__ = ("request_id", "age_seconds")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    age_seconds: float
    def __init__(self, request_id: _Optional[str] = ..., age_seconds: _Optional[float] = ...) -> None: ...

class AbortResult(_message.Message):
    __slots__ = ("id", "found")
    ID_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    id: int
    found: bool
    def __init__(self, id: _Optional[int] = ..., found: _Optional[bool] = ...) -> None: ...

class UsageReport(_message.Message):
    __slots__ = ("sender", "used", "open")
    class UsedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TenantUsage
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TenantUsage, _Mapping]] = ...) -> None: ...
    class OpenEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    SENDER_FIELD_NUMBER: _ClassVar[int]
    USED_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    sender: int
    used: _containers.MessageMap[str, TenantUsage]
    open: _containers.ScalarMap[str, int]
    def __init__(self, sender: _Optional[int] = ..., used: _Optional[_Mapping[str, TenantUsage]] = ..., open: _Optional[_Mapping[str, int]] = ...) -> None: ...

class TenantUsage(_message.Message):
    __slots__ = ("requests", "tokens", "requests_per_minute", "tokens_per_minute")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_PER_MINUTE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_MINUTE_FIELD_NUMBER: _ClassVar[int]
    requests: int
    tokens: int
    requests_per_minute: int
    tokens_per_minute: int
    def __init__(self, requests: _Optional[int] = ..., tokens: _Optional[int] = ..., requests_per_minute: _Optional[int] = ..., tokens_per_minute: _Optional[int] = ...) -> None: ...

class ListMembersRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListMembersResponse(_message.Message):
    __slots__ = ("members", "queued", "queued_tokens", "adapters_in_use")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    QUEUED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_IN_USE_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[_mesh_pb2.Member]
    queued: int
    queued_tokens: int
    adapters_in_use: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, members: _Optional[_Iterable[_Union[_mesh_pb2.Member, _Mapping]]] = ..., queued: _Optional[int] = ..., queued_tokens: _Optional[int] = ..., adapters_in_use: _Optional[_Iterable[str]] = ...) -> None: ...

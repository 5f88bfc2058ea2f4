from collections.abc import Iterable as _Iterable
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar

from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper

from kvbaton.v1 import mesh_pb2 as _mesh_pb2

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
    __slots__ = ("asks", "model", "releases")
    class ModelEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: str | None = ..., value: str | None = ...) -> None: ...

    MODEL_FIELD_NUMBER: _ClassVar[int]
    ASKS_FIELD_NUMBER: _ClassVar[int]
    RELEASES_FIELD_NUMBER: _ClassVar[int]
    model: _containers.ScalarMap[str, str]
    asks: _containers.RepeatedCompositeFieldContainer[Ask]
    releases: _containers.RepeatedCompositeFieldContainer[Release]
    def __init__(
        self,
        model: _Mapping[str, str] | None = ...,
        asks: _Iterable[Ask | _Mapping] | None = ...,
        releases: _Iterable[Release | _Mapping] | None = ...,
    ) -> None: ...

class Ask(_message.Message):
    __slots__ = (
        "age",
        "avoid",
        "blocks",
        "fingerprint",
        "id",
        "length",
        "max_new_tokens",
        "migration",
        "needs_prefill",
        "priority",
        "traceparent",
    )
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
    def __init__(
        self,
        id: int | None = ...,
        length: int | None = ...,
        max_new_tokens: int | None = ...,
        priority: int | None = ...,
        blocks: _Iterable[int] | None = ...,
        fingerprint: str | None = ...,
        avoid: _Iterable[str] | None = ...,
        migration: bool | None = ...,
        needs_prefill: bool | None = ...,
        age: float | None = ...,
        traceparent: str | None = ...,
    ) -> None: ...

class Release(_message.Message):
    __slots__ = ("blocks", "id", "prefill_only")
    ID_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ONLY_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    id: int
    prefill_only: bool
    blocks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(
        self,
        id: int | None = ...,
        prefill_only: bool | None = ...,
        blocks: _Iterable[int] | None = ...,
    ) -> None: ...

class PlaceResponse(_message.Message):
    __slots__ = ("fleet", "placements")
    PLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    FLEET_FIELD_NUMBER: _ClassVar[int]
    placements: _containers.RepeatedCompositeFieldContainer[Placement]
    fleet: Fleet
    def __init__(
        self,
        placements: _Iterable[Placement | _Mapping] | None = ...,
        fleet: Fleet | _Mapping | None = ...,
    ) -> None: ...

class Placement(_message.Message):
    __slots__ = ("decode", "detail", "fingerprint", "id", "max_uncached_tokens", "prefill", "refusal", "room")
    ID_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    MAX_UNCACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    id: int
    refusal: Refusal
    detail: str
    decode: _mesh_pb2.Peer
    prefill: _mesh_pb2.Peer
    room: _mesh_pb2.Room
    fingerprint: str
    max_uncached_tokens: int
    def __init__(
        self,
        id: int | None = ...,
        refusal: Refusal | str | None = ...,
        detail: str | None = ...,
        decode: _mesh_pb2.Peer | _Mapping | None = ...,
        prefill: _mesh_pb2.Peer | _Mapping | None = ...,
        room: _mesh_pb2.Room | _Mapping | None = ...,
        fingerprint: str | None = ...,
        max_uncached_tokens: int | None = ...,
    ) -> None: ...

class Fleet(_message.Message):
    __slots__ = ("kv_usage", "max_length", "running", "waiting", "workers")
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    KV_USAGE_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    max_length: int
    running: int
    waiting: int
    kv_usage: float
    workers: int
    def __init__(
        self,
        max_length: int | None = ...,
        running: int | None = ...,
        waiting: int | None = ...,
        kv_usage: float | None = ...,
        workers: int | None = ...,
    ) -> None: ...

class ListMembersRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListMembersResponse(_message.Message):
    __slots__ = ("members", "queued", "queued_tokens")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    QUEUED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[_mesh_pb2.Member]
    queued: int
    queued_tokens: int
    def __init__(
        self,
        members: _Iterable[_mesh_pb2.Member | _Mapping] | None = ...,
        queued: int | None = ...,
        queued_tokens: int | None = ...,
    ) -> None: ...

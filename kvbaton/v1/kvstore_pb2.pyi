from kvbaton.v1 import mesh_pb2 as _mesh_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Side(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SIDE_UNSPECIFIED: _ClassVar[Side]
    SIDE_SENDER: _ClassVar[Side]
    SIDE_RECEIVER: _ClassVar[Side]

class Cause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CAUSE_UNSPECIFIED: _ClassVar[Cause]
    CAUSE_WITHDRAWN: _ClassVar[Cause]
    CAUSE_DISCONNECTED: _ClassVar[Cause]
    CAUSE_DEADLINE: _ClassVar[Cause]
    CAUSE_TRANSFER: _ClassVar[Cause]
    CAUSE_CHECKSUM: _ClassVar[Cause]
    CAUSE_PROTOCOL: _ClassVar[Cause]
SIDE_UNSPECIFIED: Side
SIDE_SENDER: Side
SIDE_RECEIVER: Side
CAUSE_UNSPECIFIED: Cause
CAUSE_WITHDRAWN: Cause
CAUSE_DISCONNECTED: Cause
CAUSE_DEADLINE: Cause
CAUSE_TRANSFER: Cause
CAUSE_CHECKSUM: Cause
CAUSE_PROTOCOL: Cause

class RegisterRequest(_message.Message):
    __slots__ = ("member", "events")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    member: _mesh_pb2.Member
    events: _containers.RepeatedCompositeFieldContainer[CacheEvents]
    def __init__(self, member: _Optional[_Union[_mesh_pb2.Member, _Mapping]] = ..., events: _Optional[_Iterable[_Union[CacheEvents, _Mapping]]] = ...) -> None: ...

class CacheEvents(_message.Message):
    __slots__ = ("tier", "stored", "removed")
    TIER_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    tier: str
    stored: _containers.RepeatedScalarFieldContainer[int]
    removed: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tier: _Optional[str] = ..., stored: _Optional[_Iterable[int]] = ..., removed: _Optional[_Iterable[int]] = ...) -> None: ...

class RegisterResponse(_message.Message):
    __slots__ = ("peers", "updated", "gather_seconds")
    PEERS_FIELD_NUMBER: _ClassVar[int]
    UPDATED_FIELD_NUMBER: _ClassVar[int]
    GATHER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    peers: _containers.RepeatedCompositeFieldContainer[_mesh_pb2.Peer]
    updated: _containers.RepeatedCompositeFieldContainer[_mesh_pb2.Peer]
    gather_seconds: float
    def __init__(self, peers: _Optional[_Iterable[_Union[_mesh_pb2.Peer, _Mapping]]] = ..., updated: _Optional[_Iterable[_Union[_mesh_pb2.Peer, _Mapping]]] = ..., gather_seconds: _Optional[float] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchResponse(_message.Message):
    __slots__ = ("members", "gone")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    GONE_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[_mesh_pb2.Member]
    gone: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, members: _Optional[_Iterable[_Union[_mesh_pb2.Member, _Mapping]]] = ..., gone: _Optional[_Iterable[str]] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("queries",)
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    queries: _containers.RepeatedCompositeFieldContainer[PrefixQuery]
    def __init__(self, queries: _Optional[_Iterable[_Union[PrefixQuery, _Mapping]]] = ...) -> None: ...

class PrefixQuery(_message.Message):
    __slots__ = ("hashes",)
    HASHES_FIELD_NUMBER: _ClassVar[int]
    hashes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, hashes: _Optional[_Iterable[int]] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ("answers", "behind")
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    BEHIND_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[PrefixHolders]
    behind: bool
    def __init__(self, answers: _Optional[_Iterable[_Union[PrefixHolders, _Mapping]]] = ..., behind: _Optional[bool] = ...) -> None: ...

class PrefixHolders(_message.Message):
    __slots__ = ("holders", "others")
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    holders: _containers.RepeatedCompositeFieldContainer[PrefixHolder]
    others: int
    def __init__(self, holders: _Optional[_Iterable[_Union[PrefixHolder, _Mapping]]] = ..., others: _Optional[int] = ...) -> None: ...

class PrefixHolder(_message.Message):
    __slots__ = ("incarnation", "pool", "host", "disk")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    incarnation: str
    pool: int
    host: int
    disk: int
    def __init__(self, incarnation: _Optional[str] = ..., pool: _Optional[int] = ..., host: _Optional[int] = ..., disk: _Optional[int] = ...) -> None: ...

class MeetRequest(_message.Message):
    __slots__ = ("updates",)
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    updates: _containers.RepeatedCompositeFieldContainer[RoomUpdate]
    def __init__(self, updates: _Optional[_Iterable[_Union[RoomUpdate, _Mapping]]] = ...) -> None: ...

class MeetResponse(_message.Message):
    __slots__ = ("updates",)
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    updates: _containers.RepeatedCompositeFieldContainer[RoomUpdate]
    def __init__(self, updates: _Optional[_Iterable[_Union[RoomUpdate, _Mapping]]] = ...) -> None: ...

class RoomUpdate(_message.Message):
    __slots__ = ("room", "side", "join", "reserve", "chunk", "ack", "confirm", "renew", "fail", "checksums")
    ROOM_FIELD_NUMBER: _ClassVar[int]
    SIDE_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    RESERVE_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    ACK_FIELD_NUMBER: _ClassVar[int]
    CONFIRM_FIELD_NUMBER: _ClassVar[int]
    RENEW_FIELD_NUMBER: _ClassVar[int]
    FAIL_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    room: int
    side: Side
    join: Join
    reserve: Reserve
    chunk: Chunk
    ack: Ack
    confirm: Confirm
    renew: Renew
    fail: Fail
    checksums: Checksums
    def __init__(self, room: _Optional[int] = ..., side: _Optional[_Union[Side, str]] = ..., join: _Optional[_Union[Join, _Mapping]] = ..., reserve: _Optional[_Union[Reserve, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., ack: _Optional[_Union[Ack, _Mapping]] = ..., confirm: _Optional[_Union[Confirm, _Mapping]] = ..., renew: _Optional[_Union[Renew, _Mapping]] = ..., fail: _Optional[_Union[Fail, _Mapping]] = ..., checksums: _Optional[_Union[Checksums, _Mapping]] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("peer", "fingerprint", "traceparent")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PEER_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    peer: _mesh_pb2.Peer
    fingerprint: _containers.ScalarMap[str, str]
    traceparent: str
    def __init__(self, peer: _Optional[_Union[_mesh_pb2.Peer, _Mapping]] = ..., fingerprint: _Optional[_Mapping[str, str]] = ..., traceparent: _Optional[str] = ...) -> None: ...

class Reserve(_message.Message):
    __slots__ = ("first_page",)
    FIRST_PAGE_FIELD_NUMBER: _ClassVar[int]
    first_page: int
    def __init__(self, first_page: _Optional[int] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("pages", "handoff_state", "hybrid", "dp_rank")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_STATE_FIELD_NUMBER: _ClassVar[int]
    HYBRID_FIELD_NUMBER: _ClassVar[int]
    DP_RANK_FIELD_NUMBER: _ClassVar[int]
    pages: _containers.RepeatedScalarFieldContainer[int]
    handoff_state: HandoffState
    hybrid: bool
    dp_rank: int
    def __init__(self, pages: _Optional[_Iterable[int]] = ..., handoff_state: _Optional[_Union[HandoffState, _Mapping]] = ..., hybrid: _Optional[bool] = ..., dp_rank: _Optional[int] = ...) -> None: ...

class Checksums(_message.Message):
    __slots__ = ("sums",)
    SUMS_FIELD_NUMBER: _ClassVar[int]
    sums: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sums: _Optional[_Iterable[int]] = ...) -> None: ...

class HandoffState(_message.Message):
    __slots__ = ("position", "token_ids")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    position: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, position: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Ack(_message.Message):
    __slots__ = ("transport",)
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    transport: str
    def __init__(self, transport: _Optional[str] = ...) -> None: ...

class Confirm(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Renew(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Fail(_message.Message):
    __slots__ = ("cause", "detail")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    cause: Cause
    detail: str
    def __init__(self, cause: _Optional[_Union[Cause, str]] = ..., detail: _Optional[str] = ...) -> None: ...

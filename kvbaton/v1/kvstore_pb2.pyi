from collections.abc import Iterable as _Iterable
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar

from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper

from kvbaton.v1 import mesh_pb2 as _mesh_pb2

DESCRIPTOR: _descriptor.FileDescriptor

class Side(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SIDE_UNSPECIFIED: _ClassVar[Side]
    SIDE_OWNER: _ClassVar[Side]
    SIDE_READER: _ClassVar[Side]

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
SIDE_OWNER: Side
SIDE_READER: Side
CAUSE_UNSPECIFIED: Cause
CAUSE_WITHDRAWN: Cause
CAUSE_DISCONNECTED: Cause
CAUSE_DEADLINE: Cause
CAUSE_TRANSFER: Cause
CAUSE_CHECKSUM: Cause
CAUSE_PROTOCOL: Cause

class RegisterRequest(_message.Message):
    __slots__ = ("member",)
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    member: _mesh_pb2.Member
    def __init__(self, member: _mesh_pb2.Member | _Mapping | None = ...) -> None: ...

class RegisterResponse(_message.Message):
    __slots__ = ("peers",)
    PEERS_FIELD_NUMBER: _ClassVar[int]
    peers: _containers.RepeatedCompositeFieldContainer[_mesh_pb2.Peer]
    def __init__(self, peers: _Iterable[_mesh_pb2.Peer | _Mapping] | None = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchResponse(_message.Message):
    __slots__ = ("gone", "members")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    GONE_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[_mesh_pb2.Member]
    gone: _containers.RepeatedScalarFieldContainer[str]
    def __init__(
        self,
        members: _Iterable[_mesh_pb2.Member | _Mapping] | None = ...,
        gone: _Iterable[str] | None = ...,
    ) -> None: ...

class MeetRequest(_message.Message):
    __slots__ = ("updates",)
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    updates: _containers.RepeatedCompositeFieldContainer[RoomUpdate]
    def __init__(self, updates: _Iterable[RoomUpdate | _Mapping] | None = ...) -> None: ...

class MeetResponse(_message.Message):
    __slots__ = ("updates",)
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    updates: _containers.RepeatedCompositeFieldContainer[RoomUpdate]
    def __init__(self, updates: _Iterable[RoomUpdate | _Mapping] | None = ...) -> None: ...

class RoomUpdate(_message.Message):
    __slots__ = ("confirm", "fail", "join", "post", "receipt", "renew", "reserve", "room", "side")
    ROOM_FIELD_NUMBER: _ClassVar[int]
    SIDE_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    RESERVE_FIELD_NUMBER: _ClassVar[int]
    POST_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    CONFIRM_FIELD_NUMBER: _ClassVar[int]
    RENEW_FIELD_NUMBER: _ClassVar[int]
    FAIL_FIELD_NUMBER: _ClassVar[int]
    room: int
    side: Side
    join: Join
    reserve: Reserve
    post: Post
    receipt: Receipt
    confirm: Confirm
    renew: Renew
    fail: Fail
    def __init__(
        self,
        room: int | None = ...,
        side: Side | str | None = ...,
        join: Join | _Mapping | None = ...,
        reserve: Reserve | _Mapping | None = ...,
        post: Post | _Mapping | None = ...,
        receipt: Receipt | _Mapping | None = ...,
        confirm: Confirm | _Mapping | None = ...,
        renew: Renew | _Mapping | None = ...,
        fail: Fail | _Mapping | None = ...,
    ) -> None: ...

class Join(_message.Message):
    __slots__ = ("fingerprint", "peer", "traceparent")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: str | None = ..., value: str | None = ...) -> None: ...

    PEER_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    peer: _mesh_pb2.Peer
    fingerprint: _containers.ScalarMap[str, str]
    traceparent: str
    def __init__(
        self,
        peer: _mesh_pb2.Peer | _Mapping | None = ...,
        fingerprint: _Mapping[str, str] | None = ...,
        traceparent: str | None = ...,
    ) -> None: ...

class Reserve(_message.Message):
    __slots__ = ("first_page",)
    FIRST_PAGE_FIELD_NUMBER: _ClassVar[int]
    first_page: int
    def __init__(self, first_page: int | None = ...) -> None: ...

class Post(_message.Message):
    __slots__ = ("baton", "checksums", "pages")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    BATON_FIELD_NUMBER: _ClassVar[int]
    pages: _containers.RepeatedScalarFieldContainer[int]
    checksums: _containers.RepeatedScalarFieldContainer[int]
    baton: Baton
    def __init__(
        self,
        pages: _Iterable[int] | None = ...,
        checksums: _Iterable[int] | None = ...,
        baton: Baton | _Mapping | None = ...,
    ) -> None: ...

class Baton(_message.Message):
    __slots__ = ("position", "token_ids")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    position: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, position: int | None = ..., token_ids: _Iterable[int] | None = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("transport",)
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    transport: str
    def __init__(self, transport: str | None = ...) -> None: ...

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
    def __init__(self, cause: Cause | str | None = ..., detail: str | None = ...) -> None: ...

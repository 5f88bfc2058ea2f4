from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class ReadRequest(_message.Message):
    __slots__ = ("key", "names", "unless_version")
    KEY_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    UNLESS_VERSION_FIELD_NUMBER: _ClassVar[int]
    key: str
    names: _containers.RepeatedScalarFieldContainer[str]
    unless_version: int
    def __init__(self, key: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ..., unless_version: _Optional[int] = ...) -> None: ...

class ReadResponse(_message.Message):
    __slots__ = ("version", "fields")
    class FieldsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    version: int
    fields: _containers.ScalarMap[str, bytes]
    def __init__(self, version: _Optional[int] = ..., fields: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class WriteRequest(_message.Message):
    __slots__ = ("key", "version", "put", "remove", "lifetime_seconds", "delete", "quota_bytes")
    class PutEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    KEY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PUT_FIELD_NUMBER: _ClassVar[int]
    REMOVE_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DELETE_FIELD_NUMBER: _ClassVar[int]
    QUOTA_BYTES_FIELD_NUMBER: _ClassVar[int]
    key: str
    version: int
    put: _containers.ScalarMap[str, bytes]
    remove: _containers.RepeatedScalarFieldContainer[str]
    lifetime_seconds: float
    delete: bool
    quota_bytes: int
    def __init__(self, key: _Optional[str] = ..., version: _Optional[int] = ..., put: _Optional[_Mapping[str, bytes]] = ..., remove: _Optional[_Iterable[str]] = ..., lifetime_seconds: _Optional[float] = ..., delete: _Optional[bool] = ..., quota_bytes: _Optional[int] = ...) -> None: ...

class WriteResponse(_message.Message):
    __slots__ = ("written", "version")
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    written: bool
    version: int
    def __init__(self, written: _Optional[bool] = ..., version: _Optional[int] = ...) -> None: ...

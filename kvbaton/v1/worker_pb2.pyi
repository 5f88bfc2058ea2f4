from kvbaton.v1 import admin_pb2 as _admin_pb2
from kvbaton.v1 import kvstore_pb2 as _kvstore_pb2
from kvbaton.v1 import mesh_pb2 as _mesh_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class MediaKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MEDIA_KIND_UNSPECIFIED: _ClassVar[MediaKind]
    MEDIA_KIND_EMBEDDINGS: _ClassVar[MediaKind]
    MEDIA_KIND_PIXELS: _ClassVar[MediaKind]
    MEDIA_KIND_SPECTROGRAM: _ClassVar[MediaKind]

class States(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATES_UNSPECIFIED: _ClassVar[States]
    STATES_EACH: _ClassVar[States]
    STATES_SUM: _ClassVar[States]

class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUTCOME_UNSPECIFIED: _ClassVar[Outcome]
    OUTCOME_FINISHED: _ClassVar[Outcome]
    OUTCOME_HANDED_OFF: _ClassVar[Outcome]
    OUTCOME_REFUSED: _ClassVar[Outcome]
    OUTCOME_NEEDS_PREFILL: _ClassVar[Outcome]
    OUTCOME_FAILED: _ClassVar[Outcome]
    OUTCOME_INVALID: _ClassVar[Outcome]
    OUTCOME_PAUSED: _ClassVar[Outcome]
MEDIA_KIND_UNSPECIFIED: MediaKind
MEDIA_KIND_EMBEDDINGS: MediaKind
MEDIA_KIND_PIXELS: MediaKind
MEDIA_KIND_SPECTROGRAM: MediaKind
STATES_UNSPECIFIED: States
STATES_EACH: States
STATES_SUM: States
OUTCOME_UNSPECIFIED: Outcome
OUTCOME_FINISHED: Outcome
OUTCOME_HANDED_OFF: Outcome
OUTCOME_REFUSED: Outcome
OUTCOME_NEEDS_PREFILL: Outcome
OUTCOME_FAILED: Outcome
OUTCOME_INVALID: Outcome
OUTCOME_PAUSED: Outcome

class WorkRequest(_message.Message):
    __slots__ = ("commands", "parts", "forget", "media", "forget_media")
    COMMANDS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    FORGET_MEDIA_FIELD_NUMBER: _ClassVar[int]
    commands: _containers.RepeatedCompositeFieldContainer[Command]
    parts: _containers.RepeatedCompositeFieldContainer[Part]
    forget: _containers.RepeatedScalarFieldContainer[int]
    media: _containers.RepeatedCompositeFieldContainer[Media]
    forget_media: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, commands: _Optional[_Iterable[_Union[Command, _Mapping]]] = ..., parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ..., forget: _Optional[_Iterable[int]] = ..., media: _Optional[_Iterable[_Union[Media, _Mapping]]] = ..., forget_media: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Media(_message.Message):
    __slots__ = ("digest", "data")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    data: bytes
    def __init__(self, digest: _Optional[bytes] = ..., data: _Optional[bytes] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ("key", "token_ids", "mm_inputs", "sampling_params")
    KEY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MM_INPUTS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_PARAMS_FIELD_NUMBER: _ClassVar[int]
    key: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    mm_inputs: _containers.RepeatedCompositeFieldContainer[MultimodalInput]
    sampling_params: bytes
    def __init__(self, key: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., mm_inputs: _Optional[_Iterable[_Union[MultimodalInput, _Mapping]]] = ..., sampling_params: _Optional[bytes] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("task", "start", "migrate", "abort")
    TASK_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    MIGRATE_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    task: int
    start: Start
    migrate: _mesh_pb2.Room
    abort: bool
    def __init__(self, task: _Optional[int] = ..., start: _Optional[_Union[Start, _Mapping]] = ..., migrate: _Optional[_Union[_mesh_pb2.Room, _Mapping]] = ..., abort: _Optional[bool] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("request_id", "incarnation", "token_ids", "prompt_length", "max_length", "priority", "cache_salt", "send", "receive", "max_uncached_tokens", "traceparent", "logprobs", "adapter", "mm_inputs", "second_text", "fingerprint", "dp_rank", "prompt_key", "sampling_key", "isolated", "multi_sequence", "sampling_params", "seed", "source", "recall_key", "tenant", "weight")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    SEND_FIELD_NUMBER: _ClassVar[int]
    RECEIVE_FIELD_NUMBER: _ClassVar[int]
    MAX_UNCACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    MM_INPUTS_FIELD_NUMBER: _ClassVar[int]
    SECOND_TEXT_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    DP_RANK_FIELD_NUMBER: _ClassVar[int]
    PROMPT_KEY_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_KEY_FIELD_NUMBER: _ClassVar[int]
    ISOLATED_FIELD_NUMBER: _ClassVar[int]
    MULTI_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_PARAMS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    RECALL_KEY_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    incarnation: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    prompt_length: int
    max_length: int
    priority: int
    cache_salt: str
    send: _mesh_pb2.Room
    receive: _mesh_pb2.Room
    max_uncached_tokens: int
    traceparent: str
    logprobs: LogprobsParams
    adapter: str
    mm_inputs: _containers.RepeatedCompositeFieldContainer[MultimodalInput]
    second_text: int
    fingerprint: str
    dp_rank: int
    prompt_key: int
    sampling_key: int
    isolated: bool
    multi_sequence: bool
    sampling_params: bytes
    seed: int
    source: _mesh_pb2.PrefixSource
    recall_key: bytes
    tenant: str
    weight: float
    def __init__(self, request_id: _Optional[str] = ..., incarnation: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., prompt_length: _Optional[int] = ..., max_length: _Optional[int] = ..., priority: _Optional[int] = ..., cache_salt: _Optional[str] = ..., send: _Optional[_Union[_mesh_pb2.Room, _Mapping]] = ..., receive: _Optional[_Union[_mesh_pb2.Room, _Mapping]] = ..., max_uncached_tokens: _Optional[int] = ..., traceparent: _Optional[str] = ..., logprobs: _Optional[_Union[LogprobsParams, _Mapping]] = ..., adapter: _Optional[str] = ..., mm_inputs: _Optional[_Iterable[_Union[MultimodalInput, _Mapping]]] = ..., second_text: _Optional[int] = ..., fingerprint: _Optional[str] = ..., dp_rank: _Optional[int] = ..., prompt_key: _Optional[int] = ..., sampling_key: _Optional[int] = ..., isolated: _Optional[bool] = ..., multi_sequence: _Optional[bool] = ..., sampling_params: _Optional[bytes] = ..., seed: _Optional[int] = ..., source: _Optional[_Union[_mesh_pb2.PrefixSource, _Mapping]] = ..., recall_key: _Optional[bytes] = ..., tenant: _Optional[str] = ..., weight: _Optional[float] = ...) -> None: ...

class MultimodalInput(_message.Message):
    __slots__ = ("start", "length", "digest", "height", "width", "kind")
    START_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    start: int
    length: int
    digest: bytes
    height: int
    width: int
    kind: MediaKind
    def __init__(self, start: _Optional[int] = ..., length: _Optional[int] = ..., digest: _Optional[bytes] = ..., height: _Optional[int] = ..., width: _Optional[int] = ..., kind: _Optional[_Union[MediaKind, str]] = ...) -> None: ...

class LogprobsParams(_message.Message):
    __slots__ = ("first_position", "top", "token_ids", "states", "states_only")
    FIRST_POSITION_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    STATES_ONLY_FIELD_NUMBER: _ClassVar[int]
    first_position: int
    top: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    states: States
    states_only: bool
    def __init__(self, first_position: _Optional[int] = ..., top: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., states: _Optional[_Union[States, str]] = ..., states_only: _Optional[bool] = ...) -> None: ...

class PositionLogprobs(_message.Message):
    __slots__ = ("task", "position", "logprob", "top_ids", "top_logprobs", "chosen_logprobs", "state")
    TASK_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    task: int
    position: int
    logprob: float
    top_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    chosen_logprobs: _containers.RepeatedScalarFieldContainer[float]
    state: bytes
    def __init__(self, task: _Optional[int] = ..., position: _Optional[int] = ..., logprob: _Optional[float] = ..., top_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ..., chosen_logprobs: _Optional[_Iterable[float]] = ..., state: _Optional[bytes] = ...) -> None: ...

class WorkResponse(_message.Message):
    __slots__ = ("tasks", "positions", "token_ids", "usages", "finishes", "leaving", "logprobs")
    TASKS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    USAGES_FIELD_NUMBER: _ClassVar[int]
    FINISHES_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    tasks: _containers.RepeatedScalarFieldContainer[int]
    positions: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    usages: _containers.RepeatedCompositeFieldContainer[Usage]
    finishes: _containers.RepeatedCompositeFieldContainer[Finish]
    leaving: bool
    logprobs: _containers.RepeatedCompositeFieldContainer[PositionLogprobs]
    def __init__(self, tasks: _Optional[_Iterable[int]] = ..., positions: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., usages: _Optional[_Iterable[_Union[Usage, _Mapping]]] = ..., finishes: _Optional[_Iterable[_Union[Finish, _Mapping]]] = ..., leaving: _Optional[bool] = ..., logprobs: _Optional[_Iterable[_Union[PositionLogprobs, _Mapping]]] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("task", "cached_tokens", "retractions")
    TASK_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RETRACTIONS_FIELD_NUMBER: _ClassVar[int]
    task: int
    cached_tokens: int
    retractions: int
    def __init__(self, task: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., retractions: _Optional[int] = ...) -> None: ...

class Finish(_message.Message):
    __slots__ = ("task", "outcome", "cause", "detail", "field")
    TASK_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    task: int
    outcome: Outcome
    cause: _kvstore_pb2.Cause
    detail: str
    field: str
    def __init__(self, task: _Optional[int] = ..., outcome: _Optional[_Union[Outcome, str]] = ..., cause: _Optional[_Union[_kvstore_pb2.Cause, str]] = ..., detail: _Optional[str] = ..., field: _Optional[str] = ...) -> None: ...

class RecallRequest(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class RecallResponse(_message.Message):
    __slots__ = ("outputs",)
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[RecalledOutput]
    def __init__(self, outputs: _Optional[_Iterable[_Union[RecalledOutput, _Mapping]]] = ...) -> None: ...

class RecalledOutput(_message.Message):
    __slots__ = ("key", "token_ids", "fingerprint")
    KEY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    fingerprint: str
    def __init__(self, key: _Optional[bytes] = ..., token_ids: _Optional[_Iterable[int]] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class ConnectRequest(_message.Message):
    __slots__ = ("incarnation",)
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    incarnation: str
    def __init__(self, incarnation: _Optional[str] = ...) -> None: ...

class ConnectResponse(_message.Message):
    __slots__ = ("ucx", "grpc", "withdrawn", "shards", "ranks")
    UCX_FIELD_NUMBER: _ClassVar[int]
    GRPC_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWN_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    ucx: _containers.RepeatedCompositeFieldContainer[UcxPool]
    grpc: bool
    withdrawn: bool
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    ranks: int
    def __init__(self, ucx: _Optional[_Iterable[_Union[UcxPool, _Mapping]]] = ..., grpc: _Optional[bool] = ..., withdrawn: _Optional[bool] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., ranks: _Optional[int] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("page_bytes", "slices")
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    page_bytes: int
    slices: _containers.RepeatedCompositeFieldContainer[ShardSlice]
    def __init__(self, page_bytes: _Optional[int] = ..., slices: _Optional[_Iterable[_Union[ShardSlice, _Mapping]]] = ...) -> None: ...

class ShardSlice(_message.Message):
    __slots__ = ("kind", "name", "start", "length", "page", "offset")
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    kind: int
    name: str
    start: int
    length: int
    page: int
    offset: int
    def __init__(self, kind: _Optional[int] = ..., name: _Optional[str] = ..., start: _Optional[int] = ..., length: _Optional[int] = ..., page: _Optional[int] = ..., offset: _Optional[int] = ...) -> None: ...

class UcxPool(_message.Message):
    __slots__ = ("metadata", "base", "gpu", "machine", "processes", "page_bytes")
    METADATA_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    metadata: bytes
    base: int
    gpu: int
    machine: str
    processes: str
    page_bytes: int
    def __init__(self, metadata: _Optional[bytes] = ..., base: _Optional[int] = ..., gpu: _Optional[int] = ..., machine: _Optional[str] = ..., processes: _Optional[str] = ..., page_bytes: _Optional[int] = ...) -> None: ...

class ReadPagesRequest(_message.Message):
    __slots__ = ("room", "pages", "rank", "spans")
    ROOM_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    room: int
    pages: _containers.RepeatedScalarFieldContainer[int]
    rank: int
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    def __init__(self, room: _Optional[int] = ..., pages: _Optional[_Iterable[int]] = ..., rank: _Optional[int] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("offset", "length")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    offset: int
    length: int
    def __init__(self, offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class ReadPagesResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class LendRequest(_message.Message):
    __slots__ = ("incarnation", "keys", "first_page", "known_tokens", "borrower")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    FIRST_PAGE_FIELD_NUMBER: _ClassVar[int]
    KNOWN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BORROWER_FIELD_NUMBER: _ClassVar[int]
    incarnation: str
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    first_page: int
    known_tokens: int
    borrower: _mesh_pb2.Peer
    def __init__(self, incarnation: _Optional[str] = ..., keys: _Optional[_Iterable[bytes]] = ..., first_page: _Optional[int] = ..., known_tokens: _Optional[int] = ..., borrower: _Optional[_Union[_mesh_pb2.Peer, _Mapping]] = ...) -> None: ...

class LendResponse(_message.Message):
    __slots__ = ("tokens", "room", "dp_rank", "pages", "checksums")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    DP_RANK_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    room: int
    dp_rank: int
    pages: _containers.RepeatedScalarFieldContainer[int]
    checksums: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[int] = ..., room: _Optional[int] = ..., dp_rank: _Optional[int] = ..., pages: _Optional[_Iterable[int]] = ..., checksums: _Optional[_Iterable[int]] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("member", "adapters_in_use")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_IN_USE_FIELD_NUMBER: _ClassVar[int]
    member: _mesh_pb2.Member
    adapters_in_use: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, member: _Optional[_Union[_mesh_pb2.Member, _Mapping]] = ..., adapters_in_use: _Optional[_Iterable[str]] = ...) -> None: ...

class FlushRequest(_message.Message):
    __slots__ = ("flush",)
    FLUSH_FIELD_NUMBER: _ClassVar[int]
    flush: str
    def __init__(self, flush: _Optional[str] = ...) -> None: ...

class FlushResponse(_message.Message):
    __slots__ = ("pages",)
    PAGES_FIELD_NUMBER: _ClassVar[int]
    pages: int
    def __init__(self, pages: _Optional[int] = ...) -> None: ...

class LeaveRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LeaveResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SetRoleRequest(_message.Message):
    __slots__ = ("role", "incarnation", "by_operator")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    BY_OPERATOR_FIELD_NUMBER: _ClassVar[int]
    role: _mesh_pb2.Role
    incarnation: str
    by_operator: bool
    def __init__(self, role: _Optional[_Union[_mesh_pb2.Role, str]] = ..., incarnation: _Optional[str] = ..., by_operator: _Optional[bool] = ...) -> None: ...

class SetRoleResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchStepsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchStepsResponse(_message.Message):
    __slots__ = ("busy",)
    BUSY_FIELD_NUMBER: _ClassVar[int]
    busy: bool
    def __init__(self, busy: _Optional[bool] = ...) -> None: ...

class SyncRequest(_message.Message):
    __slots__ = ("adapter", "update", "discard")
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    DISCARD_FIELD_NUMBER: _ClassVar[int]
    adapter: str
    update: str
    discard: str
    def __init__(self, adapter: _Optional[str] = ..., update: _Optional[str] = ..., discard: _Optional[str] = ...) -> None: ...

class SyncResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StageRequest(_message.Message):
    __slots__ = ("update", "rank", "weights", "last")
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    update: str
    rank: int
    weights: _admin_pb2.UpdateWeightsRequest
    last: bool
    def __init__(self, update: _Optional[str] = ..., rank: _Optional[int] = ..., weights: _Optional[_Union[_admin_pb2.UpdateWeightsRequest, _Mapping]] = ..., last: _Optional[bool] = ...) -> None: ...

class StageResponse(_message.Message):
    __slots__ = ("identity", "complete")
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    identity: str
    complete: bool
    def __init__(self, identity: _Optional[str] = ..., complete: _Optional[bool] = ...) -> None: ...

class ReadWeightsRequest(_message.Message):
    __slots__ = ("name", "update")
    NAME_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    name: str
    update: str
    def __init__(self, name: _Optional[str] = ..., update: _Optional[str] = ...) -> None: ...

class SetMemoryRequest(_message.Message):
    __slots__ = ("tags", "release")
    TAGS_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    tags: _containers.RepeatedScalarFieldContainer[str]
    release: bool
    def __init__(self, tags: _Optional[_Iterable[str]] = ..., release: _Optional[bool] = ...) -> None: ...

class SetMemoryResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

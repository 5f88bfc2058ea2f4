from kvbaton.v1 import kvstore_pb2 as _kvstore_pb2
from kvbaton.v1 import mesh_pb2 as _mesh_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUTCOME_UNSPECIFIED: _ClassVar[Outcome]
    OUTCOME_FINISHED: _ClassVar[Outcome]
    OUTCOME_HANDED_OFF: _ClassVar[Outcome]
    OUTCOME_REFUSED: _ClassVar[Outcome]
    OUTCOME_NEEDS_PREFILL: _ClassVar[Outcome]
    OUTCOME_FAILED: _ClassVar[Outcome]
    OUTCOME_NO_HANDOFF: _ClassVar[Outcome]
OUTCOME_UNSPECIFIED: Outcome
OUTCOME_FINISHED: Outcome
OUTCOME_HANDED_OFF: Outcome
OUTCOME_REFUSED: Outcome
OUTCOME_NEEDS_PREFILL: Outcome
OUTCOME_FAILED: Outcome
OUTCOME_NO_HANDOFF: Outcome

class WorkRequest(_message.Message):
    __slots__ = ("orders",)
    ORDERS_FIELD_NUMBER: _ClassVar[int]
    orders: _containers.RepeatedCompositeFieldContainer[Order]
    def __init__(self, orders: _Optional[_Iterable[_Union[Order, _Mapping]]] = ...) -> None: ...

class Order(_message.Message):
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
    __slots__ = ("request_id", "incarnation", "token_ids", "prompt_length", "max_length", "choice", "priority", "cache_salt", "lend", "receive", "max_uncached_tokens", "traceparent", "scoring")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    LEND_FIELD_NUMBER: _ClassVar[int]
    RECEIVE_FIELD_NUMBER: _ClassVar[int]
    MAX_UNCACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    SCORING_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    incarnation: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    prompt_length: int
    max_length: int
    choice: TokenChoice
    priority: int
    cache_salt: str
    lend: _mesh_pb2.Room
    receive: _mesh_pb2.Room
    max_uncached_tokens: int
    traceparent: str
    scoring: Scoring
    def __init__(self, request_id: _Optional[str] = ..., incarnation: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., prompt_length: _Optional[int] = ..., max_length: _Optional[int] = ..., choice: _Optional[_Union[TokenChoice, _Mapping]] = ..., priority: _Optional[int] = ..., cache_salt: _Optional[str] = ..., lend: _Optional[_Union[_mesh_pb2.Room, _Mapping]] = ..., receive: _Optional[_Union[_mesh_pb2.Room, _Mapping]] = ..., max_uncached_tokens: _Optional[int] = ..., traceparent: _Optional[str] = ..., scoring: _Optional[_Union[Scoring, _Mapping]] = ...) -> None: ...

class Scoring(_message.Message):
    __slots__ = ("first_position", "top", "token_ids")
    FIRST_POSITION_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    first_position: int
    top: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, first_position: _Optional[int] = ..., top: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Score(_message.Message):
    __slots__ = ("task", "position", "logprob", "top_ids", "top_logprobs", "chosen_logprobs")
    TASK_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    task: int
    position: int
    logprob: float
    top_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    chosen_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, task: _Optional[int] = ..., position: _Optional[int] = ..., logprob: _Optional[float] = ..., top_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ..., chosen_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class TokenChoice(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "min_p", "seed", "repetition_penalty", "frequency_penalty", "presence_penalty", "stop_token_ids", "min_tokens")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    min_tokens: int
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., repetition_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., min_tokens: _Optional[int] = ...) -> None: ...

class WorkResponse(_message.Message):
    __slots__ = ("tasks", "positions", "token_ids", "tallies", "endings", "leaving", "scores")
    TASKS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TALLIES_FIELD_NUMBER: _ClassVar[int]
    ENDINGS_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    tasks: _containers.RepeatedScalarFieldContainer[int]
    positions: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    tallies: _containers.RepeatedCompositeFieldContainer[Tally]
    endings: _containers.RepeatedCompositeFieldContainer[Ending]
    leaving: bool
    scores: _containers.RepeatedCompositeFieldContainer[Score]
    def __init__(self, tasks: _Optional[_Iterable[int]] = ..., positions: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., tallies: _Optional[_Iterable[_Union[Tally, _Mapping]]] = ..., endings: _Optional[_Iterable[_Union[Ending, _Mapping]]] = ..., leaving: _Optional[bool] = ..., scores: _Optional[_Iterable[_Union[Score, _Mapping]]] = ...) -> None: ...

class Tally(_message.Message):
    __slots__ = ("task", "cached_tokens", "retractions")
    TASK_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RETRACTIONS_FIELD_NUMBER: _ClassVar[int]
    task: int
    cached_tokens: int
    retractions: int
    def __init__(self, task: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., retractions: _Optional[int] = ...) -> None: ...

class Ending(_message.Message):
    __slots__ = ("task", "outcome", "cause", "detail")
    TASK_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    task: int
    outcome: Outcome
    cause: _kvstore_pb2.Cause
    detail: str
    def __init__(self, task: _Optional[int] = ..., outcome: _Optional[_Union[Outcome, str]] = ..., cause: _Optional[_Union[_kvstore_pb2.Cause, str]] = ..., detail: _Optional[str] = ...) -> None: ...

class ConnectRequest(_message.Message):
    __slots__ = ("incarnation",)
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    incarnation: str
    def __init__(self, incarnation: _Optional[str] = ...) -> None: ...

class ConnectResponse(_message.Message):
    __slots__ = ("ucx", "grpc")
    UCX_FIELD_NUMBER: _ClassVar[int]
    GRPC_FIELD_NUMBER: _ClassVar[int]
    ucx: UcxPool
    grpc: bool
    def __init__(self, ucx: _Optional[_Union[UcxPool, _Mapping]] = ..., grpc: _Optional[bool] = ...) -> None: ...

class UcxPool(_message.Message):
    __slots__ = ("metadata", "base", "gpu", "machine", "processes")
    METADATA_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    metadata: bytes
    base: int
    gpu: int
    machine: str
    processes: str
    def __init__(self, metadata: _Optional[bytes] = ..., base: _Optional[int] = ..., gpu: _Optional[int] = ..., machine: _Optional[str] = ..., processes: _Optional[str] = ...) -> None: ...

class ReadPagesRequest(_message.Message):
    __slots__ = ("room", "pages")
    ROOM_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    room: int
    pages: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, room: _Optional[int] = ..., pages: _Optional[_Iterable[int]] = ...) -> None: ...

class ReadPagesResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("member",)
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    member: _mesh_pb2.Member
    def __init__(self, member: _Optional[_Union[_mesh_pb2.Member, _Mapping]] = ...) -> None: ...

class FlushRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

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

from collections.abc import Iterable as _Iterable
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar

from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper

from kvbaton.v1 import kvstore_pb2 as _kvstore_pb2
from kvbaton.v1 import mesh_pb2 as _mesh_pb2

DESCRIPTOR: _descriptor.FileDescriptor

class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUTCOME_UNSPECIFIED: _ClassVar[Outcome]
    OUTCOME_FINISHED: _ClassVar[Outcome]
    OUTCOME_HANDED_OFF: _ClassVar[Outcome]
    OUTCOME_REFUSED: _ClassVar[Outcome]
    OUTCOME_NEEDS_PREFILL: _ClassVar[Outcome]
    OUTCOME_FAILED: _ClassVar[Outcome]

OUTCOME_UNSPECIFIED: Outcome
OUTCOME_FINISHED: Outcome
OUTCOME_HANDED_OFF: Outcome
OUTCOME_REFUSED: Outcome
OUTCOME_NEEDS_PREFILL: Outcome
OUTCOME_FAILED: Outcome

class WorkRequest(_message.Message):
    __slots__ = ("orders",)
    ORDERS_FIELD_NUMBER: _ClassVar[int]
    orders: _containers.RepeatedCompositeFieldContainer[Order]
    def __init__(self, orders: _Iterable[Order | _Mapping] | None = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("abort", "migrate", "start", "task")
    TASK_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    MIGRATE_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    task: int
    start: Start
    migrate: _mesh_pb2.Room
    abort: bool
    def __init__(
        self,
        task: int | None = ...,
        start: Start | _Mapping | None = ...,
        migrate: _mesh_pb2.Room | _Mapping | None = ...,
        abort: bool | None = ...,
    ) -> None: ...

class Start(_message.Message):
    __slots__ = (
        "cache_salt",
        "choice",
        "incarnation",
        "lend",
        "max_length",
        "max_uncached_tokens",
        "priority",
        "prompt_length",
        "receive",
        "request_id",
        "scoring",
        "token_ids",
        "traceparent",
    )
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
    def __init__(
        self,
        request_id: str | None = ...,
        incarnation: str | None = ...,
        token_ids: _Iterable[int] | None = ...,
        prompt_length: int | None = ...,
        max_length: int | None = ...,
        choice: TokenChoice | _Mapping | None = ...,
        priority: int | None = ...,
        cache_salt: str | None = ...,
        lend: _mesh_pb2.Room | _Mapping | None = ...,
        receive: _mesh_pb2.Room | _Mapping | None = ...,
        max_uncached_tokens: int | None = ...,
        traceparent: str | None = ...,
        scoring: Scoring | _Mapping | None = ...,
    ) -> None: ...

class Scoring(_message.Message):
    __slots__ = ("first_position", "token_ids", "top")
    FIRST_POSITION_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    first_position: int
    top: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(
        self,
        first_position: int | None = ...,
        top: int | None = ...,
        token_ids: _Iterable[int] | None = ...,
    ) -> None: ...

class Score(_message.Message):
    __slots__ = ("chosen_logprobs", "logprob", "position", "task", "top_ids", "top_logprobs")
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
    def __init__(
        self,
        task: int | None = ...,
        position: int | None = ...,
        logprob: float | None = ...,
        top_ids: _Iterable[int] | None = ...,
        top_logprobs: _Iterable[float] | None = ...,
        chosen_logprobs: _Iterable[float] | None = ...,
    ) -> None: ...

class TokenChoice(_message.Message):
    __slots__ = (
        "frequency_penalty",
        "min_p",
        "min_tokens",
        "presence_penalty",
        "repetition_penalty",
        "seed",
        "stop_token_ids",
        "temperature",
        "top_k",
        "top_p",
    )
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
    def __init__(
        self,
        temperature: float | None = ...,
        top_k: int | None = ...,
        top_p: float | None = ...,
        min_p: float | None = ...,
        seed: int | None = ...,
        repetition_penalty: float | None = ...,
        frequency_penalty: float | None = ...,
        presence_penalty: float | None = ...,
        stop_token_ids: _Iterable[int] | None = ...,
        min_tokens: int | None = ...,
    ) -> None: ...

class WorkResponse(_message.Message):
    __slots__ = ("endings", "leaving", "positions", "scores", "tallies", "tasks", "token_ids")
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
    def __init__(
        self,
        tasks: _Iterable[int] | None = ...,
        positions: _Iterable[int] | None = ...,
        token_ids: _Iterable[int] | None = ...,
        tallies: _Iterable[Tally | _Mapping] | None = ...,
        endings: _Iterable[Ending | _Mapping] | None = ...,
        leaving: bool | None = ...,
        scores: _Iterable[Score | _Mapping] | None = ...,
    ) -> None: ...

class Tally(_message.Message):
    __slots__ = ("cached_tokens", "retractions", "task")
    TASK_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RETRACTIONS_FIELD_NUMBER: _ClassVar[int]
    task: int
    cached_tokens: int
    retractions: int
    def __init__(
        self,
        task: int | None = ...,
        cached_tokens: int | None = ...,
        retractions: int | None = ...,
    ) -> None: ...

class Ending(_message.Message):
    __slots__ = ("cause", "detail", "outcome", "task")
    TASK_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    task: int
    outcome: Outcome
    cause: _kvstore_pb2.Cause
    detail: str
    def __init__(
        self,
        task: int | None = ...,
        outcome: Outcome | str | None = ...,
        cause: _kvstore_pb2.Cause | str | None = ...,
        detail: str | None = ...,
    ) -> None: ...

class ConnectRequest(_message.Message):
    __slots__ = ("incarnation",)
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    incarnation: str
    def __init__(self, incarnation: str | None = ...) -> None: ...

class ConnectResponse(_message.Message):
    __slots__ = ("grpc", "ucx")
    UCX_FIELD_NUMBER: _ClassVar[int]
    GRPC_FIELD_NUMBER: _ClassVar[int]
    ucx: UcxPool
    grpc: bool
    def __init__(self, ucx: UcxPool | _Mapping | None = ..., grpc: bool | None = ...) -> None: ...

class UcxPool(_message.Message):
    __slots__ = ("base", "gpu", "machine", "metadata", "processes")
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
    def __init__(
        self,
        metadata: bytes | None = ...,
        base: int | None = ...,
        gpu: int | None = ...,
        machine: str | None = ...,
        processes: str | None = ...,
    ) -> None: ...

class ReadPagesRequest(_message.Message):
    __slots__ = ("pages", "room")
    ROOM_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    room: int
    pages: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, room: int | None = ..., pages: _Iterable[int] | None = ...) -> None: ...

class ReadPagesResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: bytes | None = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("member",)
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    member: _mesh_pb2.Member
    def __init__(self, member: _mesh_pb2.Member | _Mapping | None = ...) -> None: ...

class FlushRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FlushResponse(_message.Message):
    __slots__ = ("pages",)
    PAGES_FIELD_NUMBER: _ClassVar[int]
    pages: int
    def __init__(self, pages: int | None = ...) -> None: ...

class LeaveRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LeaveResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

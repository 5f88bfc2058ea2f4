"""All that a worker knows about one sequence. Each part says which file writes it; any file may read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from kvbaton.v1.mesh_pb2 import Peer

from .scheduler_output import Extras, LogprobsParams, Sampling

# By a page's index in its sequence: hashes of the images and prompt embeddings behind its placeholder tokens.
MultimodalHashes = Mapping[int, bytes]


class SequenceState(Enum):
    """Where a sequence is in the batch scheduler. The values are the `queue` labels of `kvbaton_sequences`."""

    PREALLOC = "prealloc"  # queued for pages
    TRANSFER = "transfer"  # has pages, which a KV connector is filling in the background
    WAITING = "waiting"  # can run, and has not been in a step since it got its pages
    RUNNING = "running"
    PREEMPTED = "retracted"  # gave up its pages, and is queued for new ones
    FINISHED = "finished"  # has its last token
    REMOVED = "removed"  # keeps its pages only until the steps that touch them end


_RESIDENT = (SequenceState.RUNNING, SequenceState.WAITING)


@dataclass(frozen=True, slots=True)
class Request:
    """What the API server asked for."""

    id: str
    prompt_length: int
    max_length: int  # of the prompt and the output together
    sampling: Sampling = field(default_factory=Sampling)
    extras: Extras = field(default_factory=Extras)
    priority: int = 0
    tenant: str = ""  # and `weight`, as in scheduler.proto
    weight: float = 1.0
    multi_sequence: bool = False  # it is one of a batch of prompts, or of n > 1 samples
    adapter: str = ""  # the identity of its LoRA adapter, which covers the adapter's contents
    salt: str = ""  # only requests with the same salt share cached pages
    mm_hashes: MultimodalHashes = field(default_factory=dict)
    logprobs: LogprobsParams | None = None
    first_logprob: int = 0  # the position from which `logprobs` are wanted


@dataclass(slots=True)
class Keys:
    """What a sequence's prefixes are called in every cache. Written by kvcache/keys.py."""

    pages: list[bytes] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)  # the weak hashes, which the keys carry as labels


@dataclass(slots=True)
class KVPages:
    """A sequence's slot and its pages of full attention. Written by kvcache/manager.py."""

    slot: int = -1
    pages: list[int] = field(default_factory=list)
    num_shared: int = 0  # this many of the first pages are in the radix cache
    cacheable: bool = True  # False if the KV may be wrong, and so must not enter the radix cache
    num_pool_tokens: int = 0  # that the pool had on its latest admission


@dataclass(slots=True)
class HybridPages:
    """A sequence's pages of sliding-window and Mamba layers. Written by kvcache/hybrid.py."""

    pages: list[int] = field(default_factory=list)  # the Mamba state's, then the window's, block by block
    first_block: int = 0  # the first block of the window that has pages
    num_mapped: int = 0  # this many of the first pages are in the runner's page table
    snapshots_at: list[int] = field(default_factory=list)  # positions to take a snapshot at, the nearest last


@dataclass(slots=True)
class Transfer:
    """A sequence's part in a handoff. Written by kv_transfer/peer_connector.py."""

    receiving: bool = False  # its KV is still to come from a peer
    sending: bool = False  # a peer may be reading its pages, so it cannot be preempted


class TierRead(NamedTuple):
    """One read of a sequence's prefix."""

    tier: str
    tokens: int
    nbytes: int
    began_ns: int  # by the wall clock, as spans have it
    ended_ns: int


class Loan(NamedTuple):
    """A prefix that a peer probably has."""

    lender: Peer
    tokens: int
    known: int  # the tokens that this worker has by itself
    patience: float  # seconds


@dataclass(slots=True)
class TierState:
    """A sequence's dealings with the tiers. Written in kv_tiers/."""

    fetching: bool = False  # the storages are being asked, before it is queued
    loan: Loan | None = None  # to ask for when the sequence is admitted
    lent_from_here: bool = False  # it is to be received, and its sender may first borrow the prefix from here
    reads: list[TierRead] = field(default_factory=list)


@dataclass(slots=True)
class MaskHistory:
    """How slow a sequence's grammar has been. Written by batching/mask_wait.py."""

    num_late: int = 0  # masks that a step gave up waiting for
    num_quick_needed: int = 0  # quick masks in a row until steps will wait for its masks again


@dataclass(slots=True)
class SpecState:
    """What the n-gram proposer keeps for a sequence. Written by speculative/ngram_proposer.py."""

    packed_tokens: bytearray = field(default_factory=bytearray)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """One request's tokens and progress. Once it is added, batching/scheduler.py writes all but its parts."""

    request: Request
    tokens: list[int]  # the prompt, then the output so far
    transfer: Transfer = field(default_factory=Transfer)
    dp_rank: int = 0  # whose scheduler has it
    keys: Keys = field(default_factory=Keys)
    kv: KVPages = field(default_factory=KVPages)
    hybrid: HybridPages = field(default_factory=HybridPages)
    tiers: TierState = field(default_factory=TierState)
    masks: MaskHistory = field(default_factory=MaskHistory)
    spec: SpecState = field(default_factory=SpecState)

    state: SequenceState = SequenceState.PREALLOC
    arrival: int = 0
    prefill_waited: float = 0.0  # the cost of other prompts' chunks since it arrived; see batching/pacing.py
    num_tokens: int = field(init=False)  # `tokens`, and those that the steps in flight will sample
    num_computed_tokens: int = 0  # whose KV is in its pages now
    num_scheduled_tokens: int = 0  # whose KV will be there once the steps in flight have run
    num_steps_in_flight: int = 0  # that touch its pages, counted once for each row and each copy
    num_cached_tokens: int = 0  # found in any tier on its latest admission
    num_preemptions: int = 0
    next_logprob: int = field(init=False)  # the first position whose logprobs no step has been asked for
    pause_at: int | None = field(init=False)  # stop at this many tokens, so that a peer can continue

    def __post_init__(self) -> None:
        self.num_tokens, self.next_logprob = len(self.tokens), self.request.first_logprob
        self.pause_at = self.num_tokens + 1 if self.transfer.sending else None  # a prefill samples one token

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.request.prompt_length

    @property
    def num_output_placeholders(self) -> int:
        """Tokens that the steps in flight will sample."""
        return self.num_tokens - len(self.tokens)

    @property
    def num_unscheduled_tokens(self) -> int:
        """1 while it decodes, and more while it has a prompt to compute."""
        return self.num_tokens - self.num_scheduled_tokens

    @property
    def num_pages(self) -> int:
        return len(self.kv.pages) + len(self.hybrid.pages)

    @property
    def end(self) -> int:
        """The length at which it stops on this worker. Its last token needs no KV."""
        return self.pause_at or self.request.max_length

    @property
    def resident(self) -> bool:
        """Whether it has pages and may be in a step."""
        return self.state in _RESIDENT

    @property
    def paused(self) -> bool:
        """Whether it has reached `pause_at`, and no step will change its pages."""
        arrived = len(self.tokens) == self.pause_at == self.num_computed_tokens + 1
        return arrived and self.resident and not self.num_steps_in_flight

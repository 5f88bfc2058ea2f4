"""All that a worker knows about one sequence."""

from dataclasses import dataclass, field
from enum import Enum

from ..kvcache.radix_cache import MultimodalHashes
from .scheduler_output import Extras, LogprobsParams, Sampling


class SequenceState(Enum):
    PREALLOC = "prealloc"  # queues for pages
    TRANSFER = "transfer"  # has pages, which are being read from a peer
    WAITING = "waiting"  # can run, and has not been in a step since it got its pages
    RUNNING = "running"
    RETRACTED = "retracted"  # gave its pages up, and queues for new ones
    FINISHED = "finished"  # has its last token
    REMOVED = "removed"  # keeps its pages only until the steps that touch them end


@dataclass(eq=False, slots=True)
class Sequence:
    request_id: str
    tokens: list[int]  # the prompt, then the output so far
    prompt_length: int
    max_length: int
    sampling: Sampling = field(default_factory=Sampling)
    extras: Extras = field(default_factory=Extras)
    priority: int = 0
    wide: bool = False  # it is one of several sequences of a call
    salt: str = ""
    mm_hashes: MultimodalHashes = field(default_factory=dict)
    receives: bool = False  # its KV comes from a peer
    lent: bool = False  # a peer may be reading its pages, so it cannot be retracted
    pause_at: int | None = None  # stop at this many tokens, for a peer to go on from
    logprobs: LogprobsParams | None = None
    unscored: int = 0  # with logprobs: the first position that no step has been planned to score
    replica: int = 0  # whose planner has it

    # The planner's own from here on.
    state: SequenceState = SequenceState.PREALLOC
    arrival: int = 0
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    shared: int = 0  # how many of them, from the first, are in the prefix tree
    tail: list[int] = field(default_factory=list)  # the pages of its state, then its window's, block by block
    tail_from: int = 0  # the first of those blocks
    tail_listed: int = 0  # how many of those pages the page table has
    digests: list[bytes] = field(default_factory=list)  # of its blocks, which snapshots are found by
    snapshots_at: list[int] = field(default_factory=list)  # positions to take one at, the nearest last
    computed: int = 0  # tokens whose KV is in those pages now
    planned: int = 0  # the same, once the steps in flight have run
    pending: int = 0  # tokens that the steps in flight will sample
    steps: int = 0  # steps in flight that touch its pages
    host_pages: list[int] = field(default_factory=list)
    swapped: int = 0  # tokens whose KV is in those host pages
    cached_tokens: int = 0  # found in the prefix cache on admission
    retractions: int = 0
    cacheable: bool = True  # whether its pages may go to the prefix cache in the end
    late_masks: int = 0
    probation: int = (
        0  # quick masks that its grammar must give ahead of steps, before steps wait for it again
    )
    packed: bytearray = field(default_factory=bytearray)  # its tokens, for guesses to be looked up in

    @property
    def known(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def held(self) -> int:
        return len(self.pages) + len(self.tail)

    @property
    def end(self) -> int:
        """The length at which it stops here. Its last token needs no KV."""
        return self.pause_at or self.max_length

    @property
    def reusable(self) -> list[int]:
        """The tokens to look up in the prefix cache. A score needs logits, which no page holds."""
        return self.tokens[: self.unscored] if self.logprobs and not self.receives else self.tokens

    @property
    def resident(self) -> bool:
        return self.state is SequenceState.RUNNING or self.state is SequenceState.WAITING

    @property
    def pinned(self) -> bool:
        """Retraction cannot free its pages."""
        return self.lent or self.state is SequenceState.TRANSFER

    @property
    def paused(self) -> bool:
        """It has reached `pause_at`, and no step will change its pages."""
        return self.resident and len(self.tokens) == self.pause_at == self.computed + 1 and not self.steps

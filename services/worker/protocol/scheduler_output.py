"""The seam between the planner and the runner: one engine step, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kvbaton.sampling_params import SamplingParams

# Stands for the token that this slot sampled last. The runner still has it on the device,
# so a step can be planned before the result of the previous one is known.
PENDING = -1
REJECTED = -1  # the result of a row that rests on a wrong guess
# Takes the prompt, the output so far and one row of float32 logits, which it changes in place.
Processor = Callable[[list[int], list[int], Any], None]


class Sampling(SamplingParams, frozen=True):
    """One sequence's sampling parameters, with its seed and what the worker has built from them."""

    seed: int = 0  # 64 bits, unsigned
    processor: Processor | None = None
    grammar: Any = None  # compiled; many sequences may share it

    @property
    def penalised(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)


class MultimodalInput(NamedTuple):
    """Positions of a prompt whose inputs are not their tokens' embeddings."""

    start: int
    length: int
    kind: Literal["embeddings", "pixels"]  # float32 [length, hidden], or uint8 [side, side, 3]
    data: bytes


class Extras(NamedTuple):
    """What the model computes a sequence from, beside its tokens."""

    adapter: int = 0  # its place among the loaded adapters, from 1; 0 is none
    mm_inputs: tuple[MultimodalInput, ...] = ()  # in order
    second_text: int = 0  # in a pair of texts, the index of the second one's first token


class NewRequestData(NamedTuple):
    """A sequence takes over a slot: a row of the page table and of the sampler's state."""

    slot: int
    sampling: Sampling
    tokens: list[int]  # all that are known: the prompt, then any output
    prompt_length: int
    extras: Extras = Extras()


class PageWrite(NamedTuple):
    """`page_table[lane, slot, first : first + len(pages)] = pages`"""

    slot: int
    first: int
    pages: list[int]
    group: int = 0  # as in kvcache/spec.py. A window lane is by block, from the sequence's start.


class Row(NamedTuple):
    """One sequence's share of a step: `size` tokens, from position `start`."""

    slot: int
    start: int
    size: int
    samples: bool  # False for a chunk that is not the prompt's last


class LogprobsParams(NamedTuple):
    """What a sequence wants to know at each scored position, beside the logprob of its own token."""

    top: int = 0
    token_ids: tuple[int, ...] = ()
    # The last layer's normed state that predicts each position. With "sum", a scoring gives one score.
    states: Literal["", "each", "sum"] = ""
    states_only: bool = False  # no logprob is wanted, not even that of its own token


class ScheduledLogprobs(NamedTuple):
    """Score what a row's tokens predict, from the token at `offset` in the row to its end."""

    row: int
    offset: int
    known: list[int]  # the tokens that follow them
    sampled: bool  # whether the row's last token predicts one more, which this step samples
    wanted: LogprobsParams


class PositionLogprobs(NamedTuple):
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]
    chosen_logprobs: list[float]
    state: bytes = b""  # float32


class Fault(NamedTuple):
    """A row has failed. Its token means nothing; the other rows are unharmed."""

    row: int
    # The option at fault. With none, the failure is ours, and the row's KV may be wrong too.
    option: str
    problem: str  # with an option it may quote the request, and must not be logged


class LateMask(NamedTuple):
    """A row's mask was not ready in time. Its token means nothing, nor do those of its slot until the next seat."""

    row: int


class MaskRequest(NamedTuple):
    """Work out, beside the steps, the mask that a slot will need after this output."""

    slot: int
    grammar: Any
    output: list[int]


class MaskResult(NamedTuple):
    ask: int  # its index in the step
    seconds: float  # of CPU time
    problem: str = ""  # if there can be no mask; as in a Fault


Notice = Fault | LateMask | MaskResult


@dataclass(slots=True)
class SchedulerOutput:
    """The runner does these in the order of the fields. A step may hold nothing but swaps and restores."""

    swap_out: list[tuple[int, int]] = field(default_factory=list)  # (page, host page)
    swap_in: list[tuple[int, int]] = field(default_factory=list)  # (page, host page)
    restores: list[tuple[int, int]] = field(default_factory=list)  # (from page, to page)
    new_requests: list[NewRequestData] = field(default_factory=list)
    page_writes: list[PageWrite] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)  # rows of one token come first
    tokens: list[int] = field(default_factory=list)  # of all rows; PENDING only in a row of one token
    scorings: list[ScheduledLogprobs] = field(default_factory=list)
    snapshots: list[tuple[int, int]] = field(default_factory=list)  # (from page, to page)
    guesses: int = 0  # rows of one guessed token each, which follow their sequence's own row
    # The rows start as if every guess of the step before had stood. The runner knows better, and moves them back.
    chained: bool = False
    spares_threads: bool = False  # a prefill worker needs the cores that this one has borrowed
    # Run only these layers. From the first on, the step is the one above; otherwise it is the one that halted.
    layers: range | None = None
    mask_asks: list[MaskRequest] = field(
        default_factory=list
    )  # each is repeated until a step has answered it

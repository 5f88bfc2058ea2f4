"""The seam between the planner and the runner: one engine step, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

# Stands for the token that this slot sampled last. The runner still has it on the device,
# so a step can be planned before the result of the previous one is known.
PENDING = -1


@dataclass(frozen=True, slots=True)
class Sampling:
    """Applied in this order: penalties, min_tokens, temperature, top-k, top-p, min-p."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # 64 bits, unsigned
    repetition_penalty: float = 1.0  # on tokens of the prompt and the output
    frequency_penalty: float = 0.0  # on tokens of the output
    presence_penalty: float = 0.0  # on tokens of the output
    stop_token_ids: frozenset[int] = frozenset()
    min_tokens: int = 0  # no stop token is sampled while the output is shorter


class Seat(NamedTuple):
    """A sequence takes over a slot: a row of the page table and of the sampler's state."""

    slot: int
    sampling: Sampling
    tokens: list[int]  # all that are known: the prompt, then any output
    prompt_length: int


class PageWrite(NamedTuple):
    """`page_table[slot, first : first + len(pages)] = pages`"""

    slot: int
    first: int
    pages: list[int]


class Row(NamedTuple):
    """One sequence's share of a step: `size` tokens, from position `start`."""

    slot: int
    start: int
    size: int
    samples: bool  # False for a chunk that is not the prompt's last


class Logprobs(NamedTuple):
    """What a sequence wants to know at each scored position, beside the logprob of its own token."""

    top: int = 0
    token_ids: tuple[int, ...] = ()


class Scoring(NamedTuple):
    """Score what a row's tokens predict, from the token at `offset` in the row to its end."""

    row: int
    offset: int
    known: list[int]  # the tokens that follow them
    sampled: bool  # whether the row's last token predicts one more, which this step samples
    wanted: Logprobs


class Score(NamedTuple):
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]
    chosen_logprobs: list[float]


@dataclass(slots=True)
class Step:
    """The runner does these in the order of the fields. A step may hold nothing but swaps."""

    swap_out: list[tuple[int, int]] = field(default_factory=list)  # (page, host page)
    swap_in: list[tuple[int, int]] = field(default_factory=list)  # (page, host page)
    seats: list[Seat] = field(default_factory=list)
    page_writes: list[PageWrite] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)  # rows of one token come first
    tokens: list[int] = field(default_factory=list)  # of all rows; PENDING only in a row of one token
    scorings: list[Scoring] = field(default_factory=list)

"""The seam between the batch scheduler and the model runner: one engine step, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kvbaton.sampling_params import SamplingParams

# Stands for the token that this slot sampled last. The runner still has it on the device,
# so a step can be scheduled before the output of the previous one is known.
PENDING = -1
REJECTED = -1  # the output of a row whose draft token, or an earlier one, was rejected
# Takes the prompt, the output so far and one row of float32 logits, which it changes in place.
Processor = Callable[[list[int], list[int], Any], None]


class Sampling(SamplingParams, frozen=True):
    """One sequence's sampling parameters, with its seed and what the worker has built from them."""

    seed: int = 0  # 64 bits, unsigned
    processor: Processor | None = None
    grammar: Any = None  # compiled; many sequences may share it


# Float32 [length, hidden], uint8 [height, width, 3], and float32 [frames, bins]. The last two go through a tower.
MediaKind = Literal["embeddings", "pixels", "spectrogram"]


class MultimodalInput(NamedTuple):
    """Positions of a prompt whose inputs are not their tokens' embeddings."""

    start: int
    length: int
    kind: MediaKind
    data: bytes | bytearray  # empty where the runner has no use for it
    digest: bytes = b""  # equal for equal inputs
    size: tuple[int, int] = (0, 0)  # of pixels or a spectrogram

    @property
    def stop(self) -> int:
        return self.start + self.length

    @property
    def needs_tower(self) -> bool:
        return self.kind != "embeddings"


class Extras(NamedTuple):
    """What the model computes a sequence from, beside its tokens."""

    adapter: int = 0  # its LoRA slot, from 1; 0 is none
    mm_inputs: tuple[MultimodalInput, ...] = ()  # in order
    second_text: int = 0  # in a pair of texts, the index of the second one's first token

    @property
    def images(self) -> list[MultimodalInput]:
        return [each for each in self.mm_inputs if each.kind == "pixels"]

    def from_position(self, position: int) -> "Extras":
        """Without the data of the inputs before it, which each rank would get a copy of."""
        if not self.mm_inputs:
            return self
        inputs = (each._replace(data=b"") if each.stop <= position else each for each in self.mm_inputs)
        return self._replace(mm_inputs=tuple(inputs))


class Encode(NamedTuple):
    """Asks the tower to work on an image, or on a window of audio."""

    image: MultimodalInput  # without its data, if this continues an earlier step's slice
    until: float  # so much of the image's work is done, as `TowerShape` counts it; infinite for all


class TowerStep(NamedTuple):
    """The tower's part in a step."""

    # By digest, the images whose features the runner may hold. It first drops all others.
    kept: frozenset[bytes]
    encodes: tuple[Encode, ...]


class NewRequestData(NamedTuple):
    """A sequence takes over a slot: a row of the page table and of the sampler's state."""

    slot: int
    sampling: Sampling
    tokens: list[int]  # the prompt, then any output
    prompt_length: int
    extras: Extras = Extras()


class PageWrite(NamedTuple):
    """`page_table[group, slot, first : first + len(pages)] = pages`"""

    slot: int
    first: int
    pages: list[int]
    group: int = 0  # as in kvcache/spec.py. A window group is indexed by block, from the sequence's start.


class Row(NamedTuple):
    """One sequence's share of a step: `size` tokens, from position `start`."""

    slot: int
    start: int
    size: int
    samples: bool  # False for a chunk that is not the prompt's last


class LogprobsParams(NamedTuple):
    """What to report at each position, beside the logprob of the token that stands there."""

    top: int = 0
    token_ids: tuple[int, ...] = ()
    # The normed last hidden state that predicts each position. With "sum", a row gives one entry: their sum.
    states: Literal["", "each", "sum"] = ""
    states_only: bool = False  # no logprob is wanted, not even that of its own token


class ScheduledLogprobs(NamedTuple):
    """Asks for the logprobs that a row's tokens predict, from the token at `offset` in the row to its end."""

    row: int
    offset: int
    known: list[int]  # the tokens that follow them
    sampled: bool  # whether the row's last token predicts one more, which this step samples
    wanted: LogprobsParams


class PositionLogprobs(NamedTuple):
    """The logprobs at one position, and the hidden state that predicts it if that was asked for."""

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
    """A row's mask was not ready in time. Its token means nothing, nor do those of its slot until it is added again."""

    row: int


class MaskRequest(NamedTuple):
    """Asks the runner to compute, in the background, the grammar mask that a slot will need after this output."""

    slot: int
    grammar: Any
    output: list[int]


class MaskResult(NamedTuple):
    """The answer to a MaskRequest."""

    request: int  # its index in the step
    seconds: float  # of CPU time
    problem: str = ""  # if there can be no mask; as in a Fault


Notice = Fault | LateMask | MaskResult


@dataclass(slots=True)
class SchedulerOutput:
    """One step. The runner acts on the fields in their order, and it need not have rows."""

    swap_out: list[tuple[int, int]] = field(default_factory=list)  # (page, host page)
    swap_in: list[tuple[int, int]] = field(default_factory=list)  # (page, host page)
    restores: list[tuple[int, int]] = field(default_factory=list)  # (from page, to page)
    new_requests: list[NewRequestData] = field(default_factory=list)
    page_writes: list[PageWrite] = field(default_factory=list)
    tower: TowerStep | None = None
    rows: list[Row] = field(default_factory=list)  # rows of one token come first
    tokens: list[int] = field(default_factory=list)  # of all rows; PENDING only in a row of one token
    logprobs: list[ScheduledLogprobs] = field(default_factory=list)
    snapshots: list[tuple[int, int]] = field(default_factory=list)  # (from page, to page)
    num_draft_tokens: int = 0  # each has a row of its own, after its sequence's row
    # The rows start as if all draft tokens of the step before were accepted. The runner moves them back if not.
    chained: bool = False
    spares_threads: bool = False  # a prefill worker needs the cores that this one has borrowed
    # Layer-wise prefill: run only these layers. A slice from layer 0 has the fields above; a later one continues it.
    layers: range | None = None
    # Side-by-side prefill. The forward pass runs beside later steps, and leaves them so many SMs. It has no output.
    aside: int = 0
    finishes_aside: bool = False  # its output is that of the oldest such step, whose forward pass has ended
    # Each is repeated in every step until one has answered it.
    mask_requests: list[MaskRequest] = field(default_factory=list)

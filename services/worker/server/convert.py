"""Turns an API server's start command into a sequence for the batch scheduler."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

import msgspec

from kvbaton.sampling_params import SamplingParams
from kvbaton.v1 import worker_pb2 as pb

from ..protocol.scheduler_output import Extras, LogprobsParams, MediaKind, MultimodalInput, Sampling
from ..protocol.sequence import Request, Sequence, Transfer

_STATES: dict[int, Literal["", "each", "sum"]] = {
    pb.STATES_UNSPECIFIED: "",
    pb.STATES_EACH: "each",
    pb.STATES_SUM: "sum",
}
_KINDS: dict[int, MediaKind] = {
    pb.MEDIA_KIND_EMBEDDINGS: "embeddings",
    pb.MEDIA_KIND_PIXELS: "pixels",
    pb.MEDIA_KIND_SPECTROGRAM: "spectrogram",
}


class SharedInputs:
    """Prompts, sampling options and media that one API server's tasks share, by key."""

    def __init__(self) -> None:
        self._prompts: dict[int, _Prompt] = {}
        self._encoded: dict[int, bytes] = {}  # sampling parameters
        self.media: dict[bytes, bytearray] = {}  # by digest

    def __len__(self) -> int:
        return len(self._prompts) + len(self._encoded)

    def add_media(self, piece: pb.Media) -> None:
        self.media.setdefault(piece.digest, bytearray()).extend(piece.data)

    def add(self, part: pb.Part) -> None:
        if part.sampling_params:
            self._encoded[part.key] = part.sampling_params
        else:
            self._prompts.setdefault(part.key, _Prompt()).extend(part, self.media)

    def forget(self, key: int) -> None:
        self._prompts.pop(key, None)
        self._encoded.pop(key, None)

    def prompt_of(self, start: pb.Start) -> "_Prompt":
        """A copy of the prompt, followed by the output so far."""
        prompt = _Prompt()
        if start.prompt_key:
            shared = self._prompts[start.prompt_key]
            prompt = _Prompt(shared.tokens[:], shared.mm_inputs[:])
        prompt.extend(start, self.media)
        return prompt

    def sampling_of(self, start: pb.Start) -> Sampling:
        encoded = self._encoded[start.sampling_key] if start.sampling_key else start.sampling_params
        return Sampling(**_decode(encoded), seed=start.seed)


@dataclass(slots=True)
class _Prompt:
    tokens: list[int] = field(default_factory=list)
    mm_inputs: list[MultimodalInput] = field(default_factory=list)

    def extend(self, message: pb.Part | pb.Start, media: Mapping[bytes, bytearray]) -> None:
        self.tokens += message.token_ids[:]  # a slice is quicker than iterating
        self.mm_inputs += (_mm_input(each, media[each.digest]) for each in message.mm_inputs)


def sequence_from(
    start: pb.Start, shared_inputs: SharedInputs, page_size: int, lora_slots: Mapping[str, int]
) -> Sequence:
    """It lacks its compiled grammar and its plug-in, which `SamplingPreparer` adds."""
    prompt, wanted = shared_inputs.prompt_of(start), start.logprobs
    logprobs = LogprobsParams(wanted.top, tuple(wanted.token_ids), _STATES[wanted.states], wanted.states_only)
    request = Request(
        id=start.request_id,
        prompt_length=start.prompt_length,
        max_length=start.max_length,
        sampling=shared_inputs.sampling_of(start),
        extras=Extras(lora_slots.get(start.adapter, 0), tuple(prompt.mm_inputs), start.second_text),
        priority=start.priority,
        tenant=start.tenant,
        weight=start.weight,
        multi_sequence=start.multi_sequence,
        adapter=start.adapter,
        salt=start.cache_salt,
        mm_hashes=_mm_hashes(prompt, page_size),
        logprobs=logprobs if start.HasField("logprobs") else None,
        first_logprob=wanted.first_position,
    )
    return Sequence(request, prompt.tokens, Transfer(start.HasField("receive"), start.HasField("send")))


@lru_cache(maxsize=16)  # the sequences of a request share the decoded values, which can be large
def _decode(encoded: bytes) -> dict[str, Any]:
    return msgspec.structs.asdict(SamplingParams.decode(encoded))


def _mm_input(given: pb.MultimodalInput, data: bytearray) -> MultimodalInput:
    size = given.height, given.width
    return MultimodalInput(given.start, given.length, _KINDS[given.kind], data, given.digest, size)


def _mm_hashes(prompt: _Prompt, page_size: int) -> dict[int, bytes]:
    mm_hashes: dict[int, bytes] = defaultdict(bytes)
    for mm_input in prompt.mm_inputs:
        for page in range(mm_input.start // page_size, (mm_input.stop - 1) // page_size + 1):
            mm_hashes[page] += mm_input.digest + mm_input.start.to_bytes(4)
    return dict(mm_hashes)

"""Turns a tokenizer's order into the planner's sequence."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from kvbaton.v1 import worker_pb2 as pb

from ..protocol.scheduler_output import Extras, LogprobsParams, MultimodalInput, Sampling
from ..protocol.sequence import Sequence

_STATES: dict[int, Literal["", "each", "sum"]] = {
    pb.STATES_UNSPECIFIED: "",
    pb.STATES_EACH: "each",
    pb.STATES_SUM: "sum",
}


class SharedInputs:
    """Prompts and sampling options that one tokenizer's tasks share, by key. Each is decoded once."""

    def __init__(self) -> None:
        self._prompts: dict[int, _Prompt] = {}
        self._choices: dict[int, tuple[pb.TokenChoice, Sampling]] = {}

    def __len__(self) -> int:
        return len(self._prompts) + len(self._choices)

    def add(self, part: pb.Part) -> None:
        if part.HasField("choice"):
            choice = pb.TokenChoice()
            choice.CopyFrom(part.choice)  # or it would keep the whole request in memory
            self._choices[part.key] = choice, _sampling(choice)
        else:
            self._prompts.setdefault(part.key, _Prompt()).extend(part)

    def forget(self, key: int) -> None:
        self._prompts.pop(key, None)
        self._choices.pop(key, None)

    def prompt_of(self, start: pb.Start) -> "_Prompt":
        """With the output so far."""
        prompt = _Prompt()
        if start.prompt_key:
            shared = self._prompts[start.prompt_key]
            prompt = _Prompt(shared.tokens[:], shared.mm_inputs[:], shared.digests[:])
        prompt.extend(start)
        return prompt

    def choice_of(self, start: pb.Start) -> pb.TokenChoice:
        return self._choices[start.choice_key][0] if start.choice_key else start.choice

    def sampling_of(self, start: pb.Start) -> Sampling:
        if start.choice_key:
            return replace(self._choices[start.choice_key][1], seed=start.choice.seed)
        return _sampling(start.choice)


@dataclass(slots=True)
class _Prompt:
    tokens: list[int] = field(default_factory=list)
    mm_inputs: list[MultimodalInput] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # one for each inlay

    def extend(self, message: pb.Part | pb.Start) -> None:
        self.tokens += message.token_ids
        self.mm_inputs += map(_mm_input, message.mm_inputs)
        self.digests += (mm_input.digest for mm_input in message.mm_inputs)


def sequence_from(
    start: pb.Start, parts: SharedInputs, page_size: int, adapter_places: Mapping[str, int]
) -> Sequence:
    """It lacks its grammar and processor, which `GuideMaker` adds."""
    prompt, scoring = parts.prompt_of(start), start.scoring
    wanted = LogprobsParams(
        scoring.top, tuple(scoring.token_ids), _STATES[scoring.states], scoring.states_only
    )
    lends = start.HasField("send")
    return Sequence(
        request_id=start.request_id,
        tokens=prompt.tokens,
        prompt_length=start.prompt_length,
        max_length=start.max_length,
        sampling=parts.sampling_of(start),
        extras=Extras(adapter_places.get(start.adapter, 0), tuple(prompt.mm_inputs), start.second_text),
        priority=start.priority,
        wide=start.multi_sequence,
        salt=f"{start.adapter}:{start.cache_salt}",
        mm_hashes=_mm_hashes(prompt, page_size),
        receives=start.HasField("receive"),
        lent=lends,
        pause_at=len(prompt.tokens) + 1 if lends else None,
        logprobs=wanted if start.HasField("scoring") else None,
        unscored=scoring.first_position,
    )


def _sampling(choice: pb.TokenChoice) -> Sampling:
    return Sampling(
        temperature=choice.temperature,
        top_k=choice.top_k,
        top_p=choice.top_p,
        min_p=choice.min_p,
        seed=choice.seed,
        repetition_penalty=choice.repetition_penalty,
        frequency_penalty=choice.frequency_penalty,
        presence_penalty=choice.presence_penalty,
        stop_token_ids=frozenset(choice.stop_token_ids),
        min_tokens=choice.min_tokens,
        logit_bias=tuple(choice.logit_bias.items()),
    )


def _mm_input(mm_input: pb.MultimodalInput) -> MultimodalInput:
    if mm_input.HasField("pixels"):
        return MultimodalInput(mm_input.start, mm_input.length, "pixels", mm_input.pixels)
    return MultimodalInput(mm_input.start, mm_input.length, "embeddings", mm_input.embeddings)


def _mm_hashes(prompt: _Prompt, page_size: int) -> dict[int, bytes]:
    mm_hashes: dict[int, bytes] = defaultdict(bytes)
    for mm_input, digest in zip(prompt.mm_inputs, prompt.digests, strict=True):
        for page in range(
            mm_input.start // page_size, (mm_input.start + mm_input.length - 1) // page_size + 1
        ):
            mm_hashes[page] += digest + mm_input.start.to_bytes(4)
    return dict(mm_hashes)

"""Turns a tokenizer's order into the planner's sequence."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal

from kvbaton.v1 import worker_pb2 as pb

from .batching.sequence import Sequence
from .batching.step import Extras, Inlay, Logprobs, Sampling

_STATES: dict[int, Literal["", "each", "sum"]] = {
    pb.STATES_UNSPECIFIED: "",
    pb.STATES_EACH: "each",
    pb.STATES_SUM: "sum",
}


def sequence_from(start: pb.Start, page_size: int, adapter_places: Mapping[str, int]) -> Sequence:
    """It lacks its grammar and processor, which `GuideMaker` adds."""
    choice, scoring = start.choice, start.scoring
    sampling = Sampling(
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
    wanted = Logprobs(scoring.top, tuple(scoring.token_ids), _STATES[scoring.states], scoring.states_only)
    lends = start.HasField("lend")
    return Sequence(
        request_id=start.request_id,
        tokens=list(start.token_ids),
        prompt_length=start.prompt_length,
        max_length=start.max_length,
        sampling=sampling,
        extras=Extras(
            adapter_places.get(start.adapter, 0), tuple(map(_inlay, start.inlays)), start.second_text
        ),
        priority=start.priority,
        salt=f"{start.adapter}:{start.cache_salt}",
        marks=_marks(start.inlays, page_size),
        receives=start.HasField("receive"),
        lent=lends,
        pause_at=len(start.token_ids) + 1 if lends else None,
        logprobs=wanted if start.HasField("scoring") else None,
        unscored=scoring.first_position,
    )


def _inlay(inlay: pb.Inlay) -> Inlay:
    if inlay.HasField("pixels"):
        return Inlay(inlay.start, inlay.length, "pixels", inlay.pixels)
    return Inlay(inlay.start, inlay.length, "embeddings", inlay.embeddings)


def _marks(inlays: Iterable[pb.Inlay], page_size: int) -> dict[int, bytes]:
    marks: dict[int, bytes] = defaultdict(bytes)
    for inlay in inlays:
        for page in range(inlay.start // page_size, (inlay.start + inlay.length - 1) // page_size + 1):
            marks[page] += inlay.digest + inlay.start.to_bytes(4)
    return dict(marks)

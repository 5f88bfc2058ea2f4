"""Turns a tokenizer's order into the planner's sequence."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Literal

import grpc

from kvbaton.errors import RequestError
from kvbaton.v1 import worker_pb2 as pb

from . import processors
from .batching.sequence import Sequence
from .batching.step import Extras, Inlay, Logprobs, Sampling
from .controls import Controls

PREPARE_SECONDS = 10.0
_STATES: dict[int, Literal["", "each", "sum"]] = {
    pb.STATES_UNSPECIFIED: "",
    pb.STATES_EACH: "each",
    pb.STATES_SUM: "sum",
}


def sequence_from(start: pb.Start, page_size: int, adapter_places: Mapping[str, int]) -> Sequence:
    """It lacks its grammar and processor, which `Guides` adds."""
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


class Guides:
    """Makes grammars and logit processors, on threads of their own and within a time limit."""

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._threads = ThreadPoolExecutor(4, "guides")
        processors.load()

    async def add(self, sequence: Sequence, choice: pb.TokenChoice) -> None:
        if choice.grammar:
            grammar = await self._make(
                "grammar", self._controls.compile_grammar, choice.grammar, list(choice.end_token_ids)
            )
            sequence.sampling = replace(sequence.sampling, grammar=grammar)
        if name := choice.logit_processor:
            if name not in processors.installed():
                known = ", ".join(sorted(processors.installed())) or "none"
                raise _invalid("logit_processor", f"{name!r} is not installed; installed: {known}")
            parameters = json.loads(choice.logit_processor_params or "{}")
            processor = await self._make(
                "logit_processor_params", self._controls.make_processor, name, parameters
            )
            sequence.sampling = replace(sequence.sampling, processor=processor)

    async def _make(self, option: str, make: Callable[..., Any], *arguments: Any) -> Any:
        def timed() -> Any:
            loop.call_soon_threadsafe(begin)
            return make(*arguments)

        def begin() -> None:
            """Time in the queue is the fault of other requests."""
            if not work.done():
                limit.reschedule(loop.time() + PREPARE_SECONDS)

        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(None) as limit:
                work = loop.run_in_executor(self._threads, timed)
                return await work
        except TimeoutError:
            raise _invalid(option, f"took more than {PREPARE_SECONDS:g} s to prepare") from None
        except RequestError as error:
            raise _invalid(option, f"was refused: {error.message}") from None
        except Exception as error:  # the operator's code
            raise _invalid(option, f"were refused: {error!r:.300}") from None


def _invalid(option: str, problem: str) -> RequestError:
    """The front door puts the option's name before the problem, as the caller spelt it."""
    return RequestError(grpc.StatusCode.INVALID_ARGUMENT, problem, field=option)

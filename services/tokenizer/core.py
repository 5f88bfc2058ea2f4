"""What both APIs do with a request. They only translate to and from this."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

import grpc
from opentelemetry import trace

from kvbaton import telemetry
from kvbaton.errors import RequestError

from . import checks, limits, metrics
from .call import Call
from .encoder import Encoder
from .generation import Generation
from .job import Backend, Job
from .logprobs import scoring_for
from .model import Model
from .pacer import Pacer
from .request import Chat, Request, invalid
from .sampling import token_choice

log = logging.getLogger(__name__)


def _unavailable(message: str) -> RequestError:
    return RequestError(grpc.StatusCode.UNAVAILABLE, message, retry_after=1)


class Core:
    def __init__(self, model: Model, backend: Backend, *, log_prompts: bool) -> None:
        self.model = model
        self.draining = False
        self._backend = backend
        self._log_prompts = log_prompts
        self._encoder = Encoder(model.vocabulary, model.template, model.context_length)
        self._pacer = Pacer()
        self._by_id: dict[str, Generation] = {}
        self._calls: set[Call] = set()
        self._idle = asyncio.Event()
        self._fleet_length = 0
        metrics.watch_fleet(backend)

    @property
    def ready(self) -> bool:
        return self._backend.fleet.max_length > 0 and not self.draining

    @property
    def max_length(self) -> int:
        self.note_fleet()
        return min(self.model.context_length, self._fleet_length or self.model.context_length)

    def note_fleet(self) -> None:
        """Keep the last length that could be served: in an outage, dispatch decides how long to wait."""
        self._fleet_length = self._backend.fleet.max_length or self._fleet_length

    @asynccontextmanager
    async def generate(self, requests: Sequence[Request], headers: Mapping[str, str]) -> AsyncIterator[Call]:
        """Start all the requests or none. Leaving the block ends those that still run."""
        for request in requests:
            checks.check_request_id(request.request_id, request.name("request_id"))
        parent = telemetry.parent_from(headers)
        call = Call(
            [Generation(each, index, self.model, parent, self._pacer) for index, each in enumerate(requests)]
        )
        self._calls.add(call)
        failure = None
        try:
            for generation, job in zip(call.generations, await self._prepare(call), strict=True):
                generation.start(job, self._backend)
            yield call
        except BaseException as error:
            failure = error
            raise
        finally:
            call.close(failure)
            self._forget(call)

    def abort(self, request_id: str) -> bool:
        generation = self._by_id.get(request_id)
        if generation is None or generation.ended:
            return False
        generation.abort()
        return True

    async def tokenize(self, request: Request) -> list[int]:
        checks.check_prompt(request, self.model)
        return (await self._encoder.encode([request]))[0]

    async def detokenize(self, token_ids: list[int], name: str, *, skip_special_tokens: bool) -> str:
        vocabulary, most = self.model.vocabulary, max(limits.DETOKENIZE_TOKENS, self.model.context_length)
        if len(token_ids) > most:
            raise invalid(name, f"has {len(token_ids)} ids; the limit is {most}")
        checks.check_token_ids(token_ids, max(self.model.vocab_size, vocabulary.size), name)
        return await asyncio.to_thread(vocabulary.decode, token_ids, skip_special_tokens=skip_special_tokens)

    async def drain(self, timeout: float) -> None:
        """Wait for the open calls, and fail those that outlast the timeout. Set `draining` first."""
        if self._calls:
            self._idle.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), timeout)
        failure = f"the server is shutting down, and the request outlasted its {timeout:g} s to finish"
        for generation in self._by_id.values():
            generation.abort(_unavailable(failure))

    async def _prepare(self, call: Call) -> list[Job]:
        if self.draining:
            raise _unavailable("the server is shutting down; try again")
        model, choices = self.model, []
        for generation in call.generations:
            request = generation.request
            checks.check_prompt(request, model)
            checks.check_options(request, model)
            choices.append(token_choice(request, model.defaults, model.end_token_ids, model.vocab_size))
            self._claim_id(generation)
            if self._log_prompts:
                shown = request.prompt.messages if isinstance(request.prompt, Chat) else request.prompt
                log.info("request %r: prompt %r", generation.request_id, shown)
        jobs = []
        for generation, prompt, choice in zip(
            call.generations, await self._encode(call), choices, strict=True
        ):
            request, options = generation.request, generation.request.options
            max_tokens = checks.tokens_to_generate(request, len(prompt), self.max_length)
            checks.check_token_ids(prompt, model.vocab_size, request.name("prompt"))
            traceparent = telemetry.traceparent_of(generation.span)
            jobs.append(
                Job(
                    generation.request_id,
                    prompt,
                    max_tokens,
                    choice,
                    options.priority,
                    options.cache_salt,
                    traceparent,
                    scoring_for(request, len(prompt), model.vocab_size),
                )
            )
        if not self._fleet_length:
            raise _unavailable("no worker is ready yet; try again")
        return jobs

    async def _encode(self, call: Call) -> list[list[int]]:
        spans = [
            telemetry.tracer.start_span("tokenize", trace.set_span_in_context(generation.span))
            for generation in call.generations
            if generation.span.is_recording()
        ]
        try:
            return await self._encoder.encode([generation.request for generation in call.generations])
        finally:
            for span in spans:
                span.end()

    def _claim_id(self, generation: Generation) -> None:
        holder = self._by_id.get(generation.request_id)
        if holder is not None and not holder.ended:
            name = generation.request.name("request_id")
            message = f"{name} {generation.request_id!r} belongs to a request that is still running"
            raise RequestError(grpc.StatusCode.ALREADY_EXISTS, message, field=name)
        self._by_id[generation.request_id] = generation

    def _forget(self, call: Call) -> None:
        for generation in call.generations:
            if self._by_id.get(generation.request_id) is generation:
                del self._by_id[generation.request_id]
        self._calls.remove(call)
        if not self._calls:
            self._idle.set()

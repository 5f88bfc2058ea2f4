"""What both APIs do with a request. They only translate to and from this."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace

import grpc
from opentelemetry import trace

from kvbaton import telemetry
from kvbaton.errors import RequestError
from kvbaton.settings import TokenizerSettings

from . import checks, limits, metrics
from .call import Call
from .generation import Generation
from .job import Backend, Job
from .model import Model
from .pacer import Pacer
from .piece import Piece
from .preparer import Checked, Preparer
from .request import Chat, Request, check_token_ids, invalid
from .sampling import of_sample

log = logging.getLogger(__name__)


def _unavailable(message: str) -> RequestError:
    return RequestError(grpc.StatusCode.UNAVAILABLE, message, retry_after=1)


class Core:
    def __init__(self, settings: TokenizerSettings, model: Model, backend: Backend) -> None:
        self.model = model
        self.draining = False
        self.sessions = backend.sessions
        self.preparer = Preparer(settings, model, backend)
        self._backend = backend
        self._log_prompts = settings.log_prompts
        self._pacer = Pacer()
        self._by_id: dict[str, list[Generation]] = {}  # the samples of each request
        self._calls: set[Call] = set()
        self._idle = asyncio.Event()
        self._fleet_length = backend.fleet.max_length
        metrics.watch_fleet(backend)

    @property
    def ready(self) -> bool:
        return self._backend.fleet.max_length > 0 and not self.draining

    @property
    def needed(self) -> bool:
        """Whether calls should reach it. Workers that are released or stale need admin calls to come back."""
        return self.ready or (self._backend.fleet.resting > 0 and not self.draining)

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
        checks.check_call(requests)
        parent = telemetry.parent_from(headers)
        families = [
            Generation.samples(each, index, self.model, parent, self._pacer)
            for index, each in enumerate(requests)
        ]
        call = Call([generation for samples in families for generation in samples])
        self._calls.add(call)
        failure = None
        try:
            await self._start(families)
            yield call
        except BaseException as error:
            failure = error
            raise
        finally:
            call.close(failure)
            self._forget(call, families)

    async def pool(self, requests: Sequence[Request], headers: Mapping[str, str]) -> list[Piece]:
        """Run requests for embeddings or scores. Each piece has one state."""
        async with self.generate(requests, headers) as call:
            pieces = await call.whole()
        if not all(piece.states for piece in pieces):
            raise RequestError(grpc.StatusCode.ABORTED, "the request was aborted")
        return pieces

    def abort(self, request_id: str) -> bool:
        running = [generation for generation in self._by_id.get(request_id, ()) if not generation.ended]
        for generation in running:
            generation.abort()
        return bool(running)

    async def detokenize(self, token_ids: list[int], name: str, *, skip_special_tokens: bool) -> str:
        vocabulary, most = self.model.vocabulary, max(limits.DETOKENIZE_TOKENS, self.model.context_length)
        checks.check_tokenizer(self.model, name)
        if len(token_ids) > most:
            raise invalid(name, f"has {len(token_ids)} ids; the limit is {most}")
        check_token_ids(token_ids, max(self.model.vocab_size, vocabulary.size), name)
        return await asyncio.to_thread(vocabulary.decode, token_ids, skip_special_tokens=skip_special_tokens)

    async def drain(self, timeout: float) -> None:
        """Wait for the open calls, and fail those that outlast the timeout. Set `draining` first."""
        if self._calls:
            self._idle.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), timeout)
        failure = f"the server is shutting down, and the request outlasted its {timeout:g} s to finish"
        for call in self._calls:
            for generation in call.generations:
                generation.abort(_unavailable(failure))

    async def _start(self, families: list[list[Generation]]) -> None:
        if self.draining:
            raise _unavailable("the server is shutting down; try again")
        firsts = [samples[0] for samples in families]
        for samples in families:
            self._claim_id(samples)
        with _tokenizing(firsts):
            batch = [await self._check(first) for first in firsts]
            self.note_fleet()
            embeds = not self.model.checkpoint.generates
            jobs = await self.preparer.jobs(
                batch, self._fleet_length if embeds and self._fleet_length else self.max_length + embeds
            )
        if not self._fleet_length:
            resting = self._backend.fleet.resting
            raise _unavailable(
                "every worker is stale or released" if resting else "no worker is ready yet; try again"
            )
        for generation in (each for samples in families for each in samples):
            if generation.turn:
                await generation.turn.begin(generation.abort)
        for checked in batch:
            self.preparer.check_adapter(checked)
        for samples, checked, job in zip(families, batch, jobs, strict=True):
            self._submit(samples, checked, job)

    async def _check(self, first: Generation) -> Checked:
        request = first.request
        checked = await self.preparer.check(request)
        if self._log_prompts:
            shown = request.prompt.shown() if isinstance(request.prompt, Chat) else request.prompt
            log.info("request %r: prompt %r", first.request_id, shown)
        if request.options.session_id:
            turn = await self.sessions.plan(request)
            self.preparer.follow(checked, turn.messages, turn.tokens)
            for generation in self._by_id[first.request_id]:
                generation.turn = turn.sibling() if generation.sample else turn
        return checked

    def _submit(self, samples: list[Generation], checked: Checked, job: Job) -> None:
        for generation in samples:
            own = replace(
                job,
                request_id=generation.request_id,
                choice=of_sample(job.choice, generation.sample),
                traceparent=telemetry.traceparent_of(generation.span),
            )
            generation.start(
                own, self._backend, self.preparer.parser(checked, job), checked.plan.kept_tokens, samples[0]
            )

    def _claim_id(self, samples: list[Generation]) -> None:
        first = samples[0]
        if any(not holder.ended for holder in self._by_id.get(first.request_id, ())):
            name = first.request.name("request_id")
            message = f"{name} {first.request_id!r} belongs to a request that is still running"
            raise RequestError(grpc.StatusCode.ALREADY_EXISTS, message, field=name)
        self._by_id[first.request_id] = samples

    def _forget(self, call: Call, families: list[list[Generation]]) -> None:
        for samples in families:
            if self._by_id.get(samples[0].request_id) is samples:
                del self._by_id[samples[0].request_id]
        self._calls.remove(call)
        if not self._calls:
            self._idle.set()


@contextmanager
def _tokenizing(generations: list[Generation]) -> Iterator[None]:
    spans = [
        telemetry.tracer.start_span("tokenize", trace.set_span_in_context(generation.span))
        for generation in generations
        if generation.span.is_recording()
    ]
    try:
        yield
    finally:
        for span in spans:
            span.end()

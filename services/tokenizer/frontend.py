"""What both APIs do with a request. They only translate to and from this."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from itertools import count

import grpc
from opentelemetry import trace

from kvbaton.config.settings import TokenizerSettings
from kvbaton.errors import RequestError
from kvbaton.observability import telemetry

from . import metrics
from .admission.budget import Account, Budget
from .admission.cost import SEQUENCE_BYTES
from .inputs import validation
from .inputs.processor import Checked, InputProcessor
from .model_info import ModelInfo
from .outputs.chat_parser import chat_parser
from .outputs.coalesce import Coalescer
from .outputs.delta import Delta
from .outputs.detokenizer import Detokenizer
from .outputs.merge import Call
from .outputs.processor import OutputProcessor
from .protocol import limits
from .protocol.engine_request import EngineClient, EngineRequest
from .protocol.request import Chat, Request, check_token_ids, invalid

log = logging.getLogger(__name__)


def _unavailable(message: str) -> RequestError:
    return RequestError(grpc.StatusCode.UNAVAILABLE, message, retry_after=1)


class Frontend:
    def __init__(self, settings: TokenizerSettings, model: ModelInfo, backend: EngineClient) -> None:
        self.model = model
        self.draining = False
        self.sessions = backend.sessions
        self.input_processor = InputProcessor(settings, model, backend)
        self.budget = Budget(settings.request_memory_mib * 2**20)
        self._backend = backend
        self._call_numbers = count(1)
        self._log_prompts = settings.log_prompts
        self._pacer = Coalescer()
        self._by_id: dict[str, list[OutputProcessor]] = {}  # the samples of each request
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
    async def generate(
        self, requests: Sequence[Request], headers: Mapping[str, str], account: Account
    ) -> AsyncIterator[Call]:
        """Start all the requests or none. Leaving the block ends those that still run."""
        validation.check_call(requests)
        parent = telemetry.parent_from(headers)
        account.take(SEQUENCE_BYTES * sum(request.options.n for request in requests))
        families: list[list[OutputProcessor]] = []
        self._calls.add(call := Call(account))
        failure = None
        try:
            for index, request in enumerate(requests):
                samples = await account.step(
                    OutputProcessor.samples, request, index, self.model, parent, self._pacer
                )
                families.append(samples)
                call.generations += samples
            await self._start(families, account)
            yield call
        except BaseException as error:
            failure = account.eviction or error
            raise
        finally:
            call.close(failure)
            self._forget(call, families)

    async def pool(
        self, requests: Sequence[Request], headers: Mapping[str, str], account: Account
    ) -> list[Delta]:
        """Run requests for embeddings or scores. Each piece has one state."""
        async with self.generate(requests, headers, account) as call:
            pieces = await call.whole()
        if not all(piece.states for piece in pieces):
            raise RequestError(grpc.StatusCode.ABORTED, "the request was aborted")
        return pieces

    def abort(self, request_id: str) -> bool:
        running = [generation for generation in self._by_id.get(request_id, ()) if not generation.ended]
        for generation in running:
            generation.abort()
        return bool(running)

    async def detokenize(self, token_ids: Sequence[int], name: str, *, skip_special_tokens: bool) -> str:
        vocabulary, most = self.model.vocabulary, max(limits.TEXT_TOKENS, self.model.context_length)
        validation.check_tokenizer(self.model, name)
        if len(token_ids) > most:
            raise invalid(name, f"has {len(token_ids)} ids; the limit is {most}")
        check_token_ids(tokens := list(token_ids), max(self.model.vocab_size, vocabulary.size), name)
        return await asyncio.to_thread(vocabulary.decode, tokens, skip_special_tokens=skip_special_tokens)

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

    async def _start(self, families: list[list[OutputProcessor]], account: Account) -> None:
        if self.draining:
            raise _unavailable("the server is shutting down; try again")
        firsts = [samples[0] for samples in families]
        for samples in families:
            self._claim_id(samples)
        with _tokenizing(firsts):
            batch = await self.input_processor.check(
                [first.request for first in firsts], self._longest(), account
            )
            for samples, checked in zip(families, batch, strict=True):
                await self._note_prompt(samples, checked, account)
            jobs = await self.input_processor.jobs(batch, self._longest(), account)
        if not self._fleet_length:
            resting = self._backend.fleet.resting
            raise _unavailable(
                "every worker is stale or released" if resting else "no worker is ready yet; try again"
            )
        for generation in (each for samples in families for each in samples):
            if generation.turn:
                await generation.turn.begin(generation.abort)
        wide_call = next(self._call_numbers) if sum(map(len, families)) > 1 else 0
        for samples, checked, job in zip(families, batch, jobs, strict=True):
            await account.step(self._submit, samples, checked, job, wide_call, account)

    def _longest(self) -> int:
        """The most tokens of a sequence. An embedding ends with one that nobody reads."""
        longest, embeds = self.max_length, not self.model.checkpoint.generates
        return self._fleet_length if embeds and self._fleet_length else longest + embeds

    async def _note_prompt(self, samples: list[OutputProcessor], checked: Checked, account: Account) -> None:
        """Log it if the operator wants that, and find its place in its session."""
        request = checked.asked
        if self._log_prompts:
            shown = request.prompt.shown() if isinstance(request.prompt, Chat) else request.prompt
            await account.offload(log.info, "request %r: prompt %r", samples[0].request_id, shown)
        if request.options.session_id:
            turn = await self.sessions.plan(request, account.admit_input)
            await self.input_processor.follow(checked, turn.messages, turn.tokens, account)
            for generation in samples:
                generation.turn = turn.sibling() if generation.sample else turn

    def _submit(
        self,
        samples: list[OutputProcessor],
        checked: Checked,
        job: EngineRequest,
        wide_call: int,
        account: Account,
    ) -> None:
        self.input_processor.check_adapter(checked)
        sampling, cost, mm_inputs, running = checked.sampling, checked.cost, job.mm_inputs, len(samples)

        def on_end() -> None:
            nonlocal running
            running -= 1
            if not running:  # its caller may be slow to read, and others wait for this memory
                mm_inputs.clear()
                account.return_bulk(cost.bulk_bytes, kept=cost.score_bytes)

        for generation in samples:
            own = replace(
                job,
                request_id=generation.request_id,
                seed=(job.seed + generation.sample) % 2**64,
                traceparent=telemetry.traceparent_of(generation.span),
                wide_call=wide_call,
                meter=account.grow,
                on_end=on_end,
            )
            text = Detokenizer(
                self.model.vocabulary,
                checked.request.options,
                sampling.params.stop_token_ids,
                checked.tools.kept_tokens,
            )
            parser = chat_parser(
                self.model, checked.request, checked.tools, checked.prompt, constrained=bool(sampling.grammar)
            )
            generation.start(own, self._backend, text, parser, samples[0])

    def _claim_id(self, samples: list[OutputProcessor]) -> None:
        first = samples[0]
        if any(not holder.ended for holder in self._by_id.get(first.request_id, ())):
            name = first.request.name("request_id")
            message = f"{name} {first.request_id!r} belongs to a request that is still running"
            raise RequestError(grpc.StatusCode.ALREADY_EXISTS, message, field=name)
        self._by_id[first.request_id] = samples

    def _forget(self, call: Call, families: list[list[OutputProcessor]]) -> None:
        for samples in families:
            if self._by_id.get(samples[0].request_id) is samples:
                del self._by_id[samples[0].request_id]
        self._calls.remove(call)
        if not self._calls:
            self._idle.set()


@contextmanager
def _tokenizing(generations: list[OutputProcessor]) -> Iterator[None]:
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

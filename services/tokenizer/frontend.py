"""What every API does with a request. The APIs only translate to and from this."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from itertools import count

import grpc
from opentelemetry.context import Context

from kvbaton.config.settings import TokenizerSettings
from kvbaton.errors import RequestError, ShuttingDown
from kvbaton.observability import telemetry

from . import metrics
from .admission.budget import Account, Budget
from .admission.cost import SEQUENCE_BYTES
from .cold_start import ColdStart, WhileHeld
from .dispatch.engine_client import EngineClient
from .inputs import validation
from .inputs.lora import LoraResolver
from .inputs.processor import InputProcessor, PreparedRequest
from .model_info import ModelInfo
from .open_requests import OpenRequests, Samples
from .outputs.attainment import Attainment
from .outputs.chat_parser import ChatParser
from .outputs.coalesce import Coalescer
from .outputs.delta import Delta, SequenceState
from .outputs.detokenizer import Detokenizer
from .outputs.logprobs import LogprobFormatter
from .outputs.merge import CallOutputs
from .outputs.processor import OutputProcessor
from .outputs.replay import Marker
from .outputs.telemetry import SequenceTelemetry, tokenize_spans
from .outputs.tenant_meter import TenantMeter
from .protocol import limits
from .protocol.engine_request import EngineRequest
from .protocol.request import Chat, Request, check_token_ids, invalid
from .protocol.resume import CallIdentity
from .protocol.tenant import Tenant
from .rate_limits import RateLimits
from .resuming import CallPlan

log = logging.getLogger(__name__)


def _unavailable(message: str, kind: type[RequestError] = RequestError) -> RequestError:
    return kind(grpc.StatusCode.UNAVAILABLE, message, retry_after=1)


class Frontend:
    """Takes requests through input processing, dispatch and output processing, like vLLM's `AsyncLLM`."""

    def __init__(self, settings: TokenizerSettings, model: ModelInfo, engine: EngineClient) -> None:
        self.model = model
        self.draining = False
        self.sessions = engine.sessions
        self.loras = LoraResolver(model.names, engine.desired_state)
        self.input_processor = InputProcessor(settings, model, self.loras)
        self.budget = Budget(settings.request_memory_mib * 2**20)
        self.attainment = Attainment(settings)
        self._engine = engine
        self._cold_start = ColdStart(settings, engine)
        self._limits = RateLimits(engine)
        self._call_ids = count(1)
        self._log_prompts = settings.log_prompts
        self._coalescer = Coalescer()
        self._open = OpenRequests(engine.recent_aborts)
        self._calls: set[CallOutputs] = set()
        self._idle = asyncio.Event()
        self._fleet_length = engine.fleet.max_length
        engine.on_abort = self._open.abort
        metrics.watch_fleet(lambda: engine.fleet)

    @property
    def ready(self) -> bool:
        return (self._engine.fleet.max_length > 0 or self._cold_start.due) and not self.draining

    @property
    def needed(self) -> bool:
        """Whether a load balancer should send calls here. Sleeping or stale workers need admin calls to come back."""
        return self.ready or (self._engine.fleet.resting > 0 and not self.draining)

    @property
    def max_length(self) -> int:
        self.note_fleet()
        return min(self.model.context_length, self._fleet_length or self.model.context_length)

    def note_fleet(self) -> None:
        """Remember the fleet's last length limit, so that requests in an outage reach dispatch and wait there."""
        self._fleet_length = self._engine.fleet.max_length or self._fleet_length

    @asynccontextmanager
    async def generate(
        self,
        requests: Sequence[Request],
        headers: Mapping[str, str],
        account: Account,
        while_held: WhileHeld | None = None,
        *,
        patient: bool = False,
        identity: CallIdentity | None = None,
    ) -> AsyncIterator[CallOutputs]:
        """Start all the requests or none. Leaving the block ends those that still run.

        `while_held` is called again and again during a cold start, to keep the caller's stream alive.
        A `patient` call has no client that waits for its first token, or that could retry a refusal.
        Only a call with an `identity` can be resumed, by another call with the same one.
        """
        validation.check_call(requests)
        parent, plan = telemetry.parent_from(headers), CallPlan(identity or CallIdentity(), requests)
        account.take(SEQUENCE_BYTES * sum(request.options.n for request in requests))
        groups: list[Samples] = []
        self._calls.add(call := CallOutputs(account))
        tenant, failure = account.tenant, None
        try:
            for index, request in enumerate(requests):
                samples = await account.step(self._new_samples, request, tenant, index, parent, plan)
                groups.append(samples)
                call.add(samples)
            async with self._limits.admit(tenant, resumed=plan.identity.resumed):
                await self._start(requests, groups, plan, account, while_held, patient)
                yield call
        except BaseException as error:
            failure = account.eviction or error
            raise
        finally:
            call.close(failure)
            self._forget(call, groups, tenant)

    async def pool(
        self, requests: Sequence[Request], headers: Mapping[str, str], account: Account
    ) -> list[Delta]:
        """Run embedding or reranking requests. Each output has one hidden state."""
        async with self.generate(requests, headers, account) as call:
            outputs = await call.collect()
        if not all(output.hidden_states for output in outputs):
            raise RequestError(grpc.StatusCode.ABORTED, "the request was aborted")
        return outputs

    async def abort(self, request_id: str, tenant: Tenant) -> bool:
        """End the tenant's requests with this id on every API server. Returns whether there were any."""
        if len(request_id) > 2 * limits.REQUEST_ID_CHARACTERS:  # no id is so long, even with a batch's suffix
            return False
        found = self._open.abort(key := tenant.request_key(request_id))
        try:
            return await self._engine.abort_everywhere(key) or found
        except RequestError:
            if not found:
                raise
            return True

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
            for processor in call.processors:
                processor.abort(_unavailable(failure, ShuttingDown))

    def _new_samples(
        self, request: Request, tenant: Tenant, index: int, parent: Context, plan: CallPlan
    ) -> Samples:
        model, request_id, samples = self.model, plan.request_id(index), []
        formatter = None if request.options.logprobs is None else LogprobFormatter(model.vocabulary, request)
        for sample in range(request.options.n):
            sequence = SequenceState(request, request_id, index, sample, formatter)
            point = plan.points.get((index, sample))
            meter = TenantMeter(tenant, self._limits, sequence, resumed=bool(point)) if tenant.name else None
            observer = SequenceTelemetry(sequence, model.name, parent, self.attainment, meter)
            samples.append(OutputProcessor(sequence, observer, self._coalescer, point))
        return samples

    async def _start(
        self,
        requests: Sequence[Request],
        groups: list[Samples],
        plan: CallPlan,
        account: Account,
        while_held: WhileHeld | None,
        patient: bool,
    ) -> None:
        if self.draining:
            raise _unavailable("the server is shutting down; try again", ShuttingDown)
        for samples in groups:
            self._open.add(samples, account.tenant, plan.identity)
        with tokenize_spans(samples[0].telemetry for samples in groups):
            batch = await self.input_processor.check(requests, self._max_sequence_length(), account)
            for samples, prepared in zip(groups, batch, strict=True):
                await self._log_prompt(samples[0].sequence, account)
                await self._join_session(samples, prepared, plan, account)
            built = await self.input_processor.engine_requests(batch, self._max_sequence_length(), account)
        processors = [each for samples in groups for each in samples]
        if self._cold_start.due:
            await self._cold_start.hold(
                account.tenant.name, lambda: all(each.aborted for each in processors), while_held
            )
            fit, longest = self.input_processor.fit, self._max_sequence_length()
            built, patient = [fit(*each, longest) for each in zip(batch, built, strict=True)], True
        elif not self._fleet_length:
            resting = self._engine.fleet.resting
            raise _unavailable(
                "every worker is stale or released" if resting else "no worker is ready yet; try again"
            )
        run = account.offload if plan.identity.resumed else account.step  # it may bring millions of tokens
        for engine_request in built:
            await run(plan.add, engine_request, self.model.vocab_size)
        await plan.recall(self._engine)
        # Calls that came at the same time have been charged for their prompts since this one was admitted.
        self._limits.check_tokens(account.tenant, resumed=plan.identity.resumed)
        metrics.RESUMES.inc(plan.identity.resumed)
        for processor in processors:
            if processor.session:
                await processor.session.turn.begin(processor.abort)
        call_id = next(self._call_ids) if len(processors) > 1 else 0
        for samples, prepared, engine_request in zip(groups, batch, built, strict=True):
            engine_request = replace(engine_request, patient=True) if patient else engine_request
            await account.step(self._submit, samples, prepared, engine_request, plan, call_id, account)

    def _max_sequence_length(self) -> int:
        """A pooling request needs one more position, for an output token that is discarded."""
        longest, pools = self.max_length, not self.model.checkpoint.generates
        return self._fleet_length if pools and self._fleet_length else longest + pools

    async def _log_prompt(self, sequence: SequenceState, account: Account) -> None:
        if self._log_prompts:
            prompt = sequence.request.prompt
            shown = prompt.without_media_data() if isinstance(prompt, Chat) else prompt
            await account.offload(log.info, "request %r: prompt %r", sequence.request_id, shown)

    async def _join_session(
        self, samples: Samples, prepared: PreparedRequest, plan: CallPlan, account: Account
    ) -> None:
        if prepared.original.options.session_id:
            index = samples[0].sequence.index
            turn = await self.sessions.plan(
                prepared.original,
                account.admit_input,
                plan.turn_id(index, 0),
                plan.earlier_turns(index),
                account.tenant,
            )
            await self.input_processor.prepend_history(prepared, turn.messages, turn.tokens, account)
            for sample, processor in enumerate(samples):
                processor.join_session(turn.sibling(plan.turn_id(index, sample)) if sample else turn)

    def _submit(
        self,
        samples: Samples,
        prepared: PreparedRequest,
        shared: EngineRequest,
        plan: CallPlan,
        call_id: int,
        account: Account,
    ) -> None:
        self.loras.check_still_loaded(prepared.original, prepared.adapter)
        cost, mm_inputs, running = prepared.cost, shared.mm_inputs, len(samples)

        def on_end() -> None:
            nonlocal running
            running -= 1
            if not running:  # the client may be slow to read, and other calls wait for this memory
                mm_inputs.clear()
                account.return_bulk(cost.bulk_bytes, kept=cost.logprob_bytes)

        requests = {
            processor: replace(
                plan.sample_of(shared, processor.sequence),
                request_id=processor.sequence.request_id,
                traceparent=telemetry.traceparent_of(processor.telemetry.span),
                call_id=call_id,
                meter=account.grow,
                on_end=on_end,
            )
            for processor in samples
        }
        # An aborted sequence that is resumed still needs a stream, for the tokens to replay.
        wanted = {each: own for each, own in requests.items() if each.replay or not each.aborted}
        streams = dict(zip(wanted, self._engine.submit_samples(list(wanted.values())), strict=True))
        options = prepared.request.options
        for processor, own in requests.items():
            sequence, output = processor.sequence, prepared.output
            parser = ChatParser(output, options, plan.call_ids(sequence)) if output else None
            processor.start(
                own,
                streams.get(processor),
                Detokenizer(self.model.vocabulary, options, own.sampling.stop_token_ids, parser),
                Marker(plan.prompt_checksum(sequence.index)),
                self._engine.fleet.weight_version,
            )

    def _forget(self, call: CallOutputs, groups: list[Samples], tenant: Tenant) -> None:
        for samples in groups:
            self._open.remove(samples, tenant)
        self._calls.remove(call)
        if not self._calls:
            self._idle.set()

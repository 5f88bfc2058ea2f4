"""Turns a call's requests into engine requests. Cheap checks come first, so that a bad request costs little."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from kvbaton.config.settings import TokenizerSettings
from kvbaton.errors import InvalidOption
from kvbaton.sampling_params import SamplingContext, SamplingParams, resolve, seed_of
from kvbaton.v1.worker_pb2 import MEDIA_KIND_EMBEDDINGS, LogprobsParams

from ..admission import cost
from ..admission.budget import Account
from ..admission.cost import Cost
from ..admission.shape import VALUE_BYTES
from ..model_info import ModelInfo
from ..multimodal.processor import ChatMedia, MultimodalProcessor
from ..protocol import limits
from ..protocol.engine_request import EngineRequest, MultimodalInput
from ..protocol.request import Chat, Embeddings, Pooled, Request, check_token_ids
from ..protocol.tenant import Tenant
from ..structured_output.compiler import GrammarCompiler, GrammarSource, source_of
from ..tokenization.batch_encoder import BatchEncoder
from ..tool_parsers.base import ToolChoice
from . import validation
from .logprobs import check_logprobs, logprobs_params
from .lora import LoraResolver
from .output_grammar import output_frame
from .output_plan import OutputPlan, plan_output, sampling_for
from .pooling import PoolingEncoder, pooling_params
from .tools import tool_choice_of

MM_INPUT_POSITIONS = 16  # embeddings are hashed in chunks, so that a common prefix can hit the cache


@dataclass(eq=False, slots=True)
class Sampling:
    """Sampling parameters, which the requests of a batch share if they ask for the same."""

    params: SamplingParams  # gets the grammar once that is compiled
    grammar: GrammarSource | None


@dataclass(slots=True)
class _Shared:
    """What a batch resolves only once. HTTP requests hold the same options, and gRPC requests may hold equal ones."""

    # By the id of the options' object.
    by_options: dict[int, tuple[Sampling, ToolChoice | None]] = field(default_factory=dict)
    by_value: dict[tuple[SamplingParams, GrammarSource | None], Sampling] = field(default_factory=dict)

    def sampling(self, params: SamplingParams, grammar: GrammarSource | None) -> Sampling:
        return self.by_value.setdefault((params, grammar), Sampling(params, grammar))


@dataclass(slots=True)
class PreparedRequest:
    """A validated request, with what `InputProcessor` has worked out for it so far."""

    original: Request  # as the caller sent it
    request: Request  # with its tenant's salt and priority, and its session's messages before its own
    sampling: Sampling
    tools: ToolChoice | None
    adapter: str
    seed: int
    characters: int  # of its prompt
    history: list[int] = field(default_factory=list)  # its session's tokens
    media: list[ChatMedia] = field(default_factory=list)
    # Set once the prompt is tokenized.
    prompt: list[int] = field(default_factory=list)
    second_text: int = 0
    max_tokens: int = 0
    output: OutputPlan | None = None
    logprobs: LogprobsParams | None = None
    cost: Cost = field(default=Cost(0, 0, 0, 0))


class InputProcessor:
    """Validates and tokenizes requests, loads their images or audio and compiles their grammars."""

    def __init__(self, settings: TokenizerSettings, model: ModelInfo, loras: LoraResolver) -> None:
        self._settings = settings
        self._model = model
        self._loras = loras
        self._encoder = BatchEncoder(model.vocabulary, model.template, model.context_length)
        self._pooling = PoolingEncoder(model)
        self.media = MultimodalProcessor(settings, model.checkpoint)
        self._grammars = GrammarCompiler(
            model.vocabulary, model.vocab_size, model.end_token_ids, settings.grammar_timeout
        )
        tokenize = partial(model.vocabulary.encode, add_special_tokens=False)
        self._sampling_context = SamplingContext(
            model.defaults,
            model.end_token_ids,
            model.vocab_size,
            tokenize if model.vocabulary.has_text else None,
        )
        # While memory is short, prompts share these int objects. At other times that is not worth the delay.
        self._token_objects = list(range(model.vocab_size))

    async def tokenize(self, request: Request, account: Account) -> list[int]:
        def check() -> int:
            validation.check_prompt(request, self._model)
            tool_choice_of(request, self._model)
            return self._encoder.measure(request)

        await self._loras.resolve(request.options.model, request.name("model"))
        characters, most = await account.offload(check), max(limits.TEXT_TOKENS, self._model.context_length)
        request, media = await self._with_media(_as_tenant(request, account.tenant), account)
        (tokens,) = [each async for each in self._encoder.encode([request], [characters], most)]
        if len(tokens := self.media.expand(tokens, media, request)) > most:
            raise request.invalid("prompt", f"has {len(tokens)} tokens; the limit is {most}")
        return tokens

    async def check(
        self, requests: Sequence[Request], max_length: int, account: Account
    ) -> list[PreparedRequest]:
        """Check all that does not depend on the tokenized prompts."""
        adapters: dict[str, str] = {}
        for request in requests:
            if (name := request.options.model) not in adapters:
                adapters[name] = await self._loras.resolve(name, request.name("model"))
        shared = _Shared()
        batch = []
        for request in requests:
            try:
                batch.append(
                    await account.offload(self._check, request, account.tenant, adapters, shared, max_length)
                )
            except InvalidOption as error:
                raise request.invalid(error.option, error.problem) from None
        if (characters := sum(prepared.characters for prepared in batch)) > limits.CALL_CHARACTERS:
            raise cost.too_large(
                f"its prompts have {characters} characters; the limit is {limits.CALL_CHARACTERS}"
            )
        self._check_cost(batch, account)
        return batch

    async def prepend_history(
        self, prepared: PreparedRequest, messages: list[dict[str, Any]], tokens: list[int], account: Account
    ) -> None:
        """Put a session's history before the prompt."""
        request = prepared.request
        if isinstance(request.prompt, Chat):
            prepared.request = replace(request, prompt=Chat([*messages, *request.prompt.messages]))
            prepared.characters = await account.offload(self._encoder.measure, prepared.request)
        elif tokens and request.options.add_special_tokens is None:
            prepared.request = replace(
                request, options=msgspec.structs.replace(request.options, add_special_tokens=False)
            )
        prepared.history = tokens

    async def engine_requests(
        self, batch: Sequence[PreparedRequest], max_length: int, account: Account
    ) -> list[EngineRequest]:
        """One for each request. The frontend makes a copy for each sample, with its id, seed and trace."""
        total, waiting = 0, iter(batch)
        async for tokens, second_text in self._encode(batch, max_length, account):
            prepared = next(waiting)
            await account.step(self._set_prompt, prepared, tokens, max_length, account)
            prepared.second_text = second_text
            if (total := total + len(prepared.prompt)) > cost.most_prompt_tokens(self._model.context_length):
                raise cost.too_many_tokens(self._model.context_length)
        bulk_bytes = self._check_cost(batch, account).bulk_bytes
        shared = _Shared()
        for prepared in batch:
            if isinstance(prepared.request.prompt, Chat):
                await account.offload(self._plan_output, prepared, shared)
            await self._add_grammar(prepared, account)
        await account.wait_for_bulk(bulk_bytes)
        hashes_inputs = any(isinstance(each.request.prompt, Embeddings) for each in batch)
        run = account.offload if hashes_inputs else account.step
        return [
            await run(self._engine_request, each, account.tenant, await self.media.load(each.media))
            for each in batch
        ]

    def fit(self, prepared: PreparedRequest, built: EngineRequest, max_length: int) -> EngineRequest:
        """For a request that was built before any worker had said how much it can hold."""
        request, length = prepared.request, len(built.prompt)
        if not isinstance(request.prompt, Pooled):
            most = validation.tokens_to_generate(request, length, max_length)
            return replace(built, max_tokens=min(built.max_tokens, most))
        if length >= max_length:
            raise request.invalid("prompt", f"has {length} tokens; the limit is {max_length - 1}")
        return built

    def _check(
        self, request: Request, tenant: Tenant, adapters: dict[str, str], shared: _Shared, max_length: int
    ) -> PreparedRequest:
        validation.check_prompt(request, self._model)
        if id(request.options) not in shared.by_options:
            params, tools = self._resolve_options(request)
            shared.by_options[id(request.options)] = shared.sampling(params, source_of(request, "")), tools
        sampling, tools = shared.by_options[id(request.options)]
        validation.check_known_length(request, max_length)
        adapter, characters = adapters[request.options.model], self._encoder.measure(request)
        return PreparedRequest(
            request,
            _as_tenant(request, tenant),
            sampling,
            tools,
            adapter,
            seed_of(request.options),
            characters,
        )

    def _resolve_options(self, request: Request) -> tuple[SamplingParams, ToolChoice | None]:
        model = self._model
        validation.check_options(request, model)
        validation.check_allowed(request, model, self._settings)
        check_logprobs(request, model.vocab_size)
        return resolve(request.options, self._sampling_context), tool_choice_of(request, model)

    def _check_cost(self, batch: Sequence[PreparedRequest], account: Account) -> Cost:
        """A prompt that is not tokenized yet counts as empty."""
        for prepared in batch:
            request, media_bytes = prepared.request, sum(each.bulk_bytes for each in prepared.media)
            tokens = prepared.prompt or (request.prompt if isinstance(request.prompt, list) else ())
            prepared.cost = cost.cost_of(request, len(tokens), media_bytes, self._model.hidden_size)
        return cost.check_cost([prepared.cost for prepared in batch], self._model.context_length, account)

    async def _encode(
        self, batch: Sequence[PreparedRequest], max_length: int, account: Account
    ) -> AsyncIterator[tuple[list[int], int]]:
        """For each request, its tokens and where its second text starts."""
        requests, sizes = (
            [prepared.request for prepared in batch],
            [prepared.characters for prepared in batch],
        )
        if isinstance(requests[0].prompt, Pooled):
            async for pair in self._pooling.encode(
                requests, sizes, min(self._model.context_length, max_length - 1)
            ):
                yield pair
            return
        for index, prepared in enumerate(batch):
            request, prepared.media = await self._with_media(prepared.request, account)
            if isinstance(request.prompt, Embeddings):  # any token will do: the embeddings replace it
                positions = len(request.prompt.data) // (4 * self._model.hidden_size)
                request = replace(request, prompt=[0] * positions)
            requests[index] = request
        async for tokens in self._encoder.encode(requests, sizes, max_length):
            yield tokens, 0

    async def _with_media(self, request: Request, account: Account) -> tuple[Request, list[ChatMedia]]:
        if not isinstance(request.prompt, Chat):
            return request, []
        media = await self.media.open(request.prompt, request, account.take)
        if self._model.checkpoint.media:
            expand = partial(self.media.with_placeholders, media=media, request=request)
            request = replace(request, prompt=replace(request.prompt, expand=expand))
        return request, media

    def _set_prompt(
        self, prepared: PreparedRequest, tokens: list[int], max_length: int, account: Account
    ) -> None:
        tokens = self.media.expand(tokens, prepared.media, prepared.request)
        request, length = prepared.request, len(prepared.history) + len(tokens)
        if isinstance(request.prompt, Pooled):
            prepared.logprobs = pooling_params(self._model, length)
        else:
            prepared.max_tokens = validation.tokens_to_generate(request, length, max_length)
            prepared.logprobs = logprobs_params(request, length)
        prompt = prepared.prompt = prepared.history + tokens if prepared.history else tokens
        check_token_ids(prompt, self._model.vocab_size, request.name("prompt"))
        if prompt is not request.prompt:  # token ids from the client were counted as they were parsed
            account.take(VALUE_BYTES * length)
        if account.budget.is_busy:
            prompt[:] = map(self._token_objects.__getitem__, prompt)
            account.grow((cost.PROMPT_TOKEN_BYTES - VALUE_BYTES) * length)

    def _plan_output(self, prepared: PreparedRequest, shared: _Shared) -> None:
        """It comes after tokenizing, since the end of the prompt says whether a thought is open."""
        request, vocabulary = prepared.request, self._model.vocabulary
        plan = prepared.output = plan_output(request, prepared.tools, prepared.prompt, self._model)
        prepared.sampling = shared.sampling(
            sampling_for(request, plan, prepared.sampling.params, prepared.max_tokens, vocabulary),
            source_of(request, output_frame(plan, vocabulary)),
        )

    async def _add_grammar(self, prepared: PreparedRequest, account: Account) -> None:
        sampling = prepared.sampling
        if sampling.grammar and not sampling.params.grammar_source:
            grammar = await self._grammars.compile(sampling.grammar, prepared.request)
            account.take(len(grammar))
            ends = tuple(sorted(self._model.end_token_ids))
            sampling.params = msgspec.structs.replace(
                sampling.params, grammar_source=grammar, end_token_ids=ends
            )

    def _engine_request(
        self, prepared: PreparedRequest, tenant: Tenant, mm_inputs: list[MultimodalInput]
    ) -> EngineRequest:
        request, options, grammar = prepared.request, prepared.request.options, prepared.sampling.grammar
        if isinstance(request.prompt, Embeddings):
            mm_inputs = _embedding_mm_inputs(request, request.prompt.data, self._model.hidden_size)
        return EngineRequest(
            "",
            prepared.prompt,
            prepared.max_tokens,
            prepared.sampling.params,
            prepared.seed,
            options.priority,
            tenant.name,
            tenant.weight_at(options.priority),
            options.cache_salt,
            logprobs=prepared.logprobs,
            adapter=prepared.adapter,
            mm_inputs=mm_inputs,
            second_text=prepared.second_text,
            data_parallel_rank=options.data_parallel_rank,
            options=None if isinstance(request.prompt, Pooled) else options,
            framed=bool(grammar and (grammar.frame or prepared.sampling.params.grammar_prefix)),
        )


def _as_tenant(request: Request, tenant: Tenant) -> Request:
    """Every cache keys on the salt, so this alone makes them all private."""
    options = request.options
    salt, priority = tenant.cache_salt(options.cache_salt), min(options.priority, tenant.highest_priority)
    if (salt, priority) == (options.cache_salt, options.priority):
        return request
    return replace(request, options=msgspec.structs.replace(options, cache_salt=salt, priority=priority))


def _embedding_mm_inputs(request: Request, data: bytes, hidden_size: int) -> list[MultimodalInput]:
    if not np.isfinite(np.frombuffer(data, np.float32)).all():
        raise request.invalid("prompt", "must hold finite numbers")
    row = 4 * hidden_size
    chunks = (
        (at // row, data[at : at + MM_INPUT_POSITIONS * row])
        for at in range(0, len(data), MM_INPUT_POSITIONS * row)
    )
    salt = request.options.cache_salt
    return [
        MultimodalInput.of(start, len(chunk) // row, chunk, salt, MEDIA_KIND_EMBEDDINGS)
        for start, chunk in chunks
    ]

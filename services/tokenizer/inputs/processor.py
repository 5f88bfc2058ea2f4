"""Turns a call's requests into jobs. Cheap steps come first, so that a refusal follows no costly work."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import grpc
import msgspec
import numpy as np

from kvbaton.config.settings import TokenizerSettings
from kvbaton.errors import InvalidOption, RequestError
from kvbaton.sampling_params import SamplingContext, SamplingParams, resolve, seed_of
from kvbaton.v1.worker_pb2 import LogprobsParams, MultimodalInput

from ..admission import cost
from ..admission.budget import Account
from ..admission.cost import Cost
from ..admission.shape import VALUE_BYTES
from ..model_info import ModelInfo
from ..multimodal.processor import Images, Picture
from ..outputs.logprobs import check_logprobs, scoring_for
from ..protocol import limits
from ..protocol.engine_request import EngineClient, EngineRequest
from ..protocol.request import Chat, Embeddings, Pooled, Request, brief, check_token_ids
from ..structured_output.compiler import GrammarCompiler, GrammarSource, source_of
from ..tokenization.batch_encoder import BatchEncoder
from . import validation
from .pooling import PoolingEncoder, pooling_scoring
from .tools import ToolPlan, plan_tools

MM_INPUT_POSITIONS = 16  # embeddings are hashed in pieces, so that prompts which start alike share pages
_LISTING_SECONDS = 0.5


@dataclass(eq=False, slots=True)
class Sampling:
    """How tokens are chosen. The requests of a batch that ask for the same share one."""

    params: SamplingParams  # gets the grammar once that is compiled
    grammar: GrammarSource | None


@dataclass(slots=True)
class _Shared:
    """What a batch resolves only once. HTTP requests hold the same options, and gRPC requests may hold equal ones."""

    by_options: dict[int, tuple[Sampling, ToolPlan]] = field(default_factory=dict)  # by the object's id
    by_value: dict[tuple[SamplingParams, GrammarSource | None], Sampling] = field(default_factory=dict)


@dataclass(slots=True)
class Checked:
    """A request on its way to a job."""

    asked: Request  # as the caller sent it
    request: Request  # with its session's messages before its own
    sampling: Sampling
    tools: ToolPlan
    adapter: str
    seed: int
    characters: int  # of its prompt
    history: list[int] = field(default_factory=list)  # its session's tokens
    pictures: list[Picture] = field(default_factory=list)
    # Once its prompt is tokens.
    prompt: list[int] = field(default_factory=list)
    second_text: int = 0
    max_tokens: int = 0
    scoring: LogprobsParams | None = None
    cost: Cost = field(default=Cost(0, 0, 0, 0))


class InputProcessor:
    def __init__(self, settings: TokenizerSettings, model: ModelInfo, backend: EngineClient) -> None:
        self._settings = settings
        self._model = model
        self._backend = backend
        self._encoder = BatchEncoder(model.vocabulary, model.template, model.context_length)
        self._pooling = PoolingEncoder(model)
        self._images = Images(settings, model.checkpoint)
        self._grammars = GrammarCompiler(
            model.vocabulary, model.vocab_size, model.end_token_ids, settings.grammar_timeout
        )
        tokenize = partial(model.vocabulary.encode, add_special_tokens=False)
        self._sampling_context = SamplingContext(
            model.defaults,
            model.end_token_ids,
            model.vocab_size,
            tokenize if model.vocabulary.spells else None,
        )
        # While memory is short, prompts share these int objects. At other times that is not worth the delay.
        self._token_objects = list(range(model.vocab_size))

    async def tokenize(self, request: Request, account: Account) -> list[int]:
        def check() -> int:
            validation.check_prompt(request, self._model)
            plan_tools(request, self._model)
            return self._encoder.measure(request)

        await self.adapter_of(request.options.model, request.name("model"))
        characters, most = await account.offload(check), max(limits.TEXT_TOKENS, self._model.context_length)
        request, _ = await self._with_pictures(request, account)
        (tokens,) = [each async for each in self._encoder.encode([request], [characters], most)]
        if len(tokens) > most:
            raise request.invalid("prompt", f"has {len(tokens)} tokens; the limit is {most}")
        return tokens

    async def check(self, requests: Sequence[Request], max_length: int, account: Account) -> list[Checked]:
        """All that can be checked before the prompts are tokens."""
        adapters: dict[str, str] = {}
        for request in requests:
            if (name := request.options.model) not in adapters:
                adapters[name] = await self.adapter_of(name, request.name("model"))
        shared = _Shared()
        batch = []
        for request in requests:
            try:
                batch.append(await account.offload(self._check, request, adapters, shared, max_length))
            except InvalidOption as error:
                raise request.invalid(error.option, error.problem) from None
        if (characters := sum(checked.characters for checked in batch)) > limits.CALL_CHARACTERS:
            raise cost.too_large(
                f"its prompts have {characters} characters; the limit is {limits.CALL_CHARACTERS}"
            )
        self._check_cost(batch, account)
        return batch

    async def follow(
        self, checked: Checked, messages: list[dict[str, Any]], tokens: list[int], account: Account
    ) -> None:
        """Put a session's history before the prompt."""
        request = checked.asked
        if isinstance(request.prompt, Chat):
            checked.request = replace(request, prompt=Chat([*messages, *request.prompt.messages]))
            checked.characters = await account.offload(self._encoder.measure, checked.request)
        elif tokens and request.options.add_special_tokens is None:
            checked.request = replace(
                request, options=msgspec.structs.replace(request.options, add_special_tokens=False)
            )
        checked.history = tokens

    async def jobs(self, batch: Sequence[Checked], max_length: int, account: Account) -> list[EngineRequest]:
        """They lack their request id and trace."""
        total, waiting = 0, iter(batch)
        async for tokens, second_text in self._encode(batch, max_length, account):
            checked = next(waiting)
            await account.step(self._take_prompt, checked, tokens, max_length, account)
            checked.second_text = second_text
            if (total := total + len(checked.prompt)) > cost.most_prompt_tokens(self._model):
                raise cost.too_many_tokens(self._model)
        bulk_bytes = self._check_cost(batch, account).bulk_bytes
        for checked in batch:
            await self._add_grammar(checked, account)
        await account.wait_for_bulk(bulk_bytes)
        for checked in batch:
            await self._images.cut(checked.pictures)
        return [await account.offload(self._job, checked) for checked in batch]

    async def adapter_of(self, asked: str, name: str) -> str:
        """The identity of the adapter that a request's model names; empty for the model itself."""
        if asked in ("", self._model.name):
            return ""
        if asked not in self.adapters():
            with suppress(RequestError):  # it may have been loaded a moment ago
                await self._backend.desired_state.refresh()
        if asked not in (adapters := self.adapters()):
            known = ", ".join(map(repr, [self._model.name, *adapters]))
            message = f"{name} {brief(asked)} is not served here; this server has {known}"
            raise RequestError(grpc.StatusCode.NOT_FOUND, message, field=name)
        return adapters[asked]

    def check_adapter(self, checked: Checked) -> None:
        """An unload waits for the requests that have been submitted, and knows nothing of the others."""
        name, asked = checked.asked.name("model"), checked.asked.options.model
        if checked.adapter and self.adapters().get(asked) != checked.adapter:
            raise RequestError(grpc.StatusCode.NOT_FOUND, f"{name} {asked!r} has been unloaded", field=name)

    async def adapter_names(self) -> list[str]:
        """As of now, unless the KV store is slow to say."""
        with suppress(RequestError, TimeoutError):
            await asyncio.wait_for(self._backend.desired_state.refresh(), _LISTING_SECONDS)
        return list(self.adapters())

    def adapters(self) -> dict[str, str]:
        """Identities, by name."""
        listed = self._backend.desired_state.contents.adapters
        return {name: each.identity for name, each in sorted(listed.items()) if each.state == "ready"}

    def _check(self, request: Request, adapters: dict[str, str], shared: _Shared, max_length: int) -> Checked:
        validation.check_prompt(request, self._model)
        if id(request.options) not in shared.by_options:
            params, plan = self._resolve_options(request)
            key = params, source_of(request, plan.grammar)
            shared.by_options[id(request.options)] = shared.by_value.setdefault(key, Sampling(*key)), plan
        sampling, plan = shared.by_options[id(request.options)]
        validation.check_known_length(request, max_length)
        adapter, characters = adapters[request.options.model], self._encoder.measure(request)
        return Checked(request, request, sampling, plan, adapter, seed_of(request.options), characters)

    def _resolve_options(self, request: Request) -> tuple[SamplingParams, ToolPlan]:
        model = self._model
        validation.check_options(request, model)
        validation.check_allowed(request, model, self._settings)
        check_logprobs(request, model.vocab_size)
        return resolve(request.options, self._sampling_context), plan_tools(request, model)

    def _check_cost(self, batch: Sequence[Checked], account: Account) -> Cost:
        """A text that is no tokens yet counts as empty."""
        for checked in batch:
            request, tile_bytes = checked.request, sum(picture.tile_bytes for picture in checked.pictures)
            tokens = checked.prompt or (request.prompt if isinstance(request.prompt, list) else ())
            checked.cost = cost.cost_of(request, len(tokens), tile_bytes, self._model.hidden_size)
        return cost.check_cost([checked.cost for checked in batch], self._model, account)

    async def _encode(
        self, batch: Sequence[Checked], max_length: int, account: Account
    ) -> AsyncIterator[tuple[list[int], int]]:
        """For each request, its tokens and where its second text starts."""
        requests, sizes = [checked.request for checked in batch], [checked.characters for checked in batch]
        if isinstance(requests[0].prompt, Pooled):
            async for pair in self._pooling.encode(
                requests, sizes, min(self._model.context_length, max_length - 1)
            ):
                yield pair
            return
        for index, checked in enumerate(batch):
            request, checked.pictures = await self._with_pictures(checked.request, account)
            if isinstance(request.prompt, Embeddings):  # any token will do: the inlays replace it
                positions = len(request.prompt.data) // (4 * self._model.hidden_size)
                request = replace(request, prompt=[0] * positions)
            requests[index] = request
        async for tokens in self._encoder.encode(requests, sizes, max_length):
            yield tokens, 0

    async def _with_pictures(self, request: Request, account: Account) -> tuple[Request, list[Picture]]:
        if not isinstance(request.prompt, Chat):
            return request, []
        pictures = await self._images.open(request.prompt, request, account.take)
        if self._model.checkpoint.vision:
            expand = partial(self._images.expand, pictures=pictures, request=request)
            request = replace(request, prompt=replace(request.prompt, expand=expand))
        return request, pictures

    def _take_prompt(self, checked: Checked, tokens: list[int], max_length: int, account: Account) -> None:
        request, length = checked.request, len(checked.history) + len(tokens)
        if isinstance(request.prompt, Pooled):
            checked.scoring = pooling_scoring(self._model, length)
        else:
            checked.max_tokens = validation.tokens_to_generate(request, length, max_length)
            checked.scoring = scoring_for(request, length)
        prompt = checked.prompt = checked.history + tokens if checked.history else tokens
        check_token_ids(prompt, self._model.vocab_size, request.name("prompt"))
        if prompt is not request.prompt:  # whose numbers were counted as they were parsed
            account.take(VALUE_BYTES * length)
        if account.budget.is_busy:
            prompt[:] = map(self._token_objects.__getitem__, prompt)
            account.grow((cost.PROMPT_TOKEN_BYTES - VALUE_BYTES) * length)

    async def _add_grammar(self, checked: Checked, account: Account) -> None:
        sampling = checked.sampling
        if sampling.grammar and not sampling.params.grammar_source:
            grammar = await self._grammars.compile(sampling.grammar, checked.request)
            account.take(len(grammar))
            ends = tuple(sorted(self._model.end_token_ids))
            sampling.params = msgspec.structs.replace(
                sampling.params, grammar_source=grammar, end_token_ids=ends
            )

    def _job(self, checked: Checked) -> EngineRequest:
        request, options = checked.request, checked.request.options
        mm_inputs = self._images.mm_inputs(checked.prompt, checked.pictures, request)
        if isinstance(request.prompt, Embeddings):
            mm_inputs = _embedding_mm_inputs(request, request.prompt.data, self._model.hidden_size)
        return EngineRequest(
            "",
            checked.prompt,
            checked.max_tokens,
            checked.sampling.params,
            checked.seed,
            options.priority,
            options.cache_salt,
            scoring=checked.scoring,
            adapter=checked.adapter,
            mm_inputs=mm_inputs,
            second_text=checked.second_text,
            replica=options.data_parallel_rank,
            options=None if isinstance(request.prompt, Pooled) else options,
        )


def _embedding_mm_inputs(request: Request, data: bytes, hidden_size: int) -> list[MultimodalInput]:
    if not np.isfinite(np.frombuffer(data, np.float32)).all():
        raise request.invalid("prompt", "must hold finite numbers")
    row = 4 * hidden_size
    pieces = (
        (at // row, data[at : at + MM_INPUT_POSITIONS * row])
        for at in range(0, len(data), MM_INPUT_POSITIONS * row)
    )
    return [
        MultimodalInput(
            start=start, length=len(piece) // row, digest=hashlib.sha256(piece).digest(), embeddings=piece
        )
        for start, piece in pieces
    ]

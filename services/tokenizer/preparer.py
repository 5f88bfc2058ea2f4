"""Turns checked requests into jobs: history, images, grammar and adapter, then tokens."""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import grpc
import msgspec
import numpy as np

from kvbaton.errors import RequestError
from kvbaton.settings import TokenizerSettings
from kvbaton.v1.worker_pb2 import Inlay, TokenChoice

from . import checks
from .embedding import PoolingEncoder, pooling_scoring
from .encoder import Encoder
from .grammars.structured import Grammars
from .grammars.tools import ToolPlan, detect_dialect, plan_tools
from .images.pictures import Images, Picture
from .job import Backend, Job
from .logprobs import scoring_for
from .model import Model
from .replies import ReplyParser, reply_parser
from .request import Chat, Embeddings, Pooled, Request, brief, check_token_ids
from .sampling import token_choice

INLAY_POSITIONS = 16  # embeddings are hashed in pieces, so that prompts which start alike share pages
_LISTING_SECONDS = 0.5
_TAIL_TOKENS = 8  # enough to see whether the template has opened a thought


@dataclass(slots=True)
class Checked:
    """A request on its way to a job."""

    asked: Request  # as the caller sent it
    request: Request  # with its session's messages before its own
    choice: TokenChoice
    plan: ToolPlan
    adapter: str = ""
    history: list[int] = field(default_factory=list)  # its session's tokens
    pictures: list[Picture] = field(default_factory=list)


class Preparer:
    def __init__(self, settings: TokenizerSettings, model: Model, backend: Backend) -> None:
        self._settings = settings
        self._model = model
        self._backend = backend
        self._encoder = Encoder(model.vocabulary, model.template, model.context_length)
        self._pooling = PoolingEncoder(model)
        self._images = Images(settings, model.checkpoint)
        self._dialect = detect_dialect(model.template.source)
        self._grammars = Grammars(
            model.vocabulary, model.vocab_size, model.end_token_ids, settings.grammar_timeout
        )

    async def tokenize(self, request: Request) -> list[int]:
        await self.adapter_of(request.options.model, request.name("model"))
        checks.check_prompt(request, self._model)
        plan_tools(request, self._dialect, self._model.vocabulary)
        return (await self._encoder.encode([(await self._with_pictures(request))[0]]))[0]

    async def check(self, request: Request) -> Checked:
        """All that can be checked before the prompt is tokens. It awaits only what the request uses."""
        model = self._model
        adapter = await self.adapter_of(request.options.model, request.name("model"))
        checks.check_prompt(request, model)
        checks.check_options(request, model)
        checks.check_allowed(request, model, self._settings)
        choice = token_choice(request, model.defaults, model.end_token_ids, model.vocab_size)
        checked = Checked(
            request, request, choice, plan_tools(request, self._dialect, model.vocabulary), adapter
        )
        if grammar := await self._grammars.compile(request, checked.plan.grammar):
            choice.grammar, choice.end_token_ids[:] = grammar, sorted(model.end_token_ids)
        return checked

    @staticmethod
    def follow(checked: Checked, messages: list[dict[str, Any]], tokens: list[int]) -> None:
        """Put a session's history before the prompt."""
        request = checked.asked
        if isinstance(request.prompt, Chat):
            checked.request = replace(request, prompt=Chat([*messages, *request.prompt.messages]))
        elif tokens and request.options.add_special_tokens is None:
            checked.request = replace(
                request, options=msgspec.structs.replace(request.options, add_special_tokens=False)
            )
        checked.history = tokens

    async def jobs(self, batch: Sequence[Checked], max_length: int) -> list[Job]:
        """They lack their request id and trace."""
        if isinstance(batch[0].request.prompt, Pooled):
            return await self._pooling_jobs(batch, max_length)
        requests = []
        for checked in batch:
            request, checked.pictures = await self._with_pictures(checked.request)
            if isinstance(request.prompt, Embeddings):  # any token will do: the inlays replace it
                request = replace(
                    request, prompt=[0] * (len(request.prompt.data) // (4 * self._model.hidden_size))
                )
            requests.append(request)
        prompts = await self._encoder.encode(requests)
        return [
            self._job(checked, checked.history + prompt if checked.history else prompt, max_length)
            for checked, prompt in zip(batch, prompts, strict=True)
        ]

    def parser(self, checked: Checked, job: Job) -> ReplyParser | None:
        if not isinstance(checked.request.prompt, Chat):
            return None
        tail = b"".join(map(self._model.vocabulary.bytes_of, job.prompt[-_TAIL_TOKENS:])).decode(
            errors="replace"
        )
        return reply_parser(checked.request, self._dialect, checked.plan, tail, bool(checked.choice.grammar))

    async def adapter_of(self, asked: str, name: str) -> str:
        """The identity of the adapter that a request's model names; empty for the model itself."""
        if asked in ("", self._model.name):
            return ""
        if asked not in self.adapters():
            with suppress(RequestError):  # it may have been loaded a moment ago
                await self._backend.catalog.refresh()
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
            await asyncio.wait_for(self._backend.catalog.refresh(), _LISTING_SECONDS)
        return list(self.adapters())

    def adapters(self) -> dict[str, str]:
        """Identities, by name."""
        listed = self._backend.catalog.contents.adapters
        return {name: each.identity for name, each in sorted(listed.items()) if each.state == "ready"}

    async def _with_pictures(self, request: Request) -> tuple[Request, list[Picture]]:
        if not isinstance(request.prompt, Chat):
            return request, []
        pictures = await self._images.prepare(request.prompt, request)
        if self._model.checkpoint.vision:
            expand: Callable[[str], str] = partial(self._images.expand, pictures=pictures, request=request)
            request = replace(request, prompt=replace(request.prompt, expand=expand))
        return request, pictures

    def _job(self, checked: Checked, prompt: list[int], max_length: int) -> Job:
        request, options, vocab_size = checked.request, checked.request.options, self._model.vocab_size
        max_tokens = checks.tokens_to_generate(request, len(prompt), max_length)
        check_token_ids(prompt, vocab_size, request.name("prompt"))
        inlays = self._images.inlays(prompt, checked.pictures, request) if checked.pictures else []
        if isinstance(request.prompt, Embeddings):
            inlays = _embedding_inlays(request, request.prompt.data, self._model.hidden_size)
        scoring = scoring_for(request, len(prompt), vocab_size)
        return Job(
            "",
            prompt,
            max_tokens,
            checked.choice,
            options.priority,
            options.cache_salt,
            scoring=scoring,
            adapter=checked.adapter,
            inlays=inlays,
            replica=options.data_parallel_rank,
            options=options,
        )

    async def _pooling_jobs(self, batch: Sequence[Checked], max_length: int) -> list[Job]:
        limit = min(self._model.context_length, max_length - 1)
        encoded = await self._pooling.encode([checked.request for checked in batch], limit)
        return [
            Job(
                "",
                tokens,
                0,
                checked.choice,
                checked.request.options.priority,
                checked.request.options.cache_salt,
                scoring=pooling_scoring(self._model, len(tokens)),
                adapter=checked.adapter,
                second_text=second_text,
            )
            for checked, (tokens, second_text) in zip(batch, encoded, strict=True)
        ]


def _embedding_inlays(request: Request, data: bytes, hidden_size: int) -> list[Inlay]:
    if not np.isfinite(np.frombuffer(data, np.float32)).all():
        raise request.invalid("prompt", "must hold finite numbers")
    row = 4 * hidden_size
    pieces = (
        (at // row, data[at : at + INLAY_POSITIONS * row])
        for at in range(0, len(data), INLAY_POSITIONS * row)
    )
    return [
        Inlay(start=start, length=len(piece) // row, digest=hashlib.sha256(piece).digest(), embeddings=piece)
        for start, piece in pieces
    ]

"""One request from arrival to end: its pieces of text, and its span, metrics and log line."""

import asyncio
import logging
import secrets
import time
from functools import partial

import grpc
from opentelemetry import trace
from opentelemetry.context import Context

from kvbaton.errors import InvalidOption, RequestError
from kvbaton.observability.telemetry import tracer

from .. import metrics
from ..admission.budget import Account
from ..model_info import ModelInfo
from ..protocol.engine_request import EngineClient, EngineRequest, FinishReason, TokenStream
from ..protocol.logprobs import Scores
from ..protocol.request import Chat, Pooled, Request
from ..sessions.keeper import Turn
from .chat_parser import ChatParser
from .coalesce import Coalescer
from .delta import Answer, Delta
from .detokenizer import Detokenizer
from .logprobs import LogprobFormatter

log = logging.getLogger(__name__)
_STEP_TOKENS = 256
_OPERATIONS = {Chat: "chat", Pooled: "embeddings"}
_CALLERS_FAULT = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND, grpc.StatusCode.ALREADY_EXISTS)


class OutputProcessor:
    @classmethod
    def samples(
        cls, request: Request, index: int, model: ModelInfo, parent: Context, pacer: Coalescer
    ) -> list["OutputProcessor"]:
        request_id = request.request_id or secrets.token_hex(16)
        return [
            cls(request, request_id, index, sample, model, parent, pacer)
            for sample in range(request.options.n)
        ]

    def __init__(
        self,
        request: Request,
        request_id: str,
        index: int,
        sample: int,
        model: ModelInfo,
        parent: Context,
        pacer: Coalescer,
    ) -> None:
        self.request = request
        self.request_id = request_id
        self.index = index  # of its request, in the batch
        self.sample = sample
        self.weight_version = ""
        self.turn: Turn | None = None
        self.prompt: list[int] = []
        self.seed = self.completion_tokens = self.cached_tokens = self.retractions = 0
        self.ended = False
        self.formatter = (
            None if request.options.logprobs is None else LogprobFormatter(model.vocabulary, request)
        )
        self._model = model
        self._pacer = pacer
        self._tokens: TokenStream | None = None
        self._parser: ChatParser | None = None
        self._said: Answer | None = None  # for its turn
        self._first_state: int | None = None  # the position whose score holds the first state to return
        self._aborted = False
        self._failure: RequestError | None = None
        self._arrival = self._last_token = time.perf_counter()
        operation = _OPERATIONS.get(type(request.prompt), "text_completion")
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "kvbaton",
            "gen_ai.request.model": model.name,
            "gen_ai.response.id": self.request_id,
        }
        self.span = tracer.start_span(f"{operation} {model.name}", parent, trace.SpanKind.SERVER, attributes)
        metrics.OPEN_STREAMS.inc()

    def start(
        self,
        job: EngineRequest,
        backend: EngineClient,
        text: Detokenizer,
        parser: ChatParser | None,
        first: "OutputProcessor",
    ) -> None:
        """`first` is the first sample of its request, which has started."""
        self.weight_version = backend.fleet.weight_version  # until a worker has had a hand in it
        self.prompt, self.seed, self._text, self._parser = job.prompt, job.seed, text, parser
        if isinstance(self.request.prompt, Pooled):
            self._first_state = len(job.prompt)
        elif (start := self.request.options.hidden_states_from) is not None:
            self._first_state = start % len(job.prompt) + 1
        if self.span.is_recording():
            for name in ("temperature", "top_k", "top_p", "frequency_penalty", "presence_penalty"):
                self.span.set_attribute(f"gen_ai.request.{name}", getattr(job.sampling, name))
            self.span.set_attribute("gen_ai.request.max_tokens", job.max_tokens)
            # OTLP's integers are signed. As a request's seed, the negative number means the same.
            self.span.set_attribute("gen_ai.request.seed", (self.seed + 2**63) % 2**64 - 2**63)
        if not self._aborted:
            self._tokens = backend.submit(job, first._tokens)

    def prompt_text(self) -> str:
        if isinstance(self.request.prompt, str) and not (self.turn and self.turn.tokens):
            return self.request.prompt
        return self._model.vocabulary.decode(self.prompt, skip_special_tokens=False)

    def abort(self, failure: RequestError | None = None) -> None:
        """Stop generating. The answer ends with `failure`, or else with the reason "abort"."""
        self._aborted, self._failure = True, failure
        if self._tokens is not None:
            self._tokens.close()

    async def next(self, account: Account) -> Delta:
        """Wait for the next piece. Call it until one has a finish reason."""
        stream = self._tokens
        if self.completion_tokens and (pause := self._pacer.pause()):
            await asyncio.sleep(pause)
        token_ids: list[int] = []
        reason: FinishReason | None = "abort"
        if stream is not None:
            try:
                token_ids = await stream.next()
            except InvalidOption as error:
                option = (
                    self.request.options.constraint or "tools" if error.option == "grammar" else error.option
                )
                raise self.request.invalid(option, error.problem) from None
            reason, self.weight_version = stream.finish_reason, stream.weight_version or self.weight_version
            self.cached_tokens, self.retractions = stream.cached_tokens, stream.retractions
        if reason == "abort" and self._failure:
            raise self._failure
        text, rest = "", token_ids
        while len(rest) > _STEP_TOKENS and not self._text.stopped:  # a caller has fallen behind
            text += await account.step(partial(self._text.add, rest[:_STEP_TOKENS], last=False))
            rest = rest[_STEP_TOKENS:]
        if not self._text.stopped:
            text += self._text.add(rest, last=reason is not None)
        if self._text.stopped:
            token_ids, reason = token_ids[: self._text.tokens - self.completion_tokens], "stop"
        piece = Delta(self, text, token_ids, reason, self.completion_tokens + len(token_ids))
        if (self.formatter or self._first_state is not None) and stream is not None:
            self._take_scores(piece, stream.scores)
        if self._parser:
            parsed = self._parser.feed(text, last=reason is not None)
            piece.text, piece.reasoning, piece.calls = parsed.content, parsed.reasoning, parsed.tool_calls
            if reason == "stop" and self._parser.num_calls:
                piece.finish_reason = "tool_calls"
        if token_ids:
            self._count(len(token_ids))
        if self.turn:
            await self.turn.take_place()
            self._said = self._said or Answer(self)
            self._said.add(piece)
            if reason:
                await self._store(self.turn, self._said.whole())
        if piece.finish_reason:
            self._end(piece.finish_reason)
        return piece

    def close(self, error: BaseException | None) -> None:
        """The call is over. If the answer is not, record why."""
        if self.turn:
            self.turn.drop()
            self._said = None
        if self.ended:
            return
        if isinstance(error, RequestError) and error.code in _CALLERS_FAULT:
            # The message may quote the request, so only the caller gets it.
            self._end(error.code.name.lower(), f"{error.field or 'the request'} was refused")
        elif isinstance(error, RequestError):
            self._end(error.code.name.lower(), error.message, logging.WARNING)
        elif isinstance(error, Exception) and not isinstance(error, ConnectionError):
            self._end("internal", repr(error), logging.ERROR)
        else:
            self._end("cancelled", "the caller went away, or its deadline passed")

    async def _store(self, turn: Turn, answer: Delta) -> None:
        """Before the caller hears that the answer is over, so that its next turn finds this one."""
        if self._tokens is not None:
            self._tokens.close()
        if isinstance(self.request.prompt, Chat):
            await turn.finish(messages=[*self.request.prompt.messages, answer.as_message()])
        else:
            await turn.finish(tokens=self.prompt[len(turn.tokens) :] + list(answer.token_ids))

    def _take_scores(self, piece: Delta, scores: Scores) -> None:
        first = not self.completion_tokens
        # The state of the prompt's last token comes with the first token's score, even if that token is not wanted.
        own = scores.take(len(self.prompt) + self.completion_tokens, len(piece.token_ids) or int(first))
        if self._first_state is not None:
            piece.states = scores.of_prompt(self._first_state) + own if first else own
        if self.formatter:
            count = len(piece.token_ids)
            piece.logprobs, piece.offsets = own[:count], self._text.take_offsets()
            if first and (start := self.request.options.prompt_logprobs_from) is not None:
                piece.prompt_logprobs = [b""] * (start == 0) + scores.of_prompt(max(1, start))

    def _count(self, tokens: int) -> None:
        now = time.perf_counter()
        if self.completion_tokens:
            metrics.INTER_TOKEN.observe((now - self._last_token) / tokens)
        else:
            metrics.FIRST_TOKEN.observe(now - self._arrival)
            metrics.PROMPT_TOKENS.inc(len(self.prompt))
            self.span.add_event("first_token")
        metrics.COMPLETION_TOKENS.inc(tokens)
        self._last_token = now
        self.completion_tokens += tokens

    def _end(self, outcome: str, cause: str | None = None, level: int = logging.INFO) -> None:
        self.ended = True
        if self._tokens is not None:
            self._tokens.close()
        metrics.OPEN_STREAMS.dec()
        metrics.REQUESTS.labels(outcome).inc()
        metrics.CACHED_TOKENS.inc(self.cached_tokens)
        self.span.set_attributes(
            {
                "gen_ai.usage.input_tokens": len(self.prompt),
                "gen_ai.usage.output_tokens": self.completion_tokens,
                "gen_ai.usage.cache_read.input_tokens": self.cached_tokens,
                "kvbaton.retractions": self.retractions,
            }
        )
        if cause is None:
            self.span.set_attribute("gen_ai.response.finish_reasons", [outcome])
        else:
            self.span.set_attribute("error.type", outcome)
            self.span.set_status(trace.StatusCode.ERROR, cause)
        self.span.end()
        log.log(
            level,
            "request %r: %s after %.3f s, %d tokens in, %d out%s",
            self.request_id,
            outcome,
            time.perf_counter() - self._arrival,
            len(self.prompt),
            self.completion_tokens,
            f": {cause!r}" if cause else "",
        )

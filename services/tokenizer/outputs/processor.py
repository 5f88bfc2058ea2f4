"""Turns one sequence's tokens into deltas: text, logprobs, reasoning and tool calls."""

import asyncio
from functools import partial

from kvbaton.errors import InvalidOption, RequestError

from ..admission.budget import Account
from ..protocol.engine_request import EngineRequest, FinishReason, TokenStream
from ..protocol.logprobs import SequenceLogprobs
from ..protocol.request import Pooled
from ..protocol.resume import ResumePoint
from ..sessions.keeper import Turn
from .coalesce import Coalescer
from .delta import Delta, SequenceState
from .detokenizer import Detokenizer
from .replay import Marker, Replay
from .session_writer import SessionWriter
from .telemetry import SequenceTelemetry

_STEP_TOKENS = 256  # detokenized without yielding to the event loop


class OutputProcessor:
    """Produces the deltas of one sequence. It exists from the request's arrival, so that it can be aborted early."""

    def __init__(
        self,
        sequence: SequenceState,
        telemetry: SequenceTelemetry,
        coalescer: Coalescer,
        point: ResumePoint | None = None,
    ) -> None:
        """With a `point`, its first deltas are replayed."""
        self.sequence = sequence
        self.telemetry = telemetry
        self.point = point
        self.replay = point and Replay(point, singly=sequence.formatter is not None and point.with_logprobs)
        self.session: SessionWriter | None = None
        self.aborted = self.ended = False
        self._coalescer = coalescer
        self._stream: TokenStream | None = None
        self._unread: list[int] = []  # taken from the stream, and in no delta yet
        self._first_state: int | None = None  # the position that carries the first hidden state to return
        self._failure: RequestError | None = None

    def join_session(self, turn: Turn) -> None:
        if not (self.point and self.point.mark.ended):  # a turn is stored before its last delta is sent
            self.session = SessionWriter(turn, self.sequence)
        self.sequence.turn_id, self.sequence.history_tokens = turn.id, len(turn.tokens)

    def start(
        self,
        request: EngineRequest,
        stream: TokenStream | None,
        detokenizer: Detokenizer,
        marker: Marker,
        weight_version: str,
    ) -> None:
        """`stream` is None if the sequence was aborted first. `weight_version` holds until a worker reports one."""
        sequence = self.sequence
        sequence.prompt, sequence.seed, sequence.weight_version = request.prompt, request.seed, weight_version
        self._stream, self._detokenizer, self._marker = stream, detokenizer, marker
        if isinstance(sequence.request.prompt, Pooled):
            self._first_state = len(request.prompt)
        elif (start := sequence.request.options.hidden_states_from) is not None:
            self._first_state = start % len(request.prompt) + 1
        if self.aborted:
            self._close_stream()
        self.telemetry.on_start(request)

    def abort(self, failure: RequestError | None = None) -> None:
        """Stop generating. The output ends with `failure`, or else with the finish reason "abort"."""
        self.aborted, self._failure = True, failure
        self._close_stream()

    async def next(self, account: Account) -> Delta:
        """Wait for the next delta. Call it until one has a finish reason."""
        sequence, stream, detokenizer, replay = self.sequence, self._stream, self._detokenizer, self.replay
        before = sequence.completion_tokens
        if replay:
            size = replay.next_size(before)
            token_ids, reason = await self._take(size if before else max(1, size), size)
            reason = replay.reason(before, len(token_ids), reason)
        else:
            if before and (pause := self._coalescer.pause()):
                await asyncio.sleep(pause)
            token_ids, reason = await self._take(1)
        if len(token_ids) > _STEP_TOKENS:  # the client has fallen behind
            text = await self._detokenize_in_steps(token_ids, reason is not None, account)
        else:
            text = detokenizer.add(token_ids, last=reason is not None)
        taken = detokenizer.tokens - before
        if detokenizer.stopped:
            token_ids, reason = token_ids[:taken], "stop"
            sequence.stop_string = detokenizer.stops.matched
        elif taken < len(token_ids):
            token_ids, self._unread[:0], reason = token_ids[:taken], token_ids[taken:], None
        delta = Delta(sequence, text, token_ids, reason, before + taken)
        if (sequence.formatter or self._first_state is not None) and stream is not None:
            self._add_logprobs(delta, stream.logprobs)
        if parser := detokenizer.parser:
            delta.text, delta.reasoning, delta.tool_calls = parser.take()
            sequence.reasoning_tokens = parser.reasoning_tokens
            if reason == "stop" and parser.num_calls:
                delta.finish_reason = "tool_calls"
        sequence.completion_tokens, delta.mark = delta.completion_tokens, self._marker.after(delta)
        if replay and replay.check(delta, delta.mark):
            self.replay = None
        if token_ids and not delta.replayed:
            self.telemetry.on_tokens(taken)
        if reason:
            self._close_stream()
        if self.session:
            await self.session.add(delta)
        if delta.finish_reason:
            self.ended = True
            self.telemetry.on_finish(delta.finish_reason)
        return delta

    async def _take(self, least: int, most: int | None = None) -> tuple[list[int], FinishReason | None]:
        """The next tokens, and the stream's finish reason if they are its last. Only then can they be too few."""
        sequence, stream, unread = self.sequence, self._stream, self._unread
        reason: FinishReason | None = "abort"
        if stream is not None:
            try:
                while len(unread) < least and stream.finish_reason is None:
                    unread += await stream.next()
            except InvalidOption as error:
                request = sequence.request
                option = request.options.constraint or "tools" if error.option == "grammar" else error.option
                raise request.invalid(option, error.problem) from None
            reason = stream.finish_reason
            sequence.weight_version = stream.weight_version or sequence.weight_version
            sequence.fingerprint = stream.fingerprint
            sequence.cached_tokens, sequence.retractions = stream.cached_tokens, stream.retractions
            if self.point:  # usage is that of the whole stream
                sequence.cached_tokens = min(self.point.mark.cached_tokens, len(sequence.prompt))
                sequence.retractions += self.point.mark.retractions
        if reason == "abort" and self._failure:
            raise self._failure
        token_ids = unread[:most]
        del unread[:most]
        return token_ids, None if unread else reason

    async def _detokenize_in_steps(self, token_ids: list[int], last: bool, account: Account) -> str:
        detokenizer, text = self._detokenizer, ""
        for start in range(0, len(token_ids), _STEP_TOKENS):
            step, more = token_ids[start : start + _STEP_TOKENS], start + _STEP_TOKENS < len(token_ids)
            text += await account.step(partial(detokenizer.add, step, last=last and not more))
            if detokenizer.stopped or (detokenizer.parser and detokenizer.parser.must_take):
                break
        return text

    def close(self, error: BaseException | None) -> None:
        """The call is over. If the sequence is not, abort it and record why."""
        if self.session:
            self.session.turn.drop()
            self.session = None
        if not self.ended:
            self.ended = True
            self._close_stream()
            self.telemetry.on_error(error)

    def _close_stream(self) -> None:
        if self._stream is not None:
            self._stream.close()

    def _add_logprobs(self, delta: Delta, logprobs: SequenceLogprobs) -> None:
        sequence, first, count = self.sequence, delta.is_first, len(delta.token_ids)
        # The hidden state of the prompt's last token comes with the first output position, even if max_tokens is 0.
        own = logprobs.take(len(sequence.prompt) + sequence.completion_tokens, count or int(first))
        if self._first_state is not None:
            delta.hidden_states = logprobs.of_prompt(self._first_state) + own if first else own
        if sequence.formatter:
            delta.logprobs, delta.offsets = own[:count], self._detokenizer.take_offsets()
            if first and (start := sequence.request.options.prompt_logprobs_from) is not None:
                delta.prompt_logprobs = [b""] * (start == 0) + logprobs.of_prompt(max(1, start))

"""Marks a sequence's deltas, and brings a resumed sequence back to the mark that its client has."""

from zlib import crc32

from ..protocol.engine_request import FinishReason
from ..protocol.resume import Mark, ResumePoint, cannot_resume, token_checksum
from .delta import Delta

_STEP_TOKENS = 256  # in one replayed delta


class Marker:
    """Give it every delta in order. A mark depends on the output so far, and not on how that was divided."""

    def __init__(self, prompt_checksum: int) -> None:
        self._tokens = prompt_checksum
        self._text, self._reasoning, self._calls = 0, 1, 2

    def after(self, delta: Delta) -> Mark:
        sequence = delta.sequence
        self._tokens = token_checksum(delta.token_ids, self._tokens)
        self._text = crc32(delta.text.encode(), self._text)
        if delta.reasoning:
            self._reasoning = crc32(delta.reasoning.encode(), self._reasoning)
        for call in delta.tool_calls:
            self._calls = crc32((call.name + call.arguments).encode(), self._calls)
        return Mark(
            sequence.index,
            sequence.sample,
            delta.completion_tokens,
            self._tokens,
            self._text ^ self._reasoning ^ self._calls,
            delta.finish_reason is not None,
            sequence.cached_tokens,
            sequence.retractions,
        )


class Replay:
    """Divides the tokens up to a mark into deltas, and checks that they lead to that mark."""

    def __init__(self, point: ResumePoint, *, singly: bool) -> None:
        """`singly` gives each token a delta, as most had. That decides which text a logprob is listed with."""
        self.repeats = point.repeat_from is not None  # its last delta is sent again
        self._mark = point.mark
        self._seen = point.mark.tokens if point.repeat_from is None else point.repeat_from
        self._step = 1 if singly else _STEP_TOKENS

    def next_size(self, done: int) -> int:
        return min(self._step, self._seen - done) if done < self._seen else self._mark.tokens - done

    def reason(self, done: int, size: int, of_stream: FinishReason | None) -> FinishReason | None:
        """The delta's finish reason. An abort is among the replayed deltas only if the client has seen one."""
        if of_stream not in (None, "abort"):
            return of_stream
        return "abort" if self._mark.ended and self._is_last(done, size) else None

    def check(self, delta: Delta, mark: Mark) -> bool:
        """Says in the delta whether the client has it, and returns whether the replay is over."""
        size, wanted = len(delta.token_ids), self._mark
        last = self._is_last(mark.tokens - size, size)
        delta.replayed = not (last and self.repeats)
        if not last and size and not mark.ended:
            return False
        if (mark.tokens, mark.token_checksum) != (wanted.tokens, wanted.token_checksum):
            raise cannot_resume(
                "its prompt or its tokens are not what they were. The request, its session or the model has "
                "changed, or no worker had the tokens any more and generating them again gave others"
            )
        if (mark.text_checksum, mark.ended) != (wanted.text_checksum, wanted.ended):
            raise cannot_resume(
                "its tokens now give another text or end elsewhere. The request has changed, or this server has "
                "other parsers or limits"
            )
        return True

    def _is_last(self, done: int, size: int) -> bool:
        return done + size == self._mark.tokens and not (self.repeats and done < self._seen)

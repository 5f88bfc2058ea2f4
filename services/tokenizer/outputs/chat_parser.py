"""Splits a chat's output into content, reasoning and tool calls, as it is generated."""

from functools import cache

import regex

from ..inputs.output_plan import OutputPlan
from ..parsing.cursor import END, Cursor, Sink, Step, discard
from ..parsing.markup import either, pattern_of
from ..parsing.message import CallIds, MessageBuilder, MessageDelta, random_call_ids
from ..parsing.stop_strings import StopStrings
from ..protocol.request import Options
from ..reasoning_parsers.base import ReasoningFormat, Start
from ..tool_parsers.base import ToolFormat
from ..tool_parsers.calls import read_calls

_NOT_SPACE = regex.compile(r"[^ \t\r\n]")
_END = regex.compile(END)


class ChatParser:
    """Reads one output in the model's reasoning format and tool-call format."""

    def __init__(self, plan: OutputPlan, options: Options, call_ids: CallIds = random_call_ids) -> None:
        self.stops = StopStrings(options)
        self.reasoning_tokens = 0
        self._began_thought = False  # with the latest token
        self._plan = plan
        self._separate = options.separate_reasoning is not False
        self._cursor, self._message = Cursor(), MessageBuilder(self.stops, call_ids)
        self._thinking = plan.start is Start.IN_THOUGHT
        self._steps = self._read()
        next(self._steps, None)

    @property
    def num_calls(self) -> int:
        return self._message.num_calls

    @property
    def done(self) -> bool:
        """Whether the output has the only call that it may have."""
        return bool(self._message.num_calls and self._plan.choice and not self._plan.choice.parallel)

    @property
    def must_take(self) -> bool:
        """Whether a thought now follows content or calls that are not taken yet. A delta has its thought first."""
        return self._began_thought and self._separate and self._message.has_answer

    def keeps(self, token: int) -> bool:
        """Whether it needs the text of this special token. In a call, any is a part of the arguments."""
        return token in self._plan.markup_tokens or self._cursor.recording is not None

    def feed(self, text: str) -> None:
        """The text of one token."""
        was_thinking = self._thinking
        self._cursor.add(text)
        next(self._steps, None)
        self.reasoning_tokens += was_thinking or self._thinking
        self._began_thought = self._thinking and not was_thinking

    def end(self, text: str, *, whole: bool) -> None:
        """The output is `whole` unless a limit or an abort has cut it off."""
        self._cursor.add(text)
        self._cursor.end(whole=whole)
        next(self._steps, None)
        self._message.finish()

    def take(self) -> MessageDelta:
        return self._message.take()

    def _read(self) -> Step[None]:
        plan, cursor, message = self._plan, self._cursor, self._message
        reasoning, calls = plan.reasoning, plan.calls
        if reasoning and (plan.start is not Start.IN_ANSWER or not plan.constrained):
            opened = yield from cursor.take(reasoning.opening, self._thought_markup)
            if opened or plan.start is Start.IN_THOUGHT:
                yield from self._read_thought(reasoning, calls)
        # An answer that follows a format can hold a call only as text.
        marks = _marks(reasoning, calls, calls_anywhere=not plan.constraint)
        while True:
            if calls and plan.choice:
                yield from read_calls(cursor, message, calls, plan.choice)
            if self.done:
                return
            if not (mark := (yield from cursor.until(marks, message.add_answer))):
                break
            if mark["thought"] and reasoning:
                cursor.skip(mark, self._thought_markup)
                yield from self._read_thought(reasoning, calls)
            elif mark["hidden"] and reasoning:
                yield from cursor.until(reasoning.closing, discard)
            elif mark["markup"]:
                cursor.skip(mark)
        self._add_rest(message.add_answer)

    def _read_thought(self, form: ReasoningFormat, calls: ToolFormat | None) -> Step[None]:
        """A call in a thought is a draft. But if the model never closes the thought, the call has ended it."""
        cursor, message, self._thinking = self._cursor, self._message, True
        sink = message.reasoning.add if self._separate else message.content.add
        yield from cursor.until(_NOT_SPACE, self._thought_markup)
        mark = yield from cursor.until(_thought_marks(form, calls), sink)
        if mark and mark["calls"] is not None:
            held: list[str] = []
            mark = yield from cursor.until(form.closing, held.append)
            if not mark and (yield from cursor.peek(_END)):
                cursor.unread("".join(held))
            else:
                sink("".join(held))
        if mark:
            cursor.skip(mark, self._thought_markup)
        elif cursor.cut_off:
            self._add_rest(sink)
            message.reasoning.release()
        self._thinking = False
        if not self._plan.verbatim:
            yield from cursor.until(_NOT_SPACE, self._thought_markup)

    def _thought_markup(self, text: str) -> None:
        if not self._separate:
            self._message.content.add(text)

    def _add_rest(self, sink: Sink) -> None:
        """What was cut off in the middle of markup is text, unless it has a whole tag."""
        rest = self._cursor.rest()
        if not any(tag in rest for tag in self._plan.tags):
            sink(rest)


@cache
def _marks(
    reasoning: ReasoningFormat | None, calls: ToolFormat | None, *, calls_anywhere: bool
) -> regex.Pattern[str]:
    """All that interrupts an answer's text. Where two match, the first counts."""
    markers = map(pattern_of, calls.markers if calls else ())
    kinds = {
        "thought": pattern_of(reasoning.open) if reasoning and reasoning.repeats else "",
        "calls": calls.trigger if calls and calls_anywhere and not calls.bare else "",
        "hidden": reasoning.hides if reasoning else "",
        "markup": either(reasoning.markup if reasoning else "", *markers),
    }
    return regex.compile("|".join(f"(?P<{kind}>{either(pattern)})" for kind, pattern in kinds.items()))


@cache
def _thought_marks(form: ReasoningFormat, calls: ToolFormat | None) -> regex.Pattern[str]:
    trigger = calls.trigger if calls and not calls.bare else ""
    return regex.compile(f"{form.closing.pattern}|(?P<calls>{either(trigger)})")

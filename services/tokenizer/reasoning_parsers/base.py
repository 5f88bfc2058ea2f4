"""The description of a reasoning format."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property

import regex

from ..parsing.markup import FIELD, SPACE, either, pattern_of

PLAIN_LAYOUTS = ("$text", "$text$calls")


class Start(Enum):
    """Where a prompt leaves the model."""

    BEFORE_THOUGHT = 0  # it may think, or answer at once
    IN_THOUGHT = 1
    IN_ANSWER = 2


@dataclass(frozen=True, eq=False)
class ReasoningFormat:
    """How a model marks its thought, and what it wraps around the rest. Parser, grammar and budget all follow it."""

    open: str
    close: str
    clue: str = ""  # what shows the format in a chat template, if that spells neither tag
    # What a thinking budget writes: `close` with its usual whitespace, without which a model goes astray.
    forced_close: str = ""
    resume: str = ""  # comes between a thought and what follows it
    layouts: tuple[str, ...] = PLAIN_LAYOUTS  # of what follows; the first has no calls
    repeats: bool = False  # a thought may also come later in the output
    # Regexes for what only the parser takes.
    also_closes: str = ""
    markup: str = ""  # is left out of the content
    hides: str = ""  # opens a message that is for nobody, up to `close`

    @property
    def is_plain(self) -> bool:
        """Whether the answer and the calls have nothing around them."""
        return self.layouts == PLAIN_LAYOUTS

    @property
    def tags_in_content(self) -> tuple[str, ...]:
        """Those that an assistant's `content` may hold, since they cannot end its message."""
        return (self.open.rstrip(), self.close) if self.is_plain else ()

    def start_after(self, prompt_end: str, *, continues: bool) -> Start:
        """`prompt_end` includes all of a message that the output `continues`."""
        text, opening = prompt_end.rstrip(), self.open.rstrip()
        if continues:
            return Start.IN_THOUGHT if text.rfind(opening) > text.rfind(self.close) else Start.IN_ANSWER
        if text.endswith(opening):
            return Start.IN_THOUGHT
        answer_opening = self.layouts[0].partition("$")[0] or self.close
        return Start.IN_ANSWER if text.endswith(answer_opening) else Start.BEFORE_THOUGHT

    @cached_property
    def texts(self) -> tuple[str, ...]:
        """All the fixed text that it has."""
        around = [text for layout in self.layouts for text in FIELD.split(layout)[::2]]
        return tuple(filter(None, [self.open, self.close, self.resume, *around]))

    @cached_property
    def opening(self) -> regex.Pattern[str]:
        return regex.compile(SPACE + pattern_of(self.open))

    @cached_property
    def closing(self) -> regex.Pattern[str]:
        return regex.compile(either(pattern_of(self.close), self.also_closes))

"""Reasoning between `<think>` and `</think>`, as DeepSeek-R1, Qwen3, GLM and Kimi write it."""

from ..parsing.cursor import Cursor, Sink, Step, discard
from ..parsing.message import MessageBuilder

OPEN, CLOSE = "<think>", "</think>"


class ThinkTagsParser:
    """Reads one `<think>` block at the start of an output."""

    tags: tuple[str, ...] = (OPEN, CLOSE)

    def matches(self, template: str) -> bool:
        return OPEN in template or CLOSE in template

    def parse(self, cursor: Cursor, message: MessageBuilder, prompt_end: str, separate: bool) -> Step[None]:
        content = message.content
        markup: Sink = discard if separate else content.add
        yield from cursor.space(content.add)
        if not (yield from cursor.word(OPEN, markup)) and not prompt_end.rstrip().endswith(OPEN):
            return
        if separate:
            content.trim()
        yield from cursor.space(markup)
        yield from cursor.until(CLOSE, message.reasoning.add if separate else content.add)
        yield from cursor.word(CLOSE, markup)
        yield from cursor.space(markup)

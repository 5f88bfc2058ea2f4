"""The interface of a reasoning format."""

from typing import Protocol

from ..parsing.cursor import Cursor, Step
from ..parsing.message import MessageBuilder


class ReasoningParser(Protocol):
    """One way to mark reasoning at the start of an output. It holds no state, so all requests share it."""

    tags: tuple[str, ...]  # a grammar that permits reasoning must permit these, even if they are added tokens

    def matches(self, template: str) -> bool:
        """Whether a model with this chat template writes this format."""

    def parse(self, cursor: Cursor, message: MessageBuilder, prompt_end: str, separate: bool) -> Step[None]:
        """Read past the reasoning, if there is any. Unless `separate` is set, it goes into the content as it is.

        `prompt_end` is the text of the prompt's last tokens, where the template may have opened the reasoning.
        """

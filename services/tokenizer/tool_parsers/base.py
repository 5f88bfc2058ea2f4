"""The interface of a tool-call format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..parsing.cursor import Cursor, Step
from ..parsing.message import MessageBuilder
from ..tokenization.tokenizer import Vocabulary


class Tool(NamedTuple):
    """A function that the model may call."""

    parameters: dict[str, Any]  # the JSON schema of its arguments
    strict: bool  # whether the grammar must enforce that schema


@dataclass(frozen=True, slots=True)
class ToolChoice:
    """The calls that one request permits."""

    tools: Mapping[str, Tool]  # by name
    required: bool  # the output is calls and nothing else
    parallel: bool  # it may have more than one


class ToolGrammar(NamedTuple):
    """A grammar in llguidance's Lark."""

    text: str
    allows_reasoning: bool


class ToolParser(Protocol):
    """One way to write tool calls. It holds no state, so all requests share it."""

    title: str  # its name in error messages
    tags: tuple[str, ...]  # `parse` gets these even if they are special tokens, which are usually skipped

    def matches(self, template: str) -> bool:
        """Whether a model with this chat template writes this format."""

    def grammar(
        self, choice: ToolChoice, vocabulary: Vocabulary, reasoning_tags: tuple[str, ...]
    ) -> ToolGrammar:
        """The outputs that `choice` permits. It is called only if a call is required or a tool is strict."""

    def parse(self, cursor: Cursor, message: MessageBuilder, choice: ToolChoice) -> Step[None]:
        """Read the output after any reasoning. Text that is no call goes into the content, as does what is left."""

"""The reasoning formats, and the choice of one for a model."""

from .base import ReasoningParser
from .think_tags import ThinkTagsParser

REASONING_PARSERS: dict[str, ReasoningParser] = {
    "think_tags": ThinkTagsParser(),
}
# For a request that sets `separate_reasoning` although the chat template shows no format.
FALLBACK = REASONING_PARSERS["think_tags"]


def detect_reasoning_parser(template: str) -> ReasoningParser | None:
    return next((parser for parser in REASONING_PARSERS.values() if parser.matches(template)), None)

"""The tool-call formats, and the choice of one for a model."""

from kvbaton.errors import StartupError

from .base import ToolParser
from .hermes import HermesParser
from .llama3 import Llama3Parser

# By the name that --tool-call-parser takes, which is vLLM's. Detection takes the first that matches.
TOOL_PARSERS: dict[str, ToolParser] = {
    "hermes": HermesParser(),
    "llama3_json": Llama3Parser(),
}


def check_tool_parser_name(name: str) -> None:
    if name != "auto" and name not in TOOL_PARSERS:
        raise StartupError(f"--tool-call-parser must be one of auto, {', '.join(TOOL_PARSERS)}, not {name!r}")


def select_tool_parser(name: str, template: str) -> ToolParser | None:
    """The named parser, or for "auto" the one that the chat template shows."""
    check_tool_parser_name(name)
    if name != "auto":
        return TOOL_PARSERS[name]
    return next((parser for parser in TOOL_PARSERS.values() if parser.matches(template)), None)

"""Validates a request's tools and `tool_choice`, and gets their grammar from the model's tool parser."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from kvbaton.errors import brief

from ..model_info import ModelInfo
from ..protocol.request import Chat, Request
from ..reasoning_parsers.registry import FALLBACK
from ..structured_output import lark
from ..tool_parsers.base import Tool, ToolChoice
from ..tool_parsers.registry import TOOL_PARSERS

TOOLS = 128
_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class ToolPlan:
    """What a request's tools mean for sampling and for parsing its output."""

    choice: ToolChoice | None = None  # None if no tool may be called
    grammar: str = ""
    allows_reasoning: bool = False  # the grammar does
    # Special tokens that mark calls. They must reach the parser even under skip_special_tokens.
    kept_tokens: frozenset[int] = frozenset()


class _Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(msgspec.Struct):
    function: _Function
    type: Literal["function"] = "function"


_NO_TOOLS = ToolPlan()


def plan_tools(request: Request, model: ModelInfo) -> ToolPlan:
    options = request.options
    if not options.tools:
        if options.tool_choice not in (None, "auto", "none"):
            _choice(request)
            raise request.invalid("tool_choice", f"needs {request.name('tools')}")
        return _NO_TOOLS
    if not isinstance(request.prompt, Chat):
        raise request.invalid("tools", "apply only to chat messages")
    if (parser := model.tool_parser) is None:
        formats = " or ".join(each.title for each in TOOL_PARSERS.values())
        problem = f"need a chat template with calls in the {formats} format, and this one has none"
        raise request.invalid("tools", f"{problem}; the server takes --tool-call-parser")
    functions = _functions(request)
    mode, name = _choice(request)
    if mode == "none":
        return _NO_TOOLS
    if mode == "function":
        if name not in functions:
            raise request.invalid("tool_choice", f"names {brief(name)}, which is not among the tools")
        functions = {name: functions[name]}
    for option in ("json_schema", "regex"):
        if getattr(options, option) is not None:
            raise request.invalid(
                option, 'leaves no way to call a tool; with tools, tool_choice must be "none"'
            )
    required, vocabulary = mode != "auto", model.vocabulary
    tools = {name: _tool(request, function, required) for name, function in functions.items()}
    choice = ToolChoice(tools, required, parallel=options.parallel_tool_calls and mode != "function")
    grammar, allows_reasoning = "", False
    if any(tool.strict for tool in tools.values()):
        grammar, allows_reasoning = parser.grammar(
            choice, vocabulary, (model.reasoning_parser or FALLBACK).tags
        )
    tokens = (lark.token_of(tag, vocabulary) for tag in parser.tags)
    kept = frozenset(token for token in tokens if token is not None and token in vocabulary.special_ids)
    return ToolPlan(choice, grammar, allows_reasoning, kept)


def _functions(request: Request) -> dict[str, _Function]:
    tools = request.options.tools
    if len(tools) > TOOLS:
        raise request.invalid("tools", f"has {len(tools)} items; the limit is {TOOLS}")
    functions = {}
    for index, tool in enumerate(tools):
        field = f"tools[{index}]"
        try:
            function = msgspec.convert(tool, _Tool).function
        except msgspec.ValidationError as error:
            raise request.invalid(field, f"is not a function tool: {str(error)[:200]}") from None
        if not _NAME.fullmatch(function.name):
            problem = (
                f"must be named with 1 to 128 letters, digits and any of _-.: and not {brief(function.name)}"
            )
            raise request.invalid(field, problem)
        if function.name in functions:
            raise request.invalid(field, f"repeats the name {function.name!r}")
        if (function.parameters or {}).get("type", "object") != "object":
            raise request.invalid(field, 'must have parameters of the type "object"')
        functions[function.name] = function
    return functions


def _choice(request: Request) -> tuple[str, str]:
    match request.options.tool_choice:
        case None:
            return "auto", ""
        case "auto" | "none" | "required" as mode:
            return str(mode), ""
        case {"type": "function", "function": {"name": str(name)}}:
            return "function", name
    shapes = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
    raise request.invalid("tool_choice", f"must be {shapes}, not {brief(request.options.tool_choice)}")


def _tool(request: Request, function: _Function, required: bool) -> Tool:
    tool = Tool(
        {"type": "object"} | (function.parameters or _NO_ARGUMENTS), required or bool(function.strict)
    )
    if tool.strict:
        try:
            lark.bounded(tool.parameters)
        except ValueError as error:
            raise request.invalid("tools", f"include {function.name!r}, whose schema {error}") from None
    return tool

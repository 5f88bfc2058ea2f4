"""Validates a request's tools and `tool_choice`."""

import re
from typing import Any, Literal

import msgspec

from kvbaton.errors import brief

from ..model_info import ModelInfo
from ..parsing.markup import NAME_CHARACTERS
from ..protocol.request import Chat, Request
from ..protocol.tools import CustomTool, FunctionTool
from ..tool_parsers.base import Tool, ToolChoice

TOOLS = 512
_NAME = re.compile(f"[{NAME_CHARACTERS}]{{1,128}}")
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
Mode = Literal["auto", "none", "required", "named"]


def tool_choice_of(request: Request, model: ModelInfo) -> ToolChoice | None:
    """None if no tool may be called."""
    options = request.options
    mode, names = _mode(request)
    if not options.tools:
        if mode not in ("auto", "none") or names:
            raise request.invalid("tool_choice", f"needs {request.name('tools')}")
        return None
    if not isinstance(request.prompt, Chat):
        raise request.invalid("tools", "apply only to chat messages")
    if model.tool_parser is None:
        problem = "need a chat template that writes calls in a known format, and this one does not"
        raise request.invalid("tools", f"{problem}; the server takes --tool-call-parser")
    required = mode in ("required", "named")
    tools = _tools(request, required)
    for name in names or ():
        if name not in tools:
            raise request.invalid("tool_choice", f"names {brief(name)}, which is not among the tools")
    if names is not None:
        tools = {name: tools[name] for name in names}
    if required and not tools:
        raise request.invalid("tool_choice", "requires a call, and allows no tool")
    if mode == "none" or not tools:
        return None
    return ToolChoice(tools, required, parallel=options.parallel_tool_calls and mode != "named")


def _tools(request: Request, required: bool) -> dict[str, Tool]:
    if (count := len(request.options.tools)) > TOOLS:
        raise request.invalid("tools", f"has {count} items; the limit is {TOOLS}")
    tools = {}
    for index, given in enumerate(request.options.tools):
        field = f"tools[{index}]"
        try:
            tool = _tool(given, required, request.options.strict_schema)
        except msgspec.ValidationError as error:
            raise request.invalid(
                field, f"is not a function tool or a custom tool: {str(error)[:200]}"
            ) from None
        if not _NAME.fullmatch(tool.name):
            problem = (
                f"must be named with 1 to 128 letters, digits and any of _-.: and not {brief(tool.name)}"
            )
            raise request.invalid(field, problem)
        if tool.name in tools:
            raise request.invalid(field, f"repeats the name {tool.name!r}")
        if tool.parameters["type"] != "object":
            raise request.invalid(field, 'must have parameters of the type "object"')
        tools[tool.name] = tool
    return tools


def _tool(given: dict[str, Any], required: bool, strict_schema: bool) -> Tool:
    if given.get("type") == "custom":
        custom = msgspec.convert(given, CustomTool).custom
        return Tool(
            custom.name, custom.parameters(enforced=True), required or bool(custom.grammar), strict=True
        )
    function = msgspec.convert(given, FunctionTool).function
    parameters = {"type": "object"} | (function.parameters or _NO_ARGUMENTS)
    return Tool(
        function.name, parameters, required or bool(function.strict), strict_schema or bool(function.strict)
    )


def _mode(request: Request) -> tuple[Mode, list[str] | None]:
    """With the names of the tools that it allows, unless it allows all."""
    match choice := request.options.tool_choice:
        case None | "auto":
            return "auto", None
        case "none":
            return "none", None
        case "required":
            return "required", None
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]},
        }:
            if all(names := [_name_in(tool) for tool in tools]):
                return "auto" if mode == "auto" else "required", names
        case _ if name := _name_in(choice):
            return "named", [name]
    shapes = '"auto", "none", "required", {"type": "function", "function": {"name": ...}} or of the type allowed_tools'
    raise request.invalid("tool_choice", f"must be {shapes}, not {brief(choice)}")


def _name_in(reference: Any) -> str:
    match reference:
        case {"type": "function", "function": {"name": str(name)}} | {
            "type": "custom",
            "custom": {"name": str(name)},
        }:
            return name
    return ""

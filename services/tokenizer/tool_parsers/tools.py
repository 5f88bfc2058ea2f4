"""Checks a request's tools, and writes the grammar that makes the model call them in its own format."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from ..protocol.request import Chat, Request, brief
from ..structured_output import lark
from ..tokenization.tokenizer import Vocabulary

TOOLS = 128
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
PYTHON_TAG = "<|python_tag|>"
_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class Dialect:
    """How a model writes its answers, as far as its chat template shows."""

    calls: Literal["hermes", "llama"] | None = None
    thinks: bool = False


@dataclass(frozen=True, slots=True)
class ToolPlan:
    grammar: str = ""
    parses: bool = False
    names: frozenset[str] = frozenset()  # of the tools that may be called
    may_think: bool = False  # the grammar leaves room for reasoning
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


def detect_dialect(template_source: str | None) -> Dialect:
    source = template_source or ""
    thinks = THINK_OPEN in source or THINK_CLOSE in source
    if CALL_OPEN in source:
        # Qwen3-Coder and GLM put XML between the same tags.
        return Dialect(None if "<function=" in source or "<arg_key>" in source else "hermes", thinks)
    llama = any(mark in source for mark in (PYTHON_TAG, "ipython", "<|start_header_id|>"))
    return Dialect("llama" if llama and re.search(r'"parameters\\?"', source) else None, thinks)


def plan_tools(request: Request, dialect: Dialect, vocabulary: Vocabulary) -> ToolPlan:
    options = request.options
    if not options.tools:
        if options.tool_choice not in (None, "auto", "none"):
            _choice(request)
            raise request.invalid("tool_choice", f"needs {request.name('tools')}")
        return _NO_TOOLS
    if not isinstance(request.prompt, Chat):
        raise request.invalid("tools", "apply only to chat messages")
    if dialect.calls is None:
        raise request.invalid(
            "tools",
            "need a chat template with calls in the Qwen (Hermes) or Llama 3 format, and this one has none",
        )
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
    free, hermes, grammar = mode == "auto", dialect.calls == "hermes", ""
    if not free or any(function.strict for function in functions.values()):
        arguments = {
            name: _arguments(request, function)
            if function.strict or not free
            else lark.json_rule({"type": "object"})
            for name, function in functions.items()
        }
        several = options.parallel_tool_calls and mode != "function"
        grammar = (
            _hermes(arguments, vocabulary, free, several) if hermes else _llama(arguments, vocabulary, free)
        )
    marks = [lark.token_of(tag, vocabulary) for tag in (CALL_OPEN, CALL_CLOSE)] if hermes else []
    kept = frozenset(token for token in marks if token is not None and token in vocabulary.special_ids)
    return ToolPlan(grammar, True, frozenset(functions), bool(grammar) and free and hermes, kept)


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


def _arguments(request: Request, function: _Function) -> str:
    try:
        return lark.json_rule({"type": "object"} | (function.parameters or _NO_ARGUMENTS))
    except ValueError as error:
        raise request.invalid("tools", f"include {function.name!r}, whose schema {error}") from None


def _hermes(arguments: dict[str, str], vocabulary: Vocabulary, free: bool, several: bool) -> str:
    close = lark.literal("}\n" + CALL_CLOSE, vocabulary)
    calls = [
        (f'{CALL_OPEN}\n{{"name": "{name}", "arguments": ', f"{rule} {close}")
        for name, rule in arguments.items()
    ]
    if free:
        return lark.triggered(
            {CALL_OPEN: calls}, vocabulary, several=several, asides=(THINK_OPEN, THINK_CLOSE)
        )
    choices = " | ".join(f"{lark.literal(opening, vocabulary)} {terms}" for opening, terms in calls)
    return ('start: call ("\\n" call)*' if several else "start: call") + f"\ncall: {choices}"


def _llama(arguments: dict[str, str], vocabulary: Vocabulary, free: bool) -> str:
    """One call at most, since Llama's templates refuse a turn with more."""
    openings = {name: json.dumps(f'{{"name": "{name}", "parameters": ') for name in arguments}
    choices = " | ".join(f'{openings[name]} {rule} "}}"' for name, rule in arguments.items())
    token = lark.token_of(PYTHON_TAG, vocabulary)
    start = "call" if token is None else f"<[{token}]>? call"
    if not free:
        return f"start: {start}\ncall: {choices}"
    text = r"/(?s:.*)/ & ~/\s*(\{|<\|python_tag\|>)(?s:.*)/"
    return f"start: TEXT | {start}\nTEXT: {text}\ncall: {choices}"

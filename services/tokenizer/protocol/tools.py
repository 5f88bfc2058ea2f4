"""Tools in the shapes of OpenAI's chat API, in which every API hands them over."""

from typing import Any, Literal

import msgspec


class Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"


class _Grammar(msgspec.Struct):
    syntax: Literal["lark", "regex"]
    definition: str


class _TextFormat(msgspec.Struct, tag="text"):
    pass


class _GrammarFormat(msgspec.Struct, tag="grammar"):
    grammar: _Grammar


class Custom(msgspec.Struct):
    """A tool whose input is free text. Open models know only functions, so they see one with a string `input`."""

    name: str
    description: str | None = None
    format: _TextFormat | _GrammarFormat | None = None

    @property
    def grammar(self) -> _Grammar | None:
        return self.format.grammar if isinstance(self.format, _GrammarFormat) else None

    def parameters(self, *, enforced: bool) -> dict[str, Any]:
        """The schema for a grammar to enforce, or else the one for the model to read."""
        text: dict[str, Any] = {"type": "string"}
        if (grammar := self.grammar) and enforced:
            text["x-grammar"] = msgspec.to_builtins(grammar)
        elif grammar:
            text["description"] = f"Text in this {grammar.syntax} grammar:\n{grammar.definition}"
        return {
            "type": "object",
            "properties": {"input": text},
            "required": ["input"],
            "additionalProperties": False,
        }


class CustomTool(msgspec.Struct):
    custom: Custom


def as_function(tool: dict[str, Any]) -> dict[str, Any]:
    """A valid tool as chat templates take it."""
    if tool.get("type") != "custom":
        return tool
    custom = msgspec.convert(tool, CustomTool).custom
    parameters = custom.parameters(enforced=False)
    function = {"name": custom.name, "description": custom.description or "", "parameters": parameters}
    return {"type": "function", "function": function}

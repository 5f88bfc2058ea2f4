"""Rewrites a tool for the templates that describe its parameters in their own words, and know only plain schemas."""

import json
from typing import Any

from ..protocol.json_pointer import resolve
from .template_traits import Traits

_GROWTH = 8  # how many times its own size a schema may gain from its references


def fit_tool(tool: dict[str, Any], traits: Traits) -> dict[str, Any]:
    """What a template can write stays as it is."""
    function = dict(tool["function"])
    if not traits.bare_tools:
        function["description"] = function.get("description") or ""
        function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
    takes_all = traits.definitions and traits.any_defaults and traits.optionals and traits.type_lists
    if (schema := function.get("parameters")) and not takes_all:
        function["parameters"] = _Rewriter(schema, traits).rewrite(schema, ())
    return tool | {"function": function}


class _Rewriter:
    def __init__(self, root: dict[str, Any], traits: Traits) -> None:
        self._root, self._traits = root, traits
        self._room = 0 if traits.definitions else _GROWTH * len(str(root))

    def rewrite(self, value: Any, references: tuple[str, ...]) -> Any:
        if isinstance(value, list):
            return [self.rewrite(each, references) for each in value]
        if not isinstance(value, dict):
            return value
        reference = value.get("$ref")
        if isinstance(reference, str) and reference not in references and (target := self._target(reference)):
            others = {key: each for key, each in value.items() if key != "$ref"}
            return self.rewrite(target | others, (*references, reference))
        match value:
            case {"anyOf": [dict(other), {"type": "null"}] | [{"type": "null"}, dict(other)], **rest} if (
                not self._traits.optionals
            ):
                return self.rewrite(other | rest | {"nullable": True}, references)
            case {"type": [_, *_] as types} if not self._traits.type_lists:
                value = value | {"type": next((each for each in types if each != "null"), "null")}
        value = {
            key: each if key in ("$defs", "definitions") else self.rewrite(each, references)
            for key, each in value.items()
        }
        is_choice = isinstance(value.get("enum") or value.get("oneOf"), list)
        if is_choice and not (self._traits.any_defaults or isinstance(value.get("default", ""), str)):
            value["default"] = json.dumps(value["default"], ensure_ascii=False)
        return value

    def _target(self, reference: str) -> dict[str, Any] | None:
        if self._room <= 0:
            return None
        target = resolve(reference, self._root)
        self._room -= len(str(target))
        return target if isinstance(target, dict) else None

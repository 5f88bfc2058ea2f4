"""Gives a value that was written without quotes the type that its schema asks for."""

import json
from typing import Any

from ..protocol.json_pointer import resolve
from .json_notation import checked
from .literal_notations import CONSTANTS, python_as_json

_BY_FIRST_CHARACTER = {
    "{": "object",
    "[": "array",
    '"': "string",
    "t": "boolean",
    "f": "boolean",
    "n": "null",
}


def as_json(text: str, choices: list[dict[str, Any]], *, is_string: bool | None, python: bool) -> str:
    """`is_string` is None unless the model has said. With `python`, `None` is null even where a string would do."""
    types, value = _types_of(choices), None
    if is_string is False or (is_string is None and types and "string" not in types):
        value = checked(text.strip()) or python_as_json(text.strip())
    elif is_string is None and types != {"string"} and text not in _listed(choices):
        value = checked(text.strip()) or (CONSTANTS.get(text) if python else None)
        if value and (_type_of(value) == "string" or (types and _type_of(value) not in types)):
            value = None
    return value or json.dumps(text, ensure_ascii=False)


def choices_of(schemas: list[Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schemas, and all those that they refer to or combine."""
    found: dict[int, dict[str, Any]] = {}
    waiting = schemas[:]
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += members if isinstance(members := schema.get(keyword), list) else []
            if isinstance(reference := schema.get("$ref"), str):
                waiting.append(resolve(reference, root))
    return list(found.values())


def member_of(choices: list[dict[str, Any]], key: str, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The choices for the value of an object's member."""
    listed = [
        each["properties"][key]
        for each in choices
        if isinstance(each.get("properties"), dict) and key in each["properties"]
    ]
    by_pattern = [
        each["patternProperties"] for each in choices if isinstance(each.get("patternProperties"), dict)
    ]
    others = [schema for each in by_pattern for schema in each.values()]
    return choices_of(listed or others + [each.get("additionalProperties") for each in choices], root)


def required_keys(schema: dict[str, Any]) -> set[str]:
    names = schema.get("required")
    return {each for each in names if isinstance(each, str)} if isinstance(names, list) else set()


def _types_of(choices: list[dict[str, Any]]) -> set[str]:
    """Empty if any will do."""
    types = {_type_of(json.dumps(value)) for value in _listed(choices)}
    for schema in choices:
        named = schema.get("type", [])
        types.update(
            each for each in (named if isinstance(named, list) else [named]) if isinstance(each, str)
        )
        if schema.get("nullable") is True:
            types.add("null")
    return types | {"integer"} if "number" in types else types


def _listed(choices: list[dict[str, Any]]) -> list[Any]:
    lists = ([each["const"]] if "const" in each else each.get("enum") for each in choices)
    return [value for values in lists if isinstance(values, list) for value in values]


def _type_of(value: str) -> str:
    return _BY_FIRST_CHARACTER.get(value[0]) or ("integer" if value.lstrip("-").isdigit() else "number")

"""Gives a value that was written without quotes the type that its schema asks for."""

import json
from typing import Any

from ..protocol.tools import resolve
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


def as_json(text: str, types: set[str], *, python: bool) -> str:
    """`types` is empty if any will do. With `python`, `None` and `True` are constants even where a string would do."""
    if types != {"string"}:
        is_text = "string" in types or not types
        value = checked(text.strip()) or (CONSTANTS.get(text) if python else None)
        if value is None and not is_text:
            value = python_as_json(text.strip())
        kind = value and _BY_FIRST_CHARACTER.get(value[0], "number")
        if value and (not is_text or (kind != "string" and (kind in types or not types))):
            return value
    return json.dumps(text, ensure_ascii=False)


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
    listed = [each["properties"][key] for each in choices if key in keys_of([each])]
    return choices_of(listed or [each.get("additionalProperties") for each in choices], root)


def keys_of(choices: list[dict[str, Any]]) -> set[str]:
    return {key for each in choices if isinstance(each.get("properties"), dict) for key in each["properties"]}


def types_of(choices: list[dict[str, Any]]) -> set[str]:
    """JSON's types, so an integer is a number."""
    types: set[str] = set()
    for schema in choices:
        named = schema.get("type", [])
        types.update(
            each for each in (named if isinstance(named, list) else [named]) if isinstance(each, str)
        )
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        for value in values if isinstance(values, list) else ():
            types.add(_BY_FIRST_CHARACTER.get(json.dumps(value)[0], "number"))
        if schema.get("nullable") is True:
            types.add("null")
    return {"number" if each == "integer" else each for each in types}

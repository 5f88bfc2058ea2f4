"""Checks a caller's JSON schema, of any draft, and simplifies it to the form that logic.py describes.

A keyword that cannot be enforced is dropped, which only ever allows more. For a strict schema it is an error.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import unquote, urldefrag, urljoin

import msgspec

from ..protocol import json_pointer
from . import formats, patterns, text_grammars
from .expressions import Terminals, Unenforceable
from .logic import NUMBERS, TYPES, Contains, Document, Schema
from .numbers import BOUNDS
from .rules import Rules

UNIQUE_VALUES = 64  # llguidance gives a rule that many bits to remember them
_Count = Annotated[int, msgspec.Meta(ge=0)]
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_SINGLE = (
    *("additionalProperties", "propertyNames", "additionalItems", "contains", "not", "if", "then", "else"),
    *("unevaluatedProperties", "unevaluatedItems"),
)
# What each keyword's value must be. Any other keyword is an annotation.
_SHAPES: dict[str, Any] = {
    **dict.fromkeys((*_COUNTS, "minContains", "maxContains"), _Count),
    **dict.fromkeys(_SINGLE, Schema),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), list[Schema]),
    **dict.fromkeys(("properties", "patternProperties", "dependentSchemas"), dict[str, Schema]),
    **dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef", "pattern", "format", "contentEncoding"), str),
    **dict.fromkeys(("minimum", "maximum", "multipleOf"), int | float),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), int | float | bool),
    "type": str | list[str],
    "enum": list,
    "items": Schema | list[Schema],
    "uniqueItems": bool,
    "required": list[str] | bool,
    "dependentRequired": dict[str, list[str]],
    "dependencies": dict[str, Schema | list[str]],
    "x-grammar": text_grammars.Source,
}
_DEPENDENT = ("dependentRequired", "dependentSchemas", "dependencies")
_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies"}
_DATA = ("const", "enum", "default", "examples")


def simplify(schema: Schema, strict: bool) -> Document:
    """Raises ValueError with a keyword and its path."""
    return _Reader(schema, strict).read()


class _Reader:
    def __init__(self, root: Schema, strict: bool) -> None:
        self._root, self._strict = root, strict
        self._document = Document({"$ref": "#"}, {}, self._give_up)
        self._targets: dict[str, Any] = {"#": root}  # of references, by path
        self._deferred: list[Callable[[], None]] = []
        self._paths: dict[str, str] = {"": "#"}  # of each $id and $anchor
        self._bases: dict[str, str] = {"#": ""}  # the $id at each path that has one
        self._index(root, "#", "")

    def read(self) -> Document:
        definitions = self._document.definitions
        while waiting := [path for path in self._targets if path not in definitions]:
            for path in waiting:
                definitions[path] = self._schema(self._targets[path], path)
        for task in self._deferred:
            task()
        return self._document

    def _give_up(self, keyword: str, path: str) -> None:
        if self._strict:
            raise ValueError(f"{keyword} at {path} cannot be enforced, which a strict schema requires")

    def _dropped(self, keyword: str, path: str) -> Schema:
        self._give_up(keyword, path)
        return {"unknown": True}

    def _later(self, keyword: str, path: str, rewrite: Callable[[], Schema]) -> Schema:
        """A schema that is worked out when all references can be followed."""
        place: dict[str, Any] = {"allOf": [{"unknown": True}]}

        def task() -> None:
            try:
                place["allOf"] = [rewrite()]
            except Unenforceable:
                self._give_up(keyword, path)

        self._deferred.append(task)
        return place if keyword == "oneOf" else {"allOf": [place], "origin": (keyword, path)}

    def _schema(self, given: Any, path: str) -> Schema:
        if isinstance(given, bool):
            return given
        schema = _checked(given, path)

        def inner(keyword: str) -> Any:
            return self._inner(schema.get(keyword, True), f"{path}/{keyword}", keyword)

        own = (
            self._scalars(schema, path) + self._array(schema, path, inner) + self._object(schema, path, inner)
        )
        factors: list[Schema] = []
        for keyword in schema:  # in their order, which becomes that of the properties
            if keyword == "properties":
                factors, own = factors + own, []
            elif keyword == "$ref":
                factors.append(self._reference(schema[keyword], path))
            elif keyword == "allOf":
                factors += inner(keyword)
            elif keyword == "anyOf":
                factors.append({"anyOf": inner(keyword), "origin": (keyword, path)})
            elif keyword == "oneOf":
                factors.append(self._one_of(inner(keyword), given.get("discriminator"), path))
            elif keyword in ("$dynamicRef", "$recursiveRef"):
                factors.append(self._dropped(keyword, path))
        factors += own + self._conditions(schema, path, inner)
        if schema.get("unevaluatedProperties", True) is not True:
            factors.append(self._unevaluated(list(factors), inner("unevaluatedProperties"), path))
        if not factors:
            return True
        result = factors[0] if len(factors) == 1 else {"allOf": factors}
        if given.get("nullable") is True:
            return {"anyOf": [result, {"type": ["null"]}], "origin": ("nullable", path)}
        return result

    def _inner(self, value: Any, path: str, keyword: str) -> Any:
        """The schema or schemas under a keyword."""
        if isinstance(value, list):
            return [self._schema(each, f"{path}/{at}") for at, each in enumerate(value)]
        if keyword in ("properties", "patternProperties"):
            return {name: self._schema(each, _step(path, name)) for name, each in value.items()}
        return self._schema(value, path)

    def _scalars(self, schema: dict[str, Any], path: str) -> list[Schema]:
        part = {
            keyword: schema[keyword] for keyword in (*BOUNDS, "multipleOf", *_COUNTS) if keyword in schema
        }
        for bound, exclusive in (BOUNDS[:2], BOUNDS[2:]):  # in draft 4, a flag makes a bound exclusive
            if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and bound in part:
                part[exclusive] = part.pop(bound)
        if part.keys() & {"multipleOf", "minProperties", "maxProperties"}:
            part["at"] = path
        if "type" in schema:
            part["type"] = _types(schema["type"], path)
        if "enum" in schema:
            part["enum"] = schema["enum"]
        parts: list[Schema] = [part] if part else []
        if "const" in schema:
            parts.append({"enum": [schema["const"]]})
        if "pattern" in schema:
            is_usable = _is_enforceable(schema["pattern"], "pattern", path)
            parts.append({"pattern": schema["pattern"]} if is_usable else self._dropped("pattern", path))
        for keyword in ("format", "contentEncoding"):
            if keyword in schema and "string" in part.get("type", TYPES):
                meaning = formats.meaning(schema[keyword], _patterns_of(schema))
                parts.append(
                    self._dropped(f"{keyword} {schema[keyword]!r}", path) if meaning is None else meaning
                )
        if "x-grammar" in schema:
            parts.append({"x-grammar": text_grammars.parse(schema["x-grammar"]), "at": path})
        return parts

    def _array(self, schema: dict[str, Any], path: str, inner: Callable[[str], Any]) -> list[Schema]:
        is_old = isinstance(schema.get("items"), list)
        first, rest = ("items", "additionalItems") if is_old else ("prefixItems", "items")
        parts: list[Schema] = []
        if rest not in schema and schema.get("unevaluatedItems", True) is not True:
            if schema.keys() & {*_IN_PLACE, "contains"}:
                parts.append(self._dropped("unevaluatedItems", path))
            else:
                rest = "unevaluatedItems"
        part = {"prefixItems": inner(first)} if first in schema else {}
        if (items := inner(rest)) is not True:
            part |= {"items": items, "at": path}
        if "contains" in schema:
            matching, least, most = inner("contains"), schema.get("minContains", 1), schema.get("maxContains")

            def contains() -> Schema:
                other = most is None or self._document.negation(matching, ("contains", path))
                return {"contains": Contains(matching, other, least, most), "at": path}

            parts.append(self._later("contains", path, contains))

        def unique() -> Schema:
            values = self._document.values(items)
            if values is None or len(values) > UNIQUE_VALUES or first in schema:
                raise Unenforceable
            return {"uniqueItems": values, "at": path}

        if schema.get("uniqueItems") and schema.get("maxItems", 2) > 1:
            parts.append(self._later("uniqueItems", path, unique))
        return [part, *parts] if part else parts

    def _object(self, schema: dict[str, Any], path: str, inner: Callable[[str], Any]) -> list[Schema]:
        keywords = ("properties", "patternProperties", "additionalProperties", "propertyNames")
        part = {keyword: inner(keyword) for keyword in keywords if keyword in schema}
        parts: list[Schema] = []
        if isinstance(schema.get("required"), list):
            part["required"] = schema["required"]
        elif schema.get("required"):  # draft 3 marks the property itself
            parts.append(self._dropped("required", path))
        for pattern in list(part.get("patternProperties", ())):
            if not _is_enforceable(pattern, "patternProperties", path):
                parts.append(self._dropped("patternProperties", path))
                del part["patternProperties"][pattern]
                part.pop("additionalProperties", None)  # there is no telling which properties it is for
        return [part, *parts] if part else parts

    def _one_of(self, choices: list[Schema], discriminator: Any, path: str) -> Schema:
        match discriminator:
            case {"propertyName": str(name)}:  # a parser needs it, even where it has a default
                choices = [{"allOf": [choice, {"required": [name]}]} for choice in choices]
        return self._later("oneOf", path, lambda: self._document.exactly_one(choices, ("oneOf", path)))

    def _conditions(self, schema: dict[str, Any], path: str, inner: Callable[[str], Any]) -> list[Schema]:
        negation, found = self._document.negation, []
        if "not" in schema:
            excluded = inner("not")
            found.append(self._later("not", path, lambda: negation(excluded, ("not", path))))
        if "if" in schema and schema.keys() & {"then", "else"}:
            test, then, otherwise = inner("if"), inner("then"), inner("else")

            def branches() -> Schema:
                return {
                    "anyOf": [{"allOf": [test, then]}, {"allOf": [negation(test, ("if", path)), otherwise]}]
                }

            found.append(self._later("if", path, branches))
        for keyword in _DEPENDENT:
            for name, needs in schema.get(keyword, {}).items():
                needs = {"required": needs} if isinstance(needs, list) else needs
                needs = self._schema(needs, _step(f"{path}/{keyword}", name))
                present = {"allOf": [{"type": ["object"], "required": [name]}, needs]}
                choice = {"anyOf": [{"properties": {name: False}}, present]}
                found.append({"allOf": [choice], "origin": (keyword, path)})
        return found

    def _unevaluated(self, others: list[Schema], rest: Schema, path: str) -> Schema:
        def rewrite() -> Schema:
            ways = self._document.alternatives(others, quietly=True)
            if len(ways) != 1 or any("unknown" in part for part in ways[0]):
                raise Unenforceable  # what counts as evaluated depends on the value
            if any("additionalProperties" in part for part in ways[0]):
                return True
            return {"additionalProperties": rest} | {
                keyword: {name: True for part in ways[0] for name in part.get(keyword, ())}
                for keyword in ("properties", "patternProperties")
            }

        return self._later("unevaluatedProperties", path, rewrite)

    def _index(self, value: Any, path: str, base: str) -> None:
        """Notes where the names are that references may use."""
        if isinstance(value, list):
            value = dict(enumerate(value))
        if not isinstance(value, dict):
            return
        if isinstance(name := value.get("$id"), str):
            self._paths.setdefault(_joined(base, name).removesuffix("#"), path)
            if not name.startswith("#"):
                self._bases[path] = base = urldefrag(_joined(base, name)).url
        if isinstance(name := value.get("$anchor"), str):
            self._paths[f"{base}#{name}"] = path
        for key, each in value.items():
            if isinstance(each, dict | list) and key not in _DATA:
                self._index(each, _step(path, str(key)), base)

    def _reference(self, reference: str, path: str) -> Schema:
        base = self._bases[max((each for each in self._bases if f"{path}/".startswith(f"{each}/")), key=len)]
        document, _, fragment = _joined(base, reference).partition("#")
        if document not in self._paths:  # nothing is ever fetched
            return self._dropped("$ref", path)
        try:
            if fragment[:1] in ("", "/"):
                goal = self._paths[document] + unquote(fragment)
            else:
                goal = self._paths[f"{document}#{fragment}"]
            self._targets[goal] = json_pointer.follow(self._root, goal)
        except json_pointer.NOWHERE:
            raise ValueError(f"$ref at {path} leads nowhere: {reference!r}") from None
        return {"$ref": goal}


def _checked(schema: Any, path: str) -> dict[str, Any]:
    """The keywords that constrain. Some generators write null for one that is not set."""
    if not isinstance(schema, dict):
        raise ValueError(f"{path} must be a schema, which is an object or a boolean")
    checked = {"const": schema["const"]} if "const" in schema else {}
    for keyword, value in schema.items():
        if keyword in _SHAPES and value is not None:
            if _SHAPES[keyword] is _Count and isinstance(value, float) and value.is_integer():
                value = int(value)
            try:
                checked[keyword] = msgspec.convert(value, _SHAPES[keyword])
            except msgspec.ValidationError as error:
                raise ValueError(f"{keyword} at {path} is not valid: {error}") from None
            if (isinstance(value, float) and not math.isfinite(value)) or (
                keyword == "multipleOf" and value <= 0
            ):
                raise ValueError(f"{keyword} at {path} cannot be {value}")
    return checked


def _types(named: str | list[str], path: str) -> list[str]:
    types = []
    for name in [named] if isinstance(named, str) else named:
        if name == "fraction" or name not in (*TYPES, "number"):
            raise ValueError(f"type at {path} is not one of JSON's: {name!r}")
        types += NUMBERS if name == "number" else [name]
    return types


def _patterns_of(schema: dict[str, Any]) -> list[str]:
    found = (each.get("pattern") for each in (schema, *schema.get("allOf", ())) if isinstance(each, dict))
    return [pattern for pattern in found if isinstance(pattern, str)]


def _is_enforceable(pattern: str, keyword: str, path: str) -> bool:
    try:
        Terminals(Rules(), lambda *_: ".").search(patterns.parse(pattern))
    except Unenforceable:
        return False
    except ValueError as error:
        raise ValueError(f"{keyword} at {path} is not a valid regex: {error}") from None
    return True


def _joined(base: str, reference: str) -> str:
    return base + reference if reference.startswith("#") else urljoin(base, reference)


def _step(path: str, name: str) -> str:
    return f"{path}/{name.replace('~', '~0').replace('/', '~1')}"

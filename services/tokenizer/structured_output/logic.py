"""Reasons about simplified schemas: their alternatives, their negations, and whether two can both hold.

A simplified schema is a boolean, or has just one of `$ref`, `allOf` and `anyOf`, or is a *part*. A part has plain
keywords in their newest form, and these of our own:

- `type` is a list, in which "fraction" stands for the numbers that are not integers.
- `notEnum` lists strings and `notPattern` is a pattern, which a string must not match.
- `contains` is a `Contains`, and `uniqueItems` lists all values that an item may have.
- `unknown` marks the place of a keyword that was dropped. It allows everything, and has no negation.
- `at` is the path in the caller's schema, for errors.

An `anyOf` has an `origin`, to blame if it has too many combinations. An `allOf` has one if it stands for a condition.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import numbers
from .expressions import Unenforceable

Schema = dict[str, Any] | bool
Parts = list[dict[str, Any]]  # all must hold
Origin = tuple[str, str]  # a keyword, and the path of its schema

TYPES = ("null", "boolean", "integer", "fraction", "string", "array", "object")
NUMBERS = ["integer", "fraction"]
ALTERNATIVES = 128  # that combining choices may give
_NEGATION_DEPTH = 24
_OPPOSITES = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}


class Contains(NamedTuple):
    matching: Schema
    other: Schema  # for the items that are not counted
    least: int
    most: int | None


@dataclass
class Document:
    """A simplified schema. `give_up` is told of each keyword that is not enforced, and may raise."""

    root: Schema
    definitions: dict[str, Schema]
    give_up: Callable[[str, str], None]

    def alternatives(self, schemas: list[Schema], *, quietly: bool = False, depth: int = 2) -> list[Parts]:
        """The ways to satisfy all the schemas, without those that plainly contradict themselves."""
        return self._alternatives(schemas, None, (), (lambda *_: None) if quietly else self.give_up, depth)

    def _alternatives(
        self,
        schemas: list[Schema],
        origin: Origin | None,
        references: tuple[str, ...],
        give_up: Callable[[str, str], None],
        depth: int,
    ) -> list[Parts]:
        found: list[Parts] = [[]]
        factors = [factor for schema in schemas for factor in self._factors(schema, origin, references)]
        # Conditions come last. So they do not set the order of properties, and are the first to be given up.
        for schema, source, seen in sorted(factors, key=lambda factor: factor[1] is not None):
            if not isinstance(schema, dict):
                return []
            if "anyOf" not in schema:
                found = [parts if schema in parts else [*parts, schema] for parts in found]
                continue
            choices = [
                parts
                for each in schema["anyOf"]
                for parts in self._alternatives([each], source, seen, give_up, 0)
            ]
            combined = [
                both for parts in found for more in choices if self.may_hold(both := parts + more, depth)
            ]
            if len(combined) > max(ALTERNATIVES, len(found), 0 if source else len(choices)):
                give_up(*(source or schema["origin"]))
            else:
                found = combined
        return [parts for parts in found if self.may_hold(parts, depth)]

    def _factors(
        self, schema: Schema, origin: Origin | None, references: tuple[str, ...]
    ) -> Iterable[tuple[Schema, Origin | None, tuple[str, ...]]]:
        if schema is False:
            yield False, None, references
        elif schema is True:
            return
        elif "$ref" in schema:
            name = schema["$ref"]
            if name in references:
                yield False, None, references  # it is defined by nothing but itself
            else:
                yield from self._factors(self.definitions[name], origin, (*references, name))
        elif "allOf" in schema:
            for each in schema["allOf"]:
                yield from self._factors(each, schema.get("origin", origin), references)
        else:
            yield schema, origin, references

    def may_hold(self, parts: Parts, depth: int = 2) -> bool:
        """False only if no value satisfies all the parts. It looks `depth` levels into required properties."""
        types = types_of(parts)
        if (values := values_of(parts)) is not None:
            types &= {type_of(value) for value in values}
        if types != {"object"} or not depth or len(parts) < 2:
            return bool(types)
        for name in {name for part in parts for name in part.get("required", ())}:
            schemas: list[Schema] = [
                schema for part in parts if (schema := _surely_of(part, name)) is not True
            ]
            if False in schemas or (
                schemas[1:] and not self.alternatives(schemas, quietly=True, depth=depth - 1)
            ):
                return False
        return True

    def values(self, schema: Schema) -> list[Any] | None:
        """A list with every value of the schema in it, if the schema names them."""
        found: dict[tuple[str, Any], Any] = {}
        for parts in self.alternatives([schema], quietly=True):
            values = values_of(parts)
            if values is None and not types_of(parts) <= {"null", "boolean"}:
                return None
            found |= {identity(value): value for value in values or (None, True, False)}
        return list(found.values())

    def exactly_one(self, choices: list[Schema], origin: Origin) -> Schema:
        """`oneOf`. A choice has to negate only the others that it overlaps."""
        listed = [self.values(choice) for choice in choices]
        named = [identity(value) for values in listed for value in values or ()]
        if None not in listed and len(set(named)) == len(named):
            return {"anyOf": choices, "origin": origin}
        ways = [self.alternatives([choice], quietly=True) for choice in choices]
        exclusive: list[Schema] = []
        for at, choice in enumerate(choices):
            others: list[Schema] = []
            for place, other in enumerate(choices):
                if place != at and any(self.may_hold(a + b) for a in ways[at] for b in ways[place]):
                    try:
                        others.append(self.negation(other, origin))
                    except Unenforceable:
                        self.give_up(*origin)
                        others.append({"unknown": True})
            exclusive.append({"allOf": [choice, {"allOf": others, "origin": origin}]})
        return {"anyOf": exclusive, "origin": origin}

    def negation(self, schema: Schema, origin: Origin, depth: int = 0) -> Schema:
        if isinstance(schema, bool):
            return not schema
        if depth > _NEGATION_DEPTH:  # it refers to itself
            raise Unenforceable
        if "$ref" in schema:
            return self.negation(self.definitions[schema["$ref"]], origin, depth + 1)
        for keyword, opposite in (("allOf", "anyOf"), ("anyOf", "allOf")):
            if keyword in schema:
                return {
                    opposite: [self.negation(each, origin, depth + 1) for each in schema[keyword]],
                    "origin": origin,
                }
        return {
            "anyOf": [
                each for keyword in schema for each in self._breaches(schema, keyword, origin, depth + 1)
            ],
            "origin": origin,
        }

    def _breaches(self, part: dict[str, Any], keyword: str, origin: Origin, depth: int) -> list[Schema]:
        """The ways in which a value can break one keyword."""
        value = part[keyword]
        text, array, members = {"type": ["string"]}, {"type": ["array"]}, {"type": ["object"]}
        if kind := _COUNTED.get(counted := keyword[3:]):
            own = {"type": [kind], "at": part.get("at")}
            if keyword.startswith("max"):
                return [own | {f"min{counted}": value + 1}]
            return [own | {f"max{counted}": value - 1}] if value else []
        match keyword:
            case _ if keyword == "at" or (value is True and keyword != "unknown"):
                return []
            case "type":
                return [{"type": [each for each in TYPES if each not in value]}]
            case "enum":
                return _all_but(value)
            case "notEnum":
                return [{"enum": value}]
            case "pattern" | "notPattern":
                return [text | {"pattern" if keyword == "notPattern" else "notPattern": value}]
            case _ if keyword in _OPPOSITES:
                return [{"type": NUMBERS, _OPPOSITES[keyword]: value}]
            case "required":
                return [members | {"properties": {name: False}} for name in value]
            case "properties":
                return [
                    members | {"required": [name], "properties": {name: self.negation(each, origin, depth)}}
                    for name, each in value.items()
                ]
            case "prefixItems":
                return [
                    array
                    | {"minItems": at + 1, "prefixItems": [*[True] * at, self.negation(each, origin, depth)]}
                    for at, each in enumerate(value)
                ]
            case "items" if value is False:
                return [array | {"minItems": len(part.get("prefixItems", ())) + 1}]
            case "items" if "prefixItems" not in part:
                return [
                    array
                    | {
                        "contains": Contains(self.negation(value, origin, depth), True, 1, None),
                        "at": part["at"],
                    }
                ]
            case "contains" if (value.least, value.most) == (1, None):
                return [array | {"items": self.negation(value.matching, origin, depth), "at": part["at"]}]
        raise Unenforceable


def types_of(parts: Parts) -> set[str]:
    return set(TYPES).intersection(*(part["type"] for part in parts if "type" in part))


def values_of(parts: Parts) -> list[Any] | None:
    """The values that are in every enum, or None if there is no enum."""
    enums = [part["enum"] for part in parts if "enum" in part]
    if not enums:
        return None
    values = enums[0]
    for other in enums[1:]:
        allowed = set(map(identity, other))
        values = [value for value in values if identity(value) in allowed]
    excluded = {text for part in parts for text in part.get("notEnum", ())}
    values = [value for value in values if not (isinstance(value, str) and value in excluded)]
    if any(bound in part for part in parts for bound in numbers.BOUNDS):
        holds = numbers.Range.of(parts).holds
        values = [value for value in values if type_of(value) not in NUMBERS or holds(numbers.exact(value))]
    return values


def type_of(value: Any) -> str:
    if type(value) is float:
        return "integer" if value.is_integer() else "fraction"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def identity(value: Any) -> tuple[str, Any]:
    """Equal for values that are equal to JSON Schema. To Python, True is 1."""
    return type_of(value), json.dumps(value, sort_keys=True) if isinstance(value, dict | list) else value


def _surely_of(part: dict[str, Any], name: str) -> Schema:
    otherwise = True if "patternProperties" in part else part.get("additionalProperties", True)
    return part.get("properties", {}).get(name, otherwise)


def _all_but(values: list[Any]) -> list[Schema]:
    if any(isinstance(value, dict | list) for value in values):
        raise Unenforceable
    points = sorted(value for value in values if type_of(value) in NUMBERS)
    lows = [{}, *({"exclusiveMinimum": number} for number in points)]
    highs = [*({"exclusiveMaximum": number} for number in points), {}]
    return [
        {
            "type": ["string", "array", "object"],
            "notEnum": [each for each in values if isinstance(each, str)],
        },
        {"enum": [each for each in (None, True, False) if not any(each is value for value in values)]},
        *({"type": NUMBERS} | low | high for low, high in zip(lows, highs, strict=True)),
    ]

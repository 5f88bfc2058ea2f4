"""Writes a JSON schema as a Lark grammar whose strings may use every escape of RFC 8259.

llguidance's own compiler has no `\\/`, and no `\\u00fc` in a pattern, an enum or a property's name. Its mask would
bend such an escape into another character. It has accepted each schema that comes here, and still does numbers.
"""

import json
from collections.abc import Iterable
from itertools import groupby, takewhile
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from . import characters, patterns
from .formats import with_exact_formats
from .patterns import Untranslatable

Schema = dict[str, Any] | bool
Parts = list[dict[str, Any]]  # schemas that must all hold, and that have no $ref, allOf, anyOf or oneOf

_TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_NUMBER = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING = ("minLength", "maxLength", "pattern")
_ARRAY = ("items", "prefixItems", "additionalItems", "minItems", "maxItems")
_OBJECT = ("properties", "required", "additionalProperties")
_LEFT_TO_LLGUIDANCE = ("patternProperties", "minProperties", "maxProperties")
_OWN = frozenset({"type", *_NUMBER, *_STRING, *_ARRAY, *_OBJECT, *_LEFT_TO_LLGUIDANCE})
_DEEPEST = 40  # rules within each other; llguidance's Lark compiler takes much stack for each
_INTEGER = "-?(?:0|[1-9][0-9]*)"
_QUOTE = r'"\""'


def to_lark(schema: dict[str, Any], whitespace: str) -> str:
    """`whitespace` is the regex for what may stand between two of JSON's tokens."""
    schema = with_exact_formats(schema)
    options = {"x-guidance": {"whitespace_pattern": whitespace, "json_allow_general_unicode_escapes": True}}
    try:
        rules = _Writer(schema, options).grammar()
    except Untranslatable:
        return f"start: %json {json.dumps(schema | options)}"
    return "\n".join(['%llguidance {"ignore_once": true}', f"%ignore /{whitespace}/", *rules])


class _Writer:
    """Each method gives the Lark for some values, or "" if there is no such value."""

    def __init__(self, root: dict[str, Any], options: dict[str, Any]) -> None:
        self._root, self._options = root, options
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._sets: dict[tuple[characters.Characters, bool], str] = {}
        self._values: dict[str, str] = {}
        self._unfinished: dict[str, bool] = {}  # whether it has been referred to from within

    def grammar(self) -> list[str]:
        if not (start := self._value([self._root])):
            raise Untranslatable
        return [f"start: {start}", *self._lines]

    def _define(self, prefix: str, body: str) -> str:
        """In Lark, a rule's name is in lower case and a terminal's in upper case."""
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = f"{prefix}{len(self._names)}"
            self._lines.append(f"{name}: {body}")
        return self._names[prefix, body]

    def _value(self, schemas: list[Schema]) -> str:
        """What all the schemas allow."""
        schemas = [schema for schema in schemas if schema is not True]
        key = json.dumps(schemas)
        if key in self._unfinished:
            self._unfinished[key] = True
        elif key not in self._values:
            if len(self._unfinished) > _DEEPEST:
                raise Untranslatable
            self._values[key], self._unfinished[key] = f"value{len(self._values)}", False
            body = self._expand(schemas)
            if self._unfinished.pop(key) and not body:
                raise Untranslatable
            if body:
                self._lines.append(f"{self._values[key]}: {body}")
            else:
                self._values[key] = ""
        return self._values[key]

    def _expand(self, schemas: list[Schema]) -> str:
        flat = [part for schema in schemas for part in self._flatten(schema, ())]
        if False in flat:
            return ""
        parts = list({json.dumps(part): part for part in flat if isinstance(part, dict)}.values())
        for at, part in enumerate(parts):
            if "anyOf" in part:
                return _either(self._value([*parts[:at], each, *parts[at + 1 :]]) for each in part["anyOf"])
        if any(keyword in part for part in parts for keyword in _LEFT_TO_LLGUIDANCE):
            raise Untranslatable
        types = _TYPES.intersection(*(_types(part["type"]) for part in parts if "type" in part))
        if enums := [part["enum"] for part in parts if "enum" in part]:
            return self._enumerated(enums, [part for part in parts if "enum" not in part], types)
        return _either(
            [
                '"null"' if "null" in types else "",
                '"true" | "false"' if "boolean" in types else "",
                self._number(parts, types, []),
                self._string(parts, []) if "string" in types else "",
                self._array(parts) if "array" in types else "",
                self._object(parts) if "object" in types else "",
            ]
        )

    def _flatten(self, schema: Schema, references: tuple[str, ...]) -> list[Schema]:
        """Schemas that together say the same. A choice or an enum has one to itself, and the order is kept."""
        if isinstance(schema, bool):
            return [schema]
        if schema is not self._root and "$id" in schema:
            raise Untranslatable  # it moves the base of references
        own = {keyword: value for keyword, value in schema.items() if keyword in _OWN}
        flat: list[Schema] = []
        for keyword, value in schema.items():
            if keyword == "$ref":
                if value in references or len(references) > _DEEPEST:
                    raise Untranslatable
                flat += self._flatten(self._resolve(value), (*references, value))
            elif keyword == "allOf":
                flat += [part for each in value for part in self._flatten(each, references)]
            elif keyword in ("anyOf", "oneOf"):
                # llguidance accepts oneOf only if its choices exclude each other.
                flat.append({"anyOf": value})
            elif keyword in ("enum", "const"):
                flat.append({"enum": value if keyword == "enum" else [value]})
            elif own and keyword == ("properties" if "properties" in own else next(iter(own))):
                flat.append(own)
        return flat

    def _resolve(self, reference: str) -> Schema:
        first, *steps = unquote(reference).split("/")
        if first != "#":
            raise Untranslatable
        target: Any = self._root
        for step in steps:
            target = target[
                int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")
            ]
        return target

    def _enumerated(self, enums: list[list[Any]], parts: Parts, types: frozenset[str]) -> str:
        values = [value for value in enums[0] if not isinstance(value, dict | list)]
        for other in enums[1:]:  # to Python, True is 1
            scalars = {(isinstance(each, bool), each) for each in other if not isinstance(each, dict | list)}
            values = [value for value in values if (isinstance(value, bool), value) in scalars]
        numbers = [value for value in values if type(value) in (int, float)]
        texts = [value for value in values if isinstance(value, str)]
        choices = [self._number(parts, types, numbers) if numbers else ""]
        choices.append(self._string(parts, texts) if texts and "string" in types else "")
        for value in values:
            if (value is None and "null" in types) or (isinstance(value, bool) and "boolean" in types):
                choices.append(f'"{json.dumps(value)}"')
        for value in enums[0]:
            if isinstance(value, dict | list):
                choices.append(
                    self._value([_exactly(value), *parts, *({"enum": other} for other in enums[1:])])
                )
        return _either(choices)

    def _number(self, parts: Parts, types: frozenset[str], among: list[float]) -> str:
        if "integer" not in types:
            return ""
        bounds = _only(parts, _NUMBER) + ([{"enum": among}] if among else [])
        if bounds:
            return self._by_llguidance(
                {"type": "number" if "number" in types else "integer", "allOf": bounds}
            )
        fraction = r"(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?" if "number" in types else ""
        return self._define("NUMBER", f"/{_INTEGER}{fraction}/")

    def _string(self, parts: Parts, among: list[str]) -> str:
        bounds = _only(parts, _STRING) + ([{"enum": among}] if among else [])
        schema = {"type": "string", "allOf": bounds}
        if _only(parts, _STRING) and not _is_satisfiable(schema):
            return ""
        try:
            terms = [patterns.search(part["pattern"], self._character) for part in parts if "pattern" in part]
        except Untranslatable:
            return self._by_llguidance(schema)
        terms += [self._texts(sorted(set(among)), 0)] if among else []
        least, most = _bounds(parts, "minLength", "maxLength")
        if least or most is not None or not terms:
            terms.append(_times(self._character(characters.ANY), least, most) or '""')
        return self._define("STRING", f"{_QUOTE} ({' & '.join(terms)}) {_QUOTE}")

    def _character(self, among: characters.Characters, every: bool = False) -> str:
        if (among, every) not in self._sets:
            if not (regex := characters.spellings(among, every=every)):
                raise Untranslatable
            self._sets[among, every] = self._define("C", f"/{regex}/")
        return self._sets[among, every]

    def _texts(self, texts: list[str], depth: int, every: bool = False) -> str:
        """Any of some sorted texts. They are written as a trie, so that a mask need not try each."""
        if depth > _DEEPEST:
            raise Untranslatable
        shared = [
            ord(first)
            for first, _ in takewhile(lambda pair: pair[0] == pair[1], zip(texts[0], texts[-1], strict=False))
        ]
        terms = [self._character(((each, each),), every) for each in shared]
        if len(texts) > 1:
            groups = groupby((text[len(shared) :] for text in texts), key=lambda text: text[:1])
            terms.append(
                self._define("T", _either(self._texts(list(group), depth + 1, every) for _, group in groups))
            )
        return " ".join(terms) or '""'

    def _array(self, parts: Parts) -> str:
        shapes = [_items(part) for part in parts]
        least, most = _bounds(parts, "minItems", "maxItems")
        items, count = [], max((len(first) for first, _ in shapes), default=0)
        for at in range(count + 1):  # the last stands for all further ones
            item = self._value([first[at] if at < len(first) else rest for first, rest in shapes])
            if not item or at == most:
                most = at if most is None else min(at, most)
                break
            items.append(item)
        if most is not None and least > most:
            return ""
        if len(items) > _DEEPEST:
            raise Untranslatable
        body = ""
        if len(items) > count:
            body = _times(f'("," {items[-1]})', max(least - count - 1, 0), most and most - count - 1)
        for at, item in reversed(list(enumerate(items))):
            body = self._define("items", ('"," ' if at else "") + f"{item} {body}") + "?" * (at >= least)
        return f'"[" {body} "]"'

    def _object(self, parts: Parts) -> str:
        required = dict.fromkeys(name for part in parts for name in part.get("required", ()))
        names = dict.fromkeys(name for part in parts for name in part.get("properties", ())) | required
        members = []
        for name in names:
            value = self._value(
                [
                    part.get("properties", {}).get(name, part.get("additionalProperties", True))
                    for part in parts
                ]
            )
            if value:
                members.append((f'{self._string([], [name])} ":" {value}', name in required))
            elif name in required:
                return ""
        if value := self._value([part.get("additionalProperties", True) for part in parts]):
            key = self._string([], [])
            if names:
                taken = self._texts(sorted(names), 0, every=True)
                key = self._define("KEY", f"{key} & ~({_QUOTE} {taken} {_QUOTE})")
            members.append((f'{key} ":" {value} ("," {key} ":" {value})*', False))
        return f'"{{" {self._in_order(members)} "}}"'

    def _in_order(self, members: list[tuple[str, bool]]) -> str:
        """With commas between them. Any member up to the first required one may come first."""
        first = next((at for at, (_, required) in enumerate(members) if required), None)
        count = len(members) if first is None else first + 1
        rest = " ".join(f'("," {member}){"" if required else "?"}' for member, required in members[count:])
        choices = []
        for member, required in reversed(members[:count]):
            rest = rest and self._define("members", rest)
            choices.append(f"{member} {rest}")
            rest = f'("," {member}){"" if required else "?"} {rest}'
        return f"({_either(choices)}){'?' if first is None else ''}" if choices else ""

    def _by_llguidance(self, schema: dict[str, Any]) -> str:
        return (
            self._define("json", f"%json {json.dumps(schema | self._options)}")
            if _is_satisfiable(schema)
            else ""
        )


def _is_satisfiable(schema: dict[str, Any]) -> bool:
    problem = LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))
    return "Unsatisfiable schema" not in problem


def _either(choices: Iterable[str]) -> str:
    return " | ".join(dict.fromkeys(filter(None, choices)))


def _times(term: str, least: int, most: int | None) -> str:
    return "" if most == 0 else f"{term}{{{least},{'' if most is None else most}}}"


def _types(named: str | list[str]) -> set[str]:
    types = {named} if isinstance(named, str) else set(named)
    return types | {"integer"} if "number" in types else types


def _only(parts: Parts, keywords: tuple[str, ...]) -> Parts:
    return [
        own for part in parts if (own := {keyword: part[keyword] for keyword in keywords if keyword in part})
    ]


def _bounds(parts: Parts, lower: str, upper: str) -> tuple[int, int | None]:
    least = max((int(part[lower]) for part in parts if lower in part), default=0)
    return least, min((int(part[upper]) for part in parts if upper in part), default=None)


def _items(part: dict[str, Any]) -> tuple[list[Schema], Schema]:
    """The schemas of the first items, and that of the rest. Older drafts list the first ones under `items`."""
    if isinstance(part.get("items"), list):
        return part["items"], part.get("additionalItems", True)
    return part.get("prefixItems", []), part.get("items", True)


def _exactly(value: dict[str, Any] | list[Any]) -> dict[str, Any]:
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    properties = {name: {"const": each} for name, each in value.items()}
    return {
        "type": "object",
        "properties": properties,
        "required": list(value),
        "additionalProperties": False,
    }

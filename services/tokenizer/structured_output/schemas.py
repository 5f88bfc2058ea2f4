"""Writes a simplified schema as a Lark grammar.

llguidance's own compiler lacks many keywords, and has no `\\/`, nor `\\u00fc` in a pattern, an enum or a property's
name. Its mask would bend such an escape into another character. It is left only the numbers that have `multipleOf`.
"""

import json
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher

from . import characters, numbers, patterns, text_grammars
from .expressions import Terminals
from .logic import NUMBERS, Contains, Document, Parts, Schema, type_of, types_of, values_of
from .rules import EMPTY, PARAMETRIC, Rules, either, times

WHITESPACE = 32  # characters in a row; enough for a line break and deep indentation
_LARGEST_WITH_MULTIPLE = 2**53  # llguidance keeps a bound in a float
_ON_TEXT = {"minLength", "maxLength", "pattern", "notPattern", "x-grammar"}
Member = tuple[str, bool]  # a property's terms, and whether it is required


class Writer:
    """Writes JSON. A subclass for another notation overrides what stands before `grammar`.

    Each method gives the Lark for some values, or "" if there is no such value.
    """

    whitespace = rf"[\x20\x0A\x0D\x09]{{1,{WHITESPACE}}}"  # what may stand between two tokens
    quote = r'"\""'
    comma = '","'
    colon = '":"'

    @property
    def _characters(self) -> Terminals:
        """What spells the text of a string or a key."""
        return self._terminals

    def _spell(self, among: characters.Characters, every: bool) -> str:
        """The regex for one character within a string."""
        return characters.spellings(among, every=every)

    def _literal(self, value: bool | float | None) -> str:
        return f'"{json.dumps(value)}"'

    def _quoted(self, text: str) -> str:
        return self._rules.define("STRING", f"{self.quote} ({text}) {self.quote}")

    def _in_grammar(self, grammar: text_grammars.Grammar) -> str:
        """A string whose text follows a recursive grammar."""
        return text_grammars.nested(grammar, self.quote, self.whitespace, self._spell)

    def _member(self, key: str, schemas: list[Schema]) -> str:
        return (value := self._value(schemas)) and f"{self._quoted(key)} {self.colon} {value}"

    def _ordered(self, names: list[str]) -> list[str]:
        return names

    def _brackets(self, items: str) -> str:
        return f'"[" {items} "]"'

    def _braces(self, members: str) -> str:
        return f'"{{" {members} "}}"'

    def __init__(self, document: Document) -> None:
        self._document = document

    def grammar(self) -> str:
        """Raises ValueError if no value satisfies the schema."""
        # A schema within itself is taken to have no value, until a pass has found one that ends.
        self._inhabited = {repr([])}
        while True:
            self._rules, self._doubted = Rules(), set[str]()
            self._terminals = Terminals(self._rules, self._spell)
            self._values: dict[str, str] = {}
            self._unfinished: set[str] = set()
            start = self._start()
            if not (found := {key for key in self._doubted if self._values[key]}):
                break
            self._inhabited |= found
        if not start:
            raise ValueError(f"no value satisfies {self._culprit([self._document.root], '#')}")
        ignored = (
            ['%llguidance {"ignore_once": true}', f"%ignore /{self.whitespace}/"] if self.whitespace else []
        )
        return "\n".join([*ignored, f"start: {start}", *self._rules.lines()])

    def _start(self) -> str:
        return self._value([self._document.root])

    def _culprit(self, schemas: list[Schema], path: str) -> str:
        """Follows required properties to a schema that has no value."""
        for parts in self._document.alternatives(schemas, quietly=True, depth=0)[:1]:
            for name in (name for part in parts for name in part.get("required", ())):
                if not self._value(inner := self._of_property(parts, name)) and path.count("/") < 16:
                    return self._culprit(inner, f"{path}/properties/{name}")
            keywords = dict.fromkeys(key for part in parts for key in part if key not in ("at", "unknown"))
            return f"the schema at {path}, with its {', '.join(keywords)}"
        return f"the schema at {path}"

    def _value(self, schemas: list[Schema]) -> str:
        """What all the schemas allow."""
        schemas = [each for at, each in enumerate(schemas) if each is not True and each not in schemas[:at]]
        key = repr(schemas)
        if key in self._unfinished and key not in self._inhabited:
            self._doubted.add(key)
            return ""
        if key not in self._values:
            self._values[key] = name = self._rules.reserve("value")
            self._unfinished.add(key)
            body = either([self._typed(parts) for parts in self._document.alternatives(schemas)])
            self._unfinished.remove(key)
            self._rules.fill(name, body)
            self._values[key] = body and name
        return self._values[key]

    def _typed(self, parts: Parts) -> str:
        types, values = types_of(parts), values_of(parts)
        choices = [self._string(parts)] if "string" in types else []
        literals: list[str] = []  # as one terminal, since llguidance limits the choices at one place
        for value in (None, True, False) if values is None else values:
            if type_of(value) in types and not isinstance(value, str):
                (choices if isinstance(value, dict | list) else literals).append(self._constant(value, parts))
        choices.append(either(literals) and self._rules.define("LITERAL", either(literals)))
        if values is None:
            choices.append(self._number(parts, types) if types.intersection(NUMBERS) else "")
            choices.append(self._array(parts) if "array" in types else "")
            choices.append(self._object(parts) if "object" in types else "")
        return either(choices)

    def _constant(self, value: Any, parts: Parts) -> str:
        if isinstance(value, list):
            items = [{"enum": [each]} for each in value]
            return self._array([{"prefixItems": items, "items": False, "minItems": len(value)}, *parts])
        if isinstance(value, dict):
            properties = {name: {"enum": [each]} for name, each in value.items()}
            own = {"properties": properties, "required": list(value), "additionalProperties": False}
            return self._object([own, *parts])
        if type_of(value) not in NUMBERS:
            return self._literal(value)
        steps = [numbers.exact(part["multipleOf"]) for part in parts if "multipleOf" in part]
        if not all(numbers.is_multiple(numbers.exact(value), step) for step in steps):
            return ""
        return either([self._literal(value), self._literal(int(value)) if value == int(value) else ""])

    def _number(self, parts: Parts, types: set[str]) -> str:
        stepped = [part for part in parts if part.get("multipleOf", 1) != 1]
        if any("multipleOf" in part and part["multipleOf"] % 1 == 0 for part in parts):
            types = types - {"fraction"}
        if not types.intersection(NUMBERS):
            return ""
        if stepped:
            if "integer" in types and (term := self._multiple(parts, "fraction" in types)) is not None:
                return term
            self._document.give_up("multipleOf", stepped[0]["at"])
        terminal = numbers.terminal(numbers.Range.of(parts), "integer" in types, "fraction" in types)
        return terminal and self._rules.define("NUMBER", terminal)

    def _multiple(self, parts: Parts, fractions: bool) -> str | None:
        """None if llguidance cannot do it."""
        bounds = [
            {name: part[name]} for part in parts for name in (*numbers.BOUNDS, "multipleOf") if name in part
        ]
        if any(abs(value) > _LARGEST_WITH_MULTIPLE for bound in bounds for value in bound.values()):
            return None
        schema: dict[str, Any] = {"type": "number" if fractions else "integer", "allOf": bounds}
        if self.whitespace:
            schema["x-guidance"] = {"whitespace_pattern": self.whitespace}
        else:
            schema["x-guidance"] = {"whitespace_flexible": False}
        if problem := LLMatcher.validate_grammar(term := f"start: %json {json.dumps(schema)}"):
            return "" if "Unsatisfiable" in problem else None
        return self._rules.define("multiple", term.removeprefix("start: "))

    def _string(self, parts: Parts) -> str:
        for part in parts:
            if "x-grammar" in part and part["x-grammar"].is_recursive:
                if any(other.keys() & {*_ON_TEXT, "enum", "notEnum"} - {"x-grammar"} for other in parts):
                    self._document.give_up("what stands beside x-grammar", part["at"])
                return self._rules.define("text", self._in_grammar(part["x-grammar"]))
        text = self._text(parts)
        return text and self._quoted(text)

    def _text(self, parts: Parts) -> str:
        """What may stand between the quotes of a string, as the body of a terminal."""
        terminals, values = self._characters, values_of(parts)
        terms = [terminals.search(patterns.parse(part["pattern"])) for part in parts if "pattern" in part]
        for part in (part for part in parts if "x-grammar" in part):
            if part["x-grammar"].is_recursive:  # which no terminal can be
                self._document.give_up("x-grammar", part["at"])
            else:
                terms.append(text_grammars.terminal(part["x-grammar"], self._rules, terminals))
        is_doubtful = bool(terms) or (values is not None and any(part.keys() & _ON_TEXT for part in parts))
        if values is not None:
            if not (texts := [value for value in values if isinstance(value, str)]):
                return ""
            terms.append(terminals.one_of(texts))
        least, most = _bounds(parts, "minLength", "maxLength")
        if most is not None and least > most:
            return ""
        if least or most is not None or not terms:
            terms.append(times(terminals.character(characters.ANY), least, most))
        for part in parts:
            if "notPattern" in part:
                terms.append(f"~({terminals.search(patterns.parse(part['notPattern']), every=True)})")
            if part.get("notEnum"):
                terms.append(f"~({terminals.one_of(part['notEnum'], every=True)})")
            is_doubtful |= "notPattern" in part or ("notEnum" in part and most == 0)
        text = " & ".join(terms)
        return text if not is_doubtful or self._rules.can_match(text) else ""

    def _array(self, parts: Parts) -> str:
        least, most = _bounds(parts, "minItems", "maxItems")
        count = max((len(part.get("prefixItems", ())) for part in parts), default=0)
        # The schemas at each place. The last place stands for all further ones.
        places = [[_of_item(part, at) for part in parts] for at in range(count + 1)]
        if (empty := next((at for at, each in enumerate(places) if not self._value(each)), None)) is not None:
            most = empty if most is None else min(empty, most)
        if most is not None and least > most:
            return ""
        items = None
        for part in parts:
            for keyword in part.keys() & {"contains", "uniqueItems"}:
                if items is not None or (keyword == "uniqueItems" and count):
                    self._document.give_up(keyword, part["at"])
                elif keyword == "uniqueItems":
                    items = self._unique(part[keyword], places[0], least, most)
                elif (items := self._containing(part[keyword], places, least, most)) is None:
                    self._document.give_up(keyword, part["at"])
        if items is None:
            items = self._items([self._value(each) for each in places[:most]], count, least, most)
        return items and self._brackets(items)

    def _items(self, items: list[str], count: int, least: int, most: int | None) -> str:
        body = ""
        if len(items) > count:
            body = times(f"({self.comma} {items[-1]})", max(least - count - 1, 0), most and most - count - 1)
        for at, item in reversed(list(enumerate(items))):
            body = self._rules.define("items", f"{self.comma * bool(at)} {item} {body}") + "?" * (at >= least)
        return body or EMPTY

    def _unique(self, values: list[Any], schemas: list[Schema], least: int, most: int | None) -> str:
        """The rule's parameter has a bit for each value that has been written."""
        items = [item for value in values if (item := self._value([{"enum": [value]}, *schemas]))]
        if least > len(items) or not items or most == 0:
            return "" if least else EMPTY
        item, rest = self._rules.reserve("item"), self._rules.reserve("rest")
        choices = (f"{each} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(items))
        self._rules.fill(item, either(choices), PARAMETRIC)
        room = min(len(items), most or len(items))
        ways = f"{self.comma} {item}::_ %if bit_count_lt(_, {room}) | {EMPTY} %if bit_count_ge(_, {least})"
        self._rules.fill(rest, ways, PARAMETRIC)
        return self._rules.define("items", f"{item}::0x0") + "?" * (not least)

    def _containing(
        self, contains: Contains, places: list[list[Schema]], least: int, most: int | None
    ) -> str | None:
        last = max(len(places), least) if most is None else most

        def steps(state: tuple[int, int]) -> list[tuple[str, tuple[int, int]]]:
            (at, found), edges = state, []
            for schema, count in ((contains.matching, found + 1), (contains.other, found)):
                item = self._value([*places[min(at, len(places) - 1)], schema])
                if item and at != most and (contains.most is None or count <= contains.most):
                    count = min(count, contains.least) if contains.most is None else count
                    edges.append((f"{self.comma * bool(at)} {item}", (min(at + 1, last), count)))
            return edges

        return self._rules.walks(
            (0, 0), steps, lambda state: state[0] >= least and state[1] >= contains.least
        )

    def _object(self, parts: Parts) -> str:
        required = dict.fromkeys(name for part in parts for name in part.get("required", ()))
        names = dict.fromkeys(name for part in parts for name in part.get("properties", ())) | required
        key_schemas = [part["propertyNames"] for part in parts if "propertyNames" in part]
        members: list[Member] = []
        for name in self._ordered(list(names)):
            key = self._key([{"enum": [name]}, *key_schemas])
            if member := key and self._member(key, self._of_property(parts, name)):
                members.append((member, name in required))
            elif name in required:
                return ""
        matched = list(dict.fromkeys(each for part in parts for each in part.get("patternProperties", ())))
        other = either(self._others(parts, [*key_schemas, {"notEnum": list(names)}], matched, []))
        body = self._counted(parts, members, other and self._rules.define("other", other))
        return body and self._braces(body)

    def _key(self, schemas: list[Schema]) -> str:
        return either(
            [self._text(parts) for parts in self._document.alternatives([{"type": ["string"]}, *schemas])]
        )

    def _of_property(self, parts: Parts, name: str) -> list[Schema]:
        candidates = (pattern for part in parts for pattern in part.get("patternProperties", ()))
        return _of_member(
            parts, name, [each for each in candidates if self._text([{"enum": [name], "pattern": each}])]
        )

    def _others(
        self, parts: Parts, key: list[Schema], undecided: list[str], matched: list[str]
    ) -> Iterator[str]:
        """The properties that are not listed: one for each set of patterns that a name can match."""
        if not undecided:
            if self._value(schemas := _of_member(parts, None, matched)) and (text := self._key(key)):
                yield self._member(text, schemas)
        elif self._key(key):
            pattern, *rest = undecided
            yield from self._others(parts, [*key, {"pattern": pattern}], rest, [*matched, pattern])
            yield from self._others(parts, [*key, {"notPattern": pattern}], rest, matched)

    def _counted(self, parts: Parts, members: list[Member], other: str) -> str:
        """The members in their order, and then the others, as many in all as the schemas allow."""
        least, most = _bounds(parts, "minProperties", "maxProperties")
        required = sum(is_required for _, is_required in members)
        if (most is not None and max(least, required) > most) or (not other and least > len(members)):
            return ""
        if most == 0:
            return EMPTY
        fewest, room = 0, None  # for the others
        if required == len(members):
            fewest, room = max(least - required, 0), most and most - required
        elif least > max(required, 1) or (most is not None and (other or most < len(members))):
            if (walks := self._counting(members, other, least, most)) is not None:
                return walks
            keyword = "minProperties" if most is None else "maxProperties"
            self._document.give_up(keyword, next(part["at"] for part in parts if keyword in part))
        if other and room != 0:
            further = times(f"({self.comma} {other})", max(fewest - 1, 0), room and room - 1)
            members = [*members, (f"{other} {further}", fewest > 0)]
        return self._in_order(members, may_be_empty=not least)

    def _counting(self, members: list[Member], other: str, least: int, most: int | None) -> str | None:
        def steps(state: tuple[int, int]) -> list[tuple[str, tuple[int, int]]]:
            (start, count), edges = state, []
            after = min(count + 1, max(least, 1)) if most is None else count + 1
            for at, (member, required) in enumerate([*members, (other, False)][start:], start):
                if member and count != most:
                    edges.append((f"{self.comma * bool(count)} {member}", (min(at + 1, len(members)), after)))
                if required:
                    break
            return edges

        def may_end(state: tuple[int, int]) -> bool:
            return state[1] >= least and not any(required for _, required in members[state[0] :])

        return self._rules.walks((0, 0), steps, may_end)

    def _in_order(self, members: list[Member], may_be_empty: bool) -> str:
        """With commas between them. Any member up to the first required one may come first."""
        first = next((at for at, (_, required) in enumerate(members) if required), None)
        count = len(members) if first is None else first + 1
        later = [f"({self.comma} {member}){'' if required else '?'}" for member, required in members]
        rest, choices = " ".join(later[count:]), []
        for at in reversed(range(count)):
            rest = rest and self._rules.define("members", rest)
            choices.append(f"{members[at][0]} {rest}")
            rest = f"{later[at]} {rest}"
        return f"({either(choices)}){'?' * (first is None and may_be_empty)}" if choices else EMPTY


def _bounds(parts: Parts, lower: str, upper: str) -> tuple[int, int | None]:
    least = max((part[lower] for part in parts if lower in part), default=0)
    return least, min((part[upper] for part in parts if upper in part), default=None)


def _of_item(part: dict[str, Any], at: int) -> Schema:
    first = part.get("prefixItems", ())
    return first[at] if at < len(first) else part.get("items", True)


def _of_member(parts: Parts, name: str | None, matched: list[str]) -> list[Schema]:
    """The schemas for a property whose name matches just these patterns."""
    schemas = []
    for part in parts:
        own = [schema for pattern, schema in part.get("patternProperties", {}).items() if pattern in matched]
        if name in part.get("properties", ()):
            own.insert(0, part["properties"][name])
        schemas += own or [part.get("additionalProperties", True)]
    return schemas

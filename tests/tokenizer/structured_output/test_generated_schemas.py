"""Schemas as pydantic, zod and MCP servers write them, against pydantic and jsonschema."""

import datetime
import enum
import ipaddress
import json
import pathlib
import random
import re
import uuid
from decimal import Decimal
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from openai.lib._pydantic import to_strict_json_schema
from pydantic import BaseModel, Field

from tests.tokenizer.structured_output.byte_grammars import Grammar


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Annotated[Cat | Dog, Field(discriminator='kind')] | None"


class Tree(BaseModel):
    name: str
    children: list["Tree"]


# A field's type, a value, and whether pydantic takes all that its schema allows.
FIELDS = {
    "decimal": (Decimal, Decimal("-1.50"), False),
    "money": (Annotated[Decimal, Field(max_digits=5, decimal_places=2)], Decimal("123.45"), False),
    "unsigned": (Annotated[int, Field(ge=0, le=2**64 - 1)], 2**64 - 1, True),
    "huge": (Annotated[int, Field(gt=-(10**30), lt=-(10**29))], 1 - 10**30, True),
    "ratio": (Annotated[float, Field(gt=0, le=1)], 0.25, True),
    "even": (Annotated[int, Field(multiple_of=2, ge=0, le=99)], 42, True),
    "colours": (set[Colour], {Colour.RED, Colour.BLUE}, True),
    "flags": (frozenset[bool], frozenset({True}), True),
    "by_colour": (dict[Colour, int], {Colour.BLUE: 1}, True),
    "by_uuid": (dict[uuid.UUID, bool], {uuid.UUID(int=7): True}, True),
    "by_pattern": (dict[Annotated[str, Field(pattern="^x-")], int], {"x-a": 1}, False),
    "few": (Annotated[dict[str, int], Field(min_length=1, max_length=2)], {"a": 1, "b": 2}, True),
    "pair": (tuple[int, str], (1, "a"), True),
    "none": (tuple[()], (), True),
    "pet": (Annotated[Cat | Dog, Field(discriminator="kind")], Dog(friend=Cat()), True),
    "tree": (Tree, Tree(name="a", children=[Tree(name="b", children=[])]), True),
    "mixed": (Literal[1, "a", None], None, True),
    "any": (dict[str, Any] | list[Any], {"a": [None]}, False),
    "uuid4": (pydantic.UUID4, uuid.UUID(int=7, version=4), True),
    "bytes": (bytes, b"abc", True),
    "base64": (pydantic.Base64Bytes, b"a", False),
    "path": (pathlib.Path, pathlib.Path("/a b"), True),
    "secret": (pydantic.SecretStr, pydantic.SecretStr("a"), True),
    "url": (pydantic.HttpUrl, pydantic.HttpUrl("https://example.org/a"), False),
    "address": (pydantic.IPvAnyAddress, ipaddress.ip_address("::1"), True),
    "moment": (pydantic.AwareDatetime, datetime.datetime(2024, 2, 29, tzinfo=datetime.UTC), False),
    "span": (datetime.timedelta, datetime.timedelta(days=2, seconds=1), False),
    "greek": (Annotated[str, Field(pattern=r"^\p{Greek}+$")], "αβ", False),
}
# These cannot be enforced whole.
LOOSE_FIELDS = {
    "names": (set[str], {"a"}, "uniqueItems"),
    "network": (ipaddress.IPv4Network, ipaddress.IPv4Network("10.0.0.0/8"), "format 'ipv4network'"),
    "regex": (re.Pattern, re.compile("a+"), "format 'regex'"),
}


def model_and_text(kind, value):
    model = pydantic.create_model("Answer", v=(kind, ...))
    return model, model.model_construct(v=value).model_dump_json()


@pytest.mark.parametrize("name", FIELDS)
def test_a_pydantic_field_is_enforced(name):
    (kind, value, is_exact), chance = FIELDS[name], random.Random(0)
    model, text = model_and_text(kind, value)
    for schema in (model.model_json_schema(), to_strict_json_schema(model)):
        grammar = Grammar(schema)
        assert not grammar.error and grammar.allows(text)
        for _ in range(4):
            written = grammar.babble(chance)
            if name == "greek":  # jsonschema's regexes have no scripts
                assert not json.loads(written)["v"].isascii()
            else:
                jsonschema.Draft202012Validator(schema).validate(json.loads(written))
            if is_exact and "additionalProperties" in schema:
                model.model_validate_json(written)


@pytest.mark.parametrize("name", LOOSE_FIELDS)
def test_only_a_strict_schema_is_refused_and_the_rest_still_holds(name):
    kind, value, keyword = LOOSE_FIELDS[name]
    model, text = model_and_text(kind, value)
    assert f"{keyword} at #/properties/v cannot be enforced" in Grammar(model.model_json_schema()).error
    grammar = Grammar(model.model_json_schema(), strict=False)
    assert grammar.allows(text) and not any(map(grammar.allows, ["{}", '{"v": 1}', '{"v": [1]}']))


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))
BY_KIND = [
    {"if": {"properties": {"kind": {"const": kind}}}, "then": {"required": [f"p{kind}"]}}
    for kind in range(12)
]


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (
            TEXT | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.+-]*\w@(?:[a-z0-9]+\.)+[a-z]{2,}$"},
            ["a.b@c.org"],
            [".a@c.org", "a..b@c.org", "a@c"],
        ),
        (TEXT | {"format": "time", "pattern": r"^\d\d:\d\d$"}, ["10:30"], ["10:30:00Z"]),
        (TEXT | {"format": "date", "pattern": "^2024"}, ["2024-02-29"], ["2024", "2025-01-01"]),
        (TEXT | {"format": "slug", "pattern": "^[[:lower:]]+$"}, ["ab"], ["A"]),
        (TEXT | {"contentEncoding": "base64"}, ["", "YQ==", "YWI=", "YWJj"], ["Y", "YQ", "a b="]),
        (TEXT | {"format": "uri-reference"}, ["../a?b", "//a/b", "a:b", ""], ["a b", "1:a"]),
        (TEXT | {"nullable": True, "enum": ["a"]}, ["a", None], ["b"]),
        (INTEGER | {"format": "int32", "minimum": None, "x-guidance": {"lenient": 7}}, [1], ["1"]),
        ({"$schema": DRAFT_4, "type": "number", "minimum": 0, "exclusiveMinimum": True}, [0.1], [0, -1]),
        ({"$schema": DRAFT_4, "type": "number", "maximum": 0, "exclusiveMaximum": False}, [0], [0.1]),
        ({"type": "number", "maximum": 1.7976931348623157e308}, [10**308, -0.5], [2 * 10**308]),
        ({"$schema": DRAFT_7, "items": [TEXT], "additionalItems": INTEGER}, [["a", 1]], [[1], ["a", "b"]]),
        ({"$schema": DRAFT_7, "dependencies": {"a": ["b"]}}, [{"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
        ({"definitions": {"a/b": TEXT}, "items": {"$ref": "#/definitions/a~1b"}}, [["a"]], [[1]]),
        (closed(a=TEXT, b={"$ref": "#/properties/a"}), [{"a": "", "b": ""}], [{"a": "", "b": 1}]),
        (
            {"$id": "urn:a", "$defs": {"b": TEXT | {"$id": "urn:b"}}, "items": {"$ref": "urn:b"}},
            [[""]],
            [[1]],
        ),
        ({"properties": {"a": {"enum": []}, "b": {"not": {}}}}, [{}], [{"a": ""}, {"b": 1}]),
        ({"properties": {"a": {"type": "object", "required": ["a"], "$ref": "#"}}}, [{}], [{"a": {"a": {}}}]),
        ({"oneOf": [closed(a=TEXT), closed(b=TEXT)]}, [{"b": ""}], [{"a": "", "b": ""}]),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}, 1]),
        ({"oneOf": [INTEGER, {"type": "number", "maximum": 2}]}, [3, 1.5], [1, 2.5]),
        ({"oneOf": [{"const": at, "title": "A"} for at in range(300)]}, [299], [300]),
        (
            closed(kind={"enum": [*range(12)]}) | {"allOf": BY_KIND, "additionalProperties": INTEGER},
            [{"kind": 11, "p11": 1}],
            [{"kind": 11, "p0": 1}],
        ),
        (
            {"items": {"enum": [*range(64)]}, "uniqueItems": True, "minItems": 2, "maxItems": 3},
            [[63, 0], [2, 1, 0]],
            [[1], [63, 0, 63], [0, 1, 2, 3]],
        ),
        ({"enum": [*range(3000)]}, [2999], [3000]),
        ({"contains": TEXT, "minContains": 2, "maxContains": 2}, [["", 1, ""]], [[""], ["", "", ""]]),
        (
            {"properties": dict.fromkeys("abc", True), "additionalProperties": False, "minProperties": 2},
            [{"a": 1, "c": 1}, {"a": 1, "b": 1, "c": 1}],
            [{"b": 1}],
        ),
        ({"allOf": [{"properties": {"a": TEXT}}], "unevaluatedProperties": False}, [{"a": ""}], [{"b": ""}]),
    ],
)
def test_a_shape_is_enforced(schema, right, wrong):
    grammar, chance = Grammar(schema), random.Random(0)
    assert not grammar.error
    assert [value for value in right + wrong if grammar.allows(json.dumps(value))] == right
    if not any(
        word in json.dumps(schema) for word in ("nullable", "x-guidance", "[:lower:]")
    ):  # it lacks these
        oracle = jsonschema.validators.validator_for(schema)(schema)
        for _ in range(4):
            oracle.validate(json.loads(grammar.babble(chance)))


@pytest.mark.parametrize(
    ("schema", "keyword", "right", "wrong"),
    [
        (TEXT | {"pattern": r"(a)\1", "maxLength": 2}, "pattern at #", "aa", "aaa"),
        (TEXT | {"not": {"pattern": r"\ba"}}, "pattern at #/not", "b", 1),
        (
            {"items": {"if": {"uniqueItems": True}, "then": False}, "maxItems": 1},
            "at #/items/if",
            [[1, 1]],
            [1, 2],
        ),
        ({"oneOf": [TEXT | {"format": "a"}, TEXT | {"format": "b"}]}, "format 'a' at #/oneOf/0", "", 1),
        (closed(a=TEXT) | {"patternProperties": {r"\bb": TEXT}}, "patternProperties", {"a": "", "b": ""}, {}),
        (
            {"type": "object", "dependentRequired": {a: [a * 2] for a in "abcdefghijkl"}},
            "dependentRequired",
            {},
            1,
        ),
    ],
)
def test_a_dropped_keyword_neither_narrows_nor_drops_the_rest(schema, keyword, right, wrong):
    assert keyword in Grammar(schema).error
    grammar = Grammar(schema, strict=False)
    assert grammar.allows(json.dumps(right)) and not grammar.allows(json.dumps(wrong))


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (closed(a={"type": "str"}), "type at #/properties/a is not one of JSON's: 'str'"),
        (closed(a="string"), "properties at # is not valid"),
        ({"items": {"minLength": -1}}, "minLength at #/items is not valid"),
        ({"multipleOf": 0}, "multipleOf at # cannot be 0"),
        ({"pattern": "(a"}, "pattern at # is not a valid regex"),
        ({"$ref": "#/$defs/a"}, "$ref at # leads nowhere"),
        ({"$ref": "#"}, "no value satisfies"),
        (closed(a={"$ref": "#"}), "no value satisfies"),
        (closed(a=closed(b=INTEGER | {"minimum": 0.2, "maximum": 0.8})), "#/properties/a/properties/b, with"),
        (TEXT | {"pattern": "^a{3}$", "maxLength": 2}, "no value satisfies"),
    ],
)
def test_a_faulty_schema_is_refused_with_the_place(schema, words):
    assert words in Grammar(schema, strict=False).error


def test_numbers_are_compared_exactly():
    chance = random.Random(0)
    texts = [
        sign + each
        for each in [
            "0",
            "0.0",
            "0.05",
            "0.5",
            "0.50",
            "1",
            "1.0",
            "9",
            "10",
            "10.01",
            "99.9",
            "100",
            "109",
            "190",
        ]
        for sign in ("", "-")
    ]
    numbers = [text for text in texts if text not in ("-0", "-0.0")]
    for _ in range(60):
        keywords = chance.sample(["minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"], 2)
        schema = {"type": chance.choice(["number", "integer"])}
        schema |= {keyword: json.loads(chance.choice(numbers)) for keyword in keywords}
        grammar, oracle = Grammar(schema), jsonschema.Draft202012Validator(schema)
        for text in numbers:
            if schema["type"] == "number" or "." not in text:
                assert (not grammar.error and grammar.allows(text)) == oracle.is_valid(json.loads(text)), (
                    schema,
                    text,
                )

"""JSON grammars against `json`, `jsonschema`, `re` and the standard library's parsers. Each byte is a token."""

import calendar
import datetime
import functools
import ipaddress
import json
import random
import re
import uuid
from email.headerregistry import Address
from urllib.parse import urlsplit

import jsonschema
import pytest

from kvbaton.tokenizer.protocol.request import Chat, Options, Request
from kvbaton.tokenizer.structured_output import lark
from tests.tokenizer.grammar_kit import allows, compile_request
from tests.tokenizer.structured_output.byte_grammars import Grammar, spell

TEXT = 'Zü/世🌍"\\\n\x7f\x00<'


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "object"}, {TEXT: [TEXT]}, [TEXT]),
        ({"type": "string", "minLength": len(TEXT), "maxLength": len(TEXT)}, TEXT, TEXT + "🌍"),
        ({"type": "string", "minLength": 2}, "a🌍", "🌍"),
        ({"enum": [TEXT, "Zürich", "Z", ""]}, TEXT, "Zü"),
        ({"const": {TEXT: [TEXT, 1.5]}}, {TEXT: [TEXT, 1.5]}, {TEXT: [TEXT]}),
        ({"pattern": r"^\p{Lu}\p{Ll}+/[^a-z]+$", "maxLength": 7}, "Zü/世🌍\n", "Zü/世界a"),
        ({"format": "uri"}, "https://example.org/a?b=c&d", "https://example.org/ü"),
        ({"properties": {TEXT: {"type": "null"}}, "required": [TEXT]}, {TEXT: None}, {"Zü": None}),
        # Another spelling of a name is no way around its schema.
        ({"properties": {"ü/": {"type": "null"}}}, {"ü": 1}, {"ü/": 1}),
    ],
)
def test_a_string_may_have_any_spelling(schema, right, wrong):
    grammar, chance = Grammar(schema), random.Random(0)
    for _ in range(20):
        text = spell(right, chance)
        assert json.loads(text) == right and grammar.allows(text), text
        assert not grammar.allows(spell(wrong, chance))


def test_a_letter_has_an_escape_in_free_text_and_none_where_the_schema_dictates_it():
    text = r'"\u0061"'
    for schema in ({"type": "string"}, {"maxLength": 1}, {"pattern": "^.$"}):
        assert Grammar(schema).allows(text)
    for schema in ({"const": "a"}, {"pattern": "^[a-z]$"}):
        assert Grammar(schema).allows('"a"') and not Grammar(schema).allows(text)
    grammar = Grammar({"properties": {"a": {"type": "null"}}})
    assert grammar.allows(r'{"\u0062": 1}') and not grammar.allows(f"{{{text}: 1}}")


@pytest.mark.parametrize("text", [r'"\ud83c"', r'"\udf0d\ud83c"', r'"\u00f"', r'"\U00fc"', r'"\x41"', '"\n"'])
def test_a_broken_string_is_not_allowed(text):
    assert not Grammar({}).allows(text)


async def test_tags_frames_and_lark_take_every_spelling_in_a_real_vocabulary():
    schema = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"minimum": 1}}}
    text = r'{"a": "Z\u00fcrich\/\uD83C\udf0d", "b": 2}'
    tag = {"triggers": ["%json {"], "structures": [{"begin": "%json {", "schema": schema, "end": "/"}]}
    for options, around, frame in [
        ({"json_schema": schema}, "", "@"),
        ({"structural_tag": tag}, "", "So %json {@/"),
        ({"ebnf": f'start: /"/ %json {json.dumps(schema)} // or %json {{'}, "", '"@'),
        ({}, f'start: "f(" {lark.json_rule(schema)} ")"', "f(@)"),
    ]:
        grammar = await compile_request(Request(Chat([]), Options(**options)), around)
        assert allows(grammar, frame.replace("@", text)), options
        assert not allows(grammar, frame.replace("@", text.replace("2}", "0}")))


@pytest.mark.parametrize(
    "schema",
    [
        {"patternProperties": {"^a": {"type": "string"}}},
        {"minProperties": 1},
        {"properties": {"a": {"$ref": "#text"}}, "$defs": {"b": {"$anchor": "text", "type": "string"}}},
        {"properties": {"a": {"type": "string"}, "b": {"pattern": "(?i)x"}}},
    ],
)
def test_rarer_keywords_take_every_escape_and_exact_formats(schema):
    grammar = Grammar(
        schema | {"additionalProperties": {"format": "date"}} if "minProperties" not in schema else schema
    )
    assert grammar.allows(r'{"a": "Z\u00FCrich\/\ud83c\udf0d"}')
    if "minProperties" not in schema:
        assert grammar.allows('{"c": "2024-02-29"}') and not grammar.allows('{"c": "2023-02-29"}')


def test_white_space_is_bounded_around_a_number_with_bounds():
    grammar = Grammar({"items": {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "null"}]}})
    for frame in ("[%s1]", "[1%s]", "[1,%s2]", "[%snull]"):
        assert grammar.allows(frame % (" " * 32)) and not grammar.allows(frame % (" " * 33)), frame


PATTERNS = [
    *("a", "^a", "ü$", "^$", "", "^a|b$", "^(a|)(|b)$", r"^(?:a/|ü{2,3})+?$", r"^[^a/]*$", r"^[\w-]{2}$"),
    *(r"^\d\S?\s$", r"^.\.$", r"^[a-ü🌍]{2,}$", r"^[\u00fc\x2f\]]+$", r'^(?P<q>["\\])\D$', "(^a)|(b$)"),
    *("^ab{0}$", "(?i)^A(?-i:b)$", r"\A(?:a|^b)1?\Z", "(?:^|/)ü", "(?x) a \\ # note\n", "^a{,1}b$", "[.[]"),
    *(r"^(?!\.)(?!.*\.\.)[a.]+$", r"^(?=.*a)(?=.*\d)", r"^(?!^[-.]*$)-?\d*\.?\d*$", "a(?!b)", "^(a(?=1))?.$"),
]
LETTERS = 'ab1/ü🌍"\\. ]-'


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_means_what_it_does_to_re(pattern):
    grammar, chance = Grammar({"type": "string", "pattern": pattern}), random.Random(0)
    texts = [
        "",
        *LETTERS,
        *(a + b for a in LETTERS for b in LETTERS),
        "a/üü",
        "üüü",
        "1a ",
        "a..",
        "a.a",
        "-1.1",
    ]
    for text in texts:
        written = spell(text, chance)
        assert grammar.allows(written) == bool(re.search(pattern, text, re.ASCII)), written


SCALARS = [None, True, False, 0, 1, 7, 2.5, "", "a", "ab", "ü/", "b🌍"]
NAMES = ["a", "b", "ü/"]


def some_value(chance, depth=2):
    kind = chance.randrange(4 if depth else 2)
    if kind == 2:
        return [some_value(chance, depth - 1) for _ in range(chance.randrange(4))]
    if kind == 3:
        return {name: some_value(chance, depth - 1) for name in chance.sample(NAMES, chance.randrange(3))}
    return chance.choice(SCALARS)


def some_schema(chance, depth=2):
    def one():
        return some_schema(chance, depth - 1) if chance.random() < 0.85 else chance.random() < 0.5

    def several():
        return [one() for _ in range(chance.randint(1, 2))]

    makers = {
        "type": lambda: chance.sample(
            ["null", "boolean", "integer", "number", "string", "array", "object"], 3
        ),
        "enum": lambda: [some_value(chance, 1) for _ in range(4)],
        "pattern": lambda: chance.choice(PATTERNS[:7]),
        "required": lambda: chance.sample(NAMES, 1),
        "const": lambda: chance.choice(SCALARS),
        "dependentRequired": lambda: {chance.choice(NAMES): chance.sample(NAMES, 1)},
        "multipleOf": lambda: chance.choice([1, 2, 0.5]),
        "uniqueItems": lambda: True,
        "minProperties": lambda: chance.randrange(2),
    }
    for keyword in (
        *("minLength", "maxLength", "minItems", "maxItems", "maxProperties", "minContains", "maxContains"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    ):
        makers[keyword] = lambda: chance.randrange(4)
    if depth:
        makers |= dict.fromkeys(("items", "additionalProperties", "propertyNames", "contains", "not"), one)
        makers |= dict.fromkeys(("if", "unevaluatedProperties", "unevaluatedItems"), one)
        makers["patternProperties"] = lambda: {each: one() for each in chance.sample(PATTERNS[:7], 2)}
        makers["dependentSchemas"] = lambda: {chance.choice(NAMES): one()}
        makers |= dict.fromkeys(("prefixItems", "anyOf", "allOf", "oneOf"), several)
        makers["properties"] = lambda: {name: one() for name in chance.sample(NAMES, 2)}
        makers["$ref"] = lambda: "#/$defs/tree"
    schema = {keyword: makers[keyword]() for keyword in chance.sample(list(makers), chance.randint(1, 5))}
    return schema | ({"then": one(), "else": one()} if "if" in schema else {})


def orders(value):
    """The value with its properties in every order, for objects of up to two."""
    if isinstance(value, list):
        return functools.reduce(lambda all, each: [[*a, b] for a in all for b in orders(each)], value, [[]])
    if isinstance(value, dict):
        pairs = [list(zip(value, each, strict=True)) for each in orders(list(value.values()))]
        return [dict(each[::step]) for each in pairs for step in (1, -1)[: len(value) or 1]]
    return [value]


def check_random_schema(chance):
    """Whether it is enforced whole. If it is not, the grammar must still allow whatever is valid."""
    tree = {"type": ["array", "string", "object"], "items": {"$ref": "#/$defs/tree"}}
    schema = some_schema(chance) | {"$defs": {"tree": tree}}
    grammar, oracle = Grammar(schema), jsonschema.Draft202012Validator(schema)
    if not (is_whole := "cannot be enforced" not in (grammar.error or "")):
        grammar = Grammar(schema, strict=False)
    values = [*SCALARS, *(some_value(chance) for _ in range(25))]
    if grammar.error:
        assert "no value satisfies" in grammar.error and not any(map(oracle.is_valid, values)), schema
        return False
    for value in values:
        allowed = any(grammar.allows(spell(each, chance)) for each in orders(value))
        assert allowed == oracle.is_valid(value) or (allowed and not is_whole), (schema, value)
    text = grammar.babble(chance)
    assert not is_whole or oracle.is_valid(json.loads(text, parse_float=finite)), (schema, text)
    return is_whole


def finite(text):
    return max(-1e300, min(float(text), 1e300))


def test_random_schemas_allow_what_jsonschema_allows():
    chance = random.Random(0)
    assert sum(check_random_schema(chance) for _ in range(150)) > 60


def check_uri(text):
    parts = urlsplit(text) if "[v" not in text else urlsplit("a:")
    assert parts.scheme and not re.search(r'[^!-~]|["<>\\^`{|}]|%(?![0-9a-fA-F]{2})|#.*#', text)


def check_hostname(text):
    assert 0 < len(text.encode("idna")) <= 253 and not re.search(r"[^a-zA-Z0-9.-]|(^|\.)-|-($|\.)", text)


def check_duration(text):
    units = re.sub(r"[0-9]+(?=[YMDHSW])", "", text)
    days, _, hours = units.removeprefix("P").partition("T")
    assert units == "PW" or (units[0] == "P" and units[-1] not in "PT" and days in "YMD" and hours in "HMS")


HOST = ".".join(["a" * 63] * 4)
FORMATS = {
    "date": (datetime.date.fromisoformat, ["0001-01-01", "9999-12-31"], ["0000-01-01", "0000-02-29"]),
    "time": (datetime.time.fromisoformat, ["23:59:59.5+02:00"], ["12:30:60Z", "24:00:00Z", "12:00:00"]),
    "date-time": (
        datetime.datetime.fromisoformat,
        ["2000-02-29T00:00:00Z"],
        ["1900-02-29T00:00:00Z", "2024-01-01T12:30:60Z", "2024-01-01T12:00:00z"],
    ),
    "duration": (check_duration, ["P1Y2M3DT4H5M6S", "P2W", "PT1M"], ["P", "P1DT", "P1W1D"]),
    "email": (lambda text: Address(addr_spec=text), ["a.b+c@d.org"], ["a..b@c", f"a@{'b' * 64}.org", "a@-b"]),
    "hostname": (check_hostname, [HOST[:253]], [HOST[:254], "a" * 64, "a..b"]),
    "ipv4": (ipaddress.IPv4Address, ["0.10.199.255"], ["1.2.3.256", "01.2.3.4"]),
    "ipv6": (
        ipaddress.IPv6Address,
        ["::", "::1", "1::", "::ffff:1.2.3.4", "1:2:3:4:5:6:7::", "::2:3:4:5:6:7:8", "1:2:3:4:5:6:1.2.3.4"],
        ["1::2::3", "1:2:3:4:5:6:7", "1:2:3:4::5:6:7:8"],
    ),
    "uuid": (uuid.UUID, [str(uuid.UUID(int=2**127))], ["0" * 32]),
    "uri": (
        check_uri,
        ["http://u@[::ffff:1.2.3.4]:80/a%20b?c#d", "urn:a:b", "file:///a"],
        ["/a", "a:%2", "a://[b]"],
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_only_what_its_parser_takes(name):
    (parse, right, wrong), chance = FORMATS[name], random.Random(0)
    grammar = Grammar({"type": "string", "format": name})
    assert all(grammar.allows(spell(text, chance)) for text in right)
    assert not any(grammar.allows(json.dumps(text)) for text in wrong)
    for _ in range(25):
        parse(text := json.loads(grammar.babble(chance, b'"@:.')))
        assert jsonschema.Draft202012Validator.FORMAT_CHECKER.conforms(text, name)


def test_the_dates_are_those_of_the_calendar():
    grammar = Grammar({"format": "date"})
    for year in range(1, 10_000):
        assert grammar.allows(f'"{year:04}-02-29"') == calendar.isleap(year)
    for month in range(14):
        for day in range(33):
            exists = 1 <= month <= 12 and 1 <= day <= calendar.monthrange(2023, month)[1]
            assert grammar.allows(f'"2023-{month:02}-{day:02}"') == exists


def test_a_property_or_a_value_named_format_is_no_format():
    schema = {"properties": {"format": {"const": {"format": "date"}}}, "additionalProperties": False}
    assert Grammar(schema).allows('{"format": {"format": "date"}}')

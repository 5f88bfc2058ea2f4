"""Custom tools' grammars, within a JSON string."""

import ast
import json
import random
import re

import pytest

from kvbaton.tokenizer.protocol.request import Options, Request
from tests.tokenizer.grammar_kit import allows, compile_request
from tests.tokenizer.structured_output.byte_grammars import Grammar, spell

EDITS = r"""
start: "=== Edits" LF edit+ "=== Done" LF?
?edit: create
    | remove  // a comment
create: "=== Create " path LF line+
remove.2: "=== Remove " path LF
path: /(.+)/
line: ("+" | " ") /(.*)/ LF -> added

%import common.LF
"""
EDITS_REGEX = r"=== Edits\n(=== Create .+\n([+ ].*\n)+|=== Remove .+\n)+=== Done\n?"
EDIT = '=== Edits\n=== Create a/ü.py\n+\tprint("\\n🌍")\n+\n=== Remove b\n=== Done'
# The same lines, in blocks that nest.
BLOCKS = 'start: block\nblock: "{" LF (line | block)* "}" LF\nline: "+" /.*/ LF\nLF: "\\n"'
SUMS = r"""
start: sum
sum: sum ("+" | "<" | "<=") atom | atom
atom: "(" sum ")" | DIGITS | NAME | TEXT
DIGITS: "1".."9" ~ 1..2
NAME: "pi"i
%import common.ESCAPED_STRING -> TEXT
%import common (WS, CR)
%ignore WS
"""


def schema(definition, syntax="lark"):
    text = {"type": "string", "x-grammar": {"syntax": syntax, "definition": definition}}
    return {
        "type": "object",
        "properties": {"input": text},
        "required": ["input"],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    ("definition", "syntax", "right", "wrong"),
    [
        (EDITS, "lark", [EDIT, EDIT + "\n"], ["", " " + EDIT, EDIT.replace("+\n", "\n"), EDIT + "\n\n"]),
        (EDITS_REGEX, "regex", [EDIT], [" " + EDIT, EDIT + " "]),
        (r"^a|b\d$", "regex", ["a", "b1"], ["ab", "ab1"]),
        (BLOCKS, "lark", ['{\n+a\t"ü\n{\n+\n}\n+\\\n}\n'], ["{\n{\n}\n", " {\n}\n", "{\n}\n ", "{ \n}\n"]),
        (
            SUMS,
            "lark",
            ["1", '\n(12\t+ Pi)<\n"a\\""\n', "1 <= 2"],
            ["123", "(1", "1 2", "p i", "1 < = 2", '"\n"'],
        ),
        ('start: "a" ["b"] "c"{2}\n%ignore " "', "lark", [" a b cc ", "acc"], ["a\tcc", "abc"]),
    ],
)
def test_the_decoded_text_is_in_the_grammar(definition, syntax, right, wrong):
    grammar = Grammar(schema(definition, syntax))
    assert not grammar.error
    for indent, only_ascii in ((None, True), (2, False)):
        for text in right + wrong:
            written = json.dumps({"input": text}, indent=indent, ensure_ascii=only_ascii)
            assert grammar.allows(written) == (text in right), written


def test_a_grammar_takes_every_spelling_and_gives_only_its_texts():
    grammar, chance = Grammar(schema(EDITS)), random.Random(0)
    for _ in range(10):
        assert grammar.allows(spell({"input": EDIT}, chance))
        assert re.fullmatch(EDITS_REGEX, json.loads(grammar.babble(chance, b"\\n=D"))["input"])


def test_a_recursive_grammar_gives_only_json_and_only_its_texts():
    grammar, chance = Grammar(schema(SUMS.replace(" | TEXT", ""))), random.Random(0)
    for _ in range(20):
        text = json.loads(grammar.babble(chance, b'")'))["input"]
        assert ast.parse(" ".join(text.split()), mode="eval")
    assert not any(map(grammar.allows, ['{"input": \\n"1"}', '{"input": "1"\\n}', '{"input": "1\n"}']))


@pytest.mark.parametrize(("definition", "text"), [(EDITS, EDIT), (BLOCKS, '{\n+print("a")\n}\n')])
async def test_a_real_vocabulary_can_write_it(definition, text):
    grammar = await compile_request(Request("Hi", Options(json_schema=schema(definition))))
    assert allows(grammar, json.dumps({"input": text})) and not allows(
        grammar, json.dumps({"input": text[1:]})
    )


@pytest.mark.parametrize(
    ("definition", "syntax", "words"),
    [
        ('a: "b"', "lark", "start is not defined"),
        ("start: a", "lark", "a is not defined"),
        ('start: a\na: ("b"', "lark", "line 2: expected )"),
        ('start: "a" start', "lark", "no text completes the rule start"),
        ('start: A\nA: "a" A?', "lark", "the terminal A cannot use A"),
        ('start: a\na[stop="b"]: /a+/', "lark", "the rule option stop"),
        ("start: <|im_end|>", "lark", "the special token <|im_end|>"),
        ("start: <[1]>", "lark", "the special token"),
        ("start: %json {}", "lark", "'%json' is unexpected"),
        ("start: A\n%import common.A", "lark", "common has no terminal A"),
        ("start: /(?<=a)b/", "lark", "lookbehind"),
        ("(a", "regex", "unclosed group"),
        ("a", "peg", "x-grammar at #/properties/input is not valid"),
    ],
)
def test_a_bad_grammar_is_refused(definition, syntax, words):
    assert words in Grammar(schema(definition, syntax), strict=False).error
